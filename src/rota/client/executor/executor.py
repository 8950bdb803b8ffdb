"""`rota.Executor`: a concurrent.futures.Executor whose calls are the tasks of one durable job."""

import concurrent.futures
import contextlib
import importlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from msgspec.structs import replace

from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.executor.events import Event
from rota.client.executor.futures import Future
from rota.client.executor.lifetime import Lifetime, end_private_cluster
from rota.client.executor.node_control import Chooser, NodeControl, NodeRef, Nodes
from rota.client.executor.session import Session
from rota.client.executor.staged_files import Files, StagedFiles
from rota.client.executor.submitter import Submitter
from rota.client.executor.values import dropped
from rota.client.executor.values.shared_values import Ref
from rota.client.notices import tell
from rota.client.pickling.call_context import CallContext
from rota.client.submit import drafts
from rota.client.transport import logins
from rota.client.transport.connection import Connection
from rota.client.transport.personal_cluster import Private
from rota.errors import DeniedError, RefusedError, UsageError
from rota.host.home import Home
from rota.model.input_limits import MAX_CPUS, check_number
from rota.model.jobs.node_setup import SentFile
from rota.model.options.keywords import JobOptions
from rota.model.options.kinds import FilePath, JobRef
from rota.model.units import parse_duration
from rota.model.views import JobView

T = TypeVar("T")


class Executor(NodeControl, concurrent.futures.Executor):
    """Runs calls on the cluster, each with the CPUs, memory and time that the options ask for.

    At most `max_workers` run at once. With `cache`, a call that has succeeded before gets that result, and does not
    run. `local=N` makes a private cluster with N CPUs, which ends with the Executor. `home` selects a cluster as
    ROTA_HOME does. `setup(*setup_args)` runs in each worker before its first call, and `cleanup(*setup_args)` after
    its last. `choose` is asked of each node whether and how to use it, and `on_event` hears what `events` gives.
    """

    _forks = False

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        cache: bool = False,
        local: int | None = None,
        home: FilePath | None = None,
        setup: Callable[..., object] | None = None,
        cleanup: Callable[..., object] | None = None,
        setup_args: Iterable[Any] | None = None,
        files: Files | None = None,
        choose: Chooser | None = None,
        on_event: Callable[[Event], None] | None = None,
        client_timeout: str | timedelta | None = None,
        **options: Unpack[JobOptions],
    ) -> None:
        _check_functions(setup=setup, cleanup=cleanup, choose=choose, on_event=on_event)
        if choose and options.get("cpus_on"):
            raise UsageError("give only one of choose and cpus_on")
        draft = drafts.of_calls(_with_max_workers(options, max_workers))
        if cache and local:
            tell("a private cluster keeps nothing when it ends, so the next run will find no cache")
        setup_args = tuple(setup_args) if isinstance(setup_args, Iterator) else setup_args
        staged_files = StagedFiles(draft.blobs.__setitem__)
        spec = draft.submission.spec
        # A forked job has only the files that it is sent.
        context = None if self._forks else CallContext(frozen=options.get("snapshot") is True)
        modules, settings = context.for_job(draft.blobs.__setitem__) if context else (None, b"")
        program = replace(
            spec.program,
            modules=modules,
            settings=settings,
            setup=staged_files.pickled((setup, cleanup)) if setup or cleanup else None,
            setup_args=staged_files.arguments(setup_args),
            cleans_up=cleanup is not None,
            files=staged_files.files(files),
        )
        draft.submission = replace(draft.submission, spec=replace(spec, program=program))
        draft.change_policy(
            constraints=replace(
                draft.submission.policy.constraints, chosen=choose is not None, forked=self._forks
            ),
            client_timeout_s=client_timeout and parse_duration(client_timeout),
            cache=bool(cache),
        )
        connection = _connect(local, home, options)
        client = Client._over(connection)
        try:
            with _importing_meanwhile("rota.client.transport.websocket"):  # a server may have to start first
                job = client._send(draft)
        except KeyboardInterrupt:
            tell(interrupts.after_submit(connection, draft, cancel_it=True))
            threading.Thread(target=end_private_cluster, args=[connection], daemon=True).start()
            raise
        except Exception:
            end_private_cluster(connection)
            raise
        has_copies = draft.submission.spec.snapshot is not None
        self._begin(client, job, 0, context, attached=False, has_copies=has_copies, on_event=on_event)
        if cache:
            self._submitter.use_cache(draft.submission, (setup, cleanup, setup_args))
        if choose:
            self._nodes.choose_with(choose)

    @classmethod
    def attach(cls, job: JobRef, *, home: FilePath | None = None, trust: bool = False) -> Self:
        """Take up a job of calls, from any process. `futures` holds one for each of its calls.

        Loading a result can run any code, so an admin needs `trust` for another user's job.
        """
        client = Client(home)
        found = client.show(job)
        if found.private:
            raise DeniedError(
                f"job {found.id} belongs to {found.owner}", "only its owner and admins may read it"
            )
        if not trust and found.owner != client.whoami():
            raise RefusedError(
                f"job {found.id} belongs to {found.owner}, whose results could run code as you",
                "pass trust=True",
            )
        if found.command is not None:
            raise RefusedError(
                f"job {found.id} runs commands, not Python calls", f"see `rota logs {found.id}`"
            )
        if found.results_expired:
            raise RefusedError(
                f"the results of job {found.id} have been deleted",
                "`rota rm` does that, or a keep_results in rota.toml",
            )
        executor = cls.__new__(cls)
        context = None if cls._forks else CallContext()
        has_copies = found.snapshot_bytes is not None and found.owner == client.whoami()
        executor._begin(client, found, found.tasks.total, context, attached=True, has_copies=has_copies)
        return executor

    @property
    def job(self) -> int:
        """The job's id."""
        return self._session.job

    @property
    def futures(self) -> list[Future[Any]]:
        """After `attach`, the futures of the calls that the job had then, in the order of their submission."""
        return self._session.inherited

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queue a call. This returns before the server has it; `flush` waits for that.

        A future anywhere in the arguments stands for its result, and the call waits for that on the cluster.
        """
        return self._submitter.submit(fn, args, kwargs)

    def put(self, value: T) -> Ref[T]:
        """Store a value as it is now, once for all calls. Anywhere in a call's arguments, the `Ref` is the value."""
        return self._submitter.shared_values.put(value)

    def using(self, node: NodeRef | None = None, files: Files | None = None) -> "Using":
        """For calls that may run only on this node, or that find these files in `rota.files()` while they run."""
        return Using(
            self, None if node is None else self._nodes.name_of(node), self._nodes.staged_files.files(files)
        )

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """As in the standard library, but a long or endless input is read only some way ahead of the results.

        `buffersize` says how many calls ahead, and `progress` shows a bar. `chunksize` is ignored, because
        rota sizes batches by measuring.
        """
        from rota.client.executor.mapping import Map

        is_lazy = buffersize is not None or not all(isinstance(each, Sized) for each in iterables)
        function = self._submitter.pickle(fn, for_map=True)
        function.follows_directory = is_lazy
        self._session.look_for_changes()
        return Map(
            self._session,
            self.submit,
            function,
            iterables,
            timeout_s=timeout,
            buffersize=buffersize,
            interrupt=self._lifetime.interrupt,
        ).start(progress=progress)

    def flush(self) -> None:
        """Wait until every call submitted so far is on the server's disk."""
        self._session.flush()
        dropped.flush()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Without `wait` the program may exit while they run, and `attach` later."""
        self._session.close(cancel_unstarted=cancel_futures)
        self._lifetime.waits_at_exit = wait or bool(self._session.connection.private)
        if wait:
            self._lifetime.wait()
        else:
            self._session.downloads.keeps_all = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind:
            self._session.downloads.keeps_all = True
        # asyncio.run turns Ctrl-C into the cancelling of its main task.
        if isinstance(error, KeyboardInterrupt) or (
            kind and kind.__module__ == "asyncio.exceptions" and not isinstance(error, Exception)
        ):
            self._lifetime.interrupt()
        else:
            self.shutdown()

    def _begin(
        self,
        client: Client,
        job: JobView,
        total: int,
        context: CallContext | None,
        *,
        attached: bool,
        has_copies: bool,
        on_event: Callable[[Event], None] | None = None,
    ) -> None:
        sync = None
        if has_copies:
            from rota.client.files.directory_sync import DirectorySync

            sync = DirectorySync(client._connection, job.id)
        self._session = Session(client, job.id, job.owner, total, sync)
        self._nodes = Nodes(self._session)
        self._session.at_end(self._nodes.end)
        if on_event:
            self._session.listen(on_event)
        self._submitter = Submitter(self._session, self._nodes, context)
        self._lifetime = Lifetime(self._session, attached=attached)
        weakref.finalize(self, self._session.close).atexit = False
        self._session.start(self._lifetime.end)


@dataclass(frozen=True)
class Using:
    _executor: Executor
    _node: str | None
    _files: tuple[SentFile, ...]

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._executor._submitter.submit(fn, args, kwargs, self._node, self._files)


def _with_max_workers(options: JobOptions, max_workers: int | None) -> JobOptions:
    if max_workers is None:
        return options
    if max_workers <= 0:
        raise ValueError("max_workers must be greater than 0")
    if options.get("max_running") is not None:
        raise UsageError("give only one of max_workers and max_running, which mean the same")
    return options | {"max_running": max_workers}


def _check_functions(**functions: object) -> None:
    for name, given in functions.items():
        if given is not None and not callable(given):
            raise UsageError(f"{name} must be a function, not {type(given).__name__}")


@contextlib.contextmanager
def _importing_meanwhile(module: str) -> Iterator[None]:
    thread = threading.Thread(target=importlib.import_module, args=[module])
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _connect(local: int | None, home: FilePath | None, options: JobOptions) -> Connection:
    if local is None:
        return Connection(logins.locate(home))
    check_number("local", local, 1, MAX_CPUS)
    if home is not None or any(map(options.get, ("hosts", "on", "pool"))):
        raise UsageError(
            "a private cluster is this machine alone, so local goes with neither home nor hosts, on or pool"
        )
    return Connection(Home.locate(tempfile.mkdtemp(prefix="rota-")), Private(local))

"""`rota.Executor`: a concurrent.futures.Executor whose calls are the tasks of one durable job."""

import atexit
import concurrent.futures
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from rota.client import drafts, interrupts
from rota.client.client import Client
from rota.client.connection import Connection
from rota.client.drafts import FilePath, JobOptions, JobRef
from rota.client.futures import Future
from rota.client.personal import Private
from rota.client.pickling import Packer
from rota.client.session import Session
from rota.errors import RefusedError, RotaError, UsageError
from rota.model.limits import MAX_CPUS, check_number
from rota.model.tasks import Blob, Value
from rota.wire.home import Home

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Pickled:
    """The function of a `map`, pickled once for all its calls."""

    value: Value

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("only a worker calls it")


@dataclass
class _Life:
    """What the end of the program must do about an Executor that may itself be gone by then."""

    session: Session
    attached: bool
    waits_at_exit: bool
    interrupted: bool = False

    def interrupt(self) -> None:
        if self.interrupted:
            return
        self.interrupted = True
        connection, job = self.session.client._connection, self.session.job
        said = interrupts.leave(str(job)) if self.attached else interrupts.cancel(connection, job)
        self.session.abandon()
        print(f"rota: {said}", file=sys.stderr)


_lives: dict[object, _Life] = {}


class Executor(concurrent.futures.Executor):
    """Runs calls on the cluster, each with the CPUs, memory and time that the options ask for.

    `local=N` makes a private cluster with N CPUs, which ends with the Executor. `home` selects a cluster
    as ROTA_HOME does.
    """

    def __init__(
        self, *, local: int | None = None, home: FilePath | None = None, **options: Unpack[JobOptions]
    ) -> None:
        draft = drafts.of_calls(options)
        if local is None:
            connection = Connection(Home.locate(home))
        else:
            check_number("local", local, 1, MAX_CPUS)
            if home is not None:
                raise UsageError("give local or home, not both")
            connection = Connection(Home.locate(tempfile.mkdtemp(prefix="rota-")), Private(local))
        client = Client._over(connection)
        try:
            job = client._send(draft)
        except KeyboardInterrupt:
            print(f"rota: {interrupts.after_submit(connection, draft, cancel_it=True)}", file=sys.stderr)
            threading.Thread(target=_end_private, args=[connection], daemon=True).start()
            raise
        except Exception:
            _end_private(connection)
            raise
        self._begin(client, job.id, 0, attached=False)

    @classmethod
    def attach(cls, job: JobRef, *, home: FilePath | None = None) -> Self:
        """Take up a job of calls, from any process. `futures` holds one for each of its calls."""
        client = Client(home)
        found = client.show(job)
        if found.command is not None:
            raise RefusedError(
                f"job {found.id} runs commands, not Python calls", f"see `rota logs {found.id}`"
            )
        if found.results_expired:
            raise RefusedError(f"the results of job {found.id} have been deleted", "keep_results sets when")
        executor = cls.__new__(cls)
        executor._begin(client, found.id, found.tasks.total, attached=True)
        return executor

    @property
    def job(self) -> int:
        """The job's id."""
        return self._session.job

    @property
    def futures(self) -> list[Future[Any]]:
        """After `attach`, the futures of the calls that the job had then, in the order of their submission."""
        return self._session.inherited

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call. This returns before the server has it; `flush` waits for that."""
        try:
            function = fn.value if type(fn) is _Pickled else self._packer.function(fn)
            item, blobs = self._packer.arguments(args, kwargs)
        except Exception as error:  # as with a process pool, only this call fails
            self._session.check_open()
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        return self._session.add(
            function, item, (function.digest, *blobs) if type(function) is Blob else blobs
        )

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As in the standard library. `chunksize` is ignored, because rota sizes batches by measuring."""
        return super().map(
            _Pickled(self._packer.function(fn, reused=True)), *iterables, timeout=timeout, **options
        )

    def flush(self) -> None:
        """Wait until every call submitted so far is on the server's disk."""
        self._session.flush()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Without `wait` the program may exit while they run, and `attach` later."""
        self._session.close(cancel_unstarted=cancel_futures)
        self._life.waits_at_exit = wait or bool(self._session.client._connection.private)
        if wait:
            _see_out(self._life)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._life.interrupt()
        else:
            self.shutdown()

    def _begin(self, client: Client, job: int, total: int, *, attached: bool) -> None:
        key = object()

        def ended() -> None:
            _end_private(client._connection)
            _lives.pop(key, None)

        self._session = Session(client, job, total, ended)
        self._packer = Packer(self._session.add_blob)
        self._life = _lives[key] = _Life(self._session, attached, waits_at_exit=not attached)
        weakref.finalize(self, self._session.close).atexit = False
        self._session.start()


def _end_private(connection: Connection) -> None:
    if connection.private:
        with contextlib.suppress(RotaError):
            connection.go_down(cancel=True)
        shutil.rmtree(connection.home.path, ignore_errors=True)


def _see_out(life: _Life) -> None:
    try:
        life.session.close()
        if life.waits_at_exit:
            life.session.join()
        else:
            life.session.flush()
    except KeyboardInterrupt:
        life.interrupt()
        raise


@atexit.register
def _at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for life in list(_lives.values()):
        if interrupted or life.interrupted:
            life.interrupt()
            continue
        try:
            _see_out(life)
        except KeyboardInterrupt:
            interrupted = True
        except RotaError as error:
            print(f"rota: some calls of job {life.session.job} were not submitted: {error}", file=sys.stderr)


if hasattr(os, "register_at_fork"):  # a forked child has none of the sessions' threads
    os.register_at_fork(after_in_child=_lives.clear)

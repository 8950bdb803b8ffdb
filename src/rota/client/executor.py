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

from rota.client import drafts, interrupts, logins
from rota.client.client import Client
from rota.client.connection import Connection
from rota.client.drafts import FilePath, JobOptions, JobRef
from rota.client.futures import Future
from rota.client.notices import tell
from rota.client.personal import Private
from rota.client.pickling import Packer
from rota.client.session import Session
from rota.errors import DeniedError, RefusedError, RotaError, UsageError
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


@dataclass(eq=False)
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
        tell(said)

    def end(self, finished: bool) -> None:
        client = self.session.client
        try:
            if finished and not self.attached:
                client._bring_back(client.show(self.session.job))
        except RotaError as error:
            tell(f"the files of job {self.session.job} were not fetched: {error}")
        finally:
            _end_private(client._connection)
            _lives.discard(self)


_lives: set[_Life] = set()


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
            connection = Connection(logins.locate(home))
        else:
            check_number("local", local, 1, MAX_CPUS)
            if home is not None or any(map(options.get, ("hosts", "on", "pool"))):
                raise UsageError(
                    "a private cluster is this machine alone, so local goes with neither home nor hosts, on or pool"
                )
            connection = Connection(Home.locate(tempfile.mkdtemp(prefix="rota-")), Private(local))
        client = Client._over(connection)
        try:
            job = client._send(draft)
        except KeyboardInterrupt:
            tell(interrupts.after_submit(connection, draft, cancel_it=True))
            threading.Thread(target=_end_private, args=[connection], daemon=True).start()
            raise
        except Exception:
            _end_private(connection)
            raise
        self._begin(client, job.id, 0, attached=False)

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
        # asyncio.run turns Ctrl-C into the cancelling of its main task.
        if isinstance(error, KeyboardInterrupt) or (
            kind and kind.__module__ == "asyncio.exceptions" and not isinstance(error, Exception)
        ):
            self._life.interrupt()
        else:
            self.shutdown()

    def _begin(self, client: Client, job: int, total: int, *, attached: bool) -> None:
        self._session = Session(client, job, total)
        self._packer = Packer(self._session.add_blob)
        self._life = _Life(self._session, attached, waits_at_exit=not attached)
        _lives.add(self._life)
        weakref.finalize(self, self._session.close).atexit = False
        self._session.start(self._life.end)


def _end_private(connection: Connection) -> None:
    if connection.private and connection.home:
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
    for life in list(_lives):
        if interrupted or life.interrupted:
            life.interrupt()
            continue
        try:
            _see_out(life)
        except KeyboardInterrupt:
            interrupted = True
        except RotaError as error:
            tell(f"some calls of job {life.session.job} were not submitted: {error}")


def _after_fork() -> None:
    while _lives:
        _lives.pop().session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

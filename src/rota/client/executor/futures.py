"""The future of one call."""

import concurrent.futures
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol, TypeVar

from rota.client.executor.downloads import LargeResult

T = TypeVar("T")
_DOWNLOADS_AT_ONCE = 4


class _Session(Protocol):
    """What a future asks of the session that made it."""

    job: int

    def withdraw(self, position: int) -> bool: ...

    def output(self, task: str, stream: str) -> str: ...


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be stopped while it runs, and knows what its call printed."""

    # For the base class it stays pending while it runs, since a running one could not end as cancelled.
    _started = False
    _session: _Session | None = None  # None if the call could not be pickled
    _position = 0
    _watchers: tuple[Callable[[Any], object], ...] = ()
    _has_reported = False
    provisional: Any = None  # what the call last gave to `rota.report`

    @property
    def task(self) -> str | None:
        """The call's id as the command line and `Client` take it, like "12.7"."""
        return f"{self._session.job}.{self._position + 1}" if self._session else None

    @property
    def _is_unfetched(self) -> bool:
        """Whether the call has succeeded, and its result is a blob that this process has not fetched."""
        return type(self._result) is LargeResult and not self._result.is_fetched

    def result(self, timeout: float | None = None) -> T:
        """A large result is downloaded only now. If that fails, it can be asked for again."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            value: Any = _result_of(self, timeout)
            return value.get(deadline) if type(value) is LargeResult else value  # type: ignore[no-any-return]
        finally:
            del self  # or the traceback of its exception would hold it in a cycle

    def running(self) -> bool:
        """A short call is never seen running: a start is reported within a tenth of a second."""
        return self._started and not self.done()

    def cancel(self) -> bool:
        """Cancel the call unless it is known to run. One that started an instant ago is stopped."""
        return False if self.running() else self.stop()

    def stop(self) -> bool:
        """Cancel the call, and kill it if it runs. False if it had already ended."""
        if self._session and self._session.withdraw(self._position):
            self._set_cancelled()
        return self.cancelled()

    def output(self, stream: str = "stdout") -> str:
        """What the call has printed so far."""
        return self._session.output(self.task, stream) if self._session and self.task else ""

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        if getattr(fn, "__module__", None) == "asyncio.futures":
            fn = partial(_wake_awaiter, fn)
        super().add_done_callback(partial(call_back, fn))  # the base class lets `sys.exit` end the thread

    def add_provisional_callback(self, callback: Callable[[Any], object]) -> None:
        """It gets each value that the call reports, and at once the last if there has been one."""
        with self._condition:
            self._watchers += (callback,)
            has_reported = self._has_reported
            value = self.provisional
        if has_reported:
            call_back(callback, value)

    def _report(self, value: object) -> None:
        with self._condition:
            self.provisional = value
            self._has_reported = True
            self._started = True
            watchers = self._watchers
        for watcher in watchers:
            call_back(watcher, value)

    def _fail(self, error: BaseException) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # the program has set it itself
            self.set_exception(error)

    def _set_cancelled(self) -> None:
        if super().cancel():
            self.set_running_or_notify_cancel()  # which is what wakes `wait` and `as_completed`


_result_of = concurrent.futures.Future.result  # `super` would slow each small call


def _wake_awaiter(callback: Callable[[Any], object], future: Future[Any]) -> None:
    """asyncio takes the result in its loop, which a download would block. An error there would wake nobody."""

    def fetch() -> None:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            outcome.set_result(future.result())
        except BaseException as error:
            outcome.set_exception(error)
        call_back(callback, outcome)

    if future._is_unfetched:
        _downloaders(os.getpid()).submit(fetch)
    else:
        callback(future)


@cache
def _downloaders(pid: int) -> concurrent.futures.Executor:
    """A fork has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "rota-download")


def call_back(callback: Callable[[Any], object], value: object) -> None:
    """A failure is logged and changes nothing. Only the main thread can be interrupted, or exit."""
    try:
        callback(value)
    except BaseException as error:
        if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
            raise
        logging.getLogger("rota").exception("the callback %r failed", callback)

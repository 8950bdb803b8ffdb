"""The future of one call."""

import concurrent.futures
import contextlib
import contextvars
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol, TypeVar

from rota import inside

T = TypeVar("T")
_DOWNLOADS_AT_ONCE = 4
_LOOK_S = 0.1
# While a call is being pickled, the futures that have been found in it.
found_in_call: contextvars.ContextVar[dict["Future[Any]", None] | None] = contextvars.ContextVar(
    "found_in_call", default=None
)


class _Session(Protocol):
    """What a future asks of the session that made it."""

    job: int

    def withdraw(self, position: int) -> bool: ...

    def hold(self, future: "Future[Any]") -> None: ...

    def output(self, task: str, stream: str) -> str: ...


class _Claim(Protocol):
    is_fetched: bool

    def add_taker(self, taker: Any, position: int) -> None: ...


class LargeResult:
    """What a future holds in place of a result that is a blob. It is fetched once, however many threads ask."""

    def __init__(self, digest: str, load: Callable[[Callable[[], None]], Any], hold: object) -> None:
        """`load` calls its argument whenever it has to try the server again. `hold` is kept until it succeeds."""
        self.digest = digest
        self.is_fetched = False
        self._load = load
        self._hold = hold
        self._value: Any = None
        self._lock = threading.Lock()
        self._is_stalled = False  # whoever fetches it is waiting for a server

    def get(self, deadline: float) -> Any:
        """The deadline ends only a wait for the server: a future that is done gives its result with any timeout."""
        while not self._lock.acquire(timeout=_LOOK_S):
            if self._is_stalled:
                _check_deadline(deadline)
        try:
            if not self.is_fetched:
                self._value = self._load(partial(self._stall, deadline))
                self.is_fetched = True
                self._hold = None
            return self._value
        finally:
            self._is_stalled = False
            self._lock.release()

    def _stall(self, deadline: float) -> None:
        self._is_stalled = True
        _check_deadline(deadline)


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError("the result is on the server, which does not answer")


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be stopped while it runs, and knows what its call printed."""

    # For the base class it stays pending while it runs, since a running one could not end as cancelled.
    _started = False
    _session: _Session | None = None  # None if the call could not be pickled
    _position = 0
    _watchers: tuple[Callable[[Any], object], ...] = ()
    _has_reported = False
    _class_blobs: tuple[str, ...] = ()  # the large globals that methods of its result may use
    _claim: _Claim | None = None  # once it is an input, whose result may go when it does
    _repeats: Any = None  # the count of equal calls, which reading its result sets back
    cached = False  # once it is done, whether its result came from the cache
    provisional: Any = None  # what the call last gave to `rota.report`

    def __reduce__(self) -> tuple[Any, ...]:
        found = found_in_call.get()
        if found is None:
            raise TypeError(
                "a future cannot be pickled, except among the arguments of a call, which then gets its result"
            )
        found[self] = None
        return inside.result_of, (self._session.job if self._session else 0, self._position)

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
            if self._repeats:
                self._repeats.count = 0
            if type(value) is LargeResult:
                if self._claim:
                    self._claim.is_fetched = True
                value = value.get(deadline)
            return value  # type: ignore[no-any-return]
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
        self._stay_for_callbacks()

    def add_provisional_callback(self, callback: Callable[[Any], object]) -> None:
        """It gets each value that the call reports, and at once the last if there has been one."""
        with self._condition:
            self._watchers += (callback,)
            has_reported = self._has_reported
            value = self.provisional
        self._stay_for_callbacks()
        if has_reported:
            call_back(callback, value)

    @property
    def _has_callbacks(self) -> bool:
        return bool(self._done_callbacks or self._watchers)  # type: ignore[attr-defined]

    def _stay_for_callbacks(self) -> None:
        if self._claim and self._session:
            self._session.hold(self)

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

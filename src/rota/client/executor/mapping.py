"""`Executor.map`: calls are submitted a bounded way ahead of the results that have been taken.

The input is read only in the caller's threads: by `map`, by `next` and at shutdown. So an iterable that
belongs to one thread, like a database cursor, works. Input that is left unread at shutdown is always reported.
"""

import concurrent.futures
import contextlib
import functools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from rota.client.executor.futures import Future
from rota.client.executor.session import Session
from rota.client.notices import tell
from rota.model.units import counted

if TYPE_CHECKING:
    from rota.client.executor.map_progress import MapProgress

_AHEAD_CALLS = 50_000
# An input without a length may make its items, so it is also limited by their size.
_AHEAD_BYTES = 256 << 20
_LEAST_CALLS = 16
# Beyond these, shutdown takes an input for endless.
_FINITE_CALLS = 1_000_000
_FINITE_BYTES = 8 << 30
# How long reading may keep a finished result waiting.
_FIRST_TURN_S = 1.0
_TURN_S = 0.05

_Future = Future[Any]


class _Finished(NamedTuple):
    """Stands in for a future that succeeded, in a thirtieth of its memory."""

    value: Any

    def result(self, timeout: float | None) -> Any:
        return self.value


class Map:
    def __init__(
        self,
        session: Session,
        submit: Callable[..., _Future],
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        *,
        timeout_s: float | None,
        buffersize: int | None,
        interrupt: Callable[[], None],
    ) -> None:
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError(f"buffersize must be an integer or None, not {buffersize!r}")
        if buffersize is not None and buffersize < 1:
            raise ValueError(f"buffersize must be None or > 0, not {buffersize}")
        self._session = session
        self._interrupt = interrupt
        self._submit = functools.partial(submit, function)
        self._deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        self._buffersize = buffersize
        self._length = _length(iterables)
        # None once it has ended.
        self._input: Iterator[tuple[Any, ...]] | None = zip(*iterables, strict=False)
        self._error: Exception | None = None  # why it ended early; raised after the results before it
        self._lock = threading.RLock()  # shutdown may come from another thread than the results go to
        self._futures: deque[_Future] = deque()
        self._kept: deque[_Future | _Finished] = deque()  # older ones, which shutdown has waited for
        self._weighs = buffersize is None and self._length is None
        self._marks: deque[int] = deque()  # if it weighs: the session's bytes before each of the futures
        self._submitted = 0
        self._begun = False
        self._next_turn = 0.0
        self._progress: MapProgress | None = None

    def start(self, *, progress: bool) -> Iterator[Any]:
        self._session.check_open()
        if progress:
            from rota.client.executor.map_progress import MapProgress

            self._progress = MapProgress(
                f"job {self._session.job}", self._length, lambda: self._session.ended
            )
        results = self._results()
        self._iterator = weakref.ref(results)
        self._session.before_close.append(self._shut_down)
        try:
            with self._lock:
                self._read(_FIRST_TURN_S if self._weighs else math.inf)
        except BaseException:
            self._abandon()
            raise
        if self._error:
            raise self._error
        return results

    def _results(self) -> Generator[Any, None, None]:
        self._begun = True
        taken = 0
        timed = self._deadline != math.inf
        try:
            while waited_for := self._next():
                left_s = self._deadline - time.monotonic() if timed else None
                try:
                    result = [waited_for.result(left_s)]
                except BaseException:
                    if not isinstance(waited_for, _Finished):
                        waited_for.cancel()
                    raise
                del waited_for
                taken += 1
                if self._buffersize:  # so that the cluster works while the caller does
                    with self._lock:
                        self._read(math.inf)
                yield result.pop()  # no reference stays here, since it may be large
            if self._error:
                raise self._error
        finally:
            self._abandon(taken)

    def _next(self) -> _Future | _Finished | None:
        with self._lock:
            if self._kept:
                return self._kept.popleft()
            # After a long turn of a slow input, the results that are ready have theirs.
            if self._input and (time.monotonic() >= self._next_turn or not self._is_ready()):
                self._read(_TURN_S)
            return self._pop() if self._futures else None

    def _pop(self) -> _Future:
        if self._weighs:
            self._marks.popleft()
        return self._futures.popleft()

    def _is_ready(self) -> bool:
        return bool(self._futures) and self._futures[0].done()

    def _is_full(self) -> bool:
        ahead = len(self._futures)
        if (
            self._weighs
            and ahead >= _LEAST_CALLS
            and self._session.added_bytes - self._marks[0] > _AHEAD_BYTES
        ):
            return True
        return ahead >= (self._buffersize or _AHEAD_CALLS)

    def _read(self, turn_s: float) -> None:
        """Fill the buffer, unless that keeps the caller from a result or a timeout."""
        turn_ends = time.monotonic() + turn_s
        while self._input and not self._is_full():
            self._read_one()
            if turn_s != math.inf:
                now = time.monotonic()
                if now > turn_ends and (now > self._deadline or self._is_ready()):
                    self._next_turn = now + _TURN_S
                    return

    def _read_one(self) -> None:
        try:
            args = next(self._input or iter(()), None)
            if args is None:
                self._end_input()
                return
            mark = self._session.added_bytes if self._weighs else 0
            future = self._submit(*args)
        except Exception as error:
            self._end_input(error)
            return
        if self._weighs:
            self._marks.append(mark)
        self._futures.append(future)
        self._submitted += 1
        if self._progress:
            future.add_done_callback(self._progress.count)

    def _end_input(self, error: Exception | None = None) -> None:
        if self._input:
            self._input = None
            self._error = error
            with contextlib.suppress(ValueError):
                self._session.before_close.remove(self._shut_down)
            if self._progress:
                self._progress.expect(self._submitted, whole=error is None)

    def _abandon(self, taken: int = 0) -> None:
        self._end_input(RuntimeError("the map was abandoned"))
        self._cancel()
        if self._progress:
            self._progress.close(taken)

    def _cancel(self) -> None:
        for future in reversed(self._futures.copy()):  # the last first, or each would start in turn
            future.cancel()

    def _shut_down(self, may_submit: bool) -> None:
        """The job is about to close, and the end of the input has not been seen."""
        if self._submitted == self._length:
            self._end_input()
            return
        may_be_endless = self._length is None or self._length > _FINITE_CALLS
        if may_submit and not self._buffersize:
            if self._begun and may_be_endless:
                self._stop()
                self._cancel()
                return
            try:
                with self._lock:
                    self._submit_the_rest()
            except KeyboardInterrupt:
                self._interrupt()
                raise
        if self._input:
            self._stop()
        elif self._error:
            tell(f"a map of job {self._session.job} ended after {self._calls}: {self._error!r}")

    def _submit_the_rest(self) -> None:
        most_bytes = self._session.added_bytes + _FINITE_BYTES
        while self._input:
            if self._length is None and (
                self._submitted > _FINITE_CALLS or self._session.added_bytes > most_bytes
            ):
                return
            if not self._is_full():
                self._read_one()
                continue
            future = self._pop()
            with contextlib.suppress(concurrent.futures.CancelledError):
                future.exception()  # which waits, and downloads nothing
            is_small = not (future.cancelled() or future.exception() or future._is_unfetched)
            outcome = _Finished(future.result()) if is_small else future
            if self._iterator():
                self._kept.append(outcome)

    def _stop(self) -> None:
        said = (
            f"shutdown stopped a map of job {self._session.job} after {self._calls}, before its input's end"
        )
        self._end_input(RuntimeError(said))
        tell(said)

    @property
    def _calls(self) -> str:
        return counted(self._submitted, "call")


def _length(iterables: Sequence[Iterable[Any]]) -> int | None:
    """None unless all have one, since an iterable without a length may be the shortest."""
    lengths = []
    for iterable in iterables:
        if not isinstance(iterable, Sized):
            return None
        try:
            lengths.append(len(iterable))
        except (TypeError, OverflowError, NotImplementedError):  # a wrapped generator, or range(10**30)
            return None
    return min(lengths, default=0)

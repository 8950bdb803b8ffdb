"""Work on many hosts at once, in threads that Ctrl-C does not have to wait for."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rota.errors import RotaError

Item = TypeVar("Item")
Result = TypeVar("Result")

POLL_S = 0.005
_MAX_THREADS = 64  # each holds eight descriptors, of the usual 1,024
_CLEAN_UP_S = 2
_thread = threading.local()


class _Abandoned(BaseException):
    """Unwinds a thread whose result nobody waits for."""


def pause(seconds: float) -> None:
    """Sleep. In a thread of `each`, this is also where abandoned work ends."""
    abandoned: threading.Event | None = getattr(_thread, "abandoned", None)
    if abandoned is None:
        time.sleep(seconds)
    elif abandoned.wait(seconds):
        raise _Abandoned


def acquire(attempt: Callable[[], bool]) -> None:
    pause(0)
    while not attempt():
        pause(4 * POLL_S)


@contextlib.contextmanager
def holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    acquire(lambda: lock.acquire(blocking=False))
    try:
        yield
    finally:
        lock.release()


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | RotaError]:
    """The result for each item in order, or the RotaError that it raised."""
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    finished: queue.SimpleQueue[tuple[int, Result | BaseException]] = queue.SimpleQueue()
    abandoned = threading.Event()

    def work() -> None:
        _thread.abandoned = abandoned
        while not abandoned.is_set() and (index := waiting.get()) < len(items):
            try:
                finished.put((index, function(items[index])))
            except BaseException as error:  # raised again in the caller's thread
                finished.put((index, error))

    threads = [threading.Thread(target=work, daemon=True) for _ in items[:_MAX_THREADS]]
    for index in range(len(items) + len(threads)):
        waiting.put(index)
    results: dict[int, Result | RotaError] = {}
    try:
        for thread in threads:
            thread.start()
        while len(results) < len(items):
            index, result = finished.get()
            if isinstance(result, BaseException) and not isinstance(result, RotaError):
                raise result
            results[index] = result
    finally:
        abandoned.set()
        deadline = time.monotonic() + _CLEAN_UP_S
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
    return [results[index] for index in range(len(items))]

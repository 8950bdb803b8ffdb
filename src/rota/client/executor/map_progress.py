"""The progress of a `map`: its calls are counted as they end, and a thread redraws the bar."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rota.client import progress
from rota.model.units import format_roughly


class MapProgress:
    """Closes itself when the calls that it was told to expect have ended, or once `is_over`."""

    def __init__(self, title: str, total: int | None, is_over: Callable[[], bool]) -> None:
        self._total = total
        self._is_over = is_over
        self._expected: int | None = None
        self._finished = 0
        self._failed = 0
        self._cancelled = 0
        self._started = time.monotonic()
        self._counting = threading.RLock()
        self._drawing = threading.RLock()
        self._closed = threading.Event()
        self._bar = progress.bar(title)
        self._draw(last=False)  # from this thread, by which a notebook knows the cell
        threading.Thread(target=self._redraw, name="rota-progress", daemon=True).start()

    def count(self, future: Future[Any]) -> None:
        with self._counting:
            if future.cancelled():
                self._cancelled += 1
            else:
                self._finished += 1
                if future.exception() is not None:
                    self._failed += 1
        self._close_if_done()

    def expect(self, calls: int, *, whole: bool) -> None:
        """No more calls will come. `whole` says that they are all of the input."""
        self._expected = calls
        if whole:
            self._total = calls
        self._close_if_done()

    def close(self, taken: int = 0) -> None:
        """`taken` results have reached the caller, which can happen before they are counted."""
        with self._drawing:
            if not self._closed.is_set():
                self._closed.set()
                self._draw(last=True, at_least=taken)

    def _close_if_done(self) -> None:
        if self._finished + self._cancelled == self._expected:
            self.close()

    def _redraw(self) -> None:
        while not self._closed.wait(self._bar.every_s):
            with self._drawing:
                if self._is_over():
                    self.close()
                elif not self._closed.is_set():
                    self._draw(last=False)

    def _draw(self, *, last: bool, at_least: int = 0) -> None:
        done = max(self._finished, at_least)
        total = self._total
        spent_s = time.monotonic() - self._started
        parts = [f"{done:,} done" if total is None else f"{done:,}/{total:,} done"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if last:
            parts.append(f"{'took' if done == total else 'stopped after'} {format_roughly(spent_s)}")
        elif total and done:
            parts.append(progress.time_left(total - done, done, spent_s))
        elif done:
            parts.append(f"{format_roughly(spent_s)} so far")
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not cost the results
            self._bar.show(done, total, ", ".join(parts), last=last)

"""The progress bar of a `map`: redrawn in a terminal or a notebook, and a rare line anywhere else."""

import contextlib
import html
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ClassVar

from rota.client.notices import tell
from rota.model.units import format_roughly

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class Bar:
    """Closes itself when the calls that it was told to expect have ended, or once `is_over`."""

    def __init__(self, title: str, total: int | None, is_over: Callable[[], bool]) -> None:
        self._title, self._total, self._is_over = title, total, is_over
        self._expected: int | None = None
        self._finished = self._failed = self._cancelled = 0
        self._started = time.monotonic()
        self._counting, self._drawing, self._closed = threading.RLock(), threading.RLock(), threading.Event()
        self._screen = _screen()
        self._draw(last=False)  # from this thread, by which a notebook knows the cell
        threading.Thread(target=self._redraw, name="rota-progress", daemon=True).start()

    def count(self, future: Future[Any]) -> None:
        with self._counting:
            if future.cancelled():
                self._cancelled += 1
            else:
                self._finished += 1
                self._failed += future.exception() is not None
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
        while not self._closed.wait(self._screen.every_s):
            with self._drawing:
                if self._is_over():
                    self.close()
                elif not self._closed.is_set():
                    self._draw(last=False)

    def _draw(self, *, last: bool, at_least: int = 0) -> None:
        done, total, spent_s = max(self._finished, at_least), self._total, time.monotonic() - self._started
        parts = [f"{done:,} done" if total is None else f"{done:,}/{total:,} done"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if last:
            parts.append(f"{'took' if done == total else 'stopped after'} {format_roughly(spent_s)}")
        elif total and done:
            parts.append(f"about {format_roughly((total - done) * spent_s / done)} left")
        elif done:
            parts.append(f"{format_roughly(spent_s)} so far")
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not cost the results
            self._screen.show(self._title, done, total, ", ".join(parts), last=last)


class _Log:
    every_s = 60.0
    _shown = False

    def show(self, title: str, done: int, total: int | None, text: str, *, last: bool) -> None:
        if self._shown:
            tell(f"{title}: {text}")
        self._shown = True


class _Notebook:
    """An output that is replaced by its id, which every front end can do without widgets."""

    every_s = 0.25
    _handle: Any = None

    def show(self, title: str, done: int, total: int | None, text: str, *, last: bool) -> None:
        from IPython.display import display

        filled = f' value="{done}" max="{total}"' if total else ' value="0"' if last else ""
        forms = {
            "text/plain": f"{title}: {text}",
            "text/html": f"{html.escape(title)} <progress{filled}></progress> {html.escape(text)}",
        }
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = display(forms, raw=True, display_id=True)


class _Terminal:
    """All bars share one live area, since two would overwrite each other. What is printed goes above it."""

    every_s = 0.1
    _lock = threading.RLock()
    _rows: ClassVar[dict["_Terminal", "RenderableType"]] = {}
    _live: ClassVar["Live | None"] = None

    def show(self, title: str, done: int, total: int | None, text: str, *, last: bool) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 1))
        row.add_row(title, ProgressBar(total, done, width=24), text)
        with self._lock:
            live = _Terminal._live = _Terminal._live or Live(
                console=Console(file=sys.stderr, soft_wrap=True, markup=False, highlight=False),
                auto_refresh=False,
                transient=True,
                redirect_stdout=_is_terminal(sys.stdout),
            )
            self._rows[self] = row
            if last:
                del self._rows[self]
            if not live.is_started:
                live.start()
                live.console.show_cursor()  # or a killed program would leave the terminal without one
            live.update(Group(*self._rows.values()), refresh=True)
            if not self._rows:
                _Terminal._live = None
                live.stop()
            if last:
                live.console.print(row)


def _screen() -> _Log | _Notebook | _Terminal:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook()
    return _Terminal() if _is_terminal(sys.stderr) else _Log()


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False

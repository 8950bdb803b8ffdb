"""Progress bars: redrawn in a terminal or a notebook, and a rare line anywhere else."""

import sys
import threading
from typing import TYPE_CHECKING, Any, ClassVar

from rota.client.notices import tell
from rota.model.units import format_roughly

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class LogBar:
    every_s = 60.0

    def __init__(self, title: str) -> None:
        self._title = title
        self._is_first = True

    def show(self, done: int, total: int | None, text: str, *, last: bool = False) -> None:
        if not self._is_first:
            tell(f"{self._title}: {text}")
        self._is_first = False


class NotebookBar:
    """An output that is replaced by its id, which every front end can do without widgets."""

    every_s = 0.25

    def __init__(self, title: str) -> None:
        self._title = title
        self._handle: Any = None

    def show(self, done: int, total: int | None, text: str, *, last: bool = False) -> None:
        import html

        from IPython.display import display

        filled = ""  # without a value the bar keeps moving
        if total:
            filled = f' value="{done}" max="{total}"'
        elif last:
            filled = ' value="0"'
        forms = {
            "text/plain": f"{self._title}: {text}",
            "text/html": f"{html.escape(self._title)} <progress{filled}></progress> {html.escape(text)}",
        }
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = display(forms, raw=True, display_id=True)


class TerminalBar:
    """All bars share one live area, since two would overwrite each other. What is printed goes above it."""

    every_s = 0.1
    _lock = threading.RLock()
    _rows: ClassVar[dict["TerminalBar", "RenderableType"]] = {}
    _live: ClassVar["Live | None"] = None

    def __init__(self, title: str) -> None:
        self._title = title

    def show(self, done: int, total: int | None, text: str, *, last: bool = False) -> None:
        """The last row leaves the live area, and stays on the screen."""
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table

        row = Table.grid(Column(no_wrap=True), Column(), Column(no_wrap=True), padding=(0, 1))
        row.add_row(self._title, ProgressBar(total, done, width=24), text)
        with self._lock:
            self._rows[self] = row
            live = self._redraw()
            if last:
                self.hide()
                live.console.print(row)

    def hide(self) -> None:
        """Until the next `show`. Bytes that are written straight to the terminal would run into the bar."""
        with self._lock:
            if self._rows.pop(self, None) is None:
                return
            if self._rows:
                self._redraw()
            elif TerminalBar._live:
                live, TerminalBar._live = TerminalBar._live, None
                live.stop()

    @classmethod
    def _redraw(cls) -> "Live":
        from rich.console import Console, Group
        from rich.live import Live

        live = cls._live = cls._live or Live(
            console=Console(file=sys.stderr, soft_wrap=True, markup=False, highlight=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=_is_terminal(sys.stdout),
        )
        if not live.is_started:
            live.start()
            live.console.show_cursor()  # or a killed program would leave the terminal without one
        live.update(Group(*cls._rows.values()), refresh=True)
        return live


def bar(title: str) -> LogBar | NotebookBar | TerminalBar:
    """The kind that suits where this program runs."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookBar(title)
    return TerminalBar(title) if _is_terminal(sys.stderr) else LogBar(title)


def time_left(left: int, done: int, spent_s: float) -> str:
    return f"about {format_roughly(left * spent_s / done)} left"


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False

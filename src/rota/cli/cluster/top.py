"""`rota top`: its keys, and keeping it fresh."""

import os
import re
import select
import signal
import sys
import termios
import time
import tty

from rich.console import Console, Group, RenderableType
from rich.layout import Layout
from rich.live import Live
from rich.text import Text

from rota.cli.cluster.top_screen import Sight, render
from rota.client.api.client import Client
from rota.errors import RotaError, UnreachableError
from rota.model.dashboard_views import Curves, Overview, RunningTask
from rota.model.text import plain

_REFRESH_S = 1
_TASKS = 1_000
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
_MOVES = {
    "\x1b[A": -1,
    "\x1bOA": -1,
    "k": -1,
    "\x1b[B": 1,
    "\x1bOB": 1,
    "j": 1,
    "\x1b[5~": -10,
    "\x1b[6~": 10,
}
_VERBS = {"c": "cancel", "r": "requeue"}
_HELP = "↑↓ choose   enter output   c cancel   r requeue   q quit"


def print_once(client: Client) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)
    console.print(
        render(Sight(client.overview(), client.curves(), client.running(limit=_TASKS)), console.width)
    )


def watch(client: Client) -> None:
    top = _Top(client)
    modes = termios.tcgetattr(0)
    console = Console()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the screen is restored
    try:
        tty.setcbreak(0)
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                top.refresh()
                live.update(top.screen(console.width, console.height), refresh=True)
                if select.select([0], [], [], _REFRESH_S)[0]:
                    keys = _KEY.findall(os.read(0, 1_024).decode(errors="replace"))
                    if not keys or not all(map(top.press, keys)):
                        return
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, modes)


class _Top:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._due = 0.0
        self._sight = Sight(client.overview(), client.curves(), [])
        self._index = 0
        self._note = ""
        self._is_lost = False
        self._asked: tuple[str, str] | None = None  # a verb and its task, which stays whatever the list does
        self._looking_at: str | None = None

    @property
    def _chosen(self) -> str | None:
        return _name(self._sight.tasks[self._index]) if self._sight.tasks else None

    def refresh(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due, chosen = time.monotonic() + _REFRESH_S / 2, self._chosen
        ask = self._client._connection.request_once  # which neither waits for a server nor starts one
        try:
            self._sight = Sight(
                ask("GET", "/overview", Overview, timeout_s=5),
                ask("GET", "/overview/curves", Curves, timeout_s=5),
                ask("GET", "/running", list[RunningTask], {"limit": _TASKS}, timeout_s=5),
            )
        except UnreachableError:
            self._is_lost = True
            return
        names = list(map(_name, self._sight.tasks))
        self._is_lost = False
        self._index = names.index(chosen) if chosen in names else max(min(self._index, len(names) - 1), 0)

    def press(self, key: str) -> bool:
        """False leaves."""
        asked = self._asked
        self._asked = None
        self._note = ""
        if asked:
            if key in "yY":
                self._act(*asked)
        elif key in _VERBS and (task := self._looking_at or self._chosen):
            self._asked = _VERBS[key], task
        elif self._looking_at:
            self._looking_at = None
        elif key in _MOVES:
            self._index = max(min(self._index + _MOVES[key], len(self._sight.tasks) - 1), 0)
        elif key in "\n\rl":
            self._looking_at = self._chosen
        return key != "q" or bool(asked)

    def screen(self, width: int, height: int) -> RenderableType:
        if self._asked:
            footer = Text("{} task {}? y/n".format(*self._asked), "bold yellow")
        elif self._is_lost:
            footer = Text("the server does not answer; this is what it last said", "bold red")
        else:
            footer = Text(
                plain(self._note)
                or ("esc back   c cancel   r requeue   q quit" if self._looking_at else _HELP),
                "dim",
            )
        body = (
            self._output(self._looking_at, height - 2)
            if self._looking_at
            else render(self._sight, width, height, self._index)
        )
        layout = Layout()
        layout.split_column(Layout(body), Layout(footer, size=1))
        return layout

    def _output(self, task: str, count: int) -> RenderableType:
        try:
            data = (
                b""
                if self._is_lost
                else b"".join(piece.data for piece in self._client.logs(task, tail=count))
            )
            lines = [
                Text.from_ansi(line).plain for line in data.decode(errors="replace").splitlines()[-count:]
            ]
        except RotaError as error:
            lines = [str(error)]
        shown = (Text(plain(line.expandtabs()), no_wrap=True) for line in lines or ["(no output yet)"])
        return Group(Text(f"Output of task {task}", "bold"), *shown)

    def _act(self, verb: str, task: str) -> None:
        try:
            (self._client.cancel if verb == "cancel" else self._client.requeue)(task)
            self._note = f"task {task} is being stopped"
            if verb == "requeue":
                self._note += ", and will run again"
        except RotaError as error:
            self._note = str(error)
        self._due = 0


def _name(task: RunningTask) -> str:
    return f"{task.job}.{task.task}"

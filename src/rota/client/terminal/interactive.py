"""Joining this process's terminal to that of an interactive job."""

import contextlib
import os
import queue
import re
import select
import shutil
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from rota.client.api import interrupts
from rota.client.background.guard import Guard
from rota.client.notices import tell
from rota.client.submit.drafts import Draft
from rota.client.terminal.attachment import Attachment, Broken, Output
from rota.client.transport.connection import Connection
from rota.errors import RotaError, UnreachableError, UsageError
from rota.host import terminal_modes
from rota.model.jobs import submissions
from rota.model.jobs.consoles import Terminal
from rota.model.units import format_size
from rota.wire.consoles import BLOCK_BYTES, Greeted, Over, Screen, Waits

DETACH_KEY = "ctrl-]"
_QUIET_S = 2  # a break that lasts longer is mentioned
_END_OF_FILE = b"\x04"
# What a program has asked its terminal. Asked again in a replay, the answer would arrive as typing.
_QUESTION = re.compile(
    rb"\x1b\[[>=?]?[0-9;]*(?:[cn]|\$p)|\x1b\[>0?q|\x1b\][0-9;]+\?(?:\x07|\x1b\\)|\x1bP[$+]q.*?\x1b\\"
)


class _Parting(Enum):
    FINISHED = auto()
    DETACHED = auto()
    REPLACED = auto()


def own_shell() -> str:
    """By its name alone where that means the same, since a node may keep it elsewhere."""
    shell = os.environ.get("SHELL") or "bash"
    name = os.path.basename(shell)
    found = shutil.which(name)
    return name if found and os.path.realpath(found) == os.path.realpath(shell) else shell


def offer(draft: Draft) -> None:
    """Give the draft a terminal like this one. Nobody wants a shell run again in their absence."""
    draft.change_command(console=Terminal(*_size(), terminal_modes.read(0) if os.isatty(0) else {}))
    draft.change_policy(interactive=True, rerun=False, again_on=None, hold_on=None)
    submissions.check(draft.submission)


def parse_key(name: str) -> bytes:
    if name.lower() == "none":
        return b""
    if not (match := re.fullmatch(r"(?:CTRL[-+]|C-|\^)([A-Z\\\]^_])", name.upper())):
        raise UsageError(f"{name[:40]!r} is no key to detach with", "write it like ctrl-] or ctrl-q, or none")
    return bytes([ord(match[1]) - 64])


def attend(
    connection: Connection,
    job: int,
    key: str = DETACH_KEY,
    *,
    cancel_if_interrupted: bool,
    even_if_started: bool = False,
) -> bool:
    """Says whether the job has finished. If not, the user has been told how to return to it."""
    session = _Session(connection, job, key)
    try:
        parting = session.run()
    except KeyboardInterrupt:
        cancels = cancel_if_interrupted and (even_if_started or not session.has_started)
        tell(interrupts.cancel(connection, job) if cancels else interrupts.leave(str(job)))
        raise SystemExit(128 + signal.SIGINT) from None
    except UnreachableError as error:
        raise UnreachableError(
            error.message, f"job {job} goes on, and `rota attach {job}` returns to it"
        ) from None
    if parting is not _Parting.FINISHED:
        how = "detached" if parting is _Parting.DETACHED else "another terminal has attached"
        print(file=sys.stderr)
        tell(f"{how}; job {job} goes on, and `rota attach {job}` returns to it")
    return parting is _Parting.FINISHED


class _Session:
    """Until the task has started, the terminal is left as it is, so Ctrl-C raises KeyboardInterrupt."""

    def __init__(self, connection: Connection, job: int, key: str = DETACH_KEY) -> None:
        self.has_started = False
        self._connection = connection
        self._job = job
        self._key_name = key
        self._key = parse_key(key)
        self._screen = Screen()
        self._undo = b""
        self._wants_out = False

    def run(self) -> _Parting:
        with contextlib.ExitStack() as stack:
            self._tell_guard = stack.enter_context(_guarded())  # before any thread, since it forks
            self._link = link = Attachment(self._connection, self._job, piping=False, say=self._say)
            broken_at: float | None = None
            is_noted = False
            while True:
                try:
                    event = link.events.get(timeout=_QUIET_S / 4)
                except queue.Empty:
                    event = None
                if self._wants_out:
                    return _Parting.DETACHED
                match event:
                    case Output(data, _, _, is_replay):
                        self._show(_QUESTION.sub(b"", data) if is_replay else data)
                        link.shown(event)
                    case Greeted(missed_bytes=missed, prelude=prelude):
                        is_new = not self.has_started
                        if is_new:
                            self._start(stack)
                        if missed:
                            self._say(f"{format_size(missed)} of output was missed")
                        self._show(prelude if is_new or missed else b"")
                        link.resize(*_size(), redraw=is_noted or bool(missed) or (is_new and event.seen > 0))
                        broken_at = None
                        is_noted = False
                    case Waits(why) if not self.has_started:
                        tell(f"job {self._job} has not started: {why}")
                    case Broken():
                        broken_at = broken_at or time.monotonic()
                    case Over(replaced):
                        return _Parting.REPLACED if replaced else _Parting.FINISHED
                    case RotaError():
                        raise event
                if (
                    self.has_started
                    and broken_at
                    and not is_noted
                    and time.monotonic() > broken_at + _QUIET_S
                ):
                    self._say(f"the link to job {self._job} is broken; waiting for it")
                    is_noted = True

    def _start(self, stack: contextlib.ExitStack) -> None:
        self.has_started = True
        if os.isatty(0):
            if os.isatty(2) and self._key:
                tell(f"job {self._job}; {self._key_name} detaches")
            stack.callback(_restore, termios.tcgetattr(0), self._screen)
            self._tell_guard(b"\n")
            tty.setraw(0, termios.TCSADRAIN)
        # In a thread, because a handler may interrupt the very code that holds the link.
        resize = lambda *_: threading.Thread(target=self._link.resize, args=_size(), daemon=True).start()  # noqa: E731
        stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        threading.Thread(target=self._pass_keys, daemon=True).start()

    def _pass_keys(self) -> None:
        is_typed = os.isatty(0)
        link = self._link
        with contextlib.suppress(OSError):
            last = b"\n"
            while select.select([0], [], []) and (data := os.read(0, BLOCK_BYTES)):
                keys, detach, _ = data.partition(self._key) if is_typed and self._key else (data, b"", b"")
                if keys:
                    last = keys
                    link.write(keys, wait=link.is_linked or not is_typed)
                if detach:
                    break
            else:
                if not is_typed:  # within a line, the first only passes that line on
                    link.write(_END_OF_FILE * (1 if last.endswith(b"\n") else 2))
                    return
        self._wants_out = is_typed
        link.events.put(Broken())

    def _show(self, data: bytes) -> None:
        self._screen.follow(data)
        if (undo := self._screen.sequences(undo=True)) != self._undo:
            self._undo = undo
            self._tell_guard(undo + b"\n")
        rest = memoryview(data)
        while rest:
            select.select([], [1], [])
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(1, rest) :]

    def _say(self, text: str) -> None:
        if self.has_started:
            os.write(2, f"\r\n[rota: {text}]\r\n".encode())
        else:
            tell(text)


def _size() -> tuple[int, int]:
    size = next(
        (termios.tcgetwinsize(descriptor) for descriptor in (0, 1, 2) if os.isatty(descriptor)), (0, 0)
    )
    return size if all(size) else (24, 80)


def _restore(modes: list[Any], screen: Screen | bytes) -> None:
    undo = screen if isinstance(screen, bytes) else screen.sequences(undo=True)
    with contextlib.suppress(OSError, termios.error):  # the terminal may be gone
        termios.tcsetattr(0, termios.TCSANOW, modes)
        if os.isatty(1):
            os.write(1, undo)


@contextlib.contextmanager
def _guarded() -> Iterator[Any]:
    """A process that restores the terminal if this one is killed. It is told what to undo, a line each time."""
    if not os.isatty(0):
        yield lambda undo: None
        return
    modes = termios.tcgetattr(0)

    def restore_at_the_end(reader: int) -> None:
        undo = None
        with open(reader, "rb") as told:
            for line in told:
                undo = line[:-1]
        if undo is not None:
            _restore(modes, undo)

    guard = Guard(restore_at_the_end)
    try:
        yield lambda undo: os.write(guard.writer, undo)
    finally:
        guard.dismiss()
        os.close(guard.writer)

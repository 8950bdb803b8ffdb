"""What passes between a client and the console of its task.

The agent and the server only relay these, unread and without storing them. Each direction is a stream of numbered
bytes. Its sender keeps what is not acknowledged, and sends at most a window ahead, so nothing grows behind a slow
reader and a new link goes on where the last one broke.
"""

import re

from msgspec import Struct

from rota.wire.api import Problem

WINDOW_BYTES = 128 << 10
BLOCK_BYTES = 32 << 10
PATIENCE_S = 600  # of a client for its server, and of a pipe for its client


class _Message(Struct, frozen=True, tag=True):
    pass


class Greeting(_Message, frozen=True):
    """A client's first word."""

    client: str
    console: str | None  # the one that it has heard before
    received: int


class Greeted(_Message, frozen=True):
    console: str  # another for each attempt
    received: int  # of this client's input
    missed_bytes: int  # of the output, since it was last heard
    prelude: bytes  # what the output that is no longer kept has set on the screen
    first: int  # where the output goes on
    seen: int  # what lies before this has been shown before


class Data(_Message, frozen=True):
    data: bytes  # empty at the end of the input


class Taken(_Message, frozen=True):
    offset: int


class Resize(_Message, frozen=True):
    rows: int
    columns: int
    redraw: bool = False


ToConsole = Greeting | Data | Taken | Resize
FromConsole = Greeted | Data | Taken


class Waits(_Message, frozen=True):
    why: str


class Joined(_Message, frozen=True):
    """From here on, the client's messages reach the console."""


class Relayed(_Message, frozen=True):
    data: bytes


class Over(_Message, frozen=True):
    replaced: bool = False  # by another client; otherwise the job has finished


ToClient = Waits | Joined | Relayed | Over | Problem

_MODE = re.compile(rb"\x1b\[\?([0-9;]{1,40})([hl])")
# The cursor keys, wrapping, the cursor, the second screen, the mouse, focus and paste; and how each is at first.
_MODES = {1: False, 7: True, 25: True} | dict.fromkeys(
    (47, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1047, 1049, 2004), False
)


class Screen:
    """The modes that a program's output has switched on the terminal that shows it."""

    def __init__(self) -> None:
        self._modes, self._tail = dict(_MODES), b""

    def follow(self, data: bytes) -> None:
        data, self._tail = self._tail + data, (self._tail + data)[-48:]  # a sequence may span two pieces
        for numbers, letter in _MODE.findall(data):
            for number in filter(None, numbers.split(b";")):
                if int(number) in self._modes:
                    self._modes[int(number)] = letter == b"h"

    def after(self, data: bytes | bytearray) -> bytes:
        """What gives a new terminal the modes that hold once this has been shown too."""
        later = Screen()
        later._modes, later._tail = dict(self._modes), self._tail
        later.follow(bytes(data))
        return later.sequences(undo=False)

    def sequences(self, *, undo: bool) -> bytes:
        changed = (number for number, on in self._modes.items() if on != _MODES[number])
        return b"".join(b"\x1b[?%d%c" % (n, b"lh"[_MODES[n] == undo]) for n in changed)

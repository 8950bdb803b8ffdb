"""A task's terminal, or the pipe to its standard input, and the one client that is attached to it.

While a client is attached, the task waits for it as it would for a slow terminal. With none, the task goes on and
only its recent output is kept. What no client has seen by the end goes to the job's log.

Both ends number their bytes, say how far they have taken the other's, and send at most a window ahead of that.
"""

import contextlib
import fcntl
import os
import socket
import termios
import time

from msgspec import DecodeError, msgpack

from rota.host import terminal_modes
from rota.model.jobs.consoles import MAX_SIDE, Pipe, Terminal
from rota.model.jobs.tasks import Stream
from rota.model.units import format_duration
from rota.runner.slot_directory import Directory
from rota.wire import consoles, frames
from rota.wire.consoles import BLOCK_BYTES, WINDOW_BYTES, Data, Greeted, Greeting, Resize, Taken

_KEPT_BYTES = 4 * WINDOW_BYTES
_REPLAYED_BYTES = 64 << 10
_REDRAW_S = 0.05  # for a program to notice the wrong size, before it gets the right one
_MESSAGE: "msgpack.Decoder[consoles.ToConsole]" = msgpack.Decoder(consoles.ToConsole)


class Console:
    def __init__(self, kind: Terminal | Pipe, directory: Directory) -> None:
        self.is_terminal = isinstance(kind, Terminal)
        self._kind = kind
        self._listener = socket.socket(socket.AF_UNIX)
        with directory.address(directory.console) as address:
            self._listener.bind(address)
        self._listener.listen()
        self._peer: socket.socket | None = None
        self._heard = bytearray()
        self._unsent = bytearray()
        self._size = (kind.rows, kind.columns) if isinstance(kind, Terminal) else (0, 0)
        self._own_end: int | None = None
        self._task_end: int | None = None  # held too, so that neither end ever finds the other closed
        self._reset()

    def _reset(self) -> None:
        self._id = os.urandom(8).hex()
        self._client = ""
        self._is_greeted = False
        self._output = bytearray()  # the most recent
        self._screen = consoles.Screen()  # as of where `_output` starts
        self._first = 0  # the offset of that start
        self._sent = 0
        self._taken = 0  # by the client
        self._input = bytearray()
        self._received = 0
        self._input_ended = False
        self._alone_since = time.monotonic()
        self._was_cut_off = False
        self._resize_at: float | None = None

    def open(self) -> dict[str, int]:
        """For a new attempt. Gives those of its streams that lead here."""
        self.close()
        self._reset()
        if isinstance(self._kind, Terminal):
            self._own_end, self._task_end = os.openpty()
            terminal_modes.write(self._task_end, self._kind.modes)
            termios.tcsetwinsize(self._own_end, self._size)
        else:
            self._task_end, self._own_end = os.pipe()
        os.set_blocking(self._own_end, False)
        return dict.fromkeys(("stdin", *Stream) if self.is_terminal else ("stdin",), self._task_end)

    @staticmethod
    def take_control() -> None:
        """In the task's process, which leads a new session."""
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    @property
    def readers(self) -> list[int]:
        if self._task_end is None:
            return []
        found = [self._listener.fileno()]
        if self._peer:
            found.append(self._peer.fileno())
        if self.is_terminal and self._own_end and self._is_window_open:
            found.append(self._own_end)
        return found

    @property
    def writers(self) -> list[int]:
        found = []
        if self._peer and self._unsent:
            found.append(self._peer.fileno())
        if self._own_end and self._input:
            found.append(self._own_end)
        return found

    @property
    def deadline(self) -> float | None:
        awaits_client = not self.is_terminal and self._own_end and not self._peer and not self._input_ended
        return self._alone_since + consoles.PATIENCE_S if awaits_client else self._resize_at

    def flush(self) -> bool:
        """Pass on the output of a task that has ended. Says whether a client is yet to see the last of it."""
        while self.is_terminal and self._is_window_open and self._read():
            pass
        self._send()
        return self._is_greeted and self._taken < self._end

    def attend(self, readable: set[int]) -> None:
        if self._task_end is None:
            return
        if self._listener.fileno() in readable:
            self._hang_up()
            self._peer = self._listener.accept()[0]
            self._peer.setblocking(False)
        elif self._peer and self._peer.fileno() in readable:
            self._hear(self._peer)
        deadline = self.deadline
        if deadline and time.monotonic() >= deadline:
            if self.is_terminal:
                self._resize(redraw=False)
            else:
                self._input_ended = True
                self._was_cut_off = True
        self._write()
        if self._own_end in readable:
            self._read()
        self._send()

    def close(self) -> tuple[bytes, str | None]:
        """Gives the output that nobody has seen, and anything that the user should be told."""
        self._hang_up()
        while self.is_terminal and self._read():
            pass
        for descriptor in filter(None, (self._own_end, self._task_end)):
            os.close(descriptor)
        self._own_end = self._task_end = None
        unseen = bytes(self._output[max(self._taken - self._first, 0) :])
        note = None
        if self._was_cut_off:
            note = f"its input was ended after {format_duration(consoles.PATIENCE_S)} without `rota run`"
        elif self._taken < self._first:
            note = "of what it wrote while detached, only the end is kept"
        return unseen, note

    @property
    def _end(self) -> int:
        return self._first + len(self._output)

    @property
    def _is_window_open(self) -> bool:
        return not self._is_greeted or self._end - self._taken < WINDOW_BYTES

    def _hear(self, peer: socket.socket) -> None:
        try:
            data = peer.recv(WINDOW_BYTES)
            if not data:
                raise ConnectionError
            self._heard += data
            messages, used = frames.unpack(self._heard, _MESSAGE)
            del self._heard[:used]
            for message in messages:
                self._obey(message)
            if max(len(self._heard), len(self._input), len(self._unsent)) > _KEPT_BYTES:
                raise ConnectionError  # it does not keep to the window
        except BlockingIOError:
            pass
        except (ConnectionError, DecodeError):
            self._hang_up()

    def _obey(self, message: consoles.ToConsole) -> None:
        match message:
            case Greeting():
                self._greet(message)
            case _ if not self._is_greeted:
                raise ConnectionError
            case Data(data) if not self._input_ended:
                self._input += data
                self._received += len(data)
                self._input_ended = not data
            case Taken(offset):
                self._taken = max(self._taken, min(offset, self._sent))
            case Resize(rows, columns, redraw) if self.is_terminal:
                self._size = min(max(rows, 0), MAX_SIDE), min(max(columns, 0), MAX_SIDE)
                self._resize(redraw=redraw)

    def _greet(self, greeting: Greeting) -> None:
        if greeting.client != self._client:
            self._client = greeting.client
            self._received = 0
            self._input.clear()
        resumes = greeting.console == self._id
        recent_past = min(self._taken, self._end - _REPLAYED_BYTES)  # which a new client sees too
        wanted = min(greeting.received, self._end) if resumes else recent_past
        self._sent = max(wanted, self._first)
        prelude = self._screen.after(self._output[: self._sent - self._first])
        missed = self._sent - wanted if resumes else 0
        self._tell(Greeted(self._id, self._received, missed, prelude, self._sent, self._taken))
        self._taken = self._sent
        self._is_greeted = True
        self._tell(Taken(self._received - len(self._input)))

    def _resize(self, *, redraw: bool) -> None:
        """Full-screen programs repaint only for a size that differs."""
        assert self._own_end
        rows, columns = self._size
        is_nudged = redraw and rows > 1 and termios.tcgetwinsize(self._own_end) == self._size
        termios.tcsetwinsize(self._own_end, (rows - 1 if is_nudged else rows, columns))
        self._resize_at = time.monotonic() + _REDRAW_S if is_nudged else None

    def _write(self) -> None:
        if self._own_end and self._input:
            with contextlib.suppress(BlockingIOError):
                del self._input[: os.write(self._own_end, self._input)]
                self._tell(Taken(self._received - len(self._input)))
        if self._own_end and self._input_ended and not self._input and not self.is_terminal:
            os.close(self._own_end)
            self._own_end = None

    def _read(self) -> bool:
        try:
            data = os.read(self._own_end, BLOCK_BYTES) if self._own_end else b""
        except OSError:  # there is nothing yet, or the terminal was hung up
            return False
        self._output += data
        extra = len(self._output) - _KEPT_BYTES
        if extra > 0:
            self._screen.follow(bytes(self._output[:extra]))
            del self._output[:extra]
            self._first += extra
        return bool(data)

    def _tell(self, message: consoles.FromConsole) -> None:
        if self._peer:
            self._unsent += frames.pack(message)

    def _send(self) -> None:
        while self._is_greeted and self._sent < min(self._end, self._taken + WINDOW_BYTES):
            start = self._sent - self._first
            block = self._output[start : start + BLOCK_BYTES]
            self._tell(Data(bytes(block)))
            self._sent += len(block)
        if self._peer and self._unsent:
            try:
                del self._unsent[: self._peer.send(self._unsent)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._hang_up()

    def _hang_up(self) -> None:
        if self._peer:
            self._peer.close()
            self._alone_since = time.monotonic()
        self._peer = None
        self._is_greeted = False
        self._heard.clear()
        self._unsent.clear()

"""A client's link to the console of its task, made again whenever it breaks.

One thread reads the link, so that the server's pings are answered however slowly the output is taken. Any other
may write. Input is numbered from the client's first byte, and kept until the task's node has it.
"""

import contextlib
import os
import queue
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO, NamedTuple
from urllib.parse import urlencode

from msgspec import msgpack

from rota.client.notices import tell
from rota.client.transport import own_task
from rota.client.transport.connection import Connection
from rota.client.transport.websocket import WebSocket
from rota.errors import RefusedError, RotaError
from rota.model.units import format_size
from rota.model.version import PROTOCOL
from rota.net import silence
from rota.wire import consoles, frames
from rota.wire.api import Problem
from rota.wire.consoles import WINDOW_BYTES, Data, Greeted, Greeting, Over, Resize, Taken, Waits

_REPLAYABLE_BYTES = 256 << 20  # of a pipe's input, for the next attempt
_TO_CLIENT = msgpack.Decoder(list[consoles.ToClient])
_FROM_CONSOLE: "msgpack.Decoder[consoles.FromConsole]" = msgpack.Decoder(consoles.FromConsole)


class Output(NamedTuple):
    data: bytes
    end: int  # to pass to `shown`
    console: str
    is_replay: bool


class Broken(NamedTuple):
    pass


Event = Waits | Greeted | Output | Broken | Over | RotaError


class Attachment:
    def __init__(
        self, connection: Connection, job: int, *, piping: bool, say: Callable[[str], None] = tell
    ) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._connection = connection
        self._job = job
        self._piping = piping
        self._client = os.urandom(8).hex()
        self._console = ""
        self._received = self._seen = 0
        self._state = threading.Condition()  # guards the link and the input
        self._link: WebSocket | None = None  # once the console has answered
        self._input = tempfile.SpooledTemporaryFile(4 * WINDOW_BYTES)  # noqa: SIM115
        weakref.finalize(self, _discard, self._input)
        self._first = self._taken = self._sent = self._end = 0  # offsets in the input
        self._base = 0  # what the console calls offset zero
        self._has_ended = self._end_is_sent = False
        threading.Thread(target=silence.reported_to(say)(self._keep), daemon=True).start()

    def write(self, data: bytes, *, wait: bool = True) -> None:
        """Empty data ends the input. Without `wait`, what does not fit the window is dropped."""
        with self._state:
            if not self._state.wait_for(lambda: self._end - self._taken < WINDOW_BYTES, None if wait else 0):
                return
            if self._taken - self._first > (_REPLAYABLE_BYTES if self._piping else WINDOW_BYTES):
                kept = self._read(self._taken, self._end)
                self._input.seek(0)
                self._input.truncate()
                self._input.write(kept)
                self._first = self._taken
            self._input.seek(0, os.SEEK_END)
            self._input.write(data)
            self._input.flush()  # so that a full disk fails here, and is not taken for a broken link
            self._end += len(data)
            self._has_ended = not data
            self._send_input()

    @property
    def is_linked(self) -> bool:
        return self._link is not None

    def shown(self, output: Output) -> None:
        if output.console == self._console:
            self._tell(Taken(output.end))

    def resize(self, rows: int, columns: int, *, redraw: bool = False) -> None:
        self._tell(Resize(rows, columns, redraw))

    def _tell(self, message: consoles.ToConsole) -> None:
        if link := self._link:
            link.send(frames.pack(message))

    def _read(self, first: int, stop: int) -> bytes:
        self._input.seek(first - self._first)
        return self._input.read(stop - first)

    def _send_input(self) -> None:
        while self._link and self._sent < (stop := min(self._end, self._taken + WINDOW_BYTES)):
            block = self._read(self._sent, min(stop, self._sent + consoles.BLOCK_BYTES))
            self._sent += len(block)
            self._tell(Data(block))
        if self._link and self._has_ended and self._sent == self._end and not self._end_is_sent:
            self._end_is_sent = True
            self._tell(Data(b""))

    def _keep(self) -> None:
        again = False
        try:
            while True:
                query = {"protocol": PROTOCOL, "client": self._client, "piping": self._piping, "again": again}
                query["waiter"] = own_task.slot()
                target = f"/jobs/{self._job}/console?{urlencode(query)}"
                link = self._connection.persist(
                    lambda target=target: WebSocket(self._connection.address, target),  # type: ignore[misc]
                    resuming=again,
                )
                try:
                    self.events.put(self._converse(link))
                    return
                except OSError:
                    self.events.put(Broken())
                finally:
                    self._link = None
                    again = True
                    link.close()
                time.sleep(0.02)
        except RotaError as error:
            self.events.put(error)
        except Exception as error:  # whoever waits for events would wait for ever
            self.events.put(RotaError(f"the link to job {self._job} failed here: {error}"))

    def _converse(self, link: WebSocket) -> Over:
        heard = bytearray()
        while True:
            for message in (each for data in link.receive() for each in _TO_CLIENT.decode(data)):
                if isinstance(message, Over):
                    return message
                if isinstance(message, Problem):
                    raise message.error()
                if isinstance(message, Waits):
                    self.events.put(message)
                elif isinstance(message, consoles.Joined):
                    link.send(frames.pack(Greeting(self._client, self._console, self._received)))
                else:
                    heard += message.data
                    said, used = frames.unpack(heard, _FROM_CONSOLE)
                    del heard[:used]
                    for each in said:
                        self._hear(link, each)

    def _hear(self, link: WebSocket, message: consoles.FromConsole) -> None:
        if isinstance(message, Data):
            is_replay = self._received < self._seen
            self._received += len(message.data)
            self.events.put(Output(message.data, self._received, self._console, is_replay))
            return
        with self._state:
            if isinstance(message, Taken):
                self._taken = self._base + message.offset
            else:
                self._resume(message)
                self._link = link
                self.events.put(message)
            self._send_input()
            self._state.notify_all()

    def _resume(self, greeted: Greeted) -> None:
        if self._console and (
            greeted.console != self._console or self._base + greeted.received < self._taken
        ):
            # Another attempt gets a pipe's input from its start, and none of the keys that were typed before.
            if self._piping and self._first:
                raise RefusedError(
                    f"its task runs again, and only {format_size(_REPLAYABLE_BYTES)} of input is kept for that",
                    "pass the input with --stdin FILE",
                )
            self._base = self._taken = 0 if self._piping else self._end
        self._console = greeted.console
        self._received = greeted.first
        self._seen = greeted.seen
        self._sent = self._base + greeted.received
        self._end_is_sent = False


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what a full disk has refused
        file.close()

"""The runner's link to whichever agent is alive. Orders come by socket; reports leave by the journal."""

import contextlib
import socket
import time

from msgspec import msgpack
from msgspec.structs import replace

from rota.runner.directory import Directory
from rota.wire import frames
from rota.wire.slots import Made, Order, Report

_ORDER: "msgpack.Decoder[Order]" = msgpack.Decoder(Order)
_ENTRIES_TOGETHER = 200  # so that even the longest paths fit one read of the journal


class Link:
    def __init__(self, listener: socket.socket) -> None:
        self.alone_since: float | None = None
        self._listener = listener
        self._agent: socket.socket | None = None
        self._buffer = bytearray()

    @property
    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *([self._agent.fileno()] if self._agent else [])]

    def receive(self, readable: list[int]) -> list[Order]:
        if self._listener.fileno() in readable:
            self._hang_up()
            self._agent, self.alone_since = self._listener.accept()[0], None
            return []
        if not self._agent or self._agent.fileno() not in readable:
            return []
        try:
            data = self._agent.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            self._hang_up()
        self._buffer += data
        orders, used = frames.unpack(self._buffer, _ORDER)
        del self._buffer[:used]
        return orders

    def ring(self) -> None:
        """Say that the journal has grown. An agent that misses this reads it when it connects."""
        if self._agent:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self._agent.send(b"\0", socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._hang_up()
        self._listener.close()

    def _hang_up(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent, self.alone_since = None, time.monotonic()
        self._buffer.clear()  # half an order; the server repeats it


class Journal:
    """Reports, in a file, so that they outlive both the runner and the agent."""

    def __init__(self, directory: Directory, link: Link) -> None:
        self._file = directory.journal.open("xb")
        self._link = link
        self._unannounced = False

    def add(self, report: Report) -> None:
        self._file.write(frames.pack(report))
        self._file.flush()
        self._unannounced = True

    def add_files(self, made: Made) -> None:
        for first in range(0, len(made.entries), _ENTRIES_TOGETHER):
            self.add(replace(made, entries=made.entries[first : first + _ENTRIES_TOGETHER]))

    def announce(self) -> None:
        if self._unannounced:
            self._unannounced = False
            self._link.ring()

"""The runner's link to whichever agent is alive. Orders come by socket; reports leave by the journal."""

import socket
import time
from array import array
from collections.abc import Collection

from msgspec import msgpack

from rota.wire import frames
from rota.wire.slots import Order

_ORDER: "msgpack.Decoder[Order]" = msgpack.Decoder(Order)


class Link:
    def __init__(self, listener: socket.socket) -> None:
        self.alone_since: float | None = None
        self._listener = listener
        self._agent: socket.socket | None = None
        self._buffer = bytearray()
        self._overflow: int | None = None
        self._owes_overflow = False  # to the agent that is connected

    @property
    def descriptors(self) -> list[int]:
        if self._agent:
            return [self._listener.fileno(), self._agent.fileno()]
        return [self._listener.fileno()]

    def receive(self, readable: Collection[int]) -> list[Order]:
        if self._listener.fileno() in readable:
            self._hang_up()
            self._agent, _ = self._listener.accept()
            self.alone_since = None
            if self._overflow is not None:
                self.share_overflow(self._overflow)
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

    def notify(self) -> None:
        """Say that the journal has grown. An agent that misses this reads it when it connects."""
        if not self._agent:
            return
        try:
            if self._overflow is not None and self._owes_overflow:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [self._overflow])
                self._agent.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT)
                self._owes_overflow = False
            else:
                self._agent.send(b"\0", socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            pass  # it has earlier notices to read, or has gone

    def share_overflow(self, descriptor: int) -> None:
        """Every agent from now on gets the file in which the journal goes on."""
        self._overflow = descriptor
        self._owes_overflow = True
        self.notify()

    def close(self) -> None:
        self._hang_up()
        self._listener.close()

    def _hang_up(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent = None
        self.alone_since = time.monotonic()
        self._buffer.clear()  # half an order; the server repeats it

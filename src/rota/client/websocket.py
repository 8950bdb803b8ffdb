"""A blocking WebSocket for one reading thread and one writing thread.

The library's own threaded client reads in a third thread, and each handover adds to a call's round trip.
"""

import contextlib
import socket
import threading
from pathlib import Path

from websockets.client import ClientProtocol
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from rota.errors import UnreachableError
from rota.wire import http
from rota.wire.api import PREFIX


class WebSocket:
    def __init__(self, address: Path, target: str) -> None:
        self._socket = http.connect(address)
        self._protocol = ClientProtocol(parse_uri(f"ws://localhost{PREFIX}{target}"), max_size=None)
        self._lock = threading.Lock()
        self._parts: list[bytes] = []
        self._messages: list[bytes] = []
        try:
            self._protocol.send_request(self._protocol.connect())
            self._flush()
            while self._protocol.state is State.CONNECTING:
                self._read()
        except OSError as error:
            self._socket.close()
            raise UnreachableError(f"the server at {address} stopped answering: {error}") from None

    def send(self, message: bytes) -> None:
        """If the link is broken, `receive` says so."""
        try:
            with self._lock:
                self._protocol.send_binary(message)
                self._flush()
        except (OSError, WebSocketException):
            self.interrupt()

    def receive(self) -> list[bytes]:
        """The messages that have arrived, at least one. The server's pings keep this from timing out."""
        while not self._messages:
            self._read()
        messages, self._messages = self._messages, []
        return messages

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            self._socket.close()

    def _read(self) -> None:
        if self._protocol.state in (State.CLOSING, State.CLOSED) or self._protocol.handshake_exc:
            raise ConnectionError(self._protocol.handshake_exc or "the server closed the link")
        data = self._socket.recv(1 << 17)
        if not data:
            raise ConnectionError("the server closed the link")
        with self._lock:
            self._protocol.receive_data(data)
            events = self._protocol.events_received()
            self._flush()
        for event in events:
            if isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                self._parts.append(bytes(event.data))
                if event.fin:
                    self._messages.append(b"".join(self._parts))
                    self._parts.clear()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)

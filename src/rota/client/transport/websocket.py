"""A blocking WebSocket for one reading thread and one writing thread.

The library's own threaded client reads in a third thread, and each handover adds to a call's round trip.
"""

import contextlib
import select
import socket
import ssl
import threading

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from rota.errors import DeniedError
from rota.net import http, silence
from rota.net.connecting import connect, network_fault
from rota.wire.addresses import Address
from rota.wire.api import PREFIX

_PING_AFTER_S = 1


class WebSocket:
    def __init__(self, address: Address, target: str) -> None:
        self._address = address
        self._socket = connect(address, http.TIMEOUT_S)[0]
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._protocol = ClientProtocol(parse_uri(f"ws://localhost{PREFIX}{target}"), max_size=None)
        self._lock = threading.Lock()
        self._parts: list[bytes] = []
        self._messages: list[bytes] = []
        try:
            request = self._protocol.connect()
            request.headers.update(address.headers)
            self._protocol.send_request(request)
            self._flush()
            while self._protocol.state is State.CONNECTING:
                self._read()
        except OSError as error:
            self._socket.close()
            if isinstance(self._protocol.handshake_exc, InvalidStatus):
                raise DeniedError("the server no longer accepts this client's credential") from None
            raise network_fault(address, error) from None

    def send(self, message: bytes) -> None:
        """If the link is broken, `receive` says so."""
        try:
            with self._lock:
                self._protocol.send_binary(message)
                self._flush()
        except (OSError, WebSocketException):
            self.interrupt()

    def receive(self) -> list[bytes]:
        """The messages that have arrived, at least one."""
        while not self._messages:
            self._read()
        messages, self._messages = self._messages, []
        return messages

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # under TLS, which is in use

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            self._socket.close()

    def _read(self) -> None:
        if self._protocol.state in (State.CLOSING, State.CLOSED) or self._protocol.handshake_exc:
            raise ConnectionError(self._protocol.handshake_exc or "the server closed the link")
        data = self._read_tls() if isinstance(self._socket, ssl.SSLSocket) else self._read_plain()
        if not data:
            raise ConnectionError("the server closed the link")
        silence.heard_from(self._address)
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

    def _wait_for_data(self) -> None:
        if self._readable.poll(1000 * _PING_AFTER_S):
            return
        self._ping()
        if self._readable.poll(1000 * (silence.PATIENCE_S - _PING_AFTER_S)):
            return
        silence.report_silent(self._address, self._socket)
        if not self._readable.poll(1000 * (http.TIMEOUT_S - silence.PATIENCE_S)):
            raise TimeoutError("the server is silent")

    def _ping(self) -> None:
        """Unless that would block, as it does behind what a stopped server has not read."""
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        if self._lock.acquire(blocking=False):
            try:
                if self._protocol.state is State.OPEN and writable.poll(0):
                    self._protocol.send_ping(b"")
                    self._flush()
            finally:
                self._lock.release()

    def _read_plain(self) -> bytes:
        self._wait_for_data()
        return self._socket.recv(1 << 17)

    def _read_tls(self) -> bytes:
        """Two threads must not be inside one TLS connection, so this waits outside the lock and reads inside."""
        parts: list[bytes] = []
        while not parts:
            self._wait_for_data()
            with self._lock, contextlib.suppress(ssl.SSLWantReadError), contextlib.ExitStack() as after:
                self._socket.setblocking(False)
                after.callback(self._socket.settimeout, http.TIMEOUT_S)
                while not parts or (parts[-1] and len(parts) < 64):
                    parts.append(self._socket.recv(1 << 14))  # a whole record, so none stays hidden from poll
        return b"".join(parts)

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)

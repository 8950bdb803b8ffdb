"""Blocking HTTP to the server. This uses http.client, because importing httpx costs more than a submit.

Whatever goes wrong on the network is an UnreachableError, and worth another try. What goes wrong here, like
a file that cannot be read or written or a lack of descriptors, stays an OSError for the caller to name.
"""

import contextlib
import http.client
import io
import os
import signal
import socket
import ssl
from collections.abc import Hashable, Iterator, Mapping
from functools import cache, partial
from typing import IO, Any, TypeVar, cast
from urllib.parse import unquote, urlencode

import msgspec

from rota.errors import RotaError
from rota.net import silence
from rota.net.connecting import connect, network_fault
from rota.wire.addresses import Address
from rota.wire.api import PREFIX, WARNING_HEADER, Problem

T = TypeVar("T")
TIMEOUT_S = 60
BLOCK_BYTES = 1 << 20
HEARTBEAT = "rota-heartbeat"  # the header that asks for a "100 Continue" each second until the reply
Content = list[bytes] | IO[bytes]


class _Link:
    """The socket as http.client uses it. Only here is it known that an OSError is the network's."""

    def __init__(self, address: Address, connection: socket.socket, timeout_s: float) -> None:
        self._address, self._socket, self._timeout_s = address, connection, timeout_s

    def sendall(self, data: bytes) -> None:
        left = memoryview(data).cast("B")
        try:
            while left:
                send = partial(self._socket.send, left[:BLOCK_BYTES])
                left = left[silence.patiently(self._address, self._socket, send, self._timeout_s) :]
        except (ConnectionError, ssl.SSLEOFError):
            raise _HungUpError from None
        except OSError as error:
            raise network_fault(self._address, error) from None

    def receive_into(self, buffer: Any) -> int:
        receive = partial(self._socket.recv_into, buffer)
        try:
            count = silence.patiently(self._address, self._socket, receive, self._timeout_s)
        except OSError as error:
            raise network_fault(self._address, error) from None
        if count:
            silence.heard_from(self._address)
        return count

    def makefile(self, mode: str) -> IO[bytes]:
        return io.BufferedReader(_Replies(self))

    def close(self) -> None:
        """The socket is its exchange's. http.client closes this before it has read a connection's last reply."""


class _Replies(io.RawIOBase):
    """It has no `close` of its own: a stream's finalizer would call that, and drop a Ctrl-C that came meanwhile."""

    def __init__(self, link: _Link) -> None:
        self._link = link

    def readinto(self, buffer: Any) -> int:
        return self._link.receive_into(buffer)

    def readable(self) -> bool:
        return True


class _HungUpError(Exception):
    """The server takes no more of a request."""


@contextlib.contextmanager
def exchange(
    address: Address,
    method: str,
    path: str,
    query: Mapping[str, Any] | None = None,
    body: Content | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Iterator[http.client.HTTPResponse]:
    """Send one request, and give its successful reply to read."""
    target = PREFIX + path
    if given := {name: value for name, value in (query or {}).items() if value is not None}:
        target += "?" + urlencode(given, doseq=True)
    headers = address.headers | {"Content-Length": str(_rewind(body))}
    if given.get("wait"):
        headers[HEARTBEAT] = "1"
    connection = http.client.HTTPConnection("localhost", blocksize=BLOCK_BYTES)
    with connect(address, timeout_s)[0] as connected, contextlib.closing(connection):
        connection.sock = _Link(address, connected, timeout_s)
        try:
            with contextlib.suppress(_HungUpError):  # an early refusal is still there to be read
                connection.request(method, target, body, headers)
            with connection.getresponse() as response:
                if warning := response.getheader(WARNING_HEADER):
                    silence.warn(unquote(warning))
                if response.status >= 400:
                    raise _error(response)
                yield response
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
        except http.client.HTTPException as error:
            raise network_fault(address, error) from None


def request(
    address: Address,
    method: str,
    path: str,
    reply: type[T],
    query: Mapping[str, Any] | None = None,
    body: object = None,
    timeout_s: float = TIMEOUT_S,
) -> T:
    """An exchange of JSON."""
    encoded = None if body is None else [msgspec.json.encode(body)]
    with exchange(address, method, path, query, encoded, timeout_s) as response:
        decoded: T = _decoder(cast(Hashable, reply)).decode(response.read())
        return decoded


@cache
def _decoder(reply: Any) -> "msgspec.json.Decoder[Any]":
    """msgspec drops a Ctrl-C that comes while it inspects a type, so that is held back meanwhile."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return msgspec.json.Decoder(reply)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _rewind(body: Content | None) -> int:
    """Make the body ready to be sent, maybe again, and give its size."""
    if body is None or isinstance(body, list):
        return sum(map(len, body or ()))
    size = body.seek(0, os.SEEK_END)
    body.seek(0)
    return size


def _error(response: http.client.HTTPResponse) -> RotaError:
    try:
        return msgspec.json.decode(response.read(), type=Problem).error()
    except msgspec.DecodeError:
        return RotaError(f"the server answered {response.status} {response.reason}")


def put_blob(address: Address, blob: str, body: Content, job: int | None = None) -> bool:
    """A node says which job the blob is for. False if the server had it, and so has not seen this body."""
    with exchange(address, "POST", f"/blobs/{blob}/renew", {"job": job}) as reply:
        known = msgspec.json.decode(reply.read())
    if not known:
        with exchange(address, "PUT", f"/blobs/{blob}", {"job": job}, body) as reply:
            reply.read()
    return not known

"""Blocking HTTP to the server. This uses http.client, because importing httpx costs more than a submit."""

import contextlib
import http.client
import os
import ssl
from collections.abc import Iterator, Mapping
from typing import IO, Any, TypeVar
from urllib.parse import urlencode

import msgspec

from rota.errors import RotaError, UnreachableError
from rota.wire.addresses import Address, connect
from rota.wire.api import PREFIX, Problem

T = TypeVar("T")
TIMEOUT_S = 60
BLOCK_BYTES = 1 << 20
Content = list[bytes] | IO[bytes]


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
    with contextlib.closing(http.client.HTTPConnection("localhost", blocksize=BLOCK_BYTES)) as connection:
        connection.sock = connect(address, timeout_s)[0]
        try:
            # An early refusal is still there to be read.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                connection.request(
                    method, target, body, address.headers | {"Content-Length": str(_rewind(body))}
                )
            response = connection.getresponse()
            if response.status >= 400:
                raise _error(response)
            yield response
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
        except (ConnectionError, TimeoutError, ssl.SSLError, http.client.HTTPException) as error:
            raise UnreachableError(f"the server at {address} stopped answering: {error}") from None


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
        return msgspec.json.decode(response.read(), type=reply)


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


def put_blob(address: Address, blob: str, body: Content, job: int | None = None) -> None:
    """A node says which job the blob is for."""
    with exchange(address, "POST", f"/blobs/{blob}/renew", {"job": job}) as reply:
        known = msgspec.json.decode(reply.read())
    if not known:
        with exchange(address, "PUT", f"/blobs/{blob}", {"job": job}, body) as reply:
            reply.read()

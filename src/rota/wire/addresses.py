"""Where a server is, the hash of its certificate, and the tokens that carry both."""

import base64
import zlib
from typing import Literal

import msgspec

from rota.errors import UsageError

DEFAULT_PORT = 7682
Kind = Literal["join", "login"]
_USED_BY = {"join": "`rota agent`", "login": "`rota login`"}


class Address(msgspec.Struct, frozen=True, array_like=True):
    endpoints: tuple[str, ...]  # each HOST:PORT, or the path of a Unix socket
    pin: str | None = None
    secret: str | None = None
    announced: bool = False  # it can also be found by mDNS

    def __repr__(self) -> str:
        return ", ".join(self.endpoints if self.pin else self.endpoints[:1])  # a home has a spare socket

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.secret}"} if self.secret else {}


def encode_token(kind: Kind, address: Address) -> str:
    body = msgspec.msgpack.encode(address)
    return f"rota-{kind}-{base64.urlsafe_b64encode(zlib.crc32(body).to_bytes(4) + body).decode().rstrip('=')}"


def decode_token(kind: Kind, token: str) -> Address:
    token = "".join(token.split())  # a mail program may have folded it
    for other, user in _USED_BY.items():
        if other != kind and token.startswith(f"rota-{other}-"):
            raise UsageError(f"this is a token for {user}, not for {_USED_BY[kind]}")
    if not token.startswith(f"rota-{kind}-"):
        raise UsageError(f"this is not a token: one for {_USED_BY[kind]} starts with rota-{kind}-")
    try:
        data = base64.urlsafe_b64decode(token.removeprefix(f"rota-{kind}-") + "===")
        if zlib.crc32(data[4:]).to_bytes(4) == data[:4]:
            return msgspec.msgpack.decode(data[4:], type=Address)
    except (ValueError, msgspec.DecodeError):
        pass
    raise UsageError("the token is damaged or cut short", "copy all of it again")


def split_endpoint(text: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """HOST, HOST:PORT, :PORT, PORT, an IPv6 address, or [IPV6]:PORT."""
    host, colon, port = text.rpartition(":")
    if not text.isdigit() and (not colon or text.endswith("]") or (":" in host and not host.endswith("]"))):
        host, port = text, str(default_port)
    if (
        not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65_536)
        or "/" in host
        or " " in host
    ):
        raise UsageError(
            f"{text!r} is not an address", f"write it like head:{DEFAULT_PORT} or [::]:{DEFAULT_PORT}"
        )
    return host.strip("[]"), int(port)


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

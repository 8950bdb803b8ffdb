"""The sockets that the server listens on. Behind some a caller is its Unix account; the rest ask for a token."""

import asyncio
import contextlib
import socket
from collections.abc import Generator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from rota.errors import DeniedError, RefusedError, UsageError
from rota.host import time_scale
from rota.host.socket_peers import peer_of
from rota.model.units import format_size
from rota.net.http import HEARTBEAT
from rota.server.auth.guard import Caller
from rota.server.routes.app import UID
from rota.server.service import Service
from rota.wire.api import MAX_MESSAGE_BYTES, WARNING_HEADER, Problem

HEAD_S = 10
_BODY_PAUSE_S = 60
MAX_HEAD_BYTES = 64 << 10
_ASKS_FOR_HEARTBEATS = HEARTBEAT.encode(), b"1"
_MOST_HEARTBEATS = 50  # the longest poll; a request that takes longer is stuck, and its client should notice


class _LimitedHttp(HttpToolsProtocol):
    """uvicorn would wait for a request's head for ever, and keep all of it."""

    _head_bytes: int | None = 0  # None while a body is read

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(time_scale.deadline(HEAD_S), self._refuse, 408, "came too slowly")

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(431, f"is over {format_size(MAX_HEAD_BYTES)}")
        elif self._head_bytes and self._timer.cancelled():
            self._timer = self.loop.call_later(
                time_scale.deadline(HEAD_S), self._refuse, 408, "came too slowly"
            )

    def on_headers_complete(self) -> None:
        self._timer.cancel()
        self._head_bytes = None
        super().on_headers_complete()
        if self.cycle and _ASKS_FOR_HEARTBEATS in self.headers:
            self.loop.call_later(1, self._beat, self.cycle, _MOST_HEARTBEATS)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _beat(self, cycle: Any, left: int) -> None:
        """By this a client tells a long poll from a stopped server."""
        if left and not (cycle.response_started or self.pipeline or self.transport.is_closing()):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.loop.call_later(1, self._beat, cycle, left - 1)

    def _refuse(self, status: int, what: str) -> None:
        if not self.transport.is_closing():
            body = msgspec.json.encode(Problem("usage", f"the head of the request {what}"))
            self.transport.write(
                b"HTTP/1.1 %d Refused\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)
            )
            self.transport.close()


class _WebSocket(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """uvicorn would raise for one that its peer has begun to close, and the server would end in disorder."""
        if not self.transport.is_closing():
            super().shutdown()


class Listener(uvicorn.Server):
    """uvicorn, without its signal handlers and its ten ticks a second."""

    def __init__(self, app: Any, service: Service, *, by_account: bool = False, **tls: Any) -> None:
        self.open = asyncio.Event()
        self._app = app
        self._service = service
        self._by_account = by_account
        config = uvicorn.Config(
            self._enter,
            interface="asgi3",
            http=_naming_peer(_LimitedHttp) if by_account else _LimitedHttp,
            ws=_naming_peer(_WebSocket) if by_account else _WebSocket,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_ping_interval=5,
            ws_ping_timeout=time_scale.deadline(10),
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            **tls,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        self.open.set()
        await self._service.stopping.wait()
        await asyncio.sleep(0.005)  # the last replies and orders leave first

    def _warning(self, caller: Caller) -> str | None:
        damage = self._service.writer.store.damage
        return self._service.disk_warning.text or damage.warning(caller.grant.owner, is_admin=caller.is_admin)

    async def _enter(self, scope: Any, receive: Any, send: Any) -> None:
        """Around each request: its account, a limit on pauses, warnings, and the end of its credential."""
        task = asyncio.current_task()
        answered = False
        assert task
        scope[UID] = scope["client"][1] if self._by_account else None

        async def sending(message: Any) -> None:
            nonlocal answered
            answered = True
            if _may_be_warned(scope, message) and (warning := self._warning(scope["auth"])):
                message["headers"] = [*message["headers"], (WARNING_HEADER.encode(), quote(warning).encode())]
            await send(message)

        async def receiving() -> Any:
            if answered or scope["type"] != "http":
                return await receive()
            try:
                async with asyncio.timeout(_BODY_PAUSE_S):
                    message = await receive()
            except TimeoutError:
                raise UsageError(f"the body of the request paused for over {_BODY_PAUSE_S} s") from None
            if message["type"] == "http.disconnect" and not answered:
                raise UsageError("the request was cut short")
            return message

        try:
            await self._app(scope, receiving, sending)
        except asyncio.CancelledError:
            if self._service.stopping.is_set():
                raise
            task.uncancel()
            with contextlib.suppress(OSError, RuntimeError):  # the peer has gone too
                for message in _refusal_messages(scope["type"], answered):
                    await send(message)
        finally:
            self._service.auth.connections.pop(task, None)


def _may_be_warned(scope: Any, message: Any) -> bool:
    return message["type"] == "http.response.start" and "auth" in scope


def listen(address: Path, mode: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        address.unlink(missing_ok=True)  # the lock says that it is a dead server's
        listener.bind(str(address))
        address.chmod(mode)
    except OSError as error:
        raise RefusedError(f"cannot listen at {address}: {error.strerror}") from None
    return listener


def _naming_peer(protocol: Any) -> Any:
    """ASGI has no place for the peer's account, so it stands where a TCP peer's port would."""

    class Naming(protocol):  # type: ignore[misc]
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            self.client = "uid", peer_of(transport.get_extra_info("socket")).uid

    return Naming


def _refusal_messages(kind: str, answered: bool) -> list[dict[str, Any]]:
    """For a caller whose credential has ended. A reply that is half sent is simply cut off."""
    problem = Problem.of(DeniedError("the credential of this connection has been revoked, or has expired"))
    if kind == "websocket":
        told = [{"type": "websocket.send", "bytes": msgspec.msgpack.encode([problem])}] if answered else []
        return [*told, {"type": "websocket.close", "code": 1008}]
    if answered:
        return []
    return [
        {"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"application/json")]},
        {"type": "http.response.body", "body": msgspec.json.encode(problem)},
    ]

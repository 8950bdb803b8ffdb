"""The sockets that the server listens on. Behind some a caller is its Unix account; the rest ask for a token."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from rota.errors import DeniedError, RefusedError
from rota.server.routes.app import UID
from rota.server.service import Service
from rota.wire.api import MAX_MESSAGE_BYTES, Problem

_PEER = struct.Struct("iII")  # pid, uid and gid


class Door(uvicorn.Server):
    """uvicorn, without its signal handlers and its ten ticks a second."""

    def __init__(self, app: Any, service: Service, *, by_account: bool = False, **tls: Any) -> None:
        self.open, self._app, self._service, self._by_account = asyncio.Event(), app, service, by_account
        config = uvicorn.Config(
            self._enter,
            interface="asgi3",
            http=_naming_peer(HttpToolsProtocol) if by_account else HttpToolsProtocol,
            ws=_naming_peer(WebSocketsSansIOProtocol) if by_account else WebSocketsSansIOProtocol,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_ping_interval=5,
            ws_ping_timeout=10,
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

    async def _enter(self, scope: Any, receive: Any, send: Any) -> None:
        task, answered = asyncio.current_task(), False
        assert task
        scope[UID] = scope["client"][1] if self._by_account else None

        async def noting(message: Any) -> None:
            nonlocal answered
            answered = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if self._service.stopping.is_set():
                raise
            task.uncancel()
            with contextlib.suppress(OSError, RuntimeError):  # the peer has gone too
                for message in _farewell(scope["type"], answered):
                    await send(message)
        finally:
            self._service.auth.connections.pop(task, None)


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
            peer = transport.get_extra_info("socket").getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size
            )
            self.client = "uid", _PEER.unpack(peer)[1]

    return Naming


def _farewell(kind: str, answered: bool) -> list[dict[str, Any]]:
    """For a caller whose credential was revoked. A reply that is half sent is simply cut off."""
    problem = Problem.of(DeniedError("the credential of this connection has been revoked"))
    if kind == "websocket":
        told = [{"type": "websocket.send", "bytes": msgspec.msgpack.encode([problem])}] if answered else []
        return [*told, {"type": "websocket.close", "code": 1008}]
    if answered:
        return []
    return [
        {"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"application/json")]},
        {"type": "http.response.body", "body": msgspec.json.encode(problem)},
    ]

"""The server's event loop: its socket, its signals, and the checks that run once a second."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from rota.errors import RefusedError
from rota.server.network import Network
from rota.server.personal import LocalAgent
from rota.server.routes import LOCAL, create_app
from rota.server.service import Service
from rota.server.settings import Settings
from rota.server.upkeep import Upkeep
from rota.store.store import Store
from rota.wire.addresses import encode_token
from rota.wire.api import JOIN_TOKEN_S, MAX_MESSAGE_BYTES, NewToken
from rota.wire.home import Home
from rota.wire.locks import Lock

log = logging.getLogger(__name__)


class _Door(uvicorn.Server):
    """One listening socket: uvicorn, without its signal handlers and its ten ticks a second."""

    def __init__(self, app: Any, service: Service, *, local: bool = False, **tls: Any) -> None:
        async def marked(scope: Any, receive: Any, send: Any) -> None:
            scope[LOCAL] = local
            await app(scope, receive, send)

        config = uvicorn.Config(
            marked,
            http="httptools",
            ws="websockets-sansio",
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
        self.open, self._service = asyncio.Event(), service

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        self.open.set()
        await self._service.stopping.wait()
        await asyncio.sleep(0.005)  # the last replies and orders leave first


def serve(
    home: Home,
    settings: Settings,
    lock: Lock,
    agent: LocalAgent | None,
    lifeline: int | None,
    ready: Callable[[str | None], None],
    network: Network | None,
) -> bool:
    """Serve until stopped. True if the cluster went down, as against only this process."""

    async def announce_ready(service: Service, doors: list[_Door]) -> None:
        for door in doors:
            await door.open.wait()
        gc.freeze()
        gc.enable()
        token = await service.new_token(service.account, NewToken("join", JOIN_TOKEN_S)) if network else None
        if network and network.loopback_only:
            log.warning("the port is on a loopback address, so only this machine can join")
        ready(encode_token("join", token.address) if token else None)

    async def main() -> bool:
        service = Service(home, store, settings, network, expects_agent=agent is not None)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, service.stop)
        app = create_app(service)
        doors = {
            _Door(app, service, local=True): _listen(home.socket),
            _Door(app, service): _listen(home.tunnel_socket),
        }
        if network:
            doors[_Door(app, service, ssl_certfile=network.certificate, ssl_keyfile=network.key)] = (
                network.socket
            )
        chores = [announce_ready(service, list(doors)), _tick(service, home, lock, agent)]
        chores += [_end_with_client(service, lifeline)] if lifeline else []
        chores += [_announce(network)] if network and network.announce else []
        async with contextlib.AsyncExitStack() as stack:
            for path in (home.socket, home.tunnel_socket):
                stack.callback(path.unlink, missing_ok=True)
            for chore in chores:
                stack.callback(asyncio.create_task(chore).cancel)
            for name, pool in settings.pools.items():
                from rota.server.pools import Standing

                stack.callback(Standing(service, home, name, pool).close)
            await asyncio.gather(*(door.serve([listener]) for door, listener in doors.items()))
        return service.went_down

    store = Store(home.path / "rota.db", home.blobs)
    with contextlib.closing(store.database):
        return uvloop.run(main())


async def _announce(network: Network) -> None:
    from rota.wire.discovery import Announcement

    announcement = Announcement(network.pin, network.port)
    while True:
        await asyncio.to_thread(announcement.update, network.hosts())
        await asyncio.sleep(2)


def _listen(address: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        address.unlink(missing_ok=True)  # the lock says that it is a dead server's
        listener.bind(str(address))
        address.chmod(0o600)
    except OSError as error:
        raise RefusedError(f"cannot listen at {address}: {error.strerror}") from None
    return listener


async def _end_with_client(service: Service, lifeline: int) -> None:
    # Looked at rather than waited for: conda's Python has no pidfd_open, and forks would keep a pipe open.
    await asyncio.sleep(0.5)
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        client = psutil.Process(lifeline)
        while client.is_running() and client.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.5)
    await service.go_down(cancel=True)


async def _tick(service: Service, home: Home, lock: Lock, agent: LocalAgent | None) -> None:
    upkeep, writer = Upkeep(service.writer, service.executors), service.writer
    used_at, last_job = time.monotonic(), writer.cluster.last_job
    while True:
        await asyncio.sleep(1)
        if service.stopping.is_set():
            return
        try:
            if lock.removed:
                log.warning("%s was removed", home.path)
                await service.go_down(cancel=True)
                return
            if not home.socket.exists():
                log.warning("leaving, because %s was removed and no client can connect", home.socket)
                service.stop()
                return
            for path in (home.socket, home.tunnel_socket):
                os.utime(path)  # so that a cleaner of /tmp finds it in use
            await upkeep.run_once()
            if writer.cluster.jobs or writer.cluster.last_job != last_job or service.executors.connected:
                used_at, last_job = time.monotonic(), writer.cluster.last_job
            if agent and time.monotonic() - used_at >= writer.settings.idle_exit_s:
                log.info("leaving, with nothing to do")
                await service.go_down(cancel=False)
            elif agent and not service.agents.has_local:
                agent.keep_running()
        except Exception:
            log.exception("housekeeping failed")

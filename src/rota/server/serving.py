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

import uvicorn
import uvloop

from rota.errors import RefusedError
from rota.server.personal import LocalAgent
from rota.server.routes import create_app
from rota.server.service import Service
from rota.server.settings import Settings
from rota.server.upkeep import Upkeep
from rota.store.store import Store
from rota.wire.api import MAX_MESSAGE_BYTES
from rota.wire.home import Home
from rota.wire.locks import Lock

log = logging.getLogger(__name__)


class _Web(uvicorn.Server):
    """uvicorn, without its signal handlers and its ten ticks a second."""

    def __init__(self, service: Service, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(service),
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
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        self._on_ready()
        await self._service.stopping.wait()
        await asyncio.sleep(0.005)  # the last replies and orders leave first


def serve(
    home: Home,
    settings: Settings,
    lock: Lock,
    agent: LocalAgent | None,
    lifeline: int | None,
    ready: Callable[[], None],
) -> bool:
    """Serve until stopped. True if the cluster went down, as against only this process."""

    def started() -> None:
        gc.freeze()
        gc.enable()
        ready()

    async def main() -> bool:
        service = Service(store, settings, expects_agent=agent is not None)
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, service.stop)
        chores = [asyncio.create_task(_tick(service, home, lock, agent))]
        if lifeline:
            chores.append(asyncio.create_task(_end_with_client(service, lifeline)))
        try:
            await _Web(service, started).serve([_listen(home.socket)])
        finally:
            home.socket.unlink(missing_ok=True)
        return service.went_down

    store = Store(home.path / "rota.db", home.blobs)
    with contextlib.closing(store.database):
        return uvloop.run(main())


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
    gone, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(lifeline, gone.set)
    await gone.wait()
    loop.remove_reader(lifeline)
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
            os.utime(home.socket)  # so that a cleaner of /tmp finds it in use
            await upkeep.run_once()
            if writer.cluster.jobs or writer.cluster.last_job != last_job or service.executors.connected:
                used_at, last_job = time.monotonic(), writer.cluster.last_job
            if agent and time.monotonic() - used_at >= writer.settings.idle_exit_s:
                log.info("leaving, with nothing to do")
                await service.go_down(cancel=False)
            elif agent and not service.agents.connected:
                agent.keep_running()
        except Exception:
            log.exception("housekeeping failed")

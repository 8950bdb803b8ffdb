"""The server's event loop: its listeners, its signals, its background tasks, and the checks of each second."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

import uvloop

from rota.core.inputs.cluster import AddUser
from rota.core.state.clock import Now
from rota.errors import RefusedError
from rota.host import time_scale
from rota.host.home import Home
from rota.host.locks import Lock
from rota.model.cluster.nodes import Grant
from rota.server import shutdown
from rota.server.auth.guard import SITE_TOKEN
from rota.server.autoscaler import scaling_loop
from rota.server.commands import call_cache
from rota.server.links.abandoned_jobs import AbandonedJobs
from rota.server.net.listeners import Listener
from rota.server.net.local_sockets import LocalSockets
from rota.server.net.tls_port import TlsPort
from rota.server.ops import reloading
from rota.server.personal import LocalAgent
from rota.server.routes.app import create_app
from rota.server.service import Service
from rota.server.settings import Settings
from rota.store.credentials import Credential
from rota.store.store import Store
from rota.wire.addresses import encode_token
from rota.wire.api import JOIN_TOKEN_S

log = logging.getLogger(__name__)


def serve(
    home: Home,
    store: Store,
    settings: Settings,
    lock: Lock,
    agent: LocalAgent | None,
    lifeline: int | None,
    ready: Callable[[str | None], None],
    tls_port: TlsPort | None,
) -> bool:
    """Serve until stopped. True if the cluster went down, as against only this process."""

    async def main() -> bool:
        service = Service(home, store, settings, tls_port, expects_agent=agent is not None)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, service.stop)
        loop.add_signal_handler(signal.SIGINT, service.stop)
        listeners = _Listeners(service)
        service.on_port = listeners.open_port
        loop.add_signal_handler(signal.SIGHUP, reloading.on_signal, service)
        if settings.web_port or store.credentials.has_browsers(time.time()):
            await service.open_web_port()
        await _take_pools_from_file(service)
        background = [
            _say_when_ready(service, listeners, tls_port, ready),
            _check_each_second(service, listeners, lock, agent),
            service.pool_credentials.run(),
            service.delivery.run(),
            service.retention.run(),
            service.notifier.run(),
            call_cache.run(service.writer),
            service.watch_disk(),
            scaling_loop.run(service),
        ]
        if lifeline:
            background.append(_end_with_client(service, lifeline))
        if tls_port and tls_port.announce:
            background.append(_announce(tls_port))
        with contextlib.ExitStack() as stack:
            for work in background:
                stack.callback(asyncio.create_task(work).cancel)
            await listeners.serve()
        return service.went_down

    with contextlib.closing(store.database):
        return uvloop.run(main())


class _Listeners:
    """Those that the server starts with, and those that it opens later."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._app = create_app(service)
        self._sockets = LocalSockets(service.home, with_guests=bool(service.guest_socket))
        self._later: list[asyncio.Task[None]] = []
        self._first = self._bind_local()
        if service.tls_port:
            self._first[self._for_port(service.tls_port)] = [service.tls_port.socket]

    async def serve(self) -> None:
        """Until the server stops."""
        try:
            await asyncio.gather(*(listener.serve(sockets) for listener, sockets in self._first.items()))
            await asyncio.gather(*self._later)
        finally:
            self._sockets.remove()

    async def until_open(self) -> None:
        for listener in self._first:
            await listener.open.wait()

    async def open_port(self, bound: socket.socket, tls_port: TlsPort | None) -> None:
        listener = self._for_port(tls_port)
        self._later.append(asyncio.create_task(listener.serve([bound])))
        await listener.open.wait()

    def replace_removed_sockets(self) -> None:
        for listener, sockets in self._bind_local().items():
            self._later.append(asyncio.create_task(listener.serve(sockets)))

    def _bind_local(self) -> dict[Listener, list[socket.socket]]:
        return {
            Listener(self._app, self._service, by_account=by_account): sockets
            for by_account, sockets in self._sockets.listen().items()
        }

    def _for_port(self, tls_port: TlsPort | None) -> Listener:
        if not tls_port:
            return Listener(self._app, self._service)
        return Listener(self._app, self._service, ssl_certfile=tls_port.certificate, ssl_keyfile=tls_port.key)


async def _take_pools_from_file(service: Service) -> None:
    writer = service.writer
    if writer.settings.pools or writer.cluster.pools:
        try:
            await writer.commit(partial(scaling_loop.apply_file, writer, writer.settings.pools))
        except RefusedError as error:  # only a running server can give the old machines back
            log.error("the pools stay as they were: %s", error)


async def _say_when_ready(
    service: Service, listeners: _Listeners, tls_port: TlsPort | None, ready: Callable[[str | None], None]
) -> None:
    await listeners.until_open()
    gc.freeze()
    gc.set_threshold(50_000, 10, 50)  # a round may make a million objects, and next to no cycles
    gc.enable()
    if not tls_port:
        ready(None)
        return
    secret = await service.writer.commit(partial(_issue_join_token, service))
    if tls_port.loopback_only:
        log.warning("the port is on a loopback address, so only this machine can join")
    ready(encode_token("join", tls_port.address(secret)))


def _issue_join_token(service: Service, now: Now) -> str:
    """Root's server is there to be shared, so root's agents that join with this run everyone's jobs."""
    owner = service.account
    credential = Credential(
        "join", Grant(owner), expires_at=now.wall + JOIN_TOKEN_S, issuer=owner, created_at=now.wall
    )
    service.writer.apply(AddUser(owner))
    return service.auth.issue(credential, SITE_TOKEN if os.getuid() == 0 else "")


async def _announce(tls_port: TlsPort) -> None:
    from rota.net.discovery import Announcement

    announcement = Announcement(tls_port.pin, tls_port.port)
    while True:
        await asyncio.to_thread(announcement.update, tls_port.hosts())
        await asyncio.sleep(2)


async def _end_with_client(service: Service, lifeline: int) -> None:
    # Looked at rather than waited for: conda's Python has no pidfd_open, and forks would keep a pipe open.
    await asyncio.sleep(0.5)
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        client = psutil.Process(lifeline)
        while client.is_running() and client.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.5)
    await shutdown.go_down(service, cancel=True)


async def _check_each_second(
    service: Service, listeners: _Listeners, lock: Lock, agent: LocalAgent | None
) -> None:
    writer = service.writer
    abandoned_jobs = AbandonedJobs(writer, service.executors)
    used_at = time.monotonic()
    last_job = writer.cluster.last_job
    while True:
        await asyncio.sleep(time_scale.pause(1))
        if service.stopping.is_set():
            return
        try:
            if not await _keep_lock(service, lock):
                return
            listeners.replace_removed_sockets()
            await abandoned_jobs.close_due()
            await service.consoles.cancel_detached()
            await service.recorder.sample()
            if _is_in_use(service) or writer.cluster.last_job != last_job:
                used_at = time.monotonic()
                last_job = writer.cluster.last_job
            idle_s = time.monotonic() - max(used_at, service.watched_at)
            if agent and idle_s >= writer.settings.idle_exit_s:
                log.info("leaving, with nothing to do")
                await shutdown.go_down(service, cancel=False)
            elif agent and not service.agents.has_local:
                agent.keep_running()
        except Exception:
            log.exception("housekeeping failed")


async def _keep_lock(service: Service, lock: Lock) -> bool:
    """False if the server has gone down, because its home or its lock was removed."""
    home = service.home
    state_file = home.settings if service.writer.settings.database else home.database
    if lock.keep(state_file):
        return True
    is_home_gone = lock.has_lost(state_file)
    log.warning("%s was removed", home.path if is_home_gone else home.server_lock)
    await shutdown.go_down(service, cancel=is_home_gone)
    return False


def _is_in_use(service: Service) -> bool:
    cluster = service.writer.cluster
    has_machines = any(pool.machines for pool in cluster.pools.values())
    return bool(cluster.jobs) or has_machines or service.executors.connected or service.notifier.is_busy

"""The server's event loop: its socket, its signals, and the checks that run once a second."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from rota.errors import RefusedError
from rota.host.home import Home
from rota.host.locks import Lock
from rota.model.cluster.nodes import Grant
from rota.server.auth.guard import Caller
from rota.server.autoscaler import scaling_loop
from rota.server.commands import user_commands
from rota.server.links.abandoned_jobs import AbandonedJobs
from rota.server.net.listeners import Listener
from rota.server.net.local_sockets import LocalSockets
from rota.server.net.tls_port import TlsPort
from rota.server.ops import reloading
from rota.server.personal import LocalAgent
from rota.server.routes.app import create_app
from rota.server.service import Service
from rota.server.settings import Settings
from rota.store.store import Store
from rota.wire.addresses import encode_token
from rota.wire.api import JOIN_TOKEN_S, NewToken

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

    async def announce_ready(service: Service, listeners: list[Listener]) -> None:
        for listener in listeners:
            await listener.open.wait()
        gc.freeze()
        gc.set_threshold(50_000, 10, 50)  # a round may make a million objects, and next to no cycles
        gc.enable()
        token = None
        own = Caller("local", Grant(service.account))
        if tls_port:
            token = await service.writer.commit(
                partial(user_commands.new_token, service, own, NewToken("join", JOIN_TOKEN_S))
            )
        if tls_port and tls_port.loopback_only:
            log.warning("the port is on a loopback address, so only this machine can join")
        ready(encode_token("join", token.address) if token else None)

    async def main() -> bool:
        service = Service(home, store, settings, tls_port, expects_agent=agent is not None)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, service.stop)
        app = create_app(service)
        sockets = LocalSockets(home, with_guests=bool(service.guest_socket))
        late_listeners: list[asyncio.Task[None]] = []

        def local_listeners() -> dict[Listener, list[socket.socket]]:
            return {Listener(app, service, by_account=kind): each for kind, each in sockets.listen().items()}

        def listen_again() -> None:
            late_listeners.extend(
                asyncio.create_task(listener.serve(each)) for listener, each in local_listeners().items()
            )

        listeners = local_listeners()
        if service.tls_port:
            listeners[_tls_listener(app, service, service.tls_port)] = [service.tls_port.socket]

        async def open_late(bound: socket.socket, tls: TlsPort | None) -> None:
            listener = _tls_listener(app, service, tls) if tls else Listener(app, service)
            late_listeners.append(asyncio.create_task(listener.serve([bound])))
            await listener.open.wait()

        service.on_port = open_late
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloading.on_signal, service)
        if settings.web_port or store.credentials.has_browsers(time.time()):
            await service.open_web_port()
        if settings.pools or service.writer.cluster.pools:
            try:
                await service.writer.commit(partial(scaling_loop.apply_file, service.writer, settings.pools))
            except RefusedError as error:  # only a running server can give the old machines back
                log.error("the pools stay as they were: %s", error)
        chores = [
            announce_ready(service, list(listeners)),
            _tick(service, home, lock, agent, listen_again),
            service.pool_credentials.run(),
            service.delivery.run(),
            service.retention.run(),
            service.watch_disk(),
            scaling_loop.run(service),
        ]
        chores += [_end_with_client(service, lifeline)] if lifeline else []
        chores += [_announce(tls_port)] if tls_port and tls_port.announce else []
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(sockets.remove)
            for chore in chores:
                stack.callback(asyncio.create_task(chore).cancel)
            await asyncio.gather(*(listener.serve(each) for listener, each in listeners.items()))
            await asyncio.gather(*late_listeners)
        return service.went_down

    with contextlib.closing(store.database):
        return uvloop.run(main())


def _tls_listener(app: Any, service: Service, tls_port: TlsPort) -> Listener:
    return Listener(app, service, ssl_certfile=tls_port.certificate, ssl_keyfile=tls_port.key)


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
    await service.go_down(cancel=True)


async def _tick(
    service: Service, home: Home, lock: Lock, agent: LocalAgent | None, listen_again: Callable[[], None]
) -> None:
    abandoned_jobs = AbandonedJobs(service.writer, service.executors)
    writer = service.writer
    used_at = time.monotonic()
    last_job = writer.cluster.last_job
    while True:
        await asyncio.sleep(1)
        if service.stopping.is_set():
            return
        try:
            state = home.settings if writer.settings.database else home.database
            if not lock.keep(state):
                log.warning("%s was removed", home.path if lock.has_lost(state) else home.server_lock)
                await service.go_down(cancel=lock.has_lost(state))
                return
            listen_again()
            await abandoned_jobs.close_due()
            await service.consoles.cancel_detached()
            await service.recorder.look()
            in_use = writer.cluster.jobs or any(pool.machines for pool in writer.cluster.pools.values())
            if in_use or writer.cluster.last_job != last_job or service.executors.connected:
                used_at = time.monotonic()
                last_job = writer.cluster.last_job
            if agent and time.monotonic() - max(used_at, service.watched_at) >= writer.settings.idle_exit_s:
                log.info("leaving, with nothing to do")
                await service.go_down(cancel=False)
            elif agent and not service.agents.has_local:
                agent.keep_running()
        except Exception:
            log.exception("housekeeping failed")

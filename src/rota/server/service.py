"""One running server: its parts, its ports, and what a request may have to wait for."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path

from rota.core import queries
from rota.host.home import Home, write_secret
from rota.server.auth import browser_sign_in
from rota.server.auth.guard import Auth, account_name
from rota.server.commands.task_credentials import PoolCredentials
from rota.server.links.agents import Agents
from rota.server.links.consoles import Consoles
from rota.server.links.executors import Executors
from rota.server.net.descriptors import Descriptors
from rota.server.net.disk_warning import DiskWarning
from rota.server.net.tls_port import TlsPort, port_for_pools
from rota.server.notifications.notifier import Notifier
from rota.server.ops.disk_space import Disk
from rota.server.ops.retention import Retention
from rota.server.ops.usage_history import UsageRecorder
from rota.server.queries.cluster_summary import ClusterSummary
from rota.server.settings import Settings
from rota.server.writer import Writer
from rota.store.db.ids import IdFile
from rota.store.store import Store

log = logging.getLogger(__name__)
_AGENT_START_S = 15
_DESCRIBING_S = 10


class Service:
    def __init__(
        self, home: Home, store: Store, settings: Settings, tls_port: TlsPort | None, *, expects_agent: bool
    ) -> None:
        self.home = home
        self.account = account_name(os.getuid())
        self.is_personal = expects_agent
        self._expects_agent = expects_agent

        self.tls_port = tls_port
        self._web_port: int | None = None
        # A server that a person started is open to the machine's other accounts.
        self.guest_socket = None if expects_agent else home.guest_socket(os.getuid())
        self.on_port: Callable[[socket.socket, TlsPort | None], Awaitable[None]] | None = None
        self.descriptors = Descriptors()

        id_file = IdFile(Path(settings.storage), home.path) if settings.storage else IdFile(home.path)
        disk = Disk(home.path if store.database.is_local else home.blobs, store.database)
        self.writer = Writer(store, disk, settings, self.account, id_file)
        self.rescale = self.writer.has_news  # set to have the autoscaler look again
        self.auth = Auth(self.writer, self.account, home.path / "tasks.key")
        self.retention = Retention(self.writer)
        self.notifier = Notifier(self.writer, self.auth, home.path / "notifications")
        self.disk_warning = DiskWarning(self.writer)
        self.recorder = UsageRecorder(self.writer)
        self.summary = ClusterSummary(self.writer, self.auth)
        self.pool_credentials = PoolCredentials(self.writer)
        self.agents = Agents(self.writer, self.auth, self.pool_credentials, lambda: bool(self.tls_port))
        self.directories = self.agents.directories
        self.delivery = self.agents.delivery
        self.executors = Executors(self.writer, self.disk_warning)
        self.consoles = Consoles(self.writer, self.agents)

        self.watched_at = 0.0  # when a browser last asked, by the monotonic clock
        self.stopping = asyncio.Event()
        self.going_down = False
        self.went_down = False  # asked to stay stopped, as against being restarted

    @cached_property
    def cluster_id(self) -> str:
        """Goes into the names of machines, so that two clusters on one engine never touch each other's."""
        path = self.home.path / "cluster.id"
        if not path.exists():
            write_secret(path, os.urandom(8).hex().encode())
        return path.read_text()

    def prefix_of(self, pool: str) -> str:
        """What the names of the pool's machines start with on their engine."""
        digest = hashlib.sha256(f"{self.cluster_id} {pool}".encode()).hexdigest()
        return f"rota-{digest[:10]}-"

    async def open_port(self) -> None:
        """A pool's machines need the TLS port, whether or not anyone has asked for it."""
        if not self.tls_port and self.on_port:
            settings = self.writer.settings
            self.tls_port = port_for_pools(self.home, settings.listen, settings.advertise)
            await self.on_port(self.tls_port.socket, self.tls_port)

    async def open_web_port(self) -> int | None:
        """A browser cannot use a Unix socket, and would warn of the TLS port's certificate."""
        if not self._web_port and self.on_port:
            listener = browser_sign_in.listen(self.home, self.writer.settings.web_port)
            self._web_port = listener.getsockname()[1]
            await self.on_port(listener, None)
        return self._web_port

    async def until_agent_joined(self) -> None:
        """A personal server's agent starts beside it. Answers about nodes would be wrong before that."""
        if self._expects_agent and not self.agents.joined.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.agents.joined.wait(), _AGENT_START_S)
            self._expects_agent = False

    async def until_described(self) -> None:
        """Wait until each new cloud has said what it can boot, and each batch system for how long.

        One that does not answer is not waited for.
        """
        deadline = time.monotonic() + _DESCRIBING_S
        while time.monotonic() < deadline and any(
            (queries.undescribed_types(pool.record) or pool.record.awaits_time_limit) and not pool.trouble
            for pool in self.writer.cluster.pools.values()
        ):
            await asyncio.sleep(0.05)

    async def until(self, job: int, condition: Callable[[], object], timeout_s: float) -> None:
        """Wait until the condition holds after a change to the job, or the time is up.

        A new warning ends the wait too, since it travels with the reply.
        """
        level = self.disk_warning.level
        if timeout_s and not self.going_down and not condition():
            self.descriptors.check_one_may_stay(len(self.auth.connections))
        with self.writer.watch(job) as changed, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition() and not self.stopping.is_set() and level == self.disk_warning.level:
                    await changed.wait()
                    changed.clear()

    async def until_finished(self, job: int, timeout_s: float) -> None:
        await self.until(job, lambda: job not in self.writer.cluster.jobs, timeout_s)

    async def watch_disk(self) -> None:
        if not self.writer.disk.is_low:
            await asyncio.sleep(1)  # filling the reserve can wait for a new cluster's first task
        while True:
            try:
                await self.writer.disk.look()
                self.agents.ask_for_withheld()
                await self.disk_warning.update()
            except Exception:
                log.exception("cannot look at the disk")
            await asyncio.sleep(0.2 if self.writer.disk.is_low else 1)

    def stop(self) -> None:
        self.stopping.set()
        self.writer.wake_watchers()

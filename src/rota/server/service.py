"""One running server: its parts, and how it goes down."""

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
from rota.core.inputs.autoscaler import GiveBackMachines
from rota.core.inputs.jobs import CancelJob
from rota.core.state.clock import Now
from rota.core.state.pools import LivePool
from rota.host.home import Home, write_secret
from rota.model.cluster.pools import Stage
from rota.server.auth import browser_sign_in
from rota.server.auth.guard import Auth, account_name
from rota.server.commands.task_credentials import PoolCredentials
from rota.server.links.agents import Agents
from rota.server.links.consoles import Consoles
from rota.server.links.executors import Executors
from rota.server.net.descriptors import Descriptors
from rota.server.net.disk_warning import DiskWarning
from rota.server.net.tls_port import TlsPort, port_for_pools
from rota.server.ops.disk_space import Disk
from rota.server.ops.retention import Retention
from rota.server.ops.usage_history import UsageRecorder
from rota.server.queries.cluster_summary import ClusterSummary
from rota.server.settings import Settings
from rota.server.writer import Writer
from rota.store.db.ids import IdFile
from rota.store.store import Store
from rota.wire.api import Undestroyed, WentDown

log = logging.getLogger(__name__)
_AGENT_START_S = 15
_DESCRIBING_S = 10
_GIVING_BACK_S = 20
_DESTROYING_S = 180


class Service:
    def __init__(
        self, home: Home, store: Store, settings: Settings, tls_port: TlsPort | None, *, expects_agent: bool
    ) -> None:
        self.account = account_name(os.getuid())
        self.tls_port = tls_port
        self.is_personal = expects_agent
        id_file = IdFile(Path(settings.storage), home.path) if settings.storage else IdFile(home.path)
        disk = Disk(home.path if store.database.is_local else home.blobs, store.database)
        self.home = home
        self.writer = Writer(store, disk, settings, self.account, id_file)
        self.retention = Retention(self.writer)
        self.disk_warning = DiskWarning(self.writer)
        self.rescale = self.writer.has_news
        self.on_port: Callable[[socket.socket, TlsPort | None], Awaitable[None]] | None = None
        self.recorder = UsageRecorder(self.writer)
        self.watched_at = 0.0  # when a browser last asked, by the monotonic clock
        self._web_port: int | None = None
        self.auth = Auth(self.writer, self.account, home.path / "tasks.key")
        self.summary = ClusterSummary(self.writer, self.auth)
        self.pool_credentials = PoolCredentials(self.writer)
        self.agents = Agents(self.writer, self.auth, self.pool_credentials, lambda: bool(self.tls_port))
        self.directories = self.agents.directories
        self.delivery = self.agents.delivery
        self.executors = Executors(self.writer, self.disk_warning)
        self.consoles = Consoles(self.writer, self.agents)
        self.descriptors = Descriptors()
        self.stopping = asyncio.Event()
        self.going_down = False
        self.went_down = False  # asked to stay stopped, as against being restarted
        self._expects_agent = expects_agent
        # A server that a person started is open to the machine's other accounts.
        self.guest_socket = None if expects_agent else home.guest_socket(os.getuid())

    @cached_property
    def cluster_id(self) -> str:
        """Goes into the names of machines, so that two clusters on one engine never touch each other's."""
        path = self.home.path / "cluster.id"
        if not path.exists():
            write_secret(path, os.urandom(8).hex().encode())
        return path.read_text()

    def prefix_of(self, pool: str) -> str:
        """What the names of the pool's machines start with on their engine."""
        return f"rota-{hashlib.sha256(f'{self.cluster_id} {pool}'.encode()).hexdigest()[:10]}-"

    async def open_port(self) -> None:
        """A pool's machines need the TLS port, whether or not anyone has asked for it."""
        if not self.tls_port and self.on_port:
            self.tls_port = port_for_pools(
                self.home, self.writer.settings.listen, self.writer.settings.advertise
            )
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
        """Nor is it known at first what a new cloud can boot. One that does not answer is not waited for."""
        deadline = time.monotonic() + _DESCRIBING_S
        while time.monotonic() < deadline and any(
            queries.undescribed_types(pool.record) and not pool.trouble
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

    async def go_down(self, *, cancel: bool, machines: bool = False) -> WentDown:
        """Stop the agents and the server. Unless cancelled, tasks run on and jobs wait for the next start."""
        writer = self.writer

        def cancel_all(now: Now) -> list[int]:
            for key in writer.cluster.jobs:
                writer.apply(CancelJob(key, "cancelled when the cluster went down"))
            return list(writer.cluster.jobs)

        self.going_down = True
        cancelled = await writer.commit(cancel_all) if cancel else []
        deadline = asyncio.get_running_loop().time() + writer.settings.kill_grace_s + 5
        for key in cancelled:
            while key in writer.cluster.jobs and (left_s := deadline - asyncio.get_running_loop().time()) > 0:
                await self.until_finished(key, left_s)
                if self.stopping.is_set():
                    break
        had = sum(len(pool.machines) for pool in self._scaled())
        await self._give_back_machines(every=machines)
        left = sum(len(pool.machines) for pool in self._scaled())
        jobs = writer.cluster.jobs.values()
        self.went_down = True
        self.agents.ask_to_exit()
        self.stop()
        busy = [slot for job in jobs for slot in job.busy.values()]
        return WentDown(
            len(jobs),
            len(busy),
            len(cancelled),
            sum(slot.node.record.grant.borrowed for slot in busy),
            left,
            self._undestroyed() if machines else [],
            had - left,
        )

    async def _give_back_machines(self, *, every: bool) -> None:
        def is_leaving(pool: LivePool, *, patiently: bool) -> bool:
            stopping = (m for m in pool.machines.values() if m.stage is Stage.STOPPING)
            leaving = any(patiently or not m.cannot_stop for m in stopping) or (
                every and pool.strays != set()
            )
            return leaving and (patiently or not pool.trouble)

        if not any(pool.machines or every for pool in self._scaled()):
            return
        await self.writer.commit(lambda now: self.writer.apply(GiveBackMachines(busy_too=every)))
        # At first a failure does not end the wait, since it may be an old one that the next try will not meet.
        started = time.monotonic()
        while (waited_s := time.monotonic() - started) < (_DESTROYING_S if every else _GIVING_BACK_S) and any(
            is_leaving(pool, patiently=waited_s < _GIVING_BACK_S) for pool in self._scaled()
        ):
            self.rescale.set()
            await asyncio.sleep(0.05)

    def _undestroyed(self) -> list[Undestroyed]:
        found = []
        for pool in self._scaled():
            name = pool.record.spec.name
            for machine in pool.machines.values():
                why = machine.cannot_stop or pool.trouble or machine.message or "it has not been seen to end"
                found.append(Undestroyed(name, f"{self.prefix_of(name)}{machine.id}", machine.engine_id, why))
            found += (
                Undestroyed(name, stray, None, "it is still listed") for stray in sorted(pool.strays or ())
            )
            if pool.strays is None and not pool.machines:
                why = pool.trouble or "its engine did not answer"
                found.append(Undestroyed(name, f"{self.prefix_of(name)}*", None, f"there may be some: {why}"))
        return found

    def _scaled(self) -> list[LivePool]:
        return [pool for pool in self.writer.cluster.pools.values() if not pool.record.spec.is_standing]

    def stop(self) -> None:
        self.stopping.set()
        self.writer.wake_watchers()

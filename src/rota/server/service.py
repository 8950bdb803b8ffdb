"""One running server: its parts, and how it goes down."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from functools import cached_property

from rota.core import lifecycle, scaling
from rota.core.state import Now
from rota.model.pools import Stage
from rota.server.agents import Agents
from rota.server.auth import Auth, account_name
from rota.server.executors import Executors
from rota.server.network import Network, network_for_pools
from rota.server.settings import Settings
from rota.server.writer import Writer
from rota.store.store import Store
from rota.wire.api import WentDown
from rota.wire.home import Home, write_secret

_AGENT_START_S = 15
_GIVING_BACK_S = 20


class Service:
    def __init__(
        self, home: Home, store: Store, settings: Settings, network: Network | None, *, expects_agent: bool
    ) -> None:
        self.account, self.network = account_name(os.getuid()), network
        self.home, self.writer = home, Writer(store, settings, self.account)
        self.rescale = self.writer.has_news
        self.on_port: Callable[[Network], Awaitable[None]] | None = None
        self.auth = Auth(self.writer, self.account, home.path / "tasks.key")
        self.agents = Agents(self.writer, self.auth)
        self.executors = Executors(self.writer)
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

    async def open_port(self) -> None:
        """A pool's machines need the TLS port, whether or not anyone has asked for it."""
        if not self.network and self.on_port:
            self.network = network_for_pools(
                self.home, self.writer.settings.listen, self.writer.settings.advertise
            )
            await self.on_port(self.network)

    async def until_agent_joined(self) -> None:
        """A personal server's agent starts beside it. Answers about nodes would be wrong before that."""
        if self._expects_agent and not self.agents.joined.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.agents.joined.wait(), _AGENT_START_S)
            self._expects_agent = False

    async def until(self, job: int, condition: Callable[[], object], timeout_s: float) -> None:
        """Wait until the condition holds after a change to the job, or the time is up."""
        with self.writer.watch(job) as changed, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition() and not self.stopping.is_set():
                    await changed.wait()
                    changed.clear()

    async def until_finished(self, job: int, timeout_s: float) -> None:
        await self.until(job, lambda: job not in self.writer.cluster.jobs, timeout_s)

    async def go_down(self, *, cancel: bool) -> WentDown:
        """Stop the agents and the server. Unless cancelled, tasks run on and jobs wait for the next start."""
        writer = self.writer

        def cancel_all(now: Now) -> list[int]:
            for job in writer.cluster.jobs.values():
                lifecycle.cancel(writer.cluster, job, "cancelled when the cluster went down")
            return list(writer.cluster.jobs)

        self.going_down = True
        cancelled = await writer.commit(cancel_all) if cancel else []
        deadline = asyncio.get_running_loop().time() + writer.settings.kill_grace_s + 5
        for key in cancelled:
            left_s = deadline - asyncio.get_running_loop().time()
            await self.until_finished(key, left_s)
        await self._give_back_machines()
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
            sum(len(pool.machines) for pool in writer.cluster.pools.values()),
        )

    async def _give_back_machines(self) -> None:
        if not any(pool.machines for pool in self.writer.cluster.pools.values()):
            return
        await self.writer.commit(lambda now: scaling.give_back_idle(self.writer.cluster, now))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GIVING_BACK_S):
                while any(
                    m.stage is Stage.STOPPING
                    for p in self.writer.cluster.pools.values()
                    for m in p.machines.values()
                ):
                    self.rescale.set()
                    await asyncio.sleep(0.05)

    def stop(self) -> None:
        self.stopping.set()
        self.writer.wake_watchers()

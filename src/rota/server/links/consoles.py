"""Joining a client to the console of its task. What they say to each other passes through unread.

A client attaches on a WebSocket and waits until its task runs. The task's agent is then sent a one-time ticket, with
which it opens a WebSocket of its own, and the server copies between the two. A job has one client at a time: a new
one takes the place of the last.
"""

import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass, field

from rota.core.explain import wait_reasons
from rota.core.inputs.jobs import CancelJob
from rota.core.state.clock import Now
from rota.core.state.live import LiveSlot
from rota.errors import DeniedError, NotFoundError, RefusedError
from rota.model.jobs.consoles import Terminal
from rota.model.jobs.task_spec import Command
from rota.model.units import format_duration
from rota.server.auth.guard import Caller
from rota.server.links.agents import Agents
from rota.server.net import websocket_io
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.wire import consoles, slots
from rota.wire.api import check_protocol

_QUIET_S = 1.0  # a job that waits for longer says why
_AGENT_S = 10  # for the agent to connect


@dataclass
class _Attached:
    """A client on a job's console."""

    client: str
    replaced: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    agent: "asyncio.Future[websocket_io.Socket]" = field(default_factory=asyncio.Future)


class Consoles:
    def __init__(self, writer: Writer, agents: Agents) -> None:
        self._writer = writer
        self._agents = agents
        self._attached: dict[int, _Attached] = {}  # by job
        self._tickets: dict[str, _Attached] = {}  # those whose agent is yet to connect
        self._detached_since: dict[int, float] = {}

    async def serve_client(
        self,
        socket: websocket_io.Socket,
        caller: Caller,
        protocol: int,
        job: int,
        client: str,
        *,
        piping: bool,
        again: bool,
    ) -> None:
        """A client that comes `again` does not take the place of one that has come since."""
        attached = _Attached(client)

        async def admit() -> None:
            check_protocol("client", protocol)
            self._check(caller, job, piping)
            earlier = self._attached.get(job)
            if earlier and again and earlier.client != client:
                attached.replaced.set()
                await attached.ended.wait()
            if earlier:
                earlier.replaced.set()
            self._attached[job] = attached
            await self._speak(socket, job, attached)

        async def listen() -> None:
            while True:
                data = await socket.receive_bytes()
                if attached.agent.done():
                    await attached.agent.result().send_bytes(data)

        async def give_way() -> None:
            await attached.replaced.wait()
            await websocket_io.send(socket, [consoles.Over(replaced=True)])

        await socket.accept()
        try:
            await websocket_io.converse(socket, admit(), listen(), give_way())
        finally:
            attached.ended.set()
            if self._attached.get(job) is attached:
                del self._attached[job]
                self._detached_since.pop(job, None)

    async def serve_agent(self, socket: websocket_io.Socket, ticket: str) -> None:
        async def hand_over() -> None:
            attached = self._tickets.pop(ticket, None)
            if not attached or attached.agent.done():
                raise NotFoundError("nobody waits for this console")
            attached.agent.set_result(socket)
            await attached.ended.wait()

        await socket.accept()
        await websocket_io.converse(socket, hand_over())

    async def cancel_detached(self) -> None:
        """Cancel the running interactive jobs that have been detached for as long as their queues allow."""
        moment = time.monotonic()
        limits_s = self._limits_of_detached()
        self._detached_since = {key: self._detached_since.get(key, moment) for key in limits_s}
        due = [key for key, since in self._detached_since.items() if moment - since >= limits_s[key]]

        def cancel(now: Now) -> None:
            for key in due:
                if key in self._writer.cluster.jobs:
                    limit = format_duration(limits_s[key])
                    because = f"it was detached for {limit}, the most that its queue allows"
                    self._writer.apply(CancelJob(key, because))

        if due:
            await self._writer.commit(cancel)

    def _limits_of_detached(self) -> dict[int, float]:
        """By job that has a slot and no client, how long its queue allows that."""
        cluster = self._writer.cluster
        queues = (queue.record for queue in cluster.queues.values())
        limits_s = {queue.name: queue.max_detached_s for queue in queues if queue.max_detached_s}
        if not limits_s:
            return {}
        jobs = (slot.job.record for slot in cluster.slots.values())
        return {
            job.id: limits_s[job.policy.queue]
            for job in jobs
            if job.policy.interactive and job.policy.queue in limits_s and job.id not in self._attached
        }

    def _check(self, caller: Caller, job: int, piping: bool) -> None:
        owner = job_queries.find(self._writer, job).owner
        if caller.user != owner:
            raise DeniedError(f"job {job} belongs to {owner}", "only its owner may attach to it")
        program = self._writer.store.payloads.spec(job).program
        console = program.console if isinstance(program, Command) else None
        if not console or isinstance(console, Terminal) == piping:
            raise RefusedError(f"job {job} has no terminal", f"`rota logs -f {job}` shows its output")

    async def _speak(self, socket: websocket_io.Socket, job: int, attached: _Attached) -> None:
        slot = await self._until_running(socket, job)
        if slot is None:
            await websocket_io.send(socket, [consoles.Over()])
            return
        ticket = secrets.token_urlsafe(16)
        self._tickets[ticket] = attached
        try:
            self._agents.tell(slot.record.node, slots.Connect(slot.record.id, ticket))
            agent = await asyncio.wait_for(asyncio.shield(attached.agent), _AGENT_S)
        finally:
            self._tickets.pop(ticket, None)
        await websocket_io.send(socket, [consoles.Joined()])
        while True:
            await websocket_io.send(socket, [consoles.Relayed(await agent.receive_bytes())])

    async def _until_running(self, socket: websocket_io.Socket, key: int) -> LiveSlot | None:
        """None if the job finishes first. Meanwhile the client is told each new kind of reason."""
        said = None
        with self._writer.watch(key) as changed:
            started = time.monotonic()
            while job := self._writer.cluster.jobs.get(key):
                running = [slot for slot in job.busy.values() if slot.record.running is not None]
                if running and running[0].node.connected:
                    return running[0]
                why = (
                    f"{running[0].record.node} is silent"
                    if running
                    else wait_reasons.first(self._writer.cluster, job)
                )
                if why and type(why) is not said and time.monotonic() - started >= _QUIET_S:
                    said = type(why)
                    await websocket_io.send(socket, [consoles.Waits(str(why))])
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _QUIET_S / 4)
                changed.clear()
        return None

"""The server's side of the link to each agent: reports become inputs to the core, and its events become orders.

An agent says hello with the slots that it holds. The server answers with how far it has read each one's journal,
and the core repeats its orders. From then on the agent's messages are taken in within the writer's rounds, and
replies and orders leave only after the commit.

Whatever goes wrong, the remedy is to drop the link: the agent connects again, and both sides say everything again.
A node has one link at a time, and what still arrives on an older one is ignored.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import assert_never

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from rota.core.inputs.jobs import CancelJob
from rota.core.inputs.nodes import MemoryMeasured, NodeFellSilent, NodeJoined, StatusReported
from rota.core.inputs.slots import SlotEnded
from rota.core.state.clock import Now
from rota.core.state.live import LiveNode, LiveSlot
from rota.errors import DeniedError, UsageError
from rota.model import events
from rota.model.cluster.nodes import Grant, check_node_name
from rota.model.jobs.job import Job
from rota.model.version import PROTOCOL
from rota.server.auth.guard import Auth, Caller
from rota.server.commands.task_credentials import PoolCredentials
from rota.server.files.file_delivery import FileDelivery
from rota.server.files.graph_files import GraphFiles
from rota.server.files.inheritance import Inheritance
from rota.server.files.previews import PreviewTransfers
from rota.server.files.shared_directories import SharedDirectories
from rota.server.links.dispatch import Dispatch, Sent
from rota.server.links.held_orders import HeldOrders
from rota.server.links.node_requests import NodeRequests
from rota.server.links.reports import Reports, is_stopping
from rota.server.links.waiting_tasks import WaitingTasks
from rota.server.net import websocket_io
from rota.server.writer import Writer
from rota.wire import slots
from rota.wire.api import Problem, check_protocol
from rota.wire.joining import Enrolled
from rota.wire.node_requests import NodeRequest, NodeRequestDone

log = logging.getLogger(__name__)
_REPEAT_AFTER_S = 1
_MOST_LOGGED = 1_000
_POOL_EVENTS = events.PoolChanged | events.MachineChanged
_FROM_AGENT = msgpack.Decoder(list[slots.FromAgent])


class _Link:
    def __init__(self, caller: Caller, number: int, protocol: int, graph_files: GraphFiles) -> None:
        self.caller = caller
        self.number = number  # a later link has a higher one
        self.protocol = protocol  # the newest that its agent speaks
        self.node: str | None = None  # once it has said hello
        self.skew_s: float | None = None  # how far its clock is ahead
        self.outbox: list[slots.ToAgent] = []
        self.wake = asyncio.Event()
        self.dropped = False
        self.sent = Sent()
        self.orders = HeldOrders(graph_files, self.send)
        self.withheld: set[int] = set()  # slots whose reports found no space, and will have to come again

    def send(self, message: slots.ToAgent) -> None:
        self.outbox.append(message)
        self.wake.set()

    def drop(self) -> None:
        self.dropped = True
        self.orders.drop()
        self.wake.set()


class Agents:
    def __init__(
        self, writer: Writer, auth: Auth, pool_credentials: PoolCredentials, is_listening: Callable[[], bool]
    ) -> None:
        self.joined = asyncio.Event()  # this machine's own agent has joined since the server started
        self._writer = writer
        self._auth = auth
        self._pool_credentials = pool_credentials
        self._links: dict[str, _Link] = {}  # by node
        self._numbers = count()
        self._newest: dict[str, int] = {}  # by node, the number of the last link to join as it
        self._replies: list[tuple[_Link, slots.ToAgent]] = []  # held back until the commit
        self.waiting_tasks = WaitingTasks(writer)
        self.node_requests = NodeRequests(auth, self._send_node_request)
        self.directories = SharedDirectories(writer, self.node_requests)
        self.delivery = FileDelivery(writer, self.node_requests, self.directories)
        self.previews = PreviewTransfers(writer, self.node_requests)
        self.inheritance = Inheritance(
            writer, self.node_requests, self.directories, self.delivery, is_listening
        )
        self._graph_files = GraphFiles(writer, self.node_requests, self.directories, self.delivery)
        self._reports = Reports(writer, self.delivery, self._graph_files)
        writer.on_commit = self._dispatch
        writer.on_reload = self._drop_all
        writer.on_unsent = lambda: self._repeat_orders(*self._links.values())

    @property
    def has_local(self) -> bool:
        return any(link.caller.role == "local" for link in self._links.values())

    @property
    def skews_s(self) -> dict[str, float]:
        return {name: round(link.skew_s, 1) for name, link in self._links.items() if link.skew_s is not None}

    def tell(self, node: str, message: slots.Connect | slots.Signal) -> None:
        """For what changes nothing that is stored."""
        if link := self._links.get(node):
            link.send(message)

    def _send_node_request(self, node: str, node_request: NodeRequest) -> None:
        if link := self._links.get(node):
            link.send(replace(node_request, own_node=link.caller.grant.owner == node_request.owner))
        else:
            self.node_requests.give_up(node)

    def enrolled(self, node: Enrolled) -> None:
        """A node that now runs other people's jobs than before connects again, as that."""
        link = self._links.get(node.name)
        runs_for = node.owner, node.shared_by_root
        if link and (link.caller.grant.owner, link.caller.shared_by_root) != runs_for:
            link.drop()
            self._auth.disconnect_logins(node.name)

    def ask_to_exit(self) -> None:
        """Agents that people started on other machines stay, and wait for the next server."""
        for name, link in self._links.items():
            if link.caller.role == "local":
                link.send(slots.Exit())
            elif link.caller.grant.is_temporary and not self._writer.cluster.nodes[name].slots:
                link.send(slots.Exit(for_good=True))

    def ask_for_withheld(self) -> None:
        """An agent that connects again repeats what the server has not taken."""
        cluster = self._writer.cluster
        is_full = self._writer.disk.is_full
        for link in self._links.values():
            slots_left = filter(None, map(cluster.slots.get, link.withheld))
            if any(not is_full or is_stopping(slot) for slot in slots_left):
                link.drop()

    async def serve(
        self, socket: websocket_io.Socket, caller: Caller, protocol: int, newest: int | None = None
    ) -> None:
        link = _Link(caller, next(self._numbers), newest or protocol, self._graph_files)
        await socket.accept()
        try:
            await websocket_io.converse(
                socket, self._listen(socket, link, protocol), self._speak(socket, link)
            )
        finally:
            self._post(link, partial(self._leave, link))

    async def _listen(self, socket: websocket_io.Socket, link: _Link, protocol: int) -> None:
        check_protocol("agent", protocol, link.protocol)
        while True:
            messages = _FROM_AGENT.decode(await socket.receive_bytes())
            # Not awaited, so that all that has arrived shares a commit. The agent's window bounds it.
            self._post(link, partial(self._apply_each, link, messages))

    async def _speak(self, socket: websocket_io.Socket, link: _Link) -> None:
        while not link.dropped or link.outbox:
            await link.wake.wait()
            link.wake.clear()
            outbox = link.outbox
            link.outbox = []
            await websocket_io.send(socket, slots.shortened(outbox))

    def _post(self, link: _Link, change: Callable[[Now], None]) -> None:
        """Commit a change without waiting for it. If that fails, the link is dropped."""

        def check(done: asyncio.Future[None]) -> None:
            if error := done.exception():
                log.warning("node=%s has its link dropped: %s", link.node, error)
                if isinstance(error, UsageError | DeniedError):
                    link.send(Problem.of(error))
                link.drop()

        self._writer.commit(change).add_done_callback(check)

    def _apply_each(self, link: _Link, messages: list[slots.FromAgent], now: Now) -> None:
        for message in messages:
            self._apply(link, message, now)

    def _apply(self, link: _Link, message: slots.FromAgent, now: Now) -> None:
        if link.dropped:
            return
        if isinstance(message, slots.Hello):
            self._join(link, message, now)
            return
        if link.node is None:
            raise UsageError("an agent must say hello first")
        node = self._writer.cluster.nodes.get(link.node)  # it may have been removed in this very round
        if node is None or self._links.get(link.node) is not link:
            return
        match message:
            case slots.Reports() | slots.SlotEnded() if message.slot in link.withheld:
                pass
            case slots.Reports():
                self._take_reports(link, node.slots.get(message.slot), message, now)
            case slots.SlotEnded():
                if message.slot in node.slots:
                    fault = message.fault and message.fault[:1_000]
                    refused_because = message.refused_because and message.refused_because[:1_000]
                    self._writer.apply(SlotEnded(message.slot, message.lost_because, fault, refused_because))
                self._replies.append((link, slots.Forget(message.slot)))
            case slots.Heartbeat():
                link.skew_s = message.clock - now.wall
                self._writer.apply(StatusReported(link.node, message.status))
            case slots.MemoryUsed():
                self._writer.apply(MemoryMeasured(link.node, message.used_bytes))
            case NodeRequestDone():
                self.node_requests.ended(link.node, message)
            case _:
                assert_never(message)

    def _take_reports(self, link: _Link, slot: LiveSlot | None, message: slots.Reports, now: Now) -> None:
        """Only the stretch of the journal that comes next counts, so a repeat changes nothing."""
        if not (slot and message.offset == slot.record.received <= message.end):
            return
        if not self._reports.take(slot, message, now):
            link.withheld.add(message.slot)
        elif any(report.batch > slot.job.record.batches for report in message.reports):
            self._end_unknown(link, slot)
        elif _is_due_a_receipt(message):
            self._replies.append((link, slots.Received(message.slot, message.end)))

    def _end_unknown(self, link: _Link, slot: LiveSlot) -> None:
        """Its runner has a batch that this database never gave out, and would ignore any with a lower number."""
        record = slot.record
        because = "the server was restored, and does not know what it runs"
        log.warning("job=%d slot=%d node=%s is ended: %s", record.job, record.id, record.node, because)
        self._writer.apply(SlotEnded(record.id, lost_because=because))
        self._replies.append((link, slots.Forget(record.id)))

    def _join(self, link: _Link, hello: slots.Hello, now: Now) -> None:
        name = link.caller.node or hello.name
        is_local = link.caller.role == "local"
        self._check_name(name, is_local)
        if link.number < self._newest.get(name, 0):  # a hello that was held up would list too few slots
            link.drop()
            return
        self._newest[name] = link.number
        earlier = self._links.get(name)
        if earlier and earlier is not link:
            earlier.drop()
        self.node_requests.give_up(name)
        link.node = name
        self._links[name] = link
        # Only root can run other people's jobs without handing them the server's account, or the node's credential.
        is_shared = (is_local or link.caller.shared_by_root) and hello.info.isolates
        grant = Grant() if is_shared else link.caller.grant
        self._note_exposure(link, name, hello)
        joined = NodeJoined(
            node=name,
            info=self.directories.remembered(name, hello.info),
            grant=grant,
            slots=hello.slots,
            outdated=link.protocol < PROTOCOL,
            outdated_slots=[key for key, runner in hello.runners.items() if runner.protocol < PROTOCOL],
            busy_gpus=hello.busy_gpus,
            used_bytes=hello.used_bytes,
        )
        self._writer.apply(joined)
        node = self._writer.cluster.nodes[name]
        self._log_unknown_slots(node, hello)
        self._pool_credentials.joined(grant.pool, now)
        self.directories.joined(node)
        self.delivery.node_joined()
        self.waiting_tasks.repeat(node)
        received = {key: slot.record.received for key, slot in node.slots.items()}
        self._replies.append((link, slots.Welcome(received, PROTOCOL)))
        if is_local:
            self.joined.set()
        log.info("node=%s joined with %d CPUs and %d slots", name, hello.info.cpus, len(received))

    def _note_exposure(self, link: _Link, name: str, hello: slots.Hello) -> None:
        """For good, since whoever has read the credential can say hello as root."""
        known = self._writer.cluster.nodes.get(name)
        was_open = known and known.record.grant == Grant() and not known.record.info.isolates
        if link.caller.grant == Grant() and (was_open or not hello.info.isolates):
            self._auth.mark_exposed(link.caller)

    def _check_name(self, name: str, is_local: bool) -> None:
        check_node_name(name)
        is_enrolled = self._writer.store.credentials.is_enrolled(name)
        if is_local and is_enrolled:
            raise UsageError(f"another machine has joined as {name}", "give this agent another --name")
        if not is_local and not is_enrolled:
            raise DeniedError(f"{name} has been removed from the cluster")

    def _log_unknown_slots(self, node: LiveNode, hello: slots.Hello) -> None:
        for key in [key for key in hello.slots if key not in node.slots][:_MOST_LOGGED]:
            log.warning(
                "job=%s slot=%d node=%s is ended, with any task in it: this server has given it up, or never knew it",
                hello.runners[key].job if key in hello.runners else "unknown",
                key,
                node.record.name,
            )

    def _leave(self, link: _Link, now: Now) -> None:
        link.orders.drop()
        if link.node and self._links.get(link.node) is link:
            del self._links[link.node]
            self.node_requests.give_up(link.node)
            if link.node in self._writer.cluster.nodes:
                self._writer.apply(NodeFellSilent(link.node))
            log.info("node=%s is silent", link.node)

    def _drop_all(self) -> None:
        """After a failed commit every agent connects again, and repeats what was not kept."""
        for name, link in self._links.items():
            self.node_requests.give_up(name)
            link.drop()
        self._links.clear()
        self._graph_files.forget_all()
        self._replies.clear()

    def _repeat_orders(self, *links: _Link) -> None:
        """They are all said again to an agent that connects. After a pause, since the fault may last."""
        for link in links:
            asyncio.get_running_loop().call_later(_REPEAT_AFTER_S, link.drop)

    def _dispatch(self, happened: list[events.Event]) -> None:
        for replied_to, reply in self._replies:
            replied_to.send(reply)
        self._replies.clear()
        dispatch = Dispatch(self._writer, self._auth, self._pool_credentials)
        for event in happened:
            if isinstance(event, events.JobChanged):
                self._see_to_files(event.job)
            elif isinstance(event, events.SlotEvent):
                self._send_orders(dispatch, event)
            elif isinstance(event, _POOL_EVENTS):
                self._pool_credentials.nudge()
            elif isinstance(event, events.NodeChanged) and event.node.removed:
                self._dismiss(event.node.name)

    def _send_orders(self, dispatch: Dispatch, event: events.SlotEvent) -> None:
        link = self._links.get(event.slot.node)
        if not link or event.slot.id not in self._writer.cluster.slots:
            return
        try:
            for order in dispatch.orders(event, link.caller, link.sent):
                link.orders.send(order)
        except DecodeError as error:
            self._post(link, partial(self._give_up, event.slot.job, error))
        except Exception:
            log.exception("job=%d node=%s did not get its orders", event.slot.job, link.node)
            self._repeat_orders(link)

    def _dismiss(self, node: str) -> None:
        self._auth.disconnect_logins(node)
        if link := self._links.pop(node, None):
            self._newest.pop(node, None)
            self.node_requests.give_up(node)
            link.send(slots.Exit(for_good=True))
            link.drop()

    def _see_to_files(self, job: Job) -> None:
        self.directories.note(job)
        if not job.state.finished:
            self.inheritance.note(job)
            return
        self._graph_files.forget(job.id)
        if job.policy.constraints.snapshot_bytes is not None:
            self.delivery.job_ended(job.id)

    def _give_up(self, job_id: int, error: DecodeError, now: Now) -> None:
        """One job whose stored spec is damaged must not hold up the orders for the others."""
        cluster = self._writer.cluster
        if job := cluster.jobs.get(job_id):
            self._writer.apply(CancelJob(job_id, f"what it was to run cannot be read: {error}"))
            for slot in job.all_slots:
                self._writer.apply(SlotEnded(slot.record.id))
                if link := self._links.get(slot.record.node):
                    self._replies.append((link, slots.Forget(slot.record.id)))


def _is_due_a_receipt(message: slots.Reports) -> bool:
    """If it asks for one, and whenever the journal passes a multiple of ACKNOWLEDGE_BYTES."""
    step = slots.ACKNOWLEDGE_BYTES
    return message.wants_receipt or message.end // step > message.offset // step

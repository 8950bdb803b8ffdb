"""The server's side of the link to each Executor: calls come in, and results go out.

Results are always read back from the store, at the pace of the client. So a first delivery, a reconnect
and an attach are one path, and a slow client costs no memory.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from msgspec import msgpack

from rota.core.fit import node_filters, node_states
from rota.core.inputs.jobs import CancelTasks, CloseJob
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.errors import RefusedError, RotaError, UsageError
from rota.model.jobs.job import Trouble
from rota.model.jobs.tasks import Cause, Ending, Phase
from rota.server.commands import job_commands
from rota.server.net import websocket_io
from rota.server.net.disk_warning import DiskWarning
from rota.server.queries import cluster_queries, job_queries, origins
from rota.server.writer import Writer
from rota.store.attempt_history import Outcomes
from rota.wire import calls
from rota.wire.api import Problem, check_protocol

_COMMANDS = msgpack.Decoder(list[calls.Command])


@dataclass
class _Link:
    """One client's connection, and what it has been sent."""

    job: int
    client: str
    cursor: int  # of the last outcomes
    notes_cursor: int
    wake: asyncio.Event
    replies: list[calls.ToClient] = field(default_factory=list)  # that are yet to be sent
    running: dict[int, str] = field(default_factory=dict)  # the node of each running call
    warned: int = 0  # the level of the last warning
    notes: int | None = None  # the job's count when it was last sent all
    nodes: dict[str, str] | None = None  # the state of each
    node_news: int | None = None  # the cluster's count then; None while it does not watch


class Executors:
    def __init__(self, writer: Writer, disk_warning: DiskWarning) -> None:
        self._writer = writer
        self._disk_warning = disk_warning
        self._clients: dict[int, Counter[str]] = {}  # by job, the connections of each

    @property
    def connected(self) -> bool:
        return bool(self._clients)

    def has_client(self, job: int) -> bool:
        return job in self._clients

    async def serve(
        self, socket: websocket_io.Socket, protocol: int, job: int, client: str, cursor: int, notes: int
    ) -> None:
        await socket.accept()
        self._clients.setdefault(job, Counter())[client] += 1
        try:
            with self._writer.watch(job) as wake:
                link = _Link(job, client, cursor, notes, wake)
                try:
                    await websocket_io.converse(
                        socket, self._speak(socket, link, protocol), self._listen(socket, link)
                    )
                finally:
                    self._writer.node_watchers.discard(wake)
        finally:
            self._clients[job] -= Counter([client])
            if not self._clients[job]:
                del self._clients[job]

    async def _listen(self, socket: websocket_io.Socket, link: _Link) -> None:
        while True:
            commands = _COMMANDS.decode(await socket.receive_bytes())
            try:
                refusal = await self._writer.commit(partial(self._apply, link, commands))
            except RotaError as error:
                refusal = Problem.of(error)
            link.replies.append(calls.Accepted(job_queries.find(self._writer, link.job).open, refusal))
            link.wake.set()

    async def _speak(self, socket: websocket_io.Socket, link: _Link, protocol: int) -> None:
        check_protocol("client", protocol)
        job = job_queries.find(self._writer, link.job)
        if not job.calls:
            raise RefusedError(f"job {job.id} runs commands, not Python calls", f"see `rota logs {job.id}`")
        job_queries.check_kept(self._writer, job)
        while True:
            link.wake.clear()
            messages = link.replies
            link.replies = []
            if link.node_news is not None:
                messages += self._nodes(link)
            if notes := self._notes(link):  # all of them come before the next results
                messages += notes
                more = True
            else:
                page, more = self._writer.store.history.outcomes(link.job, link.cursor)
                for outcomes in page:
                    messages += self._results(link.job, outcomes)
                    link.cursor = outcomes.cursor
            if not more:
                messages += self._progress(link)
            if messages:
                await websocket_io.send(socket, messages)
            if more:
                await asyncio.sleep(0)
            else:
                await link.wake.wait()

    def _apply(self, link: _Link, commands: list[calls.Command], now: Now) -> Problem | None:
        """Gives the first refusal. After one, only Watch and Close still count."""
        writer = self._writer
        record = job_queries.find(writer, link.job)
        if not record.calls:
            raise UsageError(f"job {record.id} takes no calls")
        job = job_commands.revive(writer, record, now)
        refusal = None
        for command in commands:
            try:
                match command:
                    case calls.Add(piece) if piece.items and not refusal:
                        job_commands.add_calls(writer, job, link.client, piece)
                    case calls.Cancel() if not refusal:
                        self._cancel(job, command)
                    case calls.Use() if not refusal:
                        job_commands.use_node(writer, job, command)
                    case calls.Keep(blob) if not refusal:
                        job_commands.check_blobs(writer, record.owner, [blob])
                        writer.store.payloads.keep_blobs(link.job, [blob])
                    case calls.Watch():
                        link.node_news = -1
                        writer.node_watchers.add(link.wake)
                    case calls.Close() if self._may_close(job, link.client):
                        writer.apply(CloseJob(link.job))
            except RotaError as error:
                refusal = Problem.of(error)
        return refusal

    def _cancel(self, job: LiveJob, asked: calls.Cancel) -> None:
        for first, stop in asked.spans:
            whole = range(max(first, 0), stop)
            for span in [whole] if asked.kill else _unstarted(job, whole):
                self._writer.apply(CancelTasks(job.record.id, span, asked.kill))

    def _may_close(self, job: LiveJob, client: str) -> bool:
        """A client that only collects must not close the job under one that still submits."""
        others = set(self._clients.get(job.record.id, ())) - {client}
        return job.record.writer == client or not others

    def _results(self, job: int, outcomes: Outcomes) -> list[calls.Results]:
        cursor, first, stop, attempt, ending, values, node = outcomes
        if attempt or ending.cause is Cause.SUCCESS:
            return [calls.Results(cursor, first, stop, ending, values, node, cached=not attempt)]
        if ending.origin:
            origin = origins.of(self._writer, ending.origin)
            ending = Ending(Cause.DEPENDENCY, origin=origin.task)
            return [calls.Results(cursor, first, stop, ending, origin.values, origin_ending=origin.ending)]
        # These were cancelled before they started.
        record = job_queries.find(self._writer, job)
        if record.cancelled_for is Trouble.SETUP_FAILED:
            ending = Ending(Cause.COULD_NOT_START, detail=record.cancelled_because)
        # Some of them may have been retried since.
        runs = self._writer.store.records.runs(job, first, stop)
        stops = [start for start, _ in runs[1:]] + [stop]
        return [
            calls.Results(cursor, max(start, first), end, ending, [])
            for (start, task_state), end in zip(runs, stops, strict=True)
            if task_state.phase is Phase.CANCELLED
        ]

    def _notes(self, link: _Link) -> list[calls.Notes]:
        job = self._writer.cluster.jobs.get(link.job)
        if job and job.notes == link.notes:
            return []
        notes, link.notes_cursor = self._writer.store.notes.page(link.job, link.notes_cursor)
        link.notes = job.notes if job and not notes else None
        return [calls.Notes(link.notes_cursor, notes)] if notes else []

    def _nodes(self, link: _Link) -> list[calls.Nodes]:
        """What has changed of the nodes that the job may use."""
        cluster = self._writer.cluster
        if link.node_news == cluster.node_news:
            return []
        job = job_queries.find(self._writer, link.job)
        is_first = link.nodes is None
        was = link.nodes or {}
        link.node_news = cluster.node_news
        link.nodes = {
            name: "up" if node.connected else node_states.state(cluster, node)[0]
            for name, node in cluster.nodes.items()
            if node_filters.belongs(node.record, job.id, job.owner, job.policy)
        }
        changed = defaultdict(list)  # by their new state
        for name, state in (dict.fromkeys(was, "lost") | link.nodes).items():
            if was.get(name) != state:
                changed[state].append(name)
        if not is_first and not changed:
            return []
        up = [cluster_queries.node_view(self._writer, cluster.nodes[name]) for name in changed["up"]]
        return [calls.Nodes(up, changed["silent"], changed["lost"], is_first)]

    def _progress(self, link: _Link) -> list[calls.ToClient]:
        job = self._writer.cluster.jobs.get(link.job)
        if job is None:
            return [calls.Finished(job_queries.find(self._writer, link.job).state)]
        running = {
            slot.record.running: slot.record.node
            for slot in job.busy.values()
            if slot.record.running is not None
        }
        if running == link.running and link.warned == self._disk_warning.level:
            return []
        link.running = running
        link.warned = self._disk_warning.level
        return [calls.Running(running, self._disk_warning.text)]


def _unstarted(job: LiveJob, among: range) -> list[range]:
    """The spans of calls that are not known to have started. One that waits for its retry has."""
    running = sorted(slot.record.running for slot in job.busy.values() if slot.record.running is not None)
    spans = []
    for first, stop, task_state in job.tasks.runs(among.start, among.stop):
        if task_state.attempts:
            continue
        for task in running[bisect_left(running, first) : bisect_left(running, stop)]:
            spans.append(range(first, task))
            first = task + 1
        spans.append(range(first, stop))
    return [span for span in spans if span]

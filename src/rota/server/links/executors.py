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

from rota.core.fit import node_filters
from rota.core.inputs.jobs import CancelTasks, CloseJob
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.errors import RefusedError, RotaError, UsageError
from rota.model.jobs.job import Trouble
from rota.model.jobs.tasks import Cause, Ending, Phase
from rota.server.commands import job_commands
from rota.server.net import websocket_io
from rota.server.net.disk_warning import DiskWarning
from rota.server.queries import cluster_queries, job_queries
from rota.server.writer import Writer
from rota.store.attempt_history import Outcomes
from rota.wire import calls
from rota.wire.api import Problem, check_protocol

_COMMANDS = msgpack.Decoder(list[calls.Command])


@dataclass
class _Link:
    job: int
    client: str
    cursor: int
    notes_cursor: int
    wake: asyncio.Event
    replies: list[calls.ToClient] = field(default_factory=list)
    running: dict[int, str] = field(default_factory=dict)
    warned: int = 0  # the level of the last warning that it was sent
    notes: int | None = None  # the job's count when it was last sent all
    nodes: dict[str, str] | None = None  # as it was last told
    node_news: int | None = None  # the cluster's count then; None while it does not watch


class Executors:
    def __init__(self, writer: Writer, disk_warning: DiskWarning) -> None:
        self._writer = writer
        self._disk_warning = disk_warning
        self._clients: dict[int, Counter[str]] = {}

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
            messages += self._nodes(link) if link.node_news is not None else ()
            messages += (notes := self._notes(link))
            page, more = ([], True) if notes else self._writer.store.history.outcomes(link.job, link.cursor)
            for outcomes in page:
                messages += self._results(link.job, outcomes)
                link.cursor = outcomes.cursor
            if not more:
                messages += self._progress(link)
            if messages:
                await websocket_io.send(socket, messages)
            await (asyncio.sleep(0) if more else link.wake.wait())

    def _apply(self, link: _Link, commands: list[calls.Command], now: Now) -> Problem | None:
        writer = self._writer
        refusal = None
        record = job_queries.find(writer, link.job)
        if not record.calls:
            raise UsageError(f"job {record.id} takes no calls")
        job = job_commands.revive(writer, record, now)
        for command in commands:
            match command:
                case calls.Add(piece) if piece.items and not refusal:
                    try:
                        job_commands.add_calls(writer, job, link.client, piece)
                    except RotaError as error:
                        refusal = Problem.of(error)
                case calls.Cancel(spans, kill) if not refusal:
                    for first, stop in spans:
                        chosen = [(max(first, 0), stop)] if kill else _unstarted(job, max(first, 0), stop)
                        for low, high in chosen:
                            writer.apply(CancelTasks(link.job, range(low, high), kill))
                case calls.Use() if not refusal:
                    try:
                        job_commands.use_node(writer, job, command)
                    except RotaError as error:
                        refusal = Problem.of(error)
                case calls.Watch():
                    link.node_news = -1
                    writer.node_watchers.add(link.wake)
                case calls.Close():
                    # A client that only collects must not close the job under one that still submits.
                    if job.record.writer == link.client or set(self._clients.get(link.job, ())) <= {
                        link.client
                    }:
                        writer.apply(CloseJob(link.job))
        return refusal

    def _results(self, job: int, outcomes: Outcomes) -> list[calls.Results]:
        cursor, first, stop, attempt, ending, values, node = outcomes
        if attempt:
            return [calls.Results(cursor, first, stop, ending, values, node)]
        record = job_queries.find(self._writer, job)
        if record.cancelled_for is Trouble.SETUP_FAILED:
            ending = Ending(Cause.COULD_NOT_START, detail=record.cancelled_because)
        # Some of these cancelled tasks may have been retried since.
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
        cluster = self._writer.cluster
        was = link.nodes or {}
        if link.node_news == cluster.node_news:
            return []
        job = job_queries.find(self._writer, link.job)
        whole = link.nodes is None
        link.node_news = cluster.node_news
        link.nodes = {
            name: "up" if node.connected else node_filters.state(cluster, node)[0]
            for name, node in cluster.nodes.items()
            if node_filters.belongs(node.record, job.id, job.owner, job.policy)
        }
        news = defaultdict(list)
        for name, state in (dict.fromkeys(was, "lost") | link.nodes).items():
            if was.get(name) != state:
                news[state].append(name)
        up = [cluster_queries.node_view(self._writer, cluster.nodes[name]) for name in news["up"]]
        return [calls.Nodes(up, news["silent"], news["lost"], whole)] if whole or any(news.values()) else []

    def _progress(self, link: _Link) -> list[calls.ToClient]:
        job = self._writer.cluster.jobs.get(link.job)
        if job is None:
            return [calls.Finished(job_queries.find(self._writer, link.job).state)]
        running = {s.record.running: s.record.node for s in job.busy.values() if s.record.running is not None}
        if running == link.running and link.warned == self._disk_warning.level:
            return []
        link.running = running
        link.warned = self._disk_warning.level
        return [calls.Running(running, self._disk_warning.text)]


def _unstarted(job: LiveJob, first: int, stop: int) -> list[tuple[int, int]]:
    """The spans of calls that are not known to have started. One that waits for its retry has."""
    running = sorted(task for slot in job.busy.values() if (task := slot.record.running) is not None)
    spans: list[tuple[int, int]] = []
    for low, high, task_state in job.tasks.runs(first, stop):
        if not task_state.attempts:
            inside = running[bisect_left(running, low) : bisect_left(running, high)]
            spans += zip([low, *(task + 1 for task in inside)], [*inside, high], strict=True)
    return [(low, high) for low, high in spans if low < high]

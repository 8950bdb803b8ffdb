"""What each task of an `:each` job starts with, beyond what they all do: the files of its counterparts, and of theirs.

Tasks that have stopped waiting for those are dealt with together, as a *wave*. Each gets an internal row, as if of an
attempt 0, with what its counterparts wrote in copies.

A task in place leaves no list of its files. So a wave that has such a counterpart gathers what has changed in the
directory since the last one, into a row without a task. A task gets those rows from its counterparts' start on.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import Entry, blobs_of
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import TaskSpec
from rota.model.jobs.tasks import joined, spans_of
from rota.server.files import layers
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store.files import Row

_MOST_TASKS = 2_000
_CLOCK_SLACK_S = 3  # a node's times are corrected only when they are further off


class Wave:
    def __init__(self, writer: Writer, job: Job, waiting: list[range]) -> None:
        self._writer = writer
        self._job = job
        self._numbering = job_queries.numbering(writer, job)
        self._rows: dict[int, list[Row]] = {}  # by earlier job
        self._taker: dict[int, int] = {}  # by the id of such a row, the task that gets it
        self._written: dict[int, list[Entry]] = {}  # by task
        self._in_place_since: dict[int, float] = {}  # by task
        self.spans = list(_first_tasks(joined(waiting)))
        self.gathered: list[Entry] = []
        self.appended = set[str]()  # files that only the directory has whole

    async def read_rows(self, earlier: list[Job]) -> None:
        files = self._writer.store.files
        for other in earlier:
            if other.policy.constraints.snapshot_bytes is None or not files.last_row(other.id):
                continue
            rows = self._rows[other.id] = []
            for position, task in self._counterparts(other).items():
                found = files.of_task(other.id, position)
                self._taker.update((row.id, task) for row in found)
                rows += found
            await asyncio.sleep(0)

    def job_with(self, *states: Delivery) -> int | None:
        """An earlier one that has such files for these tasks."""
        having = (key for key, rows in self._rows.items() if any(row.state in states for row in rows))
        return next(having, None)

    def find_in_place(self, other: Job, *, as_links: bool) -> bool:
        """Whether any of their counterparts in this job had the directory. A node that is gone may have."""
        constraints = other.policy.constraints
        nodes = self._writer.cluster.nodes
        tasks = self._counterparts(other)
        is_found = False
        for span in spans_of(tasks):
            for attempt in list(self._writer.store.history.attempts(other.id, span.start, span.stop)):
                node = nodes.get(attempt.node)
                is_copy = node and not constraints.origin.seen_from(node.record.info.site)
                if constraints.snapshot_bytes is None or not is_copy:
                    # A link is gathered once, and then serves for all that is written behind it.
                    since = 0 if as_links else attempt.usage.started_at - _CLOCK_SLACK_S
                    task = tasks[attempt.task]
                    self._in_place_since[task] = min(since, self._in_place_since.get(task, since))
                    is_found = True
        return is_found

    @property
    def written(self) -> list[Entry]:
        return [entry for entries in self._written.values() for entry in entries]

    def gathered_before(self) -> list[Entry]:
        return _newest(self._writer.store.files.of_directory(self._job.id))

    async def lay_out(self, spec: TaskSpec, earlier: list[Job]) -> None:
        """Work out each task's layer from the rows."""
        assert spec.snapshot
        makers = [
            each for each in earlier if self._rows.get(each.id) and layers.has_rows_for(each, self._job)
        ]
        if not makers:
            return
        submitted = await self._entries_of(spec.snapshot.manifest)
        start = await self._entries_of(spec.inherited.manifest) if spec.inherited else submitted
        by_task = defaultdict[int, list[Row]](list)
        for other in makers:
            for row in layers.as_seen_by(self._writer, spec, submitted, other, self._rows[other.id]):
                by_task[self._taker[row.id]].append(row)
        self._written = {task: layers.over(start, rows) for task, rows in by_task.items()}
        for task, rows in by_task.items():
            self.appended |= layers.without_start(rows, self._written[task])

    def store(self, at: float) -> None:
        store = self._writer.store
        key = self._job.id
        if self.gathered:
            store.files.add(key, None, 0, self.gathered, None, Delivery.INTERNAL, at)
            store.payloads.keep_blobs(key, blobs_of(self.gathered))
        for task in sorted(self._written.keys() | self._in_place_since.keys()):
            entries = self._written.get(task, [])
            store.files.add(key, task, 0, entries, None, Delivery.INTERNAL, self._in_place_since.get(task))
            store.payloads.keep_blobs(key, blobs_of(entries))

    def _counterparts(self, other: Job) -> dict[int, int]:
        """By their positions in that job, the tasks."""
        numbering = job_queries.numbering(self._writer, other)
        pairs = (pair for span in self.spans for pair in self._numbering.pairs(span, numbering))
        return {position: task for pair in pairs for task, position in zip(*pair, strict=True)}

    async def _entries_of(self, manifest: str) -> dict[str, Entry]:
        return {
            entry.path: entry for entry in await layers.read_manifest(self._writer, self._job.owner, manifest)
        }


def inherited(writer: Writer, job: int, task: int) -> list[Entry]:
    """A retried task has had a row for each wave that it was in."""
    files = writer.store.files
    own = [row for row in files.of_task(job, task) if not row.attempt]
    if not own:
        return []
    last = own[-1]
    gathered = [] if last.delivered_at is None else files.of_directory(job, last.delivered_at, last.id)
    return [*last.entries, *_newest(gathered)]


def _newest(rows: Iterable[Row]) -> list[Entry]:
    found = dict[str, Entry]()
    for row in rows:
        for entry in row.entries:
            found.pop(entry.path, None)
            found[entry.path] = entry
    return list(found.values())


def _first_tasks(spans: list[range]) -> Iterator[range]:
    left = _MOST_TASKS
    for span in spans:
        if part := span[:left]:
            yield part
            left -= len(part)

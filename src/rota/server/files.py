"""Reading what tasks wrote in snapshots: for a courier, and for a task's next attempt.

Each attempt's rows hold only what it changed, since it started with what the earlier ones wrote.
"""

from itertools import islice

from msgspec.structs import replace

from rota.core.state import LiveJob
from rota.model.deliveries import Delivery
from rota.model.files import Entry
from rota.model.jobs import Job
from rota.model.tasks import Phase
from rota.model.work import Work
from rota.server import views
from rota.server.writer import Writer
from rota.store.files import Row
from rota.wire.api import FilePage, Receipt
from rota.wire.archives import MAX_FILES

_ENTRIES_IN_A_PAGE = 2_000
_HAS_LANDED = (Delivery.DELIVERED, Delivery.INTERNAL, Delivery.UNRECORDED)


def page(writer: Writer, job: Job, task: int | None, cursor: int, *, pending: bool) -> FilePage:
    """The newest version of each file that each task made."""
    files, work = writer.store.files, writer.store.payloads.work(job.id)
    span, number = views.span_of(writer, job, task), views.numbering(writer, job).number
    rows, count, last = list[Row](), 0, None
    for row in files.after(job.id, cursor, to_send=pending):
        if row.state is not Delivery.INTERNAL and (row.task is None or row.task in span):
            rows.append(row)
        if (count := count + len(row.entries) + 1) >= _ENTRIES_IN_A_PAGE:
            last = row.id
            break
    versions = {
        at: _Versions(files.of_task(job.id, at)) for at in {row.task for row in rows} if at is not None
    }
    made: list[tuple[int | None, list[Entry]]] = [
        (None, row.entries) if row.task is None else (number(row.task), versions[row.task].newest_in(row))
        for row in rows
    ]
    landed = files.landed(job.owner, work.cwd, {entry.path for _, entries in made for entry in entries})
    return FilePage(made, last, [row.lost for row in rows if row.lost], [row.id for row in rows], landed)


class _Versions:
    """Of the files of one task."""

    def __init__(self, rows: list[Row]) -> None:
        returning = [row for row in rows if row.state is not Delivery.INTERNAL]
        self._last_attempt = {entry.path: row.attempt for row in returning for entry in row.entries}
        waiting = (row for row in reversed(returning) if row.state is not Delivery.DELIVERED)
        self._first_waiting = {entry.path: entry for row in waiting for entry in row.entries}

    def newest_in(self, row: Row) -> list[Entry]:
        """Each stands for the versions that it passes over, and so replaces what the first of those did."""
        newest = (entry for entry in row.entries if self._last_attempt[entry.path] == row.attempt)
        return [replace(entry, was=self._first_waiting.get(entry.path, entry).was) for entry in newest]


def receive(writer: Writer, job: Job, receipt: Receipt, at: float) -> None:
    files = writer.store.files
    for row, outcome in receipt.rows.items():
        if not receipt.elsewhere:
            files.received(job.id, row, outcome, at)
        elif not outcome.skipped:
            files.copied(job.id, row)
    files.note_landed(job.id, job.owner, writer.store.payloads.work(job.id).cwd, receipt.landed)


def carried(
    writer: Writer, job: LiveJob, work: Work, span: range, *, in_place: bool
) -> dict[int, list[Entry]]:
    """What the earlier attempts of these tasks wrote. In place that is nothing, once it has all landed."""
    files, key = writer.store.files, job.record.id
    if job.record.calls:  # a worker's files are not told apart by call, and it gets them when it starts
        rows = () if in_place else files.after(key, work.fresh_after)
        entries = list(islice((entry for row in rows for entry in row.entries), MAX_FILES))
        return {span.start: entries} if entries else {}
    found = {task: files.of_task(key, task, work.fresh_after) for task in span}
    return {
        task: [entry for row in rows for entry in row.entries]
        for task, rows in found.items()
        if rows and not (in_place and all(row.state in _HAS_LANDED for row in rows))
    }


def of_unfinished_tasks(writer: Writer, job: Job) -> list[str]:
    """The paths that tasks which have not succeeded wrote, and from which a retry may go on."""
    paths: dict[str, None] = {}
    for row in writer.store.files.after(job.id):
        if row.task is not None:
            [(_, standing)] = writer.store.records.runs(job.id, row.task, row.task + 1)
            if standing.phase is not Phase.SUCCEEDED:
                paths |= dict.fromkeys(entry.path for entry in row.entries if not entry.is_directory)
    return list(islice(paths, MAX_FILES))

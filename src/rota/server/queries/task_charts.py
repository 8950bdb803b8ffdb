"""A job's tasks at a glance, however many there are: by state, and over time."""

import asyncio
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from rota.model.dashboard_views import Cell, Stretch, TaskGrid, Timeline
from rota.model.jobs.job import Job
from rota.model.jobs.tasks import Phase
from rota.server.queries import job_queries
from rota.server.writer import Writer

_RUNS_AT_ONCE = 2_000
_STRETCHES = 1_500
_TASKS = 100_000  # in a timeline
_WAITING = 0
_RUNNING = 1
_COLUMNS = {Phase.SUCCEEDED: 2, Phase.FAILED: 3, Phase.CANCELLED: 4}


async def task_grid(writer: Writer, job: Job, first: int, stop: int, cells: int) -> TaskGrid:
    stop = min(stop, job.tasks.total)
    size = max(-((first - stop) // cells), 1)
    starts = range(first, stop, size)
    counts = [[0] * 5 for _ in starts]
    async for low, high, phase in _runs(writer, job, first, stop):
        column = _COLUMNS.get(phase, _WAITING)
        for index in range((low - first) // size, (high - 1 - first) // size + 1):
            start = first + index * size
            counts[index][column] += min(high, start + size) - max(low, start)
    live = writer.cluster.jobs.get(job.id)
    for position in (slot.record.running for slot in live.busy.values()) if live else ():
        if (
            position is not None
            and first <= position < stop
            and (cell := counts[(position - first) // size])[_WAITING]
        ):
            cell[_WAITING] -= 1
            cell[_RUNNING] += 1
    number = job_queries.numbering(writer, job).number
    return TaskGrid(
        first,
        size,
        [
            Cell(number(low), number(min(low + size, stop) - 1), *each)
            for low, each in zip(starts, counts, strict=True)
        ],
    )


async def _runs(writer: Writer, job: Job, first: int, stop: int) -> AsyncIterator[tuple[int, int, Phase]]:
    """In parts, so that scattered failures among a million tasks do not hold up scheduling."""
    for page in writer.store.records.run_pages(job.id, first, stop, _RUNS_AT_ONCE):
        for low, high, task_state in page:
            yield low, high, task_state.phase
        await asyncio.sleep(0)


def timeline(writer: Writer, job: Job) -> Timeline:
    found = []
    tasks = 0
    complete = True
    if live := writer.cluster.jobs.get(job.id):
        for slot in (slot.record for slot in live.busy.values()):
            if slot.running is not None and slot.running_since:
                attempt = live.tasks[slot.running].attempts + 1
                found.append(Stretch(slot.node, slot.running, 1, attempt, slot.running_since, None, None))
    for stretch in writer.store.history.latest(job.id):
        if not (complete := len(found) < _STRETCHES and tasks < _TASKS):
            break
        found.append(stretch)
        tasks += stretch.tasks
    number = job_queries.numbering(writer, job).number
    stretches = [replace(each, task=number(each.task)) for each in found[:_STRETCHES]]
    return Timeline(time.time(), stretches, complete and len(found) <= _STRETCHES)

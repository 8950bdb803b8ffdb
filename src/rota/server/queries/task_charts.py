"""A job's tasks at a glance, however many there are: by state, and over time."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from itertools import islice

from msgspec.structs import replace

from rota.core.explain import wait_reasons
from rota.model.dashboard_views import Blocked, Cell, Stretch, TaskGrid, Timeline
from rota.model.jobs.job import Job
from rota.model.jobs.tasks import FINAL, Phase
from rota.server.queries import chosen_tasks, job_queries
from rota.server.writer import Writer

_RUNS_AT_ONCE = 2_000
_BLOCKED = 10
_STRETCHES = 1_500  # in a timeline
_TASKS = 100_000  # likewise


async def task_grid(writer: Writer, job: Job, first: int, stop: int, cells: int) -> TaskGrid:
    """The tasks from `first` until `stop`, counted by state in at most so many cells."""
    stop = min(stop, job.tasks.total)
    size = max(math.ceil((stop - first) / cells), 1)
    starts = range(first, stop, size)
    counts = [Counter[str]() for _ in starts]  # by the fields of a Cell
    async for low, high, phase in _runs(writer, job, first, stop):
        state = phase.shown if phase in FINAL else "waiting"
        for index in range((low - first) // size, (high - 1 - first) // size + 1):
            counts[index][state] += min(high, starts[index] + size) - max(low, starts[index])
    for position in chosen_tasks.running(writer, job):
        if first <= position < stop:
            count = counts[(position - first) // size]
            if count["waiting"]:
                count["waiting"] -= 1
                count["running"] += 1
    number = job_queries.numbering(writer, job).number
    found = [
        Cell(
            first=number(start),
            last=number(min(start + size, stop) - 1),
            waiting=count["waiting"],
            running=count["running"],
            succeeded=count["succeeded"],
            failed=count["failed"],
            cancelled=count["cancelled"],
        )
        for start, count in zip(starts, counts, strict=True)
    ]
    return TaskGrid(first, size, found)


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
        if len(found) >= _STRETCHES or tasks >= _TASKS:
            complete = False
            break
        found.append(stretch)
        tasks += stretch.tasks
    number = job_queries.numbering(writer, job).number
    stretches = [replace(each, task=number(each.task)) for each in found[:_STRETCHES]]
    return Timeline(time.time(), stretches, complete and len(found) <= _STRETCHES)


def blocked(writer: Writer, job: Job) -> Blocked:
    live = writer.cluster.jobs.get(job.id)
    if not live or not live.tasks.counts[Phase.BLOCKED]:
        return Blocked(0, {})
    number = job_queries.numbering(writer, job).number
    first = live.tasks.first_in(Phase.BLOCKED)
    runs = live.tasks.runs(first, min(first + _RUNS_AT_ONCE, live.tasks.total))
    positions = (
        each for low, high, state in runs if state.phase is Phase.BLOCKED for each in range(low, high)
    )
    reasons = {
        number(each): wait_reasons.of_blocked(writer.cluster, live, each)
        for each in islice(positions, _BLOCKED)
    }
    return Blocked(live.tasks.counts[Phase.BLOCKED], {task: str(why) for task, why in reasons.items() if why})

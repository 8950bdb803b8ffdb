"""Whose files a job starts with: the jobs and tasks that it runs after, directly or not."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from rota.model.jobs.job import Job
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store.files import Row


class _Part(Enum):
    ALL = auto()
    EACH = auto()


@dataclass
class Source:
    job: Job
    positions: list[int] | None = None  # of the tasks that count, if not all do

    def rows(self, writer: Writer) -> Iterable[Row]:
        """Nothing says which call wrote a file, so a call stands for its whole job."""
        files = writer.store.files
        if self.positions is None or self.job.calls:
            return files.after(self.job.id)
        rows = (row for position in self.positions for row in files.of_task(self.job.id, position))
        return sorted(rows, key=lambda row: row.id)


@dataclass
class Lineage:
    """Both oldest first."""

    common: list[Source] = field(default_factory=list)  # for all the job's tasks
    paired: list[Job] = field(default_factory=list)  # each task gets the files of theirs with its number


def has_copies(writer: Writer, job: Job) -> bool:
    """Whether the job runs after others, and files may have to travel between them."""
    others = (job_queries.find(writer, after.job) for after in job.policy.after)
    return bool(job.policy.after) and any(
        each.policy.constraints.snapshot_bytes is not None for each in (job, *others)
    )


async def of(writer: Writer, job: Job) -> Lineage:
    jobs = dict[int, Job]()
    parts = dict[int, set[_Part | int]]()  # by job, with the numbers of single tasks
    pending: list[tuple[Job, _Part | int]] = [(job, _Part.EACH)]
    while pending:
        for key, part in _parts_before(*pending.pop()):
            if key not in jobs:
                jobs[key] = job_queries.find(writer, key)
            if part not in parts.setdefault(key, set()):
                parts[key].add(part)
                pending.append((jobs[key], part))
        await asyncio.sleep(0)

    found = Lineage()
    for key, other in sorted(jobs.items()):
        if _Part.ALL in parts[key]:
            found.common.append(Source(other))
            continue
        if numbers := [part for part in parts[key] if isinstance(part, int)]:
            positions = map(job_queries.numbering(writer, other).position, numbers)
            found.common.append(Source(other, [position for position in positions if position is not None]))
        if _Part.EACH in parts[key]:
            found.paired.append(other)
    return found


def _parts_before(job: Job, part: _Part | int) -> Iterator[tuple[int, _Part | int]]:
    """What this part of the job waits for."""
    for after in job.policy.after:
        if after.each:
            yield after.job, part
        else:
            yield after.job, _Part.ALL if after.task is None else after.task

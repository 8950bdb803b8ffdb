"""Jobs as the other schedulers list them: a row for each task that has started, and one for all that wait."""

import bisect
import grp
import pwd
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from rota.client.api.client import Client
from rota.client.transport import own_task
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import State
from rota.model.text import plain
from rota.model.views import AttemptView, JobView, Status, Tasks


class Choice(NamedTuple):
    """A job that was named, and which of its tasks. None means all."""

    job: int
    numbers: list[range] | None = None

    @classmethod
    def of(cls, job: int, array: str | None) -> "Choice":
        if not array:
            return cls(job)
        numbering = Numbering(array)
        return cls(job, numbering.ranges(0, numbering.total))


@cache
def _cpus_by_node() -> dict[str, int]:
    return {node.name: node.cpus for node in Client().nodes()}


class Row(NamedTuple):
    status: Status
    numbers: list[range]
    state: State
    attempt: AttemptView | None = None
    stopping: bool = False

    @property
    def job(self) -> JobView:
        return self.status.job

    @property
    def name(self) -> str:
        return plain(self.status.batch_compat.name if self.status.batch_compat else self.job.name)

    @property
    def account(self) -> str:
        """Its project. A job that runs with --on has none, and its site charges what it has named."""
        return plain(
            self.job.project or (self.status.batch_compat and self.status.batch_compat.account) or ""
        )

    @property
    def group(self) -> str:
        """Its owner's, as this machine knows them."""
        try:
            return grp.getgrgid(pwd.getpwnam(self.job.owner).pw_gid).gr_name
        except KeyError:
            return self.job.owner

    @property
    def qos(self) -> str:
        return plain((self.status.batch_compat and self.status.batch_compat.qos) or "")

    @property
    def node(self) -> str:
        return self.attempt.node if self.attempt else ""

    @property
    def cpus_per_node(self) -> int:
        """One that has its nodes alone holds all of theirs, whatever it has asked for."""
        whole = _cpus_by_node().get(self.node) if self.job.exclusive and self.node else None
        return whole or self.job.request.cpus

    @property
    def cpus(self) -> int:
        return self.job.request.node_count * self.cpus_per_node

    @property
    def wall_s(self) -> float:
        return max((self.attempt.ended_at or time.time()) - self.attempt.started_at, 0) if self.attempt else 0

    def each(self) -> Iterator["Row"]:
        return (self._replace(numbers=[range(n, n + 1)]) for numbers in self.numbers for n in numbers)


def of_jobs(
    client: Client, choices: Iterable[Choice], *, finished: bool, lone_task: int | None = None
) -> tuple[list[Row], list[int]]:
    """Also gives the ids that are unknown. `lone_task` is the number that names a job which is no array."""
    wanted: dict[int, list[range] | None] = {}
    for job, numbers in choices:
        earlier = wanted.get(job, [])
        wanted[job] = None if numbers is None or earlier is None else earlier + numbers
    found = client.statuses(wanted, finished=finished)
    rows: list[Row] = []
    for job, status in found.items():
        chosen = wanted[job]
        if status and (status.array or chosen is None):
            rows += _rows(status, chosen)
        elif status and lone_task is not None and any(lone_task in numbers for numbers in chosen or ()):
            rows += _rows(status, None)
    return rows, [job for job, status in found.items() if not status]


def of_listing(client: Client, jobs: Iterable[JobView], *, finished: bool) -> list[Row]:
    return of_jobs(client, (Choice(job.id) for job in jobs), finished=finished)[0]


def cancel(client: Client, rows: list[Row]) -> None:
    """These are unfinished rows of one job."""
    job = rows[0].job
    if is_whole_job(rows):
        client.cancel(job)
        return
    # Waiting ones first, or one of them takes the freed slot.
    for row in sorted(rows, key=lambda row: (row.state is State.RUNNING, is_own(row))):
        for task in row.each():
            client.cancel(f"{job.id}.{task.numbers[0][0]}")


def is_whole_job(rows: list[Row]) -> bool:
    """Whether these unfinished rows of one job are all that it has."""
    tasks = rows[0].job.tasks
    return sum(len(numbers) for row in rows for numbers in row.numbers) >= tasks.waiting + tasks.running


def is_own(row: Row) -> bool:
    return own_task.is_own(row.job.id, row.numbers[0][0])


def by_job(rows: Iterable[Row]) -> dict[int, list[Row]]:
    found: dict[int, list[Row]] = {}
    for row in rows:
        found.setdefault(row.job.id, []).append(row)
    return found


def _rows(status: Status, chosen: list[range] | None) -> Iterator[Row]:
    together: dict[State, list[range]] = {}
    for tasks in status.tasks:
        numbers = [tasks.numbers] if chosen is None else _among(tasks, chosen)
        if numbers and tasks.attempt:
            yield Row(status, numbers, tasks.state, tasks.attempt, tasks.stopping)
        elif numbers:
            for each in numbers:
                _extend(together.setdefault(tasks.state, []), each)
    yield from (Row(status, numbers, state) for state, numbers in together.items())


def _among(tasks: Tasks, chosen: list[range]) -> list[range]:
    own = tasks.numbers
    found = set()
    for numbers in chosen:
        part = own[bisect.bisect_left(own, numbers.start) : bisect.bisect_right(own, numbers[-1])]
        found |= {part} if numbers.step == 1 else {range(n, n + 1) for n in part if n in numbers}
    return sorted(filter(None, found), key=lambda part: part.start)


def _extend(ranges: list[range], more: range) -> None:
    """Join it to the last, if it goes on from there."""
    if ranges and (step := more[0] - ranges[-1][-1]) > 0:
        steps = {each.step for each in (ranges[-1], more) if len(each) > 1} or {1}
        if steps == {step}:
            ranges[-1] = range(ranges[-1][0], more[-1] + 1, step)
            return
    ranges.append(more)

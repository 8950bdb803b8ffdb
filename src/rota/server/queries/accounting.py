"""What jobs have held and used, and machines have cost.

A slot counts from its grant until its processes are gone, as an allocation does. Slots outlast `rota rm`, and a
report and a job's own figures are the same sum over them, so the two agree.

What an attempt has used is known only once it has ended. So efficiency leaves out the time of attempts that still
run or could not be measured. A slot's use is spread evenly over the periods that it spans.
"""

import asyncio
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from rota.core import queries
from rota.errors import UsageError
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.projects import project_name
from rota.model.input_limits import MAX_PERIODS, check_count
from rota.model.jobs.job import Job, JobFilter, State
from rota.model.views import PastJob, UsageRow
from rota.server.writer import Writer, clock
from rota.store.accounting import Held
from rota.wire.api import AskUsage, PastPage, Setting

_SLOTS_AT_ONCE = 2_000
_JOBS_IN_A_PAGE = 1_000
_REPLAYED_TASKS = 100  # a sweep is replayed as fewer, longer tasks, which keeps its size and lets it give way


@dataclass(slots=True)
class _Sum:
    cpu_s: float = 0
    gpu_s: float = 0
    memory_byte_s: float = 0
    used_cpu_s: float = 0
    measured_cpu_s: float = 0  # what was held while that was used
    peak_byte_s: float = 0
    measured_byte_s: float = 0  # what was booked for those peaks
    spent: float = 0
    jobs: set[int] = field(default_factory=set)

    def add(self, held: Held, start: float, end: float, now: float) -> None:
        """The part of a slot's life between these times."""
        allocation = held.allocation
        cpus = allocation.cpus - len(allocation.borrowed)
        seconds = end - start
        self.cpu_s += seconds * cpus
        self.gpu_s += seconds * allocation.gpu_parts / WHOLE
        self.memory_byte_s += seconds * allocation.memory_bytes
        self.jobs.add(held.job)

        known_until = held.ended_at or _known_until(held, now)
        if known_until <= start:
            return
        known_s = known_until - held.opened_at
        share = (min(end, known_until) - start) / known_s
        self.used_cpu_s += share * held.cpu_s
        self.measured_cpu_s += share * max(known_s - held.unmeasured_s, 0) * cpus if _is_measured(held) else 0
        if allocation.memory_bytes:
            self.peak_byte_s += share * held.peak_byte_s
            self.measured_byte_s += share * held.peak_known_s * allocation.memory_bytes

    def row(
        self, period: str | None, user: str | None, project: str | None, queue: str | None, node: str | None
    ) -> UsageRow:
        return UsageRow(
            period=period,
            user=user,
            project=project,
            queue=queue,
            node=node,
            cpu_hours=self.cpu_s / 3_600,
            gpu_hours=self.gpu_s / 3_600,
            memory_gib_hours=self.memory_byte_s / 2**30 / 3_600,
            used_cpu_hours=self.used_cpu_s / 3_600,
            cpu_efficiency=self.used_cpu_s / self.measured_cpu_s if self.measured_cpu_s else None,
            memory_efficiency=self.peak_byte_s / self.measured_byte_s if self.measured_byte_s else None,
            jobs=len(self.jobs),
            spent=self.spent,
        )


def _known_until(held: Held, now: float) -> float:
    """Up to when the use of an open slot is known."""
    if not held.tasks:
        return held.opened_at
    since = held.running_since or now
    return since if held.opened_at < since < now else now  # a node's clock may be a little off


def _is_measured(held: Held) -> bool:
    """If none of its attempts was, the moments around them would pass for a job that used nothing."""
    return bool(held.cpu_s) or not held.unmeasured_s


class _Names(NamedTuple):
    """Whose it is, and where. A name is empty if there is none, or if the answer is not grouped by it."""

    user: str
    project: str
    queue: str
    node: str


async def usage(writer: Writer, asked: AskUsage) -> list[UsageRow]:
    check_count("periods", len(asked.periods), MAX_PERIODS)
    labels = [label for label, _ in asked.periods]
    starts = [start for _, start in asked.periods]
    if not starts or any(later <= earlier for earlier, later in pairwise(starts)):
        raise UsageError("the periods must be in order, and there must be one")
    now = clock().wall
    until = now if asked.until is None else min(asked.until, now)
    stops = [*starts[1:], until]
    wanted = asked.user, asked.project and project_name(asked.project), asked.queue, asked.node
    sums = defaultdict[tuple[int, _Names], _Sum](_Sum)

    @cache
    def group_of(*names: str) -> _Names | None:
        """None if it is filtered out."""
        if any(only not in (None, name) for only, name in zip(wanted, names, strict=True)):
            return None
        named = zip(_Names._fields, names, strict=True)
        return _Names(*(name if what in asked.by else "" for what, name in named))

    def stretches(group: _Names, start: float, end: float) -> Iterator[tuple[_Sum, float, float]]:
        """Each sum that it counts towards, and from when to when."""
        for period in range(max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)):
            first = max(start, starts[period])
            last = min(end, stops[period])
            if first < last:
                yield sums[period, group], first, last

    for page in _pages_of_slots(writer, starts[0], until):
        for held in page:
            if group := group_of(held.user, held.project or "", held.queue, held.node):
                for total, start, end in stretches(group, held.opened_at, held.ended_at or now):
                    total.add(held, start, end, now)
        await asyncio.sleep(0)  # a long history must not hold up scheduling
    if asked.until is None:
        stops[-1] = math.inf  # a machine is charged for at least a minute, which may not be over
    closed = writer.store.machine_records.charges(starts[0])
    for charge in closed + queries.running_charges(writer.cluster, now):
        if group := group_of(charge.user, "", charge.queue, charge.node):
            for total, start, end in stretches(group, charge.since, charge.until):
                total.spent += (end - start) * charge.price / 3_600
    return [
        total.row(labels[period], *(name or None for name in group))
        for (period, group), total in sorted(sums.items())
    ]


async def of_job(writer: Writer, job: Job) -> UsageRow:
    now = clock().wall
    total = _Sum(jobs={job.id})
    for page in writer.store.accounting.held_by_job(job.id, _SLOTS_AT_ONCE):
        for held in page:
            if held.opened_at < (end := held.ended_at or now):
                total.add(held, held.opened_at, end, now)
        await asyncio.sleep(0)
    return total.row(None, job.owner, job.policy.project, None, None)


def _pages_of_slots(writer: Writer, since: float, until: float) -> Iterator[list[Held]]:
    last_slot = writer.cluster.last_slot
    first = writer.store.records.next_slot(0)
    while first and first <= last_slot:
        ids = range(first, first + _SLOTS_AT_ONCE)
        yield writer.store.accounting.held(ids, since, until)
        first = writer.store.records.next_slot(ids.stop)


def setting(writer: Writer) -> Setting:
    cluster = writer.cluster
    nodes = (node.record for node in cluster.nodes.values())
    return Setting(
        nodes=[node for node in nodes if not node.grant.job and not node.grant.machine],
        queues=[queue.record for queue in cluster.queues.values()],
        users=[replace(user.record, usage=0, usage_at=0, recent_s=()) for user in cluster.users.values()],
        projects=[replace(each.record, usage=0, usage_at=0) for each in cluster.projects.values()],
        half_life_s=cluster.tuning.half_life_s,
        overdue_after_s=cluster.tuning.overdue_after_s,
    )


def past_jobs(writer: Writer, since: float, before: int) -> PastPage:
    finished = JobFilter(states=frozenset(state for state in State if state.finished), since=since)
    jobs = writer.store.accounting.newest(finished, before, _JOBS_IN_A_PAGE)
    past = [replayed for job in jobs if (replayed := _for_replay(writer, job))]
    return PastPage(past, left_out=len(jobs) - len(past), before=jobs[-1].id if jobs else None)


def _for_replay(writer: Writer, job: Job) -> PastJob | None:
    """None if it never ran on the cluster's own nodes."""
    policy = job.policy
    slots, seconds = writer.store.accounting.time_held(job.id)
    if not seconds or policy.constraints.ssh_hosts:
        return None
    ran = max(job.tasks.succeeded + job.tasks.failed, min(slots, job.tasks.total), 1)
    tasks = min(ran, max(slots, _REPLAYED_TASKS))
    task_s = seconds / tasks
    limit_s = policy.request.time_s
    return PastJob(
        id=job.id,
        owner=job.owner,
        queue=policy.queue,
        project=policy.project,
        submitted_at=max(job.submitted_at, min(policy.begin_at or 0, job.started_at or 0)),
        request=replace(policy.request, time_s=limit_s and max(limit_s * ran / tasks, task_s)),
        tasks=tasks,
        task_s=task_s,
        priority=policy.priority,
        exclusive=policy.constraints.exclusive,
        max_running=policy.max_running,
        after=tuple(after.job for after in policy.after),
    )

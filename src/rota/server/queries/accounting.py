"""What jobs have held, and machines have cost.

A slot counts from its grant until its processes are gone, as an allocation does.
"""

import asyncio
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from rota.core import queries
from rota.errors import UsageError
from rota.model.cluster.clouds import Charge
from rota.model.cluster.nodes import WHOLE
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
    spent: float = 0
    jobs: set[int] = field(default_factory=set)


class _Group(NamedTuple):
    """One row of the answer. What is not grouped by is None."""

    period: int
    user: str | None
    queue: str | None
    node: str | None


async def usage(writer: Writer, asked: AskUsage) -> list[UsageRow]:
    check_count("periods", len(asked.periods), MAX_PERIODS)
    labels = [label for label, _ in asked.periods]
    starts = [start for _, start in asked.periods]
    if not starts or any(later <= earlier for earlier, later in pairwise(starts)):
        raise UsageError("the periods must be in order, and there must be one")
    now = clock().wall
    until = now if asked.until is None else min(asked.until, now)
    stops = [*starts[1:], until]
    sums = defaultdict[_Group, _Sum](_Sum)

    def stretches(of: Held | Charge, start: float, end: float) -> Iterator[tuple[_Sum, float]]:
        """Each sum that it counts towards, and for how many seconds."""
        names = {"user": of.user, "queue": of.queue, "node": of.node}
        if any(getattr(asked, what) not in (None, name) for what, name in names.items()):
            return
        user, queue, node = (name if what in asked.by else None for what, name in names.items())
        for period in range(max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)):
            seconds = min(end, stops[period]) - max(start, starts[period])
            if seconds > 0:
                yield sums[_Group(period, user, queue, node)], seconds

    for page in _pages_of_slots(writer, starts[0], until):
        for held in page:
            ended_at = now if held.ended_at is None else held.ended_at
            for total, seconds in stretches(held, held.opened_at, ended_at):
                total.cpu_s += seconds * (held.allocation.cpus - len(held.allocation.borrowed))
                total.gpu_s += seconds * held.allocation.gpu_parts / WHOLE
                total.jobs.add(held.job)
        await asyncio.sleep(0)  # a long history must not hold up scheduling
    if asked.until is None:
        stops[-1] = math.inf  # a machine is charged for at least a minute, which may not be over
    closed = writer.store.machine_records.charges(starts[0])
    for charge in closed + queries.running_charges(writer.cluster, now):
        for total, seconds in stretches(charge, charge.since, charge.until):
            total.spent += seconds * charge.price / 3_600
    return [
        UsageRow(
            period=labels[group.period],
            user=group.user,
            queue=group.queue,
            node=group.node,
            cpu_hours=total.cpu_s / 3_600,
            gpu_hours=total.gpu_s / 3_600,
            jobs=len(total.jobs),
            spent=total.spent,
        )
        for group, total in sorted(sums.items())
    ]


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
        submitted_at=max(job.submitted_at, min(policy.begin_at or 0, job.started_at or 0)),
        request=replace(policy.request, time_s=limit_s and max(limit_s * ran / tasks, task_s)),
        tasks=tasks,
        task_s=task_s,
        priority=policy.priority,
        exclusive=policy.constraints.exclusive,
        max_running=policy.max_running,
        after=tuple(after.job for after in policy.after),
    )

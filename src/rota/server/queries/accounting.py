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

from msgspec.structs import replace

from rota.core import queries
from rota.errors import UsageError
from rota.model.cluster.clouds import Charge
from rota.model.cluster.nodes import WHOLE
from rota.model.input_limits import MAX_PERIODS, check_count
from rota.model.jobs.job import JobFilter, State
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


async def usage(writer: Writer, asked: AskUsage) -> list[UsageRow]:
    check_count("periods", len(asked.periods), MAX_PERIODS)
    starts = [start for _, start in asked.periods]
    now = clock().wall
    if not starts or any(later <= earlier for earlier, later in pairwise(starts)):
        raise UsageError("the periods must be in order, and there must be one")
    until = now if asked.until is None else min(asked.until, now)
    stops = [*starts[1:], until]
    sums = defaultdict[tuple[int, str | None, str | None, str | None], _Sum](_Sum)

    def stretches(of: Held | Charge, start: float, end: float) -> Iterator[tuple[_Sum, float]]:
        """Each sum that it counts towards, and for how many seconds."""
        names = {"user": of.user, "queue": of.queue, "node": of.node}
        if all(getattr(asked, what) in (None, name) for what, name in names.items()):
            user, queue, node = (name if what in asked.by else None for what, name in names.items())
            for period in range(max(bisect_right(starts, start) - 1, 0), bisect_right(starts, end)):
                if (seconds := min(end, stops[period]) - max(start, starts[period])) > 0:
                    yield sums[period, user, queue, node], seconds

    ids = range(0)
    last_slot = writer.cluster.last_slot
    while (first := writer.store.records.next_slot(ids.stop)) and first <= last_slot:
        ids = range(first, first + _SLOTS_AT_ONCE)
        for held in writer.store.ledger.held(ids, starts[0], until):
            for total, seconds in stretches(
                held, held.opened_at, now if held.ended_at is None else held.ended_at
            ):
                total.cpu_s += seconds * (held.allocation.cpus - len(held.allocation.borrowed))
                total.gpu_s += seconds * held.allocation.gpu_parts / WHOLE
                total.jobs.add(held.job)
        await asyncio.sleep(0)  # a long history must not hold up scheduling
    if asked.until is None:
        stops[-1] = math.inf  # a machine is charged for at least a minute, which may not be over
    for charge in (
        *writer.store.records.fleet.charges(starts[0]),
        *queries.running_charges(writer.cluster, now),
    ):
        for total, seconds in stretches(charge, charge.since, charge.until):
            total.spent += seconds * charge.price / 3_600
    return [
        UsageRow(
            asked.periods[key[0]][0],
            *key[1:],
            total.cpu_s / 3_600,
            total.gpu_s / 3_600,
            len(total.jobs),
            total.spent,
        )
        for key, total in sorted(sums.items())
    ]


def setting(writer: Writer) -> Setting:
    cluster = writer.cluster
    return Setting(
        [
            node.record
            for node in cluster.nodes.values()
            if not node.record.grant.job and not node.record.grant.machine
        ],
        [queue.record for queue in cluster.queues.values()],
        [replace(user.record, usage=0, usage_at=0, recent_s=()) for user in cluster.users.values()],
        cluster.tuning.half_life_s,
        cluster.tuning.overdue_after_s,
    )


def past_jobs(writer: Writer, since: float, before: int) -> PastPage:
    finished = JobFilter(states=frozenset(state for state in State if state.finished), since=since)
    jobs = writer.store.ledger.newest(finished, before, _JOBS_IN_A_PAGE)
    past = []
    for job in jobs:
        (slots, seconds) = writer.store.ledger.time_held(job.id)
        policy = job.policy
        if not seconds or policy.constraints.ssh_hosts:
            continue
        ran = max(job.tasks.succeeded + job.tasks.failed, min(slots, job.tasks.total), 1)
        tasks = min(ran, max(slots, _REPLAYED_TASKS))
        task_s = seconds / tasks
        limit_s = policy.request.time_s
        request = replace(policy.request, time_s=limit_s and max(limit_s * ran / tasks, task_s))
        after = tuple(after.job for after in policy.after)
        shape = tasks, task_s, policy.priority, policy.constraints.exclusive, policy.max_running, after
        past.append(PastJob(job.id, job.owner, policy.queue, job.submitted_at, request, *shape))
    return PastPage(past, len(jobs) - len(past), jobs[-1].id if jobs else None)

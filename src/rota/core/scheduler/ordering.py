"""Whose turn it is. Each user's jobs are in that user's own order, and the policy chooses among users' firsts.

So a priority can hold its owner's other jobs back, and can never pass another person's. Under `fair`, an overdue
job goes first, and then the user with the least decayed usage for their weight. But a sweep passes its turn to
whoever holds less at this moment. That splits the cluster at once between two people's sweeps, so that neither
waits for the other's usage to catch up.

A project with a weight stands for its members, in usage and in what is held. Their own figures then decide among them.

Queues that share nodes form tiers, by priority and policy. All of the above holds within a tier, across its queues.

A key is only ever compared, and the least goes first. So it says `is_ordinary` where urgent jobs are to go first.
It starts with that and the tier, so the rest is only compared among keys of one policy.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from rota.core.fit import capacity
from rota.core.scheduler import fair_share, runtime_estimates
from rota.core.scheduler.fair_share import Sharer
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveJob
from rota.core.state.queued.class_families import Least
from rota.core.state.queued.queue_groups import QueueGroup
from rota.core.state.queued.queues import LiveQueue
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.queues import QueuePolicy

Key = tuple[Any, ...]  # it ends in the job's id, so no two are equal
Holding = tuple[float, float]  # of whoever has the job's share, and of its owner

# A job of short tasks is overdue sooner, as its turn costs little.
_PATIENT_TASKS = 10
_LEAST_PATIENCE_S = 30


class Ordering:
    def __init__(self, plan: Plan, waiting: list[LiveJob]) -> None:
        self._plan = plan
        self._cluster = plan.cluster
        self._wall = plan.now.wall
        self._policies = {name: queue.record.policy for name, queue in plan.group.queues.items()}
        self._tiers = _tiers(plan.group)
        self._waiting = waiting

    def line(self, jobs: Iterable[LiveJob]) -> "Line":
        return Line(jobs, self.among_own, self._among_users, self._holding)

    def line_to_backfill(self, jobs: Iterable[LiveJob]) -> "Line":
        """`fair` fills a gap with the shortest first."""
        return Line(jobs, self._shortest_among_own, self._shortest, self._holding)

    def goes_before(self, job: LiveJob, other: LiveJob) -> bool:
        return self.line([job, other]).pop() is job

    def among_own(self, job: LiveJob) -> Key:
        policy = job.record.policy
        rank = not policy.urgent, self._tiers[policy.queue], -policy.priority
        if not self._is_fair(job):
            return *rank, *self._turn(job)
        is_recent = not fair_share.has_waited(job, self._wall, self._cluster.tuning.overdue_after_s)
        # Work on CPUs alone must not keep its owner's GPU jobs from idle GPUs.
        is_for_cpus = not job.groups.next.request.wants_gpus
        return *rank, job.firm_since, is_recent, is_for_cpus, job.record.id

    def least_among_own(self, member: LiveJob, least: Least) -> Key:
        """For some jobs of this one's family: no greater than the `among_own` of any, and for one just that."""
        entry = least.entry
        queue = member.record.policy.queue
        rank = entry.is_ordinary, self._tiers[queue], entry.minus_priority
        if self._policies[queue] is QueuePolicy.ROUND_ROBIN:
            return *rank, least.firm_since, least.turn, entry.job
        if not self._is_fair(member):
            return *rank, entry.job
        is_recent = self._wall - least.ready_at <= self._cluster.tuning.overdue_after_s
        is_for_cpus = not member.groups.next.request.wants_gpus
        return *rank, least.firm_since, is_recent, is_for_cpus, entry.job

    def least_to_backfill(self, member: LiveJob, least: Least) -> Key:
        """The same, for their order in `line_to_backfill`."""
        if not self._is_fair(member):
            return self.least_among_own(member, least)
        entry = least.entry
        length_s = runtime_estimates.task_s_within(self._cluster, member, least.time_s or None) or math.inf
        tier = self._tiers[member.record.policy.queue]
        return entry.is_ordinary, tier, entry.minus_priority, length_s, entry.job

    def usage(self, holder: Sharer) -> float:
        return fair_share.usage(self._cluster, holder, self._wall)

    def is_overdue(self, job: LiveJob) -> bool:
        """Not for one who holds an even share already, or a backlog would take everything.

        A job that needs more than its owner holds is excepted: their small jobs could keep it waiting for ever.
        """
        patience_s = self._cluster.tuning.overdue_after_s
        if job.typical_s is not None:
            patience_s = min(patience_s, max(_PATIENT_TASKS * job.typical_s, _LEAST_PATIENCE_S))
        if not fair_share.has_waited(job, self._wall, patience_s):
            return False
        if job.reservation:
            return True
        sharer = fair_share.sharer(self._cluster, job)
        held = self._plan.cost_held(sharer)
        return held < self._share_per_weight * fair_share.weight(sharer) or held < self._task_cost(job)

    def _task_cost(self, job: LiveJob) -> int:
        return self._plan.size.cost(capacity.least_allocation(job.groups.next.request))

    def _is_fair(self, job: LiveJob) -> bool:
        return self._policies[job.record.policy.queue] is QueuePolicy.FAIR

    def _among_users(self, job: LiveJob) -> Key:
        policy = job.record.policy
        rank = not policy.urgent, self._tiers[policy.queue]
        if not self._is_fair(job):
            return *rank, *self._turn(job)
        is_in_time = not self.is_overdue(job)
        claim = self._usages(job) if is_in_time else job.record.ready_at
        return *rank, job.firm_since, is_in_time, claim, job.record.id

    def _usages(self, job: LiveJob) -> tuple[float, float]:
        own = self.usage(job.user)
        sharer = fair_share.sharer(self._cluster, job)
        return own if sharer is job.user else self.usage(sharer), own

    def _turn(self, job: LiveJob) -> Key:
        if self._policies[job.record.policy.queue] is QueuePolicy.ROUND_ROBIN:
            return job.firm_since, job.turn, job.record.id
        return (job.record.id,)

    def _shortest(self, job: LiveJob) -> Key:
        if not self._is_fair(job):
            return self._among_users(job)
        policy = job.record.policy
        return not policy.urgent, self._tiers[policy.queue], self._length_s(job), job.record.id

    def _shortest_among_own(self, job: LiveJob) -> Key:
        if not self._is_fair(job):
            return self.among_own(job)
        policy = job.record.policy
        rank = not policy.urgent, self._tiers[policy.queue], -policy.priority
        return *rank, self._length_s(job), job.record.id

    def _length_s(self, job: LiveJob) -> float:
        return runtime_estimates.task_s(self._cluster, job) or math.inf

    def _holding(self, job: LiveJob) -> Holding:
        """What would be held with one more slot, by weight. Nothing, if the job has a claim to go first."""
        is_firm = job.reservation and job.reservation.firm
        if not self._is_fair(job) or job.record.policy.urgent or is_firm or self.is_overdue(job):
            return 0, 0
        own = self._held_with(job, job.user)
        sharer = fair_share.sharer(self._cluster, job)
        return own if sharer is job.user else self._held_with(job, sharer), own

    def _held_with(self, job: LiveJob, holder: Sharer) -> float:
        held = self._plan.cost_held(holder)
        if not held:
            return 0
        return (held + self._task_cost(job)) / fair_share.weight(holder)

    @cached_property
    def _share_per_weight(self) -> float:
        """Of the nodes, for each unit of weight among those who hold or want some of them."""
        cluster = self._cluster
        present = {fair_share.sharer(cluster, job) for job in self._waiting}
        present.update(fair_share.holding_in(cluster, self._plan.group.queues))
        weights = math.fsum(map(fair_share.weight, present))
        return self._plan.size.cpus * WHOLE / (weights or 1)


def _tiers(group: QueueGroup) -> dict[str, int]:
    """By queue. Two policies at one priority take turns, unless one of them has a firm reservation."""
    if len(group.queues) == 1:
        return dict.fromkeys(group.queues, 0)
    alike = defaultdict[tuple[int, QueuePolicy], list[LiveQueue]](list)
    for queue in group.queues.values():
        alike[queue.record.priority, queue.record.policy].append(queue)
    tiers = sorted(alike.values(), key=_turn_of_tier)
    return {queue.record.name: index for index, tier in enumerate(tiers) for queue in tier}


def _turn_of_tier(queues: list[LiveQueue]) -> tuple[int, float, int]:
    firm_since = (family.least.firm_since for queue in queues for family in queue.families.values())
    served_at = max(queue.served_at for queue in queues)
    return -queues[0].record.priority, min(firm_since, default=math.inf), served_at


class Line:
    """Jobs in turn: a heap of users, and for each a heap of their jobs.

    Serving a job changes its owner's place, so the owner goes back into the heap only when the next job is asked for.
    """

    def __init__(
        self,
        jobs: Iterable[LiveJob],
        among_own: Callable[[LiveJob], Key],
        among_users: Callable[[LiveJob], Key],
        holding: Callable[[LiveJob], Holding],
    ) -> None:
        self._among_own = among_own
        self._among_users = among_users
        self._holding = holding
        self._jobs: dict[LiveUser, list[tuple[Key, LiveJob]]] = {}
        for job in jobs:
            self._jobs.setdefault(job.user, []).append((among_own(job), job))
        self._users: list[tuple[Key, LiveUser]] = []
        for user, waiting in self._jobs.items():
            heapq.heapify(waiting)
            _, first = waiting[0]
            self._users.append((among_users(first), user))
        heapq.heapify(self._users)
        self._current: LiveUser | None = None

    def __iter__(self) -> Iterator[LiveJob]:
        while job := self.pop():
            yield job

    def pop(self) -> LiveJob | None:
        last = self._current
        if last and self._jobs[last]:
            heapq.heappush(self._users, (self._among_users(self._first(last)), last))
        if not self._users:
            self._current = None
            return None
        self._current = self._next_user()
        _, job = heapq.heappop(self._jobs[self._current])
        return job

    def push(self, job: LiveJob) -> None:
        """Only a job of the same owner as the last one popped."""
        heapq.heappush(self._jobs[job.user], (self._among_own(job), job))

    def _first(self, user: LiveUser) -> LiveJob:
        _, job = self._jobs[user][0]
        return job

    def _next_user(self) -> LiveUser:
        first_key, user = self._users[0]
        if not (
            len(self._users) > 1 and self._first(user).is_sweep and any(self._holding(self._first(user)))
        ):
            heapq.heappop(self._users)
            return user
        peers = ((key, each) for key, each in self._users if key[:2] == first_key[:2])
        _, key, user = min((self._holding(self._first(each)), key, each) for key, each in peers)
        self._users.remove((key, user))
        heapq.heapify(self._users)
        return user

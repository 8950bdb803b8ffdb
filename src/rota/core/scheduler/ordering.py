"""Whose turn it is. Each user's jobs are in that user's own order, and the policy chooses among users' firsts.

So a priority can hold its owner's other jobs back, and can never pass another person's. Under `fair`, an overdue
job goes first, and then the user with the least decayed usage for their weight. But a sweep passes its turn to
whoever holds less at this moment. That splits the cluster at once between two people's sweeps, so that neither
waits for the other's usage to catch up.

A key is only ever compared, and the least goes first. So it says `is_ordinary` where urgent jobs are to go first.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from rota.core.fit import capacity
from rota.core.scheduler import fair_share, runtime_estimates
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob
from rota.core.state.queued.class_families import Least
from rota.core.state.users import LiveUser
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.queues import QueuePolicy

Key = tuple[Any, ...]  # it ends in the job's id, so no two are equal

# A job of short tasks is overdue sooner, as its turn costs little.
_PATIENT_TASKS = 10
_LEAST_PATIENCE_S = 30


class Ordering:
    def __init__(self, plan: Plan, waiting: list[LiveJob]) -> None:
        self._plan = plan
        self._cluster = plan.cluster
        self._wall = plan.now.wall
        self._policy = plan.queue.record.policy
        self._is_fair = self._policy is QueuePolicy.FAIR
        self._waiting = waiting

    def line(self, jobs: Iterable[LiveJob]) -> "Line":
        return Line(jobs, self.among_own, self._among_users, self._holding if self._is_fair else None)

    def line_to_backfill(self, jobs: Iterable[LiveJob]) -> "Line":
        """`fair` fills a gap with the shortest first."""
        if not self._is_fair:
            return self.line(jobs)
        return Line(jobs, self._shortest_among_own, self._shortest, self._holding)

    def among_own(self, job: LiveJob) -> Key:
        policy = job.record.policy
        is_ordinary = not policy.urgent
        if not self._is_fair:
            return is_ordinary, -policy.priority, *self._turn(job)
        is_recent = not fair_share.has_waited(job, self._wall, self._cluster.tuning.overdue_after_s)
        # Work on CPUs alone must not keep its owner's GPU jobs from idle GPUs.
        is_for_cpus = not job.groups.next.request.wants_gpus
        return is_ordinary, -policy.priority, job.firm_since, is_recent, is_for_cpus, job.record.id

    def least_among_own(self, member: LiveJob, least: Least) -> Key:
        """For some jobs of this one's family: no greater than the `among_own` of any, and for one just that."""
        entry = least.entry
        rank = entry.is_ordinary, entry.minus_priority
        if self._policy is QueuePolicy.ROUND_ROBIN:
            return *rank, least.firm_since, least.turn, entry.job
        if not self._is_fair:
            return *rank, entry.job
        is_recent = self._wall - least.ready_at <= self._cluster.tuning.overdue_after_s
        is_for_cpus = not member.groups.next.request.wants_gpus
        return *rank, least.firm_since, is_recent, is_for_cpus, entry.job

    def least_to_backfill(self, member: LiveJob, least: Least) -> Key:
        """The same, for their order in `line_to_backfill`."""
        if not self._is_fair:
            return self.least_among_own(member, least)
        entry = least.entry
        length_s = runtime_estimates.task_s_within(self._cluster, member, least.time_s or None) or math.inf
        return entry.is_ordinary, entry.minus_priority, length_s, entry.job

    def usage(self, user: LiveUser) -> float:
        return fair_share.usage(self._cluster, user, self._wall)

    def is_overdue(self, job: LiveJob) -> bool:
        """Not for one who holds an even share already, or a backlog would take everything."""
        patience_s = self._cluster.tuning.overdue_after_s
        if job.typical_s is not None:
            patience_s = min(patience_s, max(_PATIENT_TASKS * job.typical_s, _LEAST_PATIENCE_S))
        if not fair_share.has_waited(job, self._wall, patience_s):
            return False
        if job.reservation:
            return True
        return self._plan.held(job.user).cost < self._share_per_weight * job.user.record.weight

    def _among_users(self, job: LiveJob) -> Key:
        is_ordinary = not job.record.policy.urgent
        if not self._is_fair:
            return is_ordinary, *self._turn(job)
        is_in_time = not self.is_overdue(job)
        claim = self.usage(job.user) if is_in_time else job.record.ready_at
        return is_ordinary, job.firm_since, is_in_time, claim, job.record.id

    def _turn(self, job: LiveJob) -> Key:
        if self._policy is QueuePolicy.ROUND_ROBIN:
            return job.firm_since, job.turn, job.record.id
        return (job.record.id,)

    def _shortest(self, job: LiveJob) -> Key:
        is_ordinary = not job.record.policy.urgent
        return is_ordinary, self._length_s(job), job.record.id

    def _shortest_among_own(self, job: LiveJob) -> Key:
        policy = job.record.policy
        is_ordinary = not policy.urgent
        return is_ordinary, -policy.priority, self._length_s(job), job.record.id

    def _length_s(self, job: LiveJob) -> float:
        return runtime_estimates.task_s(self._cluster, job) or math.inf

    def _holding(self, job: LiveJob) -> float:
        """What its owner would hold with one more slot, by weight. Nothing, if it has a claim to go first."""
        held = self._plan.held(job.user).cost
        is_firm = job.reservation and job.reservation.firm
        if not held or job.record.policy.urgent or is_firm or self.is_overdue(job):
            return 0
        more = self._plan.size.cost(capacity.least_allocation(job.groups.next.request))
        return (held + more) / job.user.record.weight

    @cached_property
    def _share_per_weight(self) -> float:
        """Of the queue, for each unit of weight among those who hold or want some of it."""
        queue = self._plan.queue.record.name
        present = {user for user in self._cluster.holders.values() if queue in user.held}
        present.update(job.user for job in self._waiting)
        weights = math.fsum(user.record.weight for user in present)
        return self._plan.size.cpus * WHOLE / (weights or 1)


class Line:
    """Jobs in turn: a heap of users, and for each a heap of their jobs.

    Serving a job changes its owner's place, so the owner goes back into the heap only when the next job is asked for.
    """

    def __init__(
        self,
        jobs: Iterable[LiveJob],
        among_own: Callable[[LiveJob], Key],
        among_users: Callable[[LiveJob], Key],
        holding: Callable[[LiveJob], float] | None,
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
        _, user = self._users[0]
        if not (self._holding and len(self._users) > 1 and self._first(user).is_sweep):
            heapq.heappop(self._users)
            return user
        _, key, user = min((self._holding(self._first(each)), key, each) for key, each in self._users)
        self._users.remove((key, user))
        heapq.heapify(self._users)
        return user

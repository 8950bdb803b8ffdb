"""Whose turn it is. Each user's jobs are in that user's own order, and the policy chooses among users' firsts.

So a priority can hold its owner's other jobs back, and can never pass another person's. Under `fair`, an overdue
job goes first, and then the user with the least decayed usage for their weight. But a sweep passes its turn to
whoever holds less at this moment. That splits the cluster at once between two people's sweeps, so that neither
waits for the other's usage to catch up.
"""

import heapq
import math
from collections.abc import Callable, Iterable

from rota.core.fit import user_limits
from rota.core.scheduler import runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.core.state.queues import LiveQueue
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.queues import QueuePolicy

Key = tuple[float, ...]
_PATIENT_TASKS, _LEAST_PATIENCE_S = 10, 30  # a job of short tasks is overdue sooner: its turn costs little


class Ordering:
    def __init__(
        self,
        cluster: Cluster,
        queue: LiveQueue,
        waiting: Iterable[LiveJob],
        size: user_limits.Size,
        held: Callable[[LiveUser], Tally],
        now: Now,
    ) -> None:
        self._cluster, self._policy, self._size = cluster, queue.record.policy, size
        self._held, self._wall = held, now.wall
        self._for_each_weight = 0.0
        if self._policy is QueuePolicy.FAIR:
            holders = {user for user in cluster.holders.values() if queue.record.name in user.held}
            present = holders | {job.user for job in waiting}
            self._for_each_weight = size.cpus * WHOLE / (math.fsum(u.record.weight for u in present) or 1)

    def line(self, jobs: Iterable[LiveJob]) -> "Line":
        return Line(jobs, self.own, self.rank, self.holding if self._policy is QueuePolicy.FAIR else None)

    def line_to_backfill(self, jobs: Iterable[LiveJob]) -> "Line":
        """`fair` fills a gap with the shortest first."""
        if self._policy is not QueuePolicy.FAIR:
            return self.line(jobs)
        return Line(jobs, lambda job: (*self.own(job)[:2], *self._length(job)), self._length, self.holding)

    def own(self, job: LiveJob) -> Key:
        """Among its owner's jobs. Under `fair`, work on CPUs alone must not keep their GPU jobs from idle cards."""
        policy = job.record.policy
        if self._policy is not QueuePolicy.FAIR:
            return not policy.urgent, -policy.priority, *self._turn(job)
        firm, key = self._turn(job)
        is_recent = self._wall - (job.record.ready_at or self._wall) <= self._cluster.tuning.overdue_after_s
        return not policy.urgent, -policy.priority, firm, is_recent, not policy.request.wants_gpus, key

    def rank(self, job: LiveJob) -> Key:
        """Among the first jobs of all users."""
        ordinary = not job.record.policy.urgent
        if self._policy is not QueuePolicy.FAIR:
            return ordinary, *self._turn(job)
        firm, key = self._turn(job)
        if self.is_overdue(job):
            return ordinary, firm, 0, job.record.ready_at or 0, key
        return ordinary, firm, 1, self.usage(job.user), key

    def holding(self, job: LiveJob) -> float:
        """What its owner would hold with one more slot, by weight. Nothing, if it has a claim to go first."""
        held, is_firm = self._held(job.user).cost, job.reservation and job.reservation.firm
        if not held or job.record.policy.urgent or is_firm or self.is_overdue(job):
            return 0
        return (
            held + self._size.cost(user_limits.least_allocation(job.record.policy.request))
        ) / job.user.record.weight

    def usage(self, user: LiveUser) -> float:
        return user.usage(self._wall, self._cluster.tuning.half_life_s) / user.record.weight

    def is_overdue(self, job: LiveJob) -> bool:
        """Not for one who holds an even share already, or a backlog would take everything."""
        patience_s, ready_at = self._cluster.tuning.overdue_after_s, job.record.ready_at
        if job.typical_s is not None:
            patience_s = min(patience_s, max(_PATIENT_TASKS * job.typical_s, _LEAST_PATIENCE_S))
        waited = ready_at is not None and self._wall - ready_at > patience_s
        return waited and (bool(job.reservation) or self._held(job.user).cost < self._share(job.user))

    def _length(self, job: LiveJob) -> Key:
        return (
            not job.record.policy.urgent,
            runtime_estimates.task_s(self._cluster, job) or math.inf,
            job.record.id,
        )

    def _share(self, user: LiveUser) -> float:
        return self._for_each_weight * user.record.weight

    def _turn(self, job: LiveJob) -> Key:
        if self._policy in (QueuePolicy.FIFO, QueuePolicy.EASY):
            return (job.record.id,)
        firm = job.reservation.since if job.reservation and job.reservation.firm else math.inf
        return (
            (firm, job.record.id) if self._policy is QueuePolicy.FAIR else (firm, job.served, job.record.id)
        )


class Line:
    """Jobs in turn. Serving one changes its owner's rank, so that is worked out again for each."""

    def __init__(
        self,
        jobs: Iterable[LiveJob],
        own: Callable[[LiveJob], Key],
        rank: Callable[[LiveJob], Key],
        holding: Callable[[LiveJob], float] | None,
    ) -> None:
        self._own, self._rank, self._holding = own, rank, holding
        self._jobs: dict[LiveUser, list[tuple[Key, LiveJob]]] = {}
        for job in jobs:
            self._jobs.setdefault(job.user, []).append((own(job), job))
        for waiting in self._jobs.values():
            heapq.heapify(waiting)
        # Every key ends in a job's id, so nothing else is ever compared.
        self._users = [(rank(waiting[0][1]), user) for user, waiting in self._jobs.items()]
        heapq.heapify(self._users)
        self._current: LiveUser | None = None

    def pop(self) -> LiveJob | None:
        if self._current and (waiting := self._jobs[self._current]):
            heapq.heappush(self._users, (self._rank(waiting[0][1]), self._current))
        self._current = self._next_user() if self._users else None
        return heapq.heappop(self._jobs[self._current])[1] if self._current else None

    def _next_user(self) -> LiveUser:
        users, holding, first = self._users, self._holding, self._jobs[self._users[0][1]][0][1]
        if not (holding and first.is_sweep and len(users) > 1):
            return heapq.heappop(users)[1]
        users.remove(least := min(users, key=lambda entry: (holding(self._jobs[entry[1]][0][1]), entry[0])))
        heapq.heapify(users)
        return least[1]

    def push(self, job: LiveJob) -> None:
        """Only a job of the same owner as the last one popped."""
        heapq.heappush(self._jobs[job.user], (self._own(job), job))

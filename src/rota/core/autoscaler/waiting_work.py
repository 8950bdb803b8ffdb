"""The work that waits, as the autoscaler hands it out to imagined machines.

It is read only as far as it is handed out, so a pass costs what it finds room for and not what is queued.
Whatever holds a job back in the real queue, such as a limit or a dependency, holds it back here.
"""

import math
from collections.abc import Iterator

from rota.core.fit import user_limits
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, SchedulingClass
from rota.core.state.queues import LiveQueue
from rota.core.state.taskmap import TaskMap
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.demand import Need
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.jobs.job import Job
from rota.model.jobs.tasks import Phase

Rank = tuple[bool, int]  # not urgent, and minus the priority


class Waiting:
    """Jobs of one owner that all need the same. `job` is the first that has no room yet."""

    def __init__(
        self,
        first: LiveJob,
        jobs: Iterator[tuple[LiveJob, int]],
        limited: tuple[LiveUser, Queue] | None = None,
    ) -> None:
        self.job, self.sort, self.request = first, first.sort, first.record.policy.request
        self.source: SchedulingClass | Need | None = None
        self._jobs, self._left, self._limited = jobs, 0, limited
        self._least = user_limits.least_allocation(self.request)

    @property
    def rank(self) -> Rank:
        return rank_of(self.job)

    def wanted(self) -> int:
        """How many slots its next job wants, and its owner may have. 0 when none is left."""
        while self._left <= 0:
            if not (following := next(self._jobs, None)):
                return 0
            self.job, self._left = following
        if not self._limited:
            return self._left
        user, queue = self._limited
        held = user.held.setdefault(queue.name, Tally())
        return int(min(self._left, user_limits.headroom(user, queue, held, self.job.record.id, self._least)))

    def take(self, most: int, allocation: Allocation) -> int:
        room = most
        while room > 0 and (count := self.wanted()):
            count = count if count < room else room
            self._left -= count
            room -= count
            if self._limited:
                self._limited[0].held[self._limited[1].name].add(self.job.record.id, allocation, count)
        return most - room


def rank_of(job: LiveJob) -> Rank:
    return not job.record.policy.urgent, -job.record.policy.priority


def of_queue(
    cluster: Cluster, queue: LiveQueue, copies: dict[str, LiveUser], arrives_in_s: float, now: Now
) -> list[Waiting]:
    """`copies` are of limited users. Queues share them, so that a limit on all together is counted once."""
    found = []
    for head in scheduling_classes.heads(cluster, queue):
        user, scheduling_class, limited = head.user, head.scheduling_class, None
        assert scheduling_class
        if cluster.kept_for.get(queue.record.name, head) is not head:
            continue
        if user_limits.is_limited(user, queue.record):
            if user.record.name not in copies:
                copies[user.record.name] = LiveUser(user.record, {q: t.copy() for q, t in user.held.items()})
            limited = copies[user.record.name], queue.record
        jobs = (
            (job, _slots_wanted(job, queue, arrives_in_s, now))
            for job in scheduling_classes.in_order(cluster, scheduling_class)
        )
        found.append(waiting := Waiting(head, jobs, limited))
        waiting.source = scheduling_class
    return found


def of_queue_demand(cluster: Cluster, needs: list[Need]) -> list[Waiting]:
    """Each is dressed as a job of rota's, so that the same checks apply."""
    found = []
    for number, need in enumerate(needs):
        user = cluster.users.get(need.owner) or LiveUser(User(need.owner))
        job = LiveJob(Job(number, "", need.owner, need.policy, 0), TaskMap(), user)
        found.append(waiting := Waiting(job, iter([(job, need.slots)])))
        waiting.source = need
    return found


def _slots_wanted(job: LiveJob, queue: LiveQueue, arrives_in_s: float, now: Now) -> int:
    """No machine is asked for work that today's slots will have done by the time that it arrives."""
    ready = job.tasks.counts[Phase.READY] - (job.record.id in queue.claimants)
    if job.busy and job.typical_s is not None:
        # A task that is still running says more than those that have ended.
        task_s = max([job.typical_s, *(now.wall - slot.fed_at for slot in job.busy.values() if slot.late)])
        if task_s < arrives_in_s:
            ready = min(ready, math.ceil(ready * task_s / arrives_in_s) - len(job.busy))
    most = job.record.policy.max_running
    return ready if most is None else min(ready, most - len(job.busy))

"""The work that waits, as the autoscaler hands it out to imagined machines.

It is read only as far as it is handed out, so a pass costs what it finds machines for and not what is queued.
Whatever holds a job back in the real queue, such as a limit or a dependency, holds it back here.
A preemptible job may pass its owner's limits only on capacity that is idle, so here they hold it back too.
"""

import math
from collections.abc import Iterator

from rota.core.fit import capacity, limit_checks
from rota.core.fit.holdings import Holdings
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued import queues
from rota.core.state.queued.queues import LiveQueue
from rota.core.state.queued.scheduling_classes import Rank, SchedulingClass
from rota.core.state.taskmap import TaskMap
from rota.model.cluster.demand import Need
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.users import User
from rota.model.jobs.job import Job


class Waiting:
    """Task groups of one owner that all need the same. `job` has the first of them that still wants slots."""

    def __init__(
        self,
        source: SchedulingClass | Need,
        first: LiveJob,
        jobs: Iterator[tuple[LiveJob, int]],
        held: Holdings | None = None,
        node: str | None = None,
    ) -> None:
        """`jobs` come in order, each with the number of slots that it wants. `held` is for work under limits."""
        self.source = source
        self.job = first
        self.node = node  # the only one that may run them, so that no new machine helps
        self.key = first.work_key
        self.owner = self.key.owner
        self.request = self.key.request
        self._jobs = jobs
        self._left = 0  # of those that `job` wants
        self._read = 0  # of `jobs`
        self._held = held
        self._least = capacity.least_allocation(self.request)

    @property
    def rank(self) -> Rank:
        return Rank.of(self.job.record.policy)

    def may_run_on(self, node: LiveNode) -> bool:
        if self._held and self.key.constraints.exclusive:  # `wanted` goes by the request alone
            whole = capacity.whole_nodes(node.record, self.request)
            if not limit_checks.headroom(self._held, self.job, whole):
                return False
        return self.node is None or self.node == node.record.name

    def wanted(self) -> int:
        """How many slots its next job wants, and its owner may have. 0 when none is left."""
        while self._left <= 0:
            following = next(self._jobs, None)
            if not following:
                return 0
            self.job, self._left = following
            self._read += 1
        if not self._held:
            return self._left
        return int(min(self._left, limit_checks.headroom(self._held, self.job, self._least)))

    def wanted_in_all(self) -> int:
        """Roughly, with a slot for each of the jobs that have not been read."""
        jobs = len(self.source.entries) if isinstance(self.source, SchedulingClass) else 1
        return self.wanted() + max(jobs - self._read, 0)

    def take(self, most: int, allocation: Allocation) -> int:
        """Hand up to so many slots out to its jobs, and say how many they took."""
        free = most
        while free > 0 and (wanted := self.wanted()):
            count = wanted if wanted < free else free  # once for each waiting job, where `min` would show
            self._left -= count
            free -= count
            if self._held:
                self._held.imagine(self.job, self.job.record.policy.queue, allocation, count)
        return most - free


def of_queue(
    cluster: Cluster, queue: LiveQueue, held: Holdings, arrives_in_s: float, now: Now
) -> list[Waiting]:
    """`held` gains what is handed out. Queues share it, so that a limit on all together is counted once."""
    alone = cluster.kept_for.get(queue.record.name)
    claimants = cluster.group_of(queue.record.name).claimants
    found = []
    for head in queue.heads(cluster.jobs):
        if alone and head is not alone:
            continue
        limited = held if limit_checks.scopes_of(cluster, head) else None
        if limited and (claimed := claimants[head.record.id]):
            least = capacity.least_allocation(head.groups.next.request)
            held.imagine(head, queue.record.name, least, claimed)
        scheduling_class = head.scheduling_class
        assert scheduling_class
        members = queues.in_order(cluster.jobs, scheduling_class)
        jobs = (
            (job, _slots_wanted(job, None, claimants[job.record.id], arrives_in_s, now)) for job in members
        )
        found.append(Waiting(scheduling_class, head, jobs, limited))
        for name in head.groups.awaited_nodes():
            if name in cluster.nodes and cluster.nodes[name].record.grant.machine:  # which is to stay, then
                wanted = _slots_wanted(head, name, claimants[head.record.id], arrives_in_s, now)
                found.append(Waiting(scheduling_class, head, iter([(head, wanted)]), limited, name))
    return found


def of_condor(cluster: Cluster, needs: list[Need]) -> list[Waiting]:
    """Each is dressed as a job of rota's, so that the same checks apply."""
    found = []
    for number, need in enumerate(needs):
        user = cluster.users.get(need.owner) or LiveUser(User(need.owner))
        job = LiveJob(Job(number, "", need.owner, need.policy, submitted_at=0), TaskMap(), user)
        found.append(Waiting(need, job, iter([(job, need.slots)])))
    return found


def _slots_wanted(job: LiveJob, node: str | None, claimed: int, arrives_in_s: float, now: Now) -> int:
    """For one group. No machine is asked for work that today's slots will have done by the time that it arrives."""
    wanted = job.groups.count_ready(node) - claimed
    if job.busy and job.typical_s is not None:
        # A task that is still running says more than those that have ended.
        running_s = (now.wall - slot.fed_at for slot in job.busy.values() if slot.late)
        task_s = max([job.typical_s, *running_s])
        if task_s < arrives_in_s:
            enough = math.ceil(wanted * task_s / arrives_in_s)
            wanted = min(wanted, enough - len(job.busy))
    most = job.record.policy.max_running
    return wanted if most is None else min(wanted, most - len(job.busy) - claimed)

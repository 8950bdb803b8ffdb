"""A queue as one pass of placement imagines it: as if every slot with no batch were gone already.

Such a slot is closing, is kept warm, or has reached the end of its turn. A job that needs their room claims
it, and is granted it by a later pass, once they have really closed.
"""

from rota.core.fit import capacity, user_limits
from rota.core.scheduler import cpu_loans, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.queues import LiveQueue
from rota.core.state.totals import NOTHING, Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.nodes import Allocation
from rota.model.jobs.tasks import Phase

_GRACE_S = 0.5  # for which a warm slot is safe from other users, so that a loop of maps keeps its workers


class Plan:
    def __init__(self, cluster: Cluster, queue: LiveQueue, now: Now) -> None:
        self.cluster, self.queue, self.now = cluster, queue, now
        name = queue.record.name
        self.nodes = [node for node in cluster.nodes.values() if node.record.queue == name and node.connected]
        self.size = user_limits.Size.of(self.nodes)
        self.leaving: dict[int, LiveSlot] = {}
        self.claims: dict[LiveNode, list[tuple[LiveJob, Allocation]]] = {}
        self._freed: dict[int, Allocation] = {}  # by each of those that are leaving
        self._claimed: dict[LiveJob, int] = {}
        self._taken: dict[LiveNode, Tally] = {}  # this and the next only where they differ from the truth
        self._held: dict[LiveUser, Tally] = {}

    def vacate(self, waiting: list[LiveJob]) -> None:
        cluster = self.cluster
        for key, slot in cluster.spare.items():
            if slot.record.queue != self.queue.record.name:
                continue
            if key in cluster.warm_until and any(job.user is not slot.job.user for job in waiting):
                safe_until = cluster.warm_until[key] - cluster.tuning.keep_warm_s + _GRACE_S
                if self.now.monotonic < safe_until:
                    cluster.replan_at = min(safe_until, cluster.replan_at or safe_until)
                    continue
            self.leaving[key] = slot
            self._freed[key] = cpu_loans.freed_by(slot)
            self._imagine(slot.job, slot.node, self._freed[key], -1)

    def taken(self, node: LiveNode) -> Tally:
        return self._taken.get(node, node.taken)

    def taken_now(self, node: LiveNode) -> Tally:
        """With the slots that are leaving, and the claims on them too."""
        if node not in self.claims:
            return node.taken
        taken = node.taken.copy()
        for job, allocation in self.claims[node]:
            taken.add(job.record.id, allocation)
        return taken

    def held(self, user: LiveUser) -> Tally:
        return self._held.get(user) or self.held_now(user)

    def held_now(self, user: LiveUser) -> Tally:
        return user.held.get(self.queue.record.name, NOTHING)

    def free_cpus(self, node: LiveNode) -> int:
        return capacity.free_cpus(node, self.taken(node))

    def wants_more(self, job: LiveJob) -> bool:
        claimed, most = self._claimed.get(job, 0), job.record.policy.max_running
        return job.tasks.counts[Phase.READY] > claimed and (most is None or len(job.busy) + claimed < most)

    def is_allowed(self, job: LiveJob, allocation: Allocation, held: Tally) -> bool:
        user, queue = job.user, self.queue.record
        if not user_limits.is_limited(user, queue):
            return True
        return next(user_limits.over_limits(user, queue, held, job.record.id, allocation), None) is None

    def ends(self, node: LiveNode, waiter: LiveJob) -> list[tuple[float, int, Allocation]]:
        """When each part of `taken` is expected to be free, and whose it is."""
        wall = self.now.wall
        found = [
            (runtime_estimates.end_of(slot, wall, waiter.reservation)[0], slot.record.job, slot.counted)
            for key, slot in node.slots.items()
            if key not in self.leaving and slot.record.allocation.setup_round is None
        ]
        for job, allocation in self.claims.get(node, ()):
            found.append(
                (wall + (runtime_estimates.task_s(self.cluster, job) or 0), job.record.id, allocation)
            )
        return found

    def note_grant(self, slot: LiveSlot) -> None:
        for tally in (self._taken.get(slot.node), self._held.get(slot.job.user)):
            if tally:
                tally.add(slot.record.job, slot.counted)

    def keep(self, slot: LiveSlot) -> None:
        del self.leaving[slot.record.id]
        self._imagine(slot.job, slot.node, self._freed.pop(slot.record.id), 1)

    def claim(self, job: LiveJob, node: LiveNode, allocation: Allocation) -> None:
        self.claims.setdefault(node, []).append((job, allocation))
        self._claimed[job] = self._claimed.get(job, 0) + 1
        self._imagine(job, node, allocation, 1)

    def _imagine(self, job: LiveJob, node: LiveNode, allocation: Allocation, sign: int) -> None:
        if node not in self._taken:
            self._taken[node] = node.taken.copy()
        if job.user not in self._held:
            self._held[job.user] = self.held_now(job.user).copy()
        self._taken[node].add(job.record.id, allocation, sign)
        self._held[job.user].add(job.record.id, allocation, sign)

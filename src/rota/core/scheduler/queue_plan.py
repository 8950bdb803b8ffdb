"""A group of queues as one pass of placement imagines it: as if every slot with no batch were gone already.

Such a slot is *leaving*: it is closing, is kept warm, or has reached the end of its turn. Its job may *keep* it.
Another job that needs its place *claims* that, and is granted it by a later pass, once the slot has really closed.

For jobs that may preempt, the plan also imagines preemptible slots gone. Those are *stoppable*. One that a claim
needs is preempted, and is leaving from then on.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rota.core.fit import capacity, limit_checks
from rota.core.fit.holdings import Holdings
from rota.core.scheduler import runtime_estimates
from rota.core.scheduler.fair_share import Size
from rota.core.scheduler.loans import cpu_loans
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.holders import Holder
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.queued.queue_groups import QueueGroup
from rota.core.state.queued.queues import LiveQueue
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation, SlotRole
from rota.model.jobs.tasks import Phase

_GRACE_S = 0.5  # for which a warm slot is safe from other users, so that a loop of maps keeps its workers


class Claim(NamedTuple):
    job: LiveJob
    allocation: Allocation


class Place(NamedTuple):
    """What one node would give a task."""

    node: LiveNode
    allocation: Allocation


class Plan:
    def __init__(self, cluster: Cluster, group: QueueGroup, now: Now) -> None:
        self.cluster = cluster
        self.group = group
        self.now = now
        queues = group.queues
        self.nodes = [
            node for node in cluster.nodes.values() if node.record.queue in queues and node.connected
        ]
        self.size = Size.of(self.nodes)
        self.leaving: dict[int, LiveSlot] = {}
        self.claims: dict[LiveNode, list[Claim]] = {}
        self.stoppable: dict[LiveNode, dict[int, LiveSlot]] = {}
        self.kept_for_wide: set[LiveNode] = set()  # reserved for a task on several nodes
        self._freed: dict[int, Allocation] = {}  # by each slot that is leaving or stoppable
        self.claimed: dict[LiveJob, int] = {}
        self._taken: dict[LiveNode, Tally] = {}  # only where the plan differs from the truth
        self.held = Holdings(cluster)
        self.held_now = Holdings(cluster)

    def queue_of(self, job: LiveJob) -> LiveQueue:
        return self.group.queues[job.record.policy.queue]

    def vacate(self, waiting: list[LiveJob]) -> float | None:
        """Imagine the slots with no batch gone. If any is spared for now, say when the first no longer is."""
        cluster = self.cluster
        spared_until = []
        for key, slot in cluster.spare.items():
            if slot.record.queue not in self.group.queues:
                continue
            if key in cluster.warm_until and any(job.user is not slot.job.user for job in waiting):
                idle_since = cluster.warm_until[key] - cluster.tuning.keep_warm_s
                if self.now.monotonic < idle_since + _GRACE_S and not _may_be_needed(slot):
                    spared_until.append(idle_since + _GRACE_S)
                    continue
            self.leaving[key] = slot
            self._free(slot)
        for key, slot in cluster.preemptible.items():
            if slot.record.preempted_for and slot.batches and slot.record.queue in self.group.queues:
                self.leaving[key] = slot
                self._free(slot)
        return min(spared_until) if spared_until else None

    def imagine_stopped(self, slots: Iterable[LiveSlot]) -> None:
        """These take the place of those that were stoppable so far."""
        for were in self.stoppable.values():
            for key, slot in were.items():
                self._imagine(slot, self._freed.pop(key), 1)
        self.stoppable = {}
        for slot in slots:
            self.stoppable.setdefault(slot.node, {})[slot.record.id] = slot
            self._free(slot)

    def freed_by(self, slot: LiveSlot) -> Allocation:
        return self._freed[slot.record.id]

    def note_preempted(self, slot: LiveSlot) -> None:
        if not self.stoppable.get(slot.node, {}).pop(slot.record.id, None):
            self._free(slot)
        self.leaving[slot.record.id] = slot

    def _free(self, slot: LiveSlot) -> None:
        freed = self._freed[slot.record.id] = cpu_loans.freed_by(slot)
        self._imagine(slot, freed, -1)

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

    def cost_held(self, holder: Holder) -> int:
        """In these queues, as fair share counts it."""
        cost = 0
        for queue, tally in self.held.of(holder).held.items():
            if queue in self.group.queues:
                cost += tally.cost
        return cost

    def free_cpus(self, node: LiveNode) -> int:
        return capacity.free_cpus(node, self._taken.get(node, node.taken))

    def wants_more(self, job: LiveJob) -> bool:
        claimed = self.claimed.get(job, 0)
        most = job.record.policy.max_running
        return job.tasks.counts[Phase.READY] > claimed and (most is None or len(job.busy) + claimed < most)

    def is_allowed(self, job: LiveJob, allocation: Allocation) -> bool:
        """By the limits, beside what is held in the plan."""
        return limit_checks.allows(self.held, job, allocation)

    def can_keep(self, slot: LiveSlot) -> bool:
        """Whether it is leaving, and nobody has claimed its place."""
        if slot.record.id not in self.leaving:
            return False
        return capacity.can_keep(slot.node, self.taken(slot.node), slot.job.groups.next, slot.counted)

    def ends(
        self, node: LiveNode, waiter: LiveJob, *, cautious: bool
    ) -> list[tuple[float, LiveJob, Allocation]]:
        """When each part of `taken` is expected to be free, and whose it is."""
        wall = self.now.wall
        end_of = runtime_estimates.cautious_end if cautious else runtime_estimates.end_of
        found = [
            (end_of(slot, wall, waiter.reservation), slot.job, slot.counted)
            for key, slot in node.slots.items()
            if key not in self._freed and slot.role is not SlotRole.SETUP
        ]
        for job, allocation in self.claims.get(node, ()):
            task_s = runtime_estimates.task_s(self.cluster, job) or 0
            found.append((wall + task_s, job, allocation))
        return found

    def note_grant(self, slot: LiveSlot) -> None:
        if slot.node in self._taken:
            self._taken[slot.node].add(slot.record.job, slot.counted)
        self.held.note_grant(slot.job, slot.record.queue, slot.counted)

    def keep(self, slot: LiveSlot) -> None:
        del self.leaving[slot.record.id]
        self._imagine(slot, self._freed.pop(slot.record.id), 1)

    def claim(self, job: LiveJob, places: list[Place]) -> None:
        """For one task."""
        self.claimed[job] = self.claimed.get(job, 0) + 1
        for node, allocation in places:
            self.claims.setdefault(node, []).append(Claim(job, allocation))
            self._imagine_on(node, job, allocation, 1)
            self.held.imagine(job, job.record.policy.queue, capacity.as_counted(node, job, allocation), 1)

    def _imagine(self, slot: LiveSlot, allocation: Allocation, sign: int) -> None:
        self._imagine_on(slot.node, slot.job, allocation, sign)
        self.held.imagine(slot.job, slot.record.queue, allocation, sign)

    def _imagine_on(self, node: LiveNode, job: LiveJob, allocation: Allocation, sign: int) -> None:
        if node not in self._taken:
            self._taken[node] = node.taken.copy()
        self._taken[node].add(job.record.id, allocation, sign)


def _may_be_needed(slot: LiveSlot) -> bool:
    """By its own job, whose tasks with doubled memory come next once this pass has placed those with less."""
    next_doublings = slot.job.groups.on(slot.record.node).doublings
    return slot.job.can_start and next_doublings < slot.record.allocation.doublings

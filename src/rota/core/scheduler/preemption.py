"""Claiming a place that other slots still have, and stopping preemptible tasks for it where that is needed.

An ordinary job may stop any preemptible task. A preemptible job may stop only its owner's that have a lower priority,
so no two tasks ever take a place from each other in turn. As few are stopped as will do, and of those the ones that
have done the least work.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rota.core.fit import feasibility
from rota.core.jobs import recalls
from rota.core.scheduler import grants, reservations
from rota.core.scheduler.queue_plan import Place, Plan
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.queued.scheduling_classes import Rank
from rota.core.state.totals import Tally


class Harm(NamedTuple):
    """Of stopping some tasks. The least is best."""

    tasks: float
    lost_work: float


class Claimable(NamedTuple):
    harm: Harm
    place: Place
    victims: list[LiveSlot]


def stoppable(plan: Plan) -> list[LiveSlot]:
    """For ordinary jobs."""
    queues = plan.group.queues
    running = (slot for slot in plan.cluster.preemptible.values() if slot.batches)
    return [slot for slot in running if slot.record.queue in queues and not slot.record.preempted_for]


def outranked(plan: Plan, waiting: Iterable[LiveJob]) -> list[LiveSlot]:
    """Those that any of these preemptible jobs may stop."""
    best: dict[LiveUser, Rank] = {}
    for job in waiting:
        rank = Rank.of(job.record.policy)
        best[job.user] = min(rank, best.get(job.user, rank))
    own = (slot for slot in stoppable(plan) if slot.job.user in best)
    return [slot for slot in own if best[slot.job.user] < Rank.of(slot.job.record.policy)]


def claimable(plan: Plan, job: LiveJob, node: LiveNode) -> Claimable | None:
    """What the job could claim on the node, and who would have to go."""
    taken = plan.taken(node)
    victims: list[LiveSlot] = []
    if plan.stoppable.get(node) and feasibility.fits(node, taken, job):
        victims, taken = _choose_victims(plan, job, node)
    allocation = grants.offer(plan, job, node, taken, claiming=True)
    if not (allocation and reservations.would_admit(plan, job, node, allocation)):
        return None
    return Claimable(_harm(plan, job, victims), Place(node, allocation), victims)


def claim(plan: Plan, job: LiveJob, chosen: list[Claimable]) -> None:
    """For one task."""
    for _, place, victims in chosen:
        reservations.admit(plan, job, *place, staying=False)
        for victim in victims:
            if not victim.record.preempted_for:  # or it has another of these nodes too
                _preempt(plan, victim, job)
    plan.claim(job, [each.place for each in chosen])


def _preempt(plan: Plan, victim: LiveSlot, job: LiveJob) -> None:
    cluster = plan.cluster
    for part in victim.parts:
        cluster.change_slot(part, preempted_for=job.record.id)
        plan.note_preempted(part)
    recalls.repeat(cluster, victim)
    if not victim.record.closing:
        cluster.release_slot(victim)


def _may_stop(job: LiveJob, slot: LiveSlot) -> bool:
    """Never a task that has submitted the job or waits for it, which would only do so again."""
    if slot.job is job or any(
        part.lends_to(job) or part.record.id in job.record.ancestors for part in slot.parts
    ):
        return False
    policy = job.record.policy
    if not policy.request.preemptible:
        return True
    return slot.job.user is job.user and Rank.of(policy) < Rank.of(slot.job.record.policy)


def _choose_victims(plan: Plan, job: LiveJob, node: LiveNode) -> tuple[list[LiveSlot], Tally]:
    """With what is still taken once they have gone. Two orders are tried, since either may stop fewer."""
    taken = plan.taken(node).copy()
    candidates = []
    for slot in plan.stoppable[node].values():
        if _may_stop(job, slot):
            candidates.append(slot)
        else:
            taken.add(slot.record.job, plan.freed_by(slot))
    dearest_first = sorted(candidates, key=lambda slot: -_work_done(plan, slot))
    smallest_first = sorted(
        dearest_first, key=lambda slot: plan.size.cost(slot.counted) * _nodes_freed(job, slot)
    )
    choices = (_spare(plan, job, node, taken, order) for order in (dearest_first, smallest_first))
    return min(choices, key=lambda choice: _harm(plan, job, choice[0]))


def _spare(
    plan: Plan, job: LiveJob, node: LiveNode, taken: Tally, slots: list[LiveSlot]
) -> tuple[list[LiveSlot], Tally]:
    """Each in turn stays, if the job still fits beside it."""
    taken = taken.copy()
    victims = []
    for slot in slots:
        taken.add(slot.record.job, plan.freed_by(slot))
        if not feasibility.fits(node, taken, job):
            taken.add(slot.record.job, plan.freed_by(slot), -1)
            victims.append(slot)
    return victims, taken


def _harm(plan: Plan, job: LiveJob, victims: list[LiveSlot]) -> Harm:
    """This node's share of it, where stopping one task would free several nodes that the job needs."""
    shares = [(slot, 1 / _nodes_freed(job, slot)) for slot in victims]
    return Harm(
        tasks=sum(share for _, share in shares),
        lost_work=sum(share * _work_done(plan, slot) for slot, share in shares),
    )


def _nodes_freed(job: LiveJob, slot: LiveSlot) -> int:
    """Of those that the job needs."""
    return min(len(slot.parts), job.groups.next.request.node_count)


def _work_done(plan: Plan, slot: LiveSlot) -> float:
    leader = slot.leader or slot
    return (plan.now.wall - leader.fed_at) * plan.size.cost(slot.counted) * len(slot.parts)

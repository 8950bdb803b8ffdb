"""Keeping a node for the first job that does not fit, and letting others use it meanwhile.

Another job may start there if it is expected to end in time, or takes only what the first will not need.
Forecasts can be wrong for ever, so two rules bound the wait without trusting them:

- A reservation that has slipped too often turns firm. Its job then goes before all that are not urgent, and
  work that starts from then on no longer moves the time when it overruns.
- It moves to a node that promises more only after twice as long each time, so it outwaits any task.
"""

import heapq
import math
from operator import itemgetter
from typing import NamedTuple

from rota.core.fit import capacity, feasibility
from rota.core.scheduler import runtime_estimates
from rota.core.scheduler.batching import SHORT_TURN_S
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode, Reservation
from rota.core.state.queued.queues import Hold
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation

_MOST_SLIPS = 12  # fewer would idle nodes for honest mistakes, which lengthens everyone's wait
_NODES_COMPARED = 16


class Leeway(NamedTuple):
    """A job does not delay a reservation if it ends in time, or else if it books no more memory than this."""

    until: float
    memory_bytes: int


def reserve(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> LiveNode:
    """Keep the one of these nodes that will have enough soonest. Each must be large enough for the job."""
    wall = plan.now.wall
    forecasts = (_foresee(plan, job, node) for node in _choices(plan, job, nodes))
    at, then, node = min(forecasts, key=itemgetter(0))
    reservation = job.reservation
    if not reservation:
        reservation = job.reservation = Reservation(node, since=wall, on_node_since=wall)
    elif node is not reservation.node:
        reservation.node = node
        reservation.on_node_since = wall
    if at > reservation.at and any(slot.fed_at >= reservation.since for slot in node.slots.values()):
        reservation.slips += 1
        if reservation.slips >= _MOST_SLIPS:
            reservation.firm = True
            plan.queue.note_changed(job)
    reservation.at = at
    plan.queue.holds.setdefault(node, []).append(Hold(job, at, then))
    return node


def admit(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation, *, staying: bool) -> bool:
    """Whether the job may take this on a node that may be reserved. If so, it is counted."""
    holds = plan.queue.holds.get(node)
    if not holds:
        return True
    ends_at = _expected_end(plan, job)
    outlasted = [hold for hold in holds if hold.at is None or hold.at < ends_at]
    for hold in outlasted:
        if not _leaves_enough(hold, node, job, allocation):
            if staying and hold.job.reservation:
                hold.job.reservation.firm = True  # or the job that gives way would take the place back
                plan.queue.note_changed(hold.job)
            return False
    for hold in outlasted:
        assert hold.then
        hold.then.add(job.record.id, allocation)
    return True


def leeways(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation) -> tuple[Leeway, ...]:
    """What `admit` leaves to jobs that differ from this one only in time, and in having more memory."""
    found = []
    for hold in plan.queue.holds.get(node, ()):
        memory_bytes = -1
        if hold.then and _leaves_enough(hold, node, job, allocation):
            booked_bytes = hold.job.groups.on(node.record.name).request.memory_bytes
            needed_bytes = booked_bytes or node.needed_bytes(hold.job.expected_bytes)
            memory_bytes = capacity.free_bytes(node, hold.then) - needed_bytes
        found.append(Leeway(-math.inf if hold.at is None else hold.at, memory_bytes))
    return tuple(found)


def _choices(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> list[LiveNode]:
    """The node that it has comes first, and so wins a tie."""
    reservation = job.reservation
    if not reservation or reservation.node not in nodes:
        return heapq.nlargest(_NODES_COMPARED, nodes, key=plan.free_cpus)
    on_node_s = plan.now.wall - reservation.on_node_since
    before_s = reservation.on_node_since - reservation.since
    if on_node_s < before_s:
        return [reservation.node]
    emptiest = heapq.nlargest(_NODES_COMPARED, nodes, key=plan.free_cpus)
    return [reservation.node, *(node for node in emptiest if node is not reservation.node)]


def _foresee(plan: Plan, job: LiveJob, node: LiveNode) -> tuple[float, Tally, LiveNode]:
    """When the job will fit there, and what will still be taken then."""
    group = job.groups.on(node.record.name)
    at = plan.now.wall
    then = plan.taken(node).copy()
    for end, other, allocation in sorted(plan.ends(node, job), key=itemgetter(0)):
        # A sweep's slot is not spare just because its task ends in time: each would stay for that reason.
        is_spare = end <= at and not other.is_sweep
        if not is_spare and capacity.fits(node, then, group, job.expected_bytes):
            break
        at = end
        then.add(other.record.id, allocation, -1)
    return at, then, node


def _expected_end(plan: Plan, job: LiveJob) -> float:
    task_s = runtime_estimates.task_s(plan.cluster, job)
    if task_s is None:
        return math.inf
    if job.is_sweep:  # it keeps the slot for a turn
        return plan.now.wall + max(task_s, SHORT_TURN_S)
    return plan.now.wall + task_s


def _leaves_enough(hold: Hold, node: LiveNode, job: LiveJob, allocation: Allocation) -> bool:
    if not hold.then:
        return False
    beside = hold.then.copy()
    beside.add(job.record.id, allocation)
    return feasibility.fits(node, beside, hold.job)

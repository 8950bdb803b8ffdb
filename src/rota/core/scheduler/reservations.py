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

from rota.core.fit import capacity
from rota.core.scheduler import runtime_estimates
from rota.core.scheduler.batching import SHORT_TURN_S
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode, Reservation
from rota.core.state.queues import Hold
from rota.model.cluster.nodes import Allocation

_MOST_SLIPS = 12  # fewer would idle nodes for honest mistakes, which lengthens everyone's wait
_NODES_COMPARED = 16


def reserve(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> LiveNode:
    """Each of the nodes must be large enough for the job."""
    wall, reservation = plan.now.wall, job.reservation
    current = reservation.node if reservation and reservation.node in nodes else None
    choices = [current] if current else []
    if not (reservation and current) or wall + reservation.since >= 2 * reservation.on_node_since:
        choices += (n for n in heapq.nlargest(_NODES_COMPARED, nodes, key=plan.free_cpus) if n is not current)
    at, node, hold = min((_foresee(plan, job, node) for node in choices), key=itemgetter(0))
    if not reservation:
        reservation = job.reservation = Reservation(node, wall, wall)
    elif node is not reservation.node:
        reservation.node, reservation.on_node_since = node, wall
    if at > reservation.at and any(slot.fed_at >= reservation.since for slot in node.slots.values()):
        reservation.slips += 1
        reservation.firm |= reservation.slips >= _MOST_SLIPS
    reservation.at = at
    plan.queue.holds.setdefault(node, []).append(hold)
    return node


def admit(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation, *, staying: bool) -> bool:
    """Whether the job may take this on a node that may be reserved. If so, it is counted."""
    if not (holds := plan.queue.holds.get(node)):
        return True
    expected_s, key = runtime_estimates.task_s(plan.cluster, job), job.record.id
    ends_at = math.inf if expected_s is None else plan.now.wall + max(expected_s, SHORT_TURN_S * job.is_sweep)
    outlasted = [hold for hold in holds if hold.at is None or hold.at < ends_at]
    for hold in outlasted:
        if beside := hold.then and hold.then.copy():
            beside.add(key, allocation)
        if not beside or not capacity.fits(node, beside, hold.job.record.policy, hold.job.expected_bytes):
            if staying and hold.job.reservation:
                hold.job.reservation.firm = True  # or the job that gives way would take the room back
            return False
    for hold in outlasted:
        assert hold.then
        hold.then.add(key, allocation)
    return True


def _foresee(plan: Plan, job: LiveJob, node: LiveNode) -> tuple[float, LiveNode, Hold]:
    at, then = plan.now.wall, plan.taken(node).copy()
    for end, other, allocation in sorted(plan.ends(node, job), key=itemgetter(0)):
        # A sweep's slot is not spare room just because its task ends in time: each would stay for that reason.
        is_spare = end <= at and not plan.cluster.jobs[other].is_sweep
        if not is_spare and capacity.fits(node, then, job.record.policy, job.expected_bytes):
            break
        at = end
        then.add(other, allocation, -1)
    return at, node, Hold(job, at, then)

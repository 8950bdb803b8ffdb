"""Keeping nodes for the first job that does not fit, and letting others use them meanwhile.

Another job may start there if it is expected to end in time, or takes only what the first will not need.
That time goes by the running tasks' limits, and not by their owners' histories. The job needs all of them to end,
so a time from guesses is nearly always too early, and would keep out work that fits the real gap.

Forecasts can be wrong for ever, so three rules bound the wait without trusting them:

- A job that passes on its owner's history must have a limit that ends nearly in time. Without one, the guess must.
- A reservation *slips* when its job could start, but for work that has begun since the last slip. After several it
  turns firm. Its job then goes before all that are not urgent, nearly in time is no longer enough, and work that
  starts from then on no longer moves the time when it overruns.
- It moves to a node that promises more only after twice as long each time, so it outwaits any task.

No node is kept for a job that would fit only when a maintenance window is in its way. If that leaves it none, its
reservation turns firm, so that it goes first afterwards.
"""

import heapq
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from rota.core.fit import capacity, feasibility, peers, windows
from rota.core.scheduler import runtime_estimates
from rota.core.scheduler.batching import SHORT_TURN_S
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode, Reservation
from rota.core.state.queued.queue_groups import Hold, QueueGroup
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.queues import QueuePolicy

_MOST_SLIPS = 10  # fewer would idle nodes for honest mistakes, which lengthens everyone's wait
_MOST_OVERRUN = 0.5  # of the time until a reservation: what one wrong guess may add to it
_NODES_COMPARED = 16


class Deadline(NamedTuple):
    """By when a job must end, to pass a reservation."""

    expected: float
    at_worst: float  # for its limit, while none of its own tasks has ended

    def is_met(self, ends_at: float, limit_at: float) -> bool:
        return ends_at <= self.expected and limit_at <= self.at_worst


class Leeway(NamedTuple):
    """A job does not delay a reservation if it ends in time, or else if it books no more than this."""

    deadline: Deadline
    memory_bytes: int
    disk_bytes: float


class _Forecast(NamedTuple):
    at: float  # when the job will fit
    then: Tally  # what will still be taken
    node: LiveNode


def reserve(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> tuple[LiveNode, ...]:
    """Keep those of these nodes that will have enough for a task soonest. Each must be large enough for it."""
    wall = plan.now.wall
    usable = before_windows(plan, job, nodes)
    chosen = _soonest(plan, job, usable or nodes)
    at = max(forecast.at for forecast in chosen)
    kept = tuple(forecast.node for forecast in chosen)
    reservation = job.reservation
    if not reservation:
        reservation = job.reservation = Reservation(kept, since=wall, on_node_since=wall, slipped_at=wall)
    elif set(kept) != set(reservation.nodes):
        reservation.nodes = kept
        reservation.on_node_since = wall
    watched = nodes if len(kept) > 1 else kept  # any would do for a wide task, and all have been foreseen
    if not reservation.firm and _has_slipped(plan, job, watched, reservation.slipped_at):
        reservation.slips += 1
        reservation.slipped_at = wall
        if reservation.slips >= _MOST_SLIPS:
            reservation.firm = True
            plan.queue_of(job).note_changed(job)
    if not usable:
        reservation.firm = True
        plan.queue_of(job).note_changed(job)
        return ()
    for forecast in chosen:
        plan.group.holds.setdefault(forecast.node, []).append(Hold(job, at, forecast.then))
    return kept


def before_windows(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> list[LiveNode]:
    """Those on which the job could still start when it is expected to fit. A pass is due when one no longer is."""
    wall = plan.now.wall
    while any(node.record.windows for node in nodes):
        at = max(forecast.at for forecast in _soonest(plan, job, nodes))
        last_starts = {node: windows.last_start(node, job, wall) for node in nodes}
        if at < (first := min(last_starts.values())):
            due_at = plan.now.monotonic + first - wall
            plan.cluster.next_pass_at = min(due_at, plan.cluster.next_pass_at or due_at)
            break
        in_time = (node for node in nodes if at < last_starts[node])
        nodes = [
            node for group in peers.groups(in_time, job.groups.next.request.node_count) for node in group
        ]
    return nodes


def admit(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation, *, staying: bool) -> bool:
    """Whether the job may take this on a node that may be reserved. If so, it is counted."""
    if node not in plan.group.holds or capacity.is_shell_in_its_room(node, plan.taken(node), allocation):
        return True
    outlasted = _outlasted(plan, job, node)
    for hold in outlasted:
        if not _leaves_enough(hold, node, job, allocation):
            if staying and hold.job.reservation:
                hold.job.reservation.firm = True  # or the job that gives way would take the place back
                plan.queue_of(hold.job).note_changed(hold.job)
            return False
    for hold in outlasted:
        assert hold.then
        hold.then.add(job.record.id, allocation)
    return True


def would_admit(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation) -> bool:
    """The same, counting nothing."""
    if capacity.is_shell_in_its_room(node, plan.taken(node), allocation):
        return True
    return all(_leaves_enough(hold, node, job, allocation) for hold in _outlasted(plan, job, node))


def holds_against(group: QueueGroup, job: LiveJob, node: LiveNode) -> list[Hold]:
    """A preemptible task delays no ordinary job, as that can stop it."""
    holds = group.holds.get(node, [])
    if not job.groups.next.request.preemptible:
        return holds
    return [hold for hold in holds if hold.job.groups.next.request.preemptible]


def _outlasted(plan: Plan, job: LiveJob, node: LiveNode) -> list[Hold]:
    if not (holds := holds_against(plan.group, job, node)):
        return []
    ends_at = _expected_end(plan, job)
    limit_at = plan.now.wall + (runtime_estimates.unproven_limit_s(job) or 0)
    return [hold for hold in holds if not _deadline(plan, job, hold).is_met(ends_at, limit_at)]


def _deadline(plan: Plan, job: LiveJob, hold: Hold) -> Deadline:
    if hold.at is None:
        return Deadline(-math.inf, -math.inf)
    is_firm = hold.job.reservation and hold.job.reservation.firm
    if is_firm or plan.queue_of(job).record.policy is QueuePolicy.EASY:
        return Deadline(hold.at, hold.at)
    nearly = hold.at + _MOST_OVERRUN * (hold.at - plan.now.wall)
    has_only_history = job.typical_s is None and job.groups.next.request.time_s is None
    return Deadline(nearly if has_only_history else hold.at, nearly)


def leeways(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation) -> tuple[Leeway, ...]:
    """What `admit` leaves to jobs that differ from this one only in time, and in having more memory or disk."""
    found = []
    for hold in holds_against(plan.group, job, node):
        memory_bytes = -1
        disk_bytes = math.inf
        if hold.then and _leaves_enough(hold, node, job, allocation):
            request = hold.job.groups.on(node.record.name).request
            needed_bytes = request.memory_bytes or node.needed_bytes(hold.job.expected_bytes)
            memory_bytes = capacity.free_bytes(node, hold.then) - needed_bytes
            if request.disk_bytes:
                disk_bytes = capacity.free_disk_bytes(node, hold.then) - request.disk_bytes
        found.append(Leeway(_deadline(plan, job, hold), memory_bytes, disk_bytes))
    return tuple(found)


def _has_slipped(plan: Plan, job: LiveJob, nodes: Sequence[LiveNode], since: float) -> bool:
    """It goes by what has happened. A forecast that moves later has delayed nobody yet."""
    slots = (slot for node in nodes for slot in node.slots.values())
    if plan.now.wall <= since or not any(slot.fed_at >= since for slot in slots):
        return False
    would_fit = sum(feasibility.fits(node, _taken_before(plan, node, since), job) for node in nodes)
    return would_fit >= job.groups.next.request.node_count


def _taken_before(plan: Plan, node: LiveNode, moment: float) -> Tally:
    """By tasks that have run since before then, and that cannot be stopped."""
    taken = Tally()
    stoppable = plan.stoppable.get(node, {})
    for key, slot in node.slots.items():
        if slot.batches and slot.fed_at < moment and key not in stoppable:
            taken.add(slot.record.job, slot.counted)
    return taken


def _soonest(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> list[_Forecast]:
    """One node is chosen by the guesses: where all limits are alike, those would choose the longest-lived task's."""
    if job.groups.next.request.node_count > 1:
        return _soonest_together(plan, job, nodes)
    best, *others = _choices(plan, job, nodes)
    if others:
        best = min(best, *others, key=lambda node: _foresee(plan, job, node, cautious=False).at)
    return [_foresee(plan, job, best, cautious=True)]


def _choices(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> list[LiveNode]:
    """The node that it has comes first, and so wins a tie."""
    reservation = job.reservation
    if not reservation or reservation.nodes[0] not in nodes:
        return heapq.nlargest(_NODES_COMPARED, nodes, key=plan.free_cpus)
    [own] = reservation.nodes
    if not _may_move(plan, reservation):
        return [own]
    emptiest = heapq.nlargest(_NODES_COMPARED, nodes, key=plan.free_cpus)
    return [own, *(node for node in emptiest if node is not own)]


def _may_move(plan: Plan, reservation: Reservation) -> bool:
    on_node_s = plan.now.wall - reservation.on_node_since
    before_s = reservation.on_node_since - reservation.since
    return on_node_s >= before_s


def _soonest_together(plan: Plan, job: LiveJob, nodes: list[LiveNode]) -> list[_Forecast]:
    """Where more will be free by then than it needs, it keeps the last to be, and others may have the rest now.

    A firm reservation trusts no forecast that far: it keeps those that are free first, and stays with them.
    """
    count = job.groups.next.request.node_count
    firm = job.reservation if job.reservation and job.reservation.firm else None
    if firm and not _may_move(plan, firm) and set(firm.nodes).issubset(nodes):
        nodes = list(firm.nodes)
    forecasts = (
        sorted(
            (_foresee(plan, job, node, cautious=not firm) for node in group),
            key=lambda each: (each.at, -plan.free_cpus(each.node)),
        )
        for group in peers.groups(nodes, least=count)
    )
    best = min(forecasts, key=lambda group: group[count - 1].at)
    if firm:
        return [_foresee(plan, job, forecast.node, cautious=True) for forecast in best[:count]]
    in_time = [forecast for forecast in best if forecast.at <= best[count - 1].at]
    return in_time[-count:]


def _foresee(plan: Plan, job: LiveJob, node: LiveNode, *, cautious: bool) -> _Forecast:
    group = job.groups.on(node.record.name)
    at = plan.now.wall
    then = plan.taken(node).copy()
    for end, other, allocation in sorted(plan.ends(node, job, cautious=cautious), key=itemgetter(0)):
        # A sweep's slot is not spare just because its task ends in time: each would stay for that reason.
        is_spare = end <= at and not other.is_sweep
        if not is_spare and capacity.fits(node, then, group, job.expected_bytes):
            break
        at = end
        then.add(other.record.id, allocation, -1)
    return _Forecast(at, then, node)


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

"""What a waiting job can expect: who is ahead, when it may start, and what would start it sooner."""

import heapq
from itertools import islice

from rota.core.explain import advice, wait_reasons
from rota.core.fit import capacity, node_filters, user_limits
from rota.core.scheduler import runtime_estimates
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.totals import NOTHING
from rota.model import reasons
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.queues import QueuePolicy
from rota.model.input_limits import MAX_JOBS_AHEAD
from rota.model.jobs.tasks import Phase
from rota.model.units import format_duration
from rota.model.views import Ahead, Blocker, Estimate

_SHOWN = 10
_FORESEEN_TASKS = MAX_JOBS_AHEAD


def of(cluster: Cluster, job: LiveJob, now: Now) -> Estimate:
    found = list(islice(wait_reasons.every(cluster, job), 2 * _SHOWN + 1))
    record, ahead, start_at = job.record, list[LiveJob](), None
    plan = Plan(cluster, cluster.queues[record.policy.queue], now)
    waiting = [
        other
        for scheduling_class in plan.queue.scheduling_classes.values()
        for other in islice(scheduling_classes.in_order(cluster, scheduling_class), 1)
    ]
    order = Ordering(cluster, plan.queue, waiting, plan.size, plan.held, now)
    if job.can_start:
        ahead = _ahead(plan, order, job)
        if not any(isinstance(reason, reasons.OverLimit | reasons.BehindOwn) for reason in found):
            start_at = _start_at(plan, job, ahead)
    return Estimate(
        record.id,
        record.state,
        [Blocker(reason, str(reason)) for reason in found[: 2 * _SHOWN]],
        len(found) > 2 * _SHOWN,
        [
            Ahead(o.record.id, o.record.owner, o.record.name, _because(plan, order, o, job))
            for o in ahead[:_SHOWN]
        ],
        len(ahead),
        start_at,
        list(dict.fromkeys(advice.of(plan, job, found, ahead))),
    )


def _usable(plan: Plan, job: LiveJob) -> list[LiveNode]:
    policy = job.record.policy
    return [
        n
        for n in plan.nodes
        if capacity.fits(n, NOTHING, policy) and not node_filters.obstacle(n, job, plan.now.wall)
    ]


def _ahead(plan: Plan, order: Ordering, job: LiveJob) -> list[LiveJob]:
    """The jobs whose turn comes first as things stand, and that could take one of its nodes."""
    nodes, rivals = _usable(plan, job), [job]
    for scheduling_class in plan.queue.scheduling_classes.values():
        if members := list(
            islice(scheduling_classes.in_order(plan.cluster, scheduling_class), MAX_JOBS_AHEAD)
        ):
            first, policy = members[0], members[0].record.policy
            allowed = plan.is_allowed(
                first, user_limits.least_allocation(policy.request), plan.held(first.user)
            )
            if allowed and any(
                capacity.fits(n, NOTHING, policy) and not node_filters.obstacle(n, first, plan.now.wall)
                for n in nodes
            ):
                rivals += (member for member in members if member is not job)
    rivals += {slot.job for node in nodes for slot in node.slots.values() if _is_at_its_cap(slot.job)}
    return list(islice(iter(order.line(rivals).pop, job), MAX_JOBS_AHEAD))  # type: ignore[arg-type]


def _is_at_its_cap(job: LiveJob) -> bool:
    """It wants no more slots, but has more tasks for those that it has."""
    return bool(job.busy and job.tasks.counts[Phase.READY]) and not job.can_start and not job.record.held


def _because(plan: Plan, order: Ordering, other: LiveJob, job: LiveJob) -> str:
    policy, theirs, ours = plan.queue.record.policy, other.record.policy, job.record.policy
    if theirs.urgent and not ours.urgent:
        return "an admin made it urgent"
    if other.user is job.user and theirs.priority > ours.priority:
        return f"its priority is {theirs.priority}, not {ours.priority}"
    if policy in (QueuePolicy.FAIR, QueuePolicy.ROUND_ROBIN) and other.reservation and other.reservation.firm:
        return "its reservation is firm"
    if policy is QueuePolicy.ROUND_ROBIN and other.served < job.served:
        return "it was served less recently"
    if (
        policy is QueuePolicy.FAIR
        and other.user is job.user
        and theirs.request.wants_gpus > ours.request.wants_gpus
    ):
        return "it needs GPUs"
    if policy is not QueuePolicy.FAIR or other.user is job.user:
        if other.record.id < job.record.id:
            return "it was submitted earlier"
        return "it was submitted before a job that has priority over this one"
    if order.is_overdue(other):
        return f"it has waited for {format_duration(plan.now.wall - (other.record.ready_at or 0))}"
    if order.usage(other.user) > order.usage(job.user):
        return f"{other.record.owner} holds less than {job.record.owner} just now"
    usages = [f"{order.usage(each.user) / 3_600:.3g}" for each in (other, job)]
    return (
        f"{other.record.owner}'s recent usage is {usages[0]} CPU hours, and {job.record.owner}'s {usages[1]}"
    )


def _start_at(plan: Plan, job: LiveJob, ahead: list[LiveJob]) -> float | None:
    """Play the jobs ahead forward, in order. None if that rests on a task whose length nobody knows."""
    at, nodes = plan.now.wall, _usable(plan, job)
    taken, capped = {node: node.taken.copy() for node in nodes}, set(filter(_is_at_its_cap, ahead))
    ahead = [other for other in ahead[:_FORESEEN_TASKS] if other not in capped]
    ends: list[tuple[float, int, LiveNode, int, Allocation]] = []
    for slot in (slot for node in nodes for slot in node.slots.values()):
        end, known = runtime_estimates.end_of(slot, at)
        if slot.job in capped:
            task_s, ready = (
                runtime_estimates.task_s(plan.cluster, slot.job),
                slot.job.tasks.counts[Phase.READY],
            )
            end, known = end + (task_s or 0) * (ready // len(slot.job.busy)), known and task_s is not None
        if known:
            heapq.heappush(ends, (end, -slot.record.id, slot.node, slot.record.job, slot.counted))
    if len(capped) + sum(each.tasks.counts[Phase.READY] for each in ahead) >= _FORESEEN_TASKS:
        return None
    turns = [each for each in ahead for _ in range(each.tasks.counts[Phase.READY])]
    for turn, each in enumerate([*turns, job]):
        policy, expected = each.record.policy, each.expected_bytes
        node = next(
            (
                n
                for n in nodes
                if capacity.fits(n, taken[n], policy, expected)
                and not node_filters.obstacle(n, each, plan.now.wall)
            ),
            None,
        )
        while node is None:
            if not ends:
                return None
            at, _, freed, other, allocation = heapq.heappop(ends)
            taken[freed].add(other, allocation, -1)
            if capacity.fits(freed, taken[freed], policy, expected) and not node_filters.obstacle(
                freed, each, plan.now.wall
            ):
                node = freed
        taken[node].add(each.record.id, allocation := capacity.allocate(node, taken[node], policy))
        if (expected_s := runtime_estimates.task_s(plan.cluster, each)) is not None:
            heapq.heappush(ends, (at + expected_s, turn, node, each.record.id, allocation))
    return at

"""What a waiting job can expect: who is ahead, when it may start, and what would start it sooner.

The time comes from playing the queue forward. The tasks that are ahead start in order, each as soon as enough of
the running ones are expected to have ended. A job at its `max_running` is taken to keep its slots to its end.
A task that misses the last start before a maintenance window waits for its end, and lets shorter ones pass.
A job with a begin time starts then if it fits, and would end before the first that is still waiting can start.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, takewhile

from msgspec.structs import replace

from rota.core.explain import advice, wait_reasons
from rota.core.explain.future import Future
from rota.core.fit import capacity, feasibility, windows
from rota.core.scheduler import fair_share, runtime_estimates
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveProject
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.queued import queues
from rota.core.state.queued.class_families import Family
from rota.model import reasons
from rota.model.cluster.queues import QueuePolicy
from rota.model.input_limits import MAX_JOBS_AHEAD
from rota.model.jobs.job import State
from rota.model.jobs.tasks import FINAL, Phase
from rota.model.units import format_duration
from rota.model.views import Ahead, Blocker, Estimate

_SHOWN_JOBS = 10
_SHOWN_REASONS = 20
_FORESEEN_TASKS = MAX_JOBS_AHEAD


def of(cluster: Cluster, job: LiveJob, now: Now) -> Estimate:
    found = list(islice(wait_reasons.every(cluster, job), _SHOWN_REASONS + 1))
    plan = Plan(cluster, cluster.group_of(job.record.policy.queue), now)
    order = Ordering(plan, plan.group.oldest(cluster.jobs))
    ahead = []
    start_at = None
    if job.can_start or _is_only_early(job):
        earliest = max(job.record.policy.begin_at or 0, now.wall)
        nodes = [*plan.nodes, *_back_after_windows(plan)]
        starts = {node: windows.next_start(node, job, earliest) for node in nodes}
        starts = {node: at for node, at in starts.items() if feasibility.suits(node, job, at)}
        before = _ahead(plan, order, job, starts)
        ahead = [] if job.is_early else before  # it has no place in line yet
        if not any(isinstance(reason, reasons.OfLimits) for reason in found):
            start_at = _start_at(plan, job, list(starts), before)
    shown = [
        Ahead(other.record.id, other.record.owner, other.record.name, _because(plan, order, other, job))
        for other in ahead[:_SHOWN_JOBS]
    ]
    return Estimate(
        job.record.id,
        job.record.state,
        [Blocker(reason, str(reason)) for reason in found[:_SHOWN_REASONS]],
        len(found) > _SHOWN_REASONS,
        shown,
        len(ahead),
        start_at,
        list(dict.fromkeys(advice.of(plan, job, found, ahead))),
    )


def of_task(cluster: Cluster, job: LiveJob, position: int, now: Now) -> Estimate:
    """One that waits for its turn has the reasons of its job."""
    key = job.record.id
    phase = job.tasks[position].phase
    if phase in FINAL:
        return Estimate(key, State(phase.shown))
    if any(slot.record.running == position for slot in job.busy.values()):
        return Estimate(key, State.RUNNING)
    state = State.HELD if job.record.held else State.WAITING
    if phase is Phase.BLOCKED and (reason := wait_reasons.of_blocked(cluster, job, position)):
        plan = Plan(cluster, cluster.group_of(job.record.policy.queue), now)
        blockers = [Blocker(reason, str(reason))]
        return Estimate(key, state, blockers, advice=list(advice.of(plan, job, [reason], [])))
    return replace(of(cluster, job, now), state=state)


def _is_only_early(job: LiveJob) -> bool:
    record = job.record
    waits_otherwise = record.held or record.waits_for or record.awaits_files
    return job.is_early and not waits_otherwise and job.tasks.counts[Phase.READY] > 0


def _back_after_windows(plan: Plan) -> Iterator[LiveNode]:
    """Those that are switched off for a maintenance window, as they will be then."""
    for node in plan.cluster.nodes.values():
        is_off = not (node.connected or node.slots) and node.record.queue in plan.group.queues
        if is_off and windows.is_under_way(node.record, plan.now.wall):
            yield dataclasses.replace(node, connected=True)


def _ahead(plan: Plan, order: Ordering, job: LiveJob, nodes: dict[LiveNode, float]) -> list[LiveJob]:
    """The jobs whose turn comes first as things stand, and that could take one of these nodes at its time."""
    rivals = [] if job.is_early else [job]  # before its begin time, all others come first
    for family in plan.group.families:
        heads = (head for head in _heads(plan, order, family) if _could_take_any(plan, head, nodes))
        for head in islice(heads, MAX_JOBS_AHEAD):
            assert head.scheduling_class
            members = islice(queues.in_order(plan.cluster.jobs, head.scheduling_class), MAX_JOBS_AHEAD)
            rivals += (member for member in members if member is not job)
    capped = {slot.job for node in nodes for slot in node.slots.values() if _is_at_its_cap(slot.job)}
    # One whose node has left its queue gets no further task there.
    rivals += (other for other in capped if other.record.policy.queue in plan.group.queues)
    lines = (
        order.line(other for other in rivals if other.groups.next.request.preemptible == preemptible)
        for preemptible in (False, True)
    )
    before = takewhile(lambda other: other is not job, chain.from_iterable(lines))
    return list(islice(before, MAX_JOBS_AHEAD))


def _heads(plan: Plan, order: Ordering, family: Family) -> Iterator[LiveJob]:
    """The first jobs of its classes, in their order."""
    jobs = plan.cluster.jobs
    key = partial(order.least_among_own, jobs[family.least.entry.job])
    return (jobs[found] for found in family.search(key, is_wanted=lambda least: True))


def _could_take_any(plan: Plan, job: LiveJob, nodes: dict[LiveNode, float]) -> bool:
    is_allowed = plan.is_allowed(job, capacity.least_allocation(job.groups.next.request))
    return is_allowed and any(feasibility.suits(node, job, at) for node, at in nodes.items())


def _is_at_its_cap(job: LiveJob) -> bool:
    """It wants no more slots, but has more tasks for those that it has."""
    return bool(job.busy and job.tasks.counts[Phase.READY]) and not job.can_start and not job.is_kept_back


def _because(plan: Plan, order: Ordering, other: LiveJob, job: LiveJob) -> str:
    """Why `other` is ahead of `job`."""
    queue = plan.queue_of(job).record
    their_queue = plan.queue_of(other).record
    policy = queue.policy
    theirs = other.record.policy
    ours = job.record.policy
    is_own = other.user is job.user
    if ours.request.preemptible and not theirs.request.preemptible:
        return "it is not preemptible"
    if theirs.urgent and not ours.urgent:
        return "an admin made it urgent"
    if their_queue.priority > queue.priority:
        return f"queue {their_queue.name} has priority over {queue.name}"
    if their_queue.policy is not policy:
        return f"queue {their_queue.name} has its turn"
    if is_own and theirs.priority > ours.priority:
        return f"its priority is {theirs.priority}, not {ours.priority}"
    if policy in (QueuePolicy.FAIR, QueuePolicy.ROUND_ROBIN) and other.reservation and other.reservation.firm:
        return "its reservation is firm"
    if policy is QueuePolicy.ROUND_ROBIN and other.turn < job.turn:
        return "it was served less recently"
    if policy is QueuePolicy.FAIR and not is_own:
        return _because_of_shares(plan, order, other, job)
    if (
        policy is QueuePolicy.FAIR
        and other.groups.next.request.wants_gpus
        and not job.groups.next.request.wants_gpus
    ):
        return "it needs GPUs"
    if other.record.id < job.record.id:
        return "it was submitted earlier"
    return "it was submitted before a job that has priority over this one"


def _because_of_shares(plan: Plan, order: Ordering, other: LiveJob, job: LiveJob) -> str:
    if order.is_overdue(other):
        return f"it has waited for {format_duration(plan.now.wall - (other.record.ready_at or 0))}"
    theirs = fair_share.sharer(plan.cluster, other)
    ours = fair_share.sharer(plan.cluster, job)
    if theirs is ours:
        theirs, ours = other.user, job.user
    their_hours = order.usage(theirs) / 3_600
    our_hours = order.usage(ours) / 3_600
    them = _named(theirs)
    us = _named(ours)
    if their_hours > our_hours:
        return f"{them} holds less than {us} just now"
    return f"{them}'s recent usage is {their_hours:.3g} CPU hours, and {us}'s {our_hours:.3g}"


def _named(holder: fair_share.Sharer) -> str:
    return f"project {holder.record.name}" if isinstance(holder, LiveProject) else holder.record.name


def _start_at(plan: Plan, job: LiveJob, nodes: list[LiveNode], ahead: list[LiveJob]) -> float | None:
    """None if it rests on a task whose length nobody knows, or if too many are ahead."""
    wall = plan.now.wall
    begin_at = job.record.policy.begin_at or 0
    capped = set(filter(_is_at_its_cap, ahead))
    ahead = [other for other in ahead if other not in capped]
    if len(capped) + sum(other.tasks.counts[Phase.READY] for other in ahead) >= _FORESEEN_TASKS:
        return None
    future = Future(nodes, wall)
    for slot in (slot for node in nodes for slot in node.slots.values()):
        end = _end_of_all(plan, slot) if slot.job in capped else runtime_estimates.known_end(slot, wall)
        if slot.record.allocation.preemptible and not job.groups.next.request.preemptible:
            end = wall
        if end is not None:
            future.expect(slot, end)
    line = deque([*(other for other in ahead for _ in range(other.tasks.counts[Phase.READY])), job])
    passed: list[LiveJob] = []
    backfill_ends_at = math.inf  # if it started at its begin time, before a job that still waits then
    while True:
        if future.is_too_late(job):  # so it passes nobody after all
            line.extendleft(reversed(passed))
            passed = []
        else:
            while future.is_too_late(line[0]):
                passed.append(line.popleft())
        each = line[0]
        if each is job and future.at < begin_at:
            future.wait_until(begin_at)
        elif chosen := future.places(each):
            if each is job:
                return future.at
            if backfill_ends_at <= future.at:
                return begin_at
            backfill_ends_at = math.inf
            future.start(line.popleft(), chosen, runtime_estimates.cautious_task_s(plan.cluster, each))
        elif future.at < begin_at < future.next_end_at:
            future.wait_until(begin_at)
            if plan.queue_of(each).record.policy is not QueuePolicy.FIFO and future.places(job):
                backfill_ends_at = begin_at + (job.groups.next.request.time_s or math.inf)
        elif not future.advance():
            return None


def _end_of_all(plan: Plan, slot: LiveSlot) -> float | None:
    """When the slot will have run its share of its job's waiting tasks."""
    end = runtime_estimates.known_end(slot, plan.now.wall)
    task_s = runtime_estimates.cautious_task_s(plan.cluster, slot.job)
    if end is None or task_s is None:
        return None
    rounds = slot.job.tasks.counts[Phase.READY] // len(slot.job.busy)
    return end + task_s * rounds

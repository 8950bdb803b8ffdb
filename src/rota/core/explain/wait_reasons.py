"""Why a job waits. These are the checks that placement makes, asked again of what the last pass left."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.explain import deadlocks, pool_reasons
from rota.core.fit import capacity, feasibility, limit_checks, node_filters, node_states, peers, windows
from rota.core.fit.holdings import Holdings
from rota.core.jobs import call_inputs, paired_tasks
from rota.core.scheduler import limit_turns, reservations
from rota.core.scheduler.loans import cpu_loans
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.scheduling_classes import SchedulingClass
from rota.core.state.totals import NOTHING
from rota.model import reasons
from rota.model.cluster.nodes import Allocation
from rota.model.jobs.job import After
from rota.model.jobs.tasks import Phase, TaskId
from rota.model.reasons import Reason

_SHOWN_HOLDERS = 3

# Answers that jobs with the same class and the same ancestors share. They are good until the next step.
Known = dict[tuple[SchedulingClass, tuple[int, ...]], Reason | None]


def first(cluster: Cluster, job: LiveJob, known: Known | None = None) -> Reason | None:
    """The main reason why the job's waiting tasks wait, or None if none does."""
    scheduling_class = job.scheduling_class
    if known is None or not scheduling_class or not _is_like_its_class(cluster, job, scheduling_class):
        return next(every(cluster, job), None)
    key = scheduling_class, job.record.ancestors
    if key not in known:
        known[key] = next(every(cluster, job), None)
    return known[key]


def every(cluster: Cluster, job: LiveJob) -> Iterator[Reason]:
    """Those of the job itself, and then those of each node, the nearest to having enough first."""
    record = job.record
    if not record.tasks.waiting and (job.busy or not record.open):
        return
    counts = job.tasks.counts
    if record.held:
        yield reasons.Held(record.held_because, record.held_for)
    if job.is_early and record.policy.begin_at:
        yield reasons.BeginTime(record.policy.begin_at)
    yield from map(reasons.Dependency, record.waits_for)
    if record.awaits_files and not record.waits_for and (counts[Phase.READY] or not job.pairing):
        other, trouble = job.files_trouble or (record.policy.after[0].job, "they are on their way")
        yield reasons.Dependency(After(other), trouble)

    if not record.tasks.waiting:
        yield reasons.NoCalls()
    elif not counts[Phase.READY]:
        if counts[Phase.BACKOFF]:
            yield reasons.Backoff(counts[Phase.BACKOFF])
        elif not counts[Phase.BLOCKED]:
            yield reasons.InLine()
    elif record.policy.max_running is not None and len(job.busy) >= record.policy.max_running:
        yield reasons.MaxRunning(record.policy.max_running)
    else:
        yield from _of_placement(cluster, job)
    if counts[Phase.BLOCKED] and job.graph:
        waiting = (key for key in job.graph.calls if job.tasks[key].phase is Phase.BLOCKED)
        if reason := _of_call(cluster, job, next(waiting, -1)):
            yield replace(reason, more_calls=counts[Phase.BLOCKED] - 1)
    if counts[Phase.BLOCKED] and job.pairing:
        of_first = paired_tasks.why_blocked(cluster, job, job.tasks.first_in(Phase.BLOCKED))
        yield replace(of_first, more_tasks=counts[Phase.BLOCKED] - 1)


def of_blocked(cluster: Cluster, job: LiveJob, position: int) -> Reason | None:
    return (
        paired_tasks.why_blocked(cluster, job, position) if job.pairing else _of_call(cluster, job, position)
    )


def _of_call(cluster: Cluster, job: LiveJob, position: int) -> reasons.AwaitsInput | None:
    call = job.graph.calls.get(position) if job.graph else None
    awaited = call and call_inputs.first_unmet(cluster, call)
    if not (call and awaited):
        return None
    return reasons.AwaitsInput(TaskId(call.job, position).as_call, awaited.as_call, call.unmet - 1)


def nodes_of(cluster: Cluster, job: LiveJob) -> list[LiveNode]:
    return [
        node
        for node in cluster.nodes.values()
        if node.connected and node_filters.belongs_to(node.record, job)
    ]


def on_node(cluster: Cluster, job: LiveJob, node: LiveNode) -> list[Reason]:
    """Empty if the job could start there now."""
    if obstacle := node_filters.obstacle(node, job, cluster.wall):
        return [obstacle]
    if lacks := _lacks(cluster, job, node):
        return lacks
    key = job.record.id
    group = job.groups.on(node.record.name)
    queues = cluster.group_of(group.queue)
    allocation = capacity.allocate(node, node.taken, group)
    if limits := _over_limits(cluster, job, capacity.for_limits(node, job, allocation)):
        return limits
    if capacity.is_shell_in_its_room(node, node.taken, allocation):
        return []
    claims = [hold for hold in queues.holds.get(node, ()) if hold.job.record.id in queues.claimants]
    holds = [
        hold for hold in reservations.holds_against(queues, job, node) or claims if hold.job.record.id != key
    ]
    if not holds:
        return []
    soonest = min(holds, key=lambda hold: hold.at or 0)
    return [reasons.Reserved(node.record.name, soonest.job.record.id, soonest.at)]


def _is_like_its_class(cluster: Cluster, job: LiveJob, scheduling_class: SchedulingClass) -> bool:
    """Placement has never looked at it, so nothing is said of it that is not said of those around it."""
    if not job.can_start or job.apart or job.reservation or scheduling_class.entries[0] is job.entry:
        return False
    return not any(limit_turns.rivals(Holdings(cluster), job)) and job.record.id not in cluster.awaited


def _lacks(cluster: Cluster, job: LiveJob, node: LiveNode) -> list[Reason]:
    group = job.groups.on(node.record.name)
    lacks = list[Reason](capacity.shortfalls(node, node.taken, group, job.expected_bytes))
    if not lacks or not cluster.waiting:
        return lacks
    # If it could borrow the CPUs, they are not what it waits for.
    here = [slot for slot in cpu_loans.lenders(cluster, job) if slot.node is node]
    spare_cpus = sum(len(cpu_loans.spare(slot)) for slot in here)
    taken = cpu_loans.with_loans(node, node.taken, here, spare_cpus)
    return [*capacity.shortfalls(node, taken, group, job.expected_bytes)] or lacks


def _of_placement(cluster: Cluster, job: LiveJob) -> Iterator[Reason]:
    has_claimed = job.record.id in cluster.group_of(job.record.policy.queue).claimants
    if has_claimed:
        yield _preempting(cluster, job) or reasons.Vacating()
    stuck = deadlocks.find(cluster, job, nodes_of(cluster, job)) if cluster.waiting else []
    yield from stuck
    said: set[Reason] = {replace(reason, waiter=None) for reason in stuck}
    limits = _of_limits(cluster, job)
    yield from sorted(limits - said, key=str)
    said |= set(map(_gist, limits))
    for name in job.groups.awaited_nodes():
        if name not in cluster.nodes or not cluster.nodes[name].connected:
            yield reasons.Unavailable(name, "is not connected, and calls are pinned to it")

    of_pools = pool_reasons.of(cluster, job)
    nodes = nodes_of(cluster, job)
    if not nodes:
        away = list(_away_on_purpose(cluster, job))
        yield from away
        yield from of_pools
        if not (away or of_pools):
            yield _no_node(cluster, job)
        return
    yield from (reason for reason in of_pools if reason.state not in ("full", "ready", "unfit"))
    large_enough = [node for node in nodes if feasibility.is_large_enough(node, job)]
    if not large_enough and (too_large := _too_large(job, nodes)):
        said.add(too_large)
        yield from _away_on_purpose(cluster, job)
        yield too_large
        nodes = []
    nodes = large_enough or nodes
    if large_enough and (too_few := _too_few(cluster, job, large_enough)):
        said.add(too_few)
        yield too_few
    nodes.sort(key=lambda node: -capacity.free_cpus(node, node.taken))
    for node in nodes:
        for reason in on_node(cluster, job, node):
            if said.isdisjoint((reason, _gist(reason))):
                said.add(_gist(reason))
                yield _with_holders(reason, node, job) if isinstance(reason, reasons.NoCapacity) else reason
    yield from (reason for reason in of_pools if reason.state in ("full", "unfit"))
    if not said and job.can_start and not has_claimed:  # so a job ahead of it has
        yield reasons.Vacating()


def _gist(reason: Reason) -> Reason:
    """A limit is named once, though what a task needs of it differs from node to node."""
    return replace(reason, needed=0) if isinstance(reason, reasons.OverLimit) else reason


def _away_on_purpose(cluster: Cluster, job: LiveJob) -> Iterator[Reason]:
    """Nodes that could run it, and that an admin has taken out of use and probably switched off."""
    for name, node in cluster.nodes.items():
        is_on_purpose = node.record.drain_reason or windows.is_under_way(node.record, cluster.wall)
        if is_on_purpose and not node.connected and feasibility.could_run(node.record, job):
            yield reasons.Unavailable(name, f"is not connected, and {node_states.state(cluster, node)[1]}")


def _preempting(cluster: Cluster, job: LiveJob) -> reasons.Preempting | None:
    stopping = (slot for slot in cluster.preemptible.values() if slot.batches and not slot.leader)
    jobs = [slot.record.job for slot in stopping if slot.record.preempted_for == job.record.id]
    return reasons.Preempting(len(jobs), tuple(sorted(set(jobs))[:_SHOWN_HOLDERS])) if jobs else None


def _too_few(cluster: Cluster, job: LiveJob, nodes: list[LiveNode]) -> reasons.TooFewNodes | None:
    needed = job.groups.next.request.node_count
    if needed == 1:
        return None
    free = peers.most_together(node for node in nodes if not on_node(cluster, job, node))
    usable = peers.most_together(node for node in nodes if feasibility.suits(node, job, cluster.wall))
    return reasons.TooFewNodes(needed, free, usable) if free < needed else None


def _too_large(job: LiveJob, nodes: list[LiveNode]) -> reasons.TooLarge | None:
    """None if other programs, which may end, are all that is in the way."""
    closest = []
    for node in nodes:
        found = capacity.shortfalls(LiveNode(node.record), NOTHING, job.groups.on(node.record.name))
        lacks = [lack for lack in found if not isinstance(lack, reasons.NotEmpty)]
        if not lacks:
            return None
        closest.append(lacks)
    [lack, *_] = min(closest, key=lambda lacks: (len(lacks), -lacks[0].free / (lacks[0].needed or 1)))
    return reasons.TooLarge(lack)


def _with_holders(lack: reasons.NoCapacity, node: LiveNode, job: LiveJob) -> reasons.NoCapacity:
    held = Counter[int]()
    for slot in node.slots.values():
        held[slot.record.job] += getattr(slot.counted, lack.resource)
    holders = [key for key, _ in (+held).most_common(_SHOWN_HOLDERS)]
    return lack if holders == [job.record.id] else replace(lack, holders=tuple(holders))


def _of_limits(cluster: Cluster, job: LiveJob) -> set[Reason]:
    if over := _over_limits(cluster, job, capacity.least_allocation(job.groups.next.request)):
        return set(over)
    found: set[Reason] = set()
    for (holder, queue), rival in limit_turns.rivals(Holdings(cluster), job):
        ahead = rival.job
        is_own = ahead.user is job.user
        may_be_earlier = not is_own or (job.entry and ahead.entry and job.entry < ahead.entry)
        if may_be_earlier and all(on_node(cluster, job, node) for node in nodes_of(cluster, job)):
            continue
        if holder is job.user:
            found.add(reasons.BehindOwn(ahead.record.id))
        else:
            scope = f"queue {queue}" if queue else f"project {job.record.policy.project}"
            found.add(reasons.BehindOther(ahead.record.id, scope))
    return found


def _over_limits(cluster: Cluster, job: LiveJob, more: Allocation) -> list[Reason]:
    return [limit for _, limit in limit_checks.over_limits(Holdings(cluster), job, more)]


def _no_node(cluster: Cluster, job: LiveJob) -> reasons.NoNode:
    group = job.groups.next
    constraints = group.constraints
    has_others = not constraints.ssh_hosts and any(node.connected for node in cluster.nodes.values())
    return reasons.NoNode(
        ssh_hosts=constraints.ssh_hosts,
        chosen=bool(constraints.nodes or constraints.labels),
        queue=group.queue if has_others or len(cluster.queues) > 1 else None,
        queue_is_empty=has_others
        and all(group.queue not in node.record.queues for node in cluster.nodes.values()),
        cloud=constraints.cloud_options.needs_a_cloud,
    )

"""Why a job waits. These are the checks that placement makes, asked again of what the last pass left."""

from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.autoscaler import pools
from rota.core.autoscaler.cloud import refusals
from rota.core.fit import capacity, node_filters, user_limits
from rota.core.scheduler import cpu_borrowing, cpu_loans
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, SchedulingClass
from rota.core.state.totals import NOTHING
from rota.model import reasons
from rota.model.cluster.nodes import Node
from rota.model.jobs.job import After
from rota.model.jobs.tasks import Phase

Known = dict[tuple[SchedulingClass, tuple[int, ...]], reasons.Reason | None]  # good until the next step


def first(cluster: Cluster, job: LiveJob, known: Known | None = None) -> reasons.Reason | None:
    """The main reason why the job's waiting tasks wait, or None if none does."""
    if (
        known is None
        or not (scheduling_class := job.scheduling_class)
        or not _is_like_its_scheduling_class(cluster, job, scheduling_class)
    ):
        return next(every(cluster, job), None)
    if (key := (scheduling_class, job.record.ancestors)) not in known:
        known[key] = next(every(cluster, job), None)
    return known[key]


def _is_like_its_scheduling_class(cluster: Cluster, job: LiveJob, scheduling_class: SchedulingClass) -> bool:
    """Placement has never looked at it, so nothing is said of it that is not said of those around it."""
    is_behind = (
        job.can_start
        and not job.apart
        and not job.reservation
        and scheduling_class.tickets[0] is not job.ticket
    )
    is_at_limit = job.user in cluster.queues[job.record.policy.queue].at_limit
    return is_behind and not is_at_limit and job.record.id not in cluster.awaited


def every(cluster: Cluster, job: LiveJob) -> Iterator[reasons.Reason]:
    """Those of the job itself, and then those of each node, the nearest to having room first."""
    record, counts = job.record, job.tasks.counts
    if not record.tasks.waiting and (job.busy or not record.open):
        return
    if record.held:
        yield reasons.Held(record.held_because, record.held_for)
    yield from map(reasons.Dependency, record.waits_for)
    if record.awaits_files and not record.waits_for:
        other, trouble = job.files_trouble or (record.policy.after[0].job, "they are on their way")
        yield reasons.Dependency(After(other), trouble)
    if not record.tasks.waiting:
        yield reasons.NoCalls()
    elif not counts[Phase.READY]:
        yield reasons.Backoff(counts[Phase.BACKOFF]) if counts[Phase.BACKOFF] else reasons.InLine()
    elif record.policy.max_running is not None and len(job.busy) >= record.policy.max_running:
        yield reasons.MaxRunning(record.policy.max_running)
    else:
        yield from _of_placement(cluster, job)


def nodes_of(cluster: Cluster, job: LiveJob) -> list[LiveNode]:
    record = job.record
    return [
        node
        for node in cluster.nodes.values()
        if node.connected and node_filters.belongs(node.record, record.id, record.owner, record.policy)
    ]


def on_node(cluster: Cluster, job: LiveJob, node: LiveNode) -> list[reasons.Reason]:
    """Empty if the job could start there now."""
    policy, queue = job.record.policy, cluster.queues[job.record.policy.queue]
    if obstacle := node_filters.obstacle(node, job, cluster.wall):
        return [obstacle]
    if short := list[reasons.Reason](capacity.shortfalls(node, node.taken, policy, job.expected_bytes)):
        if not cluster.waiting:
            return short
        # If it could borrow the CPUs, they are not what it waits for.
        here = [slot for slot in cpu_loans.lenders(cluster, job) if slot.node is node]
        taken = cpu_loans.with_loans(node, node.taken, here, sum(len(cpu_loans.spare(slot)) for slot in here))
        return [*capacity.shortfalls(node, taken, policy, job.expected_bytes)] or short
    held, allocation = job.user.held.get(policy.queue, NOTHING), capacity.allocate(node, node.taken, policy)
    if over := list[reasons.Reason](
        user_limits.over_limits(job.user, queue.record, held, job.record.id, allocation)
    ):
        return over
    holds = sorted(
        (hold for hold in queue.holds.get(node, ()) if hold.job.record.id != job.record.id),
        key=lambda h: h.at or 0,
    )
    return [reasons.Reserved(node.record.name, hold.job.record.id, hold.at) for hold in holds[:1]]


def _of_pools(cluster: Cluster, job: LiveJob) -> list[reasons.Scaling]:
    record, policy, found, named = job.record, job.record.policy, [], job.record.policy.constraints.pool
    if named and (named not in cluster.pools or cluster.pools[named].record.removed):
        return [reasons.Scaling(named, "removed", "has been removed; `rota alter --any-node` frees the job")]
    for pool in pools.scaled(cluster) if job.can_start else ():
        if pool.record.spec.cloud:
            unfit = refusals.unfit(cluster, pool, job, cluster.wall)
            if unfit and (unfit == pools.NOT_FOR_IT or named not in (None, pool.record.spec.name)):
                continue
        elif node_filters.belongs(
            node := pools.imagine(cluster, pool, cluster.wall), record.id, record.owner, policy
        ):
            unfit = _unfit(node, job, cluster.wall)
        else:
            continue
        state = pool.verdicts.get(job.sort) or pools.state(pool, cluster.wall)
        found.append(
            reasons.Scaling(
                pool.record.spec.name, *(("unfit", unfit) if unfit and not pool.trouble else state)
            )
        )
    found.sort(key=lambda reason: (reason.state == "unfit", reason.state != "starting"))
    for name, pool in cluster.pools.items():
        if pool.record.spec.is_standing and named in (None, name) and pool.record.spec.queue == policy.queue:
            if pool.trouble:
                found.append(reasons.Scaling(name, *pools.state(pool, cluster.wall)))
        elif name == named and not found and job.can_start:
            found.append(reasons.Scaling(name, "unfit", "is for another queue, other labels or another user"))
    return found


def _unfit(node: Node, job: LiveJob, wall: float) -> str | None:
    named = replace(node, name="each")
    if short := next(capacity.shortfalls(LiveNode(named), NOTHING, job.record.policy), None):
        return f"starts machines that are too small: the job {short}. {pools.LEARNT}"
    why = node_filters.unfit(node, job.record.policy) or node_filters.ends_too_soon(node, job, wall)
    return why and f"starts machines of which each {why}"


def _of_placement(cluster: Cluster, job: LiveJob) -> Iterator[reasons.Reason]:
    record, policy, queue = job.record, job.record.policy, cluster.queues[job.record.policy.queue]
    if record.id in queue.claimants:
        yield reasons.Vacating()
    stuck = list(cpu_borrowing.stuck(cluster, job, nodes_of(cluster, job))) if cluster.waiting else []
    yield from stuck
    held, least = job.user.held.get(policy.queue, NOTHING), user_limits.least_allocation(policy.request)
    said = set[reasons.Reason](user_limits.over_limits(job.user, queue.record, held, record.id, least))
    first, gpus_only = queue.at_limit.get(job.user, (job, False))
    if not said and first is not job and (policy.request.wants_gpus or not gpus_only):
        is_earlier = job.ticket is not None and first.ticket is not None and job.ticket < first.ticket
        if not is_earlier or not any(on_node(cluster, job, node) for node in nodes_of(cluster, job)):
            said.add(reasons.BehindOwn(first.record.id))
    told = {replace(reason, waiter=None) for reason in stuck}
    yield from sorted(said - told, key=str)
    said |= told
    for name in job.tasks.pins.awaited() if job.tasks.pins else ():
        if name not in cluster.nodes or not cluster.nodes[name].connected:
            yield reasons.Unavailable(name, "is not connected, and calls are pinned to it")
    scaling, nodes = _of_pools(cluster, job), nodes_of(cluster, job)
    pressing = [reason for reason in scaling if not nodes or reason.state not in ("full", "ready", "unfit")]
    yield from pressing
    if not nodes and scaling:
        return
    if not nodes:
        elsewhere = not policy.constraints.ssh_hosts and any(
            node.connected for node in cluster.nodes.values()
        )
        is_empty = elsewhere and all(node.record.queue != policy.queue for node in cluster.nodes.values())
        chosen = bool(policy.constraints.nodes or policy.constraints.labels)
        queue_name = policy.queue if elsewhere or len(cluster.queues) > 1 else None
        yield reasons.NoNode(
            policy.constraints.ssh_hosts,
            chosen,
            queue_name,
            is_empty,
            policy.constraints.cloud_options.needs_a_cloud,
        )
        return
    nodes = [node for node in nodes if capacity.fits(node, NOTHING, policy)] or nodes
    nodes.sort(key=lambda node: -capacity.free_cpus(node, node.taken))
    for node in nodes:
        for reason in on_node(cluster, job, node):
            if reason not in said:
                said.add(reason)
                yield reason
    yield from (reason for reason in scaling if reason.state in ("full", "unfit"))
    if not said and job.can_start and record.id not in queue.claimants:
        yield reasons.Vacating()

"""What would start a waiting job sooner. Each change is tried against the checks that placement makes."""

import heapq
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.explain import wait_reasons
from rota.core.fit import capacity, node_filters
from rota.core.jobs import admission
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.errors import RotaError
from rota.model import reasons
from rota.model.jobs.job import JobPolicy
from rota.model.units import format_duration, format_size


def of(plan: Plan, job: LiveJob, found: list[reasons.Reason], ahead: list[LiveJob]) -> Iterator[str]:
    record, policy = job.record, job.record.policy
    alter = f"`rota alter {record.id}"
    for reason in found:
        match reason:
            case reasons.Held():
                yield f"`rota release {record.id}` lets it go on"
            case reasons.Dependency(after):
                yield f"`rota why {after.job}` explains the job that it waits for"
            case reasons.BehindOwn(other):
                priority = plan.cluster.jobs[other].record.policy.priority + 1
                yield f"{alter} --priority {priority}` puts it before job {other}"
            case reasons.MaxRunning(limit):
                yield f"{alter} --max-running {2 * limit}` lets more tasks run at once"
            case reasons.NoCapacity() | reasons.NoGpus() | reasons.NotEmpty() | reasons.OverLimit() if (
                reason.waiter
            ):
                yield f"ask for less with {alter}`, or run job {reason.waiter} with less, or with fewer tasks at once"
            case reasons.OverLimit(what, limit, _, needed) if needed > limit:
                less = (
                    "--no-exclusive"
                    if policy.constraints.exclusive and what == "cpus"
                    else f"--{what} {limit}"
                )
                yield (
                    f"{alter} {less}` fits it under the limit"
                    if limit
                    else "only an admin can raise the limit"
                )
            case reasons.OverLimit():
                yield f"ending another job of {record.owner}'s makes room under the limit, which an admin can raise"
            case reasons.Reserved(node, other, at) if at and (gap_s := _round_down(at - plan.now.wall)):
                yield f"{alter} --time {format_duration(gap_s)}` fits it on {node} before job {other} starts"
    if not job.can_start or any(
        isinstance(reason, reasons.OverLimit | reasons.BehindOwn) for reason in found
    ):
        return
    for options, changed in _alternatives(plan, job):
        if node_name := _starts_now(plan.cluster, job, changed):
            yield f"{alter} {options}` fits the room that is free on {node_name}"
    own = [
        other.record.policy for other in ahead if other.user is job.user and not other.record.policy.urgent
    ]
    if own:
        priority = max(other.priority for other in own) + 1
        yield f"{alter} --priority {priority}` puts it before {record.owner}'s other jobs"
    elif ahead and not policy.urgent:
        yield f"an admin can put it first with {alter} --urgent`"


def _alternatives(plan: Plan, job: LiveJob) -> Iterator[tuple[str, JobPolicy]]:
    policy = admission.as_asked(job.record.policy)
    request, constraints = policy.request, policy.constraints
    unreserved = [
        node for node in plan.nodes if all(hold.job is job for hold in plan.queue.holds.get(node, ()))
    ]
    for node in heapq.nlargest(
        1, (n for n in unreserved if not node_filters.obstacle(n, job, plan.now.wall)), key=plan.free_cpus
    ):
        options, less = list[str](), request
        for short in capacity.shortfalls(node, node.taken, job.record.policy):
            if isinstance(short, reasons.NoCapacity) and short.resource == "cpus" and short.free > 0:
                options, less = [*options, f"--cpus {short.free}"], replace(less, cpus=short.free)
            elif isinstance(short, reasons.NoCapacity) and short.free >= 1 << 20:
                unit = 1 << (30 if short.free >= 8 << 30 else 20)
                size = short.free // unit * unit
                shown = format_size(size) if size % (1 << 30) == 0 and size < 1 << 40 else f"{size >> 20}M"
                options, less = [*options, f"--mem {shown}"], replace(less, memory_bytes=size)
            elif isinstance(short, reasons.NoGpus) and short.free and short.needed:
                options, less = [*options, f"--gpus {short.free:g}"], replace(less, gpus=short.free)
        if options:
            yield " ".join(options), replace(policy, request=less)
    if constraints.exclusive:
        yield "--no-exclusive", replace(policy, constraints=replace(constraints, exclusive=False))
    # A job that asked for a pool of its own was sent away from this machine on purpose.
    pool = plan.cluster.pools.get(constraints.pool or "")
    if (constraints.nodes or constraints.labels or constraints.pool) and not (
        pool and pool.record.spec.on_request
    ):
        yield "--any-node", replace(policy, constraints=replace(constraints, nodes=(), labels=(), pool=None))
    for name in () if constraints.ssh_hosts else plan.cluster.queues.keys() - {policy.queue}:
        yield f"--queue {name}", replace(policy, queue=name)


def _starts_now(cluster: Cluster, job: LiveJob, policy: JobPolicy) -> str | None:
    """The node where the job would find room that nobody ahead of it is owed."""
    try:
        if policy.queue != job.record.policy.queue:
            admission.check_open(cluster, job.record.owner, policy.queue)
        policy = admission.complete(cluster, job.record.owner, policy)
    except RotaError:
        return None
    changed = LiveJob(replace(job.record, policy=policy), job.tasks, job.user, refused_by=job.refused_by)
    for node in wait_reasons.nodes_of(cluster, changed):
        if not wait_reasons.on_node(cluster, changed, node):
            return node.record.name
    return None


def _round_down(gap_s: float) -> int:
    """To a time that is easy to type, and still fits when it has been typed."""
    gap_s -= max(gap_s / 20, 5)
    unit_s = next((unit for unit in (3_600, 60) if gap_s >= 2 * unit), 1)
    return max(int(gap_s // unit_s * unit_s), 0)

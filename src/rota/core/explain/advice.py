"""What would start a waiting job sooner. Each change is tried against the checks that placement makes."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.explain import wait_reasons
from rota.core.fit import capacity, feasibility, node_filters, peers, windows
from rota.core.jobs import admission
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.scheduling_classes import Rank
from rota.errors import RotaError
from rota.model import reasons
from rota.model.jobs.job import JobPolicy, Resources
from rota.model.text import listed
from rota.model.units import format_duration, format_size

_MIB = 1 << 20
_GIB = 1 << 30


def of(plan: Plan, job: LiveJob, found: list[reasons.Reason], ahead: list[LiveJob]) -> Iterator[str]:
    # The place in line is not what such a job lacks.
    needs_more_than_a_turn = any(
        isinstance(reason, reasons.TooLarge) or _is_of_space(reason) for reason in found
    )
    for reason in found:
        is_needless = needs_more_than_a_turn and isinstance(reason, reasons.BehindOwn)
        if not is_needless and (advice := _against(plan, job, reason)):
            yield advice
    if not job.can_start or any(isinstance(reason, reasons.OfLimits) for reason in found):
        return
    for options, changed in _alternatives(plan, job):
        if node := _starts_now(plan.cluster, job, changed):
            yield f"{_alter(job, options)} fits what is free on {node}"
    is_kept_off = all(isinstance(reason, reasons.Unavailable) for reason in found)
    if needs_more_than_a_turn or (found and is_kept_off):
        return
    own = [
        other.record.policy
        for other in ahead
        if other.user is job.user
        and not other.record.policy.urgent
        and plan.queue_of(other).record.priority == plan.queue_of(job).record.priority
    ]
    if own:
        priority = max(other.priority for other in own) + 1
        yield f"{_alter(job, f'--priority {priority}')} puts it before {job.record.owner}'s other jobs"
    elif ahead and not job.record.policy.urgent:
        yield f"an admin can put it first with {_alter(job, '--urgent')}"
    if not ahead and (other := _own_job_in_the_way(plan, job)):
        key = other.record.id
        yield (
            f"`rota requeue {key}` stops the running tasks of its owner's job {key}, which start again later; "
            "those of a job with --preemptible give way by themselves"
        )


def _own_job_in_the_way(plan: Plan, job: LiveJob) -> LiveJob | None:
    """The one that holds most where this could run, of those that it outranks."""
    if job.record.id in plan.group.claimants:
        return None
    rank = Rank.of(job.record.policy)
    held = Counter[LiveJob]()
    for node in plan.nodes:
        if feasibility.suits(node, job, plan.now.wall):
            for slot in node.slots.values():
                if slot.batches and slot.job.user is job.user and rank < Rank.of(slot.job.record.policy):
                    held[slot.job] += slot.counted.cpus
    return max(held, key=held.__getitem__, default=None)


def _is_of_space(reason: reasons.Reason) -> bool:
    return isinstance(reason, reasons.NoCapacity) and reason.resource != "cpus"


def _alter(job: LiveJob, options: str) -> str:
    return f"`rota alter {job.record.id} {options}`"


def _against(plan: Plan, job: LiveJob, reason: reasons.Reason) -> str | None:
    key = job.record.id
    match reason:
        case reasons.Held():
            return f"`rota release {key}` lets it go on"
        case reasons.Dependency(after):
            return f"`rota why {after.name}` explains the {'job' if after.task is None else 'task'} that it waits for"
        case reasons.AwaitsTask(files=None):
            return f"`rota why {reason.awaited}` explains that task"
        case reasons.NoCalls():
            return "if its program has gone, it ends after `client_timeout`, or once another has attached and left"
        case reasons.BeginTime():
            return f"{_alter(job, '--begin now')} ends that wait"
        case reasons.AwaitsInput():
            return f"`rota why {reason.input}` explains that input"
        case reasons.BehindOwn(other):
            priority = plan.cluster.jobs[other].record.policy.priority + 1
            return f"{_alter(job, f'--priority {priority}')} puts it before job {other}"
        case reasons.BehindOther(other):
            return f"`rota why {other}` explains that job"
        case reasons.TooLarge(lack):
            option = _as_much_as_is_free(lack)
            less = f"{_alter(job, option)} asks for what {lack.node} has; or " if option else ""
            return f"{less}a larger node must join, and `rota nodes` shows whether one is away or has been reduced"
        case reasons.MaxRunning(limit):
            return f"{_alter(job, f'--max-running {2 * limit}')} lets more tasks run at once"
        case reasons.NoCapacity() | reasons.NoGpus() | reasons.NotEmpty() | reasons.OverLimit() if (
            reason.waiter
        ):
            return (
                f"ask for less with `rota alter {key}`, "
                f"or run job {reason.waiter} with less, or with fewer tasks at once"
            )
        case reasons.OverLimit() if reason.needed <= reason.limit:
            return f"ending another job {_under(reason)} frees capacity under the limit, which an admin can raise"
        case reasons.OverLimit(limit=0):
            return "only an admin can raise the limit"
        case reasons.OverLimit() if job.groups.next.request.node_count > 1:
            return f"{_alter(job, '--preemptible')} lets it use idle nodes beyond the limit"
        case reasons.OverLimit() if job.groups.next.constraints.exclusive:
            return f"{_alter(job, '--no-exclusive')} fits it under the limit"
        case reasons.OverLimit("memory_bytes", limit):
            return f"{_alter(job, f'--mem {max(limit // _MIB, 1)}M')} fits it under the limit"
        case reasons.OverLimit(what, limit):
            return f"{_alter(job, f'--{what} {limit}')} fits it under the limit"
        case reasons.Reserved(node, other, free_at) if free_at and job.groups.next.request.node_count == 1:
            if gap_s := _round_down(free_at - plan.now.wall):
                return f"{_alter(job, f'--time {format_duration(gap_s)}')} fits it on {node} before job {other} starts"
    return None


def _under(limit: reasons.OverLimit) -> str:
    if limit.user:
        return f"of {limit.user}'s"
    return f"of project {limit.project}" if limit.project else f"in queue {limit.queue}"


def _alternatives(plan: Plan, job: LiveJob) -> Iterator[tuple[str, JobPolicy]]:
    """Options of `rota alter`, and the policy that each would give."""
    policy = admission.as_asked(job.record.policy)
    constraints = policy.constraints
    if node := _emptiest(plan, job):
        options, request = _shrunk_to_fit(node, job, policy.request)
        if options:
            yield " ".join(options), replace(policy, request=request)
    if gap_s := _round_down(_until_window_s(plan, job)):
        yield (
            f"--time {format_duration(gap_s)}",
            replace(policy, request=replace(policy.request, time_s=gap_s)),
        )
    if constraints.exclusive:
        yield "--no-exclusive", replace(policy, constraints=replace(constraints, exclusive=False))
    # A job that asked for a pool of its own was sent away from this machine on purpose.
    pool = plan.cluster.pools.get(constraints.pool or "")
    was_sent_away = pool and pool.record.spec.on_request
    if (constraints.nodes or constraints.labels or constraints.pool) and not was_sent_away:
        yield "--any-node", replace(policy, constraints=replace(constraints, nodes=(), labels=(), pool=None))
    if not constraints.ssh_hosts:
        for name in sorted(plan.cluster.queues.keys() - {policy.queue}):
            yield f"--queue {name}", replace(policy, queue=name)


def _until_window_s(plan: Plan, job: LiveJob) -> float:
    """The most that is left on a node whose maintenance is in the job's way."""
    wall = plan.now.wall
    found = (windows.in_the_way(node, job, wall) for node in wait_reasons.nodes_of(plan.cluster, job))
    return max((window.starts_at - wall for window in found if window), default=0)


def _emptiest(plan: Plan, job: LiveJob) -> LiveNode | None:
    """Of the nodes that it may use, and that are reserved for no other job."""
    usable = [
        node
        for node in plan.nodes
        if all(hold.job is job for hold in plan.group.holds.get(node, ()))
        and not node_filters.obstacle(node, job, plan.now.wall)
    ]
    return max(usable, key=plan.free_cpus, default=None)


def _shrunk_to_fit(node: LiveNode, job: LiveJob, request: Resources) -> tuple[list[str], Resources]:
    options = []
    for lack in capacity.shortfalls(node, node.taken, job.groups.on(node.record.name)):
        if isinstance(lack, reasons.NotEmpty) or not (option := _as_much_as_is_free(lack)):
            continue
        options.append(option)
        if isinstance(lack, reasons.NoGpus):
            request = replace(request, gpus=lack.free)
        elif lack.resource == "cpus":
            request = replace(request, cpus=lack.free)
        else:
            request = replace(request, **{lack.resource: _typeable(lack.free)})
    return options, request


def _as_much_as_is_free(lack: reasons.NoCapacity | reasons.NoGpus) -> str | None:
    match lack:
        case reasons.NoCapacity("cpus") if lack.free > 0:
            return f"--cpus {lack.free}"
        case reasons.NoCapacity("memory_bytes" | "disk_bytes") if lack.free >= _MIB:
            flag = "--mem" if lack.resource == "memory_bytes" else "--disk"
            size = _typeable(lack.free)
            is_exact = size % _GIB == 0 and size < 1024 * _GIB  # as `format_size` writes it
            return f"{flag} {format_size(size)}" if is_exact else f"{flag} {size // _MIB}M"
        case reasons.NoGpus() if lack.free and lack.needed:
            return f"--gpus {lack.free:g}"
    return None


def _typeable(size_bytes: int) -> int:
    unit = _GIB if size_bytes >= 8 * _GIB else _MIB
    return size_bytes // unit * unit


def _starts_now(cluster: Cluster, job: LiveJob, policy: JobPolicy) -> str | None:
    """The nodes where the job, so altered, would find capacity that nobody ahead of it is owed."""
    try:
        if policy.queue != job.record.policy.queue:
            admission.check_open(cluster, job.record.owner, policy.queue)
        policy = admission.complete(cluster, job.record.owner, policy)
    except RotaError:
        return None
    altered = LiveJob(replace(job.record, policy=policy), job.tasks, job.user, refused_by=job.refused_by)
    altered.groups = job.groups.imagine(policy)
    count = policy.request.node_count
    nodes = wait_reasons.nodes_of(cluster, altered)
    free = (node for node in nodes if not wait_reasons.on_node(cluster, altered, node))
    for group in peers.groups(free, least=count):
        return listed([node.record.name for node in group[:count]])
    return None


def _round_down(gap_s: float) -> int:
    """To a time that is easy to type, and still fits when it has been typed."""
    gap_s -= max(gap_s / 20, 5)
    unit_s = next((unit for unit in (3_600, 60) if gap_s >= 2 * unit), 1)
    return max(int(gap_s // unit_s * unit_s), 0)

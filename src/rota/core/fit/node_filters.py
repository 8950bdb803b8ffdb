"""Whether a node could run a job at all, and whether it takes work just now. Each answer is a reason."""

from rota.core.autoscaler.cloud import instance_types
from rota.core.scheduler import runtime_estimates
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.model.cluster.nodes import Drain, Node
from rota.model.jobs.job import JobPolicy
from rota.model.jobs.node_setup import ALL_CPUS
from rota.model.reasons import NoNode, Unavailable
from rota.model.units import format_duration, format_size
from rota.model.version import PREVIOUS_VERSION, VERSION

_NOT_ITS_NODE = NoNode()


def obstacle(
    node: LiveNode, job: LiveJob, wall: float, *, staying: bool = False
) -> NoNode | Unavailable | None:
    """What keeps the job off the node, however much room there is. `staying` is for a slot that it has."""
    record, policy, name = job.record, job.record.policy, node.record.name
    if not node.connected or not belongs(node.record, record.id, record.owner, policy):
        return _NOT_ITS_NODE
    if node.looking and not node.looking.isdisjoint(policy.constraints.origin.keys[:1]):
        return Unavailable(name, "is looking whether it has the submit directory")
    rests = resting(node, record.owner)
    why = job.refused_by.get(name) or unfit(node.record, policy) or (rests and rests[1])
    why = why or ends_too_soon(node.record, job, wall)
    why = why or _of_this_job(node, job, staying=staying)
    return Unavailable(name, why) if why else None


def _of_this_job(node: LiveNode, job: LiveJob, *, staying: bool) -> str | None:
    key, constraints, name = job.record.id, job.record.policy.constraints, node.record.name
    if is_kept_from(node, job):
        return f"is kept for job {node.kept_for}, which has its queue to itself"
    if node.kept_for == key and node.taken.jobs.keys() - {key} - _lending(node, job):
        return "is yet to finish other jobs' tasks"
    if job.tasks.pins and not job.tasks.has_ready(name):
        return "is not the node that its waiting calls are pinned to"
    if not (most := most_slots(job, node.record)):
        return (
            "has not been chosen by the job's client"
            if constraints.chosen
            else "is one that the job does not use"
        )
    if not staying and node.taken.jobs.get(key, 0) >= most:
        rule = "--per-host allows" if most == constraints.per_host else "the job may have there"
        return f"already runs the {most} that {rule}"
    if constraints.forked and not node.record.is_imagined and not job.is_set_up(name):
        return "is running the job's setup"
    return None


def is_kept_from(node: LiveNode, job: LiveJob) -> bool:
    """Not from one that a task there waits for, or that task would never leave."""
    return node.kept_for not in (None, job.record.id) and not _lending(node, job)


def _lending(node: LiveNode, job: LiveJob) -> set[int]:
    return {slot.record.job for slot in node.slots.values() if slot.lends_to(job)}


def most_slots(job: LiveJob, node: Node) -> int:
    policy = job.record.policy
    if not (job.uses or policy.constraints.cpus_on or policy.constraints.chosen):
        return policy.constraints.per_host or ALL_CPUS
    if (use := job.uses.get(node.name)) and use.paused:
        return 0
    return min(policy.constraints.per_host or ALL_CPUS, cpus_on(job, node) // policy.request.cpus)


def cpus_on(job: LiveJob, node: Node) -> int:
    """How many of the node's CPUs the job may use. A machine that a pool could start has no name to go by."""
    constraints, use = job.record.policy.constraints, job.uses.get(node.name)
    if use and use.cpus is not None:
        cpus = use.cpus
    elif constraints.cpus_on:
        cpus = next((cpus for pattern, cpus in constraints.cpus_on if node.matches(pattern)), 0)
    else:
        cpus = 0 if constraints.chosen and not node.is_imagined else ALL_CPUS
    return cpus if cpus >= 0 else max(node.cpus + cpus, 0)


def belongs(node: Node, job: int | None, owner: str, policy: JobPolicy) -> bool:
    """Whether the node is one of those that the job may use and has asked for."""
    constraints, grant = policy.constraints, node.grant
    if (
        node.queue != policy.queue
        or grant.owner not in (None, owner)
        or grant.job != (job if constraints.ssh_hosts else None)
    ):
        return False
    shape, on_request = (node.lease.shape, node.lease.on_request) if node.lease else (None, False)
    if constraints.pool != grant.pool and (
        constraints.pool or (on_request and grant.pool not in constraints.cloud_options.clouds)
    ):
        return False
    if (
        not instance_types.serves(shape, grant.pool or "", policy)
        if shape
        else constraints.cloud_options.needs_a_cloud
    ):
        return False
    if constraints.nodes and not any(map(node.matches, constraints.nodes)):
        return False
    if constraints.avoided and any(map(node.matches, constraints.avoided)):
        return False
    wanted = (label.partition("=") for label in constraints.labels)
    return all(key in node.labels and value in ("", node.labels[key]) for key, _, value in wanted)


def unfit(node: Node, policy: JobPolicy) -> str | None:
    """Why the job's files cannot be on this node."""
    constraints, info = policy.constraints, node.info
    if constraints.in_place(info.site):
        return None
    may_have = constraints.origin.seen_from(info.site) or (
        node.is_imagined
        and not (node.lease and node.lease.shape)
        and constraints.origin.is_unknown_to(info.site)
    )
    if constraints.snapshot_bytes is None:
        return None if may_have else "does not have the submit directory, and the job has no snapshot"
    if constraints.needs_directory and not may_have:
        return "does not have the submit directory, whose data the snapshot leaves there"
    if info.max_transfer_bytes is not None and constraints.snapshot_bytes > info.max_transfer_bytes:
        size, most = format_size(constraints.snapshot_bytes), format_size(info.max_transfer_bytes)
        return f"takes at most {most} of files, and the snapshot has {size}"
    if constraints.keeps_files and not info.keeps_files:
        return "does not let jobs keep files"
    return None


def ends_too_soon(node: Node, job: LiveJob, wall: float) -> str | None:
    if not node.lease or node.lease.ends_at is None:
        return None
    wall = node.lease.starts_at if node.is_imagined else wall
    # A guess counts for at most half a machine's life, or a wrong one could keep the job off every machine.
    left_s, half_s = node.lease.ends_at - wall, (node.lease.ends_at - node.lease.starts_at) / 2
    needed_s = job.record.policy.request.time_s or min(runtime_estimates.guess_s(job) or 0, half_s)
    if needed_s < left_s:
        return None
    return f"ends in {format_duration(max(left_s, 0))}, and a task may take {format_duration(needed_s)}"


def state(cluster: Cluster, node: LiveNode) -> tuple[str, str | None]:
    """With the reason, if it is connected and takes no tasks."""
    word, message = resting(node) or ("up", None)
    if not node.connected:
        word = "silent" if node.record.name in cluster.silent_until else "lost"
    return word, message


def resting(node: LiveNode, owner: str | None = None) -> tuple[str, str] | None:
    """The state and the reason of a connected node that takes no new tasks: of this owner, or of someone."""
    if node.record.drain is not Drain.NO:
        return "draining" if node.slots else "drained", "is drained until `rota nodes resume`"
    if node.record.lease and node.record.lease.retiring:
        return "draining", "is being given back to its pool"
    if node.awaits_upgrade:
        how = (
            "its pool sees to that"
            if node.record.grant.pool
            else "restart its agent with that, and its tasks run on"
        )
        return (
            "draining" if node.slots else "drained",
            f"is waiting for its upgrade from rota {PREVIOUS_VERSION} to {VERSION}; {how}",
        )
    if owner in node.broke:
        return "up", f"costs money, and {owner}'s budget for this month is spent"
    if node.status and node.status.trouble:
        return "benched", f"is benched: {node.status.trouble}"
    if (quarantine := node.quarantine) and (owner is None or quarantine.owner in (None, owner)):
        if quarantine.certain:
            return "benched", f"is benched: {quarantine.why}"
        return "up", f"pauses until another node shows whose fault it is that {quarantine.why}"
    status, tolerance = node.status, node.record.info.tolerance
    if status and tolerance.max_load is not None and status.load > tolerance.max_load:
        return (
            "busy",
            f"is busy: other programs use {status.load:.1f} CPUs, and the limit is {tolerance.max_load:g}",
        )
    if status and status.free_memory_bytes < (least := tolerance.min_free_memory_bytes or 0):
        return (
            "busy",
            f"is busy: {format_size(status.free_memory_bytes)} of memory is free, not {format_size(least)}",
        )
    return None

"""Whether a node could run a job at all, and whether it takes work just now. Each answer is a reason."""

from rota.core.autoscaler.cloud import instance_types
from rota.core.scheduler import runtime_estimates
from rota.core.state.cluster import Cluster, LiveJob, LiveNode
from rota.model.cluster.nodes import Drain, Node
from rota.model.jobs.job import Terms
from rota.model.jobs.node_setup import ALL_CPUS
from rota.model.reasons import NoNode, Unavailable
from rota.model.units import format_duration, format_size
from rota.model.version import PREVIOUS_VERSION, VERSION

_NOT_ITS_NODE = NoNode()


def obstacle(
    node: LiveNode, job: LiveJob, wall: float, *, staying: bool = False
) -> NoNode | Unavailable | None:
    """What keeps the job off the node, however much room there is. `staying` is for a slot that it has."""
    record, terms, name = job.record, job.record.terms, node.record.name
    if not node.connected or not belongs(node.record, record.id, record.owner, terms):
        return _NOT_ITS_NODE
    if node.looking and not node.looking.isdisjoint(terms.where.origin.keys[:1]):
        return Unavailable(name, "is looking whether it has the submit directory")
    rests = resting(node, record.owner)
    why = job.refused_by.get(name) or unfit(node.record, terms) or (rests and rests[1])
    why = why or ends_too_soon(node.record, job, wall)
    why = why or _of_this_job(node, job, staying=staying)
    return Unavailable(name, why) if why else None


def _of_this_job(node: LiveNode, job: LiveJob, *, staying: bool) -> str | None:
    key, where, name = job.record.id, job.record.terms.where, node.record.name
    if is_kept_from(node, job):
        return f"is kept for job {node.kept_for}, which has its queue to itself"
    if node.kept_for == key and node.taken.jobs.keys() - {key} - _lending(node, job):
        return "is yet to finish other jobs' tasks"
    if job.tasks.pins and not job.tasks.has_ready(name):
        return "is not the node that its waiting calls are pinned to"
    if not (most := most_slots(job, node.record)):
        return (
            "has not been chosen by the job's client" if where.chosen else "is one that the job does not use"
        )
    if not staying and node.taken.jobs.get(key, 0) >= most:
        rule = "--per-host allows" if most == where.per_host else "the job may have there"
        return f"already runs the {most} that {rule}"
    if where.forked and not node.record.is_imagined and not job.is_set_up(name):
        return "is running the job's setup"
    return None


def is_kept_from(node: LiveNode, job: LiveJob) -> bool:
    """Not from one that a task there waits for, or that task would never leave."""
    return node.kept_for not in (None, job.record.id) and not _lending(node, job)


def _lending(node: LiveNode, job: LiveJob) -> set[int]:
    return {slot.record.job for slot in node.slots.values() if slot.lends_to(job)}


def most_slots(job: LiveJob, node: Node) -> int:
    terms = job.record.terms
    if not (job.uses or terms.where.cpus_on or terms.where.chosen):
        return terms.where.per_host or ALL_CPUS
    if (use := job.uses.get(node.name)) and use.paused:
        return 0
    return min(terms.where.per_host or ALL_CPUS, cpus_on(job, node) // terms.request.cpus)


def cpus_on(job: LiveJob, node: Node) -> int:
    """How many of the node's CPUs the job may use. A machine that a pool could start has no name to go by."""
    where, use = job.record.terms.where, job.uses.get(node.name)
    if use and use.cpus is not None:
        cpus = use.cpus
    elif where.cpus_on:
        cpus = next((cpus for pattern, cpus in where.cpus_on if node.matches(pattern)), 0)
    else:
        cpus = 0 if where.chosen and not node.is_imagined else ALL_CPUS
    return cpus if cpus >= 0 else max(node.cpus + cpus, 0)


def belongs(node: Node, job: int | None, owner: str, terms: Terms) -> bool:
    """Whether the node is one of those that the job may use and has asked for."""
    where, grant = terms.where, node.grant
    if (
        node.queue != terms.queue
        or grant.owner not in (None, owner)
        or grant.job != (job if where.farm else None)
    ):
        return False
    shape, on_request = (node.tenure.shape, node.tenure.on_request) if node.tenure else (None, False)
    if where.pool != grant.pool and (where.pool or (on_request and grant.pool not in where.wish.clouds)):
        return False
    if not instance_types.serves(shape, grant.pool or "", terms) if shape else where.wish.needs_a_cloud:
        return False
    if where.nodes and not any(map(node.matches, where.nodes)):
        return False
    if where.avoided and any(map(node.matches, where.avoided)):
        return False
    wanted = (label.partition("=") for label in where.labels)
    return all(key in node.labels and value in ("", node.labels[key]) for key, _, value in wanted)


def unfit(node: Node, terms: Terms) -> str | None:
    """Why the job's files cannot be on this node."""
    where, offer = terms.where, node.offer
    if where.in_place(offer.site):
        return None
    may_have = where.origin.seen_from(offer.site) or (
        node.is_imagined
        and not (node.tenure and node.tenure.shape)
        and where.origin.is_unknown_to(offer.site)
    )
    if where.snapshot_bytes is None:
        return None if may_have else "does not have the submit directory, and the job has no snapshot"
    if where.needs_directory and not may_have:
        return "does not have the submit directory, whose data the snapshot leaves there"
    if offer.max_transfer_bytes is not None and where.snapshot_bytes > offer.max_transfer_bytes:
        size, most = format_size(where.snapshot_bytes), format_size(offer.max_transfer_bytes)
        return f"takes at most {most} of files, and the snapshot has {size}"
    if where.keeps_files and not offer.keeps_files:
        return "does not let jobs keep files"
    return None


def ends_too_soon(node: Node, job: LiveJob, wall: float) -> str | None:
    if not node.tenure or node.tenure.ends_at is None:
        return None
    wall = node.tenure.starts_at if node.is_imagined else wall
    # A guess counts for at most half a machine's life, or a wrong one could keep the job off every machine.
    left_s, half_s = node.tenure.ends_at - wall, (node.tenure.ends_at - node.tenure.starts_at) / 2
    needed_s = job.record.terms.request.time_s or min(runtime_estimates.guess_s(job) or 0, half_s)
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
    if node.record.tenure and node.record.tenure.retiring:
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
    if (bench := node.bench) and (owner is None or bench.owner in (None, owner)):
        if bench.certain:
            return "benched", f"is benched: {bench.why}"
        return "up", f"pauses until another node shows whose fault it is that {bench.why}"
    status, tolerance = node.status, node.record.offer.tolerance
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

"""Whether a node could run a job at all, and whether it takes work just now. Each answer is a reason."""

from rota.core import forecasts
from rota.core.state import LiveJob, LiveNode
from rota.model.jobs import Terms
from rota.model.nodes import Drain, Node
from rota.model.reasons import NoNode, Unavailable
from rota.model.units import format_duration, format_size

_NOT_ITS_NODE = NoNode()


def obstacle(
    node: LiveNode, job: LiveJob, wall: float, *, staying: bool = False
) -> NoNode | Unavailable | None:
    """What keeps the job off the node, however much room there is. `staying` is for a slot that it has."""
    record, terms, name = job.record, job.record.terms, node.record.name
    if not node.connected or not belongs(node.record, record.id, record.owner, terms):
        return _NOT_ITS_NODE
    rests = resting(node, record.owner)
    why = job.refused_by.get(name) or unfit(node.record, terms) or (rests and rests[1])
    why = why or ends_too_soon(node.record, job, wall)
    most = terms.where.per_host
    if not why and most and not staying and node.taken.jobs.get(record.id, 0) >= most:
        why = f"already runs the {most} that --per-host allows"
    return Unavailable(name, why) if why else None


def belongs(node: Node, job: int | None, owner: str, terms: Terms) -> bool:
    """Whether the node is one of those that the job may use and has asked for."""
    where, grant = terms.where, node.grant
    if (
        node.queue != terms.queue
        or grant.owner not in (None, owner)
        or grant.job != (job if where.farm else None)
    ):
        return False
    if where.pool != grant.pool and (where.pool or (node.tenure and node.tenure.on_request)):
        return False
    if where.nodes and not any(map(node.matches, where.nodes)):
        return False
    wanted = (label.partition("=") for label in where.labels)
    return all(key in node.labels and value in ("", node.labels[key]) for key, _, value in wanted)


def unfit(node: Node, terms: Terms) -> str | None:
    """Why the job's files cannot be on this node."""
    where, offer = terms.where, node.offer
    if where.in_place(offer.site):
        return None
    if where.snapshot_bytes is None:
        return "does not have the submit directory, and the job has no snapshot"
    if offer.max_transfer_bytes is not None and where.snapshot_bytes > offer.max_transfer_bytes:
        size, most = format_size(where.snapshot_bytes), format_size(offer.max_transfer_bytes)
        return f"takes at most {most} of files, and the snapshot has {size}"
    if where.keeps_files and not offer.keeps_files:
        return "does not let jobs keep files"
    return None


def ends_too_soon(node: Node, job: LiveJob, wall: float) -> str | None:
    if not node.tenure or node.tenure.ends_at is None:
        return None
    # A guess counts for at most half a machine's life, or a wrong one could keep the job off every machine.
    left_s, half_s = node.tenure.ends_at - wall, (node.tenure.ends_at - node.tenure.starts_at) / 2
    needed_s = job.record.terms.request.time_s or min(forecasts.guess_s(job) or 0, half_s)
    if needed_s < left_s:
        return None
    return f"ends in {format_duration(max(left_s, 0))}, and a task may take {format_duration(needed_s)}"


def resting(node: LiveNode, owner: str | None = None) -> tuple[str, str] | None:
    """The state and the reason of a connected node that takes no new tasks: of this owner, or of someone."""
    if node.record.drain is not Drain.NO:
        return "draining" if node.slots else "drained", "is drained until `rota nodes resume`"
    if node.record.tenure and node.record.tenure.retiring:
        return "draining", "is being given back to its pool"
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

"""Granting slots: oldest job first, each on the node with the most free CPUs.

A job that does not fit is passed over. The check that decides this is also the one that explains it.
"""

import heapq
from collections.abc import Iterable

from rota.core import batching, suitability
from rota.core.state import Cluster, Lane, LiveJob, LiveNode, LiveSlot, Now
from rota.errors import RefusedError
from rota.model import reasons
from rota.model.events import SlotGranted
from rota.model.jobs import Request, Terms
from rota.model.nodes import Node, Slot
from rota.model.tasks import Phase


def candidates(cluster: Cluster, owner: str, terms: Terms) -> list[Node]:
    """The known nodes that a new job may use, connected or not."""
    nodes = (node.record for node in cluster.nodes.values())
    return (
        [] if terms.where.farm else [node for node in nodes if suitability.belongs(node, None, owner, terms)]
    )


def check_possible(cluster: Cluster, owner: str, terms: Terms) -> None:
    """Refuse a job that no known node could hold even when empty."""
    request, where, chosen = terms.request, terms.where, candidates(cluster, owner, terms)
    if not chosen:
        if (where.nodes or where.labels) and cluster.nodes and not where.farm:
            wanted = " and ".join(filter(None, [", ".join(where.nodes[:5]), *where.labels]))
            raise RefusedError(f"no node matches {wanted}", "`rota nodes` lists their names and labels")
        return
    nodes = [node for node in chosen if not suitability.unfit(node, terms)]
    if not nodes:
        raise RefusedError(f"no node can run the job: {chosen[0].name} {suitability.unfit(chosen[0], terms)}")
    wide = [node for node in nodes if node.cpus >= request.cpus]
    if not wide:
        node = max(nodes, key=lambda node: node.cpus)
        asked, most = reasons.amount("cpus", request.cpus), reasons.amount("cpus", node.cpus)
    else:
        node = max(wide, key=lambda node: node.memory_bytes)
        if request.memory_bytes is None or request.memory_bytes <= node.memory_bytes:
            return
        asked = reasons.amount("memory_bytes", request.memory_bytes)
        most = reasons.amount("memory_bytes", node.memory_bytes)
        if len(wide) < len(nodes):
            asked += f" with {reasons.amount('cpus', request.cpus)}"
    raise RefusedError(f"no node has {asked}: the largest, {node.name}, has {most}", "ask for less")


def line_up(cluster: Cluster, job: LiveJob) -> None:
    if job.can_start and not job.in_lane:
        terms = job.record.terms
        request, alone = terms.request, job.record.id if terms.where.farm or terms.where.per_host else 0
        lane = (terms.queue, job.record.owner, request.cpus, request.memory_bytes or 0, terms.where, alone)
        heapq.heappush(cluster.lanes.setdefault(lane, []), job.record.id)
        job.in_lane = cluster.replan = True


def place(cluster: Cluster, now: Now) -> None:
    lanes = {job.record.id: lane for lane in list(cluster.lanes) if (job := _head(cluster, lane))}
    heads = sorted(lanes)
    while heads:
        job = cluster.jobs[heapq.heappop(heads)]
        lane = lanes[job.record.id]
        while job.can_start and isinstance(node := choose_node(cluster, job), LiveNode):
            _grant(cluster, job, node, now)
        if job.can_start:
            _reclaim_warm_slots(cluster, job)
        elif following := _head(cluster, lane):
            lanes[following.record.id] = lane
            heapq.heappush(heads, following.record.id)
    cluster.replan = False


def choose_node(cluster: Cluster, job: LiveJob) -> LiveNode | reasons.Reason:
    """The node for the job's next slot, or the obstacle on the node that comes nearest."""
    terms = job.record.terms
    nearest: reasons.Reason | None = None
    for node in sorted(
        _connected(cluster.nodes.values(), job), key=lambda node: node.cpus_used - node.record.cpus
    ):
        obstacle = _unavailable(node, job) or _shortfall(node, terms.request, [])
        if obstacle is None:
            return node
        nearest = nearest or obstacle
    return nearest or reasons.NoNode(terms.where.farm, bool(terms.where.nodes or terms.where.labels))


def explain(cluster: Cluster, job: LiveJob) -> reasons.Reason | None:
    """Why the job's waiting tasks wait, or None if none does."""
    record, counts = job.record, job.tasks.counts
    if not record.tasks.waiting and (job.busy or not record.open):
        return None
    if record.held:
        return reasons.Held()
    if record.waits_for:
        return reasons.Dependency(record.waits_for[0])
    if not record.tasks.waiting:
        return reasons.NoCalls()
    if not counts[Phase.READY]:
        return reasons.Backoff(counts[Phase.BACKOFF]) if counts[Phase.BACKOFF] else reasons.InLine()
    if not job.can_start:
        return reasons.MaxRunning(record.terms.max_running or 0)
    choice = choose_node(cluster, job)
    assert not isinstance(choice, LiveNode), "a job that fits is placed before anyone can ask"
    return choice


def _connected(nodes: Iterable[LiveNode], job: LiveJob) -> list[LiveNode]:
    record = job.record
    return [
        n
        for n in nodes
        if n.connected and suitability.belongs(n.record, record.id, record.owner, record.terms)
    ]


def _unavailable(node: LiveNode, job: LiveJob) -> reasons.Unavailable | None:
    terms, resting = job.record.terms, suitability.resting(node)
    why = suitability.unfit(node.record, terms) or (resting and resting[1])
    if (
        not why
        and (most := terms.where.per_host)
        and sum(slot.job is job for slot in node.slots.values()) >= most
    ):
        why = f"already runs the {most} that --per-host allows"
    return reasons.Unavailable(node.record.name, why) if why else None


def _shortfall(node: LiveNode, request: Request, leaving: list[LiveSlot]) -> reasons.NoRoom | None:
    freed = [slot.job.record.terms.request for slot in leaving]
    cpus = node.record.cpus - node.cpus_used + sum(other.cpus for other in freed)
    if cpus < request.cpus:
        return reasons.NoRoom("cpus", request.cpus, cpus, node.record.name)
    memory = node.record.memory_bytes - node.memory_used_bytes + sum(r.memory_bytes or 0 for r in freed)
    if request.memory_bytes and memory < request.memory_bytes:
        return reasons.NoRoom("memory_bytes", request.memory_bytes, memory, node.record.name)
    return None


def _head(cluster: Cluster, lane: Lane) -> LiveJob | None:
    """The lane's first job that still wants a slot."""
    waiting = cluster.lanes[lane]
    while waiting:
        job = cluster.jobs.get(waiting[0])
        if job and job.can_start:
            return job
        heapq.heappop(waiting)
        if job:
            job.in_lane = False
    del cluster.lanes[lane]
    return None


def _grant(cluster: Cluster, job: LiveJob, node: LiveNode, now: Now) -> None:
    cluster.last_slot += 1
    slot = cluster.add_slot(Slot(cluster.last_slot, job.record.id, node.record.name, now.wall))
    cluster.touched_slots[slot.record.id] = slot
    cluster.events.append(SlotGranted(slot.record))
    batching.assign(cluster, slot, now)


def _reclaim_warm_slots(cluster: Cluster, job: LiveJob) -> None:
    """Release idle slots of other jobs, but only on a node where that makes room."""
    terms = job.record.terms
    warm: dict[LiveNode, list[LiveSlot]] = {}
    for slot in map(cluster.slots.__getitem__, cluster.warm_until):
        warm.setdefault(slot.node, []).append(slot)
    for node in (node for node in _connected(warm, job) if not _unavailable(node, job)):
        slots = warm[node]
        leaving = [slot for slot in node.slots.values() if slot.record.closing]
        for count in range(len(slots) + 1):
            if _shortfall(node, terms.request, leaving + slots[:count]) is None:
                for slot in slots[:count]:
                    batching.release(cluster, slot)
                return

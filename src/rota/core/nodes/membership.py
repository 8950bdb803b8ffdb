"""Nodes joining, being drained, falling silent, and being lost or removed.

A node whose link breaks is *silent*: it gets no new tasks, and keeps those that it has. If it stays so for long it is
*lost*, and so are they. Orders may have been lost with a link, so all of them are repeated when a node joins.
"""

from collections.abc import Collection, Iterable

from rota.core.fit import node_states
from rota.core.jobs import attempts, recalls
from rota.core.nodes import quarantine
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode, LiveSlot
from rota.model.cluster.nodes import Drain, Grant, Node, NodeInfo, SlotRole, Status
from rota.model.events import BatchAssigned, SlotGranted, SlotReleased
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.units import format_duration


def join(
    cluster: Cluster,
    name: str,
    info: NodeInfo,
    grant: Grant,
    held: Collection[int],
    now: Now,
    *,
    outdated: bool = False,
) -> None:
    """An agent connected. Everything that it should hold is said again; it ignores what it knows."""
    is_new = name not in cluster.nodes
    node = cluster.nodes.setdefault(name, LiveNode(Node(name, info)))
    # Within one incarnation an agent forgets no slot, so one that it lacks never reached it.
    has_forgotten = node.record.info.incarnation != info.incarnation
    node.connected = True
    node.outdated = outdated
    if info.has_health_check:  # it may have rebooted since it last passed
        node.status = None
    cluster.silent_until.pop(name, None)
    cluster.change_node(node, info=info, grant=grant)
    if brought_for := cluster.jobs.get(grant.job or 0):
        move(cluster, node, [brought_for.record.policy.queue])
    elif is_new:
        move(cluster, node, _first_queues(cluster, node.record))
    for slot in list(node.slots.values()):
        if slot.record.id in held:
            slot.rejoined_at = now.wall
            _repeat(cluster, slot)
        elif has_forgotten or slot.record.received:
            attempts.slot_ended(cluster, slot, f"{name} came back without its tasks", now)
        else:
            attempts.slot_ended(cluster, slot, None, now)


def retire_slot(cluster: Cluster, slot: LiveSlot) -> None:
    """It finishes the tasks that it has been given, and the job goes on in new slots."""
    if slot.role is SlotRole.SETUP:
        cluster.retire_setup_slot(slot)
    elif not slot.record.closing:
        cluster.release_slot(slot)


def report(cluster: Cluster, node: LiveNode, status: Status) -> None:
    if node.status and node.status.trouble and not status.trouble:
        quarantine.lift(cluster, node)
    was_paused = bool(node_states.pause(node))
    was_unchecked = node.record.info.has_health_check and not node.status
    node.status = status
    if was_unchecked or bool(node_states.pause(node)) != was_paused:
        cluster.touch_node(node)
    cluster.set_busy_gpus(node, frozenset(status.busy_gpus))


def drain(cluster: Cluster, node: LiveNode, how: Drain, reason: str | None = None) -> None:
    """With Drain.NO the node resumes, also from quarantine."""
    if how is Drain.NO:
        reason = None
        quarantine.lift(cluster, node)
    elif reason is None:
        reason = node.record.drain_reason
    cluster.change_node(node, drain=how, drain_reason=reason or None)
    for slot in node.slots.values():
        recalls.repeat(cluster, slot)


def adjust(cluster: Cluster, node: LiveNode, cpus: int | None, labels: dict[str, str | None]) -> None:
    """With None the CPUs stay as they are, and with 0 the agent's own number holds again."""
    set_cpus = node.record.set_cpus if cpus is None else (cpus or None)
    cluster.change_node(node, set_cpus=set_cpus, set_labels=node.record.set_labels | labels)


def move(cluster: Cluster, node: LiveNode, queues: Iterable[str]) -> None:
    """The tasks of queues that it leaves finish, and their slots get no more."""
    first, *others = dict.fromkeys(queues)
    if (first, *others) != node.record.queues:
        cluster.change_node(node, queue=first, more_queues=tuple(others))


def _first_queues(cluster: Cluster, node: Node) -> list[str]:
    """For a new node: those whose patterns match it, and the default unless that has patterns that do not."""
    own = cluster.queue_called(DEFAULT_QUEUE)
    named = cluster.queues_naming(node)
    return named if named and cluster.queues[own].record.node_patterns else [own, *named]


def keep_for_shells(cluster: Cluster, node: LiveNode, cpus: int) -> None:
    cluster.change_node(node, shell_cpus=cpus)


def fall_silent(cluster: Cluster, node: LiveNode, now: Now) -> None:
    cluster.disconnect(node)
    cluster.silent_until.setdefault(node.record.name, now.monotonic + _patience_s(cluster, node))


def lose(cluster: Cluster, node: LiveNode, now: Now) -> None:
    del cluster.silent_until[node.record.name]
    cluster.node_news += 1
    silent = f"silent for {format_duration(_patience_s(cluster, node))}"
    if node.record.grant.is_temporary and node.is_busy:
        quarantine.quarantine(cluster, node, f"it was {silent}", now)
    _end_slots(cluster, node, f"{node.record.name} was {silent}", now)


def remove(cluster: Cluster, node: LiveNode, now: Now, because: str | None = None) -> None:
    name = node.record.name
    _end_slots(cluster, node, because or f"{name} was removed", now)
    cluster.change_node(node, removed=True)
    for index in (cluster.nodes, cluster.silent_until, cluster.quarantined):
        index.pop(name, None)


def kill_tasks(cluster: Cluster, node: LiveNode, because: str, now: Now, *, out_of_memory: bool) -> None:
    """Its engine has done so. Only a task that had the node to itself is known to have used the memory up."""
    if out_of_memory and len(node.slots) == 1:
        [slot] = node.slots.values()
        attempts.blame_for_memory(cluster, slot, because, now)
    _end_slots(cluster, node, because, now)


def _patience_s(cluster: Cluster, node: LiveNode) -> float:
    """A job's own agent ends its tasks when its lease runs out, so waiting longer gains nothing."""
    return cluster.tuning.lease_s if node.record.grant.job else cluster.tuning.lost_after_s


def _end_slots(cluster: Cluster, node: LiveNode, because: str, now: Now) -> None:
    for slot in list(node.slots.values()):
        attempts.slot_ended(cluster, slot, because, now)


def _repeat(cluster: Cluster, slot: LiveSlot) -> None:
    record = slot.record
    cluster.events.append(SlotGranted(record))
    for batch, span in slot.batches.items() if slot.has_begun else ():
        attempt = slot.job.tasks[span.start].attempts + 1
        cluster.events.append(
            BatchAssigned(record, batch, span.start, span.stop, attempt, quick=not slot.late)
        )
    recalls.repeat(cluster, slot)
    if record.closing:
        cluster.events.append(SlotReleased(record))

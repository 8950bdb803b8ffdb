"""Nodes joining, falling silent and being lost."""

from collections.abc import Collection

from rota.core import attempts
from rota.core.state import Cluster, LiveNode, LiveSlot, Now
from rota.model.events import BatchAssigned, BatchRecalled, NodeChanged, SlotGranted, SlotReleased
from rota.model.nodes import Node
from rota.model.tasks import Phase
from rota.model.units import format_duration


def join(cluster: Cluster, record: Node, held: Collection[int], now: Now) -> None:
    """An agent connected. Everything that it should hold is said again; it ignores what it knows."""
    node = cluster.nodes.setdefault(record.name, LiveNode(record))
    # Within one incarnation an agent forgets no slot, so one that it lacks never reached it.
    forgetful = node.record.incarnation != record.incarnation
    node.record, node.connected = record, True
    cluster.silent_until.pop(record.name, None)
    cluster.events.append(NodeChanged(record))
    cluster.replan = True
    for slot in list(node.slots.values()):
        if slot.record.id in held:
            _repeat(cluster, slot)
        elif forgetful or slot.record.received:
            attempts.slot_ended(cluster, slot, f"{record.name} came back without its tasks", now)
        else:
            attempts.slot_ended(cluster, slot, None, now)


def fall_silent(cluster: Cluster, node: LiveNode, now: Now) -> None:
    node.connected = False
    cluster.silent_until.setdefault(node.record.name, now.monotonic + cluster.policy.lost_after_s)


def lose(cluster: Cluster, node: LiveNode, now: Now) -> None:
    del cluster.silent_until[node.record.name]
    because = f"{node.record.name} was silent for {format_duration(cluster.policy.lost_after_s)}"
    for slot in list(node.slots.values()):
        attempts.slot_ended(cluster, slot, because, now)


def _repeat(cluster: Cluster, slot: LiveSlot) -> None:
    record, job = slot.record, slot.job
    cluster.events.append(SlotGranted(record))
    for batch, span in slot.batches.items():
        attempt = job.tasks[span.start].attempts + 1
        cluster.events.append(BatchAssigned(record, batch, span.start, span.stop, attempt, not slot.late))
        for first, stop, standing in job.tasks.runs(span.start, span.stop):
            if standing.phase is Phase.STOPPING:
                cluster.events.append(BatchRecalled(record, batch, (first, stop)))
            elif standing.phase is Phase.WITHDRAWING or job.record.held:
                cluster.events.append(BatchRecalled(record, batch))
    if record.closing:
        cluster.events.append(SlotReleased(record))
    cluster.change_job(job)

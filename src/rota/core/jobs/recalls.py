"""Asking slots to give tasks back, or to stop them."""

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveSlot
from rota.model.cluster.nodes import Drain
from rota.model.events import BatchRecalled
from rota.model.jobs.tasks import Cause, Phase, StopReason


def recall(cluster: Cluster, slot: LiveSlot) -> None:
    """Ask for the tasks that have not started."""
    for batch in slot.batches:
        recall_batch(cluster, slot, batch)


def recall_batch(
    cluster: Cluster,
    slot: LiveSlot,
    batch: int,
    kill: range = range(0),
    reason: StopReason = StopReason.CANCELLED,
) -> None:
    """The same for one batch. A task in `kill` is stopped if it has started, on all its nodes."""
    has_begun = slot.has_begun
    if slot.is_wide and has_begun and not kill:  # some nodes might give it back while others have started
        return
    for part in slot.parts:
        cluster.events.append(BatchRecalled(part.record, batch, (kill.start, kill.stop), reason))
        if not has_begun:  # its runner has no batch to give back, so the task returns as the slot ends
            cluster.release_slot(part)


def repeat(cluster: Cluster, slot: LiveSlot) -> None:
    """Ask for whatever should no longer be on the slot."""
    job = slot.job
    drains = {part.node.record.drain for part in slot.parts}
    for batch, span in slot.batches.items():
        for first, stop, state in job.tasks.runs(span.start, span.stop):
            tasks = range(first, stop)
            if state.phase is Phase.STOPPING:
                recall_batch(cluster, slot, batch, tasks, StopReason.CANCELLED)
            elif reason := _after_a_part(slot):
                recall_batch(cluster, slot, batch, tasks, reason)
            elif first in job.record.requeued:
                recall_batch(cluster, slot, batch, tasks[:1], StopReason.REQUEUED)
            elif slot.stopped_by:
                recall_batch(cluster, slot, batch, tasks, StopReason.OUT_OF_MEMORY)
            elif slot.record.preempted_for:
                recall_batch(cluster, slot, batch, tasks, StopReason.PREEMPTED)
            elif Drain.NOW in drains:
                recall_batch(cluster, slot, batch, tasks, StopReason.DRAINED)
            elif state.phase is Phase.WITHDRAWING or job.is_kept_back or Drain.GENTLY in drains:
                recall_batch(cluster, slot, batch)


def _after_a_part(slot: LiveSlot) -> StopReason | None:
    """An attempt that has ended on one of its nodes ends on all."""
    ended = (slot.leader or slot).record.parts
    if not ended:
        return None
    return StopReason.FINISHED if ended[0].ending.cause is Cause.SUCCESS else StopReason.PEER_FAILED

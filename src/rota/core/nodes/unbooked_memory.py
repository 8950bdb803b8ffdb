"""Counting the memory of tasks that have booked none.

Such a slot counts at what its agent says that it uses, or at what its job's tasks are expected to use if that is more.
They are expected to use the lesser of what the last two did, so that one odd task holds nothing back, while a sweep
that is too large for what is free waits, and is not stopped task by task. None of this is stored: agents say it again.
"""

from collections.abc import Mapping

from rota.core.scheduler import batching
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode, LiveSlot
from rota.model.jobs.tasks import Cause


def report(cluster: Cluster, node: LiveNode, used_bytes: Mapping[int, int]) -> None:
    """A slot that is left out has no process just now, or stays within its booking."""
    was = node.taken.memory_bytes
    for key, slot in node.slots.items():
        if slot.used_bytes != (used := max(used_bytes[key], 0) if key in used_bytes else None):
            slot.used_bytes, slot.peak_bytes = used, max(slot.peak_bytes, used or 0)
            cluster.recount(slot)
    idle = [slot for slot in node.slots.values() if not slot.batches]
    if node.taken.memory_bytes > node.record.memory_bytes:
        for slot in idle:  # they must give way before a task has to
            cluster.change_job(slot.job)
    if node.taken.memory_bytes != was and (idle or node.taken.cpus < node.record.cpus):
        cluster.replan = True


def learn(cluster: Cluster, slot: LiveSlot, cause: Cause) -> None:
    """From an attempt that has ended."""
    job, needed_bytes = slot.job, max(slot.peak_bytes, slot.used_bytes or 0)
    if slot.record.allocation.memory_bytes or cause in (Cause.CANCELLED, Cause.NODE_LOST):
        return
    if cause is Cause.OUT_OF_MEMORY:
        # It may have grown unseen. What it has left in a tmpfs would count against the slot's next task.
        free_bytes = slot.node.record.memory_bytes - slot.node.taken.memory_bytes + slot.counted.memory_bytes
        needed_bytes = max(2 * needed_bytes, free_bytes + 1)
        if not slot.record.closing:
            batching.release(cluster, slot)
    expected_bytes = min(job.last_needed_bytes, needed_bytes)
    job.last_needed_bytes, slot.peak_bytes = needed_bytes, 0
    if expected_bytes != job.expected_bytes:
        cluster.replan |= expected_bytes < job.expected_bytes
        job.expected_bytes = expected_bytes
    if slot.expected_bytes != expected_bytes:
        slot.expected_bytes = expected_bytes
        cluster.recount(slot)

"""Counting the memory of tasks that have booked none.

Such a slot counts at what its agent says that it uses, or at what its job's tasks are expected to use if that is more.
They are expected to use the lesser of what the last two did, so that one odd task holds nothing back, while a sweep
that is too large for what is free waits, and is not stopped task by task. None of this is stored: agents say it again.
"""

from collections.abc import Mapping

from rota.core.fit import capacity, limit_checks
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode, LiveSlot
from rota.model.jobs.tasks import Cause


def report(cluster: Cluster, node: LiveNode, used_bytes: Mapping[int, int]) -> None:
    grown = [slot for key, slot in node.slots.items() if used_bytes.get(key, 0) > slot.peak_bytes]
    cluster.set_used_memory(node, used_bytes)
    for slot in grown:
        if slot.batches and limit_checks.beyond_memory(cluster, slot.job):
            cluster.note_overgrown(slot)
    if capacity.free_bytes(node, node.taken) < 0:
        for slot in node.slots.values():
            if not slot.batches:  # it must give way before a task has to
                cluster.touch_job(slot.job)


def learn(cluster: Cluster, slot: LiveSlot, cause: Cause) -> None:
    """From an attempt that has ended."""
    if slot.record.allocation.memory_bytes or cause in (Cause.CANCELLED, Cause.NODE_LOST, Cause.PREEMPTED):
        return
    needed_bytes = max(slot.peak_bytes, slot.used_bytes or 0)
    if cause is Cause.OUT_OF_MEMORY:
        # It may have grown unseen, so it needs more than it could have had.
        available_bytes = capacity.free_bytes(slot.node, slot.node.taken) + slot.counted.memory_bytes
        needed_bytes = max(2 * needed_bytes, available_bytes + 1)
        if not slot.record.closing:  # what it has left in a tmpfs would count against the slot's next task
            cluster.release_slot(slot)
    cluster.expect_memory(slot, min(slot.job.last_needed_bytes, needed_bytes))
    slot.job.last_needed_bytes = needed_bytes
    slot.peak_bytes = 0


def expect_again(cluster: Cluster, slot: LiveSlot) -> None:
    """For a task that is stopped for its size, and would otherwise start again at once."""
    job = slot.job
    job.last_needed_bytes = max(slot.peak_bytes, slot.counted.memory_bytes)
    cluster.expect_memory(slot, max(job.expected_bytes, job.last_needed_bytes))

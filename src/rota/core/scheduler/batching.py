"""Streaming tasks through the slots that a job already holds.

A batch is one task until the job's tasks are measured, then about BATCH_S of work. A slot of quick tasks
holds a second batch, so that it never waits for the server. A task that may not be rerun is never sent
ahead, because after a loss nobody could tell whether it had started. A forked call is the exception, as
dispy's may not be rerun by default: a loss then fails all that the slot held.

While other jobs wait, a slot streams for a turn and is then reviewed, between two batches. A turn is long,
because a new slot means a new worker, and is cut short by news such as someone's arrival.
"""

import math
from bisect import bisect_right

from msgspec.structs import replace

from rota.core.fit import node_filters
from rota.core.scheduler import cpu_loans, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveSlot
from rota.model.cluster.queues import QueuePolicy
from rota.model.events import BatchAssigned, SlotReleased
from rota.model.input_limits import MAX_BATCH_TASKS
from rota.model.jobs.tasks import Phase

BATCH_S, _QUICK_S = 0.07, 0.03
BATCH_BYTES = 4 << 20
_TURN_S, _LEAST_TURN_S = 10.0, 0.25
SHORT_TURN_S = 1.0  # on a reserved node


def weigh(job: LiveJob, stop: int, weight_bytes: int) -> None:
    """Note the size of the inputs that end at `stop`."""
    job.uncut_bytes += weight_bytes
    if job.uncut_bytes >= BATCH_BYTES:
        job.cuts.append(stop)
        job.uncut_bytes = 0


def measure(job: LiveJob, sample_s: float) -> None:
    """Believe a slowdown at once and a speed-up by halves: too large a batch is the dearer mistake."""
    job.task_s = sample_s if job.task_s is None else max(sample_s, (job.task_s + sample_s) / 2)


def feed_idle(cluster: Cluster, job: LiveJob, now: Now) -> None:
    """Give each idle slot a batch, unless its turn is over: then placement decides who gets its room."""
    for key, slot in list(job.idle.items()):
        if _unwanted(cluster, slot, now):
            release(cluster, slot)
        elif not (slot.node.connected and job.can_start_on(slot.record.node)):
            rest(cluster, slot, now)
        elif _turn_is_over(cluster, slot, now):
            cluster.warm_until.pop(key, None)
            cluster.replan = True
        else:
            assign(cluster, slot, now)


def feed_ahead(cluster: Cluster, job: LiveJob, now: Now) -> None:
    if _may_be_sent_ahead(job) and _is_quick(job) and not job.record.held:
        for slot in list(job.shallow.values()):
            wanted = slot.node.connected and _is_trusted(cluster, slot) and not _unwanted(cluster, slot, now)
            has_more = job.tasks.has_ready(slot.record.node) and (
                not job.setup_slots or job.is_set_up(slot.record.node)
            )
            if wanted and has_more and not _turn_is_over(cluster, slot, now):
                assign(cluster, slot, now)


def rest(cluster: Cluster, slot: LiveSlot, now: Now) -> None:
    """An open job keeps a slot that has nothing to do warm for its next calls."""
    if not slot.job.record.open:
        release(cluster, slot)
    elif slot.record.id not in cluster.warm_until:
        cluster.warm_until[slot.record.id] = now.monotonic + cluster.tuning.keep_warm_s
        cluster.replan = True


def assign(cluster: Cluster, slot: LiveSlot, now: Now) -> None:
    job = slot.job
    first, stop, task_state = job.tasks.first_ready(slot.record.node)
    cut, quick = bisect_right(job.cuts, first), _is_quick(job) and _is_trusted(cluster, slot)
    size = _batch_size(job) if quick and _may_be_sent_ahead(job) else 1
    stop = min(stop, first + size, *job.cuts[cut : cut + 1])
    batch = job.record.batches + 1
    job.tasks.set(first, stop, replace(task_state, phase=Phase.SENT, slot=slot.record.id, batch=batch))
    slot.batches[batch] = range(first, stop)
    slot.late = slot.late or not quick
    slot.fed_at = slot.node.used_at = now.wall
    slot.expected_s = runtime_estimates.task_s(cluster, job)
    job.served = cluster.served = cluster.served + 1
    started_at = now.wall if job.record.started_at is None else job.record.started_at
    cluster.change_job(job, batches=batch, started_at=started_at, ready_at=None)
    cluster.change_slot(slot)
    cluster.replan |= bool(slot.awaits)  # an Executor that an earlier call has left open
    cluster.events.append(BatchAssigned(slot.record, batch, first, stop, task_state.attempts + 1, quick))


def release(cluster: Cluster, slot: LiveSlot) -> None:
    """Its resources stay taken until the agent says that the slot's processes are gone."""
    cluster.change_slot(slot, closing=True)
    cluster.events.append(SlotReleased(slot.record))


def _unwanted(cluster: Cluster, slot: LiveSlot, now: Now) -> bool:
    node = slot.node
    # It has been given fewer CPUs, or tasks that booked no memory have grown.
    if node.taken.cpus > node.record.cpus or node.taken.memory_bytes > node.record.memory_bytes:
        staying = [other.counted for other in node.slots.values() if not other.record.closing]
        if sum(each.cpus for each in staying) > node.record.cpus:
            return True
        if sum(each.memory_bytes for each in staying) > node.record.memory_bytes:
            return True
    if node.kept_for and node_filters.is_kept_from(node, slot.job):
        return True
    if node.holders and cpu_loans.must_give_way(cluster, slot):
        return True
    if slot.job.uses and node.taken.jobs[slot.record.job] > (
        most := node_filters.most_slots(slot.job, node.record)
    ):
        own = (other for other in slot.job.slots.values() if other.node is node and not other.record.closing)
        if sum(1 for _ in own) > most:
            return True
    if node.record.queue != slot.record.queue or node_filters.ends_too_soon(node.record, slot.job, now.wall):
        return True
    return node_filters.resting(node, slot.job.record.owner) is not None


def _turn_is_over(cluster: Cluster, slot: LiveSlot, now: Now) -> bool:
    job, queue = slot.job, cluster.queues[slot.record.queue]
    has_news, lasted_s = slot.news != cluster.news, now.monotonic - slot.turn_since
    if has_news and lasted_s >= _LEAST_TURN_S:
        return True
    if len(queue.scheduling_classes) <= (job.scheduling_class is not None):  # nobody else waits
        return False
    if queue.record.policy is QueuePolicy.ROUND_ROBIN and not job.record.calls:
        return True
    return lasted_s >= (SHORT_TURN_S if slot.node in queue.holds else _TURN_S)


def _is_trusted(cluster: Cluster, slot: LiveSlot) -> bool:
    """Where there is a choice, a node gets batches only after a success: a broken one would fail them whole."""
    return len(cluster.nodes) < 2 or slot.job.streaks.get(slot.record.node) == 0


def _may_be_sent_ahead(job: LiveJob) -> bool:
    return job.record.policy.rerun or job.record.policy.constraints.forked


def _is_quick(job: LiveJob) -> bool:
    return job.task_s is not None and job.task_s < _QUICK_S


def _batch_size(job: LiveJob) -> int:
    assert job.task_s
    even_share = math.ceil(job.tasks.counts[Phase.READY] / (len(job.idle) + len(job.busy) or 1))
    return min(int(BATCH_S / job.task_s), even_share, MAX_BATCH_TASKS)

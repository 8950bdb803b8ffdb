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

from rota.core.fit import capacity, limit_checks, node_filters, node_states, windows
from rota.core.jobs import recalls
from rota.core.scheduler import call_order, runtime_estimates
from rota.core.scheduler.loans import cpu_loans
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.cluster.queues import QueuePolicy
from rota.model.events import BatchAssigned
from rota.model.input_limits import MAX_BATCH_TASKS
from rota.model.jobs.tasks import Phase

BATCH_S = 0.07
BATCH_BYTES = 4 << 20
_QUICK_S = 0.03  # a task that takes longer goes alone
_QUICK_WITH_LARGE_RESULTS_S = 0.1  # its slot would otherwise stand idle while each is synced
_LARGE_RESULT_BYTES = 1 << 20
_TURN_S = 10.0
SHORT_TURN_S = 1.0  # on a reserved node
_LEAST_TURN_S = 0.25  # whatever the news


def weigh(job: LiveJob, stop: int, weight_bytes: int) -> None:
    """Note the size of the inputs that end at `stop`."""
    job.uncut_bytes += weight_bytes
    if job.uncut_bytes >= BATCH_BYTES:
        job.cuts.append(stop)
        job.uncut_bytes = 0


def measure(job: LiveJob, sample_s: float) -> None:
    """Believe a slowdown at once and a speed-up by halves: too large a batch is the dearer mistake."""
    job.task_s = sample_s if job.task_s is None else max(sample_s, (job.task_s + sample_s) / 2)
    job.longest_s = max(job.longest_s, sample_s)


def feed_idle(cluster: Cluster, job: LiveJob, now: Now) -> None:
    """Give each idle slot a batch, unless its turn is over: then placement decides who gets its place."""
    for slot in list(job.idle.values()):
        if _must_close(cluster, slot, now):
            cluster.release_slot(slot)
        elif not (slot.node.connected and job.can_start_on(slot)):
            rest(cluster, slot, now)
        elif _turn_is_over(cluster, slot, now) or call_order.belongs_elsewhere(job, slot.record.node):
            cluster.end_turn(slot)
        else:
            assign(cluster, slot, now)


def feed_ahead(cluster: Cluster, job: LiveJob, now: Now) -> None:
    """Give a second batch to each slot that has one of quick tasks."""
    if not (job.shallow and _is_quick(job) and _may_be_sent_ahead(job)) or job.is_kept_back:
        return
    for slot in list(job.shallow.values()):
        name = slot.record.node
        has_more = job.has_work_for(slot)
        if call_order.belongs_elsewhere(job, name):
            continue
        if not (has_more and slot.node.connected and _is_trusted(cluster, slot)):
            continue
        if not _must_close(cluster, slot, now) and not _turn_is_over(cluster, slot, now):
            assign(cluster, slot, now)


def rest(cluster: Cluster, slot: LiveSlot, now: Now) -> None:
    """For a slot that has nothing to do. A job keeps it warm for tasks that may come or be freed soon."""
    job = slot.job
    if job.record.open or (job.busy and job.tasks.counts[Phase.BLOCKED]):
        cluster.keep_warm(slot, now)
    else:
        cluster.release_slot(slot)


def assign(cluster: Cluster, slot: LiveSlot, now: Now) -> None:
    job = slot.job
    is_quick = _is_quick(job) and _is_trusted(cluster, slot)
    first, stop = _next_batch(job, slot.record.node, is_single=not (is_quick and _may_be_sent_ahead(job)))
    state = job.tasks[first]
    batch = job.record.batches + 1

    if not is_quick:
        slot.late = True
    slot.fed_at = slot.node.used_at = now.wall
    slot.expected_s = runtime_estimates.task_s(cluster, job)
    job.tasks.set(first, stop, replace(state, phase=Phase.SENT, slot=slot.record.id, batch=batch))
    started_at = now.wall if job.record.started_at is None else job.record.started_at
    cluster.change_job(job, batches=batch, started_at=started_at, ready_at=None)
    cluster.add_batch(slot, batch, range(first, stop))
    if not slot.is_wide:  # which waits for its nodes to be ready
        cluster.events.append(BatchAssigned(slot.record, batch, first, stop, state.attempts + 1, is_quick))


def renew_slots(cluster: Cluster, job: LiveJob, node: str | None = None) -> None:
    """The job's code or request has changed, and its runners and workers hold the old. They get no further task."""
    for slot in job.slots.values():
        if not slot.record.closing and node in (None, slot.record.node):
            recalls.recall(cluster, slot)
            cluster.release_slot(slot)


def _must_close(cluster: Cluster, slot: LiveSlot, now: Now) -> bool:
    node = slot.node
    job = slot.job
    return bool(
        _is_overfull(node)
        or (slot.counted.disk_bytes and capacity.free_disk_bytes(node, node.taken) < 0)
        or (node.kept_for and node_filters.is_kept_from(node, job))
        or (node.holders and cpu_loans.must_give_way(cluster, slot))
        or (job.uses and _has_too_many(job, node))
        or slot.record.queue not in node.record.queues
        or node_filters.ends_too_soon(node.record, job, now.wall)
        or node_states.pause(node, job.record.owner)
        or (node.record.windows and windows.in_the_way(node, job, now.wall))
    )


def _is_overfull(node: LiveNode) -> bool:
    """It has been given fewer CPUs, or tasks that booked no memory have grown."""
    cpus = node.record.cpus
    memory_bytes = node.record.memory_bytes
    if node.taken.cpus <= cpus and node.taken.memory_bytes <= memory_bytes:
        return False
    staying = [slot.counted for slot in node.slots.values() if not slot.record.closing]
    return (
        sum(each.cpus for each in staying) > cpus or sum(each.memory_bytes for each in staying) > memory_bytes
    )


def _has_too_many(job: LiveJob, node: LiveNode) -> bool:
    """Its client has since given it fewer of the node's CPUs."""
    most = node_filters.most_slots(job, job.groups.on(node.record.name), node.record)
    if node.taken.jobs[job.record.id] <= most:
        return False
    staying = [slot for slot in job.slots.values() if slot.node is node and not slot.record.closing]
    return len(staying) > most


def _turn_is_over(cluster: Cluster, slot: LiveSlot, now: Now) -> bool:
    lasted_s = now.monotonic - slot.turn_since
    if slot.news != cluster.news and lasted_s >= _LEAST_TURN_S:
        return True
    if not slot.record.allocation.memory_bytes and limit_checks.beyond_memory(cluster, slot.job):
        return True
    group = cluster.group_of(slot.record.queue)
    own_classes = 1 if slot.job.scheduling_class else 0
    if group.count_classes() <= own_classes:  # nobody else waits
        return False
    if group.queues[slot.record.queue].record.policy is QueuePolicy.ROUND_ROBIN and not slot.job.record.calls:
        return True
    return lasted_s >= (SHORT_TURN_S if slot.node in group.holds else _TURN_S)


def _is_trusted(cluster: Cluster, slot: LiveSlot) -> bool:
    """Where there is a choice, a node gets batches only after a success: a broken one would fail them whole."""
    return len(cluster.nodes) < 2 or slot.job.streaks.get(slot.record.node) == 0


def _may_be_sent_ahead(job: LiveJob) -> bool:
    return job.record.policy.rerun or job.needs_setup


def _is_quick(job: LiveJob) -> bool:
    has_large_results = job.graph and job.graph.result_bytes > _LARGE_RESULT_BYTES
    limit_s = _QUICK_WITH_LARGE_RESULTS_S if has_large_results else _QUICK_S
    return job.task_s is not None and job.task_s < limit_s and not job.record.policy.request.nodes


def _next_batch(job: LiveJob, node: str, *, is_single: bool) -> tuple[int, int]:
    slots = len(job.idle) + len(job.busy)
    even_share = math.ceil(job.tasks.counts[Phase.READY] / (slots or 1))
    if call_order.is_ordered(job):
        first = call_order.next_for(job, node)
        most = 1 if is_single else _most_tasks(job, first)
        return first, call_order.batch_stop(job, first, even_share, most)
    first, ready_stop, _ = job.groups.first_ready(node)
    most = 1 if is_single else min(_most_tasks(job, first), even_share)
    return first, min(ready_stop, first + most)


def _most_tasks(job: LiveJob, first: int) -> int:
    assert job.task_s
    size = min(max(int(BATCH_S / job.task_s), 1), MAX_BATCH_TASKS)
    next_cut = bisect_right(job.cuts, first)
    return min(size, job.cuts[next_cut] - first) if next_cut < len(job.cuts) else size

"""What runners report, and what it costs a task.

A runner works through its batches in order. So an ending is believed only for the front of a batch that
the slot still holds, and a return only for its back. Anything else is stale and changes nothing.
"""

from msgspec.structs import replace

from rota.core.jobs import cancellation, lifecycle, node_setup, retries
from rota.core.nodes import quarantine, unbooked_memory
from rota.core.scheduler import batching, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import Death, LiveJob, LiveSlot
from rota.model.events import AttemptsEnded
from rota.model.input_limits import MAX_RETRIES
from rota.model.jobs.job import Trouble
from rota.model.jobs.node_setup import Note, Told
from rota.model.jobs.tasks import Cause, Ending, Phase, TaskState, Usage, Value

_FROM_OUTSIDE = (1, 9, 15)  # SIGHUP, SIGKILL and SIGTERM
_CUT_SHORT = (Cause.CANCELLED, Cause.NODE_LOST, Cause.COULD_NOT_START)  # these say nothing of a task's length


back_off, end_backoffs = retries.back_off, retries.end_backoffs


def started(cluster: Cluster, slot: LiveSlot, batch: int, task: int, at: float) -> None:
    if task in slot.batches.get(batch, ()):
        if not slot.late:
            slot.job.task_s = None  # one at a time, until it is measured again
        slot.late = True
        _keep_if_withdrawing(slot.job, task)
        cluster.change_slot(slot, running=task, running_since=at)


def ended(
    cluster: Cluster,
    slot: LiveSlot,
    batch: int,
    first: int,
    ending: Ending,
    usage: list[Usage],
    values: list[Value],
    now: Now,
) -> None:
    span, job, stop = slot.batches.get(batch), slot.job, first + len(usage)
    if span is None or not span.start == first < stop <= span.stop:
        return
    _shrink(cluster, slot, batch, range(stop, span.stop))
    if ending.cause not in (Cause.SUCCESS, Cause.NODE_LOST):  # a lost task may never have started
        for task in range(first, stop):
            _keep_if_withdrawing(job, task)
    took_s = max(1e-6, sum(used.wall_s for used in usage) / len(usage))
    batching.measure(job, took_s)
    unbooked_memory.learn(cluster, slot, ending.cause)
    slot.node.used_at = now.wall
    slot.node.has_worked |= ending.cause is Cause.SUCCESS
    if ending.cause not in _CUT_SHORT and not _is_from_outside(slot, ending):
        runtime_estimates.learn(cluster, job, took_s)
    if _goes_again(cluster, slot, first, stop, ending):
        was = job.tasks[first]
        stopped = replace(ending, cause=Cause.CANCELLED, detail="it waits to run again")
        job.tasks.set(first, stop, TaskState(Phase.READY, was.attempts + 1, was.failures, was.losses))
        cluster.events.append(
            AttemptsEnded(job.record.id, first, stop, was.attempts + 1, stopped, False, slot.record.id, usage)
        )
        return
    if ending.cause is Cause.SUCCESS:
        attempt = job.tasks[first].attempts + 1
        job.tasks.set(first, stop, TaskState(Phase.SUCCEEDED, attempt))
        event = AttemptsEnded(
            job.record.id, first, stop, attempt, ending, True, slot.record.id, usage, values
        )
        cluster.events.append(event)
        quarantine.succeeded(cluster, job, slot.node, now)
        return
    if _is_from_outside(slot, ending) and not _killed_itself(cluster, slot, first, ending, took_s, now):
        ending = Ending(Cause.NODE_LOST, signal=ending.signal, detail=f"killed from outside by {ending.kind}")
    for index, used in enumerate(usage):
        _failed(cluster, slot, first + index, ending, used, values[index : index + 1], now)


def returned(cluster: Cluster, slot: LiveSlot, batch: int, first: int) -> None:
    """The batch's tasks from `first` on never started, so they cost nothing."""
    span, job = slot.batches.get(batch), slot.job
    if span is None or first not in span:
        return
    _shrink(cluster, slot, batch, range(span.start, first))
    for low, high, was in job.tasks.runs(first, span.stop):
        if was.phase is Phase.SENT:
            job.tasks.set(low, high, TaskState(Phase.READY, was.attempts, was.failures, was.losses))
        else:
            cancellation.cancel_unstarted(cluster, job, low, high, was)


def slot_ended(cluster: Cluster, slot: LiveSlot, lost_because: str | None, now: Now) -> None:
    """The slot is gone. If it was lost, the task at its front may have been running."""
    while lost_because and slot.batches:
        batch, span = next(iter(slot.batches.items()))
        since = slot.record.running_since or now.wall
        usage = [Usage(since, max(now.wall - since, 0))]
        ended(cluster, slot, batch, span.start, Ending(Cause.NODE_LOST, detail=lost_because), usage, [], now)
        if slot.job.record.policy.rerun:  # otherwise those behind it fail too, since they may have run
            break
    for batch, span in list(slot.batches.items()):
        returned(cluster, slot, batch, span.start)
    cluster.remove_slot(slot, now)


def slot_refused(cluster: Cluster, slot: LiveSlot, because: str, now: Now) -> None:
    slot_ended(cluster, slot, None, now)
    node_setup.refuse(cluster, slot.job, slot.record.node, because, f"{slot.record.node} {because}")


def slot_faulted(cluster: Cluster, slot: LiveSlot, fault: str, now: Now) -> None:
    quarantine.faulted(cluster, slot.node, fault, now)
    slot_ended(cluster, slot, None, now)


def runner_faulted(cluster: Cluster, slot: LiveSlot, fault: str, now: Now) -> None:
    """A runner that is a user's speaks only for that user, who may have a quota of their own."""
    owner = slot.job.record.owner if slot.node.record.info.isolates else None
    quarantine.faulted(cluster, slot.node, fault, now, owner)


def noted(cluster: Cluster, slot: LiveSlot, batch: int, note: Note) -> bool:
    """Says whether the client should hear of it."""
    is_news = note.task is None or note.task in slot.batches.get(batch, ())
    if note.kind is Told.READY:
        is_news = slot.record.ready is None
        cluster.replan |= slot.job.record.policy.constraints.forked
        cluster.change_slot(slot, ready=note.number)
    elif note.kind is Told.SETUP_FAILED and (is_news := slot.record.node not in slot.job.refused_by):
        use, held = slot.job.uses.get(slot.record.node), slot.record.allocation.setup_round
        if not (use and held not in (None, use.round)):  # or it has been given a new start since
            everywhere = "its setup failed on every node that it may use"
            node_setup.refuse(
                cluster,
                slot.job,
                slot.record.node,
                "failed the job's setup",
                everywhere,
                Trouble.SETUP_FAILED,
            )
    slot.job.notes += is_news
    return is_news


def _keep_if_withdrawing(job: LiveJob, task: int) -> None:
    """It was to be cancelled unless it had started. It has, so it goes on with its retries and reruns."""
    if (task_state := job.tasks[task]).phase is Phase.WITHDRAWING:
        job.tasks.set(task, task + 1, replace(task_state, phase=Phase.SENT))


def _goes_again(cluster: Cluster, slot: LiveSlot, first: int, stop: int, ending: Ending) -> bool:
    """Whether the task was requeued, or has asked for that by its exit code."""
    job, record = slot.job, slot.job.record
    if requeued := first in record.requeued:
        cluster.change_job(job, requeued=tuple(task for task in record.requeued if task != first))
    elif ending.cause is not Cause.EXIT_CODE:
        return False
    if stop > first + 1 or job.tasks[first].phase is not Phase.SENT:
        return False
    if not requeued and ending.exit_code == record.policy.hold_on:
        lifecycle.hold(cluster, job, f"a task ended with {ending.kind}")
        return True
    return requeued or (
        ending.exit_code == record.policy.again_on and job.tasks[first].attempts < MAX_RETRIES
    )


def _is_from_outside(slot: LiveSlot, ending: Ending) -> bool:
    """On somebody else's machine, such a signal is its owner or its shutdown far more often than the task."""
    return ending.cause is Cause.SIGNAL and ending.signal in _FROM_OUTSIDE and slot.node.record.grant.borrowed


def _killed_itself(
    cluster: Cluster, slot: LiveSlot, task: int, ending: Ending, took_s: float, now: Now
) -> bool:
    job, node = slot.job, slot.node
    if (
        node.blameless or job.record.policy.constraints.cloud_options.max_price is not None
    ):  # machines that go at any time
        quarantine.quarantine(cluster, node, f"a task was killed from outside by {ending.kind}", now)
        return False
    death = Death(slot.record.node, ending.kind, took_s)
    is_last = job.tasks[task].losses >= cluster.tuning.max_reruns and task in job.deaths
    return quarantine.killed(cluster, job, task, death, now, is_last=is_last)


def _shrink(cluster: Cluster, slot: LiveSlot, batch: int, rest: range) -> None:
    if rest:
        slot.batches[batch] = rest
    else:
        del slot.batches[batch]
    running = slot.record.running
    if running is not None and any(running in span for span in slot.batches.values()):
        cluster.change_slot(slot)
    else:
        slot.late = False
        cluster.change_slot(slot, running=None, running_since=None)


def _failed(
    cluster: Cluster, slot: LiveSlot, task: int, ending: Ending, usage: Usage, values: list[Value], now: Now
) -> None:
    job = slot.job
    task_state = retries.after_failure(cluster, slot, job.tasks[task], ending.cause)
    job.tasks.set(task, task + 1, task_state)
    if task_state.phase is Phase.BACKOFF:
        retries.back_off(cluster, job, task, task + 1, task_state, now)
    if task_state.phase is Phase.CANCELLED:
        ending = Ending(Cause.CANCELLED, ending.exit_code, ending.signal)
    elif ending.cause is Cause.CANCELLED:
        ending = Ending(Cause.NODE_LOST, detail=f"{slot.record.node} was drained")
    elif ending.cause is not Cause.NODE_LOST:
        quarantine.failed(cluster, job, slot.node, usage.wall_s, ending.public_kind, now)
    final = task_state.phase in (Phase.FAILED, Phase.CANCELLED)
    cluster.events.append(
        AttemptsEnded(
            job.record.id, task, task + 1, task_state.attempts, ending, final, slot.record.id, [usage], values
        )
    )

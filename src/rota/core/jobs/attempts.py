"""What runners report of tasks and of their slots, and what follows from it.

A runner works through its batches in order. So an ending is believed only for the front of a batch that
the slot still holds, and a return only for its back. Anything else is stale and changes nothing.

An ending also teaches the core how long the job's tasks take and how much memory they use, and whether the node
is healthy. `retries` says whether a task that did not succeed runs again.
"""

from msgspec.structs import replace

from rota.core.fit import peers
from rota.core.inputs.slots import TasksEnded
from rota.core.jobs import call_inputs, cancellation, machine_ends, node_uses, retries, setup_slots
from rota.core.nodes import quarantine, unbooked_memory
from rota.core.scheduler import batching, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import Death, LiveJob, LiveSlot
from rota.core.wide import attempts as wide_attempts
from rota.model.events import AttemptsEnded
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.tasks import Cause, Ending, Phase, TaskState, Usage
from rota.model.reasons import OverLimit
from rota.model.units import format_size

_FROM_OUTSIDE = (1, 9, 15)  # SIGHUP, SIGKILL and SIGTERM
# These say nothing of a task's length.
_CUT_SHORT = (Cause.CANCELLED, Cause.NODE_LOST, Cause.COULD_NOT_START, Cause.PREEMPTED)


def started(cluster: Cluster, slot: LiveSlot, batch: int, task: int, at: float) -> None:
    """Of quick tasks, a runner says this only when one turns out to take long."""
    if task not in slot.batches.get(batch, ()):
        return
    if not slot.late:
        slot.job.task_s = None  # one at a time, until it is measured again
    slot.late = True
    _keep_if_withdrawing(slot.job, task)
    cluster.change_slot(slot, running=task, running_since=at)


def ended(cluster: Cluster, slot: LiveSlot, report: TasksEnded, now: Now) -> None:
    tasks = range(report.first, report.first + len(report.usage))
    held = slot.batches.get(report.batch)
    if held is None or not held.start == tasks.start < tasks.stop <= held.stop:
        return
    if slot.is_wide:
        _part_ended(cluster, slot, report.ending, report.usage[0], now, reported=report.reported)
    else:
        _ended(cluster, slot, report, now)
    _note_late_news(cluster, slot, report.usage[-1])


def _note_late_news(cluster: Cluster, slot: LiveSlot, last: Usage) -> None:
    """Nobody is charged for the time that a slot stood idle because the server or its agent was down."""
    ended_at = last.started_at + last.wall_s
    if not slot.record.opened_at < ended_at < slot.rejoined_at:
        return
    slot.done_at = ended_at
    has_stood_long = slot.rejoined_at - ended_at > cluster.tuning.keep_warm_s
    if has_stood_long and not (slot.batches or slot.record.closing):  # so that its job goes on in another
        cluster.release_slot(slot)


def _part_ended(
    cluster: Cluster,
    slot: LiveSlot,
    ending: Ending,
    usage: Usage,
    now: Now,
    *,
    reported: list[bytes] | None = None,
    is_gone: bool = False,
) -> None:
    ended_on = {part.node_rank for part in (slot.leader or slot).record.parts}
    if slot.record.allocation.node_rank not in ended_on:
        _count_usage(cluster, slot, [usage])
    leader = wide_attempts.part_ended(cluster, slot, ending, usage, reported or [])
    if is_gone and slot is leader:
        for member in leader.members:
            _count_usage(cluster, member, [_so_far(member, now)])
        wide_attempts.dismiss_members(cluster, leader)
    if wide_attempts.has_ended(leader):
        _ended(cluster, leader, wide_attempts.as_one(leader), now)
        cluster.change_slot(leader, parts=())
        cluster.release_slot(leader)


def _ended(cluster: Cluster, slot: LiveSlot, report: TasksEnded, now: Now) -> None:
    job = slot.job
    batch = report.batch
    first = report.first
    tasks = range(first, first + len(report.usage))
    held = slot.batches[batch]
    _shrink(cluster, slot, batch, range(tasks.stop, held.stop))
    count = 0 if report.ending.cause is Cause.DEPENDENCY else call_inputs.count_startable(job, tasks)
    if count:
        _attempted(cluster, slot, report if count == len(tasks) else _part(report, 0, count), now)
    if count < len(tasks):  # they were sent ahead, and did not get their inputs
        _take_back(cluster, job, tasks[count:])
        if job.graph and job.tasks[first + count].phase is Phase.READY:
            job.graph.sends_ahead = False


def _part(report: TasksEnded, start: int, stop: int) -> TasksEnded:
    return replace(
        report,
        first=report.first + start,
        usage=report.usage[start:stop],
        values=report.values[start:stop],
        reported=report.reported[start:stop],
    )


def _attempted(cluster: Cluster, slot: LiveSlot, report: TasksEnded, now: Now) -> None:
    job = slot.job
    first = report.first
    ending = report.ending
    usage = report.usage
    tasks = range(first, first + len(usage))
    if ending.cause not in (Cause.SUCCESS, Cause.NODE_LOST):  # a lost task may never have started
        for task in tasks:
            _keep_if_withdrawing(job, task)
    took_s = max(1e-6, sum(used.wall_s for used in usage) / len(usage))
    _learn(cluster, slot, ending, took_s, now)
    if not slot.is_wide:  # whose parts are counted on their own nodes
        _count_usage(cluster, slot, usage)

    if retries.goes_again(cluster, job, tasks, ending):
        _requeued(cluster, slot, tasks, ending, usage)
    elif ending.cause is Cause.SUCCESS:
        attempt = job.tasks[first].attempts + 1
        job.tasks.set(first, tasks.stop, TaskState(Phase.SUCCEEDED, attempt))
        cluster.events.append(
            AttemptsEnded(
                job.record.id,
                first,
                tasks.stop,
                attempt,
                ending,
                slot=slot.record.id,
                usage=usage,
                values=report.values,
                reported=report.reported,
            )
        )
        quarantine.succeeded(cluster, job, slot.node, now)
        call_inputs.succeeded(cluster, job, tasks)
        cluster.note_ended(job, tasks)
    else:
        if _is_from_outside(slot, ending) and not _killed_itself(cluster, slot, first, ending, took_s, now):
            detail = f"killed from outside by {ending.kind}"
            ending = Ending(Cause.NODE_LOST, signal=ending.signal, detail=detail)
        for index in range(len(usage)):
            _failed(cluster, slot, _part(report, index, index + 1), ending, now)


def returned(cluster: Cluster, slot: LiveSlot, batch: int, first: int, now: Now) -> None:
    """The batch's tasks from `first` on never started, so they cost nothing."""
    held = slot.batches.get(batch)
    if held is None or first not in held:
        return
    if slot.is_wide and slot.has_begun:  # it may have started on its other nodes
        _part_ended(cluster, slot, _never_started(slot), Usage(now.wall, 0), now)
        return
    _shrink(cluster, slot, batch, range(held.start, first))
    _take_back(cluster, slot.job, range(first, held.stop))


def _take_back(cluster: Cluster, job: LiveJob, span: range) -> None:
    for low, high, was in job.tasks.runs(span.start, span.stop):
        if was.phase is Phase.SENT:
            job.tasks.set(low, high, was.off_slot(Phase.READY))
            call_inputs.came_back(cluster, job, range(low, high))
        else:
            cancellation.cancel_unstarted(cluster, job, low, high, was)


def slot_ended(cluster: Cluster, slot: LiveSlot, lost_because: str | None, now: Now) -> None:
    """The slot is gone. If it was lost, the task at its front may have been running."""
    if slot.is_wide and slot.batches:
        _wide_slot_ended(cluster, slot, lost_because, now)
    while lost_because and slot.batches:
        _end_front_task(cluster, slot, Ending(Cause.NODE_LOST, detail=lost_because), now)
        if slot.job.record.policy.rerun:  # otherwise those behind it fail too, since they may have run
            break
    for batch, held in list(slot.batches.items()):
        returned(cluster, slot, batch, held.start, now)
    cluster.remove_slot(slot, now)


def blame_for_memory(cluster: Cluster, slot: LiveSlot, because: str, now: Now) -> None:
    """The slot is gone, and its task out of memory. If it is not known which task that was, nothing changes."""
    held = next(iter(slot.batches.values()), None)
    if held and held.start == slot.record.running and not slot.is_wide:
        _end_front_task(cluster, slot, Ending(Cause.OUT_OF_MEMORY, detail=because), now)
        slot_ended(cluster, slot, None if slot.job.record.policy.rerun else because, now)


def _end_front_task(cluster: Cluster, slot: LiveSlot, ending: Ending, now: Now) -> None:
    batch, held = next(iter(slot.batches.items()))
    ended(cluster, slot, TasksEnded(slot.record.id, batch, held.start, ending, [_so_far(slot, now)], []), now)


def _wide_slot_ended(cluster: Cluster, slot: LiveSlot, lost_because: str | None, now: Now) -> None:
    if slot.has_begun:
        cause = Cause.CANCELLED if slot.node.blameless else Cause.NODE_LOST
        ending = Ending(cause, detail=lost_because) if lost_because else _never_started(slot)
        _part_ended(cluster, slot, ending, _so_far(slot, now), now, is_gone=True)
        return
    wide_attempts.give_up(cluster, slot)
    for batch, held in list(slot.batches.items()):
        _shrink(cluster, slot, batch, range(0))
        _take_back(cluster, slot.job, held)


def _never_started(slot: LiveSlot) -> Ending:
    return Ending(Cause.CANCELLED, detail=f"{slot.record.node} could not take its part")


def _so_far(slot: LiveSlot, now: Now) -> Usage:
    since = slot.record.running_since or now.wall
    return Usage(since, max(now.wall - since, 0))


def slot_refused(cluster: Cluster, slot: LiveSlot, because: str, now: Now) -> None:
    slot_ended(cluster, slot, None, now)
    node_uses.refuse(cluster, slot.job, slot.record.node, because, f"{slot.record.node} {because}")


def slot_faulted(cluster: Cluster, slot: LiveSlot, fault: str, now: Now) -> None:
    quarantine.faulted(cluster, slot.node, fault, now)
    slot_ended(cluster, slot, None, now)


def runner_faulted(cluster: Cluster, slot: LiveSlot, fault: str, now: Now) -> None:
    """A runner that is a user's speaks only for that user, who may have a quota of their own."""
    owner = slot.job.record.owner if slot.node.record.info.isolates else None
    quarantine.faulted(cluster, slot.node, fault, now, owner)


def noted(cluster: Cluster, slot: LiveSlot, batch: int, note: Note) -> bool:
    """Says whether the client should hear of it."""
    if note.kind is NoteKind.READY and slot.is_wide:
        if slot.record.ready is None and not slot.record.closing:
            cluster.change_slot(slot, ready=note.number)
            wide_attempts.begin_if_ready(cluster, slot)
        return False
    if note.kind is NoteKind.READY:
        is_news = slot.record.ready is None
        cluster.change_slot(slot, ready=note.number)
    elif note.kind is NoteKind.SETUP_FAILED:
        is_news = slot.record.node not in slot.job.refused_by
        if is_news:
            setup_slots.setup_failed(cluster, slot)
    else:
        is_news = note.task is None or note.task in slot.batches.get(batch, ())
    if is_news:
        slot.job.notes += 1
    return is_news


def _keep_if_withdrawing(job: LiveJob, task: int) -> None:
    """It was to be cancelled unless it had started. It has, so it goes on with its retries and reruns."""
    state = job.tasks[task]
    if state.phase is Phase.WITHDRAWING:
        job.tasks.set(task, task + 1, replace(state, phase=Phase.SENT))


def _shrink(cluster: Cluster, slot: LiveSlot, batch: int, rest: range) -> None:
    if rest:
        slot.batches[batch] = rest
    else:
        del slot.batches[batch]
    running = slot.record.running
    if running is not None and any(running in held for held in slot.batches.values()):
        cluster.change_slot(slot)
    else:
        slot.late = False
        cluster.change_slot(slot, running=None, running_since=None)


def _count_usage(cluster: Cluster, slot: LiveSlot, usage: list[Usage]) -> None:
    """On the slot, so that a report need not read every attempt."""
    record = slot.record
    cpu_s = record.cpu_s
    unmeasured_s = record.unmeasured_s
    peak_byte_s = record.peak_byte_s
    peak_known_s = record.peak_known_s
    for used in usage:
        if used.cpu_s is None:
            unmeasured_s += used.wall_s
        else:
            cpu_s += used.cpu_s
        if used.peak_memory_bytes:
            peak_byte_s += used.peak_memory_bytes * used.wall_s
            peak_known_s += used.wall_s
    cluster.change_slot(
        slot, cpu_s=cpu_s, unmeasured_s=unmeasured_s, peak_byte_s=peak_byte_s, peak_known_s=peak_known_s
    )


def _learn(cluster: Cluster, slot: LiveSlot, ending: Ending, took_s: float, now: Now) -> None:
    batching.measure(slot.job, took_s)
    unbooked_memory.learn(cluster, slot, ending.cause)
    slot.node.used_at = now.wall
    if ending.cause is Cause.SUCCESS:
        slot.node.has_worked = True
    if ending.cause not in _CUT_SHORT and not _is_from_outside(slot, ending):
        runtime_estimates.learn(cluster, slot.job, took_s)


def _is_from_outside(slot: LiveSlot, ending: Ending) -> bool:
    """On somebody else's machine, such a signal is its owner or its shutdown far more often than the task."""
    return (
        ending.cause is Cause.SIGNAL
        and ending.signal in _FROM_OUTSIDE
        and slot.node.record.grant.is_temporary
    )


def _killed_itself(
    cluster: Cluster, slot: LiveSlot, task: int, ending: Ending, took_s: float, now: Now
) -> bool:
    """If not, its node is quarantined."""
    job = slot.job
    if slot.node.blameless or retries.wants_spot_machines(slot):  # machines that go at any time
        quarantine.quarantine(cluster, slot.node, f"a task was killed from outside by {ending.kind}", now)
        return False
    death = Death(slot.record.node, ending.kind, took_s)
    is_last = job.tasks[task].losses >= cluster.tuning.max_reruns and task in job.deaths
    return quarantine.killed(cluster, job, task, death, now, is_last=is_last)


def _avoid_ending_nodes(cluster: Cluster, slot: LiveSlot) -> None:
    """The task would only be warned and stopped there again. The nodes of one allocation end together."""
    key = peers.key_of(slot.node.record)
    for name, node in cluster.nodes.items():
        if node.record.ends_at and (
            node is slot.node or (key.allocation and peers.key_of(node.record) == key)
        ):
            cluster.add_refusal(slot.job, name, "ends too soon for the job's tasks")
            batching.renew_slots(cluster, slot.job, name)


def _requeued(cluster: Cluster, slot: LiveSlot, tasks: range, ending: Ending, usage: list[Usage]) -> None:
    was = slot.job.tasks[tasks.start]
    attempt = was.attempts + 1
    slot.job.tasks.set(tasks.start, tasks.stop, was.off_slot(Phase.READY, attempts=attempt))
    detail = f"it was requeued after {ending.kind}" if ending.cause is Cause.EXIT_CODE else "it was requeued"
    if slot.stopped_by:
        detail += f": {_outgrown(slot.stopped_by)}"
    ending = replace(ending, cause=Cause.CANCELLED, detail=detail)
    cluster.events.append(
        AttemptsEnded(
            slot.record.job,
            tasks.start,
            tasks.stop,
            attempt,
            ending,
            final=False,
            slot=slot.record.id,
            usage=usage,
        )
    )


def _outgrown(limit: OverLimit) -> str:
    had = format_size(int(limit.held))
    return f"{limit.rule} and had {had}, which kept others waiting; book what it needs with --mem"


def _failed(cluster: Cluster, slot: LiveSlot, report: TasksEnded, ending: Ending, now: Now) -> None:
    """The report is of one task."""
    job = slot.job
    task = report.first
    [usage] = report.usage
    if slot.stopped_by and ending.cause is Cause.OUT_OF_MEMORY:
        ending = replace(ending, detail=_outgrown(slot.stopped_by))
    ending = machine_ends.judged(slot, task, ending, usage, now)
    state = retries.after_failure(cluster, slot, job.tasks[task], ending)
    if ending.node_ends:
        _avoid_ending_nodes(cluster, slot)
    if state.doublings:
        job.tell_groups_apart()
    job.tasks.set(task, task + 1, state)
    if state.phase is Phase.BACKOFF:
        times = (
            retries.count_preemption(job, usage.wall_s) if ending.cause is Cause.PREEMPTED else state.failures
        )
        retries.back_off(cluster, job, range(task, task + 1), times, now)
    if state.phase is Phase.CANCELLED:
        ending = Ending(Cause.CANCELLED, ending.exit_code, ending.signal)
    elif ending.cause is Cause.CANCELLED:
        ending = Ending(Cause.NODE_LOST, detail=ending.detail or f"{slot.record.node} was drained")
    elif ending.cause is Cause.PREEMPTED:
        ending = replace(ending, detail=f"job {slot.record.preempted_for} needed its place")
    elif ending.cause is not Cause.NODE_LOST and state.phase is not Phase.READY:
        quarantine.failed(cluster, job, slot.node, usage.wall_s, ending.public_kind, now)
    is_final = state.phase in (Phase.FAILED, Phase.CANCELLED)
    cluster.events.append(
        AttemptsEnded(
            job.record.id,
            task,
            task + 1,
            state.attempts,
            ending,
            is_final,
            slot.record.id,
            [usage],
            report.values,
            report.reported,
        )
    )
    if is_final:
        call_inputs.did_not_succeed(cluster, job, range(task, task + 1))
        cluster.note_ended(job, range(task, task + 1))

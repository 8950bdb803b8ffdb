"""What users do to jobs, and how jobs end.

Every function here checks first and changes afterwards, so a refusal leaves the cluster as it was.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from rota.core.scheduler import batching
from rota.core.state import scheduling_classes
from rota.core.state.cluster import Cluster, LiveJob, Now
from rota.core.state.taskmap import TaskMap
from rota.errors import RefusedError
from rota.model.events import AttemptsEnded, BatchRecalled, TasksRetried
from rota.model.input_limits import MAX_TASKS, check_count
from rota.model.jobs.job import After, Counts, Job, JobPolicy, State, Trouble
from rota.model.jobs.tasks import FINAL, ON_SLOT, Cause, Ending, Phase, TaskState
from rota.model.units import counted

# The states of jobs that have finished, and so have left the core.
Finished = Mapping[int, State]


def submit(
    cluster: Cluster,
    name: str,
    owner: str,
    policy: JobPolicy,
    total: int | None,
    finished: Finished,
    now: Now,
    ancestors: tuple[int, ...] = (),
) -> LiveJob:
    """Add a job of `total` commands or, with None, an open job of calls."""
    cluster.last_job += 1
    calls = total is None
    record = Job(
        cluster.last_job,
        name,
        owner,
        policy,
        now.wall,
        calls,
        open=calls,
        waits_for=policy.after,
        ancestors=ancestors,
    )
    job = cluster.add_job(LiveJob(record, TaskMap(), cluster.user(owner)))
    if total:
        job.tasks.extend(total)
    follow_dependencies(cluster, job, finished)
    return job


def add_calls(
    cluster: Cluster,
    job: LiveJob,
    writer: str,
    first: int,
    stop: int,
    weight_bytes: int,
    node: str | None = None,
) -> bool:
    """Add calls at the end of a job. False means that they were a repeat."""
    record, total = job.record, job.tasks.total
    if writer == record.writer and stop <= total:
        return False
    if record.cancelled_because:
        raise RefusedError(f"job {record.id} takes no more calls: {record.cancelled_because}")
    if first != total:
        raise RefusedError(f"another client has added calls to job {record.id}", "attach to it again")
    check_count("calls in one job", stop, MAX_TASKS)
    job.tasks.extend(stop - first)
    job.tasks.pin(first, stop, node)
    job.apart |= node is not None
    cluster.replan |= record.policy.constraints.forked and not record.open
    batching.weigh(job, stop, weight_bytes)
    cluster.change_job(job, writer=writer, open=True)
    return True


def close(cluster: Cluster, job: LiveJob) -> None:
    cluster.change_job(job, open=False)


def hold(cluster: Cluster, job: LiveJob, because: str | None = None, trouble: Trouble | None = None) -> None:
    cluster.change_job(job, held=True, held_because=because, held_for=trouble, ready_at=None)
    for slot in job.busy.values():
        cluster.events.extend(BatchRecalled(slot.record, batch) for batch in slot.batches)


def release(cluster: Cluster, job: LiveJob) -> None:
    cluster.change_job(job, held=False, held_because=None, held_for=None)
    cluster.replan |= job.record.policy.constraints.forked


def alter(cluster: Cluster, job: LiveJob, policy: JobPolicy) -> None:
    """Tasks that run keep what they have. The terms must have passed `admission`."""
    was = job.record.policy
    if (was.request, was.queue, was.constraints) != (policy.request, policy.queue, policy.constraints):
        renew_slots(cluster, job)
    scheduling_classes.leave(job)
    cluster.change_job(job, policy=policy)
    cluster.reconsider()


def cancel(cluster: Cluster, job: LiveJob, because: str, trouble: Trouble | None = None) -> None:
    if not job.record.cancelled_because:
        cluster.change_job(job, cancelled_because=because, cancelled_for=trouble)
    close(cluster, job)
    cancel_tasks(cluster, job, 0, job.tasks.total, kill=True)


def cancel_tasks(cluster: Cluster, job: LiveJob, first: int, stop: int, *, kill: bool) -> None:
    """Tasks on a slot stay unfinished until its runner says that they are off it."""
    for low, high, task_state in job.tasks.runs(first, stop):
        if task_state.phase in ON_SLOT and task_state.phase is not Phase.STOPPING:
            job.tasks.set(low, high, replace(task_state, phase=Phase.STOPPING if kill else Phase.WITHDRAWING))
            slot = cluster.slots[task_state.slot].record
            cluster.events.append(BatchRecalled(slot, task_state.batch, (low, high) if kill else (0, 0)))
        elif task_state.phase in (Phase.READY, Phase.BACKOFF):
            cancel_unstarted(cluster, job, low, high, task_state)
    cluster.change_job(job)


def cancel_unstarted(cluster: Cluster, job: LiveJob, first: int, stop: int, task_state: TaskState) -> None:
    job.tasks.set(first, stop, TaskState(Phase.CANCELLED, task_state.attempts))
    cluster.events.append(AttemptsEnded(job.record.id, first, stop, 0, Ending(Cause.CANCELLED)))


def requeue(cluster: Cluster, job: LiveJob, span: range) -> int:
    """Stop the running tasks, and give their number. However they then end, they wait again at no cost."""
    chosen = {
        task: slot.record
        for slot in job.busy.values()
        if (task := slot.record.running) is not None and task in span and job.tasks[task].phase is Phase.SENT
    }
    if not chosen:
        raise RefusedError(f"job {job.record.id} has no running task there")
    for task, slot in chosen.items():
        cluster.events.append(BatchRecalled(slot, job.tasks[task].batch, (task, task + 1)))
    cluster.change_job(job, requeued=tuple({*job.record.requeued, *chosen}))
    return len(chosen)


def to_retry(record: Job, tasks: TaskMap, span: range, *, cancelled: bool) -> list[range]:
    """The failed tasks in the span. What was cancelled for a dependency comes back as a whole, whatever the span."""
    if record.stranded and not (cancelled and len(span) == tasks.total):
        return [range(first, stop) for first, stop in record.stranded]
    phases = (Phase.FAILED, Phase.CANCELLED) if cancelled else (Phase.FAILED,)
    runs = tasks.runs(span.start, span.stop)
    return [range(first, stop) for first, stop, task_state in runs if task_state.phase in phases]


def nothing_to_retry(record: Job, tasks: TaskMap, span: range) -> RefusedError:
    runs = tasks.runs(span.start, span.stop)
    left = sum(stop - first for first, stop, task_state in runs if task_state.phase is Phase.CANCELLED)
    hint = f"--cancelled also runs its {counted(left, 'cancelled task')} again" if left else None
    there = " among those" * (len(span) < tasks.total)
    return RefusedError(f"job {record.id} has no failed task to retry{there}", hint)


def awaited_again(record: Job) -> tuple[After, ...]:
    """A job that has never started waits for all its dependencies anew, since some may be running again."""
    return record.policy.after if record.started_at is None else record.waits_for


def retry(cluster: Cluster, job: LiveJob, spans: list[range], finished: Finished) -> None:
    """Run these tasks again, with a fresh budget. The spans come from `to_retry`."""
    for span in spans:
        for first, stop, task_state in job.tasks.runs(span.start, span.stop):
            job.tasks.set(first, stop, TaskState(Phase.READY, task_state.attempts))
            cluster.events.append(TasksRetried(job.record.id, first, stop))
    job.refused_by.clear()
    waits_for = awaited_again(job.record)
    cluster.change_job(
        job, cancelled_because=None, cancelled_for=None, stranded=(), waits_for=waits_for, state=State.WAITING
    )
    follow_dependencies(cluster, job, finished)


def renew_slots(cluster: Cluster, job: LiveJob, node: str | None = None) -> None:
    """The job's code or request has changed, and its runners and workers hold the old. They get no further task."""
    for slot in job.slots.values():
        if not slot.record.closing and node in (None, slot.record.node):
            cluster.events.extend(BatchRecalled(slot.record, batch) for batch in slot.batches)
            batching.release(cluster, slot)


def follow_dependencies(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    for after in job.record.waits_for:
        if after.job not in finished:
            cluster.dependents.setdefault(after.job, []).append(job.record.id)
    _judge_dependencies(cluster, job, finished)


def _judge_dependencies(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    unmet = tuple(a for a in job.record.waits_for if not (a.job in finished and a.on.met_by(finished[a.job])))
    cluster.change_job(job, waits_for=unmet)
    if never := next((after for after in unmet if after.job in finished), None):
        state = finished[never.job]
        ended = "was cancelled" if state is State.CANCELLED else state
        _strand(cluster, job)
        cancel(cluster, job, f"it was to run on the {never.on} of job {never.job}, which {ended}")


def _strand(cluster: Cluster, job: LiveJob) -> None:
    """Note which tasks a retry of the dependency is to bring back."""
    record = job.record
    # A job with a terminal, or one that was still taking calls, is nothing without the client that now leaves.
    if not (record.cancelled_because or record.open or record.policy.interactive):
        spans = (
            (first, stop) for first, stop, task_state in job.tasks.runs() if task_state.phase is Phase.READY
        )
        cluster.change_job(job, stranded=tuple(spans))


def settle(cluster: Cluster, job: LiveJob, now: Now) -> None:
    """Bring the job's record up to date. It finishes once its slots are gone too, so nothing is left."""
    if job.scheduling_class and not job.can_start:
        scheduling_classes.leave(job)
        cluster.replan = True  # room may have been kept for it
    record, counts = job.record, job.tasks.counts
    unfinished = job.tasks.unfinished
    running = len(job.busy)
    tasks = Counts(job.tasks.total, unfinished - running, running, *(counts[phase] for phase in FINAL))
    if unfinished or record.open or job.slots or job.setup_slots:
        ending = not unfinished and not record.open
        if ending and not job.slots and not all(slot.record.closing for slot in job.setup_slots.values()):
            cluster.replan = True
        state = State.RUNNING if running or ending else State.HELD if record.held else State.WAITING
        job.record = replace(record, state=state, tasks=tasks, ended_at=None)
        return
    if record.cancelled_because or (tasks.cancelled and not tasks.failed):
        state = State.CANCELLED
    else:
        state = State.FAILED if tasks.failed else State.SUCCEEDED
    ended_at = record.ended_at or now.wall
    held = record.held and bool(record.stranded)  # it comes back without being asked, so as it was
    job.record = replace(record, state=state, tasks=tasks, ended_at=ended_at, held=held, ready_at=None)
    cluster.remove_job(job)
    for waiter in cluster.dependents.pop(record.id, ()):
        if waiter in cluster.jobs:
            _judge_dependencies(cluster, cluster.jobs[waiter], {record.id: state})

"""Running a task again: by itself after a failure or a loss, or because a user asks."""

import heapq

from rota.core.jobs.dependencies import Finished, awaited_again, follow_dependencies
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveSlot
from rota.core.state.taskmap import TaskMap
from rota.errors import RefusedError
from rota.model.events import BatchRecalled, TasksRetried
from rota.model.jobs.job import Job, State
from rota.model.jobs.tasks import Cause, Phase, StopReason, TaskState
from rota.model.units import counted

_SPOT_PATIENCE = 10


def after_failure(cluster: Cluster, slot: LiveSlot, was: TaskState, cause: Cause) -> TaskState:
    policy, attempts, wanted = slot.job.record.policy, was.attempts + 1, was.phase is Phase.SENT
    if cause in (Cause.CANCELLED, Cause.NODE_LOST) and not wanted:
        return TaskState(Phase.CANCELLED, attempts)
    # If it was stopped although it is wanted, its node is being drained.
    if cause is Cause.CANCELLED or (cause is Cause.NODE_LOST and slot.node.blameless):
        if policy.rerun:
            return TaskState(Phase.READY, attempts, was.failures, was.losses)
    elif cause is Cause.NODE_LOST:
        # A spot machine's tasks are often killed before the cloud says that it has taken it back.
        most = cluster.tuning.max_reruns * (
            1 if policy.constraints.cloud_options.max_price is None else _SPOT_PATIENCE
        )
        if policy.rerun and was.losses < most:
            return TaskState(Phase.READY, attempts, was.failures, was.losses + 1)
    elif wanted and was.failures < policy.retries:
        return TaskState(Phase.BACKOFF, attempts, was.failures + 1, was.losses)
    return TaskState(Phase.FAILED, attempts)


def back_off(cluster: Cluster, job: LiveJob, first: int, stop: int, task_state: TaskState, now: Now) -> None:
    tuning = cluster.tuning
    pause_s = min(tuning.first_backoff_s * 2 ** (task_state.failures - 1), tuning.max_backoff_s)
    heapq.heappush(
        cluster.backoffs, (now.monotonic + pause_s, job.record.id, first, stop, task_state.attempts)
    )


def end_backoffs(cluster: Cluster, now: Now) -> None:
    while cluster.backoffs and cluster.backoffs[0][0] <= now.monotonic:
        _, job_id, first, stop, attempts = heapq.heappop(cluster.backoffs)
        if job := cluster.jobs.get(job_id):
            for low, high, was in job.tasks.runs(first, stop):
                if was.phase is Phase.BACKOFF and was.attempts == attempts:
                    job.tasks.set(low, high, TaskState(Phase.READY, attempts, was.failures, was.losses))
                    cluster.change_job(job)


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
        cluster.events.append(
            BatchRecalled(slot, job.tasks[task].batch, (task, task + 1), StopReason.REQUEUED)
        )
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

"""Jobs that run after other jobs, or after single tasks of them.

A job's `waits_for` holds the dependencies that are not met yet. When one of them ends in the wrong way, the job is
cancelled and its tasks are noted as *stranded*, so that a retry of the dependency can bring them back.
Those that go task by task are in `paired_tasks.py`.
"""

from collections.abc import Mapping

from rota.core.jobs import cancellation, paired_tasks
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.jobs.job import After, Job, State
from rota.model.jobs.tasks import Phase, TaskId

# The states of jobs that have finished, and so have left the core, and of tasks of such jobs.
Finished = Mapping[int | TaskId, State]


def follow(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    """For a job that is new or has come back."""
    known = dict(finished)
    for after in job.record.waits_for:
        other = cluster.jobs.get(after.job)
        if other and after.position is not None:
            state = State.of_task(other.tasks[after.position].phase)
            if state.finished:
                known[after.awaited] = state
            else:
                cluster.followers_of(other).awaited.add(after.position)
        if after.awaited not in known:
            cluster.dependents.setdefault(after.awaited, []).append(job.record.id)
    _judge(cluster, job, known)


def tell_dependents(cluster: Cluster, finished: Job) -> None:
    _tell(cluster, finished.id, finished.state)


def pass_on_endings(cluster: Cluster) -> None:
    """Of tasks. Each may end others in turn, so they queue. One that has been retried since counts as unfinished."""
    while cluster.ended_tasks:
        job, span = cluster.ended_tasks.popleft()
        paired_tasks.counterparts_ended(cluster, job, span)
        awaited = cluster.followers_of(job).awaited
        for position in sorted(span if len(span) < len(awaited) else awaited):
            state = State.of_task(job.tasks[position].phase)
            if state.finished and position in awaited:
                awaited.remove(position)
                _tell(cluster, TaskId(job.record.id, position), state)


def awaited_again(record: Job) -> tuple[After, ...]:
    """A job that has never started waits for all its dependencies anew, since some may be running again."""
    return record.policy.after_as_whole if record.started_at is None else record.waits_for


def _tell(cluster: Cluster, awaited: int | TaskId, state: State) -> None:
    for key in cluster.dependents.pop(awaited, ()):
        if key in cluster.jobs:
            _judge(cluster, cluster.jobs[key], {awaited: state})


def _judge(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    unmet = tuple(after for after in job.record.waits_for if not _is_met(after, finished))
    cluster.change_job(job, waits_for=unmet)
    never = next((after for after in unmet if after.awaited in finished), None)
    if never:
        state = finished[never.awaited]
        ended = "was cancelled" if state is State.CANCELLED else state
        _strand(cluster, job)
        cancellation.cancel(
            cluster, job, f"it was to run on the {never.on} of {never.subject}, which {ended}"
        )


def _is_met(after: After, finished: Finished) -> bool:
    return after.awaited in finished and after.on.met_by(finished[after.awaited])


def _strand(cluster: Cluster, job: LiveJob) -> None:
    record = job.record
    # A job with a terminal, or one that was still taking calls, is nothing without the client that now leaves.
    if record.cancelled_because or record.open or record.policy.interactive:
        return
    unstarted = job.tasks.spans_in(range(job.tasks.total), Phase.READY, Phase.BLOCKED)
    cluster.change_job(job, stranded=tuple((span.start, span.stop) for span in unstarted))

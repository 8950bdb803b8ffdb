"""Jobs that run after other jobs."""

from collections.abc import Mapping

from rota.core.jobs.cancellation import cancel
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.jobs.job import After, Job, State
from rota.model.jobs.tasks import Phase

# The states of jobs that have finished, and so have left the core.
Finished = Mapping[int, State]


def follow_dependencies(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    for after in job.record.waits_for:
        if after.job not in finished:
            cluster.dependents.setdefault(after.job, []).append(job.record.id)
    judge_dependencies(cluster, job, finished)


def judge_dependencies(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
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


def awaited_again(record: Job) -> tuple[After, ...]:
    """A job that has never started waits for all its dependencies anew, since some may be running again."""
    return record.policy.after if record.started_at is None else record.waits_for

"""Jobs that run after other jobs.

A job's `waits_for` holds the dependencies that are not met yet. When one of them ends in the wrong way, the job is
cancelled and its tasks are noted as *stranded*, so that a retry of the dependency can bring them back.
"""

from collections.abc import Mapping

from rota.core.jobs import cancellation
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.jobs.job import After, Job, State
from rota.model.jobs.tasks import Phase

# The states of jobs that have finished, and so have left the core.
Finished = Mapping[int, State]


def follow(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    """For a job that is new or has come back."""
    for after in job.record.waits_for:
        if after.job not in finished:
            cluster.dependents.setdefault(after.job, []).append(job.record.id)
    _judge(cluster, job, finished)


def tell_dependents(cluster: Cluster, finished: Job) -> None:
    for key in cluster.dependents.pop(finished.id, ()):
        if key in cluster.jobs:
            _judge(cluster, cluster.jobs[key], {finished.id: finished.state})


def awaited_again(record: Job) -> tuple[After, ...]:
    """A job that has never started waits for all its dependencies anew, since some may be running again."""
    return record.policy.after if record.started_at is None else record.waits_for


def _judge(cluster: Cluster, job: LiveJob, finished: Finished) -> None:
    unmet = tuple(after for after in job.record.waits_for if not _is_met(after, finished))
    cluster.change_job(job, waits_for=unmet)
    never = next((after for after in unmet if after.job in finished), None)
    if never:
        state = finished[never.job]
        ended = "was cancelled" if state is State.CANCELLED else state
        _strand(cluster, job)
        cancellation.cancel(
            cluster, job, f"it was to run on the {never.on} of job {never.job}, which {ended}"
        )


def _is_met(after: After, finished: Finished) -> bool:
    return after.job in finished and after.on.met_by(finished[after.job])


def _strand(cluster: Cluster, job: LiveJob) -> None:
    record = job.record
    # A job with a terminal, or one that was still taking calls, is nothing without the client that now leaves.
    if record.cancelled_because or record.open or record.policy.interactive:
        return
    ready = [(first, stop) for first, stop, state in job.tasks.runs() if state.phase is Phase.READY]
    cluster.change_job(job, stranded=tuple(ready))

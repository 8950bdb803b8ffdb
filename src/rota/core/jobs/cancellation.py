"""Cancelling a job, or some of its tasks."""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.events import AttemptsEnded, BatchRecalled
from rota.model.jobs.job import Trouble
from rota.model.jobs.tasks import Cause, Ending, Phase, TaskState


def cancel(cluster: Cluster, job: LiveJob, because: str, trouble: Trouble | None = None) -> None:
    if not job.record.cancelled_because:
        cluster.change_job(job, cancelled_because=because, cancelled_for=trouble)
    cluster.change_job(job, open=False)
    cancel_tasks(cluster, job, 0, job.tasks.total, kill=True)


def cancel_tasks(cluster: Cluster, job: LiveJob, first: int, stop: int, *, kill: bool) -> None:
    """Without `kill`, those that have started run on. One on a slot is unfinished until its runner says it is off."""
    for low, high, state in job.tasks.runs(first, stop):
        if state.phase in (Phase.READY, Phase.BACKOFF):
            cancel_unstarted(cluster, job, low, high, state)
        elif state.phase in (Phase.SENT, Phase.WITHDRAWING):
            slot = cluster.slots[state.slot].record
            if kill:
                job.tasks.set(low, high, replace(state, phase=Phase.STOPPING))
                cluster.events.append(BatchRecalled(slot, state.batch, (low, high)))
            else:
                job.tasks.set(low, high, replace(state, phase=Phase.WITHDRAWING))
                cluster.events.append(BatchRecalled(slot, state.batch))
    cluster.touch_job(job)


def cancel_unstarted(cluster: Cluster, job: LiveJob, first: int, stop: int, was: TaskState) -> None:
    job.tasks.set(first, stop, TaskState(Phase.CANCELLED, was.attempts))
    cluster.events.append(
        AttemptsEnded(job.record.id, first, stop, attempt=0, ending=Ending(Cause.CANCELLED))
    )

"""Cancelling a job, or some of its tasks."""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.events import AttemptsEnded, BatchRecalled
from rota.model.jobs.job import Trouble
from rota.model.jobs.tasks import ON_SLOT, Cause, Ending, Phase, TaskState


def cancel(cluster: Cluster, job: LiveJob, because: str, trouble: Trouble | None = None) -> None:
    if not job.record.cancelled_because:
        cluster.change_job(job, cancelled_because=because, cancelled_for=trouble)
    cluster.change_job(job, open=False)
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

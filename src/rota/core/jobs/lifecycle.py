"""What users do to jobs, and how jobs end.

Every function here checks first and changes afterwards, so a refusal leaves the cluster as it was.
"""

from msgspec.structs import replace

from rota.core.jobs.cancellation import cancel as cancel
from rota.core.jobs.cancellation import cancel_tasks as cancel_tasks
from rota.core.jobs.dependencies import Finished, judge_dependencies
from rota.core.jobs.dependencies import awaited_again as awaited_again
from rota.core.jobs.dependencies import follow_dependencies as follow_dependencies
from rota.core.jobs.retries import nothing_to_retry as nothing_to_retry
from rota.core.jobs.retries import requeue as requeue
from rota.core.jobs.retries import retry as retry
from rota.core.jobs.retries import to_retry as to_retry
from rota.core.scheduler import batching
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.core.state.taskmap import TaskMap
from rota.errors import RefusedError
from rota.model.events import BatchRecalled
from rota.model.input_limits import MAX_TASKS, check_count
from rota.model.jobs.job import Counts, Job, JobPolicy, State, Trouble
from rota.model.jobs.tasks import FINAL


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


def alter(cluster: Cluster, job: LiveJob, policy: JobPolicy, name: str | None = None) -> None:
    """Tasks that run keep what they have. The terms must have passed `admission`."""
    was = job.record.policy
    if (was.request, was.queue, was.constraints) != (policy.request, policy.queue, policy.constraints):
        renew_slots(cluster, job)
    scheduling_classes.leave(job)
    cluster.change_job(job, policy=policy, name=name or job.record.name)
    cluster.reconsider()


def renew_slots(cluster: Cluster, job: LiveJob, node: str | None = None) -> None:
    """The job's code or request has changed, and its runners and workers hold the old. They get no further task."""
    for slot in job.slots.values():
        if not slot.record.closing and node in (None, slot.record.node):
            cluster.events.extend(BatchRecalled(slot.record, batch) for batch in slot.batches)
            batching.release(cluster, slot)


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
            judge_dependencies(cluster, cluster.jobs[waiter], {record.id: state})

"""Checking what a job is to run after, and telling the core how that stands."""

from collections.abc import Iterable

from msgspec.structs import replace

from rota.core.inputs.jobs import AwaitCounterparts, AwaitFiles
from rota.errors import RefusedError
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After, Condition, Job, State
from rota.model.jobs.submissions import Submission
from rota.model.jobs.tasks import TaskId
from rota.server.files import lineage
from rota.server.queries import job_queries
from rota.server.writer import Writer


def resolved(writer: Writer, dependencies: Iterable[After]) -> tuple[After, ...]:
    """Each names a job that exists, and a single task also by its position."""
    found = []
    for after in dependencies:
        span = job_queries.span_of(writer, job_queries.find(writer, after.job), after.task)
        found.append(replace(after, position=None if after.task is None else span.start))
    return tuple(found)


def paired(writer: Writer, submission: Submission) -> tuple[After, ...]:
    """Every task must have its counterparts. As in Slurm, a plain job on either side makes it a wait for the whole."""
    is_sweep = submission.spec.array is not None or bool(submission.rows) or submission.total > 1
    found = []
    for after in submission.policy.after:
        if after.each and not (is_sweep and _check_counterparts(writer, submission, after.job)):
            after = replace(after, each=False)
        found.append(after)
    return tuple(found)


def _check_counterparts(writer: Writer, submission: Submission, key: int) -> bool:
    """False if that job is no sweep."""
    payloads = writer.store.payloads
    other = job_queries.find(writer, key)
    array = payloads.spec(key).array
    as_whole = f"`--after {key}` waits for all of it"
    if other.calls:
        raise RefusedError(f"job {key} runs Python calls, which cannot be waited for one by one", as_whole)
    if array is None and other.tasks.total == 1 and not payloads.inputs(key, 0, 1):
        return False
    own = Numbering(submission.spec.array, submission.total)
    if (number := own.first_missing_from(Numbering(array, other.tasks.total))) is not None:
        numbers = f"1-{other.tasks.total}" if array is None else array[:60]
        raise RefusedError(
            f"task {number} would wait for task {number} of job {key}, which has only {numbers}",
            f"give the two the same tasks; {as_whole}",
        )
    return True


def finished_states(writer: Writer, dependencies: Iterable[After]) -> dict[int | TaskId, State]:
    """Of the jobs among these that have left the core, or of their tasks."""
    return {
        after.awaited: state_of(writer, after)
        for after in dependencies
        if after.job not in writer.cluster.jobs
    }


def state_of(writer: Writer, after: After) -> State:
    job = job_queries.find(writer, after.job)
    if after.position is None:
        return job.state
    if live := writer.cluster.jobs.get(job.id):
        return State.of_task(live.tasks[after.position].phase)
    [(_, task_state)] = writer.store.records.runs(job.id, after.position, after.position + 1)
    state = State.of_task(task_state.phase)
    return state if state.finished else State.CANCELLED  # its job's record is damaged


def outcomes(writer: Writer, job: Job) -> dict[str, State]:
    """By name, of what the job runs after without needing its success."""
    awaited = (after for after in job.policy.after_as_whole if after.on is not Condition.SUCCESS)
    return {after.name: state_of(writer, after) for after in awaited}


def outcomes_by_task(writer: Writer, job: Job, span: range) -> list[dict[str, State]]:
    """The same for the counterparts of each of these tasks. Empty if all must have succeeded."""
    keys = [after.job for after in job.policy.after if after.each and after.on is not Condition.SUCCESS]
    if not keys:
        return []
    numbers = map(job_queries.numbering(writer, job).number, span)
    others = {key: job_queries.numbering(writer, job_queries.find(writer, key)) for key in keys}
    counterparts = (
        [After(key, task=number, position=other.position(number)) for key, other in others.items()]
        for number in numbers
    )
    return [{after.name: state_of(writer, after) for after in each} for each in counterparts]


def await_tasks_and_files(writer: Writer, job: Job, spans: list[range]) -> None:
    """For the tasks of a job that has just been submitted or retried."""
    if lineage.has_copies(writer, job):
        writer.apply(AwaitFiles(job.id))
    if pairing := writer.store.records.pairing(job):
        writer.apply(AwaitCounterparts(job.id, pairing, spans))

"""Where tasks stand: those of many jobs in one answer, or a page of one job's."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from rota.errors import DamagedError, NotFoundError
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import Job, State
from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import FINAL, Phase
from rota.model.views import Status, Tasks
from rota.server.auth.guard import Caller
from rota.server.queries import job_details, job_queries
from rota.server.writer import Writer
from rota.wire.api import AskStatus, StatusPage, TaskPage

_ROWS_IN_A_PAGE = 10_000
_TASKS_TOGETHER = _RUNS_AT_ONCE = 1_000
_MOST_RUNS = 50_000  # that one page of a job's tasks looks through


def page(writer: Writer, caller: Caller, asked: AskStatus) -> StatusPage:
    found = StatusPage([], [])
    rows_left = _ROWS_IN_A_PAGE
    first = asked.first_task
    states = [state for state in State if asked.finished or not state.finished]
    for key in asked.jobs:
        try:
            job = job_queries.find(writer, key)
            spec = writer.store.payloads.spec(key)
        except (NotFoundError, DamagedError):
            found.unknown.append(key)
            continue
        may_read = caller.acts_for(job.owner)
        batch_compat = spec.program.batch_compat if isinstance(spec.program, Command) else None
        if batch_compat and not may_read:
            batch_compat = batch_compat.for_others()
        array = spec.array is not None or job.tasks.total > 1 or job.calls
        status = Status(job_queries.job_view(writer, job), array, [], batch_compat)
        found.statuses.append(status)
        for position, rows in _tasks(writer, job, Numbering(spec.array), first, states, may_read):
            if rows_left <= 0:
                return StatusPage(found.statuses, found.unknown, (key, position))
            status.tasks.extend(rows)
            rows_left -= len(rows)
        first = 0
    return found


def of_job(
    writer: Writer, caller: Caller, job: Job, states: Collection[State], first: int, limit: int
) -> TaskPage:
    found: list[Tasks] = []
    numbering = job_queries.numbering(writer, job)
    may_read = caller.acts_for(job.owner)
    values_of = job_details.parameters_by_number(writer, job)
    for looked, (position, rows) in enumerate(_tasks(writer, job, numbering, first, states, may_read, limit)):
        if looked >= _MOST_RUNS or (found and len(found) + len(rows) > limit):
            return TaskPage(found, position)
        found += (
            replace(row, parameters=values_of(row.first)) if may_read and row.first == row.last else row
            for row in rows
        )
    return TaskPage(found, None)


def _tasks(
    writer: Writer,
    job: Job,
    numbering: Numbering,
    first: int,
    states: Collection[State],
    may_read: bool,
    together: int = _TASKS_TOGETHER,
) -> Iterator[tuple[int, list[Tasks]]]:
    """Stretches of tasks, each with the position where it starts. Those in other states are empty."""
    unstarted = State.HELD if job.held else State.WAITING
    for runs in writer.store.records.run_pages(job.id, first, job.tasks.total, _RUNS_AT_ONCE):
        for start, stop, task_state in runs:
            is_final = task_state.phase in FINAL
            state = State(task_state.phase.shown) if is_final else unstarted
            if state not in states and not (task_state.slot and State.RUNNING in states):
                yield start, []
            elif not (task_state.slot or (is_final and task_state.attempts)):
                ranges = numbering.ranges(start, stop)
                yield start, [Tasks(each[0], each[-1], each.step, state) for each in ranges]
            else:
                for low in range(start, stop, together):
                    span = range(low, min(low + together, stop))
                    rows = _tried(writer, job, numbering, span, state, task_state.phase, may_read)
                    yield low, [row for row in rows if row.state in states]


def _tried(
    writer: Writer, job: Job, numbering: Numbering, span: range, state: State, phase: Phase, may_read: bool
) -> Iterator[Tasks]:
    attempts = job_queries.attempts_in(writer, job, span, numbering)
    if not may_read:
        attempts = job_queries.attempts_for_others(attempts)
    latest = {attempt.task: attempt for attempt in attempts}
    for number in map(numbering.number, span):
        attempt = latest.get(number)
        if not state.finished and attempt and attempt.cause is None:
            yield Tasks(number, number, 1, State.RUNNING, attempt, phase is Phase.STOPPING)
        else:
            yield Tasks(number, number, 1, state, attempt if state.finished else None)

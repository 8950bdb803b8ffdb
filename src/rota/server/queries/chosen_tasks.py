"""Finding the tasks that a request has chosen by their numbers, states or failures."""

from collections.abc import Iterator

from rota.errors import NotFoundError
from rota.model.input_limits import MAX_ROWS, check_count
from rota.model.jobs.arrays import Numbering, unstepped
from rota.model.jobs.job import Job, State
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.tasks import FINAL, joined, spans_of, without
from rota.server.queries import job_queries
from rota.server.writer import Writer

_RUNS_AT_ONCE = 1_000


def of_request(writer: Writer, job: Job, task: int | None, choice: TaskChoice | None) -> list[range]:
    return joined(spans(writer, job, choice)) if choice else [job_queries.span_of(writer, job, task)]


def spans(writer: Writer, job: Job, choice: TaskChoice, first: int = 0) -> Iterator[range]:
    """Their positions in order, from `first` on. They are read only as they are asked for."""
    for numbered in _numbered(writer, job, choice.tasks):
        span = range(max(numbered.start, first), numbered.stop)
        if choice.groups and (State.FAILED in choice.states or not choice.states):
            failed = writer.store.failures.in_span(job.id, span)
            yield from (range(task, task + 1) for task, signature in failed if signature in choice.groups)
        elif choice.states and not choice.groups:
            yield from _in_states(writer, job, span, choice.states)
        elif span and not choice.groups:
            yield span


def running(writer: Writer, job: Job) -> set[int]:
    live = writer.cluster.jobs.get(job.id)
    slots = live.busy.values() if live else ()
    return {slot.record.running for slot in slots if slot.record.running is not None}


def _numbered(writer: Writer, job: Job, numbers: str | None) -> list[range]:
    if numbers is None:
        return [range(job.tasks.total)]
    asked = Numbering(numbers)
    own = Numbering(writer.store.payloads.spec(job.id).array, job.tasks.total)
    found = [pair.other for pair in asked.pairs(range(asked.total), own)]
    if not found:
        raise NotFoundError(
            f"job {job.id} has no task among {numbers[:60]}", f"`rota show {job.id}` lists its tasks"
        )
    check_count("separate tasks", sum(len(positions) for positions in found if positions.step > 1), MAX_ROWS)
    return joined(span for positions in found for span in unstepped(positions))


def _in_states(writer: Writer, job: Job, span: range, states: tuple[State, ...]) -> Iterator[range]:
    started = running(writer, job)
    wants_unstarted = State.WAITING in states or (job.held and State.HELD in states)
    for page in writer.store.records.run_pages(job.id, span.start, span.stop, _RUNS_AT_ONCE):
        for first, stop, task_state in page:
            run = range(first, stop)
            if task_state.phase in FINAL:
                yield from [run] * (State.of_task(task_state.phase) in states)
                continue
            runs_now = spans_of(task for task in started if task in run) if task_state.slot else []
            waiting = without([run], runs_now)
            yield from joined(runs_now * (State.RUNNING in states) + waiting * wants_unstarted)

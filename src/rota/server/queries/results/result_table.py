"""A job's table of results, and what its tasks used. Each is read in steps, between which the server goes on."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator

import msgspec

from rota.model.input_limits import MAX_COLUMNS, MAX_ID
from rota.model.jobs.job import Job, State
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import FINAL, Cause, Phase
from rota.model.results import table
from rota.model.results.sizing import Used
from rota.model.results.table import Columns, ResultPage, ResultRow, Scalar
from rota.server.queries import chosen_tasks
from rota.server.queries.results.task_values import TaskValues
from rota.server.writer import Writer

_REPORT = msgspec.json.Decoder(dict[str, Scalar] | list[str] | int | float)
_STEP_TASKS = 500
_PAGE_TASKS = 5_000
_PAGE_BYTES = 4 << 20
_STEADY_S = 1  # a shorter task says little of its CPUs
_COMPARED_TEXTS = 10_000


def report_in(encoded: bytes) -> tuple[dict[str, Scalar], str | None]:
    """The values, or else what was wrong with them."""
    if not encoded:
        return {}, None
    try:
        report = _REPORT.decode(encoded)
    except ValueError:
        return {}, "what it reported cannot be read"
    if isinstance(report, list):
        return {}, " ".join(report)
    return report if isinstance(report, dict) else {"result": report}, None


async def page(writer: Writer, job: Job, choice: TaskChoice, first: int) -> ResultPage:
    values = TaskValues(writer.store, job.id, writer.store.payloads.spec(job.id))
    rows: list[ResultRow] = []
    size_bytes = 0
    for span in _steps(chosen_tasks.spans(writer, job, choice, first)):
        if len(rows) >= _PAGE_TASKS or size_bytes >= _PAGE_BYTES:
            return ResultPage(rows, span.start)
        more = _rows(writer, job, values, span)
        size_bytes += len(msgspec.json.encode(more))
        rows += more
        await asyncio.sleep(0)
    return ResultPage(rows, None)


async def as_csv(writer: Writer, job: Job) -> AsyncIterator[bytes]:
    found = (await columns(writer, job)).columns
    # With a byte-order mark, or Excel guesses the encoding.
    yield table.as_csv([[column.name for column in found]]).encode("utf-8-sig")
    cursor: int | None = 0
    while cursor is not None:
        rows, cursor = msgspec.structs.astuple(await page(writer, job, TaskChoice(), cursor))
        yield table.as_csv(table.cells(row, found) for row in rows).encode()


async def columns(writer: Writer, job: Job, stop: int = MAX_ID) -> Columns:
    spec = writer.store.payloads.spec(job.id)
    parameters = _Kinds(are_typed=isinstance(spec.program, Command))
    functions = set[str | None]()
    for given in TaskValues(writer.store, job.id, spec).pages_of_stored(min(job.tasks.total, stop)):
        for each in given:
            parameters.note(each.parameters.items())
            functions.add(each.function)
        await asyncio.sleep(0)
    for axis in spec.program.grid if isinstance(spec.program, Command) else ():
        first_number = (axis.numbers or "").split("-")[0].split(",")[0].strip()
        parameters.note((axis.name, value) for value in axis.values or [first_number])
    reported = _Kinds(are_typed=False)
    for reports in _pages_of_reports(writer, job, stop):
        for encoded in dict.fromkeys(reports):
            reported.note(report_in(encoded)[0].items())
        await asyncio.sleep(0)
    found = table.arranged(parameters.are_numbers, reported.are_numbers, has_functions=len(functions) > 1)
    return Columns(found, parameters.is_cut or reported.is_cut)


async def used(writer: Writer, job: Job) -> Used:
    found = Used()
    for rows in writer.store.results.pages_of_usage(job.id):
        for cause, usage in rows:
            found.succeeded += len(usage) * (cause == Cause.SUCCESS)
            found.ran_out_of_memory |= cause == Cause.OUT_OF_MEMORY
            found.ran_out_of_time |= cause == Cause.TIME_LIMIT
            for each in usage if cause != Cause.NODE_LOST else ():
                found.wall_s = max(found.wall_s, each.wall_s)
                found.peak_memory_bytes = max(found.peak_memory_bytes, each.peak_memory_bytes or 0)
                if each.cpu_s and each.wall_s >= _STEADY_S:
                    found.cpus = max(found.cpus, each.cpu_s / each.wall_s)
        await asyncio.sleep(0)
    return found


class _Kinds:
    """The names that tasks have, each with whether all its values are numbers."""

    def __init__(self, *, are_typed: bool) -> None:
        """`are_typed` says that the values are a command's, and so all text."""
        self.are_numbers: dict[str, bool] = {}
        self.is_cut = False
        self._are_typed = are_typed
        self._spellings: dict[tuple[str, float], str] = {}

    def note(self, values: Iterable[tuple[str, Scalar]]) -> None:
        for name, value in values:
            was = self.are_numbers.get(name)
            if was is None and len(self.are_numbers) >= MAX_COLUMNS:
                self.is_cut = True
            elif was is not False:
                self.are_numbers[name] = type(value) in (int, float) or self._may_be_number(name, value)

    def _may_be_number(self, name: str, value: Scalar) -> bool:
        if not isinstance(value, str):
            return value is None
        if not self._are_typed:
            return value in table.NOT_FINITE
        if (number := table.number_in(value)) is None:
            return not value
        # 3.1 and 3.10 are two versions.
        if "." in value and len(self._spellings) < _COMPARED_TEXTS:
            return self._spellings.setdefault((name, number), value) == value
        return True


def _pages_of_reports(writer: Writer, job: Job, stop: int) -> Iterator[list[bytes]]:
    results = writer.store.results
    if stop >= job.tasks.total:
        return results.pages_of_reports(job.id)
    return (
        [each.reported for each in results.of_span(job.id, span).values()] for span in _steps([range(stop)])
    )


def _steps(spans: Iterable[range]) -> Iterator[range]:
    for span in spans:
        for first in range(span.start, span.stop, _STEP_TASKS):
            yield range(first, min(first + _STEP_TASKS, span.stop))


def _rows(writer: Writer, job: Job, values: TaskValues, span: range) -> list[ResultRow]:
    rows = []
    outcomes = {}
    running = chosen_tasks.running(writer, job)
    unstarted = State.HELD if job.held else State.WAITING
    [runs] = writer.store.records.run_pages(job.id, span.start, span.stop, len(span))
    if any(run.task_state.phase in FINAL for run in runs):
        outcomes = writer.store.results.of_span(job.id, span)
    for first, stop, task_state in runs:
        state = State.of_task(task_state.phase) if task_state.phase in FINAL else unstarted
        for position in range(first, stop):
            parameters, function = values.of(position)
            number = values.sweep.numbering.number(position) if values.sweep else position + 1
            row = ResultRow(number, State.RUNNING if position in running else state, parameters, {}, function)
            if outcome := outcomes.get(position):
                row.reported, row.error = report_in(outcome.reported)
                if state is State.FAILED:
                    row.error = "; ".join(filter(None, [outcome.ending.message, row.error]))
                if outcome.usage:
                    row.elapsed_s = round(outcome.usage.wall_s, 6)
                    row.peak_memory_bytes = outcome.usage.peak_memory_bytes
            elif task_state.phase is Phase.SKIPPED:
                row.error = "it did not run, for want of another task's success"
            rows.append(row)
    return rows

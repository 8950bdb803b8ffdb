"""Pages of a job's output: task by task, or as it was written."""

import asyncio
from collections.abc import AsyncIterator

from rota.errors import NotFoundError, UsageError
from rota.model.dashboard_views import OutputWindow
from rota.model.jobs.job import Job
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.tasks import Stream
from rota.model.units import format_size
from rota.model.views import OutputPiece
from rota.server.queries import chosen_tasks, job_queries
from rota.server.writer import Writer
from rota.store.output import PAGE_BYTES, Piece
from rota.wire.api import OutputPage

_TASKS_IN_A_PAGE = 500
_WINDOW_BYTES = 64 << 10


def by_task(
    writer: Writer,
    job: Job,
    task: int | None,
    choice: TaskChoice,
    attempt: int | None,
    tail: int | None,
    cursor: str | None,
) -> OutputPage:
    """One attempt of each task: the given one, or its latest."""
    output = writer.store.output
    span = job_queries.span_of(writer, job, task)
    # The cursor holds the attempt, so that a retry between two pages does not mix two.
    position, chosen, after = _numbers(cursor, 3) if cursor else (span.start, 0, 0)
    if attempt and len(span) == 1 and attempt > _latest_attempt(writer, job, span.start):
        raise NotFoundError(f"that task of job {job.id} has had no attempt {attempt}")
    pieces: list[Piece] = []
    size = 0
    spans = iter([span]) if task is not None else chosen_tasks.spans(writer, job, choice, position)
    span = range(position, position)
    for _ in range(_TASKS_IN_A_PAGE):
        while position >= span.stop:
            if not (span := next(spans, range(0))):
                return _page(writer, job, pieces, None)
        if position < span.start:
            position, chosen, after = span.start, 0, 0
        found = output.next_task(job.id, position)
        if found is None:
            return _page(writer, job, pieces, None)
        position = found
        if found not in span:
            chosen = after = 0
            continue
        chosen = chosen or attempt or _latest_attempt(writer, job, found)
        if tail is None:
            read = output.of_attempt(job.id, position, chosen, after)
        else:
            read = _last_lines(output.end_of_attempt(job.id, position, chosen), tail)
        pieces += read
        size += sum(len(piece.data) for piece in read)
        if read and tail is None:
            after = read[-1].id
        else:
            position = position + 1
            chosen = 0
            after = 0
        if size >= PAGE_BYTES:
            break
    return _page(writer, job, pieces, f"{position}.{chosen}.{after}")


def as_written(
    writer: Writer, job: Job, task: int | None, tail: int | None, cursor: str | None
) -> OutputPage:
    """Every attempt's output. The pages end when the job or task has finished and all is read."""
    output = writer.store.output
    span = job_queries.span_of(writer, job, task)
    if tail is not None and cursor is None:
        if len(span) > 1:
            raise UsageError("--tail with --follow needs a single task", f"name one, like {job.id}.1")
        latest = _latest_attempt(writer, job, span.start) if span else 0
        ending = output.end_of_attempt(job.id, span.start, latest)
        return _page(writer, job, _last_lines(ending, tail), str(output.last_id(job.id)))
    [after] = _numbers(cursor or "0", 1)
    pieces = output.as_written(job.id, after)
    after = pieces[-1].id if pieces else after
    finished = after >= output.last_id(job.id) and _finished(writer, job, task)
    wanted = [piece for piece in pieces if piece.task in span]
    return _page(writer, job, wanted, None if finished else str(after))


def window(writer: Writer, job: Job, task: int, attempt: int, after: int, before: int) -> OutputWindow:
    output = writer.store.output
    position = job_queries.span_of(writer, job, task).start
    pieces = output.window(job.id, position, attempt, range(after + 1, before), _WINDOW_BYTES)
    if not pieces:
        return OutputWindow([], before, after, is_cut=False)
    is_cut = bool(output.window(job.id, position, attempt, range(after + 1, pieces[0].id), 0))
    shown = [OutputPiece(task, attempt, piece.stream, piece.data) for piece in pieces]
    return OutputWindow(shown, pieces[0].id, pieces[-1].id, is_cut)


async def whole(writer: Writer, job: int, position: int, attempt: int) -> AsyncIterator[bytes]:
    """Both streams, as they were written."""
    after = 0
    while pieces := writer.store.output.of_attempt(job, position, attempt, after):
        after = pieces[-1].id
        yield b"".join(piece.data for piece in pieces)
        await asyncio.sleep(0)


def has_news(writer: Writer, job: int, task: int | None, cursor: str | None) -> bool:
    """Whether `as_written` would give anything but this cursor again."""
    written = writer.store.output.last_id(job) > int(cursor or 0)
    return written or _finished(writer, job_queries.find(writer, job), task)


def _finished(writer: Writer, job: Job, task: int | None) -> bool:
    return (job if task is None else job_queries.task_view(writer, job, task)).state.finished


def _latest_attempt(writer: Writer, job: Job, position: int) -> int:
    [(_, task_state)] = writer.store.records.runs(job.id, position, position + 1)
    return task_state.attempts + 1 if task_state.slot else task_state.attempts


def _last_lines(pieces: list[Piece], count: int) -> list[Piece]:
    """Walks back through the pieces, counting newlines, and cuts the one in which the count runs out."""
    kept: list[Piece] = []
    ends_line = True  # the last line counts whether or not it has a newline
    for piece in reversed(pieces if count else []):
        start = len(piece.data)
        if ends_line and piece.data.endswith(b"\n"):
            start -= 1
        ends_line = ends_line and not piece.data
        while count and (start := piece.data.rfind(b"\n", 0, start)) >= 0:
            count -= 1
        if count:
            kept.append(piece)
            continue
        if rest := piece.data[start + 1 :]:
            kept.append(piece._replace(data=rest))
        break
    if count and sum(len(piece.data) for piece in pieces) >= PAGE_BYTES:
        said = f"[rota: --tail shows at most the last {format_size(PAGE_BYTES)} of a task]\n"
        kept.append(pieces[0]._replace(stream=Stream.STDERR, data=said.encode()))
    return kept[::-1]


def _numbers(cursor: str, count: int) -> list[int]:
    parts = cursor.split(".")
    if len(parts) != count or not all(part.isascii() and part.isdigit() and len(part) < 18 for part in parts):
        raise UsageError(f"{cursor[:40]!r} is not a cursor that this route gave")
    return list(map(int, parts))


def _page(writer: Writer, job: Job, pieces: list[Piece], cursor: str | None) -> OutputPage:
    number = job_queries.numbering(writer, job).number if pieces else int
    shown = [OutputPiece(number(piece.task), piece.attempt, piece.stream, piece.data) for piece in pieces]
    return OutputPage(shown, cursor, job_queries.job_view(writer, job))

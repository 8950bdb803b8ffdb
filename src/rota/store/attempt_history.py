"""Reading attempts back: in the order that they ended, by task, and the results of calls."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.dashboard_views import Stretch
from rota.model.input_limits import MAX_BATCH_TASKS
from rota.model.jobs.tasks import Cause, Ending, TaskId, Usage, Value
from rota.store.db.damage import Damage
from rota.store.db.database import Database, Statement
from rota.store.schema import IS_SKIPPED, attempts, jobs, slots, tasks

T = TypeVar("T")
ENDING = msgspec.json.Decoder(Ending)
USAGE = msgspec.msgpack.Decoder(list[Usage])
_RAW = msgspec.msgpack.Decoder(list[msgspec.Raw])
_ONE_USAGE = msgspec.msgpack.Decoder(Usage)
_VALUES = msgspec.msgpack.Decoder(list[Value])
UNREADABLE = Ending(Cause.FILES_LOST, error_type="unknown", detail="the record of this attempt is damaged")
_OF_JOB = attempts.c.job == bindparam("job")
_PAGE_ROWS = 1_000
_PAGE_BYTES = 1 << 20

_FINAL = Statement(
    sa.select(*attempts.c["id", "first", "stop", "attempt", "ending", "results"], slots.c.node)
    .outerjoin_from(attempts, slots)
    .where(_OF_JOB, attempts.c.id > bindparam("after"), attempts.c.final)
    .order_by(attempts.c.id)
)
_BY_TASK = Statement(
    sa.select(*attempts.c["first", "attempt", "ending", "usage"], slots.c.node)
    .join_from(attempts, slots)
    .where(_OF_JOB, attempts.c.first > bindparam("floor"), attempts.c.first < bindparam("stop"))
    .where(attempts.c.stop > bindparam("first"))
    .order_by(attempts.c.first)
)
_LATEST = Statement(
    sa.select(*attempts.c["first", "stop", "attempt", "cause", "usage"], slots.c.node)
    .join_from(attempts, slots)
    .where(_OF_JOB)
    .order_by(attempts.c.id.desc())
)
_SUCCEEDED = sa.and_(_OF_JOB, attempts.c.cause == Cause.SUCCESS.value)
_ROW_AT = (
    sa.select(attempts.c.first)
    .where(_SUCCEEDED, attempts.c.first <= bindparam("first"))
    .order_by(attempts.c.first.desc())
    .limit(1)
)
_RESULTS = Statement(
    sa.select(*attempts.c["first", "results"])
    .where(_SUCCEEDED, attempts.c.first < bindparam("stop"))
    .where(attempts.c.first >= sa.func.coalesce(_ROW_AT.correlate(None).scalar_subquery(), 0))
    .order_by(attempts.c.first)
)
_SETBACK = Statement(
    sa.select(*attempts.c["id", "first", "stop", "attempt", "ending", "results"])
    .where(_OF_JOB, attempts.c.final, attempts.c.cause != Cause.CANCELLED.value)
    .where(attempts.c.first <= bindparam("task"), attempts.c.stop > bindparam("task"))
    .order_by(attempts.c.first.desc())
    .limit(1)
)
_FIRST_SKIPPED = Statement(
    sa.select(tasks.c.first)
    .where(tasks.c.job == bindparam("job"), IS_SKIPPED)
    .order_by(tasks.c.first)
    .limit(1)
)
_WITH_SKIPPED = Statement(
    sa.select(jobs.c.id).where(
        jobs.c.id.in_(sa.select(tasks.c.job).where(IS_SKIPPED)),
        jobs.c.owner == bindparam("owner"),
        ~jobs.c.expired,
    )
)
_SKIPS = Statement(
    sa.select(*attempts.c["first", "stop", "ending"]).where(
        _OF_JOB, attempts.c.final, attempts.c.cause == Cause.DEPENDENCY.value
    )
)


class Skipped(NamedTuple):
    job: int
    span: range
    origin: TaskId


class Outcomes(NamedTuple):
    """Of neighbouring tasks that ended alike. With attempt 0 they were cancelled, skipped or cached."""

    cursor: int
    first: int
    stop: int
    attempt: int
    ending: Ending
    values: list[Value]
    node: str | None


class Attempt(NamedTuple):
    task: int
    attempt: int
    node: str
    ending: Ending
    usage: Usage


class AttemptHistory:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def outcomes(self, job: int, after: int) -> tuple[list[Outcomes], bool]:
        """A page of final outcomes in the order of their commits, and whether more may follow."""
        page = []
        size = 0
        rows = self._db.stream(_FINAL, job=job, after=after)
        for cursor, first, stop, attempt, ending, results, node in rows:
            outcome = self._read(job, first, _outcome, ending, results) or (UNREADABLE, [])
            page.append(Outcomes(cursor, first, stop, attempt, *outcome, node))
            size += len(results or b"")
            if size >= _PAGE_BYTES or len(page) >= _PAGE_ROWS:
                return page, True
        return page, False

    def results(self, job: int, span: range) -> dict[int, Value]:
        """Of the calls that succeeded, a page from the start of the span on, with their neighbours in its rows."""
        found = dict[int, Value]()
        size = 0
        for first, encoded in self._db.stream(_RESULTS, job=job, first=span.start, stop=span.stop):
            values = encoded and self._read(job, first, _VALUES.decode, encoded)
            found.update(enumerate(values or (), first))
            size += len(encoded or b"")
            if size >= _PAGE_BYTES and max(found, default=-1) >= span.start:
                break
        return found

    def setback(self, task: TaskId) -> Outcomes | None:
        """How a task that has failed or been skipped came to that."""
        row = self._db.first(_SETBACK, job=task.job, task=task.position)
        if row is None:
            return None
        cursor, first, stop, attempt, ending, results = row
        outcome = self._read(task.job, first, _outcome, ending, results) or (UNREADABLE, [])
        return Outcomes(cursor, first, stop, attempt, *outcome, None)

    def first_skipped(self, job: int) -> int | None:
        row = self._db.first(_FIRST_SKIPPED, job=job)
        return None if row is None else int(row[0])

    def with_skipped(self, owner: str) -> list[int]:
        """The jobs that have skipped tasks, oldest first."""
        return sorted(job for (job,) in self._db.run(_WITH_SKIPPED, owner=owner))

    def skipped_calls(self, jobs: Iterable[int]) -> Iterator[Skipped]:
        for job in jobs:
            for first, stop, encoded in self._db.run(_SKIPS, job=job).fetchall():
                ending = self._read(job, first, ENDING.decode, encoded)
                if ending and ending.origin:
                    yield Skipped(job, range(first, stop), ending.origin)

    def attempts(self, job: int, first: int, stop: int) -> Iterator[Attempt]:
        """The ended attempts of a span of tasks, in no set order."""
        rows = self._db.run(_BY_TASK, job=job, floor=first - MAX_BATCH_TASKS, first=first, stop=stop)
        for start, attempt, encoded, usage, node in rows:
            ending = self._read(job, start, ENDING.decode, encoded) or UNREADABLE
            for task, used in enumerate(self._read(job, start, USAGE.decode, usage) or (), start):
                if first <= task < stop:
                    yield Attempt(task, attempt, node, ending, used)

    def latest(self, job: int) -> Iterator[Stretch]:
        """Each names its first task by position."""
        for first, stop, attempt, cause, encoded, node in self._db.stream(_LATEST, job=job):
            if times := self._read(job, first, _times, encoded, cause):
                yield Stretch(node, first, stop - first, attempt, *times)

    def _read(self, job: int, first: int, reader: Callable[..., T], *row: Any) -> T | None:
        return self._damage.read("attempt", (job, first), reader, *row)


def _outcome(ending: str, results: bytes | None) -> tuple[Ending, list[Value]]:
    return ENDING.decode(ending), _VALUES.decode(results) if results else []


def _times(encoded: bytes, cause: str) -> tuple[float, float, Cause] | None:
    """When the first task of a row started and the last one ended. Those between are not decoded."""
    if not (usage := _RAW.decode(encoded)):
        return None
    earliest = _ONE_USAGE.decode(usage[0])
    last = _ONE_USAGE.decode(usage[-1])
    return earliest.started_at, last.started_at + last.wall_s, Cause(cause)

"""How each task has finally ended, with what it reported and what it used."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.jobs.tasks import Cause, Ending, Usage
from rota.store.attempt_history import ENDING, UNREADABLE, USAGE
from rota.store.db.damage import Damage
from rota.store.db.database import Database, Statement
from rota.store.schema import RAN_EDITS, attempts

REPORTED = msgspec.msgpack.Decoder(list[bytes])

_PAGE_ROWS = 1_000
_PAGE_BYTES = 256 << 10
_OF_JOB = attempts.c.job == bindparam("job")
_IS_SUCCESS = attempts.c.cause == Cause.SUCCESS.value
# No two of these rows overlap.
_DECIDING = sa.and_(_OF_JOB, attempts.c.final, sa.or_(attempts.c.attempt > 0, _IS_SUCCESS))
_ROW_AT = (
    sa.select(attempts.c.first)
    .where(_DECIDING, attempts.c.first <= bindparam("first"))
    .order_by(attempts.c.first.desc())
    .limit(1)
)
_OF_SPAN = Statement(
    sa.select(*attempts.c["first", "stop", "ending", "usage", "reported"])
    .where(_DECIDING, attempts.c.first < bindparam("stop"))
    .where(attempts.c.first >= sa.func.coalesce(_ROW_AT.correlate(None).scalar_subquery(), 0))
)
_LATER = _OF_JOB, attempts.c.id > bindparam("after")
_REPORTS = Statement(
    sa.select(*attempts.c["id", "reported", "first"]).where(*_LATER, attempts.c.final).order_by(attempts.c.id)
)
_USED = Statement(
    sa.select(*attempts.c["id", "usage", "first", "cause"]).where(*_LATER).order_by(attempts.c.id)
)
_EDITED = sa.select(*attempts.c["first", "attempt", "ending"]).where(_OF_JOB, RAN_EDITS, attempts.c.final)
_FIRST_EDITED = Statement(_EDITED.order_by(attempts.c.first).limit(bindparam("limit")))
_COUNT_EDITED = Statement(_EDITED.with_only_columns(sa.func.count()))
_COUNT_CACHED = Statement(
    sa.select(sa.func.sum(attempts.c.stop - attempts.c.first)).where(
        _OF_JOB, _IS_SUCCESS, attempts.c.attempt == 0
    )
)


class Outcome(NamedTuple):
    ending: Ending
    usage: Usage | None  # None for a result from the cache
    reported: bytes


class Edited(NamedTuple):
    task: int
    attempt: int
    paths: tuple[str, ...]


class Results:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def of_span(self, job: int, span: range) -> dict[int, Outcome]:
        """By position, for the tasks that have a last attempt or a result from the cache."""
        found = {}
        rows = self._db.run(_OF_SPAN, job=job, first=span.start, stop=span.stop).fetchall()
        for first, stop, *encoded in rows:
            read = self._damage.read("attempt", (job, first), _row, *encoded)
            ending, usage, reported = read or (UNREADABLE, [], [])
            for index in range(max(span.start - first, 0), min(stop, span.stop) - first):
                found[first + index] = Outcome(
                    ending,
                    usage[index] if index < len(usage) else None,
                    reported[index] if index < len(reported) else b"",
                )
        return found

    def pages_of_reports(self, job: int) -> Iterator[list[bytes]]:
        for page in self._pages(_REPORTS, job):
            rows = (
                self._damage.read("attempt", (job, first), REPORTED.decode, data)
                for data, first in page
                if data
            )
            yield [each for reported in rows for each in reported or ()]

    def pages_of_usage(self, job: int) -> Iterator[list[tuple[str, list[Usage]]]]:
        """Of every attempt, with its cause."""
        for page in self._pages(_USED, job):
            yield [
                (cause, self._damage.read("attempt", (job, first), USAGE.decode, data) or [])
                for data, first, cause in page
            ]

    def edited(self, job: int, most: int) -> tuple[int, list[Edited]]:
        """How many tasks started after an edit of their code, and the first of them."""
        found = []
        for first, attempt, encoded in self._db.run(_FIRST_EDITED, job=job, limit=most).fetchall():
            ending = self._damage.read("attempt", (job, first), ENDING.decode, encoded) or UNREADABLE
            found.append(Edited(first, attempt, ending.edited))
        return len(found) if len(found) < most else self._db.first(_COUNT_EDITED, job=job)[0], found

    def count_cached(self, job: int) -> int:
        return int(self._db.first(_COUNT_CACHED, job=job)[0] or 0)

    def _pages(self, statement: Statement, job: int) -> Iterator[list[tuple[Any, ...]]]:
        """Other work may come between two."""
        after = 0
        while True:
            page = []
            size_bytes = 0
            for key, data, *rest in self._db.stream(statement, job=job, after=after):
                after = key
                page.append((data, *rest))
                size_bytes += len(data or b"")
                if len(page) >= _PAGE_ROWS or size_bytes >= _PAGE_BYTES:
                    break
            if not page:
                return
            yield page


def _row(ending: str, usage: bytes, reported: bytes | None) -> tuple[Ending, list[Usage], list[bytes]]:
    return ENDING.decode(ending), USAGE.decode(usage), REPORTED.decode(reported) if reported else []

"""What attempts wrote, kept as pieces. Every read is one bounded page."""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.input_limits import MAX_ID
from rota.model.jobs.tasks import Stream
from rota.store.db.database import Database, Statement, insert
from rota.store.schema import output

PAGE_BYTES = 1 << 20
_PAGE_ROWS = 2_000

_ADD = insert(output, "job task attempt stream data")
_PIECES = sa.select(*output.c["id", "task", "attempt", "stream", "data"]).where(
    output.c.job == bindparam("job")
)
_OF_ATTEMPT = _PIECES.where(output.c.task == bindparam("task"), output.c.attempt == bindparam("attempt"))
_AFTER = output.c.id > bindparam("after")
_ALL = Statement(_PIECES.where(_AFTER).order_by(output.c.id))
_ONE = Statement(_OF_ATTEMPT.where(_AFTER).order_by(output.c.id))
_WINDOW = Statement(_OF_ATTEMPT.where(_AFTER, output.c.id < bindparam("before")).order_by(output.c.id.desc()))
_NEXT_TASK = Statement(
    sa.select(sa.func.min(output.c.task)).where(
        output.c.job == bindparam("job"), output.c.task >= bindparam("task")
    )
)
_LAST = Statement(sa.select(sa.func.max(output.c.id)).where(output.c.job == bindparam("job")))


class Piece(NamedTuple):
    id: int
    task: int
    attempt: int
    stream: Stream
    data: bytes


class Output:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, job: int, task: int, attempt: int, stream: Stream, data: bytes) -> None:
        self._db.run(_ADD, job=job, task=task, attempt=attempt, stream=stream, data=data)

    def last_id(self, job: int) -> int:
        return self._db.first(_LAST, job=job)[0] or 0

    def next_task(self, job: int, task: int) -> int | None:
        """The first task from this one on that wrote anything."""
        found: int | None = self._db.first(_NEXT_TASK, job=job, task=task)[0]
        return found

    def as_written(self, job: int, after: int) -> list[Piece]:
        return _page(self._db.stream(_ALL, job=job, after=after))

    def of_attempt(self, job: int, task: int, attempt: int, after: int) -> list[Piece]:
        return _page(self._db.stream(_ONE, job=job, task=task, attempt=attempt, after=after))

    def end_of_attempt(self, job: int, task: int, attempt: int) -> list[Piece]:
        return self.window(job, task, attempt, range(MAX_ID), PAGE_BYTES, most_rows=PAGE_BYTES)

    def window(
        self, job: int, task: int, attempt: int, ids: range, most_bytes: int, most_rows: int = _PAGE_ROWS
    ) -> list[Piece]:
        """The last pieces of those with these ids."""
        rows = self._db.stream(
            _WINDOW, job=job, task=task, attempt=attempt, after=ids.start - 1, before=ids.stop
        )
        return _page(rows, most_rows, most_bytes)[::-1]


def _page(
    rows: Iterable[tuple[int, int, int, str, bytes]],
    most_rows: int = _PAGE_ROWS,
    most_bytes: int = PAGE_BYTES,
) -> list[Piece]:
    page = []
    size = 0
    for key, task, attempt, stream, data in rows:
        page.append(Piece(key, task, attempt, Stream(stream), data))
        size += len(data)
        if size >= most_bytes or len(page) >= most_rows:
            break
    return page

"""Deleting a job's rows a few at a time, so that no step holds the server up or needs much space.

The newest go first. They tend to lie at the end of SQLite's file, which then shrinks without moving any others.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.files.deliveries import Delivery
from rota.store.db.database import Database, Statement
from rota.store.schema import attempts, cache, dropped, files, inputs, job_blobs, landed, notes, output, uses

_STEP_ROWS = 500
_STEP_BYTES = 2 << 20
_JOB = bindparam("of", type_=sa.BigInteger)


class Part:
    """What a job has in one table."""

    def __init__(
        self,
        key: sa.Column[Any],
        data: sa.ColumnElement[Any],
        *conditions: Any,
        emptied: Mapping[str, Any] | None = None,
    ) -> None:
        """With `emptied` its rows stay, and get those values."""
        table = key.table
        chosen = table.c.job == _JOB, *conditions
        newest = sa.select(key, sa.func.length(data)).where(*chosen).order_by(key.desc())
        self.first_page = Statement(newest.limit(bindparam("limit")))
        self.next_page = Statement(newest.where(key < bindparam("before")).limit(bindparam("limit")))
        change = table.update().values(emptied) if emptied else table.delete()
        self.delete = Statement(change.where(table.c.job == _JOB, key == bindparam("chosen")))


BLOBS = Part(job_blobs.c.blob, job_blobs.c.blob)
DROPPED = Part(dropped.c.first, sa.cast(dropped.c.stop, sa.String))
# Their texts stay.
ARGUMENTS = Part(inputs.c.stop, inputs.c.data, emptied={"data": b"", "depends_on": sa.null()})
# These records name rows of `files`, whose ids may be given out again. So they go first.
LANDED = Part(landed.c.place, landed.c.record)
RECEIVED = Delivery.DELIVERED, Delivery.COPIED, Delivery.INTERNAL
RECEIVED_FILES = Part(files.c.id, files.c.entries, sa.or_(*(files.c.state == s.value for s in RECEIVED)))
EVERYTHING = (
    LANDED,
    Part(files.c.id, files.c.entries),
    BLOBS,
    Part(output.c.id, output.c.data),
    Part(notes.c.id, notes.c.data),
    Part(uses.c.node, uses.c.record),
    Part(attempts.c.id, attempts.c.results, emptied={"results": sa.null()}),
    Part(attempts.c.id, attempts.c.reported, emptied={"reported": sa.null()}),
    Part(cache.c.position, cache.c.call),
    DROPPED,
    Part(inputs.c.stop, inputs.c.data),
)


class Deletion(NamedTuple):
    """What is left to delete of one job."""

    job: int
    parts: tuple[Part, ...]
    kept_blobs: Container[str] | None = None  # None if nothing of the job is kept
    before: int | str | None = None  # the last key of the first part that has been dealt with


@dataclass
class Step:
    """As much as one transaction should delete."""

    database: Database
    rows_left: int = _STEP_ROWS
    bytes_left: int = _STEP_BYTES
    freed_blobs: list[tuple[int, str]] = field(default_factory=list)  # each with the job that used it

    @property
    def is_spent(self) -> bool:
        return self.rows_left <= 0 or self.bytes_left <= 0

    def advance(self, deletion: Deletion) -> Deletion:
        """Gives what is left of it, which has no parts once it is done."""
        while deletion.parts and not self.is_spent:
            last = self._delete_page(deletion)
            parts = deletion.parts[1:] if last is None else deletion.parts
            deletion = deletion._replace(parts=parts, before=last)
        return deletion

    def _delete_page(self, deletion: Deletion) -> int | str | None:
        """Gives the last key, if more may follow."""
        job = deletion.job
        part = deletion.parts[0]
        page = part.first_page if deletion.before is None else part.next_page
        rows = self.database.run(page, of=job, before=deletion.before, limit=self.rows_left).fetchall()
        key = None
        for key, size_bytes in rows:
            self.rows_left -= 1
            self.bytes_left -= size_bytes or 0
            is_kept = part is BLOBS and key in (deletion.kept_blobs or ())
            if size_bytes is not None and not is_kept:
                self.database.run(part.delete, of=job, chosen=key)
                if part is BLOBS:
                    self.freed_blobs.append((job, key))
            if self.is_spent:
                return key  # type: ignore[no-any-return]
        self.rows_left -= 1  # for the search
        return None

"""Lists of the files that attempts made in their snapshots. The bytes are in blobs."""

from collections.abc import Iterator

import sqlalchemy as sa
from msgspec import msgpack
from sqlalchemy import bindparam

from rota.model.files import Entry
from rota.store.database import Database, Statement, insert
from rota.store.schema import files

_ENTRIES = msgpack.Decoder(list[Entry])
_ADD = insert(files, "job task attempt entries lost")
_AFTER = Statement(
    sa.select(*files.c["id", "task", "attempt", "entries", "lost"])
    .where(files.c.job == bindparam("job"), files.c.id > bindparam("after"))
    .order_by(files.c.id)
)


class Files:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, job: int, task: int | None, attempt: int, entries: list[Entry], lost: str | None) -> None:
        self._db.run(_ADD, job=job, task=task, attempt=attempt, entries=msgpack.encode(entries), lost=lost)

    def after(self, job: int, cursor: int) -> Iterator[tuple[int, int | None, int, list[Entry], str | None]]:
        """Each with its cursor, task and attempt."""
        for key, task, attempt, entries, lost in self._db.stream(_AFTER, job=job, after=cursor):
            yield key, task, attempt, _ENTRIES.decode(entries), lost

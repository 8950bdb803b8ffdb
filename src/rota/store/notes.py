"""What a job's workers have told its client, in order."""

import sqlalchemy as sa
from msgspec import msgpack
from sqlalchemy import bindparam

from rota.model.jobs.node_setup import Note, NoteKind
from rota.store.db.damage import Damage
from rota.store.db.database import Database, Statement, insert
from rota.store.output import PAGE_BYTES
from rota.store.schema import notes

_OVERHEAD_BYTES = 100  # so that a page of tiny notes has a bound too
_NOTE = msgpack.Decoder(Note)
_ADD = insert(notes, "job kind data")
_OF_JOB = sa.select(notes.c.id, notes.c.data).where(notes.c.job == bindparam("job")).order_by(notes.c.id)
_AFTER = Statement(_OF_JOB.where(notes.c.id > bindparam("after")))
_FAILURES = Statement(
    _OF_JOB.where(
        sa.or_(notes.c.kind == NoteKind.SETUP_FAILED.value, notes.c.kind == NoteKind.CLEANUP_FAILED.value)
    )
)


class Notes:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def add(self, job: int, note: Note) -> None:
        self._db.run(_ADD, job=job, kind=note.kind, data=msgpack.encode(note))

    def page(self, job: int, after: int) -> tuple[list[Note], int]:
        """With the cursor for the next."""
        found = []
        size = 0
        cursor = after
        for cursor, data in self._db.stream(_AFTER, job=job, after=after):
            if note := self._damage.read("note", cursor, _NOTE.decode, data):
                found.append(note)
                size += len(data) + _OVERHEAD_BYTES
                if size >= PAGE_BYTES:
                    break
        return found, cursor

    def failures(self, job: int) -> list[Note]:
        rows = self._db.run(_FAILURES, job=job)
        return [note for key, data in rows if (note := self._damage.read("note", key, _NOTE.decode, data))]

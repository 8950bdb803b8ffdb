"""Ids are never given out twice, even after a restore has taken the database back in time.

So a file beside the database keeps the last ones. It counts only where it was written: a copy is as old as the backup
that it came from. Without it nothing says how far the ids had got, so they skip more than a cluster uses in that time.
"""

import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from rota.store.db.database import Database, Statement
from rota.store.schema import jobs, queues

log = logging.getLogger(__name__)
FILE_NAME = "last-ids.json"
_FILE_BYTES = 128
_SKIPPED = 1_000_000
_SKIPPED_A_SECOND = 10
_SLOTS_FOR_A_JOB = 1_000

_ANY_QUEUE = Statement(sa.select(queues.c.name))
_NEWEST_JOB = sa.select(sa.func.max(jobs.c.id)).correlate(None).scalar_subquery()
_LAST_SUBMITTED_AT = Statement(sa.select(jobs.c.submitted_at).where(jobs.c.id == _NEWEST_JOB))


class Ids(NamedTuple):
    job: int = 0
    slot: int = 0
    machine: int = 0


class _Written(msgspec.Struct):
    identity: tuple[int, int]
    ids: Ids


class IdFile:
    def __init__(self, *directories: Path) -> None:
        """It is kept in the first directory. Until it is there, one in a later directory counts."""
        self._paths = [directory / FILE_NAME for directory in directories]
        self._written: Ids | None = None

    def create(self) -> None:
        """For a database that is known to be current, and has no such file yet."""
        if not self._paths[0].exists():
            self.write(Ids())

    def last(self, database: Database, stored: Ids) -> Ids:
        """The ids to go on from. `stored` are the last that the database has."""
        given = self._written or self._read()
        if given is None and database.first(_ANY_QUEUE):  # as every cluster has that has ever run
            given = _beyond(database, stored)
            log.warning("this cluster was restored or copied, so job ids go on from %d", given.job + 1)
        last = Ids(*map(max, stored, given or stored))
        self.write(last)
        return last

    def write(self, ids: Ids) -> None:
        """In place and of a fixed size, so that a full disk cannot stop it. The database is what gets synced."""
        if ids == self._written:
            return
        self._written = ids
        try:
            with open(os.open(self._paths[0], os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                written = _Written(_identity(self._paths[0]), ids)
                file.write(msgspec.json.encode(written).ljust(_FILE_BYTES))
        except OSError as error:
            log.error("cannot write %s: %s", self._paths[0], error.strerror)

    def _read(self) -> Ids | None:
        path = next(filter(Path.exists, self._paths), self._paths[0])
        try:
            written = msgspec.json.decode(path.read_bytes(), type=_Written)
            return written.ids if written.identity == _identity(path) else None
        except (OSError, msgspec.DecodeError):
            return None


def _identity(path: Path) -> tuple[int, int]:
    """A copy may get the inode of the file that it replaces. But none can keep the ctime of an empty file beside it."""
    stamp = path.with_suffix(".stamp")
    if not stamp.exists():
        stamp.touch(0o600)
    return path.stat().st_ino, stamp.stat().st_ctime_ns


def _beyond(database: Database, stored: Ids) -> Ids:
    """Ids that cannot have been given out. The gap grows with time, so that a second restore of one
    backup also passes the ids of the first.
    """
    newest = database.first(_LAST_SUBMITTED_AT)
    unknown_s = max(time.time() - newest[0], 0) if newest else 0
    skipped = _SKIPPED + int(unknown_s * _SKIPPED_A_SECOND)
    return Ids(stored.job + skipped, stored.slot + skipped * _SLOTS_FOR_A_JOB, stored.machine + skipped)

"""Free space on the server's disk.

While the disk is full, nothing new is stored: submissions are refused, and reports wait on their nodes. What lets
a user out (cancel, rm, down) must still commit, also after another program has taken the last byte. So a reserve
file holds some space, and gives a piece back whenever a commit fails. The disk counts as full until that file can
be written again, which is the only way to see a quota.
"""

import asyncio
import contextlib
import logging
import os
import shutil
from pathlib import Path

from rota.errors import NO_ROOM, DiskFullError
from rota.model.units import format_size
from rota.store.db.database import Database, NoSpaceError

log = logging.getLogger(__name__)
_RESERVE_BYTES = 16 << 20  # well above what SQLite's log holds before it is written back
_PIECES = 16
_LOW_BYTES = 2 << 30  # below which clients are warned
_TIGHT_BYTES = 32 << 20  # below which the database's log is emptied after each commit
_UNKNOWN_BYTES = 1 << 60
HINT = "`rota rm JOB` deletes what is kept of a finished job"


class Disk:
    def __init__(self, directory: Path, database: Database) -> None:
        """`directory` holds the database if that is a file, and otherwise the blobs."""
        self.directory = directory
        self._database = database
        total_bytes, self.free_bytes = self.measure(directory)
        self._piece_bytes = min(_RESERVE_BYTES, total_bytes // 8) // _PIECES
        self._floor_bytes = self._piece_bytes * _PIECES // 4  # with less free, it counts as full
        self._low_bytes = min(_LOW_BYTES, total_bytes // 5)
        self._reserve = directory / "reserve"
        self._wanted_bytes: int | None = None  # while it is full: the space that would end that
        self._failures = 0
        self._failure: str | None = None  # of the last commit that failed since it had space

    @property
    def is_full(self) -> bool:
        return self._wanted_bytes is not None

    @property
    def is_low(self) -> bool:
        return self.free_bytes < self._low_bytes

    @property
    def refusal(self) -> DiskFullError:
        if self._failure and not self.is_low:  # so it may as well be a broken disk
            return DiskFullError(f"the server's quota is used up, or its disk fails: {self._failure}", HINT)
        return DiskFullError(f"the server's disk is full, or its quota is used up: {self.directory}", HINT)

    def take(self, size_bytes: int) -> bool:
        """Whether this much may go into the database. It is written twice, once to the log."""
        if self.is_full:
            return False
        if not self._database.is_local:
            return True
        if self.free_bytes - 2 * size_bytes < self._floor_bytes:
            self.free_bytes = self._measure_free(self.directory)
        if self.free_bytes - 2 * size_bytes < self._floor_bytes:
            self._mark_full(2 * size_bytes)
            return False
        self.free_bytes -= 2 * size_bytes
        return True

    def check(self, size_bytes: int = 0) -> None:
        """For a request that would store this much."""
        if self._database.is_local and not self.is_full and size_bytes > self._piece_bytes:
            self.check_file(self.directory, 2 * size_bytes)  # so that one large request pauses nobody else
        if not self.take(size_bytes):
            raise self.refusal

    def check_file(self, directory: Path, size_bytes: int) -> None:
        if self.is_full:
            raise self.refusal
        left_bytes = max(self._measure_free(directory) - self._floor_bytes, 0)
        if size_bytes > left_bytes:
            needed = format_size(size_bytes)
            left = format_size(left_bytes)
            raise DiskFullError(
                f"the server's disk is too full for {needed}: {directory} has {left} left", HINT
            )

    def after_commit(self) -> None:
        if self.is_full or self.free_bytes < _TIGHT_BYTES:
            self._database.write_back()

    def give_way(self, failure: NoSpaceError) -> bool:
        """After a commit that may have failed for want of space. Says whether it is worth trying again."""
        self._failures += 1
        self._failure = failure.message
        self.free_bytes = self._measure_free(self.directory)
        self._mark_full(self._wanted_bytes or 0)
        held_bytes = self._held_bytes()
        try:
            os.truncate(self._reserve, max(held_bytes - self._piece_bytes, 0))
        except OSError:
            held_bytes = 0
        self._database.write_back()
        return held_bytes > 0

    async def look(self) -> None:
        """Measure the disk and refill the reserve. It ceases to be full once there is space beyond that."""
        self.free_bytes = self._measure_free(self.directory)
        if not self._database.is_local:
            return
        if self.free_bytes < self._floor_bytes:
            self._mark_full(self._wanted_bytes or 0)
        whole_bytes = self._piece_bytes * _PIECES
        # Twice the floor, so that it is not full again at once.
        spare_bytes = 0 if self._wanted_bytes is None else self._wanted_bytes + 2 * self._floor_bytes
        missing_bytes = whole_bytes + spare_bytes - self._held_bytes()
        failures = self._failures
        has_space = missing_bytes <= self.free_bytes
        if has_space and missing_bytes > 0:
            has_space = await self._grow_reserve(whole_bytes, spare_bytes)
        if not has_space:
            self._mark_full(self._wanted_bytes or 0)
        elif self.is_full and spare_bytes and failures == self._failures:
            self._wanted_bytes = self._failure = None
            log.info("%s has space again", self.directory)

    @staticmethod
    def measure(directory: Path) -> tuple[int, int]:
        """Its size, and what is free. Some file systems do not say."""
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(directory)
            if usage.total:
                return usage.total, usage.free
        return _UNKNOWN_BYTES, _UNKNOWN_BYTES

    def _measure_free(self, directory: Path) -> int:
        _, free_bytes = self.measure(directory)
        return free_bytes

    async def _grow_reserve(self, whole_bytes: int, spare_bytes: int) -> bool:
        """False if there is no space. It keeps what it gets, up to `whole_bytes`."""
        failures = self._failures
        piece = os.urandom(self._piece_bytes)  # zeros take no space where files are compressed
        try:
            while self._held_bytes() < whole_bytes + spare_bytes and failures == self._failures:
                with self._reserve.open("ab") as file:  # NFS tells of a quota only on closing
                    file.write(piece)
                await asyncio.sleep(0)
        except OSError as error:
            return error.errno not in NO_ROOM
        finally:
            with contextlib.suppress(OSError):
                os.truncate(self._reserve, min(self._held_bytes(), whole_bytes))
        return True

    def _held_bytes(self) -> int:
        try:
            return self._reserve.stat().st_size
        except OSError:
            return 0

    def _mark_full(self, wanted_bytes: int) -> None:
        if not self.is_full:
            log.error("%s is full: nothing new is stored until it has space", self.directory)
        self._wanted_bytes = wanted_bytes

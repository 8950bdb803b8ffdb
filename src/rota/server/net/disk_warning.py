"""What every client is told while the server's disk is low or full."""

import asyncio
import time
from collections import Counter
from typing import NamedTuple

from rota.model.units import format_size
from rota.server.ops.disk_space import HINT
from rota.server.writer import Writer
from rota.store import sizes

_NAMED_JOBS = 3
_WORTH_NAMING_BYTES = 100 << 10
_COUNT_AGAIN_S = 2
_PAUSE_FACTOR = 100  # the pause after a count is at least so many times as long as it took
_WORK_S = 0.005  # of counting, between two chances for requests
_WAITING_S = 15  # after a node's file was refused, by when it has asked again


class _Refused(NamedTuple):
    """A node's file that did not fit."""

    job: int
    size_bytes: int
    at: float


class DiskWarning:
    def __init__(self, writer: Writer) -> None:
        self.text: str | None = None
        self.level = 0  # grows when the trouble is a new one, and not when only its figures change
        self._writer = writer
        self._kind = ""
        self._largest = ""
        self._count_at = 0.0
        self._refused: _Refused | None = None

    def file_waits(self, job: int, size_bytes: int) -> None:
        if not self._writer.disk.is_full:
            self._refused = _Refused(job, size_bytes, time.monotonic())

    def file_came(self, job: int) -> None:
        if self._refused and self._refused.job == job:
            self._refused = None

    async def update(self) -> None:
        kind, said = self._trouble()
        if kind and time.monotonic() >= self._count_at:
            await self._count()
        self.text = f"{said}{self._largest}; {HINT}" if kind else None
        if kind != self._kind:
            self._kind = kind
            self.level += 1
            self._writer.wake_watchers()

    def _trouble(self) -> tuple[str, str]:
        """Its kind, and a sentence. Both are empty if all is well."""
        disk = self._writer.disk
        if disk.is_full:
            self._refused = None  # or it would outlast its cause
            effect = "Tasks run on, but nothing is stored or started until it has space"
            return "full", f"{disk.refusal.message}. {effect}"
        left = f"{disk.directory} has {format_size(disk.free_bytes)} left"
        refused = self._refused
        if (
            refused
            and refused.job in self._writer.cluster.jobs
            and time.monotonic() < refused.at + _WAITING_S
        ):
            size = format_size(refused.size_bytes)
            return "file", f"the server's disk is too full for {size} from job {refused.job}: {left}"
        if disk.is_low:
            return "low", f"the server's disk is nearly full: {left}"
        return "", ""

    async def _count(self) -> None:
        store = self._writer.store
        taken = Counter[int]()
        started = paused = time.monotonic()
        for job, size_bytes in sizes.shares(store.database, store.blobs):
            taken[job] += size_bytes
            if time.monotonic() - paused > _WORK_S:
                await asyncio.sleep(0.001)
                paused = time.monotonic()
        self._count_at = time.monotonic() + max(_COUNT_AGAIN_S, _PAUSE_FACTOR * (time.monotonic() - started))
        named = [
            f"{job} ({format_size(size_bytes)})"
            for job, size_bytes in taken.most_common(_NAMED_JOBS)
            if size_bytes >= _WORTH_NAMING_BYTES
        ]
        self._largest = f". The largest jobs: {', '.join(named)}" if named else ""

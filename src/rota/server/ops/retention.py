"""Deleting what finished jobs have left.

By itself the server deletes only what an owner has received or can make again: a week after its end a job is
trimmed of its environment, credential, snapshot, the arguments of its calls, and files that were delivered.
Large results between calls go sooner (`intermediates.py`). The rest goes with `rota rm`,
or when a `keep_results` has been set.

One small commit marks a job, and its rows and blobs then go in steps, between which requests are served.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.errors import RefusedError
from rota.model.files.snapshots import blobs_of
from rota.model.jobs.job import Job
from rota.model.jobs.tasks import DIGEST, Blob, Phase
from rota.server.ops.intermediates import Intermediates
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store import deleting
from rota.store.db.damage import UnreadableError
from rota.store.db.database import NoSpaceError
from rota.store.deleting import Deletion
from rota.store.store import Store
from rota.wire.api import Removed

log = logging.getLogger(__name__)
_JOBS_AT_ONCE = 100
_ROWS_AT_ONCE = 50
_PAUSE_S = 0.001  # in which whatever has arrived is served
_STRAY_BLOB_S = 86_400  # a blob is sent before the job that names it
_SWEEP_EVERY_S = 3_600


class Retention:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._store = writer.store
        self.intermediates = Intermediates(writer)
        self._queue = deque[Deletion]()
        self._has_work = asyncio.Event()
        self._is_done = asyncio.Event()
        self._started_at = time.time()
        self._next_sweep = 0.0

    async def run(self) -> None:
        self._queue += (Deletion(job, deleting.EVERYTHING) for job in self._store.payloads.half_deleted())
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), 1)
            self._has_work.clear()
            try:
                await self._mark_due()
                await self._delete_queued()
                await self._sweep_blobs()
                async for path in self.intermediates.unneeded():
                    await self._unlink(path, math.inf)
            except Exception as error:
                log.error("deleting failed: %s", error, exc_info=not isinstance(error, RefusedError))

    async def remove(self, key: int, wait_s: float) -> Removed:
        """For `rota rm`. It waits so long for the space to be free."""
        writer = self._writer

        def mark(now: Now) -> int:
            job = job_queries.find(writer, key)
            if key in writer.cluster.jobs:
                raise RefusedError(f"job {key} has not finished", f"`rota cancel {key}` ends it")
            if heir := _heir(writer, job):
                raise RefusedError(
                    f"job {heir} is yet to get the files of job {key}", "wait for it, or cancel it"
                )
            if taker := _takers(writer).get(key):
                raise RefusedError(
                    f"calls of job {taker} are yet to get results or files of job {key}",
                    "wait for it, or cancel it",
                )
            self._store.payloads.expire(key)
            return self._store.files.undelivered(key)

        undelivered = await writer.commit(mark)
        self._queue.append(Deletion(key, deleting.EVERYTHING))
        self._is_done.clear()
        self._has_work.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_done.wait(), wait_s)
        return Removed(key, undelivered)

    async def _mark_due(self) -> None:
        writer = self._writer
        payloads = self._store.payloads
        wall = time.time()
        keep_s = writer.settings.keep_results_s

        def due(most: int) -> tuple[list[int], list[int]]:
            to_expire = []
            if keep_s is not None and payloads.due_to_expire(wall - keep_s, 1):
                needed = _takers(writer)
                found = payloads.due_to_expire(wall - keep_s, most + len(needed))
                to_expire = [key for key in found if key not in needed]
            to_trim = [] if to_expire else payloads.due_to_trim(wall - job_queries.TRIM_AFTER_S, most)
            return to_expire, to_trim

        def mark(now: Now) -> tuple[list[int], list[int]]:
            # One may have been retried in this very round.
            to_expire, to_trim = due(_JOBS_AT_ONCE)
            expired = [key for key in to_expire if key not in writer.cluster.jobs]
            trimmed = [key for key in to_trim if key not in writer.cluster.jobs]
            for key in expired:
                payloads.expire(key)
            for key in trimmed:
                payloads.trim(key)
            return expired, trimmed

        if any(due(1)):
            expired, trimmed = await writer.commit(mark)
            self._queue += (Deletion(key, deleting.EVERYTHING) for key in expired)
            for job in [job_queries.find(writer, key) for key in trimmed]:
                if not self._store.damage.has("job", job.id):  # a damaged one keeps all until `rota rm`
                    with contextlib.suppress(UnreadableError):
                        self._queue.append(await self._trimming(job))
            if expired or trimmed:
                self._has_work.set()

    async def _trimming(self, job: Job) -> Deletion:
        kept = set[str]()
        store = self._store
        for page in _pages_of_kept_blobs(store, job):
            kept |= page
            await asyncio.sleep(0)
        parts = [deleting.LANDED, deleting.RECEIVED_FILES, deleting.BLOBS]
        if job.calls:
            parts += deleting.DROPPED, deleting.ARGUMENTS
        return Deletion(job.id, tuple(parts), kept)

    async def _delete_queued(self) -> None:
        while self._queue:
            left, step = await self._writer.commit(self._step)
            for deletion in left:
                self._queue[0] = deletion
                if not deletion.parts:
                    self._queue.popleft()
            await self._unlink_unused(step.freed_blobs)
            await self._shrink()
        await self._shrink()  # for what a restart cut short
        self._is_done.set()

    def _step(self, now: Now) -> tuple[list[Deletion], deleting.Step]:
        """The queue changes only once this is committed."""
        left = list[Deletion]()
        step = deleting.Step(self._store.database)
        for deletion in islice(self._queue, _JOBS_AT_ONCE):
            if step.is_spent:
                break
            left.append(step.advance(deletion))
            if not left[-1].parts and deletion.kept_blobs is None:
                self._store.payloads.trim(deletion.job)
        return left, step

    async def _shrink(self) -> None:
        has_more = True
        while has_more:
            await asyncio.sleep(_PAUSE_S)
            try:
                has_more = self._store.database.shrink()
            except NoSpaceError as error:
                has_more = self._writer.disk.give_way(error)

    async def _unlink_unused(self, freed: list[tuple[int, str]]) -> None:
        """A blob that has been sent since the job ended may be for a job that is about to be submitted."""
        for key, pairs in groupby(freed, itemgetter(0)):
            with contextlib.suppress(UnreadableError):  # the sweep finds its blobs
                job = job_queries.find(self._writer, key)
                for _, blob in pairs:
                    await self._unlink(self._store.blobs.path(job.owner, blob), job.ended_at or 0)

    async def _sweep_blobs(self) -> None:
        if time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + _SWEEP_EVERY_S
        # A slot's results come before the reports that name them, which may wait for days.
        opened = (slot.record.opened_at for slot in self._writer.cluster.slots.values())
        stray_before = min([time.time() - _STRAY_BLOB_S, *opened])
        for path in self._store.blobs.every():
            is_whole = DIGEST.fullmatch(path.name)
            await self._unlink(path, stray_before if is_whole else max(stray_before, self._started_at - 1))
            await asyncio.sleep(0)

    async def _unlink(self, path: Path, unless_sent_after: float) -> None:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime <= unless_sent_after and not self._store.payloads.blob_in_use(path.name):
                await asyncio.to_thread(self._store.blobs.set_aside(path).unlink)


def _takers(writer: Writer) -> dict[int, int]:
    """By each job whose results or files are inputs, a job with unfinished calls that may take them."""
    takers = dict[int, int]()
    for key, job in writer.cluster.jobs.items():
        if job.graph and job.graph.calls:
            with_files = filter(writer.store.files.last_row, job.record.upstream)
            takers |= dict.fromkeys(job.graph.input_jobs.union(with_files), key)
    return takers


def _heir(writer: Writer, job: Job) -> int | None:
    """An unfinished job that runs after this one, directly or not, and would miss its files."""
    if not writer.store.files.last_row(job.id):
        return None
    seen = set[int]()
    for live in writer.cluster.jobs.values():
        pending = [live.record] if _is_to_inherit(live) else []
        while pending:
            earlier = {after.job for after in pending.pop().policy.after if after.job >= job.id} - seen
            if job.id in earlier:
                return live.record.id
            seen |= earlier
            pending += (job_queries.find(writer, other) for other in earlier)
    return None


def _is_to_inherit(job: LiveJob) -> bool:
    return job.record.awaits_files or (job.record.inherits_by_task and job.tasks.counts[Phase.BLOCKED] > 0)


def _pages_of_kept_blobs(store: Store, job: Job) -> Iterator[set[str]]:
    """Those of files that were never received, and of results."""
    cursor = 0
    while rows := list(islice(store.files.after(job.id, cursor), _ROWS_AT_ONCE)):
        cursor = rows[-1].id
        yield {blob for row in rows if row.state not in deleting.RECEIVED for blob in blobs_of(row.entries)}
    cursor = 0
    more = job.calls
    while more:
        page, more = store.history.outcomes(job.id, cursor)
        cursor = page[-1].cursor if page else cursor
        yield {value.digest for each in page for value in each.values if type(value) is Blob}
    cursor = 0
    more = job.calls
    while more:
        notes, cursor = store.notes.page(job.id, cursor)
        more = bool(notes)
        yield {note.value.digest for note in notes if type(note.value) is Blob}

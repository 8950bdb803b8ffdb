"""Seeing to it that a job starts with what the jobs that it runs after wrote, wherever each of them ran.

A job that has a snapshot, or runs after one that has, awaits its files once its dependencies are met.
What those jobs wrote in copies is delivered, for tasks that run in place, and laid over the snapshot,
for tasks that do not. What they wrote in place is gathered by a node that has the directory.
If tasks have each written a file of one name, and it is not known that they appended, the job is held.

A job that runs after others task by task does this once for what all its tasks share, and then for each wave of
tasks whose counterparts have ended (`paired_files.py`).
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.inputs.jobs import (
    AlterJob,
    FilesArrived,
    FilesDelayed,
    HoldJob,
    SpecReplaced,
    TaskFilesArrived,
)
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.errors import RefusedError, RotaError
from rota.host.files import archives
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import Entry, Snapshot, blobs_of, overlay
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import TaskSpec
from rota.model.jobs.tasks import Phase
from rota.server.files import layers, lineage, name_conflicts, shared_directories
from rota.server.files.file_delivery import FileDelivery
from rota.server.files.lineage import Source
from rota.server.files.paired_files import Wave
from rota.server.files.shared_directories import SharedDirectories
from rota.server.links.node_requests import NodeRequests
from rota.server.writer import Writer
from rota.store.files import Row
from rota.wire.node_requests import Gather

log = logging.getLogger(__name__)
_AGAIN_S = 5
_UNDELIVERED = "they are not yet delivered, and `rota show` of that job says why"  # all users can read this


class _Ready(NamedTuple):
    """How a job may start."""

    inherited: Snapshot | None = None
    frozen: bool = False  # the directory lacks some of the files, so it must run in a copy
    needs_directory: bool = False
    held_because: str | None = None


class _NotYetError(Exception):
    def __init__(self, job: int, because: str) -> None:
        super().__init__(because)
        self.job = job  # whose files are missing
        self.because = because


class Inheritance:
    def __init__(
        self,
        writer: Writer,
        node_requests: NodeRequests,
        directories: SharedDirectories,
        delivery: FileDelivery,
        is_listening: Callable[[], bool],
    ) -> None:
        self._writer = writer
        self._node_requests = node_requests
        self._directories = directories
        self._delivery = delivery
        self._is_listening = is_listening
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def note(self, job: Job) -> None:
        live = self._writer.cluster.jobs.get(job.id)
        if live and _is_due(live) and job.id not in self._tasks:
            self._tasks[job.id] = asyncio.create_task(self._see_to(job.id))

    async def _see_to(self, key: int) -> None:
        """Try until the job no longer awaits its files."""
        writer = self._writer
        try:
            while (live := writer.cluster.jobs.get(key)) and _is_due(live):
                if delay := await self._try(live):
                    if key in writer.cluster.jobs:
                        writer.apply(delay)
                    await asyncio.sleep(_AGAIN_S)
        finally:
            del self._tasks[key]

    async def _try(self, live: LiveJob) -> FilesDelayed | None:
        job = live.record
        try:
            spec = self._writer.store.payloads.spec(job.id)
            earlier = await lineage.of(self._writer, job)
            if job.awaits_files:
                await self._see_to_job(job, spec, earlier)
            elif live.pairing:
                await self._see_to_wave(
                    job, spec, earlier.paired, Wave(self._writer, job, live.pairing.lacking_files)
                )
        except _NotYetError as error:
            return FilesDelayed(job.id, error.job, error.because)
        except Exception as error:
            is_bug = not isinstance(error, RotaError)
            log.error("job=%d cannot get its files: %s", job.id, error, exc_info=is_bug)
            return FilesDelayed(job.id, job.policy.after[0].job, "the server's log says what has failed")
        return None

    async def _see_to_job(self, job: Job, spec: TaskSpec, earlier: lineage.Lineage) -> None:
        for other in earlier.paired:
            if other.waits_for and not other.state.finished:  # so what that runs after is not all written
                raise _NotYetError(other.id, "its job has yet to start")
        ready = await self._prepare(job, spec, earlier.common)
        if not ready.held_because:
            ready = ready._replace(held_because=await name_conflicts.find(self._writer, job, earlier.common))
        await self._writer.commit(partial(self._let_start, job, spec, ready))

    async def _see_to_wave(self, job: Job, spec: TaskSpec, earlier: list[Job], wave: Wave) -> None:
        started = time.monotonic()
        ready = await self._prepare_wave(job, spec, earlier, wave)
        await self._writer.commit(partial(self._let_wave_start, job, spec, ready, wave))
        # A node starts a process for each delivery and each search, which should not take all of a CPU.
        await asyncio.sleep(min(time.monotonic() - started, _AGAIN_S))

    async def _prepare_wave(self, job: Job, spec: TaskSpec, earlier: list[Job], wave: Wave) -> _Ready:
        for other in earlier:
            await self._delivery.deliver(other)
        await wave.read_rows(earlier)
        undelivered = wave.job_with(Delivery.PENDING, Delivery.COPIED)
        blocked = wave.job_with(Delivery.BLOCKED)
        is_everywhere = shared_directories.is_everywhere(self._writer, job, listening=self._is_listening())
        if not spec.snapshot or (is_everywhere and not job.policy.constraints.frozen):
            return _in_place(undelivered, blocked)._replace(needs_directory=bool(spec.snapshot))
        writers = [each for each in earlier if _had_directory(each)]
        in_place = [each for each in writers if wave.find_in_place(each, as_links=is_everywhere)]
        await wave.lay_out(spec, earlier)
        if _must_gather(in_place, is_everywhere):
            if undelivered:
                raise _NotYetError(undelivered, _UNDELIVERED)
            changes = wave.gathered_before()
            if _mirrors_directory(job) and not blocked:
                spec = replace(spec, snapshot=spec.inherited or spec.snapshot)
                changes = [*wave.written, *changes]
            found = await self._gather(
                job, spec, writers, wave.appended, as_links=is_everywhere, changes=changes
            )
            entries = await layers.read_manifest(self._writer, job.owner, found.manifest)
            wave.gathered = [entry for entry in entries if not archives.flaw(entry)]
        return _Ready(frozen=bool(undelivered or blocked), needs_directory=is_everywhere and bool(in_place))

    async def _prepare(self, job: Job, spec: TaskSpec, sources: list[Source]) -> _Ready:
        earlier = [source.job for source in sources]
        files = self._writer.store.files
        constraints = job.policy.constraints
        undelivered = [each.id for each in earlier if await self._delivery.deliver(each)]
        blocked = [each.id for each in earlier if files.blockage(each.id)]
        is_whole = not undelivered and not blocked
        if not spec.snapshot:
            return _in_place(min(undelivered, default=None), min(blocked, default=None))
        is_everywhere = shared_directories.is_everywhere(self._writer, job, listening=self._is_listening())
        if is_everywhere and is_whole and not constraints.frozen:
            return _Ready(needs_directory=True)
        in_place = [each for each in earlier if _had_directory(each)]
        submitted = await layers.read_manifest(self._writer, job.owner, spec.snapshot.manifest)
        known = {entry.path: entry for entry in submitted}
        rows = await self._rows_of_copies(job, spec, sources, known)
        written = layers.over(known, rows)
        if _must_gather(in_place, is_everywhere):
            if undelivered:  # the directory would show their former versions
                raise _NotYetError(undelivered[0], _UNDELIVERED)
            changes = written if written and is_whole and _mirrors_directory(job) else None
            appended = layers.without_start(rows, written)
            gathered = await self._gather(
                job, spec, in_place, appended, as_links=is_everywhere, changes=changes
            )
            written += await layers.read_manifest(self._writer, job.owner, gathered.manifest)
        inherited = await self._merge(job, spec.snapshot, submitted, written) if written else None
        return _Ready(inherited, frozen=not is_whole, needs_directory=is_everywhere and bool(in_place))

    async def _gather(
        self,
        job: Job,
        spec: TaskSpec,
        writers: list[Job],
        appended: set[str],
        *,
        as_links: bool,
        changes: list[Entry] | None,
    ) -> Snapshot:
        assert spec.snapshot
        if not (node := await self._directories.node_with(job)):
            raise _NotYetError(
                writers[0].id, "it ran in the submit directory, and no connected node has that"
            )
        task = Gather(
            job.id,
            spec.cwd,
            spec.snapshot.manifest,
            sent=[os.path.basename(os.path.normpath(path)) for path in spec.send],
            since=min(each.started_at or 0 for each in writers),
            until=max(each.ended_at or float("inf") for each in writers),
            only_left_out=all(each.policy.constraints.frozen for each in writers),
            is_frozen=job.policy.constraints.frozen,
            as_links=as_links,
            changes=changes,
            appended=sorted(appended),
        )
        done = await self._node_requests.start(node, job.owner, task)
        if not done.gathered:
            log.warning("job=%d node=%s cannot gather files: %s", job.id, node.record.name, done.trouble)
            raise _NotYetError(
                writers[0].id, f"{node.record.name} could not read them; the server's log says why"
            )
        return done.gathered

    async def _rows_of_copies(
        self, job: Job, spec: TaskSpec, earlier: list[Source], known: dict[str, Entry]
    ) -> list[Row]:
        rows = list[Row]()
        for source in earlier:
            if layers.has_rows_for(source.job, job):
                rows += layers.as_seen_by(self._writer, spec, known, source.job, source.rows(self._writer))
                await asyncio.sleep(0)
        return rows

    async def _merge(
        self, job: Job, snapshot: Snapshot, submitted: list[Entry], written: list[Entry]
    ) -> Snapshot:
        """The job's snapshot with the earlier jobs' files laid over it."""
        blobs = self._writer.store.blobs

        def store() -> Snapshot:
            entries = overlay(submitted, (entry for entry in written if not archives.flaw(entry)))
            data = archives.encode_manifest(entries)
            digest = hashlib.sha256(data).hexdigest()
            with contextlib.closing(blobs.upload(job.owner, digest)) as upload:
                upload.write([data])
                upload.hash([data])
                upload.commit()
            size_bytes = sum(entry.size_bytes for entry in entries)
            return replace(
                snapshot, manifest=digest, blobs=(digest, *blobs_of(entries)), size_bytes=size_bytes
            )

        try:
            return await asyncio.to_thread(store)
        except OSError as error:
            raise RefusedError(f"the server cannot store a file: {error.strerror}") from None

    def _let_start(self, job: Job, spec: TaskSpec, ready: _Ready, now: Now) -> None:
        cluster = self._writer.cluster
        payloads = self._writer.store.payloads
        live = cluster.jobs.get(job.id)
        if not live or not _is_due(live):
            return
        current = payloads.spec(job.id)
        if current.snapshot != spec.snapshot:  # a retry has brought other code, so all this is done again
            return
        if ready.inherited != current.inherited:
            payloads.replace_spec(job.id, replace(current, inherited=ready.inherited))
            self._writer.apply(SpecReplaced(job.id))
        self._adjust(live, ready)
        self._writer.apply(FilesArrived(job.id))

    def _let_wave_start(self, job: Job, spec: TaskSpec, ready: _Ready, wave: Wave, now: Now) -> None:
        live = self._writer.cluster.jobs.get(job.id)
        # After a retry, all this is done again.
        if live and not live.record.awaits_files and self._writer.store.payloads.spec(job.id) == spec:
            wave.store(now.wall)
            self._adjust(live, ready)
            self._writer.apply(TaskFilesArrived(job.id, wave.spans))

    def _adjust(self, live: LiveJob, ready: _Ready) -> None:
        job = live.record
        was = live.record.policy.constraints
        constraints = replace(
            was,
            frozen=was.frozen or ready.frozen,
            needs_directory=was.needs_directory or ready.needs_directory,
            snapshot_bytes=ready.inherited.size_bytes if ready.inherited else was.snapshot_bytes,
        )
        if constraints != was:
            self._writer.apply(AlterJob(job.id, replace(live.record.policy, constraints=constraints)))
        if ready.held_because:
            self._writer.apply(HoldJob(job.id, ready.held_because))


def _is_due(live: LiveJob) -> bool:
    job = live.record
    if job.waits_for or job.state.finished:
        return False
    if not live.pairing:
        return job.awaits_files
    return bool(live.pairing.lacking_files or (job.awaits_files and live.tasks.counts[Phase.READY]))


def _in_place(undelivered: int | None, blocked: int | None) -> _Ready:
    """For a job that runs in the directory itself. These are jobs whose files have not all reached that."""
    if undelivered:
        raise _NotYetError(undelivered, _UNDELIVERED)
    return _Ready(held_because=f"a file of job {blocked} could not be delivered" if blocked else None)


def _mirrors_directory(job: Job) -> bool:
    """Then the search also looks for what came from copies, which a later task in place may have deleted."""
    return not job.policy.constraints.frozen


def _must_gather(in_place: list[Job], is_everywhere: bool) -> bool:
    """What a frozen job has written through its links is linked into the next one too."""
    return bool(in_place) and not (is_everywhere and all(each.policy.constraints.frozen for each in in_place))


def _had_directory(job: Job) -> bool:
    return job.started_at is not None and (job.had_directory or job.policy.constraints.snapshot_bytes is None)

"""Seeing to it that a job starts with what the jobs that it runs after wrote, wherever each of them ran.

A job that has a snapshot, or runs after one that has, awaits its files once its dependencies are met.
What those jobs wrote in copies is delivered, for tasks that run in place, and laid over the snapshot,
for tasks that do not. What they wrote in place is gathered by a node that has the directory.
If tasks have each written a file of one name, and it is not known that they appended, the job is held.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from rota.core.inputs.jobs import AlterJob, FilesArrived, FilesDelayed, HoldJob, SpecReplaced
from rota.core.state.clock import Now
from rota.errors import RefusedError, RotaError
from rota.host.files import archives
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import Entry, Snapshot, blobs_of, overlay, parents, with_appends_joined
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import TaskSpec
from rota.server.files import name_conflicts, shared_directories
from rota.server.files.file_delivery import FileDelivery
from rota.server.files.shared_directories import SharedDirectories
from rota.server.links.node_requests import NodeRequests
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.wire.node_requests import Gather

log = logging.getLogger(__name__)
_AGAIN_S = 5
_UNSEEN = (-1, 0)  # the stamp of a version that no task had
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


def is_needed(writer: Writer, job: Job) -> bool:
    others = (job_queries.find(writer, after.job) for after in job.policy.after)
    return bool(job.policy.after) and any(
        each.policy.constraints.snapshot_bytes is not None for each in (job, *others)
    )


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
        if _is_due(job) and job.id not in self._tasks:
            self._tasks[job.id] = asyncio.create_task(self._see_to(job.id))

    async def _see_to(self, key: int) -> None:
        """Try until the job no longer awaits its files."""
        writer = self._writer
        try:
            while (live := writer.cluster.jobs.get(key)) and _is_due(live.record):
                if delay := await self._try(live.record):
                    if key in writer.cluster.jobs:
                        writer.apply(delay)
                    await asyncio.sleep(_AGAIN_S)
        finally:
            del self._tasks[key]

    async def _try(self, job: Job) -> FilesDelayed | None:
        try:
            spec = self._writer.store.payloads.spec(job.id)
            earlier = await self._ancestors(job)
            ready = await self._prepare(job, spec, earlier)
            if not ready.held_because:
                ready = ready._replace(held_because=await name_conflicts.find(self._writer, job, earlier))
            await self._writer.commit(partial(self._let_start, job, spec, ready))
        except _NotYetError as error:
            return FilesDelayed(job.id, error.job, error.because)
        except Exception as error:
            is_bug = not isinstance(error, RotaError)
            log.error("job=%d cannot get its files: %s", job.id, error, exc_info=is_bug)
            return FilesDelayed(job.id, job.policy.after[0].job, "the server's log says what has failed")
        return None

    async def _prepare(self, job: Job, spec: TaskSpec, earlier: list[Job]) -> _Ready:
        files = self._writer.store.files
        constraints = job.policy.constraints
        undelivered = [each.id for each in earlier if await self._delivery.deliver(each)]
        blocked = [each.id for each in earlier if files.blockage(each.id)]
        is_whole = not undelivered and not blocked
        if not spec.snapshot:
            if undelivered:
                raise _NotYetError(undelivered[0], _UNDELIVERED)
            if blocked:
                return _Ready(held_because=f"a file of job {blocked[0]} could not be delivered")
            return _Ready()
        is_everywhere = shared_directories.is_everywhere(self._writer, job, listening=self._is_listening())
        if is_everywhere and is_whole and not constraints.frozen:
            return _Ready(needs_directory=True)
        in_place = [each for each in earlier if _had_directory(each)]
        gathered = None
        if in_place and not (is_everywhere and all(each.policy.constraints.frozen for each in in_place)):
            if undelivered:  # the directory would show their former versions
                raise _NotYetError(undelivered[0], _UNDELIVERED)
            gathered = await self._gather(job, spec, in_place, as_links=is_everywhere)
        inherited = await self._merge(job, spec, earlier, gathered)
        return _Ready(inherited, frozen=not is_whole, needs_directory=is_everywhere and bool(in_place))

    async def _ancestors(self, job: Job) -> list[Job]:
        found = dict[int, Job]()
        pending = [job]
        while pending:
            for after in pending.pop().policy.after:
                if after.job not in found:
                    found[after.job] = job_queries.find(self._writer, after.job)
                    pending.append(found[after.job])
            await asyncio.sleep(0)
        return [found[key] for key in sorted(found)]

    async def _gather(self, job: Job, spec: TaskSpec, writers: list[Job], *, as_links: bool) -> Snapshot:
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
        )
        done = await self._node_requests.start(node, job.owner, task)
        if not done.gathered:
            log.warning("job=%d node=%s cannot gather files: %s", job.id, node.record.name, done.trouble)
            raise _NotYetError(
                writers[0].id, f"{node.record.name} could not read them; the server's log says why"
            )
        return done.gathered

    async def _merge(
        self, job: Job, spec: TaskSpec, earlier: list[Job], gathered: Snapshot | None
    ) -> Snapshot | None:
        """The job's snapshot with the earlier jobs' files laid over it. None if they wrote nothing for it."""
        snapshot = spec.snapshot
        blobs = self._writer.store.blobs
        assert snapshot

        def read(manifest: str) -> list[Entry]:
            return msgpack.decode(blobs.path(job.owner, manifest).read_bytes(), type=list[Entry])

        submitted = await asyncio.to_thread(read, snapshot.manifest)
        layers: list[tuple[int, list[Entry]]] = []
        known = {entry.path: entry for entry in submitted}
        for other in earlier:
            if other.owner == job.owner and other.policy.constraints.snapshot_bytes is not None:
                layers += self._written_by(other, spec, known)
                await asyncio.sleep(0)
        written = [entry for _, entries in sorted(layers, key=lambda layer: layer[0]) for entry in entries]
        # The end of a file that the snapshot left out must not pass for the whole of it.
        begun = {entry.path for entry in written if not (entry.append and entry.was)}
        begun |= {path for path, entry in known.items() if entry.is_file}
        written = [entry for entry in written if not entry.append or entry.path in begun]
        written = with_appends_joined(known, (entry for entry in written if not archives.flaw(entry)))
        if gathered:
            written += await asyncio.to_thread(read, gathered.manifest)
        if not written:
            return None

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

    def _written_by(
        self, other: Job, spec: TaskSpec, known: dict[str, Entry]
    ) -> Iterator[tuple[int, list[Entry]]]:
        """By row, what it wrote under this job's directory, and this job's snapshot has missed."""
        assert spec.snapshot
        store = self._writer.store
        top = spec.cwd.rstrip("/") + "/"
        directory = store.payloads.spec(other.id).cwd
        merged = store.files.merged(other.id)
        for row in store.files.after(other.id):
            if row.state is Delivery.INTERNAL:
                continue
            entries = []
            for entry in row.entries:
                path = os.path.join(directory, entry.path)
                if path.startswith(top):
                    # What it took for a new file has turned out to be the end of one.
                    was = _UNSEEN if not entry.was and (row.id, entry.path) in merged else entry.was
                    entries.append(replace(entry, path=path.removeprefix(top), was=was))
            if row.state is Delivery.DELIVERED and (row.delivered_at or 0) < spec.snapshot_at:
                meanwhile = (row.delivered_at or 0) > spec.snapshot.taken_at
                entries = [entry for entry in entries if _was_missed(entry, known, meanwhile=meanwhile)]
            yield row.id, entries

    def _let_start(self, job: Job, spec: TaskSpec, ready: _Ready, now: Now) -> None:
        cluster = self._writer.cluster
        payloads = self._writer.store.payloads
        live = cluster.jobs.get(job.id)
        if not live or not _is_due(live.record):
            return
        current = payloads.spec(job.id)
        if current.snapshot != spec.snapshot:  # a retry has brought other code, so all this is done again
            return
        if ready.inherited != current.inherited:
            payloads.replace_spec(job.id, replace(current, inherited=ready.inherited))
            self._writer.apply(SpecReplaced(job.id))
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
        self._writer.apply(FilesArrived(job.id))


def _is_due(job: Job) -> bool:
    return job.awaits_files and not job.waits_for and not job.state.finished


def _had_directory(job: Job) -> bool:
    return job.started_at is not None and (job.had_directory or job.policy.constraints.snapshot_bytes is None)


def _was_missed(entry: Entry, known: dict[str, Entry], *, meanwhile: bool) -> bool:
    """For a file that had landed by the time of the submit. If the user has changed it since, that counts."""
    taken = known.get(entry.path)
    if taken and not taken.is_left_out:
        return taken.stamp == entry.was or bool(entry.append and meanwhile)
    return meanwhile or any(known[at].is_left_out for at in (entry.path, *parents(entry.path)) if at in known)

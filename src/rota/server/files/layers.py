"""Turning the lists of what earlier tasks wrote in their copies into one layer over a later job's snapshot."""

import asyncio
import os
from collections.abc import Iterable, Mapping

from msgspec import msgpack
from msgspec.structs import replace

from rota.host.files import archives
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import Entry, parents, with_appends_joined
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import TaskSpec
from rota.server.writer import Writer
from rota.store.files import Row

_UNSEEN = (-1, 0)  # the stamp of a version that no task had


def entries_in(writer: Writer, owner: str, manifest: str) -> list[Entry]:
    return msgpack.decode(writer.store.blobs.path(owner, manifest).read_bytes(), type=list[Entry])


async def read_manifest(writer: Writer, owner: str, manifest: str) -> list[Entry]:
    return await asyncio.to_thread(entries_in, writer, owner, manifest)


def path_in(directory: str, path: str) -> str | None:
    """An absolute path as seen from there, if it is below."""
    top = directory.rstrip("/") + "/"
    return path.removeprefix(top) if path.startswith(top) else None


def has_rows_for(other: Job, job: Job) -> bool:
    return other.owner == job.owner and other.policy.constraints.snapshot_bytes is not None


def as_seen_by(
    writer: Writer, spec: TaskSpec, known: Mapping[str, Entry], other: Job, rows: Iterable[Row]
) -> list[Row]:
    """Each with only what it has under the later job's directory, and that job's snapshot has missed."""
    assert spec.snapshot
    store = writer.store
    directory = store.payloads.spec(other.id).cwd
    returning = [row for row in rows if row.state is not Delivery.INTERNAL]
    has_appends = any(entry.append and not entry.was for row in returning for entry in row.entries)
    merged = store.files.merged(other.id) if has_appends else set()
    found = []
    for row in returning:
        entries = []
        for entry in row.entries:
            path = path_in(spec.cwd, os.path.join(directory, entry.path))
            if path is not None:
                # What it took for a new file has turned out to be the end of one.
                was = _UNSEEN if not entry.was and (row.id, entry.path) in merged else entry.was
                entries.append(replace(entry, path=path, was=was))
        if row.state is Delivery.DELIVERED and (row.delivered_at or 0) < spec.snapshot_at:
            meanwhile = (row.delivered_at or 0) > spec.snapshot.taken_at
            entries = [entry for entry in entries if _was_missed(entry, known, meanwhile=meanwhile)]
        found.append(row._replace(entries=entries))
    return found


def over(known: Mapping[str, Entry], rows: Iterable[Row]) -> list[Entry]:
    written = [entry for row in sorted(rows, key=lambda row: row.id) for entry in row.entries]
    start = {entry.path: known[entry.path] for entry in written if entry.path in known}
    # The end of a file that the snapshot left out must not pass for the whole of it.
    begun = {entry.path for entry in written if not (entry.append and entry.was)}
    begun |= {path for path, entry in start.items() if entry.is_file}
    written = [entry for entry in written if not entry.append or entry.path in begun]
    return with_appends_joined(start, (entry for entry in written if not archives.flaw(entry)))


def without_start(rows: Iterable[Row], layer: Iterable[Entry]) -> set[str]:
    """Files that tasks had and appended to, and that `over` could not put together. The directory has them."""
    entries = (entry for row in rows for entry in row.entries)
    appended = {entry.path for entry in entries if entry.append and entry.was and entry.was != _UNSEEN}
    return appended.difference(entry.path for entry in layer)


def _was_missed(entry: Entry, known: Mapping[str, Entry], *, meanwhile: bool) -> bool:
    """For a file that had landed by the time of the submit. If the user has changed it since, that counts."""
    taken = known.get(entry.path)
    if taken and not taken.is_left_out:
        return taken.stamp == entry.was or bool(entry.append and meanwhile)
    return meanwhile or any(known[at].is_left_out for at in (entry.path, *parents(entry.path)) if at in known)

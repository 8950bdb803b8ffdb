"""Deleting what finished jobs have left.

By itself the server deletes only what an owner has received or can make again: a week after its end a job is
trimmed of its environment, credential, snapshot, the arguments of its calls, and files that were delivered.
The rest goes with `rota rm`, or when a `keep_results` has been set.
"""

import time
from collections.abc import Callable

from rota.errors import RefusedError
from rota.model.files import blobs_of
from rota.model.jobs import Job
from rota.model.tasks import Blob
from rota.server import views
from rota.server.writer import Writer
from rota.store.store import Store
from rota.wire.api import Removed

_JOBS_AT_ONCE = 200
_Freed = list[tuple[Job, str]]  # blobs that a job no longer uses


async def expire(writer: Writer) -> None:
    payloads, keep_s = writer.store.payloads, writer.settings.keep_results_s
    if keep_s is not None:
        await _for_due(writer, lambda most: payloads.due_to_expire(time.time() - keep_s, most), _delete)
    await _for_due(writer, lambda most: payloads.due_to_trim(time.time() - views.TRIM_AFTER_S, most), _trim)


async def remove(writer: Writer, key: int) -> Removed:
    def delete(_: object) -> tuple[int, _Freed]:
        job = views.find(writer, key)
        if key in writer.cluster.jobs:
            raise RefusedError(f"job {key} has not finished", f"`rota cancel {key}` ends it")
        if heir := _heir(writer, job):
            raise RefusedError(
                f"job {heir} is yet to get the files of job {key}", "wait for it, or cancel it"
            )
        return writer.store.files.undelivered(key), _delete(writer.store, job)

    undelivered, freed = await writer.commit(delete)
    _unlink(writer.store, freed)
    return Removed(key, undelivered)


def _heir(writer: Writer, job: Job) -> int | None:
    """An unfinished job that runs after this one, directly or not, and would miss its files."""
    if not writer.store.files.last_row(job.id):
        return None
    seen = set[int]()
    for live in writer.cluster.jobs.values():
        pending = [live.record] if live.record.awaits_files else []
        while pending:
            earlier = {after.job for after in pending.pop().terms.after if after.job >= job.id} - seen
            if job.id in earlier:
                return live.record.id
            seen |= earlier
            pending += (views.find(writer, other) for other in earlier)
    return None


async def _for_due(
    writer: Writer, due: Callable[[int], list[int]], act: Callable[[Store, Job], _Freed]
) -> None:
    def act_on_each(_: object) -> _Freed:
        # One may have been retried in this very round.
        jobs = [views.find(writer, key) for key in due(_JOBS_AT_ONCE) if key not in writer.cluster.jobs]
        return [freed for job in jobs for freed in act(writer.store, job)]

    if due(1):
        _unlink(writer.store, await writer.commit(act_on_each))


def _delete(store: Store, job: Job) -> _Freed:
    return [(job, blob) for blob in store.payloads.expire(job.id)]


def _trim(store: Store, job: Job) -> _Freed:
    store.files.drop_received(job.id)
    kept = {blob for row in store.files.after(job.id) for blob in blobs_of(row.entries)}
    cursor, more = 0, job.calls
    while more:
        page, more = store.history.outcomes(job.id, cursor)
        kept.update(value.digest for each in page for value in each.values if type(value) is Blob)
        cursor = page[-1].cursor if page else cursor
    cursor, more = 0, job.calls
    while more:
        notes, cursor = store.notes.page(job.id, cursor)
        kept.update(note.value.digest for note in notes if type(note.value) is Blob)
        more = bool(notes)
    return [(job, blob) for blob in store.payloads.trim(job.id, kept, inputs_too=job.calls)]


def _unlink(store: Store, freed: _Freed) -> None:
    """A blob that has been sent since the job ended may be for a job that is about to be submitted."""
    for job, blob in freed:
        path = store.blobs.path(job.owner, blob)
        if (
            path.exists()
            and path.stat().st_mtime <= (job.ended_at or 0)
            and not store.payloads.blob_in_use(blob)
        ):
            path.unlink()
    store.database.shrink()

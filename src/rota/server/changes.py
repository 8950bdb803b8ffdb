"""What users ask of jobs. Each function runs inside one of the writer's rounds."""

from collections.abc import Iterable

from msgspec import msgpack
from msgspec.structs import replace

from rota.core import batching, lifecycle, recovery
from rota.core.state import LiveJob, Now
from rota.errors import NotFoundError, RefusedError
from rota.model.jobs import DEFAULT_QUEUE, After, Job, State
from rota.model.submissions import Submission
from rota.model.work import Command, Inputs
from rota.server import views
from rota.server.writer import Writer
from rota.wire.api import Retry

_ROWS_TOGETHER = 256
_ROW_BYTES_TOGETHER = 256 << 10


def submit(writer: Writer, owner: str, submission: Submission, now: Now) -> int:
    payloads = writer.store.payloads
    if repeated := payloads.job_with_key(owner, submission.key):
        return repeated
    if submission.terms.queue != DEFAULT_QUEUE:
        raise NotFoundError(f"there is no queue {submission.terms.queue!r}")
    _check_blobs(writer, owner, submission.work.blobs)
    finished = _finished(writer, submission.terms.after)
    total = submission.total if isinstance(submission.work.program, Command) else None
    job = lifecycle.submit(writer.cluster, submission.name, owner, submission.terms, total, finished, now)
    if submission.hold:
        lifecycle.hold(writer.cluster, job)
    writer.store.records.add_user(owner)
    writer.store.records.add_queue(submission.terms.queue)
    payloads.add_submission(job.record.id, owner, submission.key, submission.work)
    for piece in _pack(submission.rows):
        payloads.add_inputs(job.record.id, piece)
        batching.weigh(job, piece.stop, piece.weight_bytes)
    return job.record.id


def add_calls(writer: Writer, job: LiveJob, client: str, piece: Inputs) -> None:
    _check_blobs(writer, job.record.owner, piece.blobs)
    if lifecycle.add_calls(writer.cluster, job, client, piece.first, piece.stop, piece.weight_bytes):
        writer.store.payloads.add_inputs(job.record.id, piece)


def cancel(writer: Writer, user: str, job_id: int, task: int | None) -> None:
    """Cancelling what has finished changes nothing, so a repeat is harmless."""
    record = views.find(writer, job_id)
    span = None if task is None else views.span_of(writer, record, task)
    if job := writer.cluster.jobs.get(job_id):
        if span is None:
            lifecycle.cancel(writer.cluster, job, f"cancelled by {user}")
        else:
            lifecycle.cancel_tasks(writer.cluster, job, span.start, span.stop, kill=True)


def hold(writer: Writer, job_id: int) -> None:
    lifecycle.hold(writer.cluster, _unfinished(writer, job_id))


def release(writer: Writer, job_id: int) -> None:
    lifecycle.release(writer.cluster, _unfinished(writer, job_id))


def retry(writer: Writer, job_id: int, asked: Retry, now: Now) -> int:
    record, payloads = views.find(writer, job_id), writer.store.payloads
    if (repeated := payloads.retried_with_key(job_id, asked.key)) is not None:
        return repeated
    span = views.span_of(writer, record, asked.task)
    work = payloads.work(job_id)
    if asked.script and isinstance(work.program, Command):
        work = replace(work, program=replace(work.program, script=asked.script))
        _check_blobs(writer, record.owner, work.blobs)
    finished = _finished(writer, record.waits_for)
    job = revive(writer, record, now)
    count = lifecycle.retry(writer.cluster, job, span, finished, cancelled=asked.cancelled)
    if asked.script:
        payloads.replace_work(job_id, work)
    payloads.note_retry(job_id, asked.key, count)
    return count


def revive(writer: Writer, record: Job, now: Now) -> LiveJob:
    """The job in the core, whether or not it had finished."""
    if job := writer.cluster.jobs.get(record.id):
        return job
    views.check_kept(writer, record)
    return recovery.revive(writer.cluster, writer.store.records.saved(record), now)


def _check_blobs(writer: Writer, owner: str, blobs: Iterable[str]) -> None:
    for blob in blobs:
        if not writer.store.blobs.path(owner, blob).exists():
            raise NotFoundError(f"the server has no file {blob}", "send it before the job that uses it")


def _unfinished(writer: Writer, job_id: int) -> LiveJob:
    record = views.find(writer, job_id)
    if job_id not in writer.cluster.jobs:
        raise RefusedError(f"job {job_id} has already finished: it is {record.state}")
    return writer.cluster.jobs[job_id]


def _finished(writer: Writer, dependencies: Iterable[After]) -> dict[int, State]:
    return {a.job: views.find(writer, a.job).state for a in dependencies if a.job not in writer.cluster.jobs}


def _pack(rows: list[list[str]]) -> Iterable[Inputs]:
    piece, size = Inputs(0, []), 0
    for row in rows:
        piece.items.append(msgpack.encode(row))
        size += len(piece.items[-1])
        if len(piece.items) >= _ROWS_TOGETHER or size >= _ROW_BYTES_TOGETHER:
            yield piece
            piece, size = Inputs(piece.stop, []), 0
    if piece.items:
        yield piece

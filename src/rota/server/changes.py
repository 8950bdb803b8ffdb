"""What users ask of jobs. Each function runs inside one of the writer's rounds."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import msgpack
from msgspec.structs import replace

from rota.core import batching, lifecycle, membership, placement, recovery
from rota.core.state import LiveJob, Now
from rota.errors import NotFoundError, RefusedError, SnapshotNeededError
from rota.model.files import Site
from rota.model.jobs import DEFAULT_QUEUE, After, Job, State
from rota.model.limits import MAX_CPUS, check_number
from rota.model.nodes import parse_label
from rota.model.submissions import Submission
from rota.model.work import Command, Inputs
from rota.server import views
from rota.server.writer import Writer
from rota.wire.api import Cancel, ChangeNodes, Retry

_ROWS_TOGETHER = 256
_ROW_BYTES_TOGETHER = 256 << 10


def submit(writer: Writer, owner: str, submission: Submission, now: Now, *, listening: bool) -> int:
    payloads = writer.store.payloads
    if repeated := payloads.job_with_key(owner, submission.key):
        return repeated
    if submission.terms.queue != DEFAULT_QUEUE:
        raise NotFoundError(f"there is no queue {submission.terms.queue!r}")
    _check_blobs(writer, owner, submission.work.blobs())
    submission = _locate(writer, owner, submission, listening)
    joined = {node.record.grant.pool for node in writer.cluster.nodes.values()}
    if joined.issuperset(writer.settings.pools):  # or a pool may yet bring a node that fits
        placement.check_possible(writer.cluster, owner, submission.terms)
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


def cancel(writer: Writer, user: str, job_id: int, asked: Cancel) -> None:
    """Cancelling what has finished changes nothing, so a repeat is harmless."""
    record = views.find(writer, job_id)
    span = None if asked.task is None else views.span_of(writer, record, asked.task)
    if job := writer.cluster.jobs.get(job_id):
        if span is None:
            lifecycle.cancel(writer.cluster, job, (asked.because or f"cancelled by {user}")[:1_000])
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
    stored = work = payloads.work(job_id)
    if asked.script and isinstance(work.program, Command):
        work = replace(work, program=replace(work.program, script=asked.script))
    if asked.snapshot and work.snapshot:
        work = replace(work, snapshot=asked.snapshot)
    _check_blobs(writer, record.owner, work.blobs())
    finished = _finished(writer, record.waits_for)
    job = revive(writer, record, now)
    count = lifecycle.retry(writer.cluster, job, span, finished, cancelled=asked.cancelled)
    if asked.refresh:
        lifecycle.renew_slots(writer.cluster, job)
    if work != stored:
        payloads.replace_work(job_id, work)
    payloads.note_retry(job_id, asked.key, count)
    return count


def revive(writer: Writer, record: Job, now: Now) -> LiveJob:
    """The job in the core, whether or not it had finished."""
    if job := writer.cluster.jobs.get(record.id):
        return job
    views.check_kept(writer, record)
    return recovery.revive(writer.cluster, writer.store.records.saved(record), now)


def _locate(writer: Writer, owner: str, submission: Submission, listening: bool) -> Submission:
    """Settle where the job's directory is seen, and ask for a snapshot if some node would need one."""
    work, terms, settings = submission.work, submission.terms, writer.settings
    shared = any(map(PurePosixPath(work.cwd).is_relative_to, settings.shared_paths))
    origin = replace(terms.where.origin, shared=shared or terms.where.origin.shared)
    where = replace(terms.where, origin=origin, snapshot_bytes=work.snapshot and work.snapshot.size_bytes)
    if submission.in_place_only and where.farm and not any(map(where.in_place, submission.sites)):
        raise RefusedError(
            f"none of the hosts has {work.cwd}", "leave out --no-snapshot, or list it in shared_paths"
        )
    if not work.snapshot and not submission.in_place_only:
        sites = [
            *submission.sites,
            *(node.offer.site for node in placement.candidates(writer.cluster, owner, terms)),
        ]
        if not where.farm and (settings.pools or (listening and not sites)):
            sites.append(Site("one that is yet to join"))
        if not all(map(where.in_place, sites)):
            raise SnapshotNeededError(f"some nodes do not have {work.cwd}, so the job needs a snapshot of it")
    return replace(submission, terms=replace(terms, where=where))


def change_nodes(writer: Writer, asked: ChangeNodes, now: Now) -> list[str]:
    cluster, names = writer.cluster, []
    for pattern in asked.nodes:
        if not (found := [name for name, node in cluster.nodes.items() if node.record.matches(pattern)]):
            raise NotFoundError(f"there is no node {pattern}", "`rota nodes` lists them")
        names += found
    nodes = [cluster.nodes[name] for name in dict.fromkeys(names)]
    if asked.cpus is not None:
        check_number("cpus", asked.cpus, 0, MAX_CPUS)
    for key, value in asked.labels.items():
        parse_label(f"{key}={value}" if value else key)
    for node in nodes:
        if asked.remove and node.connected and node.record.grant.borrowed:
            name = node.record.name
            raise RefusedError(
                f"{name} is borrowed over SSH, and would join again", f"`rota nodes drain {name}` spares it"
            )
        if asked.remove and node.connected and any(slot.batches for slot in node.slots.values()):
            name = node.record.name
            raise RefusedError(f"{name} is running tasks", f"`rota nodes drain --now {name}` moves them")
    for node in nodes:
        if asked.drain is not None:
            membership.drain(cluster, node, asked.drain)
        if asked.cpus is not None or asked.labels:
            membership.adjust(cluster, node, asked.cpus, asked.labels)
        if asked.remove:
            membership.remove(cluster, node, now)
    return [node.record.name for node in nodes]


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

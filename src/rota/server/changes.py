"""What users ask of jobs. Each function runs inside one of the writer's rounds."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import msgpack
from msgspec.structs import replace

from rota.core import admission, batching, lifecycle, pools, recovery
from rota.core.state import LiveJob, Now
from rota.errors import NotFoundError, RefusedError, SnapshotNeededError
from rota.model.files import Site, site_of
from rota.model.jobs import DEFAULT_QUEUE, After, Job, State, Terms
from rota.model.nodes import Node
from rota.model.submissions import Submission, check_terms
from rota.model.work import Command, Inputs
from rota.server import views
from rota.server.auth import Caller
from rota.server.patches import patched
from rota.server.writer import Writer
from rota.wire.api import Alter, Cancel, Retry
from rota.wire.home import own_site

_ROWS_TOGETHER = 256
_ROW_BYTES_TOGETHER = 256 << 10


def submit(writer: Writer, caller: Caller, submission: Submission, now: Now, *, listening: bool) -> int:
    payloads, owner = writer.store.payloads, caller.user
    if repeated := payloads.job_with_key(owner, submission.key):
        return repeated
    if submission.terms.urgent:
        caller.need_admin("put a job ahead of other people's")
    terms = _in_pools_queue(writer, submission.terms)
    admission.check_open(writer.cluster, owner, terms.queue)
    submission = replace(submission, terms=admission.complete(writer.cluster, owner, terms))
    _check_blobs(writer, owner, submission.work.blobs())
    submission = _locate(writer, owner, submission, listening)
    _check_possible(writer, owner, submission.terms)
    finished = _finished(writer, submission.terms.after)
    total = submission.total if isinstance(submission.work.program, Command) else None
    job = lifecycle.submit(writer.cluster, submission.name, owner, submission.terms, total, finished, now)
    if submission.hold:
        lifecycle.hold(writer.cluster, job)
    payloads.add_submission(job.record.id, owner, submission.key, submission.work)
    for piece in _pack(submission.rows):
        payloads.add_inputs(job.record.id, piece)
        batching.weigh(job, piece.stop, piece.weight_bytes)
    return job.record.id


def add_calls(writer: Writer, job: LiveJob, client: str, piece: Inputs) -> None:
    _check_blobs(writer, job.record.owner, piece.blobs)
    if piece.stop > job.tasks.total:  # a queue that closes lets an open job finish, but a ban does not
        admission.check_open(
            writer.cluster, job.record.owner, job.record.terms.queue, if_closed=job.record.open
        )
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


def alter(writer: Writer, caller: Caller, job_id: int, asked: Alter, now: Now) -> None:
    """A failed job can be altered too, for its retry."""
    record, cluster = views.find(writer, job_id), writer.cluster
    if (
        record.state is not State.FAILED
        and not _unfinished(writer, job_id).record.tasks.waiting
        and not record.open
    ):
        raise RefusedError(f"job {job_id} has no waiting task", "a task that runs keeps what it was given")
    was, owner = admission.as_asked(record.terms), record.owner
    terms = replace(patched(was, asked), request=patched(was.request, asked), where=patched(was.where, asked))
    if terms.where.pool != was.where.pool:
        terms = _in_pools_queue(writer, terms)
    check_terms(terms)
    reshaped = (terms.request, terms.queue, terms.where) != (was.request, was.queue, was.where)
    if terms.urgent and not was.urgent:
        caller.need_admin("put a job ahead of other people's")
    if reshaped and was.urgent and not caller.is_admin:  # an admin put the job ahead as it then was
        terms = replace(terms, urgent=False)
    if was.where.farm and (
        terms.queue != was.queue or terms.where.nodes or terms.where.labels or terms.where.pool
    ):
        raise RefusedError(
            f"job {job_id} runs on the hosts that it borrowed, so its queue and nodes are fixed"
        )
    if terms.queue != was.queue:
        admission.check_open(cluster, owner, terms.queue)
    if reshaped:
        terms = admission.complete(cluster, owner, terms)
        _check_possible(writer, owner, terms)
    else:
        terms = replace(terms, request=record.terms.request, from_queue=record.terms.from_queue)
    lifecycle.alter(cluster, revive(writer, record, now), terms)


def retry(writer: Writer, job_id: int, asked: Retry, now: Now) -> int:
    record, payloads = views.find(writer, job_id), writer.store.payloads
    if (repeated := payloads.retried_with_key(job_id, asked.key)) is not None:
        return repeated
    admission.check_open(writer.cluster, record.owner, record.terms.queue)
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
            *(_expected_site(writer, node) for node in admission.candidates(writer.cluster, owner, terms)),
        ]
        standing = any(pool.record.spec.is_standing for pool in writer.cluster.pools.values())
        if not where.farm and (
            (standing and not where.pool) or _awaited_pools(writer, terms) or (listening and not sites)
        ):
            sites.append(Site("one that is yet to join"))
        if not all(map(where.in_place, sites)):
            raise SnapshotNeededError(f"some nodes do not have {work.cwd}, so the job needs a snapshot of it")
    return replace(submission, terms=replace(terms, where=where))


def _check_possible(writer: Writer, owner: str, terms: Terms) -> None:
    if not _awaited_pools(writer, terms):
        admission.check_possible(writer.cluster, owner, terms)


def _awaited_pools(writer: Writer, terms: Terms) -> bool:
    """Whether a standing pool that the job may use is yet to show what its hosts are like."""
    joined = {node.record.grant.pool for node in writer.cluster.nodes.values()}
    specs = (pool.record.spec for pool in writer.cluster.pools.values() if not pool.record.removed)
    return any(
        spec.is_standing and spec.name not in joined and terms.where.pool in (None, spec.name)
        for spec in specs
    )


def _in_pools_queue(writer: Writer, terms: Terms) -> Terms:
    if terms.where.pool is None:
        return terms
    spec = pools.find(writer.cluster, terms.where.pool).record.spec
    return replace(terms, queue=spec.queue) if terms.queue == DEFAULT_QUEUE else terms


def _expected_site(writer: Writer, node: Node) -> Site:
    """A pool's next machine is another host. A batch system's will have this one's network mounts."""
    if not node.grant.machine:
        return node.offer.site
    if not node.offer.site.unknown:
        return Site("one that is yet to join", node.offer.site.mounts)
    shares = writer.cluster.pools[node.grant.pool or ""].record.spec.kind in ("slurm", "gridengine")
    return site_of("one that is yet to join", own_site()[1] if shares else "")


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

"""Getting a draft onto the server, with whatever must go before it: hosts, a snapshot, blobs."""

import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from rota.client import pools
from rota.client.connection import Connection
from rota.client.drafts import Draft
from rota.client.notices import tell
from rota.errors import RotaError, SnapshotNeededError
from rota.model.files import Snapshot
from rota.model.limits import MAX_VARIANTS
from rota.model.submissions import Submission
from rota.model.views import JobDetail, JobView
from rota.model.work import Command, Python, Script
from rota.wire.api import Cancel, Variant, Variants


def send(connection: Connection, draft: Draft) -> JobView:
    submission, work = draft.submission, draft.submission.work
    if draft.on:
        terms = submission.terms
        where = replace(terms.where, pool=pools.pool_for(connection, draft.on, terms.request))
        submission = replace(submission, terms=replace(terms, where=where))
    if not work.farm:
        return _submit(connection, draft, submission)
    from rota.client import farms

    with farms.borrow(work.farm, submission.terms.request, with_uv=bool(work.packages)) as borrowed:
        job = _submit(connection, draft, replace(submission, sites=borrowed.sites))
        try:
            borrowed.hand_over(connection, job)
        except RotaError as error:
            connection.request("POST", f"/jobs/{job.id}/cancel", JobView, body=Cancel(because=error.message))
            raise
        return job


def send_variants(connection: Connection, like: Submission, variants: Sequence[Variant]) -> list[JobView]:
    jobs = []
    for first in range(0, len(variants), MAX_VARIANTS):
        asked = Variants(like, list(variants[first : first + MAX_VARIANTS]))
        jobs += connection.request("POST", "/jobs/variants", list[JobView], body=asked)
    return jobs


def borrow_again(connection: Connection, job: JobDetail) -> None:
    """Log in to an unfinished job's hosts, unless a keeper on this machine still holds them."""
    # Not for an admin, whose keys would then run someone else's job.
    if job.farm and not job.state.finished and job.owner == connection.whoami():
        from rota.client import farms

        if not farms.is_kept(connection, job.id):
            with farms.borrow(job.farm, job.request, with_uv=job.packages is not None) as borrowed:
                borrowed.hand_over(connection, job)


def _submit(connection: Connection, draft: Draft, submission: Submission) -> JobView:
    def post() -> JobView:
        draft.submission = submission  # as it went, with its pool and snapshot
        draft.sent = draft.sent or not connection.home or connection.home.socket.exists()
        return connection.request_once("POST", "/jobs", JobView, body=submission)

    for blob, body in draft.blobs.items():
        connection.put_blob(blob, body)
    if not submission.terms.where.frozen:
        with contextlib.suppress(SnapshotNeededError):
            return connection.persist(post, resuming=False)
    work = submission.work
    snapshot = send_snapshot(connection, work.cwd, work.send, _module_path(work.program))
    submission = replace(submission, work=replace(work, snapshot=snapshot))
    return connection.persist(post, resuming=False)


def _module_path(program: Command | Python) -> Sequence[str]:
    return program.path if isinstance(program, Python) else script_path(program.script)


def script_path(script: Script | None) -> list[str]:
    return [os.path.dirname(script.path)] if script and script.path and script.is_python else []


def send_snapshot(
    connection: Connection, directory: str, send: Sequence[str], module_path: Sequence[str]
) -> Snapshot:
    from rota.client import snapshots

    with contextlib.closing(snapshots.take(directory, send=send, module_path=module_path)) as taken:
        for note in taken.notes:
            tell(note)
        for blob, path in taken.blobs.items():
            with path.open("rb") as file:
                connection.put_blob(blob, file)
        return taken.snapshot

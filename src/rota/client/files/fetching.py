"""Bringing back the files that tasks wrote in snapshots."""

import contextlib
import os
import re

from msgspec.structs import replace

from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.errors import DeniedError, RefusedError, RotaError, UnreachableError
from rota.host.files import evidence
from rota.host.home import own_site
from rota.model import os_errors
from rota.model.files.deliveries import Fetched
from rota.model.files.sites import site_of
from rota.model.views import JobDetail
from rota.net.file_download import FileDownloader
from rota.wire.api import Lease

_OF_LINES = ("", ".csv", ".dat", ".jsonl", ".log", ".md", ".out", ".tsv", ".txt")
_MOST_TOLD_PATHS = 10


class ToldClashes:
    """The clashes of file names that the user has heard of, so that none is told twice."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._pairs: set[tuple[str, str]] = set()
        self._identical: set[str] = set()

    def tell(self, outcome: Fetched) -> None:
        """Tell its clashes if any is of a new name, up to a few names. The rest wait for the job's end."""
        paths = {path for path, _ in (*outcome.kept, *outcome.renamed)}.union(outcome.identical)
        if paths <= self._paths or len(self._paths) >= _MOST_TOLD_PATHS:
            return
        clashes = Fetched(kept=outcome.kept, renamed=outcome.renamed, identical=outcome.identical)
        for note in self.leave_out(clashes).notes():
            tell(note)
        self._paths |= paths
        self._pairs.update(outcome.kept, outcome.renamed)
        self._identical.update(outcome.identical)

    def leave_out(self, outcome: Fetched) -> Fetched:
        return replace(
            outcome,
            kept=[pair for pair in outcome.kept if pair not in self._pairs],
            renamed=[pair for pair in outcome.renamed if pair not in self._pairs],
            identical=[path for path in outcome.identical if path not in self._identical],
        )


def fetch(
    connection: Connection,
    job: JobDetail,
    task: int | None,
    to: str | os.PathLike[str] | None,
    *,
    overwrite: bool,
) -> Fetched:
    if job.private:
        raise DeniedError(f"job {job.id} belongs to {job.owner}", "only its owner and admins may read it")
    is_owner = job.owner == connection.whoami()
    downloader = FileDownloader(connection.address, job.id)
    if to is None and not is_owner:  # its owner chose that directory
        raise RefusedError(f"job {job.id} belongs to {job.owner}", "give --to DIR")
    directory = os.fspath(job.cwd if to is None else to)
    if to is None and not os.path.isdir(directory):
        raise RefusedError(f"job {job.id} was submitted from {directory}, which is not here", "give --to DIR")

    def land() -> Fetched:
        if is_owner and os.path.realpath(directory) == job.cwd and is_here(downloader.destination()):
            return downloader.fetch(task, overwrite=overwrite)
        return downloader.fetch_to(directory, task, overwrite=overwrite, is_owner=is_owner)

    try:
        return connection.persist(land, resuming=False)
    except OSError as error:
        raise RefusedError(
            f"cannot fetch the files of job {job.id}: {os_errors.explain(error, directory)}",
            "the server still has them",
        ) from None


def deliver(connection: Connection, job: JobDetail) -> None:
    """Land what waits for the job's directory, if that is the caller's and is here."""
    if job.private or job.snapshot_bytes is None or job.results_expired or job.owner != connection.whoami():
        return
    downloader = FileDownloader(connection.address, job.id)
    if connection.persist(lambda: is_here(downloader.destination()), resuming=False):
        connection.persist(downloader.deliver, resuming=False)


def bring_back(connection: Connection, job: JobDetail, told: ToldClashes | None = None) -> JobDetail:
    """Deliver, and say what has become of the job's files, whoever has landed them."""
    try:
        deliver(connection, job)
    except UnreachableError:
        raise
    except (RotaError, OSError) as error:
        why = error.message if isinstance(error, RotaError) else os_errors.explain(error, job.cwd)
        raise RefusedError(
            f"job {job.id} has ended, but its files cannot be brought back: {why}",
            f"the server keeps them; `rota fetch {job.id}` tries again, and --to DIR puts them elsewhere",
        ) from None
    for note in report(connection, job, told):
        tell(note)
    now = connection.request("GET", f"/jobs/{job.id}", JobDetail)
    if now.undelivered_files:
        tell(f"job {job.id}: {now.undelivered}")
    return now


def report(connection: Connection, job: JobDetail, told: ToldClashes | None = None) -> list[str]:
    """What has become of its files, and of any that it may have missed, having looked under the usual name."""
    notes: list[str] = []
    for key in dict.fromkeys(after.job for after in job.after):
        with contextlib.suppress(DeniedError):
            notes += (f"job {key}, which it runs after: {note}" for note in _outcome(connection, key).notes())
    if job.snapshot_bytes is not None:
        own = _outcome(connection, job.id)
        notes += (told.leave_out(own) if told else own).notes()
        clashes = [path for path, beside in own.kept if re.search(rf"\.{job.id}\b", beside)] + own.identical
        if job.command is not None and any(
            os.path.splitext(path)[1].lower() in _OF_LINES for path in clashes
        ):
            notes.append(
                "if they were appending lines, give the file its header before the submit, "
                "and --send it if it is ignored; the lines are then merged"
            )
        if own.written or own.removed:
            notes.append(own.summary())
    return notes


def _outcome(connection: Connection, job: int) -> Fetched:
    return connection.request("GET", f"/jobs/{job}/files/outcome", Fetched)


def is_here(where: Lease) -> bool:
    """A directory of the same name on another disk is not the one."""
    if not os.path.isdir(where.directory):
        return False
    is_recognised = where.evidence and evidence.reach(where.directory, where.evidence)
    return bool(is_recognised) or where.origin.seen_from(site_of(*own_site()))

"""What to do and say after Ctrl-C. Nothing here waits for long, or starts a server."""

from rota.client.submit.drafts import Draft
from rota.client.transport.connection import Connection
from rota.errors import RotaError
from rota.model.units import counted
from rota.model.views import JobView
from rota.wire.api import Cancel

_TIMEOUT_S = 0.8


def after_submit(connection: Connection, draft: Draft, *, cancel_it: bool) -> str:
    """The submission may or may not have arrived. Its key tells which."""
    if not draft.sent:
        return "interrupted; nothing was submitted"
    try:
        query = {"key": draft.submission.key}
        found = connection.request_once("GET", "/jobs", list[JobView], query, timeout_s=_TIMEOUT_S)
    except RotaError:
        return "interrupted; nothing was cancelled, and `rota ls` shows whether the job was submitted"
    if not found:
        return "interrupted; nothing was submitted"
    # A job whose hosts may not have been handed to their keeper cannot be left to run.
    return (
        cancel(connection, found[0].id)
        if cancel_it or draft.submission.spec.ssh_hosts
        else leave(str(found[0].id))
    )


def cancel(connection: Connection, job: int) -> str:
    try:
        view = connection.request_once("POST", f"/jobs/{job}/cancel", JobView, None, Cancel(), _TIMEOUT_S)
    except RotaError:
        return f"interrupted, but the server did not answer: job {job} may still run; try `rota cancel {job}`"
    tasks = view.tasks
    stopping = f", {tasks.running:,} being stopped" if tasks.running else ""
    return f"interrupted; cancelled job {job} ({tasks.succeeded:,} of {counted(tasks.total, 'task')} done{stopping})"


def leave(jobs: str) -> str:
    return f"interrupted; nothing was cancelled, and job {jobs} still runs; `rota cancel {jobs}` stops it"

"""Running a job as if it were a command here, for `srun`, `salloc` and `qrsh`. The job ends with that command."""

import sys
import time
from collections.abc import Callable

from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.background import job_guard
from rota.client.notices import tell
from rota.client.submit import script_directives
from rota.client.submit.drafts import Draft
from rota.client.terminal import interactive, piping
from rota.compat.shims import submitting
from rota.model.jobs.tasks import Stream
from rota.model.views import JobView

OnceSent = Callable[[Client, JobView], None]

_FIRST_LOOK_S = 0.02
_LONGEST_LOOK_S = 1


def attend(made: Draft, *, terminal: bool, once_sent: OnceSent | None = None) -> int:
    """The job has one task. Gives its exit status, or 0 if the user has detached from it."""
    client = Client()
    with job_guard.cancelled_if_abandoned(client._connection, made.submission.key):
        return _follow(client, made, terminal, once_sent)


def await_start(client: Client, job: JobView, if_pending: str) -> bool:
    """Prints that line, and the reason, if the job has to wait. Says whether it has started."""
    pause_s = _FIRST_LOOK_S
    has_told = False
    while not (view := client.show(job)).started_at:
        if view.state.finished:
            tell(f"job {job.id} never started: {view.message or view.state}")
            return False
        if view.reason and not has_told:
            print(if_pending, file=sys.stderr)
            tell(f"job {job.id} has not started: {view.message}")
            has_told = True
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, _LONGEST_LOOK_S)
    return True


def _follow(client: Client, made: Draft, terminal: bool, once_sent: OnceSent | None) -> int:
    connection = client._connection
    script_directives.stream_output(made)
    if terminal:
        interactive.offer(made)
        job = submitting.send(client, made)
    else:
        pass_input = piping.offer(made)
        job = submitting.send(client, made)
        pass_input(connection, job.id)
    try:
        if once_sent:
            once_sent(client, job)
        if terminal and not interactive.attend(
            connection, job.id, cancel_if_interrupted=True, even_if_started=True
        ):
            return 0
        for piece in client.logs(job, follow=True):
            file = sys.stdout if piece.stream is Stream.STDOUT else sys.stderr
            file.buffer.write(piece.data)
            file.flush()
    except KeyboardInterrupt:
        tell(interrupts.cancel(connection, job.id))
        raise
    finished = client.show(job)
    client._bring_back(finished)
    for failure in finished.failures:
        if failure.cause != "exit_code":
            tell(f"job {job.id} failed: {failure.message}")
    return max(submitting.exit_statuses(client, job).values())

"""Running a job as if it were a command here, for `srun`, `salloc` and `qrsh`. The job ends with that command."""

import sys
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


def attend(made: Draft, *, terminal: bool, once_sent: OnceSent | None = None) -> int:
    """The job has one task. Gives its exit status, or 0 if the user has detached from it."""
    client = Client()
    with job_guard.cancelled_if_abandoned(client._connection, made.submission.key):
        return _follow(client, made, terminal, once_sent)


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

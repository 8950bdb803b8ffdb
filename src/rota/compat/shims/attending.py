"""Running a job as if it were a command here, for `srun`, `salloc` and `qrsh`. The job ends with that command."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.notices import tell
from rota.client.submit import script_directives
from rota.client.submit.drafts import Draft
from rota.client.terminal import interactive, piping
from rota.compat.shims import submitting
from rota.errors import UnreachableError
from rota.model.jobs.tasks import Stream
from rota.model.views import JobView
from rota.wire.api import Cancel

OnceSent = Callable[[Client, JobView], None]


def attend(made: Draft, *, terminal: bool, once_sent: OnceSent | None = None) -> int:
    """The job has one task. Gives its exit status, or 0 if the user has detached from it."""
    with _cancelled_if_abandoned(made.submission.key):
        return _follow(Client(), made, terminal, once_sent)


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


@contextlib.contextmanager
def _cancelled_if_abandoned(key: str) -> Iterator[None]:
    """A guard cancels the job with this key if this process ends within the block, even by SIGKILL.

    The guard is a child that waits for the end of a pipe. Enter this before there are threads, since it forks.
    """
    reader, writer = os.pipe()
    if not (guard := os.fork()):
        try:
            os.close(writer)
            _guard(reader, key)
        finally:
            os._exit(0)
    os.close(reader)
    os.setpgid(guard, guard)  # `timeout` and workflow tools kill a whole group

    def dismiss() -> None:
        os.kill(guard, signal.SIGKILL)
        os.waitpid(guard, 0)

    try:
        yield
    except UnreachableError:  # an outage stops no task
        dismiss()
        raise
    else:
        dismiss()
    finally:
        os.close(writer)


def _guard(reader: int, key: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):  # or whoever reads the command's output would wait for the guard too
        os.dup2(nowhere, stream)
    os.read(reader, 1)
    connection = Client()._connection
    asked = Cancel(because="the command that waited for it has ended")
    for job in connection.request("GET", "/jobs", list[JobView], {"key": key}, resuming=True):
        connection.request("POST", f"/jobs/{job.id}/cancel", JobView, body=asked, resuming=True)

"""Cancelling a job when its client ends, even by SIGKILL. The guard is a child that waits for the end of a pipe."""

import contextlib
import os
import signal
from collections.abc import Iterator

from rota.client.transport.connection import Connection
from rota.errors import UnreachableError
from rota.model.views import JobView
from rota.wire.api import Cancel


@contextlib.contextmanager
def cancelled_if_abandoned(connection: Connection, key: str) -> Iterator[None]:
    """The job that the block submits with this key is cancelled unless the block gets to its end.

    Enter it before there are threads, since it forks.
    """
    reader, writer = os.pipe()
    if not (guard := os.fork()):
        try:
            os.close(writer)
            _guard(reader, connection, key)
        finally:
            os._exit(0)
    os.close(reader)
    os.setpgid(guard, guard)  # `timeout` and workflow tools kill a whole group

    def dismiss() -> None:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):  # SIGCHLD may be ignored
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


def _guard(reader: int, connection: Connection, key: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in {0, 1, 2} - {reader}:  # or whoever reads the client's output would wait for the guard too
        os.dup2(nowhere, stream)
    os.read(reader, 1)
    asked = Cancel(because="the command that waited for it has ended")
    for job in connection.request("GET", "/jobs", list[JobView], {"key": key}, resuming=True):
        connection.request("POST", f"/jobs/{job.id}/cancel", JobView, body=asked, resuming=True)

"""Cancelling a job when its client ends, even by SIGKILL."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from rota.client.background.guard import Guard
from rota.client.transport.connection import Connection
from rota.errors import UnreachableError
from rota.model.views import JobView
from rota.wire.api import Cancel


@contextlib.contextmanager
def cancelled_if_abandoned(connection: Connection, key: str) -> Iterator[None]:
    """The job that the block submits with this key is cancelled unless the block gets to its end.

    Enter it before there are threads, since it forks.
    """
    guard = Guard(partial(_cancel_at_the_end, connection, key))
    os.setpgid(guard.pid, guard.pid)  # `timeout` and workflow tools kill a whole group
    try:
        yield
    except UnreachableError:  # an outage stops no task
        guard.dismiss()
        raise
    else:
        guard.dismiss()
    finally:
        os.close(guard.writer)


def _cancel_at_the_end(connection: Connection, key: str, reader: int) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in {0, 1, 2} - {reader}:  # or whoever reads the client's output would wait for the guard too
        os.dup2(nowhere, stream)
    os.read(reader, 1)
    asked = Cancel(because="the command that waited for it has ended")
    for job in connection.request("GET", "/jobs", list[JobView], {"key": key}, resuming=True):
        connection.request("POST", f"/jobs/{job.id}/cancel", JobView, body=asked, resuming=True)

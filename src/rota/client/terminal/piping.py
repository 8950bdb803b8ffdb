"""Passing this process's standard input on to a job of one task."""

import os
import select
import threading
from collections.abc import Callable

from rota.client.notices import tell
from rota.client.submit.drafts import Draft
from rota.client.transport.connection import Connection
from rota.errors import RotaError, UnreachableError
from rota.model import os_errors
from rota.model.jobs.consoles import Pipe
from rota.model.views import JobView
from rota.wire.api import Cancel

_BLOCK_BYTES = 1 << 15


def offer(draft: Draft) -> Callable[[Connection, int], None]:
    """Give the draft a pipe if there may be input for it. Gives what starts the passing, once the job exists."""
    command = draft.command
    first = None
    if (
        draft.submission.total > 1
        or command.stdin_blob
        or (command.batch_compat and command.batch_compat.stdin)
        or os.isatty(0)
    ):
        return lambda connection, job: None
    if select.select([0], [], [], 0)[0] and not (first := _read()):
        return lambda connection, job: None
    draft.change_command(console=Pipe())
    return lambda connection, job: threading.Thread(
        target=_pass_on, args=(connection, job, first), daemon=True
    ).start()


def _read() -> bytes:
    try:
        select.select([0], [], [])  # whoever shares it may have made it non-blocking
        return os.read(0, _BLOCK_BYTES)
    except OSError:  # it is a directory, or as under nohup is not open for reading
        return b""


def _pass_on(connection: Connection, job: int, first: bytes | None) -> None:
    from rota.client.terminal.attachment import Attachment

    attachment = Attachment(connection, job, piping=True)

    def feed() -> None:
        data = first or _read()
        try:
            while data:
                attachment.write(data)
                data = _read()
            attachment.write(b"")
        except OSError as error:  # the task would wait for the rest for ever
            attachment.events.put(os_errors.of_staging(error, "no copy can be kept for another attempt"))

    threading.Thread(target=feed, daemon=True).start()
    while not isinstance(event := attachment.events.get(), RotaError):
        pass
    if not isinstance(event, UnreachableError):  # of which whoever follows the output is told too
        tell(f"the input cannot be passed on: {event}")
        asked = Cancel(because="its input could not be passed on")
        connection.request("POST", f"/jobs/{job}/cancel", JobView, body=asked)

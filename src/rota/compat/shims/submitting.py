"""What the commands that make a job share."""

import contextlib
import io
import sys
from collections.abc import Sequence

from rota.client.api.client import Client
from rota.client.notices import tell
from rota.client.submit import script_directives, scripts
from rota.client.submit.drafts import Draft
from rota.client.submit.lookups import Lookups
from rota.directives.options import Said
from rota.model.jobs.dialects import Dialect
from rota.model.jobs.task_spec import Script
from rota.model.views import JobView


def script_of(rest: Sequence[str]) -> tuple[Script, bytes]:
    return scripts.read_script(rest[0] if rest else "-")


def draft(
    dialect: Dialect, typed: Said, command: Sequence[str], read: tuple[Script, bytes] | None = None
) -> tuple[Draft, Said]:
    """Also gives all that was said, in the script and on the command line."""
    with _unless_watched():
        cluster = Lookups(lambda: Client()._connection, dry_run="verify" in typed)
        made = script_directives.draft(command, {"dialect": dialect}, typed, read, cluster=cluster)
        assert made.meaning
        for note in made.meaning.notes:
            tell(note)
    return made, made.meaning.said


def send(client: Client, made: Draft) -> JobView:
    with _unless_watched():
        return client._send(made)


def check(made: Draft) -> None:
    from rota.client.submit import dry_runs

    dry_runs.check(Client(), made)


def exit_statuses(client: Client, job: JobView) -> dict[int, int]:
    """Of a finished job, by task. Tasks that never ran count as one."""
    status = client.statuses([job.id])[job.id]
    assert status
    return {tasks.first: tasks.attempt.exit_status if tasks.attempt else 1 for tasks in status.tasks}


def _unless_watched() -> contextlib.AbstractContextManager[object]:
    """Tools read both streams as one, so a note is only for a person at a terminal."""
    return contextlib.nullcontext() if sys.stderr.isatty() else contextlib.redirect_stderr(io.StringIO())

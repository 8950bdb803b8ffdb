"""`salloc`. Its shell or command runs once, on the job's first node, from where `srun` reaches the others."""

import os
import sys

from rota.client.api.client import Client
from rota.client.terminal import interactive
from rota.compat.shims import attending, submitting
from rota.directives import slurm
from rota.directives.options import Said, Table, idle, refused
from rota.model.jobs.dialects import Dialect
from rota.model.views import JobView

_ONLY_OF_SBATCH = ("array", "wrap", "terse", "wait", "verify", "stdin", "stdout", "stderr", "open_mode")
_TABLE = Table(
    [
        *(option for option in slurm.OPTIONS if option.key not in _ONLY_OF_SBATCH),
        *idle("--bell, --no-bell", takes=0),
        *refused(
            "--no-shell", "a job ends with its command; ctrl-] leaves a shell, and `rota attach` returns"
        ),
        *refused("-I --immediate", "a job waits its turn, until Ctrl-C"),
        *refused("-K --kill-command, --x11", "rota has nothing like it"),
    ],
    gnu=True,
    abbreviates=True,
)
_VARIABLES = {
    name.replace("SBATCH_", "SALLOC_"): option
    for name, option in slurm.VARIABLES.items()
    if option in _TABLE.options
}


def run(words: list[str]) -> int:
    typed = Said()
    _TABLE.parse_variables(_VARIABLES, typed)
    command = _TABLE.parse(words, typed)
    typed.values.setdefault("name", "interactive")
    typed.values.setdefault("rerun", False)
    made, said = submitting.draft(Dialect.SLURM, typed, command or [interactive.own_shell()])
    return attending.attend(
        made,
        terminal=os.isatty(0) and (not command or os.isatty(1)),
        once_sent=None if "quiet" in said else _announce,
    )


def _announce(client: Client, job: JobView) -> None:
    """Scripts and editors wait for this line, and take the id from it."""
    if attending.await_start(client, job, f"salloc: Pending job allocation {job.id}"):
        print(f"salloc: Granted job allocation {job.id}", file=sys.stderr)

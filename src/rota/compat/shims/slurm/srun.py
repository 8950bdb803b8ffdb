"""`srun` outside a job, where it makes one."""

import sys

from msgspec.structs import replace

from rota.client.api.client import Client
from rota.client.submit.drafts import Draft
from rota.compat.shims import attending, submitting
from rota.compat.shims.slurm import srun_options
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model.jobs.dialects import STEP_MARKER, Dialect
from rota.model.views import JobView


def _of_step(made: Draft, said: Said) -> list[str]:
    """The step writes the files, as their names may differ from task to task."""
    flags = {"stdin": "--input", "stdout": "--output", "stderr": "--error"}
    words = [f"{flag}={said.values.pop(key)}" for key, flag in flags.items() if key in said]
    assert made.command.batch_compat
    made.change_command(batch_compat=replace(made.command.batch_compat, stdin=None))
    return words + ["--label"] * ("label_lines" in said) + ["-K0"] * (not said.get("kill_on_bad_exit", True))


def run(words: list[str]) -> int:
    typed, command = srun_options.parse(words)
    typed.values.setdefault("rerun", False)
    if not typed.values.keys() & {"nodes", "tasks_per_node", "tasks_per_gpu"}:
        typed.values.setdefault("tasks", 1)
    made, said = submitting.draft(Dialect.SLURM, typed, command)
    if not made.submission.policy.request.nodes and "label_lines" not in said:
        made.submission.spec.env[STEP_MARKER] = "0"
    elif "terminal" in said:
        raise UsageError(
            "--pty is for one task", "`rota shell --nodes N` gives a shell in which srun reaches them all"
        )
    else:  # the job's command is a step, which takes its size from the job
        made.change_command(argv=("srun", *_of_step(made, said), "--", *command))
    announces = sys.stderr.isatty() and not said.values.keys() & {"terminal", "quiet"}
    return attending.attend(made, terminal="terminal" in said, once_sent=_announce if announces else None)


def _announce(client: Client, job: JobView) -> None:
    attending.await_start(client, job, f"srun: job {job.id} queued and waiting for resources")

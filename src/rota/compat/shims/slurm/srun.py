"""`srun` outside a job, where it makes one."""

from rota.compat.shims import submitting
from rota.compat.shims.slurm import srun_options
from rota.model.jobs.dialects import STEP_MARKER, Dialect


def run(words: list[str]) -> int:
    typed, command = srun_options.parse(words, in_job=False)
    typed.values.setdefault("rerun", False)
    typed.values.setdefault("tasks", 1)
    made, said = submitting.draft(Dialect.SLURM, typed, command)
    made.submission.spec.env[STEP_MARKER] = "0"
    return submitting.attend(made, terminal="terminal" in said)

"""What a client that runs inside a task must know of that task."""

import os
import signal

from rota.model.jobs.environment import SLOT_NAME


def slot() -> str:
    """Names the task's slot to the server, which lends its CPUs while it waits. Empty outside a task."""
    name = os.environ.get(SLOT_NAME, "")
    return name if name.isascii() and name.replace("-", "").isdigit() and len(name) <= 40 else ""


def is_own(job: int, task: int | None = None) -> bool:
    return os.environ.get("ROTA_JOB") == str(job) and (
        task is None or os.environ.get("ROTA_TASK") == str(task)
    )


def outlast(job: int, task: int | None = None) -> None:
    """A program that saves its state and asks to be requeued would take this command's death for a refusal."""
    if is_own(job, task):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

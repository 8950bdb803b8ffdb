"""For commands that may stop the task that they run in. They stop it last, since they end with it."""

import os
import signal


def is_own(job: int, task: int | None = None) -> bool:
    return os.environ.get("ROTA_JOB") == str(job) and (
        task is None or os.environ.get("ROTA_TASK") == str(task)
    )


def outlast(job: int, task: int | None = None) -> None:
    """A program that saves its state and asks to be requeued would take this command's death for a refusal."""
    if is_own(job, task):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

"""What a slot needs from the thing that runs its tasks: commands, or a Python worker."""

import errno
from typing import Protocol

from rota.model.jobs.tasks import Cause, Ending
from rota.wire.slots import Ended, Noted, Run


class CannotStartError(Exception):
    def __init__(self, detail: str, exit_code: int | None = None, fault: str | None = None) -> None:
        self.fault = fault  # of the node, where the error itself shows one
        self.ending = Ending(Cause.COULD_NOT_START, exit_code, detail=detail)

    @classmethod
    def without_files(cls, trouble: str) -> "CannotStartError":
        return cls(f"its files cannot be copied to the node: {trouble}")

    @classmethod
    def of(cls, error: OSError, cwd: str, program: str) -> "CannotStartError":
        """With the exit codes that a shell gives."""
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            return cls(f"{program}: {error.strerror}", fault=f"it cannot start a process: {error.strerror}")
        if error.filename == cwd:
            return cls(f"the working directory {cwd}: {error.strerror}")
        if isinstance(error, FileNotFoundError):
            problem = "no such file or interpreter" if "/" in program else "command not found"
            return cls(f"{program}: {problem}", 127)
        return cls(f"{program}: {error.strerror}", 126)


class NotSetUpError(Exception):
    """The fault is the node's, for this job, and not the task's."""


class Program(Protocol):
    busy: bool  # it has begun tasks, and has not said that it is through with them
    is_setting_up: bool  # it runs the job's setup, for which its tasks wait
    since: float  # when its current task started, on the monotonic clock
    reported_cpu_s: float  # of the process's CPU time, what earlier tasks have accounted for

    @property
    def descriptors(self) -> list[int]:
        """Those that `attend` should be called for."""

    def begin(self, run: Run, first: int, stop: int) -> None:
        """Start the task `first`, and maybe go on to those after it."""

    def current(self) -> int:
        """The last task that it started."""

    def halt(self) -> None:
        """Start no further task. After this, `current` stays as it is."""

    def attend(self) -> bool:
        """Hear what the process says. True if it waits to be resumed once its output is read."""

    def resume(self) -> None: ...

    def collect(self) -> list[Ended | Noted]:
        """The tasks that have ended while the process lives on, and what it has noted."""

    def retire(self) -> None:
        """Let go of the process, which then exits if it has not."""

    def ending(self, status: int) -> Ending:
        """What it means for the current task that the process ended so."""


def abnormal_ending(status: int, detail: str | None = None) -> Ending:
    if status < 0:
        return Ending(Cause.SIGNAL, signal=-status)
    return Ending(Cause.EXIT_CODE, exit_code=status, detail=detail)

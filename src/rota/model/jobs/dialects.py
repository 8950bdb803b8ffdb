"""What a job that was written for another scheduler expects of its node."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct

# Slurm gives each task of an array a job id of its own, and scripts name their files by it.
SLURM_TASKS = 10**9
SHIM_MARK = "# This stands in for another scheduler's command, and was written by rota."
STEP_MARKER = "SLURM_STEP_ID"
# The name of a process that only starts others and passes their signals and output on. It is sent none but SIGKILL.
RELAY_NAME = "rota-relay"
STEPS_FILE = ".steps"  # beside a task's stand-ins: where its steps take their numbers, CPUs and GPUs
_NO_INDEX = 4_294_967_294  # what Slurm makes of %a outside an array
_LOGIN_SHELLS = {"bash", "dash", "ksh", "sh", "zsh"}


class Dialect(StrEnum):
    SLURM = "slurm"
    GRID_ENGINE = "gridengine"
    PBS = "pbs"


# The commands that rota can do.
STAND_INS = {
    Dialect.SLURM: (
        *("sbatch", "squeue", "scancel", "sacct", "sinfo", "srun", "scontrol"),
        *("salloc", "sacctmgr", "sshare", "seff"),
    ),
    Dialect.GRID_ENGINE: ("qsub", "qstat", "qdel", "qalter", "qrsh", "qacct", "qhost"),
    Dialect.PBS: ("qsub", "qstat", "qdel", "qalter"),
}
# All that a job finds in place of the real ones. Grid Engine's qmake is left out, since Qt has one too.
COMMANDS = {
    Dialect.SLURM: (
        *STAND_INS[Dialect.SLURM],
        *(
            "sattach",
            "sbcast",
            "scrontab",
            "scrun",
            "sdiag",
            "sgather",
            "sprio",
            "sreport",
            "sstat",
            "strigger",
        ),
    ),
    Dialect.GRID_ENGINE: (
        *STAND_INS[Dialect.GRID_ENGINE],
        *("qconf", "qhold", "qlogin", "qmod", "qquota", "qrdel", "qresub", "qrls"),
        *("qmake_sge", "qping", "qrstat", "qrsub", "qsched", "qselect", "qsh", "qstatus", "qtcsh"),
    ),
    Dialect.PBS: (
        *STAND_INS[Dialect.PBS],
        *("pbs_release_nodes", "pbs_tmrsh", "pbsdsh", "pbsnodes", "qchkpt", "qhold", "qmgr", "qmove", "qmsg"),
        *("qorder", "qrerun", "qrls", "qrun", "qselect", "qsig", "tracejob"),
    ),
}


class Reach(StrEnum):
    """Which of a task's processes get a signal."""

    ALL = "all"
    SHELL = "shell"  # the one that the runner started
    STEPS = "steps"  # those under `srun`


class WarningSignal(Struct, frozen=True):
    """A warning that the time limit is near."""

    signal: str  # by name, since a client's numbers may not be Linux's
    before_s: float
    reach: Reach = Reach.ALL


class BatchCompat(Struct, frozen=True, rename={"warning_signal": "alarm"}):
    """Paths are in the dialect's own notation. A stream that has none is kept by the server."""

    dialect: Dialect
    name: str  # as it was written, which rota may not allow
    submit_dir: str
    array: bool = False
    at_home: bool = False  # it starts in the home directory
    shell: str | None = None  # which wins over the #! line
    login: bool = False  # it brings no environment, so its shell reads the profile
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    joined: bool = False  # errors go where the output goes
    append: bool = False
    warning_signal: WarningSignal | None = None  # where the last release stored `TaskSpec.warning`
    stop_signal: str = "SIGTERM"
    limits_memory: bool = True  # otherwise the memory is only set aside
    comment: str | None = None
    account: str | None = None  # this and the QOS are only shown, and filtered by
    qos: str | None = None
    # What it is told that it has, where it takes a node alone and its scheduler gives less.
    cpus: int | None = None
    may_requeue: bool = True
    processes: int | None = None  # that `mpirun` is to start, on all its nodes

    def for_others(self) -> "BatchCompat":
        """What every user may know of it."""
        return BatchCompat(self.dialect, self.name, "", self.array, account=self.account, qos=self.qos)

    def interpreter(self, own: tuple[str, ...]) -> tuple[str, ...]:
        words = (self.shell,) if self.shell and own else own
        is_shell = shell_among(words) is not None
        return (*words, "-l") if self.login and is_shell and words[-1] not in ("-", "--", "-l") else words


class Identity(NamedTuple):
    """What an output's name may be made from."""

    job: int
    task: int | None  # its number, in an array
    name: str
    user: str
    node: str
    home: str = "~"
    node_id: int = 0  # these two are within a step
    process: int = 0


def shell_among(interpreter: Sequence[str]) -> int | None:
    """Which of the words names a shell of the Bourne family."""
    return next((i for i, word in enumerate(interpreter) if word.rpartition("/")[2] in _LOGIN_SHELLS), None)


def is_shim(path: str | os.PathLike[str]) -> bool:
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return SHIM_MARK.encode() in (file.read(200) or b"")
    return False


def slurm_id(job: int, index: int | None) -> int:
    return job if index is None else job * SLURM_TASKS + index


def slurm_counts(counts: Iterable[int]) -> str:
    """One for each node, like 4(x2),3."""
    runs = ((count, len(list(alike))) for count, alike in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def pbs_id(job: int, index: int | None) -> str:
    return f"{job}.rota" if index is None else f"{job}[{index}].rota"


def expand(dialect: Dialect, pattern: str, of: Identity, step: int | None = None) -> str:
    if dialect is Dialect.SLURM:
        return _expand_slurm(pattern, of, step)
    values = {"HOME": of.home, "USER": of.user}
    if dialect is Dialect.GRID_ENGINE:
        index = "undefined" if of.task is None else str(of.task)
        values |= {"JOB_ID": str(of.job), "JOB_NAME": of.name, "HOSTNAME": of.node, "TASK_ID": index}
    else:
        values |= {"PBS_JOBID": pbs_id(of.job, of.task), "PBS_JOBNAME": of.name, "PBS_SEQUENCE": str(of.job)}
        values |= dict.fromkeys(("PBS_ARRAYID", "PBS_ARRAY_INDEX"), "" if of.task is None else str(of.task))
        pattern = pattern.replace("^array_index^", "$PBS_ARRAY_INDEX")
    names = "|".join(values)
    return re.sub(
        rf"^~(?=/|$)|\$({names})|\$\{{({names})\}}", lambda m: values[m[1] or m[2] or "HOME"], pattern
    )


def default_output(dialect: Dialect, letter: str, array: bool, *, in_directory: bool = False) -> str:
    """`letter` is o or e."""
    if dialect is Dialect.SLURM:
        return "slurm-%A_%a.out" if array else "slurm-%j.out"
    if dialect is Dialect.GRID_ENGINE:
        return f"$JOB_NAME.{letter}$JOB_ID" + (".$TASK_ID" if array else "")
    if in_directory:
        return "$PBS_JOBID." + {"o": "OU", "e": "ER"}[letter]
    return f"$PBS_JOBNAME.{letter}$PBS_SEQUENCE" + (".$PBS_ARRAY_INDEX" if array else "")


def _expand_slurm(pattern: str, of: Identity, step: int | None) -> str:
    if "\\" in pattern:
        return pattern.replace("\\", "")
    own = slurm_id(of.job, of.task)
    values = {
        "j": own,
        "A": of.job,
        "a": _NO_INDEX if of.task is None else of.task,
        "n": of.node_id,
        "t": of.process,
        "J": own if step is None else f"{own}.{step}",
        "s": "batch" if step is None else step,
        "x": of.name,
        "u": of.user,
        "N": of.node,
        "%": "%",
    }

    def value(match: re.Match[str]) -> str:
        found = values[match[2]]
        return str(found).zfill(min(int(match[1] or 0), 10) if isinstance(found, int) else 0)

    return re.sub(rf"%([0-9]{{0,4}})([{''.join(values)}])", value, pattern)

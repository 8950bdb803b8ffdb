"""`srun` inside a job, where it becomes the command.

Steps share their job's CPUs and GPUs, and one that finds too few free waits. Each of those is a byte of one file,
which a step locks. Such a lock stays through exec, is not passed on to children, and ends with the process.
"""

import errno
import fcntl
import itertools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence

from rota.compat.shims.main import complain
from rota.compat.shims.slurm import srun_options
from rota.directives import meaning
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model.jobs import dialects, environment
from rota.model.jobs.dialects import STEP_MARKER, STEPS_FILE, Dialect, Identity

_TURN = 0  # the byte that a step holds while it waits, so that the others need not keep looking
_LOOK_S = 0.02
_LOOKS_IN_SILENCE = 3_000
_OUT_OF_REACH = 100  # of a script's `exec 3> file`, which would close the descriptor and so drop its locks
_ALWAYS_EXPORTED = ("SLURM", "ROTA_", "CUDA_VISIBLE_DEVICES", "PATH", "TMPDIR")


def run(words: list[str]) -> int:
    said, command = srun_options.parse(words, in_job=True)
    env = os.environ
    steps = _open_steps()
    os.write(steps, b".")  # a byte for each step, since several may start at once
    step = os.lseek(steps, 0, os.SEEK_CUR) - 1
    task = env.get("SLURM_ARRAY_TASK_ID")
    names = (env.get(name, "") for name in ("SLURM_JOB_NAME", "SLURM_JOB_USER", "SLURMD_NODENAME"))
    of = Identity(int(env["ROTA_JOB"]), int(task) if task else None, *names)
    _check_node(said, of.node)
    env |= _take_share(said, steps)
    _export(said.get("export", ["ALL"]))
    env |= {STEP_MARKER: str(step), "SLURM_STEPID": str(step), "SLURM_STEP_NODELIST": of.node}
    env |= {"SLURM_TASK_PID": str(os.getpid()), "SLURM_JOB_NAME": said.get("name", of.name)}
    counts = ("NTASKS", "NPROCS", "TASKS_PER_NODE", "STEP_NUM_TASKS", "STEP_NUM_NODES", "STEP_TASKS_PER_NODE")
    env |= {f"SLURM_{name}": "1" for name in counts}
    try:
        os.chdir(said.get("cwd", "."))
        _redirect(said, of, step)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would too
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(min(said.get("time", 0), 2**31 - 1))
        os.execvp(command[0], command)
    except OSError as error:
        complain("srun", f"{error.filename or command[0]}: {error.strerror}")
        return error.errno or 1


def _open_steps() -> int:
    directory = os.environ.get(environment.STAND_INS_DIRECTORY) or tempfile.gettempdir()
    with open(os.path.join(directory, STEPS_FILE), "ab") as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD, _OUT_OF_REACH)


def _check_node(said: Said, node: str) -> None:
    if said.get("node", node) != node or node in said.get("exclude", "").split(","):
        raise UsageError("Requested node configuration is not available", f"the job has only {node}")


def _take_share(said: Said, steps: int) -> dict[str, str]:
    """Wait for the step's CPUs and GPUs, and give the variables that tell it of them."""
    env = os.environ
    gpus = srun_options.gpus(said)
    job_cpus = int(env["ROTA_CPUS"])
    job_gpus = list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    each = env.get("SLURM_CPUS_PER_TASK", "")
    asked = said.get("cpus_per_task") or said.get("cpus_per_gpu", 0) * gpus
    cpus = asked or min(int(each) if each.isdecimal() else 1, job_cpus)
    if cpus > job_cpus:
        raise UsageError("More processors requested than permitted", f"the job has {job_cpus}")
    if gpus > len(job_gpus):
        raise UsageError("Invalid generic resource (gres) specification", f"the job has {len(job_gpus)} GPUs")
    per, size = said.get("memory", ("node", 0))
    limit = env.get("SLURM_MEM_PER_NODE", "")
    if limit.isdecimal() and size * {"node": 1, "cpu": cpus, "gpu": gpus}[per] >> 20 > int(limit):
        raise UsageError("Memory specification can not be satisfied", f"the job has {limit}M")
    if "overlap" in said or STEP_MARKER in env:  # a step within a step would wait for its parent
        chosen = job_gpus[:gpus]
    else:
        fcntl.lockf(steps, fcntl.LOCK_EX, 1, _TURN)
        _lock_some(steps, range(1, 1 + job_cpus), cpus)
        first = 1 + job_cpus
        chosen = [job_gpus[at - first] for at in _lock_some(steps, range(first, first + len(job_gpus)), gpus)]
        fcntl.lockf(steps, fcntl.LOCK_UN, 1, _TURN)
    own: dict[str, str] = {}
    if asked:
        own |= dict.fromkeys(("SLURM_CPUS_PER_TASK", *environment.filled_in(env)), str(cpus))
    if gpus:
        own |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"), ",".join(chosen))
        own["SLURM_GPUS_ON_NODE"] = str(gpus)
    return own


def _lock_some(steps: int, places: Sequence[int], count: int) -> list[int]:
    held: set[int] = set()
    for looks in itertools.count():
        for place in places:
            if len(held) < count and _try_lock(steps, place):
                held.add(place)
        if len(held) == count:
            break
        if looks == _LOOKS_IN_SILENCE:
            print(
                "srun: other steps hold the job's CPUs or GPUs, so this one waits; --overlap shares them",
                file=sys.stderr,
            )
        time.sleep(_LOOK_S)
    return sorted(held)


def _try_lock(steps: int, place: int) -> bool:
    try:
        fcntl.lockf(steps, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def _export(words: list[str]) -> None:
    given = meaning.variables_of(word for word in words if word.upper() not in ("ALL", "NONE", "NIL"))
    if "ALL" not in map(str.upper, words):
        for name in [name for name in os.environ if not name.startswith(_ALWAYS_EXPORTED)]:
            del os.environ[name]
    os.environ.update(given)


def _redirect(said: Said, of: Identity, step: int) -> None:
    mode = said.get("open_mode") or ("append" if os.environ.get("SLURM_OPEN_MODE") == "a" else None)
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if mode == "append" else os.O_TRUNC)
    patterns = said.get("stdin"), said.get("stdout"), said.get("stderr", said.get("stdout"))
    for descriptor, pattern in enumerate(patterns):
        if pattern and pattern != "all":
            path = os.devnull if pattern == "none" else dialects.expand(Dialect.SLURM, pattern, of, step)
            os.dup2(os.open(path, writing if descriptor else os.O_RDONLY, 0o666), descriptor)

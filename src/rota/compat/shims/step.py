"""`srun` inside a job, where it becomes the command. A node may have nothing but the agent, so this needs no client."""

import os
import signal
import tempfile
from typing import NoReturn

from rota.compat.shims import srun_options
from rota.directives import meaning
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model import dialects
from rota.model.dialects import STEP_MARKER, Dialect, Identity


def run(words: list[str]) -> NoReturn:
    said, command = srun_options.parse(words, in_job=True)
    env, step = os.environ, _next_step()
    task = env.get("SLURM_ARRAY_TASK_ID")
    names = (env.get(name, "") for name in ("SLURM_JOB_NAME", "SLURM_JOB_USER", "SLURMD_NODENAME"))
    of = Identity(int(env["ROTA_JOB"]), int(task) if task else None, *names)
    env |= meaning.variables_of(word for word in said.get("export", ()) if "=" in word)
    env |= {STEP_MARKER: str(step), "SLURM_STEPID": str(step), "SLURM_STEP_NODELIST": of.node}
    env |= dict.fromkeys(
        ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"), "1"
    )
    try:
        os.chdir(said.get("cwd", "."))
        _redirect(said, of, step)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would too
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(min(said.get("time", 0), 2**31 - 1))
        os.execvp(command[0], command)
    except OSError as error:
        raise UsageError(f"{error.filename or command[0]}: {error.strerror}") from None


def _next_step() -> int:
    """A byte for each step, since several may start at once."""
    name = f".steps-{os.environ.get('SLURM_JOB_ID')}-{os.environ.get('ROTA_ATTEMPT')}"
    with open(os.path.join(tempfile.gettempdir(), name), "ab", buffering=0) as steps:
        steps.write(b".")
        return steps.tell() - 1


def _redirect(said: Said, of: Identity, step: int) -> None:
    mode = said.get("open_mode") or ("append" if os.environ.get("SLURM_OPEN_MODE") == "a" else None)
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if mode == "append" else os.O_TRUNC)
    patterns = said.get("stdin"), said.get("stdout"), said.get("stderr", said.get("stdout"))
    for descriptor, pattern in enumerate(patterns):
        if pattern and pattern != "all":
            path = os.devnull if pattern == "none" else dialects.expand(Dialect.SLURM, pattern, of, step)
            os.dup2(os.open(path, writing if descriptor else os.O_RDONLY, 0o666), descriptor)

"""The start of every stand-in. Each command is a module with `run`, loaded only when it is called."""

import contextlib
import gc
import os
import signal
import sys
from importlib import import_module
from types import ModuleType

from rota.errors import RotaError, UsageError
from rota.model import os_errors
from rota.model.jobs.dialects import STAND_INS, Dialect
from rota.model.text import plain
from rota.model.version import VERSION

# The releases that the stand-ins are compared with. Tools choose their options by these.
SLURM_VERSION = "22.05.8"
_GRID_ENGINE_VERSION = "8.1.9"

_FOLDERS = {
    **dict.fromkeys(STAND_INS[Dialect.GRID_ENGINE], "gridengine"),
    **dict.fromkeys(STAND_INS[Dialect.SLURM], "slurm"),
    **dict.fromkeys(("sacct", "sacctmgr", "seff", "sshare"), "slurm.accounting"),
    "scontrol": "slurm.control",
}
_INSTEAD = {
    **dict.fromkeys(("sstat", "tracejob"), "`rota show JOB` has a job's usage"),
    **dict.fromkeys(("qhold", "qrls"), "use `rota hold JOB` and `rota release JOB`"),
    **dict.fromkeys(("qmod", "qrerun"), "`rota requeue JOB` starts a job again"),
    "pbsnodes": "`rota nodes` lists the nodes",
    "sreport": "`rota usage` adds up what was used",
    **dict.fromkeys(("qlogin", "qsh"), "`rota shell` gives an interactive job"),
    **dict.fromkeys(
        ("sbcast", "sgather"), "`srun cp` copies on every node, and the working directory is on all"
    ),
}


def main() -> None:
    command, *words = sys.argv[1:]
    has_steps = os.environ.get("SLURM_CLUSTER_NAME") == "rota" or "ROTA_HOSTFILE" in os.environ
    in_job = command == "srun" and has_steps and "ROTA_JOB" in os.environ
    try:
        if command not in _FOLDERS:
            raise UsageError(f"this job runs on rota, which has no {command}", _INSTEAD.get(command))
        if _describe(command, words):
            status = 0
        else:
            status = _load(f"rota.compat.shims.{_FOLDERS[command]}.{'step' if in_job else command}").run(
                words
            )
        sys.stdout.flush()
    except RotaError as error:
        complain(command, str(error))
        status = 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            with contextlib.suppress(OSError):  # stderr may be on the same disk
                complain(command, os_errors.explain_uncaught(error))
        os._exit(1)  # an ordinary exit would try to flush the same stream again
    sys.exit(status)


def _describe(command: str, words: list[str]) -> bool:
    """Answer a call for the version or for help, and say whether it was one."""
    is_slurm = command in STAND_INS[Dialect.SLURM]
    version = f"slurm {SLURM_VERSION}" if is_slurm else f"SGE {_GRID_ENGINE_VERSION}"
    own = f"rota {VERSION}, standing in for {command}; its docs/shims.md lists the options"
    if words == ["--version"] or (is_slurm and words == ["-V"]):
        print(version)
        if sys.stderr.isatty():
            print(own, file=sys.stderr)
    elif words in (["--help"], ["-help"]):
        print(own if is_slurm else f"{version}\n{own}")
    else:
        return False
    return True


def _load(module: str) -> ModuleType:
    """Nothing that imports make is garbage, so the collector is spared looking at it, now and at exit."""
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def complain(command: str, text: str) -> None:
    print(f"{command}: error: {plain(text)}", file=sys.stderr)

"""Writing the programs that stand in for other schedulers' commands. They run `main.py`."""

import os
from pathlib import Path

from rota.errors import RefusedError
from rota.host.shim_scripts import shim_script
from rota.model.jobs.dialects import STAND_INS, Dialect, is_shim


def write(directory: str, *, slurm: bool, gridengine: bool) -> list[Path]:
    names = STAND_INS[Dialect.SLURM] * slurm + STAND_INS[Dialect.GRID_ENGINE] * gridengine
    paths = [Path(directory, name).absolute() for name in names]
    try:
        for path in paths:
            if os.path.lexists(path) and not is_shim(path):
                raise RefusedError(f"{path} exists, and rota did not write it", "choose another directory")
        Path(directory).mkdir(parents=True, exist_ok=True)
        for path in paths:
            partial = path.with_name(f".{path.name}.{os.getpid()}")  # a tool may be running the old one
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o777), "wb") as file:
                file.write(os.fsencode(shim_script(path.name)))
            partial.replace(path)
    except OSError as error:
        raise RefusedError(f"cannot write to {directory}: {error.strerror}") from None
    return paths

"""Giving a slot the environment that this node builds for its job's packages."""

import contextlib
from pathlib import Path

from rota.errors import RefusedError
from rota.host.environments.building import build, locked_files
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.task_spec import TaskSpec


def provide(root: Path, spec: TaskSpec, marker: str, link: Path, blobs: str) -> None:
    """Make `link` lead to a job's environment, or else be a file that says why there is none."""
    assert spec.packages
    with contextlib.suppress(OSError):  # the slot has ended, or was recalled and has built again
        try:
            env = spec.env | spec.env_overrides | {SLOT_MARKER: marker}
            locked = locked_files(spec.packages, blobs)
            built = build(root, spec.packages.python, spec.packages.requirements, env, locked)
        except (RefusedError, OSError) as error:
            link.write_text(str(error))
        else:
            link.symlink_to(built)

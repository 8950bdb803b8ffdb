"""What the values of `--with` mean: packages by name, files and projects, or an environment that exists."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rota.errors import UsageError
from rota.model.jobs.node_setup import SentFile
from rota.model.jobs.task_spec import Packages
from rota.model.version import PYTHON_VERSION

_FILE_NAME = re.compile(
    r"[.~].*|.+\.(txt|in|toml|lock|whl|tar\.gz)(\[.*\])?|Pipfile|(environment|conda)\.ya?ml"
)
_OLDEST = re.compile(r"(?:^|[>=~]=)\s*(\d+\.\d+)")


class Wanted(NamedTuple):
    packages: Packages | None
    blobs: dict[str, bytes]
    environment: str = ""


def read(
    named: Sequence[str],
    declared: tuple[list[str], str | None] | None,
    env: Mapping[str, str],
    directory: str,
) -> Wanted:
    """`declared` is the packages and the Python that the job's script asks for."""
    requirements, python = declared or ([], None)
    python = python or PYTHON_VERSION
    paths = [value for value in named if _is_path(value, directory)]
    requirements = [*requirements, *(value for value in named if value not in paths)]
    if not paths:
        return Wanted(Packages(python, tuple(requirements)), {})
    for path in paths:
        prefix = os.path.normpath(os.path.join(directory, os.path.expanduser(path)))
        if _is_environment(prefix):
            if len(named) > 1:
                raise UsageError(f"{path} is a whole environment, so --with takes nothing beside it")
            return Wanted(None, {}, prefix)
    from rota.client.environments import locking

    oldest = _OLDEST.search(python)
    contents = locking.lock(paths, oldest[1] if oldest else PYTHON_VERSION, env, directory)
    files = tuple(SentFile(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items())
    packages = Packages(python, tuple(requirements), files, tuple(paths))
    return Wanted(packages, {file.blob: contents[file.name] for file in files})


def _is_path(value: str, directory: str) -> bool:
    """A bare name is a package's, even if a directory has it too."""
    if re.search(r"://|^[\w.\[\], -]+(@ |[;<>=!]|~=)", value):
        return False
    is_file = "." in value and os.path.isfile(os.path.join(directory, value))
    return is_file or "/" in value or bool(_FILE_NAME.fullmatch(value))


def _is_environment(prefix: str) -> bool:
    return any(os.path.exists(os.path.join(prefix, sign)) for sign in ("pyvenv.cfg", "conda-meta"))

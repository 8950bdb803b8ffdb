"""What a job takes from the process that submits it: directory, variables, umask, limits and input."""

import contextlib
import hashlib
import os
import re
import resource
import sys
from functools import lru_cache
from typing import IO

from rota.client.notices import tell
from rota.errors import UsageError
from rota.host.home import own_site
from rota.model import input_limits, os_errors
from rota.model.files.sites import MountNamespace, Origin, mount_point, parse_mounts
from rota.model.jobs import environment
from rota.model.units import format_size

_RLIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")  # as in Slurm


def origin(cwd: str) -> Origin:
    return _origin(cwd, *own_site())


@lru_cache(maxsize=16)
def _origin(cwd: str, machine: str, mountinfo: str, namespace: MountNamespace | None) -> Origin:
    mounts = parse_mounts(mountinfo)
    mount = mounts.get(mount_point(mounts, cwd))
    return Origin(machine, mount and mount.name, namespace=namespace)


def spool(path: str) -> tuple[str, IO[bytes]]:
    """A copy, because the file may be a pipe, and must not change between hashing and sending."""
    import tempfile

    try:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - the draft keeps it until it is sent
    except OSError as error:
        raise os_errors.of_staging(error, f"cannot copy {path}") from None
    digest = hashlib.sha256()
    size = 0
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            while max(size, os.fstat(file.fileno()).st_size) <= input_limits.MAX_BLOB_BYTES:
                if not (block := file.read(1 << 20)):
                    copy.flush()
                    return digest.hexdigest(), copy
                digest.update(block)
                size += copy.write(block)
    except OSError as error:
        with contextlib.suppress(OSError):
            copy.close()
        if os_errors.is_of_disk(error):
            raise os_errors.of_staging(error, f"cannot copy {path}") from None
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    raise UsageError(f"{path} is larger than the limit of {format_size(input_limits.MAX_BLOB_BYTES)}")


def directory(cwd: str | os.PathLike[str] | None) -> str:
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current directory has been deleted", "change to one that exists") from None
    if cwd is not None and not os.path.isdir(cwd):
        raise UsageError(f"there is no directory {cwd}")
    return here if cwd is None else os.path.realpath(cwd)


def variables() -> dict[str, str]:
    kept = {}
    for name, value in environment.of_submitter(dict(os.environ.items())).items():
        if not (name.isascii() and value.isascii()) and re.search("[\udc80-\udcff]", name + value):
            tell(f"the variable {name!r} is not valid UTF-8, so tasks will not see it")
        elif name:
            kept[name] = value
    return kept


def umask() -> int:
    found = os.umask(0o077)  # it can only be read by setting it; for that instant, err on the safe side
    os.umask(found)
    return found


def rlimits() -> dict[str, int | None]:
    """The soft limits. None is unlimited, and so is a number that is too large to send."""
    soft = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in _RLIMITS}
    return {name: value if 0 <= value <= input_limits.MAX_ID else None for name, value in soft.items()}

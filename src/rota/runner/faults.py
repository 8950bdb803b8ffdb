"""Telling a node's fault from a task's: whether the node can do the least that any task needs."""

import contextlib
import errno
import os
import tempfile

from rota.errors import NO_ROOM

_PROBE_BYTES = 64 << 10
_LEAST_BYTES = 4 << 20
_DESCRIPTORS = 12


def find(*directories: str | os.PathLike[str]) -> str | None:
    """What is wrong with the node, if anything."""
    try:
        check_descriptors()
    except OSError as error:
        return f"it cannot open files: {error.strerror}"
    for directory in directories:
        try:
            _probe(directory, 0)
        except OSError as error:
            problem = "has no room in" if error.errno in NO_ROOM else "cannot write to"
            return f"it {problem} {directory}: {error.strerror}"
    return None


def has_space(directory: str | os.PathLike[str], size_bytes: int) -> bool:
    try:
        _probe(directory, size_bytes)
    except OSError as error:
        return error.errno not in NO_ROOM
    return True


def check_descriptors() -> None:
    """Raises OSError unless this process can open a few more files."""
    with contextlib.ExitStack() as opened:
        for _ in range(_DESCRIPTORS):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _probe(directory: str | os.PathLike[str], size_bytes: int) -> None:
    with tempfile.TemporaryFile(dir=directory) as file:
        file.write(os.urandom(_PROBE_BYTES))  # which shows a quota
    disk = os.statvfs(directory)
    least_bytes = min(_LEAST_BYTES, disk.f_blocks * disk.f_frsize // 20)
    free_bytes = disk.f_bfree * disk.f_frsize
    if disk.f_blocks and free_bytes < least_bytes + size_bytes:  # some file systems give no size
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

"""Putting this machine's own failures into words: which disk is full, and what else has run out."""

import contextlib
import errno
import os

from rota.errors import RefusedError

_OF_DISKS = {
    errno.ENOSPC: "the disk at {} is full",
    errno.EDQUOT: "your quota on the disk at {} is used up",
    errno.EROFS: "the disk at {} is read-only",
}
_OF_LIMITS = {
    errno.EMFILE: "this process may open no more files; `ulimit -n` shows the limit",
    errno.ENFILE: "this machine may open no more files",
}
_FEW_BLOCKS = 1_000
_ANOTHER_TMPDIR = "make room for temporary files, or set TMPDIR to another directory"


def is_of_disk(error: OSError) -> bool:
    return error.errno in _OF_DISKS


def explain(error: OSError, written: str | os.PathLike[str] | None = None) -> str:
    """`written` is the place that was being written to, which the error of a write does not say."""
    path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else None
    if error.errno in _OF_DISKS and (place := path or written):
        return _OF_DISKS[error.errno].format(_mount_point(place))
    if error.errno in _OF_LIMITS:
        return _OF_LIMITS[error.errno]
    reason = error.strerror or str(error)
    return f"{path}: {reason}" if path else reason


def of_staging(error: OSError, failure: str) -> RefusedError:
    """For work that writes only to the temporary directory."""
    import tempfile

    if tempfile.tempdir is None:  # it has tried every candidate
        return RefusedError(f"{failure}: no temporary directory can be written to", _ANOTHER_TMPDIR)
    hint = _ANOTHER_TMPDIR if is_of_disk(error) else None
    return RefusedError(f"{failure}: {explain(error, tempfile.tempdir)}", hint)


def explain_uncaught(error: OSError) -> str:
    """For a command. Other writes are explained where they are made, so a nameless one is taken for its output."""
    if error.filename is None and (is_of_disk(error) or error.errno == errno.EFBIG):
        with contextlib.suppress(OSError):
            output = os.readlink("/proc/self/fd/1")
            has_room = error.errno == errno.ENOSPC and os.statvfs(output).f_bavail > _FEW_BLOCKS
            if os.path.isfile(output) and not has_room:
                return f"cannot write the output to {output}: {explain(error, output)}"
    return explain(error)


def _mount_point(path: str | os.PathLike[str]) -> str:
    found = os.path.realpath(path)
    while not os.path.ismount(found) and found != "/":
        found = os.path.dirname(found)
    return found

"""The directory in which environments are kept for the next job.

Hosts may share it through a home directory, where one host's locks may mean nothing to another. So:

- An environment cannot be moved. It is made under a name that nobody else has, and counts once it is marked ready.
- Nothing is repaired or replaced. A host that cannot use an environment makes another beside it.
- Only age removes one. Each host's sweep renews those that its own tasks hold.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

UNUSED_S = 30 * 86_400
_UNFINISHED_S = 86_400
_READY = ".rota-ready"
_NAME = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{8})?")


def name_for(*contents: object) -> str:
    return hashlib.sha256(ascii(contents).encode()).hexdigest()[:24]


def find(root: Path, name: str) -> Path | None:
    """One whose Python this host has. It counts as just used."""
    for path in sorted(root.glob(f"{name}-*")):
        with contextlib.suppress(FileNotFoundError):
            if (path / "bin/python").exists():
                os.utime(path / _READY)
                return path
    return None


def finished(root: Path) -> list[Path]:
    """The last used first."""
    used_at = {}
    for ready in root.glob(f"*/{_READY}"):
        with contextlib.suppress(FileNotFoundError):
            used_at[ready.parent] = ready.stat().st_mtime
    return sorted(used_at, key=used_at.__getitem__, reverse=True)


def new(root: Path, name: str) -> Path:
    path = root / f"{name}-{os.urandom(4).hex()}"
    path.mkdir()
    return path


@contextlib.contextmanager
def finishing(path: Path) -> Iterator[None]:
    """Mark a new one ready, or remove it if the block fails."""
    try:
        yield
        (path / _READY).touch()
    except BaseException:
        _remove(path)
        raise


@contextlib.contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """This only spares making one twice."""
    with (root / f"{name}.lock").open("ab") as file:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def hold(path: Path) -> None:
    """Keep an environment for as long as this process lives. One of the user's own needs no keeping."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(path / _READY, os.O_RDONLY), fcntl.LOCK_SH)


def sweep(root: Path, unused_for_s: float) -> None:
    """Remove environments that nothing has used lately, and what was left unfinished."""
    for path in root.glob("*"):
        with contextlib.suppress(OSError):
            if _NAME.fullmatch(path.name) and _has_expired(path, unused_for_s):
                _remove(path)
    for lock in root.glob("*.lock"):
        with contextlib.suppress(OSError):
            if not any(root.glob(f"{lock.stem}-*")):
                lock.unlink()


def _has_expired(path: Path, unused_for_s: float) -> bool:
    try:
        # NFS gives the present time of a file only once it is opened.
        with (path / _READY).open("r+b") as ready:
            try:
                fcntl.flock(ready, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.utime(path / _READY)
                return False
            return time.time() - os.fstat(ready.fileno()).st_mtime >= unused_for_s
    except FileNotFoundError:
        return time.time() - path.stat().st_mtime >= _UNFINISHED_S


def _remove(path: Path) -> None:
    (path / _READY).unlink(missing_ok=True)  # first, so that half an environment never looks whole
    shutil.rmtree(path, ignore_errors=True)

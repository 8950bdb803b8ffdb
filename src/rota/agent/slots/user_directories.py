"""The part of a root agent's files that users can reach, and how root deals with what is theirs.

    rota-node-RANDOM/          root's; others can pass through it but not list it
        blobs/UID/DIGEST       root's directories, with files that only that user can read
        environments/UID/      the user's
        desks/RUNNER/          the user's spool: a slot's script, and its results until the agent has them

Root only ever makes an entry in a directory that no user can change. It reads a user's file only through
`take_result`, and has the user's directories emptied by a process of that user.
"""

import contextlib
import logging
import os
import shutil
import stat
import subprocess
from pathlib import Path

from rota.errors import RefusedError
from rota.host.files.archives import copy_range
from rota.host.launch import bare_environment, python_command
from rota.host.tmp_cleaning import keep_from_cleaning
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.runner.slot_directory import Account

log = logging.getLogger(__name__)
_REMOVAL_S = 300


class UserDirectories:
    def __init__(self, record: Path) -> None:
        """`record` keeps its path for the next agent."""
        self.path: Path | None = None
        self._record = record
        self._held: int | None = None
        with contextlib.suppress(OSError):
            self._hold(Path(record.read_text()))

    def directory(self, scratch: str, *names: str) -> Path:
        """A directory of root's in it."""
        if not self.path or not _is_roots(self.path) or self.path.parent != Path(scratch):
            path = Path(scratch, f"rota-node-{os.urandom(8).hex()}")
            _make_passable(path)
            self._record.write_text(str(path))
            self._hold(path)
        assert self.path
        path = self.path
        for name in names:
            path /= name
            if not path.exists():
                _make_passable(path)
        return path

    def remove(self) -> None:
        if self.path and _is_roots(self.path):
            for path in (*self.path.glob("environments/*"), *self.path.glob("desks/*")):
                status = path.lstat()
                remove_as(Account(status.st_uid, status.st_gid), path)
            shutil.rmtree(self.path / "blobs", ignore_errors=True)
            for path in (self.path / "environments", self.path / "desks", self.path):
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _hold(self, path: Path) -> None:
        if not _is_roots(path):  # /tmp was emptied, and anybody may have taken the name since
            return
        if self._held is not None:
            os.close(self._held)
        self._held = keep_from_cleaning(path)
        self.path = path


def flaw(scratch: str) -> str | None:
    """Why users' files cannot go under this real path, if so."""
    for path in (Path(scratch), *Path(scratch).parents):
        status = path.lstat()
        is_open_to_others = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
        if status.st_uid != 0 or is_open_to_others:
            return f"others than root can replace what is in {path}"
        if not status.st_mode & stat.S_IXOTH:
            return f"users cannot enter {path}"
    return None


def make_for(account: Account, path: Path) -> None:
    os.mkdir(path, 0o700)
    os.chown(path, account.uid, account.gid, follow_symlinks=False)


def remove_as(account: Account, path: Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)  # a runner that closes in good order has emptied it
    ids = map(str, (account.uid, account.gid, *account.groups))
    if os.path.lexists(path):
        try:
            subprocess.run(
                python_command("rota.runner.removal", str(path), *ids),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=bare_environment(),
                start_new_session=True,
                timeout=_REMOVAL_S,
            )
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(path)  # which its user may not, where the parent is root's
        except (OSError, subprocess.TimeoutExpired) as error:
            log.warning("cannot remove all of %s: %s", path, error)


def take_result(account: Account, source: Path, target: Path) -> None:
    """Move a result from a spool to where it can no longer change. One that is absent has been taken before."""
    with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):

        def pin(name: str | Path, kind: int, parent: int | None = None) -> int:
            # With O_PATH this opens no FIFO or device.
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if stat.S_IFMT(status.st_mode) != kind or status.st_uid != account.uid:
                raise RefusedError("its task has put something else in its place")
            return descriptor

        results = pin(source.parent, stat.S_IFDIR)
        pinned = pin(source.name, stat.S_IFREG, results)
        reader = os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, reader)
        size_bytes = os.fstat(reader).st_size
        if size_bytes > MAX_BLOB_BYTES:
            raise RefusedError("it is larger than any result may be")
        target.parent.mkdir(mode=0o700, exist_ok=True)
        partial = target.with_suffix(".partial")
        stack.callback(partial.unlink, missing_ok=True)
        with partial.open("wb", buffering=0) as file:
            copy_range(reader, 0, size_bytes, file.fileno())
        partial.replace(target)
        os.unlink(source.name, dir_fd=results)


def _make_passable(path: Path) -> None:
    os.mkdir(path, 0o700)
    os.chmod(path, 0o711)


def _is_roots(path: Path) -> bool:
    try:
        status = path.lstat()
        return status.st_uid == 0 and status.st_mode == stat.S_IFDIR | 0o711 and not flaw(str(path.parent))
    except OSError:
        return False

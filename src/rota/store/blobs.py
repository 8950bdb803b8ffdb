"""Large values as files, named by their SHA-256 and kept apart for each owner.

A blob gets its name only once it is whole and on the disk, and is never changed afterwards.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from rota.errors import UsageError
from rota.model.jobs.tasks import DIGEST

_SYNC_FILE_RANGE_WRITE = 2


class Upload:
    """A blob on its way in. Every part is both written and hashed, which two threads may do at once."""

    def __init__(self, blobs: "Blobs", target: Path) -> None:
        self._blobs = blobs
        self._target = target
        self._hash = hashlib.sha256()
        descriptor, self._partial = tempfile.mkstemp(dir=target.parent)
        self._file = os.fdopen(descriptor, "wb")

    def write(self, parts: Iterable[bytes]) -> None:
        self._file.writelines(parts)

    def hash(self, parts: Iterable[bytes]) -> None:
        for data in parts:
            self._hash.update(data)

    def sync(self) -> None:
        """What is written so far, so that `commit` has little to wait for. Another thread may go on writing."""
        os.fdatasync(self._file.fileno())

    def commit(self) -> None:
        if self._hash.hexdigest() != self._target.name:
            raise UsageError("a file changed while it was being sent", "send it again once it is complete")
        self._file.flush()
        os.fsync(self._file.fileno())
        self._blobs.give_names({self._target: Path(self._partial)})

    def close(self) -> None:
        Path(self._partial).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # flushing onto a full disk fails again
            self._file.close()


class Blobs:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._unsynced = set[Path]()  # whose names a power cut could still take
        self._synced_directories = set[Path]()
        directory.mkdir(mode=0o700, exist_ok=True)

    def path(self, owner: str, blob: str) -> Path:
        if not DIGEST.fullmatch(blob):
            raise UsageError(f"{blob[:80]!r} is not a SHA-256 digest")
        return self.directory / owner / blob

    def sizes(self, owner: str, blobs: Iterable[str]) -> dict[str, int]:
        """Of those that are here."""
        found = {}
        for blob in filter(DIGEST.fullmatch, blobs):
            with contextlib.suppress(FileNotFoundError):
                found[blob] = os.stat(f"{self.directory}/{owner}/{blob}").st_size
        return found

    def size(self, owner: str, blobs: Iterable[str]) -> int:
        return sum(self.sizes(owner, blobs).values())

    def renew(self, owner: str, blob: str) -> bool:
        """Mark a blob as just sent, so that it is not swept before a job names it. False if it is absent."""
        path = self.path(owner, blob)
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        self._prepare(path.parent)
        return path not in self._unsynced

    def upload(self, owner: str, blob: str) -> Upload:
        target = self.path(owner, blob)
        self._prepare(target.parent)
        return Upload(self, target)

    def give_names(self, synced: Mapping[Path, Path]) -> None:
        """By target, files in one directory. They share its sync."""
        self._unsynced.update(synced)
        for target, partial in synced.items():
            os.replace(partial, target)
        for directory in {target.parent for target in synced}:
            _sync_directory(directory)
        self._unsynced.difference_update(synced)

    def link(self, owner: str, sources: Iterable[Path]) -> list[str]:
        """Store files without a copy. They are named by their digests, which is taken on trust, as it is the server's
        own account that asks. Gives those that are stored; any other has to be uploaded.
        """
        directory = self.directory / owner
        self._prepare(directory)
        with contextlib.ExitStack() as stack:
            partials = dict[Path, Path]()
            descriptors = []
            for source in sources:
                # The link comes first, since the source's name may pass to a new file that is not synced.
                partial = directory / f"tmp{os.urandom(8).hex()}"
                stack.callback(partial.unlink, missing_ok=True)
                if _link_privately(source, partial):
                    partials[self.path(owner, source.name)] = partial
                    descriptors.append(os.open(partial, os.O_RDONLY))
                    stack.callback(os.close, descriptors[-1])
                    _write_back()(descriptors[-1])
            for descriptor in descriptors:
                os.fsync(descriptor)
            self.give_names(partials)
        return [target.name for target in partials]

    def every(self) -> Iterator[Path]:
        """With those that are still arriving, or were cut short."""
        return self.directory.glob("*/*")

    def set_aside(self, path: Path) -> Path:
        """Deleting a large file takes long. Under this name, nobody can start to use it meanwhile."""
        return path.rename(path.with_name(f"deleted-{os.urandom(8).hex()}"))

    def _prepare(self, directory: Path) -> None:
        """An owner's is synced even if it exists: the last server may have died between a rename and its sync."""
        if directory in self._synced_directories and directory.is_dir():
            return
        directory.mkdir(mode=0o700, exist_ok=True)
        for path in (directory, self.directory, self.directory.parent):
            _sync_directory(path)
        self._synced_directories.add(directory)


def _link_privately(source: Path, target: Path) -> bool:
    """False if the file is on another disk, or may be in another account's reach."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    status = target.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_nlink > 2:
        return False
    os.utime(target)
    target.chmod(0o600)
    return True


@cache
def _write_back() -> Callable[[int], object]:
    """Starts writing a file, so that several go to the disk at once. posix_fadvise would also evict it from memory."""
    import ctypes

    sync_file_range = ctypes.CDLL(None).sync_file_range
    sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return lambda descriptor: sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

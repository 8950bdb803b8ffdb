"""Large values as files, named by their SHA-256 and kept apart for each owner."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rota.errors import UsageError
from rota.model.jobs.tasks import DIGEST

_WRITE_BACK_BYTES = 8 << 20


class Upload:
    """A blob on its way in. It gets its name only once it is whole, right and on the disk."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._hash = hashlib.sha256()
        target.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, self._partial = tempfile.mkstemp(dir=target.parent)
        self._file = os.fdopen(descriptor, "wb")
        self._started_bytes = 0

    def write(self, parts: Iterable[bytes]) -> None:
        for data in parts:
            self._hash.update(data)
            self._file.write(data)
        if self._file.tell() - self._started_bytes >= _WRITE_BACK_BYTES:
            # This starts writing to the disk, so that the sync at the end has little left to wait for.
            os.posix_fadvise(self._file.fileno(), self._started_bytes, 0, os.POSIX_FADV_DONTNEED)
            self._started_bytes = self._file.tell()

    def commit(self) -> None:
        if self._hash.hexdigest() != self._target.name:
            raise UsageError("a file changed while it was being sent", "send it again once it is complete")
        self._file.flush()
        os.fsync(self._file.fileno())
        os.replace(self._partial, self._target)
        directory = os.open(self._target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def close(self) -> None:
        Path(self._partial).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # flushing onto a full disk fails again
            self._file.close()


class Blobs:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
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
        try:
            os.utime(self.path(owner, blob))
        except FileNotFoundError:
            return False
        return True

    def every(self) -> Iterator[Path]:
        """With those that are still arriving, or were cut short."""
        return self.directory.glob("*/*")

    def set_aside(self, path: Path) -> Path:
        """Deleting a large file takes long. Under this name, nobody can start to use it meanwhile."""
        return path.rename(path.with_name(f"deleted-{os.urandom(8).hex()}"))

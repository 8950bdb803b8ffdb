"""Adding what a task appended in its copy to the end of the real file.

The file is never replaced, since other programs may be appending to it too. An append cannot simply be made again,
as a whole file can be written again, so one that may have landed before is first looked for.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from rota.host.files import archives, table_headers
from rota.host.files.blob_streams import BlobStreams
from rota.model.files.snapshots import Basis, Entry

_SAMPLE_BYTES = _CHUNK_BYTES = 1 << 20


class Appender:
    def __init__(self, source: BlobStreams) -> None:
        self._source = source
        self._unsure_from: dict[str, int] = {}  # by path, where a delivery that was cut off began
        self._found_up_to: dict[str, int] = {}

    def may_have_landed(self, path: str, size_bytes: int) -> None:
        self._unsure_from[path] = size_bytes

    def fits(self, entry: Entry, path: str) -> bool:
        """Whether it is still the file that the task added to."""
        assert entry.append
        return not entry.append.at or _beginning(entry, path) == entry.append.head

    def is_doubtful(self, entry: Entry, path: str) -> bool:
        """Whether the task might have written less, had it seen this file."""
        assert entry.append
        if entry.append.at or entry.basis is not Basis.FORMER:
            return False
        if os.path.getsize(path) == entry.size_bytes and self.is_in(entry, path):  # as with a cache
            return True
        with open(path, "rb") as file:
            return entry.append.is_doubtful_after(table_headers.first_lines(file))

    def is_in(self, entry: Entry, path: str) -> bool:
        """Whether the file has the bytes anywhere. They tend to follow the last that were found."""
        with self._added(entry, path) as added:
            end = _end_of(added, path, self._found_up_to.get(entry.path, 0)) or _end_of(added, path, 0)
        self._found_up_to[entry.path] = end or 0
        return end is not None

    def add(self, entry: Entry, path: str) -> int:
        """Gives the number of bytes."""
        with self._added(entry, path) as added:
            start = self._unsure_from.pop(entry.path, None)
            if start is not None and (end := _end_of(added, path, start)) is not None:
                self._unsure_from[entry.path] = end
            else:
                _write_at_end(added, path)
            with contextlib.suppress(PermissionError):  # it is somebody else's
                archives.stamp(path, entry)
            return os.fstat(added.fileno()).st_size

    @contextlib.contextmanager
    def _added(self, entry: Entry, path: str) -> Iterator[IO[bytes]]:
        assert entry.append
        with tempfile.TemporaryFile() as file:
            try:
                self._source.copy(entry, file, entry.append.start_after(_beginning(entry, path)))
            except OSError as error:
                error.filename = (
                    error.filename or tempfile.gettempdir()
                )  # and not the disk that it is meant for
                with contextlib.suppress(OSError):  # closing would raise it again, without the name
                    file.close()
                raise
            yield file


def _beginning(entry: Entry, path: str) -> bytes:
    assert entry.append
    with open(path, "rb") as file:
        return file.read(len(entry.append.head))


def _end_of(added: IO[bytes], path: str, start: int) -> int | None:
    """Where these bytes end in the file, if they are in it after `start`."""
    sample, size_bytes = os.pread(added.fileno(), _SAMPLE_BYTES, 0), os.fstat(added.fileno()).st_size
    with open(path, "rb", buffering=0) as file:
        step = 1  # the first look is only at `start` itself
        while len(data := os.pread(file.fileno(), len(sample) + step - 1, start)) >= len(sample):
            if (index := data.find(sample)) >= 0:
                end = start + index + size_bytes
                return end if end <= os.fstat(file.fileno()).st_size else None
            start, step = start + step, _CHUNK_BYTES
    return None


def _write_at_end(added: IO[bytes], path: str) -> None:
    before = os.stat(path)
    added.seek(0)
    try:
        with open(path, "ab") as file:
            shutil.copyfileobj(added, file, _CHUNK_BYTES)
    except OSError:  # a full disk must not leave half a line
        with contextlib.suppress(OSError):
            os.truncate(path, before.st_size)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        raise

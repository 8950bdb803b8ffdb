"""Reading the content of one entry after another, from streams of blobs that only go forward."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import IO

from rota.errors import RefusedError, UnreachableError
from rota.host.files import archives
from rota.model.files.snapshots import Entry, Part
from rota.model.text import shown

OpenBlob = Callable[[str], AbstractContextManager[IO[bytes]]]
_CHUNK_BYTES = 1 << 20


class BlobStreams:
    def __init__(self, open_blob: OpenBlob) -> None:
        self._open_blob = open_blob
        self._stack = ExitStack()
        self._stream: IO[bytes] | None = None
        self._blob, self._position = "", 0
        # Tasks that wrote the same bytes name the same stretch, which the stream has passed by then.
        self._last: tuple[list[Part], int] | None = None

    def copy(self, entry: Entry, file: IO[bytes], start: int = 0) -> None:
        """Into an empty file, from `start` on."""
        content = entry.content(start)
        if self._last and self._last[0] == content:
            archives.copy_range(self._last[1], 0, entry.size_bytes - start, file.fileno())
        elif content:
            for part in content:
                file.writelines(self._read(part, entry.path))
            file.flush()
            self._forget()
            self._last = content, os.dup(file.fileno())
        else:  # this may be written, in place, over the last copy
            self._forget()

    def _forget(self) -> None:
        if self._last:
            os.close(self._last[1])
            self._last = None

    def close(self) -> None:
        self._forget()
        self._stream = None
        with suppress(UnreachableError):  # a stream whose end was not needed looks broken off
            self._stack.close()

    def _read(self, part: Part, path: str) -> Iterator[bytes]:
        if self._stream is None or part.blob != self._blob or part.offset < self._position:
            self.close()
            self._stream = self._stack.enter_context(self._open_blob(part.blob))
            self._blob, self._position = part.blob, 0
        for _ in self._read_to(self._stream, part.offset, path):
            pass
        return self._read_to(self._stream, part.offset + part.size_bytes, path)

    def _read_to(self, stream: IO[bytes], end: int, path: str) -> Iterator[bytes]:
        while self._position < end:
            data = stream.read(min(end - self._position, _CHUNK_BYTES))
            if not data:
                self._stack.close()  # if the server has gone, this says so
                raise RefusedError(f"the transfer of {shown(path)} ended early", "fetch again")
            self._position += len(data)
            yield data

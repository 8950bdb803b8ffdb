"""The format of a value that is more than one pickle: an argument, a function, a global or a result.

    header | pickle | buffer | buffer ... | file | file ...

The buffers are the memory of large arrays, which pickle leaves out of band. Each is aligned, so a worker maps
them where they lie. Only a result holds files, and a salt that makes its digest its own.

The header is itself a piece of pickle that does nothing, and begins as no whole pickle does. So a value without
a header is a plain pickle, and one without buffers or files can be loaded as one.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import IO, Any, NamedTuple

from rota.inside import arrays, file_values
from rota.inside.file_values import File, Source

HEADER = pickle.BINBYTES8
_LENGTH_BYTES = 8
_ALIGNMENT_BYTES = 64
_BLOCK_BYTES = 1 << 20

_files: ContextVar[Sequence[File]] = ContextVar("files")  # of the value that is being loaded


class _Header(NamedTuple):
    salt: bytes
    pickle_bytes: int
    buffer_bytes: list[int]
    files: list[tuple[str, int, int]]  # the name, mode and size of each


def lay_out(
    pickled: Sequence[bytes], buffers: Sequence[memoryview], files: Sequence[Source] = (), salt: bytes = b""
) -> list[Any]:
    """The pieces of a stored value, in order. Nothing is copied, and the files are yet to be read."""
    described = [(file.name, file.mode, file.size_bytes) for file in files]
    header = pickle.dumps((salt, sum(map(len, pickled)), list(map(len, buffers)), described), 5)
    pieces: list[Any] = [HEADER + len(header).to_bytes(_LENGTH_BYTES, "little") + header + pickle.POP]
    pieces += pickled
    offset = sum(map(len, pieces))
    for buffer in buffers:
        padding = bytes(-offset % _ALIGNMENT_BYTES)
        pieces += padding, buffer
        offset += len(padding) + len(buffer)
    return [*pieces, *files]


class Result:
    """A call's result on its way out of the worker. Iterating gives its bytes, a block at a time."""

    def __init__(
        self, pickled: bytes, buffers: Sequence[memoryview] = (), files: Sequence[Source] = ()
    ) -> None:
        self._pieces = lay_out([pickled], buffers, files, salt=os.urandom(16))

    def __len__(self) -> int:
        return sum(piece.size_bytes if isinstance(piece, Source) else len(piece) for piece in self._pieces)

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, Source):
                with open(piece.path, "rb") as file:
                    yield from _blocks(file, piece.size_bytes)
            elif isinstance(piece, bytes):
                yield piece
            else:  # copied, since a thread of the call may change an array between its hashing and its writing
                for start in range(0, len(piece), _BLOCK_BYTES):
                    yield bytes(piece[start : start + _BLOCK_BYTES])


class CutShortError(OSError):
    def __init__(self) -> None:
        super().__init__(None, "a file was cut short while it was being read")


class Contents(NamedTuple):
    """A stored value, taken apart."""

    pickled: IO[bytes]  # at the pickle's start
    pickle_bytes: int
    buffers: Sequence[Any] = ()
    files: Sequence[File] = ()

    def load(self, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
        token = _files.set(self.files)
        try:
            return unpickler(self.pickled, buffers=self.buffers).load()
        finally:
            _files.reset(token)


def read(stream: IO[bytes]) -> Contents:
    """From start to end. Each buffer gets memory of its own, so an array that is kept holds no other."""
    first = stream.read(1)
    if first != HEADER:
        return of_bytes(first + stream.read())
    header, offset = _read_header(stream)
    pickled = _exactly(stream, header.pickle_bytes)
    offset += header.pickle_bytes
    buffers = []
    for size_bytes in header.buffer_bytes:
        offset += len(_exactly(stream, -offset % _ALIGNMENT_BYTES)) + size_bytes
        buffers.append(bytearray(size_bytes))
        if stream.readinto(buffers[-1]) != size_bytes:  # type: ignore[attr-defined]
            raise CutShortError
    return Contents(io.BytesIO(pickled), len(pickled), buffers, _extract(stream, header))


def of_bytes(data: bytes) -> Contents:
    return read(io.BytesIO(data)) if data.startswith(HEADER) else Contents(io.BytesIO(data), len(data))


def mapped(file: IO[bytes]) -> Contents:
    """Of a blob on the node. Its buffers are shared with all who map it, until they are written to."""
    blob_bytes = os.fstat(file.fileno()).st_size
    if file.read(1) != HEADER:
        file.seek(0)
        return Contents(file, blob_bytes)
    header, start = _read_header(file)
    offset = start + header.pickle_bytes
    spans = []
    for size_bytes in header.buffer_bytes:
        offset += -offset % _ALIGNMENT_BYTES
        spans.append(slice(offset, offset + size_bytes))
        offset += size_bytes
    if offset > blob_bytes:  # touching a map beyond its file's end would kill the worker
        raise CutShortError
    buffers = []
    if spans:
        memory = memoryview(arrays.map_privately(file, offset))
        buffers = [memory[span] for span in spans]
    file.seek(offset)
    files = _extract(file, header)
    file.seek(start)
    return Contents(file, header.pickle_bytes, buffers, files)


def file_at(index: int) -> File:
    return _files.get()[index]


def _read_header(stream: IO[bytes]) -> tuple[_Header, int]:
    """After its first byte. Also gives where the pickle starts."""
    size_bytes = int.from_bytes(_exactly(stream, _LENGTH_BYTES), "little") + len(pickle.POP)
    header = _Header._make(pickle.loads(_exactly(stream, size_bytes)))
    return header, len(HEADER) + _LENGTH_BYTES + size_bytes


def _extract(stream: IO[bytes], header: _Header) -> list[File]:
    files: list[File] = []
    with contextlib.ExitStack() as on_failure:
        for name, mode, size_bytes in header.files:
            files.append(file_values.new_copy(name, mode, _blocks(stream, size_bytes)))
            on_failure.callback(os.unlink, files[-1])
        on_failure.pop_all()
    return files


def _blocks(stream: IO[bytes], size_bytes: int) -> Iterable[bytes]:
    for start in range(0, size_bytes, _BLOCK_BYTES):
        yield _exactly(stream, min(_BLOCK_BYTES, size_bytes - start))


def _exactly(stream: IO[bytes], size_bytes: int) -> bytes:
    data = stream.read(size_bytes)
    if len(data) != size_bytes:
        raise CutShortError
    return data

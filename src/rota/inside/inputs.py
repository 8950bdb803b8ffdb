"""The results that a batch's calls take as inputs. The server packs them, and the worker looks them up."""

import io
import struct
from collections.abc import Callable
from typing import IO, Any

_HEADER = struct.Struct("<QQBI")  # job, position, kind, size of the data
PICKLE = 0
BLOB = 1  # the data is its digest
DELETED = 2

# Where `stored.py` begins a result with a header, and where that has its salt.
_STORED_HEADER = b"\x8e"
_SALT = slice(23, 39)


class NotReadyError(BaseException):
    """The call was sent ahead of an input, which this worker has not made. No `except Exception` may hide that."""


def pack(job: int, position: int, kind: int, data: bytes = b"") -> bytes:
    return _HEADER.pack(job, position, kind, len(data)) + data


def without_salt(start: bytes) -> bytes:
    """The first bytes of a result, less what makes it differ from another of the same value."""
    return start[: _SALT.start] + start[_SALT.stop :] if start.startswith(_STORED_HEADER) else start


class Inputs:
    """A worker's. `load` makes a fresh value from a result's pickle, or from the digest of its blob."""

    def __init__(self, open_blob: Callable[[str], IO[bytes]], load: Callable[[bytes | str], Any]) -> None:
        self.chain_job: int | None = None  # the worker's own, if the batch's calls take each other's results
        self.loaded: dict[tuple[int, int], Any] = {}  # for one call, in which a future is always one object
        self._open_blob = open_blob
        self._load = load
        self._packed: bytes | str = b""  # what is yet to be unpacked
        self._entries: dict[tuple[int, int], tuple[int, bytes]] = {}

    def begin_batch(self, packed: bytes | str = b"", chain_job: int | None = None) -> None:
        self.chain_job = chain_job
        self._packed = packed
        self._entries.clear()

    def pass_on(self, position: int, pickled: bytes) -> None:
        assert self.chain_job
        self._entries[self.chain_job, position] = PICKLE, pickled

    def value_of(self, job: int, position: int) -> Any:
        key = job, position
        if key not in self.loaded:
            if self._packed:  # only now, so that a failure is the call's
                self._unpack(self._packed)
            if key not in self._entries:
                raise NotReadyError
            kind, data = self._entries[key]
            if kind == DELETED:
                raise LookupError(
                    f"the result of call {job}.{position + 1}, an input of this one, has been deleted"
                )
            self.loaded[key] = self._load(data.decode() if kind == BLOB else data)
        return self.loaded[key]

    def _unpack(self, packed: bytes | str) -> None:
        with self._open_blob(packed) if isinstance(packed, str) else io.BytesIO(packed) as file:
            while header := file.read(_HEADER.size):
                job, position, kind, size_bytes = _HEADER.unpack(header)
                self._entries[job, position] = kind, file.read(size_bytes)
        self._packed = b""

"""What a client leaves for `recover_jobs`.

`submit` returns before the server has the call, and waiting for it would cost a round trip a job. So each
call is first appended to this file, which outlives a killed client, and `recover_jobs` submits those that
the server never got. A call that is large, pinned or has files waits for the server instead. When the file
has grown, the client waits for the server once and empties it. One process's clusters may share a file.
"""

import contextlib
import os
import pickle
import struct
import threading
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any, ClassVar

from msgspec import DecodeError, Struct, msgpack

from rota.client.executor.forked import ForkedExecutor
from rota.compat.dispy.allocations import NodeAllocate
from rota.compat.dispy.log import logger
from rota.errors import RotaError

LARGEST_NOTED_BYTES = 256 << 10

_MAGIC = b"rota.dispy recover file 1\n"
_SIZE = struct.Struct("<I")
_MOST_BYTES = 8 << 20


class Opened(Struct, tag=True, array_like=True):
    job: int
    submitted_at: float  # which tells it from the job with that id on another cluster
    allocations: bytes | None  # for when the client dies before it has chosen a node


class Chosen(Struct, tag=True, array_like=True):
    """The server knows of a node that the job may use."""

    job: int


class Submitted(Struct, tag=True, array_like=True):
    job: int
    position: int
    arguments: bytes


Record = Opened | Chosen | Submitted


class RecoverFile:
    _open: ClassVar[dict[str | None, "RecoverFile"]] = {}
    _lock = threading.Lock()

    @classmethod
    def including(
        cls, given: Any, executor: ForkedExecutor, submitted_at: float, wanted: list[NodeAllocate]
    ) -> "RecoverFile":
        key = os.path.abspath(given) if given else None
        opened = Opened(executor.job, submitted_at, _pickled(wanted))
        with cls._lock:
            file = cls._open[key] = cls._open.get(key) or cls(key)
            file._jobs[executor] = [opened]
            file._write(opened)
            return file

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._size_bytes = 0
        self._jobs: dict[ForkedExecutor, list[Record]] = {}
        self._descriptor: int | None = None
        name = key or os.path.abspath(time.strftime("_dispy_%Y%m%d%H%M%S"))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | (os.O_TRUNC if key else os.O_EXCL)
        try:
            try:
                self._path = name
                self._descriptor = os.open(name, flags, 0o600)
            except FileExistsError:  # another program began in the same second
                self._path = f"{name}_{os.getpid()}"
                self._descriptor = os.open(self._path, flags, 0o600)
            os.write(self._descriptor, _MAGIC)
        except OSError as error:
            self._fail(error)

    def note(self, job: int, position: int, arguments: bytes) -> None:
        with self._lock:
            self._write(Submitted(job, position, arguments))
            if self._size_bytes > _MOST_BYTES:
                self._rewrite()

    def note_chosen(self, executor: ForkedExecutor) -> None:
        chosen = Chosen(executor.job)
        if chosen not in (kept := self._jobs.get(executor, [chosen])):
            _flush(executor)
            with self._lock:
                kept.append(chosen)
                self._write(chosen)

    def remove(self, executor: ForkedExecutor) -> None:
        with self._lock:
            del self._jobs[executor]
            if self._jobs:
                self._rewrite()
                return
            del self._open[self._key]
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
                with contextlib.suppress(OSError):
                    os.unlink(self._path)

    def _rewrite(self) -> None:
        """By renaming, so that a kill leaves the old file or the new one."""
        self._size_bytes = 0
        if self._descriptor is None:
            return
        for executor in self._jobs:
            _flush(executor)
        new = os.path.join(os.path.dirname(self._path), f".{os.path.basename(self._path)}.new")
        os.close(self._descriptor)
        self._descriptor = None
        try:
            self._descriptor = os.open(new, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600)
            os.write(self._descriptor, _MAGIC + b"".join(map(_framed, chain(*self._jobs.values()))))
            os.replace(new, self._path)
        except OSError as error:
            self._fail(error)

    def _write(self, record: Record) -> None:
        if self._descriptor is not None:
            try:
                self._size_bytes += os.write(self._descriptor, _framed(record))
            except OSError as error:
                self._fail(error)

    def _fail(self, error: OSError) -> None:
        logger.warning("recover_jobs will not find every job, as its file cannot be written: %s", error)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def _framed(record: Record) -> bytes:
    data = msgpack.encode(record)
    return _SIZE.pack(len(data)) + data


def read(path: str) -> Iterator[Record]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():  # its calls would run as whoever recovers them
            raise RotaError(f"{path} belongs to another account")
        if file.read(len(_MAGIC)) != _MAGIC:
            raise RotaError(f"{path} is not a recover file of rota.dispy")
        decoder = msgpack.Decoder(Record)
        while len(header := file.read(_SIZE.size)) == _SIZE.size:
            try:
                yield decoder.decode(file.read(_SIZE.unpack(header)[0]))
            except DecodeError:  # the client died while it wrote this, so its `submit` never returned
                return


def _pickled(wanted: list[NodeAllocate]) -> bytes | None:
    if all(type(allocation) is NodeAllocate for allocation in wanted):
        with contextlib.suppress(Exception):
            return pickle.dumps(wanted)
    return None


def _flush(executor: ForkedExecutor) -> None:
    with contextlib.suppress(RotaError):  # its futures report that
        executor.flush()

"""What is stored once, apart from the calls that use it: the values of `put`, and the files of `rota.File`.

Both go to the server before `put` or `submit` returns, straight from the program's memory or from the file. So they
are as they were then, and the client holds no copy. The job then keeps them as it keeps its calls' arguments.
"""

import concurrent.futures
import hashlib
import os
import sys
import time
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from rota.client.executor.futures import Future
from rota.client.executor.session import Session
from rota.client.executor.values.downloads import Downloads
from rota.client.pickling import serialize
from rota.client.pickling.by_value import Carried, Need, Parts
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.host.files import file_versions
from rota.inside import definitions, file_values, stored
from rota.inside.definitions import Key
from rota.inside.file_values import File, Source
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.model.units import format_size
from rota.net.http import Content
from rota.wire import calls

T = TypeVar("T")
_REMEMBERED = 10_000
_TICK_S = 0.02  # of a disk's clock
_WORTH_WAITING_BYTES = 16 << 20
_KEPT_HINT = "it is kept for seven days after the last job that used it, or until `rota rm`; put it again"

_digests: dict[object, str] = {}  # of the files that this process has read, by their signatures


class _Origin(NamedTuple):
    """Where a value was put."""

    cluster_id: str | None
    owner: str


class Ref(Generic[T]):
    """A value that `Executor.put` has stored. Anywhere in a call's arguments, it is that value."""

    def __init__(self, pickled: bytes | str, parts: Parts, origin: _Origin, downloads: Downloads) -> None:
        self._pickled = pickled  # or its digest
        self._blobs = parts.blobs if isinstance(pickled, bytes) else (pickled, *parts.blobs)
        self._needs = parts.needs
        self._origin = origin
        self._downloads = downloads
        self._holds = list(map(downloads.hold, self._blobs))

    def result(self) -> T:
        """A new copy of the value, as it was at `put`."""
        downloads = self._downloads
        known = {key: need.value for key, need in self._needs.items()}
        try:
            is_blob = isinstance(self._pickled, str)
            contents = downloads.fetch(self._pickled) if is_blob else stored.of_bytes(self._pickled)  # type: ignore[arg-type]
            value: T = serialize.unpickle(contents, downloads.open, known)
        except NotFoundError:
            raise self._deleted() from None
        return value

    def __repr__(self) -> str:
        return f"<rota.Ref of job {self._downloads.job}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("what `put` returns can go only into a call, and not into a setup or a pickle")

    def __copy__(self) -> "Ref[T]":
        return self

    def __deepcopy__(self, memo: object) -> "Ref[T]":
        return self

    def _deleted(self) -> NotFoundError:
        return NotFoundError(f"the value that job {self._downloads.job} put has been deleted", _KEPT_HINT)


class SharedValues:
    """Those of one Executor."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept: set[str] = set()  # the blobs that the job has been told to keep
        self._origin = _Origin(session.connection.cluster_id, session.owner)

    def put(self, value: T) -> Ref[T]:
        self._session.check_open()
        parts = serialize.without_definitions(value, self._carry_in_put)
        pickled: bytes | str
        if parts.size_bytes <= serialize.SMALL_BYTES:
            pickled = b"".join(parts)
        else:
            _check_size("the value", parts.size_bytes)
            pickled = parts.digest
            self._send(pickled, parts)
        return Ref(pickled, parts, self._origin, self._session.downloads)

    def carry(self, value: object) -> Carried | None:
        """How it goes into a pickle, if it is a `Ref` or a `File`."""
        if isinstance(value, Ref):
            self._adopt(value)
            needs = {key: _as_now(key, need) for key, need in value._needs.items()}
            return Carried((definitions.load_shared, (value._pickled,)), value._blobs, needs)
        if isinstance(value, File):
            source = file_values.source_of(value)
            content = self._content_of(source)
            blobs = (content,) if isinstance(content, str) else ()
            return Carried((definitions.copy_file, (content, source.name, source.mode)), blobs, {})
        return None

    def class_blobs_of(self, inputs: Iterable[Future[Any]]) -> tuple[str, ...]:
        """A result only names the large globals that its methods use, so a call that takes it has them sent."""
        found = set[str]()
        for future in inputs:
            may_be_gone = future._class_blobs and future._session is not self._session and future.done()
            found.update(
                filter(self._keep_if_stored, future._class_blobs) if may_be_gone else future._class_blobs
            )
        return tuple(sorted(found))

    def _carry_in_put(self, value: object) -> Carried | None:
        if isinstance(value, concurrent.futures.Future):
            raise UsageError("a future cannot be put", "pass it to the calls as it is")
        return self.carry(value)

    def _adopt(self, ref: Ref[Any]) -> None:
        hint = "put it again, with this Executor"
        if ref._origin.cluster_id != self._origin.cluster_id:
            raise RefusedError("this value was put on another cluster", hint)
        if ref._origin.owner != self._origin.owner:
            raise RefusedError(f"this value belongs to another user, {ref._origin.owner}", hint)
        if not all(map(self._keep_if_stored, ref._blobs)):
            raise ref._deleted()

    def _content_of(self, source: Source) -> bytes | str:
        """A small file itself, or the digest of one that the server now has."""
        _check_size(source.path, source.size_bytes)
        if source.size_bytes <= serialize.SMALL_BYTES:
            with open(source.path, "rb") as file:
                return file.read()
        digest = _digests.get(_identity(source.status, file_versions.signature(source.status)))
        digest = digest or _hash(source)
        if digest not in self._kept:
            with open(source.path, "rb") as file:
                self._send(digest, file)
        return digest

    def _send(self, digest: str, content: Content) -> None:
        if digest not in self._kept:
            self._session.check_open()
            self._session.connection.put_blob(digest, content, self._session.job, resuming=True)
            self._keep(digest)

    def _keep_if_stored(self, digest: str) -> bool:
        """The server would refuse a call that names a missing blob, and with it all later calls."""
        if digest not in self._kept:
            session = self._session
            session.check_open()
            path = f"/blobs/{digest}/renew"
            if session.connection.request("POST", path, bool, {"job": session.job}, resuming=True):
                self._keep(digest)
        return digest in self._kept

    def _keep(self, digest: str) -> None:
        self._session.send(calls.Keep(digest))
        self._kept.add(digest)


def _as_now(key: Key, need: Need) -> Need:
    """A worker has one set of globals, which a value that was put long ago must not turn back."""
    namespace, name = key
    names = getattr(sys.modules.get(namespace), "__dict__", {})
    return need._replace(value=names.get(name, need.value))


def _check_size(what: str, size_bytes: int) -> None:
    if size_bytes > MAX_BLOB_BYTES:
        raise UsageError(f"{what} is larger than the limit of {format_size(MAX_BLOB_BYTES)}")


def _hash(source: Source) -> str:
    """The digest is remembered only if any later change will show in the file's times."""
    if source.size_bytes >= _WORTH_WAITING_BYTES:
        time.sleep(min(max(source.status.st_ctime + _TICK_S - time.time(), 0), _TICK_S))
    with open(source.path, "rb") as file:
        status = os.fstat(file.fileno())
        signature = file_versions.lasting_signature(status, time.time_ns())
        is_mapped = _is_mapped_to_write(status)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not is_mapped:
        if len(_digests) >= _REMEMBERED:
            _digests.clear()
        _digests[_identity(status, signature)] = digest
    return digest


def _identity(status: os.stat_result, signature: object) -> object:
    return status.st_dev, signature


def _is_mapped_to_write(status: os.stat_result) -> bool:
    """As by `numpy.memmap`. Only the first write to each page of a map changes the times."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            shared = [line.split() for line in maps if b" rw-s " in line]
    except OSError:
        return False
    return any(int(fields[4]) == status.st_ino for fields in shared)

"""Packing files into blobs, and unpacking them. A blob is a file named by the SHA-256 of its content.

Entries come from another machine, so three rules keep them inside their directory:
a path is relative and has no `..`; whatever is above an entry is a real directory; and a link is
relative, with `..` only at its start and never more often than it is deep. Such a link climbs through
real directories and then only descends, so no chain of them gets out either.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

import msgspec

from rota.errors import RefusedError
from rota.model.files.snapshots import LEFT_OUT, REMOVED, Entry, Part, Stamp
from rota.model.jobs.tasks import DIGEST
from rota.model.text import shown

LARGE_BYTES = 256 << 10  # from here on a file is a blob of its own
MAX_FILES = 50_000
MAX_FOLLOWING_BYTES = 1 << 30  # of new large files that follow calls, since each worker gets a copy
MODULES = ".rota-modules"  # where a snapshot keeps code from outside the submit directory
_PACK_BYTES = 8 << 20
_SPAN_BYTES = 4 << 20  # between two good ends of a pack, on average
_CHUNK_BYTES = 1 << 20


class ShortFileError(OSError):
    pass


class Packer:
    """Turns files into entries and blobs. The same files in the same order give the same digests.

    Packs are written to `directory`. `large` says what becomes of a file that is a blob of its own.
    """

    def __init__(self, directory: Path, *, large: Literal["stay", "copy", "move"] = "stay") -> None:
        self.blobs: dict[str, Path] = {}
        self._directory, self._large = directory, large
        self._entries: list[Entry] = []
        self._pack = bytearray()
        self._packed: list[Entry] = []  # their blob has no name until it is full

    def add(self, entry: Entry, source: str, span: range | None = None) -> None:
        """The size is that of what is read, since a file may have changed since it was listed.

        With `span`, the entry stands for only those bytes.
        """
        if not stat.S_ISREG(entry.mode):
            self._entries.append(entry)
            return
        with open(source, "rb") as file:
            if span is None:
                data = file.read(LARGE_BYTES) if entry.size_bytes < LARGE_BYTES else None
            else:
                file.seek(span.start)
                data = file.read(len(span)) if len(span) < LARGE_BYTES else None
        if data is None or len(data) == LARGE_BYTES:
            self._add_large(entry, source, span)
        elif not data:
            self._entries.append(msgspec.structs.replace(entry, size_bytes=0))
        else:
            self._packed.append(msgspec.structs.replace(entry, size_bytes=len(data), offset=len(self._pack)))
            self._pack += data
            if len(self._pack) >= _PACK_BYTES or self._is_good_end(entry.path, len(data)):
                self._close_pack()

    def finish(self) -> list[Entry]:
        """Directories and links first, parents before children; then files by blob and offset."""
        self._close_pack()
        return sorted(self._entries, key=lambda entry: (entry.blob, entry.offset, entry.path))

    def store(self, data: bytes | bytearray) -> str:
        digest = hashlib.sha256(data).hexdigest()
        with Staged(self._directory) as staged:
            staged.file.write(data)
            staged.file.flush()
            os.replace(staged.path, self._directory / digest)
        self.blobs[digest] = self._directory / digest
        return digest

    def _is_good_end(self, path: str, size_bytes: int) -> bool:
        """Chosen by the file's name, so that one file more or less leaves most packs as nodes have cached them."""
        return len(self._pack) >= LARGE_BYTES and zlib.crc32(os.fsencode(path)) % _SPAN_BYTES < size_bytes

    def _close_pack(self) -> None:
        if self._packed:
            digest = self.store(self._pack)
            self._entries += (msgspec.structs.replace(entry, blob=digest) for entry in self._packed)
            self._pack, self._packed = bytearray(), []

    def _add_large(self, entry: Entry, source: str, span: range | None) -> None:
        if self._large != "stay" or span:
            with Staged(self._directory) as staged:
                if self._large == "copy" or span or not _moved(source, staged.path):
                    with open(source, "rb") as file:
                        span = span or range(os.fstat(file.fileno()).st_size)
                        copy_range(file.fileno(), span.start, len(span), staged.file.fileno())
                digest, size_bytes = digest_of(staged.path)
                os.replace(staged.path, self._directory / digest)
            self.blobs[digest] = self._directory / digest
        else:
            digest, size_bytes = digest_of(source)
            self.blobs[digest] = Path(source)
        self._entries.append(msgspec.structs.replace(entry, size_bytes=size_bytes, blob=digest))


class Staged:
    """A hidden file to fill and then rename into place. If it is not renamed, it goes."""

    _PREFIX, _SUFFIX = ".rota-", ".part"

    def __init__(self, directory: Path | str) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix=self._PREFIX, suffix=self._SUFFIX, dir=directory)
        self.file = os.fdopen(descriptor, "w+b")

    @classmethod
    def is_one(cls, name: str) -> bool:
        return name.startswith(cls._PREFIX) and name.endswith(cls._SUFFIX)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        self.file.close()


def _moved(source: str, target: str) -> bool:
    if os.lstat(source).st_nlink > 1:  # it could still be changed under its other name
        return False
    try:
        os.replace(source, target)
    except OSError:
        return False
    return True


def _moved_whole(source: str, target: str, size_bytes: int) -> bool:
    return os.lstat(source).st_size == size_bytes and _moved(source, target)


def digest_of(path: str) -> tuple[str, int]:
    """A file's digest, and how many bytes it covers."""
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()


def describe(path: str, source: str, status: os.stat_result, top: str) -> Entry | str:
    """The entry for `source`, as yet without a blob, or why it cannot travel. Links must stay under `top`."""
    if not is_utf8(path):
        return "name is not UTF-8"
    mode = stat.S_IFMT(status.st_mode) | status.st_mode & 0o777
    if stat.S_ISREG(mode):
        return Entry(path, mode, status.st_mtime_ns, status.st_size)
    if stat.S_ISDIR(mode):
        return Entry(path, mode, status.st_mtime_ns)
    if not stat.S_ISLNK(mode):
        return "not a regular file"
    real, link = os.path.realpath(source), os.readlink(source)
    if not is_under(real, top):
        return "link leads outside"
    parent = os.path.realpath(os.path.dirname(source))
    if not link_stays_inside(os.path.relpath(os.path.join(parent, os.path.basename(source)), top), link):
        link = os.path.relpath(real, parent)  # absolute or roundabout, but it ends up inside
    if not link_stays_inside(path, link):
        return "link leads outside"
    return Entry(path, mode, status.st_mtime_ns, link=link) if is_utf8(link) else "name is not UTF-8"


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0, status.st_mtime_ns


def is_utf8(name: str) -> bool:
    try:
        name.encode()
    except UnicodeEncodeError:
        return False
    return True


def is_regular(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def is_under(path: str, top: str) -> bool:
    return path == top or path.startswith(top.rstrip("/") + "/")


def link_stays_inside(path: str, link: str) -> bool:
    if not link or link.startswith("/") or "\0" in link:
        return False
    parts = [part for part in link.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return climbs <= path.count("/") and ".." not in parts[climbs:]


def flaw(entry: Entry) -> str | None:
    """Why an entry from another machine must not be unpacked, as far as it shows on its own."""
    if "\0" in entry.path or not {"", ".", ".."}.isdisjoint(entry.path.split("/")):
        return "path leads outside"
    if not 0 <= entry.mode < 1 << 16 or abs(entry.mtime_ns) >= 1 << 63:
        return "malformed"
    if stat.S_ISLNK(entry.mode):
        return None if link_stays_inside(entry.path, entry.link) else "link leads outside"
    if stat.S_ISDIR(entry.mode) or entry.mode in (REMOVED, LEFT_OUT):
        return None
    if not stat.S_ISREG(entry.mode):
        return "not a regular file"
    parts = entry.all_parts
    is_whole = sum(part.size_bytes for part in parts) == entry.size_bytes
    fits = not entry.append or 0 <= entry.append.at <= entry.size_bytes
    return None if is_whole and fits and all(map(_is_possible, parts)) else "malformed"


def _is_possible(part: Part) -> bool:
    in_range = 0 <= part.offset < 1 << 62 and 0 <= part.size_bytes < 1 << 62
    return in_range and bool(not part.size_bytes or DIGEST.fullmatch(part.blob))


def encode_manifest(entries: Sequence[Entry]) -> bytes:
    return msgspec.msgpack.encode(entries)


def decode_manifest(data: bytes) -> list[Entry]:
    """Entries that are safe to unpack, in this order, into a directory that has nothing in their way."""
    hint = "submit the job again"
    try:
        entries = msgspec.msgpack.decode(data, type=list[Entry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RefusedError(f"the list of files is damaged: {error}", hint) from None
    is_directory = {"": True}
    for entry in entries:
        why = flaw(entry)
        if not why and entry.path in is_directory:
            why = "listed twice"
        if not why and not is_directory.get(entry.path.rpartition("/")[0]):
            why = "not in a directory"
        if why:
            raise RefusedError(f"cannot unpack {shown(entry.path)}: {why}", hint)
        is_directory[entry.path] = stat.S_ISDIR(entry.mode)
    return entries


def whole_files(entries: Iterable[Entry]) -> set[str]:
    """The blobs that are one large file's content, and no part of any other's."""
    files = [entry for entry in entries if entry.is_file]
    uses = Counter(part.blob for entry in files for part in entry.content())
    large = (entry for entry in files if entry.size_bytes >= LARGE_BYTES and not entry.offset)
    return {entry.blob for entry in large if uses[entry.blob] == 1}


def unpack(entries: Iterable[Entry], blobs: Path, directory: Path, movable: Collection[str] = ()) -> None:
    """Create entries from `decode_manifest`. Directories stay writable: `stamp` them afterwards.

    A blob that is `movable`, from `whole_files`, becomes its file without a copy if it can.
    """
    for entry in entries:
        target = f"{directory}/{entry.path}"
        if stat.S_ISDIR(entry.mode):
            os.mkdir(target, 0o700)
        elif stat.S_ISLNK(entry.mode):
            make_link(target, entry)
        elif entry.blob in movable and _moved_whole(f"{blobs}/{entry.blob}", target, entry.size_bytes):
            stamp(target, entry)
        else:
            with open(target, "xb", buffering=0) as file:
                fill(file.fileno(), entry, blobs)


def fill(descriptor: int, entry: Entry, blobs: Path) -> None:
    for part in entry.content():
        with open(f"{blobs}/{part.blob}", "rb", buffering=0) as blob:
            copy_range(blob.fileno(), part.offset, part.size_bytes, descriptor)
    stamp(descriptor, entry)


@contextlib.contextmanager
def overwriting(path: str, size_bytes: int) -> Iterator[int]:
    """For a file that a program may hold open. It is not emptied first, which would kill one that has it mapped."""
    with open(path, "r+b", buffering=0) as file:
        file.truncate(size_bytes)
        yield file.fileno()


def make_link(target: str, entry: Entry) -> None:
    os.symlink(entry.link, target)
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def stamp(target: str | int, entry: Entry) -> None:
    os.chmod(target, entry.mode & 0o777)
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))


def copy_range(source: int, offset: int, size_bytes: int, target: int) -> None:
    """Copy inside the kernel where it can, which on some file systems shares the blocks."""
    end = offset + size_bytes
    if hasattr(os, "copy_file_range"):  # standalone builds of Python lack it
        with contextlib.suppress(OSError):  # a real failure comes again below
            while offset < end and (count := os.copy_file_range(source, target, end - offset, offset)):
                offset += count
    while offset < end:
        data = os.pread(source, min(end - offset, _CHUNK_BYTES), offset)
        if not data:
            raise ShortFileError(f"a transferred file ends {end - offset:,} bytes early")
        offset += os.write(target, data)

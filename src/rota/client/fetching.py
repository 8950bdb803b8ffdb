"""Putting the files that tasks wrote into a local directory, without losing any that are there.

An incoming file tries its own name, then names with its task's label in them, and stops at the first
that is free or already has its content. So fetching again changes nothing.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

from msgspec import Struct

from rota.client.connection import Connection
from rota.client.ignores import VERSION_CONTROL
from rota.errors import DeniedError, RefusedError
from rota.model.files import Entry
from rota.model.units import counted, format_size
from rota.model.views import JobDetail
from rota.wire import api, archives
from rota.wire.archives import LARGE_BYTES, Staged, listed, shown

_CHUNK_BYTES = 1 << 20
_ONE_FILE_FAILS = frozenset(
    {errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EPERM}
)
_ALL_WILL_FAIL = frozenset({errno.EDQUOT, errno.EFBIG, errno.ENOSPC, errno.EROFS})
OpenBlob = Callable[[str], AbstractContextManager[IO[bytes]]]


class Fetched(Struct, frozen=True):
    written: int
    unchanged: int
    size_bytes: int  # of what was written
    renamed: list[tuple[str, str]]  # the name that a task gave a file, and the name that it got
    skipped: list[str]  # each with its reason

    def summary(self) -> str:
        unchanged = f"; {self.unchanged:,} already here" if self.unchanged else ""
        return f"fetched {counted(self.written, 'file')} ({format_size(self.size_bytes)}){unchanged}"

    def notes(self) -> list[str]:
        notes = []
        if self.renamed:
            names = [f"{shown(path)} as {shown(beside)}" for path, beside in self.renamed[:3]]
            notes.append(
                f"saved {counted(len(self.renamed), 'file')} beside a different one of the same name: "
                + listed(names, len(self.renamed))
            )
        if self.skipped:
            notes.append(f"skipped {listed(self.skipped)}")
        return notes


def place(
    files: Iterable[tuple[str, Entry]], directory: Path, open_blob: OpenBlob, *, overwrite: bool = False
) -> Fetched:
    """Place each task's entries. Those that share a blob should be adjacent and in offset order."""
    hint = "fetch into another directory, or make room; the server still has the files"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RefusedError(f"cannot write to {directory}: {error.strerror}", hint) from None
    with contextlib.closing(_Source(open_blob)) as source:
        target = _Target(os.path.realpath(directory), source, overwrite)
        for label, entry in files:
            try:
                why = archives.flaw(entry) or target.add(label, entry)
            except OSError as error:
                if error.errno in _ALL_WILL_FAIL:
                    raise RefusedError(f"cannot write {shown(entry.path)}: {error.strerror}", hint) from None
                if error.errno not in _ONE_FILE_FAILS:
                    raise
                why = os.strerror(error.errno).lower()
            if why:
                target.skipped.append(f"{shown(entry.path)} ({why})")
    return Fetched(target.written, target.unchanged, target.size_bytes, target.renamed, target.skipped)


class _Source:
    """The content of one entry after another, from streams that only go forward."""

    def __init__(self, open_blob: OpenBlob) -> None:
        self._open_blob = open_blob
        self._stack = ExitStack()
        self._stream: IO[bytes] | None = None
        self._blob, self._position = "", 0
        # Tasks that wrote the same bytes name the same stretch, which the stream has passed by then.
        self._last: tuple[tuple[str, int, int], int] | None = None

    def copy(self, entry: Entry, file: IO[bytes]) -> None:
        stretch = entry.blob, entry.offset, entry.size_bytes
        if self._last and self._last[0] == stretch:
            archives.copy_range(self._last[1], 0, entry.size_bytes, file.fileno())
        elif entry.size_bytes:
            if self._stream is None or entry.blob != self._blob or entry.offset < self._position:
                self.close()
                self._stream = self._stack.enter_context(self._open_blob(entry.blob))
                self._blob, self._position = entry.blob, 0
            for _ in self._read(self._stream, entry.offset, entry):
                pass
            file.writelines(self._read(self._stream, entry.offset + entry.size_bytes, entry))
            file.flush()
            self._forget()
            self._last = stretch, os.dup(file.fileno())

    def _read(self, stream: IO[bytes], end: int, entry: Entry) -> Iterator[bytes]:
        while self._position < end:
            data = stream.read(min(end - self._position, _CHUNK_BYTES))
            if not data:
                raise RefusedError(f"the transfer of {shown(entry.path)} ended early", "fetch again")
            self._position += len(data)
            yield data

    def _forget(self) -> None:
        if self._last:
            os.close(self._last[1])
            self._last = None

    def close(self) -> None:
        self._forget()
        self._stream = None
        self._stack.close()


class _Target:
    def __init__(self, top: str, source: _Source, overwrite: bool) -> None:
        self.written = self.unchanged = self.size_bytes = 0
        self.renamed: list[tuple[str, str]] = []
        self.skipped: list[str] = []
        self._top, self._source, self._overwrite = top, source, overwrite
        self._claimed: set[str] = set()  # they hold a result of this call, so nothing may replace them

    def add(self, label: str, entry: Entry) -> str | None:
        """Place an entry, or say why not."""
        is_directory = stat.S_ISDIR(entry.mode)
        above, name = (entry.path, "") if is_directory else os.path.split(entry.path)
        parent = os.path.realpath(os.path.join(self._top, above))
        if not archives.is_under(parent, self._top):
            return "a local link leads outside"
        path = os.path.join(parent, name)
        relative = os.path.relpath(path, self._top)
        if relative.partition("/")[0] in VERSION_CONTROL:  # a hook put there would run unasked
            return "belongs to version control"
        if stat.S_ISLNK(entry.mode) and not (
            archives.link_stays_inside(relative, entry.link)
            and archives.is_under(os.path.realpath(os.path.join(parent, entry.link)), self._top)
        ):
            return "link leads outside"
        # Its owner keeps the right to write, or later files could not go in.
        os.makedirs(parent, entry.mode & 0o777 | 0o700 if is_directory else 0o777, exist_ok=True)
        if stat.S_ISLNK(entry.mode):
            self._add_link(label, entry, path)
        elif not is_directory:
            self._add_file(label, entry, path)
        return None

    def _add_link(self, label: str, entry: Entry, path: str) -> None:
        if name := self._choose(label, path, lambda at: os.path.islink(at) and os.readlink(at) == entry.link):
            if os.path.lexists(name):
                os.unlink(name)
            os.symlink(entry.link, name)
            self._count(entry, path, name)

    def _add_file(self, label: str, entry: Entry, path: str) -> None:
        with Staged(os.path.dirname(path)) as staged:
            # A large file's blob is named by its content, so one that is here already need not come.
            large = entry.size_bytes >= LARGE_BYTES
            if not large:
                self._source.copy(entry, staged.file)

            def same(local: str) -> bool:
                if not _is_readable_file(local, entry.size_bytes):
                    return False
                digest = entry.blob if large else archives.digest_of(staged.path)[0]
                return archives.digest_of(local)[0] == digest

            if not (name := self._choose(label, path, same)):
                return
            replacing = os.path.lexists(name)
            if large:
                self._source.copy(entry, staged.file)
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                archives.stamp(staged.file.fileno(), entry)
            while not _publish(staged.path, name, replacing):  # something took the name meanwhile
                if not (name := self._choose(label, path, same)):
                    return
                replacing = os.path.lexists(name)
            self._count(entry, path, name)

    def _choose(self, label: str, path: str, same: Callable[[str], bool]) -> str | None:
        """Where to write, or None if it is here already."""
        names = _names(path, label)
        while os.path.lexists(name := next(names)):
            if same(name):
                self._claimed.add(name)
                self.unchanged += 1
                return None
            if self._overwrite and name == path and name not in self._claimed and not os.path.isdir(name):
                break
        return name

    def _count(self, entry: Entry, path: str, name: str) -> None:
        self._claimed.add(name)
        self.written += 1
        self.size_bytes += entry.size_bytes
        if name != path:
            self.renamed.append((entry.path, os.path.relpath(name, self._top)))


def _names(path: str, label: str) -> Iterator[str]:
    yield path
    stem, suffix = os.path.splitext(path)
    if stem.endswith(".tar"):
        stem, suffix = stem.removesuffix(".tar"), f".tar{suffix}"
    label = label.replace("/", "-")
    yield f"{stem}.{label}{suffix}"
    yield from (f"{stem}.{label}-{number}{suffix}" for number in count(2))


def _is_readable_file(path: str, size_bytes: int) -> bool:
    status = os.lstat(path)
    return stat.S_ISREG(status.st_mode) and status.st_size == size_bytes and os.access(path, os.R_OK)


def _publish(staged: str, name: str, replacing: bool) -> bool:
    if not replacing:
        with contextlib.suppress(OSError):  # the name is taken, or this file system has no hard links
            os.link(staged, name)
            return True
        if os.path.lexists(name):
            return False
    os.replace(staged, name)
    return True


def fetch(
    connection: Connection,
    job: JobDetail,
    task: int | None,
    to: str | os.PathLike[str] | None,
    *,
    overwrite: bool,
) -> Fetched:
    if job.private:
        raise DeniedError(f"job {job.id} belongs to {job.owner}", "only its owner and admins may read it")
    if to is None and job.owner != connection.whoami():  # its owner chose that directory
        raise RefusedError(f"job {job.id} belongs to {job.owner}", "give --to DIR")
    directory, lost = Path(job.cwd if to is None else to), set[str]()
    if to is None and not directory.is_dir():
        raise RefusedError(f"job {job.id} was submitted from {directory}, which is not here", "give --to DIR")

    def entries() -> Iterator[tuple[str, Entry]]:
        cursor: int | None = 0
        while cursor is not None:
            page = connection.request(
                "GET", f"/jobs/{job.id}/files", api.FilePage, {"task": task, "cursor": cursor}
            )
            for maker, made in page.files:
                yield from ((str(job.id) if maker is None else f"{job.id}.{maker}", entry) for entry in made)
            cursor = page.cursor
            lost.update(page.lost)

    directory.mkdir(parents=True, exist_ok=True)
    fetched = connection.persist(
        lambda: place(entries(), directory, partial(connection.open_blob, job.id), overwrite=overwrite),
        resuming=False,
    )
    fetched.skipped.extend(f"files that calls wrote: {why}" for why in sorted(lost))
    return fetched

"""A submit directory as it will be once all that a graph's calls wrote has landed, worked out from the stored rows.

A row is of one of two kinds. An *observation* says what the directory itself held: the snapshot, a client's search, or
what a node has gathered. It is made under the directory's lease, so it contains exactly the rows that were delivered
before it. A *write* comes from a worker's copy, of this job or of one upstream.

A file is its last observation under the writes that this lacks, in the order in which they land.
Writes that each built on the same version are a *conflict*, which lasts until somebody replaces the file.
"""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from rota.host.files import archives, table_headers
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import (
    LEFT_OUT,
    REMOVED,
    Append,
    Basis,
    Edit,
    Entry,
    Part,
    Snapshot,
    Stamp,
    parents,
)
from rota.model.jobs.task_spec import TaskSpec
from rota.server.files import layers, name_conflicts
from rota.server.writer import Writer
from rota.store.files import Row
from rota.wire.slots import Change


class Arrival(NamedTuple):
    """Of a write. One from before the server's start has the defaults."""

    step: int = 0  # of the core
    slot: int | None = None


class Cursor(NamedTuple):
    """How much of each log a slot has been sent."""

    observed: int = 0
    written: int = 0


class _Write(NamedTuple):
    row: int
    entry: Entry


@dataclass(slots=True)
class _File:
    observed: Entry | None
    current: Entry | None
    writes: list[_Write] = field(default_factory=list)  # that the observation lacks
    holder: int | None = None  # the slot that has written all of the current version
    last_row: int = 0  # that has written it
    outdated: set[Stamp | None] = field(default_factory=set)  # versions that lack a write; None is no file
    prefixes: set[Stamp] = field(default_factory=set)  # former versions that the current one begins with


@dataclass(slots=True)
class _Source:
    """A job whose rows count."""

    directory: str
    snapshot_at: float
    snapshot: Snapshot | None
    last_read: int = 0
    last_landed: int = 0
    first_to_land: int | None = None
    was_blocked: bool = False


class CallDirectory:
    def __init__(
        self,
        writer: Writer,
        job: int,
        owner: str,
        spec: TaskSpec,
        sources: Iterable[int],
        arrival_of: Callable[[int], Arrival],
    ) -> None:
        """`sources` are the jobs that may run in copies: of those upstream, and this one."""
        self.snapshot = spec.inherited or spec.snapshot
        self.touches_left_out = False  # so a copy beside the directory reaches some writes through a link
        self._writer = writer
        self._job = job
        self._owner = owner
        self._top = spec.cwd
        self.snapshot_at = spec.snapshot_at
        self._arrival_of = arrival_of
        specs = {key: writer.store.payloads.spec(key) for key in sources}
        self._sources = {
            key: _Source(each.cwd, each.snapshot_at, each.snapshot) for key, each in specs.items()
        }
        self._files: dict[str, _File] = {}
        self._landed_at: dict[int, float] = {}  # by row
        self._conflicts: dict[str, int] = {}  # by path, the row that began it
        self._stand_ins: set[str] = set()  # what a client has found too large to send
        self._with_its_links = {key for key in self._sources if self._has_links_of(key)}
        self._observed: list[str] = []
        self._written: list[tuple[int, str]] = []  # each with its step

    def catch_up(self) -> None:
        files = self._writer.store.files
        rows: list[tuple[Row, int]] = []
        refused: list[tuple[int, str]] = []
        for job, source in self._sources.items():
            for row in files.after(job, source.last_read):
                rows.append((row, job))
                source.last_read = row.id
            if source.last_landed < source.last_read:
                refused += self._read_landings(job, source)
        for row, job in sorted(rows, key=lambda pair: pair[0].id):
            if row.state is not Delivery.INTERNAL:
                self._take_write(row, self._sources[job])
                continue
            self._note_restored(row, self._sources[job])
            if job == self._job:
                self._take_observation(row)
        # Only the landing shows that a call has missed what was written in the directory itself.
        for key, path in refused:
            file = self._files.get(path)
            if file and file.writes and file.writes[0].row <= key:
                self._note_conflict(path, key)

    def undelivered(self, step: int) -> list[int]:
        """The jobs with writes that had come by then, and have not landed."""
        waiting = ((job, source.first_to_land) for job, source in self._sources.items())
        return [job for job, row in waiting if row and self._arrival_of(row).step <= step]

    def blockage(self) -> str | None:
        """A file that could not be written to the directory, with the reason."""
        for job, source in self._sources.items():
            if source.was_blocked and (why := self._writer.store.files.blockage(job)):
                return f"job {job} could not deliver {why}; `rota fetch {job}` tries again"
        return None

    def conflict(self, step: int) -> str | None:
        """The path of one that had begun by then."""
        begun = (path for path, row in self._conflicts.items() if self._arrival_of(row).step <= step)
        return next(begun, None)

    def has_links_of(self, job: int) -> bool:
        """Whether a copy beside the directory reaches all that the other job's copies write through their links."""
        return job in self._with_its_links

    def versions(self) -> list[Entry]:
        """Of all that has changed since the snapshot."""
        return [file.current for file in self._files.values() if file.current]

    def changes(
        self, cursor: Cursor | None, step: int, slot: int, journal_read: int
    ) -> tuple[list[Change], Cursor]:
        """For a slot, the present version of all that was observed, and of what had been written by that step."""
        observed, written = cursor or Cursor()
        paths = dict.fromkeys(self._observed[observed:])
        while written < len(self._written) and self._written[written][0] <= step:
            paths[self._written[written][1]] = None
            written += 1
        files = (self._files[path] for path in paths)
        changes = [
            Change(0, _for_a_copy(file.current), False, journal_read)
            for file in files
            if file.current and not (cursor and file.holder == slot)
        ]
        return changes, Cursor(len(self._observed), written)

    @cached_property
    def _manifest(self) -> dict[str, Entry]:
        return {entry.path: entry for entry in self._entries_of(self.snapshot)}

    def _entries_of(self, snapshot: Snapshot | None) -> list[Entry]:
        return layers.entries_in(self._writer, self._owner, snapshot.manifest) if snapshot else []

    def _has_links_of(self, job: int) -> bool:
        source = self._sources[job]
        if job == self._job or source.directory != self._top:
            return job == self._job
        try:
            theirs = [entry.path for entry in self._entries_of(source.snapshot) if entry.mode == LEFT_OUT]
        except FileNotFoundError:  # it has been trimmed
            return False
        return all(path in self._manifest and self._manifest[path].mode == LEFT_OUT for path in theirs)

    def _read_landings(self, job: int, source: _Source) -> list[tuple[int, str]]:
        """Gives the rows and paths that have met a conflict there."""
        refused = []
        source.first_to_land = None
        for landing in self._writer.store.files.landings(job, source.last_landed):
            if landing.state in (Delivery.PENDING, Delivery.COPIED):
                source.first_to_land = landing.row
                break
            source.last_landed = landing.row
            source.was_blocked |= landing.state is Delivery.BLOCKED
            self._landed_at[landing.row] = landing.at or 0
            paths = (self._own_path(source.directory, path) for path in landing.outcome.conflicts)
            refused += [(landing.row, path) for path in paths if path]
        return refused

    def _own_path(self, directory: str, path: str) -> str | None:
        return layers.path_in(self._top, os.path.join(directory, path))

    def _file(self, path: str) -> _File:
        if path not in self._files:
            self._files[path] = _File(self._manifest.get(path), self._manifest.get(path))
        return self._files[path]

    def _is_left_out(self, path: str) -> bool:
        if path in self._manifest:
            return self._manifest[path].is_left_out
        return any(self._manifest[at].is_left_out for at in parents(path) if at in self._manifest)

    def _has_landed_by(self, row: int, at: float) -> bool:
        return row in self._landed_at and self._landed_at[row] <= at

    def _note_restored(self, observation: Row, source: _Source) -> None:
        """A call may build on an old version that somebody has put back since."""
        for entry in observation.entries:
            file = self._files.get(self._own_path(source.directory, entry.path) or "")
            if file and self._has_landed_by(file.last_row, observation.delivered_at or math.inf):
                file.outdated.discard(_stamp_of(entry))

    def _take_observation(self, row: Row) -> None:
        at = row.delivered_at or math.inf
        for entry in row.entries:
            file = self._file(entry.path)
            former = file.current
            if entry.mode == LEFT_OUT:
                self._stand_ins.add(entry.path)
                if former and former.is_file and former.stamp == entry.stamp:  # the server has it anyway
                    self._observed.append(entry.path)
                    continue
            if self._is_mended(entry, former):
                del self._conflicts[entry.path]
            file.observed = file.current = entry
            file.prefixes.clear()
            file.writes = [write for write in file.writes if not self._has_landed_by(write.row, at)]
            for write in file.writes:
                file.current = self._after(file, write.entry)
            if not (former and file.current and former.is_same_version(file.current)):
                file.holder = None
            self._observed.append(entry.path)

    def _is_mended(self, observed: Entry, former: Entry | None) -> bool:
        """Whether the file has been changed in the directory since a conflict landed there."""
        landed_at = self._landed_at.get(self._conflicts.get(observed.path, 0))
        if landed_at is None or (former and former.stamp == observed.stamp):
            return False
        return observed.mode == REMOVED or observed.mtime_ns > landed_at * 1e9

    def _take_write(self, row: Row, source: _Source) -> None:
        arrival = self._arrival_of(row.id)
        is_in_snapshot = self._has_landed_by(row.id, self.snapshot_at)
        for given in row.entries:
            path = self._own_path(source.directory, given.path)
            if not path or archives.flaw(given):
                continue
            is_left_out = self._is_left_out(path)
            self.touches_left_out |= is_left_out or path in self._stand_ins
            if given.is_emptied or (is_in_snapshot and not is_left_out):
                continue
            self._write(_Write(row.id, replace(given, path=path)), source, arrival)

    def _write(self, write: _Write, source: _Source, arrival: Arrival) -> None:
        entry = write.entry
        file = self._file(entry.path)
        is_unaware = entry.was in file.outdated and not self._has_landed_by(file.last_row, source.snapshot_at)
        if is_unaware and self._is_conflict(file.current, entry):
            self._note_conflict(entry.path, write.row)
        elif entry.mode == REMOVED or entry.basis is Basis.NOTHING:
            self._conflicts.pop(entry.path, None)
        file.outdated.add(_stamp_of(file.current))
        if is_unaware:
            file.outdated.add(entry.stamp)
        file.current = self._after(file, entry)
        file.outdated.discard(_stamp_of(file.current))
        file.holder = None if entry.append else arrival.slot
        file.last_row = write.row
        if not entry.append:
            file.writes.clear()
        file.writes.append(write)
        self._written.append((arrival.step, entry.path))

    def _note_conflict(self, path: str, row: int) -> None:
        if not self._has_landed_by(row, self.snapshot_at):  # or else the user has been told, and goes on
            self._conflicts.setdefault(path, row)

    def _after(self, file: _File, entry: Entry) -> Entry:
        """What the file is once this has landed on it."""
        former = file.current
        observed = file.observed
        if not entry.append or not former or not former.is_file:
            file.prefixes.clear()
            return entry
        file.prefixes.add(former.stamp)
        if former.stamp == entry.was:
            return entry
        start = entry.append.at or entry.append.start_after(self._read(former, 0))
        if observed and self._has_just_landed(entry, start, observed):
            file.prefixes.clear()
            return observed
        # A worker sends many small parts again as one. Taking its beginning keeps the parts few.
        shared_bytes = entry.append.at if entry.was in file.prefixes else 0
        file.prefixes.discard(entry.stamp)  # another worker's version may look like this one
        return entry.made_of(
            [*_first(entry, shared_bytes), *former.content(shared_bytes), *entry.content(start)]
        )

    def _has_just_landed(self, append: Entry, start: int, observed: Entry) -> bool:
        """Its receipt may be lost. But a file has the time of its last append, and ends with it."""
        at = observed.size_bytes - (append.size_bytes - start)
        if not observed.is_file or observed.mtime_ns != append.mtime_ns or at < 0:
            return False
        return self._read(observed, at) == self._read(append, start)

    def _is_conflict(self, former: Entry | None, entry: Entry) -> bool:
        """For a write that was made without seeing the former version, as `host/files/landing.py` will judge it."""
        if not former or not former.is_file or not entry.is_file:
            return False
        if entry.append:
            if entry.append.at or entry.basis is not Basis.FORMER or not entry.size_bytes:
                return False
            lines = io.BytesIO(self._read(former, 0)).readlines()[: table_headers.MOST_LINES]
            return entry.append.is_doubtful_after(lines) or self._are_same(former, entry)
        if entry.basis is Basis.FORMER and entry.was:
            return bool(entry.size_bytes)
        is_table = entry.basis is Basis.FORMER and table_headers.is_table(entry.path)
        return (is_table or entry.edit is Edit.PARTIAL) and not self._are_same(former, entry)

    def _are_same(self, first: Entry, second: Entry) -> bool:
        return name_conflicts.are_same(self._writer, self._owner, first, second)

    def _read(self, entry: Entry, start: int) -> bytes:
        """Only a few lines' worth."""
        data = b""
        for part in entry.content(start):
            with self._writer.store.blobs.path(self._owner, part.blob).open("rb") as blob:
                blob.seek(part.offset)
                data += blob.read(min(part.size_bytes, table_headers.MOST_BYTES - len(data)))
            if len(data) == table_headers.MOST_BYTES:
                break
        return data


def _stamp_of(entry: Entry | None) -> Stamp | None:
    """As a task that started with it would give that."""
    return entry.stamp if entry and entry.mode != REMOVED and not entry.is_left_out else None


def _first(entry: Entry, size_bytes: int) -> Iterator[Part]:
    for part in entry.content():
        if size_bytes <= 0:
            return
        yield replace(part, size_bytes=min(part.size_bytes, size_bytes))
        size_bytes -= part.size_bytes


def _for_a_copy(entry: Entry) -> Entry:
    """Rows may yet land before those that it has. So its next append says no more of the file's beginning."""
    return replace(entry, was=None, append=entry.append and Append(0, entry.append.head))

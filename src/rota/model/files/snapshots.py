"""Files that travel between a submitter and a node."""

import stat
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

# Modes that no file has.
REMOVED = 0  # a task has deleted it
LEFT_OUT = 1  # it is in the submit directory and not in the snapshot
# In place of a link, on a directory that was left out and has been given files since. The rest of it is linked in.
PARTIAL = "*"
# In the same place, on what is left out: it is a directory for results, so a node that lacks it makes an empty one.
FOR_RESULTS = "/"
# In the same place, on what is removed: a task has replaced a directory of which it had only a part, or a link.
EMPTIED = "-"

Stamp = tuple[int, int]  # a file's size and its time of change, which tell one version from another


class Part(Struct, frozen=True, array_like=True):
    """A stretch of a blob."""

    blob: str
    offset: int
    size_bytes: int


class Append(Struct, frozen=True, array_like=True):
    """Says of a file that its task has only added to its end."""

    at: int  # the size that it had
    head: bytes = b""  # how it began. For one that was empty, the header of a table, or nothing
    maybe_header: tuple[bytes, ...] = ()  # first lines that it might not have written after another task's

    def is_doubtful_after(self, lines: Sequence[bytes]) -> bool:
        """For a new file, after one with these first lines: it has another header, or repeats what may be one."""
        has_other_header = self.head.endswith(b"\n") and bool(lines) and lines[0] != self.head
        return has_other_header or not set(self.maybe_header).isdisjoint(lines)

    def start_after(self, beginning: bytes) -> int:
        """Where the bytes start that go on the end of a file with this beginning."""
        return self.at or (len(self.head) if beginning.startswith(self.head) else 0)


class Edit(IntEnum):
    """How a program that shares files with its calls has changed one. The other side may hold it open."""

    NONE = 0  # it is a new file, whatever had its name
    IN_PLACE = 1
    PARTIAL = 2  # in place too, and meant to keep what others write there, as with a database


class Basis(IntEnum):
    """What a new version of a file depends on. Two that are alike may still have added up in place."""

    UNKNOWN = 0
    NOTHING = 1  # the task would have written the same over any other version
    FORMER = 2  # the task read the former version, or found that there was none


class Entry(Struct, frozen=True, array_like=True):
    """A file, directory or link. A file's bytes are a stretch of a blob, so small ones can share one."""

    path: str  # relative, with forward slashes
    mode: int  # as in stat, with the kind of file
    mtime_ns: int = 0
    size_bytes: int = 0
    blob: str = ""
    offset: int = 0
    link: str = ""
    was: Stamp | None = None  # of what its task started with under this name
    parts: tuple[Part, ...] = ()  # in place of `blob` and `offset`, for a file that has grown
    append: Append | None = None
    edit: Edit = Edit.NONE
    basis: Basis = Basis.UNKNOWN

    @property
    def stamp(self) -> Stamp:
        return self.size_bytes, self.mtime_ns

    @property
    def is_left_out(self) -> bool:
        """Wholly or in part."""
        return self.mode == LEFT_OUT or (self.is_directory and self.link == PARTIAL)

    @property
    def is_emptied(self) -> bool:
        return self.mode == REMOVED and self.link == EMPTIED

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return self.parts or (Part(self.blob, self.offset, self.size_bytes),)

    def content(self, start: int = 0) -> list[Part]:
        """Its bytes from `start` on."""
        found = []
        for part in self.all_parts:
            if start < part.size_bytes:
                found.append(Part(part.blob, part.offset + start, part.size_bytes - start))
            start = max(start - part.size_bytes, 0)
        return found if self.is_file else []

    def is_same_version(self, other: "Entry") -> bool:
        """Stamps alone may be alike for versions that were written within one tick of a clock."""
        is_alike = (self.mode, self.stamp, self.link) == (other.mode, other.stamp, other.link)
        return is_alike and self.content() == other.content()

    def made_of(self, parts: Sequence[Part]) -> "Entry":
        size_bytes = sum(part.size_bytes for part in parts)
        return replace(self, size_bytes=size_bytes, blob="", offset=0, parts=tuple(parts))


class Snapshot(Struct, frozen=True):
    """A copy of the submit directory, taken at submit."""

    manifest: str  # the blob that lists its entries
    blobs: tuple[str, ...]  # every blob that it needs, the manifest included
    size_bytes: int
    python_path: tuple[str, ...] = ()  # where in it the submitter's own modules are
    editable_path: tuple[str, ...] = ()  # the same for packages that were installed as editable
    is_partial: bool = False  # it leaves out large files, so only a node with the directory can use it
    taken_at: float = 0  # by the submitter's clock


class Landed(Struct, frozen=True, array_like=True):
    """A file that rota has put in a directory. While it has this stamp, nobody has changed it."""

    stamp: Stamp
    row: int  # a file that was written later has a higher one
    label: str  # of its task, like 12.7
    given: Stamp | None = None  # the task's own, which differs where the disk rounds times
    appending_at: int | None = None  # its size before a delivery's appends that have no receipt yet


def overlay(*layers: Iterable[Entry]) -> list[Entry]:
    """What a directory holds after each layer is written over the last, parents first."""
    found: dict[str, Entry] = {}

    def put(entry: Entry) -> None:
        former = found.get(entry.path)
        is_partial = entry.is_directory and former and former.is_left_out
        found[entry.path] = replace(entry, link=PARTIAL) if is_partial else entry

    for layer in layers:
        for entry in layer:
            if entry.mode == REMOVED:
                # An emptied directory stays, and each file that the copy had in it has its own entry.
                if not entry.is_emptied:
                    found.pop(entry.path, None)
                continue
            put(entry)
            for parent in parents(entry.path):
                if parent in found and found[parent].is_directory:
                    break
                put(Entry(parent, stat.S_IFDIR | 0o755, entry.mtime_ns))
    directories, entries = {""}, []
    for path in sorted(found):
        if path.rpartition("/")[0] in directories:  # or a file has taken its directory's name
            entries.append(found[path])
            if found[path].is_directory:
                directories.add(path)
    return entries


def with_appends_joined(start: Mapping[str, Entry], written: Iterable[Entry]) -> list[Entry]:
    """As a layer over `start`, in which a file that tasks appended to has what each of them added."""
    layer, wholes, appends = list[Entry](), dict(start), dict[str, list[Entry]]()
    for entry in written:
        if entry.append and (whole := wholes.get(entry.path)) and whole.is_file:
            appends.setdefault(entry.path, []).append(entry)
            # A landed file has the time of its last append, so `start` has this one and those before.
            if (
                whole is start.get(entry.path)
                and whole.mtime_ns == entry.mtime_ns
                and whole.stamp != entry.was
            ):
                del appends[entry.path]
        else:
            layer.append(entry)
            wholes[entry.path] = entry
            appends.pop(entry.path, None)
    return layer + [_joined(wholes[path], added) for path, added in appends.items()]


def _joined(whole: Entry, added: list[Entry]) -> Entry:
    parts = whole.content()
    # With None it is taken to have the header of whatever is added.
    head = whole.append.head if whole.append else None
    for entry in added:
        assert entry.append
        if parts:
            parts += entry.content(entry.append.start_after(entry.append.head if head is None else head))
        else:
            parts, head = entry.content(entry.append.at), entry.append.head
    return replace(added[-1].made_of(parts), append=None)


def parents(path: str) -> Iterable[str]:
    """The nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def blobs_of(entries: Iterable[Entry]) -> set[str]:
    return {blob for entry in entries for blob in (entry.blob, *(part.blob for part in entry.parts)) if blob}

"""How large a snapshot may be, what to blame when it is larger, and what to leave in place so that it fits."""

from collections import Counter

from rota.errors import TooLargeError, UsageError
from rota.host.files.archives import (
    MAX_FILES,
    MODULES,
)
from rota.host.files.exclusions import CODE
from rota.model.files.snapshots import Entry
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.model.text import shown
from rota.model.units import format_size

MAX_SNAPSHOT_BYTES = 256 << 20
_MAX_SENT_FILES = 500_000
_DATA_BYTES = 4 << 20
_TOO_MUCH_HINT = "list what tasks do not need in .rotaignore, and name what they do need with --send"


class Budget:
    """The entries that the limits apply to, which are all but those that were sent by name."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._counted: list[Entry] = []

    def count(self, entry: Entry) -> None:
        self._counted.append(entry)
        if len(self._counted) > MAX_FILES:
            raise self._too_many()

    @property
    def is_exceeded(self) -> bool:
        return self._size_bytes() > MAX_SNAPSHOT_BYTES

    def drop_largest(self) -> list[str]:
        """Until the rest is within the limit. Gives their paths."""
        size_bytes = self._size_bytes()
        dropped = []
        # Once it is tied to the directory, there is no reason to copy any data.
        for entry in sorted(self._counted, key=lambda entry: -entry.size_bytes):
            if size_bytes <= MAX_SNAPSHOT_BYTES and entry.size_bytes < _DATA_BYTES:
                break
            if not entry.path.startswith(f"{MODULES}/") and not entry.path.lower().endswith(CODE):
                size_bytes -= entry.size_bytes
                dropped.append(entry.path)
        gone = set(dropped)
        self._counted = [entry for entry in self._counted if entry.path not in gone]
        return dropped

    def check(self) -> None:
        size_bytes = self._size_bytes()
        if size_bytes <= MAX_SNAPSHOT_BYTES:
            return
        sizes = Counter({entry.path: entry.size_bytes for entry in self._counted})
        if sum(size for _, size in sizes.most_common(5)) < size_bytes / 2:  # no few files are to blame
            sizes = Counter()
            for entry in self._counted:
                sizes[_group(entry.path)] += entry.size_bytes
        largest = [f"{shown(path)} ({format_size(size)})" for path, size in sizes.most_common(5) if size]
        raise TooLargeError(
            f"a snapshot of {self._directory} would be {format_size(size_bytes)}, and the limit is "
            f"{format_size(MAX_SNAPSHOT_BYTES)}; largest: {', '.join(largest)}",
            _TOO_MUCH_HINT,
        )

    def _too_many(self) -> TooLargeError:
        counts = Counter(_group(entry.path) if "/" in entry.path else "./" for entry in self._counted)
        fullest = [f"{shown(path)} ({number:,})" for path, number in counts.most_common(5)]
        return TooLargeError(
            f"a snapshot of {self._directory} would have more than {MAX_FILES:,} files; "
            f"most so far: {', '.join(fullest)}",
            _TOO_MUCH_HINT,
        )

    def _size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self._counted)


def check_sent(entry: Entry, entries_so_far: int) -> None:
    """What is sent by name has only these far higher limits."""
    if entry.size_bytes > MAX_BLOB_BYTES:
        raise UsageError(
            f"cannot send {shown(entry.path)}: it is {format_size(entry.size_bytes)}, "
            f"and the limit for a file is {format_size(MAX_BLOB_BYTES)}",
            "split it, or put it on a disk that the nodes share",
        )
    if entries_so_far > _MAX_SENT_FILES:
        raise UsageError(f"--send names more than {_MAX_SENT_FILES:,} files", "send them as an archive")


def _group(path: str) -> str:
    """The top directory that a path is in; for modules from outside, the package."""
    depth = 3 if path.startswith(f"{MODULES}/") else 1
    parts = path.split("/", depth)
    top = "/".join(parts[:depth])
    return f"{top}/" if len(parts) > depth else top

"""Which of the files that a task wrote go back: those that match its patterns, up to the node's limit."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from rota.model.files.snapshots import Entry
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.model.text import listed, shown
from rota.model.units import format_size


def within_limit(entries: list[Entry], limit_bytes: int | None, notes: list[str]) -> list[Entry]:
    """The smallest first, so that one huge file does not cost all the others."""
    chosen = []
    over = []
    total_bytes = 0
    for entry in sorted(entries, key=lambda entry: (entry.size_bytes, entry.path)):
        total_bytes += entry.size_bytes
        if entry.size_bytes > MAX_BLOB_BYTES or (limit_bytes is not None and total_bytes > limit_bytes):
            over.append(entry)
        else:
            chosen.append(entry)
    if over:
        limit = f"{format_size(MAX_BLOB_BYTES)} a file"
        if limit_bytes is not None and total_bytes > limit_bytes:
            limit = format_size(limit_bytes)
        largest = [f"{shown(entry.path)} ({format_size(entry.size_bytes)})" for entry in reversed(over[-4:])]
        notes.append(f"not collected, being over the limit of {limit}: {listed(largest, len(over))}")
    return chosen


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Without patterns, every path matches."""
    globs = [_parse_glob(pattern) for pattern in patterns]
    return lambda path: not globs or any(_matches(glob, path.split("/")) for glob in globs)


def _parse_glob(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    if "/" not in pattern.rstrip("/"):
        parts.insert(0, "**")
    if parts and parts[-1].startswith("**") and parts[-1] != "**":  # as in out/**.csv
        parts.insert(-1, "**")
    return parts


def _matches(glob: list[str], names: list[str]) -> bool:
    """Whether the glob matches this path or a directory above it. Unlike a regex, it cannot backtrack."""
    reached = {0}  # how many names the parts so far can have used up
    for part in glob:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {used + 1 for used in reached if used < len(names) and fnmatchcase(names[used], part)}
        if not reached:
            return False
    return True

"""A slot's own copy of a snapshot: made pristine before each task, and searched for results after it.

A file is taken to be untouched while its inode, mode, size and both times are as `reset` left them.
Nothing here follows a link, since a task may have put one anywhere.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from rota.model.files import Entry, Snapshot
from rota.model.limits import MAX_BLOB_BYTES
from rota.model.units import format_size
from rota.wire import archives
from rota.wire.archives import MAX_FILES, MODULES, listed, shown

_NEVER_COLLECTED = ("__pycache__", MODULES)
_Signature = tuple[int, ...]
_DIRECTORY: _Signature = ()  # what is in one is judged file by file


class Workdir:
    def __init__(self, path: Path, snapshot: Snapshot, blobs: Path) -> None:
        self.path, self.snapshot = path, snapshot
        self.left_behind = False  # whether the last `collect` met a limit
        self._blobs = blobs
        self._entries: list[Entry] | None = None
        self._pristine: dict[str, _Signature] = {}

    def reset(self) -> None:
        if self._entries is None:
            self._entries = archives.decode_manifest((self._blobs / self.snapshot.manifest).read_bytes())
        if not self._is_there():
            self.path.unlink(missing_ok=True)
            self.path.mkdir(mode=0o700, parents=True)
        kept = self._remove_changes()
        missing = [entry for entry in self._entries if entry.path not in kept]
        archives.unpack(missing, self._blobs, self.path)
        for entry in missing:
            self._pristine[entry.path] = _signature(os.lstat(f"{self.path}/{entry.path}"))
        for entry in reversed(self._entries):  # children first, as a parent's mode may shut us out
            if stat.S_ISDIR(entry.mode):
                status = os.lstat(source := f"{self.path}/{entry.path}")
                if (status.st_mode, status.st_mtime_ns) != (entry.mode, entry.mtime_ns):
                    archives.stamp(source, entry)

    def collect(
        self, patterns: Sequence[str], results: Path, limit_bytes: int | None
    ) -> tuple[list[Entry], list[str]]:
        """Pack what the task wrote. Large files are moved, so `reset` comes before any other use."""
        self.left_behind = False
        written, notes = self._written([_parse_glob(pattern) for pattern in patterns])
        chosen = _within_limit(written, limit_bytes, notes)
        self.left_behind |= len(chosen) < len(written)
        if not chosen:
            return [], notes
        results.mkdir(mode=0o700, parents=True, exist_ok=True)
        packer = archives.Packer(results, consume=True)
        for entry in sorted(chosen, key=lambda entry: entry.path):
            source = f"{self.path}/{entry.path}"
            if stat.S_ISREG(entry.mode) and not entry.mode & stat.S_IRUSR:
                os.chmod(source, 0o600)
            packer.add(entry, source)
        return packer.finish(), notes

    def remove(self) -> None:
        """Delete the copy, whatever modes a task left in it."""
        self._pristine = {}
        if self._is_there():
            self._remove_changes()
            self.path.rmdir()
        else:
            self.path.unlink(missing_ok=True)

    def _is_there(self) -> bool:
        return not self.path.is_symlink() and self.path.is_dir()

    def _remove_changes(self) -> set[str]:
        kept, emptied = set(), []
        for path, source, status in self._scan():
            if self._pristine.get(path) == _signature(status):
                kept.add(path)
            elif stat.S_ISDIR(status.st_mode):
                emptied.append(source)
            else:
                os.unlink(source)
        for source in reversed(emptied):
            os.rmdir(source)
        return kept

    def _written(self, globs: list[list[str]]) -> tuple[list[Entry], list[str]]:
        written: list[Entry] = []
        notes, unfit, unfit_count = [], list[str](), 0
        for path, source, status in self._scan(_NEVER_COLLECTED) if self._is_there() else ():
            if self._pristine.get(path) == _signature(status):
                continue
            if globs and not any(_matches(glob, path.split("/")) for glob in globs):
                continue
            top = os.path.realpath(self.path) if stat.S_ISLNK(status.st_mode) else ""
            entry = archives.describe(path, source, status, top)
            if isinstance(entry, str):
                unfit, unfit_count = [*unfit, f"{shown(path)} ({entry})"][:4], unfit_count + 1
            elif len(written) < MAX_FILES:
                written.append(entry)
            else:
                notes.append(f"only the first {MAX_FILES:,} files were collected; --collect GLOB picks which")
                self.left_behind = True
                break
        if unfit:
            notes.append(f"not collected: {listed(unfit, unfit_count)}")
        return written, notes

    def _scan(self, skipped: Sequence[str] = ()) -> Iterator[tuple[str, str, os.stat_result]]:
        """Everything here, parents first. Directories are opened up on the way."""
        pending = [("", str(self.path), os.lstat(self.path).st_mode)]
        while pending:
            prefix, directory, mode = pending.pop()
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(directory, stat.S_IMODE(mode) | stat.S_IRWXU)
            with os.scandir(directory) as items:
                for item in items:
                    if item.name not in skipped:
                        status = item.stat(follow_symlinks=False)
                        yield prefix + item.name, item.path, status
                        if stat.S_ISDIR(status.st_mode):
                            pending.append((f"{prefix}{item.name}/", item.path, status.st_mode))


def _signature(status: os.stat_result) -> _Signature:
    if stat.S_ISDIR(status.st_mode):
        return _DIRECTORY
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _within_limit(entries: list[Entry], limit_bytes: int | None, notes: list[str]) -> list[Entry]:
    """The smallest first, so that one huge file does not cost all the others."""
    chosen, over, total_bytes = [], [], 0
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
        largest = [f"{shown(entry.path)} ({format_size(entry.size_bytes)})" for entry in over[:-5:-1]]
        notes.append(f"not collected, being over the limit of {limit}: {listed(largest, len(over))}")
    return chosen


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

"""A slot's own copy of a snapshot: made pristine before each task, and searched for results after it.

A file is taken to be untouched while its inode, mode, size and both times are as `reset` left them.
Nothing here follows a link, since a task may have put one anywhere.
"""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rota.model.files import REMOVED, Entry, Snapshot, overlay, parents
from rota.model.limits import MAX_BLOB_BYTES
from rota.model.text import listed, shown
from rota.model.units import format_size
from rota.runner.left_out import LeftOut
from rota.wire import archives
from rota.wire.archives import MAX_FILES, MODULES

_NEVER_COLLECTED = ("__pycache__", MODULES)
_Signature = tuple[int, ...]
_DIRECTORY: _Signature = ()  # what is in one is judged file by file


class Packed(NamedTuple):
    entries: list[Entry]
    notes: list[str]
    left_behind: bool = False  # some files met a limit


class Workdir:
    def __init__(self, path: Path, snapshot: Snapshot, blobs: Path, original: str | None = None) -> None:
        """`original` is the submit directory, if this node has it."""
        self.path, self.snapshot = path, snapshot
        self._blobs = blobs
        self._entries: dict[str, Entry] = {}  # what the last task started with
        self._pristine: dict[str, _Signature] = {}
        self._left_out = LeftOut(path, original)

    @cached_property
    def _manifest(self) -> list[Entry]:
        return archives.decode_manifest((self._blobs / self.snapshot.manifest).read_bytes())

    def reset(self, carried: Sequence[Entry] = ()) -> None:
        """`carried` is what the task's earlier attempts wrote."""
        entries = self._manifest
        if carried:
            entries = overlay(entries, (entry for entry in carried if not archives.flaw(entry)))
        wanted = {entry.path: entry for entry in self._left_out.to_unpack(entries)}
        for path, entry in self._entries.items():
            if (new := wanted.get(path)) != entry and not (new and new.is_directory and entry.is_directory):
                self._pristine.pop(path, None)
        if not self._is_there():
            self.path.unlink(missing_ok=True)
            self.path.mkdir(mode=0o700, parents=True)
        links = self._left_out.links(entries, wanted)
        self._pristine = {
            path: seen for path, seen in self._pristine.items() if path in wanted or path in links
        }
        kept, self._entries = self._remove_changes(), wanted
        archives.unpack((wanted[path] for path in wanted if path not in kept), self._blobs, self.path)
        for path in links - kept:
            self._left_out.link(path)
        self._left_out.watch(links, [path for path, entry in wanted.items() if entry.is_left_out])
        for path in (wanted.keys() | links) - kept:
            self._pristine[path] = _signature(os.lstat(f"{self.path}/{path}"))
        for entry in reversed(wanted.values()):  # children first, as a parent's mode may shut us out
            if entry.is_directory:
                status = os.lstat(source := f"{self.path}/{entry.path}")
                if (status.st_mode, status.st_mtime_ns) != (entry.mode, entry.mtime_ns):
                    archives.stamp(source, entry)

    def collect(
        self, chosen: Callable[[str], bool], results: Path, limit_bytes: int | None, *, removals: bool
    ) -> Packed:
        """Pack what the task wrote. Large files are moved, so `reset` comes before the next task."""
        written, notes, is_cut = self._written(chosen)
        within = within_limit(written, limit_bytes, notes)
        # If any file stays behind, it may be the new name of one that is gone.
        replaced, gone = self._gone() if removals and not notes and self._is_there() else ([], [])
        emptied = self._left_out.emptied() if removals else []
        entries = []
        if within:
            results.mkdir(mode=0o700, parents=True, exist_ok=True)
            packer = archives.Packer(results, large="move")
            for entry in sorted(within, key=lambda entry: entry.path):
                source = f"{self.path}/{entry.path}"
                if stat.S_ISREG(entry.mode) and not entry.mode & stat.S_IRUSR:
                    os.chmod(source, 0o600)
                packer.add(entry, source)
            entries = packer.finish()
        entries = list(map(self._with_former, (*replaced, *emptied, *entries, *gone)))
        return Packed(entries, notes, is_cut or len(within) < len(written))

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

    def _with_former(self, entry: Entry) -> Entry:
        former = self._entries.get(entry.path)
        return replace(entry, was=former.stamp) if former and not former.is_directory else entry

    def _gone(self) -> tuple[list[Entry], list[Entry]]:
        """Children first: what is in the way of a file of another kind, and the rest, which can go last."""
        present = {path: stat.S_ISDIR(status.st_mode) for path, _, status in self._scan(_NEVER_COLLECTED)}
        replaced, gone = list[Entry](), list[Entry]()
        for path, entry in reversed(self._entries.items()):
            if present.get(path) != entry.is_directory and set(_NEVER_COLLECTED).isdisjoint(path.split("/")):
                is_in_the_way = path in present or any(present.get(at) is False for at in parents(path))
                (replaced if is_in_the_way else gone).append(Entry(path, REMOVED))
        return replaced, gone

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

    def _written(self, chosen: Callable[[str], bool]) -> tuple[list[Entry], list[str], bool]:
        """With notes, and whether there were too many."""
        written: list[Entry] = []
        is_cut = False
        notes, unfit, unfit_count = [], list[str](), 0
        for path, source, status in self._scan(_NEVER_COLLECTED) if self._is_there() else ():
            if self._pristine.get(path) == _signature(status) or not chosen(path):
                continue
            top = os.path.realpath(self.path) if stat.S_ISLNK(status.st_mode) else ""
            entry = archives.describe(path, source, status, top)
            if isinstance(entry, str):
                entry = self._left_out.explain_copy(source) or entry
                unfit, unfit_count = [*unfit, f"{shown(path)} ({entry})"][:4], unfit_count + 1
            elif len(written) < MAX_FILES:
                written.append(entry)
            else:
                notes.append(f"only the first {MAX_FILES:,} files were collected; --collect GLOB picks which")
                is_cut = True
                break
        if unfit:
            notes.append(f"not collected: {listed(unfit, unfit_count)}")
        return written, notes, is_cut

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


def within_limit(entries: list[Entry], limit_bytes: int | None, notes: list[str]) -> list[Entry]:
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

"""A slot's own copy of a snapshot: made pristine before each task, and searched for results after it.

A file is taken to be untouched while its inode, mode, size and both times are as rota last saw them.
A worker's copy is live: it is never reset, `collect` gives what is new since the last time, and `update` brings news.
Nothing here follows a link, since a task may have put one anywhere.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rota.host.files import archives, exclusions
from rota.host.files.archives import MAX_FILES, MODULES
from rota.host.files.file_versions import (
    DIRECTORY,
    Signature,
    Versions,
    WriteMode,
    is_replaced,
    lasting_signature,
    signature,
)
from rota.model.files.snapshots import LEFT_OUT, REMOVED, Edit, Entry, Snapshot, overlay, parents
from rota.model.text import listed, shown
from rota.runner.files.left_out import LeftOut
from rota.runner.files.selection import within_limit
from rota.runner.removal import remove_tree

NEVER_COLLECTED = ("__pycache__", MODULES)
_MOST_NAMED = 4
_Found = dict[str, os.stat_result]


class Packed(NamedTuple):
    entries: list[Entry]
    notes: list[str]
    left_behind: bool = False  # some files met a limit


class Workdir:
    def __init__(
        self,
        path: Path,
        snapshot: Snapshot,
        blobs: Path,
        original: str | None = None,
        *,
        is_live: bool = False,
        brought: Mapping[str, str] | None = None,
    ) -> None:
        """`original` is the submit directory, if this node has it."""
        self.path = path
        self.snapshot = snapshot
        self._blobs = blobs
        self._is_live = is_live
        self._entries: dict[str, Entry] = {}  # what the last task started with
        self._pristine: dict[str, Signature] = {}
        self._databases: set[str] = set()  # that calls had open in WAL mode at the last search
        self._left_out = LeftOut(path, original, brought or {})
        self._versions = Versions(blobs, is_live=is_live)

    @cached_property
    def _manifest(self) -> list[Entry]:
        return archives.decode_manifest((self._blobs / self.snapshot.manifest).read_bytes())

    def reset(self, carried: Sequence[Entry] = (), spare: Collection[str] = ()) -> None:
        """`carried` is what the task's earlier attempts wrote. `spare` blobs may be moved here, and so used up."""
        entries = self._manifest
        if carried:
            entries = overlay(entries, (entry for entry in carried if not archives.flaw(entry)))
        wanted = {entry.path: entry for entry in self._left_out.to_unpack(entries)}
        for path, entry in self._entries.items():
            new = wanted.get(path)
            stays_a_directory = new and new.is_directory and entry.is_directory
            if new != entry and not stays_a_directory:
                self._pristine.pop(path, None)
        if not self._is_there():
            self.path.unlink(missing_ok=True)
            self.path.mkdir(mode=0o700, parents=True)
        links = self._left_out.links(entries, wanted)
        self._pristine = {
            path: seen for path, seen in self._pristine.items() if path in wanted or path in links
        }
        kept = self._remove_changes()
        self._entries = wanted
        movable = archives.whole_files(wanted.values()).intersection(spare) if spare else set()
        self._versions.moved |= movable
        archives.unpack(
            (wanted[path] for path in wanted if path not in kept), self._blobs, self.path, movable
        )
        for path in links - kept:
            self._left_out.link(path)
        self._left_out.watch(links, [path for path, entry in wanted.items() if entry.is_left_out])
        for path in (wanted.keys() | links) - kept:
            self._pristine[path] = signature(os.lstat(f"{self.path}/{path}"))
        for entry in reversed(wanted.values()):  # children first, as a parent's mode may shut us out
            if entry.is_directory:
                source = f"{self.path}/{entry.path}"
                status = os.lstat(source)
                if (status.st_mode, status.st_mtime_ns) != (entry.mode, entry.mtime_ns):
                    archives.stamp(source, entry)

    def collect(
        self,
        chosen: Callable[[str], bool],
        results: Path,
        limit_bytes: int | None,
        *,
        removals: bool,
        write_mode: Callable[[str], WriteMode] = lambda path: WriteMode.UNKNOWN,
        await_space: Callable[[int], None] | None = None,
    ) -> Packed:
        """Pack what the task wrote. Unless the copy is live, large files are moved, so `reset` comes next."""
        seen_at_ns = time.time_ns()
        is_there = self._is_there()
        present = {path: status for path, _, status in self._scan(NEVER_COLLECTED)} if is_there else {}
        changed = self._changed(present, chosen)
        written, notes, is_cut = self._describe(changed)
        fresh = [entry for entry in written if not self._looks_as_sent(entry)]
        over = set(fresh).difference(within_limit(fresh, limit_bytes, notes))
        within = [entry for entry in written if entry not in over]
        replaced, gone = self._gone(present) if removals and is_there else ([], [])
        emptied = self._left_out.emptied() if removals else []
        if await_space and within:
            await_space(self._bytes_to_pack(within, results))
        entries, unsettled = self._pack(within, changed, results, write_mode)
        # Any file that stays behind, for now or for good, may be the new name of one that is gone.
        if unsettled:
            gone = []
        reported = [*emptied, *entries] if notes else [*replaced, *emptied, *entries, *gone]
        reported = list(map(self._with_former, reported))
        if self._is_live:
            for entry in (*replaced, *gone):
                self._forget(entry.path)
            self._entries.update((entry.path, entry) for entry in entries)
            self._pristine.update((path, signature(changed[path])) for path in changed.keys() - unsettled)
            for path in {entry.path for entry in within} - unsettled:
                self._pristine[path] = lasting_signature(changed[path], seen_at_ns)
        return Packed(reported, notes, is_cut or bool(over))

    @property
    def entries(self) -> dict[str, Entry]:
        return self._entries

    @property
    def pristine(self) -> dict[str, Signature]:
        return self._pristine

    def version(self, path: str) -> Entry | None:
        return self._entries.get(path)

    def is_open_database(self, path: str) -> bool:
        """By a call: the snapshot may have the files of one that was open in the submit directory."""
        is_known = exclusions.database_of(path) in self._databases
        return is_known and exclusions.is_open_database(f"{self.path}/{path}")

    def update(self, entry: Entry, *, in_place: bool) -> None:
        """Make the copy as the submit directory now is, under this name. `in_place` is for a file that may be open."""
        path = entry.path
        target = f"{self.path}/{entry.path}"
        if entry.mode == REMOVED:
            self._delete(path)
            return
        if self._left_out.leads_to_original(path):
            # A call that replaces the link has seen this version.
            if entry.is_file and path in self._pristine:
                self._entries[path] = entry
            return
        for parent in reversed(list(parents(path))):
            self._make_directory(Entry(parent, stat.S_IFDIR | 0o755))
        if entry.is_directory:
            self._make_directory(entry)
            return
        if in_place and entry.is_file and archives.is_regular(target):
            os.chmod(target, 0o600)
            with archives.overwriting(target, entry.size_bytes) as descriptor:
                archives.fill(descriptor, entry, self._blobs)
        else:
            self._clear(path)
            if entry.mode == LEFT_OUT:
                self._left_out.stand_in(path)
            else:
                archives.unpack([entry], self._blobs, self.path)
        self._entries[path] = entry
        self._pristine[path] = signature(os.lstat(target))

    def remove(self) -> None:
        """Delete the copy, whatever modes a task left in it."""
        self._pristine = {}
        if self._is_there():
            self._remove_changes()
            self.path.rmdir()
        else:
            self.path.unlink(missing_ok=True)

    def _bytes_to_pack(self, entries: list[Entry], results: Path) -> int:
        """On the same disk, large files need no copy."""
        is_same_disk = self.path.stat().st_dev == results.parent.stat().st_dev
        sizes = (entry.size_bytes for entry in entries)
        return sum(size for size in sizes if not is_same_disk or size < archives.LARGE_BYTES)

    def _is_there(self) -> bool:
        return not self.path.is_symlink() and self.path.is_dir()

    def _changed(self, present: _Found, chosen: Callable[[str], bool]) -> _Found:
        paths = [path for path, status in present.items() if self._pristine.get(path) != signature(status)]
        indexes = {
            path for path in paths if self._is_live and exclusions.is_database_index(f"{self.path}/{path}")
        }
        self._databases = set(map(exclusions.database_of, indexes))
        return {path: present[path] for path in paths if path not in indexes and chosen(path)}

    def _looks_as_sent(self, entry: Entry) -> bool:
        former = self._entries.get(entry.path)
        return bool(self._is_live and former and former.stamp == entry.stamp)

    def _with_former(self, entry: Entry) -> Entry:
        former = self._entries.get(entry.path)
        return replace(entry, was=former.stamp) if former and not former.is_directory else entry

    def _pack(
        self, found: list[Entry], statuses: _Found, results: Path, write_mode: Callable[[str], WriteMode]
    ) -> tuple[list[Entry], set[str]]:
        """With the paths of those that changed meanwhile."""
        if not found:
            return [], set()
        results.mkdir(mode=0o700, parents=True, exist_ok=True)
        packer = archives.Packer(results, large="copy" if self._is_live else "move")
        unsettled = set()
        for entry in sorted(found, key=lambda entry: entry.path):
            source = f"{self.path}/{entry.path}"
            if entry.is_file and not entry.mode & stat.S_IRUSR:
                os.chmod(source, 0o600)
            former = self._entries.get(entry.path)
            how = write_mode(entry.path)
            is_new = is_replaced(self._pristine.get(entry.path), statuses[entry.path])
            if former and is_new and not how.is_rewrite:
                how = WriteMode.REWRITING
            if self._is_live and entry.is_file:
                entry = replace(entry, edit=_edit(how, is_new=is_new))
            if not self.snapshot.taken_at:  # it is from a client that knows only whole files
                former = None
                how = WriteMode.UNKNOWN
            if not self._versions.add(packer, entry, source, former, how):
                unsettled.add(entry.path)
        return self._versions.finish(packer), unsettled

    def _gone(self, present: _Found) -> tuple[list[Entry], list[Entry]]:
        """Children first: what is in the way of a file of another kind, and the rest, which can go last."""
        is_directory = {path: stat.S_ISDIR(status.st_mode) for path, status in present.items()}
        missing = (
            path for path, entry in self._entries.items() if is_directory.get(path) != entry.is_directory
        )
        replaced = list[Entry]()
        gone = list[Entry]()
        for path in sorted(missing, reverse=True):
            if set(NEVER_COLLECTED).isdisjoint(path.split("/")):
                is_in_the_way = path in present or any(is_directory.get(at) is False for at in parents(path))
                group = replaced if is_in_the_way else gone
                group.append(Entry(path, REMOVED))
        return replaced, gone

    def _forget(self, path: str) -> None:
        self._entries.pop(path, None)
        self._pristine.pop(path, None)

    def _delete(self, path: str) -> None:
        """A directory stays if the worker has other things in it."""
        target = f"{self.path}/{path}"
        if any(os.path.islink(f"{self.path}/{parent}") for parent in parents(path)):
            return
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(target).st_mode):
                os.rmdir(target)
            else:
                os.unlink(target)
        if not os.path.lexists(target):
            self._forget(path)
            self._left_out.forget(path)

    def _clear(self, path: str) -> None:
        target = Path(self.path, path)
        if target.is_dir() and not target.is_symlink():
            remove_tree(target)
            for inner in [inner for inner in self._entries if inner.startswith(f"{path}/")]:
                self._forget(inner)
        else:
            target.unlink(missing_ok=True)

    def _make_directory(self, entry: Entry) -> None:
        target = Path(self.path, entry.path)
        if target.is_symlink() or not target.is_dir():
            self._clear(entry.path)
            target.mkdir(entry.mode & 0o777 | 0o700)
            self._entries[entry.path] = entry
            self._pristine[entry.path] = DIRECTORY

    def _remove_changes(self) -> set[str]:
        kept = set()
        emptied = []
        for path, source, status in self._scan():
            if self._pristine.get(path) == signature(status):
                kept.add(path)
            elif stat.S_ISDIR(status.st_mode):
                emptied.append(source)
            else:
                os.unlink(source)
        for source in reversed(emptied):
            os.rmdir(source)
        return kept

    def _describe(self, changed: _Found) -> tuple[list[Entry], list[str], bool]:
        """With notes, and whether there were too many."""
        written: list[Entry] = []
        is_cut = False
        notes = []
        unfit = list[str]()
        unfit_count = 0
        for path, status in changed.items():
            source = f"{self.path}/{path}"
            top = os.path.realpath(self.path) if stat.S_ISLNK(status.st_mode) else ""
            entry = archives.describe(path, source, status, top)
            if isinstance(entry, str):
                entry = self._left_out.explain_copy(source) or entry
                unfit_count += 1
                if len(unfit) < _MOST_NAMED:
                    unfit.append(f"{shown(path)} ({entry})")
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
            for item, status in _listing(directory, mode):
                if item.name not in skipped:
                    yield prefix + item.name, item.path, status
                    if stat.S_ISDIR(status.st_mode):
                        pending.append((f"{prefix}{item.name}/", item.path, status.st_mode))


def _edit(write_mode: WriteMode, *, is_new: bool) -> Edit:
    if write_mode is not WriteMode.UNKNOWN and not write_mode.is_rewrite:
        return Edit.PARTIAL
    return Edit.NONE if is_new else Edit.IN_PLACE


def _listing(directory: str, mode: int) -> list[tuple[os.DirEntry[str], os.stat_result]]:
    """A call may be at work here, so anything can vanish."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(directory, stat.S_IMODE(mode) | stat.S_IRWXU)
        with os.scandir(directory) as items:
            for item in items:
                try:
                    found.append((item, item.stat(follow_symlinks=False)))
                except FileNotFoundError:
                    continue
    return found

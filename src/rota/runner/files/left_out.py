"""What stands, in a copy, for the things that its snapshot left out.

A node that has the submit directory links them in. Any other has empty directories for results, and lacks the rest.
So `rm -rf runs; mkdir runs` in a copy does not reach the real files, and must be noticed.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from rota.model.files.snapshots import EMPTIED, FOR_RESULTS, LEFT_OUT, PARTIAL, REMOVED, Entry, parents
from rota.model.text import shown

_MOST_WATCHED = 100  # each takes a descriptor
_NOT_SENT = "/rota could not send this file"


class LeftOut:
    def __init__(self, copy: Path, original: str | None, brought: Mapping[str, str]) -> None:
        """`original` is the submit directory, if this node has it. `brought` is where it has some of that anyway."""
        self._brought = brought
        self._copy = copy
        self._original = original
        self._links: set[str] = set()
        self._held: dict[str, int] = {}  # open, so that a new directory cannot get the inode of the old

    def to_unpack(self, entries: list[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if entry.mode != LEFT_OUT:
                yield entry
            elif entry.link == FOR_RESULTS and self._original is None:
                yield replace(entry, mode=stat.S_IFDIR | 0o755, link=PARTIAL)

    def links(self, entries: list[Entry], unpacked: dict[str, Entry]) -> set[str]:
        """What is still there. Where the copy has such a directory, what it lacks."""
        links = {entry.path for entry in entries if entry.path in self._brought} - unpacked.keys()
        if self._original is None:
            return links
        pending = [entry.path for entry in entries if entry.is_left_out]
        while pending:
            path = pending.pop()
            source = f"{self._original}/{path}"
            parent = path.rpartition("/")[0]
            has_parent = not parent or (parent in unpacked and unpacked[parent].is_directory)
            if path not in unpacked:
                if has_parent and os.path.lexists(source):
                    links.add(path)
            elif unpacked[path].is_directory:
                with contextlib.suppress(OSError):
                    pending += (f"{path}/{name}" for name in os.listdir(source))
        return links

    def link(self, path: str) -> None:
        os.symlink(self._brought.get(path) or f"{self._original}/{path}", self._copy / path)

    def stand_in(self, path: str) -> None:
        """Where there is nothing to link to, the link leads nowhere. A missing file could pass for none."""
        if self._original is None:
            os.symlink(_NOT_SENT + "/" + os.path.basename(path), self._copy / path)
        else:
            self.link(path)
            self._links.add(path)

    def leads_to_original(self, path: str) -> bool:
        return any(at in self._links and os.path.islink(self._copy / at) for at in (path, *parents(path)))

    def forget(self, path: str) -> None:
        self._links.discard(path)
        if path in self._held:
            os.close(self._held.pop(path))

    def watch(self, links: set[str], directories: Iterable[str]) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
        self._links = links
        for path in sorted(directories, key=lambda path: path.count("/"))[:_MOST_WATCHED]:
            self._held[path] = os.open(self._copy / path, os.O_PATH | os.O_NOFOLLOW)

    def emptied(self) -> list[Entry]:
        """Those in whose place the task has made a new directory. Each is given once."""
        found = []
        for path in sorted({*self._links, *self._held}):
            with contextlib.suppress(OSError):
                status = os.lstat(self._copy / path)
                held = self._held.get(path)
                is_new = held is None or not os.path.samestat(status, os.fstat(held))
                if is_new and stat.S_ISDIR(status.st_mode):
                    found.append(Entry(path, REMOVED, link=EMPTIED))
                    self.forget(path)
        return found

    def explain_copy(self, source: str) -> str | None:
        """If the task has made this from one of the links."""
        if not os.path.islink(source):
            return None
        path = os.readlink(source).removeprefix(f"{self._original}/")
        if path not in self._links:
            return None
        return f"only a link to the real {shown(path)}, so changes in it were made there; `cp -rL` copies"

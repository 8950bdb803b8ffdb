"""What a snapshot leaves out and why: notes for the user, and entries by which a node links those paths in."""

import contextlib
import heapq
import os
from collections.abc import Container

from rota.host.files.archives import (
    MODULES,
    is_utf8,
)
from rota.host.files.exclusions import RESULT_DIRECTORY
from rota.model.files.snapshots import FOR_RESULTS, LEFT_OUT, Entry
from rota.model.text import listed, shown


class Omissions:
    """Paths in the snapshot. That of an ignored or secret directory ends with a slash."""

    def __init__(self) -> None:
        self.ignored: list[str] = []
        self.secret: list[str] = []
        self.large: list[str] = []
        self.unfit: dict[str, str] = {}  # with the reason
        self.unmentioned: list[str] = []  # nobody needs telling

    def hush_environment(self, directory: str) -> None:
        """Tasks get that Python environment in another way, and with it what installing has recorded."""
        for path in [
            path for path in self.ignored if path.rstrip("/") == directory or path.endswith(".egg-info/")
        ]:
            self.ignored.remove(path)
            self.unmentioned.append(path)

    def entries(self, top: str, found: Container[str]) -> list[Entry]:
        """For those that are missing from a directory which the snapshot has."""
        entries = {}
        for named in (*self.ignored, *self.unfit, *self.unmentioned, *self.secret, *self.large):
            path = named.rstrip("/")
            parent = os.path.dirname(path)
            is_here = path != "." and not path.startswith(("/", f"{MODULES}/")) and is_utf8(path)
            if is_here and path not in found and (not parent or parent in found):
                entries[path] = _stand_in(top, path)
        return list(entries.values())

    def notes(self) -> list[str]:
        notes = [
            f"{why}, so only on nodes that have the directory: {_first(paths)} (--send PATH takes one along)"
            for why, paths in {"ignored": self.ignored, "may hold secrets": self.secret}.items()
            if paths
        ]
        if self.large:
            notes.append(f"too large for the snapshot, so used in place: {_first(self.large)}")
        if self.unfit:
            reasons = [f"{shown(path)} ({why})" for path, why in heapq.nsmallest(4, self.unfit.items())]
            follow = "; --send PATH follows a link" if "link leads outside" in self.unfit.values() else ""
            notes.append(f"left out of the snapshot: {listed(reasons, len(self.unfit))}{follow}")
        return notes


def _stand_in(top: str, path: str) -> Entry:
    source = os.path.join(top, path)
    with contextlib.suppress(OSError), os.scandir(source) as items:
        if RESULT_DIRECTORY.fullmatch(os.path.basename(path)) or not any(items):
            return Entry(path, LEFT_OUT, os.stat(source).st_mtime_ns, link=FOR_RESULTS)
    return Entry(path, LEFT_OUT)


def _first(paths: list[str]) -> str:
    shallowest = heapq.nsmallest(4, paths, key=lambda path: (path.count("/", 0, -1), path))
    return listed([shown(path) for path in shallowest], len(paths))

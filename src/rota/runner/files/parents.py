"""The directories above a copy of a snapshot, which a task reaches through `..`.

They have the names of the real ones. On a node that has those, their other contents are linked in.
Anything else that a task puts there would be lost with the slot, so it is looked for.
"""

import contextlib
import os
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rota.runner.removal import remove_tree

STRAYS = "rota-outside"  # in the copy, where what was written above it goes back from
_LEVELS = 3
_MOST_LINKS = 2_000  # in one directory


class _Level(NamedTuple):
    path: Path
    real: Path | None  # the directory that it stands for, if this node has that
    next_name: str  # of the one below it, on the way to the copy


class Parents:
    def __init__(self, top: Path, original: str, *, is_here: bool) -> None:
        names = Path(original).parts[1:][-_LEVELS:] or ("root",)
        self.copy = top.joinpath(*names)
        above = zip(self.copy.parents, Path(original).parents, reversed(names), strict=False)
        self._levels = [_Level(path, real if is_here else None, name) for path, real, name in above]
        self._known: dict[Path, set[str]] = {}

    def reset(self) -> None:
        for stray in self._strays():
            if stray.is_dir() and not stray.is_symlink():
                remove_tree(stray)
            else:
                stray.unlink()
        self.copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for level in self._levels:
            if level.path not in self._known:
                linked = _link_in(level.real, level.path, level.next_name) if level.real else []
                self._known[level.path] = {level.next_name, *linked}

    def rescue(self) -> list[str]:
        """Move what the task has written here into the copy. Gives the paths that it used."""
        used = []
        for stray in self._strays():
            if stray.name == "__pycache__" or _has_only_directories(stray):
                continue
            used.append(os.path.relpath(stray, self.copy))
            (self.copy / STRAYS).mkdir(exist_ok=True)
            stray.replace(self.copy / STRAYS / stray.name)
        return used

    def _strays(self) -> list[Path]:
        found = []
        for path, known in self._known.items():
            with contextlib.suppress(FileNotFoundError), os.scandir(path) as items:
                # A link that a rename has replaced counts too.
                found += [Path(item) for item in items if item.name not in known or not self._is_ours(item)]
        return found

    def _is_ours(self, item: os.DirEntry[str]) -> bool:
        return item.is_symlink() or self.copy.is_relative_to(item.path)


def _has_only_directories(path: Path) -> bool:
    return path.is_dir() and not any(files for _, _, files in os.walk(path))


def _link_in(real: Path, path: Path, left_out: str) -> list[str]:
    try:
        with os.scandir(real) as items:
            names = [item.name for item in islice(items, _MOST_LINKS) if item.name != left_out]
    except OSError:  # it may be one that can be entered and not listed
        return []
    for name in names:
        (path / name).symlink_to(real / name)
    return names

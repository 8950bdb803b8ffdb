"""What a snapshot leaves out: whatever .gitignore and .rotaignore say, and what tools can make again."""

import contextlib
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

VERSION_CONTROL = frozenset({".git", ".hg", ".svn"})
# Nobody misses these, so they are not worth a note.
CLUTTER = VERSION_CONTROL | {
    "__pycache__",
    ".hypothesis",
    ".import_linter_cache",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".nox",
    ".pytest_cache",
    ".Rproj.user",
    ".ruff_cache",
    ".tox",
}
_RULE_FILES = (".gitignore", ".rotaignore")  # the later one wins
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Rules:
    """The rules in force in one directory. Paths are those in the snapshot."""

    def __init__(self, levels: tuple[tuple[str, "GitIgnoreSpec"], ...] = ()) -> None:
        self._levels = levels  # the deepest first, as it has the last word

    def entering(self, source: str, prefix: str) -> "Rules":
        lines: list[str] = []
        for path in (os.path.join(source, name) for name in _RULE_FILES):
            if os.path.isfile(path):
                with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                    lines += file.read().splitlines()
        return Rules(((prefix, _compile(lines)), *self._levels)) if lines else self

    def ignore(self, path: str, source: str, is_directory: bool) -> bool:
        if is_directory and _is_installed(source):
            return True
        for prefix, spec in self._levels:
            verdict = spec.check_file(path.removeprefix(prefix) + "/" * is_directory).include
            if verdict is not None:
                return verdict
        return False


def _is_installed(directory: str) -> bool:
    return os.path.basename(directory) == "node_modules" or any(
        os.path.lexists(os.path.join(directory, mark)) for mark in _ENVIRONMENT_MARKS
    )


def _compile(lines: list[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # slow to import, and many submits take no snapshot

    sound = []
    for line in lines:
        # To git, `a/**` is what is in a, so `!a/b` can follow. To pathspec it is a itself too.
        line = line + "/*" if line.endswith("/**") else line
        with contextlib.suppress(ValueError, re.error):  # git too passes over a broken pattern
            GitIgnoreSpec.from_lines([line])
            sound.append(line)
    return GitIgnoreSpec.from_lines(sound)

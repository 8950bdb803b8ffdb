"""What a snapshot leaves out: whatever .gitignore and .rotaignore say, and what tools can make again."""

import contextlib
import functools
import os
import re
from typing import TYPE_CHECKING, NamedTuple

from rota.host.files.exclusions import is_installed

if TYPE_CHECKING:
    from pathspec import Pattern

_RULE_FILES = (".gitignore", ".rotaignore")  # the later one wins


class _Rule(NamedTuple):
    """pathspec lets `!out/` match what is in out too, which git does not, so each rule gets a depth."""

    pattern: "Pattern"
    depth: int | None  # of the paths that it can match; 0 for a bare name, None with `**`


class Rules:
    """The rules in force in one directory. Paths are those in the snapshot."""

    def __init__(
        self, levels: tuple[tuple[str, list[_Rule]], ...] = (), files: tuple[str, ...] = _RULE_FILES
    ) -> None:
        self._files = files
        self._levels = levels  # the deepest first, as it has the last word

    def entering(self, source: str, prefix: str) -> "Rules":
        lines: list[str] = []
        for path in (os.path.join(source, name) for name in self._files):
            if os.path.isfile(path):
                with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                    lines += file.read().splitlines()
        return Rules(((prefix, _compile(tuple(lines))), *self._levels), self._files) if lines else self

    def ignore(self, path: str, source: str, is_directory: bool) -> bool:
        if is_directory and is_installed(source):
            return True
        slash = "/" if is_directory else ""
        name = os.path.basename(path) + slash
        for prefix, rules in self._levels:
            relative = path.removeprefix(prefix)
            depths = (0, None, relative.count("/") + 1)
            for pattern, depth in reversed(rules):
                if depth in depths and pattern.match_file(name if depth == 0 else relative + slash):
                    return bool(pattern.include)
        return False


@functools.lru_cache(100)
def _compile(lines: tuple[str, ...]) -> list[_Rule]:
    from pathspec import GitIgnoreSpec  # slow to import, and many submits take no snapshot

    rules: list[_Rule] = []
    for line in lines:
        # To git, `a/**` is what is in a, so `!a/b` can follow. To pathspec it is a itself too.
        line = line + "/*" if line.endswith("/**") else line
        glob = line.removeprefix("!").rstrip().removesuffix("/")
        depth = None if "**" in glob else glob.removeprefix("/").count("/") + 1
        if "/" not in glob.removeprefix("**/"):
            depth = 0
        with contextlib.suppress(ValueError, re.error):  # git too passes over a broken pattern
            patterns = GitIgnoreSpec.from_lines([line]).patterns
            rules += (_Rule(pattern, depth) for pattern in patterns if pattern.include is not None)
    return rules

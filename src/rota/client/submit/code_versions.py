"""Noting which code a job is submitted with: the git commit, and the files that its command will read as it starts.

Those are the programs that the command names, and in turn the programs and Python modules that these name. A path that
is put together at run time is not found.
"""

import hashlib
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence

from rota.client.submit import git_status
from rota.model.files.code_versions import MAX_CODE_FILE_BYTES, MAX_CODE_FILES, CodeFile, CodeVersion

_SUFFIXES = (
    ".py",
    ".sh",
    ".bash",
    ".R",
    ".r",
    ".Rmd",
    ".jl",
    ".pl",
    ".m",
    ".js",
    ".rb",
    ".lua",
    ".do",
    ".smk",
    ".nf",
)
_WORD = re.compile(r"[\w./+-]{1,500}")
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]{0,2000}|[\w., \t]+)", re.MULTILINE
)
_MODULE = re.compile(r"\s-m\s+([\w.]+)")
_MOST_LOOKS = 5_000


def of(directory: str, words: Sequence[str], script: tuple[str | None, bytes] | None) -> CodeVersion:
    """`script` is the path and text of a script. It is itself copied, but what it names is not."""
    search = _Search(directory)
    search.follow_words(words)
    search.follow_text(" ".join(words), directory, is_python=False)
    if script:
        path, text = script
        beside = os.path.dirname(path) if path else directory
        search.follow_text(text[:MAX_CODE_FILE_BYTES].decode(errors="replace"), beside, is_python=True)
    files = tuple(search.files())
    status = git_status.of(directory)
    # What git does not track is mostly output, but a new program is part of the code.
    is_dirty = status.has_edits or any(path.endswith(_SUFFIXES) for path in status.untracked)
    return CodeVersion(status.commit, is_dirty, files)


class _Search:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._roots = [directory, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        self._seen: set[str] = set()
        self._waiting = deque[str]()

    def follow_words(self, words: Sequence[str]) -> None:
        for index, word in enumerate(words):
            if word.endswith(_SUFFIXES) or (index == 0 and "/" in word):
                self._add(self._directory, word)

    def follow_text(self, text: str, beside: str, *, is_python: bool) -> None:
        for word in dict.fromkeys(_WORD.findall(text)):
            if word.endswith(_SUFFIXES):
                self._add(self._directory, word)
                self._add(beside, word.lstrip("/"))  # as after $(dirname "$0")
            elif word.startswith("./") and not os.path.splitext(word)[1]:
                self._add(self._directory, word)
        for module in _MODULE.findall(text):
            self._add_module(beside, f"{module}.__main__")
        for package, names in _IMPORT.findall(text) if is_python else ():
            for name in re.findall(r"[\w.]+", names):
                self._add_module(beside, f"{(package.rstrip('.') and f'{package}.') or package}{name}")

    def files(self) -> Iterator[CodeFile]:
        count = 0
        while self._waiting and count < MAX_CODE_FILES:
            path = self._waiting.popleft()
            try:
                status = os.stat(path)
                is_program = path.endswith(_SUFFIXES) or status.st_mode & stat.S_IXUSR
                if not (stat.S_ISREG(status.st_mode) and is_program) or status.st_size > MAX_CODE_FILE_BYTES:
                    continue
                with open(path, "rb") as file:
                    data = file.read()
            except (OSError, ValueError):
                continue
            count += 1
            name = os.path.relpath(path, self._directory)
            yield CodeFile(name, len(data), status.st_ctime_ns, hashlib.sha256(data).hexdigest())
            if b"\0" not in data:
                if path.endswith(".py") and not os.path.exists(f"{os.path.dirname(path)}/__init__.py"):
                    self._roots = list(dict.fromkeys([*self._roots, os.path.dirname(path)]))
                self.follow_text(data.decode(errors="replace"), os.path.dirname(path), is_python=True)

    def _add_module(self, beside: str, module: str) -> None:
        """With each package above it. The last part may be no module, but a name in one."""
        name = module.lstrip(".")
        dots = len(module) - len(name)
        roots = [os.path.join(beside, *[os.pardir] * (dots - 1))] if dots else [beside, *self._roots]
        parts = name.split(".")
        for root in roots:
            for count in range(1, len(parts) + 1):
                self._add(root, "/".join(parts[:count]) + ".py")
                self._add(root, "/".join(parts[:count]) + "/__init__.py")

    def _add(self, directory: str, word: str) -> None:
        path = os.path.normpath(os.path.join(self._directory, directory, word))
        is_installed = path.startswith(("/usr/", "/bin/", "/sbin/")) or "/site-packages/" in path
        is_interpreter = re.search(r"/bin/python[^/]*$", path)
        if (
            path not in self._seen
            and len(self._seen) < _MOST_LOOKS
            and not is_installed
            and not is_interpreter
        ):
            self._seen.add(path)
            self._waiting.append(path)

"""Which Python environment a job brings to its SSH hosts, if any.

A job that names packages gets one that is built here, since its hosts may reach no index. Any other gets that of the
first Python which it would run here. A command is not run to find out: its words are looked up as a shell would, and
so are those of the scripts that it names.
"""

import os
import re
import shutil
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rota.client.notices import tell
from rota.errors import RefusedError
from rota.model.jobs.task_spec import Packages, Python

if TYPE_CHECKING:
    from rota.client.submit.drafts import Draft

_PYTHON = re.compile(r"python[\d.]*t?")
_WORD = re.compile(r"[\w./+~-]+")
_COMMENT = re.compile(r"(^|\s)#(?!!).*", re.MULTILINE)
_SCRIPT = re.compile(r".*\.(sh|bash|zsh|mk)|(GNUm|M|m)akefile")
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_READ_BYTES = 64 << 10
_MOST_WORDS = 5_000
_MOST_ROWS = 100


def environment_for(draft: "Draft") -> str:
    """Its directory. Empty if the hosts' own Python is to serve."""
    spec = draft.submission.spec
    env = spec.env | spec.env_overrides
    program = spec.program
    if spec.container or env.get("ROTA_HOST_PYTHON"):
        return ""
    if spec.packages:
        return _built(spec.packages, draft, env)
    if isinstance(program, Python):
        return "" if sys.prefix in _SYSTEM_PREFIXES else sys.prefix
    texts = [*program.argv, *(text for row in draft.submission.rows[:_MOST_ROWS] for text in row)]
    if program.script and program.script.is_python:
        texts = list(program.script.interpreter)
    elif program.script:
        texts.insert(0, draft.script_text[:_READ_BYTES].decode(errors="replace"))
    pythons = _Search(spec.cwd, env).pythons_in(texts)
    return next(filter(None, (_prefix_of(python, spec.cwd) for python in pythons)), "")


class _Search:
    def __init__(self, directory: str, env: dict[str, str]) -> None:
        self._directory = directory
        self._env = env
        self._seen: set[str] = set()

    def pythons_in(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            words = _WORD.findall(string.Template(_COMMENT.sub("", text)).safe_substitute(self._env))
            for word in (text, *words):  # a path may have spaces
                if word not in self._seen and len(self._seen) < _MOST_WORDS:
                    self._seen.add(word)
                    yield from self._pythons_for(word)

    def _pythons_for(self, word: str) -> Iterator[str]:
        if word == "make":
            yield from self.pythons_in(["GNUmakefile makefile Makefile"])
        installed = None if "/" in word else shutil.which(word, path=self._env.get("PATH", os.defpath))
        file = installed or os.path.normpath(os.path.join(self._directory, os.path.expanduser(word)))
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            return
        place, name = os.path.split(file)
        is_program = os.access(file, os.X_OK)
        if is_program and _PYTHON.fullmatch(name):
            yield file
        elif name == "activate" or place.endswith("/shims"):  # pyenv's
            yield os.path.join(place, "python")
        elif is_program or _SCRIPT.fullmatch(name):
            yield from self._pythons_of_script(file, is_installed=bool(installed))

    def _pythons_of_script(self, file: str, *, is_installed: bool) -> Iterator[str]:
        with open(file, errors="replace") as stream:
            text = stream.read(_READ_BYTES)
        first, _, rest = text.partition("\n")
        if first.startswith("#!") and "python" in first:
            yield from self.pythons_in([first[2:]])
        elif rest.startswith("'''exec'"):  # how installers start a Python whose path is long, or has a space
            yield os.path.join(os.path.dirname(os.path.realpath(file)), "python")
        elif not is_installed and "\0" not in text:
            yield from self.pythons_in([text])


def _prefix_of(python: str, directory: str) -> str:
    """Empty for the system's. It is asked, since it may be a shim that stands for another."""
    if os.path.dirname(os.path.dirname(python)) in _SYSTEM_PREFIXES or not os.access(python, os.X_OK):
        return ""
    command = [python, "-I", "-c", "import sys; print(sys.prefix)"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=directory)
    prefix = done.stdout.strip().rpartition("\n")[2]
    return "" if prefix in _SYSTEM_PREFIXES else prefix


def _built(packages: Packages, draft: "Draft", env: dict[str, str]) -> str:
    import platformdirs

    from rota.host.environments import building, store

    if sys.platform != "linux":  # where packages have other dependencies
        return ""
    root = platformdirs.user_cache_path("rota") / "environments"
    store.sweep(root, store.UNUSED_S)
    with tempfile.TemporaryDirectory() as directory:
        for blob in packages.blobs:
            parts = draft.blobs[blob]
            assert isinstance(parts, list)
            Path(directory, blob).write_bytes(b"".join(parts))
        locked = building.locked_files(packages, directory)
        try:
            built = building.build(root, packages.python, packages.requirements, env, locked)
        except RefusedError as error:
            tell("each host installs the packages by itself, since that fails here:", error.message)
            return ""
    return str(built)

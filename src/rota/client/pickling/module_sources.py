"""The text of the user's own modules, which travels with calls so that a later edit cannot reach them.

It is every module that the user's directories offer, since a call may import one that the submitter never did.
What a snapshot would ignore stays here, and a worker reads that from its disk.
"""

import hashlib
import os
import pickle
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rota.client.files.ignores import Rules
from rota.client.notices import tell
from rota.client.pickling import own_modules
from rota.client.pickling.main_script import SEEDING
from rota.inside.imports import Sources

_MOST_FILES = 5_000
_MOST_BYTES = 64 << 20
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems; a file can change within one and keep its time
_IMPORTED_NAMES = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w. \t,]+)", re.MULTILINE)

_Stamp = tuple[int, int, int] | None


class _File(NamedTuple):
    stamp: _Stamp
    text: bytes


class OwnModules:
    """Follows the files, and gives the blob of their present text."""

    def __init__(self) -> None:
        self.digest: str | None = None
        self.data = b""
        self.may_seed = False  # whether a module that the program has imported may seed a generator
        self._files: dict[str, _File] = {}
        self._stamps: dict[str, _Stamp] = {}  # of the files and the directories
        self._unsettled: list[str] = []
        self.sources: Sources = {}
        self._search: object = None
        self._has_told = False

    def refresh(self) -> None:
        search = list(sys.path), len(sys.modules)
        if search == self._search and self._is_unchanged():
            return
        self._search = search
        directories = dict.fromkeys(os.path.realpath(entry) for entry in sys.path if isinstance(entry, str))
        self.read(directories, own_modules.imported_from_elsewhere(directories))
        imported = (text for name, (_, text) in self.sources.items() if text and name in sys.modules)
        self.may_seed = any(map(SEEDING.search, imported))

    def read(self, directories: Iterable[str], elsewhere: dict[str, str]) -> None:
        self._stamps = {}
        self._unsettled = []
        sources: Sources = {}
        places = [place for place in directories if own_modules.is_own(place) and os.path.isdir(place)]
        imported = {name.rpartition(".")[2] for name in own_modules.imported()} | self._script_imports()
        # A directory without `__init__.py` counts only if something imports it, which a pass may show.
        while True:
            found = self._collect(places, elsewhere, imported)
            if found.keys() == sources.keys():
                break
            sources = found
            imported |= {name for _, text in sources.values() for name in names_imported(text or b"")}
        self._files = {path: self._files[path] for path, text in found.values() if text is not None}
        if found != self.sources:
            self.data = pickle.dumps(found, 5)
            self.sources = found
            self.digest = hashlib.sha256(self.data).hexdigest() if found else None

    def _is_unchanged(self) -> bool:
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            return False
        unsettled, self._unsettled = self._unsettled, []
        before = [self._files[path].text for path in unsettled if path in self._files]
        return before == [self._text(path) for path in unsettled if path in self._files]

    def _script_imports(self) -> set[str]:
        path = getattr(sys.modules.get("__main__"), "__file__", None)
        return names_imported(self._text(path) or b"") if path and own_modules.is_own(path) else set()

    def _collect(self, places: list[str], elsewhere: dict[str, str], imported: set[str]) -> Sources:
        """If there are too many, those that the program has imported come first."""
        paths: dict[str, str] = {}
        for file_name, path in elsewhere.items():
            rules = Rules().entering(os.path.dirname(path), "")
            paths |= self._walk(path, file_name, rules, imported)
        for place in places:
            rules = Rules().entering(place, "")
            self._stamps[place] = _stamp(place)
            for file_name in _listed(place):
                path = os.path.join(place, file_name)
                name = file_name.removesuffix(".py")
                if name.isidentifier() and name not in paths and own_modules.is_own(path):
                    paths |= self._walk(path, file_name, rules, imported)
        sources: Sources = {}
        size_bytes = 0
        for name in sorted(paths, key=lambda name: (name not in sys.modules, name)):
            if len(sources) >= _MOST_FILES or size_bytes > _MOST_BYTES:
                self._tell_of_limit(name)
                break
            if not paths[name].endswith(".py"):
                sources[name] = paths[name], None
            elif (text := self._text(paths[name])) is not None:
                sources[name] = paths[name], text
                size_bytes += len(text)
        return dict(sorted(sources.items()))

    def _walk(self, path: str, relative: str, rules: Rules, imported: set[str]) -> Iterator[tuple[str, str]]:
        """The names and paths of the module, or of the package and all in it."""
        name = relative.removesuffix(".py").replace("/", ".")
        file_name = os.path.basename(relative)
        if file_name.endswith(".py"):
            if file_name[:-3].isidentifier() and not rules.ignore(relative, path, False):
                yield name, path
            return
        if not file_name.isidentifier():
            return
        first = os.path.join(path, "__init__.py")
        is_package = os.path.isfile(first)
        is_namespace = not is_package and file_name in imported and os.path.isdir(path)
        if not (is_package or is_namespace) or rules.ignore(relative, path, True):
            return
        if os.path.islink(path) and os.path.realpath(path) in map(os.path.realpath, _parents(path)):
            return
        rules = rules.entering(path, f"{relative}/")
        self._stamps[path] = _stamp(path)
        inner = [
            found
            for below in _listed(path)
            if below != "__init__.py"
            for found in self._walk(os.path.join(path, below), f"{relative}/{below}", rules, imported)
        ]
        if is_package or inner:
            yield from inner
            yield name, first if is_package else path

    def _text(self, path: str) -> bytes | None:
        stamp = self._stamps[path] = _stamp(path)
        known = self._files.get(path)
        if stamp and known and known.stamp == stamp:
            return known.text
        if not stamp or stamp[0] > _MOST_BYTES or not os.path.isfile(path):
            return None
        try:
            with open(path, "rb") as file:
                text = file.read()
        except OSError:
            return None
        is_settled = time.time_ns() - stamp[1] > _CLOCK_TICK_NS
        if not is_settled and path not in self._unsettled:
            self._unsettled.append(path)
        self._files[path] = _File(stamp if is_settled else None, text)
        return text

    def _tell_of_limit(self, name: str) -> None:
        if name in sys.modules and not self._has_told:
            self._has_told = True
            tell(
                f"your modules are too large to go with the calls, so an edit of {name} may reach waiting ones"
            )


def in_directories(directories: Iterable[str]) -> tuple[str, bytes]:
    """The digest and the content of the blob, for a process that is not the submitter."""
    modules = OwnModules()
    modules.read(map(os.path.realpath, directories), {})
    data = modules.data or pickle.dumps({}, 5)
    return hashlib.sha256(data).hexdigest(), data


def names_imported(text: bytes) -> set[str]:
    lines = b" ".join(_IMPORTED_NAMES.findall(text))
    return set(re.findall(r"\w+", lines.decode(errors="replace")))


def _listed(directory: str) -> list[str]:
    """A package comes before a module of its name, as it does for `import`."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns, status.st_ino

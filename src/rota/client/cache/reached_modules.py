"""Which of the user's own modules a call can reach, and a digest of their text.

A package counts whole, as soon as its name is a word in the call or in a module that counts. That takes in more than
is imported, but also what is imported by a name in a string. Where code computes such a name, every module counts.

A worker also makes the script's own imports. A package that is reached only so counts unless it just defines names.
"""

import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rota.client.cache import module_effects
from rota.client.cache.fingerprints import WORD, Fingerprint
from rota.client.files import editable_installs
from rota.client.pickling import own_modules
from rota.client.pickling.module_sources import names_imported
from rota.inside.imports import Sources

_IMPORTING = {"importlib", "import_module", "__import__", "runpy", "pkgutil"}
_UNPICKLING = {"pickle", "joblib", "dill", "torch"}  # with `load`, whose file may name any module
_RUNS_TEXT = re.compile(rb"(?<![.\w])(?:exec|eval)\(")


class Reach(NamedTuple):
    digest: bytes
    words: frozenset[str]  # of those modules
    unsent: dict[str, tuple[int, int]]  # the files that a worker reads from its disk, each with its stamp
    path_changers: list[str]  # modules that will change `sys.path`, and import what is not seen here


class _Package(NamedTuple):
    digest: bytes
    words: set[str]
    imports: set[str]
    runs_text: bool
    unsent: dict[str, tuple[int, int]]
    texts: dict[str, bytes]  # by path


class ReachedModules:
    """For one version of the modules that go with the calls."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._sent = defaultdict[str, dict[str, bytes | None]](dict)  # by the name at the top, and by path
        for name, (path, text) in sources.items():
            self._sent[name.partition(".")[0]][path] = text
        self._places = _places()
        self._names = self._sent.keys() | self._places.keys()
        main_file = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        self._script = os.path.basename(main_file).removesuffix(".py")
        self._packages: dict[str, _Package] = {}
        self._known: dict[tuple[frozenset[str], frozenset[str], bool], Reach] = {}

    def of(self, prints: Collection[Fingerprint]) -> Reach:
        words = set().union(*(each.words for each in prints))
        first = self._named(words, set().union(*(each.imports for each in prints)))
        if any(each.is_opaque for each in prints):
            first |= self._names & own_modules.imported().keys()
        of_script = frozenset().union(*(each.script_imports for each in prints))
        question = (
            frozenset(first),
            of_script,
            any(each.runs_text for each in prints) or _computes_names(words),
        )
        if question not in self._known:
            self._known[question] = self._search(*question)
        return self._known[question]

    def _named(self, words: set[str], imports: set[str]) -> set[str]:
        """The script's name is in every call, but its text matters only if it is also imported."""
        named = self._names & words
        return named if self._script in imports or self._script in sys.modules else named - {self._script}

    def _search(self, first: frozenset[str], of_script: frozenset[str], takes_all: bool) -> Reach:
        reached: dict[str, _Package] = {}
        waiting = set(first) | self._with_effects(of_script)
        while True:
            if takes_all:
                waiting |= self._named(self._names, set())
            if not (waiting := waiting - reached.keys()):
                break
            name = waiting.pop()
            package = reached[name] = self._package(name)
            waiting |= self._named(package.words, package.imports)
            takes_all = takes_all or package.runs_text or _computes_names(package.words)
        # A name without code is that of a folder or file of data, which the first run may have made.
        packages = [reached[name] for name in sorted(reached) if name in self._sent or reached[name].unsent]
        return Reach(
            hashlib.sha256(b"".join(package.digest for package in packages)).digest(),
            frozenset().union(*(package.words for package in packages)),
            {path: each for package in packages for path, each in package.unsent.items()},
            list(_path_changers(packages, first.union(*(package.imports for package in packages)))),
        )

    def _with_effects(self, imported: Collection[str]) -> set[str]:
        """Of these packages and what they import, those whose import may change what other code does."""
        found = set()
        seen = set[str]()
        waiting = self._names.intersection(imported)
        while waiting := waiting - seen:
            seen.add(name := waiting.pop())
            package = self._package(name)
            is_compiled = any(path.endswith(".so") for path in package.unsent)
            if is_compiled or not all(map(module_effects.only_defines, package.texts.values())):
                found.add(name)
            waiting |= self._named(package.imports, package.imports)
        return found

    def _package(self, name: str) -> _Package:
        if name not in self._packages:
            sent = self._sent.get(name, {})
            on_disk = (path for place in self._places.get(name, ()) for path in _files(place, name))
            unsent = {path: stamp(path) for path in on_disk if path not in sent}
            texts = {path: text for path, text in sent.items() if text}
            texts |= {path: _read(path) for path in unsent if path.endswith(".py")}
            modules = sorted(own_modules.imported().items())
            data = module_effects.digest_of_data(
                each for key, each in modules if key.partition(".")[0] == name
            )
            # An unsent file counts by its time, or an edit that was later undone could have made the result.
            digest = hashlib.sha256(
                repr((sorted(sent.items()), sorted(unsent.items()), data)).encode()
            ).digest()
            whole = b"\n".join(texts.values())
            words = set(WORD.findall(whole.decode(errors="replace")))
            self._packages[name] = _Package(
                digest, words, names_imported(whole), bool(_RUNS_TEXT.search(whole)), unsent, texts
            )
        return self._packages[name]


def stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_ctime_ns


def _path_changers(packages: Collection[_Package], named: Collection[str]) -> Iterator[str]:
    """A package may hold scripts that nothing imports, and those often begin with such a change."""
    imported = {name.rpartition(".")[2] for name in own_modules.imported()}
    for package in packages:
        for path, text in package.texts.items():
            name = os.path.basename(path.removesuffix(".py").removesuffix("/__init__"))
            is_imported = name in imported
            if (is_imported or name in named) and module_effects.will_change_sys_path(
                text, is_imported=is_imported
            ):
                yield name


def _computes_names(words: set[str]) -> bool:
    return not words.isdisjoint(_IMPORTING) or ("load" in words and not words.isdisjoint(_UNPICKLING))


def _places() -> dict[str, list[str]]:
    """By name, each file or directory from which a module of the user's own might be imported."""
    directories = dict.fromkeys(os.path.realpath(entry) for entry in sys.path if isinstance(entry, str))
    elsewhere = own_modules.imported_from_elsewhere(directories) | editable_installs.of_this_python()
    paths = [path for directory in filter(own_modules.is_own, directories) for path in _inside(directory)]
    places = defaultdict[str, list[str]](list)
    for file_name, path in [*elsewhere.items(), *((os.path.basename(path), path) for path in paths)]:
        if own_modules.is_own(path) and (path.endswith((".py", ".so")) or file_name.isidentifier()):
            places[file_name.partition(".")[0]].append(path)
    return places


def _files(path: str, module: str) -> Iterator[str]:
    """A directory that is no package may hold a million files of data, and is not searched."""
    if path.endswith((".py", ".so")):
        yield path
    elif module in sys.modules or (
        module.count(".") < 20 and os.path.isfile(os.path.join(path, "__init__.py"))
    ):
        for below in _inside(path):
            yield from _files(below, f"{module}.{os.path.basename(below)}")


def _inside(directory: str) -> list[str]:
    try:
        return [os.path.join(directory, name) for name in os.listdir(directory)]
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""

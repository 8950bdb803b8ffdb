"""A worker's imports: the user's own modules as they were at submit, and actions that wait for a library."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

from rota.inside.paths import moved

Sources = dict[str, tuple[str, bytes | None]]  # each module's path and text; a namespace package has no text

_INSTALLED = {"site-packages", "dist-packages"}
_CLOCK_TICK_S = 2.0


class Finder:
    """First on the meta path. The other finders still decide which file a name means, and this gives its text."""

    def __init__(self) -> None:
        self.sources: Sources = {}
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.on_own_module: Callable[[ModuleType, bool], None] = lambda module, is_outermost: None
        self.loaded: dict[str, bytes] = {}
        self.depth = 0

    def use(self, sources: Sources) -> bool:
        """Says whether a module that is already imported has another text in them."""
        self.sources = sources
        return any(name in sources and sources[name][1] != text for name, text in self.loaded.items())

    def forget(self) -> None:
        """All of them, since any may hold something of one that has changed."""
        for name in self.loaded:
            sys.modules.pop(name, None)
        for name in [name for name, (_, text) in self.sources.items() if text is None]:
            sys.modules.pop(name, None)
        self.loaded.clear()

    def invalidate_caches(self) -> None:
        """From the user's code, this says that a call has written modules, and means them as they are on the disk."""
        caller = sys._getframe(2).f_code.co_filename  # of `importlib.invalidate_caches`
        if not _is_installed(caller):
            self.sources = {name: source for name, source in self.sources.items() if not _differs(*source)}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        is_reloaded = target is not None
        if is_reloaded or (name not in self.sources and name not in self.waiting):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if name in self.sources:
            spec = self._own(name, spec)
        if spec and spec.loader and name in self.waiting:
            spec.loader = _Announcing(spec.loader, self)  # type: ignore[assignment]
        return spec

    def _own(self, name: str, found: ModuleSpec | None) -> ModuleSpec | None:
        path, text = self.sources[name]
        if text is None:
            if found is None:
                found = ModuleSpec(name, None, is_package=True)
                found.submodule_search_locations = [moved(path)]
            return found
        if found and found.origin:  # otherwise it has been deleted since, or is not on this node
            if not _is_same_module(found.origin, path):
                return found
            path = found.origin
        else:
            path = moved(path)
        return spec_from_file_location(name, path, loader=_Loader(name, path, text, self))


def _is_same_module(here: str, there: str) -> bool:
    """Not if the name means a library, an extension, or a package where there was a module."""
    return os.path.basename(here) == os.path.basename(there) and not _is_installed(here)


def _is_installed(path: str) -> bool:
    return path.startswith((os.path.dirname(os.__file__), "<frozen")) or not _INSTALLED.isdisjoint(
        path.split("/")
    )


def _differs(path: str, text: bytes | None) -> bool:
    try:
        with open(moved(path), "rb") as file:
            return file.read() != text
    except OSError:
        return False


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes, finder: Finder) -> None:
        super().__init__(name, path)
        self._text, self._finder = text, finder

    def get_source(self, fullname: str) -> str:
        return decode_source(self._text)

    def get_code(self, fullname: str) -> CodeType | None:
        if self._has_good_bytecode():
            return super().get_code(fullname)
        import linecache

        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._text), None, lines, self.path  # for tracebacks
        return self.source_to_code(self._text, self.path)

    def exec_module(self, module: ModuleType) -> None:
        finder = self._finder
        if hasattr(module, "__path__"):  # its extensions outlive `forget`
            for name, child in list(sys.modules.items()):
                if name.rpartition(".")[0] == self.name:
                    setattr(module, name.rpartition(".")[2], child)
        finder.depth += 1
        try:
            super().exec_module(module)
        finally:
            finder.depth -= 1
        finder.loaded[self.name] = self._text
        finder.on_own_module(module, not finder.depth)

    def _has_good_bytecode(self) -> bool:
        """Python tells stale bytecode by whole seconds, so it is trusted only if it is clearly the younger."""
        try:
            age_s = os.stat(cache_from_source(self.path)).st_mtime - os.stat(self.path).st_mtime
            return age_s > _CLOCK_TICK_S and self.get_data(self.path) == self._text
        except OSError:
            return False


class _Announcing:
    """Stands in for a loader until its module has run."""

    def __init__(self, loader: Any, finder: Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._finder.waiting.pop(name, ()):
            action(sys.modules.get(name, module))


finder = Finder()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """So that a call which does not use a large library does not wait for its import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        finder.waiting.setdefault(name, []).append(action)

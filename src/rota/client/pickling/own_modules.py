"""Telling the user's own Python code from what is installed."""

import os
import sys
import sysconfig
from collections.abc import Collection
from functools import cache
from types import ModuleType

from rota import errors
from rota.host.files.archives import is_under

_ROTA = os.path.dirname(os.path.realpath(errors.__file__))


def is_own(path: str) -> bool:
    """Whether this real path is outside the standard library, installed packages and rota."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))
    return not installed and not any(is_under(path, library) for library in _libraries())


def is_own_module(module: object) -> bool:
    return any(map(_is_own_location, _locations(module)))


_is_own_location = cache(is_own)


def imported() -> dict[str, ModuleType]:
    """The user's own modules that this process has imported, without the script."""
    modules = sys.modules.copy()
    own = {top for top, module in modules.items() if "." not in top and is_own_module(module)}
    own -= {"__main__", "__mp_main__"}
    return {name: module for name, module in modules.items() if name.partition(".")[0] in own and module}


@cache
def _libraries() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return (_ROTA, *(os.path.realpath(paths[name]) for name in ("stdlib", "platstdlib", "scripts")))


def offers_only_rota(directory: str) -> bool:
    return directory == os.path.dirname(_ROTA) and not offered(directory)


def offered(directory: str) -> dict[str, str]:
    """The modules and packages at the top of a directory: where each is, by file name."""
    try:
        names = sorted(os.listdir(directory))
    except OSError:
        return {}
    paths = {name: os.path.join(directory, name) for name in names}
    return {name: path for name, path in paths.items() if path != _ROTA and _is_importable(name, path)}


def _is_importable(name: str, path: str) -> bool:
    if name.endswith(".py"):
        return os.path.isfile(path)
    # Any directory could be a namespace package, so only one that is in use counts.
    return name.isidentifier() and (
        os.path.isfile(os.path.join(path, "__init__.py")) or path in _locations(sys.modules.get(name))
    )


def imported_from_elsewhere(directories: Collection[str]) -> dict[str, str]:
    """Like `offered`, for what is imported but not from these directories: editable installs, mostly."""
    found: dict[str, str] = {}
    for name, module in sorted(sys.modules.copy().items()):
        if not name.isidentifier() or name in ("__main__", "__mp_main__"):
            continue
        for path in _locations(module):
            file_name = name if os.path.isdir(path) else f"{name}.py"
            reachable = os.path.dirname(path) in directories and os.path.basename(path) == file_name
            if not reachable and _is_own_location(path) and os.path.exists(path):
                found.setdefault(file_name, path)
    return found


def _locations(module: object) -> list[str]:
    if not issubclass(type(module), ModuleType):
        return []
    # Not by getattr, which would make a lazy module load.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    paths = list(getattr(spec, "submodule_search_locations", None) or ())
    if not paths and (origin := getattr(spec, "origin", None) or "").endswith(".py"):
        paths = [origin]
    return [os.path.join(_real(os.path.dirname(path)), os.path.basename(path)) for path in paths]


@cache
def _real(directory: str) -> str:
    return os.path.realpath(directory)

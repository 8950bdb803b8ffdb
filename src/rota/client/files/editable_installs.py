"""Finding packages that were installed with `pip install -e`, whose code a snapshot must stand in for."""

import ast
import contextlib
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping

from rota.client.pickling import own_modules
from rota.host.files.archives import is_under

_BUILT = ("*.so", "_version.py")
_MAPPING = re.compile(r"^MAPPING\b.*? = (\{.*\})$", re.MULTILINE)  # in the finder that setuptools writes


def packages(directory: str, program: str | None, *, outside_too: bool) -> dict[str, str]:
    """Where each is, by file name.

    A script may activate any environment, so those in the directory count whichever has them. Those
    outside it count only in the environment that runs `program`, or else `python`.
    """
    top = os.path.realpath(directory)
    prefixes = (_prefix_of(name, directory) for name in (program, "python", "python3") if name)
    own = next(filter(None, prefixes), None)
    others = [os.path.join(top, name) for name in (".venv", "venv", "env")]
    found: dict[str, str] = {}
    for prefix in filter(None, dict.fromkeys([own, *others, sys.prefix, os.path.expanduser("~/.local")])):
        for name, source in _installed_in(prefix):
            if is_under(source, top) or (outside_too and prefix == own):
                found.setdefault(name, source)
    return found


def built_files(sources: Mapping[str, str], directory: str) -> Iterator[str]:
    """What installing has written among those sources that are in the directory. Git is told to ignore it."""
    top = os.path.realpath(directory)
    for source in sources.values():
        if is_under(source, top):
            for pattern in _BUILT:
                for path in glob.iglob(f"{glob.escape(source)}/**/{pattern}", recursive=True):
                    yield os.path.relpath(path, top)


def of_this_python() -> dict[str, str]:
    return dict(
        found for prefix in (os.path.expanduser("~/.local"), sys.prefix) for found in _installed_in(prefix)
    )


def _prefix_of(program: str, directory: str) -> str | None:
    path = shutil.which(os.path.join(directory, program) if "/" in program else program)
    prefix = path and os.path.dirname(os.path.dirname(os.path.abspath(path)))
    return prefix if prefix and _site_directories(prefix) else None


def _site_directories(prefix: str) -> list[str]:
    return glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")


def _installed_in(prefix: str) -> Iterator[tuple[str, str]]:
    for site in _site_directories(prefix):
        for path in sorted(glob.glob(f"{glob.escape(site)}/*.pth")):
            for line in _read(path).splitlines():
                source = os.path.realpath(os.path.join(site, line.strip()))
                if os.path.isdir(source) and own_modules.is_own(source):
                    yield from (own_modules.offered(source) or _namespaces_in(source)).items()
        for path in sorted(glob.glob(f"{glob.escape(site)}/__editable___*_finder.py")):
            for name, place in _mapping(path).items():
                source = os.path.realpath(place)
                suffix = "" if os.path.isdir(place) else ".py"
                if name.isidentifier() and own_modules.is_own(source):
                    yield name + suffix, source.removesuffix(suffix) + suffix


def _namespaces_in(source: str) -> dict[str, str]:
    """Packages that have no __init__.py."""
    if os.path.basename(source) != "src":
        return {}
    found = {
        name: os.path.join(source, name)
        for name in os.listdir(source)
        if name[0].isalpha() and name.isidentifier()
    }
    return {name: path for name, path in found.items() if os.path.isdir(path) and own_modules.is_own(path)}


def _mapping(finder: str) -> dict[str, str]:
    match = _MAPPING.search(_read(finder))
    with contextlib.suppress(ValueError, SyntaxError):
        return dict(ast.literal_eval(match[1])) if match else {}
    return {}


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""

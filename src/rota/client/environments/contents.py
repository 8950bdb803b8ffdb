"""Listing the files of an environment, as a copy on an SSH host is to have them.

A conda environment is copied whole. Of any other only the packages and programs are, and the host supplies Python.
A package that was compiled for a platform unlike the host's gives way to the same version's wheel for that host.
"""

import contextlib
import functools
import importlib.metadata
import os
import re
import stat
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from rota.errors import RefusedError
from rota.host.environments.copies import SITES, Original
from rota.host.files import evidence
from rota.host.files.archives import is_under, is_utf8
from rota.ssh import dependencies
from rota.ssh.probing import Facts

_ASK = """
import sys
print("%d.%d" % sys.version_info[:2], sys.implementation.cache_tag + sys.abiflags, *sys.path, sep="\\n")
"""
_BESIDE_PACKAGES = ("bin", "etc", "include", "lib", "share")
_OF_PYTHON = re.compile(r"bin/(python|pypy)[\d.]*t?(-config)?|lib/(lib)?(python|pypy)[^/]*")
_OF_CONDA_ITSELF = re.compile(r"pkgs|envs|conda-bld")


class File(NamedTuple):
    source: str
    size_bytes: int
    stamp: str
    link: str = ""  # where it leads, if it stays a link


class Environment:
    def __init__(self, prefix: str) -> None:
        self.python = f"{prefix}/bin/python"
        version, build, *path = _ask(self.python)
        self.original = Original(prefix, version, build, evidence.describe(prefix))
        self.is_conda = os.path.isdir(f"{prefix}/conda-meta")
        self._top = os.path.realpath(prefix)
        self._own_site = f"lib/python{version}{'t' if build.endswith('t') else ''}/site-packages"
        places = (os.path.realpath(place) for place in path if place.endswith("-packages"))
        own = os.path.realpath(f"{prefix}/{self._own_site}")
        self.sites = {  # by their place in the copy
            self._own_site if place == own else f"{SITES}/{number}": place
            for number, place in enumerate(dict.fromkeys([*places, own]))
        }

    def runs_on(self, facts: Facts) -> bool:
        """As it is, if the host has it."""
        return not self._unfit(facts) and (not self.is_conda or dependencies.is_alike(facts))

    def files_for(self, facts: Facts) -> dict[str, File]:
        """By their place in the copy."""
        if self.is_conda and not dependencies.is_alike(facts):
            raise RefusedError(
                f"conda's packages were compiled for this machine, and the host is {dependencies.platform_of(facts)}",
                "name the packages with --with",
            )
        unfit = self._unfit(facts)
        if not unfit:
            return self._files
        for package in unfit:
            if package.read_text("direct_url.json"):  # an index may have a stranger's under that name
                raise RefusedError(
                    f"{package.name} was compiled for this machine and comes from no index, "
                    f"and the host is {dependencies.platform_of(facts)}",
                    "name it with --with, and the host builds it",
                )
        pins = [f"{package.name}=={package.version}" for package in unfit]
        wheels = dependencies.wheels(facts, pins, self.python, self.original.version)
        dropped = {os.path.normpath(str(file.locate())) for package in unfit for file in package.files or ()}
        files = {name: file for name, file in self._files.items() if file.source not in dropped}
        for name, file in self._walk(str(wheels), ""):
            files[name if name.startswith("bin/") else f"{self._own_site}/{name}"] = file
        return files

    def _unfit(self, facts: Facts) -> list[importlib.metadata.Distribution]:
        if dependencies.runs_whatever_runs_here(facts):
            return []
        found = importlib.metadata.distributions(path=list(self.sites.values()))
        first = {package.name: package for package in reversed(list(found))}
        return [
            package
            for _, package in sorted(first.items())
            if "conda" not in (package.read_text("INSTALLER") or "")
            and not dependencies.package_runs_on(facts, package)
        ]

    @functools.cached_property
    def _files(self) -> dict[str, File]:
        files: dict[str, File] = {}
        if self.is_conda:
            files.update(self._walk(self._top, "", _OF_CONDA_ITSELF))
        else:
            for name in _BESIDE_PACKAGES:
                files.update(self._walk(f"{self._top}/{name}", f"{name}/", _OF_PYTHON))
        for name, place in self.sites.items():
            if not self.is_conda or name != self._own_site:
                files.update(self._walk(place, f"{name}/"))
        return files

    def _walk(
        self, directory: str, place: str, skipped: re.Pattern[str] | None = None
    ) -> Iterator[tuple[str, File]]:
        """Bytecode stays behind, or the environment would be another after each run here."""
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as items:
            for item in sorted(items, key=lambda item: item.name):
                name = place + item.name
                if item.name == "__pycache__" or not is_utf8(name) or (skipped and skipped.fullmatch(name)):
                    continue
                real = os.path.realpath(item.path) if item.is_symlink() else None
                if real and self.is_conda and is_under(real, self._top) and is_under(item.path, self._top):
                    link = os.path.relpath(real, directory)
                    yield name, File(item.path, 0, link, link)
                elif item.is_dir():
                    if not real or not is_under(os.path.realpath(directory), real):  # or it would never end
                        yield from self._walk(item.path, f"{name}/", skipped)
                elif item.is_file():
                    status = item.stat()
                    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino} {stat.S_IMODE(status.st_mode)}"
                    yield name, File(item.path, status.st_size, stamp)


def _ask(python: str) -> list[str]:
    try:
        command = [python, "-E", "-c", _ASK]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise RefusedError(f"cannot run {python}: {error.strerror}", "make that environment again") from None
    if done.returncode:
        raise RefusedError(f"cannot run {python}: {done.stderr.strip()[-300:]}", "it must be a Python 3")
    return done.stdout.splitlines()

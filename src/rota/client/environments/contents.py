"""Listing the files of an environment, as a copy on an SSH host is to have them.

A conda environment is copied whole. Of any other only the packages and programs are, and the host supplies Python.
A package that was compiled for a platform unlike the host's gives way to the same version's wheel for that host.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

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
_INTERPRETER = re.compile(r"bin/(python|pypy)[\d.]*t?")
_BESIDE_PACKAGES = re.compile(r"^(?:\.\./)+[^,\n]+", re.MULTILINE)  # in a package's RECORD
# conda's own stores, and settings that may hold an index's password.
_NOT_OF_CONDA_ENVIRONMENT = re.compile(r"pkgs|envs|conda-bld|pip\.conf|\.?(conda|mamba)rc(\.d)?|\.rota-.*")


class File(NamedTuple):
    source: str
    size_bytes: int
    stamp: tuple[int, ...] = ()  # changes with it, so an unchanged environment need not be read
    link: str = ""  # where it leads, if it stays a link


class Environment:
    def __init__(self, prefix: str) -> None:
        self.python = f"{prefix}/bin/python3"
        version, build, *path = _ask(self.python)
        self.original = Original(prefix, version, build, evidence.describe(prefix))
        self.is_conda = os.path.isdir(f"{prefix}/conda-meta")
        self._digests: dict[File, str] = {}
        self._top = os.path.realpath(prefix)
        self._own_site = f"lib/python{version}{'t' if build.endswith('t') else ''}/site-packages"
        places = (os.path.realpath(place) for place in path if place.endswith("-packages"))
        own = os.path.realpath(f"{prefix}/{self._own_site}")
        self.sites = {  # by their place in the copy
            self._own_site if place == own else f"{SITES}/{number}": place
            for number, place in enumerate(dict.fromkeys([*places, own]))
        }
        self._packages = list(importlib.metadata.distributions(path=list(self.sites.values())))

    def digest(self, file: File) -> str:
        if file.link:
            return f"-> {file.link}"
        if file not in self._digests:
            with open(file.source, "rb") as content:
                digest = hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()
            self._digests[file] = digest + ("*" if os.access(file.source, os.X_OK) else "")
        return self._digests[file]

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
        for name, site in self.sites.items():
            if name != self._own_site and os.path.isdir(f"{site}/../../../conda-meta"):
                raise RefusedError(
                    f"it also takes packages from {site}, and conda's need the rest of their environment",
                    "use that conda environment itself, or make this one without --system-site-packages",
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
        first = {package.name: package for package in reversed(self._packages) if package.name}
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
            files.update(self._walk(self._top, "", _NOT_OF_CONDA_ENVIRONMENT))
        else:
            files.update(self._beside_packages())
            if os.path.exists(f"{self._top}/pyvenv.cfg"):
                files.update(self._walk(f"{self._top}/bin", "bin/", _INTERPRETER))
        for name, place in self.sites.items():
            if not self.is_conda or name != self._own_site:
                files.update(self._walk(place, f"{name}/"))
        return files

    def _beside_packages(self) -> Iterator[tuple[str, File]]:
        """Their programs, libraries and data. Nothing else there is taken, since the prefix may be ~/.local."""
        for package in reversed(self._packages):
            for path in _BESIDE_PACKAGES.findall(package.read_text("RECORD") or ""):
                name = os.path.normpath(f"{self._own_site}/{path}")
                source = os.path.normpath(str(package.locate_file(path)))
                if not name.startswith("../") and "__pycache__" not in name and os.path.isfile(source):
                    yield name, _file(source)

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
                    yield name, File(item.path, 0, link=link)
                elif item.is_dir():
                    if not real or not is_under(os.path.realpath(directory), real):  # or it would never end
                        yield from self._walk(item.path, f"{name}/", skipped)
                elif item.is_file():
                    yield name, _file(item.path)


def _file(source: str) -> File:
    status = os.stat(source)
    return File(source, status.st_size, (status.st_mtime_ns, status.st_ino, status.st_mode))


def _ask(python: str) -> list[str]:
    try:
        command = [python, "-E", "-c", _ASK]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise RefusedError(f"cannot run {python}: {error.strerror}", "make that environment again") from None
    if done.returncode:
        raise RefusedError(f"cannot run {python}: {done.stderr.strip()[-300:]}", "it must be a Python 3")
    return done.stdout.splitlines()

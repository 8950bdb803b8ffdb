"""Where the sending side finds what a host lacks: libraries, an interpreter and uv.

Libraries and uv come from this process's own installation when they can run on the host. Everything else
is downloaded by uv, unless ROTA_OFFLINE names a folder, which then is the only source:

    python-3.11-x86_64/          a relocatable prefix with bin/python3.11 in it,
    python-3.11-aarch64.tar.gz   or the same packed, with or without one directory around it
    python-3.11-x86_64-musl/     for hosts without glibc
    wheels/                      for other platforms, the versions of LIBRARIES (and uv) installed here

The architecture is as `uname -m` prints it on the host.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rota.errors import RefusedError
from rota.model.version import PYTHON_VERSION
from rota.ssh.artifacts import Artifact, cached, files_under
from rota.ssh.probing import Facts

LIBRARIES = (
    *("msgspec", "websockets", "uvloop", "psutil", "cloudpickle"),
    *("tblib", "platformdirs", "click", "pathspec"),
)
_BUILD_FILES = frozenset((".a", ".c", ".h", ".pxd", ".pxi", ".pyi", ".pyx"))
_NOT_NEEDED = re.compile(r"conda-meta|man|share/(man|doc|info)|lib/python[^/]*/(test|idlelib)|.*\.a")
_FAILURE_HOLDS_S = 30
_failures: dict[tuple[str, str], tuple[float, RefusedError]] = {}


def library(facts: Facts) -> Artifact:
    """rota and what its agent imports."""
    return _library(None if _own_copies_run_on(facts, LIBRARIES) else _wheels(facts, LIBRARIES))


def interpreter(facts: Facts, version: str = PYTHON_VERSION) -> tuple[Artifact, str]:
    """A standalone Python, and the path of its program in the artifact."""
    program = f"bin/python{version}"
    name = f"python-{version}-{facts.architecture}"
    if facts.libc == "musl":
        name += "-musl"
    offline = _offline()
    found = _from_folder(offline, name, facts, version) if offline else _download_python(name, facts, version)
    programs = [*found.glob(program), *sorted(found.glob(f"*/{program}"))]
    if not programs:
        raise RefusedError(f"{found} has no {program}", f"it must hold a standalone Python {version}")
    return _interpreter(programs[0].parents[1].resolve()), program


def uv(facts: Facts) -> Artifact:
    own = _own_copies_run_on(facts, ("uv",))
    return _uv(Path(_own_uv()).resolve() if own else _wheels(facts, ("uv",)) / "bin/uv")


@functools.cache
def _library(unpacked: Path | None) -> Artifact:
    packages = [_own_package("rota")]
    packages += [unpacked / name if unpacked else _own_package(name) for name in LIBRARIES]
    packages += [libs for package in packages if (libs := package.with_suffix(".libs")).is_dir()]
    files = {
        str(path.relative_to(package.parent)): path.resolve()  # some installers link files to their cache
        for package in packages
        for path in files_under(
            package, lambda p: p.name in ("__pycache__", "tests") or p.suffix in _BUILD_FILES
        )
        if path.is_file()
    }
    files["pynvml.py"] = _own_origin("pynvml")
    return Artifact.of("library", files, compiled=True)


@functools.cache
def _interpreter(prefix: Path) -> Artifact:
    paths = files_under(prefix, lambda path: bool(_NOT_NEEDED.fullmatch(str(path.relative_to(prefix)))))
    return Artifact.of("python", {str(path.relative_to(prefix)): path for path in paths})


@functools.cache
def _uv(program: Path) -> Artifact:
    return Artifact.of("uv", {"uv": program})


def _own_package(name: str) -> Path:
    return _own_origin(name).parent


def _own_origin(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        raise RefusedError(f"{name}, which the agent needs, is not installed here", "install rota again")
    return Path(spec.origin)


def _own_uv() -> str:
    from uv import find_uv_bin

    try:
        return find_uv_bin()
    except FileNotFoundError:
        if found := shutil.which("uv"):
            return found
        raise RefusedError("the program uv is not installed here", "install rota again") from None


def _own_copies_run_on(facts: Facts, names: tuple[str, ...]) -> bool:
    packages = map(importlib.metadata.distribution, names)
    return runs_whatever_runs_here(facts) or all(package_runs_on(facts, package) for package in packages)


def is_alike(facts: Facts) -> bool:
    """Whether the host has this machine's architecture and kind of C library."""
    libc = "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
    return (sys.platform, platform.machine(), libc) == ("linux", facts.architecture, facts.libc)


def runs_whatever_runs_here(facts: Facts) -> bool:
    libc, version = platform.libc_ver()
    is_as_new = libc != "glibc" or facts.glibc_version >= tuple(map(int, version.split(".")[:2]))
    return is_alike(facts) and is_as_new


def package_runs_on(facts: Facts, package: importlib.metadata.Distribution) -> bool:
    """By the tags of the wheel that it came from."""
    tags = package.read_text("WHEEL") or ""
    needs = [(int(major), int(minor)) for major, minor in re.findall(r"manylinux_(\d+)_(\d+)", tags)]
    return "-none-any" in tags or (is_alike(facts) and any(need <= facts.glibc_version for need in needs))


def platform_of(facts: Facts) -> str:
    libc = "musl" if facts.libc == "musl" else f"glibc {'.'.join(map(str, facts.glibc_version))}"
    return f"{facts.architecture} with {libc}"


def _offline() -> Path | None:
    if not (value := os.environ.get("ROTA_OFFLINE")):
        return None
    folder = Path(value).expanduser().absolute()
    if not folder.is_dir():
        raise RefusedError(f"ROTA_OFFLINE names {folder}, which is not a folder", "correct it, or unset it")
    return folder


def _wheels(facts: Facts, names: tuple[str, ...]) -> Path:
    """In the versions that are installed here."""
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    return wheels(facts, pins, sys.executable, PYTHON_VERSION)


def wheels(facts: Facts, pins: list[str], python: str, version: str) -> Path:
    """Those packages, unpacked for the host's platform and for that Python's version."""
    manylinux = "manylinux_2_28" if facts.glibc_version >= (2, 28) else "manylinux_2_17"
    target = f"{facts.architecture}-{'unknown-linux-musl' if facts.libc == 'musl' else manylinux}"
    offline = _offline()

    def unpack(path: Path) -> None:
        command = [_own_uv(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += [f"--target={path}", f"--python={python}", f"--python-platform={target}"]
        command += ["--link-mode=copy"]
        if offline:
            command += ["--offline", "--no-index", f"--find-links={offline / 'wheels'}"]
        where = offline / "wheels" if offline else "wheels/ in a folder, and name that in ROTA_OFFLINE"
        _run([*command, *pins], f"cannot get wheels for {target}", f"put {' '.join(pins)} in {where}")

    return _fetch(f"wheels-{_digest(python, version, target, pins)}", unpack)


def _from_folder(offline: Path, name: str, facts: Facts, version: str) -> Path:
    if (offline / name).is_dir():
        return offline / name
    archive = offline / f"{name}.tar.gz"
    if not archive.is_file():
        raise RefusedError(
            f"{_lack(facts, version)}, and {offline} has no {name}",
            f"put a standalone Python there, as {name}/ or {name}.tar.gz",
        )

    def unpack(path: Path) -> None:
        path.mkdir()
        _run(["tar", "-xzf", str(archive), "-C", str(path)], f"cannot unpack {archive}", "replace it")

    status = archive.stat()
    return cached(f"{name}-{_digest(archive, status.st_size, status.st_mtime_ns)}", unpack)


def _download_python(name: str, facts: Facts, version: str) -> Path:
    def download(path: Path) -> None:
        request = f"cpython-{version}-linux-{facts.architecture}-{facts.libc}"
        _run(
            [_own_uv(), "python", "install", "--quiet", "--no-bin", f"--install-dir={path}", request],
            f"the host has no usable Python {version}, and uv cannot download one",
            f"put a standalone Python in a folder as {name}/, and name the folder in ROTA_OFFLINE",
        )
        for link in filter(Path.is_symlink, path.iterdir()):
            link.unlink()  # uv's alias for the minor version is absolute, and this directory will move

    return _fetch(name, download)


def _lack(facts: Facts, version: str) -> str:
    if version in facts.other_pythons:
        return f"the host's Python {version} lacks ssl or ctypes, or is another kind of build"
    others = f" (only {', '.join(facts.other_pythons)})" if facts.other_pythons else ""
    return f"the host has no Python {version}{others}"


def _run(command: list[str], failure: str, hint: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RefusedError(f"{failure}: {' '.join(done.stderr.split())[:400]}", hint)


def _fetch(name: str, download: Callable[[Path], None]) -> Path:
    """Like `cached`, but forty hosts do not each wait for the same download to fail."""
    key = (name, os.environ.get("ROTA_OFFLINE", ""))
    if key in _failures and time.monotonic() < _failures[key][0]:
        raise _failures[key][1]
    try:
        return cached(name, download)
    except RefusedError as error:
        if not _offline():
            _failures[key] = (time.monotonic() + _FAILURE_HOLDS_S, error)
        raise


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]

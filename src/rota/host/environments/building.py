"""Building a virtual environment with uv, for a job that names packages."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rota.errors import RefusedError
from rota.host.environments import store
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.task_spec import Packages

LOCK_FILE = "pylock.toml"
_TIMEOUT_S = 3_600
_VERSION = re.compile(r"[0-9<>=!~][0-9a-z<>=!~.,* ]{0,100}")
_PASSED_ON = re.compile(r"UV_\w+|(?i:(https?|all|no)_proxy)|SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT)|NETRC")
# These would point uv at another interpreter or directory, or hand a package's build the agent's secrets.
_WITHHELD = re.compile(
    r"ROTA_\w+|PYTHON(PATH|HOME)|VIRTUAL_ENV|CONDA_PREFIX"
    r"|UV_(PYTHON|SYSTEM_PYTHON|PROJECT\w*|WORKING_DIR\w*|VENV_\w+)"
)
_FROM_PIP = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS": "UV_FIND_LINKS",
    "PIP_NO_INDEX": "UV_NO_INDEX",
    "PIP_CERT": "SSL_CERT_FILE",
}


def build(
    root: Path,
    version: str,
    packages: Sequence[str],
    env: Mapping[str, str],
    locked: Mapping[str, Path] | None = None,
) -> Path:
    """The environment with these packages, for a Python like "3.11" or ">=3.11". Blocks while it builds.

    `locked` is a lock file and the wheels that it names. Each leads to a file that is named by its digest.
    """
    version = version.strip()
    wanted = sorted({package.strip() for package in packages})
    locked = locked or {}
    if not _VERSION.fullmatch(version):
        raise RefusedError(f"{version[:40]!r} is not a Python version", "write it like 3.12 or >=3.11")
    for package in wanted:
        if not package or package.startswith("-") or not package.isprintable():
            raise RefusedError(f"{package[:80]!r} is not a package", "write it like numpy or 'numpy>=2'")
    digests = sorted(path.name for path in locked.values())
    # Wheels are chosen for these, and hosts that share a home may differ in them.
    name = store.name_for(version, wanted, digests, platform.machine(), platform.libc_ver())
    root = root.absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with store.locked(root, name):
            if found := store.find(root, name):
                return found
            path = store.new(root, name)
            with store.finishing(path):
                _create(path, version, wanted, locked, _variables(env))
            return path
    except OSError as error:
        raise RefusedError(
            f"cannot build an environment in {root}: {error}",
            "check the node's disk, and ROTA_UV if it is set",
        ) from None


def locked_files(packages: Packages, blobs: str) -> dict[str, Path]:
    """For `build`, given the directory that has the job's blobs."""
    return {file.name: Path(blobs, file.blob) for file in packages.locked}


def run_uv(
    what: str, hint: str, arguments: Sequence[str], env: Mapping[str, str], cwd: Path, **more: str
) -> str:
    """What it prints. `what` follows "cannot" if it fails, and `env` is the job's. `more` are variables too."""
    return _checked(what, hint, _uv(arguments, _variables(env) | more, cwd))


def _create(
    path: Path, version: str, packages: list[str], locked: Mapping[str, Path], variables: dict[str, str]
) -> None:
    def run(what: str, hint: str, *arguments: str) -> None:
        _checked(what, hint, _uv(arguments, variables, path.parent))

    python = sys.executable if _own_python_fits(version, path.parent) else version
    hint = "install it on the node, or let the node download it"
    run(f"get Python {version}", hint, "venv", "--quiet", "--no-project", f"--python={python}", str(path))
    install = ["pip", "install", "--quiet", f"--python={path}/bin/python", *index_options(variables)]
    if locked:
        with tempfile.TemporaryDirectory() as directory:
            for name, source in locked.items():
                Path(directory, os.path.basename(name)).symlink_to(source)
            hint = "check that the node can reach a package index"
            run("install the locked packages", hint, *install, f"--requirements={directory}/{LOCK_FILE}")
    if packages:
        hint = "check the names, and that the node can reach a package index"
        run(f"install {', '.join(packages)[:200]}", hint, *install, "--", *packages)


def index_options(env: Mapping[str, str]) -> list[str]:
    """Not every uv reads the variable."""
    value = env.get("UV_NO_INDEX") or env.get("PIP_NO_INDEX", "")
    return ["--no-index"] if value.lower() in ("1", "true", "yes", "on") else []


def _own_python_fits(version: str, root: Path) -> bool:
    """Let uv judge the specifier, by showing it no other interpreter first."""
    own = os.path.realpath(sys.executable)
    with tempfile.TemporaryDirectory() as directory:
        os.symlink(own, f"{directory}/python3")
        arguments = ("python", "find", "--system", "--no-project", "--no-config", "--no-cache", version)
        done = _uv(arguments, {"PATH": directory, "UV_PYTHON_PREFERENCE": "system"}, root)
        return not done.returncode and own in map(os.path.realpath, done.stdout.splitlines())


def _checked(what: str, hint: str, done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode:
        said = " ".join(map(str.strip, done.stderr.strip().splitlines()[-15:]))[-1_500:]
        raise RefusedError(f"cannot {what}: {said or f'uv exited with {done.returncode}'}", hint)
    return done.stdout


def _uv(
    arguments: Sequence[str], variables: Mapping[str, str], cwd: Path
) -> subprocess.CompletedProcess[str]:
    uv = locate_uv()
    if not uv:
        raise RefusedError("this node has no uv to install packages with", "install uv there, or set ROTA_UV")
    try:
        return subprocess.run(
            [uv, "--color=never", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            text=True,
            env=variables,
            cwd=cwd,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise RefusedError("uv did not finish within an hour", "check the node's package index") from None


def locate_uv() -> str | None:
    if named := os.environ.get("ROTA_UV"):
        return os.path.abspath(shutil.which(named) or named)
    with contextlib.suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    found = shutil.which("uv")
    return found and os.path.abspath(found)


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    """The node's own settings, and over them the job's."""
    passed_on = {name: value for name, value in env.items() if _PASSED_ON.fullmatch(name)}
    merged = {**_translate_pip(os.environ), **os.environ, **_translate_pip(env), **passed_on}
    marker = {SLOT_MARKER: env[SLOT_MARKER]} if SLOT_MARKER in env else {}  # so that it ends with its slot
    return {name: value for name, value in merged.items() if not _WITHHELD.fullmatch(name)} | marker


def _translate_pip(env: Mapping[str, str]) -> dict[str, str]:
    variables = {name: env[pip_name] for pip_name, name in _FROM_PIP.items() if env.get(pip_name)}
    if "UV_FIND_LINKS" in variables:
        variables["UV_FIND_LINKS"] = ",".join(variables["UV_FIND_LINKS"].split())
    return variables

"""Virtual environments for jobs that name packages, built with uv and kept for the next job.

An environment cannot be moved, so it is built in place under a lock, and counts only once it is marked
ready. uv inherits the lock, so one that outlives its agent still keeps the next build out.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rota.errors import RefusedError
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.task_spec import TaskSpec

UNUSED_S = 30 * 86_400
_READY = ".rota-ready"
_TIMEOUT_S = 3_600
_NAME = re.compile(r"[0-9a-f]{24}")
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


def provide(root: Path, spec: TaskSpec, marker: str, link: Path) -> None:
    """Make `link` lead to a job's environment, or else be a file that says why there is none."""
    assert spec.packages
    with contextlib.suppress(OSError):  # the slot has ended, or was recalled and has built again
        try:
            env = spec.env | spec.env_overrides | {SLOT_MARKER: marker}
            built = build(root, spec.packages.python, spec.packages.requirements, env)
        except (RefusedError, OSError) as error:
            link.write_text(str(error))
        else:
            link.symlink_to(built)


def build(root: Path, version: str, packages: Sequence[str], env: Mapping[str, str]) -> Path:
    """The environment with these packages, for a Python like "3.11" or ">=3.11". Blocks while it builds."""
    version = version.strip()
    wanted = sorted({package.strip() for package in packages})
    if not _VERSION.fullmatch(version):
        raise RefusedError(f"{version[:40]!r} is not a Python version", "write it like 3.12 or >=3.11")
    for package in wanted:
        if not package or package.startswith("-") or not package.isprintable():
            raise RefusedError(f"{package[:80]!r} is not a package", "write it like numpy or 'numpy>=2'")
    path = root.absolute() / hashlib.sha256(json.dumps([version, wanted]).encode()).hexdigest()[:24]
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(path, fcntl.LOCK_EX) as lock:
            if not ((path / _READY).exists() and (path / "bin/python").exists()):
                _remove(path)
                try:
                    _create(path, version, wanted, _variables(env), lock)
                except BaseException:
                    _remove(path)
                    raise
            (path / _READY).touch()
            os.utime(path)
    except OSError as error:
        raise RefusedError(
            f"cannot build an environment in {root}: {error}",
            "check the node's disk, and ROTA_UV if it is set",
        ) from None
    return path


def sweep(root: Path, unused_for_s: float) -> None:
    """Remove environments that nothing has asked for lately, and what failed builds left."""
    for name in {path.stem for path in root.glob("*")}:
        if _NAME.fullmatch(name):
            path = root / name
            with contextlib.suppress(OSError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not (path / _READY).exists() or _is_unused(path, unused_for_s):
                    _remove(path)
                    path.with_suffix(".lock").unlink()


def hold(path: Path) -> None:
    """Keep sweeps away from an environment for as long as this process lives."""
    fcntl.flock(os.open(path / _READY, os.O_RDONLY), fcntl.LOCK_SH)


def _is_unused(path: Path, unused_for_s: float) -> bool:
    with (path / _READY).open("ab") as ready:
        fcntl.flock(ready, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while it is held
    return time.time() - path.stat().st_mtime >= unused_for_s


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[int]:
    while True:
        with path.with_suffix(".lock").open("ab") as file:
            fcntl.flock(file, mode)
            if os.fstat(file.fileno()).st_nlink:  # or else a sweep removed it while we waited
                yield file.fileno()
                return


def _remove(path: Path) -> None:
    (path / _READY).unlink(missing_ok=True)  # first, so that half an environment never looks whole
    shutil.rmtree(path, ignore_errors=True)


def _create(path: Path, version: str, packages: list[str], variables: dict[str, str], lock: int) -> None:
    def run(what: str, hint: str, *arguments: str) -> None:
        done = _uv(arguments, variables, path.parent, lock)
        if done.returncode:
            said = "\n".join(done.stdout.strip().splitlines()[-15:])[-1_500:]
            raise RefusedError(f"cannot {what}: {said or f'uv exited with {done.returncode}'}", hint)

    python = sys.executable if _own_python_fits(version, path.parent, lock) else version
    hint = "install it on the node, or let the node download it"
    run(f"get Python {version}", hint, "venv", "--quiet", "--no-project", f"--python={python}", str(path))
    if packages:
        options = ["--quiet", f"--python={path}/bin/python"]
        if variables.get("UV_NO_INDEX", "").lower() in ("1", "true", "yes", "on"):
            options.append("--no-index")  # not every uv reads the variable
        hint = "check the names, and that the node can reach a package index"
        run(f"install {', '.join(packages)[:200]}", hint, "pip", "install", *options, "--", *packages)


def _own_python_fits(version: str, root: Path, lock: int) -> bool:
    """Let uv judge the specifier, by showing it no other interpreter first."""
    own = os.path.realpath(sys.executable)
    with tempfile.TemporaryDirectory() as directory:
        os.symlink(own, f"{directory}/python3")
        arguments = ("python", "find", "--system", "--no-project", "--no-config", "--no-cache", version)
        done = _uv(arguments, {"PATH": directory, "UV_PYTHON_PREFERENCE": "system"}, root, lock)
        return not done.returncode and own in map(os.path.realpath, done.stdout.splitlines())


def _uv(
    arguments: Sequence[str], variables: Mapping[str, str], cwd: Path, lock: int
) -> subprocess.CompletedProcess[str]:
    uv = locate_uv()
    if not uv:
        raise RefusedError("this node has no uv to install packages with", "install uv there, or set ROTA_UV")
    try:
        return subprocess.run(
            [uv, "--color=never", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            text=True,
            env=variables,
            cwd=cwd,
            pass_fds=[lock],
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

"""Turning the files and projects that `--with` names into one lock file, with uv.

That is a pylock.toml (PEP 751), so every node installs the same versions. What it names by a path goes with the job,
and a project goes as a wheel that is built here.
"""

import hashlib
import os
import re
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from rota.errors import RefusedError, UsageError
from rota.host.environments import building
from rota.model.units import format_size

_MAX_FILE_BYTES = 1 << 30
_SAME_DATE = "1600000000"  # so that the same code gives the same wheel, and nodes keep their environment
_PYLOCK = re.compile(r"pylock(\.[^.]+)?\.toml")
_EXTRAS = re.compile(r"(.+?)(?:\[([\w\s,.-]*)\])?", re.DOTALL)
_OTHER_TOOLS = {
    "poetry.lock": "`poetry export -o requirements.txt` writes a file that it reads",
    "pdm.lock": "`pdm export -o requirements.txt` writes a file that it reads",
    "Pipfile": "`pipenv requirements > requirements.txt` writes a file that it reads",
    "Pipfile.lock": "`pipenv requirements > requirements.txt` writes a file that it reads",
}
_FOR_ANY_TOOL = "with --hosts, activate the environment and leave --with out"


def lock(paths: Sequence[str], python: str, env: Mapping[str, str], directory: str) -> dict[str, bytes]:
    """The lock file and what goes with it, by name. `python` is the oldest version that they must suit."""
    uv = _Uv(env, Path(directory))
    sources = [_Source(path, Path(directory)) for path in paths]
    locks = [source for source in sources if source.lock]
    if not locks:
        return _with_files(uv.compile(sources, python), uv.directory, uv)
    source = locks[0]
    if len(sources) > 1:
        raise UsageError(
            f"{source.lock} says all that is installed, so --with takes no other file or project beside it",
            "add that to the lock file",
        )
    assert source.lock
    if source.lock.name == "uv.lock":
        return _with_files(uv.export(source), source.lock.parent, uv)
    return _with_files(_read_toml(source.lock), source.lock.parent, uv)


class _Source:
    """One value of --with. It has a lock file, or a file of requirements, or else is a project or a wheel."""

    def __init__(self, given: str, directory: Path) -> None:
        match = _EXTRAS.fullmatch(given)
        assert match
        self.given = given
        self.extras = re.findall(r"[\w.-]+", match[2] or "")
        self.path = Path(os.path.normpath(directory / os.path.expanduser(match[1])))
        self.lock: Path | None = None
        self.requirements: Path | None = None
        name = self.path.name
        if not self.path.exists():
            raise UsageError(f"there is no {match[1]} to take packages from")
        if name in _OTHER_TOOLS or name.endswith((".yml", ".yaml")):
            _refuse(name)
        if self.path.is_dir() or name in ("pyproject.toml", "setup.py"):
            self.path = self.path if self.path.is_dir() else self.path.parent
            self._look_in_project()
        elif name == "uv.lock" or _PYLOCK.fullmatch(name):
            self.lock = self.path
        elif not name.endswith((".whl", ".tar.gz", ".zip")):
            self.requirements = self.path

    def _look_in_project(self) -> None:
        path = self.path
        settings = _read_toml(path / "pyproject.toml") if (path / "pyproject.toml").exists() else {}
        if (path / "uv.lock").exists():
            self.lock = path / "uv.lock"
        elif others := [name for name in _OTHER_TOOLS if (path / name).exists()]:
            _refuse(others[0])  # or the job would silently get other versions than those
        elif "build-system" in settings or (path / "setup.py").exists():
            return
        elif "project" in settings:  # as for uv, it is then no package itself
            self.requirements = path / "pyproject.toml"
        elif (path / "requirements.txt").exists():
            self.requirements = path / "requirements.txt"
        else:
            raise UsageError(
                f"{path} has no setup.py, no requirements.txt, and no pyproject.toml with a [project] table"
            )


def _refuse(name: str) -> None:
    hints = filter(None, (_OTHER_TOOLS.get(name), _FOR_ANY_TOOL))
    raise UsageError(f"--with cannot read {name}", "; or, ".join(hints))


class _Uv:
    def __init__(self, env: Mapping[str, str], directory: Path) -> None:
        self.directory = directory
        self._env = env

    def compile(self, sources: Sequence[_Source], python: str) -> dict[str, Any]:
        arguments = ["pip", "compile", "--quiet", "--universal", "--format=pylock.toml"]
        arguments += [f"--python-version={python}", *building.index_options(self._env)]
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as projects:
            for source in sources:
                if source.requirements:
                    arguments += [str(source.requirements), *(f"--extra={extra}" for extra in source.extras)]
                else:
                    extras = f"[{','.join(source.extras)}]" if source.extras else ""
                    print(source.path.as_uri() + extras, file=projects, flush=True)
            what = f"find the packages for {', '.join(source.given for source in sources)}"
            hint = "check the file, and that this machine can reach a package index"
            return tomllib.loads(self._run(what, hint, [*arguments, projects.name], self.directory))

    def export(self, source: _Source) -> dict[str, Any]:
        """A project's lock file must be up to date. One that was named is taken as it is."""
        assert source.lock
        arguments = ["export", "--quiet", "--format=pylock.toml"]
        arguments += ["--frozen" if source.path == source.lock else "--locked"]
        arguments += (f"--extra={extra}" for extra in source.extras)
        said = self._run(f"read {source.lock}", "`uv lock` writes it again", arguments, source.lock.parent)
        return tomllib.loads(said)

    def wheel(self, project: Path) -> tuple[str, bytes]:
        with tempfile.TemporaryDirectory() as built:
            arguments = ["build", "--wheel", f"--out-dir={built}", *building.index_options(self._env)]
            # setuptools would leave a build/ in the project, and take stale files from it the next time.
            settings = Path(built, "setuptools.cfg")
            settings.write_text(f"[build]\nbuild_base = {built}/build\n[egg_info]\negg_base = {built}\n")
            variables = {"DIST_EXTRA_CONFIG": str(settings), "SOURCE_DATE_EPOCH": _SAME_DATE}
            self._run(
                f"build {project}",
                "check that `uv build --wheel` works there",
                arguments,
                project,
                **variables,
            )
            [wheel] = Path(built).glob("*.whl")
            return wheel.name, _read(wheel)

    def _run(self, what: str, hint: str, arguments: list[str], directory: Path, **variables: str) -> str:
        try:
            return building.run_uv(what, hint, arguments, self._env, directory, **variables)
        except OSError as error:
            raise RefusedError(f"cannot {what}: {error.filename}: {error.strerror}") from None


def _with_files(locked: dict[str, Any], directory: Path, uv: _Uv) -> dict[str, bytes]:
    """Its paths start from `directory`."""
    files = {}
    try:
        for package in locked.get("packages", ()):
            for file in (package.get("archive"), package.get("sdist"), *package.get("wheels", ())):
                if file and "path" in file and "url" not in file:
                    source = directory / file["path"]
                    files[source.name] = _read(source)
                    file["path"] = source.name
            if project := package.pop("directory", None):
                name, files[name] = uv.wheel(directory / project["path"] / project.get("subdirectory", ""))
                package["archive"] = {
                    "path": name,
                    "hashes": {"sha256": hashlib.sha256(files[name]).hexdigest()},
                }
    except (AttributeError, KeyError, TypeError):
        raise UsageError("the lock file's packages are not as PEP 751 has them", "write it again") from None
    return files | {building.LOCK_FILE: tomli_w.dumps(locked).encode()}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UsageError(f"{path.name} is larger than the limit of {format_size(_MAX_FILE_BYTES)}")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None

"""What a pool's machine or an SSH host adds to the variables that a task brings from its submitter.

What the pool's `setup` changed counts as if it had run at the top of each task. Its directories go before or after
those of the submitter's search paths, and its other values replace the submitter's. The places that the user's login
names on an SSH host, and an engine's scratch directories, only add to the submitter's. --env wins over all.
"""

import base64
import gzip
import os
import re
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from rota.errors import UsageError
from rota.model.jobs.environment import AFTER_SETUP, BEFORE_SETUP, TEMPORARY
from rota.model.jobs.task_spec import Command, TaskSpec

_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")
# Others count as one if the setup has added to them. CUDA_PATH and many more name a single directory.
_SEARCH_PATH = re.compile(
    r"(|C|CLASS|INFO|MAN|MATLAB|MODULE|PYTHON)PATH|(LD_)?LIBRARY_PATH|C(PLUS)?_INCLUDE_PATH|PKG_CONFIG_PATH"
    r"|CMAKE_PREFIX_PATH|NODE_PATH|JULIA_(LOAD|DEPOT)_PATH|PERL5LIB|R_LIBS(_SITE)?|XDG_\w+_DIRS"
)
_SOFT_LIMIT = slice(26, 46)  # in a line of /proc/self/limits, which has one for each limit in their order
_LIMIT_NAMES = {getattr(resource, name): name[7:] for name in dir(resource) if name.startswith("RLIMIT_")}
_LIMIT_NAMES[resource.RLIMIT_NOFILE] = "NOFILE"  # which is also called OFILE

_JOB_IDS = ("SLURM_JOB_ID", "JOB_ID")
_SCRATCH = re.compile(r"\w*(SCRATCH|TMPDIR|_TMP|JOBFS)\w*|LOCAL|PFSDIR")
# Sites delete these with the job: the first always, and the others if they bear its id.
_OF_THE_ENGINE = ("SLURM_TMPDIR", "SLURM_SCRATCH", "_CONDOR_SCRATCH_DIR")
_ON_THE_NODE = ("LOCAL_SCRATCH", "L_SCRATCH_JOB", "LSCRATCH", "SNIC_TMP")
_FOR_LSCRATCH = "/lscratch"  # --gres=lscratch makes a directory here, and names it in no variable


class _Shell(NamedTuple):
    umask: int
    rlimits: dict[str, int | None]
    variables: dict[str, str]


class _PathChange(NamedTuple):
    first: list[str]
    last: list[str]
    removed: set[str]

    def applied(self, path: str) -> str:
        own = path.split(os.pathsep) if path else []
        kept = [entry for entry in own if entry not in self.removed]
        return os.pathsep.join(dict.fromkeys([*self.first, *kept, *self.last]))


@dataclass
class MachineSetup:
    values: dict[str, str | None] = field(default_factory=dict)  # None takes a variable away
    paths: dict[str, _PathChange] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # for a submitter who has no such variable
    of_login: Mapping[str, str] = field(default_factory=dict)
    rlimits: dict[str, int | None] = field(default_factory=dict)
    umask: int | None = None
    scratch: str | None = None  # the engine's
    # The variables that name that. On the engine each job has its own, so here each task does.
    scratch_names: tuple[str, ...] = ()

    def variables(self, submitted: Mapping[str, str]) -> dict[str, str]:
        paths = {name: change.applied(submitted.get(name, "")) for name, change in self.paths.items()}
        merged = {**self.defaults, **submitted, **paths, **self.values}
        return {name: value for name, value in merged.items() if value is not None}

    def path_from(self, path: str) -> str:
        return self.variables({"PATH": path}).get("PATH", path)

    def applied(self, spec: TaskSpec) -> TaskSpec:
        return replace(
            spec,
            env=self.variables(self._with_login(spec)),
            rlimits=spec.rlimits | self.rlimits,
            umask=spec.umask if self.umask is None else self.umask,
        )

    def _with_login(self, spec: TaskSpec) -> dict[str, str]:
        if spec.container:
            return spec.env
        env = dict(spec.env)
        has_own_python = bool(spec.packages) or not isinstance(spec.program, Command)
        for name, value in self.of_login.items():
            if has_own_python and name.startswith(("PYTHON", "VIRTUAL_ENV")):
                continue
            if name not in env:
                env[name] = value
            elif _SEARCH_PATH.fullmatch(name):
                env[name] = _PathChange([], _entries(value), set()).applied(env[name])
        return env


def take(of_login: Mapping[str, str] | None = None) -> MachineSetup:
    """From this process's variables, which then no longer hold the records."""
    found = MachineSetup()
    before, after = (os.environ.pop(name, None) for name in (BEFORE_SETUP, AFTER_SETUP))
    if before is not None and after is not None:
        found = _difference(_shell(before), _shell(after))
    found.of_login = of_login or {}
    _add_scratch(found, os.environ)
    return found


def _shell(record: str) -> _Shell:
    if not record:
        raise UsageError("the changes that the setup made could not be recorded", "install gzip and base64")
    text = gzip.decompress(base64.b64decode(record)).decode(errors="replace")
    head, _, rest = text.partition("\0")
    umask, _, *limits, _ = head.splitlines()
    soft = {_LIMIT_NAMES.get(number): line[_SOFT_LIMIT].strip() for number, line in enumerate(limits)}
    return _Shell(
        int(umask, 8),
        {name: int(value) if value.isdecimal() else None for name, value in soft.items() if name},
        dict(entry.split("=", 1) for entry in rest.split("\0") if "=" in entry),
    )


def _difference(before: _Shell, after: _Shell) -> MachineSetup:
    found = MachineSetup(
        rlimits={name: limit for name, limit in after.rlimits.items() if limit != before.rlimits[name]},
        umask=None if after.umask == before.umask else after.umask,
    )
    for name in (before.variables.keys() | after.variables.keys()).difference(_OF_THE_SHELL):
        old, new = before.variables.get(name, ""), after.variables.get(name)
        if new == before.variables.get(name):
            continue
        if name in TEMPORARY:  # the agent has it, and gives each task a directory in there
            found.values[name] = None
        elif new is not None and (_SEARCH_PATH.fullmatch(name) or _has_grown(old, new)):
            found.paths[name] = _path_change(_entries(old), _entries(new))
        else:
            found.values[name] = new
    return found


def _entries(path: str) -> list[str]:
    """Without the empty ones, which "dir:$PATH" leaves where there was no such variable."""
    return list(filter(None, path.split(os.pathsep)))


def _has_grown(old: str, new: str) -> bool:
    return old.startswith("/") and f":{old}:" in f":{new}:"


def _path_change(old: list[str], new: list[str]) -> _PathChange:
    for start in reversed(range(len(new) - len(old) + 1)):
        if new[start : start + len(old)] == old:
            return _PathChange(new[:start], new[start + len(old) :], set())
    # Modules also take entries out, and move others to the front.
    first, last = list(new), list[str]()
    while first and first[-1] not in old:
        last.insert(0, first.pop())
    if not first:
        return _PathChange(new, [], set(old))
    in_order = reversed(old)
    while first and first[-1] in in_order:
        first.pop()
    return _PathChange(first, last, set(old).difference(new))


def _add_scratch(setup: MachineSetup, environ: Mapping[str, str]) -> None:
    job = next(filter(None, map(environ.get, _JOB_IDS)), "")
    if not job and "_CONDOR_SCRATCH_DIR" not in environ:
        return
    offered = {
        name: path
        for name, path in environ.items()
        if _SCRATCH.fullmatch(name) and name not in TEMPORARY and _is_usable(path)
    }
    of_this_job = {name for name, path in offered.items() if job in re.findall(r"\d+", path)}
    setup.scratch_names = (
        *filter(offered.__contains__, _OF_THE_ENGINE),
        *filter(of_this_job.__contains__, _ON_THE_NODE),
    )
    setup.defaults = offered
    if "TMPDIR" not in setup.values:
        unnamed = [f"{_FOR_LSCRATCH}/{job}"] if job else []
        setup.scratch = next(
            filter(_is_usable, [*map(offered.__getitem__, setup.scratch_names), *unnamed]), None
        )


def _is_usable(path: str) -> bool:
    return os.path.isabs(path) and os.path.isdir(path) and os.access(path, os.W_OK)

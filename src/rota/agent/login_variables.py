"""Giving a job on an SSH host the places that the user's profile there names. The submitter's own come first."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from rota.model.jobs.task_spec import Command
from rota.wire.slots import Open

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "MODULEPATH", "PERL5LIB", "PYTHONPATH", "R_LIBS")


def added_to(opened: Open, of_login: Mapping[str, str]) -> Open:
    spec = opened.spec
    if not of_login or spec.container:
        return opened
    has_own_python = bool(spec.packages) or not isinstance(spec.program, Command)
    env = dict(spec.env)
    for name, value in of_login.items():
        if has_own_python and name.startswith(("PYTHON", "VIRTUAL_ENV")):
            continue
        if name not in env:
            env[name] = value
        elif name in _SEARCH_PATHS:
            places = [*env[name].split(os.pathsep), *value.split(os.pathsep)]
            env[name] = os.pathsep.join(dict.fromkeys(places))
    return replace(opened, spec=replace(spec, env=env))

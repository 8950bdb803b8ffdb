"""Which Unix account runs a slot's tasks."""

import contextlib
import os
import pwd
from collections.abc import Collection
from pathlib import Path

from rota.errors import RefusedError, UsageError
from rota.wire.node_requests import NodeRequest
from rota.wire.slots import Open

_LOGIN_DEFS = Path("/etc/login.defs")
_NOBODY = (65_534, 4_294_967_294)


def check_allowed(names: Collection[str]) -> None:
    if names and os.geteuid() != 0:
        raise UsageError("--allow-account needs an agent that runs as root", "no other can switch accounts")
    for name in names:
        if not _find(name):
            raise UsageError(f"this host has no Unix account {name[:100]!r} to allow")


def choose(opened: Open | NodeRequest, allowed: Collection[str]) -> pwd.struct_passwd | None:
    """The account that a root agent switches to, or None to stay root. A refusal follows the node's name."""
    name = opened.owner
    if name == "root" and (opened.own_node or name in allowed):
        return None
    entry = _find(name)
    if not entry:
        raise RefusedError(
            f"has no Unix account {name}; create one there, or join the node with an agent that is not root"
        )
    least = _login_default("UID_MIN")
    least_uid = int(least) if least.isdecimal() else 1_000
    is_system = entry.pw_uid < least_uid or entry.pw_uid in (0, *_NOBODY) or name == "nobody"
    if is_system and name not in allowed:
        raise RefusedError(
            f"runs no tasks as {name}, which is a system account; "
            f"submit as another user, or start its agent with --allow-account {name}"
        )
    return entry


def groups_of(user: pwd.struct_passwd) -> tuple[int, ...]:
    return tuple(os.getgrouplist(user.pw_name, user.pw_gid))


def login_path() -> str:
    """The PATH that a user gets on logging in. Root's own is none of theirs."""
    return _login_default("ENV_PATH").removeprefix("PATH=") or "/usr/local/bin:/usr/bin:/bin"


def _find(name: str) -> pwd.struct_passwd | None:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    return entry if entry.pw_name == name else None  # some directories ignore case, and Ada is not ada


def _login_default(key: str) -> str:
    with contextlib.suppress(OSError):
        for words in map(str.split, _LOGIN_DEFS.read_text(errors="replace").splitlines()):
            if len(words) > 1 and words[0] == key:
                return words[1]
    return ""

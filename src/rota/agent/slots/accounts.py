"""Which Unix account runs a slot's tasks."""

import contextlib
import grp
import hashlib
import os
import pwd
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from rota.agent.options import Options
from rota.errors import RefusedError, UsageError
from rota.wire.node_requests import NodeRequest
from rota.wire.slots import Open

_LOGIN_DEFS = Path("/etc/login.defs")
_NOBODY = (65_534, 4_294_967_294)
_GPU_GROUPS = ("render", "video")
_MAKING_S = 30


def check_allowed(names: Collection[str]) -> None:
    if names and os.geteuid() != 0:
        raise UsageError("--allow-account needs an agent that runs as root", "no other can switch accounts")
    for name in names:
        if not find(name):
            raise UsageError(f"this host has no Unix account {name[:100]!r} to allow")


def choose(opened: Open | NodeRequest, options: Options) -> pwd.struct_passwd | None:
    """The account that a root agent switches to, or None to stay root. A refusal follows the node's name."""
    name = opened.owner
    if options.makes_accounts:
        return _made_for(name)
    allowed = options.allowed_accounts
    if name == "root" and (opened.own_node or name in allowed):
        return None
    entry = find(name)
    if not entry:
        raise RefusedError(f"has no Unix account {name}; an admin must create one there")
    if is_system(entry) and name not in allowed:
        raise RefusedError(
            f"runs no tasks as {name}, which is a system account; "
            f"submit as another user, or start its agent with --allow-account {name}"
        )
    return entry


def is_system(user: pwd.struct_passwd) -> bool:
    least = _login_default("UID_MIN")
    least_uid = int(least) if least.isdecimal() else 1_000
    return user.pw_uid < least_uid or user.pw_uid in (0, *_NOBODY) or user.pw_name == "nobody"


def groups_of(user: pwd.struct_passwd) -> tuple[int, ...]:
    return tuple(os.getgrouplist(user.pw_name, user.pw_gid))


def login_path() -> str:
    """The PATH that a user gets on logging in. Root's own is none of theirs."""
    return _login_default("ENV_PATH").removeprefix("PATH=") or "/usr/local/bin:/usr/bin:/bin"


def _made_for(owner: str) -> pwd.struct_passwd:
    """Never an account of the owner's own name, which on a cloud's image may well be allowed to use sudo."""
    is_plain = re.fullmatch(r"[a-z0-9_-]{1,27}", owner)  # what every useradd takes
    name = f"rota-{owner}" if is_plain else f"rota_{hashlib.sha256(owner.encode()).hexdigest()[:24]}"
    if entry := find(name):
        return entry
    groups = [group.gr_name for group in grp.getgrall() if group.gr_name in _GPU_GROUPS]
    command = ["useradd", "--create-home", "--user-group", f"--groups={','.join(groups)}", name]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=_MAKING_S)
    except (OSError, subprocess.SubprocessError) as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else error
        raise RefusedError(f"cannot make a Unix account for {owner}: {said}") from None
    entry = pwd.getpwnam(name)
    os.chmod(entry.pw_dir, 0o700)
    return entry


def find(name: str) -> pwd.struct_passwd | None:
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

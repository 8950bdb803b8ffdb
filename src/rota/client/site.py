"""What is installed and running on this machine, for `rota setup` and `rota doctor`."""

import os
import pwd
import socket
import subprocess
import sys
from pathlib import Path

from rota.errors import UsageError
from rota.host import locks, this_node
from rota.host.home import Home
from rota.host.this_node import SITE_SETTINGS, site_server
from rota.model.jobs.dialects import STAND_INS, Dialect, is_shim
from rota.wire.addresses import decode_token, split_endpoint

__all__ = ["SITE_SETTINGS", "site_server"]

_NOBODY = 65_534
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"  # sudo's own may lack what users have


def home_in_use() -> Path | None:
    """That of this machine's shared server or root agent, however it was started."""
    if home := this_node.machine_home():
        return home.path
    default = Home.default()
    holder = locks.last_holder(default.server_lock)
    has_joined = this_node.own_mark(default).exists() or any(default.path.glob("joined/*/enrolment.json"))
    return default.path if has_joined or (holder and not holder.personal) else None


def running(home: Path, daemon: str) -> int | None:
    """The pid of a "server" or an "agent" that a person or a unit has started."""
    if daemon == "server":
        paths = [Home(home).server_lock]
    else:
        paths = [*Home(home).agent_locks(), *home.glob("joined/*/agent.lock")]
    holders = (locks.last_holder(path) for path in paths if locks.is_held(path))
    return next((holder.pid for holder in holders if holder and not holder.personal), None)


def personal_home() -> Path | None:
    """The caller's, if a personal cluster runs there."""
    default = Home.default()
    holder = locks.last_holder(default.server_lock)
    return default.path if holder and holder.personal and locks.is_held(default.server_lock) else None


def check_listen(endpoint: str) -> None:
    """By trying another port of that address, since the server may be using this one."""
    host, _ = split_endpoint(endpoint)
    try:
        family, _, _, _, address = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {endpoint}: {error}", "give an address of this machine, or :PORT"
        ) from None


def server_of(join_token: str) -> str:
    return ", ".join(decode_token("join", join_token).endpoints)


def real_command(dialect: Dialect) -> str | None:
    """The first of that scheduler's own commands that is installed here."""
    places = f"{os.environ.get('PATH', '')}:{_USUAL_PATH}".split(":")
    found = (os.path.join(place, name) for name in STAND_INS[dialect] for place in places if place)
    return next((path for path in found if os.access(path, os.X_OK) and not is_shim(path)), None)


def why_others_cannot_run() -> str | None:
    """Root tries this installation as an ordinary account."""
    people = this_node.login_accounts()
    account = people[0] if people else None
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-c", "import rota.cli.main, rota.client.api.client"],
            user=account.pw_uid if account else _NOBODY,
            group=account.pw_gid if account else _NOBODY,
            extra_groups=os.getgrouplist(account.pw_name, account.pw_gid) if account else [],
            cwd="/",
            capture_output=True,
            text=True,
        )
    except OSError as error:
        said = f"{sys.executable}: {error.strerror}"
    else:
        if not trial.returncode:
            return None
        said = trial.stderr.strip().rpartition("\n")[2]
    closed = this_node.closed_to_others()
    return f"{closed} is closed to them" if closed else said


def other_owner() -> tuple[str, Path] | None:
    """An account other than root that can change this installation, and so what a root service runs."""
    for path in this_node.installed_paths():
        if uid := path.stat().st_uid:
            try:
                return pwd.getpwuid(uid).pw_name, path
            except KeyError:
                return f"uid {uid}", path
    return None

"""Where systemd keeps a process, and asking it for a better place.

A login's processes are in its session's scope, which logind kills at logout where `KillUserProcesses` is set.
A scope of the user's own systemd lasts while the user lingers or has any session, and its cgroup is the user's to
divide. A session that is not killed stays for as long as it has a process, so a placeholder is left there.

Only a login is ever left. A batch job's cgroup, a container's and a task's are there to hold what runs in them.
"""

import contextlib
import enum
import os
import pwd
import re
import socket
import subprocess
import time
from pathlib import Path

from rota.host import cgroups
from rota.host.socket_peers import peer_of
from rota.model.jobs.environment import SLOT_MARKER

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_EMPTY_LIST = "as 0"  # of strings, as busctl prints it
_PATIENCE_S = 20
_UNLIMITED = 2**64 - 1
_OWN_SCOPE = r"/(rota-(?:login-)?[0-9a-f]{8})[-0-9a-f]*\.scope"
_WAIT_FOR_SCOPES = 'while set -- "$0"*.scope; [ -d "$1" ]; do sleep 10; done &'


class Lifetime(enum.StrEnum):
    """What logind ends a process with."""

    SESSION = "session"  # the login that started it
    USER = "user"  # the user's last login, unless the user lingers


def leave_login() -> bool:
    """Move this process from a login to a scope of its own, if it is in one and systemd agrees."""
    own = _cgroup_of("self")
    uid = os.geteuid()
    earlier = re.search(_OWN_SCOPE, own)
    is_login = own.startswith(f"/user.slice/user-{uid}.slice/" if uid else "/user.slice/")
    if SLOT_MARKER in os.environ or not (is_login or earlier):
        return False
    is_session = bool(uid) and not _is_under_user(own)
    # Scopes that stem from one session share a prefix, so that one process there can wait for them all.
    prefix = "rota-login" if is_session else "rota"
    family = earlier[1] if earlier else f"{prefix}-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        if is_session:
            # It starts now, to be born in the session, and learns of the scope once there is one.
            command = ["/bin/sh", "-c", 'read -r scopes && exec /bin/sh -c "$0" "$scopes"', _WAIT_FOR_SCOPES]
            placeholder = stack.enter_context(_quiet_process(command))
        scope = _start_scope(f"{family}-{os.urandom(4).hex()}", os.getpid(), "rota")
        if scope and is_session and placeholder.stdin:
            placeholder.stdin.write(os.fsencode(scope.with_name(family)) + b"\n")
    return scope is not None


def is_service() -> bool:
    """Whether this process is itself a service, as against something that runs within one."""
    own = _cgroup_of("self")
    if not own.endswith(".service"):
        return False
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        return True
    with contextlib.suppress(OSError):  # before version 248, or under a script that forks
        return (_directory(own) / "cgroup.procs").read_text().split() == [str(os.getpid())]
    return False


def scope_for_tasks() -> Path | None:
    """A cgroup beside this service's. It lasts while this process does, and then while anything runs in it."""
    own = _cgroup_of("self")
    if os.geteuid() and not _is_under_user(own):  # only root may ask the system's systemd
        return None
    holder = _quiet_process(["/bin/sh", "-c", "read -r _"])
    assert holder.stdin
    os.dup(holder.stdin.fileno())  # which only this process's end closes
    within = Path(own).parent.name
    properties = [("Slice", "s", within)] if within.endswith(".slice") else []
    scope = _start_scope(f"rota-tasks-{os.urandom(4).hex()}", holder.pid, "rota tasks", *properties)
    if not scope:
        holder.kill()
        holder.wait()
    return scope


def lifetime() -> Lifetime | None:
    """None if no logout ends this process."""
    own = _cgroup_of("self")
    found = re.match(r"/user\.slice/user-(\d+)\.slice/(session-|user@)", own)
    if not found:
        return None
    if found[2] == "session-":
        return Lifetime.SESSION if _is_killed_at_logout(int(found[1])) else None
    has_placeholder = "/rota-login-" in own and not _is_killed_at_logout(int(found[1]))
    return None if has_placeholder else Lifetime.USER


def lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{_account(os.geteuid())}")


def _is_under_user(cgroup: str) -> bool:
    return f"/user@{os.geteuid()}.service/" in cgroup


def _is_killed_at_logout(uid: int) -> bool:
    names = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    said = _busctl("--system", "get-property", *_LOGIND, *names)
    if not said:
        return False
    everyone, only, excluded = said.splitlines()
    name = f'"{_account(uid)}"'
    if name in excluded.split() or (uid == 0 and excluded == _EMPTY_LIST):
        return False
    return everyone == "b true" if only == _EMPTY_LIST else name in only.split()


def _start_scope(name: str, pid: int, description: str, *more: tuple[str, ...]) -> Path | None:
    """The scope's cgroup, once the process is in it."""
    uid = os.geteuid()
    bus = f"/run/user/{uid}/bus" if uid else "/run/dbus/system_bus_socket"
    if not _shares_pids(bus):
        return None
    properties = [
        ("Description", "s", description),
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("TasksMax", "t", str(_UNLIMITED)),  # each slot has a bound of its own
        ("CollectMode", "s", "inactive-or-failed"),
        *_own_limits(),
        *more,
    ]
    words = [f"{name}.scope", "fail", str(len(properties)), *(word for each in properties for word in each)]
    call = ("call", *_MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", *words, "0")
    if not _busctl(f"--address=unix:path={bus}", *call):
        return None
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        found = _cgroup_of(pid)
        if found.endswith(f"/{name}.scope"):
            return _directory(found)
        if time.monotonic() > deadline:
            return None
        time.sleep(0.002)


def _own_limits() -> list[tuple[str, str, str]]:
    """Those of the unit that is left behind. Whoever set them meant them for the tasks too."""
    own = Path(_cgroup_of("self"))
    unit = next((each for each in (own, *own.parents) if each.suffix in (".scope", ".service")), own)
    limits = []
    for name, file in (("MemoryMax", "memory.max"), ("MemoryHigh", "memory.high")):
        with contextlib.suppress(OSError, ValueError):
            limits.append((name, "t", str(int((_directory(str(unit)) / file).read_text()))))
    with contextlib.suppress(OSError, ValueError):
        quota_us, period_us = map(int, (_directory(str(unit)) / "cpu.max").read_text().split())
        limits.append(("CPUQuotaPerSecUSec", "t", str(quota_us * 1_000_000 // period_us)))
    return limits


def _shares_pids(bus: str) -> bool:
    """Whether the bus is there, and not outside a container, where this one's pids mean other processes."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.settimeout(_PATIENCE_S)
            probe.connect(bus)
        except OSError:
            return False
        return peer_of(probe).pid != 0


def _busctl(*arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["busctl", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
            timeout=_PATIENCE_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _quiet_process(command: list[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )


def _cgroup_of(process: int | str) -> str:
    """In the hierarchy by which systemd knows its units."""
    paths = cgroups.membership(process)
    return paths.get("name=systemd") or paths.get(cgroups.UNIFIED, "")


def _directory(cgroup: str) -> Path:
    version_1 = cgroups.ROOT / "systemd"
    return (version_1 if version_1.is_dir() else cgroups.ROOT) / cgroup.lstrip("/")


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)

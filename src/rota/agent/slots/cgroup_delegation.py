"""Finding cgroups that the agent may divide among its slots.

Version 2 gives controllers only to the children of a cgroup with no process of its own. So whatever is in the
cgroup steps down to a leaf first. A service cannot do that to its own: systemd before 254 puts the restarted
agent back at the top, and fails for as long as a task runs. Its tasks get a scope beside it instead.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from rota.host import cgroups, systemd

log = logging.getLogger(__name__)
_CONTROLLERS = ("cpu", "memory", "pids")
_LEAF = "rota-agent"


@dataclass(frozen=True)
class Delegation:
    parents: tuple[Path, ...] = ()  # under which slots' cgroups go. With none, slots are watched
    for_runners: Path | None = None  # if they are not to stay in the agent's own


def obtain() -> Delegation:
    own = cgroups.own_directories()
    if "memory" in own:
        return _version_1(own)
    if cgroups.UNIFIED not in own:
        return Delegation()
    if systemd.is_service():
        scope = systemd.scope_for_tasks()
        if scope and _divide(scope):
            return Delegation((scope,), scope / _LEAF)
        log.warning("tasks are watched, since systemd gives this service no scope for them")
        return Delegation()
    top = own[cgroups.UNIFIED]
    if top.name == _LEAF:  # an earlier agent has divided the one above
        top = top.parent
    if _is_unshared(top) and _divide(top):
        return Delegation((top,))
    if systemd.leave_login():
        top = cgroups.own_directories()[cgroups.UNIFIED]
        if _divide(top):
            return Delegation((top,))
    return Delegation()


def _version_1(own: dict[str, Path]) -> Delegation:
    usable = {name: own[name] for name in _CONTROLLERS if name in own and os.access(own[name], os.W_OK)}
    is_enough = "cpu" in usable and "memory" in usable
    return Delegation(tuple(dict.fromkeys(usable.values())) if is_enough else ())


def _is_unshared(cgroup: Path) -> bool:
    try:
        return set((cgroup / "cgroup.procs").read_text().split()) <= {str(os.getpid())}
    except OSError:
        return False


def _divide(cgroup: Path) -> bool:
    """Memory is enough. Before version 252 a user's systemd is not given the CPU controller."""
    try:
        available = (cgroup / "cgroup.controllers").read_text().split()
        if "memory" not in available:
            return False
        (cgroup / _LEAF).mkdir(exist_ok=True)
        for pid in (cgroup / "cgroup.procs").read_text().split():
            (cgroup / _LEAF / "cgroup.procs").write_text(pid)
        wanted = " ".join(f"+{name}" for name in _CONTROLLERS if name in available)
        (cgroup / "cgroup.subtree_control").write_text(wanted)
    except OSError:
        return False
    return True

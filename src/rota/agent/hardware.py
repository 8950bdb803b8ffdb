"""What this host has to offer, and whether the agent may make cgroups on it."""

import contextlib
import os
import re
from pathlib import Path

_CONTROLLERS = ("cpu", "memory")
_AGENT_LEAF = "rota-agent"


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def memory_bytes() -> int:
    """The host's memory, or less where the agent is itself in a limited cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for own in _own_cgroups().values():
        for directory in (own, *own.parents):
            for name in ("memory.max", "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((directory / name).read_text()))
    return min(limits)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def cgroup_parents() -> list[Path]:
    """The directories under which slots' cgroups go, or none if the agent may not use them."""
    own = _own_cgroups()
    try:
        if all(controller in own for controller in _CONTROLLERS):
            parents = list(dict.fromkeys(own[controller] for controller in _CONTROLLERS))
            return parents if all(os.access(parent, os.W_OK) for parent in parents) else []
        return [_delegate(own[""])] if "" in own else []
    except OSError:
        return []


def _delegate(own: Path) -> Path:
    """Version 2 gives controllers only to children of a cgroup with no process, so the agent steps down."""
    parent = own.parent if own.name == _AGENT_LEAF else own
    if not set(_CONTROLLERS) <= set((parent / "cgroup.controllers").read_text().split()):
        raise PermissionError("the controllers are not delegated")
    if not set((parent / "cgroup.procs").read_text().split()) <= {str(os.getpid())}:
        raise PermissionError("the cgroup is shared with other programs")
    (parent / _AGENT_LEAF).mkdir(exist_ok=True)
    (parent / _AGENT_LEAF / "cgroup.procs").write_text("0")
    (parent / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in _CONTROLLERS))
    return parent


def _own_cgroups() -> dict[str, Path]:
    """This process's directory for each version 1 controller, and under "" for version 2."""
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        return {}
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    found = {}
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if name in paths and paths[name].is_relative_to(root):
                found[name] = Path(mount_point) / paths[name].relative_to(root)
    return found


def addresses() -> tuple[str, ...]:
    """Those of IPv4 at which other hosts may reach this one. Read from /proc, since importing psutil takes longer."""
    with contextlib.suppress(OSError):
        found = re.findall(r"\|-- ([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
        return tuple(dict.fromkeys(address for address in found if not address.startswith("127.")))[:20]
    return ()


def platform() -> str:
    system = os.uname()
    return f"{system.sysname}-{system.release}-{system.machine}"

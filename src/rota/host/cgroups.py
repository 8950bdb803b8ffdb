"""Which cgroups a process is in, and where their directories are."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
UNIFIED = ""  # stands for version 2 where the name of a version 1 controller would


def membership(process: int | str = "self") -> dict[str, str]:
    """By controller, its cgroup's path within the hierarchy. Empty if the kernel does not say."""
    try:
        lines = Path(f"/proc/{process}/cgroup").read_text().splitlines()
    except OSError:
        return {}
    paths: dict[str, str] = {}
    for line in lines:
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    return paths


def own_directories() -> dict[str, Path]:
    """By controller, the directory of this process's cgroup, wherever that is mounted."""
    paths = {controller: Path(path) for controller, path in membership().items()}
    try:
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        return {}
    found = {}
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        controllers = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        for controller in controllers:
            if controller in paths and paths[controller].is_relative_to(root):
                found[controller] = Path(mount_point) / paths[controller].relative_to(root)
    return found

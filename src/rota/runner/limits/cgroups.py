"""A slot's cgroups: one directory under version 2, and one for each controller under version 1."""

import contextlib
import os
import signal
import time

_PERIOD_US = 100_000


class Cgroups:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths  # as text, since `Path` would cost every job more than the system calls do

    def __bool__(self) -> bool:
        return bool(self._paths)

    def create(self, cpus: int, memory_bytes: int | None, processes: int) -> None:
        limits = {"cpu.max": f"{cpus * _PERIOD_US} {_PERIOD_US}", "cpu.cfs_quota_us": str(cpus * _PERIOD_US)}
        limits["pids.max"] = str(processes)
        if memory_bytes:
            # In this order, and with swap, which would otherwise hide the excess.
            names = ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
            limits |= dict.fromkeys(names, str(memory_bytes)) | {"memory.swap.max": "0"}
        for path in self._paths:
            os.mkdir(path, 0o755)
            os.chmod(path, 0o755)  # whatever the umask: a runner that is a user's reads the counters
            for name, value in limits.items():
                if _has(path, name):
                    with open(f"{path}/{name}", "wb", buffering=0) as file:
                        file.write(value.encode())

    def limits_cpus(self) -> bool:
        return any(_has(path, name) for path in self._paths for name in ("cpu.max", "cpu.cfs_quota_us"))

    def open_for_joining(self) -> list[int]:
        """Descriptors through which a single-threaded process joins, by writing 0."""
        # Version 1 can move one thread, which spares the kernel a lock that takes milliseconds.
        files = (f"{path}/tasks" if _has(path, "tasks") else f"{path}/cgroup.procs" for path in self._paths)
        return [os.open(file, os.O_WRONLY) for file in files]

    def destroy(self) -> None:
        """Kill whatever is still inside, and remove the directories with any that a task made in them."""
        for top in self._paths:
            with contextlib.suppress(OSError):
                os.rmdir(top)  # nearly always it is empty
            while os.path.exists(top):
                for directory, _, _ in os.walk(top, topdown=False):
                    with contextlib.suppress(OSError):  # busy until its processes are gone
                        _kill_members(directory)
                        os.rmdir(directory)
                if os.path.exists(top):
                    time.sleep(0.01)


def _has(cgroup: str, name: str) -> bool:
    return os.access(f"{cgroup}/{name}", os.F_OK)


def _kill_members(cgroup: str) -> None:
    with open(f"{cgroup}/cgroup.procs") as members:
        pids = list(map(int, members.read().split()))
    for pid in pids:
        if pid:  # 0 stands for one in another pid namespace
            os.kill(pid, signal.SIGKILL)

"""A slot's cgroups: one directory under version 2, and one for each controller under version 1."""

import contextlib
import os
import signal
import time
from pathlib import Path

_PERIOD_US = 100_000


class Cgroups:
    def __init__(self, paths: list[str]) -> None:
        self._paths = list(map(Path, paths))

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
            path.mkdir(0o755)
            path.chmod(0o755)  # whatever the umask: a runner that is a user's reads the counters
            for name, value in limits.items():
                if (path / name).exists():
                    (path / name).write_text(value)

    def limits_cpus(self) -> bool:
        return any((path / name).exists() for path in self._paths for name in ("cpu.max", "cpu.cfs_quota_us"))

    def open_for_joining(self) -> list[int]:
        """Descriptors through which a single-threaded process joins, by writing 0."""
        # Version 1 can move one thread, which spares the kernel a lock that takes milliseconds.
        files = (
            path / "tasks" if (path / "tasks").exists() else path / "cgroup.procs" for path in self._paths
        )
        return [os.open(file, os.O_WRONLY) for file in files]

    def destroy(self) -> None:
        """Kill whatever is still inside, and remove the directories with any that a task made in them."""
        for top in self._paths:
            while top.exists():
                for directory, _, _ in os.walk(top, topdown=False):
                    with contextlib.suppress(OSError):  # busy until its processes are gone
                        for pid in Path(directory, "cgroup.procs").read_text().split():
                            if int(pid):  # 0 stands for one in another pid namespace
                                os.kill(int(pid), signal.SIGKILL)
                        os.rmdir(directory)
                if top.exists():
                    time.sleep(0.01)

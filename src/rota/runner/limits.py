"""Holding a slot's processes to their CPUs and memory.

With cgroups the kernel does it, and this only notices a kill. Without them the tree is sampled: one over
its memory is ended, and one over its CPUs is confined to that many cores.
"""

import contextlib
import os
import time

from rota.model.jobs import Request
from rota.model.tasks import Cause, Ending
from rota.model.units import format_size
from rota.runner.cgroups import Cgroups
from rota.runner.tree import Tree, threads

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_SAMPLE_S, _MEMORY_SAMPLE_S = 0.25, 0.025
_CPU_TOLERANCE = 0.25  # of a CPU, since the kernel counts in ticks


class Limits:
    def __init__(self, request: Request, tree: Tree, cgroups: Cgroups, cores: list[int]) -> None:
        self.next_sample = 0.0
        self._request, self._tree, self._cgroups, self._cores = request, tree, cgroups, cores
        self._interval_s = _MEMORY_SAMPLE_S if request.memory_bytes and not cgroups else _SAMPLE_S
        self._kills = cgroups.memory_kills()
        self._cpu_mark: tuple[float, float] | None = None

    def restart(self) -> None:
        self.next_sample, self._cpu_mark = time.monotonic() + self._interval_s, None

    def sample(self) -> Ending | None:
        """Look at the tree, and say if it must end."""
        started, members = time.monotonic(), self._tree.members()
        stats = list(filter(None, map(_stat, members)))
        memory = sum(int(stat[21]) for stat in stats) * _PAGE_BYTES
        limit = self._request.memory_bytes
        if (len(stats) > 1 and memory > self._tree.peak_bytes) or (limit and memory > limit):
            memory = sum(map(_own_memory_bytes, members))  # dearer, but counts a shared page once
        self._tree.peak_bytes = max(self._tree.peak_bytes, memory)
        # However large the tree, watching it takes at most a twentieth of a CPU.
        self.next_sample = time.monotonic() + max(self._interval_s, 20 * (time.monotonic() - started))
        if self._cgroups:
            return self.killed_for_memory()
        self._watch_cpu(
            members, self._tree.cpu_s + sum(sum(map(int, s[11:15])) for s in stats) / _TICKS_PER_S
        )
        return self._out_of_memory() if limit and memory > limit else None

    def killed_for_memory(self) -> Ending | None:
        """Whether the kernel has killed one of the processes since the last look."""
        if not self._request.memory_bytes or (kills := self._cgroups.memory_kills()) == self._kills:
            return None
        self._kills = kills
        return self._out_of_memory()

    def _out_of_memory(self) -> Ending:
        limit = format_size(self._request.memory_bytes or 0)
        return Ending(Cause.OUT_OF_MEMORY, detail=f"it needed more than the {limit} that it asked for")

    def _watch_cpu(self, members: list[int], cpu_s: float) -> None:
        now = time.monotonic()
        then, cpu_then_s = self._cpu_mark = self._cpu_mark or (now, cpu_s)
        if now - then < _SAMPLE_S:
            return
        self._cpu_mark = now, cpu_s
        if (cpu_s - cpu_then_s) / (now - then) > self._request.cpus + _CPU_TOLERANCE:
            # The runner too, so that the slot's later tasks start confined.
            for thread in (thread for pid in (os.getpid(), *members) for thread in threads(pid)):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, self._cores)


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name: field 3 of proc(5) is at 0."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _own_memory_bytes(pid: int) -> int:
    """The process's share of the memory that cannot be dropped, which leaves out mapped files."""
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in file if line.startswith("Pss")}
    except OSError:
        return 0
    return (kilobytes.get("Pss", 0) - kilobytes.get("Pss_File", 0)) << 10

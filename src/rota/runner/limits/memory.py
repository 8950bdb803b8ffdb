"""How much memory a slot's processes use, and whether the kernel has killed one of them for it.

Use is what the kernel cannot drop: anonymous and shared memory, also where it is swapped out, but not cached or mapped
files. The runner keeps its last reading in a file, from which the agent judges the whole node
(`agent/hardware/memory_watch.py`).
"""

import contextlib
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rota.host import cgroups
from rota.runner.slot_directory import Directory

_READING = struct.Struct("qqq??")
_KILLED_FIRST = b"1000"
_USED_IN_VERSION_1 = ("total_rss", "total_shmem", "total_swap")  # lines of memory.stat
_USED_IN_VERSION_2 = ("anon", "shmem")


class Reading(NamedTuple):
    serial: int  # changes when the processes do, so that a late order to stop them cannot hit the next task
    used_bytes: int
    booked_bytes: int
    is_limited: bool  # by its own --mem, and so by nothing else
    is_idle: bool  # it is a warm worker between calls


class ReadingFile:
    """Where the runner publishes its readings."""

    def __init__(self, directory: Directory) -> None:
        self._file = None
        with contextlib.suppress(OSError):
            self._file = os.open(directory.memory, os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, reading: Reading) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a full disk must not end the task
                os.pwrite(self._file, _READING.pack(*reading), 0)


class OomScore:
    """The runner's own, which its children inherit. Setting it in the child would cost the start by vfork."""

    def __init__(self) -> None:
        self._file = None
        self._original = self._current = b""
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._original = self._current = os.pread(self._file, 16, 0)

    def maximise(self) -> None:
        """The kernel's OOM killer takes what is started from now on before anything else."""
        self._set(_KILLED_FIRST)

    def restore(self) -> None:
        """Not after each start, which would slow quick tasks. Until then any larger process still goes first."""
        self._set(self._original)

    def _set(self, score: bytes) -> None:
        if self._file is not None and score != self._current:
            self._current = score
            with contextlib.suppress(OSError):
                os.write(self._file, score)


def read(directory: Directory) -> Reading | None:
    try:
        return Reading(*_READING.unpack(directory.memory.read_bytes()))
    except (OSError, struct.error):
        return None


class Kills:
    """The kernel's count of OOM kills in a cgroup or, without one, on the host."""

    def __init__(self, cgroup: Path | None) -> None:
        self._file = None
        files = [cgroup / "memory.events", cgroup / "memory.oom_control"] if cgroup else []
        for file in (*files, Path("/proc/vmstat")):
            with contextlib.suppress(OSError):
                self._file = os.open(file, os.O_RDONLY)
                break
        self._count = self._read()

    def have_risen(self) -> bool:
        """Since the last look."""
        was = self._count
        self._count = self._read()
        return self._count > was

    def _read(self) -> int:
        with contextlib.suppress(OSError, IndexError):
            if self._file is not None:
                return int(os.pread(self._file, 1 << 16, 0).partition(b"\noom_kill ")[2].split()[0])
        return 0


def cgroups_around(slot_cgroups: Iterable[str]) -> list[Path]:
    """The memory cgroups that hold a slot, the innermost first. Without any of its own, it is in this process's."""
    for path in list(map(Path, slot_cgroups)) or _own_cgroups():
        found = [each for each in (path, *path.parents) if os.path.exists(each / "memory.stat")]
        if found:
            return found
    return []


def of_cgroup(cgroup: Path) -> int:
    stat = numbers(cgroup / "memory.stat")
    names = _USED_IN_VERSION_1 if "total_rss" in stat else _USED_IN_VERSION_2
    used_bytes = sum(stat.get(name, 0) for name in names)
    with contextlib.suppress(OSError, ValueError):
        used_bytes += int((cgroup / "memory.swap.current").read_text())
    return used_bytes


def of_processes(pids: list[int]) -> int:
    """Counting a shared page once means walking the page tables, so that is done only where it could matter."""
    statuses = [numbers(f"/proc/{pid}/status") for pid in pids]
    total = sum(map(_whole_bytes, statuses))
    # Shared memory may be shared with other slots too, as an array is whose blob lies on a tmpfs.
    largest = max(
        (_whole_bytes(status) - (status.get("RssShmem", 0) << 10) for status in statuses), default=0
    )
    if total <= 1.05 * largest:
        return total
    rollups = [numbers(f"/proc/{pid}/smaps_rollup") for pid in pids]
    shares_kib = sum(_resident_kib(rollup) + rollup.get("SwapPss", 0) for rollup in rollups)
    return max(shares_kib << 10, largest)


def whole_bytes(pid: int) -> int:
    """What the process uses, with all that it shares."""
    return _whole_bytes(numbers(f"/proc/{pid}/status"))


def _whole_bytes(status: dict[str, int]) -> int:
    return sum(status.get(name, 0) for name in ("RssAnon", "RssShmem", "VmSwap")) << 10


def resident_bytes(pid: int) -> int:
    """The process's share of what it has in memory, without mapped files."""
    return _resident_kib(numbers(f"/proc/{pid}/smaps_rollup")) << 10


def numbers(path: str | Path) -> dict[str, int]:
    """Of a kernel file with a name and a number on each line. Empty if it has gone."""
    try:
        with open(path, errors="replace") as file:
            lines = [line.split() for line in file]
    except OSError:
        return {}
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}


def _resident_kib(rollup: dict[str, int]) -> int:
    return rollup.get("Pss", 0) - rollup.get("Pss_File", 0)


def _own_cgroups() -> list[Path]:
    """Where they would be. In a container only the top exists, and that is the container's own."""
    paths = cgroups.membership()
    controllers = [controller for controller in ("memory", cgroups.UNIFIED) if controller in paths]
    return [cgroups.ROOT / controller / paths[controller].lstrip("/") for controller in controllers]

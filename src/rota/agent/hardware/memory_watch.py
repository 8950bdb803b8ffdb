"""Keeping a node from running out of memory, by stopping tasks that use more of it than they have booked.

A node is short when bookings and unbooked use add up to more than it offers, or when the host or a cgroup around the
agent is nearly full. Idle workers then go first, and after them the largest tasks, until it is no longer short.
"""

import contextlib
import time
from pathlib import Path

from rota.runner.limits import memory
from rota.runner.limits.memory import Reading

_HARMLESS_BYTES = 32 << 20  # stopping less would free about as much as a runner takes
_MOST_RESERVE_BYTES = 128 << 20
_RESERVE_PARTS = 64
_SETTLING_S = 0.5  # for the runners' readings to catch up with the kernel's


class MemoryWatch:
    def __init__(self, offered_bytes: int) -> None:
        self._offered_bytes = offered_bytes
        self._stopping: dict[int, int] = {}  # by slot, the serial of the reading that it was stopped for
        self._full_since: float | None = None

    def choose(self, readings: dict[int, Reading], slot_cgroups: list[str]) -> list[int]:
        """The slots to stop now. `slot_cgroups` are those of any one slot."""
        self._stopping = {
            key: serial
            for key, serial in self._stopping.items()
            if key in readings and readings[key].serial == serial
        }
        staying = {key: each for key, each in readings.items() if key not in self._stopping}
        candidates = [key for key, each in staying.items() if _may_be_stopped(each)]
        if self._stopping or not candidates:  # what the kernel says is stale until those have gone
            self._full_since = None
            lacking_bytes = 0
        else:
            lacking_bytes = self._lacking_on_host(slot_cgroups)
        overbooked_bytes = sum(map(_counted_bytes, staying.values())) - self._offered_bytes
        lacking_bytes = max(lacking_bytes, overbooked_bytes)
        chosen = []
        for key in sorted(candidates, key=lambda key: (not staying[key].is_idle, -staying[key].used_bytes)):
            if lacking_bytes > 0:
                chosen.append(key)
                self._stopping[key] = staying[key].serial
                lacking_bytes -= staying[key].used_bytes
        return chosen

    def _lacking_on_host(self, slot_cgroups: list[str]) -> int:
        enclosing = memory.cgroups_around(str(Path(path).parent) for path in slot_cgroups)
        lacking_bytes = max([_lacking_of_host(), *map(_lacking_of_cgroup, enclosing)])
        now = time.monotonic()
        if lacking_bytes <= 0:
            self._full_since = None
            return 0
        self._full_since = self._full_since or now
        return lacking_bytes if now - self._full_since >= _SETTLING_S else 0


def unbooked(readings: dict[int, Reading]) -> dict[int, int]:
    """What slots use, where that is more than their booking. It is rounded up, so that it seldom changes."""
    return {
        key: _rounded_up(each.used_bytes)
        for key, each in readings.items()
        if each.used_bytes > each.booked_bytes
    }


def _rounded_up(size_bytes: int) -> int:
    """To six binary digits, and to whole mebibytes."""
    unit = 1 << max(size_bytes.bit_length() - 6, 20)
    return (size_bytes + unit - 1) // unit * unit


def _may_be_stopped(reading: Reading) -> bool:
    return not reading.is_limited and reading.used_bytes > max(reading.booked_bytes, _HARMLESS_BYTES)


def _counted_bytes(reading: Reading) -> int:
    """No task is stopped for the booking of an idle worker. The server closes that slot instead."""
    return reading.used_bytes if reading.is_idle else max(reading.used_bytes, reading.booked_bytes)


def _lacking_of_host() -> int:
    kib = memory.numbers("/proc/meminfo")
    if "MemAvailable" not in kib:
        return 0
    free_kib = kib["MemAvailable"] + kib.get("SwapFree", 0)
    return _reserve_bytes(kib["MemTotal"] << 10) - (free_kib << 10)


def _lacking_of_cgroup(cgroup: Path) -> int:
    for name in ("memory.max", "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # version 2 says "max" for none
            limit = int((cgroup / name).read_text())
            if limit < 1 << 60:
                return memory.of_cgroup(cgroup) + _reserve_bytes(limit) - limit
    return 0


def _reserve_bytes(total_bytes: int) -> int:
    return min(total_bytes // _RESERVE_PARTS, _MOST_RESERVE_BYTES)

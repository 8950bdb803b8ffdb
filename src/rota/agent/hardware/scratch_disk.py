"""How much of its scratch directory's disk a node offers, and how much of that other files have left.

Unless it is told a size, it offers the most that it has seen free. What is *bookable* is the free space, and what
tasks have written within their bookings. The server subtracts the bookings, so those files must not count again.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

_RESTS = 10  # times as long as a search of the tasks' files took, before the next


class ScratchDisk:
    def __init__(
        self, directory: Callable[[], str], told_bytes: int | None, memo: Path, *, has_tasks: bool
    ) -> None:
        """`memo` keeps the offer for the next agent, whose adopted tasks may have filled the disk."""
        self._directory = directory
        self._is_told = told_bytes is not None
        self._memo = memo
        self._rests_until = 0.0
        self.offered_bytes = told_bytes or 0
        if has_tasks and not self._is_told:
            with contextlib.suppress(OSError, ValueError):
                self.offered_bytes = int(memo.read_text())
        self.bookable_bytes = 0
        self.measure({})

    def measure(self, booked_bytes: Mapping[str, int]) -> int:
        """What is bookable, given the booking of each slot's scratch directory. This blocks."""
        started_at = time.monotonic()
        if booked_bytes and started_at < self._rests_until:
            return self.bookable_bytes
        free_bytes = self._free_bytes()
        if not self._is_told and _rounded_down(free_bytes) > self.offered_bytes:
            self.offered_bytes = _rounded_down(free_bytes)
            with contextlib.suppress(OSError):
                self._memo.write_text(str(self.offered_bytes))
        used_bytes = 0
        if booked_bytes and free_bytes < self.offered_bytes:
            used_bytes = sum(_used_bytes(path, most) for path, most in booked_bytes.items())
            free_bytes = min(free_bytes, self._free_bytes())  # so that no file counts as both used and free
            ended_at = time.monotonic()
            self._rests_until = ended_at + _RESTS * (ended_at - started_at)
        left_bytes = free_bytes + used_bytes
        is_whole = left_bytes >= self.offered_bytes
        self.bookable_bytes = self.offered_bytes if is_whole else _rounded_down(left_bytes)
        return self.bookable_bytes

    def _free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self._directory()).free
        except OSError:  # the first slot that fails there has the node quarantined
            return 0


def _used_bytes(path: str, most_bytes: int) -> int:
    """It follows no link. What it cannot see counts as other files, which only keeps new tasks away."""
    used_bytes = 0
    with contextlib.suppress(OSError, RecursionError):
        for _, _, names, directory in os.fwalk(path):
            used_bytes += os.fstat(directory).st_blocks * 512
            for name in names:
                with contextlib.suppress(OSError):
                    found = os.stat(name, dir_fd=directory, follow_symlinks=False)
                    used_bytes += found.st_blocks * 512 // max(found.st_nlink, 1)
            if used_bytes >= most_bytes:
                break
    return min(used_bytes, most_bytes)


def _rounded_down(size_bytes: int) -> int:
    """To eight binary digits, so that it seldom changes."""
    unit = 1 << max(size_bytes.bit_length() - 8, 0)
    return size_bytes // unit * unit

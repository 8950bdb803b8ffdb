"""Disks that are small enough to fill, and daemons that run out of descriptors."""

import contextlib
import os
import resource
import shutil
import subprocess

from engines import box


def unavailable():
    return box.unavailable()


class SmallDisk:
    def __init__(self, path, size):
        self.path, self._size, self._filler = path, size, path / "filler"

    def __enter__(self):
        self.path.mkdir(exist_ok=True)
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={self._size},mode=700", "small", self.path], check=True
        )
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    @property
    def free_mb(self):
        return shutil.disk_usage(self.path).free >> 20

    def fill(self, leaving_mb=0):
        """As a neighbour would, to the last byte."""
        with self._filler.open("ab", buffering=0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(os.fstat(file.fileno()).st_size - (leaving_mb << 20))

    def clear(self):
        self._filler.unlink()


@contextlib.contextmanager
def starved(pid, spare=0):
    """The process can open no more than this many further descriptors, unless it closes some."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    unused = [number for number in range(len(taken) + spare + 1) if number not in taken]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (unused[spare], hard))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))

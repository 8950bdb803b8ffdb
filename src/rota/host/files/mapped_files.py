"""Noticing writes through a memory map, which change a file's times only now and then."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rota.host.files.archives import MAX_FOLLOWING_BYTES
from rota.host.files.exclusions import is_database_index
from rota.host.files.file_versions import checksum_of


class MappedFiles:
    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}

    def touch_changed(self, directory: str, pids: Iterable[int], *, new_ones_too: bool = False) -> None:
        """The first write to a new map does change the times, so one that is seen in time needs no touch."""
        known = set(self._checksums)
        for path in self.changed(directory, pids):
            if new_ones_too or path in known:
                with contextlib.suppress(OSError):
                    os.utime(path)

    def changed(self, directory: str, pids: Iterable[int]) -> list[str]:
        """Of the files in the directory that these processes are writing through a map, or were the last time."""
        mapped = {path for pid in pids for path in _written_maps(pid, os.path.realpath(directory))}
        former, now = self._checksums, {}
        for path in mapped | former.keys():
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                if (size_bytes := os.fstat(file.fileno()).st_size) <= MAX_FOLLOWING_BYTES:
                    now[path] = checksum_of(file, range(size_bytes))
        self._checksums = {path: now[path] for path in mapped & now.keys()}
        return [path for path, checksum in now.items() if checksum != former.get(path)]


def _written_maps(pid: int, directory: str) -> list[str]:
    """Only a page that is already dirty can be written unnoticed."""
    heading = rb" rw.s [^/\n]*(%b/.*)" % re.escape(os.fsencode(directory))
    try:
        if not re.search(heading, Path(f"/proc/{pid}/maps").read_bytes()):  # which is far quicker to read
            return []
        maps = re.findall(heading + rb"\n((?:[A-Z].*\n)+)", Path(f"/proc/{pid}/smaps").read_bytes())
    except OSError:  # it has ended, or this is not Linux
        return []
    dirty = (os.fsdecode(path) for path, counts in maps if re.search(rb"_Dirty: +[1-9]", counts))
    return [path for path in dirty if not is_database_index(path)]

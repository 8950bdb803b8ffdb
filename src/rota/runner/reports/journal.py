"""A runner's reports, in a file, so that they outlive both the runner and the agent.

Once the disk refuses a write, the journal goes on in a file in memory, the overflow, at the same offsets. The agent
gets a descriptor of it and frees what the server has taken, so tasks run on and can be cancelled on a full disk.
The position of that descriptor, which the two share, is where the reports begin that are nowhere else.
"""

import ctypes
import os

from msgspec.structs import replace

from rota.runner.reports.link import Link
from rota.runner.slot_directory import Directory
from rota.wire import frames
from rota.wire.slots import Made, Report

_ENTRIES_TOGETHER = 200  # so that even the longest paths fit one read of the journal
_MOST_IN_MEMORY_BYTES = 32 << 20
_UNCHECKED_BYTES = 1 << 20
_MFD_CLOEXEC = 1


class Journal:
    def __init__(self, directory: Directory, link: Link) -> None:
        self._file = os.open(directory.journal, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._link = link
        self._overflow: int | None = None
        self._end = 0
        self._safe_end = 0  # of the reports that the disk has taken
        self._unchecked = bytearray()  # what lies between the two, until there is an overflow
        self._unannounced = False

    @property
    def end(self) -> int:
        return self._end

    @property
    def is_congested(self) -> bool:
        """Tasks' output must wait in its pipes."""
        return self._overflow is not None and os.fstat(self._overflow).st_blocks * 512 > _MOST_IN_MEMORY_BYTES

    def add(self, report: Report) -> None:
        frame = frames.pack(report)
        offset = self._end
        self._end = offset + len(frame)
        self._unannounced = True
        if self._overflow is not None:
            _write(self._overflow, frame, offset)
            return
        self._unchecked += frame
        try:
            _write(self._file, frame, offset)
        except OSError:
            self._spill()
        if len(self._unchecked) > _UNCHECKED_BYTES:
            self._check()

    def add_files(self, made: Made) -> None:
        for first in range(0, len(made.entries), _ENTRIES_TOGETHER):
            self.add(replace(made, entries=made.entries[first : first + _ENTRIES_TOGETHER]))

    def announce(self) -> None:
        if self._unannounced:
            self._unannounced = False
            self._check()
            self._link.notify()

    def save(self) -> bool:
        """Copy what is left of the overflow to the disk, if that has space by now."""
        if self._overflow is None:
            return True
        offset = os.lseek(self._overflow, 0, os.SEEK_CUR)
        if offset >= self._end:
            return True
        try:
            while offset < self._end:
                data = os.pread(self._overflow, _UNCHECKED_BYTES, offset)
                _write(self._file, data, offset)
                offset += len(data)
            os.close(os.dup(self._file))
        except OSError:
            return False
        return True

    def _check(self) -> None:
        """NFS tells of a full disk or quota only when a descriptor is closed."""
        if self._unchecked:
            try:
                os.close(os.dup(self._file))
            except OSError:
                self._spill()
            else:
                self._safe_end = self._end
                self._unchecked.clear()

    def _spill(self) -> None:
        # Through libc, because conda's Python is built without os.memfd_create.
        self._overflow = int(ctypes.CDLL(None).memfd_create(b"rota-journal", _MFD_CLOEXEC))
        _write(self._overflow, bytes(self._unchecked), self._safe_end)
        self._unchecked.clear()
        os.lseek(self._overflow, self._safe_end, os.SEEK_SET)
        self._link.share_overflow(self._overflow)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    written = os.pwrite(descriptor, data, offset)
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)

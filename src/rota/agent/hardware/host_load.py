"""How busy other programs keep this host. It is measured as a probe over SSH measures it."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from rota.model.cluster.nodes import Status
from rota.model.jobs.environment import SLOT_MARKER
from rota.ssh.probing import Sample, ticks_of_others

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class HostLoad:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._marked: dict[int, bool] = {}
        self._at = time.monotonic()
        (self._sample, _) = self._look()
        self._load = 0.0

    def read(self) -> Status:
        now = time.monotonic()
        (sample, own_bytes) = self._look()
        ours = {os.getpid(), *(pid for pid, marked in self._marked.items() if marked)}
        self._marked = {pid: marked for pid, marked in self._marked.items() if pid in sample}
        load = ticks_of_others(self._sample, sample, ours) / _TICKS_PER_S / (now - self._at)
        if 1 not in sample:  # other users' processes are hidden
            own = ticks_of_others(self._sample, sample, set()) / _TICKS_PER_S / (now - self._at) - load
            load = os.getloadavg()[0] - own
        # An owner who starts work is seen at once, and one who only pauses is not taken to have left.
        self._load = max(load, (self._load + load) / 2, 0)
        self._at = now
        self._sample = sample
        memory = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        free_disk = shutil.disk_usage(self._scratch).free if os.path.isdir(self._scratch) else 0
        free_bytes = (int(memory["MemAvailable:"]) << 10) + own_bytes
        swap_kb = int(memory.get("SwapTotal:", 0))
        free_swap = round(int(memory["SwapFree:"]) / swap_kb, 3) if swap_kb else None
        return Status(round(self._load, 2), free_bytes, free_disk, free_swap=free_swap)

    def _look(self) -> tuple[Sample, int]:
        """Each process's parent and CPU time, and the memory that rota's own take."""
        sample = {}
        own_bytes = 0
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"/proc/{pid}/stat", "rb", buffering=0) as file,
            ):
                fields = file.read(1024).rpartition(b")")[2].split()
                sample[pid] = int(fields[1]), sum(map(int, fields[11:15]))
                if pid not in self._marked:
                    self._marked[pid] = _is_marked(pid)
                own_bytes += self._marked[pid] * int(fields[21]) * _PAGE_BYTES
        return sample, own_bytes


def _is_marked(pid: int) -> bool:
    try:
        return f"\0{SLOT_MARKER}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False

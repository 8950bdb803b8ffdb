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
        self._is_rotas: dict[int, bool] = {}  # by pid
        self._sampled_at = time.monotonic()
        self._sample, _ = self._look()
        self._load = 0.0

    def read(self) -> Status:
        now = time.monotonic()
        sample, own_bytes = self._look()
        load = self._load_until(sample, now)
        # An owner who starts work is seen at once, and one who only pauses is not taken to have left.
        self._load = max(load, (self._load + load) / 2, 0)
        self._is_rotas = {pid: is_rotas for pid, is_rotas in self._is_rotas.items() if pid in sample}
        self._sampled_at = now
        self._sample = sample
        kib = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        free_bytes = (int(kib["MemAvailable:"]) << 10) + own_bytes
        free_disk_bytes = shutil.disk_usage(self._scratch).free if os.path.isdir(self._scratch) else 0
        swap_kib = int(kib.get("SwapTotal:", 0))
        free_swap = round(int(kib["SwapFree:"]) / swap_kib, 3) if swap_kib else None
        return Status(round(self._load, 2), free_bytes, free_disk_bytes, free_swap=free_swap)

    def _load_until(self, sample: Sample, now: float) -> float:
        """The CPUs that others have used since the last sample."""
        ticks_per_cpu = _TICKS_PER_S * (now - self._sampled_at)
        ours = {os.getpid(), *(pid for pid, is_rotas in self._is_rotas.items() if is_rotas)}
        of_others = ticks_of_others(self._sample, sample, ours) / ticks_per_cpu
        if 1 in sample:
            return of_others
        # Other users' processes are hidden, so only the load average shows them.
        of_all_seen = ticks_of_others(self._sample, sample, set()) / ticks_per_cpu
        return os.getloadavg()[0] - (of_all_seen - of_others)

    def _look(self) -> tuple[Sample, int]:
        """Each process's parent and CPU time, and the memory that rota's own take."""
        sample = {}
        own_bytes = 0
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"/proc/{pid}/stat", "rb", buffering=0) as file,
            ):
                fields = file.read(1024).rpartition(b")")[2].split()  # field 3 of proc(5) is at 0
                parent = int(fields[1])
                ticks = sum(map(int, fields[11:15]))
                sample[pid] = parent, ticks
                if pid not in self._is_rotas:
                    self._is_rotas[pid] = _is_marked(pid)
                if self._is_rotas[pid]:
                    own_bytes += int(fields[21]) * _PAGE_BYTES
        return sample, own_bytes


def _is_marked(pid: int) -> bool:
    try:
        return f"\0{SLOT_MARKER}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False

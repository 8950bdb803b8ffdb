"""Holding a slot's processes to their CPUs and memory.

With cgroups the kernel does it, and this only notices a kill. Without them the tree is sampled: one over
its memory is ended, and one over its CPUs is confined to that many cores. A slot with no memory limit is only
measured. It is stopped when its node runs short: by the agent, or by the kernel if that is faster.
"""

import contextlib
import os
import signal
import time

from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import Cause, Ending
from rota.model.units import format_size
from rota.runner.directory import SlotConfig
from rota.runner.limits import memory
from rota.runner.limits.cgroups import Cgroups
from rota.runner.limits.process_tree import ProcessTree, threads
from rota.wire.slots import Open

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_SAMPLE_S, _MEMORY_SAMPLE_S = 0.25, 0.025
_CPU_TOLERANCE = 0.25  # of a CPU, since the kernel counts in ticks
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on
_DYING_S = 10  # for a large process to give its memory back


class Limits:
    def __init__(self, opened: Open, config: SlotConfig, tree: ProcessTree, gauge: memory.Gauge) -> None:
        self.next_sample = 0.0
        self._opened, self._request, self._config, self._tree = opened, opened.request, config, tree
        is_watched = self._request.memory_bytes and not config.cgroups and not opened.is_setup_slot
        self._interval_s = _MEMORY_SAMPLE_S if is_watched else _SAMPLE_S
        innermost = next(iter(memory.cgroups_around(config.cgroups)), None)
        self._cgroup = innermost if config.cgroups else None
        self._kills = memory.Kills(innermost)
        self._kill_seen_at: float | None = None
        self._has_cpu_quota = Cgroups(config.cgroups).limits_cpus()
        self._cpu_mark: tuple[float, float] | None = None
        self._gauge = gauge
        self._reading = memory.Reading(0, 0, opened.booked_bytes, bool(self._request.memory_bytes), False)
        gauge.show(self._reading)

    def restart(self) -> None:
        """For new processes."""
        self.next_sample, self._cpu_mark = time.monotonic() + self._interval_s, None
        if not self._cgroup:
            self._kills.have_risen()
            self._kill_seen_at = None

    def sample(self, *, is_idle: bool) -> Ending | None:
        """Look at the tree, and say if it must end."""
        started = time.process_time()
        self._gauge.lower_score()
        if self._opened.is_setup_slot:  # its forks are limited in their own slots
            self._measure(self._tree.spawned(), is_idle=False)
            ending = None
        else:
            ending = self._check(members := self._tree.members())
            self._measure(members, is_idle=is_idle)
        # However large the tree, watching it takes at most a twentieth of a CPU.
        self.next_sample = time.monotonic() + max(self._interval_s, 20 * (time.process_time() - started))
        return ending

    def emptied(self) -> None:
        """The processes have gone."""
        if self._reading.used_bytes:
            self._show(serial=self._reading.serial + 1, used_bytes=0, is_idle=False)

    def evict(self, serial: int, *, is_idle: bool) -> Ending | None:
        """Why the processes must end, unless the agent has judged by a reading that no longer holds."""
        if serial != self._reading.serial:
            return None
        if self._reading.is_idle and not is_idle:
            self._show(serial=serial + 1, is_idle=False)
            return None
        return self._crowded_out(f"it used {format_size(self._reading.used_bytes)}")

    def killed_for_memory(self) -> Ending | None:
        """Whether the kernel has killed one of the processes since the last look."""
        if self._cgroup:
            is_killed = self._kills.have_risen()
        elif is_killed := not self._request.memory_bytes:
            # The count is of other programs too, so the task must also have died in that way.
            now = time.monotonic()
            self._kill_seen_at = now if self._kills.have_risen() else self._kill_seen_at
            is_recent = self._kill_seen_at is not None and now - self._kill_seen_at < _DYING_S
            is_killed = is_recent and self._tree.status in _KILLED
        if not is_killed:
            return None
        return self._over_limit() if self._request.memory_bytes else self._crowded_out("the kernel killed it")

    def _check(self, members: list[int]) -> Ending | None:
        stats = list(filter(None, map(_stat, members)))
        resident = sum(int(stat[21]) for stat in stats) * _PAGE_BYTES
        limit = self._request.memory_bytes
        if (len(stats) > 1 and resident > self._tree.peak_bytes) or (limit and resident > limit):
            resident = sum(map(memory.resident_bytes, members))  # dearer, but counts a shared page once
        self._tree.peak_bytes = max(self._tree.peak_bytes, resident)
        if not self._has_cpu_quota:
            cpu_s = sum(sum(map(int, stat[11:15])) for stat in stats) / _TICKS_PER_S
            self._watch_cpu(members, self._tree.cpu_s + cpu_s)
        if not self._config.cgroups and limit and resident > limit:
            return self._over_limit()
        return self.killed_for_memory()

    def _measure(self, members: list[int], *, is_idle: bool) -> None:
        opened = self._opened
        if self._request.memory_bytes and not is_idle and not opened.is_setup_slot:
            used_bytes = opened.booked_bytes  # all that it counts for, whatever it uses
        elif self._cgroup:
            used_bytes = memory.of_cgroup(self._cgroup)
        else:
            used_bytes = (memory.of_forks if opened.is_forked else memory.of_processes)(members)
        self._show(used_bytes=used_bytes, is_idle=is_idle)

    def _show(self, **changes: int) -> None:
        if (reading := self._reading._replace(**changes)) != self._reading:  # type: ignore[arg-type]
            self._reading = reading
            self._gauge.show(reading)

    def _over_limit(self) -> Ending:
        limit = format_size(self._request.memory_bytes or 0)
        return Ending(Cause.OUT_OF_MEMORY, detail=f"it needed more than the {limit} that it asked for")

    def _crowded_out(self, how: str) -> Ending:
        opened = self._opened
        booked = f"only {format_size(opened.booked_bytes)}" if opened.booked_bytes else "none"
        option = "--mem" if isinstance(opened.spec.program, Command) else "mem="
        return Ending(
            Cause.OUT_OF_MEMORY,
            detail=f"{self._config.node} ran short, and {how} with {booked} booked; book what it needs with {option}",
        )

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
                    os.sched_setaffinity(thread, self._config.cores)


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name: field 3 of proc(5) is at 0."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []

"""Holding a slot's processes to their CPUs and memory.

With cgroups the kernel does it, and this only notices a kill. Without them the processes are sampled: over their
memory they are stopped, and over their CPUs they are confined to that many cores. A slot with no memory limit is
only measured. It is stopped when its node runs short: by the agent, or by the kernel if that is faster.

Where memory is a reason to stop the processes, a method gives the sentence that tells the user so.
"""

import contextlib
import os
import signal
import time
from typing import NamedTuple

from rota.model.jobs.task_spec import Command
from rota.model.units import format_size
from rota.runner.limits import memory
from rota.runner.limits.cgroups import Cgroups
from rota.runner.limits.process_tree import ProcessTree, threads
from rota.runner.slot_directory import SlotConfig
from rota.wire.slots import Open

SAMPLE_S = 0.25
_MEMORY_SAMPLE_S = 0.025  # where only sampling holds the processes to a memory limit
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CPU_TOLERANCE = 0.25  # of a CPU, since the kernel counts in ticks
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on
_DYING_S = 10  # for a large process to give its memory back


class _ProcessUsage(NamedTuple):
    cpu_s: float  # with that of the children that it has reaped
    resident_bytes: int


class Limits:
    def __init__(
        self, opened: Open, config: SlotConfig, tree: ProcessTree, reading_file: memory.ReadingFile
    ) -> None:
        self.next_sample = 0.0
        self._next_exact_at = 0.0
        self._opened = opened
        self._config = config
        self._tree = tree
        self._limit_bytes = opened.request.memory_bytes
        self._interval_s = self._sample_interval_s()
        innermost = memory.innermost_cgroup(config.cgroups)
        self._cgroup = innermost if config.cgroups else None
        self._kills = memory.Kills(innermost)
        self._kill_seen_at: float | None = None
        self._has_cpu_quota = Cgroups(config.cgroups).limits_cpus()
        self._cpu_checked_at: float | None = None
        self._cpu_then_s = 0.0
        self._reading_file = reading_file
        self._reading = memory.Reading(
            serial=0,
            used_bytes=0,
            booked_bytes=opened.booked_bytes,
            is_limited=bool(self._limit_bytes),
            is_idle=False,
        )
        reading_file.write(self._reading)

    def restart(self) -> None:
        """For new processes."""
        self.next_sample = time.monotonic() + self._interval_s
        self._next_exact_at = 0.0
        self._cpu_checked_at = None
        if not self._cgroup:
            self._kills.have_risen()
            self._kill_seen_at = None

    def sample(self, *, is_idle: bool) -> str | None:
        started = time.process_time()
        shortage = self._sample(is_idle=is_idle)
        # However many they are, watching them takes at most a twentieth of a CPU.
        self.next_sample = time.monotonic() + max(self._interval_s, 20 * (time.process_time() - started))
        return shortage

    def emptied(self) -> None:
        """The processes have gone."""
        if self._reading.used_bytes:
            self._publish(serial=self._reading.serial + 1, used_bytes=0, is_idle=False)

    def eviction(self, serial: int, *, is_idle: bool) -> str | None:
        """None if the agent has judged by a reading that no longer holds."""
        if serial != self._reading.serial:
            return None
        if self._reading.is_idle and not is_idle:
            self._publish(serial=serial + 1, is_idle=False)
            return None
        return self._crowded_out(f"it used {format_size(self._reading.used_bytes)}")

    def oom_kill(self) -> str | None:
        """None unless the kernel has killed one of the processes since the last look."""
        if not self._has_kernel_killed():
            return None
        return self._over_limit() if self._limit_bytes else self._crowded_out("the kernel killed it")

    def _has_kernel_killed(self) -> bool:
        if self._cgroup:
            return self._kills.have_risen()
        if self._limit_bytes:  # sampling sees to that
            return False
        # The count is of other programs too, so the task must also have died in that way.
        status = self._tree.status
        if status is not None and status not in _KILLED:
            return False
        now = time.monotonic()
        if self._kills.have_risen():
            self._kill_seen_at = now
        is_recent = self._kill_seen_at is not None and now - self._kill_seen_at < _DYING_S
        return is_recent and status is not None

    def _sample_interval_s(self) -> float:
        if self._limit_bytes:
            return SAMPLE_S if self._config.cgroups else _MEMORY_SAMPLE_S
        return _MEMORY_SAMPLE_S if self._config.pod_task_bytes else SAMPLE_S

    def _sample(self, *, is_idle: bool) -> str | None:
        members = self._tree.members()
        shortage = self._enforce(members)
        counts_as_booked = self._limit_bytes and not is_idle  # whatever it uses
        used_bytes = self._opened.booked_bytes if counts_as_booked else self._used_bytes(members)
        self._publish(used_bytes=used_bytes, is_idle=is_idle)
        pod_task_bytes = self._config.pod_task_bytes
        if pod_task_bytes and used_bytes > pod_task_bytes:  # the agent's word might come too late
            return shortage or self._crowded_out(f"it used {format_size(used_bytes)}")
        return shortage

    def _enforce(self, members: list[int]) -> str | None:
        usages = list(filter(None, map(_usage_of, members)))
        resident_bytes = sum(usage.resident_bytes for usage in usages)
        # Processes that share pages always add up to more than their peak, so this is nearly always so.
        is_rough = len(usages) > 1 and resident_bytes > self._tree.peak_bytes
        now = time.monotonic()
        if (is_rough and now >= self._next_exact_at) or self._is_over_limit(resident_bytes):
            resident_bytes = sum(map(memory.resident_bytes, members))  # dearer, but counts a shared page once
            self._next_exact_at = now + SAMPLE_S
            is_rough = False
        if not is_rough:
            self._tree.peak_bytes = max(self._tree.peak_bytes, resident_bytes)
        if not self._has_cpu_quota:
            self._watch_cpu(members, self._tree.cpu_s + sum(usage.cpu_s for usage in usages))
        if not self._config.cgroups and self._is_over_limit(resident_bytes):
            return self._over_limit()
        return self.oom_kill()

    def _is_over_limit(self, size_bytes: int) -> bool:
        return size_bytes > self._limit_bytes if self._limit_bytes else False

    def _used_bytes(self, pids: list[int]) -> int:
        return memory.of_cgroup(self._cgroup) if self._cgroup else self._memory_of(pids)

    def _memory_of(self, pids: list[int]) -> int:
        return memory.of_processes(pids)

    def _publish(self, **changes: int) -> None:
        reading = self._reading._replace(**changes)  # type: ignore[arg-type]
        if reading != self._reading:
            self._reading = reading
            self._reading_file.write(reading)

    def _over_limit(self) -> str:
        return f"it needed more than the {format_size(self._limit_bytes or 0)} that it asked for"

    def _crowded_out(self, how: str) -> str:
        opened = self._opened
        booked = f"only {format_size(opened.booked_bytes)}" if opened.booked_bytes else "none"
        option = "--mem" if isinstance(opened.spec.program, Command) else "mem="
        return (
            f"{self._config.node} ran short, and {how} with {booked} booked; book what it needs with {option}"
        )

    def _watch_cpu(self, members: list[int], cpu_s: float) -> None:
        now = time.monotonic()
        if self._cpu_checked_at is not None:
            elapsed_s = now - self._cpu_checked_at
            if elapsed_s < SAMPLE_S:
                return
            cpus_used = (cpu_s - self._cpu_then_s) / elapsed_s
            if cpus_used > self._opened.request.cpus + _CPU_TOLERANCE:
                self._confine([os.getpid(), *members])  # the runner too, so that later tasks start confined
        self._cpu_checked_at = now
        self._cpu_then_s = cpu_s

    def _confine(self, pids: list[int]) -> None:
        for pid in pids:
            for thread in threads(pid):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, self._config.cores)


def _usage_of(pid: int) -> _ProcessUsage | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # field 3 of proc(5) is at 0
    except OSError:
        return None
    if not fields:
        return None
    ticks = sum(map(int, fields[11:15]))  # utime, stime, cutime and cstime
    return _ProcessUsage(ticks / _TICKS_PER_S, int(fields[21]) * _PAGE_BYTES)

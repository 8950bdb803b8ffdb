"""What this host has to offer within the limits of the agent's own cgroups."""

import contextlib
import os
import re
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path

from rota.host import cgroups

_FEWEST_PROCESSES = 4_096


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cpus() -> int:
    """Its cores, or as many whole CPUs as a quota allows, as in a container."""
    limits = [len(cores())]
    for directory in _cgroups_above():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota_us, period_us = map(int, " ".join((directory / n).read_text() for n in names).split())
                if quota_us > 0:
                    limits.append(max(quota_us // period_us, 1))
    return min(limits)


def memory_bytes() -> int:
    """The host's memory, or less where the agent is itself in a limited cgroup."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = _numbers(directory / name for directory in _cgroups_above() for name in names)
    return min([_host_bytes(), *limits])


def pod_limit_bytes() -> int | None:
    """The memory limit of the Kubernetes container that this is in, if so."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return None
    limit_bytes = memory_bytes()
    return limit_bytes if limit_bytes < _host_bytes() else None


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_processes(parents: Iterable[Path]) -> int:
    """How many processes and threads there can be in all, under these cgroups."""
    files = [Path("/proc/sys/kernel/pid_max"), Path("/proc/sys/kernel/threads-max")]
    files += (directory / "pids.max" for parent in parents for directory in (parent, *parent.parents))
    of_account = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return min([*_numbers(files), of_account if of_account > 0 else 1 << 22])


def share_of_processes(most: int, slot_cpus: int) -> int:
    """Half is always left to the rest of the host. Within that even a small slot has enough for a JVM."""
    half = most // 2
    return min(max(half * slot_cpus // len(cores()), _FEWEST_PROCESSES), half)


def _numbers(files: Iterable[Path]) -> Iterator[int]:
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            yield int(file.read_text())


def _cgroups_above() -> set[Path]:
    return {directory for own in cgroups.own_directories().values() for directory in (own, *own.parents)}


def addresses() -> tuple[str, ...]:
    """Those of IPv4 at which other hosts may reach this one. Read from /proc, since importing psutil takes longer."""
    with contextlib.suppress(OSError):
        found = re.findall(r"\|-- ([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
        return tuple(dict.fromkeys(address for address in found if not address.startswith("127.")))[:20]
    return ()


def platform() -> str:
    system = os.uname()
    return f"{system.sysname}-{system.release}-{system.machine}"

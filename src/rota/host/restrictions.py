"""Keeping the restrictions of a personal cluster's first client from sticking to the cluster.

The server sheds what it can. Only root may lower a niceness or raise a hard limit, so those go when a client
without them comes, and restarts the daemons.
"""

import contextlib
import math
import os
import resource

from rota.host.home import allocation

USUAL_DESCRIPTORS = 1_024
_USUAL_SOFT_LIMITS = {
    resource.RLIMIT_AS: math.inf,
    resource.RLIMIT_CPU: math.inf,
    resource.RLIMIT_DATA: math.inf,
    resource.RLIMIT_FSIZE: math.inf,
    resource.RLIMIT_NPROC: math.inf,
    resource.RLIMIT_NOFILE: USUAL_DESCRIPTORS,
    resource.RLIMIT_STACK: 8 << 20,
}
_HARD_LIMITS = (*_USUAL_SOFT_LIMITS, resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_RSS)
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273}  # libc has no wrapper for it
_IOPRIO_WHO_PROCESS, _IOPRIO_NONE = 1, 0


def shed() -> None:
    """Undo `taskset`, `nice`, `chrt`, `ionice` and `ulimit`, as far as this process may."""
    import ctypes

    with contextlib.suppress(OSError):
        if not allocation():  # whose cores may be all that says which are its own
            os.sched_setaffinity(0, os.sched_getaffinity(0) | _usual_cores())
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, _IOPRIO_WHO_PROCESS, 0, _IOPRIO_NONE)
    for kind, usual in _USUAL_SOFT_LIMITS.items():
        soft, hard = resource.getrlimit(kind)
        if _amount(soft) < usual:
            resource.setrlimit(kind, (int(usual) if usual < _amount(hard) else hard, hard))


def limit_descriptors(soft: float = math.inf) -> int:
    """Set the soft limit, at most to the hard one, and give what it was. A daemon takes all that it may."""
    former, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(min(soft, hard)), hard))
    return former


def is_freer_than(pid: int) -> bool:
    """In some way, and less free in none, so that no two clients replace each other's daemons in turn."""
    try:
        own, other = _freedoms(os.getpid()), _freedoms(pid)
    except OSError:
        return False
    return own != other and all(mine >= theirs for mine, theirs in zip(own, other, strict=True))


def _freedoms(pid: int) -> list[float]:
    niceness = max(os.getpriority(os.PRIO_PROCESS, pid), 0)
    return [-niceness, *(_amount(resource.prlimit(pid, kind)[1]) for kind in _HARD_LIMITS)]


def _usual_cores() -> set[int]:
    """Those of init, which leave out the cores that the machine has set apart. A cpuset still holds."""
    return os.sched_getaffinity(1)


def _amount(limit: int) -> float:
    return math.inf if limit < 0 else limit

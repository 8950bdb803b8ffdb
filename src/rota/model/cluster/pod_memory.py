"""The part of a Pod's memory that is not for tasks.

Since Kubernetes 1.28, a container that reaches its memory limit is killed whole. Its cgroup is read-only, so tasks are
kept below the limit by sampling. The headroom holds the agent, the runners, and what tasks take between two samples.
"""

_FOR_THE_POD_BYTES = 256 << 20
_FOR_EACH_CPU_BYTES = 64 << 20


def limit_for(task_bytes: int, cpus: int) -> int:
    return task_bytes + _headroom_bytes(cpus)


def for_tasks(limit_bytes: int, cpus: int) -> int:
    """A limit that somebody else chose may be small for its CPUs, and must still leave tasks half."""
    return max(limit_bytes - _headroom_bytes(cpus), limit_bytes // 2)


def _headroom_bytes(cpus: int) -> int:
    return _FOR_THE_POD_BYTES + cpus * _FOR_EACH_CPU_BYTES

"""The submitter's soft resource limits, for a slot's tasks. The node's hard limits stay, and bound them."""

import math
import resource

# The least that the runner itself needs. It can live with any value of the other limits.
_NEEDED = {
    resource.RLIMIT_AS: math.inf,
    resource.RLIMIT_CPU: math.inf,
    resource.RLIMIT_DATA: math.inf,
    resource.RLIMIT_FSIZE: math.inf,
    resource.RLIMIT_NOFILE: 1_024,
    resource.RLIMIT_STACK: 8 << 20,
}

Rlimits = dict[int, tuple[int, int]]


def take_on(wanted: dict[str, int | None]) -> Rlimits:
    """Set those that do this process no harm, for its tasks to inherit. Gives the rest, for each task to set.

    A task with nothing to set starts by vfork, in half the time.
    """
    rest = {}
    for name, value in wanted.items():
        kind = getattr(resource, f"RLIMIT_{name}", None)
        if kind is None:
            continue
        current, hard = resource.getrlimit(kind)
        soft = min(_amount(value), _amount(hard))
        soft_limit = resource.RLIM_INFINITY if soft == math.inf else int(soft)
        limits = soft_limit, hard
        if soft < min(_amount(current), _NEEDED.get(kind, 0)):
            rest[kind] = limits
        else:
            resource.setrlimit(kind, limits)
    return rest


def impose(rlimits: Rlimits) -> None:
    for kind, limits in rlimits.items():
        resource.setrlimit(kind, limits)


def _amount(limit: int | None) -> float:
    return math.inf if limit is None or limit < 0 else limit

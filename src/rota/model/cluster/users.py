"""People: their role, their weight in fair share, their limits, and what they have used."""

import re

from msgspec import Struct

from rota.errors import UsageError
from rota.model.cluster.clouds import parse_money
from rota.model.input_limits import MAX_CPUS, MAX_TASKS, check_number


class Limits(Struct, frozen=True):
    """The most that may be held at once. None leaves it to the wider scope, or means no limit."""

    max_cpus: int | None = None
    max_gpus: int | None = None
    max_jobs: int | None = None
    banned: bool | None = None  # from submitting
    max_memory_bytes: int | None = None

    def over(self, wider: "Limits") -> "Limits":
        pairs = ((getattr(self, name), getattr(wider, name)) for name in self.__struct_fields__)
        return Limits(*(other if own is None else own for own, other in pairs))


NO_LIMITS = Limits()


class User(Struct, frozen=True):
    name: str
    admin: bool = False
    weight: float = 1.0
    limits: Limits = NO_LIMITS  # on all queues together
    in_queues: dict[str, Limits] = {}  # these win over a queue's own
    usage: float = 0.0  # decayed CPU seconds, as of `usage_at`
    usage_at: float = 0.0
    recent_s: tuple[float, ...] = ()  # how long the tasks of their last jobs took
    budget: float | None = None  # for a month, on all clouds together
    project: str | None = None  # of their jobs that name none


def check_user_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name, re.ASCII):
        raise UsageError(f"{name[:100]!r} cannot name a user", "use the name of their Unix account")


def check_limits(limits: Limits) -> None:
    for what, value, most in (
        ("max-cpus", limits.max_cpus, MAX_CPUS * 1_000),
        ("max-gpus", limits.max_gpus, MAX_CPUS),
        ("max-jobs", limits.max_jobs, MAX_TASKS),
    ):
        if value is not None:
            check_number(what, value, 0, most)
    if limits.max_memory_bytes is not None and not 1 <= limits.max_memory_bytes < 1 << 62:
        raise UsageError("a limit on memory must be a size like 64G", "the word none clears it")


def check_user(user: User) -> None:
    if not 0.001 <= user.weight <= 1_000_000:
        raise UsageError(f"a weight must be from 0.001 to 1,000,000, not {user.weight:g}")
    if user.budget is not None:
        parse_money(user.budget)
    for limits in (user.limits, *user.in_queues.values()):
        check_limits(limits)

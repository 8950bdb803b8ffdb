"""Queues: named sets of nodes, each with its own policy, defaults and limits."""

import re
from enum import StrEnum

from msgspec import Struct

from rota.errors import UsageError
from rota.model.cluster.users import NO_LIMITS, Limits, check_limits
from rota.model.input_limits import MAX_QUEUES, check_count, check_number
from rota.model.jobs.job import DEFAULT_QUEUE, Resources
from rota.model.jobs.submissions import check_request
from rota.model.units import format_duration

_MAX_PATTERNS = 10_000
_MAX_PRIORITY = 1_000_000


class QueuePolicy(StrEnum):
    FAIR = "fair"
    FIFO = "fifo"
    EASY = "easy"
    ROUND_ROBIN = "round-robin"


class Placement(StrEnum):
    SPREAD = "spread"
    PACK = "pack"


class Queue(Struct, frozen=True):
    name: str
    policy: QueuePolicy = QueuePolicy.FAIR
    placement: Placement = Placement.SPREAD
    closed: bool = False  # it takes no new jobs; those that it has go on
    default_memory_bytes: int | None = None
    default_time_s: int | float | None = None
    max_time_s: int | float | None = None
    limits: Limits = NO_LIMITS  # on each user
    removed: bool = False
    allow_alone: bool = False  # any user's job may have its nodes to itself
    max_detached_s: int | float | None = None  # how long an interactive job may have no one attached
    priority: int = 0  # on nodes that queues share, the jobs of a higher one go first
    total: Limits = NO_LIMITS  # on all its jobs together
    aliases: tuple[str, ...] = ()
    is_default: bool = False  # it takes the place of `default`, for jobs that name no queue and for new nodes
    node_patterns: tuple[str, ...] = ()  # nodes that match join it when they are new

    def answers_to(self, name: str) -> bool:
        """In any letter case."""
        if name == DEFAULT_QUEUE:
            return self.is_default
        return name.lower() in (each.lower() for each in (self.name, *self.aliases))


def check_queue(queue: Queue) -> None:
    for name in (queue.name, *queue.aliases):
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise UsageError(f"{name[:100]!r} cannot name a queue", "use letters, digits, dots and dashes")
    check_count("aliases", len(queue.aliases), MAX_QUEUES)
    check_count("nodes", len(queue.node_patterns), _MAX_PATTERNS)
    check_number("priority", queue.priority, -_MAX_PRIORITY, _MAX_PRIORITY)
    check_limits(queue.limits)
    check_limits(queue.total)
    for time_s in (queue.default_time_s, queue.max_time_s, queue.max_detached_s):
        check_request(Resources(memory_bytes=queue.default_memory_bytes, time_s=time_s))
    if queue.default_time_s and queue.max_time_s and queue.default_time_s > queue.max_time_s:
        default, longest = format_duration(queue.default_time_s), format_duration(queue.max_time_s)
        raise UsageError(f"the default time, {default}, is more than the longest, {longest}")

"""What a slot costs its owner, and how much a user may hold."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from rota.core.state.live import LiveNode
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.nodes import WHOLE, Allocation
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import NO_LIMITS, Limits
from rota.model.jobs.job import JobPolicy, Resources
from rota.model.reasons import OverLimit

_Counted = Literal["cpus", "gpus", "jobs"]


class Size(NamedTuple):
    """Of the nodes in a queue that run everyone's jobs. A user's own cost them nothing."""

    cpus: int
    memory_bytes: int
    gpus: int

    @classmethod
    def of(cls, nodes: Iterable[LiveNode]) -> "Size":
        cpus = memory_bytes = gpus = 0
        for node in nodes:
            if node.record.grant.owner is None:
                cpus += node.record.cpus
                memory_bytes += node.record.memory_bytes
                gpus += len(node.record.info.gpus)
        return cls(cpus, memory_bytes, gpus)

    def cost(self, allocation: Allocation) -> int:
        """Its largest share of any resource, as that share of the CPUs."""
        memory = allocation.memory_bytes * WHOLE * self.cpus // (self.memory_bytes or 1)
        return max(allocation.cpus * WHOLE, memory, allocation.gpu_parts * self.cpus // (self.gpus or 1))

    def cost_on(self, node: LiveNode, allocation: Allocation) -> int:
        record = node.record
        if allocation.exclusive:
            allocation = Allocation(record.cpus, record.memory_bytes, ("",) * len(record.info.gpus), WHOLE)
        # A cloud's is the group's.
        is_own = record.grant.owner and not (record.lease and record.lease.shape)
        return 0 if is_own else self.cost(allocation)

    def scarcest(self, policy: JobPolicy) -> Literal["cpus", "memory", "gpus"]:
        """The resource that a job mainly waits for."""
        request = policy.request
        if policy.constraints.exclusive:
            return "cpus"
        if request.wants_gpus:
            return "gpus"
        return (
            "memory" if (request.memory_bytes or 0) * self.cpus > request.cpus * self.memory_bytes else "cpus"
        )


def least_allocation(request: Resources) -> Allocation:
    """What the request takes on any node, for judging it before one is chosen."""
    parts = int((request.gpus or 0) * WHOLE + 1e-6) or int(request.wants_gpus)
    return Allocation(request.cpus, request.memory_bytes or 0, ("",) if parts else (), parts)


def limits_in(user: LiveUser, queue: Queue) -> Limits:
    own = user.record.in_queues.get(queue.name)
    return own.over(queue.limits) if own else queue.limits


def is_limited(user: LiveUser, queue: Queue) -> bool:
    return user.record.limits != NO_LIMITS or queue.limits != NO_LIMITS or queue.name in user.record.in_queues


def over_limits(
    user: LiveUser, queue: Queue, here: Tally, job: int, more: Allocation, *, elsewhere: bool = True
) -> Iterator[OverLimit]:
    """The limits that one more slot would pass, if the user held `here` in this queue."""
    for what, limit, has, needs, unit, name in _limits(user, queue, here, job, more, elsewhere):
        if has + needs > limit * unit:
            yield OverLimit(what, limit, has / unit, needs / unit, user.record.name, name)


def headroom(user: LiveUser, queue: Queue, here: Tally, job: int, each: Allocation) -> float:
    """How many more such slots the limits allow."""
    most = math.inf
    for what, limit, has, needs, unit, _ in _limits(user, queue, here, job, each, True):
        fitting = max(limit * unit - has, 0) // needs
        most = most if what == "jobs" and fitting else min(most, fitting)
    return most


def _limits(
    user: LiveUser, queue: Queue, here: Tally, job: int, more: Allocation, elsewhere: bool
) -> Iterator[tuple[_Counted, int, int, int, int, str | None]]:
    """Those that the slot counts against: each with what is held, what is needed, its unit and its queue."""
    others = [tally for name, tally in user.held.items() if name != queue.name and elsewhere]
    scopes = (limits_in(user, queue), [here], queue.name), (user.record.limits, [here, *others], None)
    for limits, held, name in scopes:
        if limits.max_cpus is not None and more.cpus:
            yield "cpus", limits.max_cpus, sum(t.cpus for t in held), more.cpus, 1, name
        if limits.max_gpus is not None and more.gpu_parts:
            yield "gpus", limits.max_gpus, sum(t.gpu_parts for t in held), more.gpu_parts, WHOLE, name
        if limits.max_jobs is not None and job not in here.jobs:
            yield "jobs", limits.max_jobs, sum(len(t.jobs) for t in held), 1, 1, name

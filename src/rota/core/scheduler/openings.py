"""How much a job of some family may ask for, and still get anything from the present phase of a pass.

Placement's own checks are made once, for a job that asks for the least that the family's could. What remains are
bounds on the figures in which its classes differ. They only ever narrow during a phase, and they may be too wide,
since every job that they let through is tried.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.fit import capacity, feasibility, limit_checks, node_filters
from rota.core.scheduler import reservations, runtime_estimates
from rota.core.scheduler.batching import SHORT_TURN_S
from rota.core.scheduler.fair_share import Resource
from rota.core.scheduler.queue_plan import Plan
from rota.core.scheduler.reservations import Leeway
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.class_families import Family, Least
from rota.core.state.taskmap import TaskMap
from rota.core.state.totals import NOTHING
from rota.model.cluster.queues import QueuePolicy

# By resource, the nodes that no earlier job could reserve. For one that is missing, that is all of them.
Unspoken = dict[Resource, list[LiveNode]]


class _Opening(NamedTuple):
    """On one node."""

    least_bytes: int
    most_bytes: int
    time_s: float
    snapshot_bytes: float
    leeways: tuple[Leeway, ...] = ()


class Openings:
    def __init__(
        self,
        plan: Plan,
        family: Family,
        member: LiveJob,
        nodes: Iterable[LiveNode],
        unspoken: Unspoken | None,
    ) -> None:
        """A job may start on `nodes`. Without `unspoken`, none may reserve."""
        self._plan = plan
        self._job = _least_demanding(plan, family, member)
        self._allowed_bytes = math.inf
        if family.key.work.request.memory_bytes:
            least = capacity.least_allocation(family.key.work.request)
            self._allowed_bytes = limit_checks.memory_left_bytes(plan.held, self._job, least)
        self._openings = set(filter(None, map(self._to_start, nodes)))
        if unspoken is not None:
            self._openings.update(self._to_reserve(family.least, unspoken))

    def admit(self, least: Least) -> bool:
        most_bytes = -least.minus_memory_bytes
        for opening in self._openings:
            if (
                least.memory_bytes <= opening.most_bytes
                and most_bytes >= opening.least_bytes
                and least.time_s <= opening.time_s
                and least.snapshot_bytes <= opening.snapshot_bytes
                and (not opening.leeways or self._delays_nobody(least, opening.leeways))
            ):
                return True
        return False

    def _delays_nobody(self, least: Least, leeways: tuple[Leeway, ...]) -> bool:
        task_s = runtime_estimates.task_s_within(self._plan.cluster, self._job, least.time_s or None)
        if task_s is None:
            task_s = math.inf
        elif least.is_sweep:
            task_s = max(task_s, SHORT_TURN_S)
        ends_at = self._plan.now.wall + task_s
        return all(ends_at <= each.until or least.memory_bytes <= each.memory_bytes for each in leeways)

    def _to_start(self, node: LiveNode) -> _Opening | None:
        plan = self._plan
        job = self._job
        taken = plan.taken(node)
        if not feasibility.can_start(node, taken, job, plan.now.wall):
            return None
        allocation = capacity.allocate(node, taken, job.groups.next)
        if not plan.is_allowed(job, allocation):
            return None
        leeways = reservations.leeways(plan, job, node, allocation)
        most_bytes = int(min(capacity.free_bytes(node, taken), self._allowed_bytes))
        return _Opening(0, most_bytes, *self._limits_of(node), leeways)

    def _to_reserve(self, least: Least, unspoken: Unspoken) -> Iterator[_Opening]:
        plan = self._plan
        job = self._job
        for resource, least_bytes, most_bytes in self._resources():
            if -least.minus_memory_bytes < least_bytes or least.memory_bytes > most_bytes:
                continue
            for node in unspoken.get(resource, plan.nodes):
                if feasibility.suits(node, job, plan.now.wall) and plan.is_allowed(
                    job, capacity.allocate(node, NOTHING, job.groups.next)
                ):
                    fitting_bytes = int(min(most_bytes, node.record.memory_bytes, self._allowed_bytes))
                    if least_bytes <= fitting_bytes:
                        yield _Opening(least_bytes, fitting_bytes, *self._limits_of(node))

    def _resources(self) -> list[tuple[Resource, int, float]]:
        """What the family's jobs reserve, each with the least and the most memory of those that do."""
        plan = self._plan
        group = self._job.groups.next
        if plan.queue_of(self._job).record.policy is QueuePolicy.FIFO:
            return [("cpus", 0, math.inf)]
        if group.constraints.exclusive or group.request.wants_gpus or not plan.size.cpus:
            return [(plan.size.scarcest(group), 0, math.inf)]
        even_bytes = group.request.cpus * plan.size.memory_bytes // plan.size.cpus
        return [("cpus", 0, even_bytes), ("memory", even_bytes + 1, math.inf)]

    def _limits_of(self, node: LiveNode) -> tuple[float, float]:
        """On time, and on the size of a snapshot."""
        info = node.record.info
        time_s = node_filters.time_left_s(node.record, self._plan.now.wall)
        if info.max_transfer_bytes is None or self._job.groups.next.constraints.in_place(info.site):
            return time_s, math.inf
        return time_s, info.max_transfer_bytes


def _least_demanding(plan: Plan, family: Family, member: LiveJob) -> LiveJob:
    """Its directory is wherever that of any member is."""
    work = family.key.work
    constraints = work.constraints
    if family.directories:
        found = {key for node in plan.nodes for key in node.record.info.site.has if key in family.directories}
        # A node that is looking for a directory is known by the first key.
        constraints = replace(constraints, origin=replace(constraints.origin, keys=("", *found)))
    policy = replace(member.record.policy, request=work.request, constraints=constraints)
    return LiveJob(replace(member.record, policy=policy), TaskMap(), member.user)

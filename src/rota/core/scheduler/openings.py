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
from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.queues import QueuePolicy

# By resource, the nodes that no earlier job could reserve. For one that is missing, that is all of them.
Unspoken = dict[Resource, list[LiveNode]]


class _Sizes(NamedTuple):
    """A range of memory, and one of disk."""

    least_bytes: int = 0
    most_bytes: float = math.inf
    least_disk_bytes: int = 0
    most_disk_bytes: float = math.inf

    def admit(self, least: Least) -> bool:
        return (
            least.memory_bytes <= self.most_bytes
            and -least.minus_memory_bytes >= self.least_bytes
            and least.disk_bytes <= self.most_disk_bytes
            and -least.minus_disk_bytes >= self.least_disk_bytes
        )


class _Opening(NamedTuple):
    """On one node."""

    sizes: _Sizes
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
        self._allowed_bytes = min(limit_checks.memory_left_bytes(plan.held, self._job), default=math.inf)
        self._openings = set(filter(None, map(self._to_start, nodes)))
        if unspoken is not None:
            self._openings.update(self._to_reserve(family.least, unspoken))

    def admit(self, least: Least) -> bool:
        for opening in self._openings:
            if (
                least.memory_bytes <= opening.sizes.most_bytes  # the usual answer, without a call
                and opening.sizes.admit(least)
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
        limit_at = self._plan.now.wall + least.time_s
        return all(
            each.deadline.is_met(ends_at, limit_at)
            or (least.memory_bytes <= each.memory_bytes and least.disk_bytes <= each.disk_bytes)
            for each in leeways
        )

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
        return _Opening(self._within(_Sizes(), node, taken), *self._limits_of(node), leeways)

    def _to_reserve(self, least: Least, unspoken: Unspoken) -> Iterator[_Opening]:
        plan = self._plan
        job = self._job
        for resource, sizes in self._resources():
            if not sizes.admit(least):
                continue
            for node in unspoken.get(resource, plan.nodes):
                if feasibility.suits(node, job, plan.now.wall) and plan.is_allowed(
                    job, capacity.allocate(node, NOTHING, job.groups.next)
                ):
                    fit = self._within(sizes, node, NOTHING)
                    if fit.least_bytes <= fit.most_bytes and fit.least_disk_bytes <= fit.most_disk_bytes:
                        yield _Opening(fit, *self._limits_of(node))

    def _within(self, sizes: _Sizes, node: LiveNode, taken: Tally) -> _Sizes:
        """Those of them that fit on the node."""
        most_bytes = min(sizes.most_bytes, capacity.free_bytes(node, taken), self._allowed_bytes)
        most_disk_bytes = sizes.most_disk_bytes
        if self._job.groups.next.request.disk_bytes:
            most_disk_bytes = min(most_disk_bytes, capacity.free_disk_bytes(node, taken))
        return _Sizes(sizes.least_bytes, most_bytes, sizes.least_disk_bytes, most_disk_bytes)

    def _resources(self) -> list[tuple[Resource, _Sizes]]:
        """What the family's jobs reserve, each with the sizes of those that do."""
        plan = self._plan
        group = self._job.groups.next
        if plan.queue_of(self._job).record.policy is QueuePolicy.FIFO:
            return [("cpus", _Sizes())]
        if group.constraints.exclusive or group.request.wants_gpus or not plan.size.cpus:
            return [(plan.size.scarcest(group), _Sizes())]
        even_bytes = group.request.cpus * plan.size.memory_bytes // plan.size.cpus
        even_disk_bytes = group.request.cpus * plan.size.disk_bytes // plan.size.cpus
        return [
            ("cpus", _Sizes(most_bytes=even_bytes, most_disk_bytes=even_disk_bytes)),
            ("memory", _Sizes(least_bytes=even_bytes + 1)),
            ("disk", _Sizes(most_bytes=even_bytes, least_disk_bytes=even_disk_bytes + 1)),
        ]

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

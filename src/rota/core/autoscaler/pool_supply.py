"""What one pool can give during one pass of the autoscaler.

A *model* is a machine that the pool could start, as an imagined node. A machine is *promised* when it is to be
started once others have left, and so counts against the pool's caps and budgets already.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from rota.core.autoscaler import imagined_nodes, machines, pools
from rota.core.autoscaler.cloud import bans, budgets, instance_types
from rota.core.autoscaler.cloud.budgets import Funds
from rota.core.fit import capacity, feasibility, node_filters
from rota.core.fit.pool_limits import Headroom
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.pools import LivePool, Verdict
from rota.core.state.queued.scheduling_classes import WorkKey
from rota.core.state.task_groups import TaskGroup
from rota.model.cluster.clouds import Ban, Shape
from rota.model.cluster.pools import Machine, Stage
from rota.model.jobs.job import Constraints

_DEARER = 2  # times the cheapest type's price, up to which another may stand in for it


class Supply:
    def __init__(self, cluster: Cluster, pool: LivePool, funds: Funds, now: Now) -> None:
        self.pool = pool
        self.spec = pool.record.spec
        self.headroom = Headroom.of(self.spec)
        self.headroom_soon = Headroom.of(self.spec)  # once the machines that are leaving have left
        self.promised = 0  # machines that wait for that
        self.going = 0  # of those that are leaving, the ones that run nothing
        for machine in pool.machines.values():
            self.headroom.take(machine.shape)
            if machine.stage not in (Stage.DRAINING, Stage.STOPPING) or machine.cannot_stop:
                self.headroom_soon.take(machine.shape)
            elif machine.stage is Stage.STOPPING or not machines.is_busy(cluster, machine):
                self.going += 1

        self._cluster = cluster
        self._funds = funds
        self._now = now
        self._may_start = pools.may_start(cluster, pool, now.wall)
        self._ahead_s = budgets.ahead_s(cluster, pool)
        self._being_tried = _bans_being_tried(pool)
        self._could_start: dict[tuple[str, Constraints, int | None], list[LiveNode]] = {}
        self._expected: dict[tuple[Shape | None, str | None], LiveNode] = {}
        # Models go from pass to pass for as long as they are asked for.
        self._last_models = pool.models
        pool.models = {}

    def models(self, job: LiveJob, key: WorkKey) -> list[LiveNode]:
        """The machines that it could start for the job, best first."""
        found = self._last_models.get(key)
        if found is None:
            found = list(self._find_models(job, key))
        self.pool.models[key] = found
        return found

    def with_disk_for(self, tasks: int, model: LiveNode, job: LiveJob) -> LiveNode:
        """A cloud's model has the disk for one task. This has it for as many as it could run, where that is allowed."""
        shape = model.record.shape
        group = job.groups.next
        each_bytes = group.request.disk_bytes
        if not (shape and each_bytes):
            return model
        without_disk = TaskGroup(group.queue, replace(group.request, disk_bytes=None), group.constraints)
        fitting = capacity.count_when_empty(model.record, without_disk)
        fitting = min(fitting, node_filters.most_slots(job, group, model.record))
        allowed = self.headroom.disk_bytes / each_bytes
        larger = replace(shape, disk_bytes=each_bytes * int(min(tasks, fitting, allowed)))
        if larger.disk_bytes <= shape.disk_bytes or self.obstacle(larger, job.record.owner):
            return model
        node = imagined_nodes.imagine(self._cluster, self.pool, self._now.wall, larger, job.record.owner)
        return LiveNode(node, connected=True)

    def model_of(self, machine: Machine) -> LiveNode:
        """What one that has no node is expected to be."""
        key = machine.shape, machine.user
        if key not in self._expected:
            node = imagined_nodes.imagine(
                self._cluster, self.pool, self._now.wall, machine.shape, machine.user
            )
            self._expected[key] = LiveNode(node, connected=True)
        return self._expected[key]

    def obstacle(self, shape: Shape | None, user: str, time_s: float = 0) -> Verdict | None:
        """What keeps it from starting such a machine, whatever its caps allow."""
        if self._may_start < 1:
            return Verdict("resting", "starts no machine just now")
        cloud = self.spec.cloud
        if not (shape and cloud):
            return None
        wall = self._now.wall
        for ban in bans.on(self.pool, shape):
            if wall < ban.until or ban in self._being_tried:
                state = "banned" if bans.is_full(cloud, ban, wall) else "failing"
                return Verdict(state, bans.describe(cloud, ban, wall))
        return self._over_budget(shape, user, time_s)

    def promise(self, shape: Shape | None, user: str, time_s: float = 0) -> None:
        self._set_aside(shape, user, time_s)
        self.promised += 1

    def start(self, shape: Shape | None, user: str, time_s: float = 0, **fields: Any) -> Machine:
        self._set_aside(shape, user, time_s)
        if shape:
            paid_until = self._now.wall + self._ahead_s
            fields.update(
                shape=shape,
                user=user,
                billed_from=self._now.wall,
                paid_until=paid_until,
                reserved_until=paid_until + time_s,
            )
        return machines.plan(self._cluster, self.pool, self._now, **fields)

    def start_allocation(self, size: int) -> list[Machine]:
        self.keep_places(size)
        self._may_start -= 1
        return machines.plan_allocation(self._cluster, self.pool, size, self._now)

    def keep_places(self, count: int) -> None:
        """Under its max_machines, from everyone who comes later in this pass."""
        self.headroom.take(None, count)
        self.headroom_soon.take(None, count)

    def start_usual(self, user: str, *, on_trial: bool = False, key: str = "") -> Machine | str:
        """One for no job in particular, or why not. One on trial is started even in a pause or a ban."""
        for earlier in self.pool.machines.values():
            if key and earlier.trial_key == key:
                return earlier
        shapes = instance_types.for_job(self.pool.record, Constraints()) if self.spec.cloud else [None]
        if isinstance(shapes, str):
            return shapes
        shape = shapes[0]
        if cap := self.headroom.lacks(shape):
            return self.describe_cap(cap)
        verdict = self._over_budget(shape, user) if on_trial else self.obstacle(shape, user)
        return verdict.message if verdict else self.start(shape, user, on_trial=on_trial, trial_key=key)

    def describe_cap(self, cap: str) -> str:
        if cap == "max_machines":
            return f"has its max_machines of {self.spec.max_machines}"
        return f"is at its {cap}"

    def _find_models(self, job: LiveJob, work: WorkKey) -> Iterator[LiveNode]:
        wall = self._now.wall
        if pools.why_not_together(self.spec, work.request.node_count):
            return
        key = work.owner, work.constraints, work.request.disk_bytes
        if key not in self._could_start:
            nodes = imagined_nodes.of_pool(self._cluster, self.pool, work.owner, job.groups.next, wall)
            self._could_start[key] = [LiveNode(node, connected=True) for node in nodes]
        most = math.inf
        for model in self._could_start[key]:
            node = model.record
            cost = (node.shape.type.price or node.shape.type.cpus) if node.shape else 0
            if (
                cost <= most
                and feasibility.could_run(node, job)
                and not node_filters.ends_too_soon(node, job, wall)
            ):
                most = min(most, _DEARER * cost)
                yield model

    def _over_budget(self, shape: Shape | None, user: str, time_s: float = 0) -> Verdict | None:
        needed_s = self._ahead_s + time_s
        if shape and self._funds.seconds(self.pool, user, shape, launching=True) < needed_s:
            return Verdict("over_budget", self._funds.describe(self.pool, user, shape, needed_s))
        return None

    def _set_aside(self, shape: Shape | None, user: str, time_s: float) -> None:
        """Keep what one more machine takes from everyone who comes later in this pass."""
        self.headroom.take(shape)
        self.headroom_soon.take(shape)
        self._may_start -= 1
        if shape:
            self._being_tried.update(bans.on(self.pool, shape))
            self._funds.take(self.pool, user, shape, self._ahead_s, time_s)


def _bans_being_tried(pool: LivePool) -> set[Ban]:
    """Those under which a machine has been started again, that is yet to prove itself."""
    if not pool.record.bans:
        return set()
    return {
        ban
        for machine in pool.machines.values()
        for ban in bans.on(pool, machine.shape)
        if not machine.proven and ban.failed_at <= machine.created_at
    }

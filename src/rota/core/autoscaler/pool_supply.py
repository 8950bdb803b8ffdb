"""What one pool can give during one pass of the autoscaler."""

import math
from collections.abc import Iterator
from typing import Any

from rota.core.autoscaler import machines, pools
from rota.core.autoscaler.cloud import bans, budgets, instance_types
from rota.core.autoscaler.cloud.budgets import Funds
from rota.core.autoscaler.pool_limits import Room
from rota.core.fit import node_filters
from rota.core.jobs import admission
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, Sort
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Shape
from rota.model.cluster.pools import Machine, Stage
from rota.model.jobs.job import Constraints

Verdict = tuple[str, str]  # one word, and a sentence to follow the pool's name
_DEARER = 2  # times the cheapest type's price, up to which another may stand in for it


class Supply:
    def __init__(self, cluster: Cluster, pool: LivePool, funds: Funds, now: Now) -> None:
        self.pool, self.spec = pool, pool.record.spec
        self._cluster, self._funds, self._now = cluster, funds, now
        self.room = Room.of(self.spec)
        self.room_soon = Room.of(self.spec)  # once the machines that are leaving have left
        self.promised = 0  # machines that wait for that
        self.going = 0  # of those that are leaving, the ones that run nothing
        for machine in pool.machines.values():
            self.room.take(machine.shape)
            if machine.stage not in (Stage.DRAINING, Stage.STOPPING) or machine.cannot_stop:
                self.room_soon.take(machine.shape)
            elif machine.stage is Stage.STOPPING or not machines.is_busy(cluster, machine):
                self.going += 1
        self._may_start, self._ahead_s = pools.may_start(pool, now.wall), budgets.ahead_s(cluster, pool)
        unproven = (m for m in pool.machines.values() if not m.proven) if pool.record.bans else ()
        self._on_trial = {
            ban for m in unproven for ban in bans.on(pool, m.shape) if ban.failed_at <= m.created_at
        }
        self._could_start: dict[tuple[str, Constraints], list[LiveNode]] = {}
        self._likes: dict[tuple[Shape | None, str | None], LiveNode] = {}
        self._last_models, pool.models = pool.models, {}

    def models(self, job: LiveJob, sort: Sort) -> list[LiveNode]:
        """The machines that it could start for the job, best first. They are kept for as long as such jobs wait."""
        found = self._last_models.get(sort)
        self.pool.models[sort] = found = list(self._find_models(job)) if found is None else found
        return found

    def _find_models(self, job: LiveJob) -> Iterator[LiveNode]:
        record, wall, most = job.record, self._now.wall, math.inf
        if (key := (record.owner, record.policy.constraints)) not in self._could_start:
            nodes = pools.could_start(self._cluster, self.pool, *key, wall)
            self._could_start[key] = [LiveNode(node, connected=True) for node in nodes]
        for model in self._could_start[key]:
            suits = _cost(model) <= most and admission.could_run(
                model.record, record.id, record.owner, record.policy
            )
            if suits and not node_filters.ends_too_soon(model.record, job, wall):
                most = min(most, _DEARER * _cost(model))
                yield model

    def model_of(self, machine: Machine) -> LiveNode:
        """What one that has no node is expected to be."""
        if (key := (machine.shape, machine.user)) not in self._likes:
            node = pools.imagine(self._cluster, self.pool, self._now.wall, *key)
            self._likes[key] = LiveNode(node, connected=True)
        return self._likes[key]

    def obstacle(self, shape: Shape | None, user: str, time_s: float = 0) -> Verdict | None:
        """What keeps it from starting such a machine, however much room there is."""
        wall, cloud = self._now.wall, self.spec.cloud
        if self._may_start < 1:
            return "resting", "starts no machine just now"
        if not (shape and cloud):
            return None
        for ban in bans.on(self.pool, shape):
            if wall < ban.until or ban in self._on_trial:
                return "banned" if bans.is_full(cloud, ban, wall) else "failing", bans.describe(
                    cloud, ban, wall
                )
        if self._funds.seconds(self.pool, user, shape, launching=True) < (seconds := self._ahead_s + time_s):
            return "over_budget", self._funds.describe(self.pool, user, shape, seconds)
        return None

    def promise(self, shape: Shape | None, user: str, time_s: float = 0) -> None:
        """Keep what one more machine takes from everyone who comes later in this pass."""
        self.room.take(shape)
        self.room_soon.take(shape)
        self.promised, self._may_start = self.promised + 1, self._may_start - 1
        if shape:
            self._on_trial.update(bans.on(self.pool, shape))
            self._funds.take(self.pool, user, shape, self._ahead_s, time_s)

    def start(self, shape: Shape | None, user: str, time_s: float = 0, **fields: Any) -> Machine:
        self.promise(shape, user, time_s)
        self.promised -= 1
        if shape:
            paid_until = self._now.wall + self._ahead_s
            fields |= {"shape": shape, "user": user, "billed_from": self._now.wall, "paid_until": paid_until}
            fields["reserved_until"] = paid_until + time_s
        return machines.plan(self._cluster, self.pool, self._now, **fields)

    def start_usual(self, user: str, *, on_trial: bool = False, key: str = "") -> Machine | str:
        """One for no job in particular, or why not. One on trial is started even in a pause or a ban."""
        if earlier := next((m for m in self.pool.machines.values() if key and m.trial_key == key), None):
            return earlier
        found = instance_types.for_job(self.pool.record, Constraints()) if self.spec.cloud else [None]
        if isinstance(found, str):
            return found
        if cap := self.room.lacks(shape := found[0]):
            return self.describe_cap(cap)
        if on_trial:
            if shape and self._funds.seconds(self.pool, user, shape, launching=True) < self._ahead_s:
                return self._funds.describe(self.pool, user, shape, self._ahead_s)
        elif verdict := self.obstacle(shape, user):
            return verdict[1]
        return self.start(shape, user, on_trial=on_trial, trial_key=key)

    def describe_cap(self, cap: str) -> str:
        return (
            f"has its max_machines of {self.spec.max_machines}"
            if cap == "max_machines"
            else f"is at its {cap}"
        )


def shape_of(model: LiveNode) -> Shape | None:
    return model.record.lease.shape if model.record.lease else None


def _cost(model: LiveNode) -> float:
    shape = shape_of(model)
    return (shape.type.price or shape.type.cpus) if shape else 0

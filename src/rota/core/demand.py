"""Which machines the waiting work needs, found by running placement on a copy of it and imagined nodes.

Machines that exist or are starting are offered first, and then new ones, pool by pool. Whatever holds a job
back in the real queue, such as a limit or a dependency, holds it back here.
"""

import heapq
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from rota.core import admission, lanes, machines, placement, pools, shares
from rota.core.state import Cluster, LiveJob, LiveNode, LivePool, LiveQueue, LiveUser, Now
from rota.core.tallies import NOTHING
from rota.core.taskmap import TaskMap
from rota.model.nodes import Node
from rota.model.pools import COMING, Machine, Stage
from rota.model.tasks import Phase

_ARRIVES_IN_S = 10  # no new machine is asked for work that today's slots will have done by then


@dataclass
class Demand:
    needed: set[int] = field(default_factory=set)  # machines that are starting or draining
    more: dict[str, int] = field(default_factory=dict)  # by pool
    unmet: set[str] = field(default_factory=set)  # pools that could run work which is still left over


def estimate(cluster: Cluster, now: Now) -> Demand:
    demand, by_queue = Demand(), dict[str, list[LivePool]]()
    for pool, _ in sorted(pools.imagined(cluster), key=lambda pair: -pair[0].record.spec.priority):
        by_queue.setdefault(pool.record.spec.queue, []).append(pool)
    # Shared by the queues, so that a limit on all of them together is counted once.
    users = {
        n: LiveUser(u.record, {q: t.copy() for q, t in u.held.items()}) for n, u in cluster.holders.items()
    }
    for name, chosen in by_queue.items():
        if cluster.queues[name].lanes:
            _Trial(cluster, cluster.queues[name], chosen, users, now).run(demand)
    return demand


class _Trial:
    def __init__(
        self, real: Cluster, queue: LiveQueue, chosen: list[LivePool], users: dict[str, LiveUser], now: Now
    ) -> None:
        self._real, self._pools, self._now = real, chosen, now
        self._copy = copy = Cluster(real.tuning, last_slot=real.last_slot, wall=now.wall, users=users)
        self._queue = copy.queues[queue.record.name] = LiveQueue(queue.record)
        copy.holders = {name: user for name, user in users.items() if user.held}
        self._models = {
            pool: pools.imagine(real, pool, f"{pool.record.spec.name}-", now.wall) for pool in chosen
        }
        most = sum(pool.record.spec.cpus * pool.record.spec.max_machines for pool in chosen)
        for lane in queue.lanes.values():
            members = lanes.members(real, lane)
            if members and any(_could_run(model, members[0]) for model in self._models.values()):
                for job in heapq.nsmallest(most, members, key=lambda job: job.ticket or ()):
                    self._add(job, _slots_wanted(job, queue, now))

    def run(self, demand: Demand) -> None:
        known = [
            (pool, machine)
            for pool in self._pools
            for machine in pool.machines.values()
            if not machine.outdated
        ]
        draining = [pair for pair in known if pair[1].stage is Stage.DRAINING]
        coming = [pair for pair in known if pair[1].stage in COMING]
        coming.sort(key=lambda pair: -COMING.index(pair[1].stage))
        # One that its engine keeps queued holds its place there, but no longer keeps other pools from helping.
        stuck = {m.id for p, m in coming if self._now.wall - m.created_at > p.record.spec.join_timeout_s}
        self._offer_known(draining, demand)
        self._offer_known([pair for pair in coming if pair[1].id not in stuck], demand)
        late = {pool for pool, machine in coming if machine.id in stuck}
        for pool in (pool for pool in self._pools if pool not in late):
            self._offer_new(pool, demand)
        self._offer_known([pair for pair in coming if pair[1].id in stuck], demand)
        for pool in filter(late.__contains__, self._pools):
            self._offer_new(pool, demand)
        left = [job for job in lanes.heads(self._copy, self._queue) if not self._is_at_a_limit(job)]
        demand.unmet.update(
            pool.record.spec.name
            for pool, model in self._models.items()
            if any(_could_run(model, j) for j in left)
        )

    def _is_at_a_limit(self, job: LiveJob) -> bool:
        queue, least = self._queue.record, shares.least_allotment(job.record.terms.request)
        return any(
            shares.over_limits(job.user, queue, job.user.held.get(queue.name, NOTHING), job.record.id, least)
        )

    def _add(self, job: LiveJob, slots: int) -> None:
        if slots > 0:
            copy, record = self._copy, job.record
            user = copy.users.setdefault(record.owner, LiveUser(job.user.record))
            copy.jobs[record.id] = twin = LiveJob(
                record, TaskMap(), user, typical_s=job.typical_s, apart=job.apart
            )
            twin.tasks.extend(slots)
            lanes.enter(copy, twin)

    def _offer_known(self, known: list[tuple[LivePool, Machine]], demand: Demand) -> None:
        nodes = []
        for pool, machine in known:
            if (node := machines.node_of(self._real, machine)) and node.record.tenure:
                record = replace(node.record, tenure=replace(node.record.tenure, retiring=False))
                nodes.append(LiveNode(record, node.connected, bench=node.bench, taken=node.taken.copy()))
            else:
                nodes.append(self._new_node(pool, len(nodes)))
        demand.needed.update(m.id for (_, m), used in zip(known, self._fill(nodes), strict=True) if used)

    def _offer_new(self, pool: LivePool, demand: Demand) -> None:
        left = sum(job.tasks.counts[Phase.READY] for job in self._copy.jobs.values())
        nodes = [
            self._new_node(pool, index) for index in range(min(pools.may_start(pool, self._now.wall), left))
        ]
        demand.more[pool.record.spec.name] = sum(self._fill(nodes))

    def _new_node(self, pool: LivePool, index: int) -> LiveNode:
        """Named so that the earlier of two equal nodes is filled first."""
        model = self._models[pool]
        return LiveNode(
            replace(model, name=f"{model.name}{len(self._copy.nodes) + index:09}"), connected=True
        )

    def _fill(self, nodes: list[LiveNode]) -> list[bool]:
        """Says which of them got any work."""
        if nodes:
            self._copy.nodes |= {node.record.name: node for node in nodes}
            placement.place(self._copy, self._now)
        return [bool(node.slots) for node in nodes]


def _could_run(node: Node, job: LiveJob) -> bool:
    return admission.could_run(node, job.record.id, job.record.owner, job.record.terms)


def _slots_wanted(job: LiveJob, queue: LiveQueue, now: Now) -> int:
    ready, most = (
        job.tasks.counts[Phase.READY] - (job.record.id in queue.claimants),
        job.record.terms.max_running,
    )
    if job.busy and job.typical_s is not None:
        # A task that is still running says more than those that have ended.
        task_s = max([job.typical_s, *(now.wall - slot.fed_at for slot in job.busy.values() if slot.late)])
        if task_s < _ARRIVES_IN_S:
            ready = min(ready, math.ceil(ready * task_s / _ARRIVES_IN_S) - len(job.busy))
    return ready if most is None else min(ready, most - len(job.busy))

"""Which machines the waiting work needs, found by packing it with placement's own checks.

The work first fills the machines that are on their way, which are then *counted on*. Then users get one machine at a
time, whoever holds least first. For each they get the first of these that there is:

1. one of their own that is draining, which is taken back;
2. a new one;
3. on a full cloud, the place of one that is leaving or can be made to *give way* (`cloud/rebalancing`).

Work with --nodes gets a whole allocation in its turn, and never a single machine (`allocations`). Preemptible work
comes after all other.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.autoscaler import machines, packing, retirement, waiting_work
from rota.core.autoscaler.allocations import Allocator
from rota.core.autoscaler.cloud import refusals
from rota.core.autoscaler.cloud.rebalancing import Shares
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Waiting
from rota.core.fit import feasibility
from rota.core.fit.holdings import Holdings
from rota.core.scheduler import fair_share
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import Verdict
from rota.core.state.queued.scheduling_classes import Rank
from rota.core.state.totals import Tally
from rota.model.cluster.clouds import Condor
from rota.model.cluster.pools import COMING, Machine, Stage

# How long a new machine is taken to need, from a batch system and from a cloud.
_ARRIVES_IN_S = 10
_BOOTS_IN_S = 60
_STAGES = {stage: index for index, stage in enumerate(Stage)}
_MAKING_ROOM = Verdict("making_room", "is waiting for a machine to leave, to free its place")


@dataclass
class Demand:
    counted_on: dict[int, Rank] = field(default_factory=dict)  # machines, and the most pressing work for each
    giving_way: dict[int, bool] = field(default_factory=dict)  # and whether their tasks may be requeued
    short: set[str] = field(default_factory=set)  # pools that could run work which had no machine


class _Turn(NamedTuple):
    """Among one owner's work. The least goes first."""

    is_preemptible: bool
    rank: Rank
    job: int
    node: str
    waiting: Waiting

    @classmethod
    def of(cls, waiting: Waiting) -> "_Turn":
        return cls(
            waiting.request.preemptible, waiting.rank, waiting.job.record.id, waiting.node or "", waiting
        )


class _Place(NamedTuple):
    """Among owners. The least goes first."""

    is_preemptible: bool
    is_ordinary: bool
    claim: float
    usage: float
    owner: str


def meet(cluster: Cluster, supplies: list[Supply], now: Now) -> Demand:
    """Plans the new machines. What becomes of the others is left to the caller."""
    by_source = defaultdict[str | Condor, list[Supply]](list)  # a queue of rota's, or an HTCondor pool
    for supply in sorted(supplies, key=lambda supply: -supply.spec.priority):
        supply.pool.verdicts = {}
        if not supply.pool.record.removed:
            by_source[supply.spec.demand or supply.spec.queue].append(supply)
    demand = Demand()
    held = Holdings(cluster)
    for source, chosen in by_source.items():
        if isinstance(source, Condor):
            cluster.to_hold[source] = []
            work = waiting_work.of_condor(cluster, cluster.queue_demands[source])
        else:
            arrives_in_s = _BOOTS_IN_S if all(supply.spec.cloud for supply in chosen) else _ARRIVES_IN_S
            work = waiting_work.of_queue(cluster, cluster.queues[source], held, arrives_in_s, now)
        work = [waiting for waiting in work if waiting.wanted()]
        refusals.count_strikes(cluster, chosen, work, demand.giving_way, now)
        if work:
            _Division(cluster, chosen, work, demand, now).run()
    return demand


class _Division:
    """Of the machines of some pools among the work of one queue."""

    def __init__(
        self, cluster: Cluster, supplies: list[Supply], work: list[Waiting], demand: Demand, now: Now
    ) -> None:
        self._cluster = cluster
        self._supplies = supplies
        self._demand = demand
        self._now = now
        self._work = defaultdict[str | None, list[Waiting]](list)  # by owner, and under None everyone's
        self._wide: list[Waiting] = []
        for waiting in sorted(work, key=_Turn.of):
            if waiting.request.node_count > 1:
                self._wide.append(waiting)
            else:
                self._work[waiting.owner].append(waiting)
                self._work[None].append(waiting)
        self._models: dict[Waiting, list[tuple[Supply, LiveNode]]] = {}
        self._helped: set[tuple[Waiting, Supply]] = set()
        self._draining = defaultdict[str | None, list[tuple[Supply, Machine]]](list)  # a cloud's, by owner
        # These keep their places in their engines' queues, but no longer keep other pools from helping.
        self._overdue: list[tuple[Supply, Machine]] = []
        self._count_on_known()
        self._allocator = Allocator(cluster, demand.counted_on, demand.giving_way, now)
        for supply in supplies:
            self._allocator.count_on_known(supply, self._wide)
        self._slow = {supply for supply, _ in self._overdue}
        self._shares = Shares(cluster, supplies, demand.counted_on, now)

    def run(self) -> None:
        # A heap of owners, and for each a heap of their work.
        turns = {owner: list(map(_Turn.of, work)) for owner, work in self._work.items() if owner}
        for waiting in self._wide:
            heapq.heappush(turns.setdefault(waiting.owner, []), _Turn.of(waiting))
        line = [place for place in map(self._place_in_line, turns.values()) if place]
        heapq.heapify(line)
        while line:
            own = turns[heapq.heappop(line).owner]
            waiting = heapq.heappop(own).waiting
            if waiting.wanted() and self._serve(waiting):
                heapq.heappush(own, _Turn.of(waiting))
            elif waiting.wanted() and not waiting.node:
                self._give_up(waiting)
            if place := self._place_in_line(own):
                heapq.heappush(line, place)
        self._demand.giving_way |= self._shares.giving_way

    def _place_in_line(self, own: list[_Turn]) -> _Place | None:
        while own and not own[0].waiting.wanted():
            heapq.heappop(own)
        if not own:
            return None
        job = own[0].waiting.job
        usage = fair_share.usage(self._cluster, job.user, self._now.wall)
        is_ordinary = not job.record.policy.urgent
        return _Place(own[0].is_preemptible, is_ordinary, self._shares.claim(job), usage, job.record.owner)

    def _count_on_known(self) -> None:
        known = []
        for supply in self._supplies:
            for machine in supply.pool.machines.values():
                if machine.allocation or not self._may_get_work(supply, machine):
                    continue
                is_late = self._now.wall - machine.created_at > supply.spec.join_timeout_s
                if machine.shape and machine.stage is Stage.DRAINING:
                    owner = supply.model_of(machine).record.grant.owner
                    self._draining[owner].append((supply, machine))
                elif not machine.shape and machine.stage in COMING and is_late:
                    self._overdue.append((supply, machine))
                else:
                    known.append((supply, machine))
        furthest_first = sorted(known, key=lambda pair: -_STAGES[pair[1].stage])
        for supply, machine in furthest_first:
            self._count_on(supply, machine)

    def _may_get_work(self, supply: Supply, machine: Machine) -> bool:
        """Placement has already filled the nodes that it can see. HTCondor may not have got round to it."""
        if machine.id in self._demand.giving_way or retirement.is_worn(machine, self._now.wall):
            return False
        if machine.stage is Stage.UP and not supply.spec.demand:
            node = machines.node_of(self._cluster, machine)
            if not node:
                return False
            if node.connected:
                return bool(node.looking)  # for a directory, whose work it gets once it knows
            return machine.shape is not None  # a cloud's may well come back
        is_leaving = machine.stage is Stage.STOPPING or (
            supply.spec.demand and machine.stage is Stage.DRAINING
        )
        return not is_leaving and supply.pool.watches[machine.id].absent_since is None

    def _count_on(self, supply: Supply, machine: Machine, first: Waiting | None = None) -> bool:
        rank = self._fill(supply, packing.as_bin(self._cluster, supply, machine), first)
        if rank:
            self._demand.counted_on[machine.id] = rank
        return rank is not None

    def _fill(self, supply: Supply, into: packing.Bin, first: Waiting | None) -> Rank | None:
        """Gives the rank of the most pressing work that it got."""
        packed = packing.fill(into, first, self._work[into.node.record.grant.owner], self._now.wall)
        self._helped.update((waiting, supply) for _, waiting in packed)
        return min((rank for rank, _ in packed), default=None)

    def _models_for(self, waiting: Waiting) -> list[tuple[Supply, LiveNode]]:
        """Slow pools last, the others by their priority, and then by price."""

        def preference(choice: tuple[Supply, LiveNode]) -> tuple[bool, int, float]:
            supply, model = choice
            shape = model.record.shape
            return supply in self._slow, -supply.spec.priority, shape.price if shape else 0

        if waiting not in self._models:
            found = [
                (supply, model)
                for supply in self._supplies
                for model in supply.models(waiting.job, waiting.key)
            ]
            self._models[waiting] = [] if refusals.flaw(waiting) else sorted(found, key=preference)
        return self._models[waiting]

    def _serve(self, waiting: Waiting) -> bool:
        """Find it one more machine."""
        if waiting.request.node_count > 1:
            return self._allocator.serve(waiting, [supply for supply, _ in self._models_for(waiting)])
        if self._take_back(waiting):
            return True
        if waiting.node:
            return False
        time_s = waiting.request.time_s or 0
        full = []
        on_full_clouds = []
        for supply, model in self._models_for(waiting):
            if not waiting.may_run_on(model):
                continue
            if supply in self._slow and self._use_overdue(waiting):
                return True
            self._demand.short.add(supply.spec.name)
            shape = model.record.shape
            if refusals.is_struck_out(supply, waiting) or supply.obstacle(shape, waiting.owner, time_s):
                continue
            if not supply.headroom.lacks(shape):
                sized = supply.with_disk_for(waiting.wanted_in_all(), model, waiting.job)
                machine = supply.start(sized.record.shape, waiting.owner, time_s)
                supply.pool.watches[machine.id].booted_for = waiting.key
                self._demand.counted_on[machine.id] = waiting.rank
                return self._give(supply, sized, waiting)
            if shape:
                on_full_clouds.append((supply, model, shape))
            else:
                full.append(supply)
        for supply in full:
            if self._allocator.make_room(supply, waiting):
                break
        for supply, model, shape in on_full_clouds:
            if not supply.headroom_soon.lacks(shape):
                return self._promise(supply, model, waiting)
        for supply, model, shape in on_full_clouds:
            if self._shares.make_way(supply, shape, waiting):
                return self._promise(supply, model, waiting)
        return False

    def _promise(self, supply: Supply, model: LiveNode, waiting: Waiting) -> bool:
        self._shares.drop_spare(supply)
        supply.promise(model.record.shape, waiting.owner, waiting.request.time_s or 0)
        if (waiting, supply) not in self._helped:
            supply.pool.verdicts[waiting.key] = _MAKING_ROOM
        return self._give(supply, model, waiting)

    def _give(self, supply: Supply, model: LiveNode, waiting: Waiting) -> bool:
        if supply.spec.cloud:
            self._shares.held[waiting.owner] += model.record.cpus
        return self._fill(supply, packing.Bin(model, Tally()), waiting) is not None

    def _take_back(self, waiting: Waiting) -> bool:
        for draining in (self._draining[waiting.owner], self._draining[None]):
            for index, (supply, machine) in enumerate(draining):
                assert machine.shape
                if supply.headroom_soon.lacks(machine.shape):
                    continue
                into = packing.as_bin(self._cluster, supply, machine)
                # Once its tasks have ended.
                if waiting.may_run_on(into.node) and feasibility.suits(
                    into.node, waiting.job, self._now.wall
                ):
                    self._demand.counted_on[machine.id] = waiting.rank
                    self._fill(supply, into, waiting)
                    supply.headroom_soon.take(machine.shape)
                    self._shares.held[machine.user or ""] += machine.shape.type.cpus
                    del draining[index]
                    return True
        return False

    def _use_overdue(self, waiting: Waiting) -> bool:
        for index, (supply, machine) in enumerate(self._overdue):
            if self._count_on(supply, machine, waiting):
                del self._overdue[index]
                return True
        return False

    def _give_up(self, waiting: Waiting) -> None:
        helped = {supply for supply in self._supplies if (waiting, supply) in self._helped}
        refusals.explain(self._cluster, self._supplies, self._models_for(waiting), waiting, helped, self._now)

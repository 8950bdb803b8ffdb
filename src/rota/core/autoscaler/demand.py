"""Which machines the waiting work needs, found by packing it with placement's own checks.

The work first fills the room that is on its way. Then users get one machine at a time, whoever holds least first:
one of their own that is draining, else a new one, else the room of one that is leaving or can be made to leave.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from rota.core.autoscaler import machines, packing, retirement, waiting_work
from rota.core.autoscaler.cloud import refusals
from rota.core.autoscaler.cloud.rebalancing import Shares
from rota.core.autoscaler.pool_supply import Supply, shape_of
from rota.core.autoscaler.waiting_work import Rank, Waiting
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.clouds import Condor
from rota.model.cluster.pools import COMING, Machine, Stage

_ARRIVES_IN_S, _BOOTS_IN_S = 10, 60


@dataclass
class Demand:
    counted_on: dict[int, Rank] = field(default_factory=dict)  # machines, and the most pressing work for each
    giving_way: dict[int, bool] = field(default_factory=dict)  # and whether their tasks may be requeued
    short: set[str] = field(default_factory=set)  # pools that could run work which had no room


def meet(cluster: Cluster, supplies: list[Supply], now: Now) -> Demand:
    """Plans the new machines. What becomes of the others is left to the caller."""
    demand, by_source, copies = Demand(), defaultdict[str | Condor, list[Supply]](list), dict[str, LiveUser]()
    for supply in sorted(supplies, key=lambda supply: -supply.spec.priority):
        supply.pool.verdicts = {}
        if not supply.pool.record.removed:
            by_source[supply.spec.demand or supply.spec.queue].append(supply)
    for source, chosen in by_source.items():
        if isinstance(source, Condor):
            waiting, cluster.to_hold[source] = (
                waiting_work.of_queue_demand(cluster, cluster.queue_demands[source]),
                [],
            )
        else:
            arrives_in_s = _BOOTS_IN_S if all(supply.spec.cloud for supply in chosen) else _ARRIVES_IN_S
            waiting = waiting_work.of_queue(cluster, cluster.queues[source], copies, arrives_in_s, now)
        refusals.count_strikes(cluster, chosen, waiting, demand.giving_way, now)
        if waiting := [each for each in waiting if each.wanted()]:
            _Division(cluster, chosen, waiting, demand, now).run()
    return demand


class _Division:
    def __init__(
        self, cluster: Cluster, supplies: list[Supply], waiting: list[Waiting], demand: Demand, now: Now
    ) -> None:
        self._cluster, self._supplies, self._demand, self._now = cluster, supplies, demand, now
        self._waiting = defaultdict[str | None, list[Waiting]](list)  # by owner, and under None everyone's
        for each in sorted(waiting, key=_turn):
            self._waiting[each.sort[0]].append(each)
            self._waiting[None].append(each)
        self._models: dict[Waiting, list[tuple[Supply, LiveNode]]] = {}
        self._helped: set[tuple[Waiting, Supply]] = set()
        self._draining = defaultdict[str | None, list[tuple[Supply, Machine]]](list)  # a cloud's, by owner
        self._stuck: list[tuple[Supply, Machine]] = []
        self._count_on_known()
        self._late = {supply for supply, _ in self._stuck}
        self._shares = Shares(cluster, supplies, demand.counted_on, now)

    def run(self) -> None:
        turns = {
            owner: [(_turn(each), each) for each in waiting]
            for owner, waiting in self._waiting.items()
            if owner
        }
        line = [place for owner, own in turns.items() if (place := self._place_in_line(own))]
        heapq.heapify(line)
        while line:
            own = turns[heapq.heappop(line)[-1]]
            waiting = heapq.heappop(own)[1]
            if waiting.wanted() and self._serve(waiting):
                heapq.heappush(own, (_turn(waiting), waiting))
            elif waiting.wanted():
                self._give_up(waiting)
            if place := self._place_in_line(own):
                heapq.heappush(line, place)
        self._demand.giving_way |= self._shares.giving_way

    def _place_in_line(
        self, own: list[tuple[tuple[Rank, int], Waiting]]
    ) -> tuple[bool, float, float, str] | None:
        while own and not own[0][1].wanted():
            heapq.heappop(own)
        if not own:
            return None
        job = own[0][1].job
        usage = job.user.usage(self._now.wall, self._cluster.tuning.half_life_s) / job.user.record.weight
        return not job.record.policy.urgent, self._shares.claim(job), usage, job.record.owner

    def _count_on_known(self) -> None:
        known, wall = [], self._now.wall
        for supply in self._supplies:
            for machine in supply.pool.machines.values():
                if not self._may_get_work(supply, machine):
                    continue
                if machine.stage is Stage.DRAINING and machine.shape:
                    self._draining[supply.model_of(machine).record.grant.owner].append((supply, machine))
                elif (
                    machine.stage in COMING
                    and not machine.shape
                    and wall - machine.created_at > supply.spec.join_timeout_s
                ):
                    # It holds its place in its engine's queue, but no longer keeps other pools from helping.
                    self._stuck.append((supply, machine))
                else:
                    known.append((supply, machine))
        order = {stage: -index for index, stage in enumerate(Stage)}
        for supply, machine in sorted(known, key=lambda pair: order[pair[1].stage]):
            self._count_on(supply, machine)

    def _may_get_work(self, supply: Supply, machine: Machine) -> bool:
        """Placement has already filled the nodes that it can see. HTCondor may not have got round to it."""
        if machine.stage is Stage.UP and not supply.spec.demand:
            if not (node := machines.node_of(self._cluster, machine)):
                return False
            is_looking = node.connected and node.looking  # for a directory, whose work it gets once it knows
            may_return = not node.connected and machine.shape
            if not (is_looking or may_return):
                return False
        elif (
            machine.stage is Stage.STOPPING
            or (supply.spec.demand and machine.stage is Stage.DRAINING)
            or supply.pool.watches[machine.id].absent_since is not None
        ):
            return False
        return machine.id not in self._demand.giving_way and not retirement.is_worn(machine, self._now.wall)

    def _count_on(self, supply: Supply, machine: Machine, first: Waiting | None = None) -> bool:
        node = packing.as_node(self._cluster, supply, machine)
        if rank := self._fill(supply, node, first):
            self._demand.counted_on[machine.id] = rank
        return bool(rank)

    def _fill(self, supply: Supply, node: packing.Bin, first: Waiting | None) -> Rank | None:
        """Gives the rank of the most pressing work that it got."""
        packed = packing.fill(node, first, self._waiting[node.model.record.grant.owner], self._now.wall)
        self._helped.update((waiting, supply) for _, waiting in packed)
        return min((rank for rank, _ in packed), default=None)

    def _models_for(self, waiting: Waiting) -> list[tuple[Supply, LiveNode]]:
        """By the pools' priority, and then by price."""
        if waiting not in self._models:
            found = [
                (supply, model)
                for supply in self._supplies
                for model in supply.models(waiting.job, waiting.sort)
            ]
            found.sort(key=lambda pair: (pair[0] in self._late, -pair[0].spec.priority, _price(pair[1])))
            self._models[waiting] = [] if refusals.flaw(waiting) else found
        return self._models[waiting]

    def _serve(self, waiting: Waiting) -> bool:
        """Find it one more machine."""
        if self._take_back(waiting):
            return True
        owner, time_s, full = waiting.sort[0], waiting.request.time_s or 0, []
        for supply, model in self._models_for(waiting):
            if supply in self._late and self._use_stuck(waiting):
                return True
            self._demand.short.add(supply.spec.name)
            shape = shape_of(model)
            if refusals.is_struck_out(supply, waiting) or supply.obstacle(shape, owner, time_s):
                continue
            if not supply.room.lacks(shape):
                machine = supply.start(shape, owner, time_s)
                supply.pool.watches[machine.id].booted_for = waiting.sort
                self._demand.counted_on[machine.id] = waiting.rank
                return self._give(supply, model, waiting)
            full += [(supply, model, shape)] if shape else []
        chosen = next((each for each in full if not each[0].room_soon.lacks(each[2])), None)
        chosen = chosen or next(
            (each for each in full if self._shares.make_room(each[0], each[2], waiting)), None
        )
        if not chosen:
            return False
        supply, model, shape = chosen
        self._shares.drop_spare(supply)
        supply.promise(shape, owner, time_s)
        if (waiting, supply) not in self._helped:
            supply.pool.verdicts[waiting.sort] = (
                "making_room",
                "is waiting for a machine to leave, to make room",
            )
        return self._give(supply, model, waiting)

    def _give(self, supply: Supply, model: LiveNode, waiting: Waiting) -> bool:
        self._shares.held[waiting.sort[0]] += model.record.cpus if supply.spec.cloud else 0
        return bool(self._fill(supply, packing.Bin(model, Tally()), waiting))

    def _take_back(self, waiting: Waiting) -> bool:
        for draining in (self._draining[waiting.sort[0]], self._draining[None]):
            for index, (supply, machine) in enumerate(draining):
                if supply.room_soon.lacks(machine.shape):
                    continue
                node, rank = packing.as_node(self._cluster, supply, machine), waiting.rank
                if packing.suits(node.model, waiting.job, self._now.wall):  # once its tasks have ended
                    self._fill(supply, node, waiting)
                    self._demand.counted_on[machine.id] = rank
                    supply.room_soon.take(machine.shape)
                    self._shares.held[machine.user or ""] += machine.shape.type.cpus if machine.shape else 0
                    del draining[index]
                    return True
        return False

    def _use_stuck(self, waiting: Waiting) -> bool:
        for index, (supply, machine) in enumerate(self._stuck):
            if self._count_on(supply, machine, waiting):
                del self._stuck[index]
                return True
        return False

    def _give_up(self, waiting: Waiting) -> None:
        helped = {supply for supply in self._supplies if (waiting, supply) in self._helped}
        refusals.explain(self._cluster, self._supplies, self._models_for(waiting), waiting, helped, self._now)


def _turn(waiting: Waiting) -> tuple[Rank, int]:
    return waiting.rank, waiting.job.record.id


def _price(model: LiveNode) -> float:
    shape = shape_of(model)
    return shape.price if shape else 0

"""Choosing which of a full cloud's machines give way to work that waits.

Those that nobody needs go first, whoever has them. Then one goes only if, with it, its user holds more for their
weight than the waiting user would with theirs, counting half of each. Every such move makes the shares more even,
so none is ever undone. Urgent work passes that test against all other work, and a user's priorities among their own.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator

from rota.core.autoscaler import machines, waiting_work
from rota.core.autoscaler.cloud import instance_types
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Rank, Waiting
from rota.core.jobs import admission
from rota.core.scheduler import runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.cluster.clouds import Shape
from rota.model.cluster.pools import COMING, Machine, Stage

_SETTLED_S = 30  # a machine that has been idle for less is still in use, as between two maps
_NO_WORK = True, 1 << 60


class Shares:
    """The CPUs that each user holds of some clouds, without machines that are leaving or that nobody needs."""

    def __init__(
        self, cluster: Cluster, supplies: list[Supply], counted_on: dict[int, Rank], now: Now
    ) -> None:
        self._cluster, self._counted_on, self._wall = cluster, counted_on, now.wall
        self.held = defaultdict[str, int](int)
        self.giving_way: dict[int, bool] = {}  # machines, and whether their tasks may be requeued
        self._spare: dict[Supply, list[Machine]] = {}
        self._in_use: dict[Supply, defaultdict[str, list[Machine]]] = {}
        self._sorted: set[tuple[Supply, str]] = set()
        self._richest: dict[Supply, list[str]] = {}
        self._lowest: dict[tuple[Supply, str], Rank] = {}
        self._in_vain: set[object] = set()
        for supply in (supply for supply in supplies if supply.spec.cloud):
            spare, in_use = self._spare[supply], self._in_use[supply] = [], defaultdict(list)
            for machine in supply.pool.machines.values():
                if machine.stage in (Stage.DRAINING, Stage.STOPPING) or machine.on_trial:
                    continue
                if machine.id in counted_on or self._is_in_use(supply, machine):
                    in_use[machine.user or ""].append(machine)
                    self.held[machine.user or ""] += _cpus(machine)
                else:
                    spare.append(machine)
            spare.sort(key=lambda machine: machine.stage in COMING)
        # Without it, any weight would count for nothing while its user holds nothing.
        self._unit = min(
            (kind.cpus for supply in self._spare for kind in instance_types.types(supply.pool.record)),
            default=1,
        )
        self._unneeded = {machine.id for spare in self._spare.values() for machine in spare}

    def claim(self, job: LiveJob) -> float:
        """The lower, the sooner the job's owner gets another machine. It is the same whatever they need."""
        return (
            0
            if self._is_overdue(job)
            else self._claim(job.record.owner, self.held[job.record.owner], self._unit)
        )

    def drop_spare(self, supply: Supply) -> None:
        """One that nobody needs makes room sooner than one that drains."""
        if self._spare[supply] and supply.promised >= supply.going:
            machine = self._spare[supply].pop()
            self.giving_way[machine.id], supply.going = True, supply.going + 1
            supply.room_soon.take(machine.shape, -1)

    def make_room(self, supply: Supply, shape: Shape, waiting: Waiting) -> bool:
        """No machine gives way unless enough do."""
        owner, size = waiting.sort[0], (shape.type.cpus, shape.type.memory_bytes, shape.disk_bytes)
        if (key := (supply, size, owner, waiting.rank)) in self._in_vain:
            return False
        room, chosen, given = copy.copy(supply.room_soon), dict[int, Machine](), Counter[str]()
        while cap := room.lacks(shape):
            offered = self._offered(supply, shape, waiting, given)
            useful = (m for m in offered if m.id not in chosen and (cap != "max_disk" or _disk_bytes(m)))
            if not (machine := next(useful, None)):
                self._in_vain.add(key)
                return False
            chosen[machine.id] = machine
            room.take(machine.shape, -1)
            given[machine.user or ""] += 0 if machine.id in self._unneeded else _cpus(machine)
        for machine in chosen.values():
            self.giving_way[machine.id], supply.going = not self._is_overdue(waiting.job), supply.going + 1
            listed = (
                self._spare[supply]
                if machine.id in self._unneeded
                else self._in_use[supply][machine.user or ""]
            )
            del listed[next(index for index in reversed(range(len(listed))) if listed[index] is machine)]
        for user, cpus in given.items():
            self.held[user] -= cpus
        supply.room_soon, self._richest = room, {}
        return True

    def _offered(
        self, supply: Supply, shape: Shape, waiting: Waiting, given: Counter[str]
    ) -> Iterator[Machine]:
        """In the order in which they should go."""
        yield from reversed(self._spare[supply])
        job, owner, rank = waiting.job, waiting.sort[0], waiting.rank
        for machine in (
            reversed(self._in_order(supply, owner)) if rank < self._least_pressing(supply, owner) else ()
        ):
            if rank < self._rank(supply, machine) and not self._would_serve(supply, machine, job):
                yield machine
        in_line, overdue, is_urgent = self.claim(job), self._is_overdue(job), not rank[0]
        claim = 0 if overdue else self._claim(owner, self.held[owner], shape.type.cpus)
        for user in self._richest_first(supply):
            if not is_urgent and self._claim(user, self.held[user], -self._unit) <= claim:
                return
            for machine in reversed(self._in_order(supply, user)) if user != owner else ():
                rest = self.held[user] - given[user] - _cpus(machine)
                if overdue:  # with more users than machines, they take turns of that length
                    yields = self._wall - machine.created_at > self._cluster.tuning.overdue_after_s
                else:  # and its user must not be the next in line for the room
                    yields = (
                        self._claim(user, rest, _cpus(machine)) > claim
                        and self._claim(user, rest, self._unit) > in_line
                    )
                if (yields or is_urgent) and rank[0] != self._rank(supply, machine)[0]:
                    yields = is_urgent
                if yields and not self._would_serve(supply, machine, job):
                    yield machine

    def _richest_first(self, supply: Supply) -> list[str]:
        if supply not in self._richest:
            users = (user for user, listed in self._in_use[supply].items() if listed)
            self._richest[supply] = sorted(
                users, key=lambda user: -self._claim(user, self.held[user], -self._unit)
            )
        return self._richest[supply]

    def _least_pressing(self, supply: Supply, user: str) -> Rank:
        if (key := (supply, user)) not in self._lowest:
            ranks = (self._rank(supply, machine) for machine in self._in_use[supply][user])
            self._lowest[key] = max(ranks, default=(False, -_NO_WORK[1]))
        return self._lowest[key]

    def _claim(self, user: str, held: int, cpus: int) -> float:
        known = self._cluster.users.get(user)
        return round((held + cpus / 2) / (known.record.weight if known else 1), 9)

    def _in_order(self, supply: Supply, user: str) -> list[Machine]:
        """The first to go stand last: those still starting, then idle ones, then those that should be free soonest."""
        listed = self._in_use[supply][user]
        if (supply, user) not in self._sorted:
            self._sorted.add((supply, user))
            listed.sort(key=lambda m: (m.stage in COMING, -self._free_at(supply, m), m.id))
        return listed

    def _would_serve(self, supply: Supply, machine: Machine, job: LiveJob) -> bool:
        """If so, the job gets its turn there without a new boot."""
        model, record = supply.model_of(machine), job.record
        return admission.could_run(model.record, record.id, record.owner, record.policy)

    def _is_in_use(self, supply: Supply, machine: Machine) -> bool:
        if machine.stage in COMING:
            return False
        return (
            machines.is_busy(self._cluster, machine)
            or machines.idle_s(self._cluster, machine, self._wall) < _SETTLED_S
        )

    def _is_overdue(self, job: LiveJob) -> bool:
        waited_s = self._wall - (job.record.ready_at or self._wall)
        return (
            waited_s > self._cluster.tuning.overdue_after_s
            and not job.user.held
            and not self.held[job.record.owner]
        )

    def _rank(self, supply: Supply, machine: Machine) -> Rank:
        """That of its most pressing work."""
        ranks = [self._counted_on.get(machine.id, _NO_WORK)]
        if node := machines.node_of(self._cluster, machine):
            ranks += (waiting_work.rank_of(slot.job) for slot in node.slots.values() if slot.batches)
        elif (load := supply.pool.watches[machine.id].load) and load.tasks:
            ranks.append((not load.urgent, -_NO_WORK[1]))  # their priorities are not known
        return min(ranks)

    def _free_at(self, supply: Supply, machine: Machine) -> float:
        """In HTCondor there is no forecast, and the number of its jobs stands in."""
        if node := machines.node_of(self._cluster, machine):
            return max(
                (
                    runtime_estimates.end_of(slot, self._wall)[0]
                    for slot in node.slots.values()
                    if slot.batches
                ),
                default=0,
            )
        load = supply.pool.watches[machine.id].load
        return load.tasks if load else 0


def _cpus(machine: Machine) -> int:
    return machine.shape.type.cpus if machine.shape else 0


def _disk_bytes(machine: Machine) -> int:
    return machine.shape.disk_bytes if machine.shape else 0

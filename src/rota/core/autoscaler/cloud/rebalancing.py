"""Choosing which of a full cloud's machines give way to work that waits.

Those that nobody needs go first, whoever has them. Then one goes only if its user's *claim* on it is weaker than the
waiting user's claim on a new one. A claim is the CPUs that a user holds without the machine, plus half of its own,
for their weight; the lower, the stronger. Every such move makes the shares more even, so none is ever undone.

Urgent work passes that test against all other work, and a user's priorities among their own.
`core/scheduler/fair_share.py` says why this differs from the order within a queue.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator

from rota.core.autoscaler import machines
from rota.core.autoscaler.cloud import instance_types
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Waiting
from rota.core.fit import feasibility
from rota.core.scheduler import fair_share, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.core.state.queued.scheduling_classes import Rank
from rota.model.cluster.clouds import Shape
from rota.model.cluster.pools import COMING, Machine, Stage

_SETTLED_S = 30  # a machine that has been idle for less is still in use, as between two maps
_BEYOND_ANY_PRIORITY = 1 << 60
_NO_WORK = Rank(is_ordinary=True, minus_priority=_BEYOND_ANY_PRIORITY)
_MOST_PRESSING = Rank(is_ordinary=False, minus_priority=-_BEYOND_ANY_PRIORITY)


class Shares:
    """The CPUs that each user holds of some clouds, without machines that are leaving or that nobody needs."""

    def __init__(
        self, cluster: Cluster, supplies: list[Supply], counted_on: dict[int, Rank], now: Now
    ) -> None:
        self.held = defaultdict[str, int](int)
        self.giving_way: dict[int, bool] = {}  # machines, and whether their tasks may be requeued
        self._cluster = cluster
        self._counted_on = counted_on
        self._wall = now.wall
        # In both, the first to go stand last.
        self._spare: dict[Supply, list[Machine]] = {}
        self._in_use: dict[Supply, defaultdict[str, list[Machine]]] = {}
        clouds = [supply for supply in supplies if supply.spec.cloud]
        for supply in clouds:
            self._sort_out(supply)
        self._unneeded = {machine.id for spare in self._spare.values() for machine in spare}
        # The CPUs of the smallest machine. Without it, any weight would count for nothing while its user holds nothing.
        kinds = (kind for supply in clouds for kind in instance_types.types(supply.pool.record))
        self._unit = min((kind.cpus for kind in kinds), default=1)
        # What has been worked out already.
        self._sorted: set[tuple[Supply, str]] = set()
        self._richest: dict[Supply, list[str]] = {}
        self._lowest: dict[tuple[Supply, str], Rank] = {}
        self._in_vain: set[object] = set()

    def claim(self, job: LiveJob) -> float:
        """The lower, the sooner the job's owner gets another machine. It is the same whatever they need."""
        owner = job.record.owner
        return 0 if self._is_overdue(job) else self._claim(owner, self.held[owner], self._unit)

    def drop_spare(self, supply: Supply) -> None:
        """One that nobody needs is gone sooner than one that drains."""
        if self._spare[supply] and supply.promised >= supply.going:
            machine = self._spare[supply].pop()
            self.giving_way[machine.id] = True
            supply.going += 1
            supply.headroom_soon.give_back(machine.shape)

    def make_way(self, supply: Supply, shape: Shape, waiting: Waiting) -> bool:
        """For one machine of this shape. No machine gives way unless enough do."""
        size = shape.type.cpus, shape.type.memory_bytes, shape.disk_bytes
        question = supply, size, waiting.owner, waiting.rank
        if question in self._in_vain:
            return False
        headroom = copy.copy(supply.headroom_soon)
        chosen: dict[int, Machine] = {}
        given = Counter[str]()  # CPUs, by user
        while cap := headroom.lacks(shape):
            offered = (each for each in self._offered(supply, shape, waiting, given) if each.id not in chosen)
            machine = next((each for each in offered if cap != "max_disk" or _disk_bytes(each)), None)
            if not machine:
                self._in_vain.add(question)
                return False
            chosen[machine.id] = machine
            headroom.give_back(machine.shape)
            if machine.id not in self._unneeded:
                given[_user(machine)] += _cpus(machine)

        for machine in chosen.values():
            self.giving_way[machine.id] = not self._is_overdue(waiting.job)
            supply.going += 1
            is_spare = machine.id in self._unneeded
            _remove(self._spare[supply] if is_spare else self._in_use[supply][_user(machine)], machine)
        for user, cpus in given.items():
            self.held[user] -= cpus
        supply.headroom_soon = headroom
        self._richest = {}
        return True

    def _sort_out(self, supply: Supply) -> None:
        spare = self._spare[supply] = []
        in_use = self._in_use[supply] = defaultdict(list)
        for machine in supply.pool.machines.values():
            if machine.stage in (Stage.DRAINING, Stage.STOPPING) or machine.on_trial:
                continue
            if machine.id in self._counted_on or self._is_in_use(machine):
                in_use[_user(machine)].append(machine)
                self.held[_user(machine)] += _cpus(machine)
            else:
                spare.append(machine)
        spare.sort(key=lambda machine: machine.stage in COMING)

    def _offered(
        self, supply: Supply, shape: Shape, waiting: Waiting, given: Counter[str]
    ) -> Iterator[Machine]:
        """In the order in which they should go."""
        yield from reversed(self._spare[supply])
        for in_use in (self._of_own(supply, waiting), self._of_others(supply, shape, waiting, given)):
            for machine in in_use:
                # On one that it can use, the job gets its turn without a new boot.
                if not feasibility.could_run(supply.model_of(machine).record, waiting.job):
                    yield machine

    def _of_own(self, supply: Supply, waiting: Waiting) -> Iterator[Machine]:
        """Those whose work is less pressing."""
        rank = waiting.rank
        if rank < self._least_pressing(supply, waiting.owner):
            for machine in reversed(self._in_order(supply, waiting.owner)):
                if rank < self._rank(supply, machine):
                    yield machine

    def _of_others(
        self, supply: Supply, shape: Shape, waiting: Waiting, given: Counter[str]
    ) -> Iterator[Machine]:
        owner = waiting.owner
        is_urgent = not waiting.rank.is_ordinary
        is_overdue = self._is_overdue(waiting.job)
        place_in_line = self.claim(waiting.job)
        claim = 0 if is_overdue else self._claim(owner, self.held[owner], shape.type.cpus)
        for user in self._richest_first(supply):
            if not is_urgent and self._weakest_claim(user) <= claim:
                return
            if user == owner:
                continue
            for machine in reversed(self._in_order(supply, user)):
                if is_overdue:  # with more users than machines, they take turns of that length
                    is_due = self._wall - machine.created_at > self._cluster.tuning.overdue_after_s
                else:
                    rest = self.held[user] - given[user] - _cpus(machine)
                    would_win_it_back = self._claim(user, rest, self._unit) <= place_in_line
                    is_due = self._claim(user, rest, _cpus(machine)) > claim and not would_win_it_back
                if is_urgent:
                    gives_way = is_due or self._rank(supply, machine).is_ordinary
                else:
                    gives_way = is_due and self._rank(supply, machine).is_ordinary
                if gives_way:
                    yield machine

    def _claim(self, user: str, held: int, cpus: int) -> float:
        """On a machine of so many CPUs, for a user who holds so many besides."""
        known = self._cluster.users.get(user)
        weight = known.record.weight if known else 1
        return round((held + cpus / 2) / weight, 9)

    def _weakest_claim(self, user: str) -> float:
        """On any of the machines that they have."""
        return self._claim(user, self.held[user] - self._unit, self._unit)

    def _richest_first(self, supply: Supply) -> list[str]:
        if supply not in self._richest:
            users = (user for user, listed in self._in_use[supply].items() if listed)
            self._richest[supply] = sorted(users, key=self._weakest_claim, reverse=True)
        return self._richest[supply]

    def _least_pressing(self, supply: Supply, user: str) -> Rank:
        if (supply, user) not in self._lowest:
            ranks = (self._rank(supply, machine) for machine in self._in_use[supply][user])
            self._lowest[supply, user] = max(ranks, default=_MOST_PRESSING)
        return self._lowest[supply, user]

    def _in_order(self, supply: Supply, user: str) -> list[Machine]:
        """The first to go stand last: those still starting, then idle ones, then those that should be free soonest."""
        listed = self._in_use[supply][user]
        if (supply, user) not in self._sorted:
            self._sorted.add((supply, user))
            listed.sort(key=lambda each: (each.stage in COMING, -self._free_at(supply, each), each.id))
        return listed

    def _is_in_use(self, machine: Machine) -> bool:
        if machine.stage in COMING:
            return False
        cluster = self._cluster
        return (
            machines.is_busy(cluster, machine) or machines.idle_s(cluster, machine, self._wall) < _SETTLED_S
        )

    def _is_overdue(self, job: LiveJob) -> bool:
        """Only for one who holds nothing at all, since a machine is dear to move."""
        has_waited = fair_share.has_waited(job, self._wall, self._cluster.tuning.overdue_after_s)
        return has_waited and not job.user.held and not self.held[job.record.owner]

    def _rank(self, supply: Supply, machine: Machine) -> Rank:
        """That of its most pressing work."""
        ranks = [self._counted_on.get(machine.id, _NO_WORK)]
        if node := machines.node_of(self._cluster, machine):
            ranks += (Rank.of(slot.job.record.policy) for slot in node.slots.values() if slot.batches)
        elif (load := supply.pool.watches[machine.id].load) and load.tasks:
            ranks.append(Rank(not load.urgent, -_BEYOND_ANY_PRIORITY))  # their priorities are not known
        return min(ranks)

    def _free_at(self, supply: Supply, machine: Machine) -> float:
        """In HTCondor there is no forecast, and the number of its jobs stands in."""
        if node := machines.node_of(self._cluster, machine):
            busy = (slot for slot in node.slots.values() if slot.batches)
            return max((runtime_estimates.end_of(slot, self._wall) for slot in busy), default=0)
        load = supply.pool.watches[machine.id].load
        return load.tasks if load else 0


def _remove(listed: list[Machine], machine: Machine) -> None:
    """It is near the end, and the list may be long."""
    for index in reversed(range(len(listed))):
        if listed[index] is machine:
            del listed[index]
            return


def _user(machine: Machine) -> str:
    return machine.user or ""


def _cpus(machine: Machine) -> int:
    return machine.shape.type.cpus if machine.shape else 0


def _disk_bytes(machine: Machine) -> int:
    return machine.shape.disk_bytes if machine.shape else 0

"""Those that a slot counts against: its owner, its project, and everyone together."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.nodes import WHOLE, Allocation
from rota.model.cluster.projects import Project
from rota.model.cluster.users import User

_LN_2 = math.log(2)


@dataclass(slots=True, eq=False)
class Holder:
    held: dict[str, Tally] = field(default_factory=dict, kw_only=True)  # by queue, where it has slots

    def held_in(self, queue: str) -> Tally:
        return self.held.get(queue, NOTHING)

    def add_slots(self, queue: str, job: int, allocation: Allocation, count: int) -> None:
        if queue not in self.held:
            self.held[queue] = Tally()
        held = self.held[queue]
        held.add(job, allocation, count)
        if not held.jobs:
            del self.held[queue]

    def _decayed(self, record: User | Project, wall: float, half_life_s: float) -> float:
        """CPU seconds: what is left of those on record, and what its slots have added since."""
        left = 2 ** (-max(wall - record.usage_at, 0) / half_life_s)
        cost = 0
        for tally in self.held.values():
            cost += tally.cost
        added = cost / WHOLE * (1 - left) * half_life_s / _LN_2
        return float(record.usage * left + added)


@dataclass(slots=True, eq=False)
class LiveUser(Holder):
    record: User

    def usage(self, wall: float, half_life_s: float) -> float:
        return self._decayed(self.record, wall, half_life_s)


@dataclass(slots=True, eq=False)
class LiveProject(Holder):
    record: Project

    def usage(self, wall: float, half_life_s: float) -> float:
        return self._decayed(self.record, wall, half_life_s)


class Scope(NamedTuple):
    """What a limit is on."""

    holder: Holder
    queue: str | None = None  # None is all queues together

"""A user, with what they hold and what they have used."""

import math
from dataclasses import dataclass, field

from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.nodes import WHOLE, Allocation
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import NO_LIMITS, User

_LN_2 = math.log(2)


@dataclass(slots=True, eq=False)
class LiveUser:
    record: User
    held: dict[str, Tally] = field(default_factory=dict)  # by queue, where they have slots

    def held_in(self, queue: str) -> Tally:
        return self.held.get(queue, NOTHING)

    def add_slots(self, queue: str, job: int, allocation: Allocation, count: int) -> None:
        if queue not in self.held:
            self.held[queue] = Tally()
        held = self.held[queue]
        held.add(job, allocation, count)
        if not held.jobs:
            del self.held[queue]

    def copy(self) -> "LiveUser":
        return LiveUser(self.record, {queue: tally.copy() for queue, tally in self.held.items()})

    def is_limited(self, queue: Queue) -> bool:
        """Whether any limit applies to them there."""
        record = self.record
        return record.limits != NO_LIMITS or queue.limits != NO_LIMITS or queue.name in record.in_queues

    def usage(self, wall: float, half_life_s: float) -> float:
        cost = 0
        for tally in self.held.values():
            cost += tally.cost
        return decayed(self.record.usage, wall - self.record.usage_at, cost, half_life_s)


def decayed(usage: float, since_s: float, cost: int, half_life_s: float) -> float:
    """CPU seconds: what is left of those on record, and what slots of this cost have added since."""
    left = 2 ** (-max(since_s, 0) / half_life_s)
    added = cost / WHOLE * (1 - left) * half_life_s / _LN_2
    return float(usage * left + added)

"""A user, with what they hold."""

import math
from dataclasses import dataclass, field

from rota.core.state.totals import Tally
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.users import User


@dataclass(slots=True, eq=False)
class LiveUser:
    record: User
    held: dict[str, Tally] = field(default_factory=dict)  # by queue, where they have slots

    def usage(self, wall: float, half_life_s: float) -> float:
        """Decayed CPU seconds, running work included."""
        left = 2 ** (-max(wall - self.record.usage_at, 0) / half_life_s)
        cpus = sum(tally.cost for tally in self.held.values()) / WHOLE
        return float(self.record.usage * left + cpus * (1 - left) * half_life_s / math.log(2))

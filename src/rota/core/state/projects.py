"""A project, with what its jobs hold and what they have used."""

from dataclasses import dataclass, field

from rota.core.state.totals import Tally
from rota.core.state.users import decayed
from rota.model.cluster.projects import Project


@dataclass(slots=True, eq=False)
class LiveProject:
    record: Project
    held: Tally = field(default_factory=Tally)

    def usage(self, wall: float, half_life_s: float) -> float:
        return decayed(self.record.usage, wall - self.record.usage_at, self.held.cost, half_life_s)

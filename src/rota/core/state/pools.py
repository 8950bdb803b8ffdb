"""A pool, with its machines and what is known of them."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.live import LiveNode, Sort
from rota.model.cluster.demand import Load
from rota.model.cluster.pools import Machine, Pool, PoolSpec


class Strikes(NamedTuple):
    """Machines in a row that were booted for some jobs, and never ran them."""

    times: int
    at: float
    why: str


@dataclass(slots=True)
class Watch:
    """What is known of a machine, and may be lost in a restart."""

    needed_at: float | None = None  # when it was last counted on
    seen_at: float = 0  # when its engine last listed it as not ended
    missing_since: float | None = None  # from its engine's listings
    booted_for: Sort | None = None
    load: Load | None = None  # in HTCondor, at the last look that showed it
    absent_since: float | None = None  # from HTCondor


@dataclass(slots=True, eq=False)
class LivePool:
    record: Pool
    machines: dict[int, Machine] = field(default_factory=dict)  # all but the gone, oldest first
    watches: defaultdict[int, Watch] = field(default_factory=lambda: defaultdict(Watch))
    trouble: str | None = None  # why its engine cannot be listed, or its hosts reached, just now
    barred: str | None = None  # why it may start no machine: its credential cannot be renewed
    revised_for: PoolSpec | None = None  # the settings that its machines have been checked against
    # The machines that it could start for each.
    models: dict[Sort, list[LiveNode]] = field(default_factory=dict)
    denied: str | None = None  # what HTCondor said when it last would not drain or hold
    strays: set[str] | None = None  # listed, with no record; None until the next listing
    blind: str | None = None  # why HTCondor's queue cannot be read
    strikes: dict[Sort, Strikes] = field(default_factory=dict)
    # Why the last pass booted them nothing.
    verdicts: dict[Sort, tuple[str, str]] = field(default_factory=dict)

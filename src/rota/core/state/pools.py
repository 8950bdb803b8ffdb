"""A pool with its machines, and what the autoscaler knows of them besides their records."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.live import LiveNode
from rota.core.state.queued.scheduling_classes import WorkKey
from rota.model.cluster.demand import Load
from rota.model.cluster.pools import Machine, Pool, PoolSpec, Setback


class Verdict(NamedTuple):
    """What a pool is doing, or why it does nothing."""

    state: str  # one word
    message: str  # to follow the pool's name


class Strikes(NamedTuple):
    """Machines in a row that were booted for some jobs, and never ran them."""

    times: int
    at: float
    why: str


class Full(NamedTuple):
    """The site's last refusal of one more machine."""

    message: str
    at: float
    held: int  # how many machines it allowed
    tries: int = 0  # in vain, since there have been fewer


@dataclass(slots=True)
class Watch:
    """What is known of a machine, and may be lost in a restart."""

    needed_at: float | None = None  # when it was last counted on
    seen_at: float = 0  # when its engine last listed it as not ended
    missing_since: float | None = None  # from its engine's listings
    is_cancelled: bool = False  # its batch system has agreed to end it
    booted_for: WorkKey | None = None
    load: Load | None = None  # in HTCondor, at the last look that showed it
    absent_since: float | None = None  # from HTCondor


@dataclass(slots=True, eq=False)
class LivePool:
    record: Pool
    machines: dict[int, Machine] = field(default_factory=dict)  # all but the gone, oldest first
    watches: defaultdict[int, Watch] = field(default_factory=lambda: defaultdict(Watch))
    revised_for: PoolSpec | None = None  # the settings that its machines have been checked against
    strays: set[str] | None = None  # listed, with no record; None until the next listing
    hosts: int | None = None  # on which a standing pool has started an agent; None until it has tried them

    # What is wrong with it just now.
    trouble: str | None = None  # why its engine cannot be listed, or its hosts reached
    barred: str | None = None  # why it may start no machine: its credential cannot be renewed
    full: Full | None = None
    denied: str | None = None  # what HTCondor said when it last would not drain or hold
    blind: str | None = None  # why HTCondor's queue cannot be read

    # For each kind of waiting work.
    models: dict[WorkKey, list[LiveNode]] = field(default_factory=dict)  # the machines that it could start
    strikes: dict[WorkKey, Strikes] = field(default_factory=dict)
    verdicts: dict[WorkKey, Verdict] = field(default_factory=dict)  # why the last pass booted none

    def together_with(self, machine: Machine) -> list[Machine]:
        """The machines of its allocation, or itself alone, as they are now."""
        keys = range(machine.listed_as, machine.listed_as + machine.allocation_size)
        return [self.machines[key] for key in keys if key in self.machines]

    def engine_jobs(self) -> list[list[Machine]]:
        """Its machines as they are started and given back: each allocation's together, and the others alone."""
        found: dict[int, list[Machine]] = {}
        for machine in self.machines.values():
            found.setdefault(machine.listed_as, []).append(machine)
        return list(found.values())

    def is_given_back(self, machine: Machine) -> bool:
        """A batch system is listed too seldom to wait until it shows that."""
        return machine.listed_as in self.watches and self.watches[machine.listed_as].is_cancelled

    def setback(self, size: int) -> Setback | None:
        return next((each for each in self.record.setbacks if each.size == size), None)


class Account(NamedTuple):
    """What money that was spent on machines is summed by."""

    month: float
    pool: str
    user: str

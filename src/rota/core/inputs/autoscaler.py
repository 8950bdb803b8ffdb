"""Inputs about pools and their machines: what admins ask, and what the drivers have seen of each engine."""

from collections.abc import Mapping

from rota.core.inputs import Input
from rota.model.cluster.clouds import Ban, Blame, Condor, InstanceType
from rota.model.cluster.demand import Load, Need
from rota.model.cluster.pools import Machine, PoolSpec, Sighting


class Scale(Input[None]):
    """Decide which machines there should be."""


class GiveBackMachines(Input[None]):
    """For a server that is going down."""

    busy_too: bool


class PutPool(Input[None]):
    spec: PoolSpec
    in_file: bool


class RestoreMachines(Input[None]):
    """Those of a pool whose damaged record has been made anew."""

    pool: str
    machines: list[Machine]


class PausePool(Input[None]):
    pool: str


class ResumePool(Input[None]):
    pool: str


class RemovePool(Input[None]):
    pool: str


class BarPool(Input[None]):
    """Start no machine, until this comes again with None."""

    pool: str
    because: str | None


class LiftBans(Input[None]):
    pool: str
    bans: list[Ban]


class TypesDescribed(Input[None]):
    pool: str
    types: tuple[InstanceType, ...]


class LongestLifeLearnt(Input[None]):
    pool: str
    longest_s: float  # 0 is no limit


class MachinesListed(Input[None]):
    pool: str
    seen: Mapping[int, Sighting]
    last_words: Mapping[int, str]  # of the machines that are missing
    listed_at: float


class StraysListed(Input[None]):
    """The names that the engine lists, and that have no record. Not stored."""

    pool: str
    names: set[str]


class PoolTroubleSeen(Input[None]):
    """Why its engine or its hosts cannot be reached, if so. Not stored."""

    pool: str
    trouble: str | None


class HostsCounted(Input[None]):
    """On how many a standing pool has started an agent, once it has tried them. Not stored."""

    pool: str
    hosts: int | None


class StartTrialMachine(Input[Machine]):
    """Plan one for `rota pools test`, whatever the demand. A repeat with the key answers with the same."""

    pool: str
    user: str
    key: str


class LaunchMachine(Input[Machine]):
    """Put on record that the engine is about to be asked for a planned machine."""

    pool: str
    machine: int


class LaunchAnswered(Input[None]):
    pool: str
    machine: int
    message: str  # empty if the engine has taken it
    refused: Blame | None
    again: bool  # it had been asked for before
    engine_id: str | None = None


class LaunchFoundFull(Input[None]):
    """The site allows no more machines just now."""

    pool: str
    machine: int
    message: str
    again: bool


class StopMachine(Input[None]):
    pool: str
    machine: int
    failure: str | None = None
    blameless: bool = False  # the tasks that it loses do not count that against their reruns


class TerminationAnswered(Input[None]):
    pool: str
    machine: int
    refusal: str | None


class ExpireMachine(Input[None]):
    """It must be gone when its pool's credential expires. None lifts that."""

    pool: str
    machine: int
    at: float | None


class ExpireNode(Input[None]):
    """The same for an SSH host, which stays but takes no task that would last longer."""

    node: str
    at: float | None


class CondorQueueRead(Input[None]):
    condor: Condor
    needs: list[Need]
    loads: Mapping[int, Load]  # by machine


class CondorQueueFailed(Input[None]):
    """Not stored."""

    condor: Condor
    because: str


class CondorDenied(Input[None]):
    """What it said when it would not drain or hold, if so. Not stored."""

    condor: Condor
    message: str | None


class TakeCondorHolds(Input[list[tuple[Need, str]]]):
    """Answers, once, with the jobs that should be held in HTCondor, and why. Not stored."""

    condor: Condor


class ForgetCondor(Input[None]):
    """Nobody reads its queue any more. Not stored."""

    condor: Condor

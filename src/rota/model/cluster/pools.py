"""Pools, and the machines that they start."""

import re
from enum import StrEnum
from typing import Any

from msgspec import Struct, json

from rota.errors import UsageError
from rota.model.cluster.clouds import Ban, Cloud, Condor, InstanceType, Shape
from rota.model.cluster.nodes import NodeInfo
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.jobs.task_credentials import Source

CLOUD_KINDS = ("ec2", "openstack")
KINDS = ("slurm", "gridengine", "htcondor", "kubernetes", "ray", *CLOUD_KINDS, "command", "ssh")
KINDS_WITH_ALLOCATIONS = ("slurm",)
_BATCH_KINDS = ("slurm", "gridengine", "htcondor")
_BEFORE_EXPIRY_S = 2  # since the autoscaler looks once a second


class PoolSpec(Struct, frozen=True, rename={"credential": "proxy"}):
    """A pool's settings. CPUs, memory, GPUs and disk are those of one machine."""

    name: str
    kind: str
    cpus: int = 1
    memory_bytes: int | None = None  # None leaves it to the engine
    gpus: int = 0
    gpu_memory_bytes: int | None = None
    labels: dict[str, str] = {}
    queue: str = DEFAULT_QUEUE
    priority: int = 0  # higher fills first
    min_machines: int = 0
    max_machines: int = 10
    idle_timeout_s: float = 300
    join_timeout_s: float = 900  # from when the engine runs the machine
    queue_timeout_s: float = 7 * 86_400  # until then
    lifetime_s: float | None = None
    everyone: bool = False  # its machines run every user's jobs, not only the server's account's
    on_request: bool = False  # only jobs that name it use it
    options: dict[str, Any] = {}  # those of its kind
    cloud: Cloud | None = None
    credential: Source | None = None  # hidden from views, like the options
    disk_bytes: int | None = None  # of scratch disk; None leaves it to the engine

    @property
    def of_a_machine(self) -> tuple[object, ...]:
        """The settings that are fixed once a machine has been asked for."""
        sizes = (
            self.cpus,
            self.memory_bytes,
            self.gpus,
            self.gpu_memory_bytes,
            self.disk_bytes,
            self.lifetime_s,
        )
        cloud = self.cloud and (self.cloud.demand, self.cloud.networks)
        return self.kind, *sizes, self.labels, self.queue, self.everyone, self.options, cloud

    @property
    def demand(self) -> Condor | None:
        """The HTCondor pool whose jobs it serves, if not rota's."""
        return self.cloud.demand if self.cloud else None

    @property
    def is_standing(self) -> bool:
        """SSH hosts cost nothing while idle, so they are all kept, and not scaled."""
        return self.kind == "ssh"

    @property
    def has_spot_machines(self) -> bool:
        return self.kind == "ec2"

    @property
    def is_batch(self) -> bool:
        return self.kind in _BATCH_KINDS

    @property
    def starts_allocations(self) -> bool:
        """Whether it can start several machines together, for a task with --nodes."""
        return self.kind in KINDS_WITH_ALLOCATIONS


class Setback(Struct, frozen=True):
    """How a pool's allocations of one size have failed. That holds up no other machine."""

    size: int
    failures: int  # in a row
    failed_at: float
    failure: str


class Pool(Struct, frozen=True, rename={"info": "offer"}):
    spec: PoolSpec
    in_file: bool = False  # from rota.toml, as against `rota pools add`
    paused: bool = False  # by an admin
    removed: bool = False  # it is kept until its machines are gone
    failures: int = 0  # in a row
    failed_at: float = 0
    failure: str | None = None
    info: NodeInfo | None = None  # of the machine that joined last
    granted_s: float | None = None  # how long the engine let that one live, if it said
    longest_s: float | None = None  # the most that a batch system lets a machine live; 0 is no limit
    described: dict[str, InstanceType] = {}  # by a cloud, where the settings only name them
    bans: tuple[Ban, ...] = ()
    setbacks: tuple[Setback, ...] = ()
    container_runtimes: dict[str, tuple[str, ...]] = {}  # by a cloud's image, as its last machine had them
    recent_disk_bytes: tuple[int, ...] = ()  # what tasks could book on the last few machines, as those joined

    @property
    def awaits_time_limit(self) -> bool:
        return self.longest_s is None and self.spec.is_batch

    @property
    def lifetime_s(self) -> float | None:
        """What its machines ask for."""
        asked_s = self.spec.lifetime_s
        return asked_s and min(asked_s, self.longest_s or asked_s)


class Stage(StrEnum):
    PLANNED = "planned"  # it has its name, and the engine has not been asked
    ASKED = "asked"  # the engine may or may not have it
    QUEUED = "queued"
    BOOTING = "booting"
    UP = "up"
    DRAINING = "draining"
    STOPPING = "stopping"
    GONE = "gone"


COMING = (Stage.PLANNED, Stage.ASKED, Stage.QUEUED, Stage.BOOTING)


class Machine(Struct, frozen=True):
    id: int
    pool: str
    created_at: float
    since: float  # in this stage
    stage: Stage = Stage.PLANNED
    engine_id: str | None = None  # once its engine has told it
    queued_at: float | None = None  # the last moment at which it surely had not started
    joined_at: float | None = None
    ends_at: float | None = None
    message: str = ""  # the engine's
    failure: str | None = None
    cannot_stop: str | None = None  # what the engine said when it was last asked to
    reached: Stage = Stage.PLANNED  # the last stage on its way up
    outdated: bool = False  # it was started with settings that the pool no longer has
    proven: bool = False  # it has run a task, or stayed up for a while
    on_trial: bool = False  # for `rota pools test`
    trial_key: str = ""  # of the request for that, so that a repeat starts no second one
    expires_at: float | None = None  # set while the pool's credential on it cannot be renewed

    # On a cloud
    shape: Shape | None = None
    # Whose share and budget it takes; unless the pool is shared, it runs only their jobs.
    user: str | None = None
    keep_alive_s: float | None = None
    billed_from: float = 0
    paid_until: float = 0  # should the server die now, it would be off by then
    reserved_until: float = 0  # money is also set aside for the time limit of its first task
    unpaid_at: float | None = None  # when it must go, if a budget allows no more
    reclaimed_at: float | None = None  # when the cloud has said that it will take this spot machine back

    # An allocation is several machines with consecutive ids, which are one job of their engine.
    allocation: int | None = None  # the first of those ids
    allocation_size: int = 1

    @property
    def name(self) -> str:
        """Also its node's. On the engine, a prefix that is the pool's own takes the place of the pool's name."""
        return f"{self.pool}-{self.id}"

    @property
    def listed_as(self) -> int:
        """The id in the name that its engine knows it by."""
        return self.allocation or self.id

    @property
    def leaves_at(self) -> float | None:
        """When its lifetime, its money or its credential ends, or it is reclaimed, whichever is first."""
        expires_at = self.expires_at and self.expires_at - _BEFORE_EXPIRY_S
        return min(filter(None, (self.ends_at, self.unpaid_at, expires_at, self.reclaimed_at)), default=None)


class Phase(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"  # also held, in error, or otherwise never going to run


class Sighting(Struct, frozen=True):
    """One machine in an engine's listing."""

    name: str
    id: str  # the engine's own
    phase: Phase
    message: str = ""  # the engine's words for why it waits or has ended
    ends_at: float | None = None  # when the engine will end it, if it says
    gone: bool = False  # it has ended and holds nothing, though its engine lists it for a while
    reclaimed: bool = False  # the cloud has ended it, through no fault of its own
    killed_because: str = ""  # if the engine has killed its tasks and says why: words to follow its name
    out_of_memory: bool = False  # and that was because they reached its memory limit


def name_for(base: str, *settings: object) -> str:
    """For a pool that is made for a job. Jobs that ask for the same share it."""
    import hashlib

    return f"{base[:55]}-{hashlib.sha256(json.encode(settings, order='sorted')).hexdigest()[:6]}"


def check_pool_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise UsageError(f"{name[:100]!r} cannot name a pool", "use letters, digits, dots and dashes")

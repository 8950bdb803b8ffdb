"""Pools, and the machines that they start."""

import re
from enum import StrEnum
from typing import Any

from msgspec import Struct

from rota.errors import UsageError
from rota.model.jobs import DEFAULT_QUEUE
from rota.model.nodes import Offer

KINDS = ("slurm", "gridengine", "htcondor", "kubernetes", "ray", "command", "ssh")


class PoolSpec(Struct, frozen=True):
    """A pool's settings. CPUs, memory and GPUs are those of one machine."""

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

    @property
    def of_a_machine(self) -> tuple[object, ...]:
        """The settings that are fixed once a machine has been asked for."""
        sizes = self.cpus, self.memory_bytes, self.gpus, self.gpu_memory_bytes, self.lifetime_s
        return self.kind, *sizes, self.labels, self.queue, self.everyone, self.options

    @property
    def is_standing(self) -> bool:
        """SSH hosts cost nothing while idle, so they are all kept, and not scaled."""
        return self.kind == "ssh"


class Pool(Struct, frozen=True):
    spec: PoolSpec
    in_file: bool = False  # from rota.toml, as against `rota pools add`
    paused: bool = False  # by an admin
    removed: bool = False  # it is kept until its machines are gone
    failures: int = 0  # in a row
    failed_at: float = 0
    failure: str | None = None
    offer: Offer | None = None  # of the machine that joined last
    granted_s: float | None = None  # how long the engine let that one live, if it said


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
    engine_id: str | None = None  # once it has been listed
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

    @property
    def name(self) -> str:
        """Also its node's. On the engine, a prefix that is the pool's own takes the place of the pool's name."""
        return f"{self.pool}-{self.id}"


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


def check_pool_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise UsageError(f"{name[:100]!r} cannot name a pool", "use letters, digits, dots and dashes")

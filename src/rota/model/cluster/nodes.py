"""Nodes, and the slots that jobs hold on them."""

import math
import re
from enum import Enum, StrEnum, auto
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct, field

from rota.errors import UsageError
from rota.model.cluster.clouds import Shape
from rota.model.cluster.windows import Window
from rota.model.files.sites import Site
from rota.model.input_limits import MAX_ID, MAX_REASON_LENGTH, Integer, Real
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.jobs.tasks import PartEnded

WHOLE = 1_000  # parts of a GPU or CPU, so that sums of fractions are exact
IMAGINED = -1
MIG_PREFIX = "MIG-"
Cpu = tuple[int, int]  # the slot that took it from its node, and which of that slot's it is


class Tolerance(Struct, frozen=True):
    """How busy other programs may keep a host before it gets no new tasks."""

    max_load: float | None = None
    min_free_memory_bytes: int | None = None


class Gpu(Struct, frozen=True):
    id: str  # a UUID, or the number of a declared GPU
    name: str = ""
    memory_bytes: Integer | None = None

    @property
    def is_mig(self) -> bool:
        """An instance within a GPU. These cannot work together, so a task gets at most one."""
        return self.id.startswith(MIG_PREFIX)


class NodeInfo(Struct, frozen=True, rename={"runs_node_requests": "runs_errands"}):
    """What an agent says of its host."""

    cpus: Annotated[int, Meta(ge=1, le=MAX_ID)]
    memory_bytes: Integer
    incarnation: str  # changes when the host reboots or loses its agent's files
    enforcement: str = "watch"  # or "cgroup"
    site: Site = field(default_factory=Site)
    labels: dict[str, str] = {}
    tolerance: Tolerance = Tolerance()
    max_transfer_bytes: Integer | None = None
    keeps_files: bool = False
    gpus: tuple[Gpu, ...] = ()
    isolates: bool = False  # each task runs as its owner's Unix account
    addresses: tuple[str, ...] = ()
    platform: str = ""
    runs_node_requests: bool = False
    container_runtimes: tuple[str, ...] | None = None  # None if that is not known
    ends_at: Integer | None = None  # when its batch system will end it, if that says
    disk_bytes: Integer | None = None  # of scratch disk, for tasks to book
    bookable_disk_bytes: Integer | None = None  # as in `Status`, until the first of those
    has_health_check: bool = False  # it gets no task until a status has said how that went


class Grant(Struct, frozen=True):
    """What a node's credential allows. It comes from the token that the node joined with."""

    owner: str | None = None  # it runs only this user's jobs
    job: int | None = None  # it runs only this job, and is removed when that ends
    pool: str | None = None
    machine: int | None = None  # of that pool; its join token works once

    @property
    def is_temporary(self) -> bool:
        """Reached by SSH or lent by an engine, and so somebody else's to use or to switch off."""
        return self.job is not None or self.pool is not None


class Drain(StrEnum):
    NO = "no"
    GENTLY = "gently"
    NOW = "now"


class Lease(Struct, frozen=True):
    """How and for how long a pool lends a node."""

    priority: int = 0
    on_request: bool = False
    starts_at: float = 0
    ends_at: float | None = None
    retiring: bool = False
    shape: Shape | None = None  # on a cloud
    allocation: int | None = None  # machines that share this were started together, and can run one task
    joined_at: float = 0
    longest_s: float | None = None  # the most that its engine lets any machine live

    @property
    def life_s(self) -> float:
        return math.inf if self.ends_at is None else self.ends_at - self.starts_at

    @property
    def fresh_until(self) -> float:
        """A task that starts by then has, as near as can be, a whole machine's life."""
        return self.joined_at + starting_s(self.life_s)

    @property
    def is_longest(self) -> bool:
        """Whether no other machine of its pool could live longer."""
        return bool(self.longest_s and self.life_s >= self.longest_s - starting_s(self.longest_s) - 1)


def starting_s(life_s: float) -> float:
    """Of a machine's life, what getting it to work is allowed."""
    return min(60, life_s / 4)


class Node(Struct, frozen=True, rename={"info": "offer", "lease": "tenure"}):
    name: str
    info: NodeInfo
    grant: Grant = Grant()
    queue: str = DEFAULT_QUEUE
    drain: Drain = Drain.NO
    set_cpus: int | None = None  # this and the labels are set with `rota nodes set`, and win over its info
    set_labels: dict[str, str | None] = {}
    lease: Lease | None = None
    removed: bool = False
    more_queues: tuple[str, ...] = ()
    shell_cpus: int = 0  # that are kept for interactive jobs, with their share of the memory
    drain_reason: str | None = None
    windows: tuple[Window, ...] = ()  # by their starts

    @property
    def queues(self) -> tuple[str, ...]:
        return self.queue, *self.more_queues

    def matches(self, pattern: str) -> bool:
        return name_matches(self.name, pattern)

    @property
    def is_imagined(self) -> bool:
        """One that a pool could start."""
        return self.grant.machine == IMAGINED

    @property
    def shape(self) -> Shape | None:
        """If it is a cloud's machine."""
        return self.lease.shape if self.lease else None

    @property
    def ends_at(self) -> float | None:
        """When it is taken back."""
        return self.lease.ends_at if self.lease else None

    @property
    def cpus(self) -> int:
        return self.set_cpus or self.info.cpus

    @property
    def memory_bytes(self) -> int:
        return self.info.memory_bytes

    @property
    def shell_bytes(self) -> int:
        return self.memory_bytes * self.shell_cpus // self.cpus

    @property
    def labels(self) -> dict[str, str]:
        return {
            key: value for key, value in (self.info.labels | self.set_labels).items() if value is not None
        }


class Status(Struct, frozen=True):
    """How a host is doing. rota's own tasks count neither as load nor as used memory."""

    load: Real
    free_memory_bytes: Integer
    free_disk_bytes: Integer
    busy_gpus: tuple[str, ...] = ()  # those that other programs use
    free_swap: Real | None = None  # a fraction, if it has any
    trouble: str | None = None  # why it cannot set a slot up
    reclaimed_in_s: Real | None = None  # on a spot machine, once its cloud has given notice
    bookable_disk_bytes: Integer | None = (
        None  # what other files have left of the scratch disk that it offers
    )


AGENT_JOINED = "rota: joined"  # the line with which an agent tells the SSH session that started it


class HostLease(Struct, frozen=True):
    """What an agent that is started over SSH is told."""

    id: str  # names its directory, so that a later login finds the agent of an earlier one
    name: str
    secret: str
    pin: str | None
    lease_s: float  # after this long without the server, it ends its tasks and itself
    tolerance: Tolerance = Tolerance()
    cpus: int | None = None
    uv: str | None = None
    tunnel: str = ""
    variables: dict[str, str] = {}  # that the user's profile sets there
    keeps_blobs: bool = False  # for the user's next job


class SlotRole(Enum):
    """What a slot is for."""

    WORKER = auto()  # tasks stream through it
    SETUP = auto()  # it holds the process that a job's workers on its node are forked from
    LEADER = auto()  # it runs one attempt of a task with --nodes, whose command starts there
    MEMBER = auto()  # it holds a further node for that attempt


class Allocation(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={"gpu_devices": "cards", "gpu_shares": "card_parts", "setup_round": "anchors"},
):
    """What a slot takes of its node."""

    cpus: int
    memory_bytes: int = 0
    gpu_devices: tuple[str, ...] = ()
    gpu_shares: int = 0  # of each of them, in WHOLE parts
    exclusive: bool = False
    cost: int = 0  # what fair share charges for it, in WHOLE parts of a CPU
    setup_round: int | None = None  # only in a setup slot: which run of the setup on its node it holds
    borrowed: tuple[Cpu, ...] = ()  # those of its CPUs that waiting tasks have lent it
    preemptible: bool = False
    # Only as a slot is counted: the CPUs that preemptible slots have lent it, which limits do apply to.
    limited_loans: int = 0
    doublings: int = 0  # of the memory of the tasks that it is for
    node_rank: int | None = None  # among the nodes of a task with --nodes
    leader: int | None = None  # the slot on the first of those, if this is another
    disk_bytes: int = 0
    interactive: bool = False
    node_bytes: int = 0  # of one that has its node alone, which limits count whatever it has booked
    unused_gpu_parts: int = 0  # of such a one's node, which limits count too

    @property
    def gpu_parts(self) -> int:
        return len(self.gpu_devices) * self.gpu_shares


class Slot(Struct, frozen=True, rename={"allocation": "allotment"}):
    id: int
    job: int
    node: str
    queue: str
    allocation: Allocation
    opened_at: float
    ended_at: float | None = None
    closing: bool = False
    received: int = 0  # how much of its runner's journal is committed
    running: int | None = None  # the task that its runner said has started
    running_since: float | None = None
    # The version of its node's use that it has been set up for. Of a leader or a member, the port that it holds.
    ready: int | None = None
    tasks: int = 0  # attempts that have ended on it
    busy_s: float = 0
    sent_bytes: int = 0
    returned_bytes: int = 0
    # Why files that it has reported are missing, which its next ending answers for.
    unstored: str | None = None
    preempted_for: int | None = None  # the job that is to get its place
    parts: tuple[PartEnded, ...] = ()  # of a leader: where its attempt has ended so far, in that order
    # What its ended attempts have used, for efficiency.
    cpu_s: float = 0
    unmeasured_s: float = 0  # the length of those whose CPU time is not known
    peak_byte_s: float = 0  # each one's peak memory times its length
    peak_known_s: float = 0  # the length of those whose peak is known

    @property
    def role(self) -> SlotRole:
        allocation = self.allocation
        if allocation.node_rank is not None:
            return SlotRole.MEMBER if allocation.node_rank else SlotRole.LEADER
        return SlotRole.WORKER if allocation.setup_round is None else SlotRole.SETUP

    @property
    def cpus(self) -> list[Cpu]:
        borrowed = self.allocation.borrowed
        return [*borrowed, *((self.id, index) for index in range(self.allocation.cpus - len(borrowed)))]


def name_matches(name: str, pattern: str) -> bool:
    """A pattern is a node's name with * and ?, in any letter case."""
    return fnmatchcase(name.lower(), pattern.lower())


def check_node_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.:-]{0,99}", name, re.ASCII):
        raise UsageError(f"{name[:100]!r} cannot name a node", "use letters, digits, dots and dashes")


def parse_reason(text: str) -> str:
    """Why a node is out of use, on one line."""
    reason = " ".join(text.split())
    if len(reason) > MAX_REASON_LENGTH:
        raise UsageError(f"the reason has {len(reason):,} characters, and the limit is {MAX_REASON_LENGTH}")
    if not reason.isprintable():
        raise UsageError(f"the reason {reason!r} has characters that cannot be printed")
    return reason


def parse_label(text: str) -> tuple[str, str]:
    """A label is `key=value`, or just `key`."""
    if not re.fullmatch(r"\w[\w./-]{0,99}(=[\w./+:-]{1,100})?", text):
        raise UsageError(f"{text[:100]!r} is not a label", "write it like ssd or room=b12")
    key, _, value = text.partition("=")
    return key, value

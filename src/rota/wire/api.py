"""The bodies of HTTP requests and replies that are not plain model values."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from rota.errors import RefusedError, RotaError, from_code
from rota.model.cluster.nodes import Drain, Node
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Placement, Queue, QueuePolicy
from rota.model.cluster.users import User
from rota.model.files.deliveries import Fetched
from rota.model.files.sites import Evidence, Origin
from rota.model.files.snapshots import Entry, Landed, Snapshot
from rota.model.input_limits import Integer
from rota.model.jobs.dialects import Reach
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.task_credentials import TaskCredential
from rota.model.jobs.task_spec import Script
from rota.model.version import PROTOCOL, UNSTATED_PROTOCOL, VERSION, describe, understands
from rota.model.views import AttemptView, Change, JobView, OutputPiece, PastJob, Status, Tasks
from rota.wire.addresses import Address

WARNING_HEADER = "rota-warning"  # on any reply, with percent-encoded text
PREFIX = "/api/v1"
JOIN_TOKEN_S = 86_400
MAX_MESSAGE_BYTES = 32 << 20  # of one WebSocket message


class Problem(Struct, frozen=True, tag=True):
    code: str
    message: str
    hint: str | None = None

    @classmethod
    def of(cls, error: RotaError) -> "Problem":
        return cls(error.code, error.message, error.hint)

    @classmethod
    def of_bug(cls, error: Exception) -> "Problem":
        return cls("bug", f"the server failed: {error!r}", "its log says more")

    def error(self) -> RotaError:
        return from_code(self.code, self.message, self.hint)


class Variant(Struct, frozen=True):
    key: str
    name: str
    argv: tuple[str, ...]


class Variants(Struct, frozen=True):
    """Separate jobs that differ only in their commands."""

    like: Submission
    jobs: list[Variant]


class LinkBlobs(Struct, frozen=True):
    directory: str  # below the server's home
    blobs: list[str]


class Cancel(Struct, frozen=True):
    task: int | None = None
    because: str | None = None
    choice: TaskChoice | None = None  # in place of `task`


class Requeue(Struct, frozen=True):
    task: int | None = None
    choice: TaskChoice | None = None


class Signal(Struct, frozen=True):
    signal: str
    task: int | None = None
    reach: Reach = Reach.ALL


class AskStatus(Struct, frozen=True):
    jobs: list[int]  # in rising order
    finished: bool = True  # also their tasks that have finished
    first_task: int = 0  # of the first job, as the last page gave it


class StatusPage(Struct, frozen=True):
    """A job that is neither here nor unknown is left for the next page."""

    statuses: list[Status]
    unknown: list[int]
    next: tuple[int, int] | None = None  # the job to go on with, and `first_task`


class TaskPage(Struct, frozen=True):
    tasks: list[Tasks]
    cursor: int | None  # None after the last page


class Retry(Struct, frozen=True):
    key: str  # made by the client, so that a repeat retries nothing twice
    task: int | None = None
    cancelled: bool = False
    refresh: bool = False
    script: Script | None = None
    snapshot: Snapshot | None = None
    choice: TaskChoice | None = None


class Renewal(Struct, frozen=True, rename={"credential": "proxy"}):
    source: str  # the key; it is for all the caller's unfinished jobs that have it
    credential: TaskCredential | None = None
    trouble: str | None = None
    job: int | None = None  # one that has this source from now on


class Down(Struct, frozen=True):
    cancel: bool = False
    machines: bool = False  # destroy every pool's machines, busy ones too


class Undestroyed(Struct, frozen=True):
    pool: str
    name: str  # on its engine
    engine_id: str | None
    why: str


class WentDown(Struct, frozen=True):
    unfinished_jobs: int
    running_tasks: int
    cancelled_jobs: int
    tasks_on_ssh_hosts: int = 0  # of the running ones; they last only for a lease
    machines_left: int = 0  # with their engines
    undestroyed: list[Undestroyed] = []  # if all were to go
    machines_ended: int = 0


class NewToken(Struct, frozen=True):
    kind: Literal["join", "login"]
    expires_s: float | None = None
    everyone: bool = False  # the node may run every user's jobs, not only the caller's
    job: int | None = None  # the node runs only this job, and the token ends with it
    user: str | None = None  # whose it is, if not the caller's


class Token(Struct, frozen=True):
    address: Address
    expires_at: float | None
    lease_s: float


class Enrol(Struct, frozen=True):
    name: str
    secret: str


class Named(Struct, frozen=True):
    name: str


class Identity(Named, frozen=True):
    admin: bool
    protocol: int = UNSTATED_PROTOCOL  # the server's
    sends_mail: bool = False


class NewLink(Struct, frozen=True):
    local: bool  # the browser is on the server's machine


class Link(Struct, frozen=True):
    path: str
    port: int | None  # on the loopback address, if it was asked for


class Reloaded(Struct, frozen=True):
    changed: list[str]
    at_next_start: list[str]


class Backup(Struct, frozen=True):
    path: str


class Health(Struct, frozen=True):
    status: str
    version: str = VERSION


class ChangeNodes(Struct, frozen=True):
    nodes: list[str]  # names, with * and ?
    drain: Drain | None = None
    cpus: int | None = None
    labels: dict[str, str | None] = {}
    remove: bool = False
    queue: str | None = None
    more_queues: tuple[str, ...] = ()
    shell_cpus: int | None = None
    reason: str | None = None  # of the drain


class AddWindow(Struct, frozen=True):
    nodes: list[str]
    starts_at: float | None  # None is now, by the server's clock
    duration_s: float
    reason: str | None = None


class CancelWindows(Struct, frozen=True):
    """Where the nodes have several, one of the last three must choose."""

    nodes: list[str]
    at: float | None = None
    now: bool = False
    all: bool = False


# In the changes below, a field that is left out stays as it is, and null clears it.
class ChangeLimits(Struct, frozen=True, forbid_unknown_fields=True):
    max_cpus: int | UnsetType | None = UNSET
    max_gpus: int | UnsetType | None = UNSET
    max_jobs: int | UnsetType | None = UNSET
    banned: bool | UnsetType | None = UNSET
    max_memory_bytes: int | UnsetType | None = UNSET


class ChangeQueue(ChangeLimits, frozen=True):
    policy: QueuePolicy | UnsetType = UNSET
    placement: Placement | UnsetType = UNSET
    closed: bool | UnsetType = UNSET
    allow_alone: bool | UnsetType = UNSET
    default_memory_bytes: int | UnsetType | None = UNSET
    default_time_s: int | float | UnsetType | None = UNSET
    max_time_s: int | float | UnsetType | None = UNSET
    max_detached_s: int | float | UnsetType | None = UNSET
    priority: int | UnsetType = UNSET
    aliases: tuple[str, ...] | UnsetType = UNSET
    is_default: bool | UnsetType = UNSET
    node_patterns: tuple[str, ...] | UnsetType = UNSET
    in_all: ChangeLimits = ChangeLimits()  # those on all its jobs together
    create: bool = False


class ChangeUser(ChangeLimits, frozen=True):
    admin: bool | UnsetType = UNSET
    weight: float | UnsetType = UNSET
    budget: float | UnsetType | None = UNSET
    project: str | UnsetType | None = UNSET
    queue: str | None = None  # where the limits hold; None is all queues together
    create: bool = False


class ChangeProject(ChangeLimits, frozen=True):
    members: tuple[str, ...] | UnsetType = UNSET
    add_members: tuple[str, ...] = ()
    remove_members: tuple[str, ...] = ()
    weight: float | UnsetType | None = UNSET
    create: bool = False


class AddPool(Struct, frozen=True):
    settings: dict[str, Any]  # as in rota.toml
    defaults: dict[str, Any] = {}  # a batch system's, for what the pool leaves open
    for_a_job: bool = False  # which is refused at once, if the engine would never take its machines


class ClearBans(Struct, frozen=True):
    pool: str | None = None
    subject: str | None = None  # an image, or an instance type


class Revoke(Struct, frozen=True):
    tokens: tuple[str, ...] = ()  # none means all


class AskUsage(Struct, frozen=True):
    # Each one's name and start, since only the client knows its time zone.
    periods: list[tuple[str | None, float]]
    until: float | None = None
    by: frozenset[Literal["user", "queue", "node", "project"]] = frozenset({"user"})
    user: str | None = None
    queue: str | None = None
    node: str | None = None
    project: str | None = None


class Setting(Struct, frozen=True):
    """What the simulator needs of a cluster, besides its jobs."""

    nodes: list[Node]
    queues: list[Queue]
    users: list[User]
    half_life_s: float
    overdue_after_s: float
    projects: list[Project] = []


class PastPage(Struct, frozen=True):
    jobs: list[PastJob]
    left_out: int
    before: int | None  # for the next page


class ChangePage(Struct, frozen=True):
    changes: list[Change]
    cursor: str


class FilePage(Struct, frozen=True):
    files: list[tuple[int | None, list[Entry]]]  # by the number of the task that made them
    cursor: int | None
    lost: list[str] = []  # why files that calls wrote are missing
    rows: list[int] = []  # one for each of `files`
    landed: dict[str, Landed] = {}  # what rota last put under these names
    repeats: list[int] = []  # the rows that have been to the submit directory before
    attempts: list[int] = []  # one for each of `files`


class Changes(Struct, frozen=True):
    entries: list[Entry]


class AskWritten(Struct, frozen=True):
    makers: list[int]  # the jobs whose calls are inputs of those that the client is about to add
    cursors: dict[int, int]  # by job, the last row that it has been told of


class Written(Struct, frozen=True):
    """What calls have written in a job's directory, as far as the server knows."""

    entries: list[Entry]
    cursors: dict[int, int]
    has_more: bool
    is_graph: bool  # so changes must be found and sent under the directory's lease


class AskLease(Struct, frozen=True):
    courier: str  # made by whoever asks
    release: bool = False


class Taken(Struct, frozen=True):
    """What it takes to tell how a directory has changed since a job's snapshot."""

    manifest: str
    at: float
    is_frozen: bool
    send: tuple[str, ...]
    is_everywhere: bool  # every node has the directory, and links in what the snapshot left out


class Lease(Struct, frozen=True):
    """The right to land files in a job's submit directory, which one client or node has at a time."""

    granted: bool
    directory: str
    jobs: list[tuple[int, float]]  # this one and those with files for there, each with its snapshot's time
    origin: Origin
    evidence: Evidence | None
    taken: Taken | None = None
    # Calls of several jobs may build on each other's files. These stretches land in turn: a job, and its last row.
    turns: list[tuple[int, int]] = []


class Receipt(Struct, frozen=True):
    rows: dict[int, Fetched]
    landed: dict[str, Landed] = {}
    elsewhere: bool = False  # than in the submit directory


class Dropped(Struct, frozen=True):
    spans: list[tuple[Integer, Integer]]  # the first position of each, and the one after its last


class Removed(Struct, frozen=True):
    job: int
    undelivered_files: int


class AttemptPage(Struct, frozen=True):
    attempts: list[AttemptView]
    cursor: str | None  # None after the last page


class OutputPage(Struct, frozen=True):
    pieces: list[OutputPiece]
    cursor: str | None  # None after the last page
    job: JobView


def check_protocol(peer: str, protocol: int, newest: int | None = None) -> None:
    """A peer may speak every protocol from the one that it names up to `newest`."""
    newest = newest or protocol
    if not understands(protocol, newest):
        raise RefusedError(
            f"the {peer} is {describe(newest)}, but the server is {describe(PROTOCOL)}",
            "install the same version of rota on both",
        )

"""What the API, `Client` and `--json` report. Times are seconds since the epoch."""

from typing import Any

from msgspec import Struct

from rota.model.cluster.clouds import Ban, CloudOptions
from rota.model.cluster.pools import Machine, PoolSpec
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import Limits
from rota.model.cluster.windows import Window
from rota.model.jobs.dialects import BatchCompat
from rota.model.jobs.job import After, Counts, Resources, State
from rota.model.jobs.task_credentials import CredentialState
from rota.model.jobs.task_spec import SshHosts
from rota.model.jobs.tasks import Cause, Stream
from rota.model.reasons import Reason
from rota.model.results.table import Scalar
from rota.model.units import counted


class JobView(Struct, frozen=True, rename={"cloud_options": "wish"}):
    id: int
    name: str
    owner: str
    queue: str
    state: State
    request: Resources
    tasks: Counts
    reason: Reason | None  # why tasks wait
    message: str | None  # the reason in words, or why the job was cancelled
    retries: int
    max_running: int | None
    priority: int
    urgent: bool
    exclusive: bool
    pool: str | None
    nodes: tuple[str, ...]  # the patterns and labels that it is limited to
    labels: tuple[str, ...]
    after: tuple[After, ...]
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    cloud_options: CloudOptions  # of a cloud
    interactive: bool
    remaining_s: float | None = None  # at the pace of its tasks so far
    undelivered_files: int = 0  # that its tasks wrote, and that are not yet in the submit directory
    begin_at: float | None = None
    held: bool = False  # also while tasks of it run
    cpus_in_use: int = 0
    nodes_in_use: int = 0
    running_on: tuple[str, ...] = ()  # the first few of those
    project: str | None = None


class FailureGroup(Struct, frozen=True):
    cause: Cause
    kind: str
    count: int
    tasks: list[int]  # the first few
    message: str  # true of them all
    shared: dict[str, Scalar] = {}  # parameter values that all have, and that set them apart
    signature: str = ""  # by which a request chooses them


class Edits(Struct, frozen=True):
    """Tasks that started after their code had been edited."""

    files: list[str]
    count: int
    tasks: str  # the first ones, written as an array's
    are_retries: bool  # all of them, so that the edit was probably meant for them


class JobDetail(
    JobView,
    frozen=True,
    kw_only=True,
    rename={"cloud_options": "wish", "ssh_hosts": "farm", "batch_compat": "foreign"},
):
    """What it runs, and the text of its failures, are left out unless the caller is its owner or an admin."""

    private: bool  # they were left out
    command: list[str] | None  # None for Python calls
    script: str | None
    cwd: str
    failures: list[FailureGroup]
    results_expired: bool
    snapshot_bytes: int | None
    python_path: tuple[str, ...]  # where the calls' own modules came from
    send: tuple[str, ...]
    ssh_hosts: SshHosts | None
    packages: list[str] | None
    credential: CredentialState | None
    batch_compat: BatchCompat | None = None
    undelivered_because: str | None = None
    frozen: bool = False  # it runs in its snapshot on every node
    options: dict[str, Any] = {}  # those that are not at their defaults, as one would give them
    commit: str | None = None  # of the submit directory's git repository
    is_dirty: bool = False
    edits: Edits | None = None
    cached_tasks: int = 0
    can_run: bool = True  # again; not once its environment has been deleted
    undelivered_paths: list[str] = []  # the first few
    notification: str | None = None  # what has become of the last

    @property
    def undelivered(self) -> str:
        because = f" ({self.undelivered_because})" if self.undelivered_because else ""
        files = counted(self.undelivered_files, "file")
        return (
            f"{files} not yet delivered to {self.cwd}{because}; `rota fetch {self.id} [--to DIR]` gets them"
        )


class AttemptView(Struct, frozen=True):
    task: int
    attempt: int
    node: str
    started_at: float
    ended_at: float | None = None  # this and all below are None while it runs
    cause: Cause | None = None
    message: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    wall_s: float | None = None
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None
    parameters: dict[str, Scalar] = {}  # of its task, in a list of a job's attempts

    @property
    def exit_status(self) -> int:
        """As a shell would give it."""
        return self.exit_code or (128 + self.signal if self.signal else int(self.cause is not Cause.SUCCESS))


class TaskView(Struct, frozen=True):
    job: int
    task: int
    state: State
    attempts: list[AttemptView]
    message: str | None = None  # why it was skipped, or which task it waits for
    cached: bool = False
    # These are for its owner and admins.
    parameters: dict[str, Scalar] = {}
    command: list[str] | None = None  # with its values filled in
    function: str | None = None
    reported: dict[str, Scalar] = {}
    report_error: str | None = None
    edited: tuple[str, ...] = ()  # the files of its code that had changed when it started
    output_files: dict[Stream, str] = {}


class Tasks(Struct, frozen=True):
    """Tasks of one job that stand alike: a single one if it has ever started."""

    first: int
    last: int
    step: int
    state: State
    attempt: AttemptView | None = None  # the latest
    stopping: bool = False
    parameters: dict[str, Scalar] = {}  # of a single one, in a page of a job's tasks

    @property
    def numbers(self) -> range:
        return range(self.first, self.last + 1, self.step)


class Status(Struct, frozen=True, rename={"batch_compat": "foreign"}):
    job: JobView
    array: bool  # it was submitted as many tasks, even if there is just one
    tasks: list[Tasks]
    batch_compat: BatchCompat | None = None  # for its owner and admins


class OutputPiece(Struct, frozen=True):
    """Some of what an attempt wrote. An empty piece says that an unfinished last line will stay so."""

    task: int
    attempt: int
    stream: Stream
    data: bytes


class GpuView(Struct, frozen=True):
    id: str
    name: str
    memory_bytes: int | None
    used: float  # from 0 to 1
    busy_outside: bool


class NodeView(Struct, frozen=True):
    name: str
    queue: str
    state: str  # up, busy, benched, draining, drained, maintenance, silent or lost
    message: str | None  # why it takes no tasks
    cpus: int
    cpus_used: int
    memory_bytes: int
    memory_used_bytes: int
    gpus: list[GpuView]
    held_by: dict[str, int]  # each user's CPUs
    isolated: bool  # tasks run as their owners' Unix accounts
    enforcement: str
    labels: dict[str, str]
    owner: str | None  # whose jobs it runs; None means everyone's
    job: int | None  # of an SSH host: the one job that it runs
    pool: str | None
    ends_at: float | None  # when its pool's engine takes it back
    load: float | None  # CPUs that other programs use
    free_disk_bytes: int | None
    clock_skew_s: float | None  # how far its clock is ahead of the server's
    addresses: tuple[str, ...] = ()
    platform: str = ""
    free_memory_bytes: int | None = None  # that other programs leave
    free_swap: float | None = None  # a fraction
    drained: bool = False  # also while it is silent or lost
    agent_cpus: int = 0  # what its agent offers, whatever an admin has set
    container_runtimes: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()  # all that it is in; `queue` is the first
    shell_cpus: int = 0  # that are kept for interactive jobs
    drain_reason: str | None = None
    disk_bytes: int | None = None  # of scratch disk, for tasks to book
    disk_used_bytes: int = 0
    windows: tuple[Window, ...] = ()  # of maintenance, by their starts


class NodeWork(Struct, frozen=True):
    """What one node has done for a job. Bytes are those of inputs, results, output and sent files."""

    node: str
    calls: int  # or, of commands, attempts
    busy_s: float
    sent_bytes: int
    received_bytes: int
    failure: str | None = None  # of the job's setup or cleanup there


class Change(Struct, frozen=True):
    """A job or a node has a new state. With neither, some changes were missed, as over a restart of the server."""

    at: float
    state: str
    job: int | None = None
    node: str | None = None


class Blocker(Struct, frozen=True):
    reason: Reason
    message: str


class Ahead(Struct, frozen=True):
    job: int
    owner: str
    name: str
    because: str


class Estimate(Struct, frozen=True):
    job: int
    state: State
    blockers: list[Blocker] = []
    more_blockers: bool = False  # on further nodes
    ahead: list[Ahead] = []  # the first few
    jobs_ahead: int = 0  # counted up to MAX_JOBS_AHEAD
    estimated_start: float | None = None
    advice: list[str] = []
    task: int | None = None  # if it is about one, whose state it then gives


class Holding(Struct, frozen=True):
    cpus: int
    gpus: float
    running_jobs: int
    waiting_jobs: int


class QueueView(Queue, frozen=True, kw_only=True):
    nodes: int
    cpus: int
    gpus: int
    held: Holding


class MachineView(Machine, frozen=True, kw_only=True):
    node: str


class PoolView(Struct, frozen=True):
    spec: PoolSpec  # without its kind's own settings, which may hold secrets
    state: str  # ready, starting, full, failing, paused, unreachable or removed; or why a cloud boots nothing
    message: str
    in_file: bool
    nodes: int
    machines: list[MachineView]
    bans: list[Ban] = []
    spent: float = 0  # in this month


class TokenView(Struct, frozen=True):
    id: str
    kind: str  # login, join or browser
    created_at: float | None
    expires_at: float | None


class UserView(Struct, frozen=True):
    name: str
    admin: bool
    weight: float
    limits: Limits
    in_queues: dict[str, Limits]
    held: Holding
    usage_cpu_hours: float  # decayed, as fair share sees it
    budget: float | None = None
    spent: float = 0  # on clouds, in this month
    project: str | None = None  # of their jobs that name none


class ProjectView(Struct, frozen=True):
    name: str
    members: tuple[str, ...]
    weight: float | None
    limits: Limits
    held: Holding
    usage_cpu_hours: float  # decayed, as fair share sees it


class UsageRow(Struct, frozen=True):
    """What was not grouped by is None."""

    period: str | None
    user: str | None
    queue: str | None
    node: str | None
    cpu_hours: float
    gpu_hours: float
    jobs: int
    spent: float = 0  # on cloud machines, whether or not they were busy
    project: str | None = None
    memory_gib_hours: float = 0
    cpu_efficiency: float | None = None  # the part of the CPU time held that tasks used
    memory_efficiency: float | None = None  # the part of the memory booked that tasks used at their peak
    used_cpu_hours: float = 0  # by the attempts that have ended


class PastJob(Struct, frozen=True):
    """A finished job, as the simulator replays it."""

    id: int
    owner: str
    queue: str
    submitted_at: float
    request: Resources
    tasks: int
    task_s: float
    priority: int = 0
    exclusive: bool = False
    max_running: int | None = None
    after: tuple[int, ...] = ()
    project: str | None = None

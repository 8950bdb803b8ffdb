"""What the API, `Client` and `--json` report. Times are seconds since the epoch."""

from msgspec import Struct

from rota.model.jobs import After, Counts, Request, State
from rota.model.reasons import Reason
from rota.model.tasks import Cause, Stream


class JobView(Struct, frozen=True):
    id: int
    name: str
    owner: str
    queue: str
    state: State
    request: Request
    tasks: Counts
    reason: Reason | None  # why tasks wait
    message: str | None  # the reason in words, or why the job was cancelled
    retries: int
    max_running: int | None
    after: tuple[After, ...]
    submitted_at: float
    started_at: float | None
    ended_at: float | None


class FailureGroup(Struct, frozen=True):
    cause: Cause
    kind: str
    count: int
    tasks: list[int]  # the first few
    message: str  # of the first


class JobDetail(JobView, frozen=True):
    command: list[str] | None  # None for Python calls
    script: str | None
    cwd: str
    failures: list[FailureGroup]
    results_expired: bool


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


class TaskView(Struct, frozen=True):
    job: int
    task: int
    state: State
    attempts: list[AttemptView]


class OutputPiece(Struct, frozen=True):
    """Some of what an attempt wrote. An empty piece says that an unfinished last line will stay so."""

    task: int
    attempt: int
    stream: Stream
    data: bytes


class NodeView(Struct, frozen=True):
    name: str
    queue: str
    state: str  # "up", "silent" or "lost"
    cpus: int
    cpus_used: int
    memory_bytes: int
    memory_used_bytes: int
    enforcement: str

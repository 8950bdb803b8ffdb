"""What the dashboard and `rota top` draw."""

from enum import StrEnum

from msgspec import Struct

from rota.model.jobs.job import Counts, State
from rota.model.jobs.tasks import Cause
from rota.model.results.table import Scalar
from rota.model.views import JobView, OutputPiece, UserView


class Amounts(Struct, frozen=True):
    cpus: float = 0
    memory_bytes: float = 0
    gpus: float = 0


class NodeNote(Struct, frozen=True):
    """Why some nodes take no tasks, or soon will not."""

    message: str
    nodes: list[str]  # the first few
    count: int


class Overview(Struct, frozen=True):
    at: float  # with very many jobs, it may be some seconds old
    capacity: Amounts  # of the connected nodes
    held: dict[str, Amounts]  # by user
    nodes: dict[str, int]  # by state
    jobs: dict[State, int]  # of the unfinished
    tasks: Counts  # of those
    running: list[JobView]  # the oldest few
    waiting: list[JobView]
    users: list[UserView]
    node_notes: list[NodeNote] = []  # the few that are true of most nodes


class Span(StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


class Curve(Struct, frozen=True):
    """What one user held, on average, in each step."""

    user: str
    cpus: list[float]
    memory_bytes: list[float]
    gpus: list[float]


class Curves(Struct, frozen=True):
    starts: list[float]  # of the steps; the last is now
    curves: list[Curve]


class RunningTask(Struct, frozen=True):
    slot: int  # the cursor for the next page
    job: int
    task: int
    name: str
    owner: str
    node: str
    started_at: float
    cpus: int
    gpus: float
    parameters: dict[str, Scalar] = {}  # for its owner and admins


class Cell(Struct, frozen=True, array_like=True):
    """Neighbouring tasks: the numbers of the first and the last, and how many are in each state."""

    first: int
    last: int
    waiting: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class TaskGrid(Struct, frozen=True):
    first: int  # a position in the job, from zero
    tasks_in_a_cell: int
    cells: list[Cell]


class Stretch(Struct, frozen=True):
    """One attempt, or those of consecutive tasks that succeeded together."""

    node: str
    task: int
    tasks: int
    attempt: int
    started_at: float
    ended_at: float | None
    cause: Cause | None


class Timeline(Struct, frozen=True):
    now: float
    stretches: list[Stretch]
    complete: bool  # otherwise these are the latest


class Blocked(Struct, frozen=True):
    """A job's tasks that wait for other tasks."""

    count: int
    reasons: dict[int, str]  # of the first few, by their numbers


class OutputWindow(Struct, frozen=True):
    pieces: list[OutputPiece]
    first: int  # the ids of the first piece and the last, to ask for what lies before or after
    last: int
    is_cut: bool  # more lies between the first piece and where the window was to start

"""Messages between server, agent and runner.

Orders flow down and may be repeated; a runner ignores those that it knows. Reports flow up through the
runner's journal, and the server takes each stretch of it once and in order.
"""

from msgspec import Struct

from rota.model.files import Entry
from rota.model.jobs import Request
from rota.model.nodes import Offer, Status
from rota.model.tasks import Ending, Stream, Usage, Value
from rota.model.work import Inputs, Work
from rota.wire.api import Problem

WINDOW_BYTES = 4 << 20  # of one journal that may be sent and not yet acknowledged
ACKNOWLEDGE_BYTES = 1 << 20


class Message(Struct, frozen=True, tag=True):
    pass


class Open(Message, frozen=True):
    slot: int
    job: int
    name: str
    owner: str
    request: Request
    work: Work
    many_tasks: bool
    output_limit_bytes: int
    kill_grace_s: float
    in_place: bool = True  # in the submit directory itself, as against a snapshot of it
    shares_disk: bool = True
    keeps_files: bool = False
    secret: str | None = None  # with which a task on another machine can reach the server as its owner
    gpus: tuple[str, ...] = ()  # the ids of its cards
    own_node: bool = False  # the job's owner enrolled this node for themselves, or runs the server beside it


class Run(Message, frozen=True):
    slot: int
    batch: int
    first: int
    stop: int
    attempt: int
    quick: bool
    inputs: list[Inputs]
    trouble: str | None = None  # from the agent: why its files are not on the node


class Recall(Message, frozen=True):
    slot: int
    batch: int
    kill: tuple[int, int]


class Close(Message, frozen=True):
    """End the slot once it has nothing to run."""

    slot: int


Order = Open | Run | Recall | Close


class Started(Message, frozen=True):
    """Sent for a task that is not, or no longer, expected to be quick."""

    batch: int
    task: int
    at: float


class Wrote(Message, frozen=True):
    batch: int
    task: int
    stream: Stream
    data: bytes


class Ended(Message, frozen=True):
    batch: int
    first: int
    ending: Ending
    usage: list[Usage]  # one a task
    values: list[Value] = []  # one a task, if they were calls that returned or raised


class Returned(Message, frozen=True):
    batch: int
    first: int


class Made(Message, frozen=True):
    """Files that a task wrote in its snapshot; with no task, that a worker's calls did."""

    batch: int
    task: int | None
    entries: list[Entry]
    lost: str | None = None  # why some of a worker's files are missing; a task says so in its ending


Report = Started | Wrote | Made | Ended | Returned


class Hello(Message, frozen=True):
    name: str  # believed only from the server's own account; otherwise the credential names the node
    offer: Offer
    slots: list[int]
    busy_gpus: tuple[str, ...] = ()  # here too, because slots are granted before the first pulse


class Pulse(Message, frozen=True):
    status: Status
    clock: float


class Reports(Message, frozen=True):
    slot: int
    offset: int
    end: int
    reports: list[Report]
    clock: float = 0  # the node's, as it sends this


class SlotEnded(Message, frozen=True):
    slot: int
    lost_because: str | None
    refused_because: str | None = None  # nothing of it ran, and the node will not run this job


FromAgent = Hello | Pulse | Reports | SlotEnded


class Welcome(Message, frozen=True):
    received: dict[int, int]  # the slots that the node should hold, and how much of each journal is committed


class Received(Message, frozen=True):
    slot: int
    offset: int


class Forget(Message, frozen=True):
    slot: int


class Exit(Message, frozen=True):
    for_good: bool = False  # the node is removed: end its tasks, and delete its files


ToAgent = Order | Welcome | Received | Forget | Exit | Problem

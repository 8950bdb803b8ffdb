"""Messages between server, agent and runner.

Orders flow down and may be repeated; a runner ignores those that it knows, but takes a new credential and new
limits on time from a repeated `Open`. Reports flow up through the runner's journal, and the server takes each stretch
of it once and in order.
"""

from collections.abc import Iterator
from functools import cache

from msgspec import Struct, msgpack
from msgspec.structs import replace

from rota.model.cluster.nodes import NodeInfo, SlotRole, Status
from rota.model.files.snapshots import Entry, blobs_of
from rota.model.input_limits import Integer, Real
from rota.model.jobs.dialects import Reach
from rota.model.jobs.job import Resources, State
from rota.model.jobs.node_setup import NodeUse, Note
from rota.model.jobs.task_spec import Inputs, TaskSpec
from rota.model.jobs.tasks import Blob, Ending, StopReason, Stream, Usage, Value
from rota.model.version import UNSTATED_PROTOCOL
from rota.wire.api import Problem
from rota.wire.node_requests import NodeRequest, NodeRequestDone

WINDOW_BYTES = 4 << 20  # of one journal that may be sent and not yet acknowledged
ACKNOWLEDGE_BYTES = 1 << 20


class Message(Struct, frozen=True, tag=True):
    pass


class Open(Message, frozen=True, rename={"spec": "work", "setup_slot": "anchor"}):
    slot: int
    job: int
    name: str
    owner: str
    request: Resources
    spec: TaskSpec
    many_tasks: bool
    output_limit_bytes: int
    kill_grace_s: float
    in_place: bool = True  # in the submit directory itself, as against a snapshot of it
    shares_disk: bool = True
    keeps_files: bool = False
    secret: str | None = None  # with which a task on another machine can reach the server as its owner
    gpus: tuple[str, ...] = ()  # their ids
    own_node: bool = False  # the job's owner enrolled this node for themselves, or runs the server beside it
    # Of a forked job, the slot that holds its setup on this node. It may be this one.
    setup_slot: int | None = None
    queue: str = ""
    has_retries: bool = False
    booked_bytes: int = 0  # of memory. The request's is the limit, and some scripts book without one
    submitted_at: float = 0  # the job's
    takes_blobs: bool = False  # nothing else on the node will want them, so its copy may use them up
    outcomes: dict[str, State] = {}  # of the jobs and tasks that it runs after, where they need not succeed
    resumes: bool = False  # its tasks go on after their time limit
    ends_in_s: float | None = None  # until its tasks should be off a node that is taken back
    ends_time_limit: bool = (
        False  # no machine lives longer, so a time limit that lies beyond that end moves to it
    )
    node_rank: int | None = None  # among the nodes of a task with --nodes
    task_key: bytes = b""  # a private key and its certificate, by which those nodes know each other
    project: str | None = None

    @property
    def role(self) -> SlotRole:
        if self.node_rank is not None:
            return SlotRole.MEMBER if self.node_rank else SlotRole.LEADER
        return SlotRole.SETUP if self.setup_slot == self.slot else SlotRole.WORKER

    @property
    def is_forked(self) -> bool:
        """Whether its worker is forked from the process in another slot."""
        return self.setup_slot not in (None, self.slot)


class Change(Struct, frozen=True, array_like=True):
    row: int  # a later one has a higher one
    entry: Entry
    is_from_worker: bool  # and not from the submit directory
    # In a graph it is from both, merged by the server, which had then read so much of this slot's journal.
    journal_read: int | None = None


class Peer(Struct, frozen=True):
    node: str
    addresses: tuple[str, ...]
    port: int
    cpus: int
    gpus: int


class Run(Message, frozen=True):
    slot: int
    batch: int
    first: int
    stop: int
    attempt: int
    quick: bool
    inputs: list[Inputs]
    trouble: str | None = None  # from the agent: why its files are not on the node
    carried: dict[int, list[Entry]] = {}  # by task, what its counterparts and its earlier attempts wrote
    changes: list[Change] = []  # for a worker's copy, those that it has not had yet
    results: Value = b""  # of the calls that these take as inputs, as `inside/inputs.py` packs them
    has_chain: bool = False  # some take the results of earlier ones in the batch, which the worker passes on
    result_blobs: tuple[str, ...] = ()  # that the node needs for `results`
    in_graph: bool = False  # other calls may rely on the files of any of these
    counterparts: list[dict[str, State]] = []  # as `Open.outcomes`, for each task that has its own
    peers: list[Peer] = []  # for a leader, all the nodes of its task


class StageFiles(Message, frozen=True, tag="Furnish"):
    """Follows `Open` for a job with a setup, files or --nodes, and comes again when the node's use changes."""

    slot: int
    use: NodeUse
    trouble: str | None = None  # as for `Run`


class Recall(Message, frozen=True):
    """Give back the batch's tasks that have not started, and stop the running one if it is in the range `kill`."""

    slot: int
    batch: int
    kill: tuple[int, int]
    reason: StopReason = StopReason.CANCELLED


class Close(Message, frozen=True):
    """End the slot once it has nothing to run."""

    slot: int


class Signal(Message, frozen=True):
    """It is said again only if a client repeats its request, which then has the same key."""

    slot: int
    task: int
    signal: str
    reach: Reach
    key: str = ""


class Evict(Message, frozen=True):
    """From the agent: the node is short of memory, so end the processes that the reading with this serial was of."""

    slot: int
    serial: int


class DescribeCopy(Message, frozen=True):
    """From the agent: write down what it takes to search this task's copy, for the process that does."""

    slot: int
    task: int
    transfer: str


Order = Open | StageFiles | Run | Recall | Close | Signal | Evict | DescribeCopy


class Started(Message, frozen=True):
    """Sent for a task that is not, or no longer, expected to be quick."""

    batch: Integer
    task: Integer
    at: Real


class Wrote(Message, frozen=True):
    batch: Integer
    task: Integer
    stream: Stream
    data: bytes


class Ended(Message, frozen=True):
    batch: Integer
    first: Integer
    ending: Ending
    usage: list[Usage]  # one a task
    values: list[Value] = []  # one a task, if they were calls that returned or raised
    # One a task, or none. Each is empty or JSON: a number, a flat object, or a list with the reason for having neither.
    reported: list[bytes] = []


class Returned(Message, frozen=True):
    batch: Integer
    first: Integer
    fault: str | None = None  # what is wrong with the node, for which the slot ends


class Made(Message, frozen=True):
    """Files that a task wrote in its snapshot; with no task, that a worker's calls did."""

    batch: Integer
    task: Integer | None
    entries: list[Entry]
    lost: str | None = None  # why some of a worker's files are missing; a task says so in its ending
    returns: bool = True  # or else they are only for the task's next attempt


class Noted(Message, frozen=True):
    batch: Integer
    note: Note


Report = Started | Wrote | Made | Noted | Ended | Returned


class HeldRunner(Struct, frozen=True):
    job: Integer
    protocol: Integer


class Hello(Message, frozen=True, rename={"info": "offer"}):
    name: str  # believed only from the server's own account; otherwise the credential names the node
    info: NodeInfo
    slots: list[int]
    busy_gpus: tuple[str, ...] = ()  # here too, because slots are granted before the first heartbeat
    runners: dict[int, HeldRunner] = {}  # by slot
    used_bytes: dict[int, Integer] = {}  # as in `MemoryUsed`, and here for the same reason


class Heartbeat(Message, frozen=True, tag="Pulse"):
    status: Status
    clock: Real


class MemoryUsed(Message, frozen=True):
    used_bytes: dict[int, Integer]  # by slot, of all that use more than they have booked


class Reports(Message, frozen=True):
    slot: Integer
    offset: Integer
    end: Integer
    reports: list[Report]
    clock: Real = 0  # the node's, as it sends this
    unstored: dict[str, str] = {}  # why each of their blobs that the server did not get is missing
    wants_receipt: bool = False  # they are only in memory, and their runner stays until they are safe


class SlotEnded(Message, frozen=True):
    slot: int
    lost_because: str | None
    refused_because: str | None = None  # nothing of it ran, and the node will not run this job
    fault: str | None = None  # nothing of it ran, and the node could set no slot up


FromAgent = Hello | Heartbeat | MemoryUsed | Reports | SlotEnded | NodeRequestDone


class Welcome(Message, frozen=True):
    received: dict[int, int]  # the slots that the node should hold, and how much of each journal is committed
    protocol: int = UNSTATED_PROTOCOL  # the server's


class Received(Message, frozen=True):
    slot: int
    offset: int


class Forget(Message, frozen=True):
    slot: int


class Exit(Message, frozen=True):
    for_good: bool = False  # the node is removed: end its tasks, and delete its files


class Connect(Message, frozen=True):
    """Join the slot's console to the server, by a link of its own."""

    slot: int
    ticket: str


ToAgent = Order | Connect | NodeRequest | Welcome | Received | Forget | Exit | Problem


class OpenAlike(Message, frozen=True):
    """The last `Open` among the messages that travel with it, for another slot. A job's spec is sent once."""

    slot: int
    secret: str | None
    gpus: tuple[str, ...]

    def after(self, last: Open) -> Open:
        return replace(last, slot=self.slot, secret=self.secret, gpus=self.gpus)


@cache
def _to_agent() -> "msgpack.Decoder[list[ToAgent | OpenAlike]]":
    """Made on demand, because a runner has no use for it."""
    return msgpack.Decoder(list[ToAgent | OpenAlike])


def shortened(messages: list[ToAgent]) -> list[ToAgent | OpenAlike]:
    found = list[ToAgent | OpenAlike](messages)
    last = None
    for index, message in enumerate(messages):
        if isinstance(message, Open):
            alike = OpenAlike(message.slot, message.secret, message.gpus)
            if last and alike.after(last) == message:
                found[index] = alike
            last = message
    return found


def for_agent(data: bytes) -> Iterator[ToAgent]:
    last = None
    for message in _to_agent().decode(data):
        if isinstance(message, OpenAlike):
            assert last
            message = message.after(last)
        if isinstance(message, Open):
            last = message
        yield message


def with_recall(recall: Recall, waiting: list[Order]) -> list[Order]:
    """What to send at once when a recall comes behind orders that wait for files.

    A runner gives back a batch that was recalled before it came, so these need none.
    """
    given_back = [Recall(order.slot, order.batch, (0, 0)) for order in waiting if isinstance(order, Run)]
    return [recall, *given_back, *waiting]


def blobs_in(reports: list[Report]) -> set[str]:
    """The blobs that the server must have before it gets these reports."""
    blobs = set()
    for report in reports:
        if isinstance(report, Ended):
            blobs |= {value.digest for value in report.values if type(value) is Blob}
        elif isinstance(report, Made):
            blobs |= blobs_of(report.entries)
        elif isinstance(report, Noted) and type(report.note.value) is Blob:
            blobs.add(report.note.value.digest)
    return blobs

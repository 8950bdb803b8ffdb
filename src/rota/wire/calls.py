"""Messages between an Executor and the server. Either side may repeat any of them after a reconnect."""

from msgspec import Struct

from rota.model.input_limits import Integer
from rota.model.jobs.job import State
from rota.model.jobs.node_setup import Note, SentFile
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import Ending, Value
from rota.model.views import NodeView
from rota.wire.api import Problem


class Message(Struct, frozen=True, tag=True):
    pass


class Add(Message, frozen=True):
    inputs: Inputs


class Cancel(Message, frozen=True):
    spans: list[tuple[Integer, Integer]]
    kill: bool  # also those that have started


class Close(Message, frozen=True):
    """This client will add no more calls."""


class Use(Message, frozen=True):
    """Change how the job uses a node. What is None stays as it is, and files are added."""

    node: str
    version: int  # above that of every earlier change, so that a repeat is known
    cpus: int | None = None
    args: str | None = None
    files: tuple[SentFile, ...] = ()
    paused: bool | None = None
    restart: bool = False
    stop: bool = False  # kill the calls that run there


class Watch(Message, frozen=True):
    """Send `Nodes` from now on."""


class Keep(Message, frozen=True):
    """The job holds this blob as it holds its calls' arguments, though no call may name it yet."""

    blob: str


Command = Add | Cancel | Close | Use | Watch | Keep


class Accepted(Message, frozen=True):
    """The last list of commands is committed. A client sends the next only now, which batches them."""

    open: bool
    refusal: Problem | None = None


class Results(Message, frozen=True):
    cursor: int
    first: int
    stop: int
    ending: Ending
    values: list[Value]
    node: str | None = None
    origin_ending: Ending | None = None  # if they were skipped. `values` are then the origin's too
    cached: bool = False


class Running(Message, frozen=True):
    tasks: dict[int, str]  # and the node of each
    warning: str | None = None  # about the server's disk


class Notes(Message, frozen=True):
    """They come before the results of their calls."""

    cursor: int
    notes: list[Note]


class Nodes(Message, frozen=True):
    """Of those that the job could use, the ones that have come or gone. The first on a link lists all."""

    up: list[NodeView]
    silent: list[str]
    lost: list[str]
    whole: bool


class Finished(Message, frozen=True):
    state: State


ToClient = Accepted | Results | Running | Notes | Nodes | Finished | Problem

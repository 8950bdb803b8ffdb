"""Messages between an Executor and the server. Either side may repeat any of them after a reconnect."""

from msgspec import Struct

from rota.model.jobs import State
from rota.model.tasks import Ending, Value
from rota.model.work import Inputs
from rota.wire.api import Problem


class Message(Struct, frozen=True, tag=True):
    pass


class Add(Message, frozen=True):
    inputs: Inputs


class Cancel(Message, frozen=True):
    spans: list[tuple[int, int]]
    kill: bool  # also those that have started


class Close(Message, frozen=True):
    """This client will add no more calls."""


Command = Add | Cancel | Close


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


class Running(Message, frozen=True):
    tasks: list[int]


class Finished(Message, frozen=True):
    state: State


ToClient = Accepted | Results | Running | Finished | Problem

"""Inputs about slots: what their runners report, and what has passed between them and the server."""

from msgspec import field

from rota.core.inputs import Input
from rota.model.jobs.node_setup import Note
from rota.model.jobs.tasks import Ending, Usage, Value


class TaskStarted(Input[None]):
    slot: int
    batch: int
    task: int
    at: float


class TasksEnded(Input[None]):
    """Neighbouring tasks that ended alike, one for each entry of `usage`."""

    slot: int
    batch: int
    first: int
    ending: Ending
    usage: list[Usage]
    values: list[Value]
    reported: list[bytes] = field(default_factory=list)


class LargeResultsMade(Input[None]):
    """Comes before the ending of those calls. Not stored."""

    slot: int
    sizes: dict[int, int]  # in bytes, by position


class TasksReturned(Input[None]):
    """The batch's tasks from `first` on never started."""

    slot: int
    batch: int
    first: int
    fault: str | None = None  # what is wrong with the node, if that is why


class NoteArrived(Input[bool]):
    """Answers whether the job's client should hear of it."""

    slot: int
    batch: int
    note: Note


class SlotEnded(Input[None]):
    """Its processes are gone. With no reason, it closed as it was told to."""

    slot: int
    lost_because: str | None = None
    fault: str | None = None  # of the node, which could not set it up
    refused_because: str | None = None  # the node will not run this job


class JournalRead(Input[None]):
    """The slot's journal has been taken in up to `offset`. The numbers are for that stretch alone."""

    slot: int
    offset: int
    tasks: int
    busy_s: float
    returned_bytes: int


class BytesSent(Input[None]):
    """To the slot. They are stored with its next report."""

    slot: int
    size_bytes: int


class FilesLost(Input[None]):
    """The server lacks files that the slot's running task wrote. None once an ending has answered for them."""

    slot: int
    because: str | None


class OutputCut(Input[None]):
    """A full disk has cut this task's output short. None once it has ended. Not stored."""

    slot: int
    task: int | None


class WaitsChanged(Input[None]):
    """The slot's task now waits for these jobs, and lends them its CPUs."""

    slot: int
    jobs: frozenset[int]


class ResendCredential(Input[None]):
    slots: list[int]

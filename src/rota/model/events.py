"""What comes out of the core. The store commits these, and only then does the server act on them."""

from msgspec import Struct

from rota.model.cluster.clouds import Charge
from rota.model.cluster.nodes import Node, Slot
from rota.model.cluster.pools import Machine, Pool
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.jobs.job import Job
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.tasks import DependsOn, Ending, StopReason, TaskState, Usage, Value


class JobChanged(Struct, frozen=True):
    job: Job


class TasksChanged(Struct, frozen=True):
    job: int
    runs: list[tuple[int, TaskState]]  # each holds from its position until the next run starts
    merged: list[int]  # positions where no run starts any more


class TasksRetried(Struct, frozen=True):
    job: int
    first: int
    stop: int
    were_skipped: bool


class AttemptsEnded(Struct, frozen=True):
    """Consecutive tasks ended alike. With attempt 0 they were cancelled, skipped or cached, and never started."""

    job: int
    first: int
    stop: int
    attempt: int
    ending: Ending
    final: bool = True
    slot: int | None = None
    usage: list[Usage] = []
    values: list[Value] = []
    reported: list[bytes] = []


class UseChanged(Struct, frozen=True):
    job: int
    use: NodeUse


class NodeChanged(Struct, frozen=True):
    node: Node


class QueueChanged(Struct, frozen=True):
    queue: Queue


class UserChanged(Struct, frozen=True):
    user: User


class ProjectChanged(Struct, frozen=True):
    project: Project


class PoolChanged(Struct, frozen=True):
    pool: Pool
    forgotten: bool = False


class MachineChanged(Struct, frozen=True):
    machine: Machine


class Charged(Struct, frozen=True):
    charge: Charge


class SlotChanged(Struct, frozen=True):
    slot: Slot


class SlotGranted(Struct, frozen=True):
    slot: Slot


class BatchAssigned(Struct, frozen=True):
    slot: Slot
    batch: int
    first: int
    stop: int
    attempt: int
    quick: bool  # its tasks are expected to be short


class BatchRecalled(Struct, frozen=True):
    """The slot should give back what it has not started, and stop a running task that is in `kill`."""

    slot: Slot
    batch: int
    kill: tuple[int, int] = (0, 0)
    reason: StopReason = StopReason.CANCELLED


class SlotReleased(Struct, frozen=True):
    slot: Slot


SlotEvent = SlotGranted | BatchAssigned | BatchRecalled | SlotReleased
JobEvent = JobChanged | TasksChanged | TasksRetried | AttemptsEnded | UseChanged
Event = (
    JobEvent
    | NodeChanged
    | PoolChanged
    | MachineChanged
    | Charged
    | QueueChanged
    | UserChanged
    | ProjectChanged
    | SlotChanged
    | SlotEvent
)


class SavedTasks(Struct, frozen=True):
    array: str | None
    total: int
    runs: list[tuple[int, TaskState]]


class SavedPairing(Struct, frozen=True):
    """For a job that runs after others task by task."""

    array: str | None  # its own
    others: dict[int, SavedTasks]


class SavedJob(Struct, frozen=True):
    """What the store gives back to the core, after a restart or for a retry."""

    job: Job
    runs: list[tuple[int, TaskState]]
    # Of its inputs: where each stops, its weight in bytes, and its node.
    pieces: list[tuple[int, int, str | None]]
    slots: list[Slot]
    uses: list[NodeUse]
    depends_on: DependsOn = {}  # empty if the job has finished
    pairing: SavedPairing | None = None  # only after a restart

"""Inputs about jobs: what their owners ask, and what the server has learnt of their files and credentials."""

from collections.abc import Mapping

from msgspec import Struct

from rota.core.inputs import Input
from rota.model.events import SavedJob, SavedPairing
from rota.model.jobs.job import Answered, Job, JobPolicy, State
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.task_credentials import CredentialState
from rota.model.jobs.tasks import DependsOn, TaskId, Value


class SubmitJob(Input[int]):
    """Answers with the new job's id. The policy must have passed admission."""

    name: str
    owner: str
    policy: JobPolicy
    total: int | None  # of commands. None makes an open job of calls
    finished: Mapping[int | TaskId, State]  # those of its dependencies that have left the core
    parent: int | None = None  # the slot that it is submitted from


class RowsStored(Input[None]):
    """A sweep's rows up to `stop`. Their size bounds its batches."""

    job: int
    stop: int
    weight_bytes: int


class AddCalls(Input[bool]):
    """Answers False if they are a repeat."""

    job: int
    client: str
    first: int
    stop: int
    weight_bytes: int
    node: str | None = None  # the only one where they may run


class AwaitInputs(Input[None]):
    """For calls that have just been added or retried. Every input must exist."""

    job: int
    depends_on: DependsOn
    unsuccessful: frozenset[TaskId]  # the inputs, of jobs that have left the core, which did not succeed


class TakeLookups(Input[dict[TaskId, tuple[TaskId, ...]]]):
    """Answers with calls that now wait only for the cache, each with its inputs. Not stored."""

    most: int


class Hit(Struct, frozen=True):
    value: Value
    reported: bytes


class CacheAnswered(Input[None]):
    job: int
    hits: dict[int, Hit | None]  # by position; None is a miss


class AwaitCounterparts(Input[None]):
    """For tasks that have just been submitted or retried, of a job that runs after others task by task."""

    job: int
    pairing: SavedPairing
    spans: list[range]


class CloseJob(Input[None]):
    """No more calls will come."""

    job: int


class HoldJob(Input[None]):
    job: int
    because: str | None = None


class ReleaseJob(Input[None]):
    job: int


class AlterJob(Input[None]):
    """The policy must have passed admission."""

    job: int
    policy: JobPolicy
    name: str | None = None  # if it gets a new one


class CancelJob(Input[None]):
    job: int
    because: str


class CancelTasks(Input[None]):
    job: int
    span: range
    kill: bool  # also those that have started


class RequeueTasks(Input[int]):
    """Answers with the number of running tasks that will be stopped and wait again."""

    job: int
    spans: list[range]


class ReviveJob(Input[Job]):
    """Take a finished job in again. Unless it gets new work, the next pass lets it go."""

    saved: SavedJob


class RetryTasks(Input[None]):
    job: int
    spans: list[range]
    finished: Mapping[int | TaskId, State]


class UseNode(Input[None]):
    """Change how a job of calls uses one node."""

    job: int
    use: NodeUse
    stop: bool  # the calls that run there


class UpstreamGrew(Input[None]):
    """New calls take inputs that come, directly or not, from further jobs."""

    job: int
    upstream: tuple[int, ...]


class RequestsAnswered(Input[None]):
    """The job's last requests, by which a repeat of one is known."""

    job: int
    answered: tuple[Answered, ...]


class SpecReplaced(Input[None]):
    """The job has other code or files now, so the slots that hold the old get no further task."""

    job: int


class AwaitFiles(Input[None]):
    """Start no task until the files of the jobs that this one runs after are ready."""

    job: int


class FilesDelayed(Input[None]):
    """Not stored."""

    job: int
    of_job: int
    because: str


class FilesArrived(Input[None]):
    job: int


class TaskFilesArrived(Input[None]):
    """Those that these tasks get from their counterparts."""

    job: int
    spans: list[range]


class CredentialChanged(Input[None]):
    job: int
    state: CredentialState

"""A job as the scheduler knows it: who asked for what, and how far it is."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from rota.model.cluster.clouds import NO_CLOUD_OPTIONS, CloudOptions
from rota.model.files.sites import Origin, Site
from rota.model.jobs.notifying import NotifyOn
from rota.model.jobs.task_credentials import CredentialState
from rota.model.jobs.tasks import FINAL, Phase, TaskId
from rota.model.text import folded

DEFAULT_QUEUE = "default"
MAX_EXIT_CODE = 255

ExitCodes = int | tuple[int, ...] | None  # a single one is stored bare


def exit_codes(codes: ExitCodes) -> tuple[int, ...]:
    return (codes,) if isinstance(codes, int) else codes or ()


class Resources(Struct, frozen=True):
    """What each task needs, on each of its nodes. None means that it was not requested."""

    cpus: int = 1
    memory_bytes: int | None = None
    gpus: int | float | None = None  # whole GPUs, or a part of one
    time_s: int | float | None = None
    gpu_memory_bytes: int | None = None  # on each GPU
    nodes: int | None = None  # with 1 too, the task starts as one on several nodes does
    preemptible: bool = False  # it holds all this only while no other job needs it
    disk_bytes: int | None = None  # of scratch disk

    @property
    def node_count(self) -> int:
        return self.nodes or 1

    @property
    def total_cpus(self) -> int:
        return self.node_count * self.cpus

    @property
    def wants_gpus(self) -> bool:
        return bool(self.gpus or self.gpu_memory_bytes)


class Spread(Struct, frozen=True):
    """The request is for all the parts of a task together, and the server shares those out among nodes."""

    parts: int
    memory: bool = True  # or else that is for each node, however many there are
    gpus: bool = True
    prefers_apart: bool = False  # a node for each part, if there are enough


class State(StrEnum):
    WAITING = "waiting"
    HELD = "held"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)

    @classmethod
    def of_task(cls, phase: Phase) -> "State":
        """One that has not finished counts as waiting."""
        return cls(phase.shown) if phase in FINAL else cls.WAITING


class Condition(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    ANY = "any"

    def met_by(self, state: State) -> bool:
        return self is Condition.ANY or (self is Condition.SUCCESS) == (state is State.SUCCEEDED)


class Trouble(StrEnum):
    """Why rota itself has held or cancelled a job, where something depends on it. The words are only shown."""

    CREDENTIAL_EXPIRED = "credential_expired"
    SETUP_FAILED = "setup_failed"  # on every node that it may use


class After(Struct, frozen=True):
    job: int
    on: Condition = Condition.SUCCESS
    each: bool = False  # each task waits only for the one with its number
    task: int | None = None  # the number of the only one that is waited for
    position: int | None = None  # of that task, which the server fills in

    @property
    def awaited(self) -> int | TaskId:
        return self.job if self.position is None else TaskId(self.job, self.position)

    @property
    def name(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}.{self.task}"

    @property
    def subject(self) -> str:
        return f"{'job' if self.task is None else 'task'} {self.name}"


class Constraints(Struct, frozen=True, rename={"ssh_hosts": "farm", "cloud_options": "wish"}):
    """Which nodes a job may use."""

    nodes: tuple[str, ...] = ()  # names, with * and ?
    labels: tuple[str, ...] = ()
    pool: str | None = None
    ssh_hosts: bool = False  # only the hosts that its client brings
    per_host: int | None = None
    exclusive: bool = False  # each task takes a node alone
    origin: Origin = Origin(shared=True)
    snapshot_bytes: int | None = None
    frozen: bool = False  # use the snapshot even where the directory itself is there
    keeps_files: bool = False
    cloud_options: CloudOptions = NO_CLOUD_OPTIONS
    # Patterns, and the CPUs to use where each is the first to match.
    cpus_on: tuple[tuple[str, int], ...] = ()
    chosen: bool = False  # only the nodes that its client picks
    avoided: tuple[str, ...] = ()  # like `nodes`
    forked: bool = False  # its calls are forks of one process on each node, in a directory of the job's own
    every_gpu: bool = False  # an exclusive task gets all of its node's GPUs, whatever it asked for
    needs_directory: bool = False  # its snapshot leaves out data, which is linked in
    container_runtimes: tuple[str, ...] = ()  # it needs one of these

    def in_place(self, site: Site) -> bool:
        return self.forked or (not self.frozen and self.origin.seen_from(site))


class JobPolicy(Struct, frozen=True, rename={"constraints": "where"}):
    """How the submitter wants the job to be scheduled."""

    request: Resources = Resources()
    queue: str = DEFAULT_QUEUE
    retries: int = 0
    rerun: bool = True
    max_running: int | None = None
    after: tuple[After, ...] = ()
    constraints: Constraints = Constraints()
    priority: int = 0  # among its owner's jobs
    urgent: bool = False  # an admin has put it ahead of everyone's
    alone: bool = False  # no other job runs on its nodes while it lasts
    client_timeout_s: float | None = None  # if not the server's
    from_queue: tuple[str, ...] = ()  # the parts of the request that are the queue's defaults
    interactive: bool = False  # it has a terminal
    again_on: ExitCodes = None  # with which a task asks to be run again
    hold_on: ExitCodes = None  # the same, once someone has released the job
    unlimited: tuple[str, ...] = ()  # the parts of the request for which it wants no limit, and so no default
    begin_at: float | None = None  # no task starts before this time
    cache: bool = False  # a call that an earlier one has answered does not run
    notify_on: tuple[NotifyOn, ...] = ()
    resume: int = 0  # how often a task may go on after its time limit
    max_memory_bytes: int | None = None  # up to which a task that runs out of memory gets twice as much
    spread: Spread | None = None  # only until it is admitted
    project: str | None = None  # that it is charged to

    def request_after(self, doublings: int) -> Resources:
        """For a task whose memory has been doubled so often."""
        request = self.request
        if not (doublings and request.memory_bytes and self.max_memory_bytes):
            return request
        return replace(request, memory_bytes=min(request.memory_bytes << doublings, self.max_memory_bytes))

    @property
    def after_as_whole(self) -> tuple[After, ...]:
        """The dependencies that all its tasks wait for together."""
        return tuple(after for after in self.after if not after.each)

    @property
    def needed_by_task(self) -> list[int]:
        """The jobs in which a task that does not succeed has the one with its number skipped."""
        return [after.job for after in self.after if after.each and after.on is Condition.SUCCESS]

    @property
    def has_retries(self) -> bool:
        """Whether a task that does not succeed may get another attempt, for no fault of its node."""
        is_stopped_early = self.resume or self.max_memory_bytes or self.request.preemptible
        return bool(self.retries or self.again_on or self.hold_on or is_stopped_early)


class Counts(Struct, frozen=True):
    total: int = 0
    waiting: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed + self.cancelled


class Answered(Struct, frozen=True, array_like=True):
    """A request that has changed a job, so that a repeat of it after a lost reply does not."""

    key: str  # made by the client
    tasks: int  # that it applied to
    batches: int  # the job's count at that time


class Job(Struct, frozen=True, rename={"policy": "terms", "credential": "proxy"}):
    id: int
    name: str
    owner: str
    policy: JobPolicy
    submitted_at: float
    calls: bool = False  # Python calls, as against commands
    state: State = State.WAITING
    tasks: Counts = Counts()
    started_at: float | None = None
    ended_at: float | None = None
    waits_for: tuple[After, ...] = ()  # the dependencies not yet met
    held: bool = False
    held_because: str | None = None  # if rota held it, and not a person
    open: bool = False  # a client may still add calls
    writer: str = ""  # the client that added calls last
    cancelled_because: str | None = None
    batches: int = 0  # how many were ever sent, which numbers the next
    ready_at: float | None = None  # since when it could have run, and has not
    credential: CredentialState | None = None
    requeued: tuple[int, ...] = ()  # running tasks that are being stopped, to wait again
    # The spans of tasks that were cancelled because a dependency failed, and that its retry brings back.
    stranded: tuple[tuple[int, int], ...] = ()
    awaits_files: bool = False  # of the jobs that it runs after
    had_directory: bool = False  # a slot of it could write to the submit directory itself
    ancestors: tuple[int, ...] = ()  # the slot whose task submitted it, and those above that one
    answered: tuple[Answered, ...] = ()  # the last few
    held_for: Trouble | None = None
    cancelled_for: Trouble | None = None
    inherits_by_task: bool = False  # each task also awaits the files of those that it alone runs after
    upstream: tuple[int, ...] = ()  # jobs whose calls its own take as inputs, directly or not; maybe itself
    charged_after: int = 0  # if it got its project at a retry: the slots up to this one count for none


class JobFilter(Struct, frozen=True):
    """Which jobs to list. The times are those of submission."""

    owner: str | None = None
    name: str | None = None
    queue: str | None = None
    states: frozenset[State] = frozenset()
    since: float = 0
    until: float = float("inf")
    ended_since: float = 0  # for those that have finished
    search: str = ""  # words, each a part of its name or all of its owner's or its id
    failing: bool = False  # some of its tasks have failed
    project: str | None = None

    def passes(self, job: Job) -> bool:
        return (
            (not self.states or job.state in self.states)
            and self.owner in (None, job.owner)
            and self.name in (None, job.name)
            and self.queue in (None, job.policy.queue)
            and self.project in (None, job.policy.project)
            and self.since <= job.submitted_at < self.until
            and (job.tasks.failed > 0 or not self.failing)
            and self.finds(job.id, job.name, job.owner)
        )

    def finds(self, key: int, name: str, owner: str) -> bool:
        if not self.search:
            return True
        name = folded(name)
        wholes = folded(owner), str(key)
        return all(word in name or word in wholes for word in folded(self.search).split())

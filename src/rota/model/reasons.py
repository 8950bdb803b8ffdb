"""Why a job's tasks wait."""

import time
from typing import Literal

from msgspec import Struct

from rota.model.jobs.job import After, Condition, Trouble
from rota.model.units import counted, format_gpus, format_size

Limited = Literal["cpus", "memory_bytes", "gpus", "jobs"]
Resource = Literal["cpus", "memory_bytes", "disk_bytes"]


def amount(resource: Resource, count: int) -> str:
    if resource == "cpus":
        return counted(count, "CPU")
    return f"{format_size(count)} of {'memory' if resource == 'memory_bytes' else 'scratch disk'}"


class _Reason(Struct, frozen=True, tag_field="kind"):
    pass


class _Lack(_Reason, frozen=True, kw_only=True):
    waiter: int | None = None  # a job that holds what is lacking, in a task that itself waits in rota

    def _and_waiter(self, said: str) -> str:
        if self.waiter is None:
            return said
        return f"{said} while job {self.waiter} waits in rota: a waiting task lends only CPUs, and only to its own jobs"


class Held(_Reason, frozen=True, tag="held"):
    because: str | None = None
    trouble: Trouble | None = None

    def __str__(self) -> str:
        verb = "renew" if self.trouble is Trouble.CREDENTIAL_EXPIRED else "release"
        because = f", because {self.because}" if self.because else ""
        return f"held until `rota {verb}`{because}"


_VERBS = {Condition.SUCCESS: "succeed", Condition.FAILURE: "fail", Condition.ANY: "end"}


class Dependency(_Reason, frozen=True, tag="dependency"):
    after: After
    files: str | None = None  # the job has ended, and this keeps its files from being here

    def __str__(self) -> str:
        if self.files:
            return f"waits for the files of {self.after.subject}: {self.files}"
        return f"waits for {self.after.subject} to {_VERBS[self.after.on]}"


class AwaitsTask(_Reason, frozen=True, tag="task"):
    """Of the first task that waits for the one with its number in another job."""

    task: str
    awaited: str
    on: Condition
    files: str | None = None  # as for a whole job
    more_tasks: int = 0  # that wait so too

    def __str__(self) -> str:
        what = (
            f"the files of {self.awaited}: {self.files}"
            if self.files
            else f"{self.awaited} to {_VERBS[self.on]}"
        )
        more = f"; {self.more_tasks + 1:,} tasks in all wait for theirs" if self.more_tasks else ""
        return f"task {self.task} waits for {what}{more}"


class BeginTime(_Reason, frozen=True, tag="begin_time"):
    at: float

    def __str__(self) -> str:
        return f"waits until {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(self.at))}, its begin time"


class AwaitsInput(_Reason, frozen=True, tag="input"):
    """Of the first call that waits for the results of others."""

    call: str
    input: str
    more_inputs: int = 0  # that it waits for too
    more_calls: int = 0  # that wait for inputs too

    def __str__(self) -> str:
        said = f"call {self.call} waits for its input {self.input}"
        if self.more_inputs:
            said += f" and {self.more_inputs:,} more"
        if self.more_calls:
            said += f"; {counted(self.more_calls + 1, 'call')} in all wait for inputs"
        return said


class NoCalls(_Reason, frozen=True, tag="no_calls"):
    def __str__(self) -> str:
        return "waits for its client to submit calls"


class Backoff(_Reason, frozen=True, tag="backoff"):
    tasks: int

    def __str__(self) -> str:
        return f"pauses before it retries {counted(self.tasks, 'task')}"


class MaxRunning(_Reason, frozen=True, tag="max_running"):
    limit: int

    def __str__(self) -> str:
        return f"may run only {counted(self.limit, 'task')} at once"


class InLine(_Reason, frozen=True, tag="in_line"):
    def __str__(self) -> str:
        return "next in line on the slots that it holds"


class NoNode(_Reason, frozen=True, tag="no_node", rename={"ssh_hosts": "farm"}):
    """No node that the job may use is connected."""

    ssh_hosts: bool = False
    chosen: bool = False
    queue: str | None = None  # set if the cluster has nodes, but not there for this owner
    queue_is_empty: bool = False
    cloud: bool = False

    def __str__(self) -> str:
        if self.cloud:
            return "needs a cloud's machine, and its queue has no cloud for it; `rota pools` lists them"
        if self.ssh_hosts:
            return "none of its hosts is connected; if that lasts, `rota release` logs in to them again"
        if self.chosen:
            return "no node that matches --node and --label is connected"
        if self.queue_is_empty:
            return f"queue {self.queue} has no nodes; `rota nodes set --queue` gives it some"
        if self.queue:
            return f"no node that runs its owner's jobs is connected in queue {self.queue}"
        return "no node is connected; `rota agent` starts one"


class Unavailable(_Reason, frozen=True, tag="unavailable"):
    node: str
    why: str

    def __str__(self) -> str:
        return f"{self.node} {self.why}"


class NoCapacity(_Lack, frozen=True, tag="no_room"):
    resource: Resource
    needed: int
    free: int
    node: str
    is_guess: bool = False  # the job has booked no memory
    unbooked_bytes: int = 0  # what is used on the node beyond all bookings
    holders: tuple[int, ...] = ()  # the jobs that hold most of it there
    for_shells: bool = False  # it has more free, which is kept for interactive jobs

    def __str__(self) -> str:
        needed = amount(self.resource, self.needed)
        free = amount(self.resource, max(self.free, 0))
        needs = f"has no --mem, and is expected to use {needed}" if self.is_guess else f"needs {needed}"
        said = f"{needs}; {self.node} has {free} free"
        if self.for_shells:
            said += ", besides what it keeps for shells"
        if self.unbooked_bytes and self.waiter is None:
            users = "other files" if self.resource == "disk_bytes" else "tasks without --mem"
            said += f", as {users} take {format_size(self.unbooked_bytes)}"
        if self.holders and self.waiter is None:
            jobs = ", ".join(map(str, self.holders))
            said += (
                f"; job {jobs} holds the rest"
                if len(self.holders) == 1
                else f"; the largest holders are jobs {jobs}"
            )
        return self._and_waiter(said)


class NoGpus(_Lack, frozen=True, tag="no_gpus"):
    needed: float | None
    memory_bytes: int | None
    free: float  # whole GPUs or, if a part is needed, the most that one has left
    node: str
    busy_outside: int = 0
    mig_instances: int = 0  # that do not count, since several GPUs are needed

    def __str__(self) -> str:
        outside = f", and other programs use {self.busy_outside}" if self.busy_outside else ""
        needed = describe_gpus(self.needed, self.memory_bytes)
        free = f"{format_gpus(self.free)} free{outside}{without_mig(self.mig_instances > 0)}"
        return self._and_waiter(f"needs {needed}; {self.node} has {free}")


class TooLarge(_Reason, frozen=True, tag="too_large"):
    """No connected node could run it even when empty."""

    lack: NoCapacity | NoGpus  # of the one that comes closest, if it were empty

    def __str__(self) -> str:
        lack = self.lack
        if isinstance(lack, NoGpus):
            needed = describe_gpus(lack.needed, lack.memory_bytes)
            most = f"{lack.free:g} such" if lack.memory_bytes else format_gpus(lack.free)
            most += without_mig(lack.mig_instances > 0)
        else:
            needed = amount(lack.resource, lack.needed)
            most = amount(lack.resource, lack.free)
        return f"needs {needed}, and no node is large enough: {lack.node} comes closest, with {most}"


class TooFewNodes(_Reason, frozen=True, tag="too_few_nodes"):
    """Of those that can run together."""

    needed: int
    free: int  # that could start its part now
    usable: int  # that could if they were empty

    def __str__(self) -> str:
        if self.usable < self.needed:
            return f"needs {self.needed} nodes at once, and only {self.usable} could take it even when empty"
        return f"needs {self.needed} nodes at once, and {self.free} of {self.usable} could take it now"


class Preempting(_Reason, frozen=True, tag="preempting"):
    tasks: int
    jobs: tuple[int, ...]  # the first few

    def __str__(self) -> str:
        jobs = f"job{'s' * (len(self.jobs) > 1)} {', '.join(map(str, self.jobs))}"
        return f"has preempted {counted(self.tasks, 'task')} of {jobs}, and starts when the place is free"


class NotEmpty(_Lack, frozen=True, tag="not_empty"):
    node: str
    jobs: int

    def __str__(self) -> str:
        return self._and_waiter(f"needs a node alone; {self.node} runs {counted(self.jobs, 'job')}")


class OverLimit(_Lack, frozen=True, tag="limit"):
    what: Limited
    limit: int
    held: float
    needed: float
    user: str | None  # None for a limit on a project, or on all of a queue
    queue: str | None  # None for a limit on all queues together
    project: str | None = None

    @property
    def rule(self) -> str:
        if self.what == "memory_bytes":
            most = amount(self.what, self.limit)
        else:
            most = counted(self.limit, {"cpus": "CPU", "gpus": "GPU", "jobs": "running job"}[self.what])
        if self.project:
            return f"project {self.project} may have {most}"
        if not self.user:
            return f"queue {self.queue} may have {most} in all"
        where = f" in queue {self.queue}" if self.queue else ""
        return f"{self.user} may have {most}{where}"

    @property
    def need(self) -> str:
        if self.what == "memory_bytes":
            return format_size(int(self.needed)) if self.needed > 1 else "some"
        return "a part of one" if 0 < self.needed <= 0.001 else f"{self.needed:g}"

    def __str__(self) -> str:
        if not self.held:
            return self._and_waiter(f"{self.rule}, and the job needs {self.need}")
        held = format_size(int(self.held)) if self.what == "memory_bytes" else f"{self.held:g}"
        return self._and_waiter(f"{self.rule}, has {held}, and needs {self.need} more")


class BehindOwn(_Reason, frozen=True, tag="behind_own"):
    job: int

    def __str__(self) -> str:
        return f"its owner's job {self.job} is ahead, and needs what is left under their limits"


class BehindOther(_Reason, frozen=True, tag="behind_other"):
    """Under a limit that their owners share."""

    job: int
    scope: str  # in words

    def __str__(self) -> str:
        return f"job {self.job} is ahead, and needs what is left under the limits of {self.scope}"


class Reserved(_Reason, frozen=True, tag="reserved"):
    node: str
    job: int
    free_at: float | None = None  # when that job is expected to start; None if nothing may pass it

    def __str__(self) -> str:
        if self.free_at is None:
            return f"{self.node} has free capacity, but job {self.job} is ahead"
        return f"the free capacity on {self.node} is reserved for job {self.job}, which this job could delay"


class Vacating(_Reason, frozen=True, tag="vacating"):
    """It, or a job ahead of it, has claimed the capacity of slots that are closing."""

    def __str__(self) -> str:
        return "waits a moment for other slots to close"


class Scaling(_Reason, frozen=True, tag="pool"):
    """What a pool that could run the job is doing."""

    pool: str
    state: str
    message: str

    def __str__(self) -> str:
        return f"pool {self.pool} {self.message}"


def without_mig(has_instances: bool) -> str:
    return " (MIG instances do not count, as a task can use only one)" if has_instances else ""


def describe_gpus(gpus: float | None, memory_bytes: int | None) -> str:
    if not memory_bytes:
        return format_gpus(gpus or 0)
    memory = format_size(memory_bytes)
    return f"{format_gpus(gpus)} with {memory}" if gpus else f"{memory} on a GPU"


OfJob = (
    Held
    | Dependency
    | AwaitsTask
    | BeginTime
    | AwaitsInput
    | NoCalls
    | Backoff
    | MaxRunning
    | InLine
    | OverLimit
    | BehindOwn
    | BehindOther
    | NoNode
    | TooLarge
    | TooFewNodes
    | Preempting
    | Vacating
    | Scaling
)
OfLimits = OverLimit | BehindOwn | BehindOther
Lack = NoCapacity | NoGpus | NotEmpty
OfNode = Unavailable | Lack | Reserved
Reason = OfJob | OfNode

"""The states of a task, and how its attempts end."""

import re
import signal
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from rota.errors import UsageError
from rota.model.input_limits import Integer, Real


class Phase(StrEnum):
    BLOCKED = "blocked"  # until the tasks that it depends on have succeeded
    READY = "ready"
    BACKOFF = "backoff"
    SENT = "sent"  # on a slot: running, or next in line there
    WITHDRAWING = "withdrawing"  # on a slot, and cancelled unless it has started
    STOPPING = "stopping"  # on a slot, and cancelled even if it has started
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"  # a task that it depends on did not succeed. Users see it as cancelled

    @property
    def shown(self) -> str:
        """The name of a final one among a job's states."""
        return Phase.CANCELLED.value if self is Phase.SKIPPED else self.value


ON_SLOT = (Phase.SENT, Phase.WITHDRAWING, Phase.STOPPING)
UNSUCCESSFUL = (Phase.FAILED, Phase.CANCELLED, Phase.SKIPPED)
FINAL = (Phase.SUCCEEDED, *UNSUCCESSFUL)


class TaskId(Struct, frozen=True, order=True, array_like=True, gc=False):
    job: Integer
    position: Integer

    @property
    def as_call(self) -> str:
        """As users name it. Calls are numbered from 1."""
        return f"{self.job}.{self.position + 1}"


# Stands for an input that its own client could not submit.
NEVER_SUBMITTED = TaskId(0, 0)
# By position, the calls whose results a call takes: its inputs.
DependsOn = dict[Integer, tuple[TaskId, ...]]


def spans_of(positions: Iterable[int]) -> list[range]:
    return joined(range(position, position + 1) for position in positions)


def joined(spans: Iterable[range]) -> list[range]:
    """In order, with those that touch or overlap made one."""
    found: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if found and span.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


def without(spans: list[range], others: list[range]) -> list[range]:
    """Both are as `joined` gives them."""
    left = []
    index = 0
    for span in spans:
        first = span.start
        while index < len(others) and others[index].start < span.stop:
            left.append(range(first, others[index].start))
            first = max(first, others[index].stop)
            if first > span.stop:
                break
            index += 1
        left.append(range(first, span.stop))
    return list(filter(None, left))


class TaskState(Struct, frozen=True):
    """Neighbouring tasks are mostly in the same state, so one value describes a whole run of them."""

    phase: Phase
    attempts: int = 0  # that have ended
    failures: int = 0  # spent from the user's retries
    losses: int = 0  # spent from the infrastructure's
    slot: int = 0
    batch: int = 0
    resumes: int = 0  # spent from the job's, after time limits
    doublings: int = 0  # of its memory

    def off_slot(self, phase: Phase, **changes: int) -> "TaskState":
        """To run again, with what is left of its budgets."""
        return replace(self, phase=phase, slot=0, batch=0, **changes)


class Cause(StrEnum):
    SUCCESS = "success"
    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    EXCEPTION = "exception"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    CANCELLED = "cancelled"
    COULD_NOT_START = "could_not_start"
    FILES_LOST = "files_lost"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"
    DEPENDENCY = "dependency"  # it did not start, for want of another task's success

    @property
    def words(self) -> str:
        return "nonzero exit code" if self is Cause.EXIT_CODE else self.replace("_", " ")


class Ending(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    exit_code: Integer | None = None
    signal: Integer | None = None
    error_type: str | None = None
    detail: str | None = None
    origin: TaskId | None = None  # of a skipped call: the one whose end kept it from running
    edited: tuple[str, ...] = ()  # the files of its code that had changed since the submit, when it started
    node_ends: bool = False  # it was stopped because its node is about to be taken back

    @property
    def kind(self) -> str:
        if self.cause is Cause.EXIT_CODE:
            return f"exit code {self.exit_code}"
        if self.cause is Cause.SIGNAL:
            names = {known.value: f" ({known.name})" for known in signal.Signals}
            return f"signal {self.signal}{names.get(self.signal or 0, '')}"
        return self.error_type or self.cause.words

    @property
    def public_kind(self) -> str:
        """The same, with nothing that the user's code wrote."""
        return self.cause.words if self.error_type else self.kind

    @property
    def message(self) -> str:
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


class StopReason(StrEnum):
    """Why an attempt is stopped. The server gives the first six, and the node finds the others, as a rule."""

    CANCELLED = "cancelled"
    REQUEUED = "requeued"
    DRAINED = "drained"
    PREEMPTED = "preempted"
    FINISHED = "finished"  # the command has succeeded, on the first of its nodes
    PEER_FAILED = "peer_failed"  # it has ended otherwise, on any other of its nodes
    NODE_ENDS = "node_ends"  # its pool's engine is about to take the machine back
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"  # it is over a limit, or the kernel has killed part of it
    EVICTED = "evicted"  # its node is short of memory


# Whether a cancelled attempt's task runs again is the server's to decide, so a runner reports them all alike.
_CAUSE_OF_STOP = {
    StopReason.CANCELLED: Cause.CANCELLED,
    StopReason.REQUEUED: Cause.CANCELLED,
    StopReason.DRAINED: Cause.CANCELLED,
    StopReason.PREEMPTED: Cause.PREEMPTED,
    StopReason.FINISHED: Cause.SUCCESS,
    StopReason.PEER_FAILED: Cause.CANCELLED,
    StopReason.NODE_ENDS: Cause.NODE_LOST,
    StopReason.TIME_LIMIT: Cause.TIME_LIMIT,
    StopReason.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
    StopReason.EVICTED: Cause.OUT_OF_MEMORY,
}


class Stop(Struct, frozen=True):
    """Ends an attempt early: its processes get the signal, and are killed if they outlast the grace."""

    reason: StopReason
    signal: str  # by name
    grace_s: float
    detail: str | None = None  # for the user
    # The signal only interrupts a call, whose own outcome counts if it ends within the grace. An ordinary stop follows.
    spares_worker: bool = False
    notice_s: float = 0  # the job's warning signal comes this long before

    @property
    def ending(self) -> Ending:
        return Ending(
            _CAUSE_OF_STOP[self.reason], detail=self.detail, node_ends=self.reason is StopReason.NODE_ENDS
        )


def parse_signal(given: str) -> str:
    """Its full name, from that, the name without SIG, or its number."""
    names = {str(known.value): known.name for known in signal.Signals}
    name = names.get(given) or "SIG" + given.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__:
        raise UsageError(f"{given[:40]!r} is not a signal", "write it like TERM, USR1 or 10")
    return name


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """What one attempt took. None means that it could not be measured."""

    started_at: Real
    wall_s: Real
    cpu_s: Real | None = None
    peak_memory_bytes: Integer | None = None


class PartEnded(Struct, frozen=True):
    """How an attempt on several nodes has ended on one of them."""

    node_rank: int
    ending: Ending
    usage: Usage
    reported: list[bytes] = []


class Stream(StrEnum):
    STDOUT = "stdout"
    STDERR = "stderr"


DIGEST = re.compile(r"[0-9a-f]{64}")


class Blob(Struct, frozen=True, array_like=True):
    digest: str


# A pickle, or the blob that holds one.
Value = bytes | Blob

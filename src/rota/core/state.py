"""The cluster as the core holds it: unfinished jobs, their slots, and the nodes.

Each live object wraps a frozen record, which is what gets stored, with indexes that are rebuilt from
the records after a restart. Whatever changes a job or slot marks it touched, and `step` does the rest.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from rota.core.taskmap import TaskMap
from rota.model.events import Event
from rota.model.jobs import Job, Where
from rota.model.nodes import Node, Slot, Status
from rota.model.tasks import Phase


class Now(NamedTuple):
    wall: float  # for records
    monotonic: float  # for deadlines


@dataclass(frozen=True)
class Policy:
    lost_after_s: float = 120
    lease_s: float = 30
    bench_s: float = 30
    keep_warm_s: float = 60
    first_backoff_s: float = 1
    max_backoff_s: float = 300
    max_reruns: int = 3


@dataclass(frozen=True)
class Bench:
    until: float
    why: str
    job: int | None  # whose failures led to it
    certain: bool


@dataclass(slots=True, eq=False)
class LiveNode:
    record: Node
    connected: bool = False
    status: Status | None = None
    bench: Bench | None = None
    benchings: int = 0  # since its last success
    cpus_used: int = 0
    memory_used_bytes: int = 0
    slots: dict[int, "LiveSlot"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class LiveSlot:
    record: Slot
    job: "LiveJob"
    node: LiveNode
    batches: dict[int, range] = field(default_factory=dict)  # what has not ended or come back, oldest first
    late: bool = False  # its task is taking long, so nothing is sent ahead


@dataclass(slots=True, eq=False)
class LiveJob:
    record: Job
    tasks: TaskMap
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    idle: dict[int, LiveSlot] = field(default_factory=dict)  # open, with no batch
    busy: dict[int, LiveSlot] = field(default_factory=dict)
    shallow: dict[int, LiveSlot] = field(default_factory=dict)  # busy, with room for one batch more
    task_s: float | None = None  # how long its tasks have been taking
    cuts: list[int] = field(default_factory=list)  # positions that no batch spans, which bounds its bytes
    uncut_bytes: int = 0
    in_lane: bool = False
    streaks: dict[str, int] = field(default_factory=dict)  # failures in a row, by node
    proven: set[str] = field(default_factory=set)  # nodes where a task has succeeded

    @property
    def can_start(self) -> bool:
        """Whether one more task may start, given a slot."""
        record = self.record
        if record.held or record.waits_for or not self.tasks.counts[Phase.READY]:
            return False
        return record.terms.max_running is None or len(self.busy) < record.terms.max_running


# Jobs in one lane need the same, so when the first does not fit, none does.
Lane = tuple[str, str, int, int, Where, int]  # queue, owner, CPUs, memory, where, and maybe the job itself


@dataclass(slots=True)
class Cluster:
    policy: Policy = Policy()
    last_job: int = 0
    last_slot: int = 0
    jobs: dict[int, LiveJob] = field(default_factory=dict)
    nodes: dict[str, LiveNode] = field(default_factory=dict)
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    lanes: dict[Lane, list[int]] = field(default_factory=dict)  # heaps of the ids of jobs that want a slot
    dependents: dict[int, list[int]] = field(default_factory=dict)
    replan: bool = False  # room or demand has changed since the last placement

    # Deadlines. The warm slots are in deadline order, because they all wait equally long.
    backoffs: list[tuple[float, int, int, int, int]] = field(default_factory=list)  # at, job, span, attempts
    warm_until: dict[int, float] = field(default_factory=dict)
    silent_until: dict[str, float] = field(default_factory=dict)
    benched: dict[str, LiveNode] = field(default_factory=dict)

    events: list[Event] = field(default_factory=list)
    touched_jobs: dict[int, LiveJob] = field(default_factory=dict)
    touched_slots: dict[int, LiveSlot] = field(default_factory=dict)

    def change_job(self, job: LiveJob, **changes: Any) -> None:
        if changes:
            job.record = replace(job.record, **changes)
        self.touched_jobs[job.record.id] = job

    def change_slot(self, slot: LiveSlot, **changes: Any) -> None:
        """Apply changes, and file the slot under what it can take now."""
        job, key = slot.job, slot.record.id
        if changes:
            slot.record = replace(slot.record, **changes)
            self.touched_slots[key] = slot
        for index, belongs in (
            (job.idle, not slot.batches and not slot.record.closing),
            (job.busy, slot.batches),
            (job.shallow, len(slot.batches) == 1 and not slot.late and not slot.record.closing),
        ):
            if belongs:
                index[key] = slot
            else:
                index.pop(key, None)
        if key not in job.idle:
            self.warm_until.pop(key, None)
        self.touched_jobs[job.record.id] = job

    def touch_node(self, node: LiveNode) -> None:
        """What the node can take has changed."""
        self.replan = True
        for slot in node.slots.values():
            self.change_job(slot.job)

    def add_slot(self, record: Slot) -> LiveSlot:
        slot = LiveSlot(record, self.jobs[record.job], self.nodes[record.node])
        self.slots[record.id] = slot.job.slots[record.id] = slot.node.slots[record.id] = slot
        self._charge(slot, 1)
        return slot

    def remove_slot(self, slot: LiveSlot, now: Now) -> None:
        self.change_slot(slot, closing=True, ended_at=now.wall, running=None, running_since=None)
        for index in (self.slots, slot.job.slots, slot.node.slots):
            del index[slot.record.id]
        self._charge(slot, -1)
        self.replan = True

    def _charge(self, slot: LiveSlot, sign: int) -> None:
        request = slot.job.record.terms.request
        slot.node.cpus_used += sign * request.cpus
        slot.node.memory_used_bytes += sign * (request.memory_bytes or 0)

"""Unfinished jobs, nodes, and the slots that join them."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.state.taskmap import TaskMap
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.nodes import WHOLE, Allocation, Cpu, Node, Slot, Status
from rota.model.jobs.job import Constraints, Job, Resources
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.tasks import Phase

_LEAST_BYTES, _LEAST_PARTS = 128 << 20, 16


@dataclass(frozen=True)
class Quarantine:
    until: float
    why: str
    job: int | None  # whose failures led to it
    certain: bool
    owner: str | None = None  # only this user's jobs keep away, until a second user's fail there too


class Death(NamedTuple):
    """Of an attempt, by a signal."""

    node: str
    how: str
    after_s: float


@dataclass(slots=True, eq=False)
class LiveNode:
    record: Node
    connected: bool = False
    outdated: bool = False  # its agent is of the previous release
    status: Status | None = None
    quarantine: Quarantine | None = None
    benchings: int = 0  # since its last success
    used_at: float | None = None  # when it last got a batch or ended one
    has_worked: bool = False
    keep_alive_s: float | None = None  # what the job of its last slot asked for
    kept_for: int | None = None  # the job that is to have it alone
    blameless: bool = False  # it is being taken away on purpose, so its tasks lose nothing but time
    broke: frozenset[str] = frozenset()  # on a shared cloud machine, the users whose budget is spent
    busy_gpus: frozenset[str] = frozenset()  # those that other programs use
    looking: set[str] = field(default_factory=set)  # for these submit directories, by their first keys
    taken: Tally = field(default_factory=Tally)
    unbooked_bytes: int = 0  # of the memory that is taken
    slots: dict[int, "LiveSlot"] = field(default_factory=dict)
    holders: dict[Cpu, list[int]] = field(default_factory=dict)  # the slots of each lent CPU, oldest first

    @property
    def awaits_upgrade(self) -> bool:
        """A host that was borrowed for one job has the release of that job's client, and may finish the job."""
        return self.outdated and self.record.grant.job is None

    def needed_bytes(self, expected_bytes: int) -> int:
        """What a task that books no memory must find free. A guess never keeps it off a node that is nearly empty."""
        total = self.record.memory_bytes
        least = min(total // (_LEAST_PARTS * self.record.cpus), _LEAST_BYTES)
        return max(min(expected_bytes, total * 3 // 4), least)

    def cpus_by_user(self) -> Counter[str]:
        held = Counter[str]()
        for slot in self.slots.values():
            held[slot.job.record.owner] += slot.counted.cpus
        return held


@dataclass(slots=True, eq=False)
class Reservation:
    """A waiting job's claim on a node. It lasts from pass to pass, until the job gets a slot."""

    node: LiveNode
    since: float
    on_node_since: float
    at: float = math.inf  # when the node is expected to have room
    slips: int = 0
    firm: bool = False


@dataclass(slots=True, eq=False)
class LiveSlot:
    record: Slot
    job: "LiveJob"
    node: LiveNode
    counted: Allocation  # what the node's and its owner's tallies hold for it
    batches: dict[int, range] = field(default_factory=dict)  # what has not ended or come back, oldest first
    late: bool = False  # its task is taking long, so nothing is sent ahead
    fed_at: float = 0  # when it last got a batch
    expected_s: float | None = None  # how long that was expected to take
    lent_by: tuple[Reservation, ...] = ()  # the firm ones that it promised not to delay
    turn_since: float = 0  # when placement last gave it its room
    news: int = 0  # the cluster's count at that time
    retired: bool = False  # an anchor that gets no more forks, and closes after those that it has
    sent_bytes: int = 0  # since its record last changed
    cut_task: int | None = None  # the one whose output a full disk has cut short
    used_bytes: int | None = None  # of memory, if that is known to be more than it has booked
    peak_bytes: int = 0  # the most of that, since a task last ended
    expected_bytes: int = 0  # its job's, at that time
    awaits: frozenset[int] = frozenset()  # the jobs that its task waits for

    def lends_to(self, job: "LiveJob") -> bool:
        """While it waits."""
        is_related = job.record.id in self.awaits or self.record.id in job.record.ancestors
        return bool(self.awaits) and is_related and job.user is self.job.user and job is not self.job

    def count(self) -> Allocation:
        allocation, key = self.record.allocation, self.record.id
        if lent := sum(self.node.holders.get(cpu, [key])[0] != key for cpu in allocation.borrowed):
            allocation = replace(
                allocation, cpus=allocation.cpus - lent, cost=max(allocation.cost - lent * WHOLE, 0)
            )
        memory_bytes = max(allocation.memory_bytes, self.used_bytes or 0)
        if not allocation.memory_bytes and allocation.setup_round is None:
            guess_bytes = self.node.needed_bytes(self.expected_bytes)
            is_measured = self.used_bytes is not None
            memory_bytes = max(
                memory_bytes, min(guess_bytes, self.expected_bytes) if is_measured else guess_bytes
            )
        return replace(allocation, memory_bytes=memory_bytes)


@dataclass(slots=True, eq=False)
class LiveJob:
    record: Job
    tasks: TaskMap
    user: LiveUser
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    idle: dict[int, LiveSlot] = field(default_factory=dict)  # open, with no batch
    busy: dict[int, LiveSlot] = field(default_factory=dict)
    shallow: dict[int, LiveSlot] = field(default_factory=dict)  # busy, with room for one batch more
    task_s: float | None = None  # how long its tasks have been taking
    cuts: list[int] = field(default_factory=list)  # positions that no batch spans, which bounds its bytes
    uncut_bytes: int = 0
    typical_s: float | None = None  # the same, smoothed, for forecasts
    expected_bytes: int = 0  # how much memory its next task will use, if it books none
    last_needed_bytes: int = 0
    scheduling_class: "SchedulingClass | None" = None
    ticket: "Ticket | None" = None  # its entry there; any other of its entries is stale
    apart: bool = False  # it has been served, so it is no longer like the jobs that it waited with
    served: float = 0  # when it last got a batch, by the cluster's count
    reservation: Reservation | None = None
    refused_by: dict[str, str] = field(default_factory=dict)  # nodes that will not run it, and why
    streaks: dict[str, int] = field(default_factory=dict)  # failures in a row, by node
    proven: set[str] = field(default_factory=set)  # nodes where a task has succeeded
    deaths: dict[int, Death] = field(default_factory=dict)  # by task, the last that was put down to a host
    own_death: Death | None = None  # one that its tasks bring about themselves
    uses: dict[str, NodeUse] = field(default_factory=dict)
    setup_slots: dict[str, LiveSlot] = field(default_factory=dict)  # by node. They are not among its `slots`
    notes: int = 0  # counts those since the server started
    files_trouble: tuple[int, str] | None = None  # the job whose files it awaits, and what holds them up

    @property
    def sort(self) -> "Sort":
        return self.record.owner, self.record.policy.request, self.record.policy.constraints

    @property
    def is_sweep(self) -> bool:
        return self.record.calls or self.tasks.total > 1

    def can_start_on(self, node: str) -> bool:
        """The same, for a slot on this node."""
        if self.record.policy.constraints.forked and not self.is_set_up(node):
            return False
        return self.can_start and (not self.tasks.pins or self.tasks.has_ready(node))

    def is_set_up(self, node: str) -> bool:
        """For a forked job: whether its anchor there has taken in the last change."""
        setup_slot, use = self.setup_slots.get(node), self.uses.get(node)
        if (
            not setup_slot
            or setup_slot.retired
            or setup_slot.record.closing
            or setup_slot.record.ready is None
        ):
            return False
        return not use or (
            setup_slot.record.ready >= use.version and setup_slot.record.allocation.setup_round == use.round
        )

    @property
    def can_start(self) -> bool:
        """Whether one more task may start, given a slot."""
        record = self.record
        if record.held or record.waits_for or record.awaits_files or not self.tasks.counts[Phase.READY]:
            return False
        return record.policy.max_running is None or len(self.busy) < record.policy.max_running


Ticket = tuple[bool, int, int]  # not urgent, minus the priority, and the job's id


SchedulingClassKey = tuple[
    str, Resources, Constraints, int
]  # owner, what they need, and the job itself if it stands apart


@dataclass(slots=True, eq=False)
class SchedulingClass:
    """Jobs that want a slot and need the same, so that when the first does not fit, none does."""

    key: SchedulingClassKey
    tickets: list[Ticket] = field(default_factory=list)  # a heap


Sort = tuple[str, Resources, Constraints]  # an owner, and what their jobs need

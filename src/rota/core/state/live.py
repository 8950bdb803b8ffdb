"""Unfinished jobs, nodes, and the slots that join them. They refer to each other, and so share a file.

Each wraps a frozen `record`, which is what gets stored. The rest is rebuilt from the records after a restart, or
is learnt again. Whatever bears on placement is changed through the methods of `Cluster`.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rota.core.state.call_graph import CallGraph
from rota.core.state.holders import LiveUser
from rota.core.state.pairing import Followers, Pairing
from rota.core.state.queued.scheduling_classes import Entry, SchedulingClass, WorkKey
from rota.core.state.task_groups import TaskGroups
from rota.core.state.taskmap import TaskMap
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import WHOLE, Allocation, Cpu, Node, Slot, SlotRole, Status
from rota.model.jobs.job import Job
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.tasks import Phase, TaskId
from rota.model.reasons import OverLimit

# A task that books no memory is taken to need at least this much, or this part of one CPU's share if that is less.
_LEAST_BYTES = 128 << 20
_LEAST_PARTS = 16


@dataclass(frozen=True)
class Quarantine:
    until: float
    why: str
    job: int | None  # whose failures led to it
    certain: bool  # or the node is only suspected
    owner: str | None = None  # only this user's jobs keep away, until a second user's fail there too


class Death(NamedTuple):
    """Of an attempt, by a signal."""

    node: str
    how: str
    after_s: float


class Turn(Struct, frozen=True, order=True, gc=False):
    """When a job was last served, for round robin. The least goes first."""

    batches: int  # how many the cluster had sent by then
    was_served: bool  # or it only began to wait then


NO_TURN = Turn(0, was_served=True)


@dataclass(slots=True, eq=False)
class LiveNode:
    record: Node
    connected: bool = False
    outdated: bool = False  # its agent is of the previous release
    status: Status | None = None
    quarantine: Quarantine | None = None
    quarantines: int = 0  # since its last success
    used_at: float | None = None  # when it last got a batch or ended one
    has_worked: bool = False  # a task has succeeded there
    keep_alive_s: float | None = None  # what the job of its last slot asked for
    kept_for: int | None = None  # the job that is to have it alone
    blameless: bool = False  # it is being taken away on purpose, so its tasks lose nothing but time
    over_budget: frozenset[str] = frozenset()  # on a shared cloud machine, the users who cannot pay for it
    busy_gpus: frozenset[str] = frozenset()  # those that other programs use
    looking: set[str] = field(default_factory=set)  # for these submit directories, by their first keys
    taken: Tally = field(default_factory=Tally)
    unbooked_bytes: int = 0  # of the memory that is taken
    filled_disk_bytes: int = 0  # of the scratch disk that it offers, by files that no task has booked for
    slots: dict[int, "LiveSlot"] = field(default_factory=dict)
    holders: dict[Cpu, list[int]] = field(default_factory=dict)  # the slots of each lent CPU, oldest first

    @property
    def awaits_upgrade(self) -> bool:
        """An SSH host that was brought for one job has the release of that job's client, and may finish the job."""
        return self.outdated and self.record.grant.job is None

    @property
    def is_busy(self) -> bool:
        return any(slot.batches for slot in self.slots.values())

    def needed_bytes(self, expected_bytes: int) -> int:
        """What a task that books no memory must find free. A guess never keeps it off a node that is nearly empty."""
        total = self.record.memory_bytes
        least = min(total // (_LEAST_PARTS * self.record.cpus), _LEAST_BYTES)
        return max(min(expected_bytes, total * 3 // 4), least)

    def trace_loans(self) -> list["LiveSlot"]:
        """Work `holders` out again, and give the slots that have borrowed CPUs."""
        borrowers = [slot for slot in self.slots.values() if slot.record.allocation.borrowed]
        self.holders = {}
        for slot in sorted(borrowers, key=lambda slot: slot.record.id):
            for cpu in slot.record.allocation.borrowed:
                first_holder, _ = cpu
                holders = self.holders.setdefault(cpu, [first_holder] if first_holder in self.slots else [])
                holders.append(slot.record.id)
        return borrowers

    def cpus_by_user(self) -> Counter[str]:
        held = Counter[str]()
        for slot in self.slots.values():
            held[slot.job.record.owner] += slot.counted.cpus
        return held


@dataclass(slots=True, eq=False)
class Reservation:
    """A waiting job's claim on the nodes for one task. It lasts from pass to pass, until the job gets a slot."""

    nodes: tuple[LiveNode, ...]
    since: float
    on_node_since: float
    slips: int = 0  # how often only later work has kept the job from starting
    slipped_at: float = 0  # when that last happened, or else the reservation was made
    firm: bool = False


@dataclass(slots=True, eq=False)
class LiveSlot:
    record: Slot
    role: SlotRole
    job: "LiveJob"
    node: LiveNode
    counted: Allocation  # what the node's and its owner's tallies hold for it
    batches: dict[int, range] = field(default_factory=dict)  # what has not ended or come back, oldest first
    late: bool = False  # its task is taking long, so nothing is sent ahead
    fed_at: float = 0  # when it last got a batch
    expected_s: float | None = None  # how long that was expected to take
    lent_by: tuple[Reservation, ...] = ()  # the firm ones that it promised not to delay
    turn_since: float = 0  # when placement last granted or kept it
    news: int = 0  # the cluster's count at that time
    retired: bool = False  # a setup slot that gets no more workers, and closes after those that it has
    rejoined_at: float = 0  # when its node last came back with it
    done_at: float | None = None  # when its last task ended, if that was while its node was out of reach
    sent_bytes: int = 0  # since its record last changed
    cut_task: int | None = None  # the one whose output a full disk has cut short
    used_bytes: int | None = None  # of memory, if that is known to be more than it has booked
    peak_bytes: int = 0  # the most of that, since a task last ended
    expected_bytes: int = 0  # its job's, at that time
    stopped_by: OverLimit | None = None  # the limit on memory that its task is being stopped for
    awaits: frozenset[int] = frozenset()  # the jobs that its task waits for
    leader: "LiveSlot | None" = None  # of a member, until their attempt has ended
    members: tuple["LiveSlot", ...] = ()  # of a leader, those on which its attempt has not ended

    @property
    def is_wide(self) -> bool:
        return self.record.allocation.node_rank is not None

    @property
    def parts(self) -> tuple["LiveSlot", ...]:
        """The slots that hold its attempt, with the leader first. Most slots are the only one."""
        leader = self.leader or self
        return leader, *leader.members

    @property
    def has_begun(self) -> bool:
        """Whether it has been sent its batches. A wide attempt waits until all its nodes are ready."""
        return not self.is_wide or all(part.record.ready is not None for part in self.parts)

    def lends_to(self, job: "LiveJob") -> bool:
        """Whether the job may have its CPUs while its task waits."""
        if not self.awaits or job is self.job or job.user is not self.job.user:
            return False
        return job.record.id in self.awaits or self.record.id in job.record.ancestors

    def count(self) -> Allocation:
        """Its allocation, less the CPUs that count for their lenders, and with the memory that it really uses."""
        allocation = self.record.allocation
        for cpu in allocation.borrowed:
            holders = self.node.holders.get(cpu)
            if holders and holders[0] != self.record.id:
                cost = max(allocation.cost - WHOLE, 0)
                allocation = replace(allocation, cpus=allocation.cpus - 1, cost=cost)
                limited = (key for key in holders if not self.node.slots[key].record.allocation.preemptible)
                if next(limited, None) == self.record.id:
                    allocation = replace(allocation, limited_loans=allocation.limited_loans + 1)
        memory_bytes = max(allocation.memory_bytes, self.used_bytes or 0)
        if not allocation.memory_bytes and self.role is not SlotRole.SETUP:
            guess_bytes = self.node.needed_bytes(self.expected_bytes)
            if self.used_bytes is not None:  # it has been measured, so the least no longer applies
                guess_bytes = min(guess_bytes, self.expected_bytes)
            memory_bytes = max(memory_bytes, guess_bytes)
        return replace(allocation, memory_bytes=memory_bytes)


@dataclass(slots=True, eq=False)
class LiveJob:
    record: Job
    tasks: TaskMap
    user: LiveUser
    groups: TaskGroups = field(init=False)
    graph: CallGraph | None = None  # once any of its calls has an input, or is one
    pairing: Pairing | None = None  # if it runs after others task by task
    followers: Followers | None = None  # once other jobs wait for tasks of it
    is_early: bool = False  # its begin time has not come

    # Its workers and leaders, and the same by what they can take.
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    idle: dict[int, LiveSlot] = field(default_factory=dict)  # open, with no batch
    busy: dict[int, LiveSlot] = field(default_factory=dict)
    shallow: dict[int, LiveSlot] = field(default_factory=dict)  # busy, and able to take one batch more
    setup_slots: dict[str, LiveSlot] = field(default_factory=dict)  # by node
    member_slots: dict[int, LiveSlot] = field(default_factory=dict)

    # Its place in line.
    scheduling_class: SchedulingClass | None = None
    entry: Entry | None = None  # any other of its entries is stale
    apart: bool = False  # it is no longer like the jobs that it waited with, as when it has been served
    turn: Turn = NO_TURN
    reservation: Reservation | None = None

    # What its tasks are like.
    task_s: float | None = None  # how long they have been taking, for the size of batches
    typical_s: float | None = None  # the same, smoothed, for forecasts
    longest_s: float = 0  # of the attempts that have ended
    cuts: list[int] = field(default_factory=list)  # positions that no batch spans, which bounds its bytes
    uncut_bytes: int = 0
    expected_bytes: int = 0  # how much memory the next will use, if it books none
    last_needed_bytes: int = 0

    # How it fares on each node.
    uses: dict[str, NodeUse] = field(default_factory=dict)
    refused_by: dict[str, str] = field(default_factory=dict)  # nodes that will not run it, and why
    streaks: dict[str, int] = field(default_factory=dict)  # failures in a row
    proven: set[str] = field(default_factory=set)  # nodes where a task has succeeded
    deaths: dict[int, Death] = field(default_factory=dict)  # by task, the last that was put down to a host
    own_death: Death | None = None  # one that its tasks bring about themselves

    outlived: dict[int, float] = field(
        default_factory=dict
    )  # tasks that a machine's end cut off, and their need
    preemptions: int = 0  # in a row, of attempts that had only just started
    notes: int = 0  # counts those from its workers since the server started
    files_trouble: tuple[int, str] | None = None  # the job whose files it awaits, and what holds them up

    def __post_init__(self) -> None:
        self.groups = TaskGroups(self.tasks, self.record.policy)

    def join_group(self, first: int, stop: int, node: str | None) -> None:
        self.groups.add(first, stop, node)
        if self.groups.are_several:
            self.apart = True

    def tell_groups_apart(self) -> None:
        """Before any of its tasks needs more memory than the others."""
        self.groups.tell_apart(self.tasks.total)
        self.apart = True

    @property
    def all_slots(self) -> list[LiveSlot]:
        return [*self.slots.values(), *self.setup_slots.values(), *self.member_slots.values()]

    def slots_like(self, slot: LiveSlot) -> dict[int, LiveSlot]:
        return self.member_slots if slot.role is SlotRole.MEMBER else self.slots

    def file_slot(self, slot: LiveSlot) -> None:
        key = slot.record.id
        is_open = not slot.record.closing
        for index, belongs in (
            (self.idle, is_open and not slot.batches),
            (self.busy, slot.batches),
            (self.shallow, is_open and len(slot.batches) == 1 and not slot.late),
        ):
            if belongs:
                index[key] = slot
            else:
                index.pop(key, None)

    @property
    def work_key(self) -> WorkKey:
        group = self.groups.next
        record = self.record
        return WorkKey(
            record.owner, group.request, group.constraints, record.policy.project, group.interactive
        )

    @property
    def is_sweep(self) -> bool:
        return self.record.calls or self.tasks.total > 1

    @property
    def firm_since(self) -> float:
        reservation = self.reservation
        return reservation.since if reservation and reservation.firm else math.inf

    @property
    def rerun_needs_s(self) -> float:
        """The time that a machine must have left, for its waiting tasks that have outlived one."""
        waiting = (task for task in self.outlived if self.tasks[task].phase is Phase.READY)
        return max(map(self.outlived.__getitem__, waiting), default=0)

    @property
    def guessed_task_s(self) -> float | None:
        """From its own tasks, or else from its owner's last jobs."""
        recent_s = self.user.record.recent_s
        if self.typical_s is None and recent_s:
            return sum(recent_s) / len(recent_s)
        return self.typical_s

    @property
    def is_kept_back(self) -> bool:
        """By a hold, a dependency or its begin time."""
        return self.record.held or self.is_early or bool(self.record.waits_for)

    @property
    def can_start(self) -> bool:
        """Whether one more task may start, given a slot."""
        record = self.record
        if self.is_kept_back or record.awaits_files or not self.tasks.counts[Phase.READY]:
            return False
        return record.policy.max_running is None or len(self.busy) < record.policy.max_running

    def can_start_on(self, slot: LiveSlot) -> bool:
        """The same, for this slot."""
        return self.can_start and self.has_work_for(slot)

    def has_work_for(self, slot: LiveSlot) -> bool:
        node = slot.record.node
        return self.groups.has_ready(node, slot.record.allocation.doublings) and self.is_set_up(node)

    @property
    def needs_setup(self) -> bool:
        """Whether its workers are forks of a setup slot's process."""
        return self.record.policy.constraints.forked

    def is_set_up(self, node: str) -> bool:
        """Whether it needs no setup slot there, or has one that has taken in its client's last change."""
        if not self.needs_setup:
            return True
        slot = self.setup_slots.get(node)
        if not slot or slot.retired or slot.record.closing or slot.record.ready is None:
            return False
        use = self.uses.get(node)
        return not use or (
            slot.record.ready >= use.version and slot.record.allocation.setup_round == use.round
        )


class Skip(NamedTuple):
    """Tasks that cannot run, unless they have stopped being blocked since."""

    job: LiveJob
    span: range
    origin: TaskId

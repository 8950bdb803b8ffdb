"""The cluster as the core holds it: unfinished jobs, their slots, the nodes, the queues and the users.

Each live object wraps a frozen record, which is what gets stored, with indexes that are rebuilt from
the records after a restart. Whatever changes a job or slot marks it touched, and `step` does the rest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from rota.core.state.taskmap import TaskMap
from rota.core.state.totals import Tally
from rota.model.cluster.clouds import Condor
from rota.model.cluster.demand import Load, Need
from rota.model.cluster.nodes import WHOLE, Allocation, Cpu, Node, Slot, Status
from rota.model.cluster.pools import Machine, Pool, PoolSpec
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.events import Event
from rota.model.jobs.job import Constraints, Job, Resources
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.tasks import Phase

_LEAST_BYTES, _LEAST_PARTS = 128 << 20, 16


class Now(NamedTuple):
    wall: float  # for records
    monotonic: float  # for deadlines


@dataclass(frozen=True)
class Tuning:
    lost_after_s: float = 120
    lease_s: float = 30
    quarantine_s: float = 30
    keep_warm_s: float = 60
    half_life_s: float = 7 * 86_400  # of usage
    overdue_after_s: float = 86_400
    first_backoff_s: float = 1
    max_backoff_s: float = 300
    max_reruns: int = 3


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
class LiveUser:
    record: User
    held: dict[str, Tally] = field(default_factory=dict)  # by queue, where they have slots

    def usage(self, wall: float, half_life_s: float) -> float:
        """Decayed CPU seconds, running work included."""
        left = 2 ** (-max(wall - self.record.usage_at, 0) / half_life_s)
        cpus = sum(tally.cost for tally in self.held.values()) / WHOLE
        return float(self.record.usage * left + cpus * (1 - left) * half_life_s / math.log(2))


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
class Hold:
    """Room that the last pass kept for a job. With `then`, other jobs may use it if they do not delay it."""

    job: "LiveJob"
    at: float | None = None
    then: Tally | None = None  # what will still be taken when the job starts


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


@dataclass(slots=True, eq=False)
class LiveQueue:
    record: Queue
    scheduling_classes: dict[SchedulingClassKey, SchedulingClass] = field(default_factory=dict)
    holds: dict[LiveNode, list[Hold]] = field(default_factory=dict)
    at_limit: dict[LiveUser, tuple[LiveJob, bool]] = field(
        default_factory=dict
    )  # and whether only that on GPUs
    claimants: set[int] = field(default_factory=set)  # jobs that start once some slots have closed


Sort = tuple[str, Resources, Constraints]  # an owner, and what their jobs need


class Strikes(NamedTuple):
    """Machines in a row that were booted for some jobs, and never ran them."""

    times: int
    at: float
    why: str


@dataclass(slots=True)
class Watch:
    """What is known of a machine, and may be lost in a restart."""

    needed_at: float | None = None  # when it was last counted on
    seen_at: float = 0  # when its engine last listed it as not ended
    missing_since: float | None = None  # from its engine's listings
    booted_for: Sort | None = None
    load: Load | None = None  # in HTCondor, at the last look that showed it
    absent_since: float | None = None  # from HTCondor


@dataclass(slots=True, eq=False)
class LivePool:
    record: Pool
    machines: dict[int, Machine] = field(default_factory=dict)  # all but the gone, oldest first
    watches: defaultdict[int, Watch] = field(default_factory=lambda: defaultdict(Watch))
    trouble: str | None = None  # why its engine cannot be listed, or its hosts reached, just now
    barred: str | None = None  # why it may start no machine: its credential cannot be renewed
    revised_for: PoolSpec | None = None  # the settings that its machines have been checked against
    # The machines that it could start for each.
    models: dict[Sort, list[LiveNode]] = field(default_factory=dict)
    denied: str | None = None  # what HTCondor said when it last would not drain or hold
    strays: set[str] | None = None  # listed, with no record; None until the next listing
    blind: str | None = None  # why HTCondor's queue cannot be read
    strikes: dict[Sort, Strikes] = field(default_factory=dict)
    # Why the last pass booted them nothing.
    verdicts: dict[Sort, tuple[str, str]] = field(default_factory=dict)


@dataclass(slots=True)
class Cluster:
    tuning: Tuning = Tuning()
    last_job: int = 0
    last_slot: int = 0
    last_machine: int = 0
    account: str = ""  # the server's, whose jobs a pool's machines run
    wall: float = 0  # at the last step
    jobs: dict[int, LiveJob] = field(default_factory=dict)  # oldest first
    nodes: dict[str, LiveNode] = field(default_factory=dict)
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    forked: dict[int, LiveJob] = field(default_factory=dict)
    alone: dict[int, LiveJob] = field(default_factory=dict)
    kept_for: dict[str, LiveJob] = field(default_factory=dict)  # by queue, the one of those whose turn it is
    spare: dict[int, LiveSlot] = field(default_factory=dict)  # those with no batch
    queues: dict[str, LiveQueue] = field(default_factory=dict)
    pools: dict[str, LivePool] = field(default_factory=dict)
    spent: dict[tuple[float, str, str], float] = field(default_factory=dict)  # by month, pool and user
    queue_demands: dict[Condor, list[Need]] = field(
        default_factory=dict
    )  # of those whose last look succeeded
    to_hold: dict[Condor, list[tuple[Need, str]]] = field(default_factory=dict)
    users: dict[str, LiveUser] = field(default_factory=dict)
    holders: dict[str, LiveUser] = field(default_factory=dict)  # those who have slots
    dependents: dict[int, list[int]] = field(default_factory=dict)
    descendants: dict[int, set[int]] = field(default_factory=dict)  # jobs, by each slot among their ancestors
    waiting: dict[int, LiveSlot] = field(default_factory=dict)  # those that await any job
    awaited: dict[int, set[int]] = field(default_factory=dict)  # the same, by that job
    replan: bool = False  # room or demand has changed since the last placement
    news: int = 1  # counts what may change who should hold the slots: arrivals, and changes of the rules
    node_news: int = 0  # counts what may have changed a node's state
    served: int = 0

    # Deadlines. The warm slots are in deadline order, because they all wait equally long.
    backoffs: list[tuple[float, int, int, int, int]] = field(default_factory=list)  # at, job, span, attempts
    warm_until: dict[int, float] = field(default_factory=dict)
    silent_until: dict[str, float] = field(default_factory=dict)
    quarantined: dict[str, LiveNode] = field(default_factory=dict)
    replan_at: float | None = None
    expiries: list[tuple[float, int]] = field(default_factory=list)  # of jobs' proxies, by the wall clock

    events: list[Event] = field(default_factory=list)
    touched_jobs: dict[int, LiveJob] = field(default_factory=dict)
    touched_slots: dict[int, LiveSlot] = field(default_factory=dict)
    touched_users: dict[str, LiveUser] = field(default_factory=dict)

    def user(self, name: str) -> LiveUser:
        if name not in self.users:
            self.users[name] = self.touched_users[name] = LiveUser(User(name))
        return self.users[name]

    def change_user(self, user: LiveUser, **changes: Any) -> None:
        user.record = replace(user.record, **changes)
        self.touched_users[user.record.name] = user

    def reconsider(self) -> None:
        """Have placement look again, also at the slots that jobs are streaming through."""
        self.news += 1
        self.replan = True

    def add_job(self, job: LiveJob) -> LiveJob:
        key, policy = job.record.id, job.record.policy
        later = list(takewhile(key.__lt__, reversed(self.jobs)))  # of a finished one that comes back
        self.jobs[key] = job
        for other in reversed(later):
            self.jobs[other] = self.jobs.pop(other)
        if policy.constraints.forked:
            self.forked[key], self.replan = job, True
        if policy.alone:
            self.alone[key] = job
        _file(self.descendants, key, (), job.record.ancestors)
        return job

    def remove_job(self, job: LiveJob) -> None:
        del self.jobs[key := job.record.id]
        self.forked.pop(key, None)
        _file(self.descendants, key, job.record.ancestors, ())
        self.replan |= self.alone.pop(key, None) is not None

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
        if slot.record.allocation.setup_round is not None:
            self.touched_jobs[job.record.id] = job
            return
        for index, belongs in (
            (job.idle, not slot.batches and not slot.record.closing),
            (job.busy, slot.batches),
            (self.spare, not slot.batches),
            (job.shallow, len(slot.batches) == 1 and not slot.late and not slot.record.closing),
        ):
            if belongs:
                index[key] = slot
            else:
                index.pop(key, None)
        if key not in job.idle:
            self.warm_until.pop(key, None)
        self.touched_jobs[job.record.id] = job

    def note_waits(self, slot: LiveSlot, jobs: frozenset[int]) -> None:
        _file(self.awaited, key := slot.record.id, slot.awaits, jobs)
        slot.awaits = jobs
        if jobs:
            self.waiting[key] = slot
        else:
            self.waiting.pop(key, None)

    def touch_node(self, node: LiveNode) -> None:
        """What the node can take has changed."""
        self.replan = True
        self.node_news += 1
        for slot in node.slots.values():
            self.change_job(slot.job)

    def add_slot(self, record: Slot, now: Now | None) -> LiveSlot:
        """Without `now` it is a stored slot, which its owner's usage already counts."""
        job = self.jobs[record.job]
        slot = LiveSlot(record, job, self.nodes[record.node], record.allocation)
        slot.expected_bytes = job.expected_bytes
        slot.counted = slot.count()
        self.slots[record.id] = slot.node.slots[record.id] = slot
        if record.allocation.setup_round is None:
            slot.job.slots[record.id] = slot
        else:
            slot.job.setup_slots[record.node] = slot
        self._charge(slot, 1, now)
        if record.allocation.borrowed or slot.node.holders:
            self._trace_loans(slot.node, now)
        return slot

    def remove_slot(self, slot: LiveSlot, now: Now) -> None:
        ended_at = max(now.wall, slot.record.opened_at)
        self.change_slot(slot, closing=True, ended_at=ended_at, running=None, running_since=None)
        del self.slots[key := slot.record.id], slot.node.slots[key]
        if slot.record.allocation.setup_round is None:
            del self.spare[key], slot.job.slots[key]
        else:
            del slot.job.setup_slots[slot.record.node]
        self._charge(slot, -1, now)
        self.note_waits(slot, frozenset())
        if slot.node.holders:
            self._trace_loans(slot.node, now)
        self.replan = True

    def recount(self, slot: LiveSlot, now: Now | None = None) -> None:
        """`now` is needed if its cost changes."""
        if (counted := slot.count()) != slot.counted:
            self._charge(slot, -1, now)
            slot.counted = counted
            self._charge(slot, 1, now)

    def _trace_loans(self, node: LiveNode, now: Now | None) -> None:
        borrowers = [slot for slot in node.slots.values() if slot.record.allocation.borrowed]
        node.holders = {}
        for slot in sorted(borrowers, key=lambda slot: slot.record.id):
            for cpu in slot.record.allocation.borrowed:
                node.holders.setdefault(cpu, [cpu[0]] if cpu[0] in node.slots else []).append(slot.record.id)
        for slot in borrowers:
            self.recount(slot, now)

    def _charge(self, slot: LiveSlot, sign: int, now: Now | None) -> None:
        record, user = slot.record, slot.job.user
        slot.node.unbooked_bytes += sign * (slot.counted.memory_bytes - record.allocation.memory_bytes)
        if (
            record.allocation.setup_round is not None
        ):  # it takes no room but the memory that it is seen to use
            slot.node.taken.memory_bytes += sign * slot.counted.memory_bytes
            return
        if now and now.wall != user.record.usage_at:
            self.change_user(user, usage=user.usage(now.wall, self.tuning.half_life_s), usage_at=now.wall)
        slot.node.taken.add(record.job, slot.counted, sign)
        held = user.held.get(record.queue) or user.held.setdefault(record.queue, Tally())
        held.add(record.job, slot.counted, sign)
        if not held.jobs:
            del user.held[record.queue]
        if user.held:
            self.holders[user.record.name] = user
        else:
            del self.holders[user.record.name]


def _file(index: dict[int, set[int]], entry: int, was_under: Iterable[int], under: Iterable[int]) -> None:
    for key in was_under:
        index[key].remove(entry)
        if not index[key]:
            del index[key]
    for key in under:
        index.setdefault(key, set()).add(entry)

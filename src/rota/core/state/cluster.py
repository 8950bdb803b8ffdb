"""The cluster as the core holds it: unfinished jobs, their slots, the nodes, the queues and the users.

Each live object wraps a frozen record, which is what gets stored, with indexes that are rebuilt from
the records after a restart. Whatever changes a job or slot marks it touched, and `step` does the rest.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from rota.core.state.clock import Now
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.pools import LivePool
from rota.core.state.queues import LiveQueue
from rota.core.state.totals import Tally
from rota.core.state.tuning import Tuning
from rota.core.state.users import LiveUser
from rota.model.cluster.clouds import Condor
from rota.model.cluster.demand import Need
from rota.model.cluster.nodes import Slot
from rota.model.cluster.users import User
from rota.model.events import Event, NodeChanged

__all__ = ["Cluster", "LiveJob", "LiveNode", "LivePool", "LiveQueue", "LiveSlot", "LiveUser", "Now", "Tuning"]


@dataclass(slots=True)
class Cluster:
    tuning: Tuning = field(default_factory=Tuning)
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

    def change_node(self, node: LiveNode, **changes: Any) -> None:
        node.record = replace(node.record, **changes)
        self.events.append(NodeChanged(node.record))
        self.touch_node(node)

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

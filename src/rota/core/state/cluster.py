"""The state of the core (`contents.py`), with the methods through which it changes.

The rules in the other folders decide what changes. These methods apply it, keep the indexes true, and note what
`step` has to do about it:

- A job, slot or user that has changed is *touched*. `step` feeds and settles it, and has it stored.
- A change in what is free or in what is wanted makes a *pass due*. Only this file and `rules.py` decide that.
  Batches that stream through a job's slots change neither, and so cause no pass.
- An arrival, or a change of the rules, is also *news*. It may change who should hold the slots that are in use, so
  it cuts their turns short, and it wakes the autoscaler.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from rota.core.state.clock import Now
from rota.core.state.live import NO_TURN, LiveJob, LiveNode, LiveSlot, Turn
from rota.core.state.pairing import Followers
from rota.core.state.rules import Rules
from rota.model import events
from rota.model.cluster.nodes import Allocation, Slot, SlotRole
from rota.model.cluster.users import NO_LIMITS
from rota.model.jobs.node_setup import NodeUse


@dataclass(slots=True)
class Cluster(Rules):
    # Jobs

    def add_job(self, job: LiveJob) -> LiveJob:
        key = job.record.id
        # A finished job that comes back must take its old place.
        younger = list(takewhile(lambda other: other > key, reversed(self.jobs)))
        self.jobs[key] = job
        for other in reversed(younger):
            self.jobs[other] = self.jobs.pop(other)
        if job.needs_setup:
            self.needing_setup[key] = job
            self._is_pass_due = True
        if job.record.policy.alone:
            self.alone[key] = job
        _refile(self.descendants, key, (), job.record.ancestors)
        return job

    def remove_job(self, job: LiveJob) -> None:
        key = job.record.id
        del self.jobs[key]
        self.needing_setup.pop(key, None)
        _refile(self.descendants, key, job.record.ancestors, ())
        if self.alone.pop(key, None):
            self._is_pass_due = True

    def touch_job(self, job: LiveJob) -> None:
        self.touched_jobs[job.record.id] = job

    def change_job(self, job: LiveJob, **changes: Any) -> None:
        was = job.record
        job.record = record = replace(was, **changes)
        self.touched_jobs[record.id] = job
        if "policy" in changes:
            job.groups.follow(record.policy)
            if job.scheduling_class:
                self.queues[was.policy.queue].leave(self.jobs, job)
            self._note_news()
        goes_on = (record.open and not was.open) or (was.held and not record.held)
        if goes_on and job.needs_setup:  # it wants its setup slots before it has any call to run
            self._is_pass_due = True

    def followers_of(self, job: LiveJob) -> Followers:
        if job.followers is None:
            job.followers = Followers()
        return job.followers

    def note_ended(self, job: LiveJob, tasks: range) -> None:
        """They have reached a final phase."""
        if job.followers:
            self.ended_tasks.append((job, tasks))

    def set_early(self, job: LiveJob, is_early: bool) -> None:
        if job.is_early != is_early:
            job.is_early = is_early
            self.change_job(job, ready_at=None)
            self._is_pass_due = True

    def change_use(self, job: LiveJob, use: NodeUse) -> None:
        job.uses[use.node] = use
        job.apart = True
        self.events.append(events.UseChanged(job.record.id, use))
        self.touch_job(job)
        self.leave_line(job)

    def add_refusal(self, job: LiveJob, node: str, because: str) -> None:
        job.refused_by[node] = because
        self._is_pass_due = True

    def line_up(self, job: LiveJob, now: Now) -> None:
        """For a touched job, before a pass: it waits in its scheduling class if, and only if, it wants a slot."""
        if not job.can_start:
            if job.scheduling_class:
                self.leave_line(job)
            return
        queue = self.queues[job.record.policy.queue]
        if not job.busy and job.record.ready_at is None:
            self.change_job(job, ready_at=now.wall)
            queue.note_changed(job)
        if job.scheduling_class:
            if job.groups.are_several:  # another of them may have become ready, and fit
                self._is_pass_due = True
            return
        if job.turn is NO_TURN:  # not the first turn, or a stream of new jobs could keep an old one out
            job.turn = Turn(self.batches, was_served=False)
        scheduling_class = queue.enter(job)
        self._is_pass_due = True
        if scheduling_class.entries[0] is job.entry and not job.slots:
            self._note_news()

    def leave_line(self, job: LiveJob) -> None:
        """What was reserved for it is free for others."""
        if job.scheduling_class:
            self.queues[job.record.policy.queue].leave(self.jobs, job)
        self._is_pass_due = True

    def withdraw(self, job: LiveJob) -> None:
        """For a touched job, after a pass: it gives up the place in line and the setup slots that it is done with."""
        if job.scheduling_class and not job.can_start:
            self.leave_line(job)
        is_done = job.setup_slots and not (job.slots or job.record.open or job.tasks.unfinished)
        if is_done and not all(slot.record.closing for slot in job.setup_slots.values()):
            self._is_pass_due = True

    # Nodes

    def change_node(self, node: LiveNode, **changes: Any) -> None:
        was = node.record
        node.record = replace(was, **changes)
        if node.record.queues != was.queues or (was.more_queues and node.record.removed):
            self._regroup_queues()
        self.events.append(events.NodeChanged(node.record))
        if node.record.ends_at != was.ends_at:
            self.update_slots(part for slot in node.slots.values() for part in slot.parts)
        self.touch_node(node)
        if changes.keys() & {"set_cpus", "set_labels", "shell_cpus"}:
            self._note_news()

    def touch_node(self, node: LiveNode) -> None:
        """What the node can take has changed, which its slots may have to follow."""
        self._is_pass_due = True
        self.node_news += 1
        for slot in node.slots.values():
            self.touch_job(slot.job)

    def disconnect(self, node: LiveNode) -> None:
        node.connected = False
        self._is_pass_due = True
        self.node_news += 1

    def set_busy_gpus(self, node: LiveNode, busy: frozenset[str]) -> None:
        if busy != node.busy_gpus:
            node.busy_gpus = busy
            self._is_pass_due = True

    def set_used_memory(self, node: LiveNode, used_bytes: Mapping[int, int]) -> None:
        """By slot. One that is left out has no process just now, or stays within its booking."""
        was_bytes = node.taken.memory_bytes
        for key, slot in node.slots.items():
            used = max(used_bytes[key], 0) if key in used_bytes else None
            if slot.used_bytes != used:
                slot.used_bytes = used
                slot.peak_bytes = max(slot.peak_bytes, used or 0)
                self._recount(slot)
        is_full = node.taken.cpus >= node.record.cpus and all(slot.batches for slot in node.slots.values())
        jobs = {slot.job for slot in node.slots.values()} if node.taken.memory_bytes < was_bytes else ()
        frees_a_limit = any(limits.max_memory_bytes for job in jobs for limits in self._limits_near(job))
        if node.taken.memory_bytes != was_bytes and (frees_a_limit or not is_full):
            self._is_pass_due = True

    def note_overgrown(self, slot: LiveSlot) -> None:
        self.overgrown[slot.record.id] = slot

    # Slots

    def open_slot(self, job: LiveJob, node: LiveNode, allocation: Allocation, now: Now) -> LiveSlot:
        self.last_slot += 1
        queue = job.record.policy.queue
        record = Slot(self.last_slot, job.record.id, node.record.name, queue, allocation, now.wall)
        slot = self.touched_slots[record.id] = self.add_slot(record, now)
        self.events.append(events.SlotGranted(record))
        return slot

    def add_slot(self, record: Slot, now: Now | None) -> LiveSlot:
        """Without `now` it is a stored slot, which its owner's usage already counts."""
        job = self.jobs[record.job]
        node = self.nodes[record.node]
        slot = LiveSlot(record, record.role, job, node, record.allocation, expected_bytes=job.expected_bytes)
        slot.counted = slot.count()
        self.slots[record.id] = node.slots[record.id] = slot
        if slot.role is SlotRole.SETUP:
            job.setup_slots[record.node] = slot
        else:
            job.slots_like(slot)[record.id] = slot
        if record.allocation.preemptible:
            self.preemptible[record.id] = slot
        self._charge(slot, 1, now)
        if record.allocation.borrowed or node.holders:
            self._trace_loans(node, now)
        return slot

    def change_slot(self, slot: LiveSlot, **changes: Any) -> None:
        """Apply changes, and file the slot under what it can take now."""
        job = slot.job
        if changes:
            slot.record = replace(slot.record, **changes)
            self.touched_slots[slot.record.id] = slot
            if "ready" in changes and job.needs_setup:
                self._is_pass_due = True
        self.touched_jobs[job.record.id] = job
        if slot.role is not SlotRole.SETUP:
            key = slot.record.id
            if slot.role is not SlotRole.MEMBER:
                job.file_slot(slot)
            if slot.batches:
                self.spare.pop(key, None)
            else:
                self.spare[key] = slot
            if key not in job.idle:
                self.warm_until.pop(key, None)

    def add_batch(self, slot: LiveSlot, batch: int, tasks: range) -> None:
        slot.batches[batch] = tasks
        slot.done_at = None
        self.batches += 1
        slot.job.turn = Turn(self.batches, True)
        self.change_slot(slot)
        if slot.awaits:  # through an Executor that an earlier call has left open, so it lends again
            self._is_pass_due = True

    def refile_slot(self, slot: LiveSlot, queue: str, now: Now) -> None:
        self._charge(slot, -1, now)
        self.change_slot(slot, queue=queue)
        self._charge(slot, 1, now)

    def note_proven(self, job: LiveJob, node: LiveNode) -> None:
        """A task has succeeded there. After the first, the job is expected to need less time before a window."""
        if self.next_window_edge and not job.proven and job.scheduling_class:
            self._is_pass_due = True
        job.proven.add(node.record.name)

    def keep_warm(self, slot: LiveSlot, now: Now) -> None:
        """It has nothing to do, so another job may claim its place."""
        if slot.record.id not in self.warm_until:
            self.warm_until[slot.record.id] = now.monotonic + self.tuning.keep_warm_s
            self._is_pass_due = True

    def end_turn(self, slot: LiveSlot) -> None:
        """It stays idle until a pass has decided who gets its place."""
        self.warm_until.pop(slot.record.id, None)
        self._is_pass_due = True

    def retire_setup_slot(self, slot: LiveSlot) -> None:
        slot.retired = True
        self._is_pass_due = True

    def release_slot(self, slot: LiveSlot) -> None:
        """Its resources stay taken until the agent says that the slot's processes are gone."""
        if slot.is_wide and slot.batches and slot.has_begun:  # it goes with its one attempt in any case
            return
        self.change_slot(slot, closing=True)
        self.events.append(events.SlotReleased(slot.record))

    def update_slots(self, slots: Iterable[LiveSlot]) -> None:
        """The order that opens a slot has its credential and its limits on time, and a runner takes the newest."""
        self.events.extend(events.SlotGranted(slot.record) for slot in slots)

    def remove_slot(self, slot: LiveSlot, now: Now) -> None:
        key = slot.record.id
        ended_at = max(slot.done_at or now.wall, slot.record.opened_at)
        self.change_slot(slot, closing=True, ended_at=ended_at, running=None, running_since=None)
        del self.slots[key], slot.node.slots[key]
        if slot.role is SlotRole.SETUP:
            del slot.job.setup_slots[slot.record.node]
        else:
            del self.spare[key], slot.job.slots_like(slot)[key]
        self.preemptible.pop(key, None)
        self.overgrown.pop(key, None)
        self._charge(slot, -1, now)
        self._file_waits(slot, frozenset())
        if slot.node.holders:
            self._trace_loans(slot.node, now)
        self._is_pass_due = True

    def expect_memory(self, slot: LiveSlot, expected_bytes: int) -> None:
        """Of the next task of this slot, and of its job's new slots."""
        if expected_bytes < slot.job.expected_bytes:
            self._is_pass_due = True
        slot.job.expected_bytes = expected_bytes
        if slot.expected_bytes != expected_bytes:
            slot.expected_bytes = expected_bytes
            self._recount(slot)

    def is_waiting(self, slot: LiveSlot) -> bool:
        """Whether its task waits in rota. An open Executor counts, so that its workers stay warm between calls."""
        awaited = filter(None, map(self.jobs.get, slot.awaits))
        return bool(slot.batches) and any(job.tasks.unfinished or job.record.open for job in awaited)

    def set_waits(self, slot: LiveSlot, jobs: frozenset[int]) -> None:
        self._file_waits(slot, jobs)
        self._is_pass_due = True
        is_limited = any(limits != NO_LIMITS for limits in self._limits_near(slot.job))
        if is_limited and not self.is_waiting(slot):  # it counts against limits again
            self._note_news()

    def _file_waits(self, slot: LiveSlot, jobs: frozenset[int]) -> None:
        key = slot.record.id
        _refile(self.awaited, key, slot.awaits, jobs)
        slot.awaits = jobs
        if jobs:
            self.waiting[key] = slot
        else:
            self.waiting.pop(key, None)


def _refile(index: dict[int, set[int]], entry: int, was_under: Iterable[int], under: Iterable[int]) -> None:
    for key in was_under:
        index[key].remove(entry)
        if not index[key]:
            del index[key]
    for key in under:
        index.setdefault(key, set()).add(entry)

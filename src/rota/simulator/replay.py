"""Replaying a workload through the core.

The simulator plays every runner. It jumps from one moment at which something happens to the next: a submission,
the end of a batch, or a deadline of the core's. It tells the core how long a task took only when that ends.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rota.core import queries
from rota.core.apply import apply
from rota.core.fit import feasibility, peers
from rota.core.inputs import Answer, Input
from rota.core.inputs.cluster import Restore, Tick
from rota.core.inputs.jobs import SubmitJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.inputs.slots import NoteArrived, SlotEnded, TasksEnded
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveSlot
from rota.core.state.tuning import Tuning
from rota.errors import RefusedError, UsageError
from rota.model.cluster.nodes import Drain, Grant, Node, SlotRole
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.events import BatchAssigned, BatchRecalled, JobChanged, SlotEvent, SlotGranted, SlotReleased
from rota.model.jobs.job import DEFAULT_QUEUE, After, Condition, Constraints, Job, JobPolicy
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.tasks import Cause, Ending, StopReason, Usage
from rota.model.views import PastJob

_SUCCESS = Ending(Cause.SUCCESS)
_SLOWDOWN_BOUND_S = 10  # so that a short wait for a very short job does not swamp the mean


@dataclass(frozen=True)
class Workload:
    jobs: Sequence[PastJob]
    nodes: Sequence[Node]
    queues: Sequence[Queue]
    users: Sequence[User] = ()
    left_out: int = 0  # jobs of the source that never ran
    tuning: Mapping[str, Any] = field(default_factory=dict)
    projects: Sequence[Project] = ()


class Result(Struct, frozen=True):
    jobs: int
    mean_wait_s: float
    max_wait_s: float
    mean_bounded_slowdown: float
    utilisation: float  # of the CPUs, from the first submission to the last end
    left_out: int  # jobs that never ran, or that no node or limit could take


class _Wait(NamedTuple):
    waited_s: float
    took_s: float  # once it had started


class _End(NamedTuple):
    at: float
    slot: int
    batch: int


def replay(workload: Workload) -> Result:
    run = _Replay(workload)
    for job in sorted(workload.jobs, key=lambda job: (job.submitted_at, job.id)):
        run.advance_to(job.submitted_at)
        run.submit(job)
    run.advance_to(float("inf"))
    return run.result()


class _Replay:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._cluster = Cluster(Tuning(**workload.tuning))
        self._start = min((job.submitted_at for job in workload.jobs), default=0)
        self._now = Now(self._start, self._start)
        self._ids: dict[int, int] = {}  # the core's, by the workload's
        self._past: dict[int, PastJob] = {}
        self._ready_at: dict[int, float] = {}
        self._waits: list[_Wait] = []
        self._ends: list[_End] = []  # a heap
        self._busy_until: dict[int, float] = {}  # by slot
        self._cpu_s = 0.0
        nodes = [replace(node, drain=Drain.NO, windows=()) for node in workload.nodes]
        self._apply(Restore(workload.queues, workload.users, nodes, projects=workload.projects))
        for node in nodes:
            self._apply(NodeJoined(node.name, node.info, Grant(node.grant.owner)))

    def submit(self, past: PastJob) -> None:
        cluster = self._cluster
        unfinished = (
            key for key in map(self._ids.get, past.after) if key is not None and key in cluster.jobs
        )
        after = tuple(After(key, Condition.ANY) for key in unfinished)
        constraints = Constraints(exclusive=past.exclusive)
        policy = JobPolicy(
            request=past.request,
            project=past.project,
            queue=queries.resolve_queue(
                cluster, past.queue if past.queue in cluster.queues else DEFAULT_QUEUE
            ),
            max_running=past.max_running,
            after=after,
            constraints=constraints,
            priority=past.priority,
        )
        able = (
            node
            for node in cluster.nodes.values()
            if feasibility.could_hold(node.record, 0, past.owner, policy)
        )
        if peers.most_together(able) < past.request.node_count:
            return
        try:
            admission.complete(cluster, past.owner, policy)
        except RefusedError:
            return
        key = self._apply(SubmitJob("", past.owner, policy, past.tasks, finished={}))
        self._ids[past.id] = key
        self._past[key] = past

    def advance_to(self, moment: float) -> None:
        """All that happens at one instant shares a pass, as it would share a commit."""
        while self._now.wall < moment:
            self._step()
            deadline = queries.next_deadline(self._cluster)
            at = min(moment, self._ends[0].at if self._ends else moment, deadline or moment)
            if at == float("inf"):
                return
            self._now = Now(at, at)
            while self._ends and self._ends[0].at <= at:
                end = heapq.heappop(self._ends)
                self._end(end)

    def result(self) -> Result:
        workload = self._workload
        waits = self._waits
        if not waits:
            raise UsageError("there is no job to replay: none ran, or none fits the nodes")
        slowdowns = (max(1, (wait + took) / max(_SLOWDOWN_BOUND_S, took)) for wait, took in waits)
        capacity = sum(node.cpus for node in workload.nodes) * (self._now.wall - self._start)
        return Result(
            jobs=len(waits),
            mean_wait_s=sum(wait.waited_s for wait in waits) / len(waits),
            max_wait_s=max(wait.waited_s for wait in waits),
            mean_bounded_slowdown=sum(slowdowns) / len(waits),
            utilisation=self._cpu_s / (capacity or 1),
            left_out=workload.left_out + len(workload.jobs) - len(waits),
        )

    def _apply(self, input: Input[Answer]) -> Answer:
        return apply(self._cluster, input, self._now)

    def _end(self, end: _End) -> None:
        slot = self._cluster.slots.get(end.slot)
        if not slot or end.batch not in slot.batches:  # it has been preempted
            return
        span = slot.batches[end.batch]
        task_s = self._past[slot.record.job].task_s
        self._cpu_s += len(span) * task_s * sum(part.record.allocation.cpus for part in slot.parts)
        self._report(slot, end.batch, _SUCCESS, [Usage(self._now.wall - task_s, task_s)] * len(span))
        if not slot.batches and (slot.record.closing or not slot.job.can_start):
            self._close(end.slot)  # at once, which spares a pass

    def _report(self, slot: LiveSlot, batch: int, ending: Ending, usage: list[Usage]) -> None:
        first = slot.batches[batch].start
        members = slot.members
        for part in slot.parts:
            self._apply(TasksEnded(part.record.id, batch, first, ending, usage, []))
        for member in members:
            self._close(member.record.id)

    def _close(self, key: int) -> None:
        self._apply(SlotEnded(key))
        self._busy_until.pop(key, None)

    def _step(self) -> None:
        """Passes, until one leaves the runners nothing to answer."""
        has_answered = True
        while has_answered:
            has_answered = False
            for event in self._apply(Tick()):
                if type(event) is JobChanged:
                    self._note_wait(event.job)
                elif isinstance(event, SlotEvent) and (slot := self._cluster.slots.get(event.slot.id)):
                    has_answered |= self._obey(slot, event)

    def _obey(self, slot: LiveSlot, order: SlotEvent) -> bool:
        """Says whether that has told the core anything. A preempted task stops at once, and starts over."""
        match order:
            case BatchAssigned() if slot.role is not SlotRole.MEMBER:
                self._run(order)
                return False
            case SlotGranted() if slot.is_wide:
                self._apply(NoteArrived(slot.record.id, 0, Note(NoteKind.READY)))
            case BatchRecalled(batch=batch, reason=StopReason.PREEMPTED) if (
                batch in slot.batches and not slot.leader
            ):
                self._report(
                    slot, batch, Ending(Cause.PREEMPTED), [Usage(slot.fed_at, self._now.wall - slot.fed_at)]
                )
                self._close(slot.record.id)
            case SlotReleased() if not slot.batches:
                self._close(slot.record.id)
            case _:
                return False
        return True

    def _note_wait(self, job: Job) -> None:
        wall = self._now.wall
        if not job.waits_for:
            self._ready_at.setdefault(job.id, wall)
        if job.started_at is not None and job.ended_at is not None:
            self._waits.append(_Wait(job.started_at - self._ready_at.pop(job.id), wall - job.started_at))

    def _run(self, assigned: BatchAssigned) -> None:
        slot = assigned.slot
        starts_at = max(self._busy_until.get(slot.id, self._now.wall), self._now.wall)
        ends_at = starts_at + (assigned.stop - assigned.first) * self._past[slot.job].task_s
        self._busy_until[slot.id] = ends_at
        heapq.heappush(self._ends, _End(ends_at, slot.id, assigned.batch))

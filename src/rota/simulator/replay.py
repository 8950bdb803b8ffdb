"""The simulator plays every runner, and tells the core how long a task took only when it ends."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rota.core import queries
from rota.core.apply import apply
from rota.core.inputs import Answer, Input
from rota.core.inputs.cluster import Restore, Tick
from rota.core.inputs.jobs import SubmitJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.inputs.slots import SlotEnded, TasksEnded
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.tuning import Tuning
from rota.errors import RefusedError, UsageError
from rota.model.cluster.nodes import Drain, Grant, Node
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.events import BatchAssigned, JobChanged, SlotReleased
from rota.model.jobs.job import DEFAULT_QUEUE, After, Condition, Constraints, JobPolicy
from rota.model.jobs.tasks import Cause, Ending, Usage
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


class Result(Struct, frozen=True):
    jobs: int
    mean_wait_s: float
    max_wait_s: float
    mean_bounded_slowdown: float
    utilisation: float  # of the CPUs, from the first submission to the last end
    left_out: int  # jobs that never ran, or that no node or limit could take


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
        self._waits: list[tuple[float, float]] = []  # with the time that the job then took
        self._ends: list[tuple[float, int, int]] = []  # a heap of when, slot and batch
        self._busy_until: dict[int, float] = {}
        self._cpu_s = 0.0
        nodes = [replace(node, drain=Drain.NO) for node in workload.nodes]
        self._apply(Restore(workload.queues, workload.users, nodes))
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
            past.request, past.queue, 0, True, past.max_running, after, constraints, past.priority
        )
        if past.queue not in cluster.queues:
            policy = replace(policy, queue=DEFAULT_QUEUE)
        if not any(
            admission.could_run(node.record, 0, past.owner, policy) for node in cluster.nodes.values()
        ):
            return
        try:
            admission.complete(cluster, past.owner, policy)
        except RefusedError:
            return
        key = self._apply(SubmitJob("", past.owner, policy, past.tasks, finished={}))
        self._ids[past.id] = key
        self._past[key] = past

    def advance_to(self, moment: float) -> None:
        """All that happens at one instant shares a step, as it would share a commit."""
        while self._now.wall < moment:
            self._step()
            deadline = queries.next_deadline(self._cluster)
            at = min(moment, self._ends[0][0] if self._ends else moment, deadline or moment)
            if at == float("inf"):
                return
            self._now = Now(at, at)
            while self._ends and self._ends[0][0] <= at:
                self._end(*heapq.heappop(self._ends)[1:])

    def result(self) -> Result:
        workload = self._workload
        waits = self._waits
        if not waits:
            raise UsageError("there is no job to replay: none ran, or none fits the nodes")
        slowdowns = (max(1, (wait + took) / max(_SLOWDOWN_BOUND_S, took)) for wait, took in waits)
        capacity = sum(node.cpus for node in workload.nodes) * (self._now.wall - self._start)
        return Result(
            len(waits),
            sum(wait for wait, _ in waits) / len(waits),
            max(wait for wait, _ in waits),
            sum(slowdowns) / len(waits),
            self._cpu_s / (capacity or 1),
            workload.left_out + len(workload.jobs) - len(waits),
        )

    def _apply(self, input: Input[Answer]) -> Answer:
        return apply(self._cluster, input, self._now)

    def _end(self, key: int, batch: int) -> None:
        cluster = self._cluster
        now = self._now
        slot = cluster.slots[key]
        span = slot.batches[batch]
        task_s = self._past[slot.record.job].task_s
        self._cpu_s += len(span) * task_s * slot.record.allocation.cpus
        usage = [Usage(now.wall - task_s, task_s)] * len(span)
        self._apply(TasksEnded(key, batch, span.start, _SUCCESS, usage, []))
        if not slot.batches and (slot.record.closing or not slot.job.can_start):
            self._close(key)  # at once, which spares a step

    def _close(self, key: int) -> None:
        self._apply(SlotEnded(key))
        del self._busy_until[key]

    def _step(self) -> None:
        wall = self._now.wall
        closed = True
        while closed:
            closed = False
            for event in self._apply(Tick()):
                if type(event) is JobChanged:
                    job = event.job
                    if not job.waits_for:
                        self._ready_at.setdefault(job.id, wall)
                    if job.started_at is not None and job.ended_at is not None:
                        waited_s = job.started_at - self._ready_at.pop(job.id)
                        self._waits.append((waited_s, wall - job.started_at))
                elif type(event) is BatchAssigned:
                    key = event.slot.id
                    took_s = (event.stop - event.first) * self._past[event.slot.job].task_s
                    self._busy_until[key] = end = max(self._busy_until.get(key, wall), wall) + took_s
                    heapq.heappush(self._ends, (end, key, event.batch))
                elif type(event) is SlotReleased and not self._cluster.slots[event.slot.id].batches:
                    self._close(event.slot.id)
                    closed = True

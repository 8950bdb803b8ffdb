"""A queue: its waiting jobs in their scheduling classes, and what the last pass left for `rota why` to read."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.scheduling_classes import ClassKey, Entry, SchedulingClass
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.queues import Queue

Jobs = Mapping[int, LiveJob]


@dataclass(slots=True, eq=False)
class Hold:
    """Capacity that the last pass kept for a job. With `then`, other jobs may use it if they do not delay it."""

    job: LiveJob
    at: float | None = None  # when the job is expected to start
    then: Tally | None = None  # what will still be taken at that time


class AtLimit(NamedTuple):
    """A user's first job that their limits keep waiting."""

    job: LiveJob
    only_on_gpus: bool

    def competes_with(self, other: LiveJob) -> bool:
        """Whether the other job would use up what this one is waiting for."""
        return other is not self.job and (other.groups.next.request.wants_gpus or not self.only_on_gpus)


@dataclass(slots=True, eq=False)
class LiveQueue:
    record: Queue
    scheduling_classes: dict[ClassKey, SchedulingClass] = field(default_factory=dict)
    holds: dict[LiveNode, list[Hold]] = field(default_factory=dict)
    at_limit: dict[LiveUser, AtLimit] = field(default_factory=dict)
    claimants: set[int] = field(default_factory=set)  # jobs that start once some slots have closed

    def enter(self, job: LiveJob) -> SchedulingClass:
        key = ClassKey(job.work_key, job.record.id if _stands_apart(job) else None)
        scheduling_class = self.scheduling_classes.get(key)
        if scheduling_class is None:
            scheduling_class = self.scheduling_classes[key] = SchedulingClass(key)
        policy = job.record.policy
        job.scheduling_class = scheduling_class
        job.entry = Entry(not policy.urgent, -policy.priority, job.record.id)
        heapq.heappush(scheduling_class.entries, job.entry)
        return scheduling_class

    def note_served(self, job: LiveJob) -> None:
        """In a pass. If the job wants more, it waits in a class of its own from now on."""
        job.apart = True
        if not job.can_start:
            leave(job)
        elif not job.scheduling_class or job.scheduling_class.is_shared:
            self.enter(job)

    def heads(self, jobs: Jobs) -> list[LiveJob]:
        """The first job of every class. Classes that have emptied go."""
        found = []
        for scheduling_class in list(self.scheduling_classes.values()):
            if job := head(jobs, scheduling_class):
                found.append(job)
            else:
                del self.scheduling_classes[scheduling_class.key]
        return found


def leave(job: LiveJob) -> None:
    job.scheduling_class = None
    job.entry = None
    job.reservation = None


def head(jobs: Jobs, scheduling_class: SchedulingClass) -> LiveJob | None:
    """The first job of the class that still wants a slot."""
    while scheduling_class.entries:
        entry = scheduling_class.entries[0]
        job = jobs.get(entry.job)
        if job and job.entry is entry:
            if job.can_start:
                return job
            leave(job)
        heapq.heappop(scheduling_class.entries)
    return None


def in_order(jobs: Jobs, scheduling_class: SchedulingClass) -> Iterator[LiveJob]:
    """The jobs of the class that still want a slot, for reading the first few of many."""
    entries = scheduling_class.entries.copy()
    while entries:
        entry = heapq.heappop(entries)
        job = jobs.get(entry.job)
        if job and job.entry is entry and job.can_start:
            yield job


def _stands_apart(job: LiveJob) -> bool:
    """Whether it matters to its fit which job it is, and not only what it needs."""
    if job.apart or job.needs_setup or job.record.policy.alone:
        return True
    constraints = job.groups.next.constraints
    return bool(constraints.ssh_hosts or constraints.per_host or constraints.cpus_on)

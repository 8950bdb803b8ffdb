"""A queue: its waiting jobs in their scheduling classes."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rota.core.state.live import LiveJob
from rota.core.state.queued.class_families import Family, family_key
from rota.core.state.queued.scheduling_classes import ClassKey, Entry, SchedulingClass
from rota.model.cluster.queues import Queue

Jobs = Mapping[int, LiveJob]


@dataclass(slots=True, eq=False)
class LiveQueue:
    record: Queue
    families: dict[ClassKey, Family] = field(default_factory=dict)
    scheduling_classes: dict[ClassKey, SchedulingClass] = field(default_factory=dict)
    family_of: dict[SchedulingClass, Family] = field(default_factory=dict)
    served_at: int = 0  # how many batches the cluster had sent when one of its jobs last had a turn

    def enter(self, job: LiveJob) -> SchedulingClass:
        key = ClassKey(job.work_key, job.record.id if _stands_apart(job) else None)
        scheduling_class = self.scheduling_classes.get(key) or self._add_class(key)
        policy = job.record.policy
        job.scheduling_class = scheduling_class
        job.entry = Entry(not policy.urgent, -policy.priority, job.record.id)
        heapq.heappush(scheduling_class.entries, job.entry)
        self.note_changed(job)
        return scheduling_class

    def leave(self, jobs: Jobs, job: LiveJob) -> None:
        scheduling_class = job.scheduling_class
        _disown_place(job)
        if scheduling_class:
            self.head(jobs, scheduling_class)

    def note_changed(self, job: LiveJob) -> None:
        """In a figure that its family keeps of it."""
        scheduling_class = job.scheduling_class
        if scheduling_class and scheduling_class.entries[0] is job.entry:
            self.family_of[scheduling_class].put(scheduling_class, job)

    def note_served(self, jobs: Jobs, job: LiveJob) -> None:
        """In a pass. If the job wants more, it waits in a class of its own from now on."""
        scheduling_class = job.scheduling_class
        job.apart = True
        if not job.can_start:
            self.leave(jobs, job)
        elif not scheduling_class:
            self.enter(job)
        elif scheduling_class.is_shared:
            self.enter(job)
            self.head(jobs, scheduling_class)

    def head(self, jobs: Jobs, scheduling_class: SchedulingClass) -> LiveJob | None:
        """The first job of the class that still wants a slot. A class that has none goes."""
        entries = scheduling_class.entries
        if not entries:
            return None
        top = entries[0]
        while entries:
            job = jobs.get(entries[0].job)
            if job and job.entry is entries[0]:
                if job.can_start:
                    if job.entry is not top:
                        self.note_changed(job)
                    return job
                _disown_place(job)
            heapq.heappop(entries)
        self._remove_class(scheduling_class)
        return None

    def heads(self, jobs: Jobs, family: Family | None = None) -> list[LiveJob]:
        """The first job of every class, or of every class in this family."""
        classes = list(self.scheduling_classes.values() if family is None else family)
        return [job for scheduling_class in classes if (job := self.head(jobs, scheduling_class))]

    def _add_class(self, key: ClassKey) -> SchedulingClass:
        scheduling_class = self.scheduling_classes[key] = SchedulingClass(key)
        least = family_key(key)
        family = self.families.get(least)
        if family is None:
            family = self.families[least] = Family(least)
        self.family_of[scheduling_class] = family
        return scheduling_class

    def _remove_class(self, scheduling_class: SchedulingClass) -> None:
        del self.scheduling_classes[scheduling_class.key]
        family = self.family_of.pop(scheduling_class)
        family.remove(scheduling_class)
        if not family:
            del self.families[family.key]


def _disown_place(job: LiveJob) -> None:
    job.scheduling_class = None
    job.entry = None
    job.reservation = None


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

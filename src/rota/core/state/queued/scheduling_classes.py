"""Scheduling classes: the index of waiting jobs, by which a pass costs what it places and not what is queued.

A class holds jobs of one owner whose next task groups need the same. When its first job does not fit, none does,
so a pass looks only at the first. A job whose fit depends on more than that stands apart, in a class of its own.
Classes that differ only in how much they ask for form a family (`class_families`).
"""

from dataclasses import dataclass, field

from msgspec import Struct

from rota.model.jobs.job import Constraints, JobPolicy, Resources


class WorkKey(Struct, frozen=True, gc=False):
    """What waiting tasks share if they are alike to placement and to the autoscaler."""

    owner: str
    request: Resources
    constraints: Constraints
    project: str | None = None
    interactive: bool = False


class Rank(Struct, frozen=True, order=True, gc=False):
    """How pressing a job is. The least goes first."""

    is_ordinary: bool  # as against urgent
    minus_priority: int

    @classmethod
    def of(cls, policy: JobPolicy) -> "Rank":
        return cls(not policy.urgent, -policy.priority)


class Entry(Struct, frozen=True, order=True, gc=False):
    """A job's place in its class: its rank, and then its age."""

    is_ordinary: bool
    minus_priority: int
    job: int


class ClassKey(Struct, frozen=True, gc=False):
    work: WorkKey
    job: int | None  # the one that stands apart in it


@dataclass(slots=True, eq=False)
class SchedulingClass:
    key: ClassKey
    # A heap. A job that leaves only disowns its entry, which is dropped when it comes to the top.
    entries: list[Entry] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return self.key.job is None

"""What the core holds of jobs that wait for single tasks of others. `core/jobs/paired_tasks.py` has the rules.

There is nothing here for each task: which are blocked is in the job's `TaskMap`, and the rest follows from the numbers.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After


class Link(NamedTuple):
    after: After
    numbering: Numbering  # of the other job


@dataclass(slots=True, eq=False)
class Pairing:
    numbering: Numbering
    links: list[Link]
    lacking_files: list[range] = field(default_factory=list)  # blocked tasks that wait for nothing else


@dataclass(slots=True, eq=False)
class Followers:
    """What waits for tasks of one job."""

    paired: set[int] = field(default_factory=set)  # jobs that run after it task by task
    awaited: set[int] = field(default_factory=set)  # the positions of single tasks that jobs run after

"""Queues that share nodes, directly or through others. One pass places the jobs of all of them.

Most queues share none, and are a group by themselves. A group also keeps what its last pass left for `rota why`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.holders import Scope
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.class_families import Family
from rota.core.state.queued.queues import Jobs, LiveQueue
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation


@dataclass(slots=True, eq=False)
class Hold:
    """Capacity that the last pass kept for a job. With `then`, other jobs may use it if they do not delay it."""

    job: LiveJob
    at: float | None = None  # when the job is expected to start
    then: Tally | None = None  # what will still be taken at that time


class AtLimit(NamedTuple):
    """The first job that waits in a scope of limits."""

    job: LiveJob
    needs: Allocation  # for one task, as limits count it
    only_on_gpus: bool
    fits: bool = False  # the limits, so that it waits for nodes

    def competes_with(self, other: LiveJob) -> bool:
        """Whether another job of that scope would use up what this one is waiting for."""
        request = other.groups.next.request
        return (
            other is not self.job
            and not request.preemptible
            and (request.wants_gpus or not self.only_on_gpus)
        )


@dataclass(slots=True, eq=False)
class QueueGroup:
    queues: dict[str, LiveQueue]
    holds: dict[LiveNode, list[Hold]] = field(default_factory=dict)
    at_limit: dict[Scope, AtLimit] = field(default_factory=dict)
    were_first: set[LiveJob] = field(
        default_factory=set
    )  # for a node or under a limit, when last there was a choice
    # Jobs that start once some slots have closed, and with how many tasks.
    claimants: Counter[int] = field(default_factory=Counter)

    @property
    def families(self) -> list[Family]:
        return [family for queue in self.queues.values() for family in queue.families.values()]

    def note_firsts(self) -> None:
        self.were_first = {hold.job for holds in self.holds.values() for hold in holds}
        self.were_first.update(first.job for first in self.at_limit.values())

    def count_classes(self) -> int:
        count = 0
        for queue in self.queues.values():
            count += len(queue.scheduling_classes)
        return count

    def oldest(self, jobs: Jobs) -> list[LiveJob]:
        """The job with the least entry in every family."""
        return [jobs[family.least.entry.job] for family in self.families]


def find(queues: Mapping[str, LiveQueue], nodes: Iterable[LiveNode]) -> list[QueueGroup]:
    together = {name: {name} for name in queues}
    for names in {node.record.queues for node in nodes if node.record.more_queues}:
        joined = set[str]().union(*(together.get(name, ()) for name in names))
        together.update(dict.fromkeys(joined, joined))
    distinct = dict.fromkeys(tuple(sorted(joined)) for joined in together.values())
    return [QueueGroup({name: queues[name] for name in names}) for names in distinct]

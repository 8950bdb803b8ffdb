"""One job's part in a graph of calls: which of its calls take the results of others, and which give theirs.

Only unfinished calls are here, so a graph shrinks as it runs. `core/jobs/call_inputs.py` has the rules.
"""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.state.taskmap import TaskMap
from rota.model.jobs.tasks import Phase, TaskId


class LargeResult(NamedTuple):
    node: str  # where it was made
    size_bytes: int


class Urgency(NamedTuple):
    """Of a ready call. The least goes first."""

    minus_depth: int
    position: int


@dataclass(slots=True, eq=False)
class Call:
    """One that has inputs, or is of a job with a cache."""

    job: int
    position: int
    inputs: tuple[TaskId, ...]
    unmet: int = 0  # how many of them have yet to succeed
    awaits_cache: bool = False  # which counts as one more of those
    depth: int = 1  # the length of the longest chain that it was known to wait for
    is_hastened: bool = False  # its other inputs have been moved ahead
    # These are known once it is ready.
    ready_step: int = 0  # its inputs had ended by this one
    large_inputs: int = 0
    home: str | None = None  # the node that has most of their bytes


@dataclass(slots=True, eq=False)
class CallGraph:
    calls: dict[int, Call] = field(default_factory=dict)  # by position
    # By the position of an input. A call that is no longer in its own job's `calls` is stale.
    consumers: dict[int, list[Call]] = field(default_factory=dict)
    origins: dict[int, TaskId] = field(default_factory=dict)  # of the skipped, since the server started
    input_jobs: set[int] = field(default_factory=set)
    # By home, heaps of the calls that go before the rest. Those that are no longer ready are stale.
    urgent: dict[str | None, list[Urgency]] = field(default_factory=dict)
    result_bytes: int = 0  # of its last large result
    sends_ahead: bool = True  # until a worker could not pass a result on

    def hasten(self, position: int, depth: int, home: str | None) -> None:
        heapq.heappush(self.urgent.setdefault(home, []), Urgency(-depth, position))

    def most_urgent(self, home: str | None, tasks: TaskMap) -> Urgency | None:
        heap = self.urgent.get(home)
        while heap and tasks[heap[0].position].phase is not Phase.READY:
            heapq.heappop(heap)
        if heap:
            return heap[0]
        self.urgent.pop(home, None)
        return None

    def home_of(self, position: int) -> str | None:
        call = self.calls.get(position)
        return call.home if call else None

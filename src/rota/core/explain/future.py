"""Some nodes as a start estimate imagines them, from one expected end to the next."""

import heapq
import math
from collections import deque
from itertools import count
from typing import NamedTuple

from rota.core.fit import capacity, feasibility, windows
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation


class _End(NamedTuple):
    at: float
    number: int  # unique, so that nothing further is compared
    node: LiveNode
    job: int
    allocation: Allocation | None  # or it is the end of a maintenance window


class Future:
    def __init__(self, nodes: list[LiveNode], wall: float) -> None:
        self.at = self._wall = wall
        self._taken: dict[LiveNode, Tally] = {node: node.taken.copy() for node in nodes}
        self._numbers = count()
        self._all_have_windows = all(node.record.windows for node in nodes)
        self._ends = sorted(  # a heap
            _End(window.ends_at, next(self._numbers), node, 0, None)
            for node in nodes
            for window in node.record.windows
        )
        self._too_late: set[LiveJob] = set()  # which only a window's end can change
        self._asking: LiveJob | None = None
        self._untried: deque[LiveNode] = deque()  # for that job, since they last changed
        self._able: dict[LiveNode, None] = {}

    def expect(self, slot: LiveSlot, ends_at: float) -> None:
        heapq.heappush(self._ends, _End(ends_at, -slot.record.id, slot.node, slot.record.job, slot.counted))

    def is_too_late(self, job: LiveJob) -> bool:
        """To start anywhere before a window."""
        may_be = self._all_have_windows and job not in self._too_late
        if may_be and all(windows.in_the_way(node, job, self.at) for node in self._taken):
            self._too_late.add(job)
        return job in self._too_late

    def places(self, job: LiveJob) -> list[LiveNode]:
        """The nodes on which one of its tasks could start at this time, if there are enough."""
        if job is not self._asking:
            self._asking = job
            self._untried = deque(self._taken)
            self._able = {}
        needed = job.groups.next.request.node_count
        self._able = {node: None for node in self._able if not windows.in_the_way(node, job, self.at)}
        while self._untried and len(self._able) < needed:
            node = self._untried.popleft()
            if feasibility.can_start(
                node, self._taken[node], job, self.at if node.record.windows else self._wall
            ):
                self._able[node] = None
        return list(self._able) if len(self._able) == needed else []

    def start(self, job: LiveJob, nodes: list[LiveNode], task_s: float | None) -> None:
        self._asking = None
        for node in nodes:
            allocation = capacity.allocate(node, self._taken[node], job.groups.on(node.record.name))
            self._taken[node].add(job.record.id, allocation)
            if task_s is not None:
                end = _End(self.at + task_s, next(self._numbers), node, job.record.id, allocation)
                heapq.heappush(self._ends, end)

    @property
    def next_end_at(self) -> float:
        return self._ends[0].at if self._ends else math.inf

    def wait_until(self, at: float) -> None:
        while self.next_end_at <= at:
            self.advance()
        self.at = max(at, self.at)

    def advance(self) -> bool:
        """To the next end, if any is known."""
        if not self._ends:
            return False
        end = heapq.heappop(self._ends)
        self.at = max(end.at, self.at)
        if end.allocation:
            self._taken[end.node].add(end.job, end.allocation, -1)
        else:
            self._too_late.clear()
        self._untried.append(end.node)
        return True

"""Finding the waiting calls that a node may run, in a job that has pinned some to nodes."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable

from rota.model.jobs.tasks import Phase, TaskState


class Pins:
    def __init__(self, run_at: Callable[[int], tuple[int, TaskState]]) -> None:
        """`run_at` gives where the run of tasks around a position stops, and its standing."""
        self._run_at = run_at
        self._starts = [0]
        self._nodes: list[str | None] = [None]
        # Heaps that cover every ready task.
        self._spans = defaultdict[str | None, list[tuple[int, int]]](list)

    def from_here(self, first: int, node: str | None) -> None:
        """The tasks from this position on are for this node, or with None for any."""
        if node != self._nodes[-1]:
            self._starts.append(first)
            self._nodes.append(node)

    def note_ready(self, first: int, stop: int) -> None:
        index = bisect_right(self._starts, first) - 1
        while first < stop:
            end = min(self._starts[index + 1], stop) if index + 1 < len(self._starts) else stop
            heapq.heappush(self._spans[self._nodes[index]], (first, end))
            first, index = end, index + 1

    def first_ready(self, node: str | None) -> tuple[int, int, TaskState] | None:
        """Of those that are pinned to just this node."""
        spans = self._spans.get(node)
        while spans:
            first, stop = spans[0]
            run_stop, task_state = self._run_at(first)
            if task_state.phase is Phase.READY:
                return first, min(stop, run_stop), task_state
            heapq.heapreplace(spans, (run_stop, stop)) if run_stop < stop else heapq.heappop(spans)
        return None

    def awaited(self) -> list[str]:
        """The nodes that some waiting task is pinned to."""
        return [node for node in self._spans if node and self.first_ready(node)]

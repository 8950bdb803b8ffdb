"""A job's tasks as runs of equal standing, so that ten million of them cost what one does."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from rota.core.state.pinned_calls import Pins
from rota.model.events import TasksChanged
from rota.model.jobs.tasks import FINAL, Phase, Standing

Run = tuple[int, int, Standing]


class TaskMap:
    def __init__(self, runs: Iterable[tuple[int, Standing]] = (), total: int = 0) -> None:
        self.total = total
        self.pins: Pins | None = None
        self.counts = dict.fromkeys(Phase, 0)
        self._starts: list[int] = []
        self._standings: list[Standing] = []
        self._ready: list[int] = []  # a heap with a position inside every ready run, and some stale ones
        self._changed: set[int] = set()
        for first, standing in runs:
            self._starts.append(first)
            self._standings.append(standing)
        for first, stop, standing in self.runs():
            self.counts[standing.phase] += stop - first
            self._note_ready(first, standing)

    @property
    def unfinished(self) -> int:
        return self.total - sum(self.counts[phase] for phase in FINAL)

    def __getitem__(self, position: int) -> Standing:
        return self._standings[bisect_right(self._starts, position) - 1]

    def runs(self, first: int = 0, stop: int | None = None) -> list[Run]:
        """The runs within a span, cut to it."""
        stop = self.total if stop is None else min(stop, self.total)
        if first >= stop:
            return []
        return [
            (max(self._starts[index], first), min(self._stop_of(index), stop), self._standings[index])
            for index in range(bisect_right(self._starts, first) - 1, bisect_left(self._starts, stop))
        ]

    def has_ready(self, node: str) -> bool:
        if self.pins:
            return bool(self.pins.first_ready(node) or self.pins.first_ready(None))
        return self.counts[Phase.READY] > 0

    def first_ready(self, node: str | None = None) -> Run:
        """The earliest ready run that the node may take, those pinned to it first. There must be one."""
        if self.pins and (pinned := self.pins.first_ready(node) or self.pins.first_ready(None)):
            return pinned
        while True:
            index = bisect_right(self._starts, self._ready[0]) - 1
            if self._standings[index].phase is Phase.READY:
                return self._starts[index], self._stop_of(index), self._standings[index]
            heapq.heappop(self._ready)

    def pin(self, first: int, stop: int, node: str | None) -> None:
        """Each stretch of tasks in turn, once it is there."""
        if node and not self.pins:
            self.pins = Pins(self._run_at)
            self.pins.note_ready(0, first)
        if self.pins:
            self.pins.from_here(first, node)
            self.pins.note_ready(first, stop)

    def extend(self, count: int) -> None:
        first, ready = self.total, Standing(Phase.READY)
        self.total += count
        self.counts[Phase.READY] += count
        self._starts.append(first)
        self._standings.append(ready)
        self._changed.add(first)
        self._note_ready(first, ready)
        self._merge(len(self._starts) - 1)

    def set(self, first: int, stop: int, standing: Standing) -> None:
        low, high = self._split(first), self._split(stop)
        for index in range(low, high):
            self.counts[self._standings[index].phase] -= self._stop_of(index) - self._starts[index]
        self.counts[standing.phase] += stop - first
        self._changed.update(self._starts[low:high])
        self._starts[low:high] = [first]
        self._standings[low:high] = [standing]
        self._note_ready(first, standing)
        if self.pins and standing.phase is Phase.READY:
            self.pins.note_ready(first, stop)
        self._merge(low + 1)
        self._merge(low)

    def take_changes(self, job: int) -> TasksChanged:
        changes = TasksChanged(job, [], [])
        for position in sorted(self._changed):
            index = bisect_right(self._starts, position) - 1
            if self._starts[index] == position:
                changes.runs.append((position, self._standings[index]))
            else:
                changes.merged.append(position)
        self._changed.clear()
        return changes

    def _run_at(self, position: int) -> tuple[int, Standing]:
        index = bisect_right(self._starts, position) - 1
        return self._stop_of(index), self._standings[index]

    def _stop_of(self, index: int) -> int:
        return self._starts[index + 1] if index + 1 < len(self._starts) else self.total

    def _note_ready(self, position: int, standing: Standing) -> None:
        if standing.phase is Phase.READY:
            heapq.heappush(self._ready, position)

    def _split(self, position: int) -> int:
        """Make a run start at this position, and give its index."""
        index = bisect_left(self._starts, position)
        if position < self.total and (index == len(self._starts) or self._starts[index] != position):
            standing = self._standings[index - 1]
            self._note_ready(self._starts[index - 1], standing)
            self._note_ready(position, standing)
            self._starts.insert(index, position)
            self._standings.insert(index, standing)
            self._changed.add(position)
        return index

    def _merge(self, index: int) -> None:
        if 0 < index < len(self._starts) and self._standings[index] == self._standings[index - 1]:
            self._changed.add(self._starts.pop(index))
            del self._standings[index]

"""A job's tasks as runs of equal standing, so that ten million of them cost what one does."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from rota.core.state.pinned_calls import Pins
from rota.model.events import TasksChanged
from rota.model.jobs.tasks import FINAL, Phase, TaskState

Run = tuple[int, int, TaskState]


class TaskMap:
    def __init__(self, runs: Iterable[tuple[int, TaskState]] = (), total: int = 0) -> None:
        self.total = total
        self.pins: Pins | None = None
        self.counts = dict.fromkeys(Phase, 0)
        self._starts: list[int] = []
        self._task_states: list[TaskState] = []
        self._ready: list[int] = []  # a heap with a position inside every ready run, and some stale ones
        self._changed: set[int] = set()
        for first, task_state in runs:
            self._starts.append(first)
            self._task_states.append(task_state)
        for first, stop, task_state in self.runs():
            self.counts[task_state.phase] += stop - first
            self._note_ready(first, task_state)

    @property
    def unfinished(self) -> int:
        return self.total - sum(self.counts[phase] for phase in FINAL)

    def __getitem__(self, position: int) -> TaskState:
        return self._task_states[bisect_right(self._starts, position) - 1]

    def runs(self, first: int = 0, stop: int | None = None) -> list[Run]:
        """The runs within a span, cut to it."""
        stop = self.total if stop is None else min(stop, self.total)
        if first >= stop:
            return []
        return [
            (max(self._starts[index], first), min(self._stop_of(index), stop), self._task_states[index])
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
            if self._task_states[index].phase is Phase.READY:
                return self._starts[index], self._stop_of(index), self._task_states[index]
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
        first, ready = self.total, TaskState(Phase.READY)
        self.total += count
        self.counts[Phase.READY] += count
        self._starts.append(first)
        self._task_states.append(ready)
        self._changed.add(first)
        self._note_ready(first, ready)
        self._merge(len(self._starts) - 1)

    def set(self, first: int, stop: int, task_state: TaskState) -> None:
        low, high = self._split(first), self._split(stop)
        for index in range(low, high):
            self.counts[self._task_states[index].phase] -= self._stop_of(index) - self._starts[index]
        self.counts[task_state.phase] += stop - first
        self._changed.update(self._starts[low:high])
        self._starts[low:high] = [first]
        self._task_states[low:high] = [task_state]
        self._note_ready(first, task_state)
        if self.pins and task_state.phase is Phase.READY:
            self.pins.note_ready(first, stop)
        self._merge(low + 1)
        self._merge(low)

    def take_changes(self, job: int) -> TasksChanged:
        changes = TasksChanged(job, [], [])
        for position in sorted(self._changed):
            index = bisect_right(self._starts, position) - 1
            if self._starts[index] == position:
                changes.runs.append((position, self._task_states[index]))
            else:
                changes.merged.append(position)
        self._changed.clear()
        return changes

    def _run_at(self, position: int) -> tuple[int, TaskState]:
        index = bisect_right(self._starts, position) - 1
        return self._stop_of(index), self._task_states[index]

    def _stop_of(self, index: int) -> int:
        return self._starts[index + 1] if index + 1 < len(self._starts) else self.total

    def _note_ready(self, position: int, task_state: TaskState) -> None:
        if task_state.phase is Phase.READY:
            heapq.heappush(self._ready, position)

    def _split(self, position: int) -> int:
        """Make a run start at this position, and give its index."""
        index = bisect_left(self._starts, position)
        if position < self.total and (index == len(self._starts) or self._starts[index] != position):
            task_state = self._task_states[index - 1]
            self._note_ready(self._starts[index - 1], task_state)
            self._note_ready(position, task_state)
            self._starts.insert(index, position)
            self._task_states.insert(index, task_state)
            self._changed.add(position)
        return index

    def _merge(self, index: int) -> None:
        if 0 < index < len(self._starts) and self._task_states[index] == self._task_states[index - 1]:
            self._changed.add(self._starts.pop(index))
            del self._task_states[index]

"""Task groups, which are what gets placed. A group is some of a job's tasks, with one request.

A plain job has one, its main group. Calls that are pinned to a node form a group for that node.

Jobs take turns, and groups are placed: in a job's turn, each node is judged for the group that it would run,
`groups.on(node)`. Where no node has been chosen yet, as in a scheduling class, under a limit or in the autoscaler,
`groups.next` stands for the job. So no check reads a request or constraints from the job itself.
"""

import copy
import heapq
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from rota.core.state.taskmap import Run, TaskMap
from rota.model.jobs.job import Constraints, JobPolicy, Resources
from rota.model.jobs.tasks import Phase


class Requirements(Protocol):
    """What a task asks of a node: a `TaskGroup`, or the `JobPolicy` of a job that is yet to be admitted."""

    @property
    def queue(self) -> str: ...
    @property
    def request(self) -> Resources: ...
    @property
    def constraints(self) -> Constraints: ...


@dataclass(slots=True, eq=False)
class TaskGroup:
    queue: str
    request: Resources
    constraints: Constraints
    node: str | None = None  # the only one that may run its tasks
    # These two are kept only once its job has several groups.
    ready: int = 0
    spans: list[tuple[int, int]] = field(
        default_factory=list
    )  # a heap that covers its ready tasks, and others

    def may_run_on(self, node: str) -> bool:
        return self.node is None or self.node == node


class TaskGroups:
    """One job's groups, and which of its tasks belong to each."""

    __slots__ = ("_groups", "_main", "_nodes", "_starts", "_tasks", "are_several", "next")

    # These exist only once there are several, since a cluster may hold very many plain jobs.
    _groups: dict[str | None, TaskGroup]  # by their nodes
    _starts: list[int]  # the tasks from each of these positions up to the next
    _nodes: list[str | None]  # are in this node's group

    def __init__(self, tasks: TaskMap, policy: JobPolicy) -> None:
        self.are_several = False
        self._tasks = tasks
        self._main = TaskGroup(policy.queue, policy.request, policy.constraints)
        self.next = self._main  # one that has ready tasks, if any has

    def on(self, node: str) -> TaskGroup:
        """The group that the node would run next: its own, or else the main one.

        If neither has a ready task, it is one that `may_run_on` keeps off the node.
        """
        if not self.are_several:
            return self._main
        return self._ready_on(node) or self.next

    def has_ready(self, node: str) -> bool:
        if not self.are_several:
            return self._tasks.counts[Phase.READY] > 0
        return self._ready_on(node) is not None

    def first_ready(self, node: str) -> Run:
        """The tasks that the node is to run next. There must be some."""
        if not self.are_several:
            return self._tasks.first_ready()
        spans = self.on(node).spans
        while True:
            first, stop = spans[0]
            _, run_stop, state = self._tasks.run_at(first)
            if state.phase is Phase.READY:
                return first, min(stop, run_stop), state
            if run_stop < stop:
                heapq.heapreplace(spans, (run_stop, stop))
            else:
                heapq.heappop(spans)

    def count_ready(self, node: str | None) -> int:
        """The ready tasks of this node's group, or with None of the main one."""
        return self._groups[node].ready if self.are_several else self._tasks.counts[Phase.READY]

    def awaited_nodes(self) -> list[str]:
        """Those that some ready task is pinned to."""
        if not self.are_several:
            return []
        return [node for node, group in self._groups.items() if node and group.ready]

    def add(self, first: int, stop: int, node: str | None) -> None:
        """The job's newest tasks join this node's group, or with None the main one."""
        if node and not self.are_several:
            self.are_several = True
            self._groups = {None: self._main}
            self._starts = [0]
            self._nodes = [None]
            self._tasks.on_change = self._note_change
            self._take_in(0, first)
        if not self.are_several:
            return
        if node not in self._groups:
            self._groups[node] = replace(self._main, node=node, ready=0, spans=[])
        if node != self._nodes[-1]:
            self._starts.append(first)
            self._nodes.append(node)
        self._take_in(first, stop)

    def follow(self, policy: JobPolicy) -> None:
        """The job has been altered."""
        if not self.are_several:
            self._main = self.next = TaskGroup(policy.queue, policy.request, policy.constraints)
            return
        self._groups = {
            node: replace(group, queue=policy.queue, request=policy.request, constraints=policy.constraints)
            for node, group in self._groups.items()
        }
        self._main = self._groups[None]
        self.next = self._groups[self.next.node]

    def imagine(self, policy: JobPolicy) -> "TaskGroups":
        """As they would be if it were, for reading only."""
        imagined = copy.copy(self)
        imagined.follow(policy)
        return imagined

    def _ready_on(self, node: str) -> TaskGroup | None:
        for group in (self._groups.get(node), self._main):
            if group and group.ready:
                return group
        return None

    def _take_in(self, first: int, stop: int) -> None:
        """Tasks in any state, as they are after a restart."""
        for group, low, high in self._divide(first, stop):
            heapq.heappush(group.spans, (low, high))
            for run_first, run_stop, state in self._tasks.runs(low, high):
                if state.phase is Phase.READY:
                    group.ready += run_stop - run_first
        self._choose_next()

    def _note_change(self, was: list[Run], phase: Phase) -> None:
        for first, stop, state in was:
            if state.phase is Phase.READY:
                for group, low, high in self._divide(first, stop):
                    group.ready -= high - low
        if was and phase is Phase.READY:
            first, _, _ = was[0]
            _, stop, _ = was[-1]
            for group, low, high in self._divide(first, stop):
                group.ready += high - low
                heapq.heappush(group.spans, (low, high))
        self._choose_next()

    def _choose_next(self) -> None:
        if not self.next.ready and self._tasks.counts[Phase.READY]:
            self.next = next((group for group in self._groups.values() if group.ready), self._main)

    def _divide(self, first: int, stop: int) -> Iterator[tuple[TaskGroup, int, int]]:
        """Into the spans that are each of one group."""
        index = bisect_right(self._starts, first) - 1
        while first < stop:
            is_last = index + 1 == len(self._starts)
            end = stop if is_last else min(self._starts[index + 1], stop)
            yield self._groups[self._nodes[index]], first, end
            first = end
            index += 1

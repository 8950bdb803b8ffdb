"""Task groups, which are what gets placed. A group is some of a job's tasks, with one request.

A plain job has one, its main group. Calls that are pinned to a node form a group for that node. Tasks whose
memory has been doubled equally often form one too, which waits until those that need less have started.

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
from rota.model.jobs.tasks import Phase, TaskState


class Requirements(Protocol):
    """What a task asks of a node: a `TaskGroup`, or the `JobPolicy` of a job that is yet to be admitted."""

    @property
    def queue(self) -> str: ...
    @property
    def request(self) -> Resources: ...
    @property
    def constraints(self) -> Constraints: ...
    @property
    def interactive(self) -> bool: ...


@dataclass(slots=True, eq=False)
class TaskGroup:
    queue: str
    request: Resources
    constraints: Constraints
    interactive: bool = False
    node: str | None = None  # the only one that may run its tasks
    doublings: int = 0  # of their memory
    # These two are kept only once its job has several groups.
    ready: int = 0
    spans: list[tuple[int, int]] = field(
        default_factory=list
    )  # a heap that covers its ready tasks, and others

    def may_run_on(self, node: str) -> bool:
        return self.node is None or self.node == node


class TaskGroups:
    """One job's groups, and which of its tasks belong to each."""

    __slots__ = (
        "_groups",
        "_levels",
        "_main",
        "_nodes",
        "_policy",
        "_starts",
        "_tasks",
        "are_several",
        "next",
    )

    # These exist only once there are several, since a cluster may hold very many plain jobs.
    _groups: dict[tuple[str | None, int], TaskGroup]  # by their nodes and their doublings
    _levels: int  # one more than the most doublings
    _starts: list[int]  # the tasks from each of these positions up to the next
    _nodes: list[str | None]  # are pinned to this node

    def __init__(self, tasks: TaskMap, policy: JobPolicy) -> None:
        self.are_several = False
        self._tasks = tasks
        self._policy = policy
        self._main = self._new_group(None, 0)
        self.next = self._main  # one that has ready tasks, if any has

    def on(self, node: str) -> TaskGroup:
        """The group that the node would run next: its own, or else one that is for any node.

        If none has a ready task, it is one that `may_run_on` keeps off the node.
        """
        if not self.are_several:
            return self._main
        return self._ready_on(node) or self.next

    def has_ready(self, node: str, doublings: int) -> bool:
        """For a slot on the node, whose memory is that of so many doublings."""
        if not self.are_several:
            return self._tasks.counts[Phase.READY] > 0
        group = self._ready_on(node)
        return group is not None and group.doublings == doublings

    def first_ready(self, node: str) -> Run:
        """The tasks that the node is to run next. There must be some."""
        if not self.are_several:
            return self._tasks.first_ready()
        group = self.on(node)
        spans = group.spans
        while True:
            first, stop = spans[0]
            _, run_stop, state = self._tasks.run_at(first)
            if state.phase is Phase.READY and state.doublings == group.doublings:
                return first, min(stop, run_stop), state
            if run_stop < stop:
                heapq.heapreplace(spans, (run_stop, stop))
            else:
                heapq.heappop(spans)

    def count_ready(self, node: str | None) -> int:
        """The ready tasks that are pinned to this node, or with None to none, and that need what `next` does."""
        if not self.are_several:
            return self._tasks.counts[Phase.READY]
        group = self._groups.get((node, self.next.doublings))
        return group.ready if group else 0

    def awaited_nodes(self) -> list[str]:
        """Those that some ready task is pinned to."""
        if not self.are_several:
            return []
        return list(
            dict.fromkeys(group.node for group in self._groups.values() if group.node and group.ready)
        )

    def add(self, first: int, stop: int, node: str | None) -> None:
        """The job's newest tasks are pinned to this node, or with None to none."""
        if node:
            self.tell_apart(first)
        if not self.are_several:
            return
        if node != self._nodes[-1]:
            self._starts.append(first)
            self._nodes.append(node)
        self._take_in(first, stop)

    def tell_apart(self, stop: int) -> None:
        """From now on there may be several. The tasks before `stop` have been added already."""
        if self.are_several:
            return
        self.are_several = True
        self._groups = {(None, 0): self._main}
        self._levels = 1
        self._starts = [0]
        self._nodes = [None]
        self._tasks.on_change = self._note_change
        self._take_in(0, stop)

    def follow(self, policy: JobPolicy) -> None:
        """The job has been altered."""
        self._policy = policy
        if not self.are_several:
            self._main = self.next = self._new_group(None, 0)
            return
        self._groups = {
            key: replace(self._new_group(*key), ready=group.ready, spans=group.spans)
            for key, group in self._groups.items()
        }
        self._main = self._groups[None, 0]
        self.next = self._groups[self.next.node, self.next.doublings]

    def imagine(self, policy: JobPolicy) -> "TaskGroups":
        """As they would be if it were, for reading only."""
        imagined = copy.copy(self)
        imagined.follow(policy)
        return imagined

    def _new_group(self, node: str | None, doublings: int) -> TaskGroup:
        policy = self._policy
        request = policy.request_after(doublings)
        return TaskGroup(policy.queue, request, policy.constraints, policy.interactive, node, doublings)

    def _ready_on(self, node: str) -> TaskGroup | None:
        for doublings in range(self._levels):
            for group in (self._groups.get((node, doublings)), self._groups.get((None, doublings))):
                if group and group.ready:
                    return group
        return None

    def _take_in(self, first: int, stop: int) -> None:
        """Tasks in any state, as they are after a restart."""
        for run in self._tasks.runs(first, stop):
            self._count(run, 1)
        self._choose_next()

    def _note_change(self, was: list[Run], state: TaskState) -> None:
        for run in was:
            self._count(run, -1)
        if was:
            first, _, _ = was[0]
            _, stop, _ = was[-1]
            self._count((first, stop, state), 1)
        self._choose_next()

    def _count(self, run: Run, sign: int) -> None:
        first, stop, state = run
        if state.phase is not Phase.READY:
            return
        for node, low, high in self._divide(first, stop):
            key = node, state.doublings
            if key not in self._groups:
                self._groups[key] = self._new_group(*key)
                self._levels = max(self._levels, state.doublings + 1)
            group = self._groups[key]
            group.ready += sign * (high - low)
            if sign > 0:
                heapq.heappush(group.spans, (low, high))

    def _choose_next(self) -> None:
        if (self.next.doublings or not self.next.ready) and self._tasks.counts[Phase.READY]:
            ready = (group for group in self._groups.values() if group.ready)
            self.next = min(ready, key=lambda group: group.doublings, default=self._main)

    def _divide(self, first: int, stop: int) -> Iterator[tuple[str | None, int, int]]:
        """Into the spans that are each pinned alike."""
        index = bisect_right(self._starts, first) - 1
        while first < stop:
            is_last = index + 1 == len(self._starts)
            end = stop if is_last else min(self._starts[index + 1], stop)
            yield self._nodes[index], first, end
            first = end
            index += 1

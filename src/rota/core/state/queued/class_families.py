"""Families of scheduling classes, by which a pass costs no more when every job asks for something else.

The classes of a family differ only in memory, time, disk, the size of the snapshot and the directory. They are the
leaves of a B-tree, sorted by what they ask for. A leaf has the figures of its class's first job, and a branch has the
least of each figure below it. So a search goes straight to the job whose turn is first, and passes over any branch in
which even the least is too much.
"""

import heapq
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from rota.core.state.live import LiveJob, Turn
from rota.core.state.queued.scheduling_classes import ClassKey, Entry, SchedulingClass

_MOST_CHILDREN = 12
_SORT_KEY = attrgetter("sort_key")


class Least(NamedTuple):
    """Each figure is the least among some jobs, and so they may be of different jobs."""

    # What decides their turns.
    entry: Entry
    firm_since: float
    ready_at: float
    turn: Turn
    # What decides whether they fit.
    memory_bytes: int
    minus_memory_bytes: int  # which gives the most
    disk_bytes: int
    minus_disk_bytes: int
    time_s: float
    snapshot_bytes: int
    is_sweep: bool

    @classmethod
    def of(cls, job: LiveJob) -> "Least":
        assert job.entry
        group = job.groups.next
        memory_bytes = group.request.memory_bytes or 0
        disk_bytes = group.request.disk_bytes or 0
        return cls(
            job.entry,
            job.firm_since,
            math.inf if job.record.ready_at is None else job.record.ready_at,
            job.turn,
            memory_bytes,
            -memory_bytes,
            disk_bytes,
            -disk_bytes,
            group.request.time_s or 0,
            group.constraints.snapshot_bytes or 0,
            job.is_sweep,
        )


def family_key(key: ClassKey) -> ClassKey:
    """It is also the least that any class of the family could ask for."""
    if key.job is not None:
        return key
    request = key.work.request
    constraints = key.work.constraints
    least_request = replace(
        request,
        memory_bytes=request.memory_bytes and 1,
        time_s=request.time_s and math.ulp(0),
        disk_bytes=request.disk_bytes and 1,
    )
    least_constraints = replace(
        constraints,
        snapshot_bytes=constraints.snapshot_bytes and 0,
        origin=replace(constraints.origin, keys=()),
    )
    return ClassKey(replace(key.work, request=least_request, constraints=least_constraints), None)


@dataclass(slots=True, eq=False)
class _Node:
    least: Least
    sort_key: tuple[float, ...]  # nothing below it sorts earlier
    children: list["_Node"] = field(default_factory=list)  # a leaf has none
    parent: "_Node | None" = None


class Family:
    __slots__ = ("_leaves", "_root", "directories", "key")

    def __init__(self, key: ClassKey) -> None:
        self.key = key
        self.directories = Counter[str]()  # the keys of its classes' origins
        self._leaves: dict[SchedulingClass, _Node] = {}
        self._root: _Node | None = None

    def __len__(self) -> int:
        return len(self._leaves)

    def __iter__(self) -> Iterator[SchedulingClass]:
        return iter(self._leaves)

    @property
    def least(self) -> Least:
        assert self._root
        return self._root.least

    def put(self, scheduling_class: SchedulingClass, first: LiveJob) -> None:
        least = Least.of(first)
        if leaf := self._leaves.get(scheduling_class):
            leaf.least = least
            _update(leaf.parent)
            return
        self.directories.update(scheduling_class.key.work.constraints.origin.keys)
        leaf = _Node(
            least, sort_key=(least.memory_bytes, least.disk_bytes, least.time_s, least.snapshot_bytes)
        )
        self._leaves[scheduling_class] = leaf
        self._insert(leaf)

    def remove(self, scheduling_class: SchedulingClass) -> None:
        for key in scheduling_class.key.work.constraints.origin.keys:
            self.directories[key] -= 1
            if not self.directories[key]:
                del self.directories[key]
        node = self._leaves.pop(scheduling_class)
        while (parent := node.parent) and not node.children:
            parent.children.remove(node)
            node.parent = None
            node = parent
        if node.children:
            _update(node)
        else:
            self._root = None

    def search(self, key: Callable[[Least], Any], is_wanted: Callable[[Least], bool]) -> Iterator[int]:
        """The first jobs of the classes that are wanted, by their keys. No class may be added meanwhile.

        Less must never have a greater key, or be less wanted. What is wanted may narrow as the search goes on.
        """
        numbers = count()  # so that nodes are never compared
        heap = [(key(self._root.least), next(numbers), self._root)] if self._root else []
        while heap:
            _, _, node = heapq.heappop(heap)
            if not is_wanted(node.least):
                continue
            if node.parent and not node.children:  # a leaf, unless it has been removed meanwhile
                yield node.least.entry.job
            for child in node.children:
                if is_wanted(child.least):
                    heapq.heappush(heap, (key(child.least), next(numbers), child))

    def _insert(self, leaf: _Node) -> None:
        if not self._root:
            self._root = leaf.parent = _Node(leaf.least, leaf.sort_key, [leaf])
            return
        branch = self._root
        while True:
            branch.sort_key = min(branch.sort_key, leaf.sort_key)
            branch.least = Least._make(map(min, branch.least, leaf.least))
            index = bisect_right(branch.children, leaf.sort_key, key=_SORT_KEY)
            child = branch.children[max(index - 1, 0)]
            if not child.children:
                break
            branch = child
        leaf.parent = branch
        branch.children.insert(index, leaf)
        self._split(branch)

    def _split(self, branch: _Node) -> None:
        """If it has too many children, a new sibling takes half of them."""
        if len(branch.children) <= _MOST_CHILDREN:
            return
        if not branch.parent:
            self._root = branch.parent = _Node(branch.least, branch.sort_key, [branch])
        moved = branch.children[_MOST_CHILDREN // 2 :]
        del branch.children[_MOST_CHILDREN // 2 :]
        branch.least = _least_of(branch.children)
        sibling = _Node(_least_of(moved), moved[0].sort_key, moved, branch.parent)
        for child in moved:
            child.parent = sibling
        siblings = branch.parent.children
        siblings.insert(siblings.index(branch) + 1, sibling)
        self._split(branch.parent)


def _update(branch: _Node | None) -> None:
    """After a change below it."""
    while branch and (least := _least_of(branch.children)) != branch.least:
        branch.least = least
        branch = branch.parent


def _least_of(nodes: list[_Node]) -> Least:
    return Least._make(map(min, zip(*[node.least for node in nodes], strict=True)))

"""What the agent knows of one slot, and which blobs that slot needs on the node."""

import asyncio
import os
import time
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from rota.agent.slots.runners import Runner
from rota.model.files.snapshots import blobs_of
from rota.model.jobs.node_setup import NodeUse
from rota.runner.slot_directory import SlotConfig
from rota.runner.task_setup.brought_environment import Brought
from rota.wire import slots

NEED_FILES = slots.Run, slots.StageFiles


@dataclass
class HeldSlot:
    runner: Runner
    config: SlotConfig
    protocol: int  # its runner's
    opened: slots.Open | None = None  # None for an adopted slot, until the server repeats it
    fetched: set[Path] = field(default_factory=set)  # the blobs that are on the node for it
    fetching: asyncio.Task[None] | None = None
    waiting: deque[slots.Order] = field(default_factory=deque)  # orders that wait for a download
    damage: str | None = None  # why the rest of its journal is of no use
    # Why blobs were given up, for when reports are read again.
    unstored: dict[str, str] = field(default_factory=dict)
    has_blamed_node: bool = False
    is_adopted: bool = False
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # its processes and scratch have gone
    since: float = field(default_factory=time.monotonic)
    _use: NodeUse | None = None
    _lasting: set[Path] = field(default_factory=set)  # the blobs that it needs for as long as it lives
    _inputs: dict[int, set[Path]] = field(default_factory=dict)  # those of each batch that is not over
    _stops: dict[int, int] = field(default_factory=dict)  # of those batches
    _owed: set[Path] = field(default_factory=set)  # for changes, which outlast the batch that brought them
    _recalls: list[slots.Recall] = field(default_factory=list)  # that stop tasks

    @property
    def blobs(self) -> set[Path]:
        """Those that must stay on the node."""
        return self._lasting.union(*self._inputs.values())

    @property
    def lacks_packages(self) -> bool:
        wants_some = bool(self.opened and self.opened.spec.packages and not Brought.of(self.opened.spec))
        return wants_some and not os.path.lexists(self.runner.directory.environment)

    def note_order(self, order: slots.Order) -> None:
        directory = self.config.blobs
        if isinstance(order, slots.StageFiles):
            self._use = order.use
        elif isinstance(order, slots.Recall) and range(*order.kill):
            self._recalls.append(order)
        elif isinstance(order, slots.Run):
            if self.opened and self.opened.takes_blobs and order.batch not in self._inputs:
                self.fetched.clear()  # a task that is requeued needs again what it took
            inputs = [blob for piece in order.inputs for blob in piece.blobs]
            inputs += order.result_blobs
            self._inputs[order.batch] = {_blob_path(directory, blob) for blob in inputs}
            self._stops[order.batch] = order.stop
            if order.changes:
                changed = blobs_of(change.entry for change in order.changes)
                self._owed = (self._owed - self.fetched) | {Path(directory, blob) for blob in changed}
        self._lasting |= self._needed_for_good(order)

    def note_reports(self, reports: list[slots.Report], links: set[Path]) -> set[Path]:
        """Gives the blobs that it has let go of. A runner works in order, so an ending ends the batches before it.

        The last batch keeps what was downloaded for it, which the next is likely to want too. It keeps no `links`.
        """
        if self._recalls:
            oldest = min(report.batch for report in reports)
            self._recalls = [recall for recall in self._recalls if recall.batch >= oldest]
        newest = next((report for report in reversed(reports) if type(report) is slots.Ended), None)
        if newest is None:
            return set()
        released = set[Path]()
        for batch in [batch for batch in self._inputs if batch < newest.batch]:
            released |= self._inputs.pop(batch)
            del self._stops[batch]
        inputs = self._inputs.get(newest.batch)
        if inputs and newest.first + len(newest.usage) >= self._stops[newest.batch]:
            released |= inputs & links
            inputs -= links
        if not released:
            return released
        unused = released.difference(self._lasting, *self._inputs.values())
        self.fetched -= unused
        return unused

    def missing(self, order: slots.Order) -> set[Path]:
        inputs = self._inputs.get(order.batch, ()) if isinstance(order, slots.Run) and self.opened else ()
        return self._needed_for_good(order).union(inputs) - self.fetched

    def is_recalled(self, report: slots.Report) -> bool:
        """Whether all the tasks that it speaks of are to be stopped."""
        stopped = [range(*recall.kill) for recall in self._recalls if recall.batch == report.batch]
        if not isinstance(report, slots.Ended):
            return bool(stopped)
        tasks = range(report.first, report.first + len(report.usage))
        return all(any(task in span for span in stopped) for task in tasks)

    def _needed_for_good(self, order: slots.Order) -> set[Path]:
        if not isinstance(order, NEED_FILES) or not self.opened:
            return set()
        carried = order.carried if isinstance(order, slots.Run) else {}
        blobs = self.opened.spec.blobs(in_place=self.opened.in_place and not carried)
        blobs += (blob for entries in carried.values() for blob in blobs_of(entries))
        blobs += self._use.blobs if self._use else ()
        return {_blob_path(self.config.blobs, blob) for blob in blobs} | self._owed


@lru_cache(1_024)
def _blob_path(directory: str, blob: str) -> Path:
    """Every batch names its job's blobs again, and making their paths would slow each round trip."""
    return Path(directory, blob)

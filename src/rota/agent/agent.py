"""Carries out the instructions of the agent's state, and tells it what the runners do."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rota.agent import state, workspace
from rota.agent.runners import Runner
from rota.agent.transfers import Transfers
from rota.model.nodes import Node
from rota.model.tasks import Blob
from rota.model.version import PROTOCOL
from rota.runner.directory import Place
from rota.wire import slots

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    runner: Runner
    place: Place
    blobs: list[str] = field(default_factory=list)  # that each of its tasks needs
    behind: deque[slots.Order] = field(default_factory=deque)  # orders that wait for a download
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class Agent:
    def __init__(self, node: Node, space: workspace.Workspace, transfers: Transfers) -> None:
        self.send: Callable[[slots.FromAgent], None] = lambda message: None
        self._space, self._transfers = space, transfers
        self._slots: dict[int, _Slot] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spare: Runner | None = None
        for directory in space.directories():
            self._adopt(Runner(directory))
        space.drop_unused_blobs()
        self.state = state.AgentState(node, list(self._slots))
        self._start_spare()

    @property
    def busy(self) -> bool:
        return any(not slot.cleared.is_set() for slot in self._slots.values())

    def perform(self, instructions: list[state.Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case state.Send(message):
                    self.send(message)
                case state.Tell(order):
                    self._tell(self._slots[order.slot], order)
                case state.Read(key, offset):
                    self._read(key, offset)
                case state.Start(opened):
                    self._start(opened)
                case state.Trim(key, offset):
                    self._slots[key].runner.trim(offset)
                case state.Discard(key) if key in self._slots:
                    slot = self._slots.pop(key)
                    self._spawn(self._discard(slot.runner, slot.place, slot.cleared.is_set()))

    async def leave(self, *, close: bool = False, kill: bool = False) -> None:
        """Runners stay for the next agent, unless they are closed (once idle) or killed."""
        if self._spare:
            self._spawn(self._discard(self._spare, None))
            self._spare = None
        slots_left = list(self._slots.values())
        for slot in slots_left:
            if kill:
                await self._discard(slot.runner, slot.place)
            elif close:
                slot.runner.tell(slots.Close(slot.place.slot))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=0.3 if close or not slots_left else 0.02)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)

    def _adopt(self, runner: Runner) -> None:
        directory, place = runner.directory, None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            place = directory.read_place()
        if place and place.protocol == PROTOCOL and (directory.journal.exists() or not runner.gone.is_set()):
            self._space.adopt(place)
            self._hold(runner, place)
            return
        if directory.journal.exists():
            log.error("cannot adopt the runner in %s, which is damaged or of another version", directory.path)
        self._spawn(self._discard(runner, place))

    def _start_spare(self) -> None:
        if not self._spare:
            try:
                self._spare = Runner.start(self._space.new_directory())
            except OSError as error:
                log.error("cannot start a runner: %s", error)

    def _start(self, opened: slots.Open) -> None:
        runner, self._spare = self._spare, None
        if runner and runner.gone.is_set():
            self._spawn(self._discard(runner, None))
            runner = None
        try:
            runner = runner or Runner.start(self._space.new_directory())
            place = self._space.prepare(opened, runner.directory)
        except OSError as error:
            log.error("cannot open slot %d: %s", opened.slot, error)
            if runner:
                self._spawn(self._discard(runner, None))
            self.perform(self.state.runner_ended(opened.slot, f"its node could not set it up: {error}"))
            return
        self._tell(self._hold(runner, place), opened)
        # A little later, because this slot's first task needs the CPU more.
        asyncio.get_running_loop().call_later(0.05, self._start_spare)

    def _hold(self, runner: Runner, place: Place) -> _Slot:
        slot = self._slots[place.slot] = _Slot(runner, place)
        runner.on_ring = lambda: self.perform(self.state.journal_grew(place.slot))
        self._spawn(self._outlive(slot))
        return slot

    async def _outlive(self, slot: _Slot) -> None:
        runner = slot.runner
        await runner.gone.wait()
        how = await asyncio.to_thread(runner.wait)
        await asyncio.to_thread(workspace.clear, runner.directory, slot.place)
        slot.cleared.set()
        if self._slots.get(slot.place.slot) is slot:
            lost_because = None if runner.directory.closed.exists() else how
            if lost_because:
                log.warning("slot %d of job %d is lost: %s", slot.place.slot, slot.place.job, how)
            self.perform(self.state.runner_ended(slot.place.slot, lost_because))

    async def _discard(self, runner: Runner, place: Place | None, cleared: bool = False) -> None:
        if not cleared:
            runner.kill()
            await asyncio.to_thread(workspace.clear, runner.directory, place)
            await asyncio.to_thread(runner.wait)
        runner.close()
        await asyncio.to_thread(workspace.remove_tree, runner.directory.path)
        if place:
            self._space.release(place)

    def _tell(self, slot: _Slot, order: slots.Order) -> None:
        if isinstance(order, slots.Open):
            slot.blobs = order.work.blobs
        if slot.behind or _missing(slot, order):
            slot.behind.append(order)
            if len(slot.behind) == 1:
                self._spawn(self._fetch_and_tell(slot))
        else:
            slot.runner.tell(order)

    async def _fetch_and_tell(self, slot: _Slot) -> None:
        while slot.behind and not slot.runner.gone.is_set():
            for path in _missing(slot, slot.behind[0]):
                await self._transfers.fetch(slot.place.owner, path)
            slot.runner.tell(slot.behind.popleft())

    def _read(self, key: int, offset: int) -> None:
        slot = self._slots.get(key)
        try:
            found, end, more = slot.runner.read(offset) if slot else ([], offset, False)
        except (OSError, msgspec.DecodeError) as error:
            assert slot
            log.error("the journal of slot %d cannot be read, so the slot ends: %s", key, error)
            slot.runner.directory.closed.unlink(missing_ok=True)
            self._spawn(asyncio.to_thread(workspace.clear, slot.runner.directory, slot.place))
            found, end, more = [], offset, False
        reports = slots.Reports(key, offset, end, found)
        ended = (report for report in found if isinstance(report, slots.Ended))
        if slot and (blobs := [v.digest for report in ended for v in report.values if type(v) is Blob]):
            self._spawn(self._deliver(slot.runner.directory.results, blobs, reports, more))
        else:
            self.perform(self.state.was_read(reports, more))

    async def _deliver(self, results: Path, blobs: list[str], reports: slots.Reports, more: bool) -> None:
        for blob in blobs:
            await self._transfers.deliver(results / Path(blob).name)
        self.perform(self.state.was_read(reports, more))


def _missing(slot: _Slot, order: slots.Order) -> list[Path]:
    if not isinstance(order, slots.Run):
        return []
    needed = {*slot.blobs, *(blob for piece in order.inputs for blob in piece.blobs)}
    return [path for blob in needed if not (path := Path(slot.place.blobs, blob)).exists()]

"""Carries out the instructions of the agent's state, and tells it what the runners do."""

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rota.agent import state, workspace
from rota.agent.runners import Runner
from rota.agent.transfers import Transfers
from rota.errors import RotaError
from rota.model.environment import SLOT_MARKER
from rota.model.nodes import Offer
from rota.model.tasks import Blob
from rota.model.version import PROTOCOL
from rota.runner.directory import Place
from rota.wire import slots

log = logging.getLogger(__name__)
_ENVIRONMENT_S = 30 * 86_400


@dataclass
class _Slot:
    runner: Runner
    place: Place
    opened: slots.Open | None = None  # None for an adopted slot, until the server repeats it
    blobs: set[Path] = field(default_factory=set)  # every one that it has needed
    supplied: set[Path] = field(default_factory=set)
    supplying: asyncio.Task[None] | None = None
    behind: deque[slots.Order] = field(default_factory=deque)  # orders that wait for a download
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class Agent:
    def __init__(self, name: str, offer: Offer, space: workspace.Workspace, transfers: Transfers) -> None:
        self.send: Callable[[slots.FromAgent], None] = lambda message: None
        self._space, self._transfers = space, transfers
        self._slots: dict[int, _Slot] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spare: Runner | None = None
        self._leaving = False
        for directory in space.directories():
            self._adopt(Runner(directory))
        self.state = state.AgentState(name, offer, list(self._slots))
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

    def sweep_caches(self) -> None:
        self._sweep_blobs()
        if self._space.environments.exists():
            from rota.agent import environments

            links = (slot.runner.directory.environment for slot in self._slots.values())
            in_use = [link.readlink() for link in links if link.is_symlink()]
            self._spawn(
                asyncio.to_thread(environments.sweep, self._space.environments, _ENVIRONMENT_S, in_use)
            )

    async def leave(self, *, close: bool = False, kill: bool = False) -> None:
        """Runners stay for the next agent, unless they are closed (once idle) or killed."""
        if self._spare:
            self._spawn(self._discard(self._spare, None))
            self._spare = None
        slots_left = list(self._slots.values())
        self._leaving = True
        if kill:
            self._slots.clear()
            await asyncio.gather(*(self._discard(slot.runner, slot.place) for slot in slots_left))
        elif close:
            for slot in slots_left:
                slot.runner.tell(slots.Close(slot.place.slot))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=0.3 if close or kill or not slots_left else 0.02)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task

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
        if not self._spare and not self._leaving:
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
        await asyncio.to_thread(workspace.clear, runner.directory, slot.place, _lacks_packages(slot))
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
            self._sweep_blobs()

    def _sweep_blobs(self) -> None:
        if all(slot.opened for slot in self._slots.values()):
            self._space.sweep_blobs({path for slot in self._slots.values() for path in slot.blobs})

    def _tell(self, slot: _Slot, order: slots.Order) -> None:
        if isinstance(order, slots.Open):
            slot.opened = order
        slot.blobs |= _needed(slot, order)
        if slot.supplying and isinstance(order, slots.Recall):
            # It need not wait for a download or a build: a runner gives back a batch that was recalled first.
            slot.supplying.cancel()
            recalls = [
                slots.Recall(run.slot, run.batch, (0, 0)) for run in slot.behind if isinstance(run, slots.Run)
            ]
            for passed in (order, *recalls, *slot.behind):
                slot.runner.tell(passed)
            slot.supplying = None
            slot.behind.clear()
        elif (
            slot.supplying or _needed(slot, order) or (isinstance(order, slots.Run) and _lacks_packages(slot))
        ):
            slot.behind.append(order)
            slot.supplying = slot.supplying or self._spawn(self._supply_and_tell(slot))
        else:
            slot.runner.tell(order)

    async def _supply_and_tell(self, slot: _Slot) -> None:
        while slot.behind and not slot.runner.gone.is_set():
            order = slot.behind[0]
            needed = _needed(slot, order)
            work = [self._transfers.fetch(slot.place, path) for path in needed]
            if isinstance(order, slots.Run) and _lacks_packages(slot):
                work.append(asyncio.to_thread(self._build_packages, slot))
            troubles = [trouble for trouble in await asyncio.gather(*work) if trouble]
            if troubles and isinstance(order, slots.Run):
                slot.behind[0] = msgspec.structs.replace(order, trouble=troubles[0])
            slot.supplied |= {path for path in needed if path.exists()}
            slot.runner.tell(slot.behind.popleft())
        slot.supplying = None

    def _build_packages(self, slot: _Slot) -> None:
        from rota.agent import environments

        assert slot.opened
        work, link = slot.opened.work, slot.runner.directory.environment
        assert work.packages
        with contextlib.suppress(OSError):  # the slot has ended, or was recalled and has built again
            try:
                env = work.env | work.env_overrides | {SLOT_MARKER: slot.place.env[SLOT_MARKER]}
                built = environments.build(
                    self._space.environments, work.packages.python, work.packages.requirements, env
                )
            except (RotaError, OSError) as error:
                link.write_text(str(error))
            else:
                link.symlink_to(built)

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
        if slot and (blobs := _mentioned(found)):
            self._spawn(self._deliver(slot, blobs, reports, more))
        else:
            self.perform(self.state.was_read(reports, more))

    async def _deliver(self, slot: _Slot, blobs: set[str], reports: slots.Reports, more: bool) -> None:
        results = slot.runner.directory.results
        await asyncio.gather(
            *(self._transfers.deliver(slot.place, results / Path(blob).name) for blob in blobs)
        )
        self.perform(self.state.was_read(reports, more))


def _needed(slot: _Slot, order: slots.Order) -> set[Path]:
    if not isinstance(order, slots.Run) or not slot.opened:
        return set()
    blobs = slot.opened.work.blobs(in_place=slot.opened.in_place)
    blobs += (blob for piece in order.inputs for blob in piece.blobs)
    return {Path(slot.place.blobs, blob) for blob in blobs} - slot.supplied


def _lacks_packages(slot: _Slot) -> bool:
    return bool(slot.opened and slot.opened.work.packages) and not os.path.lexists(
        slot.runner.directory.environment
    )


def _mentioned(reports: list[slots.Report]) -> set[str]:
    """The blobs that the server must have before it gets these reports."""
    blobs = set()
    for report in reports:
        if isinstance(report, slots.Ended):
            blobs |= {value.digest for value in report.values if type(value) is Blob}
        elif isinstance(report, slots.Made):
            blobs |= {entry.blob for entry in report.entries if entry.blob}
    return blobs

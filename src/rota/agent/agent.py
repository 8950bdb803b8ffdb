"""Carries out the instructions of the agent's state, and tells it what the runners do."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from rota.agent import state
from rota.agent.hardware import memory_watch
from rota.agent.hardware.gpus import NodeGpus
from rota.agent.hardware.health import Health
from rota.agent.node_requests import NodeRequests
from rota.agent.slots import cleanup, report_checks, workspace
from rota.agent.slots.held_slot import NEED_FILES, HeldSlot
from rota.agent.slots.runners import Runner
from rota.agent.threads import patiently
from rota.agent.transfers import Transfers
from rota.errors import PASSING, RefusedError
from rota.model.cluster.nodes import NodeInfo
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.tasks import Cause
from rota.model.version import PROTOCOL, describe, understands
from rota.runner.directory import Directory, SlotConfig
from rota.runner.limits.memory import read as read_memory
from rota.wire import slots

log = logging.getLogger(__name__)
_BUILT_YET_S = 0.05
_MEMORY_S = 0.2
_TRY_AGAIN_S = 0.5


class Agent:
    def __init__(
        self,
        name: str,
        info: NodeInfo,
        space: workspace.Workspace,
        transfers: Transfers,
        gpu_devices: NodeGpus,
        node_requests: NodeRequests,
    ) -> None:
        self.send: Callable[[slots.FromAgent], None] = lambda message: None
        self._space = space
        self._transfers = transfers
        self.gpu_devices = gpu_devices
        self.node_requests = node_requests
        self._slots: dict[int, HeldSlot] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spares: dict[bool, Runner] = {}  # by whether it is to become a user
        self._leaving = False
        self._memory = memory_watch.MemoryWatch(info.memory_bytes)
        self._watches_memory = False
        self._health = Health(space.fault)
        self._has_let_go = False  # of blobs, since the last check
        for directory in space.directories():
            self._adopt(Runner(directory))
        self.state = state.AgentState(name, info, list(self._slots))
        self._watch_memory()
        self._start_spare(for_user=False)

    @property
    def busy(self) -> bool:
        return any(not slot.cleared.is_set() for slot in self._slots.values())

    async def busy_gpus(self) -> tuple[str, ...]:
        """Those that programs outside rota use."""
        if not self.gpu_devices.watched:
            return ()
        held = self._held_gpus()
        markers = {slot.runner.directory.path.name for slot in self._slots.values()}
        busy = await asyncio.to_thread(self.gpu_devices.busy, held, markers)
        return tuple(gpu for gpu in busy if gpu in held or gpu not in self._held_gpus())  # granted meanwhile

    async def check_health(self) -> str | None:
        """Why this node can set no slot up, if so."""
        if self._has_let_go and self._space.is_short_of_space():
            self._has_let_go = False
            self._sweep_blobs()
        return await self._health.check()

    def held_runners(self) -> dict[int, slots.HeldRunner]:
        return {key: slots.HeldRunner(slot.config.job, slot.protocol) for key, slot in self._slots.items()}

    def _held_gpus(self) -> set[str]:
        return {gpu for slot in self._slots.values() for gpu in slot.config.gpus}

    def perform(self, instructions: list[state.Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case state.Send(message):
                    self.send(message)
                case state.Tell(order) if order.slot in self._slots:
                    self._tell(self._slots[order.slot], order)
                case state.Read(key, offset):
                    self._read(key, offset)
                case state.Start(opened):
                    self._start(opened)
                case state.Trim(key, offset) if key in self._slots:
                    self._slots[key].runner.trim(offset)
                case state.Discard(key) if key in self._slots:
                    slot = self._slots.pop(key)
                    if not slot.runner.gone.is_set():
                        log.warning(
                            "job=%d slot=%d of %s is ended, because the server does not have it here",
                            slot.config.job,
                            key,
                            slot.config.owner,
                        )
                    self._spawn(self._forget(slot))

    def directory(self, slot: int) -> Directory | None:
        return self._slots[slot].runner.directory if slot in self._slots else None

    def sweep_caches(self) -> None:
        self._sweep_blobs()
        if self._space.environments.exists():
            from rota.runner import environments

            self._spawn(
                asyncio.to_thread(environments.sweep, self._space.environments, environments.UNUSED_S)
            )

    async def leave(self, *, close: bool = False, kill: bool = False) -> None:
        """Runners stay for the next agent, unless they are closed (once idle) or killed."""
        while self._spares:
            self._spawn(self._discard(self._spares.popitem()[1], None))
        slots_left = list(self._slots.values())
        self._leaving = True
        if kill:
            self._slots.clear()
            await asyncio.gather(*(self._discard(slot.runner, slot.config) for slot in slots_left))
        elif close:
            for slot in slots_left:
                slot.runner.tell(slots.Close(slot.config.slot))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=0.3 if close or kill or not slots_left else 0.02)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task

    def _adopt(self, runner: Runner) -> None:
        directory = runner.directory
        config = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            config = directory.read_config()
        if config and (directory.journal.exists() or not runner.gone.is_set()):
            if not understands(config.protocol, config.newest_protocol):
                raise RefusedError(
                    f"{describe(config.newest_protocol)} runs job {config.job} here, and this is {describe(PROTOCOL)}",
                    f"let an agent of that release finish it, or end its task and remove {directory.path}",
                )
            self._space.adopt(config)
            self._hold(runner, config, config.newest_protocol)
            return
        if directory.journal.exists():
            log.error("cannot adopt the runner in %s, which is damaged", directory.path)
        self._spawn(self._discard(runner, config))

    def _start_spare(self, for_user: bool) -> None:
        if for_user not in self._spares and not self._leaving:
            try:
                self._spares[for_user] = self._new_runner(for_user)
            except OSError as error:
                log.error("cannot start a runner: %s", error)

    def _new_runner(self, for_user: bool) -> Runner:
        directory = self._space.new_directory()
        try:
            return Runner.start(directory, for_user)
        except OSError:
            self._spawn(patiently(cleanup.remove, directory, None))
            raise

    def _start(self, opened: slots.Open) -> None:
        try:
            user = self._space.user_for(opened)
        except (RefusedError, OSError) as error:
            if isinstance(error, OSError) and error.errno in PASSING:
                self._fault(opened.slot, f"it cannot set a slot up: {error.strerror}")
                return
            because = str(error) if isinstance(error, RefusedError) else f"has no scratch directory: {error}"
            log.warning("job=%d is refused: this node %s", opened.job, because)
            self.perform(self.state.refused(opened.slot, because))
            return
        runner = self._spares.pop(bool(user), None)
        if runner and not runner.is_usable:
            self._spawn(self._discard(runner, None))
            runner = None
        try:
            runner = runner or self._new_runner(bool(user))
            config = self._space.prepare(
                opened, runner.directory, user, may_be_blamed=self._health.may_be_blamed_by(opened.job)
            )
        except OSError as error:
            log.error("job=%d slot=%d cannot be opened: %s", opened.job, opened.slot, error)
            if runner:
                self._spawn(self._discard(runner, self._space.config_of(opened.slot)))
            self._fault(opened.slot, self._space.fault() or f"it cannot set a slot up: {error}")
            return
        self._tell(self._hold(runner, config, PROTOCOL), opened)
        if not self._watches_memory:
            self._watch_memory()
        # A little later, because this slot's first task needs the CPU more.
        asyncio.get_running_loop().call_later(0.05, self._start_spare, bool(user))

    def _watch_memory(self) -> None:
        """Again and again, for as long as there are slots."""
        self._watches_memory = bool(self._slots) and not self._leaving
        if self._watches_memory:
            asyncio.get_running_loop().call_later(_MEMORY_S, self._watch_memory)
        live = {key: slot for key, slot in self._slots.items() if not slot.runner.gone.is_set()}
        readings = {key: found for key, slot in live.items() if (found := read_memory(slot.runner.directory))}
        cgroups = next((slot.config.cgroups for slot in live.values()), [])
        for key in self._memory.choose(readings, cgroups):
            log.warning(
                "job=%d slot=%d is stopped, as the node is short of memory", live[key].config.job, key
            )
            live[key].runner.tell(slots.Evict(key, readings[key].serial))
        self.perform(self.state.memory_measured(memory_watch.unbooked(readings)))

    def _fault(self, slot: int, fault: str) -> None:
        self._health.is_suspect = True
        self.perform(self.state.faulted(slot, fault))

    def _hold(self, runner: Runner, config: SlotConfig, protocol: int) -> HeldSlot:
        slot = self._slots[config.slot] = HeldSlot(runner, config, protocol)
        runner.on_notice = lambda: self.perform(self.state.journal_grew(config.slot))
        self._spawn(self._outlive(slot))
        return slot

    async def _outlive(self, slot: HeldSlot) -> None:
        runner = slot.runner
        await runner.gone.wait()
        how = await asyncio.to_thread(runner.wait)
        await patiently(cleanup.clear, runner.directory, slot.config, slot.lacks_packages)
        slot.cleared.set()
        if self._slots.get(slot.config.slot) is slot:
            lost_because = slot.damage or (None if runner.directory.closed.exists() else how)
            if not runner.directory.journal.exists() and (fault := self._space.fault()):
                self._fault(slot.config.slot, fault)
                return
            if lost_because:
                log.warning("job=%d slot=%d is lost: %s", slot.config.job, slot.config.slot, lost_because)
            self.perform(self.state.runner_ended(slot.config.slot, lost_because))

    async def _forget(self, slot: HeldSlot) -> None:
        await self._discard(slot.runner, slot.config, slot.cleared.is_set())
        if slot.has_blamed_node:
            self._sweep_blobs(keep_unused=False)
            await self._health.review_false_alarm(slot.config.job)

    async def _discard(self, runner: Runner, config: SlotConfig | None, cleared: bool = False) -> None:
        if not cleared:
            runner.kill()
            await patiently(cleanup.clear, runner.directory, config)
            await asyncio.to_thread(runner.wait)
        runner.close()
        await patiently(cleanup.remove, runner.directory, config)
        if config:
            self._space.release(config)
            self._sweep_blobs()

    def _sweep_blobs(self, *, keep_unused: bool = True) -> None:
        if all(slot.opened for slot in self._slots.values()):
            held = (slot.blobs for slot in self._slots.values())
            with contextlib.suppress(OSError):  # the next sweep tries again
                self._space.sweep_blobs(set[Path]().union(*held), keep_unused=keep_unused)

    def _tell(self, slot: HeldSlot, order: slots.Order) -> None:
        if isinstance(order, slots.Open):
            slot.opened = order
            slot.runner.tell(order)  # a repeat may bring a new proxy, which must not wait for a download
            return
        slot.note_order(order)
        if slot.fetching and isinstance(order, slots.Recall):
            # It need not wait for a download or a build: a runner gives back a batch that was recalled first.
            slot.fetching.cancel()
            recalls = [
                slots.Recall(run.slot, run.batch, (0, 0))
                for run in slot.waiting
                if isinstance(run, slots.Run)
            ]
            for passed in (order, *recalls, *slot.waiting):
                slot.runner.tell(passed)
            slot.fetching = None
            slot.waiting.clear()
        elif slot.fetching or slot.missing(order) or (isinstance(order, NEED_FILES) and slot.lacks_packages):
            slot.waiting.append(order)
            slot.fetching = slot.fetching or self._spawn(self._supply_and_tell(slot))
        else:
            slot.runner.tell(order)

    async def _supply_and_tell(self, slot: HeldSlot) -> None:
        while slot.waiting and not slot.runner.gone.is_set():
            order = slot.waiting[0]
            needed = slot.missing(order)
            work = [self._fetch(slot.config, path) for path in needed]
            if isinstance(order, NEED_FILES) and slot.lacks_packages:
                work.append(self._build_packages(slot))
            troubles = [trouble for trouble in await asyncio.gather(*work) if trouble]
            if troubles and isinstance(order, NEED_FILES):
                slot.waiting[0] = msgspec.structs.replace(order, trouble=troubles[0])
            slot.fetched |= {path for path in needed if path.exists()}
            slot.runner.tell(slot.waiting.popleft())
        slot.fetching = None

    async def _fetch(self, config: SlotConfig, blob: Path) -> str | None:
        if not await self._transfers.fetch(config, blob):
            return None
        self._sweep_blobs(keep_unused=False)  # the cache may have taken the room
        return await self._transfers.fetch(config, blob)

    async def _build_packages(self, slot: HeldSlot) -> None:
        if slot.config.account:  # its warden has them built as the user, and outlives this agent
            while slot.lacks_packages and not slot.runner.gone.is_set():
                await asyncio.sleep(_BUILT_YET_S)
            return
        await patiently(self._provide_packages, slot)

    def _provide_packages(self, slot: HeldSlot) -> None:
        from rota.runner import environments

        assert slot.opened
        marker = slot.config.env[SLOT_MARKER]
        link = slot.runner.directory.environment
        environments.provide(self._space.environments, slot.opened.spec, marker, link)

    def _read(self, key: int, offset: int) -> None:
        slot = self._slots.get(key)
        try:
            found, end, more = slot.runner.read(offset) if slot else ([], offset, False)
            if slot and slot.config.account:
                report_checks.check(found)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            assert slot
            if isinstance(error, OSError) and error.errno in PASSING:
                asyncio.get_running_loop().call_later(_TRY_AGAIN_S, self._read, key, offset)
                return
            self._end_damaged(slot, f"its reports cannot be read: {error}")
            found = []
            end = offset
            more = False
        is_in_memory = slot is not None and slot.runner.overflow is not None
        reports = slots.Reports(key, offset, end, found, wants_receipt=is_in_memory)
        if slot and found:
            self._note_reports(slot, found)
        if slot and (blobs := slots.blobs_in(found)):
            self._spawn(self._deliver(slot, blobs, reports, more))
        else:
            self.perform(self.state.was_read(reports, more))

    def _note_reports(self, slot: HeldSlot, reports: list[slots.Report]) -> None:
        self._has_let_go |= slot.note_reports(reports)
        for report in reports:
            if type(report) is slots.Returned and report.fault:
                self._health.is_suspect = slot.has_blamed_node = True
            elif type(report) is slots.Ended and report.ending.cause is Cause.SUCCESS:
                self._health.task_succeeded(slot.config.job)

    def _end_damaged(self, slot: HeldSlot, how: str) -> None:
        if slot.damage:
            return
        slot.damage = how
        log.error("job=%d slot=%d must end: %s", slot.config.job, slot.config.slot, how)
        if slot.cleared.is_set():
            self.perform(self.state.runner_ended(slot.config.slot, how))
        else:
            self._spawn(patiently(cleanup.clear, slot.runner.directory, slot.config))

    async def _deliver(self, slot: HeldSlot, blobs: set[str], reports: slots.Reports, more: bool) -> None:
        results = slot.runner.directory.results
        usage = (used for each in reports.reports if type(each) is slots.Ended for used in each.usage)
        took_s = max((used.wall_s for used in usage), default=time.monotonic() - slot.since)

        def is_wanted() -> bool:
            is_held = self._slots.get(reports.slot) is slot
            return is_held and not all(slot.is_recalled(r) for r in reports.reports if slots.blobs_in([r]))

        troubles = await asyncio.gather(
            *(self._transfers.deliver(slot.config, results / Path(b).name, took_s, is_wanted) for b in blobs)
        )
        unstored = {blob: trouble for blob, trouble in zip(blobs, troubles, strict=True) if trouble}
        self.perform(self.state.was_read(msgspec.structs.replace(reports, unstored=unstored), more))

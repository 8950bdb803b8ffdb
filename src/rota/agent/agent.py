"""Carries out the instructions of the agent's state, and tells it what the runners do.

Each slot gets a new runner, which is forked so that the job need not wait for Python. When a runner has gone, the
agent first clears what it left behind, and only then says that the slot has ended. Its directory, with the journal,
stays until the server says to forget the slot. At its start an agent adopts every runner whose
directory it finds.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rota.agent import state
from rota.agent.hardware import memory_watch
from rota.agent.hardware.gpus import NodeGpus
from rota.agent.hardware.health import Health
from rota.agent.node_requests import NodeRequests
from rota.agent.slots import cleanup, report_checks
from rota.agent.slots.forks import ForkServer
from rota.agent.slots.held_slot import HeldSlot
from rota.agent.slots.order_relay import OrderRelay
from rota.agent.slots.runners import JournalPart, Runner
from rota.agent.slots.workspace import Workspace
from rota.agent.threads import patiently
from rota.agent.transfers import Transfers
from rota.errors import PASSING, RefusedError
from rota.model.cluster.nodes import NodeInfo
from rota.model.jobs.tasks import Cause
from rota.model.version import PROTOCOL, describe, understands
from rota.runner.limits.memory import read as read_memory
from rota.runner.slot_directory import Directory, SlotConfig
from rota.wire import slots

log = logging.getLogger(__name__)
_MEMORY_S = 0.2
_MEMORY_IN_A_POD_S = 0.025  # where running short kills every task
_TRY_AGAIN_S = 0.5


class Agent:
    def __init__(
        self,
        name: str,
        info: NodeInfo,
        workspace: Workspace,
        transfers: Transfers,
        gpus: NodeGpus,
        node_requests: NodeRequests,
        health_check: str | None = None,
    ) -> None:
        self.send: Callable[[slots.FromAgent], None] = lambda message: None
        self._workspace = workspace
        self._transfers = transfers
        self.gpus = gpus
        self.node_requests = node_requests
        self._slots: dict[int, HeldSlot] = {}
        node_requests.slots = self._slots
        self._tasks: set[asyncio.Task[None]] = set()
        self._fork_servers: dict[bool, ForkServer] = {}  # by whether their runners become users
        self._leaving = False
        self._memory = memory_watch.MemoryWatch(info.memory_bytes)
        self._watches_memory = False
        self._health = Health(workspace.fault)
        self._health_check = None
        if health_check:
            from rota.agent.hardware.health_check import HealthCheck

            self._health_check = HealthCheck(health_check, name)
            self._health_check.start()
        empty_cache = partial(self._sweep_blobs, keep_unused=False)
        self._orders = OrderRelay(transfers, workspace.environments, self._spawn, empty_cache)
        self._has_unused_blobs = False  # more than at the last check
        for directory in workspace.directories():
            self._adopt(Runner(directory))
        self.state = state.AgentState(name, info, list(self._slots))
        self._watch_memory()
        with contextlib.suppress(OSError):  # the first slot tries again, and says why not
            self._fork_server(for_users=False)

    @property
    def busy(self) -> bool:
        return any(not slot.cleared.is_set() for slot in self._slots.values())

    async def busy_gpus(self) -> tuple[str, ...]:
        """Those that programs outside rota use."""
        if not self.gpus.watched:
            return ()
        held = self._held_gpus()
        markers = {slot.runner.directory.path.name for slot in self._slots.values()}
        busy = await asyncio.to_thread(self.gpus.busy, held, markers)
        granted_meanwhile = self._held_gpus() - held
        return tuple(gpu for gpu in busy if gpu not in granted_meanwhile)

    async def check_health(self) -> str | None:
        """Why this node can set no slot up or fails its admin's check, if so."""
        if self._has_unused_blobs and self._workspace.cache.is_short_of_space():
            self._has_unused_blobs = False
            self._sweep_blobs()
        failure = await self._health_check.trouble() if self._health_check else None
        return failure or await self._health.check()

    def held_runners(self) -> dict[int, slots.HeldRunner]:
        return {key: slots.HeldRunner(slot.config.job, slot.protocol) for key, slot in self._slots.items()}

    def _held_gpus(self) -> set[str]:
        return {gpu for slot in self._slots.values() for gpu in slot.config.gpus}

    def perform(self, instructions: list[state.Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case state.Send(message):
                    self.send(message)
                case state.Tell(slots.Open() as opened) if opened.slot in self._slots:
                    self._orders.tell(self._slots[opened.slot], self._workspace.with_setup(opened))
                case state.Tell(order) if order.slot in self._slots:
                    self._orders.tell(self._slots[order.slot], order)
                case state.Read(key, offset):
                    self._read(key, offset)
                case state.Start(opened):
                    self._start(self._workspace.with_setup(opened))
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
        if self._workspace.environments.exists():
            from rota.host.environments import store

            self._spawn(asyncio.to_thread(store.sweep, self._workspace.environments, store.UNUSED_S))

    async def leave(self, *, close: bool = False, kill: bool = False) -> None:
        """Runners stay for the next agent, unless they are closed (once idle) or killed."""
        if self._health_check:
            self._health_check.stop()
        for fork_server in self._fork_servers.values():
            self._spawn(fork_server.close())
        slots_left = list(self._slots.values())
        self._leaving = True
        if kill:
            self._slots.clear()
            await asyncio.gather(*(self._discard(slot.runner, slot.config) for slot in slots_left))
        elif close:
            for slot in slots_left:
                slot.runner.tell(slots.Close(slot.config.slot))
        if self._tasks:
            leaves_runners = slots_left and not close and not kill  # whose tasks here would never finish
            await asyncio.wait(self._tasks, timeout=0.02 if leaves_runners else 0.3)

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
            self._workspace.adopt(config)
            self._hold(runner, config, config.newest_protocol).is_adopted = True
            return
        if directory.journal.exists():
            log.error("cannot adopt the runner in %s, which is damaged", directory.path)
        self._spawn(self._discard(runner, config))

    def _fork_server(self, *, for_users: bool) -> ForkServer:
        if for_users in self._fork_servers and not self._fork_servers[for_users].is_usable:
            self._spawn(self._fork_servers.pop(for_users).close())
        if for_users not in self._fork_servers:
            self._fork_servers[for_users] = ForkServer(self._workspace.runners, for_users=for_users)
        return self._fork_servers[for_users]

    def _new_runner(self, opened: slots.Open, *, for_user: bool) -> Runner:
        fork_server = self._fork_server(for_users=for_user)
        directory = self._workspace.new_directory()
        try:
            return Runner.start(directory, opened, fork_server)
        except OSError:
            self._spawn(patiently(cleanup.remove, directory, None))
            raise

    def _start(self, opened: slots.Open) -> None:
        try:
            user = self._workspace.user_for(opened)
        except (RefusedError, OSError) as error:
            if isinstance(error, OSError) and error.errno in PASSING:
                self._fault(opened.slot, f"it cannot set a slot up: {error.strerror}")
                return
            because = str(error) if isinstance(error, RefusedError) else f"has no scratch directory: {error}"
            log.warning("job=%d is refused: this node %s", opened.job, because)
            self.perform(self.state.refused(opened.slot, because))
            return
        runner = None
        try:
            runner = self._new_runner(opened, for_user=bool(user))
            config = self._workspace.prepare(
                opened, runner.directory, user, may_be_blamed=self._health.may_be_blamed_by(opened.job)
            )
        except OSError as error:
            log.error("job=%d slot=%d cannot be opened: %s", opened.job, opened.slot, error)
            if runner:
                self._spawn(self._discard(runner, self._workspace.config_of(opened.slot)))
            self._fault(opened.slot, self._workspace.fault() or f"it cannot set a slot up: {error}")
            return
        self._orders.tell(self._hold(runner, config, PROTOCOL), opened)
        if not self._watches_memory:
            self._watch_memory()

    def _watch_memory(self) -> None:
        """Again and again, for as long as there are slots."""
        self._watches_memory = bool(self._slots) and not self._leaving
        if self._watches_memory:
            pause_s = _MEMORY_IN_A_POD_S if self._workspace.pod_task_bytes else _MEMORY_S
            asyncio.get_running_loop().call_later(pause_s, self._watch_memory)
        live = {key: slot for key, slot in self._slots.items() if not slot.runner.gone.is_set()}
        found = {key: read_memory(slot.runner.directory) for key, slot in live.items()}
        readings = {key: reading for key, reading in found.items() if reading}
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
        self._spawn(self._clear_when_gone(slot))
        return slot

    async def _clear_when_gone(self, slot: HeldSlot) -> None:
        runner = slot.runner
        key = slot.config.slot
        await runner.gone.wait()
        await runner.until_ended()
        await patiently(cleanup.clear, runner.directory, slot.config, slot.lacks_packages)
        slot.cleared.set()
        if self._slots.get(key) is not slot:  # it has been discarded
            return
        lost_because = slot.damage or (None if runner.directory.closed.exists() else runner.describe_ending())
        has_taken_slot = runner.directory.journal.exists()
        fault = None if has_taken_slot else self._workspace.fault() or runner.fault
        if fault:
            self._fault(key, fault)
            return
        if lost_because:
            log.warning("job=%d slot=%d is lost: %s", slot.config.job, key, lost_because)
        self.perform(self.state.runner_ended(key, lost_because))

    async def _forget(self, slot: HeldSlot) -> None:
        await self._discard(slot.runner, slot.config, slot.cleared.is_set())
        if slot.has_blamed_node:
            self._sweep_blobs(keep_unused=False)
            await self._health.review_false_alarm(slot.config.job)

    async def _discard(self, runner: Runner, config: SlotConfig | None, cleared: bool = False) -> None:
        if not cleared:
            await runner.until_started()
            await patiently(cleanup.clear, runner.directory, config)
            await runner.until_ended()
        runner.close()
        await patiently(cleanup.remove, runner.directory, config)
        if config:
            self._workspace.release(config)
            self._sweep_blobs()

    def _blobs_in_use(self) -> set[Path] | None:
        """None while that is not known of an adopted slot."""
        if not all(slot.opened for slot in self._slots.values()):
            return None
        return set[Path]().union(*(slot.blobs for slot in self._slots.values()))

    def _release_blobs(self, blobs: set[Path]) -> None:
        self._has_unused_blobs = True
        cache = self._workspace.cache
        if (blobs or cache.may_be_overfull) and (in_use := self._blobs_in_use()) is not None:
            cache.release(blobs, in_use)

    def _sweep_blobs(self, *, keep_unused: bool = True) -> None:
        if (in_use := self._blobs_in_use()) is not None:
            with contextlib.suppress(OSError):  # the next sweep tries again
                self._workspace.cache.sweep(in_use, keep_unused=keep_unused)
        if self._transfers.lasting:
            self._transfers.lasting.sweep(keep_unused=keep_unused)

    def _read(self, key: int, offset: int) -> None:
        slot = self._slots.get(key)
        if not slot:
            self.perform(self.state.was_read(slots.Reports(key, offset, offset, []), False))
            return
        try:
            part = slot.runner.read(offset)
            if slot.config.account:
                report_checks.check(part.reports)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            if isinstance(error, OSError) and error.errno in PASSING:
                asyncio.get_running_loop().call_later(_TRY_AGAIN_S, self._read, key, offset)
                return
            self._end_damaged(slot, f"its reports cannot be read: {error}")
            part = JournalPart([], offset, has_more=False)
        is_in_memory = slot.runner.overflow is not None
        reports = slots.Reports(key, offset, part.end, part.reports, wants_receipt=is_in_memory)
        if part.reports:
            self._note_reports(slot, part.reports)
        if slots.blobs_in(part.reports):
            self._spawn(self._deliver(slot, reports, part.has_more))
        else:
            self.perform(self.state.was_read(reports, part.has_more))

    def _note_reports(self, slot: HeldSlot, reports: list[slots.Report]) -> None:
        if unused := slot.note_reports(reports, self._workspace.cache.links):
            self._release_blobs(unused)
        for report in reports:
            if type(report) is slots.Returned and report.fault:
                self._health.is_suspect = True
                slot.has_blamed_node = True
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

    async def _deliver(self, slot: HeldSlot, reports: slots.Reports, more: bool) -> None:
        """Send the blobs that these reports name, and only then the reports."""

        def is_wanted() -> bool:
            with_blobs = (report for report in reports.reports if slots.blobs_in([report]))
            return self._slots.get(reports.slot) is slot and not all(map(slot.is_recalled, with_blobs))

        slot.unstored |= await self._transfers.deliver(slot, reports.reports, is_wanted)
        named = slots.blobs_in(reports.reports)
        unstored = {blob: slot.unstored[blob] for blob in named if blob in slot.unstored}
        self._release_blobs(set())  # the cache may have kept them
        self.perform(self.state.was_read(msgspec.structs.replace(reports, unstored=unstored), more))

"""The runner's loop: one batch at a time, one attempt at a time.

A batch turns late when it overruns, when it is recalled, or when its process must be ended. From then on
it is only the task that has started: the rest, and any batch behind it, go back to the server. Reports are
announced at the end of a batch, or as they come once it is late. A command's ending is reported only
when every process that it started is gone.

A worker that does not get through the job's setup ends the slot, whose tasks go back unspent.
"""

import contextlib
import os
import select
import signal
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.model.jobs.dialects import WarningSignal
from rota.model.jobs.node_setup import Note, Told
from rota.model.jobs.task_spec import Command, Python
from rota.model.jobs.tasks import Cause, Ending, Usage
from rota.model.units import format_duration, format_size
from rota.runner import faults
from rota.runner.commands import Commands
from rota.runner.directory import SlotConfig
from rota.runner.limits.enforcement import Limits
from rota.runner.limits.memory import Gauge
from rota.runner.limits.process_tree import ProcessTree, children
from rota.runner.program import CannotStartError, NotSetUpError, Program
from rota.runner.reports.capture import Capture
from rota.runner.reports.endings import Endings
from rota.runner.reports.journal import Journal
from rota.runner.reports.link import Link
from rota.runner.task_setup.task_environment import TaskEnvironment
from rota.wire.slots import (
    Close,
    Ended,
    Evict,
    Made,
    Noted,
    Open,
    Order,
    Recall,
    Returned,
    Run,
    Signal,
    StageFiles,
    Started,
)

if TYPE_CHECKING:
    from rota.runner.calls import Calls
    from rota.runner.console import Console
    from rota.runner.files.directory_sync import DirectorySync

_LATE_S = 0.15
_CLEANUP_S = 60.0
_INTERRUPTED_S = 6.0  # for a forked call to return after SIGINT
_LEFTOVER_GRACE_S = 1.0
_FLUSHING_S = 600.0  # for a slow reader to take the last of a terminal's output
_SETTLING_S = 10.0
_ALONE_S = 30.0  # how long an idle runner waits for an agent
_KILL_AGAIN_S = 0.05
_ROOM_S = 1.0


@dataclass
class _Turn:
    run: Run
    next: int  # the first task whose ending is not yet reported
    stop: int
    late_at: float | None  # None once it is late
    kill_at: float | None = None
    warned: int | None = None  # the last task that has had its alarm


class Slot:
    def __init__(
        self,
        opened: Open,
        config: SlotConfig,
        link: Link,
        journal: Journal,
        cgroup_files: list[int],
        gauge: Gauge,
        console: "Console | None",
    ) -> None:
        self._opened, self._link, self._journal, self._console = opened, link, journal, console
        self._is_setup_slot, self._is_forked = opened.is_setup_slot, opened.is_forked
        stays_outside = opened.request.memory_bytes is not None or self._is_forked
        has_booked = opened.request.memory_bytes or opened.booked_bytes
        before_spawn = None if has_booked else gauge.raise_score
        self._tree = ProcessTree(cgroup_files, opened.spec.rlimits, before_spawn, stays_outside=stays_outside)
        self._limits, self._gauge = Limits(opened, config, self._tree, gauge), gauge
        self._capture = Capture(self._journal, opened.output_limit_bytes)
        self._task_env = TaskEnvironment(opened, config)
        self._program: Program
        self._calls: Calls | None = None
        self._exchange: DirectorySync | None = None
        self._warning_signal: WarningSignal | None = None
        self._stop_signals = [signal.SIGTERM]
        if isinstance(program := opened.spec.program, Command):
            self._program = Commands(self._task_env, program, self._tree, self._capture, console)
            if batch_compat := program.batch_compat:
                self._warning_signal, self._stop_signals = (
                    batch_compat.warning_signal,
                    [signal.Signals[batch_compat.stop_signal]],
                )
            if console and console.is_terminal:
                self._stop_signals.append(signal.SIGHUP)  # which a shell does not ignore
        else:
            from rota.runner import calls

            self._program = self._calls = calls.Calls(self._task_env, program, self._tree, self._capture)
            if self._task_env.snapshot:
                from rota.runner.files import directory_sync

                self._exchange = directory_sync.DirectorySync(self._task_env, journal)
        self._queue: deque[Run] = deque()
        self._signalled: deque[str] = deque(maxlen=64)  # the keys of the last requests
        self._endings = Endings(self._task_env, journal, self._exchange)
        self._last_batch = self._recalled = 0
        self._turn: _Turn | None = None
        self._verdict: Ending | None = None  # why the processes must be ended
        self._closing = self._has_failed = False

    def serve(self) -> None:
        while not self._has_failed:
            if self._is_setup_slot and self._check_setup_slot():
                break
            if self._tree.alive and (self._verdict or self._tree.status is not None):
                self._end_processes(_LEFTOVER_GRACE_S)  # the warm worker died, or outgrew its memory
            self._verdict = None
            if self._queue:
                self._run(self._queue.popleft())
                continue
            if not self._tree.alive:
                self._limits.emptied()
                self._gauge.lower_score()
            self._journal.announce()
            alone_since = self._link.alone_since
            if self._closing or (
                alone_since and time.monotonic() >= alone_since + _ALONE_S and not self._has_forks
            ):
                break
            self._wait(
                time.monotonic() + 1 if self._is_setup_slot else alone_since and alone_since + _ALONE_S
            )
        self._program.retire()
        program = self._opened.spec.program
        cleans_up = isinstance(program, Python) and program.cleans_up and not self._is_setting_up
        deadline = time.monotonic() + (_CLEANUP_S if cleans_up else _LEFTOVER_GRACE_S)  # or for exit handlers
        while self._tree.alive and self._tree.status is None and time.monotonic() < deadline:
            self._wait(deadline)
        if cleans_up and self._tree.alive and self._tree.status is None:
            overran = f"it ran for more than {format_duration(_CLEANUP_S)}"
            self._journal.add(Noted(0, Note(Told.CLEANUP_FAILED, text=overran)))
        self._end_processes(_LEFTOVER_GRACE_S)
        if self._calls:
            self._collect(None)
        if self._exchange:
            self._exchange.finish()

    def obey(self, order: Order) -> None:
        turn = self._turn
        if self._exchange and isinstance(order, Run):  # also of a batch that goes back
            self._exchange.hear(order)
        match order:
            case Run() if order.batch > self._last_batch:
                self._last_batch = order.batch
                self._queue.append(order)
                if order.batch <= self._recalled or (turn and turn.late_at is None and turn.next < turn.stop):
                    self._return_queue()
            case Recall(_, batch, kill) if turn and batch == turn.run.batch:
                self._go_late(turn)
                if turn.next < turn.stop and turn.next in range(*kill):
                    if not self._is_forked:
                        self._verdict = self._verdict or Ending(Cause.CANCELLED)
                    elif turn.kill_at is None:
                        turn.kill_at = time.monotonic() + _INTERRUPTED_S
                        self._tree.signal(signal.SIGINT)
            case Recall(_, batch) if any(run.batch == batch for run in self._queue):
                self._return_queue()
            case Recall(_, batch):  # maybe of one that is yet to come
                self._recalled = max(self._recalled, batch)
            case Open():
                self._task_env.credential.renew(order.spec.credential)
            case StageFiles(_, use, trouble) if self._calls:
                self._calls.staged_files.update(use)
                if self._is_setup_slot:
                    self._stage_for_setup_slot(self._calls, trouble)
                elif self._tree.alive and self._calls.staged_files.is_due:
                    with contextlib.suppress(CannotStartError):  # the next call tries again, and says why
                        self._calls.staged_files.provide()
            case Signal(_, task, name, reach, key) if turn and task == self._program.current():
                if not key or key not in self._signalled:
                    self._signalled.append(key)
                    self._tree.signal(signal.Signals[name], reach=reach)
            case Evict(_, serial) if self._tree.alive and self._tree.status is None:
                if ending := self._limits.evict(serial, is_idle=turn is None):
                    self._verdict = self._verdict or ending
                    self._tree.signal(signal.SIGKILL)  # also cuts short the grace of one that is ending
            case Close():
                self._closing = True

    @property
    def _has_forks(self) -> bool:
        """An anchor's keepers are this runner's children."""
        return self._is_setup_slot and len(children(os.getpid())) > 1

    @property
    def _is_setting_up(self) -> bool:
        return bool(self._calls and self._calls.is_setting_up)

    def _stage_for_setup_slot(self, calls: "Calls", trouble: str | None) -> None:
        if self._has_failed or not calls.staged_files.is_due:
            return
        try:
            if trouble:
                raise CannotStartError(f"its files cannot be copied to the node: {trouble}")
            calls.staged_files.provide()
            if self._tree.status is None and not self._tree.alive:
                calls.start_worker()
            elif not calls.is_setting_up:
                self._journal.add(calls.ready())
        except CannotStartError as error:
            if fault := self._task_env.fault(error.fault):
                self._has_failed = True
                self._journal.add(Returned(0, 0, fault))
            else:
                self._fail_setup(error.ending.message)

    def _check_setup_slot(self) -> bool:
        """Says whether its process is of no more use."""
        status, limit_s = self._tree.status, self._opened.request.time_s
        if self._verdict:
            self._fail_setup(self._verdict.message)
        elif status is not None:
            self._collect(None)
            ending = self._limits.killed_for_memory() or self._program.ending(status)
            self._fail_setup(f"its process ended: {ending.kind}")
        elif self._is_setting_up and limit_s and time.monotonic() > self._program.since + limit_s:
            self._fail_setup(f"it ran for more than {format_duration(limit_s)}")
        return self._has_failed

    def _fail_setup(self, because: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._journal.add(Noted(0, Note(Told.SETUP_FAILED, text=because)))

    def _run(self, run: Run) -> None:
        turn = self._turn = _Turn(run, run.first, run.stop, time.monotonic() + (_LATE_S if run.quick else 0))
        while turn.next < turn.stop and not self._has_failed:
            self._attempt(turn)
        self._turn = None
        self._journal.announce()

    def _attempt(self, turn: _Turn) -> None:
        program, tree = self._program, self._tree
        if not tree.alive:
            self._limits.emptied()
            self._limits.restart()
        try:
            if turn.run.trouble:
                raise CannotStartError(f"its files cannot be copied to the node: {turn.run.trouble}")
            self._task_env.carried = turn.run.carried.get(turn.next, [])
            if self._exchange and self._calls:
                self._calls.prepare()
                self._exchange.catch_up(turn.run.batch)
            program.begin(turn.run, turn.next, turn.stop)
        except (CannotStartError, OSError) as error:
            self._cannot_start(turn, error)
            return
        except NotSetUpError as error:
            self._fail_setup(str(error))
            return
        while program.busy and tree.status is None and not self._verdict:
            self._wait(self._check_clock(turn))
        if program.busy:
            self._finish_off(turn)
        else:
            self._collect(turn)

    def _cannot_start(self, turn: _Turn, error: CannotStartError | OSError) -> None:
        """Where the node is at fault the slot ends, and its tasks go back unspent."""
        if isinstance(error, OSError):
            error = CannotStartError.of(error, self._task_env.cwd, str(error.filename or "its process"))
        if fault := self._task_env.fault(error.fault):
            self._has_failed = True
            self._journal.add(Returned(turn.run.batch, turn.next, fault))
        else:
            self._report(turn, Ended(turn.run.batch, turn.next, error.ending, [Usage(time.time(), 0)]))

    def _check_clock(self, turn: _Turn) -> float | None:
        """Act on the deadlines that have passed, and give the next."""
        now, limit_s = time.monotonic(), self._opened.request.time_s
        if turn.late_at is not None:
            if now < turn.late_at:
                return turn.late_at
            self._go_late(turn)
        if turn.kill_at is not None and turn.next < turn.stop:
            self._verdict = Ending(Cause.CANCELLED) if now >= turn.kill_at else self._verdict
            return turn.kill_at
        if limit_s is None or turn.next == turn.stop:
            return None
        if (warning_signal := self._warning_signal) and turn.warned != turn.next:
            # Not before the program has had a moment to set its handler.
            warn_at = self._program.since + max(
                limit_s - warning_signal.before_s, min(limit_s / 2, _SETTLING_S)
            )
            if now < warn_at:
                return warn_at
            turn.warned = turn.next
            self._tree.signal(signal.Signals[warning_signal.signal], reach=warning_signal.reach)
        if now >= self._program.since + limit_s:
            self._collect(turn)
            if turn.next < turn.stop:
                self._verdict = Ending(
                    Cause.TIME_LIMIT, detail=f"it ran for more than {format_duration(limit_s)}"
                )
        return self._program.since + limit_s

    def _finish_off(self, turn: _Turn) -> None:
        """The process has ended, or must. Whichever task it had started takes the blame."""
        program, tree = self._program, self._tree
        verdict = self._verdict or self._limits.killed_for_memory()
        program.halt()
        self._collect(turn)
        if tree.alive:
            self._go_late(turn)
        blamed, since = turn.next <= program.current(), program.since
        ended = time.monotonic()
        patient = verdict is not None and verdict.cause is not Cause.OUT_OF_MEMORY
        self._end_processes(self._opened.kill_grace_s if patient else 0 if verdict else _LEFTOVER_GRACE_S)
        self._capture.drain(self._attempt_writing())
        self._close_console(turn, _LEFTOVER_GRACE_S if verdict else _FLUSHING_S)
        self._verdict = None
        if self._is_setting_up and not (verdict and verdict.cause is Cause.CANCELLED):
            self._fail_setup(
                verdict.message if verdict else f"its process ended: {program.ending(tree.status or 0).kind}"
            )
        elif blamed:
            assert tree.status is not None
            ending = program.ending(tree.status)
            if verdict:
                ending = replace(verdict, exit_code=ending.exit_code, signal=ending.signal)
            started_at = time.time() - (time.monotonic() - since)
            cpu_s = max(tree.cpu_s - program.reported_cpu_s, 0)
            usage = Usage(started_at, ended - since, cpu_s, tree.peak_bytes or None)
            if isinstance(program, Commands):
                misplaced = program.clear()
                patience_s = None if ending.cause is Cause.CANCELLED else ended - since
                lost = self._send_files(turn, patience_s) or misplaced
                if lost and ending.cause is Cause.SUCCESS:
                    ending = Ending(Cause.FILES_LOST, detail=lost)
                elif ending.cause not in (Cause.SUCCESS, Cause.CANCELLED):
                    self._send_files(turn, None, returns=False)
            self._report(turn, Ended(turn.run.batch, turn.next, ending, [usage]))

    def _await_room(self, turn: _Turn, patience_s: float, size_bytes: int) -> None:
        """For the files that a task wrote in its copy. Waiting is worth as long as making them again would take."""
        deadline, spool = time.monotonic() + patience_s, self._task_env.spool.path

        def must_wait() -> bool:
            if self._task_env.is_beside_server and not faults.has_space(spool, 0):
                return True
            return (
                patience_s >= _ROOM_S
                and time.monotonic() < deadline
                and not faults.has_space(spool, size_bytes)
            )

        if must_wait():
            said = f"its files need {format_size(size_bytes)} in {spool}, and wait for room"
            self._capture.note((turn.run.batch, turn.next), said)
            self._go_late(turn)
            while not self._verdict and must_wait():
                self._wait(time.monotonic() + _ROOM_S)
            self._verdict = None

    def _close_console(self, turn: _Turn, patience_s: float) -> None:
        if console := self._console:
            deadline, self._verdict = time.monotonic() + patience_s, None
            while console.is_flushing and not self._verdict and time.monotonic() < deadline:
                self._wait(deadline)
            unseen, note = console.close()
            if note:
                self._capture.note((turn.run.batch, turn.next), note)
            self._capture.add((turn.run.batch, turn.next), unseen)

    def _send_files(self, turn: _Turn, patience_s: float | None, *, returns: bool = True) -> str | None:
        """Says why some did not go, if so."""
        if not self._opened.spec.snapshot:
            return None
        from rota.runner.files import collecting

        batch, task = turn.run.batch, turn.next
        await_space = None if patience_s is None else partial(self._await_room, turn, patience_s)
        entries, notes, lost = (
            collecting.results(self._task_env, await_space=await_space)
            if returns
            else collecting.for_retry(self._task_env)
        )
        self._journal.add_files(Made(batch, task, entries, None, returns))
        for note in filter(None, (*notes, lost)):
            self._capture.note((batch, task), note)
        return lost

    def _end_processes(self, grace_s: float) -> None:
        tree = self._tree
        if tree.alive:
            tree.signal(*self._stop_signals, signal.SIGCONT)
            self._program.retire()
            deadline = time.monotonic() + grace_s
            while tree.alive:
                if time.monotonic() >= deadline:
                    tree.signal(signal.SIGKILL)
                    deadline = time.monotonic() + _KILL_AGAIN_S
                self._wait(deadline)
            self._limits.killed_for_memory()  # so that the next task is not blamed for these
        self._limits.emptied()
        self._program.retire()

    def _go_late(self, turn: _Turn) -> None:
        program = self._program
        program.halt()
        if program.busy:
            self._collect(turn)
        self._endings.report()
        if turn.late_at is None:
            return
        turn.late_at, started = None, program.current() + 1
        if turn.next < started:
            at = time.time() - (time.monotonic() - program.since)
            self._journal.add(Started(turn.run.batch, turn.next, at))
        if started < turn.stop:
            turn.stop = started
            self._journal.add(Returned(turn.run.batch, started))
        self._return_queue()

    def _return_queue(self) -> None:
        for run in self._queue:
            self._journal.add(Returned(run.batch, run.first))
        self._queue.clear()

    def _collect(self, turn: _Turn | None, *, may_wait: bool = False) -> None:
        """Endings that may wait are reported with later ones, which spares a search of the copy for each."""
        for report in self._program.collect():
            if isinstance(report, Noted):
                self._has_failed |= report.note.kind is Told.SETUP_FAILED
                self._endings.report()
                self._journal.add(report)
            elif turn:
                self._hold(turn, report)
        if not may_wait:
            self._endings.report()

    def _report(self, turn: _Turn, ended: Ended) -> None:
        self._hold(turn, ended)
        self._endings.report()

    def _hold(self, turn: _Turn, ended: Ended) -> None:
        turn.next = ended.first + len(ended.usage)
        self._capture.finish_before(turn.next)
        self._endings.hold(ended)

    def _attempt_writing(self) -> tuple[int, int] | None:
        """The batch and task that output in the pipes belongs to."""
        turn = self._turn
        if turn is None or (task := self._program.current()) < turn.next:
            return None
        return turn.run.batch, task

    def _wait(self, deadline: float | None) -> None:
        """Sleep until something happens or the deadline, and deal with all but the deadline."""
        tree, capture, program, turn = self._tree, self._capture, self._program, self._turn
        if turn and turn.late_at is None:
            self._journal.announce()
        now = time.monotonic()
        paused = capture.is_paused(now)
        deadlines = [deadline, paused and capture.paused_until, tree.alive and self._limits.next_sample]
        watched, writers = [*tree.descriptors, *self._link.descriptors, *program.descriptors], []
        if console := self._console:
            watched, writers = watched + console.readers, console.writers
            deadlines.append(console.deadline)
        timeout_s = min((max(moment - now, 0) for moment in deadlines if moment), default=None)
        readers = watched if paused else [*watched, *capture.readers]
        readable = select.select(readers, writers, [], timeout_s)[0]

        if console:
            console.attend(readable)
        # While output is unread the worker cannot start another call, so it is asked before any is read.
        if printed := [reader for reader in capture.readers if reader in readable]:
            attempt = self._attempt_writing()
            for reader in printed:
                capture.read(reader, attempt)
        if any(descriptor in readable for descriptor in program.descriptors) and program.attend():
            capture.drain(self._attempt_writing())
            self._collect(turn, may_wait=bool(self._exchange and turn and turn.late_at))
            program.resume()
        if any(descriptor in readable for descriptor in tree.descriptors):
            tree.reap()
        for order in self._link.receive(readable):
            self.obey(order)
        self._task_env.credential.catch_up()
        if tree.alive and time.monotonic() >= self._limits.next_sample:
            self._verdict = self._verdict or self._limits.sample(is_idle=turn is None)
            if self._limits.next_sample <= now:  # it is already condemned, so it was not sampled
                self._limits.restart()

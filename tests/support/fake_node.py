"""A node without processes: the agent's real state, over runners that keep to a runner's rules on any clock."""

from collections import deque
from typing import NamedTuple

from rota.agent import state
from rota.model.jobs.tasks import Cause, Ending, Stream, Usage
from rota.wire import slots

SUCCESS = Ending(Cause.SUCCESS, exit_code=0)
_LATE_S = 0.15


class Play(NamedTuple):
    """What one attempt does."""

    seconds: float
    ending: Ending = SUCCESS
    stdout: bytes = b""
    stderr: bytes = b""
    values: tuple = ()


class Runner:
    """An offset in its journal counts reports."""

    def __init__(self, host, opened):
        self.opened, self.journal, self.run, self.task = opened, [], None, None
        self.closing = self.dead = False
        self._host, self._queue, self._last, self._recalled = host, deque(), 0, 0

    @property
    def deadline(self):
        return None if self.task is None else min(self._ends_at, self._late_at or self._ends_at)

    def obey(self, order, now):
        match order:
            case slots.Run() if order.batch > self._last:
                self._last = order.batch
                self._queue.append(order)
                if order.batch <= self._recalled or (self.run and self._late_at is None):
                    self._return_queue()
            case slots.Recall(_, batch, kill) if self.run and batch == self.run.batch:
                self._go_late()
                if self.task in range(*kill):
                    self._play, self._ends_at = Play(0, Ending(Cause.CANCELLED)), now
            case slots.Recall(_, batch) if any(run.batch == batch for run in self._queue):
                self._return_queue()
            case slots.Recall(_, batch):
                self._recalled = max(self._recalled, batch)
            case slots.Close():
                self.closing = True

    def advance(self, now):
        while True:
            if self.task is None and self._queue:
                self.run = self._queue.popleft()
                self._stop, self._late_at = self.run.stop, now + _LATE_S
                self._begin(self.run.first, now)
                if not self.run.quick:
                    self._go_late()
            elif self.task is None or now < self.deadline:
                return
            elif self._ends_at == self.deadline:
                self._end()
            else:
                self._go_late()

    def _begin(self, task, at):
        self.task, self._since, self._play = task, at, self._host.play(self, task)
        self._ends_at = at + self._play.seconds
        self._write(Stream.STDOUT, self._play.stdout)

    def _end(self):
        self._write(Stream.STDERR, self._play.stderr)
        took_s = self._ends_at - self._since
        usage = Usage(
            self._since, took_s, took_s * 0.97, (self.opened.request.memory_bytes or 1 << 28) * 2 // 3
        )
        self.journal.append(
            slots.Ended(self.run.batch, self.task, self._play.ending, [usage], list(self._play.values))
        )
        self._host.on_end(self, self._play.ending)
        if self.task + 1 < self._stop:
            self._begin(self.task + 1, self._ends_at)
        else:
            self.run = self.task = None

    def _write(self, stream, data):
        if data:
            self.journal.append(slots.Wrote(self.run.batch, self.task, stream, data))

    def _go_late(self):
        if self._late_at is not None:
            self._late_at = None
            self.journal.append(slots.Started(self.run.batch, self.task, self._since))
            if self.task + 1 < self._stop:
                self._stop = self.task + 1
                self.journal.append(slots.Returned(self.run.batch, self._stop))
            self._return_queue()

    def _return_queue(self):
        self.journal += (slots.Returned(run.batch, run.first) for run in self._queue)
        self._queue.clear()


class Host:
    """A subclass has `now`, `play` and `send`, and calls `advance` at each runner's deadline."""

    def __init__(self, name, offer):
        self.name, self.info, self.runners = name, offer, {}
        self.state = state.AgentState(name, offer, [])

    def perform(self, instructions):
        for instruction in instructions:
            match instruction:
                case state.Send(message):
                    self.send(message)
                case state.Start(opened):
                    self.start(opened)
                case state.Tell(order) if runner := self.runners.get(order.slot):
                    runner.obey(order, self.now())
                    self.advance(runner)
                case state.Read(slot, offset):
                    self.read(slot, offset)
                case state.Discard(slot) if slot in self.runners:
                    self.discard(self.runners.pop(slot))

    def start(self, opened):
        self.runners[opened.slot] = Runner(self, opened)

    def read(self, slot, offset):
        journal = self.runners[slot].journal if slot in self.runners else []
        reports = slots.Reports(slot, offset, len(journal), journal[offset:], self.now())
        self.perform(self.state.was_read(reports, False))

    def advance(self, runner):
        if runner.dead:
            return
        runner.advance(self.now())
        if runner.closing and runner.task is None:
            self.end(runner, None)
        else:
            self.perform(self.state.journal_grew(runner.opened.slot))

    def end(self, runner, lost_because):
        self.discard(runner)
        runner.lost_because = lost_because
        self.perform(self.state.runner_ended(runner.opened.slot, lost_because))

    def discard(self, runner):
        runner.dead, runner.task = True, None

    def on_end(self, runner, ending):
        pass

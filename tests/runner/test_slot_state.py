"""A slot's rules, with no processes and no clock."""

import pytest
from msgspec.structs import replace

from rota.model.jobs.consoles import Pipe
from rota.model.jobs.dialects import BatchCompat, Dialect, Reach, WarningSignal
from rota.model.jobs.job import Resources
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.task_spec import Command, Python, TaskSpec
from rota.model.jobs.tasks import Cause, Ending, StopReason
from rota.runner.setup_role.state import INTERRUPT_GRACE_S, ForkedState, SetupState
from rota.runner.slot import instructions as do
from rota.runner.slot.deadlines import Deadlines
from rota.runner.slot.state import ALONE_S, CLEANUP_S, FLUSH_S, LEFTOVER_GRACE_S, QUICK_S, Phase, SlotState
from rota.runner.wide.state import WideState
from rota.wire import slots

GRACE_S = 30
COMMAND = Command(("true",))
CALLS = Python("python", "3.11", ())
SUCCESS = Ending(Cause.SUCCESS, exit_code=0)
CRASH = Ending(Cause.EXIT_CODE, exit_code=3)
TERMINATED = Ending(Cause.SIGNAL, signal=15)
KILLED = Ending(Cause.SIGNAL, signal=9)


class FakeLoop:
    """Stands in for a slot's loop. Each method gives what the state asks for before it next waits."""

    def __init__(self, program=COMMAND, time_s=None, state_type=SlotState):
        spec = TaskSpec(program, "/")
        self.state = state_type(
            slots.Open(1, 1, "job", "ada", Resources(time_s=time_s), spec, True, 1, GRACE_S)
        )
        self.seen = do.Observed()
        self.now = 0
        self.until = None
        self.last_task = None  # that the process has started
        self.unread_stop = None  # of the calls that have ended unnoticed
        self.oom_kill = None
        self.refusal = None  # what happens in place of a start

    def run(self, batch=1, first=0, stop=1, quick=False):
        return self.step(self.state.batch_received(slots.Run(1, batch, first, stop, 1, quick, [])))

    def recall(self, batch=1, kill=(0, 0), reason=StopReason.CANCELLED):
        return self.step(self.state.recalled(slots.Recall(1, batch, kill, reason)))

    def at(self, now):
        self.now = now
        return self.step()

    def see(self, **changes):
        self.seen = replace(self.seen, **changes)
        return self.step()

    def exits(self, ending):
        return self.see(is_alive=False, exit=ending)

    def finishes(self, stop):
        self.unread_stop = stop
        return self.see(is_busy=False)

    def close(self):
        self.state.told_to_close()
        return self.step()

    def step(self, instructions=()):
        done = self._perform(instructions)
        while self.state.phase is not Phase.CLOSED and not (done and isinstance(done[-1], do.Wait)):
            done += self._perform(self.state.advance(self.seen, self.now))
        self.until = done.pop().until if done and isinstance(done[-1], do.Wait) else None
        return [each.report if isinstance(each, do.Report) else each for each in done]

    def _perform(self, instructions):
        done = []
        for instruction in instructions:
            done += [instruction, *self._perform(self._answer(instruction) or [])]
        return done

    def _answer(self, instruction):
        match instruction:
            case do.Begin() if self.refusal:
                self.state.begin_failed()
                return self.refusal()
            case do.Begin(_, first):
                self.last_task = first
                self.seen = replace(self.seen, is_alive=True, exit=None, is_busy=True, since=self.now)
            case do.Collect():
                self._collect()
            case do.Halt():
                self._collect()
                return self.state.halted(self.last_task, self.seen.since, self.seen, self.now)
            case do.CheckOomKill() if self.oom_kill:
                return self.state.ran_out_of_memory(self.oom_kill, self.now)
            case do.Terminate() | do.Reset() | do.Retire():
                self.seen = replace(self.seen, is_busy=False)
            case do.ReportAttempt():
                self.state.tasks_ended(self.state.batch.next + 1)
        return None

    def _collect(self):
        if self.unread_stop:
            self.state.tasks_ended(self.unread_stop)
            self.unread_stop = None


def only(kind, done):
    return [each for each in done if isinstance(each, kind)]


def begun(done):
    return [(each.run.batch, each.first, each.stop) for each in only(do.Begin, done)]


def endings(done):
    return [each.ending for each in only(do.ReportAttempt, done)]


def setup_failed(text):
    return slots.Noted(0, Note(NoteKind.SETUP_FAILED, text=text))


def script(**options):
    return replace(COMMAND, batch_compat=BatchCompat(Dialect.SLURM, "job", "/", **options))


def warned(before_s, time_s):
    return FakeLoop(script(warning_signal=WarningSignal("SIGUSR1", before_s, Reach.SHELL)), time_s)


def test_a_quick_batch_runs_unwatched_and_is_announced_at_its_end():
    slot = FakeLoop(CALLS)
    [begin] = slot.run(stop=100, quick=True)
    assert (begin.first, begin.stop, slot.until) == (0, 100, QUICK_S)
    assert slot.finishes(100) == [do.Collect(), do.Announce(), do.Rest()]
    assert slot.until is None


def test_batches_run_in_order_and_a_repeat_is_ignored():
    slot = FakeLoop(CALLS)
    slot.run(1, 0, 5, quick=True)
    assert slot.run(2, 5, 9, quick=True) == slot.run(2, 5, 9, quick=True) == slot.run(1, 0, 5) == []
    assert begun(slot.finishes(5)) == [(2, 5, 9)]
    assert begun(slot.finishes(9)) == []


def test_quick_commands_follow_each_other_within_a_batch():
    slot = FakeLoop()
    slot.run(stop=3, quick=True)
    done = slot.exits(SUCCESS)
    assert endings(done) == [SUCCESS] and begun(done) == [(1, 1, 3)]
    assert not only(slots.Started | slots.Returned | do.Terminate, done)


def test_a_batch_that_is_not_quick_says_at_once_that_it_has_started():
    assert FakeLoop().run()[1:] == [do.Halt(), slots.Started(1, 0, 0)]


def test_a_slow_batch_keeps_only_the_task_that_has_started():
    slot = FakeLoop(CALLS)
    slot.run(1, 0, 10, quick=True)
    slot.run(2, 10, 20, quick=True)
    slot.last_task = slot.unread_stop = 3
    assert slot.at(QUICK_S) == [
        do.Halt(),
        slots.Started(1, 3, 0),
        slots.Returned(1, 4),
        slots.Returned(2, 10),
    ]
    assert slot.run(3, 20, 30) == [slots.Returned(3, 20)]
    assert begun(slot.finishes(4)) == []


def test_a_batch_may_wait_behind_a_halted_one_whose_tasks_have_all_ended():
    slot = FakeLoop(CALLS, time_s=5)
    slot.run(1, 0, 10, quick=True)
    slot.last_task, slot.unread_stop = 2, 3
    assert slot.at(QUICK_S) == [do.Halt(), slots.Returned(1, 3)]
    assert slot.run(2, 3, 10) == slot.at(60) == []
    assert begun(slot.finishes(3)) == [(2, 3, 10)]


def test_a_recall_gives_back_what_has_not_started_and_stops_nothing_else():
    slot = FakeLoop(CALLS)
    slot.run(stop=10, quick=True)
    assert slot.recall(kill=(1, 10)) == [do.Halt(), slots.Started(1, 0, 0), slots.Returned(1, 1)]
    assert slot.recall() == [do.Halt()]
    assert slot.state.phase is Phase.RUNNING


def test_a_recall_of_a_waiting_batch_leaves_the_running_one_alone():
    slot = FakeLoop(CALLS)
    slot.run(1, 0, 5, quick=True)
    slot.run(2, 5, 9, quick=True)
    assert slot.recall(2, (5, 9)) == [slots.Returned(2, 5)]


def test_a_recall_that_overtakes_its_batch_sends_it_back():
    slot = FakeLoop()
    slot.recall(1)
    assert slot.run(1) == [slots.Returned(1, 0), do.Rest()]
    assert begun(slot.run(2)) == [(2, 0, 1)]


@pytest.mark.parametrize("reason", [StopReason.CANCELLED, StopReason.REQUEUED, StopReason.DRAINED])
def test_a_stop_from_the_server_is_reported_as_cancelled_once_every_process_has_gone(reason):
    slot = FakeLoop()
    slot.run()
    slot.now = 7
    assert slot.recall(kill=(0, 1), reason=reason)[-1] == do.Terminate("SIGTERM")
    assert slot.state.stop.reason is reason
    assert slot.see(exit=TERMINATED) == []
    slot.now = 9
    assert slot.see(is_alive=False)[:3] == [
        do.Reset(were_terminated=True),
        do.DrainOutput(),
        do.ReportAttempt(
            Ending(Cause.CANCELLED, signal=15), since=0, wall_s=7, is_cancelled=reason is StopReason.CANCELLED
        ),
    ]


def test_what_outlasts_the_grace_is_killed_until_nothing_is_left():
    slot = FakeLoop(script(stop_signal="SIGINT"))
    slot.run()
    assert slot.recall(kill=(0, 1))[-1] == do.Terminate("SIGINT")
    assert slot.until == GRACE_S and slot.at(GRACE_S - 1) == []
    assert slot.recall(kill=(0, 1)) == [do.Halt()] and slot.until == GRACE_S
    assert slot.at(GRACE_S) == slot.at(slot.until) == [do.SendSignal("SIGKILL")]
    assert endings(slot.exits(KILLED)) == [Ending(Cause.CANCELLED, signal=9)]


@pytest.mark.parametrize("stop", [lambda slot: slot.recall(kill=(0, 1)), lambda slot: slot.at(5)])
def test_a_call_that_has_ended_unnoticed_keeps_its_result_and_its_worker(stop):
    slot = FakeLoop(CALLS, time_s=5)
    slot.run()
    slot.unread_stop = 1
    assert stop(slot) == [do.Halt()]
    assert slot.see(is_busy=False) == [do.Collect(), do.Announce(), do.Rest()]


def test_leftovers_get_a_short_grace_and_the_task_keeps_its_own_ending():
    slot = FakeLoop()
    slot.run(stop=5, quick=True)
    assert slot.see(exit=SUCCESS)[-3:] == [
        slots.Started(1, 0, 0),
        slots.Returned(1, 1),
        do.Terminate("SIGTERM"),
    ]
    assert slot.until == LEFTOVER_GRACE_S
    slot.recall(kill=(0, 1))
    assert endings(slot.see(is_alive=False)) == [SUCCESS]


def test_a_worker_that_dies_in_a_call_fails_that_call_and_another_takes_the_rest():
    slot = FakeLoop(CALLS)
    slot.run(stop=10, quick=True)
    slot.last_task = slot.unread_stop = 4
    done = slot.exits(CRASH)
    assert endings(done) == [CRASH] and begun(done) == [(1, 5, 10)]


def test_a_worker_that_dies_between_calls_fails_none():
    slot = FakeLoop(CALLS)
    slot.run(stop=10, quick=True)
    slot.last_task, slot.unread_stop = 3, 4
    done = slot.exits(CRASH)
    assert endings(done) == [] and begun(done) == [(1, 4, 10)]


def test_the_time_limit_counts_from_the_start_of_the_task():
    slot = FakeLoop(time_s=60)
    slot.now = 100
    slot.run()
    assert slot.until == 160
    assert slot.at(160)[-1] == do.Terminate("SIGTERM") and slot.until == 160 + GRACE_S
    slot.recall(kill=(0, 1))
    assert endings(slot.exits(SUCCESS)) == [Ending(Cause.TIME_LIMIT, 0, detail="it ran for more than 1m")]


@pytest.mark.parametrize(("before_s", "time_s", "at"), [(20, 60, 40), (100, 60, 10), (100, 8, 4)])
def test_a_warning_comes_once_for_each_task_and_not_before_a_handler_can_be_set(before_s, time_s, at):
    slot = warned(before_s, time_s)
    for batch in (1, 2):
        start = slot.now
        slot.run(batch, batch, batch + 1)
        assert slot.until == start + at
        assert slot.at(start + at) == [do.Warn("SIGUSR1", Reach.SHELL)]
        assert slot.at(start + at + 1) == [] and slot.until == start + time_s
        assert endings(slot.exits(SUCCESS)) == [SUCCESS]


def test_a_signal_reaches_only_its_task_and_a_repeat_of_it_none():
    slot = FakeLoop()
    order = slots.Signal(1, 0, "SIGUSR2", Reach.STEPS, "key")
    assert slot.state.signal_requested(order, 0) == []
    slot.run()
    assert slot.state.signal_requested(order, 1) == []
    assert slot.state.signal_requested(order, 0) == [do.SendSignal("SIGUSR2", Reach.STEPS)]
    assert slot.state.signal_requested(order, 0) == []
    keyless = replace(order, key="")
    assert slot.state.signal_requested(keyless, 0) and slot.state.signal_requested(keyless, 0)


def test_a_task_over_its_memory_gets_no_grace():
    slot = FakeLoop()
    slot.run()
    done = slot.step(slot.state.ran_out_of_memory("too much", 0))
    assert done == [do.Halt(), do.Terminate("SIGTERM"), do.SendSignal("SIGKILL")]
    assert endings(slot.exits(TERMINATED)) == [Ending(Cause.OUT_OF_MEMORY, signal=15, detail="too much")]


def test_a_kill_by_the_kernel_explains_an_exit():
    slot = FakeLoop()
    slot.run()
    slot.oom_kill = "the kernel killed it"
    assert endings(slot.exits(KILLED)) == [
        Ending(Cause.OUT_OF_MEMORY, signal=9, detail="the kernel killed it")
    ]


def test_an_eviction_kills_before_anything_else():
    slot = FakeLoop()
    slot.run()
    assert slot.step(slot.state.evicted("short", 0))[0] == do.SendSignal("SIGKILL")
    assert endings(slot.exits(KILLED)) == [Ending(Cause.OUT_OF_MEMORY, signal=9, detail="short")]


def test_an_eviction_cuts_a_grace_short_but_the_first_stop_names_the_ending():
    slot = FakeLoop()
    slot.run()
    slot.recall(kill=(0, 1))
    assert slot.step(slot.state.evicted("short", 0)) == [do.SendSignal("SIGKILL")]
    assert endings(slot.exits(KILLED)) == [Ending(Cause.CANCELLED, signal=9)]


def test_the_eviction_of_an_idle_worker_does_not_touch_the_next_batch():
    slot = FakeLoop(CALLS)
    slot.run()
    slot.finishes(1)
    slot.step(slot.state.evicted("short", 0))
    assert slot.run(2, 1, 2) == []
    done = slot.exits(KILLED)
    assert endings(done) == [] and begun(done) == [(2, 1, 2)]
    assert slot.state.stop is None


@pytest.mark.parametrize(
    "release",
    [
        lambda slot: slot.see(is_flushing=False),
        lambda slot: slot.at(FLUSH_S),
        lambda slot: slot.recall(kill=(0, 1)),
    ],
)
def test_an_ending_waits_for_the_console_until_it_is_read_or_given_up(release):
    slot = FakeLoop(replace(COMMAND, console=Pipe()))
    slot.run()
    assert endings(slot.see(is_alive=False, exit=SUCCESS, is_flushing=True)) == []
    assert slot.until == FLUSH_S
    assert only(do.CloseConsole | do.ReportAttempt, release(slot)) == [
        do.CloseConsole(),
        do.ReportAttempt(SUCCESS, 0, 0),
    ]


def test_a_stopped_task_waits_only_briefly_for_its_console():
    slot = FakeLoop(replace(COMMAND, console=Pipe()))
    slot.run()
    slot.recall(kill=(0, 1))
    assert endings(slot.see(is_alive=False, exit=TERMINATED, is_flushing=True)) == []
    assert endings(slot.at(LEFTOVER_GRACE_S)) == [Ending(Cause.CANCELLED, signal=15)]


def test_a_task_that_cannot_start_fails_alone():
    slot = FakeLoop()
    slot.refusal = lambda: slot.state.tasks_ended(slot.state.batch.next + 1)
    done = slot.run(stop=2)
    assert begun(done) == [(1, 0, 2), (1, 1, 2)] and done[2:] == [do.Announce(), do.Rest()]


def test_a_node_that_cannot_start_a_task_gives_it_back_and_closes():
    slot = FakeLoop()
    slot.refusal = lambda: slot.state.node_failed("it has no room")
    assert slot.run(first=2, stop=5)[1:3] == [slots.Returned(1, 2, "it has no room"), do.Announce()]
    assert slot.state.phase is Phase.CLOSED


def test_a_worker_that_dies_in_its_setup_fails_the_slot_and_no_task():
    slot = FakeLoop(CALLS)
    slot.run()
    slot.see(is_setting_up=True)
    done = slot.exits(CRASH)
    assert only(slots.Noted, done) == [setup_failed("its process ended: exit code 3")]
    assert endings(done) == [] and slot.state.phase is Phase.CLOSED


def test_a_setup_that_has_said_why_it_failed_is_not_reported_again():
    slot = FakeLoop(CALLS)
    slot.run()
    slot.state.setup_failure_reported()
    assert slot.see(is_setting_up=True) == []
    assert not only(slots.Noted | do.ReportAttempt, slot.exits(CRASH))
    assert slot.state.phase is Phase.CLOSED


def test_a_setup_over_the_time_limit_fails_the_slot():
    slot = FakeLoop(CALLS, time_s=60)
    slot.run()
    slot.see(is_setting_up=True)
    slot.at(60)
    assert only(slots.Noted, slot.exits(TERMINATED)) == [setup_failed("time limit: it ran for more than 1m")]


def test_a_cancel_during_the_setup_is_no_failure_of_it():
    slot = FakeLoop(CALLS)
    slot.run()
    slot.see(is_setting_up=True)
    slot.recall(kill=(0, 1))
    assert endings(slot.exits(TERMINATED)) == [Ending(Cause.CANCELLED, signal=15)]
    assert slot.state.phase is Phase.IDLE


def test_closing_waits_for_what_the_slot_holds_and_then_for_the_worker_to_exit():
    slot = FakeLoop(CALLS)
    slot.run(1, 0, 1, quick=True)
    slot.run(2, 1, 2, quick=True)
    assert slot.close() == []
    assert begun(slot.finishes(1)) == [(2, 1, 2)]
    assert slot.finishes(2)[-1] == do.Retire() and slot.until == LEFTOVER_GRACE_S
    assert slot.exits(SUCCESS) == [do.Reset(were_terminated=False)]
    assert slot.state.phase is Phase.CLOSED


def test_a_cleanup_that_takes_too_long_is_noted_and_ended():
    slot = FakeLoop(replace(CALLS, cleans_up=True))
    slot.see(is_alive=True)
    slot.close()
    assert slot.until == CLEANUP_S
    note = Note(NoteKind.CLEANUP_FAILED, text="it ran for more than 1m")
    assert slot.at(CLEANUP_S) == [slots.Noted(0, note), do.Terminate("SIGTERM")]
    slot.exits(TERMINATED)
    assert slot.state.phase is Phase.CLOSED


def test_a_setup_that_has_not_finished_gets_no_time_to_clean_up():
    slot = FakeLoop(replace(CALLS, cleans_up=True))
    slot.see(is_alive=True, is_setting_up=True)
    slot.close()
    assert slot.at(LEFTOVER_GRACE_S) == [do.Terminate("SIGTERM")]


def test_an_idle_slot_closes_when_no_agent_comes_back():
    slot = FakeLoop()
    slot.see(alone_since=0)
    assert slot.until == ALONE_S
    slot.see(alone_since=None)
    assert slot.at(ALONE_S) == [do.Rest()]
    slot.see(alone_since=ALONE_S)
    slot.at(2 * ALONE_S)
    assert slot.state.phase is Phase.CLOSED


def test_a_task_runs_on_without_an_agent():
    slot = FakeLoop()
    slot.run()
    assert slot.see(alone_since=0) == slot.at(100 * ALONE_S) == []
    assert endings(slot.exits(SUCCESS)) == [SUCCESS]
    assert slot.state.phase is Phase.CLOSED


def test_a_forked_call_is_interrupted_once_and_may_still_return():
    slot = FakeLoop(CALLS, state_type=ForkedState)
    slot.run()
    assert slot.recall(kill=(0, 1)) == [do.Halt(), do.SendSignal("SIGINT")]
    slot.now = 1
    assert slot.recall(kill=(0, 1)) == [do.Halt()] and slot.until == INTERRUPT_GRACE_S
    assert slot.finishes(1) == [do.Collect(), do.Announce(), do.Rest()]


def test_a_forked_call_that_ignores_the_interrupt_is_stopped_like_any_task():
    slot = FakeLoop(CALLS, state_type=ForkedState)
    slot.run()
    slot.recall(kill=(0, 1))
    assert slot.at(INTERRUPT_GRACE_S) + slot.step() == [do.Halt(), do.Terminate("SIGTERM")]
    assert slot.until == INTERRUPT_GRACE_S + GRACE_S
    assert endings(slot.exits(TERMINATED)) == [Ending(Cause.CANCELLED, signal=15)]


@pytest.fixture
def setup_slot():
    slot = FakeLoop(CALLS, time_s=60, state_type=SetupState)
    slot.see(is_alive=True, is_setting_up=True)
    return slot


def test_a_setup_slot_has_the_time_limit_only_for_its_setup(setup_slot):
    assert setup_slot.until == 1
    setup_slot.see(is_setting_up=False)
    assert setup_slot.at(61) == [do.Rest()]
    assert setup_slot.see(is_setting_up=True) == [setup_failed("it ran for more than 1m"), do.Retire()]


@pytest.mark.parametrize(("oom_kill", "kind"), [(None, "signal 9 (SIGKILL)"), ("too much", "out of memory")])
def test_a_setup_slot_fails_when_its_process_ends(setup_slot, oom_kill, kind):
    setup_slot.oom_kill = oom_kill
    done = setup_slot.exits(KILLED)
    assert done[:3] == [do.Collect(), do.CheckOomKill(), setup_failed(f"its process ended: {kind}")]
    assert setup_slot.state.phase is Phase.CLOSED


def test_an_evicted_setup_slot_says_why(setup_slot):
    done = setup_slot.step(setup_slot.state.evicted("short", 0))
    assert done == [do.SendSignal("SIGKILL"), setup_failed("out of memory: short"), do.Retire()]


def test_a_leader_gives_back_a_task_that_no_longer_has_all_its_nodes():
    opened = slots.Open(
        1, 1, "job", "ada", Resources(nodes=2), TaskSpec(COMMAND, "/"), True, 1, 5, node_rank=0
    )
    run = slots.Run(1, 1, 0, 1, 1, False, [], peers=[slots.Peer("n1", (), 20_000, 1, 0)])
    assert WideState(opened).batch_received(run) == [do.Report(slots.Returned(1, 0))]
    assert WideState(opened).batch_received(replace(run, peers=run.peers * 2)) == []


@pytest.mark.parametrize(("is_longest", "at"), [(True, 105), (False, 130)])
def test_a_time_limit_moves_to_the_end_of_a_machine_that_lives_as_long_as_any(is_longest, at):
    spec = TaskSpec(COMMAND, "/")
    opened = slots.Open(1, 1, "job", "ada", Resources(time_s=120), spec, True, 1, GRACE_S, ends_in_s=105)
    deadlines = Deadlines(opened)
    deadlines.update(replace(opened, ends_time_limit=is_longest), 0)
    due = deadlines.next_due(10)
    assert (due.stop.reason, due.at) == (StopReason.TIME_LIMIT, at)


def test_a_preempted_task_has_its_warning_time_and_one_second_more():
    slot = warned(20, time_s=None)
    slot.run()
    assert do.Warn("SIGUSR1", Reach.SHELL) in slot.recall(kill=(0, 1), reason=StopReason.PREEMPTED)
    assert slot.until == 20
    assert only(do.Terminate, slot.at(20)) == [do.Terminate("SIGTERM")]
    assert slot.at(21) == [do.SendSignal("SIGKILL")]
    assert [ending.cause for ending in endings(slot.exits(KILLED))] == [Cause.PREEMPTED]


def test_a_task_that_exits_well_after_a_warning_of_preemption_has_not_succeeded():
    slot = warned(20, time_s=None)
    slot.run()
    slot.recall(kill=(0, 1), reason=StopReason.PREEMPTED)
    assert [ending.cause for ending in endings(slot.exits(SUCCESS))] == [Cause.PREEMPTED]

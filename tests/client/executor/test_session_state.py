"""What an Executor's session decides, with no server, threads or clock. A future here is the name of its call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.client.executor.session_state import (
    Announce,
    Cancel,
    Fail,
    Input,
    Land,
    Progress,
    Repeat,
    Resolve,
    SessionState,
)
from rota.errors import RefusedError, UnreachableError
from rota.model.jobs.job import State
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.task_spec import CallTexts, Inputs
from rota.model.jobs.tasks import NEVER_SUBMITTED, Cause, Ending, TaskId
from rota.wire import calls
from rota.wire.api import Problem

OPEN = calls.Accepted(open=True)
CLOSED = calls.Accepted(open=False)
REFUSED = calls.Accepted(open=True, refusal=Problem.of(RefusedError("the queue is closed")))
FINISHED = calls.Finished(State.SUCCEEDED)


def no_texts(count):
    return CallTexts("", (), [()] * count)


def connected(*inherited):
    state = SessionState(list(inherited))
    state.connected()
    return state


def submit(state, names):
    for name in names:
        state.submit(name, b"f", name.encode(), (), None)


def add(first, names):
    return calls.Add(Inputs(first, [name.encode() for name in names], b"f", texts=no_texts(len(names))))


def results(first, stop, cursor=1, cause=Cause.SUCCESS):
    return calls.Results(cursor, first, stop, Ending(cause), [b""] * (stop - first))


def sent(state):
    return list(state.next_message()) if state.can_send else None


def receive(state, *messages):
    """Gives the futures that they resolve."""
    resolved = []
    waiting = list(messages)
    while waiting:
        instructions = state.received(waiting.pop(0))
        waiting[:0] = [each.results for each in instructions if isinstance(each, Repeat)]
        for each in instructions:
            if isinstance(each, Resolve):
                resolved += filter(None, each.futures)
    state.received_all()
    return "".join(resolved)


def accepted(names):
    state = connected()
    submit(state, names)
    assert sent(state) == [add(0, names)]
    receive(state, OPEN)
    return state


def test_calls_gather_until_the_last_message_is_answered():
    state = SessionState([])
    submit(state, "a")
    assert sent(state) is None
    state.connected()
    assert sent(state) == [add(0, "a")]
    submit(state, "bc")
    assert sent(state) is None
    receive(state, OPEN)
    assert sent(state) == [add(1, "bc")]
    receive(state, OPEN)
    assert sent(state) is None


def test_an_unanswered_message_is_sent_again_unchanged_after_a_reconnect():
    state = connected()
    submit(state, "ab")
    assert sent(state) == [add(0, "ab")]
    state.disconnected()
    submit(state, "c")
    assert sent(state) is None
    state.connected()
    assert sent(state) == [add(0, "ab")]
    receive(state, OPEN)
    assert sent(state) == [add(2, "c")]


def test_an_answered_message_is_not_sent_again_and_the_cursors_say_where_to_go_on():
    state = accepted("ab")
    receive(state, calls.Notes(4, []), results(0, 1, cursor=7), results(0, 1, cursor=3))
    state.disconnected()
    state.connected()
    assert sent(state) is None
    assert (state.results_cursor, state.notes_cursor) == (7, 4)


def test_nodes_are_asked_for_once_on_each_link():
    state = connected()
    state.watch_nodes()
    state.watch_nodes()
    assert sent(state) == [calls.Watch()]
    receive(state, OPEN)
    state.disconnected()
    state.connected()
    assert sent(state) == [calls.Watch()]


def test_a_result_that_comes_twice_resolves_its_future_once():
    state = accepted("abc")
    assert state.received(results(1, 2)) == [Resolve(results(1, 2), ["b"])]
    assert state.received(results(0, 3)) == [Resolve(results(0, 3), ["a", None, "c"])]
    assert receive(state, results(0, 3)) == ""


def test_a_result_that_comes_before_its_answer_waits_for_it():
    state = accepted("a")
    submit(state, "b")
    sent(state)
    assert receive(state, results(0, 2)) == "a"
    state.disconnected()  # and the cursor is past it, so it will not come again
    state.connected()
    assert sent(state) == [add(1, "b")]
    assert receive(state, OPEN) == "b"


def test_another_clients_result_never_reaches_a_future_at_the_same_position():
    state = connected()
    submit(state, "a")
    sent(state)
    assert receive(state, results(0, 1)) == ""
    failure, repeat = state.received(REFUSED)
    assert failure.futures == ["a"]
    assert receive(state, repeat.results) == ""


def test_an_attached_session_has_the_earlier_calls_and_adds_after_them():
    state = connected("a", "b")
    assert receive(state, results(0, 2)) == "ab"
    submit(state, "c")
    assert sent(state) == [add(2, "c")]


@pytest.mark.parametrize("stage", ["queued", "sent", "accepted", "running"])
def test_a_cancel_follows_its_call_to_the_server_and_a_late_result_is_dropped(stage):
    state = connected()
    submit(state, "ab")
    commands = [] if stage == "queued" else sent(state)
    if stage in ("accepted", "running"):
        receive(state, OPEN)
    if stage == "running":
        receive(state, calls.Running({0: "node"}))
    assert state.cancel(0)
    assert not state.cancel(0)
    assert state.pending(0) is None
    if stage == "sent":
        receive(state, OPEN)
    assert commands + sent(state) == [add(0, "ab"), calls.Cancel([(0, 1)], kill=True)]
    assert receive(state, OPEN, results(0, 2)) == "b"


def test_a_call_that_has_ended_cannot_be_cancelled():
    state = accepted("a")
    receive(state, results(0, 1))
    assert not state.cancel(0)
    assert sent(state) is None


def test_neighbouring_cancels_are_one_span():
    state = accepted("abcde")
    for position in (4, 3, 2, 0):
        state.cancel(position)
    assert sent(state) == [calls.Cancel([(2, 5), (0, 1)], kill=True)]


def test_a_refusal_fails_its_own_calls_and_later_submits_but_no_earlier_call():
    state = accepted("a")
    before = state.mark()
    submit(state, "bc")
    sent(state)
    after = state.mark()
    state.cancel(2)
    [failure] = state.received(REFUSED)
    assert failure.futures == ["b"]
    assert isinstance(failure.error, RefusedError)
    with pytest.raises(RefusedError, match="the queue is closed"):
        submit(state, "d")
    state.check_accepted(before)
    with pytest.raises(RefusedError):
        state.check_accepted(after)
    assert receive(state, results(0, 1)) == "a"


def test_a_refused_close_is_not_waited_on_for_ever():
    state = connected()
    state.close()
    sent(state)
    receive(state, calls.Accepted(open=False, refusal=REFUSED.refusal))
    assert state.ended


def test_a_flush_waits_only_for_what_came_before_it():
    state = connected()
    submit(state, "a")
    mark = state.mark()
    sent(state)
    submit(state, "b")
    assert not state.is_settled(mark)
    receive(state, OPEN)
    assert state.is_settled(mark)
    assert not state.is_settled(state.mark())


def test_a_closed_session_ends_only_with_its_last_result_and_the_jobs_end():
    state = accepted("a")
    state.close()
    state.close()
    with pytest.raises(RuntimeError, match="after shutdown"):
        submit(state, "b")
    assert sent(state) == [calls.Close()]
    receive(state, CLOSED)
    assert receive(state, results(0, 1)) == "a"
    assert not state.ended
    receive(state, FINISHED)
    assert state.ended
    assert state.job_finished


def test_a_job_that_stays_open_for_another_client_is_not_waited_for():
    state = connected("a")
    state.close()
    sent(state)
    receive(state, OPEN)
    assert not state.ended
    receive(state, results(0, 1))
    assert state.ended
    assert not state.job_finished


def test_closing_leaves_it_to_the_server_which_calls_are_unstarted():
    state = accepted("abc")
    receive(state, results(0, 1))
    state.close(cancel_unstarted=True)
    assert sent(state) == [calls.Cancel([(1, 3)], kill=False), calls.Close()]
    assert receive(state, CLOSED, results(2, 3, cause=Cause.CANCELLED), results(1, 2), FINISHED) == "cb"
    assert state.ended


def test_a_job_that_ends_under_the_session_resolves_its_futures_and_can_be_added_to():
    state = accepted("ab")
    assert receive(state, results(0, 2, cause=Cause.CANCELLED), calls.Finished(State.CANCELLED)) == "ab"
    assert not state.ended
    submit(state, "c")
    state.close()
    assert sent(state) == [add(2, "c"), calls.Close()]
    assert receive(state, CLOSED, results(2, 3)) == "c"
    assert not state.ended  # the end that it heard of was an earlier one
    receive(state, FINISHED)
    assert state.ended


def test_a_problem_from_the_server_is_raised_and_loses_no_future():
    state = accepted("a")
    with pytest.raises(UnreachableError):
        state.received(Problem.of(UnreachableError("too many open files")))
    assert receive(state, results(0, 1)) == "a"


def test_abandoning_with_an_error_fails_what_is_pending_once():
    state = accepted("ab")
    receive(state, results(0, 1))
    submit(state, "c")
    error = UnreachableError("the cluster was stopped")
    assert state.abandon(error) == [Fail(["b", "c"], error)]
    assert state.abandon() == [Cancel([])]
    assert state.is_settled(state.mark())
    with pytest.raises(UnreachableError):
        state.check_accepted(state.mark())


def test_abandoning_without_an_error_cancels_nothing_on_the_server():
    state = accepted("a")
    assert state.abandon() == [Cancel(["a"])]
    state.command(calls.Watch())
    assert state.ended
    assert sent(state) is None
    with pytest.raises(RuntimeError, match="after shutdown"):
        submit(state, "b")


def test_a_forked_child_can_add_nothing():
    state = accepted("a")
    state.forked()
    assert state.ended
    with pytest.raises(RuntimeError, match="forked process"):
        submit(state, "b")


def test_files_land_first_and_a_call_whose_files_did_not_gets_no_result():
    state = accepted("ab")
    report, files = Note(NoteKind.PROVISIONAL, 1), Note(NoteKind.FILES, 0)
    assert state.received(calls.Notes(1, [report, files])) == [Land([files]), Announce(report)]
    assert state.files_lost([files, Note(NoteKind.FILES)]) == ["a"]
    assert receive(state, results(0, 2)) == "b"


@given(st.lists(st.sampled_from(["submit", "cancel", "send", "answer", "finish", "break"]), max_size=40))
def test_every_future_leaves_exactly_once_whenever_the_link_breaks(steps):
    state = connected()
    names, left, committed = "", "", []
    is_unanswered = False
    finished = 0
    for step in [*steps, *["answer", "send"] * 2, "answer", "finish"]:
        if step == "submit":
            names += chr(ord("A") + len(names))
            submit(state, names[-1])
        elif step == "cancel" and state.cancel(len(names) // 2):
            left += names[len(names) // 2]
        elif step == "send" and state.can_send:
            is_unanswered = True
            for command in sent(state):
                if isinstance(command, calls.Add):
                    assert command.inputs.first <= len(committed)
                    committed[command.inputs.first : command.inputs.stop] = command.inputs.items
        elif step == "answer" and is_unanswered:
            is_unanswered = False
            left += receive(state, OPEN)
        elif step == "finish":
            left += receive(state, results(finished, len(committed)))
            finished = len(committed)
        elif step == "break":
            is_unanswered = False
            state.disconnected()
            state.connected()
    assert b"".join(committed).decode() == names
    assert "".join(sorted(left)) == names


def taking_from_another_session():
    state = connected()
    submit(state, "a")
    state.submit("b", b"f", b"b", (), None, [Input(TaskId(7, 3), "other")])
    submit(state, "c")
    return state


def test_a_call_is_held_back_until_the_server_has_its_input_from_another_session():
    state = taking_from_another_session()
    mark = state.mark()
    assert sent(state) == [add(0, "a")]
    receive(state, OPEN)
    state.source_progressed("other", Progress(3))
    assert not state.can_send and not state.is_settled(mark)
    state.source_progressed("other", Progress(4))
    assert sent(state) == [
        calls.Add(Inputs(1, [b"b", b"c"], b"f", depends_on={1: (TaskId(7, 3),)}, texts=no_texts(2)))
    ]
    receive(state, OPEN)
    assert state.is_settled(mark) and state.outbox.size_bytes == 0


def test_an_input_that_its_session_could_not_send_is_never_named_by_its_position():
    state = taking_from_another_session()
    state.source_progressed("other", Progress(3, is_final=True))
    [command] = sent(state)
    assert command.inputs.depends_on == {1: (NEVER_SUBMITTED,)}

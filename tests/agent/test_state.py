import pytest

from rota.agent.state import AgentState, Discard, Read, Send, Start, Tell, Trim
from rota.model.cluster.nodes import NodeInfo
from rota.model.jobs.job import Resources
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.wire import slots

NODE = "n1", NodeInfo(2, 8, "a")
OPEN = slots.Open(5, 1, "job", "ada", Resources(), TaskSpec(Command(("true",)), "/"), False, 1, 1)


def reports(offset, end):
    return slots.Reports(1, offset, end, [slots.Returned(1, 0)] if end > offset else [])


@pytest.fixture
def agent():
    agent = AgentState(*NODE, [1])
    assert agent.connected() == [Send(slots.Hello(*NODE, [1]))]
    assert agent.received(slots.Welcome({1: 10})) == [Trim(1, 10), Read(1, 10)]
    return agent


def test_slots_that_the_server_does_not_know_are_discarded():
    assert AgentState(*NODE, [7]).received(slots.Welcome({})) == [Discard(7)]


def test_a_repeated_open_starts_no_second_runner(agent):
    assert agent.received(OPEN) == [Start(OPEN)]
    assert agent.received(OPEN) == [Tell(OPEN)]


def test_an_ending_follows_the_whole_journal(agent):
    assert agent.runner_ended(1, "killed") == []
    assert agent.was_read(reports(10, 20), more=False) == [Send(reports(10, 20)), Read(1, 20)]
    assert agent.was_read(reports(20, 20), more=False) == [Send(slots.SlotEnded(1, "killed"))]


def test_what_was_not_committed_is_sent_again_after_a_reconnect(agent):
    agent.was_read(reports(10, 20), more=False)
    agent.disconnected()
    assert agent.runner_ended(1, None) == []
    assert agent.received(slots.Welcome({1: 10})) == [Trim(1, 10), Read(1, 10)]
    assert agent.was_read(reports(10, 20), more=False) == [
        Send(reports(10, 20)),
        Send(slots.SlotEnded(1, None)),
    ]
    assert agent.received(slots.Forget(1)) == [Discard(1)]


def test_a_read_that_spans_a_reconnect_is_done_again(agent):
    agent.was_read(reports(10, 20), more=True)
    agent.disconnected()
    assert agent.received(slots.Welcome({1: 10})) == [Trim(1, 10)]
    assert agent.was_read(reports(20, 30), more=False) == [Read(1, 10)]


def test_forwarding_waits_for_the_server_at_the_window(agent):
    end = 10 + slots.WINDOW_BYTES
    assert agent.was_read(reports(10, end), more=True) == [Send(reports(10, end))]
    assert Read(1, end) in agent.received(slots.Received(1, end))


def test_a_refusal_is_repeated_until_the_server_forgets_the_slot(agent):
    agent.received(OPEN)
    refusal = Send(slots.SlotEnded(5, None, "has no Unix account ada"))
    assert agent.refused(5, "has no Unix account ada") == [refusal]
    assert agent.received(slots.Close(5)) == []
    agent.disconnected()
    assert Read(5, 0) in agent.received(slots.Welcome({5: 0}))
    assert agent.was_read(slots.Reports(5, 0, 0, []), False) == [refusal]

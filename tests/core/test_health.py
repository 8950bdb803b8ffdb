"""Whose fault it is that a task was killed, or could not be set up."""

import pytest

from rota.core.fit import node_states
from rota.core.jobs import attempts
from rota.core.nodes import membership
from rota.model.cluster.nodes import Grant, Status
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import CoreModel

KILLED = Ending(Cause.SIGNAL, signal=9)


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    for name in ("h1", "h2", "h3", "h4"):
        core.join(name, cpus=1, grant=Grant(pool="lab"))
    return core


def quarantined(core):
    return [name for name, node in core.cluster.nodes.items() if node_states.pause(node)]


def kill(core, job, after_s):
    core.end(next(slot for slot in core.slots(job) if slot.batches), KILLED, wall_s=after_s)
    core.close_slots()


def causes(core, job):
    return [attempt.ending.cause for attempt in core.store.history.attempts(job, 0, 99)]


@pytest.mark.parametrize("after_s", [(0.01, 0.3), (3_600, 3_700)])
def test_a_task_that_dies_alike_on_two_hosts_fails_and_quarantines_neither(core, after_s):
    job = core.submit()
    for seconds in after_s:
        kill(core, job, seconds)
    assert (causes(core, job), quarantined(core)) == ([Cause.NODE_LOST, Cause.SIGNAL], [])


def test_an_array_of_such_tasks_does_not_wait_for_the_quarantine(core):
    job = core.submit(20)
    while job in core.cluster.jobs:
        kill(core, job, 0.01)
    assert (causes(core, job).count(Cause.NODE_LOST), quarantined(core)) == (1, [])


def test_a_task_that_two_owners_kill_at_different_times_runs_again(core):
    job = core.submit()
    kill(core, job, 600)
    kill(core, job, 7_000)
    assert (core.running(), len(quarantined(core))) == ([job], 2)


def test_long_tasks_that_all_their_hosts_kill_together_run_again(core):
    job = core.submit(4)
    for _ in range(4):
        kill(core, job, 600)
    assert causes(core, job) == [Cause.NODE_LOST] * 4


def test_a_task_that_uses_its_reruns_up_gives_the_hosts_back(core):
    job = core.submit()
    for seconds in (10, 100, 1_000, 10_000):
        kill(core, job, seconds)
    assert (causes(core, job).count(Cause.SIGNAL), quarantined(core)) == (1, [])


def test_a_host_is_quarantined_for_everyone_once_it_has_killed_a_second_users_task(core):
    first = core.submit()
    node = core.slots(first)[0].node
    kill(core, first, 60)
    assert node_states.pause(node, "ada") and not node_states.pause(node, "bob")
    second = core.submit(3, owner="bob")
    core.end(next(slot for slot in core.slots(second) if slot.node is node), KILLED, wall_s=60)
    assert node_states.pause(node, "cy")


def test_a_node_stays_quarantined_for_as_long_as_its_agent_finds_the_fault(core):
    job = core.submit(rerun=False)
    [slot] = core.slots(job)
    attempts.slot_faulted(core.cluster, slot, "it has no room", core.now)
    membership.report(core.cluster, slot.node, Status(0, 8, 0, trouble="it has no room"))
    core.pass_time(3_600)
    assert (causes(core, job), core.running()) == ([], [job])
    assert node_states.pause(slot.node) == ("benched", "is quarantined: it has no room")
    membership.report(core.cluster, slot.node, Status(0, 8, 0))
    assert quarantined(core) == []

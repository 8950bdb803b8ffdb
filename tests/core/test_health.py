"""Whose fault it is that a task was killed, or could not be set up."""

import pytest

from rota.core.fit import node_states
from rota.core.jobs import attempts
from rota.core.nodes import membership
from rota.model.cluster.nodes import Grant, Status
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import World

KILLED = Ending(Cause.SIGNAL, signal=9)


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    for name in ("h1", "h2", "h3", "h4"):
        world.join(name, cpus=1, grant=Grant(pool="lab"))
    return world


def quarantined(world):
    return [name for name, node in world.cluster.nodes.items() if node_states.pause(node)]


def kill(world, job, after_s):
    world.end(next(slot for slot in world.slots(job) if slot.batches), KILLED, wall_s=after_s)
    world.close_slots()


def causes(world, job):
    return [attempt.ending.cause for attempt in world.store.history.attempts(job, 0, 99)]


@pytest.mark.parametrize("after_s", [(0.01, 0.3), (3_600, 3_700)])
def test_a_task_that_dies_alike_on_two_hosts_fails_and_quarantines_neither(world, after_s):
    job = world.submit()
    for seconds in after_s:
        kill(world, job, seconds)
    assert (causes(world, job), quarantined(world)) == ([Cause.NODE_LOST, Cause.SIGNAL], [])


def test_an_array_of_such_tasks_does_not_wait_for_the_quarantine(world):
    job = world.submit(20)
    while job in world.cluster.jobs:
        kill(world, job, 0.01)
    assert (causes(world, job).count(Cause.NODE_LOST), quarantined(world)) == (1, [])


def test_a_task_that_two_owners_kill_at_different_times_runs_again(world):
    job = world.submit()
    kill(world, job, 600)
    kill(world, job, 7_000)
    assert (world.running(), len(quarantined(world))) == ([job], 2)


def test_long_tasks_that_all_their_hosts_kill_together_run_again(world):
    job = world.submit(4)
    for _ in range(4):
        kill(world, job, 600)
    assert causes(world, job) == [Cause.NODE_LOST] * 4


def test_a_task_that_uses_its_reruns_up_gives_the_hosts_back(world):
    job = world.submit()
    for seconds in (10, 100, 1_000, 10_000):
        kill(world, job, seconds)
    assert (causes(world, job).count(Cause.SIGNAL), quarantined(world)) == (1, [])


def test_a_host_is_quarantined_for_everyone_once_it_has_killed_a_second_users_task(world):
    first = world.submit()
    node = world.slots(first)[0].node
    kill(world, first, 60)
    assert node_states.pause(node, "ada") and not node_states.pause(node, "bob")
    second = world.submit(3, owner="bob")
    world.end(next(slot for slot in world.slots(second) if slot.node is node), KILLED, wall_s=60)
    assert node_states.pause(node, "cy")


def test_a_node_stays_quarantined_for_as_long_as_its_agent_finds_the_fault(world):
    job = world.submit(rerun=False)
    [slot] = world.slots(job)
    attempts.slot_faulted(world.cluster, slot, "it has no room", world.now)
    membership.report(world.cluster, slot.node, Status(0, 8, 0, trouble="it has no room"))
    world.pass_time(3_600)
    assert (causes(world, job), world.running()) == ([], [job])
    assert node_states.pause(slot.node) == ("benched", "is quarantined: it has no room")
    membership.report(world.cluster, slot.node, Status(0, 8, 0))
    assert quarantined(world) == []

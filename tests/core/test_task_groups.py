"""Calls that are pinned to nodes, which form task groups beside their job's main one."""

import random

import pytest
from msgspec.structs import replace

from rota.core.inputs.autoscaler import PutPool, Scale
from rota.core.inputs.jobs import AddCalls, AlterJob
from rota.core.state.task_groups import TaskGroups
from rota.core.state.taskmap import TaskMap
from rota.model.cluster.pools import PoolSpec, Stage
from rota.model.jobs.job import JobPolicy, Resources
from rota.model.jobs.tasks import Phase, TaskState

from support.core_model import FAILURE, World
from support.fake_clouds import FakeClouds


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join("n1", cpus=1)
    world.join("n2", cpus=2)
    return world


def call(world, job, *nodes):
    for node in nodes:
        first = world.live(job).tasks.total
        world.apply(AddCalls(job, "client", first, first + 1, 0, node))
    world.step()


def running(world, job):
    """Each running task's node."""
    return {
        task: slot.record.node for slot in world.slots(job) for span in slot.batches.values() for task in span
    }


def slot_on(world, job, node):
    return next(slot for slot in world.slots(job) if slot.record.node == node)


def test_a_node_runs_its_own_group_first_and_never_anothers(world):
    job = world.submit(None)
    call(world, job, None, "n1", "n1")
    assert running(world, job) == {0: "n2", 1: "n1"}
    assert [blocker.message for blocker in world.why(job).blockers] == [
        "n2 is not the node that its waiting calls are pinned to",
        "needs 1 CPU; n1 has 0 CPUs free",
    ]
    call(world, job, None, None)
    world.end(slot_on(world, job, "n1"))
    assert running(world, job) == {0: "n2", 2: "n1", 3: "n2"}
    world.end(slot_on(world, job, "n1"))
    assert running(world, job)[4] == "n1"


def test_a_group_that_waits_for_an_absent_node_holds_no_other_back(world):
    job = world.submit(None)
    call(world, job, "n3", "n2")
    assert running(world, job) == {1: "n2"}
    assert str(world.reason(job)) == "n3 is not connected, and calls are pinned to it"
    world.join("n3")
    assert running(world, job) == {0: "n3", 1: "n2"}


def test_a_retry_stays_in_its_group(world):
    job = world.submit(None, retries=1)
    call(world, job, "n1", "n1")
    world.end(slot_on(world, job, "n1"), FAILURE)
    world.pass_time(2)
    assert running(world, job) == {1: "n1"}
    world.end(slot_on(world, job, "n1"))
    assert running(world, job) == {0: "n1"}


def test_every_group_follows_an_altered_request(world):
    job = world.submit(None)
    call(world, job, "n3")
    world.apply(AlterJob(job, replace(world.job(job).policy, request=Resources(cpus=2))))
    world.join("n3", cpus=4)
    assert slot_on(world, job, "n3").record.allocation.cpus == 2


def test_no_machine_is_started_for_calls_that_are_pinned_to_other_nodes(world):
    world.apply(PutPool(PoolSpec("hpc", "slurm", cpus=1), in_file=True))
    job = world.submit(None)
    call(world, job, "n1", "n1", "n1", "n1")
    world.apply(Scale())
    assert not world.cluster.pools["hpc"].machines
    call(world, job, None, None, None)
    world.apply(Scale())
    assert len(world.cluster.pools["hpc"].machines) == 1


def test_a_draining_machine_stays_for_calls_that_are_pinned_to_it(tmp_path):
    clouds = FakeClouds(tmp_path)
    pool = clouds.cloud()
    clouds.job_of("ada", task_s=10)
    clouds.run_until(lambda: [machine.stage for machine in pool.machines.values()] == [Stage.DRAINING])
    job = clouds.submit(None)
    clouds.task_s[job] = 100
    call(clouds, job, "east-1", "east-1")
    clouds.run(60)
    assert running(clouds, job) == {0: "east-1"} and len(clouds.instances) == 1


@pytest.mark.parametrize("seed", range(3))
def test_each_group_counts_its_ready_tasks(seed):
    dice = random.Random(seed)
    tasks = TaskMap()
    groups = TaskGroups(tasks, JobPolicy())
    nodes = []
    for _ in range(100):
        if not nodes or dice.random() < 0.3:
            node = dice.choice([None, None, "n1", "n2"])
            tasks.extend(3)
            groups.add(len(nodes), len(nodes) + 3, node)
            nodes += [node] * 3
        else:
            first = dice.randrange(len(nodes))
            stop = min(first + dice.randint(1, 7), len(nodes))
            tasks.set(first, stop, TaskState(dice.choice([Phase.READY, Phase.SENT, Phase.FAILED])))
        ready = [node for task, node in enumerate(nodes) if tasks[task].phase is Phase.READY]
        assert all(groups.count_ready(node) == ready.count(node) for node in set(nodes))
        assert not ready or groups.next.node in ready

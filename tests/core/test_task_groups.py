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

from support.core_model import FAILURE, CoreModel
from support.fake_clouds import FakeClouds


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join("n1", cpus=1)
    core.join("n2", cpus=2)
    return core


def call(core, job, *nodes):
    for node in nodes:
        first = core.live(job).tasks.total
        core.apply(AddCalls(job, "client", first, first + 1, 0, node))
    core.step()


def running(core, job):
    """Each running task's node."""
    return {
        task: slot.record.node for slot in core.slots(job) for span in slot.batches.values() for task in span
    }


def slot_on(core, job, node):
    return next(slot for slot in core.slots(job) if slot.record.node == node)


def test_a_node_runs_its_own_group_first_and_never_anothers(core):
    job = core.submit(None)
    call(core, job, None, "n1", "n1")
    assert running(core, job) == {0: "n2", 1: "n1"}
    assert [blocker.message for blocker in core.why(job).blockers] == [
        "n2 is not the node that its waiting calls are pinned to",
        "needs 1 CPU; n1 has 0 CPUs free",
    ]
    call(core, job, None, None)
    core.end(slot_on(core, job, "n1"))
    assert running(core, job) == {0: "n2", 2: "n1", 3: "n2"}
    core.end(slot_on(core, job, "n1"))
    assert running(core, job)[4] == "n1"


def test_a_group_that_waits_for_an_absent_node_holds_no_other_back(core):
    job = core.submit(None)
    call(core, job, "n3", "n2")
    assert running(core, job) == {1: "n2"}
    assert str(core.reason(job)) == "n3 is not connected, and calls are pinned to it"
    core.join("n3")
    assert running(core, job) == {0: "n3", 1: "n2"}


def test_a_retry_stays_in_its_group(core):
    job = core.submit(None, retries=1)
    call(core, job, "n1", "n1")
    core.end(slot_on(core, job, "n1"), FAILURE)
    core.pass_time(2)
    assert running(core, job) == {1: "n1"}
    core.end(slot_on(core, job, "n1"))
    assert running(core, job) == {0: "n1"}


def test_every_group_follows_an_altered_request(core):
    job = core.submit(None)
    call(core, job, "n3")
    core.apply(AlterJob(job, replace(core.job(job).policy, request=Resources(cpus=2))))
    core.join("n3", cpus=4)
    assert slot_on(core, job, "n3").record.allocation.cpus == 2


def test_no_machine_is_started_for_calls_that_are_pinned_to_other_nodes(core):
    core.apply(PutPool(PoolSpec("hpc", "slurm", cpus=1), in_file=True))
    job = core.submit(None)
    call(core, job, "n1", "n1", "n1", "n1")
    core.apply(Scale())
    assert not core.cluster.pools["hpc"].machines
    call(core, job, None, None, None)
    core.apply(Scale())
    assert len(core.cluster.pools["hpc"].machines) == 1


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

import pytest

from rota.core.nodes import membership
from rota.model.cluster.users import Limits
from rota.model.jobs.job import After

from support.core_model import World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join(cpus=4, memory_bytes=16 << 30)
    return world


def test_every_blocker_is_given_with_its_numbers(world):
    first = world.submit(cpus=3, memory_bytes=12 << 30)
    world.set_user("ada", limits=Limits(max_cpus=4))
    job = world.submit(cpus=2, memory_bytes=8 << 30, after=(After(first),))
    assert [blocker.message for blocker in world.why(job).blockers] == [
        "waits for job 1 to succeed",
        "ada may have 4 CPUs, has 3, and needs 2 more",
        "needs 2 CPUs; n1 has 1 CPU free",
        "needs 8G of memory; n1 has 4G of memory free",
    ]


def test_the_estimate_plays_the_jobs_ahead_forward_and_comes_true(world):
    running, ahead = (
        world.submit(cpus=4, time_s=100, owner="eve"),
        world.submit(cpus=3, time_s=50, owner="bob"),
    )
    job = world.submit(cpus=2)
    estimate = world.why(job)
    assert [(other.job, other.owner) for other in estimate.ahead] == [(ahead, "bob")]
    world.finish(running, 100), world.finish(ahead, 50)
    assert world.job(job).started_at == estimate.estimated_start


def test_there_is_no_estimate_behind_a_task_of_unknown_length(world):
    world.submit(cpus=4)
    assert world.why(world.submit()).estimated_start is None


def test_the_advice_names_changes_that_would_start_it(world):
    world.join("n2", cpus=4, memory_bytes=16 << 30)
    world.set_queue("spare")
    membership.move(world.cluster, world.cluster.nodes["n2"], "spare")
    world.submit(cpus=3, memory_bytes=12 << 30, time_s=4 * 3_600)
    wide, long = world.submit(cpus=4, memory_bytes=8 << 30), world.submit()
    assert world.why(wide).advice == [
        "`rota alter 2 --cpus 1 --mem 4G` fits what is free on n1",
        "`rota alter 2 --queue spare` fits what is free on n2",
    ]
    assert world.why(long).advice == [
        "`rota alter 3 --time 3h` fits it on n1 before job 2 starts",
        "`rota alter 3 --queue spare` fits what is free on n2",
        "`rota alter 3 --priority 1` puts it before ada's other jobs",
    ]
    assert world.job(world.submit(time_s=3 * 3_600)).state == "running"


def test_a_sweep_at_its_cap_is_ahead_for_all_its_tasks(world):
    sweep = world.submit(40, time_s=100, max_running=4)
    estimate = world.why(world.submit())
    assert [other.job for other in estimate.ahead] == [sweep]
    assert estimate.estimated_start == world.now.wall + 1_000

import pytest

from rota.core.nodes import membership
from rota.model.cluster.users import Limits
from rota.model.jobs.job import After

from support.core_model import CoreModel


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=4, memory_bytes=16 << 30)
    return core


def test_every_blocker_is_given_with_its_numbers(core):
    first = core.submit(cpus=3, memory_bytes=12 << 30)
    core.set_user("ada", limits=Limits(max_cpus=4))
    job = core.submit(cpus=2, memory_bytes=8 << 30, after=(After(first),))
    assert [blocker.message for blocker in core.why(job).blockers] == [
        "waits for job 1 to succeed",
        "ada may have 4 CPUs, has 3, and needs 2 more",
        "needs 2 CPUs; n1 has 1 CPU free; job 1 holds the rest",
        "needs 8G of memory; n1 has 4G of memory free; job 1 holds the rest",
    ]


def test_a_job_that_has_become_too_large_for_every_node_is_told_what_would_help(core):
    core.join("n2", cpus=2)
    core.submit(cpus=3)
    ahead, job = core.submit(cpus=3), core.submit(cpus=4)
    core.join(cpus=3, memory_bytes=16 << 30)
    why = core.why(job)
    assert [blocker.message for blocker in why.blockers] == [
        "needs 4 CPUs, and no node is large enough: n1 comes closest, with 3 CPUs"
    ]
    assert f"`rota alter {job} --cpus 3`" in why.advice[0] and "priority" not in str(why.advice)
    assert "job 1 holds the rest" in core.why(ahead).blockers[0].message


def test_a_priority_is_advised_for_want_of_cpus_and_never_of_memory(core):
    core.submit(cpus=3, memory_bytes=12 << 30)
    core.submit(cpus=2)
    assert "--priority" in str(core.why(core.submit(cpus=2)).advice)
    assert "--priority" not in str(core.why(core.submit(cpus=2, memory_bytes=8 << 30)).advice)


def test_the_estimate_plays_the_jobs_ahead_forward_and_comes_true(core):
    running, ahead = (
        core.submit(cpus=4, time_s=100, owner="eve"),
        core.submit(cpus=3, time_s=50, owner="bob"),
    )
    job = core.submit(cpus=2)
    estimate = core.why(job)
    assert [(other.job, other.owner) for other in estimate.ahead] == [(ahead, "bob")]
    core.finish(running, 100), core.finish(ahead, 50)
    assert core.job(job).started_at == estimate.estimated_start


def test_there_is_no_estimate_behind_a_task_of_unknown_length(core):
    core.submit(cpus=4)
    assert core.why(core.submit()).estimated_start is None


def test_an_owners_quick_jobs_promise_no_early_start_behind_their_long_ones(core):
    core.finish(core.submit(), after_s=0.1)
    for _ in range(2):
        core.submit(cpus=4, time_s=3_600)
    assert core.why(core.submit()).estimated_start == core.now.wall + 7_200


@pytest.mark.parametrize(("begins_in_s", "starts_in_s"), [(50, 200), (500, 500)])
def test_a_job_with_a_begin_time_starts_then_or_after_the_work_that_is_there(core, begins_in_s, starts_in_s):
    core.submit(cpus=4, time_s=100)
    job = core.submit(begin_at=core.now.wall + begins_in_s)
    core.submit(cpus=4, time_s=100)
    core.submit(cpus=4, time_s=100, begin_at=core.now.wall + 9_000)
    assert core.why(job).estimated_start == core.now.wall + starts_in_s


@pytest.mark.parametrize(("time_s", "starts_in_s"), [(600, 50), (3_600, 3_700)])
def test_a_job_with_a_begin_time_passes_one_that_waits_if_it_ends_in_time(core, time_s, starts_in_s):
    core.submit(cpus=3, time_s=3_600)
    core.submit(cpus=4, time_s=100)
    job = core.submit(begin_at=core.now.wall + 50, time_s=time_s)
    assert core.why(job).estimated_start == core.now.wall + starts_in_s


def test_a_begin_time_gives_no_estimate_to_a_job_that_waits_for_another_too(core):
    job = core.submit(begin_at=core.now.wall + 50, after=(After(core.submit()),))
    assert core.why(job).estimated_start is None


def test_the_advice_names_changes_that_would_start_it(core):
    core.join("n2", cpus=4, memory_bytes=16 << 30)
    core.set_queue("spare")
    membership.move(core.cluster, core.cluster.nodes["n2"], ["spare"])
    core.submit(cpus=3, memory_bytes=12 << 30, time_s=4 * 3_600)
    wide, long = core.submit(cpus=4, memory_bytes=8 << 30), core.submit()
    assert core.why(wide).advice == [
        "`rota alter 2 --cpus 1 --mem 4G` fits what is free on n1",
        "`rota alter 2 --queue spare` fits what is free on n2",
    ]
    assert core.why(long).advice == [
        "`rota alter 3 --time 3h` fits it on n1 before job 2 starts",
        "`rota alter 3 --queue spare` fits what is free on n2",
        "`rota alter 3 --priority 1` puts it before ada's other jobs",
    ]
    assert core.job(core.submit(time_s=3 * 3_600)).state == "running"


def test_a_sweep_at_its_cap_is_ahead_for_all_its_tasks(core):
    sweep = core.submit(40, time_s=100, max_running=4)
    estimate = core.why(core.submit())
    assert [other.job for other in estimate.ahead] == [sweep]
    assert estimate.estimated_start == core.now.wall + 1_000

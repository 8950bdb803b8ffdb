"""Limits on memory, on all of a queue and on a project; a project's share; and room for shells."""

import pytest

from rota import RefusedError
from rota.core.nodes import membership
from rota.model import reasons
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import Constraints

from support.core_model import CoreModel
from support.turns import start_order, stream, use

GIB = 1 << 30


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=4, memory_bytes=16 * GIB)
    return core


@pytest.fixture(params=["queue", "project"])
def shared(request, core):
    """Sets limits that everyone's jobs of the project `moon` share, and gives their name."""

    def limit(**limits):
        if request.param == "queue":
            core.set_queue(total=Limits(**limits))
            return "queue default"
        core.set_project("moon", limits=Limits(**limits))
        return "project moon"

    return limit


def keep_for_shells(core, cpus):
    membership.keep_for_shells(core.cluster, core.cluster.nodes["n1"], cpus)
    core.step()


def test_a_limit_on_memory_leaves_some_for_others(core):
    core.set_queue(limits=Limits(max_cpus=3, max_memory_bytes=12 * GIB))
    first, second = (core.submit(memory_bytes=8 * GIB) for _ in range(2))
    his = core.submit(memory_bytes=4 * GIB, owner="bob")
    assert core.running() == [first, his]
    assert (
        str(core.reason(second)) == "ada may have 12G of memory in queue default, has 8G, and needs 8G more"
    )
    core.finish(first)
    assert core.running() == [second, his]


@pytest.mark.parametrize(
    "asked", [{"memory_bytes": 5 * GIB}, {"memory_bytes": GIB, "max_memory_bytes": 5 * GIB}, {}]
)
def test_a_job_that_could_never_fit_a_limit_on_memory_is_refused(core, asked):
    core.set_queue(default_memory_bytes=5 * GIB)
    core.set_user("ada", limits=Limits(max_memory_bytes=4 * GIB))
    with pytest.raises(RefusedError, match="ada may have 4G of memory, has none, and needs 5G"):
        core.submit(**asked)


def test_memory_that_was_not_booked_counts_as_it_is_used(core):
    core.set_user("ada", limits=Limits(max_memory_bytes=4 * GIB))
    first = core.submit()
    core.use({core.slots(first)[0]: 5 * GIB})
    second = core.submit()
    assert core.reason(second).what == "memory_bytes"
    core.finish(first)
    assert core.running() == [second]


def test_people_take_turns_under_a_shared_limit(core, shared):
    name = shared(max_cpus=2)
    core.submit(10_000, project="moon")
    stream(core, 2)
    his = core.submit(10_000, owner="bob", project="moon")
    assert str(core.reason(his)).startswith(f"{name} may have 2 CPUs")
    stream(core, 1)
    assert stream(core, 20, 1) == {"ada": 20, "bob": 20}


def test_small_jobs_do_not_keep_a_wide_one_from_a_shared_limit(core, shared):
    name = shared(max_cpus=3)
    use(core, "ada", 1_000)
    first, second = (core.submit(project="moon") for _ in range(2))
    wide = core.submit(cpus=3, owner="bob", project="moon")
    small = core.submit(project="moon")
    assert core.reason(small) == reasons.BehindOther(wide, name)
    core.finish(first)
    core.finish(second)
    assert core.running() == [wide]


def test_a_job_that_no_node_would_take_holds_nobody_back_under_a_shared_limit(core, shared):
    shared(max_cpus=3)
    core.join("n2", cpus=4, memory_bytes=GIB)
    core.silence("n2")
    first = core.submit(project="moon")
    core.submit(cpus=3, owner="bob", project="moon", constraints=Constraints(nodes=("n2",)))
    second = core.submit(project="moon")
    assert core.running() == [first, second]


def test_a_shared_limit_refuses_what_could_never_fit_and_lets_preemptible_work_pass(core, shared):
    name = shared(max_cpus=2)
    with pytest.raises(RefusedError, match=f"{name} may have 2 CPUs"):
        core.submit(cpus=3, project="moon")
    job = core.submit(cpus=3, project="moon", preemptible=True)
    assert core.running() == [job]


def test_a_waiting_task_lends_its_place_under_a_shared_limit(core, shared):
    shared(max_cpus=1, max_jobs=1)
    outer = core.submit(project="moon")
    [slot] = core.slots(outer)
    inner = core.submit(project="moon", parent=slot)
    core.wait(slot, inner)
    assert core.running() == [outer, inner]


def test_a_capped_queue_leaves_the_rest_to_a_lower_one(core):
    core.set_queue("short", node_patterns=("*",), priority=1, total=Limits(max_cpus=3))
    core.submit(10_000, queue="short")
    core.submit(10_000, owner="bob")
    assert stream(core, 20, 1) == {"ada": 60, "bob": 20}


def test_a_projects_limit_counts_what_ran_before_it_was_set_and_outlasts_a_restart(core):
    first = core.submit(cpus=2, project="moon")
    core.set_project("moon", limits=Limits(max_cpus=2))
    second = core.submit(owner="bob", project="moon")
    elsewhere = core.submit(owner="bob")
    core.restart()
    core.join(cpus=4, memory_bytes=16 * GIB)
    assert core.running() == [first, elsewhere]
    core.finish(first)
    assert core.running() == [second, elsewhere]


@pytest.mark.parametrize(("weight", "expected"), [(None, (4, 4, 4)), (1, (3, 3, 6)), (2, (4, 4, 4))])
def test_a_project_with_a_weight_has_one_share_which_its_members_split(core, weight, expected):
    core.join("n2", cpus=8, memory_bytes=32 * GIB)
    core.set_project("moon", weight=weight)
    for owner, project in [("ada", "moon"), ("bob", "moon"), ("eve", None)]:
        core.submit(10_000, owner=owner, project=project)
    stream(core, 12, 1)
    got = stream(core, 1, 1)
    assert (got["ada"], got["bob"], got["eve"]) == expected


def test_a_projects_usage_counts_for_a_member_who_has_used_nothing(core):
    core.set_project("moon", weight=1)
    use(core, "ada", 3_600, project="moon", cpus=4)
    use(core, "eve", 100)
    core.submit(cpus=4, owner="dan")
    hers, his = (core.submit(cpus=4, owner=owner, project="moon") for owner in ("ada", "bob"))
    other = core.submit(cpus=4, owner="eve")
    assert core.why(his).ahead[0].because.endswith("and project moon's 3.99")
    assert start_order(core, [hers, his, other]) == [other, his, hers]


@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_shell_starts_at_once_in_a_flood(core, policy):
    core.set_queue(policy=policy)
    keep_for_shells(core, 1)
    first = core.submit(2, memory_bytes=6 * GIB)
    wide = core.submit(cpus=3)
    core.submit(1_000, memory_bytes=GIB)
    shell = core.submit(owner="bob", memory_bytes=4 * GIB, interactive=True)
    assert core.running() == [first, first, shell]
    for slot in core.slots(first):
        core.end(slot)
    core.close_slots()
    assert core.running() == [wide, shell]


def test_a_sweep_gives_up_the_room_for_shells_and_says_so(core):
    sweep = core.submit(10_000)
    keep_for_shells(core, 1)
    stream(core, 1)
    assert stream(core, 1) == {"ada": 3}
    assert "has 0 CPUs free, besides what it keeps for shells" in str(core.reason(sweep))


def test_only_a_preemptible_job_may_take_the_room_for_shells(core):
    keep_for_shells(core, 1)
    for asked in ({"cpus": 4}, {"memory_bytes": 13 * GIB}, {"constraints": Constraints(exclusive=True)}):
        with pytest.raises(RefusedError, match="at most 3 CPUs and 12G of memory"):
            core.submit(**asked)
    core.submit(cpus=4, preemptible=True)
    shell = core.submit(owner="bob", interactive=True)
    core.stop_preempted()
    assert core.running() == [shell]

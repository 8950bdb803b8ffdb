"""Limits on memory, on all of a queue and on a project; a project's share; and room for shells."""

from collections import Counter

import pytest

from rota import RefusedError
from rota.core.inputs.nodes import MoveNode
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
    with pytest.raises(RefusedError, match="ada may have 4G of memory, and the job needs 5G"):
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


def test_a_shell_has_its_room_although_others_have_used_up_the_queues_total(core):
    keep_for_shells(core, 1)
    core.set_queue(total=Limits(max_cpus=2))
    flood = core.submit(1_000)
    core.submit(cpus=2, owner="eve")
    first, _ = (core.submit(owner="bob", interactive=True) for _ in range(2))
    assert core.running() == [flood, flood, first]


def test_a_preemptible_task_in_the_room_for_shells_is_stopped_for_no_other_job(core):
    keep_for_shells(core, 1)
    preemptible = core.submit(preemptible=True)
    job = core.submit(cpus=3, owner="bob")
    assert core.running() == [preemptible, job]


def test_a_sweep_that_outgrows_a_limit_on_memory_shrinks(core):
    core.set_user("ada", limits=Limits(max_memory_bytes=4 * GIB))
    sweep = core.submit(1_000)
    for _ in range(3):
        core.use(dict.fromkeys(core.slots(sweep), 2 * GIB))
        stream(core, 1, 1)
    assert len(core.running()) == 2


def test_memory_that_a_full_node_gives_back_under_a_limit_starts_a_job_elsewhere(core):
    core.set_user("ada", limits=Limits(max_memory_bytes=4 * GIB))
    [slot] = core.slots(core.submit(cpus=4))
    core.use({slot: 5 * GIB})
    core.join("n2", memory_bytes=16 * GIB)
    second = core.submit(memory_bytes=GIB)
    assert second not in core.running()
    core.use({slot: GIB})
    assert second in core.running()


def test_a_job_that_has_a_node_alone_counts_for_all_its_memory(core):
    core.join("n2", memory_bytes=16 * GIB)
    alone = Constraints(exclusive=True)
    core.set_user("eve", limits=Limits(max_memory_bytes=4 * GIB))
    with pytest.raises(RefusedError, match="eve may have 4G of memory, and the job needs 16G"):
        core.submit(owner="eve", constraints=alone)
    core.set_user("ada", limits=Limits(max_memory_bytes=20 * GIB))
    first, second = (core.submit(constraints=alone) for _ in range(2))
    assert core.running() == [first]
    assert core.reason(second).held == 16 * GIB


def wait_beside_streams(core, streams, cpus=4, **wide):
    """How many small jobs end before a wide one starts, while each of these people always has some waiting."""
    for ended in range(200):
        waiting = Counter(job.record.owner for job in core.cluster.jobs.values() if not job.slots)
        for owner, options in streams.items():
            for _ in range(4 - waiting[owner]):
                core.submit(owner=owner, time_s=1_000, **options)
        if ended == 5:
            job = core.submit(cpus=cpus, time_s=1_000, **wide)
        if ended > 5 and job in core.running():
            return ended - 5
        core.finish(core.running()[0], 100)
    return None


@pytest.mark.parametrize("policy", [QueuePolicy.FAIR, QueuePolicy.EASY])
def test_a_wide_job_gathers_both_its_queues_total_and_a_node_that_another_queue_shares(core, policy):
    core.join("n2", cpus=4, memory_bytes=16 * GIB)
    core.set_queue(policy=policy)
    core.set_queue("long", node_patterns=("*",), policy=policy, total=Limits(max_cpus=4))
    assert wait_beside_streams(core, {"bob": {"queue": "long"}, "eve": {}}, queue="long") < 100


def test_a_wide_job_gathers_its_projects_limit_from_a_queue_with_other_nodes(core):
    core.set_queue("other")
    core.join("n2", cpus=4, memory_bytes=16 * GIB)
    core.apply(MoveNode("n2", ("other",)))
    core.set_project("moon", limits=Limits(max_cpus=4))
    assert wait_beside_streams(core, {"bob": {"project": "moon"}}, queue="other", project="moon") < 15


def test_a_job_that_lacks_one_of_its_nodes_holds_nobody_back_under_a_shared_limit(core, shared):
    shared(max_cpus=4)
    core.join("n2", cpus=4, memory_bytes=GIB)
    core.silence("n2")
    first = core.submit(project="moon")
    core.submit(cpus=2, nodes=2, owner="bob", project="moon")
    second = core.submit(project="moon")
    assert core.running() == [first, second]


def test_two_peoples_waiting_tasks_do_not_keep_each_others_jobs_from_a_shared_limit(core, shared):
    shared(max_cpus=3)
    outer = [core.slots(core.submit(owner=owner, project="moon"))[0] for owner in ("ada", "bob")]
    inner = [core.submit(cpus=3, owner=slot.job.record.owner, project="moon", parent=slot) for slot in outer]
    for slot, job in zip(outer, inner, strict=True):
        core.wait(slot, job)
    assert len(set(inner).intersection(core.running())) == 1


def test_borrowed_cpus_count_in_the_queue_that_uses_them(core):
    core.set_queue("long", node_patterns=("*",), total=Limits(max_cpus=2))
    [slot] = core.slots(core.submit(cpus=4))
    inner = core.submit(4, queue="long", parent=slot)
    core.wait(slot, inner)
    assert core.running().count(inner) == 2


def test_a_job_that_has_a_node_alone_counts_for_all_its_gpus(core):
    for name in ("g1", "g2"):
        core.join(name, gpus=(16,) * 4)
    alone = Constraints(exclusive=True, nodes=("g*",))
    core.set_user("eve", limits=Limits(max_gpus=3))
    with pytest.raises(RefusedError, match="eve may have 3 GPUs, and the job needs 4"):
        core.submit(owner="eve", gpus=1, constraints=alone)
    core.set_user("ada", limits=Limits(max_gpus=4))
    first = core.submit(gpus=1, constraints=alone)
    second = core.submit(constraints=alone)
    third = core.submit(gpus=1)
    assert core.running() == [first]
    assert str(core.reason(second)) == "ada may have 4 GPUs, has 4, and needs 4 more"
    assert core.reason(third).held == 4
    without_gpus = core.submit(owner="eve", constraints=Constraints(exclusive=True))
    assert core.running() == [first, without_gpus]


@pytest.mark.parametrize("limits", [Limits(max_gpus=1), Limits(max_memory_bytes=GIB), Limits(max_cpus=1)])
def test_an_exclusive_job_that_a_new_limit_excludes_is_advised_to_share_its_node(core, limits):
    core.join(cpus=4, memory_bytes=16 * GIB, gpus=(16, 16))
    first = core.submit()
    job = core.submit(constraints=Constraints(exclusive=True))
    core.set_user("ada", limits=limits)
    core.finish(first)
    assert core.why(job).advice == [f"`rota alter {job} --no-exclusive` fits it under the limit"]


def test_a_job_is_refused_if_each_whole_node_passes_another_limit(core):
    core.join("g1", cpus=2, gpus=(16, 16))
    core.set_user("ada", limits=Limits(max_cpus=2, max_gpus=1))
    with pytest.raises(RefusedError, match="ada may have 1 GPU, and the job needs 2"):
        core.submit(constraints=Constraints(exclusive=True))


@pytest.mark.parametrize("limits", [Limits(max_gpus=2), Limits(max_memory_bytes=16 * GIB)])
def test_what_a_waiting_task_leaves_unused_of_a_whole_node_keeps_no_job_of_its_own_back(core, limits):
    core.join(cpus=4, memory_bytes=16 * GIB, gpus=(16, 16))
    core.set_user("ada", limits=limits)
    outer = core.submit(constraints=Constraints(exclusive=True))
    [slot] = core.slots(outer)
    inner = core.submit(gpus=1, memory_bytes=GIB, parent=slot)
    core.wait(slot, inner)
    assert core.running() == [outer, inner]


@pytest.mark.parametrize("owner", ["ada", "bob"])
def test_small_jobs_do_not_keep_one_that_wants_a_node_alone_from_a_limit(core, shared, owner):
    core.join("n2", cpus=4, memory_bytes=16 * GIB)
    shared(max_cpus=4)
    alone = {"cpus": 1, "constraints": Constraints(exclusive=True)}
    assert wait_beside_streams(core, {owner: {"project": "moon"}}, project="moon", **alone) < 15

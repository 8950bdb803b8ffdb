"""Queues over the same nodes."""

import pytest

from rota import RefusedError
from rota.core import queries
from rota.core.inputs.cluster import PutQueue, RemoveQueue
from rota.core.jobs import retries
from rota.core.nodes import membership
from rota.model import reasons
from rota.model.cluster.nodes import Grant
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import Constraints

from support.core_model import FAILURE, CoreModel
from support.fake_site import Site
from support.turns import start_order, stream, use


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    for name in ("short", "long"):
        core.set_queue(name, node_patterns=("n*",))
    return core


def queues_of(core):
    return {name: node.record.queues for name, node in core.cluster.nodes.items()}


def test_two_people_in_two_queues_get_half_each(core):
    core.join(cpus=4)
    core.submit(10_000, queue="long")
    stream(core, 2)
    core.submit(10_000, owner="bob", queue="short")
    stream(core, 1)
    assert stream(core, 20, 1) == {"ada": 40, "bob": 40}


def test_usage_in_one_queue_counts_in_the_other(core):
    core.join(cpus=1)
    use(core, "ada", 1_000, queue="long")
    core.submit(owner="eve")
    hers = core.submit(queue="short")
    his = core.submit(owner="bob", queue="long")
    assert [ahead.job for ahead in core.why(hers).ahead] == [his]
    assert start_order(core, [hers, his]) == [his, hers]


@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_higher_queue_goes_first_and_only_an_urgent_job_before_it(core, policy):
    core.set_queue("short", priority=1, policy=policy)
    core.join(cpus=1)
    use(core, "ada", 1_000)
    core.submit(owner="eve")
    low = core.submit(owner="bob", queue="long")
    high = core.submit(queue="short")
    assert core.why(low).ahead[0].because == "queue short has priority over long"
    urgent = core.submit(owner="eve", queue="long", urgent=True)
    assert start_order(core, [low, high, urgent]) == [urgent, high, low]


def test_a_sweep_gives_its_slots_to_a_higher_queue_and_takes_them_back(core):
    core.set_queue("short", priority=1)
    core.join(cpus=3)
    core.submit(10_000, queue="long")
    stream(core, 2)
    core.submit(30, owner="bob", queue="short")
    stream(core, 1)
    assert stream(core, 1) == {"bob": 3}
    stream(core, 3)
    assert stream(core, 1) == {"ada": 3}


def test_queues_of_one_priority_keep_their_own_policies_and_take_turns(core):
    core.set_queue("long", policy=QueuePolicy.FIFO)
    core.join(cpus=1)
    use(core, "ada", 1_000)
    core.join("n2")
    core.silence("n2")
    core.submit(queue="short", owner="dan", constraints=Constraints(nodes=("n2",)))  # which stays the oldest
    core.submit(owner="eve", queue="short")
    jobs = []
    for owner, queue in [("ada", "long"), ("ada", "short"), ("bob", "short"), ("bob", "long")]:
        core.pass_time(1)
        jobs.append(core.submit(owner=owner, queue=queue))
    assert start_order(core, jobs) == [jobs[0], jobs[2], jobs[3], jobs[1]]


def test_a_reservation_holds_against_the_other_queue_which_may_backfill(core):
    core.join(cpus=3)
    running = core.submit(time_s=100, queue="long")
    wide = core.submit(cpus=3, owner="bob", queue="long")
    late = core.submit(time_s=500, owner="dan", queue="short")
    brief = core.submit(time_s=50, owner="eve", queue="short")
    assert core.running() == [running, brief]
    assert core.reason(late) == reasons.Reserved("n1", wide, core.now.wall + 100)
    assert core.why(late).ahead[0].job == wide
    core.finish(brief, 50)
    core.finish(running, 50)
    assert core.running() == [wide]


def test_a_job_keeps_to_its_own_queues_nodes(core):
    core.set_queue("gpu", node_patterns=("n2",))
    core.join("n1")
    core.join("n2")
    job = core.submit(4, queue="gpu")
    assert {(slot.record.node, slot.record.queue) for slot in core.slots(job)} == {("n2", "gpu")}


def test_a_job_preempts_a_task_of_the_other_queue(core):
    core.join(cpus=1)
    core.submit(queue="long", preemptible=True)
    job = core.submit(owner="bob", queue="short")
    core.stop_preempted()
    assert core.running() == [job]


def test_a_job_that_is_alone_keeps_the_other_queue_off_its_nodes(core):
    core.join()
    alone = core.submit(queue="long", alone=True)
    other = core.submit(owner="bob", queue="short")
    assert core.running() == [alone]
    core.finish(alone)
    assert core.running() == [other]


def test_a_node_that_leaves_a_queue_finishes_its_task_and_serves_the_others(core):
    core.join()
    leaving = core.submit(5, max_running=1, queue="short")
    staying = core.submit(5, max_running=1, queue="long")
    membership.move(core.cluster, core.cluster.nodes["n1"], ["long"])
    core.step()
    assert core.running() == [leaving, staying]
    stream(core, 0.5)
    assert core.running() == [staying]
    assert "queue short has no nodes" in str(core.reason(leaving))


def test_patterns_decide_for_nodes_that_are_there_and_for_new_ones_also_after_a_restart(core):
    core.join("n1")
    core.join("g1")
    core.set_queue("long", node_patterns=("g*",))
    core.restart()
    core.join("g2")
    assert queues_of(core) == {
        "n1": ("default", "short"),
        "g1": ("default", "long"),
        "g2": ("default", "long"),
    }
    core.apply(RemoveQueue("long"))
    assert queues_of(core)["g1"] == ("default",)


def test_a_new_default_takes_over_the_nodes_and_the_jobs_of_the_old(core):
    core.join(cpus=1)
    running, waiting = core.submit(), core.submit()
    core.set_queue("short", is_default=True)
    core.join("x1", cpus=1)
    assert queues_of(core) == {"n1": ("short", "long"), "x1": ("short",)}
    assert core.running() == [running, waiting]
    assert core.job(waiting).policy.queue == queries.resolve_queue(core.cluster, "default") == "short"
    assert queries.queues_in_use(core.cluster) == ["short", "long"]
    with pytest.raises(RefusedError, match="so it stays"):
        core.apply(RemoveQueue("short"))
    core.set_queue("long", is_default=True)
    assert queries.resolve_queue(core.cluster, "default") == "long"
    core.set_queue("default", is_default=True)
    assert queries.resolve_queue(core.cluster, "default") == "default"


def test_a_name_stands_for_one_queue(core):
    core.set_queue("short", aliases=("batch", "all.q"))
    assert (
        queries.resolve_queue(core.cluster, "all.q")
        == queries.resolve_queue(core.cluster, "SHORT")
        == "short"
    )
    for name, aliases in [
        ("long", ("batch",)),
        ("batch", ()),
        ("Short", ()),
        ("long", ("short",)),
        ("long", ("default",)),
    ]:
        with pytest.raises(RefusedError, match="alias"):
            core.set_queue(name, aliases=aliases)


def test_tasks_that_run_and_jobs_that_are_retried_follow_a_new_default(core):
    core.join()
    failed = core.submit()
    core.end(core.slots(failed)[0], FAILURE)
    core.close_slots()
    running = core.submit()
    core.set_queue("short", is_default=True, total=Limits(max_cpus=1))
    core.restart()
    core.join()
    retries.retry(core.cluster, core.live(failed), [range(1)], {})
    core.step()
    assert core.running() == [running]
    core.finish(running)
    assert core.running() == [failed] and core.job(failed).policy.queue == "short"


def test_a_node_that_no_pattern_names_is_in_the_default_until_one_does(core):
    core.join("g1")
    core.set_queue("short", is_default=True)
    assert queues_of(core) == {"g1": ("short",)}
    core.set_queue("gpu", node_patterns=("g1",))
    assert queues_of(core) == {"g1": ("gpu",)}
    membership.move(core.cluster, core.cluster.nodes["g1"], ["gpu", "long"])
    core.apply(PutQueue(core.cluster.queues["long"].record, assigns_nodes=True))
    assert queues_of(core) == {"g1": ("gpu",)}


def test_an_ssh_pools_hosts_stay_in_the_queues_that_name_them_when_it_changes(tmp_path):
    site = Site(tmp_path)
    site.set_queue("long", node_patterns=("*",))
    site.pool("lab", "ssh", options={"hosts": ["h1"]})
    site.join("h1", grant=Grant(pool="lab"))
    site.pool("lab", "ssh", options={"hosts": ["h1"]}, cpus=3)
    assert site.cluster.nodes["h1"].record.queues == ("default", "long")

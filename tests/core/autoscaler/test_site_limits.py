"""A site that allows only so many jobs, and listings that are older than what they are to show."""

import pytest

from rota.core.autoscaler import listings, machines, pools, scaling
from rota.core.explain import wait_reasons
from rota.core.inputs.jobs import CancelJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.nodes import membership
from rota.model.cluster.nodes import NodeInfo
from rota.model.jobs.job import Constraints

from support.fake_site import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.most_jobs = 2
    return site


def test_a_full_pool_has_not_failed_says_so_and_asks_twice_a_minute(site):
    pool = site.pool()
    job = site.submit(40)
    site.tick(5)
    for _ in range(120):
        site.tick()
        assert pools.state(pool, site.now.wall).state == "full"
    assert site.stages() == ["up"] * 2 and not pool.record.failures
    assert len(site.launched) == 3 + 4
    *_, reason = wait_reasons.every(site.cluster, site.live(job))
    assert str(reason) == "pool hpc has as many machines as its site allows just now: MaxSubmitJobs"
    site.most_jobs = 5
    site.tick(35)
    assert site.stages() == ["up"] * 5


def test_other_pools_help_meanwhile(site):
    site.pool(priority=1)
    site.pool("other", "gridengine")
    site.submit(10)
    site.tick(6)
    assert (site.stages(), site.stages("other")) == (["up"] * 2, ["up"] * 3)


@pytest.mark.parametrize("noticed_after_s", [0, 3])
def test_it_asks_again_as_soon_as_an_agent_leaves(site, noticed_after_s):
    pool = site.pool()
    site.submit(40)
    site.tick(5)
    first = next(iter(pool.machines.values()))
    site.absent.add(first.name)
    membership.fall_silent(site.cluster, site.cluster.nodes[first.name], site.now)
    machines.change(site.cluster, first, proven=True)
    site.tick(noticed_after_s)
    del site.held[first.id]
    site.tick(1 + noticed_after_s)
    assert len(site.held) == 2
    asked = len(site.launched)
    site.tick(20)
    assert len(site.launched) == asked


def test_machines_that_it_gives_back_are_replaced_with_no_ask_in_vain(site):
    site.pool(lifetime_s=20)
    site.submit(40, time_s=12)
    site.tick(12)
    for slot in list(site.cluster.slots.values()):
        site.end(slot, count=9_999)
    site.tick(10)
    assert site.stages() == ["up"] * 2 and len(site.launched) == 3 + 2


def test_the_end_of_another_pools_machine_makes_room_too(site):
    site.pool("first", min_machines=2, on_request=True)
    site.tick(3)
    site.pool()
    site.submit(40, constraints=Constraints(pool="hpc"))
    site.tick(3)
    assert not site.stages()
    site.pool("first", max_machines=0, on_request=True)
    site.tick(8)
    assert site.stages() == ["up"] * 2


def test_a_pool_that_wants_no_more_is_no_longer_full(site):
    pool = site.pool()
    job = site.submit(40)
    site.tick(5)
    site.apply(CancelJob(job, "not needed"))
    site.tick(31)
    assert pools.state(pool, site.now.wall).state == "ready"


def launched(site):
    pool = site.pool()
    job = site.submit(1, time_s=600)
    scaling.decide(site.cluster, site.now)
    machine = machines.ask(site.cluster, *pool.machines.values(), site.now)
    machines.answered(site.cluster, machine, "", site.now, refused=None, engine_id="7")
    return pool, machine, job


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_listing_from_before_a_launch_does_not_make_the_machine_gone(site, is_stopped):
    listed_at = site.now.wall - 1
    pool, machine, _ = launched(site)
    if is_stopped:
        machines.stop(site.cluster, pool.machines[machine.id], site.now)
    site.pass_time(11)
    assert not listings.missing(site.cluster, pool, {}, listed_at)
    assert listings.missing(site.cluster, pool, {}, site.now.wall)


@pytest.mark.parametrize(("left_s", "state"), [(500, "waiting"), (700, "running")])
def test_before_any_listing_a_task_goes_by_the_end_that_the_agent_brings(site, left_s, state):
    pool, machine, job = launched(site)
    info = NodeInfo(2, 8, "a", ends_at=int(site.now.wall + left_s))
    grant = pools.grant(site.cluster, pool.record.spec, machine.id)
    site.apply(NodeJoined(machine.name, info, grant))
    site.step()
    assert site.job(job).state == state

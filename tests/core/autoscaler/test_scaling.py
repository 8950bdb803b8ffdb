"""The autoscaler on a fake clock, against an engine that is played here."""

import random

import pytest
from msgspec.structs import replace

from rota import RefusedError
from rota.core.autoscaler import machines, pools
from rota.core.jobs import attempts, lifecycle
from rota.model.cluster.pools import Phase
from rota.model.cluster.users import Limits
from rota.model.files.sites import Origin
from rota.model.jobs.job import After, Constraints

from support.core_model import seeds
from support.fake_site import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def end_all(site, wall_s=100):
    for slot in list(site.cluster.slots.values()):
        if slot.batches and slot.node.connected:
            site.end(slot, count=9_999, wall_s=wall_s)


def test_it_starts_what_the_work_needs_counts_those_starting_and_gives_them_back(site):
    site.pool()
    site.queueing.add("hpc")
    job = site.submit(5)
    site.tick(30)
    assert site.stages() == ["queued"] * 3
    assert str(site.reason(job)) == "pool hpc is starting 3 machines: (Resources)"
    site.queueing.clear()
    site.tick(2)
    end_all(site)
    site.tick(19)
    assert site.job(job).state == "succeeded" and site.stages() == ["up"] * 3
    site.tick(5)
    assert (site.stages(), site.held, site.cluster.nodes, len(site.launched)) == ([], {}, {}, 3)


def test_no_second_machine_starts_while_the_first_looks_for_the_submit_directory(site, monkeypatch):
    def joined(cluster, node, now):
        really_joined(cluster, node, now)
        node.looking.add("key")

    really_joined = machines.joined
    monkeypatch.setattr(machines, "joined", joined)
    site.pool()
    job = site.submit(1, constraints=Constraints(origin=Origin(shared=True, keys=("key",))))
    site.tick(30)
    assert site.job(job).state == "waiting" and site.stages() == ["up"] and site.launched == ["hpc"]


def test_work_that_is_held_back_asks_for_nothing(site):
    site.pool(cpus=1)
    site.set_user("ada", limits=Limits(max_cpus=4))
    first = site.submit(9, max_running=2)
    site.submit(9, after=(After(first),))
    lifecycle.hold(site.cluster, site.live(site.submit(9)))
    site.submit(9, owner="bob")
    site.tick(5)
    assert len(site.launched) == 2
    site.submit(9)
    site.tick(60)
    assert len(site.launched) == 4


def test_work_that_will_be_done_before_a_machine_could_come_asks_for_none(site):
    site.join()
    job = site.submit(500)
    end_all(site, wall_s=0.01)
    site.pool()
    site.tick(2)
    assert site.job(job).tasks.waiting and not site.launched


def test_own_nodes_fill_first_then_pools_by_priority_and_a_job_can_name_one(site):
    site.join()
    site.pool("dear", priority=-1), site.pool("cheap", max_machines=2), site.pool("mine", on_request=True)
    site.submit(7)
    site.tick(5)
    assert sorted(site.launched) == ["cheap", "cheap", "dear"]
    end_all(site)
    site.tick()
    assert [slot.record.node for slot in site.slots(site.submit(3))] == ["n1", "n1", "cheap-1"]
    named = site.submit(constraints=Constraints(pool="mine"))
    site.tick(5)
    assert site.slots(named)[0].node.record.grant.pool == "mine"


def test_a_pool_that_fails_backs_off_pauses_and_lets_another_help(site):
    site.pool(priority=1)
    site.refusing.add("hpc")
    job = site.submit(20)
    site.tick(300)
    assert site.launched == ["hpc"] * 5
    assert "is paused: it has failed 5 times" in str(site.reason(job)) and "quota exceeded" in str(
        site.reason(job)
    )
    site.pool("other", max_machines=1)
    site.tick(5)
    assert site.job(job).tasks.running == 2
    site.refusing.clear()
    site.tick(450)
    assert site.job(job).tasks.running == 20


def test_machines_that_never_join_meet_a_deadline_and_are_then_tried_one_at_a_time(site):
    site.pool(join_timeout_s=30)
    site.boots_nothing = True
    job = site.submit(20)
    site.tick(400)
    assert len(site.launched) == 10 + 4 and not site.held
    assert "did not join within 30s" in str(site.reason(job))


def test_a_machine_that_its_engine_keeps_queued_keeps_its_place_while_another_pool_helps(site):
    site.pool(priority=1, join_timeout_s=30, idle_timeout_s=300), site.pool("other")
    site.queueing.add("hpc")
    job = site.submit()
    site.tick(25)
    assert site.launched == ["hpc"]
    site.tick(15)
    assert site.job(job).state == "running" and site.stages() == ["queued"]


def test_a_failed_listing_is_not_an_empty_one(site):
    site.pool()
    job = site.submit(2)
    site.tick(5)
    site.blind.add("hpc")
    later = site.submit()
    site.tick(100)
    assert site.job(job).tasks.running == 2 and len(site.launched) == 1
    assert "the controller does not answer" in str(site.reason(later))


@pytest.mark.parametrize("made", [True, False])
def test_after_a_restart_mid_launch_the_machine_is_looked_for_before_another_is_asked_for(site, made):
    pool, job = site.pool(), site.submit()
    machine = machines.ask(site.cluster, machines.plan(site.cluster, pool, site.now), site.now)
    site.step()
    if made:
        site.held[machine.id] = "hpc", Phase.QUEUED
    site.restart()
    site.tick(8)
    assert not site.launched
    site.tick(20)
    assert site.job(job).state == "running" and len(site.launched) == (not made)


def test_no_task_starts_on_a_machine_that_would_end_first_and_a_fresh_one_takes_its_place(site):
    site.pool(cpus=1, max_machines=1, lifetime_s=400, idle_timeout_s=999)
    with pytest.raises(RefusedError, match="the largest, pool hpc, has 5m39s"):
        site.submit(time_s=400)
    job = site.submit(2, time_s=300)
    site.tick(150)
    end_all(site)
    assert not site.running()
    site.tick(10)
    assert site.slots(job)[0].record.node == "hpc-2"


def test_a_draining_machine_is_taken_back_if_demand_returns(site):
    site.pool()
    site.submit()
    site.tick(5)
    end_all(site)
    while site.stages() != ["draining"]:
        site.tick()
    job = site.submit()
    site.tick()
    assert site.job(job).state == "running" and len(site.launched) == 1


def test_min_machines_stay_and_a_removed_pool_finishes_its_tasks(site):
    pool = site.pool(min_machines=2)
    site.tick(100)
    assert site.stages() == ["up", "up"] and len(site.launched) == 2
    job = site.submit()
    site.cluster.change_pool(pool, removed=True)
    site.step()
    site.restart()
    site.tick(10)
    assert site.stages() == ["draining"]
    end_all(site)
    site.tick(5)
    assert site.job(job).state == "succeeded" and not site.cluster.pools and not site.held


def test_machines_that_turn_out_too_small_are_not_started_again(site):
    site.pool()
    job = site.submit(memory_bytes=99)
    site.tick(200)
    assert len(site.launched) == 1 and not site.held
    assert "needs 99B of memory" in str(site.reason(job)) and "its mem" in str(site.reason(job))
    site.memory_bytes = 99
    pools.resume(site.cluster, site.cluster.pools["hpc"])
    site.tick(5)
    assert site.job(job).state == "running"


def test_a_task_that_outlasts_its_jobs_earlier_ones_brings_machines(site):
    site.join(cpus=1)
    job = site.submit(4, rerun=False)
    end_all(site, wall_s=0.001)
    [slot] = site.slots(job)
    attempts.started(site.cluster, slot, *slot.batches, 1, site.now.wall)
    site.pool(cpus=1)
    site.tick(15)
    assert site.job(job).tasks.running > 1


def test_machines_with_old_settings_are_replaced(site):
    site.pool(cpus=1, min_machines=1, max_machines=1)
    site.tick(5)
    site.pool(cpus=2, min_machines=1, max_machines=1)
    job = site.submit(cpus=2)
    site.tick(10)
    assert site.job(job).state == "running"


def test_a_connected_machine_keeps_its_task_whatever_the_listing_says_until_its_lifetime_ends(site):
    site.pool(lifetime_s=100)
    job = site.submit(rerun=False)
    site.tick(5)
    site.held.clear()
    site.tick(60)
    assert site.job(job).state == "running"
    site.tick(40)
    assert site.failure(job).detail == "hpc-1 reached the end of its lifetime"


@pytest.mark.parametrize("seed", seeds(1, 2))
def test_once_faults_stop_every_job_finishes_and_every_surplus_machine_is_released(site, seed):
    dice = random.Random(seed)
    (
        site.pool(max_machines=3, join_timeout_s=15, lifetime_s=200),
        site.pool("big", cpus=4, max_machines=2, priority=-1),
    )
    for _ in range(120):
        name = dice.choice(["hpc", "big"])
        match dice.randrange(14):
            case 0 | 1:
                site.submit(dice.choice([1, 7]), cpus=dice.choice([1, 2, 4]), time_s=dice.choice([None, 100]))
            case 2 | 3 | 4:
                end_all(site)
            case 5:
                dice.choice([site.refusing, site.blind, site.queueing]).symmetric_difference_update({name})
            case 6:
                site.loses_replies, site.boots_nothing = dice.random() < 0.5, dice.random() < 0.3
            case 7 if site.held:
                key = dice.choice(list(site.held))
                site.held[key] = site.held[key][0], Phase.ENDED
            case 8 if site.held:
                del site.held[key := dice.choice(list(site.held))]
                for node in site.cluster.nodes.values():
                    if node.record.grant.machine == key:
                        site.silence(node.record.name)
            case 9:
                site.restart()
            case 10:
                site.held[site.cluster.last_machine + 1_000] = name, Phase.QUEUED
            case 11:
                spec = site.cluster.pools[name].record.spec
                pools.put(site.cluster, replace(spec, min_machines=dice.randint(0, 1)), in_file=True)
        site.tick(dice.choice([1, 1, 5]))
        assert all(
            len(pool.machines) <= pool.record.spec.max_machines for pool in site.cluster.pools.values()
        )
    site.refusing, site.blind, site.queueing = set(), set(), set()
    site.loses_replies = site.boots_nothing = False
    for _ in range(1_000):
        end_all(site)
        site.tick()
        if not site.cluster.jobs:
            break
    site.tick(60)
    assert not site.cluster.jobs
    assert len(site.held) <= sum(pool.record.spec.min_machines for pool in site.cluster.pools.values())


def test_no_machine_is_started_that_a_limit_would_keep_an_exclusive_task_from(site):
    site.pool(cpus=4)
    site.set_user("ada", limits=Limits(max_cpus=6))
    job = site.submit(3, constraints=Constraints(exclusive=True))
    site.tick(10)
    assert site.running() == [job] and site.launched == ["hpc"]

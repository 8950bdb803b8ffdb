"""What clouds boot, for whom, and when it goes again, on a fake clock."""

from datetime import UTC, datetime

import pytest

from rota import RefusedError
from rota.core.autoscaler import condor_demand, machines
from rota.core.autoscaler.cloud import bans, budgets
from rota.core.jobs import cancellation, lifecycle
from rota.core.state.clock import Now
from rota.core.state.tuning import Tuning
from rota.model.cluster.clouds import Blame, CloudOptions
from rota.model.cluster.demand import Load, Need
from rota.model.cluster.pools import Stage
from rota.model.cluster.users import Limits
from rota.model.jobs.job import Constraints, JobPolicy

from support.fake_clouds import TYPES, FakeClouds

SMALL = {"small": TYPES["small"]}
DAY_S = 86_400


@pytest.fixture
def clouds(tmp_path):
    return FakeClouds(tmp_path)


def booted(clouds):
    return [(each.pool, each.shape.type.name, each.shape.image) for each in clouds.instances.values()]


def reruns(clouds):
    return sum(clouds.attempts.values()) - len(clouds.attempts)


def test_the_cheapest_type_that_fits_is_booted_on_the_cheapest_cloud_and_filled(clouds):
    clouds.cloud("east")
    clouds.cloud("west", instance_types={"mid": {"cpus": 4, "mem": "8G", "price": 2}})
    clouds.job_of("ada"), clouds.job_of("bob", 2, cpus=2), clouds.job_of("cy", memory_bytes=8 << 30)
    clouds.run_until(clouds.is_done)
    assert sorted(booted(clouds)) == [
        ("east", "large", "stock"),
        ("east", "small", "stock"),
        ("west", "mid", "stock"),
    ]


@pytest.mark.parametrize(("shared", "count"), [(False, 3), (True, 2)])
def test_a_machine_belongs_to_its_image_and_unless_the_pool_is_shared_to_its_user(clouds, shared, count):
    clouds.cloud(instance_types={"large": TYPES["large"]}, shared=shared)
    jobs = (
        clouds.job_of("ada"),
        clouds.job_of("bob"),
        clouds.job_of("ada", image="own"),
        clouds.job_of("ada", image="stock"),
    )
    clouds.run(60)
    nodes = [clouds.slots(job)[0].record.node for job in jobs]
    assert len(set(nodes)) == len(clouds.instances) == count and nodes[0] == nodes[3] != nodes[2]


def test_every_cloud_options_reaches_the_machine_and_keeps_other_jobs_apart(clouds):
    arm = {"arm": {"cpus": 2, "mem": "4G", "price": 0.1, "arch": "arm64"}}
    clouds.cloud("east")
    clouds.cloud(
        "west",
        instance_types=TYPES | arm,
        image={"x86_64": "stock", "arm64": "armed"},
        networks={"lab": "s-1"},
    )
    cloud_options = {
        "network": "lab",
        "disk_bytes": 5 << 30,
        "max_price": 0.4,
        "instance_types": (("west", "large"),),
    }
    clouds.job_of("ada", cloud_options=cloud_options | {"images": (("east", "e"), ("west", "w"))}, task_s=999)
    clouds.job_of("ada", labels=("arch=aarch64",), task_s=999)
    clouds.job_of("ada", cloud_options={"clouds": ("west",)})
    clouds.run(60)
    assert sorted(f"{each.pool}: {each.shape}" for each in clouds.instances.values()) == [
        "west: arm, armed",
        "west: large, w, lab, 5G of disk, spot up to 0.4",
        "west: small, stock",
    ]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        (
            {"cloud_options": {"instance_types": (("", "huge"),)}},
            "has no instance type huge, only small, large",
        ),
        ({"cloud_options": {"network": "lab"}}, "has no network lab"),
        ({"cloud_options": {"disk_bytes": 11 << 30}}, "would pass its max_disk"),
        ({"image": "strangers"}, "does not allow the image strangers"),
        ({"image": "lab-1", "labels": ("arch=aarch64",)}, "has no instance type for aarch64"),
        ({"cpus": 5}, "the largest, large of pool east, has 4 CPUs"),
    ],
)
def test_a_job_that_no_cloud_can_serve_is_refused_with_the_reason(clouds, asked, said):
    clouds.cloud(max_disk="10G", allowed_images="lab-*")
    with pytest.raises(RefusedError, match=said):
        clouds.job_of("ada", **asked)


def test_one_that_no_cloud_can_serve_any_more_is_held_with_the_reason(clouds):
    clouds.cloud(networks={"lab": "s-1"})
    job = clouds.job_of("ada", cloud_options={"network": "lab"})
    clouds.cloud()
    clouds.run(5)
    assert "because no cloud can serve it: pool east has no network lab" in str(clouds.reason(job))


@pytest.mark.parametrize(
    ("cap", "count"), [({"max_cpus": 9}, 2), ({"max_mem": "50G"}, 3), ({"max_disk": "5G"}, 1)]
)
def test_each_cap_holds_and_is_the_reason(clouds, cap, count):
    clouds.cloud(disk="4G", **cap)
    job = clouds.job_of("ada", 9, task_s=999, cpus=4)
    clouds.run(100)
    assert len(clouds.instances) == count
    assert f"is at its {next(iter(cap))}" in " ".join(each.message for each in clouds.why(job).blockers)


def test_a_users_limit_and_a_jobs_own_hold_machines_back(clouds):
    clouds.cloud()
    clouds.set_user("ada", limits=Limits(max_cpus=3))
    clouds.job_of("ada", 9, task_s=999), clouds.job_of("bob", 9, task_s=999, max_running=2)
    clouds.run(100)
    assert clouds.held() == {"ada": 3, "bob": 2}


@pytest.mark.parametrize("blame", list(Blame))
def test_on_failure_the_next_cloud_is_tried(clouds, blame):
    clouds.cloud("east", priority=1, instance_types=SMALL), clouds.cloud("west")
    clouds.refusing["east"] = blame
    clouds.job_of("ada", 3)
    clouds.run_until(clouds.is_done, 400)
    assert {pool for pool, *_ in booted(clouds)} == {"west"}


def test_short_capacity_is_divided_by_weight_and_spare_goes_to_whoever_can_use_it(clouds):
    clouds.cloud(max_machines=9)
    clouds.set_user("bob", weight=3)
    clouds.job_of("ada", 500), clouds.job_of("bob", 500), clouds.job_of("cy", 1, task_s=9_999)
    clouds.run(1_000)
    assert clouds.held() == {"ada": 2, "bob": 6, "cy": 1} and len(clouds.instances) == 9


def test_rebalancing_drains_busy_machines_and_then_stays_put(clouds):
    clouds.cloud(max_machines=5)
    clouds.job_of("ada", 500, task_s=300)
    clouds.run(60)
    late = clouds.job_of("bob", 500, task_s=300)
    clouds.run(10)
    assert "waiting for a machine to leave" in str(clouds.reason(late))
    clouds.run(3_000)
    assert clouds.held() == {"ada": 3, "bob": 2} and len(clouds.instances) == 7 and reruns(clouds) == 0


def test_those_still_starting_go_first_then_idle_ones_and_busy_ones_last(clouds):
    pool = clouds.cloud(max_machines=4, idle_timeout="1h")
    clouds.job_of("ada", 2, task_s=9_999), clouds.job_of("ada", task_s=10)
    clouds.run(45)
    clouds.boot_s = 600, 600
    clouds.job_of("ada", image="own")
    clouds.run(5)
    order = []
    for user in ("bob", "cy", "dee"):
        before = {key for key, m in pool.machines.items() if m.stage not in (Stage.DRAINING, Stage.STOPPING)}
        clouds.job_of(user)
        clouds.tick()
        order += [key for key in before if pool.machines[key].stage in (Stage.DRAINING, Stage.STOPPING)]
    assert order == [4, 3, 2]


@pytest.mark.parametrize("rerun", [True, False])
def test_hard_rebalancing_requeues_tasks_for_free_unless_they_may_not_run_again(clouds, rerun):
    clouds.cluster.tuning = Tuning(max_reruns=0)
    clouds.cloud(max_machines=2, rebalance="hard")
    first = clouds.job_of("ada", 2, task_s=1_000, rerun=rerun)
    clouds.run(60)
    second = clouds.job_of("bob")
    clouds.run(80)
    assert bool(clouds.job(second).started_at) == rerun
    clouds.run_until(clouds.is_done)
    assert clouds.job(first).state == "succeeded" and reruns(clouds) == rerun


def test_no_machine_is_retired_where_the_waiting_user_could_not_use_its_place(clouds):
    clouds.cloud(max_cpus=4)
    clouds.set_user("cy", budget=0)
    clouds.job_of("ada", 500)
    clouds.run(60)
    clouds.job_of("bob", cpus=4), clouds.job_of("cy")
    clouds.run(1_000)
    assert clouds.held() == {"ada": 4} and len(clouds.instances) == 4


def test_a_draining_machine_is_taken_back_when_its_place_is_no_longer_wanted(clouds):
    clouds.cloud(max_machines=2)
    clouds.job_of("ada", 9, task_s=500)
    clouds.run(60)
    job = clouds.job_of("bob")
    clouds.run(10)
    cancellation.cancel(clouds.cluster, clouds.live(job), "no")
    clouds.run_until(clouds.is_done)
    assert len(clouds.instances) == 2


def test_urgent_work_passes_a_fair_share_and_a_priority_its_owners_other_work(clouds):
    clouds.cloud(max_machines=4)
    clouds.job_of("ada", 500), clouds.job_of("bob", 500)
    clouds.run(60)
    clouds.job_of("ada", 500, image="own", priority=1)
    clouds.run(400)
    assert (
        sorted((i.user, i.shape.image) for i in clouds.live_instances())
        == [("ada", "own")] * 2 + [("bob", "stock")] * 2
    )
    clouds.job_of("cy", 500, urgent=True)
    clouds.run(2_000)
    assert clouds.held() == {"cy": 4} and len(clouds.instances) == 10


def test_with_more_users_than_machines_one_who_is_overdue_gets_a_turn(clouds):
    clouds.cluster.tuning = Tuning(overdue_after_s=1_000)
    clouds.cloud(max_machines=1)
    clouds.job_of("ada", 500)
    clouds.run(60)
    job = clouds.job_of("bob")
    clouds.run(900)
    assert not clouds.job(job).started_at
    clouds.run(400)
    assert clouds.job(job).started_at


def test_a_machine_stays_for_its_jobs_keep_alive_but_gives_way_to_work(clouds):
    clouds.cloud(max_machines=2)
    (
        clouds.job_of("ada", cloud_options={"keep_alive_s": 3_000}),
        clouds.job_of("bob", cloud_options={"keep_alive_s": 0}),
    )
    clouds.run(160)
    clouds.restart()
    clouds.run(2_000)
    assert clouds.held() == {"ada": 1}
    clouds.job_of("bob", 2, task_s=999)
    clouds.run(100)
    assert clouds.held() == {"bob": 2}


def test_a_machine_that_no_job_waits_for_any_more_is_not_left_to_boot(clouds):
    clouds.cloud(idle_timeout="1h")
    clouds.boot_s = 600, 600
    job = clouds.job_of("ada")
    clouds.run(10)
    cancellation.cancel(clouds.cluster, clouds.live(job), "no")
    clouds.run_until(clouds.is_done, 120)


def test_machines_are_retired_ahead_of_their_lifetime(clouds):
    clouds.cloud(max_machines=1, lifetime="20m")
    job = clouds.job_of("ada", 30)
    clouds.run_until(clouds.is_done)
    assert clouds.job(job).state == "succeeded" and reruns(clouds) == 0 and len(clouds.instances) > 2


def test_a_cloud_without_spot_machines_serves_a_price_only_with_a_type_that_costs_no_more(clouds):
    clouds.cloud(kind="openstack", instance_types={"one": {"cpus": 1, "mem": "4G", "price": 0.2}})
    with pytest.raises(RefusedError, match="has no spot machines"):
        clouds.job_of("ada", cloud_options={"max_price": 0.1})
    enough = clouds.job_of("ada", cloud_options={"max_price": 0.3})
    clouds.run_until(lambda: clouds.job(enough).state == "succeeded")
    assert [each.shape.price for each in clouds.instances.values()] == [0.2]


def test_a_reclaimed_spot_machines_tasks_run_again_without_spending_retries(clouds):
    clouds.cloud()
    job = clouds.job_of("ada", task_s=500, cloud_options={"max_price": 0.3})
    for _ in range(6):
        clouds.run_until(lambda: clouds.running() and clouds.live_instances())
        clouds.run(40)
        clouds.reclaim(*clouds.live_instances())
        clouds.run(10)
    clouds.run_until(clouds.is_done)
    assert (
        clouds.job(job).state == "succeeded"
        and reruns(clouds) == 6
        and not clouds.cluster.pools["east"].record.bans
    )


def test_an_image_that_keeps_failing_is_banned_there_while_others_go_on_and_its_job_is_held(clouds):
    pool = clouds.cloud(join_timeout="1m")
    clouds.dead_images.add("own")
    bad = clouds.job_of("ada", 4, image="own")
    clouds.run(600)
    assert len(clouds.instances) == 4 + 1 + 1
    assert "held" in str(clouds.reason(bad)) and "failed 3 times: east-6 did not join within 1m" in str(
        clouds.reason(bad)
    )
    good = clouds.job_of("ada")
    clouds.restart()
    clouds.run(60)
    assert clouds.job(good).state == "running"
    clouds.dead_images.clear()
    bans.lift(clouds.cluster, pool := clouds.cluster.pools["east"], list(pool.record.bans))
    lifecycle.release(clouds.cluster, clouds.live(bad))
    clouds.run_until(clouds.is_done, 400)


def test_a_ban_of_the_pools_own_image_ends_by_itself(clouds):
    clouds.cloud(ban_time="10m")
    clouds.refusing["east", "stock"] = Blame.IMAGE
    job = clouds.job_of("ada", 3)
    clouds.run(500)
    assert clouds.refused == 3 and "has banned the image stock" in str(clouds.reason(job))
    clouds.refusing.clear()
    clouds.run_until(clouds.is_done, 600)


def test_a_job_that_never_starts_on_the_machines_booted_for_it_is_held(clouds):
    clouds.cloud()
    job = clouds.job_of("ada")
    clouds.live(job).refused_by = {f"east-{number}": "has no room for its files" for number in range(99)}
    clouds.run(2_000)
    assert "it started on none: east-" in str(clouds.reason(job)) and "no room for its files" in str(
        clouds.reason(job)
    )
    assert len(clouds.instances) == 3 and not clouds.live_instances()


@pytest.mark.parametrize("scope", ["budget", "user_budget", "user"])
def test_a_budget_is_a_hard_limit_survives_a_restart_and_is_new_each_month(clouds, scope):
    clouds.cloud(**({scope: 5} if scope != "user" else {}))
    clouds.set_user("ada", budget=5 if scope == "user" else None)
    job = clouds.job_of("ada", 4, task_s=99_999)
    clouds.run(10_000)
    clouds.restart()
    clouds.run(2_000)
    assert 4.4 < clouds.spent() <= sum(budgets.spent(clouds.cluster, clouds.now.wall).values()) <= 5
    assert "budget of 5.00 for this month" in str(clouds.reason(job)) and not clouds.live_instances()
    other = clouds.job_of("bob")
    clouds.run(60)
    assert (clouds.job(other).state == "running") == (scope != "budget")
    clouds.now = Now(datetime(2001, 10, 1, tzinfo=UTC).timestamp(), clouds.now.monotonic)
    clouds.run(100)
    assert clouds.job(job).tasks.running == 4


def test_no_machine_is_booted_for_a_task_that_the_budget_could_not_finish(clouds):
    clouds.cloud(budget=5)
    job = clouds.job_of("ada", time_s=DAY_S)
    clouds.run(60)
    assert not clouds.instances and "5.00 is left, and a machine needs 24.40" in str(clouds.reason(job))


def test_a_budget_cannot_be_kept_without_prices(clouds):
    clouds.cloud(instance_types={"small": {"cpus": 1, "mem": "4G"}})
    clouds.set_user("ada", budget=5)
    job = clouds.job_of("ada")
    clouds.run(60)
    assert not clouds.instances and "has no prices" in str(clouds.reason(job))


def test_a_shared_machine_is_charged_to_whoever_uses_it_and_not_lent_to_one_who_cannot_pay(clouds):
    clouds.cloud(shared=True, max_machines=1, idle_timeout="10m")
    clouds.set_user("cy", budget=0)
    clouds.job_of("ada", task_s=300), clouds.job_of("bob", task_s=3_600)
    broke = clouds.job_of("cy")
    clouds.run(5_000)
    spent = budgets.spent(clouds.cluster, clouds.now.wall)
    assert spent["east", "ada"] < 0.1 and spent["east", "bob"] > 1 and not clouds.job(broke).started_at
    assert sum(spent.values()) == pytest.approx(clouds.spent(), abs=0.02)


def test_time_that_the_server_was_away_is_not_charged_for_machines_that_switched_themselves_off(clouds):
    clouds.cloud()
    clouds.job_of("ada", task_s=200)
    clouds.run(60)
    clouds.kill_server(DAY_S)
    clouds.tick_s = 60
    clouds.run_until(clouds.is_done, 2 * DAY_S)
    assert clouds.spent() <= sum(budgets.spent(clouds.cluster, clouds.now.wall).values()) < 0.6


def test_a_restart_adopts_running_machines_and_boots_no_others(clouds):
    clouds.cloud(idle_timeout="1s")
    job = clouds.job_of("ada", 9, task_s=200, max_running=3)
    for _ in range(8):
        clouds.run(25)
        clouds.kill_server(10)
    clouds.run_until(clouds.is_done)
    assert clouds.job(job).state == "succeeded" and len(clouds.instances) == 3 and reruns(clouds) == 0


@pytest.mark.parametrize("losing", [0, 0.9])
def test_a_late_listing_frees_no_place_and_a_lost_launch_is_asked_for_again(clouds, losing):
    clouds.cloud(max_machines=1)
    clouds.lag_s, clouds.boot_s, clouds.losing = (400, 400), (450, 450), losing
    clouds.job_of("ada")
    clouds.run_until(clouds.is_done, 900)
    assert list(clouds.instances) == [1]


def test_one_users_generous_time_limits_end_nobodys_running_tasks(clouds):
    clouds.cloud(instance_types=SMALL, budget=100, max_machines=200)
    running = clouds.job_of("bob", 4, task_s=7_200, rerun=False)
    clouds.run(60)
    later = clouds.job_of("ada", 40, task_s=1_800, time_s=DAY_S)
    clouds.run(60)
    assert "is kept for the --time of others" in str(clouds.reason(later)) + str(clouds.why(later))
    clouds.run(7_300)
    assert clouds.job(running).state == "succeeded"


def test_min_machines_give_way_to_a_job_that_needs_their_place(clouds):
    clouds.cloud(min_machines=2, max_cpus=4)
    clouds.run(200)
    job = clouds.job_of("bob", cpus=4)
    clouds.run(300)
    assert clouds.job(job).state == "succeeded" and len(clouds.instances) == 3


def test_a_type_that_does_not_boot_holds_its_job_and_bans_nobodys_image(clouds):
    clouds.cloud(join_timeout="1m")
    clouds.dead_images.add("stock")
    odd = clouds.job_of("ada", cloud_options={"instance_types": (("", "large"),)})
    clouds.run(600)
    clouds.dead_images.clear()
    plain = clouds.job_of("bob")
    clouds.run(60)
    assert clouds.job(plain).state == "running" and "did not join within 1m" in clouds.job(odd).held_because


def test_a_task_that_brings_its_machine_down_bans_nothing(clouds):
    pool = clouds.cloud()
    job = clouds.job_of("ada")
    while job in clouds.cluster.jobs:
        clouds.tick()
        for each in clouds.live_instances() if clouds.running() else ():
            each.ended_at = clouds.now.wall
    assert clouds.job(job).state == "failed" and not pool.record.bans


@pytest.mark.parametrize("change", [{"image": "patched"}, {"instance_types": {"large": TYPES["large"]}}])
def test_machines_of_an_image_or_type_that_is_no_longer_offered_finish_and_go(clouds, change):
    clouds.cloud(idle_timeout="1h")
    first = clouds.job_of("ada", rerun=False)
    clouds.run(60)
    clouds.cloud(idle_timeout="1h", **change)
    second = clouds.job_of("ada")
    clouds.run(300)
    assert clouds.job(first).state == clouds.job(second).state == "succeeded"
    assert clouds.live_instances() == [clouds.instances[2]]


def test_a_new_price_applies_to_running_machines_and_ends_no_task(clouds):
    clouds.cloud(instance_types={"small": {"cpus": 1, "mem": "4G"}})
    job = clouds.job_of("ada", task_s=3_600, rerun=False)
    clouds.run(60)
    clouds.cloud(instance_types=SMALL, budget=1_000)
    clouds.run_until(clouds.is_done)
    assert (
        clouds.job(job).state == "succeeded"
        and 1 < sum(budgets.spent(clouds.cluster, clouds.now.wall).values()) < 1.1
    )


@pytest.mark.parametrize("time_s", [40_000, None])
def test_the_machine_that_will_be_free_soonest_is_drained_and_a_wrong_choice_is_made_again(clouds, time_s):
    clouds.cloud(max_machines=4)
    clouds.job_of("ada", 500, task_s=300, max_running=3)
    clouds.run(400)
    clouds.job_of("ada", task_s=36_000, time_s=time_s)
    clouds.run(100)
    job = clouds.job_of("bob")
    clouds.run_until(lambda: clouds.job(job).started_at, 400 if time_s else 1_500)


def test_a_keep_alive_has_a_limit_and_counts_only_once_its_job_has_run(clouds):
    clouds.cloud(max_keep_alive="10m")
    cancelled = clouds.job_of("bob", cloud_options={"keep_alive_s": DAY_S})
    clouds.job_of("ada", cloud_options={"keep_alive_s": DAY_S})
    clouds.run(10)
    cancellation.cancel(clouds.cluster, clouds.live(cancelled), "no")
    clouds.run(300)
    assert clouds.held() == {"ada": 1}
    clouds.run_until(clouds.is_done, 600)


def test_work_without_gpus_keeps_no_gpu_machine_alive(clouds):
    clouds.cloud(instance_types=TYPES | {"gpu": {"cpus": 8, "mem": "64G", "gpus": 1, "price": 30}})
    clouds.job_of("ada", gpus=1), clouds.job_of("ada")
    clouds.run(10)
    assert sorted(kind for _, kind, _ in booted(clouds)) == ["gpu", "small"]


class TestWithHTCondorsQueue:
    @pytest.fixture
    def pool(self, clouds):
        return clouds.cloud(demand="htcondor", collector="cm", max_machines=4, instance_types=SMALL)

    def look(self, clouds, pool, needs, seconds=5, busy=()):
        """Every machine that has booted is in HTCondor."""
        for _ in range(seconds // 5):
            up = [
                key
                for key, each in clouds.instances.items()
                if each.joins_at <= clouds.now.wall < each.ended_at
            ]
            loads = {key: Load(1, 1, used=True) if key in busy else Load() for key in up}
            condor_demand.observe(clouds.cluster, pool.record.spec.demand, needs, loads, clouds.now)
            clouds.tick()

    def test_its_jobs_are_the_demand_and_rotas_own_are_not(self, clouds, pool):
        clouds.job_of("cy")
        self.look(clouds, pool, [Need("ada", JobPolicy(), 9), Need("bob", JobPolicy(), 9)], 60)
        assert clouds.held() == {"ada": 2, "bob": 2}
        self.look(clouds, pool, [], 200, busy=[1])
        assert [each.user for each in clouds.live_instances()] == [clouds.instances[1].user]

    def test_nothing_is_scaled_down_while_the_queue_cannot_be_read_nor_after_a_restart(self, clouds, pool):
        self.look(clouds, pool, [Need("ada", JobPolicy(), 2)], 20)
        condor_demand.fail(clouds.cluster, pool.record.spec.demand, "no schedd")
        clouds.run(2_000)
        clouds.restart()
        clouds.run(2_000)
        assert clouds.held() == {"ada": 2}

    def test_a_machine_is_not_drained_while_its_job_has_left_the_queue_and_is_not_yet_shown_on_it(
        self, clouds
    ):
        pool = clouds.cloud(demand="htcondor", collector="cm", instance_types=SMALL, idle_timeout="2s")
        self.look(clouds, pool, [Need("ada", JobPolicy(), 1)], 45)
        self.look(clouds, pool, [], 10)
        self.look(clouds, pool, [], busy=[1])
        assert pool.machines[1].stage is Stage.UP
        self.look(clouds, pool, [], 20)
        assert pool.machines[1].stage is Stage.DRAINING

    def test_a_busy_machine_that_the_collector_forgets_for_a_while_stays(self, clouds, pool):
        self.look(clouds, pool, [Need("ada", JobPolicy(), 1)], 45)
        self.look(clouds, pool, [], busy=[1])
        condor_demand.observe(clouds.cluster, pool.record.spec.demand, [], {}, clouds.now)
        clouds.run(400)
        assert pool.machines[1].stage is Stage.UP and machines.is_busy(clouds.cluster, pool.machines[1])

    def test_jobs_that_cannot_be_served_or_never_start_are_to_be_held(self, clouds, pool):
        odd = Need(
            "bob", JobPolicy(constraints=Constraints(cloud_options=CloudOptions(network="moon"))), 1, ("2.0",)
        )
        needs = [
            Need("ada", JobPolicy(), 1, ("1.0",)),
            odd,
            Need("cy", JobPolicy(), 1, ("3.0",), "VMMem is unreadable"),
        ]
        self.look(clouds, pool, needs, 1_000)
        held = {need.jobs: why for need, why in clouds.cluster.to_hold[pool.record.spec.demand]}
        assert (
            "started on none" in held["1.0",]
            and "no network moon" in held["2.0",]
            and "VMMem" in held["3.0",]
        )
        assert len(clouds.instances) == 3 and not clouds.live_instances()

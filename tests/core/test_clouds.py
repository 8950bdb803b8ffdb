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

from support.fake_clouds import TYPES, Sky

SMALL = {"small": TYPES["small"]}
DAY_S = 86_400


@pytest.fixture
def sky(tmp_path):
    return Sky(tmp_path)


def booted(sky):
    return [(each.pool, each.shape.type.name, each.shape.image) for each in sky.instances.values()]


def reruns(sky):
    return sum(sky.attempts.values()) - len(sky.attempts)


def test_the_cheapest_type_that_fits_is_booted_on_the_cheapest_cloud_and_filled(sky):
    sky.cloud("east")
    sky.cloud("west", instance_types={"mid": {"cpus": 4, "mem": "8G", "price": 2}})
    sky.job_of("ada"), sky.job_of("bob", 2, cpus=2), sky.job_of("cy", memory_bytes=8 << 30)
    sky.run_until(sky.is_done)
    assert sorted(booted(sky)) == [
        ("east", "large", "stock"),
        ("east", "small", "stock"),
        ("west", "mid", "stock"),
    ]


@pytest.mark.parametrize(("shared", "count"), [(False, 3), (True, 2)])
def test_a_machine_belongs_to_its_image_and_unless_the_pool_is_shared_to_its_user(sky, shared, count):
    sky.cloud(instance_types={"large": TYPES["large"]}, shared=shared)
    jobs = (
        sky.job_of("ada"),
        sky.job_of("bob"),
        sky.job_of("ada", image="own"),
        sky.job_of("ada", image="stock"),
    )
    sky.run(60)
    nodes = [sky.slots(job)[0].record.node for job in jobs]
    assert len(set(nodes)) == len(sky.instances) == count and nodes[0] == nodes[3] != nodes[2]


def test_every_cloud_options_reaches_the_machine_and_keeps_other_jobs_apart(sky):
    arm = {"arm": {"cpus": 2, "mem": "4G", "price": 0.1, "arch": "arm64"}}
    sky.cloud("east")
    sky.cloud(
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
    sky.job_of("ada", cloud_options=cloud_options | {"images": (("east", "e"), ("west", "w"))}, task_s=999)
    sky.job_of("ada", labels=("arch=aarch64",), task_s=999)
    sky.job_of("ada", cloud_options={"clouds": ("west",)})
    sky.run(60)
    assert sorted(f"{each.pool}: {each.shape}" for each in sky.instances.values()) == [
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
def test_a_job_that_no_cloud_can_serve_is_refused_with_the_reason(sky, asked, said):
    sky.cloud(max_disk="10G", allowed_images="lab-*")
    with pytest.raises(RefusedError, match=said):
        sky.job_of("ada", **asked)


def test_one_that_no_cloud_can_serve_any_more_is_held_with_the_reason(sky):
    sky.cloud(networks={"lab": "s-1"})
    job = sky.job_of("ada", cloud_options={"network": "lab"})
    sky.cloud()
    sky.run(5)
    assert "because no cloud can serve it: pool east has no network lab" in str(sky.reason(job))


@pytest.mark.parametrize(
    ("cap", "count"), [({"max_cpus": 9}, 2), ({"max_mem": "50G"}, 3), ({"max_disk": "5G"}, 1)]
)
def test_each_cap_holds_and_is_the_reason(sky, cap, count):
    sky.cloud(disk="4G", **cap)
    job = sky.job_of("ada", 9, task_s=999, cpus=4)
    sky.run(100)
    assert len(sky.instances) == count
    assert f"is at its {next(iter(cap))}" in " ".join(each.message for each in sky.why(job).blockers)


def test_a_users_limit_and_a_jobs_own_hold_machines_back(sky):
    sky.cloud()
    sky.set_user("ada", limits=Limits(max_cpus=3))
    sky.job_of("ada", 9, task_s=999), sky.job_of("bob", 9, task_s=999, max_running=2)
    sky.run(100)
    assert sky.held() == {"ada": 3, "bob": 2}


@pytest.mark.parametrize("blame", list(Blame))
def test_on_failure_the_next_cloud_is_tried(sky, blame):
    sky.cloud("east", priority=1, instance_types=SMALL), sky.cloud("west")
    sky.refusing["east"] = blame
    sky.job_of("ada", 3)
    sky.run_until(sky.is_done, 400)
    assert {pool for pool, *_ in booted(sky)} == {"west"}


def test_short_capacity_is_divided_by_weight_and_spare_goes_to_whoever_can_use_it(sky):
    sky.cloud(max_machines=9)
    sky.set_user("bob", weight=3)
    sky.job_of("ada", 500), sky.job_of("bob", 500), sky.job_of("cy", 1, task_s=9_999)
    sky.run(1_000)
    assert sky.held() == {"ada": 2, "bob": 6, "cy": 1} and len(sky.instances) == 9


def test_rebalancing_drains_busy_machines_and_then_stays_put(sky):
    sky.cloud(max_machines=5)
    sky.job_of("ada", 500, task_s=300)
    sky.run(60)
    late = sky.job_of("bob", 500, task_s=300)
    sky.run(10)
    assert "waiting for a machine to leave" in str(sky.reason(late))
    sky.run(3_000)
    assert sky.held() == {"ada": 3, "bob": 2} and len(sky.instances) == 7 and reruns(sky) == 0


def test_those_still_starting_go_first_then_idle_ones_and_busy_ones_last(sky):
    pool = sky.cloud(max_machines=4, idle_timeout="1h")
    sky.job_of("ada", 2, task_s=9_999), sky.job_of("ada", task_s=10)
    sky.run(45)
    sky.boot_s = 600, 600
    sky.job_of("ada", image="own")
    sky.run(5)
    order = []
    for user in ("bob", "cy", "dee"):
        before = {key for key, m in pool.machines.items() if m.stage not in (Stage.DRAINING, Stage.STOPPING)}
        sky.job_of(user)
        sky.tick()
        order += [key for key in before if pool.machines[key].stage in (Stage.DRAINING, Stage.STOPPING)]
    assert order == [4, 3, 2]


@pytest.mark.parametrize("rerun", [True, False])
def test_hard_rebalancing_requeues_tasks_for_free_unless_they_may_not_run_again(sky, rerun):
    sky.cluster.tuning = Tuning(max_reruns=0)
    sky.cloud(max_machines=2, rebalance="hard")
    first = sky.job_of("ada", 2, task_s=1_000, rerun=rerun)
    sky.run(60)
    second = sky.job_of("bob")
    sky.run(80)
    assert bool(sky.job(second).started_at) == rerun
    sky.run_until(sky.is_done)
    assert sky.job(first).state == "succeeded" and reruns(sky) == rerun


def test_no_machine_is_retired_where_the_waiting_user_could_not_use_the_room(sky):
    sky.cloud(max_cpus=4)
    sky.set_user("cy", budget=0)
    sky.job_of("ada", 500)
    sky.run(60)
    sky.job_of("bob", cpus=4), sky.job_of("cy")
    sky.run(1_000)
    assert sky.held() == {"ada": 4} and len(sky.instances) == 4


def test_a_draining_machine_is_taken_back_when_its_room_is_no_longer_wanted(sky):
    sky.cloud(max_machines=2)
    sky.job_of("ada", 9, task_s=500)
    sky.run(60)
    job = sky.job_of("bob")
    sky.run(10)
    cancellation.cancel(sky.cluster, sky.live(job), "no")
    sky.run_until(sky.is_done)
    assert len(sky.instances) == 2


def test_urgent_work_passes_a_fair_share_and_a_priority_its_owners_other_work(sky):
    sky.cloud(max_machines=4)
    sky.job_of("ada", 500), sky.job_of("bob", 500)
    sky.run(60)
    sky.job_of("ada", 500, image="own", priority=1)
    sky.run(400)
    assert (
        sorted((i.user, i.shape.image) for i in sky.live_instances())
        == [("ada", "own")] * 2 + [("bob", "stock")] * 2
    )
    sky.job_of("cy", 500, urgent=True)
    sky.run(2_000)
    assert sky.held() == {"cy": 4} and len(sky.instances) == 10


def test_with_more_users_than_machines_one_who_is_overdue_gets_a_turn(sky):
    sky.cluster.tuning = Tuning(overdue_after_s=1_000)
    sky.cloud(max_machines=1)
    sky.job_of("ada", 500)
    sky.run(60)
    job = sky.job_of("bob")
    sky.run(900)
    assert not sky.job(job).started_at
    sky.run(400)
    assert sky.job(job).started_at


def test_a_machine_stays_for_its_jobs_keep_alive_but_gives_way_to_work(sky):
    sky.cloud(max_machines=2)
    (
        sky.job_of("ada", cloud_options={"keep_alive_s": 3_000}),
        sky.job_of("bob", cloud_options={"keep_alive_s": 0}),
    )
    sky.run(160)
    sky.restart()
    sky.run(2_000)
    assert sky.held() == {"ada": 1}
    sky.job_of("bob", 2, task_s=999)
    sky.run(100)
    assert sky.held() == {"bob": 2}


def test_a_machine_that_no_job_waits_for_any_more_is_not_left_to_boot(sky):
    sky.cloud(idle_timeout="1h")
    sky.boot_s = 600, 600
    job = sky.job_of("ada")
    sky.run(10)
    cancellation.cancel(sky.cluster, sky.live(job), "no")
    sky.run_until(sky.is_done, 120)


def test_machines_are_retired_ahead_of_their_lifetime(sky):
    sky.cloud(max_machines=1, lifetime="20m")
    job = sky.job_of("ada", 30)
    sky.run_until(sky.is_done)
    assert sky.job(job).state == "succeeded" and reruns(sky) == 0 and len(sky.instances) > 2


def test_a_reclaimed_spot_machines_tasks_run_again_without_spending_retries(sky):
    sky.cloud()
    job = sky.job_of("ada", task_s=500, cloud_options={"max_price": 0.3})
    for _ in range(6):
        sky.run_until(lambda: sky.running() and sky.live_instances())
        sky.run(40)
        sky.reclaim(*sky.live_instances())
        sky.run(10)
    sky.run_until(sky.is_done)
    assert (
        sky.job(job).state == "succeeded" and reruns(sky) == 6 and not sky.cluster.pools["east"].record.bans
    )


def test_an_image_that_keeps_failing_is_banned_there_while_others_go_on_and_its_job_is_held(sky):
    pool = sky.cloud(join_timeout="1m")
    sky.dead_images.add("own")
    bad = sky.job_of("ada", 4, image="own")
    sky.run(600)
    assert len(sky.instances) == 4 + 1 + 1
    assert "held" in str(sky.reason(bad)) and "failed 3 times: east-6 did not join within 1m" in str(
        sky.reason(bad)
    )
    good = sky.job_of("ada")
    sky.restart()
    sky.run(60)
    assert sky.job(good).state == "running"
    sky.dead_images.clear()
    bans.lift(sky.cluster, pool := sky.cluster.pools["east"], list(pool.record.bans))
    lifecycle.release(sky.cluster, sky.live(bad))
    sky.run_until(sky.is_done, 400)


def test_a_ban_of_the_pools_own_image_ends_by_itself(sky):
    sky.cloud(ban_time="10m")
    sky.refusing["east", "stock"] = Blame.IMAGE
    job = sky.job_of("ada", 3)
    sky.run(500)
    assert sky.refused == 3 and "has banned the image stock" in str(sky.reason(job))
    sky.refusing.clear()
    sky.run_until(sky.is_done, 600)


def test_a_job_that_never_starts_on_the_machines_booted_for_it_is_held(sky):
    sky.cloud()
    job = sky.job_of("ada")
    sky.live(job).refused_by = {f"east-{number}": "has no room for its files" for number in range(99)}
    sky.run(2_000)
    assert "it started on none: east-" in str(sky.reason(job)) and "no room for its files" in str(
        sky.reason(job)
    )
    assert len(sky.instances) == 3 and not sky.live_instances()


@pytest.mark.parametrize("scope", ["budget", "user_budget", "user"])
def test_a_budget_is_a_hard_limit_survives_a_restart_and_is_new_each_month(sky, scope):
    sky.cloud(**({scope: 5} if scope != "user" else {}))
    sky.set_user("ada", budget=5 if scope == "user" else None)
    job = sky.job_of("ada", 4, task_s=99_999)
    sky.run(10_000)
    sky.restart()
    sky.run(2_000)
    assert 4.4 < sky.spent() <= sum(budgets.spent(sky.cluster, sky.now.wall).values()) <= 5
    assert "budget of 5.00 for this month" in str(sky.reason(job)) and not sky.live_instances()
    other = sky.job_of("bob")
    sky.run(60)
    assert (sky.job(other).state == "running") == (scope != "budget")
    sky.now = Now(datetime(2001, 10, 1, tzinfo=UTC).timestamp(), sky.now.monotonic)
    sky.run(100)
    assert sky.job(job).tasks.running == 4


def test_no_machine_is_booted_for_a_task_that_the_budget_could_not_finish(sky):
    sky.cloud(budget=5)
    job = sky.job_of("ada", time_s=DAY_S)
    sky.run(60)
    assert not sky.instances and "5.00 is left, and a machine needs 24.40" in str(sky.reason(job))


def test_a_budget_cannot_be_kept_without_prices(sky):
    sky.cloud(instance_types={"small": {"cpus": 1, "mem": "4G"}})
    sky.set_user("ada", budget=5)
    job = sky.job_of("ada")
    sky.run(60)
    assert not sky.instances and "has no prices" in str(sky.reason(job))


def test_a_shared_machine_is_charged_to_whoever_uses_it_and_not_lent_to_one_who_cannot_pay(sky):
    sky.cloud(shared=True, max_machines=1, idle_timeout="10m")
    sky.set_user("cy", budget=0)
    sky.job_of("ada", task_s=300), sky.job_of("bob", task_s=3_600)
    broke = sky.job_of("cy")
    sky.run(5_000)
    spent = budgets.spent(sky.cluster, sky.now.wall)
    assert spent["east", "ada"] < 0.1 and spent["east", "bob"] > 1 and not sky.job(broke).started_at
    assert sum(spent.values()) == pytest.approx(sky.spent(), abs=0.02)


def test_time_that_the_server_was_away_is_not_charged_for_machines_that_switched_themselves_off(sky):
    sky.cloud()
    sky.job_of("ada", task_s=200)
    sky.run(60)
    sky.kill_server(DAY_S)
    sky.tick_s = 60
    sky.run_until(sky.is_done, 2 * DAY_S)
    assert sky.spent() <= sum(budgets.spent(sky.cluster, sky.now.wall).values()) < 0.6


def test_a_restart_adopts_running_machines_and_boots_no_others(sky):
    sky.cloud(idle_timeout="1s")
    job = sky.job_of("ada", 9, task_s=200, max_running=3)
    for _ in range(8):
        sky.run(25)
        sky.kill_server(10)
    sky.run_until(sky.is_done)
    assert sky.job(job).state == "succeeded" and len(sky.instances) == 3 and reruns(sky) == 0


@pytest.mark.parametrize("losing", [0, 0.9])
def test_a_late_listing_frees_no_room_and_a_lost_launch_is_asked_for_again(sky, losing):
    sky.cloud(max_machines=1)
    sky.lag_s, sky.boot_s, sky.losing = (400, 400), (450, 450), losing
    sky.job_of("ada")
    sky.run_until(sky.is_done, 900)
    assert list(sky.instances) == [1]


def test_one_users_generous_time_limits_end_nobodys_running_tasks(sky):
    sky.cloud(instance_types=SMALL, budget=100, max_machines=200)
    running = sky.job_of("bob", 4, task_s=7_200, rerun=False)
    sky.run(60)
    later = sky.job_of("ada", 40, task_s=1_800, time_s=DAY_S)
    sky.run(60)
    assert "is kept for the --time of others" in str(sky.reason(later)) + str(sky.why(later))
    sky.run(7_300)
    assert sky.job(running).state == "succeeded"


def test_min_machines_give_way_to_a_job_that_needs_their_room(sky):
    sky.cloud(min_machines=2, max_cpus=4)
    sky.run(200)
    job = sky.job_of("bob", cpus=4)
    sky.run(300)
    assert sky.job(job).state == "succeeded" and len(sky.instances) == 3


def test_a_type_that_does_not_boot_holds_its_job_and_bans_nobodys_image(sky):
    sky.cloud(join_timeout="1m")
    sky.dead_images.add("stock")
    odd = sky.job_of("ada", cloud_options={"instance_types": (("", "large"),)})
    sky.run(600)
    sky.dead_images.clear()
    plain = sky.job_of("bob")
    sky.run(60)
    assert sky.job(plain).state == "running" and "did not join within 1m" in sky.job(odd).held_because


def test_a_task_that_brings_its_machine_down_bans_nothing(sky):
    pool = sky.cloud()
    job = sky.job_of("ada")
    while job in sky.cluster.jobs:
        sky.tick()
        for each in sky.live_instances() if sky.running() else ():
            each.ended_at = sky.now.wall
    assert sky.job(job).state == "failed" and not pool.record.bans


@pytest.mark.parametrize("change", [{"image": "patched"}, {"instance_types": {"large": TYPES["large"]}}])
def test_machines_of_an_image_or_type_that_is_no_longer_offered_finish_and_go(sky, change):
    sky.cloud(idle_timeout="1h")
    first = sky.job_of("ada", rerun=False)
    sky.run(60)
    sky.cloud(idle_timeout="1h", **change)
    second = sky.job_of("ada")
    sky.run(300)
    assert sky.job(first).state == sky.job(second).state == "succeeded"
    assert sky.live_instances() == [sky.instances[2]]


def test_a_new_price_applies_to_running_machines_and_ends_no_task(sky):
    sky.cloud(instance_types={"small": {"cpus": 1, "mem": "4G"}})
    job = sky.job_of("ada", task_s=3_600, rerun=False)
    sky.run(60)
    sky.cloud(instance_types=SMALL, budget=1_000)
    sky.run_until(sky.is_done)
    assert (
        sky.job(job).state == "succeeded" and 1 < sum(budgets.spent(sky.cluster, sky.now.wall).values()) < 1.1
    )


@pytest.mark.parametrize("time_s", [40_000, None])
def test_the_machine_that_will_be_free_soonest_is_drained_and_a_wrong_choice_is_made_again(sky, time_s):
    sky.cloud(max_machines=4)
    sky.job_of("ada", 500, task_s=300, max_running=3)
    sky.run(400)
    sky.job_of("ada", task_s=36_000, time_s=time_s)
    sky.run(100)
    job = sky.job_of("bob")
    sky.run_until(lambda: sky.job(job).started_at, 400 if time_s else 1_500)


def test_a_keep_alive_has_a_limit_and_counts_only_once_its_job_has_run(sky):
    sky.cloud(max_keep_alive="10m")
    cancelled = sky.job_of("bob", cloud_options={"keep_alive_s": DAY_S})
    sky.job_of("ada", cloud_options={"keep_alive_s": DAY_S})
    sky.run(10)
    cancellation.cancel(sky.cluster, sky.live(cancelled), "no")
    sky.run(300)
    assert sky.held() == {"ada": 1}
    sky.run_until(sky.is_done, 600)


def test_work_without_gpus_keeps_no_gpu_machine_alive(sky):
    sky.cloud(instance_types=TYPES | {"gpu": {"cpus": 8, "mem": "64G", "gpus": 1, "price": 30}})
    sky.job_of("ada", gpus=1), sky.job_of("ada")
    sky.run(10)
    assert sorted(kind for _, kind, _ in booted(sky)) == ["gpu", "small"]


class TestWithHTCondorsQueue:
    @pytest.fixture
    def pool(self, sky):
        return sky.cloud(demand="htcondor", collector="cm", max_machines=4, instance_types=SMALL)

    def look(self, sky, pool, needs, seconds=5, busy=()):
        """Every machine that has booted is in HTCondor."""
        for _ in range(seconds // 5):
            up = [key for key, each in sky.instances.items() if each.joins_at <= sky.now.wall < each.ended_at]
            loads = {key: Load(1, 1, used=True) if key in busy else Load() for key in up}
            condor_demand.observe(sky.cluster, pool.record.spec.demand, needs, loads, sky.now)
            sky.tick()

    def test_its_jobs_are_the_demand_and_rotas_own_are_not(self, sky, pool):
        sky.job_of("cy")
        self.look(sky, pool, [Need("ada", JobPolicy(), 9), Need("bob", JobPolicy(), 9)], 60)
        assert sky.held() == {"ada": 2, "bob": 2}
        self.look(sky, pool, [], 200, busy=[1])
        assert [each.user for each in sky.live_instances()] == [sky.instances[1].user]

    def test_nothing_is_scaled_down_while_the_queue_cannot_be_read_nor_after_a_restart(self, sky, pool):
        self.look(sky, pool, [Need("ada", JobPolicy(), 2)], 20)
        condor_demand.fail(sky.cluster, pool.record.spec.demand, "no schedd")
        sky.run(2_000)
        sky.restart()
        sky.run(2_000)
        assert sky.held() == {"ada": 2}

    def test_a_machine_is_not_drained_while_its_job_has_left_the_queue_and_is_not_yet_shown_on_it(self, sky):
        pool = sky.cloud(demand="htcondor", collector="cm", instance_types=SMALL, idle_timeout="2s")
        self.look(sky, pool, [Need("ada", JobPolicy(), 1)], 45)
        self.look(sky, pool, [], 10)
        self.look(sky, pool, [], busy=[1])
        assert pool.machines[1].stage is Stage.UP
        self.look(sky, pool, [], 20)
        assert pool.machines[1].stage is Stage.DRAINING

    def test_a_busy_machine_that_the_collector_forgets_for_a_while_stays(self, sky, pool):
        self.look(sky, pool, [Need("ada", JobPolicy(), 1)], 45)
        self.look(sky, pool, [], busy=[1])
        condor_demand.observe(sky.cluster, pool.record.spec.demand, [], {}, sky.now)
        sky.run(400)
        assert pool.machines[1].stage is Stage.UP and machines.is_busy(sky.cluster, pool.machines[1])

    def test_jobs_that_cannot_be_served_or_never_start_are_to_be_held(self, sky, pool):
        odd = Need(
            "bob", JobPolicy(constraints=Constraints(cloud_options=CloudOptions(network="moon"))), 1, ("2.0",)
        )
        needs = [
            Need("ada", JobPolicy(), 1, ("1.0",)),
            odd,
            Need("cy", JobPolicy(), 1, ("3.0",), "VMMem is unreadable"),
        ]
        self.look(sky, pool, needs, 1_000)
        held = {need.jobs: why for need, why in sky.cluster.to_hold[pool.record.spec.demand]}
        assert (
            "started on none" in held["1.0",]
            and "no network moon" in held["2.0",]
            and "VMMem" in held["3.0",]
        )
        assert len(sky.instances) == 3 and not sky.live_instances()

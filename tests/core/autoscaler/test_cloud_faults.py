"""Seeded runs with slow boots, lost replies, late listings and a server that dies."""

import pytest

from rota.core.autoscaler.cloud import budgets
from rota.core.jobs import lifecycle
from rota.core.state.tuning import Tuning
from rota.model.cluster.clouds import Blame

from support.core_model import seeds
from support.fake_clouds import FakeClouds

SEEDS = seeds(8, 20)
PARTS = 4
USERS = ("ada", "bob", "cy")
FOREVER = 1e6


def set_up(clouds, dice):
    settings = {}
    for name in ("east", "west"):
        settings[name] = {
            "max_machines": dice.randint(1, 4),
            "max_cpus": dice.randint(4, 9),
            "max_mem": dice.choice(["16G", "64G"]),
            "max_disk": "25G",
            "shared": name == "west" and dice.random() < 0.3,
            "rebalance": dice.choice(["drain", "hard"]),
            "join_timeout": "5m",
            "ban_time": "10m",
            "budget": dice.choice([1, 2, FOREVER]),
        } | dice.choice([{}, {"lifetime": "30m"}])
        clouds.cloud(name, **settings[name])
    if not settings["west"]["shared"]:  # or the cloud's books cannot say who should pay
        clouds.set_user("ada", budget=0.8)
    return settings


def submit(clouds, dice):
    cloud_options = dice.choice([{}, {}, {"disk_bytes": 10 << 30}, {"max_price": 0.5}, {"clouds": ("west",)}])
    options = {"cpus": dice.choice([1, 1, 2]), "priority": dice.randint(0, 1), "urgent": dice.random() < 0.1}
    image = dice.choice([None, None, "own"])
    return clouds.job_of(
        dice.choice(USERS),
        dice.choice([1, 3, 8]),
        dice.uniform(20, 200),
        image=image,
        cloud_options=cloud_options,
        **options,
    )


def misbehave(clouds, dice):
    name = dice.choice(["east", "west"])
    match dice.randrange(8):
        case 0:
            clouds.kill_server(dice.choice([0, 60, 300, 5_000]))
        case 1:
            clouds.unreachable ^= {name}
        case 2:
            subject, blame = dice.choice(
                [(name, Blame.POOL), ((name, "own"), Blame.IMAGE), ((name, "small"), Blame.SHAPE)]
            )
            if not clouds.refusing.pop(subject, None):
                clouds.refusing[subject] = blame
        case 3:
            clouds.dead_images ^= {dice.choice(["stock", "own"])}
        case 4:
            for instance in clouds.live_instances():
                if instance.shape.max_price:
                    clouds.reclaim(instance)


def play(clouds):
    dice, jobs = clouds.dice, []
    settings = set_up(clouds, dice)
    clouds.boot_s, clouds.lag_s = (20, dice.choice([60, 330])), (0, dice.choice([0, 100, 280]))
    clouds.losing, clouds.flickering, clouds.dying = (
        dice.choice([0, 0.3]),
        dice.choice([0, 0.3]),
        dice.choice([0, 0.15]),
    )
    for _ in range(20):
        if clouds.away_until is None:
            jobs += [submit(clouds, dice)] if dice.random() < 0.4 else []
            misbehave(clouds, dice)
        clouds.run(dice.choice([15, 60, 150]))
    clouds.boot_s, clouds.lag_s, clouds.losing, clouds.flickering, clouds.dying = (30, 90), (0, 0), 0, 0, 0
    clouds.refusing, clouds.dead_images, clouds.unreachable = {}, set(), set()
    clouds.run_until(lambda: clouds.away_until is None)
    clouds.run(900)
    check_budgets(clouds, settings)

    for name, given in settings.items():
        clouds.cloud(name, **given | {"budget": FOREVER})
    clouds.set_user("ada", budget=None)

    def is_done():
        for job in [job for job in clouds.cluster.jobs.values() if job.record.held]:
            assert (
                "banned the image own" in job.record.held_because
                or "started on none" in job.record.held_because
            )
            lifecycle.release(clouds.cluster, job)
        return clouds.is_done()

    booted, tasks = len(clouds.instances), sum(job.record.tasks.total for job in clouds.cluster.jobs.values())
    clouds.run_until(is_done)
    assert len(clouds.instances) - booted <= 2 * tasks + 4, "it does not oscillate"
    assert all(clouds.job(job).state == "succeeded" for job in jobs)


def check_budgets(clouds, settings):
    for name, given in settings.items():
        assert clouds.spent(pool=name) <= given["budget"]
    assert clouds.spent(user="ada") <= (clouds.cluster.user("ada").record.budget or FOREVER)
    assert sum(budgets.spent(clouds.cluster, clouds.now.wall).values()) >= clouds.spent() - 1e-6, (
        "nothing goes uncounted"
    )


@pytest.mark.timeout(1_800)
@pytest.mark.parametrize("part", range(PARTS))
def test_every_job_is_done_with_no_cap_or_budget_exceeded_and_no_machine_left(tmp_path, part):
    for seed in SEEDS[part::PARTS]:
        (directory := tmp_path / str(seed)).mkdir()
        clouds = FakeClouds(directory, seed, tick_s=15)
        clouds.cluster.tuning = Tuning(max_reruns=100)  # an outage loses every task
        try:
            play(clouds)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            clouds.store.database.close()

"""Seeded runs with slow boots, lost replies, late listings and a server that dies."""

import pytest

from rota.core.autoscaler.cloud import budgets
from rota.core.jobs import lifecycle
from rota.core.state.tuning import Tuning
from rota.model.cluster.clouds import Blame

from support.effort import EFFORT
from support.fake_clouds import Sky

SEEDS, PARTS = 20 * EFFORT, 4
USERS = ("ada", "bob", "cy")
FOREVER = 1e6


def set_up(sky, dice):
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
        sky.cloud(name, **settings[name])
    if not settings["west"]["shared"]:  # or the cloud's books cannot say who should pay
        sky.set_user("ada", budget=0.8)
    return settings


def submit(sky, dice):
    cloud_options = dice.choice([{}, {}, {"disk_bytes": 10 << 30}, {"max_price": 0.5}, {"clouds": ("west",)}])
    options = {"cpus": dice.choice([1, 1, 2]), "priority": dice.randint(0, 1), "urgent": dice.random() < 0.1}
    image = dice.choice([None, None, "own"])
    return sky.job_of(
        dice.choice(USERS),
        dice.choice([1, 3, 8]),
        dice.uniform(20, 200),
        image=image,
        cloud_options=cloud_options,
        **options,
    )


def misbehave(sky, dice):
    name = dice.choice(["east", "west"])
    match dice.randrange(8):
        case 0:
            sky.kill_server(dice.choice([0, 60, 300, 5_000]))
        case 1:
            sky.unreachable ^= {name}
        case 2:
            subject, blame = dice.choice(
                [(name, Blame.POOL), ((name, "own"), Blame.IMAGE), ((name, "small"), Blame.SHAPE)]
            )
            if not sky.refusing.pop(subject, None):
                sky.refusing[subject] = blame
        case 3:
            sky.dead_images ^= {dice.choice(["stock", "own"])}
        case 4:
            for instance in sky.live_instances():
                if instance.shape.max_price:
                    sky.reclaim(instance)


def play(sky):
    dice, jobs = sky.dice, []
    settings = set_up(sky, dice)
    sky.boot_s, sky.lag_s = (20, dice.choice([60, 330])), (0, dice.choice([0, 100, 280]))
    sky.losing, sky.flickering, sky.dying = (
        dice.choice([0, 0.3]),
        dice.choice([0, 0.3]),
        dice.choice([0, 0.15]),
    )
    for _ in range(20):
        if sky.away_until is None:
            jobs += [submit(sky, dice)] if dice.random() < 0.4 else []
            misbehave(sky, dice)
        sky.run(dice.choice([15, 60, 150]))
    sky.boot_s, sky.lag_s, sky.losing, sky.flickering, sky.dying = (30, 90), (0, 0), 0, 0, 0
    sky.refusing, sky.dead_images, sky.unreachable = {}, set(), set()
    sky.run_until(lambda: sky.away_until is None)
    sky.run(900)
    check_budgets(sky, settings)

    for name, given in settings.items():
        sky.cloud(name, **given | {"budget": FOREVER})
    sky.set_user("ada", budget=None)

    def is_done():
        for job in [job for job in sky.cluster.jobs.values() if job.record.held]:
            assert (
                "banned the image own" in job.record.held_because
                or "started on none" in job.record.held_because
            )
            lifecycle.release(sky.cluster, job)
        return sky.is_done()

    booted, tasks = len(sky.instances), sum(job.record.tasks.total for job in sky.cluster.jobs.values())
    sky.run_until(is_done)
    assert len(sky.instances) - booted <= 2 * tasks + 4, "it does not oscillate"
    assert all(sky.job(job).state == "succeeded" for job in jobs)


def check_budgets(sky, settings):
    for name, given in settings.items():
        assert sky.spent(pool=name) <= given["budget"]
    assert sky.spent(user="ada") <= (sky.cluster.user("ada").record.budget or FOREVER)
    assert sum(budgets.spent(sky.cluster, sky.now.wall).values()) >= sky.spent() - 1e-6, (
        "nothing goes uncounted"
    )


@pytest.mark.timeout(1_800)
@pytest.mark.parametrize("part", range(PARTS))
def test_every_job_is_done_with_no_cap_or_budget_exceeded_and_no_machine_left(tmp_path, part):
    for seed in range(part, SEEDS, PARTS):
        (directory := tmp_path / str(seed)).mkdir()
        sky = Sky(directory, seed, tick_s=15)
        sky.cluster.tuning = Tuning(max_reruns=100)  # an outage loses every task
        try:
            play(sky)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            sky.store.database.close()

"""Fairness and paid idle time on a simulated cloud, and the time of one pass of the autoscaler at scale."""

import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rota.core.autoscaler import scaling
from rota.core.jobs import cancellation, lifecycle
from rota.core.state.clock import Now
from rota.model.jobs.job import JobPolicy

from support.fake_clouds import Sky

WEIGHTS = {"ada": 1, "bob": 1, "cy": 2, "dee": 1, "eve": 3}
TYPE = {"large": {"cpus": 8, "mem": "32G", "price": 1}}


def fairness(directory, seed):
    """Users arrive 20 minutes apart. Tasks take 2 to 10 minutes, and a boot takes 90 s."""
    sky, worst = Sky(directory, seed), 0
    sky.boot_s, machines = (90, 90), 23
    sky.cloud(instance_types=TYPE, max_machines=machines, idle_timeout="5m")
    for count, (user, weight) in enumerate(WEIGHTS.items(), 1):
        sky.set_user(user, weight=weight)
        sky.job_of(user, 10_000, task_s=sky.dice.uniform(120, 600))
        sky.run(600 + 90 + 60)  # the longest task, a boot, and a machine's shutting down
        for _ in range(90):
            sky.tick()
            present = dict(list(WEIGHTS.items())[:count])
            fair = {name: machines * each / sum(present.values()) for name, each in present.items()}
            worst = max(worst, *(abs(sky.held()[name] - share) for name, share in fair.items()))
    for job in sky.cluster.jobs.values():
        cancellation.cancel_tasks(sky.cluster, job, job.tasks.first_ready()[0], job.tasks.total, kill=False)
    sky.run_until(sky.is_done)
    made = sky.instances.values()
    paid_s = sum(each.ended_at - each.made_at for each in made)
    booting_s = sum(min(each.joins_at, each.ended_at) - each.made_at for each in made)
    return worst, len(made), booting_s / paid_s, sum(each.idle_s for each in made) / paid_s


def one_pass(sky):
    sky.now = Now(sky.now.wall + 1, sky.now.monotonic + 1)
    started = time.perf_counter()
    scaling.decide(sky.cluster, sky.now)
    took_s = time.perf_counter() - started
    sky.step()
    return took_s * 1_000


def passes(directory, jobs):
    """Milliseconds, for 100,000 waiting tasks in this many jobs, with 1,000 machines of 8 CPUs."""
    sky, found = Sky(directory), {}
    sky.boot_s = 90, 90
    sky.cloud(instance_types=TYPE, max_machines=1_000, budget=1e6)

    def submit(users, tasks):
        for number in range(max(jobs * tasks // 100_000, len(users))):
            each = math.ceil(tasks / max(jobs * tasks // 100_000, len(users)))
            job = lifecycle.submit(
                sky.cluster, "job", users[number % len(users)], JobPolicy(), each, {}, sky.now
            )
            sky.task_s[job.record.id] = 1e6
        sky.step()

    submit(list(WEIGHTS), 108_000)
    found["planning all"] = one_pass(sky)
    sky.run(20)
    found["all booting"] = statistics.median(one_pass(sky) for _ in range(9))
    sky.run(120)
    assert (
        len(sky.cluster.slots) == 8_000
        and sum(j.record.tasks.waiting for j in sky.cluster.jobs.values()) >= 100_000
    )
    found["all busy"] = statistics.median(one_pass(sky) for _ in range(9))
    submit(["new"], 5_000)
    found["a sixth user comes"] = one_pass(sky)
    found["166 draining"] = statistics.median(one_pass(sky) for _ in range(9))
    return found


def main():
    with tempfile.TemporaryDirectory() as top:

        def fresh():
            return Path(tempfile.mkdtemp(dir=top))

        worst, booted, booting, idle = zip(*(fairness(fresh(), seed) for seed in range(5)), strict=True)
        print(f"furthest from a fair share: {max(worst):.2f} machines")
        print(f"machines booted: {statistics.mean(booted):.0f}")
        print(
            f"of the time paid for: {statistics.mean(idle):.1%} idle, {statistics.mean(booting):.1%} booting"
        )
        for jobs in (5, 100_000):
            said = ", ".join(f"{name} {ms:.0f} ms" for name, ms in passes(fresh(), jobs).items())
            print(f"one pass, {jobs:,} jobs: {said}")


if __name__ == "__main__":
    main()

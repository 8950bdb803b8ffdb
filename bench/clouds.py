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

from support.fake_clouds import FakeClouds

WEIGHTS = {"ada": 1, "bob": 1, "cy": 2, "dee": 1, "eve": 3}
TYPE = {"large": {"cpus": 8, "mem": "32G", "price": 1}}


def fairness(directory, seed):
    """Users arrive 20 minutes apart. Tasks take 2 to 10 minutes, and a boot takes 90 s."""
    clouds, worst = FakeClouds(directory, seed), 0
    clouds.boot_s, machines = (90, 90), 23
    clouds.cloud(instance_types=TYPE, max_machines=machines, idle_timeout="5m")
    for count, (user, weight) in enumerate(WEIGHTS.items(), 1):
        clouds.set_user(user, weight=weight)
        clouds.job_of(user, 10_000, task_s=clouds.dice.uniform(120, 600))
        clouds.run(600 + 90 + 60)  # the longest task, a boot, and a machine's shutting down
        for _ in range(90):
            clouds.tick()
            present = dict(list(WEIGHTS.items())[:count])
            fair = {name: machines * each / sum(present.values()) for name, each in present.items()}
            worst = max(worst, *(abs(clouds.held()[name] - share) for name, share in fair.items()))
    for job in clouds.cluster.jobs.values():
        cancellation.cancel_tasks(
            clouds.cluster, job, job.tasks.first_ready()[0], job.tasks.total, kill=False
        )
    clouds.run_until(clouds.is_done)
    made = clouds.instances.values()
    paid_s = sum(each.ended_at - each.made_at for each in made)
    booting_s = sum(min(each.joins_at, each.ended_at) - each.made_at for each in made)
    return worst, len(made), booting_s / paid_s, sum(each.idle_s for each in made) / paid_s


def one_pass(clouds):
    clouds.now = Now(clouds.now.wall + 1, clouds.now.monotonic + 1)
    started = time.perf_counter()
    scaling.decide(clouds.cluster, clouds.now)
    took_s = time.perf_counter() - started
    clouds.step()
    return took_s * 1_000


def passes(directory, jobs):
    """Milliseconds, for 100,000 waiting tasks in this many jobs, with 1,000 machines of 8 CPUs."""
    clouds, found = FakeClouds(directory), {}
    clouds.boot_s = 90, 90
    clouds.cloud(instance_types=TYPE, max_machines=1_000, budget=1e6)

    def submit(users, tasks):
        for number in range(max(jobs * tasks // 100_000, len(users))):
            each = math.ceil(tasks / max(jobs * tasks // 100_000, len(users)))
            job = lifecycle.submit(
                clouds.cluster, "job", users[number % len(users)], JobPolicy(), each, {}, clouds.now
            )
            clouds.task_s[job.record.id] = 1e6
        clouds.step()

    submit(list(WEIGHTS), 108_000)
    found["planning all"] = one_pass(clouds)
    clouds.run(20)
    found["all booting"] = statistics.median(one_pass(clouds) for _ in range(9))
    clouds.run(120)
    assert (
        len(clouds.cluster.slots) == 8_000
        and sum(j.record.tasks.waiting for j in clouds.cluster.jobs.values()) >= 100_000
    )
    found["all busy"] = statistics.median(one_pass(clouds) for _ in range(9))
    submit(["new"], 5_000)
    found["a sixth user comes"] = one_pass(clouds)
    found["166 draining"] = statistics.median(one_pass(clouds) for _ in range(9))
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

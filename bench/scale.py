#!/usr/bin/env python3
"""Large clusters, each at a tenth of its size and then in full. Arguments choose among the parts."""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from rota.core.apply import apply
from rota.core.inputs.cluster import PutQueue, Tick
from rota.core.inputs.jobs import SubmitJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.inputs.slots import SlotEnded, TasksEnded
from rota.core.state import cluster as core
from rota.core.state.clock import Now
from rota.model.cluster.nodes import Grant, NodeInfo
from rota.model.cluster.queues import Queue, QueuePolicy
from rota.model.jobs.job import Constraints, JobPolicy, Resources
from rota.model.jobs.tasks import Cause, Ending, Usage

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.clusters import ROTA, Cluster, until


@contextlib.contextmanager
def cluster_of_its_own() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(Path(directory, "home"), Path(directory))
        cluster.configure(shared_paths=directory, log_file="log")
        cluster.client.down = lambda cancel: None  # type: ignore[method-assign]
        with contextlib.closing(cluster):
            cluster.listen()
            yield cluster


def timed(action: Callable[[], object], times: int = 1) -> float:
    took_s = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        took_s.append(time.perf_counter() - start)
    return statistics.median(took_s)


def megabytes(cluster: Cluster) -> float:
    return psutil.Process(cluster.server.pid).memory_info().rss / 1e6


def restart(cluster: Cluster) -> None:
    cluster.kill("server")
    cluster.listen()
    cluster.client.ls(limit=1)


def array(part: float) -> str:
    with cluster_of_its_own() as cluster:
        cluster.shell("true")
        tasks, before = int(10_000_000 * part), megabytes(cluster)
        on_disk = sum(path.stat().st_size for path in cluster.home.glob("rota.db*"))
        took_s = timed(lambda: cluster.rota("submit", "--array", f"1-{tasks}", "--", "true"))
        on_disk = sum(path.stat().st_size for path in cluster.home.glob("rota.db*")) - on_disk
        grown = f"{megabytes(cluster) - before:.1f} MB of memory, {on_disk / 1e6:.2f} MB of disk"
        return f"{tasks:,} tasks: {took_s:.2f} s, {grown}"


def calls(part: float) -> str:
    code = f"""
        import os, rota
        executor = rota.Executor()
        futures = [executor.submit(abs, number) for number in range({int(1_000_000 * part)})]
        executor.flush()
        os._exit(0)
    """
    with cluster_of_its_own() as cluster:
        took_s = timed(lambda: cluster.python(code))
        waiting = cluster.client.show(1).tasks.waiting
        return f"{waiting:,} waiting calls: {took_s:.1f} s, server {megabytes(cluster):.0f} MB"


def jobs(part: float) -> str:
    with cluster_of_its_own() as cluster:
        cluster.join_simulated_nodes("n:1:1:0")
        client, count = cluster.client, int(100_000 * part)
        cluster.shell("true", env={"TASK_S": "9999"})

        def latencies() -> list[float]:
            commands = (("submit", "--", "true"), ("ls",))
            return [
                timed(lambda: client.cancel(cluster.shell("true")), 200),
                timed(lambda: client.show(1), 200),
                *(
                    timed(
                        lambda words=words: subprocess.run(
                            [*ROTA, *words], env=cluster.env, cwd=cluster.cwd, capture_output=True, check=True
                        ),
                        9,
                    )
                    for words in commands
                ),  # type: ignore[misc]
            ]

        empty = latencies()
        one_s = (
            timed(lambda: [client.submit(["true", str(n)], cwd=cluster.cwd) for n in range(1_000)]) / 1_000
        )
        commands = [["true", str(n)] for n in range(count - 1_000)]
        many_s = timed(lambda: client.submit_many(commands, cwd=cluster.cwd)) / len(commands)
        ratios = ", ".join(f"{full / was:.2f}" for full, was in zip(latencies(), empty, strict=True))
        said = f"{count:,} jobs: {1 / one_s:,.0f} a second one by one, {1 / many_s:,.0f} together; "
        said += f"server {megabytes(cluster):.0f} MB; "
        said += f"submit and cancel, show, `rota submit` and `rota ls` take {ratios} times as long; "
        return said + f"restart {timed(lambda: restart(cluster)):.1f} s"


def agents(part: float) -> str:
    with cluster_of_its_own() as cluster:
        count, client = int(1_000 * part), cluster.client
        cluster.join_simulated_nodes(f"n:{count}:32:0")

        def fill() -> None:
            job = cluster.shell("true", array=f"1-{64 * count}", env={"TASK_S": "9999"})
            until(lambda: time.sleep(0.1) or client.task(f"{job}.{32 * count}").state == "running", 300)
            until(lambda: time.sleep(0.1) or client.show(job).tasks.running == 32 * count, 300)

        def come_back() -> None:
            restart(cluster)
            until(lambda: time.sleep(0.3) or client.overview().nodes.get("up") == count, 300)

        fill_s = timed(fill)
        time.sleep(5)
        load = psutil.Process(cluster.server.pid).cpu_percent(20)
        back_s = timed(come_back)
        assert len(list(client.attempts(1))) == 32 * count
        return f"{count:,} agents: filled in {fill_s:.1f} s, {load:.0f}% of a core when steady, back in {back_s:.1f} s"


def any_time(chance: random.Random) -> int:
    return chance.randrange(600, 200_000)


def any_memory(chance: random.Random) -> int:
    """So much that a node's memory is full before its CPUs are."""
    return chance.randrange(1 << 30, 24 << 30)


REQUESTS: dict[str, Callable[[random.Random], JobPolicy]] = {
    "all alike": lambda chance: JobPolicy(Resources(time_s=600)),
    "own time": lambda chance: JobPolicy(Resources(time_s=any_time(chance))),
    "own snapshot": lambda chance: JobPolicy(constraints=Constraints(snapshot_bytes=chance.getrandbits(30))),
    "own memory": lambda chance: JobPolicy(Resources(memory_bytes=any_memory(chance))),
    "own time and memory, three widths": lambda chance: JobPolicy(
        Resources(chance.choice([1, 1, 2, 8]), any_memory(chance), time_s=any_time(chance))
    ),
}


def cost_of_a_job(request: Callable[[random.Random], JobPolicy], waiting: int, policy: QueuePolicy) -> float:
    """The core's time for a job to end and its place to be given away. A new one then joins the queue."""
    chance, state, now = random.Random(1), core.Cluster(), Now(1e9, 0)
    ends_at: dict[int, float] = {}

    def submit(count: int) -> None:
        for _ in range(count):
            apply(state, SubmitJob("job", "ada", request(chance), 1, {}, None), now)
        apply(state, Tick(), now)

    def finish(key: int) -> None:
        slot = state.slots[key]
        [batch] = slot.batches
        apply(
            state,
            TasksEnded(key, batch, 0, Ending(Cause.SUCCESS), [Usage(0, now.wall - slot.fed_at)], []),
            now,
        )
        apply(state, Tick(), now)
        apply(state, SlotEnded(key), now)
        apply(state, Tick(), now)

    apply(state, PutQueue(Queue("default", policy=policy)), now)
    for number in range(4):
        apply(state, NodeJoined(f"n{number}", NodeInfo(16, 64 << 30, "a"), Grant(), ()), now)
    submit(waiting + 64)
    took_s = []
    for _ in range(1_000):
        for key, slot in state.slots.items():
            if key not in ends_at:
                ends_at[key] = now.wall + chance.uniform(0.2, 1) * (
                    slot.job.record.policy.request.time_s or 600
                )
        key = min(ends_at, key=ends_at.__getitem__)
        wall = ends_at.pop(key)
        now = Now(wall, wall - 1e9)
        took_s.append(timed(lambda key=key: finish(key)))  # type: ignore[misc]
        submit(1)
    return statistics.mean(took_s)


def placement(part: float) -> str:
    waiting = 100_000 if part == 1 else 5_000
    said = f"placement for each finished job, with 50 and with {waiting:,} waiting:"
    for name, request in REQUESTS.items():
        for policy in (QueuePolicy.FAIR, QueuePolicy.EASY) if "widths" in name else (QueuePolicy.FAIR,):
            small, large = (1e3 * cost_of_a_job(request, count, policy) for count in (50, waiting))
            said += f"\n  {name}, {policy}: {small:.2f} and {large:.2f} ms"
    return said


if __name__ == "__main__":
    for measure in (array, calls, jobs, agents, placement):
        for size in (0.1, 1) if measure.__name__ in (sys.argv[1:] or [measure.__name__]) else ():
            print(measure(size), flush=True)

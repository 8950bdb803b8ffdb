#!/usr/bin/env python3
"""Run the same workloads on rota and its peers, and print one JSON line for each system.

    unshare -npf --kill-child --mount-proc sh -c 'ip link set lo up; python peers.py pool ray rota'

Run it in namespaces like that: dispy broadcasts, Ray probes for a route, and both leave processes.
Peers: ray, distributed, dispy, parsl and hyperqueue from PyPI (byte-compiled), parallel from Debian.
Every system gets two one-core slots, its own process and its default settings.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import own_process

SLOTS = 2
COMMANDS = 10_000


@dataclass
class System:
    submit: Callable[..., Any]
    gather: Callable[[list[Any]], list[Any]]
    calls: int  # enough for about a second or more


RunCommands = Callable[[int], None]


def inc(x: int) -> int:
    return x + 1


def spin(x: int) -> int:
    import time

    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return x + 1


def size(blob: bytes) -> int:
    return len(blob)


def results(futures: list[Any]) -> list[Any]:
    return [future.result() for future in futures]


@contextlib.contextmanager
def pool() -> Iterator[System]:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(SLOTS) as executor:
        yield System(executor.submit, results, 20_000)


@contextlib.contextmanager
def rota() -> Iterator[System]:
    import rota

    with rota.Executor(local=SLOTS) as executor:
        yield System(executor.submit, results, 50_000)


@contextlib.contextmanager
def ray() -> Iterator[System]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(num_cpus=SLOTS, include_dashboard=False, log_to_driver=False)
    remote = {fn: ray.remote(fn) for fn in (inc, spin, size)}
    try:
        yield System(lambda fn, x: remote[fn].remote(x), ray.get, 10_000)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def dask() -> Iterator[System]:
    from distributed import Client

    with Client(n_workers=SLOTS, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        yield System(lambda fn, x: client.submit(fn, x, pure=False), client.gather, 3_000)


@contextlib.contextmanager
def parsl() -> Iterator[System]:
    import parsl
    from parsl.executors import HighThroughputExecutor

    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOTS)
    with parsl.load(parsl.Config([executor], initialize_logging=False)):
        apps = {fn: parsl.python_app(fn) for fn in (inc, spin, size)}
        yield System(lambda fn, x: apps[fn](x), results, 3_000)


@contextlib.contextmanager
def dispy() -> Iterator[System]:
    import dispy

    script = os.path.join(os.path.dirname(dispy.__file__), "dispynode.py")
    node = subprocess.Popen(
        [sys.executable, script, "-i", "127.0.0.1", "-c", str(SLOTS), "--clean", "--daemon"],
        stdout=subprocess.DEVNULL,
    )
    clusters: dict[Any, Any] = {}

    def submit(fn: Any, x: Any) -> Any:
        if fn not in clusters:
            clusters[fn] = dispy.JobCluster(fn, nodes=["127.0.0.1"], host="127.0.0.1", ping_interval=1)
        return clusters[fn].submit(x), fn, x

    def result(job: Any, fn: Any, x: Any) -> Any:
        # dispynode 4.15.2 fails about one very short job in a hundred; a user would run it again.
        return job() or result(*submit(fn, x))

    try:
        yield System(submit, lambda jobs: [result(*job) for job in jobs], 400)
    finally:
        for cluster in clusters.values():
            cluster.close()
        node.kill()


@contextlib.contextmanager
def hyperqueue() -> Iterator[RunCommands]:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()

        def run_commands(count: int) -> None:
            job = Job()
            for _ in range(count):
                job.program(["/bin/true"], stdout=None, stderr=None)
            assert client.wait_for_jobs([client.submit(job)])

        yield run_commands


def shell(template: str) -> Callable[[], contextlib.AbstractContextManager[RunCommands]]:
    def run_commands(count: int) -> None:
        subprocess.run(template.format(count=count), shell=True, check=True)

    return lambda: contextlib.nullcontext(run_commands)


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_functions(system: System, started: float) -> dict[str, float]:
    def run(fn: Any, count: int) -> None:
        assert system.gather([system.submit(fn, i) for i in range(count)]) == list(range(1, count + 1))

    def send(blob: bytes) -> None:
        assert system.gather([system.submit(size, blob)]) == [len(blob)]

    run(inc, 1)
    first = time.perf_counter() - started
    run(inc, 100)
    run(spin, 10)
    send(b"warm")
    calls = statistics.median(timed(lambda: run(inc, system.calls)) for _ in range(3))
    spins = min(system.calls, 3_000)
    blobs = [os.urandom(100 << 20) for _ in range(3)]
    return {
        "first_result_s": first,
        "calls_per_s": system.calls / calls,
        "round_trip_ms": 1e3 * statistics.median(timed(lambda: run(inc, 1)) for _ in range(200)),
        "busy_share_1ms": spins * 0.001 / SLOTS / timed(lambda: run(spin, spins)),
        "arg_100mb_s": statistics.median(timed(lambda blob=blob: send(blob)) for blob in blobs),
    }


def measure(name: str) -> dict[str, float]:
    started = time.perf_counter()
    with SYSTEMS[name]() as system:
        if isinstance(system, System):
            return measure_functions(system, started)
        system(10)
        return {"commands_per_s": COMMANDS / timed(lambda: system(COMMANDS))}


SYSTEMS: dict[str, Any] = {fn.__name__: fn for fn in (pool, rota, ray, dask, parsl, dispy, hyperqueue)} | {
    "xargs": shell(f"seq {{count}} | xargs -P{SLOTS} -n1 /bin/true"),
    "parallel": shell(f"seq {{count}} | parallel --will-cite -j{SLOTS} /bin/true"),
    "rota-run": shell(f"rota run --max-running {SLOTS} --array 1-{{count}} -- /bin/true"),
}


if __name__ == "__main__":
    own_process.main(measure)

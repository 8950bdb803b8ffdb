#!/usr/bin/env python3
"""Jobs a second through one dispy program, on dispy and on rota, taking turns. Each has two CPUs.

dispy broadcasts and leaves processes behind, so this runs itself in namespaces with only a loopback.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

CPUS, JOBS = 2, 1_000
HUNG = 3  # the program's exit status when a job never ends
ROUNDS = int(os.environ.get("ROUNDS", 3))
ROTA = [sys.executable, "-m", "rota"]
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def increment(number: int) -> int:
    return number + 1


def program() -> None:
    """Prints the jobs a second, and how many failed. dispy fails some very short ones; they count as done."""
    import dispy

    cluster = dispy.JobCluster(increment, nodes=["127.0.0.1"], host="127.0.0.1", ping_interval=1)

    def run(count: int) -> list[int]:
        jobs = [cluster.submit(number) for number in range(count)]
        if not all(job.finish.wait(3) for job in jobs):
            os._exit(HUNG)
        return [job.result for job in jobs]

    cluster.submit(0).finish.wait(30)
    run(50)
    start = time.perf_counter()
    results = run(JOBS)
    took_s = time.perf_counter() - start
    cluster.close()
    print(JOBS / took_s, sum(result != number + 1 for number, result in enumerate(results)))


@contextlib.contextmanager
def dispy_node(options: dict) -> Iterator[list[str]]:
    script = Path(find_spec("dispy").origin).with_name("dispynode.py")
    command = [sys.executable, script, "-i", "127.0.0.1", "-c", str(CPUS), "--clean", "--daemon"]
    with subprocess.Popen(command, **options, **QUIET) as node:
        try:
            yield [sys.executable]
        finally:
            node.kill()


@contextlib.contextmanager
def rota_node(options: dict) -> Iterator[list[str]]:
    with subprocess.Popen([*ROTA, "server"], **options, **QUIET):
        while not Path(options["env"]["ROTA_HOME"], "rota.db").exists():
            time.sleep(0.05)
        with subprocess.Popen([*ROTA, "agent", "--cpus", str(CPUS)], **options, **QUIET) as agent:
            try:
                yield [*ROTA, "dispy"]
            finally:
                subprocess.run([*ROTA, "down", "--cancel"], **options, **QUIET)
                agent.terminate()


def measure(node, tries: int = 10) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        options = {"cwd": scratch, "env": os.environ | {"TMPDIR": scratch, "ROTA_HOME": f"{scratch}/rota"}}
        with node(options) as python:
            command = [*python, os.path.abspath(__file__), "--program"]
            done = subprocess.run(command, **options, capture_output=True, text=True, timeout=300)
    if done.returncode == HUNG and node is dispy_node and tries > 1:
        print("dispy lost a job, so this run is repeated and not counted", file=sys.stderr)
        return measure(node, tries - 1)
    if done.returncode:
        sys.exit(f"{node.__name__} failed:\n{done.stderr[-2000:]}")
    rate, failed = done.stdout.splitlines()[-1].split()
    return float(rate), int(failed)


def compare() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    rounds = [(measure(dispy_node), measure(rota_node)) for _ in range(ROUNDS)]
    medians = []
    for name, runs in zip(("dispy", "rota"), zip(*rounds, strict=True), strict=True):
        rates, failures = zip(*runs, strict=True)
        medians.append(statistics.median(rates))
        print(
            f"{name}: {medians[-1]:,.0f} jobs a second (from {min(rates):,.0f} to {max(rates):,.0f}); "
            f"{sum(failures)} of {JOBS * ROUNDS:,} failed"
        )
    print(f"ratio {medians[1] / medians[0]:.1f}; the target is at least 3")


if __name__ == "__main__":
    if sys.argv[1:] == ["--program"]:
        program()
    elif sys.argv[1:] == ["--inside"] and os.getpid() == 1:
        compare()
    elif not find_spec("dispy"):
        sys.exit("this needs dispy itself: run `make bench-dispy`")
    else:
        as_root = ["--map-root-user"] if os.getuid() else []
        inside = [sys.executable, os.path.abspath(__file__), "--inside"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("ROTA_")}
        namespaces = ["unshare", *as_root, "-npf", "--kill-child", "--mount-proc"]
        os.execvpe("unshare", namespaces + inside, env | {"AWS_EC2_METADATA_DISABLED": "true"})

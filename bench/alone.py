#!/usr/bin/env python3
"""Figures that have no peer, as one JSON line: `rota submit`, balance, shared memory and the idle cost."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy
import psutil

import rota

IDLE_S = 20


def timed(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def submit() -> dict[str, float]:
    commands = ["rota", "submit", "--", "true"], [sys.executable, "-c", "import ssl, http.client"]
    times = [[timed(command) for command in commands] for _ in range(30)]
    submit_s, python_s = map(statistics.median, zip(*times, strict=True))
    return {"submit_s": submit_s, "python_s": python_s}


def balance() -> dict[str, float]:
    with rota.Executor(local=2) as executor:
        list(executor.map(abs, range(5_000)))
        start = time.perf_counter()
        list(executor.map(time.sleep, [1] * 4))
        return {"four_slow_calls_s": time.perf_counter() - start}


def read_and_meet(array: numpy.ndarray, directory: str, count: int) -> int:
    """Gives this worker's share of the memory that it uses, at a time when all have read the array."""

    def meet(name: str) -> None:
        os.mkdir(f"{directory}/{name}-{os.getpid()}")
        while sum(entry.startswith(name) for entry in os.listdir(directory)) < count:
            time.sleep(0.01)

    assert array.sum() == len(array)
    meet("read")
    share_bytes = psutil.Process().memory_full_info().pss
    meet("measured")
    return share_bytes


def shared_array(count: int = 8) -> dict[str, float]:
    with rota.Executor(local=count) as executor, tempfile.TemporaryDirectory() as directory:
        array = executor.put(numpy.ones(1 << 27))
        readers = [executor.submit(read_and_meet, array, directory, count) for _ in range(count)]
        return {"eight_readers_gib": sum(reader.result() for reader in readers) / 2**30}


def idle(home: str) -> dict[str, float]:
    """The server, the agent and the agent's spare runner."""
    time.sleep(2)
    processes = [
        p for p in psutil.process_iter(["cmdline"]) if any(home in word for word in p.info["cmdline"] or ())
    ]
    before_s = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_S)
    used_s = sum(sum(process.cpu_times()[:2]) for process in processes) - before_s
    return {
        "idle_processes": len(processes),
        "idle_cpu_percent": 100 * used_s / IDLE_S,
        "idle_mb": sum(process.memory_info().rss for process in processes) / 1e6,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["ROTA_HOME"] = home
        rota.Client().run(["true"])
        try:
            figures = submit() | balance() | idle(home) | shared_array()
        finally:
            rota.Client().down(cancel=True)
    print(json.dumps({"system": "rota-alone", **{key: round(value, 3) for key, value in figures.items()}}))


if __name__ == "__main__":
    main()

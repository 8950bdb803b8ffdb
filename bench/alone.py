#!/usr/bin/env python3
"""Figures that have no peer, as one JSON line: `rota submit`, balance after batching, and the idle cost."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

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


def idle(home: str) -> dict[str, float]:
    """The server, the agent and the agent's fork server."""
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
            figures = submit() | balance() | idle(home)
        finally:
            rota.Client().down(cancel=True)
    print(json.dumps({"system": "rota-alone", **{key: round(value, 3) for key, value in figures.items()}}))


if __name__ == "__main__":
    main()

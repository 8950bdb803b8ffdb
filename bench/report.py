#!/usr/bin/env python3
"""Turn the benchmarks' JSON lines on standard input into the table of docs/performance.md.

Where a system ran several times, each figure is its median.
"""

import json
import statistics
import sys
from collections import defaultdict

SECONDS = "{:.2f} s"
# The figure, how it is written, rota's system and key, the peer's name, system and key, and the target.
ROWS = [
    ("calls a second", "{:,.0f}", "rota calls_per_s", "Ray", "ray calls_per_s", "at least 20"),
    ("calls a second", "{:,.0f}", "rota calls_per_s", "ProcessPoolExecutor", "pool calls_per_s", "at least 2"),
    ("CPU busy on 1 ms calls", "{:.0%}", "rota busy_share_1ms", "Ray", "ray busy_share_1ms", "88% busy"),
    ("round trip of one call", "{:.2f} ms", "rota round_trip_ms", "Ray", "ray round_trip_ms", "at most 1"),
    ("first result, cold", "{:.2f} s", "rota first_result_s", "Dask", "dask first_result_s", "below 1"),
    ("100 MB argument", "{:.2f} s", "rota arg_100mb_s", "Ray", "ray arg_100mb_s", "at most 2"),
    ("commands a second", "{:,.0f}", "rota-run commands_per_s", "HyperQueue", "hyperqueue commands_per_s",
     "at least 2"),
    ("`rota submit`", "{:.3f} s", "rota-alone submit_s", "starting Python", "rota-alone python_s", "at most 5"),
    ("one 100M array read by 100 calls, with `put`", SECONDS, "rota shared_array", "Ray", "ray shared_array",
     "at most 2"),
    ("the same as a plain argument", SECONDS, "rota plain_array", "Ray", "ray shared_array", ""),
    ("32 arrays of 16M added in pairs", SECONDS, "rota array_tree", "syncing 1G", "disk array_tree",
     "at most 1.2"),
    ("32 arrays of 16M added in pairs", SECONDS, "rota array_tree", "Ray", "ray array_tree", ""),
    ("32 arrays of 16M added in pairs", SECONDS, "rota array_tree", "Dask", "dask array_tree", ""),
    ("500 results of 1M", SECONDS, "rota array_results", "Ray", "ray array_results", ""),
    ("a chain of 500 calls", SECONDS, "rota chain", "Ray", "ray chain", "at most 1"),
    ("a tree of 4,095 calls", SECONDS, "rota tree", "Ray", "ray tree", "at most 0.15"),
    ("2,000 calls, of which 20 take 0.2 s", SECONDS, "rota uneven", "Ray", "ray uneven", ""),
    ("500 separate jobs", SECONDS, "rota-jobs separate_jobs", "HyperQueue", "hyperqueue-jobs separate_jobs",
     "at most 1.5"),
]  # fmt: skip


def main() -> None:
    samples: dict[str, list[float]] = defaultdict(list)
    for run in map(json.loads, sys.stdin):
        system = run.pop("system")
        if "error" in run:
            sys.exit(f"{system} failed: {run['error']}")
        for key, value in run.items():
            samples[f"{system} {key}"].append(value)
    median = {key: statistics.median(values) for key, values in samples.items()}
    print("| figure | rota | peer | ratio | target |\n|---|---|---|---|---|")
    for figure, form, ours, peer, theirs, target in ROWS:
        cells = form.format(median[ours]), f"{peer} {form.format(median[theirs])}"
        print(f"| {figure} | {' | '.join(cells)} | {median[ours] / median[theirs]:.2f} | {target} |")
    print(f"\nFour 1 s calls after 5,000 instant ones: {median['rota-alone four_slow_calls_s']:.2f} s")
    print(f"Eight calls that read one 1G array hold {median['rota-alone eight_readers_gib']:.2f}G")
    print(
        f"Idle: {median['rota-alone idle_cpu_percent']:.2f}% of a core, {median['rota-alone idle_mb']:.0f} MB"
    )


if __name__ == "__main__":
    main()

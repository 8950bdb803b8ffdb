#!/usr/bin/env python3
"""Short tasks on the tests' own two-CPU Slurm: as a Slurm array, and through rota from a cold start. It needs root."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.slurm import Lab
from harness import ROTA, until

TASKS, ROUNDS = 200, 3


def timed(lab: Lab, *command: str) -> float:
    start = time.perf_counter()
    subprocess.run([*lab.prefix, *command], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def through_rota(lab: Lab, turn: int) -> float:
    """With no server running and nothing allocated."""
    work = lab.directory / f"work-{turn}"
    timed(lab, "mkdir", str(work))
    rota = ["env", "-C", str(work), f"ROTA_HOME={work}.home", *ROTA]
    took_s = timed(lab, *rota, "run", "--on", "slurm", "--array", f"1-{TASKS}", "--", "true")
    timed(lab, *rota, "down")
    until(lambda: not lab.queue())
    return took_s


def as_an_array(lab: Lab) -> float:
    """Not with --wait, which looks only every half minute once a job has taken a while."""
    start = time.perf_counter()
    timed(lab, "sbatch", f"--array=1-{TASKS}", "--output=/dev/null", "--wrap=true")
    while lab.queue():
        time.sleep(0.5)
    return time.perf_counter() - start


if __name__ == "__main__":
    with Lab() as lab:
        ours = [through_rota(lab, turn) for turn in range(ROUNDS)]
        ours_s, theirs_s = statistics.median(ours), as_an_array(lab)
    print(f"rota {ours_s:.1f} s (from {min(ours):.1f} to {max(ours):.1f}), a Slurm array {theirs_s:.1f} s")
    print(f"ratio {theirs_s / ours_s:.1f}; the target is at least 15")

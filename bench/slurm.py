#!/usr/bin/env python3
"""Short tasks on the tests' own two-CPU Slurm, and on rota: as an array, and as separate jobs. It needs root."""

import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.slurm import Lab
from support.clusters import ROTA, until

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


def separately(lab: Lab, start: str = "") -> tuple[float, float, float]:
    """Seconds until all have finished, for one call of sbatch, and for starting Python."""
    said = lab.box.shell(
        f"""{start}
        now() {{ echo $EPOCHREALTIME; }}
        now; for _ in $(seq {TASKS}); do sbatch --output=/dev/null --wrap=true > /dev/null; done
        now; while squeue --noheader | grep -q .; do sleep 0.2; done
        now; for _ in $(seq 50); do {sys.executable} -c "import ssl, http.client"; done
        now""",
        "tester",
    )
    began, submitted, finished, end = map(float, said.split())
    return finished - began, (submitted - began) / TASKS, (end - finished) / 50


if __name__ == "__main__":
    with Lab() as lab:
        ours = [through_rota(lab, turn) for turn in range(ROUNDS)]
        ours_s, theirs_s = statistics.median(ours), as_an_array(lab)
        shims = (
            f"export ROTA_HOME=$HOME/shims PATH=$HOME/bin:$PATH; {shlex.join(ROTA)} shims bin 2> /dev/null"
        )
        ours_apart_s, call_s, python_s = separately(lab, shims)
        lab.box.shell(f"{shims}; {shlex.join(ROTA)} down", "tester")
        theirs_apart_s = separately(lab)[0]
    print(f"rota {ours_s:.1f} s (from {min(ours):.1f} to {max(ours):.1f}), a Slurm array {theirs_s:.1f} s")
    print(f"ratio {theirs_s / ours_s:.1f}; the target is at least 15")
    print(f"separate jobs: rota's sbatch {ours_apart_s:.1f} s, Slurm's {theirs_apart_s:.1f} s")
    print(f"one call {call_s:.3f} s, {call_s / python_s:.2f} times Python's start; the target is at most 4")

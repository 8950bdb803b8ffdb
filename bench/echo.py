#!/usr/bin/env python3
"""How long a key takes to come back from a program in `rota run --pty`."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.clusters import Cluster
from support.pseudo_terminal import Terminal

KEYS = 1_000

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        cluster, took_ms = Cluster(Path(directory, "home"), directory).serve(), []
        with Terminal(
            cluster, "run", "--pty", "--", "sh", "-c", "stty raw -echo; echo ready; cat"
        ) as terminal:
            terminal.shows("ready")
            for _ in range(KEYS):
                time.sleep(0.01)  # as between keys, every process goes back to sleep
                start = time.perf_counter()
                terminal.type("x")
                assert os.read(terminal.near, 100) == b"x"
                took_ms.append((time.perf_counter() - start) * 1_000)
        cluster.close()
    print(
        f"median {statistics.median(took_ms):.2f} ms, 99th percentile {sorted(took_ms)[-KEYS // 100]:.2f} ms"
    )

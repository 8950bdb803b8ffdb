#!/usr/bin/env python3
"""How long requests wait, and how far the home grows, while a job's output is deleted."""

import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rota

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.clusters import Cluster

DELETED_MB, KEPT_MB = 1_400, 300  # what is kept is written later, so that it has to be moved


def size_mb(cluster):
    return sum(path.stat().st_size for path in cluster.home.glob("rota.db*")) >> 20


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Cluster(Path(directory, "home"), directory).serve()) as cluster,
        ThreadPoolExecutor() as threads,
    ):
        doomed, kept = (
            cluster.client.wait(cluster.shell("head -c 50M /dev/urandom", array=f"1-{total_mb // 50}")).id
            for total_mb in (DELETED_MB, KEPT_MB)
        )
        sizes_mb, waits_s, started = [size_mb(cluster)], [], time.monotonic()
        removing = threads.submit(rota.Client(cluster.home).rm, doomed)
        while not removing.done() or sizes_mb[-1] > KEPT_MB * 1.2:
            asked = time.monotonic()
            cluster.client.show(kept)
            waits_s.append(time.monotonic() - asked)
            sizes_mb.append(size_mb(cluster))
            time.sleep(0.01)
        print(f"{DELETED_MB:,}M deleted in {time.monotonic() - started:.1f} s")
        print(f"the slowest of {len(waits_s):,} requests took {max(waits_s) * 1_000:.0f} ms")
        print(f"the database had {sizes_mb[0]:,}M, at most {max(sizes_mb):,}M, and at last {sizes_mb[-1]:,}M")

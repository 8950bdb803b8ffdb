#!/usr/bin/env python3
"""The dashboard on a large cluster: how soon each page is usable, and what ten open ones cost."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scale import cluster_of_its_own, timed

from support.chromium import chromium
from support.clusters import Cluster, until

JOBS, NODES, CALLS, ROUNDS = 100_000, 200, 150_000, 7
# Each page, and what shows once it has its data.
PAGES = {
    "": "table",
    "jobs": "table",
    "jobs?q=sweep": "table",
    "jobs?state=running": "table",
    "jobs/1": ".band",
    "jobs/90000": ".empty:has-text('not started')",
    "nodes": "table",
    "nodes/n01": "table",
    "pools": ".empty:has-text('no pools')",
    "usage": "table",
}


def fill(cluster: Cluster) -> None:
    """A sweep of a million holds every node, and the other jobs wait."""
    cluster.join_simulated_nodes(f"n:{NODES}:32:0")
    people = [cluster.as_user(f"user{number}") for number in range(5)]
    people[0].submit(["true"], name="sweep", array="1-1000000", env={"TASK_S": "9999"}, cwd=cluster.cwd)
    until(lambda: cluster.client.show(1).tasks.running == 32 * NODES)
    for person in people:
        person.submit_many([["true"]] * (JOBS // len(people)), cwd=cluster.cwd)


def calls_per_s(cluster: Cluster) -> float:
    with cluster.executor(queue="calls") as executor:
        executor.submit(abs, 1).result()
        return CALLS / timed(
            lambda: [future.result() for future in [executor.submit(abs, n) for n in range(CALLS)]]
        )


def visit(context: Any, origin: str, name: str) -> Any:
    page = context.new_page()
    start = time.perf_counter()
    page.goto(f"{origin}/#/{name}", wait_until="commit")
    page.wait_for_selector(PAGES[name])
    return page, time.perf_counter() - start


if __name__ == "__main__":
    with cluster_of_its_own() as cluster, chromium() as browser:
        cluster.client.add_queue("calls")
        cluster.start_agent(name="real")
        cluster.client.set_nodes("real", queue="calls")
        fill(cluster)
        context, link = browser.new_context(), cluster.client.web_link()
        context.request.get(link)
        origin = link.partition("/login")[0]
        for name in PAGES:
            visits = [
                (page.close(), took_s)[1] for page, took_s in (visit(context, origin, name) for _ in range(3))
            ]
            print(f"#/{name}: {statistics.median(visits):.2f} s, at most {max(visits):.2f} s", flush=True)
        alone, watched = [], []
        for _ in range(ROUNDS):
            time.sleep(2)
            alone.append(calls_per_s(cluster))
            pages = [visit(context, origin, name)[0] for name in PAGES]
            time.sleep(5)
            watched.append(calls_per_s(cluster))
            for page in pages:
                page.close()
        print(
            f"calls a second: {[round(each) for each in alone]} alone, {[round(each) for each in watched]} watched"
        )
        print(f"ten dashboards cost {1 - statistics.mean(watched) / statistics.mean(alone):.1%}")

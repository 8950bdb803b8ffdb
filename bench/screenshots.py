#!/usr/bin/env python3
"""Pictures of every page, into the directory given. The nodes are simulated, and the past hour is made up."""

import math
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from rota.model.dashboard_views import Amounts
from rota.store.db.sqlite import Sqlite
from rota.store.store import Store

from support.chromium import chromium
from support.clusters import Cluster

LOOKS = {
    "light": {"viewport": {"width": 1360, "height": 900}},
    "dark": {"viewport": {"width": 1360, "height": 900}, "color_scheme": "dark"},
    "phone": {"viewport": {"width": 390, "height": 844}},
}
# CPUs, gigabytes and GPUs that each holds at the end, and the minutes in which they had work
PAST = {"ada": (160, 640, 0, 0), "bob": (72, 288, 6, 14), "chen": (64, 128, 0, 33), "dara": (16, 64, 2, 47)}


def invent_the_past(home: Path) -> None:
    home.mkdir()
    time.sleep(15 - time.time() % 15)  # so that the real steps follow on
    store, now, chance = (
        Store(Sqlite(home / "rota.db"), home / "blobs"),
        int(time.time()) // 15 * 15,
        random.Random(1),
    )
    with store.database.transaction():
        for start in range(now - 3_600, now, 15):
            minute, sums = 60 - (now - start) / 60, {}
            for user, (cpus, gigabytes, gpus, since) in PAST.items():
                part = min(max(minute - since, 0) / 3, 1) * (
                    0.92 + 0.08 * math.sin(minute / 4 + cpus) * chance.random()
                )
                part *= 1 + (user == "ada") * 0.8 * max(min((35 - minute) / 20, 1), 0)
                sums[user] = Amounts(
                    15 * round(cpus * part), 15 * part * gigabytes * 2**30, 15 * round(gpus * part)
                )
            store.usage_history.add(15, start, sums, 0)
    store.database.close()


def submit_work(cluster: Cluster) -> None:
    people = {name: cluster.as_user(name, weight=2 if name == "ada" else 1) for name in PAST}
    work = [
        ("chen", "prepare-reads", 40, 0.2, 1e9, {}),
        ("dara", "calibrate", 12, 0.3, 4, {}),
        ("ada", "rate-sweep", 2_400, 4, 40, {"cpus": 2, "mem": "8G", "max_running": 80, "time": "2h"}),
        ("bob", "train-vit-large", 1, 9_000, 1e9, {"cpus": 48, "mem": "192G", "gpus": 4, "time": "12h"}),
        ("bob", "eval-checkpoints", 60, 7, 1e9, {"cpus": 12, "mem": "48G", "gpus": 1, "max_running": 2}),
        ("chen", "align-genomes", 1_000_000, 0.5, 3_000, {"mem": "2G", "max_running": 64}),
        ("dara", "notebook", 1, 9_000, 1e9, {"cpus": 16, "mem": "64G", "gpus": 2}),
        ("dara", "finetune", 1, 600, 1e9, {"cpus": 8, "gpus": 4, "time": "4h"}),
        ("ada", "plot-sweep", 1, 5, 1e9, {"after": "rate-sweep:any"}),
        ("chen", "call-variants", 24, 60, 1e9, {"hold": True}),
    ]
    for user, name, tasks, task_s, failing, options in work:
        env = {"TASK_S": task_s, "FAILING": failing}
        array = f"1-{tasks}" if tasks > 1 else None
        people[user].submit(
            ["python", "fit.py", "--seed", "{}"], name=name, array=array, env=env, cwd=cluster.cwd, **options
        )
        time.sleep(0.6)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        cluster, out = Cluster(Path(directory, "home"), directory), Path(sys.argv[1])
        invent_the_past(cluster.home)
        cluster.configure(shared_paths=directory)
        try:
            cluster.listen()
            cluster.join_simulated_nodes("node:8:32:0", "gpu:2:64:4")
            cluster.client.drain("node08")
            cluster.rota(
                "pools",
                "add",
                "hpc",
                "kind=command",
                "launch=true",
                "list=true",
                "terminate=true",
                "on_request=true",
            )
            submit_work(cluster)
            time.sleep(25)
            for look, options in LOOKS.items():
                page = browser.new_context(**options).new_page()
                page.on("pageerror", print)
                page.goto(cluster.client.web_link())
                for name in (
                    "",
                    "jobs",
                    "jobs/3",
                    "jobs/6",
                    "jobs/8",
                    "nodes",
                    "nodes/gpu01",
                    "pools",
                    "usage",
                ):
                    page.goto(f"{page.url.partition('#')[0]}#/{name}")
                    page.wait_for_timeout(900)
                    page.screenshot(
                        path=out / f"{look}-{name.replace('/', '-') or 'overview'}.png", full_page=True
                    )
                page.close()
            print(cluster.rota("top").stdout[:3_000])
        finally:
            cluster.close()

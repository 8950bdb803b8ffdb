"""Promise 8, on real processes: a graph ends with the right answer, whatever becomes of its client and its server."""

import signal
from collections import Counter

import pytest

import rota

from support.clusters import lines, until

PROGRAM = """
    import os, signal, time
    import numpy as np
    import rota

    def prepare(table):
        return table - table.mean(axis=0)

    def train(clean, seed):
        with open("{outside}/starts", "a") as starts:
            print(seed, file=starts)
        while seed >= 10 and not os.path.exists("{outside}/gate"):
            time.sleep(0.02)
        weights = np.random.default_rng(seed).normal(size=clean.shape[1])
        return {{"seed": seed, "loss": float(((clean @ weights) ** 2).mean()), "fitted": clean @ weights}}

    def choose(models):
        best = min(models, key=lambda model: model["loss"])
        return best["seed"], best["loss"], float(best["fitted"][-1])

    table = np.random.default_rng(0).random((100_000, 8))
    if os.environ.get("HERE"):
        print(choose([train(prepare(table), seed) for seed in range(20)]))
        raise SystemExit
    with rota.Executor(name="cpu") as cpu, rota.Executor(name="gpu", time="1h") as gpu:
        clean = cpu.submit(prepare, cpu.put(table))
        models = [gpu.submit(train, clean, seed=seed) for seed in range(20)]
        cpu.submit(choose, models)
        cpu.flush()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def join_two_nodes(fresh, lab, work, with_directory=None):
    """Neither sees the server's home, and only the one that is named sees `work`."""
    token = fresh.listen(at=f"{lab.address}:7684", prefix=lab.prefix)
    for host in ("h1", "h2"):
        paths = fresh.home if host == with_directory else f"{work} {fresh.home}"
        hidden = f'for path in {paths}; do mount -t tmpfs tmpfs $path; done; cd /; exec "$@"'
        fresh.join(
            host, token, "--cpus", "1", prefix=[*lab.beside(host), "unshare", "-m", "sh", "-ec", hidden, "sh"]
        )
    fresh.cwd = work


def test_a_graph_ends_on_two_nodes_with_no_shared_disk_although_client_and_server_are_killed(fresh, lab):
    (work := fresh.cwd / "work").mkdir()
    (outside := fresh.cwd / "outside").mkdir()  # only for the test to watch and to steer
    join_two_nodes(fresh, lab, work)
    program = PROGRAM.format(outside=outside)
    fresh.python(program, status=-signal.SIGKILL)

    until(lambda: fresh.client.show("gpu").tasks.succeeded == 10)
    fresh.kill("server")
    (outside / "gate").touch()
    fresh.listen(prefix=lab.prefix)
    until(lambda: fresh.client.show("cpu").tasks.succeeded == 2)
    with rota.Executor.attach("cpu", home=fresh.home) as attached:
        answer = attached.futures[-1].result()

    assert Counter(lines(outside / "starts")) == Counter(map(str, range(20)))
    assert {attempt.node for attempt in fresh.client.attempts("gpu")} == {"h1", "h2"}
    assert f"{answer}\n" == fresh.python(program, env={"HERE": "1"}).stdout


THROUGH_FILES = """
    import os, signal, time
    from pathlib import Path
    import rota

    def prepare():
        while not os.path.exists("{outside}/dead"):
            time.sleep(0.02)
        Path("clean.csv").write_text("new")
        os.remove("obsolete")
        return "clean.csv"

    def train(clean, seed):
        while seed >= 4 and not os.path.exists("{outside}/gate"):
            time.sleep(0.02)
        Path(f"model{{seed}}").write_text(Path(clean).read_text())
        with open("scores.csv", "a") as scores:
            print(seed, file=scores)
        return f"model{{seed}}"

    def choose(models):
        scores = sorted(Path("scores.csv").read_text().split())
        Path("scores.csv").write_text(" ".join(scores))
        return {{Path(model).read_text() for model in models}}, scores, os.path.exists("obsolete")

    with rota.Executor(name="cpu") as cpu, rota.Executor(name="gpu") as gpu:
        clean = cpu.using("h1").submit(prepare)
        models = [gpu.using(f"h{{seed % 2 + 1}}").submit(train, clean, seed) for seed in range(8)]
        cpu.using("h2").submit(choose, models)
        cpu.flush()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("with_directory", [None, "h1", "h2"])
def test_stages_talk_through_files_although_client_and_server_are_killed(fresh, lab, with_directory):
    (work := fresh.cwd / "work").mkdir()
    (outside := fresh.cwd / "outside").mkdir()
    for name in ("clean.csv", "obsolete"):
        (work / name).write_text("old")
    join_two_nodes(fresh, lab, work, with_directory)
    fresh.python(THROUGH_FILES.format(outside=outside), status=-signal.SIGKILL)
    (outside / "dead").touch()

    until(lambda: fresh.client.show("gpu").tasks.finished == 4)
    fresh.kill("server")
    (outside / "gate").touch()
    fresh.listen(prefix=lab.prefix)
    until(lambda: fresh.client.show("cpu").tasks.finished == 2)
    with rota.Executor.attach("cpu", home=fresh.home) as attached:
        assert attached.futures[-1].result() == ({"new"}, list("01234567"), False)

    landed = {path.name: path.read_text() for path in work.iterdir() if path.suffix != ".py"}
    models = {f"model{seed}": "new" for seed in range(8)}
    assert landed == {"clean.csv": "new", "scores.csv": "0 1 2 3 4 5 6 7", **models}

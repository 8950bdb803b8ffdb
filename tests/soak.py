"""Real processes in network namespaces, killed and cut off while they work. `python tests/soak.py TASKS` runs it."""

import contextlib
import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import rota

from harness import ROTA, Cluster, lines, until
from wires import Wires

_JOBS, _LOST_AFTER_S = 9, 6
_NODES = ("a", "b")
# It may be killed anywhere. Started again, it takes up the job that it had got to.
_CLIENT = """
import json, os, sys, time, rota
def work(number):
    with open("ran", "a") as file:
        print(number, file=file)
    time.sleep(0.002)
    return number, os.urandom(4).hex()
jobs, each = map(int, sys.argv[1:])
for job in range(jobs):
    if not os.path.exists(name := f"calls-{job}"):
        with rota.Executor.attach(name) if rota.Client().ls(name=name) else rota.Executor(name=name) as executor:
            futures = list(executor.futures) if rota.Client().ls(name=name) else []
            futures += [executor.submit(work, job * each + n) for n in range(len(futures), each)]
            results = [future.result() for future in futures]
        with open("partial", "w") as file:
            json.dump(results, file)
        os.rename("partial", name)
"""


class Soak:
    def __init__(self, cluster, wires, tasks):
        self._cluster, self._wires, self._each = cluster, wires, tasks // (_JOBS + 1)
        self._chance, self.faults, self._agents = random.Random(1), Counter(), {}

    def run(self, pause_s):
        cluster = self._cluster
        cluster.configure(lost_after=f"{_LOST_AFTER_S}s", bench="1s", log_file="log")
        self._ticket = cluster.listen(
            at=f"{self._wires.addresses['server']}:7682", prefix=self._wires.on("server")
        )
        self._token = cluster.client.login_token()
        for node in _NODES:
            (cluster.cwd / f"scratch-{node}").mkdir()
            self._start_agent(node)
            until(lambda node=node: cluster.node_state(node) == "up")
        commands = cluster.shell("echo $ROTA_TASK", array=f"1-{self._each}", max_running=1)
        self._start_client()
        while self._client.poll() is None:
            time.sleep(self._chance.uniform(0, 2 * pause_s))
            turn = self._chance.sample(
                [self._server, self._agent, self._runner, self._kill_client, self._partition], 5
            )
            fault = min(
                turn, key=lambda each: self.faults[each.__name__] * (4 if each == self._partition else 1)
            )
            self.faults[fault.__name__] += fault() is not False
        assert self._client.returncode == 0
        assert cluster.client.wait(commands, timeout=600).state == "succeeded"
        assert cluster.client.output(commands).split() == [str(n + 1) for n in range(self._each)]
        self._check_results()
        self._check_that_nothing_is_left()
        return len(lines(cluster.cwd / "ran")) - _JOBS * self._each

    def _start_agent(self, node):
        options = [
            self._ticket,
            "--name",
            node,
            "--cpus",
            2,
            "--scratch",
            self._cluster.cwd / f"scratch-{node}",
        ]
        self._agents[node] = self._cluster.spawn(
            "agent",
            *options,
            program=[*self._wires.on(node), *ROTA],
            env={"ROTA_HOME": str(self._cluster.cwd / f"home-{node}")},
            stderr=subprocess.DEVNULL,
        )

    def _start_client(self):
        cluster, program = self._cluster, [*self._wires.on("client"), sys.executable]
        self._client = cluster.spawn(
            cluster.script(_CLIENT), _JOBS, self._each, program=program, env={"ROTA_TOKEN": self._token}
        )

    def _server(self):
        self._cluster.kill("server")
        self._cluster.listen(prefix=self._wires.on("server"))

    def _agent(self):
        self._agents[node := self._chance.choice(_NODES)].kill()
        self._agents[node].wait()
        self._start_agent(node)

    def _runner(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            found = [
                p
                for p in self._wires.processes(*_NODES)
                if "rota.runner.main" in str(p.cmdline()) and p.children()
            ]
            return bool(found) and self._chance.choice(found).kill()
        return False

    def _kill_client(self):
        if self._client.poll() is not None:
            return False
        self._client.kill()
        self._client.wait()
        return self._start_client()

    def _partition(self):
        """Every other one lasts until the node is declared lost."""
        is_long = self.faults["_partition"] % 2
        self._wires.cut(host := self._chance.choice(_NODES if is_long else (*_NODES, "server", "client")))
        until(lambda: self._cluster.node_state(host) == "lost", 60) if is_long else time.sleep(2)
        self._wires.heal(host)

    def _check_results(self):
        """The client saw the very result that a later reader gets."""
        for job in range(_JOBS):
            seen = json.loads((self._cluster.cwd / f"calls-{job}").read_text())
            assert [number for number, _ in seen] == list(range(job * self._each, (job + 1) * self._each))
            with rota.Executor.attach(f"calls-{job}", home=self._cluster.home) as executor:
                assert [list(future.result()) for future in executor.futures] == seen

    def _check_that_nothing_is_left(self):
        cluster = self._cluster
        until(
            lambda: [(node.state, node.cpus_used) for node in cluster.client.nodes()] == [("up", 0)] * 2, 90
        )
        until(
            lambda: (
                not [*cluster.cwd.glob("home-*/joined/*/**/journal"), *cluster.cwd.glob("scratch-*/*slot*")]
            )
        )
        for agent in self._agents.values():
            agent.terminate()
        cluster.client.down()
        until(lambda: not self._wires.processes(*self._wires.addresses), 60)
        assert [path for path in cluster.cwd.glob("scratch-*/**/*") if not path.is_dir()] == []
        with contextlib.closing(sqlite3.connect(cluster.home / "rota.db")) as database:
            assert database.execute("SELECT id FROM slots WHERE ended_at IS NULL").fetchall() == []
            rows = database.execute("SELECT job, first, stop FROM attempts WHERE final").fetchall()
        results = Counter((job, task) for job, first, stop in rows for task in range(first, stop))
        assert (len(results), set(results.values())) == ((_JOBS + 1) * self._each, {1})


def soak(directory, tasks, pause_s):
    """Gives the faults, and how many calls ran again."""
    with (
        Wires("server", "client", *_NODES) as wires,
        contextlib.closing(Cluster(directory / "home", directory)) as cluster,
    ):
        made = Soak(cluster, wires, tasks)
        return made.faults, made.run(pause_s)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        started = time.monotonic()
        faults, reruns = soak(Path(place), int(sys.argv[1]), 0.7)
    print(
        f"{sys.argv[1]} tasks in {time.monotonic() - started:.0f} s, each with one result; {reruns} calls ran again"
    )
    print(dict(faults))
    if faults.total() - faults["_partition"] < 50:
        sys.exit("the tasks ended before 50 kills; run more of them")

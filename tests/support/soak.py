"""Real processes in network namespaces, killed, cut off and starved while they work.

`python -m support.soak TASKS`, in tests/, runs it.
"""

import contextlib
import json
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import rota

from support import small_disks
from support.clusters import ROTA, Cluster, is_runner, lines, until
from support.network_namespaces import Network

_REFUSED = 75  # the client's status when the server had no room for its calls, or was away at its start
_JOBS, _LOST_AFTER_S = 9, 6
_NODES = ("a", "b")
# It may be killed anywhere. Started again, it takes up the job that it had got to.
_CLIENT = """
import json, os, sys, time, rota
def work(number):
    with open("ran", "a") as file:
        print(number, file=file)
    time.sleep(0.002)
    return number, os.urandom(4).hex(), bytes(300_000 * (number % 250 == 0)) + os.urandom(4)
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def or_leave(action):
    try:
        return action()
    except rota.RefusedError as error:
        if error.code != "disk_full":
            raise
        os._exit(75)
def take_up(name):
    try:
        if not rota.Client().ls(name=name):
            return or_leave(lambda: rota.Executor(name=name)), []
        executor = rota.Executor.attach(name)
        return executor, list(executor.futures)
    except rota.UnreachableError:  # a new request waits for the server for only ten seconds
        os._exit(75)
jobs, each = map(int, sys.argv[1:])
for job in range(jobs):
    await_file(f"go-{job}")
    if not os.path.exists(name := f"calls-{job}"):
        executor, futures = take_up(name)
        with executor:
            futures += or_leave(lambda: [executor.submit(work, job * each + n) for n in range(len(futures), each)])
            results = or_leave(lambda: [[n, word, data[-4:].hex()] for n, word, data in (f.result() for f in futures)])
        with open("partial", "w") as file:
            json.dump(results, file)
        os.rename("partial", name)
await_file(f"go-{jobs}")
"""


class Soak:
    def __init__(self, cluster, network, small_disks, tasks):
        self._disks = small_disks
        self._cluster, self._network, self._each = cluster, network, tasks // (_JOBS + 1)
        self._chance, self.faults, self._agents = random.Random(1), Counter(), {}

    def run(self, pause_s):
        cluster = self._cluster
        cluster.configure(lost_after=f"{_LOST_AFTER_S}s", bench="1s", log_file="log")
        self._join_token = cluster.listen(
            at=f"{self._network.addresses['server']}:7682", prefix=self._network.on("server")
        )
        self._token = cluster.client.login_token()
        for node in _NODES:
            (self._disks[node].path / "scratch").mkdir()
            self._start_agent(node)
            until(lambda node=node: cluster.node_state(node) == "up")
        commands = cluster.shell("echo $ROTA_TASK", array=f"1-{self._each}", max_running=1)
        self._start_client()
        rare = [
            self._partition,
            self._full_server,
            self._full_node,
            self._starved_server,
            self._starved_agent,
        ]
        kinds = [self._server, self._agent, self._runner, self._kill_client, *rare]
        while self._client.poll() in (None, _REFUSED):
            if self._client.returncode == _REFUSED:
                self._start_client()
            (
                cluster.cwd / f"go-{len(+self.faults)}"
            ).touch()  # so that the work outlasts a fault of each kind
            time.sleep(self._chance.uniform(0, 2 * pause_s))
            turn = self._chance.sample(kinds, len(kinds))
            fault = min(turn, key=lambda each: self.faults[each.__name__] * (4 if each in rare else 1))
            self.faults[fault.__name__] += fault() is not False
        assert self._client.returncode == 0
        assert cluster.client.wait(commands, timeout=600).state == "succeeded"
        assert cluster.client.output(commands).split() == [str(n + 1) for n in range(self._each)]
        self._check_results()
        self._check_that_nothing_is_left()
        return len(lines(cluster.cwd / "ran")) - _JOBS * self._each

    def _start_agent(self, node):
        options = [
            self._join_token,
            "--name",
            node,
            "--cpus",
            2,
            "--scratch",
            self._disks[node].path / "scratch",
        ]
        with self._log(node).open("w") as log:
            self._agents[node] = self._cluster.spawn(
                "agent",
                *options,
                program=[*self._network.on(node), *ROTA],
                env={"ROTA_HOME": str(self._disks[node].path / "home")},
                stderr=log,
            )

    def _start_client(self):
        cluster, program = self._cluster, [*self._network.on("client"), sys.executable]
        self._client = cluster.spawn(
            cluster.script(_CLIENT), _JOBS, self._each, program=program, env={"ROTA_TOKEN": self._token}
        )

    def _server(self):
        assert self._cluster.server.poll() is None
        self._cluster.kill("server")
        self._cluster.listen(prefix=self._network.on("server"))

    def _agent(self, node=None):
        node = node or self._chance.choice(_NODES)
        assert self._agents[node].poll() is None, self._log(node).read_text()
        self._agents[node].kill()
        self._agents[node].wait()
        self._start_agent(node)

    def _runner(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            found = [p for p in self._network.processes(*_NODES) if is_runner(p) and p.children()]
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
        self._network.cut(host := self._chance.choice(_NODES if is_long else (*_NODES, "server", "client")))
        until(lambda: self._cluster.node_state(host) == "lost", 60) if is_long else time.sleep(2)
        self._network.heal(host)

    def _full_server(self):
        self._fill(self._disks["server"], self._server)

    def _full_node(self):
        self._fill(self._disks[node := self._chance.choice(_NODES)], lambda: self._agent(node))

    def _fill(self, disk, restart):
        """Every other time its daemon has to start on the full disk."""
        disk.fill()
        time.sleep(2)
        if (self.faults["_full_server"] + self.faults["_full_node"]) % 2:
            restart()
        disk.fill()
        time.sleep(2)
        disk.clear()

    def _starved_server(self):
        self._starve(self._cluster.server.pid)

    def _starved_agent(self):
        node = self._chance.choice(_NODES)
        # One that is yet to join would fail to start, and say so.
        until(lambda: "joined the cluster" in self._log(node).read_text())
        self._starve(self._agents[node].pid)

    def _log(self, node):
        return self._cluster.cwd / f"agent-{node}.log"

    def _starve(self, pid):
        with small_disks.starved(pid, self._chance.choice([0, 0, 2])):
            time.sleep(3)

    def _check_results(self):
        """The client saw the very result that a later reader gets."""
        for job in range(_JOBS):
            seen = json.loads((self._cluster.cwd / f"calls-{job}").read_text())
            assert [number for number, *_ in seen] == list(range(job * self._each, (job + 1) * self._each))
            with rota.Executor.attach(f"calls-{job}", home=self._cluster.home) as executor:
                results = (future.result() for future in executor.futures)
                assert [[number, word, data[-4:].hex()] for number, word, data in results] == seen

    def _check_that_nothing_is_left(self):
        cluster = self._cluster
        until(
            lambda: [(node.state, node.cpus_used) for node in cluster.client.nodes()] == [("up", 0)] * 2, 90
        )
        until(
            lambda: (
                not [
                    *cluster.cwd.glob("disk-*/home/joined/*/**/journal"),
                    *cluster.cwd.glob("disk-*/scratch/rota-*"),
                ]
            )
        )
        for agent in self._agents.values():
            agent.terminate()
        cluster.client.down()
        until(lambda: not self._network.processes(*self._network.addresses), 60)
        assert [path for path in cluster.cwd.glob("disk-*/scratch/**/*") if not path.is_dir()] == []
        with contextlib.closing(sqlite3.connect(cluster.home / "rota.db")) as database:
            assert database.execute("SELECT id FROM slots WHERE ended_at IS NULL").fetchall() == []
            rows = database.execute("SELECT job, first, stop FROM attempts WHERE final").fetchall()
        results = Counter((job, task) for job, first, stop in rows for task in range(first, stop))
        assert (len(results), set(results.values())) == ((_JOBS + 1) * self._each, {1})


def soak(directory, tasks, pause_s):
    """Gives the faults, and how many calls ran again."""
    with contextlib.ExitStack() as stack:
        small = {
            host: stack.enter_context(small_disks.SmallDisk(directory / f"disk-{host}", size))
            for host, size in {"server": "400M", **dict.fromkeys(_NODES, "50M")}.items()
        }
        network = stack.enter_context(Network("server", "client", *_NODES))
        cluster = stack.enter_context(contextlib.closing(Cluster(small["server"].path / "home", directory)))
        made = Soak(cluster, network, small, tasks)
        return made.faults, made.run(pause_s)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        started = time.monotonic()
        faults, reruns = soak(Path(place), int(sys.argv[1]), 0.7)
    print(
        f"{sys.argv[1]} tasks in {time.monotonic() - started:.0f} s, each with one result; {reruns} calls ran again"
    )
    print(dict(faults))
    if sum(faults[kill] for kill in ("_server", "_agent", "_runner", "_kill_client")) < 50:
        sys.exit("the tasks ended before 50 kills; run more of them")

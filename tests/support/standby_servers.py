"""Two servers on one PostgreSQL, with a node and a client, each in a network namespace."""

import contextlib
import json
import subprocess
import sys
import time

from engines import postgres
from support.clusters import ROTA, Cluster, lines, until
from support.network_namespaces import Network

# Each call notes that it ran. The first holds its slot throughout, and the rest stream through the other.
_PROGRAM = """
import os, time, rota
def work(number):
    with open("ran", "a") as file:
        print(number, file=file)
    while number == 0 and not os.path.exists("gate"):
        time.sleep(0.02)
    return number
with rota.Executor() as executor:
    first, number = executor.submit(work, 0), 0
    while not os.path.exists("gate"):
        number += 1
        assert executor.submit(work, number).result() == number
        with open("collected", "a") as file:
            print(number, file=file)
        time.sleep(0.02)
    print(first.result(), number)
"""


class StandbyServers:
    def __init__(self, directory):
        self.directory = directory

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.network = network = stack.enter_context(Network("db", "one", "two", "node"))
            self.postgres = stack.enter_context(postgres.Lab(network.on("db"), network.addresses["db"]))
            (storage := self.directory / "storage").mkdir()
            both = [network.addresses[host] for host in ("one", "two")]
            settings = {"database": self.postgres.new_database(), "storage": str(storage), "advertise": both}
            self.servers = {host: Cluster(self.directory / host, self.directory) for host in ("one", "two")}
            for cluster in self.servers.values():
                stack.callback(cluster.close)
                cluster.home.mkdir()
                text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
                (cluster.home / "rota.toml").write_text(text + 'log_file = "log"')
            first = self.servers["one"]
            first.join(
                "far",
                first.listen(at=":7682", prefix=network.on("one")),
                "--cpus",
                2,
                prefix=network.on("node"),
            )
            self.stand_by("two")
            self._token = first.client.login_token()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        (self.directory / "gate").touch()
        for cluster in self.servers.values():
            if cluster.server.poll() is None:
                cluster.server.kill()
                cluster.server.wait()
            cluster.client.down = lambda cancel: None
        self._stack.close()

    def log(self, host):
        return lines(self.servers[host].home / "log")

    def stand_by(self, host):
        cluster, before = self.servers[host], len(self.log(host))
        cluster.server = cluster.spawn(
            "server", "--listen", ":7682", program=[*self.network.on(host), *ROTA], stdout=subprocess.DEVNULL
        )
        until(lambda: any("standing by" in line for line in self.log(host)[before:]))

    def start_work(self):
        cluster, program = self.servers["one"], [*self.network.on("node"), sys.executable]
        self._client = cluster.spawn(
            cluster.script(_PROGRAM), program=program, env={"ROTA_TOKEN": self._token}, stdout=subprocess.PIPE
        )
        self.seconds_until_work_resumes()

    def seconds_until_work_resumes(self):
        """Until the client has had a call go all the way round that it had not yet made."""
        started, before = time.monotonic(), len(lines(self.directory / "collected"))
        until(lambda: len(lines(self.directory / "collected")) >= before + 3, 60)
        return time.monotonic() - started

    def check_that_each_call_ran_once(self):
        (self.directory / "gate").touch()
        first, last = map(int, self._client.communicate(timeout=60)[0].split())
        assert first == 0 and sorted(map(int, lines(self.directory / "ran"))) == list(range(last + 1))

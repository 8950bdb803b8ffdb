"""What every kind of pool must do, each on its real engine, through a personal cluster as a user would have."""

import importlib
import json
import subprocess
import sys

import pytest

from rota.model.cluster.pools import CLOUD_KINDS

from engines.login_node import LoginCluster
from support.clusters import gate, lines, until

KINDS = ["command", "slurm", "newer_slurm", "gridengine", "htcondor", "kubernetes", "ray", "openstack"]
PROGRAM = """
import os, sys, rota

def work(number):
    return number * number, os.environ["ROTA_NODE"]

with rota.Executor(on=sys.argv[1]) as executor:
    squares, nodes = zip(*executor.map(work, range(2_000)))
print(sum(squares), *sorted({node.rpartition("-")[0] for node in nodes}))
"""


class Login(LoginCluster):
    def __init__(self, lab):
        super().__init__(lab)
        if lab.settings["kind"] == "command":
            self.configure(listen="127.0.0.1")

    def add_pool(self, **more):
        self.put_pool("lab", self.lab.settings | more)

    def submit(self, code, *options):
        return super().submit(code, "--pool", "lab", *options)


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=pytest.mark.xdist_group(f"contract-{kind}")) for kind in KINDS],
)
def lab(need, request):
    need(module := importlib.import_module(f"engines.{request.param}"))
    with module.Lab() as lab:
        yield lab


@pytest.fixture
def login(lab):
    login = Login(lab)
    yield login
    login.close()
    until(lambda: not lab.queue(), 100)


def test_the_same_program_finishes_and_the_engines_queue_is_empty_afterwards(login, lab):
    login.add_pool()
    said = login.rota(login.script(PROGRAM), lab.settings["kind"], program=[sys.executable]).stdout
    assert said.split() == [str(sum(number * number for number in range(2_000))), "lab"]
    until(lambda: not lab.queue() and not login.json("pools")[0]["machines"], 100)
    assert len(login.json("nodes")) == 1


def test_a_task_whose_machine_the_engine_kills_runs_again_and_no_token_shows(login, lab):
    login.add_pool(max_machines=1)
    job = login.submit(f"echo $ROTA_NODE >> {login.cwd}/ran; {gate(login.cwd / 'gate')}")
    until(lambda: lines(login.cwd / "ran"), 100)
    assert "rota-join-" not in lab.seen_by_others()
    lab.kill(*lab.queue())
    until(lambda: lines(login.cwd / "ran") == ["lab-1", "lab-2"], 120)
    (login.cwd / "gate").touch()
    login.rota("wait", job)
    assert [attempt["cause"] for attempt in login.json("show", job)["attempts"]] == ["node_lost", "success"]


def test_a_machine_is_adopted_if_the_server_dies_mid_launch_and_another_clusters_is_untouched(login, lab):
    other = Login(lab)
    try:
        other.add_pool(min_machines=1)
        [theirs] = until(lab.queue, 100)
        login.add_pool()
        # The server is killed from within its own launch, after the engine has the machine and before it is told.
        login.rota("down")
        dying = login.script(f"""
            import os, sys
            from rota.cli.main import main
            from rota.pools import kinds
            kind = kinds.module_of("{lab.settings["kind"]}")
            launch = kind.Kind.launch
            kind.Kind.launch = lambda *arguments: (launch(*arguments), os.kill(os.getpid(), 9))
            main()
        """)
        server = login.spawn(dying, "server", program=[sys.executable], stderr=subprocess.DEVNULL)
        until(lambda: 'personal":false' in login.lock("server").read_text())
        job = login.submit("echo $ROTA_NODE", "--hold")
        login.spawn("release", job, stderr=subprocess.DEVNULL)
        server.wait(60)
        until(lambda: len(lab.queue()) == 2, 100)
        login.spawn("server", stderr=subprocess.DEVNULL)
        until(lambda: login.pid("server"))
        login.rota("wait", job)
        assert login.rota("logs", job).stdout == "lab-1\n"
        until(lambda: lab.queue() == [theirs], 100)
    finally:
        other.close()


def test_a_refusal_is_the_jobs_reason_and_the_test_names_its_step(login, lab):
    settings, said = lab.refused
    login.add_pool(**settings)
    job = login.submit("true")
    until(lambda: said in (login.json("show", job)["message"] or ""), 100)
    login.rota("cancel", job)
    until(lambda: not login.json("pools")[0]["machines"], 100)
    login.add_pool(**settings, **{} if lab.settings["kind"] in CLOUD_KINDS else {"queue_timeout": "5s"})
    *_, last = json.loads(login.rota("pools", "test", "lab", "--json", status=1).stdout)
    assert last["name"] in ("launch", "start", "join") and said in last["message"]


def test_a_test_goes_through_every_step_and_a_failed_listing_takes_no_machine_away(login, lab):
    login.add_pool(max_machines=1)
    steps = json.loads(login.rota("pools", "test", "lab", "--json").stdout)
    assert [step["name"] for step in steps] == ["list", "launch", "start", "join", "run", "stop"]
    job = login.submit(f"echo $ROTA_NODE >> {login.cwd}/ran; {gate(login.cwd / 'gate')}")
    until(lambda: lines(login.cwd / "ran"), 100)
    with lab.unreachable():
        until(lambda: login.json("pools")[0]["state"] == "unreachable", 100)
    (login.cwd / "gate").touch()
    login.rota("wait", job)
    assert lines(login.cwd / "ran") == ["lab-2"]


def test_what_the_setup_changes_reaches_tasks(login, lab):
    tools = login.cwd / "tools"
    tools.mkdir()
    (tools / "tool").write_text('#!/bin/sh\necho "$MODE $KEPT $(umask)"\n')
    (tools / "tool").chmod(0o755)
    login.add_pool(setup=[f"export PATH={tools}:$PATH MODE=fast KEPT=setup", "umask 027"])
    said = login.rota("run", "--pool", "lab", "--env", "KEPT=job", "--", "tool").stdout
    assert said == "fast job 0027\n"


def test_it_runs_with_no_set_up_and_nothing_on_the_login_node(login, lab):
    settings = {"on": lab.settings | {"max_machines": 1}, "time": "2m", "mem": "200M"}
    code = f"""
        import rota
        client = rota.Client()
        job = client.run(["sh", "-c", "echo $ROTA_NODE"], array="1-3", **{settings!r})
        print(job.state, *set(client.output(job).split()))
    """
    state, node = login.python(code).stdout.split()
    assert state == "succeeded" and node.startswith(lab.settings["kind"])
    [pool] = login.json("pools")
    lifetime_s = None if lab.settings["kind"] in CLOUD_KINDS else 5 * 60  # which has no queue to get through
    assert pool["spec"]["on_request"] and pool["spec"]["lifetime_s"] == lifetime_s

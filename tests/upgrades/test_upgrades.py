"""Upgrades in mid-work, from a real installation of the previous release."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rota
from rota.host import locks
from rota.model.version import PREVIOUS_VERSION, VERSION

from engines.command import Lab as Site
from support.clusters import alive, commands_below, gate, lines, pids, until

PREVIOUS_PYTHON = os.environ.get("PREVIOUS_PYTHON")
OLD = [PREVIOUS_PYTHON, "-m", "rota"]
WAITS = f"waiting for its upgrade from rota {PREVIOUS_VERSION} to {VERSION}"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not PREVIOUS_PYTHON, reason="PREVIOUS_PYTHON names no installation of the previous release"
    ),
]

_CALLS = """
import os, time, warnings, rota

def call(n):
    with open("calls", "a") as file:
        print(n, file=file)
    print("call", n)
    while not os.path.exists("gate"):
        time.sleep(0.02)
    warnings.warn("no convergence")
    if n == 2:
        raise KeyError(n)
    return bytes(n * 100_000)

with rota.Executor(name="calls", max_running=1) as executor:
    futures = [executor.submit(call, n) for n in range(1, 5)]
    print([repr(future.exception() or len(future.result())) for future in futures])
"""


class Workload:
    """A sweep and an Executor's calls, from the previous release. The first task of each waits at the gate."""

    def __init__(self, cluster, python=PREVIOUS_PYTHON):
        self.cluster, self._rota = cluster, [python, "-m", "rota"]
        code = f"echo $PPID >> runners; echo before $ROTA_TASK; {gate()}; echo after $ROTA_TASK"
        options = ["--name", "sweep", "--array", "1-3", "--max-running", "1"]
        self._run = self._start("run", *options, "--", "sh", "-c", code, program=self._rota)
        [self.first_runner] = pids(cluster.cwd / "runners")
        self._executor = self._start(cluster.script(_CALLS), program=[python])
        until(lambda: lines(cluster.cwd / "calls"))

    def _start(self, *args, program):
        return self.cluster.spawn(*args, program=program, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def open_gate(self):
        (self.cluster.cwd / "gate").touch()

    def finish(self):
        """The clients that were waiting all along get everything, and nothing has run twice."""
        self.open_gate()
        cluster, printed = self.cluster, "".join(f"before {n}\nafter {n}\n" for n in (1, 2, 3))
        stdout, stderr = self._executor.communicate(timeout=120)
        assert stdout == "['100000', 'KeyError(2)', '300000', '400000']\n", stderr
        stdout, stderr = self._run.communicate(timeout=120)
        assert (self._run.returncode, stdout) == (0, printed), stderr
        assert (len(lines(cluster.cwd / "runners")), lines(cluster.cwd / "calls")) == (
            3,
            ["1", "2", "3", "4"],
        )
        assert cluster.causes("sweep") == ["success"] * 3
        assert {attempt.attempt for attempt in cluster.client.attempts("calls")} == {1}
        assert cluster.client.output("sweep") == printed
        assert cluster.client.output("calls").count("call ") >= 4


def versions(cluster):
    return [locks.last_holder(cluster.lock(daemon)).version for daemon in ("server", "agent")]


def start_old(cluster, daemon, *options):
    process = cluster.spawn(daemon, *options, program=OLD, stderr=subprocess.DEVNULL)
    until(lambda: cluster.pid(daemon) == process.pid)
    return process


def stop(process):
    process.terminate()
    process.wait()


def old_submit(cluster, *args):
    return int(cluster.rota("submit", *args, program=OLD).stdout)


class Installation:
    """An environment whose rota is replaced as pip does it: the old files go, and the new ones take their paths."""

    def __init__(self, directory):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
        [packages] = directory.glob("lib/python*/site-packages")
        (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        self.python, self._package = str(directory / "bin/python"), packages / "rota"
        [previous] = Path(PREVIOUS_PYTHON).parents[1].glob("lib/python*/site-packages/rota")
        shutil.copytree(previous, self._package)

    def upgrade(self, cluster):
        # The old agent imports its gauges a second after its start, and dies if the files are gone just then.
        until(lambda: cluster.json("nodes", program=[self.python, "-m", "rota"])[0]["load"] is not None)
        shutil.rmtree(self._package)
        shutil.copytree(Path(rota.__file__).parent, self._package, copy_function=shutil.copy)


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path / "venv")


def test_pip_install_over_a_running_personal_cluster_and_then_any_command(fresh, installation):
    work = Workload(fresh, installation.python)
    installation.upgrade(fresh)
    assert versions(fresh) == [PREVIOUS_VERSION] * 2
    fresh.rota("nodes", program=[installation.python, "-m", "rota"])
    assert versions(fresh) == [VERSION] * 2 and alive(work.first_runner)
    work.finish()
    assert work.first_runner not in pids(fresh.cwd / "runners")[1:]


def test_pip_install_over_a_running_personal_cluster_and_then_nothing(fresh, installation):
    """The old daemons start runners, and the old runners start workers, from the new files."""
    code = """
        import os, time, rota

        def crash():
            open("started", "w").close()
            while not os.path.exists("gate"):
                time.sleep(0.02)
            os._exit(3)

        with rota.Executor(max_running=1) as executor:
            crashed, after = executor.submit(crash), executor.map(abs, [-1, -2])
            print(crashed.exception().cause, *after)
    """
    python, pipe = installation.python, subprocess.PIPE
    executor = fresh.spawn(fresh.script(code), program=[python], stdout=pipe, stderr=pipe)
    until((fresh.cwd / "started").exists)
    old = [python, "-m", "rota"]
    for earlier in (1, 2, 3):  # the last gets a runner that starts after the upgrade, and not a spare one
        fresh.rota(
            "submit", "--after", f"{earlier}:any", "--", "sh", "-c", "echo $ROTA_JOB >> ran", program=old
        )
    installation.upgrade(fresh)
    (fresh.cwd / "gate").touch()
    stdout, stderr = executor.communicate(timeout=120)
    assert stdout == "exit_code 1 2\n", stderr
    until(lambda: lines(fresh.cwd / "ran") == ["2", "3", "4"])
    assert versions(fresh) == [PREVIOUS_VERSION] * 2


def test_down_stops_no_task_whichever_release_starts_the_cluster_next(fresh):
    job = old_submit(fresh, "--", "sh", "-c", f"echo $$ >> pids; {gate()}; echo old")
    pids(fresh.cwd / "pids")
    assert fresh.json("down")["running_tasks"] == 1
    newer = fresh.shell(f"echo $$ >> pids; {gate()}; echo new")
    tasks = pids(fresh.cwd / "pids", 2)
    fresh.rota("down")
    # Another environment still has the previous release. Its server may refuse the database, but its agent starts.
    agent = start_old(fresh, "agent")
    until(
        lambda: len(list(fresh.home.glob("nodes/*/runners/*/socket"))) > 2
    )  # its spare, after it has adopted
    stop(agent)
    assert all(map(alive, tasks))
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", job, newer)
    assert [(fresh.causes(key), fresh.client.output(key)) for key in (job, newer)] == [
        (["success"], "old\n"),
        (["success"], "new\n"),
    ]


def test_a_new_server_that_takes_over_a_personal_cluster_replaces_its_agent(fresh):
    work = Workload(fresh)
    fresh.server = fresh.spawn("server", stderr=subprocess.DEVNULL)
    until(lambda: versions(fresh) == [VERSION] * 2)
    work.finish()


def test_the_server_first_and_the_agent_later(fresh):
    server, agent = start_old(fresh, "server"), start_old(fresh, "agent", "--cpus", "2")
    work = Workload(fresh)
    stop(server)
    fresh.start_server()
    until(lambda: fresh.node_state() == "draining")
    work.open_gate()
    until(lambda: fresh.node_state() == "drained")
    assert [fresh.client.show(name).tasks.succeeded for name in ("sweep", "calls")] == [1, 1]
    assert fresh.client.output("sweep") == "before 1\nafter 1\n"
    for program in (OLD, [sys.executable, "-m", "rota"]):
        assert WAITS in fresh.rota("nodes", program=program).stdout
        assert WAITS in fresh.rota("why", "sweep", program=program).stdout
    stop(agent)
    fresh.start_agent()
    work.finish()


def test_the_agent_first_and_the_server_later(fresh):
    server, agent = start_old(fresh, "server"), start_old(fresh, "agent", "--cpus", "2")
    work = Workload(fresh)
    stop(agent)
    fresh.start_agent("--cpus", "3")
    assert fresh.rota("run", "--", "echo", "meanwhile", program=OLD).stdout == "meanwhile\n"
    calls = "import rota, warnings\nwith rota.Executor() as e: print(e.submit(warnings.warn, 'w').result())"
    assert fresh.rota("-c", calls, program=[PREVIOUS_PYTHON]).stdout == "None\n"
    said = fresh.rota("submit", "--", "true", status=1).stderr
    assert f"the server is rota {PREVIOUS_VERSION}" in said and f"from rota {VERSION}" in said
    assert len(json.loads(fresh.rota("ls", "--all", "--json").stdout)) == 4
    stop(server)
    fresh.start_server()
    work.finish()


def test_forked_calls_finish_below_their_old_setup_and_the_rest_get_a_new_one(fresh):
    code = """
        import rota.dispy as dispy

        def setup(directory):
            import os
            print(os.getpid(), file=open(directory + "/setups", "a"))
            return 0

        def compute(directory, n):
            import os, time
            print(n, file=open(directory + "/calls", "a"))
            while not os.path.exists(directory + "/gate"):
                time.sleep(0.02)
            return n * n

        import os
        nodes = [dispy.NodeAllocate("*", cpus=1, setup_args=(os.getcwd(),))]
        cluster = dispy.JobCluster(compute, setup=setup, nodes=nodes)
        print([job() for job in [cluster.submit(os.getcwd(), n) for n in (1, 2, 3)]])
        cluster.close()
    """
    pipe = subprocess.PIPE
    program = fresh.spawn(fresh.script(code), program=[PREVIOUS_PYTHON], stdout=pipe, stderr=pipe)
    until(lambda: lines(fresh.cwd / "calls"))
    until(lambda: fresh.node_state() == "up")
    assert versions(fresh) == [VERSION] * 2
    (fresh.cwd / "gate").touch()
    stdout, stderr = program.communicate(timeout=120)
    assert "[1, 4, 9]" in stdout, stderr
    assert (lines(fresh.cwd / "calls"), len(lines(fresh.cwd / "setups"))) == (["1", "2", "3"], 2)


def test_a_client_of_the_previous_release_goes_on_working(cluster):
    failed = cluster.client.wait(cluster.shell("echo said; exit 3", array="1-2"), timeout=60).id
    cancelled = cluster.shell("true", after=[failed])
    for command in ("ls", "nodes", "queues", "users", "pools", "usage", "top"):
        assert isinstance(cluster.json(command, program=OLD), list | dict)
    assert cluster.json("show", cancelled, program=OLD)["state"] == "cancelled"
    assert cluster.rota("logs", f"{failed}.1", program=OLD).stdout == "said\n"
    cluster.rota("retry", failed, program=OLD)
    assert cluster.client.wait(failed, timeout=60).tasks.failed == 2 and len(cluster.causes(failed)) == 4
    assert cluster.rota("run", "--", "cat", input="typed", program=OLD).stdout == "typed"
    (cluster.cwd / "in.txt").write_text("frozen")
    cluster.rota("run", "--snapshot", "--", "cp", "in.txt", "out.txt", program=OLD)
    assert (cluster.cwd / "out.txt").read_text() == "frozen"


def write_pool(cluster, settings, *more):
    cluster.home.mkdir(exist_ok=True)
    table = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (cluster.home / "rota.toml").write_text("\n".join([*more, "[pools.lab]", *table]))


def test_a_pools_machine_finishes_its_task_and_is_replaced(fresh):
    with Site() as site:
        write_pool(fresh, site.settings | {"cpus": 1, "max_machines": 1}, 'listen = "127.0.0.1"')
        code = f"echo $$ >> pids; {gate()}"
        job = old_submit(fresh, "--pool", "lab", "--array", "1-2", "--", "sh", "-c", code)
        pids(fresh.cwd / "pids")
        until(lambda: fresh.node_state("lab-1") == "draining")
        (fresh.cwd / "gate").touch()
        fresh.client.wait(job, timeout=120)
        ran = [(attempt.node, attempt.cause) for attempt in fresh.client.attempts(job)]
        assert ran == [("lab-1", "success"), ("lab-2", "success")]
        fresh.client.down()


def test_a_pool_that_goes_on_starting_the_previous_release_says_so(fresh):
    with Site() as site:
        write_pool(fresh, site.settings | {"rota": OLD}, 'listen = "127.0.0.1"')
        job = fresh.shell("true", pool="lab")
        until(lambda: f"has rota {PREVIOUS_VERSION}; upgrade it" in fresh.rota("why", job).stdout)
        assert fresh.causes(job) == []
        fresh.client.down(cancel=True)


@pytest.fixture
def ssh_hosts(fresh, lab):
    fresh.cwd = fresh.cwd / "project"
    fresh.cwd.mkdir()
    yield fresh
    fresh.client.down(cancel=True)
    lab.on("h1", "rm -f gate ran")


_ON_A_HOST = f"echo $ROTA_TASK >> ~/ran; {gate('~/gate')}; echo $ROTA_TASK | tee $ROTA_TASK.txt"


def test_an_ssh_pools_agent_is_upgraded_under_its_running_task(ssh_hosts, lab):
    write_pool(ssh_hosts, {"kind": "ssh", "hosts": "h1", "cpus": 1}, 'lost_after = "45s"')
    server = start_old(ssh_hosts, "server")
    job = old_submit(ssh_hosts, "--array", "1-2", "--", "sh", "-c", _ON_A_HOST)
    until(lambda: lines(lab.home("h1") / "ran"))
    stop(server)
    ssh_hosts.start_server()
    until(lambda: ssh_hosts.node_state("h1") == "up")
    lab.on("h1", "touch gate")
    ssh_hosts.rota("wait", job)
    assert (ssh_hosts.causes(job), ssh_hosts.client.output(job)) == (["success"] * 2, "1\n2\n")
    assert lines(lab.home("h1") / "ran") == ["1", "2"]


def test_hosts_that_the_previous_release_logged_in_to_finish_their_job(ssh_hosts, lab):
    ssh_hosts.configure(lease="45s")
    options = ["--hosts", "h1", "--per-host", "1", "--array", "1-3"]
    run = ssh_hosts.spawn("run", *options, "--", "sh", "-c", _ON_A_HOST, program=OLD, stdout=subprocess.PIPE)
    until(lambda: lines(lab.home("h1") / "ran"))
    until(lambda: ssh_hosts.node_state("h1") == "up")
    assert versions(ssh_hosts)[0] == VERSION
    lab.on("h1", "touch gate")
    assert (run.communicate(timeout=120)[0], run.returncode) == ("1\n2\n3\n", 0)
    assert [(ssh_hosts.cwd / f"{n}.txt").read_text() for n in (1, 2, 3)] == ["1\n", "2\n", "3\n"]
    assert (ssh_hosts.causes(1), lines(lab.home("h1") / "ran")) == (["success"] * 3, ["1", "2", "3"])


def test_a_fork_server_from_before_the_files_were_replaced_is_not_used(fresh, installation):
    installation.upgrade(fresh)
    program = [installation.python, "-m", "rota"]
    fresh.rota("nodes", program=program)
    [earlier] = until(lambda: commands_below(fresh.pid("agent")))
    installation.upgrade(fresh)
    later = fresh.rota("run", "--", "sh", "-c", "cut -d' ' -f4 /proc/$PPID/stat", program=program).stdout
    assert int(later) != earlier.pid
    until(lambda: not alive(earlier.pid))


def test_the_files_of_snapshots_from_before_the_upgrade_are_all_to_be_had(fresh):
    (work := fresh.cwd / "work").mkdir()

    def submit(code):
        return int(fresh.rota("submit", "--snapshot", "--", "sh", "-c", code, program=OLD, cwd=work).stdout)

    ended = submit("echo early > early")
    fresh.rota("wait", ended, program=OLD)
    running = submit(f"echo $$ > {fresh.cwd}/pids; {gate(fresh.cwd / 'gate')}; echo late > late")
    pids(fresh.cwd / "pids")
    fresh.rota("nodes")
    assert versions(fresh) == [VERSION] * 2
    (fresh.cwd / "gate").touch()
    until((work / "late").exists)
    assert fresh.client.wait(running) and fresh.causes(running) == ["success"]
    assert os.listdir(work) == ["late"]  # the other may have been fetched and deleted
    fresh.client.fetch(ended)
    assert (work / "early").read_text() == "early\n"

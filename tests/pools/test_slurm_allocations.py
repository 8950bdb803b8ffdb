"""Tasks on several nodes, and tasks that outlast an allocation, on a real Slurm of three nodes."""

import sys

import pytest

from engines import slurm as labs
from support.clusters import gate, lines, until

pytestmark = pytest.mark.xdist_group("slurm-allocations")

# Saves its count when it is warned, and is done in the attempt that finds it.
COUNTER = """
import os, pathlib, signal, sys, time

checkpoint = pathlib.Path("checkpoint")
if checkpoint.exists():
    print("goes on from", checkpoint.read_text(), "on", os.environ["ROTA_NODE"])
    sys.exit()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.sigwait([signal.SIGUSR1])
checkpoint.write_text(os.environ["ROTA_NODE"])
pathlib.Path("warned").write_text(str(time.time()))
"""


@pytest.fixture(scope="module")
def lab(need):
    need(labs)
    with labs.Lab(nodes=("n1", "n2", "n3")) as lab:
        yield lab


def add_pool(login, **more):
    login.put_pool("lab", login.lab.settings | {"max_machines": 3} | more)


def submit_gated(login, nodes):
    code = f"env > env; echo $ROTA_NODE >> ran; {gate(login.cwd / 'gate')}"
    return login.submit(code, "--pool", "lab", "--nodes", nodes)


def agents(lab):
    """The variables of each agent's process, by the agent's name."""
    found = {}
    for line in lab.box.shell("pgrep -af 'rota agent - --name='", check=False).splitlines():
        pid, *words = line.split()
        if name := next((word[7:] for word in words if word.startswith("--name=lab-")), None):
            variables = lab.box.shell(f"cat /proc/{pid}/environ").split("\0")
            found[name] = dict(each.partition("=")[::2] for each in variables) | {"pid": pid}
    return found


def is_empty(login):
    folders = list((login.home / "pools" / "lab").iterdir())
    return not (login.lab.queue() or login.json("pools", "--machines") or folders)


def message(login, job):
    return login.json("show", job)["message"] or ""


def test_a_task_gets_one_job_of_three_nodes_which_outlasts_the_server_and_is_given_back(login, lab):
    add_pool(login, cpus=2, gpus=1, mem="1G", options=["--nodes=1", "--export=NONE"])
    job = submit_gated(login, 3)
    until(lambda: lines(login.cwd / "ran"), 100)
    assert lab.box.shell("squeue --noheader --format=%D:%N").split() == ["3:n[1-3]"]
    found = agents(lab)
    assert sorted(found) == ["lab-1", "lab-2", "lab-3"]
    assert sorted(each["SLURMD_NODENAME"] for each in found.values()) == ["n1", "n2", "n3"]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in found.values()} == {"0"}
    of_task = [line.partition("=")[0] for line in lines(login.cwd / "env")]
    for names in (of_task, *found.values()):
        assert not [name for name in names if name.startswith(("SLURM_STEP", "SLURM_PROCID", "PMI"))]
    assert "rota-join-" not in lab.seen_by_others()
    tokens = {path.read_text() for path in login.home.glob("pools/lab/*/token.*")}
    assert len(tokens) == 3

    lab.box.shell(f"kill -KILL {login.pid('server')}")
    until(lambda: [node["state"] for node in login.json("nodes") if node["name"] in found] == ["up"] * 3, 100)
    (login.cwd / "gate").touch()
    login.rota("wait", job)
    assert [attempt["cause"] for attempt in login.json("show", job)["attempts"]] == ["success"]
    until(lambda: is_empty(login), 100)


def test_mpirun_reaches_both_nodes_with_no_set_up(login):
    script = login.script("import os; print(os.environ['OMPI_COMM_WORLD_SIZE'], os.environ['ROTA_NODE'])")
    said = login.rota("run", "--on", "slurm", "--nodes", 2, "--", "mpirun", sys.executable, script).stdout
    sizes, nodes = zip(*map(str.split, said.splitlines()), strict=True)
    assert sizes == ("2", "2") and len(set(nodes)) == 2


def test_if_an_agent_dies_the_task_runs_again_in_another_allocation(login, lab):
    add_pool(login)
    job = submit_gated(login, 2)
    until(lambda: lines(login.cwd / "ran"), 100)
    lab.box.shell(f"kill -KILL {agents(lab)['lab-2']['pid']}")
    until(lambda: len(lines(login.cwd / "ran")) == 2, 120)
    assert sorted(agents(lab)) == ["lab-3", "lab-4"]
    (login.cwd / "gate").touch()
    login.rota("wait", job)
    assert [attempt["cause"] for attempt in login.json("show", job)["attempts"]] == ["node_lost", "success"]
    until(lambda: is_empty(login), 100)


@pytest.mark.parametrize(
    ("on_n2", "said"),
    [("false", "this setup line failed"), ("sleep 600", "did not join within")],
    ids=["fails", "hangs"],
)
def test_if_one_agent_never_joins_nothing_is_left_and_the_job_says_why(login, on_n2, said):
    add_pool(login, setup=[f"[ $SLURMD_NODENAME != n2 ] || {on_n2}"], join_timeout="10s")
    job = submit_gated(login, 3)
    until(lambda: said in message(login, job), 100)
    assert "to start 3 machines together" in message(login, job)
    login.rota("cancel", job)
    until(lambda: is_empty(login), 100)


@pytest.mark.parametrize(("partition", "nodes"), [("main", 4), ("narrow", 2)])
def test_more_nodes_than_slurm_will_ever_give_hold_up_no_other_job(login, partition, nodes):
    add_pool(login, partition=partition, max_machines=4)
    wide = submit_gated(login, nodes)
    until(lambda: f"to start {nodes} machines together" in message(login, wide), 100)
    assert "Partition" in message(login, wide)  # Slurm's own reason
    login.rota("run", "--pool", "lab", "--", "true")


def test_what_a_pool_can_never_serve_is_refused(login):
    add_pool(login)
    for where, said in [("lab", "has a max_machines of 3"), ("htcondor", "one by one")]:
        assert said in login.rota("submit", "--on", where, "--nodes", 4, "--", "true", status=1).stderr
    assert len(login.json("pools")) == 1


def test_a_pool_that_is_made_for_a_job_has_room_for_its_nodes_and_its_most_memory(login):
    options = "--nodes", 12, "--mem", "256M", "--max-mem", "768M", "--hold"
    login.submit("true", "--on", "slurm", *options)
    [pool] = login.json("pools")
    assert (pool["spec"]["max_machines"], pool["spec"]["memory_bytes"]) == (12, 1 << 30)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_task_is_warned_before_slurm_ends_its_allocation_and_goes_on_in_the_next(login, lab, nodes):
    add_pool(login, options=["--time=1"])  # so only Slurm knows of the limit
    wide = ["--nodes", nodes] if nodes > 1 else []
    command = sys.executable, login.script(COUNTER)
    job = login.rota("submit", "--pool", "lab", "--warn", "20s", *wide, "--", *command).stdout.strip()
    ends_at = until(lambda: lab.box.shell("SLURM_TIME_FORMAT=%s squeue -h -t R -o %e").strip(), 100)
    until(lambda: login.json("show", job)["state"] == "succeeded", 200)
    assert float((login.cwd / "warned").read_text()) < float(ends_at)
    *_, saved_on, _, node = login.rota("logs", job).stdout.split()
    assert int(saved_on.removeprefix("lab-")) <= nodes < int(node.removeprefix("lab-"))

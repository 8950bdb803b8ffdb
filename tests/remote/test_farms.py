"""Jobs on bare SSH hosts: real OpenSSH servers that share no disk with the submitter."""

import os
import re
import shutil
import signal
import subprocess
from collections import Counter

import psutil
import pytest

from rota.client.background.ssh_sessions import keeper_lock

from support import ssh_servers
from support.clusters import gate, until

LONG_LEASE = "45s"  # outlasts a restart on a crowded machine, and ends within the wait for leftovers


@pytest.fixture
def farm(fresh, lab):
    fresh.configure(lease="3s", bench="2s", kill_grace="200ms")
    fresh.cwd = fresh.cwd / "project"
    fresh.cwd.mkdir()
    yield fresh
    fresh.client.down(cancel=True)
    for host in lab.hosts:
        lab.heal(host)
        lab.on(host, "rm -f gate")
    until(lambda: not leftovers(lab))


def leftovers(lab, hosts=None):
    return [
        line for host in hosts or lab.hosts for line in lab.processes(host) if not line.startswith("sshd")
    ]


def running_on(cluster, job):
    return Counter(attempt.node for attempt in cluster.client.attempts(job) if attempt.cause is None)


def submit(cluster, *args):
    return int(cluster.rota("submit", *args).stdout)


def test_an_r_simulation_survives_a_host_that_is_cut_off_and_every_file_comes_back(farm, lab):
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    farm.script(
        "n <- commandArgs(TRUE)[1]; set.seed(as.integer(n)); writeLines(format(runif(1)), paste0(n, '.txt'))",
        "sim.R",
    )
    options = [
        "--hosts",
        "h[1-4]",
        "--exclude",
        "h4",
        "--max-load",
        "4",
        "--min-free-mem",
        "10M",
        "--nice",
        "19",
    ]
    run = farm.spawn(
        "run", *options, "--array", "1-30", "--", "Rscript", "sim.R", "{}", stderr=subprocess.PIPE
    )
    until(lambda: farm.client.ls() and "h2" in running_on(farm, 1))
    lab.cut("h2")
    said = run.communicate()[1]
    assert run.returncode == 0, said
    assert len(re.findall(r"h\d +used", said)) == 3
    assert sorted(os.listdir(farm.cwd)) == sorted(["sim.R", *(f"{n}.txt" for n in range(1, 31))])
    assert {attempt.node for attempt in farm.client.attempts(1)} == {"h1", "h2", "h3"}
    until(lambda: not leftovers(lab))  # on h2 too, by its lease
    assert len(farm.client.nodes()) == 1


def test_a_link_that_is_cut_and_healed_within_the_lease_costs_nothing(farm, lab):
    farm.configure(lease=LONG_LEASE)
    job = submit(farm, "--hosts", "h1", "--no-rerun", "--", "sh", "-c", f"echo $$; {gate('~/gate')}; echo $$")
    until(lambda: running_on(farm, job))
    lab.cut("h1")
    until(lambda: farm.node_state("h1") == "silent")
    lab.on("h1", "touch gate")
    lab.heal("h1")
    farm.rota("wait", job)
    first, second = farm.client.output(job).split()
    assert first == second


def test_connections_outlive_the_client_and_only_listed_hosts_run_the_job(farm, lab):
    farm.configure(lease=LONG_LEASE)  # so that no task is given up while the server restarts
    (farm.cwd / "hosts.txt").write_text("tester@h1\nh3\n")
    code = f"{gate('~/gate')}; hostname > {{}}.host; exit 255"
    job = submit(farm, "--hosts", "@hosts.txt", "--per-host", "1", "--array", "1-4", "--", "sh", "-c", code)
    until(lambda: running_on(farm, job) == {"h1": 1, "h3": 1})
    assert farm.rota("run", "--", "printenv", "ROTA_NODE").stdout.strip() not in lab.hosts
    assert not any("rota-join" in line or "secret" in line for line in leftovers(lab))
    farm.kill("server")
    for host in ("h1", "h3"):
        lab.on(host, "touch gate")
    assert [failure.kind for failure in farm.client.wait(job).failures] == ["exit code 255"]
    farm.rota("fetch", job)
    assert {path.read_text() for path in farm.cwd.glob("*.host")} == {"h1\n", "h3\n"}
    farm.rota("retry", f"{job}.1")  # which logs in again
    farm.client.wait(job)
    assert Counter(farm.causes(job)) == {"exit_code": 5}


def test_a_job_keeps_its_agents_through_a_brief_down_and_a_new_keeper(farm, lab):
    farm.configure(lease=LONG_LEASE)
    job = submit(farm, "--hosts", "h1", "--no-rerun", "--", "sh", "-c", gate("~/gate"))
    until(lambda: running_on(farm, job))
    assert "would bring it back" in farm.rota("nodes", "rm", "h1", status=1).stderr
    assert "those on SSH hosts" in farm.rota("down").stderr
    until(lambda: farm.node_state("h1") == "up")
    lock = keeper_lock(farm.client._connection, job)
    [keeper] = (p for p in psutil.process_iter(["cmdline"]) if holds(p, lock))
    keeper.terminate()
    until(lambda: farm.node_state("h1") == "silent")
    farm.rota("release", job)
    lab.on("h1", "touch gate")
    farm.rota("wait", job)
    assert farm.causes(job) == ["success"]


def holds(process, path):
    return "rota.client.background.ssh_keeper" in str(process.info["cmdline"]) and str(path) in str(
        process.open_files()
    )


def test_a_host_that_cannot_take_the_files_says_why(farm, lab):
    (farm.cwd / "large").write_bytes(os.urandom(8 << 20))
    assert (
        "none of the hosts has"
        in farm.rota("run", "--hosts", "h2", "--no-snapshot", "--", "true", status=1).stderr
    )
    lab.as_root("h2", "mount -t tmpfs -o size=4m,mode=1777 tmpfs /tmp")
    try:
        assert "No space left" in farm.rota("run", "--hosts", "h2", "--", "true", status=1).stderr
        until(lambda: not leftovers(lab))
        lab.on("h2", "cat /dev/zero > /tmp/filler || true")
        assert "its /tmp is full" in farm.rota("run", "--hosts", "h2", "--", "true", status=1).stderr
    finally:
        lab.as_root("h2", "umount -l /tmp")


def test_a_task_killed_from_outside_runs_again_elsewhere_and_its_host_is_benched(farm, lab):
    farm.configure(bench="5m")
    job = submit(farm, "--hosts", "h[1-2]", "--", "sh", "-c", f"echo $$ > ~/pid; {gate('~/gate')}")
    [host] = until(lambda: running_on(farm, job))
    lab.on(host, "while [ ! -s pid ]; do sleep 0.02; done; kill -9 $(cat pid); rm pid")
    [other] = until(lambda: set(running_on(farm, job)) - {host})
    assert farm.node_state(host) == "benched"
    lab.on(other, f"{gate('pid')}; rm pid; touch gate")
    farm.rota("wait", job)
    assert farm.causes(job) == ["node_lost", "success"]


def test_a_host_that_its_owner_uses_gets_no_tasks_until_it_is_quiet_and_rotas_own_do_not_count(farm, lab):
    spin = "timeout 0.3 sh -c 'while :; do :; done'; true"
    job = submit(farm, "--hosts", "h1", "--max-load", "0.15", "--array", "1-9999", "--", "sh", "-c", spin)
    until(lambda: farm.client.show(job).tasks.succeeded > 20 and farm.node_state("h1") == "up")
    first = ["nice", "-n", "-20"]  # or a crowded test machine gives the owner less than the limit
    owner = subprocess.Popen([*first, *lab.enter("h1"), "sh", "-c", "while [ ! -e gate ]; do :; done"])
    try:
        until(lambda: not farm.client.show(job).tasks.running)
        assert "h1 is busy: other programs use" in farm.client.show(job).message
        said = farm.rota("run", "--hosts", "h1", "--max-load", "0.15", "--", "true", status=1).stderr
        assert re.search("h1 +passed over +load .* is above 0.15", said)
    finally:
        lab.on("h1", "touch gate")
        owner.wait()
    until(lambda: farm.client.show(job).tasks.running)


def test_after_ctrl_c_nothing_is_left_on_any_host(farm, lab):
    command = ["--hosts", "h[1-3]", "--array", "1-99", "--", "sh", "-c", "setsid sleep 600 & sleep 600"]
    run = farm.spawn("run", *command, start_new_session=True, stderr=subprocess.PIPE)
    until(lambda: farm.client.ls() and len(running_on(farm, 1)) == 3)
    os.killpg(run.pid, signal.SIGINT)
    assert "cancelled job 1" in run.communicate()[1]
    until(lambda: not leftovers(lab))
    assert not any(lab.on(host, "find /tmp -mindepth 2").strip() for host in lab.hosts)


@pytest.mark.parametrize("python", ["own", "hidden", "older"])
def test_calls_run_on_a_host_with_their_modules_whatever_python_it_has(farm, lab, python, monkeypatch):
    if python != "own":
        if not ssh_servers.STANDALONE_PYTHON or not ssh_servers.OLDER_PYTHON:
            pytest.skip("STANDALONE_PYTHON and OLDER_PYTHON name no interpreters")
        monkeypatch.setenv("ROTA_OFFLINE", str(ssh_servers.offline_folder(farm.cwd.with_name("offline"))))
        lab.hide_python("h3") if python == "hidden" else lab.only_python("h3", ssh_servers.OLDER_PYTHON)
    farm.script("import socket\ndef where(n): return socket.gethostname(), n", "sibling.py")
    code = """
        import pathlib, rota, sibling
        from rota.client.executor.forked import ForkedExecutor
        with rota.Executor(hosts="h3") as executor:
            pathlib.Path("sibling.py").write_text("raise SystemExit")
            assert list(executor.map(lambda n: sibling.where(n), range(500))) == [("h3", n) for n in range(500)]
            assert isinstance(executor.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        def call():
            rota.report(1), rota.send_file(rota.files() / "sibling.py", "back")
            return word
        setup = lambda: globals().update(word="set up")
        for kind in (rota.Executor, ForkedExecutor):
            with kind(hosts="h3", setup=setup, files="sibling.py") as executor:
                assert ((future := executor.submit(call)).result(), future.provisional) == ("set up", 1)
            pathlib.Path("back").unlink()
    """
    try:
        farm.python(code)
        until(lambda: not leftovers(lab))
    finally:
        if python != "own":
            lab.restore_python("h3")


def test_a_standing_pool_joins_by_itself_and_its_tasks_survive_the_server(farm, lab):
    (farm.home / "rota.toml").write_text(
        f'lost_after = "{LONG_LEASE}"\n[pools.lab]\nkind = "ssh"\nhosts = "h[1-3]"\nexclude = "h1"\ncpus = 1\n'
    )
    farm.start_server()
    job = submit(farm, "--array", "1-2", "--no-rerun", "--", "sh", "-c", f"{gate('~/gate')}; hostname")
    until(lambda: len(running_on(farm, job)) == 2)
    assert [(node.name, node.pool, node.cpus) for node in farm.client.nodes()] == [
        ("h2", "lab", 1),
        ("h3", "lab", 1),
    ]
    farm.kill("server")
    farm.start_server()
    for host in ("h2", "h3"):
        lab.on(host, "touch gate")
    farm.rota("wait", job)
    assert sorted(farm.client.output(job).split()) == ["h2", "h3"]


def test_ping_and_exec_need_no_cluster(fresh, lab):
    assert re.search(
        r"h\[1-3\].*tester", fresh.rota("nodes", "exec", "--hosts", "h[1-3]", "--", "whoami").stdout, re.S
    )
    fresh.rota("nodes", "ping", "h[1-3]")
    assert not fresh.home.exists()


def test_a_standing_pool_can_be_added_and_removed_while_the_server_runs(farm, lab):
    farm.rota("pools", "add", "lab", "kind=ssh", "hosts=nowhere")
    until(lambda: "can use none of its hosts" in farm.client.pools()[0].message)
    farm.rota("pools", "add", "lab", "kind=ssh", "hosts=h1", "cpus=1")
    until(lambda: farm.node_state("h1") == "up")
    farm.rota("pools", "add", "lab", "kind=ssh", "hosts=h1", "cpus=1", "queue=other")
    assert farm.rota("run", "--pool", "lab", "--", "hostname").stdout == "h1\n"
    farm.rota("pools", "rm", "lab")
    until(lambda: not farm.client.pools() and not leftovers(lab))


def test_a_task_that_kills_itself_is_at_fault_and_takes_no_host(farm, lab):
    farm.configure(bench="5m")
    code = f"if [ $ROTA_TASK = 1 ]; then kill -9 $$; fi; {gate('~/gate')}"
    job = submit(farm, "--hosts", "h[1-3]", "--per-host", "1", "--array", "1-2", "--", "sh", "-c", code)
    until(lambda: farm.client.show(job).tasks.failed)
    assert [attempt.cause for attempt in farm.client.attempts(f"{job}.1")] == ["node_lost", "signal"]
    assert {node.state for node in farm.client.nodes()} == {"up"}
    farm.rota("cancel", job)

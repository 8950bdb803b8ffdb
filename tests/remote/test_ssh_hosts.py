"""Jobs on bare SSH hosts: real OpenSSH servers that share no disk with the submitter."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
from collections import Counter

import psutil
import pytest

from rota.client.background.ssh_keeper import keeper_lock

from support import ssh_servers
from support.clusters import gate, until

LONG_LEASE = "45s"  # outlasts a restart on a crowded machine, and ends within the wait for leftovers


@pytest.fixture
def ssh_hosts(fresh, lab):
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


def test_an_r_simulation_survives_a_host_that_is_cut_off_and_every_file_comes_back(ssh_hosts, lab):
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    ssh_hosts.script(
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
    run = ssh_hosts.spawn(
        "run", *options, "--array", "1-30", "--", "Rscript", "sim.R", "{}", stderr=subprocess.PIPE
    )
    until(lambda: ssh_hosts.client.ls() and "h2" in running_on(ssh_hosts, 1))
    lab.cut("h2")
    said = run.communicate()[1]
    assert run.returncode == 0, said
    assert len(re.findall(r"h\d +used", said)) == 3
    assert sorted(os.listdir(ssh_hosts.cwd)) == sorted(["sim.R", *(f"{n}.txt" for n in range(1, 31))])
    assert {attempt.node for attempt in ssh_hosts.client.attempts(1)} == {"h1", "h2", "h3"}
    until(lambda: not leftovers(lab))  # on h2 too, by its lease
    assert len(ssh_hosts.client.nodes()) == 1


def test_a_link_that_is_cut_and_healed_within_the_lease_costs_nothing(ssh_hosts, lab):
    ssh_hosts.configure(lease=LONG_LEASE)
    job = submit(
        ssh_hosts, "--hosts", "h1", "--no-rerun", "--", "sh", "-c", f"echo $$; {gate('~/gate')}; echo $$"
    )
    until(lambda: running_on(ssh_hosts, job))
    lab.cut("h1")
    until(lambda: ssh_hosts.node_state("h1") == "silent")
    lab.on("h1", "touch gate")
    lab.heal("h1")
    ssh_hosts.rota("wait", job)
    first, second = ssh_hosts.client.output(job).split()
    assert first == second


def test_connections_outlive_the_client_and_only_listed_hosts_run_the_job(ssh_hosts, lab):
    ssh_hosts.configure(lease=LONG_LEASE)  # so that no task is given up while the server restarts
    (ssh_hosts.cwd / "hosts.txt").write_text("tester@h1\nh3\n")
    code = f"{gate('~/gate')}; hostname > {{}}.host; exit 255"
    job = submit(
        ssh_hosts, "--hosts", "@hosts.txt", "--per-host", "1", "--array", "1-4", "--", "sh", "-c", code
    )
    until(lambda: running_on(ssh_hosts, job) == {"h1": 1, "h3": 1})
    assert ssh_hosts.rota("run", "--", "printenv", "ROTA_NODE").stdout.strip() not in lab.hosts
    assert not any("rota-join" in line or "secret" in line for line in leftovers(lab))
    ssh_hosts.kill("server")
    for host in ("h1", "h3"):
        lab.on(host, "touch gate")
    assert [failure.kind for failure in ssh_hosts.client.wait(job).failures] == ["exit code 255"]
    ssh_hosts.rota("fetch", job)
    assert {path.read_text() for path in ssh_hosts.cwd.glob("*.host")} == {"h1\n", "h3\n"}
    ssh_hosts.rota("retry", f"{job}.1")  # which logs in again
    ssh_hosts.client.wait(job)
    assert Counter(ssh_hosts.causes(job)) == {"exit_code": 5}


def test_a_job_keeps_its_agents_through_a_brief_down_and_a_new_keeper(ssh_hosts, lab):
    ssh_hosts.configure(lease=LONG_LEASE)
    job = submit(ssh_hosts, "--hosts", "h1", "--no-rerun", "--", "sh", "-c", gate("~/gate"))
    until(lambda: running_on(ssh_hosts, job))
    assert "would bring it back" in ssh_hosts.rota("nodes", "rm", "h1", status=1).stderr
    assert "those on SSH hosts" in ssh_hosts.rota("down").stderr
    until(lambda: ssh_hosts.node_state("h1") == "up")
    lock = keeper_lock(ssh_hosts.client._connection, job)
    [keeper] = (p for p in psutil.process_iter(["cmdline"]) if holds(p, lock))
    keeper.terminate()
    until(lambda: ssh_hosts.node_state("h1") == "silent")
    ssh_hosts.rota("release", job)
    lab.on("h1", "touch gate")
    ssh_hosts.rota("wait", job)
    assert ssh_hosts.causes(job) == ["success"]


def holds(process, path):
    return "rota.client.background.ssh_keeper" in str(process.info["cmdline"]) and str(path) in str(
        process.open_files()
    )


def test_a_host_that_cannot_take_the_files_says_why(ssh_hosts, lab):
    (ssh_hosts.cwd / "large").write_bytes(os.urandom(8 << 20))
    assert (
        "none of the hosts has"
        in ssh_hosts.rota("run", "--hosts", "h2", "--no-snapshot", "--", "true", status=1).stderr
    )
    lab.as_root("h2", "mount -t tmpfs -o size=4m,mode=1777 tmpfs /tmp")
    try:
        assert "No space left" in ssh_hosts.rota("run", "--hosts", "h2", "--", "true", status=1).stderr
        until(lambda: not leftovers(lab))
        lab.on("h2", "cat /dev/zero > /tmp/filler || true")
        assert "its /tmp is full" in ssh_hosts.rota("run", "--hosts", "h2", "--", "true", status=1).stderr
    finally:
        lab.as_root("h2", "umount -l /tmp")


def test_a_task_killed_from_outside_runs_again_elsewhere_and_its_host_is_quarantined(ssh_hosts, lab):
    ssh_hosts.configure(bench="5m")
    job = submit(ssh_hosts, "--hosts", "h[1-2]", "--", "sh", "-c", f"echo $$ > ~/pid; {gate('~/gate')}")
    [host] = until(lambda: running_on(ssh_hosts, job))
    lab.on(host, "while [ ! -s pid ]; do sleep 0.02; done; kill -9 $(cat pid); rm pid")
    [other] = until(lambda: set(running_on(ssh_hosts, job)) - {host})
    assert ssh_hosts.node_state(host) == "benched"
    lab.on(other, f"{gate('pid')}; rm pid; touch gate")
    ssh_hosts.rota("wait", job)
    assert ssh_hosts.causes(job) == ["node_lost", "success"]


def test_a_host_that_its_owner_uses_gets_no_tasks_until_it_is_quiet_and_rotas_own_do_not_count(
    ssh_hosts, lab
):
    spin = "timeout 0.3 sh -c 'while :; do :; done'; true"
    job = submit(
        ssh_hosts, "--hosts", "h1", "--max-load", "0.15", "--array", "1-9999", "--", "sh", "-c", spin
    )
    until(lambda: ssh_hosts.client.show(job).tasks.succeeded > 20 and ssh_hosts.node_state("h1") == "up")
    first = ["nice", "-n", "-20"]  # or a crowded test machine gives the owner less than the limit
    owner = subprocess.Popen([*first, *lab.enter("h1"), "sh", "-c", "while [ ! -e gate ]; do :; done"])
    try:
        until(lambda: not ssh_hosts.client.show(job).tasks.running)
        assert "h1 is busy: other programs use" in ssh_hosts.client.show(job).message
        said = ssh_hosts.rota("run", "--hosts", "h1", "--max-load", "0.15", "--", "true", status=1).stderr
        assert re.search("h1 +passed over +load .* is above 0.15", said)
    finally:
        lab.on("h1", "touch gate")
        owner.wait()
    until(lambda: ssh_hosts.client.show(job).tasks.running)


def test_after_ctrl_c_nothing_is_left_on_any_host(ssh_hosts, lab):
    command = ["--hosts", "h[1-3]", "--array", "1-99", "--", "sh", "-c", "setsid sleep 600 & sleep 600"]
    run = ssh_hosts.spawn("run", *command, start_new_session=True, stderr=subprocess.PIPE)
    until(lambda: ssh_hosts.client.ls() and len(running_on(ssh_hosts, 1)) == 3)
    os.killpg(run.pid, signal.SIGINT)
    assert "cancelled job 1" in run.communicate()[1]
    until(lambda: not leftovers(lab))
    assert not any(lab.on(host, "find /tmp -mindepth 2").strip() for host in lab.hosts)


@pytest.mark.parametrize("python", ["own", "hidden", "older"])
def test_calls_run_on_a_host_with_their_modules_whatever_python_it_has(ssh_hosts, lab, python, monkeypatch):
    if python != "own":
        if not ssh_servers.STANDALONE_PYTHON or not ssh_servers.OLDER_PYTHON:
            pytest.skip("STANDALONE_PYTHON and OLDER_PYTHON name no interpreters")
        monkeypatch.setenv(
            "ROTA_OFFLINE", str(ssh_servers.offline_folder(ssh_hosts.cwd.with_name("offline")))
        )
        lab.hide_python("h3") if python == "hidden" else lab.only_python("h3", ssh_servers.OLDER_PYTHON)
    ssh_hosts.script("import socket\ndef where(n): return socket.gethostname(), n", "sibling.py")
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
        ssh_hosts.python(code)
        until(lambda: not leftovers(lab))
    finally:
        if python != "own":
            lab.restore_python("h3")


def test_a_standing_pool_joins_by_itself_and_its_tasks_survive_the_server(ssh_hosts, lab):
    (ssh_hosts.home / "rota.toml").write_text(
        f'lost_after = "{LONG_LEASE}"\n[pools.lab]\nkind = "ssh"\nhosts = "h[1-3]"\nexclude = "h1"\ncpus = 1\n'
    )
    ssh_hosts.start_server()
    job = submit(ssh_hosts, "--array", "1-2", "--no-rerun", "--", "sh", "-c", f"{gate('~/gate')}; hostname")
    until(lambda: len(running_on(ssh_hosts, job)) == 2)
    assert [(node.name, node.pool, node.cpus) for node in ssh_hosts.client.nodes()] == [
        ("h2", "lab", 1),
        ("h3", "lab", 1),
    ]
    ssh_hosts.kill("server")
    ssh_hosts.start_server()
    for host in ("h2", "h3"):
        lab.on(host, "touch gate")
    ssh_hosts.rota("wait", job)
    assert sorted(ssh_hosts.client.output(job).split()) == ["h2", "h3"]


def test_ping_and_exec_need_no_cluster(fresh, lab):
    assert re.search(
        r"h\[1-3\].*tester", fresh.rota("nodes", "exec", "--hosts", "h[1-3]", "--", "whoami").stdout, re.S
    )
    fresh.rota("nodes", "ping", "h[1-3]")
    assert not fresh.home.exists()


def test_a_standing_pool_can_be_added_and_removed_while_the_server_runs(ssh_hosts, lab):
    ssh_hosts.rota("pools", "add", "lab", "kind=ssh", "hosts=nowhere")
    until(lambda: "can use none of its hosts" in ssh_hosts.client.pools()[0].message)
    ssh_hosts.rota(
        "pools", "add", "lab", "kind=ssh", "hosts=h1", "cpus=1", "setup=export MODE=fast PATH=/x:$PATH"
    )
    until(lambda: ssh_hosts.node_state("h1") == "up")
    assert (
        ssh_hosts.rota("run", "--pool", "lab", "--", "sh", "-c", "echo $MODE ${PATH%%:*}").stdout
        == "fast /x\n"
    )
    ssh_hosts.rota("pools", "add", "lab", "kind=ssh", "hosts=h1", "cpus=1", "queue=other")
    assert ssh_hosts.rota("run", "--pool", "lab", "--", "hostname").stdout == "h1\n"
    ssh_hosts.rota("pools", "rm", "lab")
    until(lambda: not ssh_hosts.client.pools() and not leftovers(lab))


def test_a_task_that_kills_itself_is_at_fault_and_takes_no_host(ssh_hosts, lab):
    ssh_hosts.configure(bench="5m")
    code = f"if [ $ROTA_TASK = 1 ]; then kill -9 $$; fi; {gate('~/gate')}"
    job = submit(ssh_hosts, "--hosts", "h[1-3]", "--per-host", "1", "--array", "1-2", "--", "sh", "-c", code)
    until(lambda: ssh_hosts.client.show(job).tasks.failed)
    assert [attempt.cause for attempt in ssh_hosts.client.attempts(f"{job}.1")] == ["node_lost", "signal"]
    assert {node.state for node in ssh_hosts.client.nodes()} == {"up"}
    ssh_hosts.rota("cancel", job)


def test_a_hosts_only_task_takes_a_sent_file_without_a_copy_and_gets_it_again_when_requeued(ssh_hosts, lab):
    content = os.urandom(1 << 20)
    (ssh_hosts.cwd / "large").write_bytes(content)
    code = """
        sha256sum < large
        find /tmp/rota*/loan-*/blobs -size +512k
        [ -e ~/gate ] || { touch ~/gate; rm large; echo removed; sleep 600; }
    """
    job = submit(ssh_hosts, "--hosts", "h1", "--send", "large", "--collect", "none", "--", "sh", "-c", code)
    until(lambda: "removed" in ssh_hosts.rota("logs", str(job)).stdout)
    ssh_hosts.client.requeue(job)
    assert ssh_hosts.client.wait(job).state == "succeeded"
    assert len(ssh_hosts.causes(job)) == 2
    assert ssh_hosts.rota("logs", str(job)).stdout == f"{hashlib.sha256(content).hexdigest()}  -\n"


def test_a_host_is_shown_as_used_only_once_its_agent_has_joined(ssh_hosts, lab):
    (lab.home("h1") / ".bashrc").write_text("case $BASH_EXECUTION_STRING in *over_ssh*) sleep 2 ;; esac\n")
    lab.as_root("h2", "mv /tmp/rota-2917 /tmp/aside 2> /dev/null || true; mkdir /tmp/rota-2917")
    try:
        said = ssh_hosts.rota("run", "--hosts", "h[1-2]", "--", "sleep", "1").stderr
    finally:
        lab.as_root("h2", "rm -rf /tmp/rota-2917 /tmp/aside /tmp/rota-*.sock")
    used, failed = said.splitlines()
    assert re.match(r"rota: h1 +used +load", used)
    assert re.match(
        r"rota: h2 +failed +its agent does not start: /tmp/rota-2917 is not a directory that", failed
    )


def test_tasks_and_exec_find_what_the_login_finds(ssh_hosts, lab, monkeypatch):
    lab.on(
        "h1",
        "mkdir tools; printf '#!/bin/sh\\necho $TOOL_HOME $DATA ${LEVEL-unset}' > tools/mine; chmod +x tools/mine",
    )
    profile = "echo Hello; export PATH=~/tools:$PATH TOOL_HOME=/opt/tool DATA=/of/host LEVEL=3\n"
    (lab.home("h1") / ".profile").write_text(profile)
    (lab.home("h2") / ".profile").write_text("exit\n")
    monkeypatch.setenv("DATA", "/of/submitter")
    assert ssh_hosts.rota("run", "--hosts", "h1", "--", "mine").stdout == "/opt/tool /of/submitter unset\n"
    assert "/opt/tool /of/host unset" in ssh_hosts.rota("nodes", "exec", "--hosts", "h1", "--", "mine").stdout
    assert "its login shell exits" in ssh_hosts.rota("run", "--hosts", "h2", "--", "true").stderr


def test_the_next_job_gets_its_data_from_the_hosts_cache_whatever_the_last_did_to_it(ssh_hosts, lab):
    def bytes_received():
        return int(lab.on("h1", "awk '/eth0/ { print $2 }' /proc/net/dev"))

    content = os.urandom(16 << 20)
    (ssh_hosts.cwd / "data").write_bytes(content)
    (ssh_hosts.cwd / ".env").write_text("PASSWORD=sesame")
    options = ["--hosts", "h1", "--send", "data", "--send", ".env", "--collect", "none"]
    sent = []
    for _ in range(2):
        before = bytes_received()
        done = ssh_hosts.rota("run", *options, "--", "sh", "-c", "sha256sum < data; echo x 1<> data")
        assert done.stdout == f"{hashlib.sha256(content).hexdigest()}  -\n"
        sent.append(bytes_received() - before)
    assert sent[0] > len(content) > 16 * sent[1]
    assert [path.read_bytes() == content for path in lab.cache("h1").iterdir()] == [True]

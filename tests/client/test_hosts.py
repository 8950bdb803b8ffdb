"""A personal cluster on hosts as they are run. What needs systemd is in tests/vm."""

import contextlib
import fcntl
import json
import os
import resource
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from rota.host import cgroups, locks
from rota.host.home import Home, allocation

from support import unix_accounts
from support.clusters import ROTA, Cluster, alive, gate, lines, pids, until


@pytest.fixture
def namespaces(need):
    """For mounts and host names of a test's own."""
    need(unix_accounts)


needs_root = pytest.mark.usefixtures("namespaces")


def after(setup, *flags):
    """The start of a command line that runs rota after some shell code."""
    unshare = ["unshare", *flags] if flags else []
    return [*unshare, "sh", "-ec", f'{setup}; exec "$@"', "sh", *ROTA]


@contextlib.contextmanager
def mounts(cluster, setup):
    """Gives the command line that runs a program among these mounts, and their root as seen from here."""
    code = f"{setup}; echo; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = cluster.spawn("--mount", "sh", "-ec", code, program=["unshare"], **pipes)
    assert holder.stdout.readline() == "\n"
    inside = ["nsenter", f"--target={holder.pid}", "--mount", f"--wdns={cluster.cwd}"]
    try:
        yield inside, f"/proc/{holder.pid}/root"
    finally:
        cluster.rota("down", "--cancel", program=[*inside, *ROTA])


def own_sockets(options="size=1M"):
    """Shell code that hides the sockets, as a private /tmp does. The rest of /tmp holds the test's files."""
    return f"mkdir -p -m 700 /tmp/rota-0; mount -t tmpfs -o mode=700,{options} tmpfs /tmp/rota-0"


def fill(directory):
    subprocess.run(["dd", "if=/dev/zero", f"of={directory}/filler", "bs=4K"], capture_output=True)


def is_kept_from_cleaning(path):
    """Asked as systemd-tmpfiles asks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@pytest.mark.slow
def test_the_queue_goes_on_after_its_server_is_killed_with_no_client(fresh):
    fresh.shell(f"echo $$ >> pids; {gate()}", array="1-5", max_running=1)
    pids(fresh.cwd / "pids")
    fresh.kill("server")
    (fresh.cwd / "gate").touch()
    assert len(pids(fresh.cwd / "pids", 5)) == 5
    fresh.kill("server")
    fresh.client.down()
    assert (fresh.pid("server"), fresh.pid("agent")) == (None, None)


def test_removed_locks_and_sockets_are_made_again_and_no_task_stops(fresh):
    job = fresh.shell(f"dirname $TMPDIR > scratch; echo $$ >> pids; {gate()}")
    pids(fresh.cwd / "pids")
    assert is_kept_from_cleaning(*lines(fresh.cwd / "scratch"))
    home, daemons = Home.locate(fresh.home), (fresh.pid("server"), fresh.pid("agent"))
    files = [fresh.lock("server"), fresh.lock("agent"), home.socket, home.tunnel_socket, home.inner_socket]
    assert all(is_kept_from_cleaning(path.parent) for path in files)
    for path in files:
        path.unlink()
    until(lambda: all(map(Path.exists, files)) and (fresh.pid("server"), fresh.pid("agent")) == daemons)
    (fresh.cwd / "gate").touch()
    fresh.client.wait(job)
    assert fresh.causes(job) == ["success"] and fresh.pid("server") == daemons[0]


@needs_root
def test_a_private_tmp_locks_nobody_out_however_long_the_homes_path(tmp_path):
    with contextlib.closing(Cluster(tmp_path / ("long" * 30), tmp_path)) as cluster:
        job = cluster.shell(f"echo $$ >> pids; {gate()}; {shlex.join(ROTA)} ls")
        pids(cluster.cwd / "pids")
        private = after(own_sockets(), "--mount")
        assert "running" in cluster.rota("ls", program=private).stdout
        cluster.kill("server")  # the next one has a /tmp that the agent, the task and this process lack
        cluster.rota("ls", program=private)
        (cluster.cwd / "gate").touch()
        assert cluster.client.wait(job).state == "succeeded"


@needs_root
def test_a_tmp_with_no_room_for_a_socket_stops_no_cluster(fresh):
    with mounts(fresh, own_sockets("nr_inodes=1")) as (inside, _):
        assert fresh.rota("run", "--", "echo", "fine", program=[*inside, *ROTA]).stdout == "fine\n"
    assert "no socket in /tmp" in (fresh.home / "server.log").read_text()


@needs_root
def test_a_full_disk_is_named_and_another_home_is_not_advised(fresh):
    (small := fresh.cwd / "small").mkdir()
    with mounts(fresh, f"mount -t tmpfs -o size=64K,nr_inodes=3 tmpfs {small}") as (inside, root):
        fill(f"{root}{small}")
        for home in ("no/inode", "no"):
            said = fresh.rota("ls", program=[*inside, *ROTA], env={"ROTA_HOME": f"{small}/{home}"}, status=1)
            assert "No space left" in said.stderr and "free some space" in said.stderr
            assert "ROTA_HOME" not in said.stderr


def handles(pid, number):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (number - 1) & 1


@needs_root
def test_a_lock_holds_on_a_full_disk_and_its_holder_can_be_stopped(fresh):
    fresh.client.ls()
    fresh.client.down()
    (node := Home.locate(fresh.home).node("n")).mkdir()
    setup = (
        f"mount -t tmpfs -o size=1M tmpfs {node}; mkdir {node}/runners; echo 1 > {node}/runners/incarnation"
    )
    with mounts(fresh, setup) as (inside, root):
        fill(f"{root}{node}")
        agent = fresh.spawn("agent", "--name", "n", program=[*inside, *ROTA], stderr=subprocess.DEVNULL)
        until(lambda: locks.is_held(lock := Path(f"{root}{node}/agent.lock")) and not lock.read_bytes())
        until(lambda: handles(agent.pid, signal.SIGTERM))
        fresh.rota("down", program=[*inside, *ROTA])
        assert agent.wait() == 0


@pytest.fixture
def default_home(fresh):
    """The variables under which rota chooses the home itself."""
    yield {"ROTA_HOME": "", "XDG_STATE_HOME": str(fresh.cwd / "state")}
    for path in fresh.cwd.glob("state/rota/*"):
        if (holder := locks.last_holder(Home(path).server_lock)) and holder.is_here:
            Cluster(path, fresh.cwd).close()


@needs_root
def test_a_second_login_node_names_the_host_that_has_the_jobs(fresh, default_home):
    first = {"program": after("hostname login1", "--uts"), "env": default_home}
    try:
        fresh.rota("submit", "--hold", "--", "true", **first)
        said = fresh.rota("ls", env=default_home).stderr
        assert "you have jobs on login1" in said and "no jobs yet" not in said
        assert "you have jobs on login1" in fresh.rota("show", "1", env=default_home, status=1).stderr
        assert "you have jobs" not in fresh.rota("ls", **first).stderr
    finally:
        fresh.rota("down", "--cancel", **first)


def test_a_home_that_is_locked_from_another_host_names_that_host(fresh, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locks, "host_name", lambda: "login1")
        lock = locks.acquire(fresh.lock("server"), "a server", personal=True)
    for command in ("ls", "down"):
        assert "in use by another server on login1" in fresh.rota(command, status=1).stderr
    lock.release("down")


@pytest.mark.slow
def test_two_allocations_on_one_node_have_a_cluster_each(fresh, default_home):
    one, two = (default_home | {"SLURM_JOB_ID": job} for job in ("71", "72"))
    core = min(os.sched_getaffinity(0))
    fresh.rota("submit", "--hold", "--", "true", env=one, program=["taskset", "-c", str(core), *ROTA])
    assert fresh.json("nodes", env=one)[0]["cpus"] == 1  # it keeps to the cores that it was given
    listed = fresh.rota("ls", env=two)
    assert not listed.stdout and "in the allocation slurm-71, with ROTA_HOME=" in listed.stderr
    named = two | {"ROTA_HOME": listed.stderr.rpartition("ROTA_HOME=")[2].strip()}
    assert len(fresh.json("ls", env=named)) == 1
    said = fresh.rota("submit", "--", "true", env=named, status=1).stderr
    assert "runs in the allocation slurm-71, and this is slurm-72" in said


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"PBS_JOBID": "7[2].head"}, "pbs-7-2-.head"),
        ({"JOB_ID": "7", "SGE_TASK_ID": "2"}, "sge-7-2"),
        ({"LSB_JOBID": "7", "LSB_JOBINDEX": "2"}, "lsf-7-2"),
        ({"_CONDOR_SCRATCH_DIR": "/execute/dir_7"}, "condor-dir_7"),
        ({"JOB_ID": "7"}, None),
        ({"SLURM_JOB_ID": "7", "ROTA_SLOT": "a"}, None),
    ],
)
def test_other_schedulers_allocations_are_told_apart_too(monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert allocation() == name


@pytest.mark.slow
def test_a_server_under_a_low_descriptor_limit_serves_300_clients_and_tasks_keep_theirs(fresh):
    limited = after("ulimit -Sn 256")
    assert fresh.rota("run", "--", "sh", "-c", "ulimit -Sn", program=limited).stdout == "256\n"
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(300)]
        for client in clients:
            client.connect(str(Home.locate(fresh.home).socket))
            client.sendall(b"GET /api/v1/caller HTTP/1.1\r\nHost: rota\r\n\r\n")
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for daemon in ("server", "agent"):
        assert resource.prlimit(fresh.pid(daemon), resource.RLIMIT_NOFILE) == (hard, hard)

    agent = fresh.spawn("agent", program=after("ulimit -Sn 64"), stderr=subprocess.DEVNULL)
    until(lambda: fresh.pid("agent") == agent.pid)
    fresh.script("#!/bin/sh\n#SBATCH --propagate=NONE\nulimit -Sn > limit", "job.sh")
    fresh.rota("run", "job.sh")
    assert lines(fresh.cwd / "limit") == ["64"]
    assert resource.prlimit(agent.pid, resource.RLIMIT_NOFILE) == (hard, hard)


@contextlib.contextmanager
def version_1_cgroups(**files):
    """Shell code that enters new cgroups with these settings, each named for its controller."""
    own, name = cgroups.own_directories(), f"test-{os.urandom(4).hex()}"
    if not all(kind in own and os.access(own[kind], os.W_OK) for kind in ("memory", *files)):
        pytest.skip("this needs cgroups of version 1")
    for kind, (file, value) in files.items():
        (own[kind] / name).mkdir()
        (own[kind] / name / file).write_text(value)
    try:
        yield "; ".join(f"echo $$ > {own[kind] / name}/cgroup.procs" for kind in files)
    finally:
        for kind in files:
            until(
                lambda kind=kind: not subprocess.call(["rmdir", own[kind] / name], stderr=subprocess.DEVNULL)
            )


@pytest.mark.slow
def test_an_agent_keeps_to_its_cpu_quota_and_a_slot_to_half_of_its_processes(fresh):
    code = """
        import os, signal
        count = 0
        try:
            while count < 300:
                os.fork() or signal.pause()
                count += 1
        except BlockingIOError:
            print(count)
    """
    with version_1_cgroups(cpu=("cpu.cfs_quota_us", "190000"), pids=("pids.max", "100")) as entering:
        try:
            [node] = json.loads(fresh.rota("nodes", "--json", program=after(entering)).stdout)
            assert node["cpus"] == 1
            agent = fresh.pid("agent")
            assert 40 < int(fresh.rota("run", "--", ROTA[0], fresh.script(code)).stdout) < 50
            assert alive(agent)
        finally:
            fresh.client.down(cancel=True)

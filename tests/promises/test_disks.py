"""A disk fills, descriptors run out, or the last write is torn."""

import contextlib
import os
import resource
import sqlite3
import subprocess
import sys
import time
from functools import partial

import pytest

import rota

from support import small_disks
from support.clusters import Cluster, gate, lines, until

_PRINTING = "i=0; until [ -e gate ]; do i=$((i+1)); echo $i; echo $i >> count; sleep 0.01; done"


@pytest.fixture
def disk(need, tmp_path):
    need(small_disks)
    with small_disks.SmallDisk(tmp_path / "disk", "100M") as small:
        yield small


@pytest.fixture
def small(disk, tmp_path):
    """A personal cluster, all of whose state is on the small disk."""
    with contextlib.closing(Cluster(disk.path / "home", tmp_path)) as cluster:
        cluster.client.ls()
        until(lambda: disk.free_mb < 88)  # it has its reserve
        yield cluster


def fill(cluster, disk):
    disk.fill()
    until(lambda: "disk is full" in cluster.rota("ls").stderr)
    disk.fill()


def progress(cluster, more=20):
    so_far = len(lines(cluster.cwd / "count"))
    until(lambda: len(lines(cluster.cwd / "count")) >= so_far + more)


def megabytes(count):
    return os.urandom(count << 20)


@pytest.mark.parametrize("meanwhile", ["nothing", "down", "kills"])
def test_a_task_prints_and_ends_on_a_full_disk_and_nothing_is_lost(small, disk, meanwhile):
    job = small.shell(f"{_PRINTING}; head -c 300000 /dev/zero | tr '\\0' ' '; touch ended")
    waiting = small.shell("echo later", hold=True)
    progress(small)
    fill(small, disk)
    progress(small)
    assert "disk is full" in small.rota("run", "--", "true", status=1).stderr
    small.rota("release", waiting)
    until(lambda: "no room" in small.rota("why", waiting).stdout)
    small.rota("config", "reload")
    (small.cwd / "gate").touch()
    until((small.cwd / "ended").exists)
    for _ in range(2):
        if meanwhile == "down":
            small.rota("down")
        elif meanwhile == "kills":
            small.kill("agent")
            small.kill("server")
        disk.fill()
        assert "disk is full" in until(lambda: small.rota("ls").stderr)
    disk.clear()
    assert (
        small.client.wait(job, timeout=60).state
        == small.client.wait(waiting, timeout=60).state
        == "succeeded"
    )
    assert small.client.output(job).split() == lines(small.cwd / "count")
    assert small.causes(job) == small.causes(waiting) == ["success"]
    until(lambda: not small.rota("ls").stderr)


def test_quick_tasks_results_and_files_outlast_a_full_disk_and_a_restart(small, disk, tmp_path):
    def gated():
        subprocess.run(f"touch called; {gate()}", shell=True)
        return bytes(5 << 20)

    (work := tmp_path / "work").mkdir()
    command = ["sh", "-c", f"echo >> {tmp_path}/ran; {gate(tmp_path / 'gate')}; echo kept > made"]
    job = small.client.submit(command, cwd=work, snapshot=True, rerun=False)
    with small.executor(name="calls", rerun=False) as executor:
        future = executor.submit(gated)
        until(lambda: (tmp_path / "ran").exists() and (tmp_path / "called").exists())
        fill(small, disk)
        (tmp_path / "gate").touch()
        time.sleep(6)  # longer than either has run
        small.kill("agent")
        disk.clear()
        assert len(future.result(timeout=60)) == 5 << 20
    small.rota("wait", job.id)
    assert (work / "made").read_text() == "kept\n" and small.causes(job) == small.causes("calls") == [
        "success"
    ]


def test_a_disk_that_a_running_job_has_filled_can_be_left_with_cancel_and_rm(small, disk):
    job = small.shell("head -c 99000000 /dev/zero; head -c 99000000 /dev/zero >&2; sleep 600")
    until(lambda: f"The largest jobs: {job} (" in (said := small.rota("ls").stderr) and "is full" in said)
    disk.fill()
    small.rota("cancel", job)
    assert small.client.wait(job, timeout=60).state == "cancelled"
    assert "rest of its output is lost" in small.rota("logs", job, "--tail", 2).stderr
    disk.fill()
    small.rota("rm", job)
    disk.clear()
    until(lambda: disk.free_mb > 75 and not small.rota("ls").stderr)
    assert small.rota("run", "--", "echo", "again").stdout == "again\n"


def test_old_output_is_named_before_the_disk_is_full_and_rm_needs_no_room(small, disk):
    jobs = [small.client.wait(small.shell(f"head -c {size}M /dev/zero")).id for size in (2, 30, 10)]
    disk.fill(leaving_mb=15)
    said = until(lambda: small.rota("ls").stderr)
    assert "nearly full" in said and f"{jobs[1]} (30M), {jobs[2]} (10M), {jobs[0]} (2M)" in said
    fill(small, disk)
    small.rota("rm", jobs[1])
    assert (small.home / "rota.db").stat().st_size < 14 << 20
    until(lambda: "is full" not in small.rota("ls").stderr)
    assert len(small.client.output(jobs[2])) == 10 << 20


def test_a_result_needs_room_only_once_beside_the_server(small, disk):
    with small.executor() as executor:
        assert executor.submit(len, executor.submit(megabytes, 60)).result(timeout=120) == 60 << 20


def join_from_another_disk(cluster):
    cluster.rota("down")
    cluster.join("n", cluster.listen(), env={"ROTA_HOME": str(cluster.cwd / "node")})


@pytest.mark.parametrize("where", ["on the node", "on the server", "beside the database"])
def test_a_result_that_does_not_fit_fails_its_call_with_the_cause_and_leaves_the_room(small, disk, where):
    if where == "on the server":
        join_from_another_disk(small)
    size = int(disk.free_mb) - 3 if where == "beside the database" else 150
    with small.executor() as executor:
        with pytest.raises(rota.CallError, match=r"cannot be stored.*(too full|is full|No space)") as failure:
            executor.submit(megabytes, size).result(timeout=120)
        assert len(executor.submit(megabytes, 20).result(timeout=120)) == 20 << 20
    assert failure.value.cause == "files_lost"
    assert small.causes(1) == ["files_lost", "success"]
    small.rota("down")
    assert disk.free_mb > 55


@pytest.mark.parametrize("then", ["room", "cancel"])
@pytest.mark.parametrize("where", ["on the node", "on the server"])
def test_the_result_of_a_long_call_waits_for_room_and_can_be_cancelled(small, disk, where, then):
    def slowly():
        time.sleep(8)
        return megabytes(25)

    if where == "on the server":
        join_from_another_disk(small)
    disk.fill(leaving_mb=20)
    with small.executor() as executor:
        future = executor.submit(slowly)
        executor.flush()
        until(lambda: "waits" in small.rota("logs", 1).stderr or "from job 1" in small.rota("ls").stderr)
        if then == "room":
            disk.clear()
            assert len(future.result(timeout=60)) == 25 << 20
        else:
            small.client.cancel(1)
    assert small.causes(1) == ["success" if then == "room" else "cancelled"]


def test_files_that_the_server_cannot_store_fail_their_task(small, disk, tmp_path):
    (work := tmp_path / "work").mkdir()
    command = ["sh", "-c", "head -c 50M /dev/urandom > large"]
    job = small.client.wait(small.client.submit(command, cwd=work, snapshot=True), timeout=120)
    assert job.state == "failed" and "too full for 50M" in job.failures[0].message


def test_the_files_of_a_long_task_wait_for_room_on_its_node(fresh, disk, tmp_path):
    (work := tmp_path / "work").mkdir()
    fresh.join("n", fresh.listen(), env={"ROTA_HOME": str(disk.path / "home")})
    disk.fill(leaving_mb=20)
    job = fresh.client.submit(["sh", "-c", "sleep 8; head -c 30M /dev/zero > large"], cwd=work, snapshot=True)
    until(lambda: "its files need 30M" in fresh.rota("logs", job.id).stderr)
    disk.clear()
    fresh.rota("wait", job.id)
    assert ((work / "large").stat().st_size, fresh.causes(job)) == (30 << 20, ["success"])


def test_a_job_whose_files_wait_behind_anothers_names_that_one(fresh, disk):
    (work := disk.path / "work").mkdir()
    disk.fill(leaving_mb=2)
    run = partial(fresh.rota, "run", "--snapshot", "--", "sh", "-c", cwd=work, status=1)
    run("head -c 5M /dev/zero > large")
    assert "those of job 1 come first: cannot write large" in run("echo hi > small").stderr
    fresh.rota("rm", 1)
    fresh.rota("fetch", 2)
    assert os.listdir(work) == ["small"]


def test_a_node_with_a_full_home_is_quarantined_with_the_reason_and_costs_no_task_anything(fresh, disk):
    token = fresh.listen()
    fresh.join("sound", token, "--cpus", 1)
    join = partial(fresh.join, "full", token, "--cpus", 4, env={"ROTA_HOME": str(disk.path / "home")})
    agent = join()
    agent.terminate()
    until(lambda: agent.poll() is not None and fresh.node_state("full") != "up")
    disk.fill()
    join()  # it also starts on a full disk
    job = fresh.client.wait(fresh.shell("true", array="1-30", rerun=False), timeout=120)
    assert [(a.node, a.cause) for a in fresh.client.attempts(job.id)] == [("sound", "success")] * 30
    assert fresh.node_state("full") == "benched" and "no room in" in fresh.node("full").message
    disk.clear()
    assert fresh.client.wait(fresh.shell("true", node=["full"]), timeout=60).state == "succeeded"


def test_a_scratch_that_fills_under_a_warm_slot_is_the_nodes_fault(fresh, disk, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "input").write_bytes(megabytes(1))
    fresh.serve("--scratch", disk.path)
    disk.fill()
    job = fresh.client.submit(["cat", "input"], cwd=work, snapshot=True)
    until(lambda: "no room in" in (fresh.client.show(job).message or ""))
    disk.clear()
    assert fresh.client.wait(job, timeout=60).state == "succeeded" and fresh.causes(job) == ["success"]


def test_a_snapshot_that_fills_an_empty_scratch_is_the_jobs_fault(fresh, disk, tmp_path):
    (work := tmp_path / "work").mkdir()
    for number in range(30):
        (work / str(number)).write_bytes(megabytes(1))
    fresh.configure(bench="1s")
    fresh.serve("--scratch", disk.path)
    disk.fill(leaving_mb=20)
    job = fresh.client.wait(fresh.client.submit(["true"], cwd=work, snapshot=True), timeout=60)
    assert job.state == "failed" and "No space left" in job.failures[0].message
    assert fresh.client.wait(fresh.shell("true"), timeout=60).state == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("daemon", ["agent", "server"])
def test_a_daemon_without_descriptors_loses_no_result(fresh, daemon):
    def gated(number):
        open(f"started-{number}", "w").close()
        subprocess.run(gate(), shell=True)
        open(f"ended-{number}", "w").close()
        return bytes([number]) * (1 << 20)

    with fresh.serve().executor() as executor:
        futures = [executor.submit(gated, number) for number in range(6)]
        until(lambda: len(list(fresh.cwd.glob("started-*"))) == 2)
        with small_disks.starved(fresh.pid(daemon)):
            (fresh.cwd / "gate").touch()
            until(lambda: len(list(fresh.cwd.glob("ended-*"))) >= 2)
            time.sleep(1)  # in which its uploads fail
        assert [future.result(timeout=120) for future in futures] == [
            bytes([n]) * (1 << 20) for n in range(6)
        ]
    assert fresh.causes(1) == ["success"] * 6


@pytest.mark.slow
def test_a_server_at_its_hard_limit_names_it_and_still_serves(fresh):
    fresh.serve()
    taken = len(os.listdir(f"/proc/{fresh.server.pid}/fd"))
    resource.prlimit(fresh.server.pid, resource.RLIMIT_NOFILE, (taken + 20,) * 2)
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(fresh.executor())
        assert first.submit(abs, -1).result(timeout=60) == 1
        with pytest.raises(rota.RotaError, match=f"its limit of {taken + 20} open files"):
            for _ in range(20):
                stack.enter_context(fresh.executor()).submit(abs, -1).result(timeout=60)
        assert len(first.submit(bytes, 1 << 20).result(timeout=60)) == 1 << 20
        assert fresh.json("ls")


def test_a_slot_lets_go_of_the_arguments_of_its_earlier_calls(fresh, disk):
    fresh.join("n", fresh.listen(), "--cpus", 1, env={"ROTA_HOME": str(disk.path / "home")})
    with fresh.executor() as executor:
        for _ in range(8):
            assert executor.submit(len, megabytes(30)).result(timeout=60) == 30 << 20
    assert fresh.causes(1) == ["success"] * 8


def test_a_quota_that_df_does_not_show_is_noticed_and_left_in_the_same_way(disk, tmp_path):
    blind = """
        from rota.cli.main import main
        from rota.server.ops.disk_space import Disk
        Disk.measure = staticmethod(lambda directory: (1 << 40, 1 << 39))
        main()
    """
    with contextlib.closing(Cluster(disk.path / "home", tmp_path)) as cluster:
        server = cluster.spawn(
            cluster.script(blind), "server", program=[sys.executable], stderr=subprocess.DEVNULL
        )
        until(lambda: cluster.pid("server") == server.pid and disk.free_mb < 85)
        cluster.start_agent()
        old = cluster.client.wait(cluster.shell("head -c 40M /dev/zero")).id
        job = cluster.shell(f"touch started; {gate()}; head -c 8M /dev/zero")
        until((tmp_path / "started").exists)
        disk.fill()
        (tmp_path / "gate").touch()
        until(lambda: "quota is used up" in cluster.rota("ls").stderr)
        disk.fill()
        cluster.rota("rm", old)
        assert cluster.client.wait(job, timeout=60).state == "succeeded"
        assert (len(cluster.client.output(job)), cluster.causes(job)) == (8 << 20, ["success"])


def test_a_deletion_that_a_crash_cut_short_goes_on(fresh):
    job = fresh.client.wait(fresh.shell("head -c 20M /dev/zero")).id
    fresh.client.down()
    with contextlib.closing(sqlite3.connect(fresh.home / "rota.db")) as database, database:
        database.execute("UPDATE jobs SET expired = 1 WHERE id = ?", [job])
    fresh.client.ls()
    until(lambda: (fresh.home / "rota.db").stat().st_size < 1 << 20)


@pytest.mark.parametrize("tear", ["cut short", "garbled"])
def test_a_torn_last_write_loses_only_what_was_never_acknowledged(fresh, tear):
    fresh.start_server()
    acknowledged, log = [fresh.shell("true", hold=True) for _ in range(5)], fresh.home / "rota.db-wal"
    whole = log.stat().st_size
    fresh.shell("true", hold=True)  # as if the power had failed before its reply
    fresh.kill("server")
    written = log.read_bytes()
    middle = (whole + len(written)) // 2
    log.write_bytes(written[:middle] + (b"" if tear == "cut short" else os.urandom(len(written) - middle)))
    fresh.start_server()
    assert sorted(job.id for job in fresh.client.ls()) == acknowledged
    assert fresh.client.show(fresh.shell("true")).state == "waiting"

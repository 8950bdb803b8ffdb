"""What is kept of finished jobs, and for how long."""

import contextlib
import os
import sqlite3

import pytest

import rota

from support.clusters import gate, until


def age(cluster, days):
    """Make it that long since every job ended."""
    cluster.client.down()
    with sqlite3.connect(cluster.home / "rota.db") as database:
        database.execute("UPDATE jobs SET ended_at = ended_at - ?", [days * 86_400])
    database.close()


def blob_sizes(cluster):
    """In megabytes of zeros, so as not to count the tests' own modules, which an Executor also sends."""
    sizes = []
    for path in cluster.home.glob("blobs/*/*"):
        with contextlib.suppress(FileNotFoundError):  # it is being deleted
            sizes.append(path.read_bytes().count(0) // 1_000_000)
    return sorted(sizes)


def test_after_a_week_only_what_was_received_or_can_be_made_again_is_gone(fresh, monkeypatch):
    fresh.client.ls()
    monkeypatch.setenv("SECRET", secret := os.urandom(16).hex())
    with fresh.executor(name="calls") as executor:
        executor.submit(lambda data: print("said") or data * 2, bytes(1_000_000))
    jobs = {}
    for name, megabytes in (("delivered", 3), ("undelivered", 4)):
        (fresh.cwd / name).mkdir()
        command = ["sh", "-c", f"head -c {megabytes}000000 /dev/zero > made; exit 1"]
        jobs[name] = fresh.client.submit(command, cwd=fresh.cwd / name, snapshot=True, hold=True)
    (fresh.cwd / "undelivered").rmdir()
    for job in jobs.values():
        fresh.client.wait(fresh.client.release(job))
    assert [size for size in blob_sizes(fresh) if size] == [1, 2, 3, 4]
    table = fresh.client.results("calls")
    age(fresh, 400)
    fresh.client.ls()
    until(lambda: [size for size in blob_sizes(fresh) if size] == [2, 4])
    assert fresh.client.output("calls") == "said\n"
    assert fresh.client.results("calls") == table and "data" in table[0]
    with rota.Executor.attach("calls", home=fresh.home) as executor:
        assert executor.futures[0].result() == bytes(2_000_000)
        with pytest.raises(rota.RotaError, match="environment has been deleted"):
            executor.submit(abs, 1).result()
    assert fresh.client.fetch(jobs["undelivered"], fresh.cwd / "found").size_bytes == 4_000_000
    assert "those that were delivered" in fresh.rota("fetch", jobs["delivered"].id, status=1).stderr
    assert "environment has been deleted" in fresh.rota("retry", jobs["delivered"].id, status=1).stderr
    fresh.client.down()
    assert not any(secret.encode() in path.read_bytes() for path in fresh.home.glob("rota.db*"))


def test_rm_deletes_what_is_kept_of_finished_jobs_and_leaves_their_usage(fresh):
    (work := fresh.cwd / "work").mkdir()
    fresh.cwd = work
    old = fresh.client.wait(fresh.shell("echo old", name="twice")).id
    age(fresh, 31)
    code = "echo new; head -c 1000000 /dev/zero > made"
    new = fresh.client.wait(fresh.shell(code, name="twice", snapshot=True)).id
    running = fresh.shell(gate())
    assert "several of your jobs" in fresh.rota("rm", "twice", status=1).stderr
    assert "has not finished" in fresh.rota("rm", running, status=1).stderr
    assert "only a whole job" in fresh.rota("rm", f"{new}.1", status=2).stderr
    assert "no job is given" in fresh.rota("rm", status=2).stderr
    assert fresh.json("rm", "--older-than", "30d") == [{"job": old, "undelivered_files": 0}]
    assert "have been deleted" in fresh.rota("logs", old, status=1).stderr
    assert fresh.client.output(new) == "new\n"
    heir = fresh.shell("true", after=[new, running])
    assert f"job {heir} is yet to get the files" in fresh.rota("rm", new, status=1).stderr
    fresh.rota("cancel", running)
    fresh.rota("rm", new)
    assert blob_sizes(fresh) == [] and os.listdir(work) == ["made"]
    assert fresh.causes(old) == fresh.causes(new) == ["success"]


def test_a_retry_of_an_expired_job_says_what_happened_and_what_to_do(fresh):
    fresh.configure(keep_results="1d")
    (fresh.cwd / "job.sh").write_text("#!/bin/sh\nexit 1\n")
    job = fresh.client.wait(fresh.client.submit(script=fresh.cwd / "job.sh", cwd=fresh.cwd))
    (fresh.cwd / "job.sh").write_text("#!/bin/sh\nexit 0\n")
    age(fresh, 2)
    until(lambda: fresh.client.show(job).results_expired)
    said = fresh.rota("retry", job.id, status=1).stderr
    assert "cannot run again" in said and "submit it again" in said and "keep_results" in said

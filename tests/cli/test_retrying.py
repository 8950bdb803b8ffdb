import pytest

import rota

from support.clusters import gate, lines, until


def submit(cluster, text, *options, name="job.sh"):
    (cluster.cwd / name).write_text(text)
    return int(cluster.rota("submit", *options, name).stdout)


def states(cluster, *jobs):
    return [cluster.client.wait(job, timeout=120).state for job in jobs]


def test_retry_runs_only_what_failed_with_the_script_as_it_is_now(cluster):
    job = submit(cluster, "echo old $ROTA_TASK >> ran; [ $ROTA_TASK = 1 ]", "--array", "1-3")
    cluster.client.wait(job)
    (cluster.cwd / "job.sh").write_text("echo new $ROTA_TASK >> ran")
    said = cluster.rota("retry", "--no-refresh", f"{job}.2").stderr
    assert "1 task of job" in said and "stored copy" in said
    assert cluster.client.wait(job).failures[0].tasks == [2, 3]
    assert "as it is now: job.sh (changed)" in cluster.rota("retry", job).stderr
    assert states(cluster, job) == ["succeeded"]
    assert sorted(lines(cluster.cwd / "ran")) == ["new 2", "new 3", "old 1", "old 2", "old 2", "old 3"]
    assert "no failed task" in cluster.rota("retry", job, status=1).stderr


def test_new_code_reaches_a_job_that_still_holds_a_slot(cluster):
    text = f"[ $ROTA_TASK = 1 ] && exit 1; touch started; {gate()}"
    job = submit(cluster, text, "--array", "1-3", "--max-running", "1")
    until((cluster.cwd / "started").exists)
    (cluster.cwd / "job.sh").write_text("echo new $ROTA_TASK")
    assert "also for its 1 waiting task" in cluster.rota("retry", "--refresh", job).stderr
    (cluster.cwd / "gate").touch()
    cluster.client.wait(job)
    assert cluster.client.output(job) == "new 1\nnew 3\n"


@pytest.mark.parametrize(
    ("path", "why"), [("-", "standard input"), ("/dev/stdin", "standard input"), ("job.sh", "no longer at")]
)
def test_a_script_that_cannot_be_read_again_runs_as_stored(cluster, capsys, path, why):
    (cluster.cwd / "job.sh").write_text("test -e fixed")
    job = int(cluster.rota("submit", path, input="test -e fixed").stdout)
    cluster.client.wait(job)
    (cluster.cwd / "job.sh").rename(cluster.cwd / "fixed")
    with pytest.raises(rota.RefusedError, match=why):
        cluster.client.retry(job, refresh=True)
    assert cluster.client.retry(job) == 1
    assert why in capsys.readouterr().err
    assert states(cluster, job) == ["succeeded"]


def test_edited_directives_change_the_request_and_the_others_stay(cluster, capsys):
    text = "#!/bin/sh\n#SBATCH -c {} --mem={} -t 5 -a {} -o out\necho $SLURM_CPUS_PER_TASK; exit {}"
    job = submit(cluster, text.format(1, "100M", 1, 1), "--time", "1h")
    cluster.client.wait(job)
    (cluster.cwd / "job.sh").write_text(text.format(9999, "200M", 1, 0))
    with pytest.raises(rota.RefusedError, match="CPUs"):
        cluster.client.retry(job)
    assert cluster.client.show(job).state == "failed"
    (cluster.cwd / "job.sh").write_text(text.format(2, "200M", "1-5", 0))
    cluster.client.retry(job)
    said, done = capsys.readouterr().err, cluster.client.wait(job)
    assert "new request for --cpus, --mem" in said and "submitted with for --array" in said
    assert (done.request.cpus, done.request.memory_bytes, done.request.time_s) == (2, 200 << 20, 3600)
    assert (done.tasks.total, done.state, lines(cluster.cwd / "out")[-1]) == (1, "succeeded", "2")


def test_a_directive_edited_to_no_limit_drops_the_queues_default(fresh):
    fresh.start_server()
    fresh.client.set_queue("default", default_mem="100M", default_time="1h")
    script = fresh.cwd / fresh.script("#!/bin/sh\n#SBATCH -t 5\ntrue", "job.sh")
    job = fresh.client.cancel(fresh.client.submit(script=script))
    assert (job.request.memory_bytes, job.request.time_s) == (100 << 20, 300)
    script.write_text("#!/bin/sh\n#SBATCH -t 0 --mem=0\ntrue")
    fresh.client.retry(job, cancelled=True)
    request = fresh.client.show(job).request
    assert (request.memory_bytes, request.time_s) == (None, None)


def test_an_edited_dependency_block_gives_the_new_packages(cluster):
    script, text = cluster.cwd / "job.py", "# /// script\n# dependencies = [{}]\n# ///\n"
    script.write_text(text.format('"old"'))
    job = cluster.client.submit(script=script, packages=["given"], hold=True, array="1-2")
    cluster.client.cancel(f"{job.id}.1")
    script.write_text(text.format('"new"'))
    cluster.client.retry(job, cancelled=True)
    assert cluster.client.show(job).packages == ["new", "given"]


@pytest.mark.parametrize("named", [[0], [1], [2], [2, 0, 1]])
def test_a_chain_comes_back_from_any_of_its_jobs(cluster, named):
    (script := cluster.cwd / "first.sh").write_text("exit 1")
    jobs = [cluster.client.submit(script=script, cwd=cluster.cwd).id]
    for word in ("second", "third"):
        jobs.append(cluster.shell(f"echo {word} >> ran", after=jobs[-1]))
    assert states(cluster, *jobs) == ["failed", "cancelled", "cancelled"]
    script.write_text("echo first >> ran")
    assert "of its chain" in cluster.rota("retry", *(jobs[at] for at in named)).stderr
    assert states(cluster, *jobs) == ["succeeded"] * 3
    assert lines(cluster.cwd / "ran") == ["first", "second", "third"]
    assert cluster.client.retry(jobs[1], cancelled=True) == 0


def test_a_job_that_needs_two_comes_back_with_the_second(cluster, capsys):
    left, right = cluster.shell("test -e fixed"), cluster.shell("test -e fixed")
    last = cluster.shell("true", after=[left, right])
    assert states(cluster, left, right, last) == ["failed", "failed", "cancelled"]
    (cluster.cwd / "fixed").touch()
    cluster.client.retry(left)
    assert f"job {last} stays cancelled: it also needs job {right}" in capsys.readouterr().err
    assert states(cluster, left, right, last) == ["succeeded", "failed", "cancelled"]
    cluster.client.retry(right)
    assert states(cluster, last) == ["succeeded"]


def test_a_revived_job_waits_again_for_one_whose_ending_it_had_seen(cluster):
    first = cluster.shell("test -e fixed")
    second = cluster.shell(gate(), after=first)
    cluster.client.wait(second)
    last = cluster.shell("true", after=[first, f"{second}:any"])
    (cluster.cwd / "fixed").touch()
    cluster.client.retry(first)
    cluster.client.wait(first)
    assert cluster.client.show(last).message.startswith(f"waits for job {second}")


def test_what_a_person_cancelled_or_held_stays_so(cluster):
    first = cluster.shell("test -e fixed", hold=True)
    unwanted = cluster.shell("true", after=first)
    behind = cluster.shell("true", after=unwanted)
    sweep = cluster.shell("echo {}", after=first, array="1-3")
    held = cluster.shell("true", after=first, hold=True)
    cluster.client.cancel(unwanted)
    cluster.client.cancel(f"{sweep}.2")
    cluster.client.release(first)
    cluster.client.wait(held)
    (cluster.cwd / "fixed").touch()
    cluster.client.retry(first)
    assert states(cluster, first, unwanted, behind, sweep) == ["succeeded", *["cancelled"] * 3]
    assert (cluster.client.output(sweep), cluster.client.show(held).state) == ("1\n3\n", "held")
    with pytest.raises(rota.RefusedError, match=f"job {unwanted}, which is cancelled"):
        cluster.client.retry(behind)
    cluster.client.retry(behind, cancelled=True)
    assert states(cluster, unwanted, behind) == ["succeeded"] * 2


def test_a_job_for_a_failure_that_never_came_is_refused(cluster):
    rescue = cluster.shell("true", after=f"{cluster.shell('true')}:failure")
    cluster.client.wait(rescue)
    with pytest.raises(rota.RefusedError, match="which is succeeded"):
        cluster.client.retry(rescue)


def test_a_retry_keeps_to_one_owners_jobs_and_an_admin_runs_the_stored_code(fresh, capsys):
    fresh.start_server()
    ada, bob, admin = fresh.as_user("ada"), fresh.as_user("bob"), fresh.as_user("eve", admin=True)
    first = ada.submit(script=fresh.cwd / fresh.script("true", "job.sh"))
    hers, his = ada.submit(["true"], after=first), bob.submit(["true"], after=first)
    ada.cancel(first)
    with pytest.raises(rota.RefusedError, match="which is cancelled"):
        bob.retry(his, cancelled=True)
    fresh.script("echo something of the admin's", "job.sh")
    admin.retry(first, cancelled=True)
    assert "stored copy of its code: only ada" in capsys.readouterr().err
    assert [path.read_text() for path in fresh.home.glob("blobs/*/*")] == ["true"]
    fresh.kill("server")
    fresh.start_server()
    assert [fresh.client.show(job).state for job in (first, hers, his)] == ["waiting", "waiting", "cancelled"]

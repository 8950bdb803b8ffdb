"""`--after` with `:each` and with single tasks, on real tasks."""

from itertools import product

import pytest

from rota.errors import RefusedError, UsageError

from support.clusters import gate, lines, until


def states(cluster, job):
    status = cluster.client.statuses([job])[job]
    return {number: str(tasks.state) for tasks in status.tasks for number in tasks.numbers}


def test_a_task_runs_as_soon_as_its_counterpart_has_and_why_names_that(cluster):
    first = cluster.shell(f"[ {{}} = 20 ] || {gate()}; echo {{}} > {{}}.txt", array="10-20:10")
    second = int(
        cluster.rota("submit", "--after", f"{first}:each", "--array", "20,10", "--", "cat", "{}.txt").stdout
    )
    until(lambda: cluster.client.show(second).tasks.succeeded)
    assert f"task {second}.10 waits for {first}.10 to succeed" in cluster.rota("why", second).stdout
    assert f"`rota why {first}.10`" in cluster.rota("why", f"{second}.10").stdout
    assert f"{first} (each, success)" in cluster.rota("show", second).stdout
    (cluster.cwd / "gate").touch()
    assert cluster.client.output(cluster.client.wait(second)) == "20\n10\n"


@pytest.mark.parametrize("retried", ["first", "second.2", "third", "last"])
def test_a_failure_skips_only_its_own_tasks_and_a_retry_anywhere_runs_those(cluster, retried):
    def stage(name, code="true", **options):
        return cluster.shell(f"{code} && echo {name}$ROTA_TASK >> ran", **options)

    jobs = {"first": stage("a", "test {} != 2 -o -e mended", array="1-3")}
    jobs["second"] = stage("b", each=["x", "y", "z"], after=f"{jobs['first']}:each")
    jobs["third"] = stage("c", array="2-3", after=f"{jobs['second']}:each")
    jobs["last"] = stage("d", after=jobs["third"])
    for job in jobs.values():
        cluster.client.wait(job)
    assert states(cluster, jobs["second"]) == {1: "succeeded", 2: "cancelled", 3: "succeeded"}
    said = f"{jobs['third']}.2 did not run: it depends on {jobs['first']}.2, which failed"
    assert said in cluster.rota("show", jobs["third"]).stdout
    before = lines(cluster.cwd / "ran")
    (cluster.cwd / "mended").touch()
    name, dot, task = retried.partition(".")
    cluster.rota("retry", f"{jobs[name]}{dot}{task}")
    assert cluster.client.wait(jobs["last"]).state == "succeeded"
    assert lines(cluster.cwd / "ran") == [*before, "a2", "b2", "c2", "d1"]


def test_a_retry_goes_through_whole_jobs_and_paired_ones(cluster):
    first = cluster.shell("test -e mended")
    second = cluster.shell("true", array="1-2", after=first)
    third = cluster.shell("true", array="1-2", after=f"{second}:each")
    for retried in (first, third, first):
        assert cluster.client.wait(third).state == "cancelled"
        cluster.client.wait(second)
        if len(cluster.causes(first)) == 3:
            (cluster.cwd / "mended").touch()
        cluster.client.retry(retried)
    assert cluster.client.wait(third).state == "succeeded"


def test_what_a_person_has_cancelled_stays_so_unless_asked_for(cluster):
    first = cluster.shell("true", array="1-2", hold=True)
    second = cluster.shell("true", array="1-2", after=f"{first}:each")
    third = cluster.shell("true", array="1-5", after=second)
    cluster.client.cancel(f"{first}.2")
    cluster.client.release(first)
    assert f"depends on {first}.2, which was cancelled" in cluster.client.wait(second).message
    assert f"depends on {first}.2, which was cancelled" in cluster.rota("why", f"{second}.2").stdout
    assert cluster.client.wait(third).message in cluster.rota("why", third).stdout
    for job in (second, third):
        assert f"needs task {first}.2, which was cancelled" in cluster.rota("retry", job, status=1).stderr
    cluster.rota("retry", "--cancelled", second)
    assert cluster.client.wait(third).state == "succeeded"


@pytest.mark.parametrize("after", ["8_1", "aftercorr:8", "fit:all"])
def test_a_dependency_in_another_spelling_is_told_the_right_one(cluster, after):
    assert "JOB.TASK, JOB:each" in cluster.rota("submit", "--after", after, "--", "true", status=1).stderr


def test_a_job_that_has_finished_or_been_deleted_counts_as_it_ended(cluster):
    first = cluster.client.wait(cluster.shell("test {} = 1", array="1-2")).id
    cluster.client.rm(first)
    second = cluster.client.wait(cluster.shell("true", array="1-2", after=f"{first}:each")).id
    assert states(cluster, second) == {1: "succeeded", 2: "cancelled"}
    after = [f"{first}.1", f"{first}.2:failure", f"{first}:each:any"]
    assert cluster.client.wait(cluster.shell("true", array="1-2", after=after)).state == "succeeded"


def test_a_job_runs_after_one_task_and_is_retried_with_it(cluster):
    first = cluster.shell(f"[ {{}} = 7 ] || {gate()}; test -e mended", array="7,8", name="fit", hold=True)
    second = cluster.shell("true", after="fit.7")
    mender = cluster.shell("touch mended", after=f"{first}.7:failure")
    assert f"waits for task {first}.7 to succeed" in cluster.rota("ls", second).stdout
    cluster.client.release(first)
    assert f"the success of task {first}.7, which failed" in cluster.client.wait(second).message
    cluster.client.wait(mender)
    cluster.client.retry(second)
    assert cluster.client.wait(second).state == "succeeded"
    assert states(cluster, first) == {7: "succeeded", 8: "running"}
    (cluster.cwd / "gate").touch()


def test_what_has_no_counterpart_is_refused(cluster):
    first = cluster.shell("true", array="1-9:2", hold=True)
    with pytest.raises(
        RefusedError, match=f"task 4 would wait for task 4 of job {first}, which has only 1-9:2"
    ):
        cluster.shell("true", array="1,3-5", after=f"{first}:each")
    with pytest.raises(RefusedError, match="task 2 would wait"):
        cluster.shell("true", each=["a", "b"], after=f"{cluster.shell('true', each=['a'])}:each")
    assert "has no task 2" in cluster.rota("submit", "--after", f"{first}.2", "--", "true", status=1).stderr
    for after in (f"{first}.1:each", f"{first}:each:failure", f"{first}:every"):
        with pytest.raises(UsageError):
            cluster.shell("true", array="1", after=after)
    with pytest.raises(UsageError, match="not for Python calls"):
        cluster.executor(after=f"{first}:each")
    plain = cluster.shell("true", after=f"{first}:each")
    assert cluster.client.show(plain).message == f"waits for job {first} to succeed"
    assert (
        f"job {plain} to"
        in cluster.client.show(cluster.shell("true", array="5-6", after=f"{plain}:each")).message
    )
    cluster.client.cancel(first)


@pytest.mark.slow
@pytest.mark.parametrize("modes", list(product([True, None], repeat=2))[:3], ids=str)
def test_a_task_starts_with_what_its_counterparts_wrote_however_each_ran(cluster, modes, tmp_path):
    (cluster.cwd / ".gitignore").write_text("out/\n")
    shared = cluster.shell("echo shared > common", snapshot=modes[0], hold=True)
    code = f"[ {{}} = 1 ] || {gate(tmp_path / 'gate')}; mkdir -p out; echo a{{}} > out/{{}}"
    first = cluster.shell(code, array="1-2", snapshot=modes[0], after=shared)
    second = cluster.shell("echo b{} > {}.txt", array="1-2", snapshot=modes[1], after=f"{first}:each")
    third = cluster.shell("cat common out/{} {}.txt", array="1-2", snapshot=modes[1], after=f"{second}:each")
    single = cluster.shell("cat common out/1 1.txt", snapshot=modes[1], after=f"{second}.1")
    cluster.client.release(shared)
    assert cluster.client.output(cluster.client.wait(single)).split() == ["shared", "a1", "b1"]
    until(lambda: cluster.client.show(third).tasks.finished)
    if modes[0]:
        assert "yet to get the files" in cluster.rota("rm", shared, status=1).stderr
    (tmp_path / "gate").touch()
    assert cluster.client.output(cluster.client.wait(third)).split() == [
        "shared",
        "a1",
        "b1",
        "shared",
        "a2",
        "b2",
    ]

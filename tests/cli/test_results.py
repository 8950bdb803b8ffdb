"""A sweep as its researcher sees it: values, scores and causes."""

import csv
import dataclasses
import functools
import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import rota

from support.clusters import gate, until

TRAIN = r"""
echo "start $1 $2 $3"
[ -e mended ] || case $1,$3 in
  *,iris) echo "ValueError: bad shape $2 in /data/$3$2.csv" >&2; exit 1;;
  10,*) echo "FloatingPointError: overflow" >&2; exit 1;;
esac
echo "{\"acc\": $2.5, \"val\": {\"loss\": $1}}" > "$ROTA_RESULT"
"""
GRID = ["lr=0.1,1e-3,10", "depth=2,10", "data=iris,wine,mnist"]


@pytest.fixture
def sweep(cluster):
    command = ["sh", cluster.script(TRAIN, "train.sh"), "{lr}", "{depth}", "{data}"]
    return cluster.client.run(command, grid=GRID, cwd=cluster.cwd, mem="4G", time="2h").id


def tasks(cluster, *args):
    return [row["task"] for row in cluster.json("results", *args)]


def test_results_are_a_table_of_parameters_scores_and_errors(cluster, sweep):
    rows = cluster.json("results", sweep)
    assert rows == cluster.client.results(sweep) and len(rows) == 18
    assert list(rows[1].items())[:7] == [
        *(("task", 2), ("state", "succeeded"), ("lr", 0.1), ("depth", 2), ("data", "wine")),
        *(("acc", 2.5), ("val.loss", 0.1)),
    ]
    assert list(rows[0])[7:] == ["elapsed_s", "peak_memory_bytes", "error"] and rows[1]["elapsed_s"] > 0
    assert (rows[0]["acc"], rows[0]["error"]) == (
        None,
        "exit code 1: ValueError: bad shape 2 in /data/iris2.csv",
    )
    assert tasks(cluster, sweep, "--sort", "-acc")[:9] == [5, 6, 11, 12, 2, 3, 8, 9, 1]
    assert tasks(cluster, sweep, "--sort", "val.loss")[:5] == [8, 9, 11, 12, 2]
    typed = list(csv.DictReader(io.StringIO(cluster.rota("results", sweep, "--csv").stdout)))
    assert [typed[7][name] for name in ("lr", "acc", "error")] == ["1e-3", "2.5", ""]
    lines = cluster.rota("results", f"{sweep}.8").stdout.splitlines()
    assert [line.split()[:7] for line in lines] == [
        ["task", "state", "lr", "depth", "data", "acc", "val.loss"],
        ["8", "succeeded", "1e-3", "2", "wine", "2.5", "0.001"],
    ]


def test_every_view_of_a_task_has_its_values_and_failures_name_the_value_behind_them(cluster, sweep):
    groups = [(group.count, group.message, group.shared) for group in cluster.client.show(sweep).failures]
    assert groups == [
        (6, "exit code 1: ValueError: bad shape <n> in <path>", {"data": "iris"}),
        (4, "exit code 1: FloatingPointError: overflow", {"lr": "10"}),
    ]
    assert "all 6 have data=iris" in cluster.rota("wait", sweep, status=1).stderr
    whole = cluster.rota("show", sweep).stdout
    assert "lr=1e-3 depth=2 data=wine" in whole and "--mem 128M --time 5m would suit" in whole
    one = cluster.rota("show", f"{sweep}.8").stdout
    assert "sh train.sh 1e-3 2 wine" in one and "acc=2.5 val.loss=0.001" in one
    assert "(lr=10 depth=2 data=wine) failed" in cluster.rota("wait", f"{sweep}.14", status=1).stderr


def test_tasks_are_chosen_by_range_state_and_group(cluster, sweep):
    assert tasks(cluster, f"{sweep}.1,5,16-99") == [1, 5, 16, 17, 18]
    assert tasks(cluster, f"{sweep}.1-8", "--failed") == [1, 4, 7]
    assert (
        tasks(cluster, sweep, "--group", "2")
        == tasks(cluster, sweep, "--group", "floating")
        == [14, 15, 17, 18]
    )
    logs = cluster.rota("logs", f"{sweep}.2-14", "--failed")
    assert logs.stdout.splitlines() == [
        *(f"start {values} iris" for values in ("0.1 10", "1e-3 2", "1e-3 10", "10 2")),
        "start 10 2 wine",
    ]
    assert f"task {sweep}.14 (lr=10 depth=2 data=wine), failed: sh train.sh 10 2 wine" in logs.stderr
    assert "no group of failures '3'" in cluster.rota("retry", sweep, "--group", "3", status=1).stderr
    assert "no task among 30-40" in cluster.rota("retry", f"{sweep}.30-40", status=1).stderr
    assert "names several tasks" in cluster.rota("show", f"{sweep}.1-4", status=2).stderr
    (cluster.cwd / "mended").touch()
    for args, left in (
        ([f"{sweep}.1-7"], [10, 13, 14, 15, 16, 17, 18]),
        ([sweep, "--group", "overflow"], [10, 13, 16]),
    ):
        cluster.rota("retry", *args)
        cluster.client.wait(sweep)
        assert tasks(cluster, sweep, "--failed") == left
    assert cluster.client.results(f"{sweep}.1")[0]["acc"] == 2.5


def test_cancel_takes_a_range_or_the_waiting_tasks_and_leaves_the_rest(cluster):
    job = cluster.shell(gate(), array="10-100:10", max_running=1)
    until(lambda: cluster.client.task(f"{job}.10").state == "running")
    cluster.rota("cancel", f"{job}.15-45")
    assert tasks(cluster, job, "--state", "cancelled") == [20, 30, 40]
    assert tasks(cluster, job, "--state", "running") == [10]
    cluster.rota("cancel", job, "--state", "waiting")
    (cluster.cwd / "gate").touch()
    counts = cluster.client.wait(job).tasks
    assert (counts.succeeded, counts.cancelled) == (1, 9)


def test_jobs_are_chosen_by_pattern_state_and_user_and_never_anothers_unasked(fresh):
    fresh.start_server()
    own = [fresh.client.submit(["true"], name=name).id for name in ("fit-a", "fit-b", "plot", "x[1]")]
    others = fresh.as_user("bob").submit(["true"], name="fit-c").id

    def states():
        return [fresh.client.show(job).state.value for job in (*own, others)]

    fresh.rota("hold", "fit-*", "x[1]")
    assert states() == ["held", "held", "waiting", "held", "waiting"]
    assert "matches fat*" in fresh.rota("cancel", "plot", "fat*", status=1).stderr
    assert "either jobs or filters" in fresh.rota("hold", "plot", "--all", status=2).stderr
    fresh.rota("release", "*-b")
    fresh.rota("cancel", "--state", "held")
    assert states() == ["cancelled", "waiting", "waiting", "cancelled", "waiting"]
    fresh.rota("cancel", "--all")
    assert states()[4] == "waiting"
    fresh.rota("cancel", "--user", "bob")
    assert [removed["job"] for removed in fresh.json("rm", "fit*")] == own[:2]
    assert [removed["job"] for removed in fresh.json("rm", "--all")] == own[2:]
    assert [removed["job"] for removed in fresh.json("rm", "--user", "bob", "--state", "cancelled")] == [
        others
    ]


def test_a_job_counts_as_held_while_its_last_tasks_run(cluster):
    job = cluster.shell(gate(), array="1-2", max_running=1)
    cluster.until_started(job)
    cluster.client.hold(job)
    assert f"released job {job}" in cluster.rota("release", "--state", "held").stderr


def test_a_held_job_is_found_although_its_last_task_ends_meanwhile(cluster, monkeypatch):
    job = cluster.shell(gate(), array="1-2", max_running=1)
    cluster.until_started(job)
    cluster.client.hold(job)
    ls = rota.Client.ls

    def list_and_end_the_task(client, **filters):
        found = ls(client, **filters)
        (cluster.cwd / "gate").touch()
        until(lambda: client.show(job).state == "held")
        return found

    with monkeypatch.context() as patch:
        patch.setattr(rota.Client, "ls", list_and_end_the_task)
        assert f"released job {job}" in cluster.rota("release", "--state", "held").stderr


def test_ls_has_nodes_cpus_and_priority(cluster):
    job = cluster.shell(gate(), array="1-3", priority=7)
    cluster.until_started(job, 2)
    cluster.client.hold(job)
    header, row = map(str.split, cluster.rota("ls", job).stdout.splitlines())
    shown = dict(zip(header, row, strict=False))
    assert [shown[name] for name in ("CPUS", "NODES", "PRIORITY")] == [
        "2",
        cluster.client.nodes()[0].name,
        "7",
    ]
    assert row[-3:] == ["2", "running,", "held"]


def test_a_product_gives_each_task_its_row_its_variables_and_a_file_of_its_own(cluster):
    (cluster.cwd / "2.x.8").write_text("stale")
    code = "echo $ROTA_TASK $ROTA_PARAM_n $ROTA_PARAM_g $ROTA_PARAM_array"
    rows = [{"n": n} for n in range(1, 301)]
    job = cluster.shell(code, params=rows, grid="g=x,y", array="7-8", hold=True)
    cluster.client.cancel(f"{job}.1-1022,1027-1200")
    cluster.client.release(job)
    cluster.client.wait(job)
    assert cluster.client.output(job).splitlines() == [
        "1023 256 y 7",
        "1024 256 y 8",
        "1025 257 x 7",
        "1026 257 x 8",
    ]
    cluster.client.wait(cluster.shell("echo new", grid=["n=1,2", "g=x"], array="8", stdout="{n}.{g}.{}"))
    assert (cluster.cwd / "2.x.8").read_text() == "new\n"


def test_a_malformed_result_is_told_on_its_task_and_costs_nothing_else(cluster):
    code = """echo out; case {} in 1) echo "{'a': 1}";; 2) echo '{"a": NaN, "state": "=x"}';; esac >$ROTA_RESULT"""
    job = cluster.client.wait(cluster.shell(code, array="1-2", max_running=1)).id
    broken, fine = cluster.client.results(job)
    assert (broken["state"], broken["a"]) == ("succeeded", None) and "$ROTA_RESULT is not JSON" in broken[
        "error"
    ]
    assert math.isnan(fine["a"]) and (fine["result.state"], fine["error"]) == ("=x", None)
    assert cluster.json("results", job)[1]["a"] == "NaN"
    assert cluster.client.output(job) == "out\nout\n" and "{'a': 1}" in cluster.client.output(job, "stderr")
    code = "test {} = 2 || echo 1 > $ROTA_RESULT"
    job = cluster.client.wait(cluster.shell(code, array="1-2", max_running=1))
    assert [row["result"] for row in cluster.client.results(job)] == [1, None]


def test_names_that_look_like_numbers_stay_text(cluster):
    job = cluster.shell("true", grid=["id=007,010", "python=3.1,3.10", "rate=0.10,2"], hold=True)
    assert list(cluster.client.results(job)[2].values())[1:5] == ["held", "007", "3.10", 0.1]


def test_the_error_line_is_found_in_a_file_too(cluster):
    code = "#SBATCH --array=1-2\necho epoch 1; echo KeyError: $SLURM_ARRAY_TASK_ID >&2; echo bye; exit 1"
    job = cluster.client.run(script=cluster.cwd / cluster.script(code, "job.sh"), cwd=cluster.cwd)
    assert [group.message for group in job.failures] == ["exit code 1: KeyError: <n>"]


@dataclasses.dataclass
class Config:
    rate: float
    token: str = dataclasses.field(default="secret", repr=False)


def test_a_call_shows_its_arguments_in_short_and_reports_by_returning(cluster):
    def train(data, config, depth=1):
        if config["rate"] < 0:
            raise ValueError("negative learning rate")
        if depth > 2:
            raise ValueError(f"bad shape {depth}")
        return {"loss": np.float32(0.5), "model": object, "name": "x" * 1_000}

    class Loud:
        def __repr__(self):
            raise AssertionError

    with cluster.executor() as executor:
        for rate in (0.1, -1):
            for depth in (1, 3, 4):
                executor.submit(functools.partial(train, np.zeros((9, 2))), {"rate": rate}, depth=depth)
    rows = cluster.client.results(executor.job)
    assert [rows[0][name] for name in ("data", "config.rate", "depth", "loss")] == [
        "<ndarray 9x2>",
        0.1,
        1,
        0.5,
    ]
    assert "model" not in rows[0] and len(rows[0]["name"]) < 300
    assert [(group.message, group.shared) for group in cluster.client.show(executor.job).failures] == [
        ("ValueError: negative learning rate", {"config.rate": -1}),
        ("ValueError: bad shape <n>", {}),
    ]
    assert (
        "train(data=<ndarray 9x2>, config.rate=-1, depth=3)"
        in cluster.rota("show", f"{executor.job}.5").stdout
    )

    odd = [2**70, float("inf"), "\ud800", Path("a/b"), list(range(1_000)), Loud(), Config(0.5)]
    with cluster.executor(hold=True) as executor:
        futures = [executor.submit(lambda value: 1, value) for value in odd]
        executor.flush()
        assert [cluster.client.task(future.task).parameters for future in futures] == [
            *({"value": text} for text in (str(2**70), "Infinity", "\\ud800", "a/b")),
            *({"value": text} for text in ("[0, 1, 2, 3, 4, ... 1,000 in all]", "<Loud>")),
            {"value.rate": 0.5},
        ]
        cluster.client.cancel(executor.job)


def test_only_the_owner_and_admins_see_values_and_the_words_of_failures(fresh):
    fresh.serve()
    job = fresh.shell(
        f"echo KeyError: secret >&2; [ $ROTA_TASK = 3 ] && {gate()}; exit 1", grid="p=secret,secret,secret"
    )
    until(lambda: fresh.client.show(job).tasks.failed == 2 and fresh.client.running())
    for client, may_see in ((fresh.as_user("bob"), False), (fresh.client, True)):
        page = client._connection.request("GET", f"/jobs/{job}/tasks", dict)
        seen = [client.show(job), client.task(f"{job}.1"), list(client.attempts(job)), client.running(), page]
        assert ["secret" in repr(each) for each in seen] == [may_see] * 5


def test_a_job_records_its_commit_and_names_the_tasks_that_started_after_an_edit(cluster):
    def git(*args):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *args]
        return subprocess.run(
            command, cwd=cluster.cwd, check=True, capture_output=True, text=True
        ).stdout.strip()

    (cluster.cwd / "lib").mkdir()
    cluster.script("from . import deep", "lib/__init__.py")
    deep = cluster.cwd / cluster.script("RATE = 1", "lib/deep.py")
    cluster.script("import lib", "train.py")
    cluster.script("unused = 1", "plot.py")
    wait = "while [ ! -e go$ROTA_TASK ]; do sleep 0.05; done"
    script = cluster.cwd / cluster.script(f"{sys.executable} -S train.py; {wait}", "job.sh")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "a")
    job = cluster.client.submit(script=script, array="1-5", max_running=1, cwd=cluster.cwd).id
    assert (cluster.client.show(job).commit, cluster.client.show(job).is_dirty) == (
        git("rev-parse", "HEAD"),
        False,
    )
    for task, text in enumerate(["RATE = 1", "RATE = 2", "RATE = 2", "RATE = 1", "RATE = 1"], 1):
        until(lambda task=task: cluster.client.task(f"{job}.{task}").state == "running")
        deep.write_text(text)
        cluster.script(f"unused = {task}", "plot.py")
        (cluster.cwd / f"go{task}").touch()
    for command in ("wait", "show", "results"):
        done = cluster.rota(command, job)
        assert "2 tasks (3-4) started after lib/deep.py was edited" in done.stdout + done.stderr
        assert "--snapshot" in done.stdout + done.stderr
    # In its own process, since one whose git has been slow reuses the last answer for a while.
    later = cluster.rota("submit", "--hold", "--", "true", process=True).stdout
    assert cluster.client.show(int(later)).is_dirty


def test_a_job_that_runs_after_any_ending_is_told_which(cluster):
    first = cluster.shell("exit $(($ROTA_TASK - 1))", array="1-2")
    fine = cluster.shell("true")
    code = "echo $ROTA_AFTER_STATE $ROTA_AFTER"
    whole = cluster.shell(code, after=[f"{fine}:any", f"{first}:any"])
    each = cluster.shell(code, array="1-2", after=f"{first}:each:any")
    assert cluster.client.output(cluster.client.wait(whole)) == f"failed {fine}=succeeded {first}=failed\n"
    assert (
        cluster.client.output(cluster.client.wait(each))
        == f"succeeded {first}.1=succeeded\nfailed {first}.2=failed\n"
    )


@pytest.mark.slow
def test_a_million_rows_stream_through_little_memory(fresh):
    fresh.start_server()
    job = fresh.shell("true", grid=["a=1..1000", "b=1..1000"], hold=True)
    server = psutil.Process(fresh.pid("server"))
    before = server.memory_info().rss
    process = fresh.spawn("results", job, "--json", stdout=subprocess.PIPE)
    most = 0
    for count, line in enumerate(process.stdout):
        if count % 100_000 == 2:
            most = max(most, psutil.Process(process.pid).memory_info().rss)
            assert json.loads(re.sub(",$", "", line))["a"] == count // 1_000 + 1
    assert count == 1_000_001 and most < 200 << 20 and server.memory_info().rss - before < 100 << 20

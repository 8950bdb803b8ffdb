import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import rota
from rota.compat.joblib import backend
from rota.host.home import host_name

from support.clusters import alive, gate, lines, pids, until

pytestmark = pytest.mark.slow  # the workers import scikit-learn

rota.register_joblib()


def on(cluster, **options):
    return joblib.parallel_config(backend="rota", home=cluster.home, cwd=cluster.cwd, **options)


def shell(code):
    return delayed(subprocess.call)(code, shell=True)


def job_of_a_task():
    [job] = Parallel()([delayed(os.getenv)("ROTA_JOB")])
    return int(job)


@pytest.mark.slow
def test_scikit_learn_runs_in_workers_and_gives_the_same_scores(cluster):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    def search():
        scoring = {"score": "accuracy", "job": lambda *_: int(os.environ.get("ROTA_JOB", 0))}
        grid = GridSearchCV(
            DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2, 3]}, scoring=scoring, refit=False
        )
        return grid.fit(*load_iris(return_X_y=True)).cv_results_

    here = search()
    with cluster.executor() as executor, joblib.parallel_config(backend="rota", executor=executor):
        there = search()
    assert list(there["mean_test_score"]) == list(here["mean_test_score"])
    assert (set(here["mean_test_job"]), set(there["mean_test_job"])) == ({0}, {executor.job})


def test_quick_tasks_are_batched_and_keep_their_order(cluster):
    with on(cluster):
        assert Parallel()(delayed(pow)(n, exp=2) for n in range(3_000)) == [n * n for n in range(3_000)]
        assert cluster.client.show(job_of_a_task()).tasks.total < 1_500


def test_parallels_share_a_job_and_its_workers_until_the_block_ends(cluster):
    with on(cluster, max_running=1, mem="500M"):
        first = Parallel()([delayed(os.getpid)()])
        with Parallel() as parallel:
            assert (
                parallel([delayed(os.getpid)()]) == parallel([delayed(os.getpid)()]) == first != [os.getpid()]
            )
        job = job_of_a_task()
    ended = cluster.client.wait(job, timeout=60)
    assert (ended.state, ended.request.memory_bytes) == ("succeeded", 500 << 20)


def test_an_idle_job_is_closed_and_another_made_when_needed(cluster, monkeypatch):
    monkeypatch.setattr(backend, "_IDLE_S", 0.05)
    with on(cluster):
        assert cluster.client.wait(job := job_of_a_task(), timeout=60).state == "succeeded"
        assert job_of_a_task() > job


def test_n_jobs_limits_what_runs_at_once(fresh):
    fresh.serve("--cpus", "4")
    with on(fresh):
        assert (joblib.effective_n_jobs(-1), joblib.effective_n_jobs(-2)) == (4, 3)
        job = job_of_a_task()
        results = Parallel(n_jobs=2, return_as="generator")([shell(f"echo $$ >> pids; {gate()}")] * 4)
        pids(fresh.cwd / "pids", 2)
        assert fresh.client.show(job).tasks.total == 3
        (fresh.cwd / "gate").touch()
        assert list(results) == [0] * 4


def test_a_pool_without_machines_counts_at_its_full_size(fresh):
    fresh.configure(listen="127.0.0.1:0")
    fresh.serve()
    commands = dict.fromkeys(("launch", "list", "terminate"), "true")
    fresh.client.add_pool("site", kind="command", cpus=8, max_machines=5, **commands)
    for options, expected in [
        ({}, 42),
        ({"cpus": 2}, 21),
        ({"pool": "site"}, 40),
        ({"max_running": 7}, 7),
        ({"exclusive": True}, 6),
        ({"exclude": host_name()}, 40),
    ]:
        with on(fresh, **options):
            assert joblib.effective_n_jobs(-1) == expected


def test_an_error_stops_its_own_parallel_and_no_other(cluster):
    def fail_once_the_other_runs():
        subprocess.call(gate("pids"), shell=True)
        raise KeyError("mine")

    with on(cluster):
        with pytest.raises(KeyError, match="mine"):
            Parallel()([shell("echo $$ > new; mv new pids; sleep 600"), delayed(fail_once_the_other_runs)()])
        until(lambda: not alive(pids(cluster.cwd / "pids")[0]))
        other = Parallel(return_as="generator_unordered")([shell(gate())])
        with pytest.raises(TypeError, match="cannot pickle"):
            Parallel()([delayed(id)(threading.Lock())])
        (cluster.cwd / "gate").touch()
        assert list(other) == [0]


def test_a_timeout_stops_the_tasks(cluster):
    with on(cluster):
        job = job_of_a_task()
        with pytest.raises(multiprocessing.TimeoutError):
            Parallel(timeout=0.2)(delayed(time.sleep)(600) for _ in range(9))
    assert cluster.client.wait(job, timeout=60).tasks.cancelled


@pytest.mark.parametrize("handler", ["raise", "pass"])
def test_ctrl_c_stops_the_tasks(cluster, handler):
    code = f"""
        import subprocess, joblib, rota
        rota.register_joblib()
        try:
            with joblib.parallel_config(backend="rota"):
                joblib.Parallel()([joblib.delayed(subprocess.getoutput)("echo $ROTA_JOB >> job; sleep 600")] * 9)
        except KeyboardInterrupt:
            {handler}
    """
    client = cluster.spawn(cluster.script(code), program=[sys.executable], stderr=subprocess.DEVNULL)
    job = pids(cluster.cwd / "job")[0]
    client.send_signal(signal.SIGINT)
    client.wait(30)
    assert cluster.client.wait(job, timeout=60).tasks.cancelled
    assert len(lines(cluster.cwd / "job")) <= 4


def test_a_nested_parallel_stays_in_its_worker(cluster):
    def outer():
        return set(Parallel(n_jobs=2)(delayed(os.getpid)() for _ in range(4))) == {os.getpid()}

    with on(cluster):
        assert Parallel()(delayed(outer)() for _ in range(4)) == [True] * 4


def test_an_array_that_tasks_share_travels_once(fresh):
    table = np.random.default_rng(0).random(500_000)
    with on(fresh):
        assert Parallel(batch_size=3)(delayed(np.take)(table, indices=n) for n in range(60)) == list(
            table[:60]
        )
    assert sum(path.stat().st_size for path in fresh.home.glob("blobs/*/*")) < 1.9 * table.nbytes


def test_a_given_executor_stays_open(cluster):
    with cluster.executor() as executor:
        with joblib.parallel_config(backend="rota", executor=executor):
            assert job_of_a_task() == executor.job
        assert executor.submit(abs, -1).result() == 1
        with pytest.raises(rota.UsageError, match="cpus was given"):
            joblib.parallel_config(backend="rota", executor=executor, cpus=2)
    with (
        joblib.parallel_config(backend="rota", executor=executor),
        pytest.raises(RuntimeError, match="after shutdown"),
    ):
        job_of_a_task()


def test_wrong_options_and_a_missing_joblib_are_named(monkeypatch):
    with pytest.raises(TypeError, match="no option 'memory'"):
        joblib.parallel_config(backend="rota", memory="1G")
    with pytest.raises(rota.UsageError, match=r"must be a rota\.Executor"):
        joblib.parallel_config(backend="rota", executor=4)
    monkeypatch.setitem(sys.modules, "joblib", None)
    with pytest.raises(rota.UsageError, match="joblib is not installed"):
        rota.register_joblib()

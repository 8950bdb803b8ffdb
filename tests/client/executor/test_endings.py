"""Every future ends, whatever is raised on the threads that resolve it."""

import os
import sys

import joblib
import pytest

import rota
import rota.dispy as dispy

from support.clusters import gate

SHORT_OF_MEMORY = """
import resource, psutil

def leave_only(size):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, -1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("room", ["40 << 20", "100 << 20"], ids=["to receive", "to load"])
def test_a_result_too_large_for_the_client_fails_only_its_own_future(cluster, room):
    code = f"""
import rota
with rota.Executor() as executor:
    executor.submit(abs, 1).result()
    leave_only({room})
    futures = [executor.submit(bytes, size) for size in (1, 70 << 20, 2)]
    try:
        futures[1].result()
    except rota.CallError as error:
        print(futures[0].result(), futures[2].result(), error.message.rpartition(": ")[2])
    try:
        list(executor.map(bytes, [70 << 20]))
    except rota.CallError as error:
        print(type(error.__cause__).__name__)
"""
    said = cluster.python(SHORT_OF_MEMORY + code).stdout.splitlines()
    assert said == [r"b'\x00' b'\x00\x00' it does not fit in this process's memory", "MemoryError"]


def test_a_callback_that_exits_or_a_future_set_by_hand_stops_no_other(cluster):
    with cluster.executor() as executor:
        futures, called = [executor.submit(os.system, gate()) for _ in range(20)], []
        futures[0].add_done_callback(lambda _: sys.exit())
        futures[0].add_done_callback(called.append)
        futures[1].set_result("mine")
        (cluster.cwd / "gate").touch()
        assert [future.result(60) for future in futures] == [0, "mine", *[0] * 18]
    assert called == futures[:1]


def test_joblib_ends_when_its_input_exits(cluster):
    def tasks():
        yield from (joblib.delayed(abs)(number) for number in range(20))
        sys.exit(7)

    rota.register_joblib()
    with (
        joblib.parallel_config(backend="rota", home=cluster.home, cwd=cluster.cwd),
        pytest.raises(SystemExit, match="7"),
    ):
        joblib.Parallel(n_jobs=2, batch_size=1)(tasks())


def test_a_dispy_job_ends_when_loading_its_result_exits(cluster, monkeypatch):
    def compute(exits):
        import sys

        class Exits:
            def __reduce__(self):
                return sys.exit, ()

        return Exits() if exits else "fine"

    monkeypatch.setenv("ROTA_HOME", str(cluster.home))
    monkeypatch.chdir(cluster.cwd)
    with dispy.JobCluster(compute) as jobs:
        bad, good = jobs.submit(True), jobs.submit(False)
        assert (bad(), good()) == (None, "fine")
    assert bad.status == dispy.DispyJob.Terminated and "cannot be loaded" in bad.exception

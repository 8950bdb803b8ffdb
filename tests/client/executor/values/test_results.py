import asyncio
import concurrent.futures as cf
import os
import pickle
import threading

import pytest

import rota
from rota.client.executor import mapping
from rota.client.pickling import serialize
from rota.client.transport.connection import Connection

from support.clusters import until

LARGE = 300_000


@pytest.fixture
def downloads(monkeypatch):
    """The thread of each. The next fails if the test has put an error in `failures`."""

    class Seen(list):
        def __init__(self):
            self.failures = []

    def open_blob(connection, job, blob):
        seen.append(threading.current_thread())
        if seen.failures:
            raise seen.failures.pop()
        return real(connection, job, blob)

    seen, real = Seen(), Connection.open_blob
    monkeypatch.setattr(Connection, "open_blob", open_blob)
    return seen


def test_only_result_downloads_and_only_once(cluster, downloads):
    called = []
    with cluster.executor() as executor:
        futures = [executor.submit(bytearray, LARGE) for _ in range(3)]
        futures[0].add_done_callback(called.append)
        assert not cf.wait(futures).not_done
        assert [(f.done(), f.exception()) for f in cf.as_completed(futures)] == [(True, None)] * 3
    assert called
    assert not downloads
    assert all(future._is_unfetched for future in futures)
    with cf.ThreadPoolExecutor(8) as threads:
        values = list(threads.map(lambda _: futures[0].result(timeout=0), range(8)))
    assert values[0] == bytes(LARGE)
    assert len(set(map(id, values))) == len(downloads) == 1
    assert [future._is_unfetched for future in futures] == [False, True, True]
    assert len({future._result.digest for future in futures}) == 3


def test_a_failed_download_can_be_tried_again_and_a_deleted_result_says_so(cluster, downloads):
    with cluster.executor() as executor:
        first, second = executor.submit(bytes, LARGE), executor.submit(bytes, LARGE)
    downloads.failures.append(OSError(24, "Too many open files"))
    with pytest.raises(rota.CallError, match="Too many open files"):
        first.result()
    assert first.result() == bytes(LARGE)
    cluster.client.rm(executor.job)
    with pytest.raises(rota.NotFoundError, match=f"the result of call {second.task} has been deleted"):
        second.result()


def test_an_awaiter_downloads_outside_its_loop_and_hears_of_a_failure(cluster, downloads):
    async def main():
        downloads.failures.append(OSError(24, "Too many open files"))
        with pytest.raises(rota.CallError, match="Too many open files"):
            await asyncio.wait_for(asyncio.wrap_future(future), 30)
        return await asyncio.wrap_future(future)

    with cluster.executor() as executor:
        future = executor.submit(bytes, LARGE)
        assert asyncio.run(main()) == bytes(LARGE)
    assert threading.current_thread() not in downloads


def test_a_map_downloads_each_result_as_it_is_taken(cluster, downloads, monkeypatch):
    monkeypatch.setattr(mapping, "_AHEAD_CALLS", 2)
    with cluster.executor() as executor:
        results = executor.map(bytes, range(LARGE, LARGE + 5))
    assert not downloads
    assert list(map(len, results)) == list(range(LARGE, LARGE + 5))


def test_a_large_exception_or_report_arrives_at_once(cluster):
    def fail():
        rota.report(bytes(LARGE))
        raise ValueError(1, bytearray(LARGE)) from None

    with cluster.executor() as executor:
        future = executor.submit(fail)
    assert (future.provisional, future.exception().args) == (bytes(LARGE), (1, bytes(LARGE)))


def test_a_blob_without_arrays_is_a_plain_pickle_as_in_the_last_release(cluster):
    with cluster.executor() as executor:
        future = executor.submit(list, bytes(LARGE))
    [blob] = cluster.home.glob(f"blobs/*/{future._result.digest}")
    assert pickle.loads(blob.read_bytes()) == [0] * LARGE
    assert serialize.load_result(pickle.dumps([1], 5) + b"\nlist", open) == [1]


def test_a_private_clusters_results_outlive_it_while_their_futures_do_and_leave_nothing(fresh):
    code = """
        import os, pathlib, signal, tempfile, rota
        def held(): return open("/proc/self/maps").read().count("/blobs/")
        def write():
            pathlib.Path("made").write_bytes(bytes(400_000))
            return rota.File("made")
        tempfile.tempdir = os.path.abspath("temporary")
        with rota.Executor(local=1) as executor:
            futures = [executor.submit(bytes, 300_000 + n) for n in range(4)]
            file, ref = executor.submit(write), executor.put(bytes(300_009))
            futures.pop().exception()
        print(os.listdir("temporary"), held())
        print(len(futures[0].result()), len(ref.result()), os.path.getsize(file.result()), held())
        del futures, ref
        print(held(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    (fresh.cwd / "temporary").mkdir()
    said = fresh.python(code, status=-9).stdout.splitlines()
    assert said == ["[] 5", "300000 300009 400000 3", "0"]
    until(lambda: not os.listdir(fresh.cwd / "temporary"))


def test_a_result_is_whole_in_a_call_of_another_job_and_turns_no_global_back(cluster):
    code = """
        import pathlib, numpy, rota
        TABLE = numpy.ones(50_000)
        class Model:
            NOTES = "x" * 200_000
            def predict(self): return RATE * TABLE.sum()
        def train():
            pathlib.Path("log").write_text("trained")
            return Model(), numpy.ones(100_000), rota.File("log")
        def use(trained):
            model, weights, log = trained
            said = RATE, model.predict(), len(model.NOTES), weights.sum(), log.read_text()
            weights[0] = 5
            log.path.write_text("spoilt")
            return said
        RATE = 1
        with rota.Executor() as executor:
            trained = executor.submit(train)
        with rota.Executor() as executor:
            passed_on = executor.submit(lambda value: value, trained)
        RATE = 2
        with rota.Executor(max_running=1) as executor:
            for future in (passed_on, trained):
                print(*executor.submit(use, future).result())
    """
    assert cluster.python(code).stdout == "2 100000.0 200000 100000.0 trained\n" * 2

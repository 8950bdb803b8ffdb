"""A large result goes once its future is dropped and the calls that take it have succeeded, and in no other case."""

import operator
import subprocess
import threading

import pytest

import rota

from support.clusters import gate, until

LARGE = 300_000


def gated(executor, name="gate"):
    return executor.submit(subprocess.call, gate(name), shell=True)


def blob_of(cluster, future):
    assert future.exception() is None
    [path] = cluster.home.glob(f"blobs/*/{future._result.digest}")
    return path


def let_the_server_delete(cluster):
    """Returns after a search that began later than this call."""
    with cluster.executor() as executor:
        made = executor.submit(bytes, LARGE)
        executor.submit(len, made)
    blob = blob_of(cluster, made)
    del made
    until(lambda: not blob.exists())


def test_only_a_dropped_result_that_only_calls_needed_goes_and_only_after_the_last_of_them(cluster):
    names = "dropped", "held", "fetched", "unused", "awaited", "of_failed", "of_cancelled"
    with cluster.executor() as maker, cluster.executor() as taker:
        made = {name: maker.submit(bytes, LARGE) for name in names}
        for name in set(names) - {"unused"}:
            maker.submit(len, made[name])
        late = taker.submit(lambda value, _: len(value), made["awaited"], gated(taker))
        failed = taker.submit(operator.neg, made["of_failed"])
        taker.submit(print, made["of_cancelled"], late).cancel()
        made["fetched"].result()
        blobs = {name: blob_of(cluster, future) for name, future in made.items()}
        assert isinstance(failed.exception(), TypeError)
        held = made["held"]
        made.clear()
        let_the_server_delete(cluster)
        until(lambda: not blobs["dropped"].exists())
        assert [name for name in names if not blobs[name].exists()] == ["dropped"]
        (cluster.cwd / "gate").touch()
        assert late.result() == LARGE
        until(lambda: not blobs["awaited"].exists())
    assert held.result() == bytes(LARGE)
    with rota.Executor.attach(maker.job, home=cluster.home) as attached:
        with pytest.raises(rota.NotFoundError, match=f"call {maker.job}.1 has been deleted") as raised:
            attached.futures[0].result()
        assert "drops the future" in raised.value.hint
        assert attached.submit(len, attached.futures[1]).result() == LARGE
    del attached, raised
    let_the_server_delete(cluster)
    assert [name for name in names if not blobs[name].exists()] == ["dropped", "awaited"]


@pytest.mark.slow
def test_a_chain_leaves_only_what_its_program_held_although_that_and_the_server_have_gone(fresh):
    code = f"""
        import operator, subprocess, rota
        def main():
            executor = rota.Executor(name="chain")
            gated = executor.submit(subprocess.call, {gate("gate")!r}, shell=True)
            state = executor.submit(lambda _: bytes({LARGE}), gated)
            for step in range(10):
                state = executor.submit(operator.add, state, b"x")
                if step == 4:
                    halfway = state
            executor.shutdown(wait=False)
        main()
    """
    fresh.python(code)
    fresh.kill("server")
    (fresh.cwd / "gate").touch()
    fresh.client.wait("chain")

    with rota.Executor.attach("chain", home=fresh.home) as attached:
        digests = [future.exception() or future._result.digest for future in attached.futures[1:]]
        until(lambda: len({path.name for path in fresh.home.glob("blobs/*/*")}.intersection(digests)) == 2)
        assert [len(attached.futures[index].result()) - LARGE for index in (6, 11)] == [5, 10]


def test_a_block_that_an_exception_ends_leaves_what_it_held(cluster):
    def run():
        with cluster.executor() as executor:
            made = executor.submit(bytes, LARGE)
            executor.submit(len, made)
            raise ValueError(blob_of(cluster, made))

    try:
        run()
    except ValueError as error:
        [blob] = error.args
    let_the_server_delete(cluster)
    assert blob.exists()


def test_a_dropped_input_still_calls_back(cluster):
    called = threading.Semaphore(0)
    with cluster.executor() as executor:
        before, after = gated(executor), gated(executor)
        before.add_done_callback(lambda _: called.release())
        total = executor.submit(operator.add, before, after)
        after.add_done_callback(lambda _: called.release())
        del before, after
        (cluster.cwd / "gate").touch()
    assert total.result() == 0
    assert [called.acquire(blocking=False) for _ in range(3)] == [True, True, False]

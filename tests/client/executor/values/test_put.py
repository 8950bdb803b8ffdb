import functools
import os

import numpy
import pytest

import rota

from support.clusters import until


@pytest.mark.parametrize("size", [3, 100_000])
def test_it_is_the_value_as_it_was_wherever_it_is_passed(cluster, size):
    def spoil(array, index=0):
        array[index] += 1
        return array[index]

    array = numpy.zeros(size)
    with cluster.executor(max_running=1) as executor:
        ref = executor.put(array)
        array[:] = 7
        nested = executor.put({"inner": [ref]})
        assert list(executor.map(spoil, [ref] * 3)) == [1] * 3
        assert list(executor.map(functools.partial(spoil, ref), [0, 0, 1])) == [1] * 3
        assert executor.submit(lambda: spoil(ref)).result() == 1
        assert executor.submit(lambda a, b: a[0]["k"] is b, [{"k": ref}], b=ref).result()
        assert executor.submit(lambda given: len(given["inner"][0]), nested).result() == size
    with cluster.executor() as other:
        assert other.submit(spoil, ref).result() == 1
    assert not ref.result().any()
    assert not nested.result()["inner"][0].any()


def test_it_may_hold_the_scripts_classes_and_turns_no_global_back(cluster):
    code = """
        import rota
        class Model:
            def rate(self): return RATE
        def double(): return 2 * RATE
        RATE = 1
        with rota.Executor(max_running=1) as executor:
            ref = executor.put((Model(), double, lambda: RATE, bytes(10_000)))
            for RATE in (1, 2):
                print(executor.submit(lambda v: (RATE, v[0].rate(), v[1](), v[2]()), ref).result())
            print(executor.submit(lambda v: v[0].rate(), ref).result())
        print(type(ref.result()[0]) is Model, ref.result()[1] is double)
    """
    assert cluster.python(code).stdout.splitlines() == ["(1, 1, 2, 1)", "(2, 2, 4, 2)", "2", "True True"]


def test_its_job_keeps_it_though_no_call_names_it_and_then_it_is_gone_by_name(cluster):
    with cluster.executor() as executor:
        ref = executor.put(os.urandom(10_000))
    [blob] = cluster.home.glob(f"blobs/*/{ref._pickled}")
    cluster.client.rm(executor.job)  # which deletes only what the job holds, as the sweep spares only that
    until(lambda: not blob.exists())
    with pytest.raises(rota.NotFoundError, match="put has been deleted"):
        ref.result()
    with cluster.executor() as other:
        assert "put it again" in other.submit(len, ref).exception().hint
        assert other.submit(abs, -1).result() == 1


def test_it_is_refused_where_it_cannot_be_had(cluster, fresh):
    with fresh.executor() as elsewhere:
        foreign = elsewhere.put([1])
    with cluster.executor() as executor:
        with pytest.raises(rota.RefusedError, match="put on another cluster"):
            executor.submit(len, foreign).result()
        with pytest.raises(rota.UsageError, match="a future cannot be put"):
            executor.put([executor.submit(abs, 1)])
        with pytest.raises(TypeError, match="not into a setup"):
            cluster.executor(setup=print, setup_args=[executor.put(1)])
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.put(1)

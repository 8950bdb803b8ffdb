import asyncio
import concurrent.futures as cf
import functools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter

import cloudpickle
import pytest

import rota

from support.clusters import gate, lines, pids, until


def blocked(executor, name="gate"):
    future = executor.submit(subprocess.call, f"echo $$ >> pids; {gate(name)}", shell=True)
    until(future.running)
    return future


def test_it_works_with_the_standard_librarys_tools(cluster):
    async def awaited():
        in_loop = asyncio.get_running_loop().run_in_executor(executor, pow, 2, 4)
        return await asyncio.wrap_future(executor.submit(pow, 2, 5)), await in_loop

    with cluster.executor() as executor:
        assert isinstance(executor, cf.Executor)
        futures = [executor.submit(pow, n, exp=2) for n in range(20)]
        assert {future.result() for future in cf.as_completed(futures)} == {n * n for n in range(20)}
        assert cf.wait(futures).not_done == set()
        assert list(executor.map(lambda a, b: a + b, range(5_000), range(5_000))) == list(range(0, 10_000, 2))
        assert asyncio.run(awaited()) == (32, 16)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert cluster.client.show(executor.job).tasks.succeeded == 5_022


def test_a_callback_may_submit(cluster):
    chained = cf.Future()
    with cluster.executor() as executor:
        executor.submit(abs, -2).add_done_callback(
            lambda f: chained.set_result(executor.submit(str, f.result()))
        )
        assert chained.result().result() == "2"


def test_many_threads_may_submit(cluster):
    with cluster.executor() as executor, cf.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: executor.submit(abs, -n).result(), range(400))) == list(range(400))


def test_map_times_out_and_cancels_the_rest(cluster):
    with cluster.executor() as executor:
        with pytest.raises(TimeoutError):
            list(executor.map(time.sleep, [600] * 50, timeout=0.2))
        until(lambda: cluster.client.show(executor.job).tasks.cancelled >= 48)
        cluster.client.cancel(executor.job)


def test_shutdown_cancels_what_has_not_started_and_lets_the_rest_finish(cluster):
    executor = cluster.executor()
    running = [blocked(executor), blocked(executor)]
    waiting = [executor.submit(open, "never", "w") for _ in range(20)]
    executor.shutdown(wait=False, cancel_futures=True)
    assert not cf.wait(waiting).not_done
    (cluster.cwd / "gate").touch()
    executor.shutdown()
    assert [future.result() for future in running] == [0, 0]
    assert all(future.cancelled() for future in waiting)
    assert not (cluster.cwd / "never").exists()


def test_calls_that_have_started_keep_their_retries_through_shutdown(cluster):
    executor = cluster.executor(retries=2)
    second_time = '[ "$ROTA_ATTEMPT" = 2 ]'
    resting = executor.submit(subprocess.check_call, f"{second_time} && {gate()}", shell=True)
    until(lambda: cluster.causes(executor.job))
    running = executor.submit(subprocess.check_call, f"{gate()}; {second_time}", shell=True)
    until(running.running)
    executor.shutdown(wait=False, cancel_futures=True)
    executor.flush()
    (cluster.cwd / "gate").touch()
    assert (resting.result(), running.result()) == (0, 0)


def test_cancel_spares_a_running_call_and_stop_does_not(cluster):
    with cluster.executor(max_running=1) as executor:
        running, waiting = blocked(executor), executor.submit(open, "never", "w")
        assert waiting.cancel()
        assert not running.cancel()
        assert running.stop()
        assert (done := executor.submit(abs, -1)).result() == 1
        assert not done.stop()
    assert running.cancelled()
    assert not (cluster.cwd / "never").exists()


def test_cancelling_the_job_from_outside_ends_its_futures(cluster):
    with cluster.executor(max_running=1) as executor:
        futures = [blocked(executor), executor.submit(abs, 1)]
        executor.flush()
        cluster.rota("cancel", executor.job)
        cf.wait(futures)
        assert all(future.cancelled() for future in futures)
        with pytest.raises(rota.RefusedError, match="takes no more calls: cancelled by"):
            executor.submit(abs, 1).result()


def test_an_exception_arrives_as_itself_with_its_remote_traceback(cluster):
    class PickyError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    def deep_inside():
        try:
            {}["key"]
        except KeyError as error:
            raise PickyError(code=4) from error

    with cluster.executor() as executor:
        error = executor.submit(deep_inside).exception()
    assert (type(error), error.code, type(error.__cause__)) == (PickyError, 4, KeyError)
    assert "in deep_inside" in "".join(traceback.format_exception(error))
    assert cluster.client.show(executor.job).failures[0].message.endswith("PickyError: code 4")


@pytest.mark.parametrize(
    ("code", "attribute"),
    [
        ("b'\\xff'.decode()", "reason"),
        ("raise SystemExit(3)", "code"),
        ("raise StopIteration(3)", "value"),
        ("open('/no/such/file')", "filename"),
        ("import no_such_module", "name"),
        ("1 +", "offset"),
        ("import json; json.loads('[1,')", "pos"),
        ("import subprocess; subprocess.check_call('false')", "returncode"),
        ("raise ExceptionGroup('several', [ValueError(1)])", "message"),
        ("error = KeyError(1); error.add_note('why'); raise error", "__notes__"),
    ],
)
def test_an_exception_keeps_its_attributes(cluster, code, attribute):
    with pytest.raises(BaseException) as local:
        exec(code, {})
    with cluster.executor() as executor:
        remote = executor.submit(exec, code, {}).exception()
    assert (type(remote), str(remote)) == (local.type, str(local.value))
    assert getattr(remote, attribute) == getattr(local.value, attribute)


def test_classes_from_main_keep_their_identity_both_ways(cluster):
    code = """
        import dataclasses, enum, rota
        Colour = enum.Enum("Colour", "RED BLUE")
        class Oops(Exception): pass
        @dataclasses.dataclass
        class Point:
            colour: Colour
            def scale(self): return SCALE
        def paint(point):
            assert isinstance(point, Point) and point.colour is Colour.RED
            return Point(Colour.BLUE)
        def fail(point): raise Oops(point)
        SCALE = 1
        with rota.Executor() as executor:
            point = executor.submit(paint, Point(Colour.RED)).result()
            error = executor.submit(fail, point).exception()
        SCALE = 2
        print(isinstance(point, Point), point.colour is Colour.BLUE, isinstance(error, Oops), point.scale())
    """
    assert cluster.python(code).stdout == "True True True 2\n"


def test_what_cannot_travel_fails_only_its_own_call(cluster):
    class Unloadable(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    def throw(make):
        raise make()

    with cluster.executor() as executor:
        futures = {
            "result, a lock, cannot be pickled": executor.submit(threading.Lock),
            "Unloadable, cannot be loaded": executor.submit(lambda: Unloadable()),
            "ValueError: .*cannot be pickled.*in throw": executor.submit(
                throw, lambda: ValueError(threading.Lock())
            ),
            "Unloadable: why.*cannot be loaded.*in throw": executor.submit(throw, lambda: Unloadable("why")),
            "cannot pickle": executor.submit(id, threading.Lock()),
            "not a number": executor.submit(id, Unloadable()),
        }
        for message, future in futures.items():
            with pytest.raises(Exception, match=f"(?s){message}"):
                future.result()
        assert executor.submit(abs, -1).result() == 1


def test_a_call_sees_things_as_they_were_at_submit(cluster):
    code = """
        import rota
        scale, offsets, big = 1, [0], bytearray(300_000)
        def inner(): return scale
        def by_name(): return inner()
        def in_place(): return offsets[0]
        def spoil(data):
            data[1] += 1
            return data[0] + data[1]
        with rota.Executor(max_running=1) as executor:
            futures = []
            for scale in (1, 2, 3):
                offsets[0] = big[0] = scale
                futures += [executor.submit(by_name), executor.submit(in_place), executor.submit(spoil, big)]
            futures.append(executor.submit(spoil, big))
            print(*(future.result() for future in futures))
    """
    assert cluster.python(code).stdout == "1 1 2 2 2 3 3 3 4 4\n"


@pytest.mark.parametrize(("size", "count"), [(50_000, 200), (5_000_000, 20)])
def test_a_large_function_or_argument_is_stored_once(fresh, size, count):
    table, weights = bytearray(os.urandom(size)), os.urandom(size)
    with fresh.executor() as executor:
        futures = [executor.submit(lambda data, n: table[n] + data[n], weights, n=n) for n in range(count)]
        assert [future.result() for future in futures] == [table[n] + weights[n] for n in range(count)]
    assert len(list(fresh.home.glob("blobs/*/*"))) == 3  # the third holds the modules of these tests
    assert sum(path.stat().st_size for path in fresh.home.glob("rota.db*")) < 5_000_000


@pytest.mark.parametrize("size", [10, 10_000, 1_000_000])
def test_equal_arguments_stay_two_objects_and_the_same_one_stays_one(cluster, size):
    first, second = bytearray(size), bytearray(size)
    with cluster.executor() as executor:
        for _ in range(3):
            assert executor.submit(lambda a, b, c: (a is b, a is c), first, second, c=first).result() == (
                False,
                True,
            )


def test_a_callables_own_state_never_reaches_the_next_call(cluster):
    class Model:
        def __init__(self):
            self.seen = []

        def fit(self, number):
            self.seen.append(number)
            return len(self.seen)

    def count(number):
        nonlocal calls
        return (calls := calls + 1)

    calls, model = 0, Model()
    with cluster.executor(max_running=1) as executor:
        for function in (model.fit, functools.partial(Model.fit, model), lambda n: model.fit(n), count):
            assert list(executor.map(function, range(5))) == [1] * 5


def test_functions_that_share_a_class_or_a_helper_do_not_disturb_each_other(cluster):
    code = """
        import multiprocessing, traceback, rota
        class Model:
            def rate(self): return RATE
        def train(): return Model().rate()
        def square(n): return n * n
        def other(): return square(2)
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as workers: return workers.map(square, [3])
        def apply(function): return function()
        def boom(): raise KeyError("here")
        with rota.Executor(max_running=1) as executor:
            for RATE in (1, 2, 1):
                print(executor.submit(train).result())
            for call in ([pool], [other], [pool], [other], [apply, pool]):
                print(executor.submit(*call).result())
            print(traceback.format_exception(executor.submit(boom).exception())[1].split("\\n")[1].strip())
    """
    expected = ["1", "2", "1", "[9]", "4", "[9]", "4", "[9]", 'def boom(): raise KeyError("here")']
    assert cluster.python(code).stdout.splitlines() == expected


def test_an_exception_keeps_its_type_with_slots_a_deep_traceback_or_a_cause_that_cannot_travel(cluster):
    class SlottedError(Exception):
        __slots__ = ("axis",)

        def __init__(self, axis):
            self.axis = axis

    def throw(depth, cause=None):
        if depth:
            throw(depth - 1)
        raise SlottedError(3) from (cause and cause())

    with cluster.executor() as executor:
        for call in ([0], [600], [0, lambda: ValueError(threading.Lock())]):
            future = executor.submit(throw, *call)
            assert (type(future.exception()), future.exception().axis) == (SlottedError, 3)
            assert "in throw" in "".join(traceback.format_exception(future.exception()))
            assert "in throw" in future.output("stderr")


def test_an_executor_refuses_calls_in_a_forked_child(cluster):
    code = """
        import os, rota
        with rota.Executor() as executor:
            if not os.fork():
                try: executor.submit(abs, 1)
                except RuntimeError as error: print(error, flush=True)
                os._exit(0)
            os.wait()
            print(executor.submit(abs, -1).result())
    """
    assert cluster.python(code).stdout.endswith("forked process; make a new one there\n1\n")


def test_large_results_and_many_middling_arguments_arrive_whole(cluster):
    parts = [os.urandom(100_000) for _ in range(400)]
    with cluster.executor() as executor:
        assert executor.submit(lambda *parts: b"".join(parts), *parts).result() == b"".join(parts)
        assert list(executor.map(bytes, [200_000] * 300)) == [bytes(200_000)] * 300


def test_what_a_call_prints_is_kept_with_it(cluster):
    def talk(number):
        if number % 3 == 0:
            print(number, end="")
            os.write(2, b"low level\n")
        return os.environ["ROTA_TASK"]

    with cluster.executor() as executor:
        futures = [executor.submit(talk, number) for number in range(300)]
        assert [future.result() for future in futures] == [str(number + 1) for number in range(300)]
        assert [futures[n].output() for n in (200, 201)] == ["", "201"]
        assert futures[201].output("stderr") == "low level\n"
    printed = {
        p.task - 1: p.data for p in cluster.client.logs(executor.job) if p.stream == "stdout" and p.data
    }
    assert printed == {number: b"%d" % number for number in range(0, 300, 3)}


def test_a_call_may_do_what_a_program_may(cluster):
    (cluster.cwd / "sibling.py").write_text("def answer(): return 42")
    code = """
        import asyncio, multiprocessing, os, signal, subprocess, sys, rota, sibling
        def double(n): return 2 * n
        def pool(method):
            with multiprocessing.get_context(method).Pool(2) as workers:
                return workers.map(double, [1, 2])
        def unruly():
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            os.chdir("/")
            sys.stdout.close()
            return os.fork() and sys.stdin.read()
        def nested():
            with rota.Executor() as inner:
                return inner.submit(double, 4).result()
        if __name__ == "__main__":
            with rota.Executor() as executor:
                run = lambda *call: executor.submit(*call).result()
                assert run(pool, "fork") == run(pool, "spawn") == [2, 4]
                assert run(unruly) == "" and run(print, "still open") is None and run(os.getcwd) == os.getcwd()
                assert run(lambda: asyncio.run(asyncio.sleep(0, 5))) == 5
                assert run(subprocess.getoutput, "echo $ROTA_TASK") == "7"
                assert run(sibling.answer) == 42 and run(nested) == 8
                assert executor.submit(sys.exit, 3).exception().code == 3
                print(executor.submit(os._exit, 4).exception())
    """
    assert "exit code 4" in cluster.python(code).stdout


@pytest.mark.parametrize("cause", ["signal", "out_of_memory", "time_limit"])
def test_one_bad_call_in_a_batch_fails_alone(enforced, cause):
    def call(number):
        with open("ran", "a") as file:
            file.write(f"{number}\n")
        if number == 700:
            print("last words")
            if cause == "signal":
                os.kill(os.getpid(), signal.SIGSEGV)
            hoard = b"x" * (400 << 20) if cause == "out_of_memory" else None
            time.sleep(600)
            return hoard
        return number

    with enforced.executor(mem="150M", time="2s" if cause == "time_limit" else None) as executor:
        futures = [executor.submit(call, number) for number in range(1_000)]
        culprit = futures.pop(700)
        assert [future.result() for future in futures] == [*range(700), *range(701, 1_000)]
        assert culprit.exception().cause == cause
        assert culprit.output() == "last words\n"
    assert Counter(enforced.causes(executor.job)) == {"success": 999, cause: 1}
    assert len(lines(enforced.cwd / "ran")) == 1_000


def test_slow_calls_after_many_quick_ones_spread_over_the_cpus(cluster):
    def meet(number):
        open(f"arrived{number}", "w").close()
        while sum(name.startswith("arrived") for name in os.listdir()) < 2:
            time.sleep(0.01)
        return os.getpid()

    with cluster.executor() as executor:
        list(executor.map(abs, range(5_000)))
        assert len(set(executor.map(meet, range(4), timeout=60))) == 2


def test_a_call_is_retried_and_only_its_last_outcome_counts(cluster):
    with cluster.executor(retries=1) as executor:
        assert executor.submit(lambda: 1 / (int(os.environ["ROTA_ATTEMPT"]) - 1)).result() == 1
    assert cluster.causes(executor.job) == ["exception", "success"]


def test_a_warm_worker_serves_one_job_only_and_is_replaced_if_it_dies(cluster):
    with cluster.executor() as first, cluster.executor() as second:
        worker = first.submit(os.getpid).result()
        assert first.submit(os.getpid).result() == worker != second.submit(os.getpid).result()
        os.kill(worker, signal.SIGKILL)
        until(lambda: not os.path.exists(f"/proc/{worker}"))
        assert first.submit(os.getpid).result() != worker


def test_attach_gives_results_failures_and_calls_that_still_run(cluster):
    code = f"""
        import subprocess, rota
        executor = rota.Executor(name="left-behind")
        executor.submit(bytes, 1_000_000)
        executor.submit(open, "made-later")
        executor.submit(subprocess.call, {gate()!r}, shell=True)
        executor.shutdown(wait=False)
    """
    cluster.python(code)
    with rota.Executor.attach("left-behind", home=cluster.home) as executor:
        large, failed, running = executor.futures
        assert large.result() == bytes(1_000_000)
        assert isinstance(failed.exception(), FileNotFoundError)
        until(running.running)
        (cluster.cwd / "gate").touch()
        assert executor.submit(abs, -4).result() == 4
    (cluster.cwd / "made-later").write_text("now")
    assert cluster.client.retry("left-behind") == 1
    with rota.Executor.attach("left-behind", home=cluster.home) as executor:
        assert not isinstance(executor.futures[1].exception(), FileNotFoundError)
        assert executor.futures[3].result() == 4


def test_of_two_clients_that_add_to_one_job_the_stale_one_is_refused(cluster):
    with cluster.executor() as first:
        assert first.submit(abs, -1).result() == 1
        with rota.Executor.attach(first.job, home=cluster.home):
            pass
        assert not cluster.client.show(first.job).state.finished
        with rota.Executor.attach(first.job, home=cluster.home) as second:
            assert second.submit(abs, -2).result() == 2
            with pytest.raises(rota.RefusedError, match="another client"):
                first.submit(abs, -3).result()


def test_a_program_waits_for_its_calls_at_exit(cluster):
    code = "import rota, time; rota.Executor().submit(time.sleep, 0.3).add_done_callback(lambda _: print('done'))"
    assert cluster.python(code).stdout == "done\n"


@pytest.mark.parametrize(
    "waits",
    ["with executor: future.result()", "with executor: pass", "future.result()", "asyncio.run(awaiting())"],
)
def test_ctrl_c_cancels_the_job_and_says_so(cluster, waits):
    code = f"""
        import asyncio, subprocess, rota
        async def awaiting():
            with executor: await asyncio.wrap_future(future)
        executor = rota.Executor()
        future = executor.submit(subprocess.call, "echo $ROTA_JOB >> job; sleep 600", shell=True)
        {waits}
    """
    options = {"program": [sys.executable], "stderr": subprocess.PIPE, "start_new_session": True}
    client = cluster.spawn(cluster.script(code), **options)
    [job] = pids(cluster.cwd / "job")
    os.killpg(client.pid, signal.SIGINT)
    assert f"cancelled job {job}" in client.communicate(timeout=60)[1]
    assert cluster.client.wait(job).state == "cancelled"


def test_a_private_cluster_has_its_own_cpus_and_ends_with_the_block(tmp_path):
    with rota.Executor(local=3, cwd=tmp_path) as executor:
        home = executor.submit(lambda: os.environ["ROTA_HOME"]).result()
        futures = [blocked(executor) for _ in range(3)]
        (tmp_path / "gate").touch()
    assert [future.result() for future in futures] == [0, 0, 0]
    assert not os.path.exists(home)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mem": 4}, rota.UsageError, "ambiguous"),
        ({"cpus": 0.5}, rota.UsageError, "whole number"),
        ({"local": 0}, rota.UsageError, "local must be"),
        ({"workers": 2}, TypeError, "no option 'workers'"),
        ({"max_workers": 0}, ValueError, "greater than 0"),
        ({"local": 1, "cpus": 2}, rota.RefusedError, "no node has 2 CPUs"),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        rota.Executor(**options)


def test_a_worker_needs_only_the_standard_library(cluster, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cluster.cwd / "bare"], check=True)
    monkeypatch.setattr(sys, "executable", str(cluster.cwd / "bare/bin/python"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [])
        executor = cluster.executor()
    with executor:
        assert executor.submit(lambda: [sys.prefix]).result() == [str(cluster.cwd / "bare")]
        assert executor.submit(lambda: cloudpickle.__file__).result() == cloudpickle.__file__
        assert isinstance(executor.submit(__import__, "msgspec").exception(), ModuleNotFoundError)


@pytest.mark.parametrize("executable", ["/gone/python", sys.executable])
def test_a_python_of_another_version_is_refused_with_both_versions(cluster, monkeypatch, executable):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", executable)
        patch.setattr("rota.client.submit.drafts.PYTHON_VERSION", "3.99")
        executor = cluster.executor()
    with executor, pytest.raises(rota.CallError, match=r"Python 3\.99, but .* 3\.\d+"):
        executor.submit(lambda: 1).result()


def test_max_workers_is_the_first_argument_and_limits_how_many_calls_run_at_once(cluster):
    with rota.Executor(1, home=cluster.home) as executor:
        assert len(set(executor.map(lambda _: time.sleep(0.1) or os.getpid(), range(4)))) == 1

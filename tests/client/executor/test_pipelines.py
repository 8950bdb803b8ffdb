"""Futures as arguments. The reference is the same program with `.result()` on each."""

import concurrent.futures as cf
import dataclasses
import functools
import operator
import os
import pickle
import signal
import subprocess
from pathlib import Path

import pytest

import rota

from support.clusters import gate, until


def gated(executor, name="gate"):
    """Its result is 0."""
    return executor.submit(subprocess.call, gate(name), shell=True)


def test_a_future_at_any_depth_of_the_arguments_is_its_result(cluster):
    @dataclasses.dataclass
    class Box:
        held: object

    with cluster.executor() as executor:
        one = executor.submit(abs, -1)
        box = executor.submit(Box, one)
        nested = executor.submit(lambda *args, **kwargs: (args, kwargs), [{"a": (one,)}], {one}, box=Box(box))
        in_partial = executor.submit(functools.partial(operator.add, one), 2)
        mapped = executor.map(functools.partial(operator.add, one), [one, 5, in_partial])
        beside_large = executor.submit(lambda data, rest: (len(data), rest), bytes(1 << 20), [one])
        assert nested.result() == (([{"a": (1,)}], {1}), {"box": Box(Box(1))})
        assert list(mapped) == [2, 6, 4]
        assert beside_large.result() == (1 << 20, [1])


def test_a_future_is_one_object_within_a_call_and_a_fresh_one_in_each(cluster):
    def append(first, second, ballast):
        first.append(1)
        return second

    with cluster.executor(max_running=1) as executor:
        empty = executor.submit(list)
        ballasts = [b"", b"", bytes(1 << 20)]
        assert [executor.submit(append, empty, empty, each).result() for each in ballasts] == [[1]] * 3
        assert empty.result() == []


def test_futures_pass_back_and_forth_between_executors_and_from_one_that_has_ended(cluster):
    with cluster.executor() as earlier:
        last = earlier.submit(int, "100")
    with cluster.executor() as first, cluster.executor(time="1h") as second:
        for executor in [first, second] * 20:
            last = executor.submit(operator.add, last, 1)
        pairs = [second.submit(operator.neg, first.submit(abs, number)) for number in range(500)]
        total = first.submit(sum, [last, *pairs])
    assert total.result() == 140 - sum(range(500))


def test_a_waiting_call_holds_no_slot_and_why_names_its_input(cluster):
    with cluster.executor() as first, cluster.executor() as second:
        slow = gated(first)
        quick = first.submit(abs, 1)
        waiting = [second.submit(operator.add, quick, slow) for _ in range(3)]
        quick.result()
        second.flush()
        until(slow.running)
        assert (
            f"call {waiting[0].task} waits for its input {slow.task}; 3 calls"
            in cluster.rota("why", second.job).stdout
        )
        said = cluster.rota("why", waiting[2].task).stdout
        assert f"call {waiting[2].task} waits for its input {slow.task}\n" in said
        assert f"`rota why {slow.task}`" in said
        assert f"task {slow.task} is running" in cluster.rota("why", slow.task).stdout
        assert cluster.client.show(second.job).started_at is None
        (cluster.cwd / "gate").touch()
    assert [future.result() for future in waiting] == [1, 1, 1]


def test_a_failure_reaches_all_that_depend_on_it_at_once_and_retry_runs_them(cluster):
    with cluster.executor() as first, cluster.executor() as second:
        slow = gated(first)
        read = first.submit(Path("number").read_text)
        parsed = second.submit(lambda _, text: int(text), slow, read)
        doubled = first.submit(operator.mul, parsed, 2)
        error = doubled.exception()
        late = second.submit(operator.neg, doubled)
        assert type(error) is FileNotFoundError and error.filename == "number"
        assert error.__notes__ == [
            f"This is the failure of call {read.task}. Call {doubled.task} needs its result, and so did not run."
        ]
        assert read.task in late.exception().__notes__[0]
        assert not hasattr(read.exception(), "__notes__")
        (cluster.cwd / "gate").touch()
    said = f"{parsed.task} did not run: it depends on {read.task}, which failed"
    assert cluster.client.show(second.job).message == said
    assert said in cluster.rota("show", parsed.task).stdout
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert [type(future.exception()) for future in attached.futures] == [FileNotFoundError] * 2

    (cluster.cwd / "number").write_text("21")
    cluster.rota("retry", read.task)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert [future.result() for future in attached.futures] == [21, -42]
    assert [cluster.client.wait(each.job).state for each in (first, second)] == ["succeeded"] * 2
    assert len(cluster.client.task(slow.task).attempts) == 1


def test_retrying_the_last_call_reaches_back_to_every_input_that_failed(cluster):
    with cluster.executor() as first, cluster.executor() as second:
        reads = [first.submit(Path(name).read_text) for name in ("a", "b", "other")]
        joined = second.submit(operator.add, first.submit(str, reads[0]), reads[1])
    with cluster.executor() as third:
        assert third.submit(len, joined).exception().filename == joined.exception().filename
    (cluster.cwd / "a").write_text("a")
    cluster.rota("retry", joined.task)
    cluster.client.wait(first.job)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert attached.futures[0].exception().filename == "b"
    (cluster.cwd / "b").write_text("b")
    cluster.rota("retry", second.job)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert attached.futures[0].result() == "ab"
    with rota.Executor.attach(third.job, home=cluster.home) as attached:
        assert attached.futures[0].result() == 2
    assert len(cluster.client.task(reads[2].task).attempts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("retried", [0, 1, 2])
def test_retrying_one_of_the_calls_that_were_skipped_together_leaves_each_an_outcome(cluster, retried):
    with cluster.executor() as first, cluster.executor() as second:
        stopped = gated(first)
        failed = first.submit(subprocess.check_call, ["sh", "-c", f"{gate('later')}; false"])
        takers = [second.submit(operator.add, stopped, failed) for _ in range(3)]
        second.flush()
        assert stopped.stop()
        cf.wait(takers)
        (cluster.cwd / "later").touch()
    cluster.rota("retry", takers[retried].task)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert not cf.wait(attached.futures, timeout=30).not_done
        assert all(future.cancelled() for future in attached.futures)


def test_an_input_that_is_killed_or_cannot_be_pickled_ends_its_dependents_alike(cluster):
    with cluster.executor() as executor:
        killed = executor.submit(signal.raise_signal, signal.SIGKILL)
        unpicklable = executor.submit(abs, (number for number in ()))
        errors = [
            executor.submit(abs, executor.submit(abs, each)).exception() for each in (killed, unpicklable)
        ]
    assert (errors[0].message, errors[0].cause) == (killed.exception().message, "signal")
    assert errors[1] is unpicklable.exception()


def test_cancelling_an_input_cancels_its_dependents_until_it_is_retried(cluster):
    with cluster.executor() as first, cluster.executor() as second:
        slow = gated(first)
        dependent = second.submit(operator.add, slow, 1)
        second.flush()
        assert slow.stop()
        assert second.submit(abs, slow).cancelled()
        cf.wait([dependent])
        assert dependent.cancelled()
    said = cluster.rota("retry", second.job, status=1).stderr
    assert f"needs the result of {slow.task}, which was cancelled" in said
    (cluster.cwd / "gate").touch()
    cluster.rota("retry", "--cancelled", second.job)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert attached.futures[0].result() == 1


@pytest.mark.slow
def test_a_chain_goes_through_in_a_few_batches_whatever_befalls_its_links(cluster):
    def link(number):
        number = len(number) if isinstance(number, bytes) else number
        if number in (500, 600) and not os.path.exists(f"seen-{number}"):
            Path(f"seen-{number}").touch()
            os._exit(1) if number == 500 else 1 / 0
        return bytes(number + 1) if number > 400_000 else number + 1

    with cluster.executor(retries=1) as executor:
        last = 0
        for _ in range(3_000):
            last = executor.submit(link, last)
        assert last.result() == 3_000
        last = executor.submit(operator.add, last, 400_000)
        for _ in range(5):
            last = executor.submit(link, last)
        assert len(last.result()) == 403_005
    causes = cluster.causes(executor.job)
    assert (len(causes), causes.count("success")) == (3_008, 3_006)


def test_a_failure_at_the_head_of_a_chain_deeper_than_the_stack_reaches_its_end(cluster):
    with cluster.executor() as executor:
        list(executor.map(abs, range(50)))  # so that the chain is sent ahead
        last = head = executor.submit(operator.truediv, 1, 0)
        for _ in range(2_000):
            last = executor.submit(abs, last)
        assert head.task in last.exception().__notes__[0]
    assert cluster.client.show(executor.job).tasks.cancelled == 2_000


def test_inputs_too_many_for_one_message_reach_their_call(cluster):
    with cluster.executor() as executor:
        parts = [executor.submit(operator.mul, b"%d" % (number % 10), 200_000) for number in range(40)]
        parts.append(executor.submit(bytes, 1 << 20))
        summary = executor.submit(lambda parts: [(part[0], len(part)) for part in parts], parts)
        assert summary.result() == [(48 + number % 10, 200_000) for number in range(40)] + [(0, 1 << 20)]


def test_results_that_calls_wait_for_cannot_be_removed_and_removed_ones_fail_by_name(cluster):
    with cluster.executor() as first:
        made = first.submit(abs, 1)
    with cluster.executor() as second:
        waiting = second.submit(operator.add, made, gated(second))
        second.flush()
        assert f"job {second.job} are yet to get" in cluster.rota("rm", first.job, status=1).stderr
        (cluster.cwd / "gate").touch()
        assert waiting.result() == 1
        cluster.rota("rm", first.job)
        with pytest.raises(LookupError, match=f"call {made.task}, an input of this one, has been deleted"):
            second.submit(abs, made).result()
        assert second.submit(abs, waiting).result() == 1


def test_a_future_from_elsewhere_is_refused_by_name(cluster, fresh):
    with cluster.executor() as here, fresh.executor() as there, cf.ThreadPoolExecutor() as threads:
        foreign = there.submit(abs, 1)
        with pytest.raises(rota.RefusedError, match=f"call {foreign.task} is on another cluster"):
            here.submit(abs, [foreign]).result()
        with pytest.raises(TypeError, match="not of a rota Executor"):
            here.submit(abs, threads.submit(abs, 1)).result()
        with pytest.raises(TypeError, match="except among the arguments"):
            pickle.dumps(foreign)
        assert here.submit(abs, -1).result() == 1


def test_a_future_in_a_global_is_refused_with_what_to_do(cluster):
    code = """
        import rota
        def use():
            return made.result()
        with rota.Executor() as executor:
            made = executor.submit(abs, 1)
            error = executor.submit(use).exception()
            print(error, *error.__notes__)
            print(executor.submit(lambda: "made" in globals()).result())
    """
    refusal, has_it = cluster.python(code).stdout.splitlines()
    assert "only as an argument" in refusal and "'made'" in refusal
    assert has_it == "False"


@pytest.mark.slow
def test_a_chain_100_000_deep_and_a_call_with_as_many_inputs(cluster):
    with cluster.executor() as executor:
        links = [executor.submit(abs, 0)]
        for _ in range(100_000):
            links.append(executor.submit(operator.add, links[-1], 1))
        assert executor.submit(sum, links).result() == sum(range(100_001))


RETURNS_WHAT_IT_TOOK = """
import rota

class Fit:
    notes = bytes(SIZE)

def fit(_):
    return Fit()

def best(fits):
    return fits[0]

with rota.Executor(max_workers=1) as executor:
    list(executor.map(fit, [1]))  # a map sends the class as a blob
    made = executor.submit(fit, 2)
    made.result()
    for _ in range(3):
        executor.submit(abs, 1).result()
    assert type(executor.submit(best, [made]).result()) is Fit
"""


@pytest.mark.parametrize("size", [5_000, 100_000])
def test_a_call_can_return_an_object_whose_class_came_with_an_earlier_call(cluster, size):
    cluster.python(f"SIZE = {size}\n{RETURNS_WHAT_IT_TOOK}")

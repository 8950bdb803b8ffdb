"""Tasks with no --mem, on a node that offers 400M."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

import rota
from rota.client.executor.forked import ForkedExecutor
from rota.runner.limits import memory

from support.clusters import ROTA, Cluster, gate, until

pytestmark = pytest.mark.slow  # the tests fill memory, and wait for it to be measured

HOG = "import os, time; hoard = b'x' * (%d << 20)\nwhile not os.path.exists('gate'): time.sleep(0.02)"
WAYS = {"cgroup": [], "watch": ["--no-cgroups"]}


@pytest.fixture(scope="module", params=WAYS)
def small_cluster(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    with contextlib.closing(Cluster(directory / "home", directory)) as cluster:
        cluster.serve("--cpus", "4", "--mem", "400M", *WAYS[request.param])
        if cluster.client.nodes()[0].enforcement != request.param:
            pytest.skip("the agent may not make cgroups")
        yield cluster


@pytest.fixture
def small(small_cluster, tmp_path):
    with small_cluster.lent(tmp_path):
        yield small_cluster


def hog(cluster, megabytes, **options):
    return cluster.client.submit([sys.executable, "-c", HOG % megabytes], cwd=cluster.cwd, **options)


def until_counted(cluster, megabytes):
    until(lambda: cluster.client.nodes()[0].memory_used_bytes >= megabytes << 20)


def finish(cluster, *jobs):
    (cluster.cwd / "gate").touch()
    return [cluster.client.wait(job, timeout=60).state for job in jobs]


def test_it_may_use_free_memory_and_is_counted_at_that_through_restarts(small):
    unbooked = hog(small, 250)
    until_counted(small, 250)
    booked = small.shell("true", mem="200M")
    for restart in (lambda: None, lambda: (small.kill("server"), small.start_server())):
        restart()
        until(lambda: small.node_state() == "up")
        assert "as tasks without --mem take 2" in small.rota("why", booked).stdout
    assert finish(small, unbooked, booked) == ["succeeded"] * 2


def test_only_the_largest_unbooked_task_is_stopped_when_the_node_runs_short(small):
    booked, modest = hog(small, 150, mem="220M"), hog(small, 60)
    until_counted(small, 280)
    [failure] = small.client.wait(hog(small, 140), timeout=60).failures
    assert failure.message.startswith("out of memory: ") and "ran short, and it used 1" in failure.message
    assert failure.message.endswith("with none booked; book what it needs with --mem")
    assert finish(small, booked, modest) == ["succeeded"] * 2


def holding(megabytes, seconds):
    """A call that needs no module of the tests."""
    return eval, f"[b'x' * ({megabytes} << 20), __import__('time').sleep({seconds})][0].count(b'x') >> 20"


@pytest.mark.parametrize("kind", [rota.Executor, ForkedExecutor])
def test_a_call_is_stopped_and_the_next_is_not_blamed(small, kind):
    booked = small.shell(gate(), mem="300M")
    with kind(home=small.home, cwd=small.cwd, max_running=1) as executor:
        large, little = executor.submit(*holding(150, 600)), executor.submit(*holding(1, 0.5))
        with pytest.raises(rota.CallError, match="book what it needs with mem=") as raised:
            large.result(60)
        assert (raised.value.cause, little.result(60)) == ("out_of_memory", 1)
    assert finish(small, booked) == ["succeeded"]


def test_a_setup_that_calls_are_forked_from_is_counted_once_and_stopped_too(small):
    def keep(megabytes):
        return {"setup": exec, "setup_args": [f"import sys; sys.hoard = b'x' * ({megabytes} << 20)"]}

    with ForkedExecutor(home=small.home, **keep(200)) as executor:
        futures = [executor.submit(*holding(1, 1)) for _ in range(3)]
        assert [future.result(60) for future in futures] == [1] * 3
        until_counted(small, 200)
    booked = small.shell(gate(), mem="300M")
    with ForkedExecutor(home=small.home, **keep(200)) as executor:
        heard = executor.events(timeout=60)
        failure = next(event for event in heard if event.kind == "setup_failed")
        assert "book what it needs with mem=" in str(failure.value)
    assert finish(small, booked) == ["succeeded"]


def test_an_idle_worker_gives_way_before_any_task(small):
    with small.executor(mem="300M") as executor:
        executor.submit(int).result()
        unbooked = hog(small, 200)
        until(lambda: 200 <= small.client.nodes()[0].memory_used_bytes >> 20 < 300)
        assert finish(small, unbooked) == ["succeeded"]
        assert executor.submit(int).result(60) == 0


def test_mapped_files_and_shared_pages_are_not_held_against_it(small):
    booked = small.shell(gate(), mem="250M")
    code = """if True:
        import mmap, os, time
        with open("data", "w+b") as file:
            file.truncate(200 << 20)
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        mapped.find(b"x")
        hoard = b"x" * (70 << 20)
        os.fork(); os.fork(); time.sleep(1)
    """
    assert small.client.run([sys.executable, "-c", code], cwd=small.cwd).state == "succeeded"
    assert finish(small, booked) == ["succeeded"]


@pytest.fixture
def box():
    """A memory cgroup of 500M for an agent, in which the kernel's OOM killer is real."""
    around = memory.cgroups_around([])
    path = Path(around[0], f"rota-test-{os.urandom(4).hex()}") if around else None
    try:
        path.mkdir()
        (path / "memory.limit_in_bytes").write_text(str(500 << 20))
    except (AttributeError, OSError):
        pytest.skip("no version 1 memory cgroup can be made")
    yield path

    def remove():
        with contextlib.suppress(OSError):
            path.rmdir()
        return not path.exists()

    until(remove)


@pytest.fixture(params=WAYS)
def boxed(request, box, fresh):
    fresh.start_server()
    enter = ["sh", "-c", f'echo $$ > {box}/cgroup.procs; exec "$@"', "sh", *ROTA]
    fresh.spawn("agent", "--cpus", "3", "--mem", "10G", *WAYS[request.param], program=enter)
    until(lambda: fresh.node_state() == "up")
    return fresh


def test_the_kernel_too_takes_the_unbooked_task_though_it_is_the_smaller(box, boxed):
    booked = hog(boxed, 300, mem="340M")
    until(lambda: memory.of_cgroup(box) > 340 << 20)
    flood = "hoard = b'x' * (400 << 20)"
    job = boxed.client.wait(boxed.shell(f'{sys.executable} -c "{flood}"; exit $?'), timeout=60)
    assert job.failures[0].message.endswith("with none booked; book what it needs with --mem")
    with boxed.executor() as executor, pytest.raises(rota.CallError, match="out of memory"):
        executor.submit(*holding(400, 0)).result(60)
    assert boxed.causes(boxed.client.wait(boxed.shell("kill -9 $$"))) == ["signal"]
    assert finish(boxed, booked) == ["succeeded"]

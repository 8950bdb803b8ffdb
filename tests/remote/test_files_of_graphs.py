"""The files of a graph when something goes wrong, and what must not be copied. The rest is in `comparisons`."""

import glob
import os
import time
from pathlib import Path

import pytest

import rota
from rota.net.file_download import FileDownloader

from support.clusters import until

pytestmark = pytest.mark.slow  # each test starts nodes of its own


def stages():
    """Local functions travel whole, so no node has to import this module."""

    def write(name, text, *inputs):
        Path(name).write_text(text)
        return name

    def read(name, *inputs):
        return Path(name).read_text()

    def once_there_is(gate, *inputs):
        while not os.path.exists(gate):
            time.sleep(0.01)

    return write, read, once_there_is


write, read, once_there_is = stages()


@pytest.fixture
def work(cluster):
    (cluster.cwd / "work").mkdir()
    return cluster.cwd / "work"


def test_a_call_gets_nothing_that_was_written_after_it_became_ready(cluster, work):
    def train(clean, seed):
        found = sorted(glob.glob("*"))
        write(f"model{seed}", "weights")
        return found

    def in_a_copy_of_its_own(seed):
        executor = cluster.executor(snapshot=True, cwd=work)
        cluster.client.hold(executor.job)
        return executor, executor.submit(train, clean, seed)

    with cluster.executor(snapshot=True, cwd=work) as first:
        clean = first.submit(write, "clean", "rows", first.submit(once_there_is, cluster.cwd / "gate"))
        second, late = in_a_copy_of_its_own(2)
        with second:
            second.flush()
            (cluster.cwd / "gate").touch()
            clean.result()  # or both calls may go in one batch, and `late` becomes ready only at its end
            early = first.submit(train, clean, 1)
            early.result()
            cluster.client.release(second.job)
            assert late.result() == ["clean"]
            assert second.submit(train, [early, late], 3).result() == ["clean", "model1", "model2"]


@pytest.mark.parametrize("in_a_copy", [True, False])
def test_a_call_whose_inputs_each_built_on_one_version_fails_until_that_is_mended(cluster, work, in_a_copy):
    def count(name, gate):
        write("count", str(int(read("count")) + 1))
        Path(gate, name).touch()
        while len(os.listdir(gate)) < 2:
            time.sleep(0.01)

    (gate := cluster.cwd / "gate").mkdir()
    (work / "count").write_text("0")
    with cluster.executor(snapshot=True, cwd=work) as counting:
        taking = cluster.executor(cwd=work, **{"snapshot": True} if in_a_copy else {})
        total = taking.submit(read, "count", [counting.submit(count, name, gate) for name in "ab"])
        assert "changed count without seeing another version" in str(total.exception())
    taking.shutdown()
    (work / "count").write_text("2")
    cluster.rota("retry", taking.job)
    with rota.Executor.attach(taking.job, home=cluster.home) as attached:
        assert attached.futures[0].result() == "2"


def test_a_call_fails_with_the_cause_if_the_file_of_its_input_cannot_land(cluster, work):
    with cluster.executor(snapshot=True, cwd=work) as making, cluster.executor(cwd=work) as taking:
        made = making.submit(lambda: os.mkdir(".git") or write(".git/hook", "text"))
        error = taking.submit(read, made).exception()
    assert "could not deliver .git" in str(error) and "belongs to version control" in str(error)


def test_a_retried_call_and_what_follows_find_the_files_of_earlier_inputs(cluster, work):
    def fragile(name, gate):
        return write("fitted", read(name) + read(gate))

    gate = cluster.cwd / "gate"
    (work / ".gitignore").write_text("clean\nfitted\n")
    with (
        cluster.executor(snapshot=True, cwd=work) as first,
        cluster.executor(snapshot=True, cwd=work) as second,
    ):
        last = second.submit(read, second.submit(fragile, first.submit(write, "clean", "rows"), gate))
        assert isinstance(last.exception(), FileNotFoundError)
    gate.write_text("!")
    cluster.rota("retry", second.job)
    with rota.Executor.attach(second.job, home=cluster.home) as attached:
        assert attached.futures[-1].result() == "rows!"


def test_an_executor_in_a_subdirectory_finds_what_was_written_there(cluster, work):
    (work / "stage").mkdir()
    with (
        cluster.executor(snapshot=True, cwd=work) as above,
        cluster.executor(snapshot=True, cwd=work / "stage") as below,
    ):
        made = above.submit(write, "stage/in", "down")
        answered = below.submit(lambda _: write("out", read("in") + " and up"), made)
        assert above.submit(read, "stage/out", answered).result() == "down and up"


def test_a_job_stays_while_a_call_may_need_its_files_by_way_of_another(cluster, work):
    with cluster.executor(snapshot=True, cwd=work) as first:
        made = first.submit(write, "clean", "rows")
    with cluster.executor(snapshot=True, cwd=work) as second:
        passed = second.submit(str, made)
    with cluster.executor(snapshot=True, cwd=work) as third:
        last = third.submit(read, passed, third.submit(once_there_is, cluster.cwd / "gate"))
        third.flush()
        assert "are yet to get results or files" in cluster.rota("rm", first.job, status=1).stderr
        (cluster.cwd / "gate").touch()
        assert last.result() == "rows"


def test_a_call_that_waits_for_a_delivery_can_be_cancelled(cluster, work):
    with cluster.executor(snapshot=True, cwd=work) as making, cluster.executor(cwd=work) as taking:
        made = making.submit(write, "clean", "rows", making.submit(once_there_is, cluster.cwd / "gate"))
        waiting = taking.submit(write, "started", "", made)
        taking.flush()
        with FileDownloader(cluster.client._connection.address, making.job).leased():
            (cluster.cwd / "gate").touch()
            until(lambda: cluster.client.show(taking.job).started_at)
            cluster.client.cancel(taking.job)
            cluster.client.wait(taking.job)
    assert waiting.cancelled()
    assert os.listdir(work) == ["clean"]


def test_files_that_are_lost_in_the_middle_of_a_batch_stop_the_chain(cluster, work):
    def step(number):
        if number == 150:
            write("../above", "text")
        return number + 1

    with cluster.executor(snapshot=True, cwd=work) as executor:
        chain = [executor.submit(step, 0)]
        for _ in range(200):
            chain.append(executor.submit(step, chain[-1]))
    assert "above the submit directory" in str(chain[150].exception())


def test_a_later_executor_gets_what_was_written_through_a_link_that_it_lacks(cluster, work):
    (work / ".gitignore").write_text("runs/\n")
    with cluster.executor(snapshot=True, cwd=work) as taking:
        (work / "runs").mkdir()
        with cluster.executor(snapshot=True, cwd=work) as making:
            made = making.submit(
                write, "runs/new", "rows", making.submit(once_there_is, cluster.cwd / "gate")
            )
            taken = taking.submit(read, made)
            taking.flush()
            (cluster.cwd / "gate").touch()
            assert taken.result() == "rows"


def test_ignored_files_that_a_finished_job_wrote_in_place_reach_another_host(cluster, work, lab):
    (work / ".gitignore").write_text("*.pt\n")
    with cluster.executor(cwd=work) as here:
        made = here.submit(write, "model.pt", "weights")
    with cluster.executor(hosts="h1", cwd=work) as away:
        assert away.submit(read, made).result() == "weights"


def test_a_call_fails_with_the_cause_if_no_node_is_left_that_has_what_its_input_wrote(fresh, lab):
    (work := fresh.cwd / "work").mkdir()
    token = fresh.listen(at=f"{lab.address}:7685", prefix=lab.prefix)
    hidden = f'mount -t tmpfs tmpfs {work}; exec "$@"'
    fresh.join("near", token, prefix=lab.beside("h1"))
    fresh.join("far", token, prefix=[*lab.beside("h2"), "unshare", "-m", "sh", "-ec", hidden, "sh"])
    with fresh.executor(cwd=work, node="far") as taking:
        fresh.client.hold(taking.job)
        with fresh.executor(cwd=work, node="near") as making:
            made = making.submit(write, "clean", "rows", making.submit(once_there_is, fresh.cwd / "gate"))
            taken = taking.submit(read, made)
            taking.flush()
            (fresh.cwd / "gate").touch()
        fresh.rota("nodes", "rm", "near")
        fresh.client.release(taking.job)
        assert "no connected node has that" in str(taken.exception())
    fresh.rota("retry", taking.job)
    with rota.Executor.attach(taking.job, home=fresh.home) as attached:
        assert attached.futures[0].result() == "rows"

import contextlib
import itertools
import os
import pty
import re
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from rota.client.executor import mapping

from support.clusters import gate, pids


@pytest.fixture
def short_buffer(monkeypatch):
    monkeypatch.setattr(mapping, "_AHEAD_CALLS", 20)
    monkeypatch.setattr(mapping, "_FINITE_CALLS", 200)


def tasks(cluster, executor):
    return cluster.client.show(executor.job).tasks


@pytest.mark.parametrize("endless", [itertools.count, lambda: range(10**9), lambda: range(10**30)])
def test_an_endless_input_is_read_a_bounded_way_ahead(cluster, short_buffer, endless):
    with cluster.executor() as executor:
        assert list(itertools.islice(executor.map(str, endless()), 300)) == list(map(str, range(300)))
    assert tasks(cluster, executor).total <= 320


def test_large_items_are_read_ahead_by_their_size(cluster, monkeypatch):
    monkeypatch.setattr(mapping, "_AHEAD_BYTES", 1 << 20)
    made = itertools.count()
    with cluster.executor() as executor:
        results = executor.map(len, (os.urandom(200_000) for _ in made))
        assert list(itertools.islice(results, 30)) == [200_000] * 30
        results.close()
    assert next(made) <= 30 + 16


def test_buffersize_limits_the_calls_whose_results_are_not_taken(cluster, capsys):
    numbers = itertools.count()
    with cluster.executor() as executor:
        assert list(executor.map(pow, range(9), itertools.repeat(2), buffersize=1)) == [
            n * n for n in range(9)
        ]
        assert list(executor.map(abs, [], buffersize=1)) == list(executor.map(abs)) == []
        exact = executor.map(abs, [1, 2], buffersize=2)
        results = executor.map(abs, numbers, buffersize=3)
        assert next(results) == 0
    assert next(numbers) == 4
    assert (list(exact), list(itertools.islice(results, 3))) == ([1, 2], [1, 2, 3])
    with pytest.raises(RuntimeError, match=r"shutdown stopped a map .* after 4 calls"):
        next(results)
    assert capsys.readouterr().err.count("shutdown stopped a map") == 1


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_a_wrong_buffersize_is_refused(cluster, size, error):
    with cluster.executor() as executor, pytest.raises(error, match="buffersize must be"):
        executor.map(abs, [1], buffersize=size)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_map_that_is_not_iterated_still_runs_everything(cluster, short_buffer, kind):
    with cluster.executor() as executor:
        executor.map(abs, kind(range(150)))
        kept = executor.map(lambda n: 1 // (n - 100), kind(range(150)))
    assert tasks(cluster, executor).finished == 300
    assert list(itertools.islice(kept, 100)) == [-1] * 100
    with pytest.raises(ZeroDivisionError):
        next(kept)


def test_a_program_submits_the_rest_at_exit(cluster):
    code = """
        import rota, rota.client.executor.mapping
        rota.client.executor.mapping._AHEAD_CALLS = 20
        rota.Executor(name="unread").map(abs, range(100))
    """
    cluster.python(code)
    assert cluster.client.show("unread").tasks.succeeded == 100


def test_a_finite_map_can_be_finished_after_the_block(cluster, short_buffer):
    with cluster.executor() as executor:
        results = executor.map(abs, range(100))
        assert next(results) == 0
    assert list(results) == list(range(1, 100))


def test_shutdown_cancels_an_endless_map_that_was_left_midway(cluster, short_buffer, capsys):
    with cluster.executor() as executor:
        results = executor.map(time.sleep, itertools.chain([0], itertools.repeat(0.2)))
        next(results)
    assert tasks(cluster, executor).cancelled
    assert "shutdown stopped a map" in capsys.readouterr().err


def test_shutdown_gives_up_on_an_endless_map_that_was_never_iterated(cluster, short_buffer, capsys):
    with cluster.executor() as executor:
        results = executor.map(abs, itertools.count())
    assert "shutdown stopped a map" in capsys.readouterr().err
    assert list(itertools.islice(results, 201)) == list(range(201))
    with pytest.raises(RuntimeError, match="before its input's end"):
        next(results)


def test_cancel_futures_submits_no_more(cluster, short_buffer):
    executor = cluster.executor(hold=True)
    executor.map(abs, range(100))
    executor.shutdown(cancel_futures=True)
    assert tasks(cluster, executor).cancelled == tasks(cluster, executor).total == 20


def test_a_slow_input_does_not_hold_back_results_or_the_timeout(cluster, monkeypatch):
    monkeypatch.setattr(mapping, "_FIRST_TURN_S", 0.01)

    def slow():
        for number in itertools.count():
            time.sleep(0.02)
            yield number

    with cluster.executor() as executor:
        assert list(itertools.islice(executor.map(abs, slow()), 5)) == list(range(5))
    with cluster.executor(hold=True) as executor, pytest.raises(TimeoutError):
        next(executor.map(abs, slow(), timeout=0.1))


def test_an_error_of_the_input_is_raised_or_reported(cluster, short_buffer, capsys):
    def broken(after):
        yield from range(after)
        raise OSError("disk gone")

    with cluster.executor() as executor:
        with pytest.raises(OSError, match="disk gone"):
            executor.map(abs, broken(0))
        results = executor.map(abs, broken(50))
        assert list(itertools.islice(results, 50)) == list(range(50))
        with pytest.raises(OSError, match="disk gone"):
            next(results)
        executor.map(abs, broken(50))
    assert "ended after 50 calls: OSError('disk gone')" in capsys.readouterr().err


def test_an_input_that_belongs_to_one_thread_works(cluster, short_buffer):
    query = "with recursive n(i) as (select 1 union all select i + 1 from n limit 100) select i from n"
    with contextlib.closing(sqlite3.connect(":memory:")) as database, cluster.executor() as executor:
        assert sum(executor.map(sum, database.execute(query))) == 5_050


def test_ctrl_c_while_the_rest_is_submitted_cancels_the_job(cluster):
    code = f"""
        import subprocess, rota, rota.client.executor.mapping
        rota.client.executor.mapping._AHEAD_CALLS = 1
        executor = rota.Executor()
        executor.map(subprocess.getoutput, ["{gate("leaving")}; echo $ROTA_JOB >> job; sleep 600"] * 5)
        try:
            open("leaving", "w").close()
            executor.shutdown()
        except KeyboardInterrupt:
            pass
    """
    client = cluster.spawn(cluster.script(code), program=[sys.executable])
    [job] = pids(cluster.cwd / "job")
    client.send_signal(signal.SIGINT)
    assert client.wait(30) == 0
    assert cluster.client.wait(job).state == "cancelled"


def test_without_a_terminal_the_bar_is_one_line(cluster, capsys):
    with cluster.executor() as executor:
        assert list(executor.map(abs, range(2_000), progress=True)) == list(range(2_000))
        executor.map(lambda n: 1 / n, iter(range(3)), progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(r".*: 2,000/2,000 done, took \w+\n.*: 3/3 done, 1 failed, took \w+\n", err)


# The first call ends last, so a bar that counted the results in order would stay at 0.
FIRST_IS_SLOW = f"""
import subprocess, rota
with rota.Executor() as executor:
    print(sum(executor.map(lambda c: subprocess.call(c, shell=True), [{gate()!r}, ":", ":"], progress=True)))
"""


def test_a_terminal_shows_finished_calls_as_they_finish(cluster):
    ours, theirs = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "env": {"TERM": "xterm", "COLUMNS": "100"}}
    client = cluster.spawn(cluster.script(FIRST_IS_SLOW), program=[sys.executable], **options)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux's end of a terminal
        while data := terminal.read(4_096):
            shown += data
            if re.search(rb"2/3 done, about \w+ left", shown):
                (cluster.cwd / "gate").touch()
    assert client.communicate()[0] == "0\n"
    assert b"3/3 done, took" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back


def test_a_notebook_has_one_output_that_is_updated(cluster, monkeypatch, tmp_path_factory):
    from jupyter_client.manager import KernelManager

    directory = tmp_path_factory.mktemp("k")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(directory))
    kernel, messages = KernelManager(ip="127.0.0.1"), []

    def note(message):
        messages.append((message["msg_type"], message["content"]))
        if "2/3 done, about" in str(message["content"].get("data")):
            (cluster.cwd / "gate").touch()

    kernel.start_kernel(cwd=cluster.cwd, env=cluster.env)
    notebook = kernel.client()
    try:
        notebook.start_channels()
        notebook.wait_for_ready(60)
        reply = notebook.execute_interactive(FIRST_IS_SLOW, output_hook=note, timeout=60)
    finally:
        notebook.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    kinds, bars = zip(*(message for message in messages if "display" in message[0]), strict=True)
    assert kinds == ("display_data", *["update_display_data"] * (len(kinds) - 1))
    assert len({bar["transient"]["display_id"] for bar in bars}) == 1
    assert '<progress value="3" max="3">' in bars[-1]["data"]["text/html"]
    assert "".join(content["text"] for kind, content in messages if kind == "stream") == "0\n"

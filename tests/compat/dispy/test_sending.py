"""What goes to a node and what a job finds there: depends, setup, cleanup, globals and programs."""

# ruff: noqa: F821  (jobs use the globals that a node gives them)

import functools
import importlib
import os
import sys
from pathlib import Path

import pytest

import rota.dispy as dispy
from rota.dispy import DispyJob

from support.clusters import lines, until

CLIENTS_OWN = "stays here"


def evaluate(expression):
    return eval(expression)


def read(name):
    with open(name) as file:
        return file.read()


def write(path, text):
    (path := Path(path)).parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


class Point:
    def __init__(self, x):
        self.x = x

    def moved(self):
        return Point(self.x + STEP)


def test_a_job_has_dispys_globals_and_none_of_the_clients(make):
    cluster = make(evaluate, nodes="west")
    modules = """os sys time stat socket multiprocessing threading subprocess traceback marshal tempfile shutil
        glob pickle io signal platform copy struct hashlib re errno""".split()  # noqa: SIM905
    assert cluster.submit(f"[module.__name__ for module in ({','.join(modules)})]")() == modules
    assert cluster.submit("dispy_node_name, os.path.samefile(dispy_job_path, '.')")() == ("west", True)
    assert cluster.submit("dispy.DispyJob.Finished, dispynode_logger.info('hi')")() == (11, None)
    job = cluster.submit("CLIENTS_OWN")
    assert job() is None and "NameError" in job.exception


def test_a_closure_does_not_travel_so_its_names_are_the_nodes(make):
    data = "the client's"

    def setup():
        global data
        data = "the node's"
        return 0

    def compute():
        return data

    assert make(compute, setup=setup).submit()() == "the node's"


def test_files_keep_their_path_only_under_the_working_directory(make, tmp_path_factory):
    outside = write(tmp_path_factory.mktemp("outside") / "far.txt", "far")
    cluster = make(read, depends=[write("data/near.txt", "near"), outside])
    assert [cluster.submit(name)() for name in ("data/near.txt", "far.txt")] == ["near", "far"]


def test_a_file_over_the_configured_size_is_refused(make, monkeypatch):
    monkeypatch.setattr(dispy.config, "MaxFileSize", 3)
    with pytest.raises(Exception, match="MaxFileSize"):
        make(read, depends=[write("big.txt", "four")])


def test_a_module_is_copied_and_an_installed_package_is_not_hidden(make, tmp_path, monkeypatch):
    write("library/sent_along.py", "ANSWER = 42")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "library")
        module = importlib.import_module("sent_along")
    del sys.modules["sent_along"]
    cluster = make(evaluate, depends=[module, pytest, sys])
    assert cluster.submit("__import__('sent_along').ANSWER, 'sent_along' in globals()")() == (42, False)
    assert cluster.submit("os.path.exists('pytest')")() is False


def test_definitions_share_one_namespace_and_init_depends_comes_first(make):
    def init_depends():
        global STEP
        STEP = 5

    STEP = "the client's"

    def stride(times, step=STEP):
        return times * step

    cluster = make(evaluate, depends=[functools.partial(stride, 1), Point(0), init_depends])
    assert cluster.submit("stride(2)")() == 10
    moved = cluster.submit("Point(1).moved()")()
    assert type(moved) is Point and moved.x == 6


def test_a_jobs_own_depends_are_gone_for_the_next(make):
    cluster = make(evaluate, nodes=[("east", None, 1)])
    job = cluster.submit("read('own.txt')", dispy_job_depends=[read, write("own.txt", "mine")])
    assert job() == "mine", job.exception
    assert cluster.submit("'read' in globals(), os.path.exists('own.txt')")() == (False, False)


def test_jobs_are_forked_from_one_setup_a_node_and_cleanup_follows(make, tmp_path):
    def setup(log, word):
        global json, private, shared
        import json

        private, shared = [word], multiprocessing.Value("i", 0)
        print("setup", word, file=open(log, "a"), flush=True)  # noqa: SIM115
        return 0

    def cleanup(log, word):
        print("cleanup", word, private, shared.value, file=open(log, "a"), flush=True)  # noqa: SIM115

    def compute():
        private.append("changed")
        with shared.get_lock():
            shared.value += 1
            return json.dumps(private), shared.value

    log = tmp_path / "log"
    nodes = [dispy.NodeAllocate("east", setup_args=(str(log), "a"))]
    cluster = make(compute, nodes, setup=setup, cleanup=cleanup)
    results = sorted(job() for job in [cluster.submit() for _ in range(6)])
    assert results == [('["a", "changed"]', count) for count in range(1, 7)]
    cluster.close()
    assert lines(log) == ["setup a", "cleanup a ['a'] 6"]


@pytest.mark.parametrize("status", [1, 2, None, -1])
def test_only_0_1_and_2_are_a_successful_setup(make, capsys, status):
    def setup(on_east):
        return on_east if dispy_node_name == "east" else 0

    cluster = make(evaluate, setup=functools.partial(setup, status))
    if status in (1, 2):
        assert cluster.submit_node("east", "dispy_node_name")() == "east"
    else:
        until(lambda: f"setup returned {status}" in capsys.readouterr().err)
        assert {job() for job in [cluster.submit("dispy_node_name") for _ in range(20)]} == {"west"}
        assert cluster.submit_node("east", "1") is None


def test_jobs_end_when_every_setup_fails(make):
    def setup():
        raise OSError("no licence")

    job = make(evaluate, setup=setup).submit("1")
    assert job() is None and job.status == DispyJob.Terminated and "no licence" in job.exception


@pytest.mark.parametrize("cleanup", [True, False])
def test_cleanup_says_whether_the_files_are_removed(make, cleanup):
    cluster = make(evaluate, nodes="east", depends=[write("sent.txt", "")], cleanup=cleanup)
    sent = Path(cluster.submit("dispy_job_path")(), "sent.txt")
    cluster.close()
    if cleanup:
        until(lambda: not sent.exists())
    else:
        assert make(evaluate, nodes="east").submit(f"os.remove({str(sent)!r}) or 'was kept'")() == "was kept"


def test_files_go_to_a_node_and_come_back_from_a_job(make):
    def shout(name):
        os.mkdir("out")
        with open("out/loud.txt", "w") as file:
            file.write(read(name).upper())
        return dispy_send_file("out/loud.txt"), dispy_send_file("missing.txt")

    cluster = make(shout, depends=[read])
    assert cluster.send_file(write("in/quiet.txt", "hello"), "west") == 0
    assert cluster.send_file("missing.txt", "west") == cluster.send_file("in/quiet.txt", "no..node") == -1
    assert cluster.submit_node("west", "in/quiet.txt")() == (0, -1)
    assert read("out/loud.txt") == "HELLO"


def test_a_program_is_finished_with_any_exit_code_and_its_output_is_bytes(make):
    write("helper", "#!/bin/sh\necho helped")
    os.chmod("helper", 0o755)
    program = write("main.sh", '#!/bin/sh\necho "$1 $2 $dispy_node_name $(helper)"; echo oh >&2; exit 3')
    cluster = make(program, nodes="east", depends=["helper"])
    job = cluster.submit(1.5, "two", unused=1)
    assert (job(), job.status, cluster.name) == (3, DispyJob.Finished, "main.sh")
    assert (job.stdout, job.stderr) == (b"1.5 two east helped\n", b"oh\n")


@pytest.mark.parametrize("program", ["echo", "say.py"])
def test_a_program_may_be_on_the_path_or_in_python(make, program):
    write("say.py", "import dispy, sys; print(*sys.argv[1:])")
    job = make(program).submit("a", 1)
    assert (job(), job.stdout) == (0, b"a 1\n"), (job.stderr, job.exception)


def test_a_cancelled_program_is_terminated(make, tmp_path):
    cluster = make(write("slow.sh", '#!/bin/sh\necho begun; touch "$1"; sleep 600'))
    job = cluster.submit(tmp_path / "begun")
    until((tmp_path / "begun").exists)
    cluster.cancel(job)
    assert job() is None and (job.status, job.stdout) == (DispyJob.Terminated, b"begun\n")

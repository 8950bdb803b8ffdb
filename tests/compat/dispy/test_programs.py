"""Whole programs: `rota dispy`, `__main__`, notebooks, exiting, and recovery after a kill."""

import json
import signal
import subprocess
import sys

import pytest

import rota.dispy as dispy

from support.clusters import until

pytestmark = pytest.mark.slow  # each test starts whole programs

SHAPES = """
import dataclasses

@dataclasses.dataclass
class Shape:
    side: int

    def area(self):
        return self.side * SCALE

class Cube(Shape):
    def area(self):
        return 6 * super().area()

def init_depends():
    global dataclasses
    import dataclasses

def setup():
    global SCALE
    SCALE = 10
    return 0

def grow(shape, by=1):
    return Cube(shape.area() + by), isinstance(shape, Shape)
"""
USING_SHAPES = """
import rota.dispy as dispy
SCALE = "the client's"
cluster = dispy.JobCluster(grow, depends=[Shape, Cube, init_depends], setup=setup)
job = cluster.submit(Cube(2))
assert job() == (Cube(121), True), job.exception
"""


def run(cluster, code, *args, **options):
    return cluster.rota("dispy", cluster.script(code), *args, **options)


def test_a_program_runs_as_main_with_its_arguments_and_exit_code(two_nodes):
    two_nodes.script("import dispy.httpd\nfrom dispy import JobCluster, config", "own_module.py")
    code = """
        import sys, dispy, dispy.config, own_module, rota.dispy
        from dispy.httpd import DispyHTTPServer

        def compute():
            import dispy.config
            from dispy import DispyJob
            return DispyJob.Finished, dispy.config.DispyPort

        if __name__ == "__main__":
            assert dispy is rota.dispy and dispy.config is rota.dispy.config is own_module.config
            print(sys.argv, own_module.JobCluster(compute).submit()(), input())
            sys.exit(7)
    """
    done = run(two_nodes, code, "--help", "-x", status=7, input="typed\n")
    assert done.stdout == "['program.py', '--help', '-x'] (11, 9700) typed\n" and not done.stderr
    assert not list(two_nodes.cwd.glob("_dispy_*"))


def test_a_missing_program_is_wrong_usage(two_nodes):
    assert "there is no program gone.py" in two_nodes.rota("dispy", "gone.py", status=2).stderr


def test_with_nothing_configured_it_uses_the_personal_cluster(fresh):
    code = "import dispy; print(dispy.JobCluster(lambda: 42, nodes=['127.0.0.1']).submit()())"
    assert run(fresh, code).stdout == "42\n"
    assert [job.state for job in fresh.client.ls()] == ["succeeded"]


def test_what_nodes_import_needs_only_the_standard_library():
    code = """import sys; before = set(sys.modules); import rota.dispy, rota.compat.dispy.remote
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "rota\n"


def test_instances_of_mains_classes_are_arguments_and_results(two_nodes):
    two_nodes.python(SHAPES + USING_SHAPES)


def test_code_without_source_text_behaves_the_same(two_nodes):
    two_nodes.rota("-c", SHAPES + USING_SHAPES, program=[sys.executable])


def test_code_of_a_notebooks_cell_behaves_the_same(two_nodes):
    cell = f"""
import linecache
linecache.cache["<cell-1>"] = 0, None, {SHAPES.splitlines(keepends=True)!r}, "<cell-1>"
exec(compile({SHAPES!r}, "<cell-1>", "exec"))
"""
    failing = "job = cluster.submit(None); job(); print(job.exception)"
    said = two_nodes.rota("-c", cell + USING_SHAPES + failing, program=[sys.executable]).stdout
    assert "return Cube(shape.area() + by)" in said


def test_the_first_callback_waits_for_the_program_and_the_exit_for_the_last(two_nodes):
    code = """
        import time, dispy

        class Slow(dispy.JobCluster):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                while not self.status().nodes:
                    time.sleep(0.01)

        def heard(status, node, job):
            if status == dispy.DispyNode.Initialized:
                cluster.submit_node(node, greeting)
            elif status == dispy.DispyJob.Finished:
                print(job.result)

        cluster = Slow(lambda word: f"{word} {dispy_node_name}", nodes="east", cluster_status=heard)
        greeting = "hello"
    """
    done = run(two_nodes, code)
    assert (done.stdout, done.stderr) == ("hello east\n", "")


def test_a_program_with_callbacks_exits_just_after_its_close(two_nodes):
    code = """
        import dispy
        cluster = dispy.JobCluster(lambda: 1, job_status=lambda job: print(job.result))
        cluster.submit()
        cluster.close()
    """
    assert run(two_nodes, code).stdout == "1\n"


def test_ctrl_c_cancels_the_jobs(two_nodes):
    code = "import dispy; dispy.JobCluster(lambda: open(%r, 'w') and time.sleep(600)).submit()()"
    client = two_nodes.spawn(
        "dispy", two_nodes.script(code % str(two_nodes.cwd / "begun")), stderr=subprocess.DEVNULL
    )
    until((two_nodes.cwd / "begun").exists)
    client.send_signal(signal.SIGINT)
    client.wait(30)
    assert two_nodes.client.wait(two_nodes.client.ls(limit=1)[0], timeout=60).state == "cancelled"
    assert not list(two_nodes.cwd.glob("_dispy_*"))


KILLED = """
    import os, signal, sys, dispy

    def setup():
        global OFFSET
        OFFSET = 1000
        return 0

    def compute(number, gate, padding):
        while number and not os.path.exists(gate):
            time.sleep(0.01)
        print("said", number)
        return OFFSET + number + 0 // (number - 2)

    count, padding, when = int(sys.argv[1]), bytes(int(sys.argv[2])), sys.argv[3]
    cluster = dispy.JobCluster(compute, setup=setup, recover_file=(sys.argv[4:] or [None])[0])
    for number in range(count):
        job = cluster.submit(number, os.path.abspath("gate"), padding)
        if number == 0 and when == "later":
            job()
    os.kill(os.getpid(), signal.SIGKILL)
"""
RECOVER = """
    import json, dispy
    print(json.dumps([(job.status, job.result, job.stdout, bool(job.ip_addr)) for job in dispy.recover_jobs()]))
"""


def expected(count):
    return [
        [11, 1000 + n, f"said {n}\n", True] if n != 2 else [9, None, "said 2\n", True] for n in range(count)
    ]


@pytest.mark.parametrize(
    ("count", "padding", "when"),
    [(300, 0, "at once"), (300, 0, "later"), (100, 100_000, "later"), (3, 10**6, "")],
)
def test_every_result_is_recovered_after_the_client_is_killed(two_nodes, count, padding, when):
    run(two_nodes, KILLED, count, padding, when, status=-signal.SIGKILL)
    (two_nodes.cwd / "gate").touch()
    assert json.loads(run(two_nodes, RECOVER).stdout) == expected(count)
    assert not list(two_nodes.cwd.glob("_dispy_*")) and not two_nodes.client.ls(unfinished=True)


def test_recovery_works_when_the_client_died_before_any_node_was_up(fresh):
    fresh.start_server()
    run(fresh, KILLED, 5, 0, "at once", status=-signal.SIGKILL)
    fresh.start_agent()
    (fresh.cwd / "gate").touch()
    assert json.loads(run(fresh, RECOVER).stdout) == expected(5)


def test_recovery_can_give_up_and_later_terminate_the_rest(two_nodes, make):
    run(two_nodes, KILLED, 2, 0, "later", "mine", status=-signal.SIGKILL)
    assert [job.result for job in dispy.recover_jobs("mine", timeout=1)] == [1000]
    done, stopped = dispy.recover_jobs("mine", timeout=1, terminate_pending=True)
    assert (done(), stopped(), stopped.status) == (1000, None, dispy.DispyJob.Cancelled)
    assert not (two_nodes.cwd / "mine").exists() and not two_nodes.client.ls(unfinished=True)


def test_one_file_holds_all_of_a_programs_open_clusters(two_nodes, make):
    code = """
        import os, dispy
        clusters = [dispy.JobCluster(lambda word: word) for _ in range(3)]
        for cluster, word in zip(clusters, "abc"):
            cluster.submit(word)
        clusters[1].close()
        os._exit(0)
    """
    run(two_nodes, code)
    assert [job.result for job in dispy.recover_jobs()] == ["a", "c"]


def test_a_missing_or_batch_compat_file_gives_a_message_and_no_jobs(make, tmp_path, capsys):
    (tmp_path / "other").write_text("something else")
    assert dispy.recover_jobs() == dispy.recover_jobs("gone") == dispy.recover_jobs("other") == []
    said = capsys.readouterr().err
    assert all(words in said for words in ("no _dispy_* file", "gone", "other is not a recover file"))
    assert (tmp_path / "other").exists()

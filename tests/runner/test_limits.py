import sys
import time

import psutil
import pytest

from support.clusters import gate, until

HOG = "import time; hoard = b'x' * (%d << 20); time.sleep(%d)"


def python(cluster, code, **options):
    return cluster.client.run([sys.executable, "-c", code], cwd=cluster.cwd, **options)


def test_memory_is_limited_over_the_whole_tree(enforced):
    assert python(enforced, HOG % (50, 0), mem="150M").state == "succeeded"
    pair = f'for n in 1 2; do {sys.executable} -c "{HOG % (100, 600)}" & done; wait'
    [failure] = enforced.client.wait(enforced.shell(pair, mem="150M")).failures
    assert failure.message == "out of memory: it needed more than the 150M that it asked for"


def test_pages_that_forked_children_share_count_once(enforced):
    code = "import os, time; hoard = b'x' * (80 << 20); os.fork(); os.fork(); time.sleep(0.5)"
    assert python(enforced, code, mem="150M").state == "succeeded"


def test_a_task_after_one_that_ran_out_of_memory_is_not_blamed(enforced):
    job = python(enforced, f"if {{}} == 1: {HOG % (300, 600)}", mem="100M", array="1-2", max_running=1)
    assert enforced.causes(job) == ["out_of_memory", "success"]


def test_a_task_that_takes_more_cpus_than_it_asked_for_is_held_to_them(enforced):
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("this host has one CPU")
    code = """if True:
        import os, pathlib
        for _ in range(4):  # so many sessions get more than one CPU on a busy host too
            os.fork() or os.setsid()
        def quota():
            for line in open("/proc/self/cgroup"):
                _, kinds, path = line.strip().split(":")
                for name in (f"cpu{path}/cpu.cfs_quota_us", f"{path[1:]}/cpu.max"):
                    if "/rota-" in path and (file := pathlib.Path("/sys/fs/cgroup", name)).exists():
                        return file.read_text().split()[0] == "100000"
        while not quota() and len(os.sched_getaffinity(0)) > 1: pass
    """
    assert python(enforced, code, time="100s").state == "succeeded"


def test_a_time_limit_sends_sigterm_first(cluster):
    job = cluster.shell(f"trap 'echo saved; exit 0' TERM; {gate()}", time="500ms")
    assert "time limit: it ran for more than 500ms" in cluster.rota("wait", job, status=1).stderr
    assert cluster.client.output(job) == "saved\n"


def test_the_time_limit_is_for_each_call_and_not_for_its_batch(cluster):
    with cluster.executor(time="1s", max_running=1) as executor:
        assert list(executor.map(time.sleep, [0.005] * 300)) == [None] * 300


@pytest.mark.slow
def test_gigabytes_of_binary_output_meet_the_cap_and_leave_memory_flat(fresh):
    fresh.configure(output_limit="64M")
    daemons = [psutil.Process(process.pid) for process in (fresh.serve().server, fresh.agent)]
    fresh.client.run(["echo"])
    before = sum(daemon.memory_info().rss for daemon in daemons)
    flood = (
        "import sys\nfor _ in range(2048): sys.stdout.buffer.write(b'\\xff' * 2**20)\nprint('END', end='')"
    )
    job = python(fresh, flood)
    tail = fresh.rota("logs", "--tail", "1", job.id, text=False)
    whole = fresh.rota("logs", job.id, text=False)
    assert len(whole.stdout) == (64 << 20) + (64 << 10)
    assert b"passed the limit of 64M" in whole.stderr and b"1.9G of stdout was left out" in whole.stderr
    assert tail.stdout.endswith(b"\xffEND") and len(tail.stdout) < 2 << 20
    assert sum(daemon.memory_info().rss for daemon in daemons) - before < 40 << 20
    until(lambda: sum(path.stat().st_size for path in fresh.home.rglob("*") if path.is_file()) < 100 << 20)

"""Setups, notes from running calls, files, and choosing nodes, on a cluster of two nodes."""

import os
import signal
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import cloudpickle
import pytest

import rota
from rota.client.executor.forked import ForkedExecutor

from support.clusters import Cluster, alive, commands_below, lines, pids, until

pytestmark = pytest.mark.xdist_group("steering")


@pytest.fixture(scope="module")
def shared_two_nodes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    cluster = Cluster(directory / "home", directory)
    cluster.configure(kill_grace="500ms")
    token = cluster.listen()
    cluster.start_agent(name="near")
    cluster.join("far", token, "--cpus", "2")
    yield cluster
    cluster.close()


@pytest.fixture
def two_nodes(shared_two_nodes, tmp_path, monkeypatch):
    shared_two_nodes.cwd = tmp_path
    monkeypatch.chdir(tmp_path)
    cloudpickle.register_pickle_by_value(module := sys.modules[__name__])
    yield shared_two_nodes
    cloudpickle.unregister_pickle_by_value(module)
    for job in shared_two_nodes.client.ls(unfinished=True):
        shared_two_nodes.client.cancel(job)
        shared_two_nodes.client.wait(job, timeout=60)


@pytest.fixture(params=[rota.Executor, ForkedExecutor])
def make(request, two_nodes):
    return lambda **options: request.param(home=two_nodes.home, **options)


def node():
    return os.environ["ROTA_NODE"]


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def append(path, text):
    with open(path, "a") as file:
        print(text, file=file)


def test_later_calls_see_what_the_setup_of_a_script_made_and_the_cleanup_does_too(two_nodes):
    said = two_nodes.python("""
        import rota
        model, cache, scale = None, {}, 1

        def load(size):
            global model, json
            import json
            model, cache["size"] = list(range(size * scale)), size

        def helper():
            return len(model)

        def done(size):
            open("cleaned", "a").write(f"{len(model)} {size}\\n")

        with rota.Executor(setup=load, cleanup=done, setup_args=[5], node="near", max_running=1) as executor:
            scale = 7
            print(executor.submit(lambda: (helper(), json.dumps(cache), scale)).result())
            print(executor.submit(lambda f: f(), helper).result())
    """)
    assert said.stdout.splitlines() == ["(5, '{\"size\": 5}', 7)", "5"] and lines(
        two_nodes.cwd / "cleaned"
    ) == ["5 5"]


def test_each_node_gets_its_own_arguments_and_files_and_the_table_counts_them(make, two_nodes):
    for name in ("all", "near", "far"):
        Path(name).write_text(name * 1_000)

    def setup(word):
        global seen
        seen = word, sorted(path.name for path in rota.files().iterdir())

    def choose(view):
        return rota.Use(1, [view.name.upper()], {"own": view.name})

    with make(setup=setup, files=["all"], choose=choose) as executor:
        look = lambda: (seen, (rota.files() / "own").read_text()[:4], node())  # noqa: E731
        found = [executor.using(name).submit(look) for name in ("near", "far", "far")]
        assert [future.result() for future in found[:2]] == [
            (("NEAR", ["all", "own"]), "near", "near"),
            (("FAR", ["all", "own"]), "farf", "far"),
        ]
    far, near = executor.nodes()
    assert (far.node, far.calls, near.calls) == ("far", 2, 1) and far.busy_s > 0
    assert far.sent_bytes > 6_000 and 0 < near.received_bytes < 2_000
    assert "far" in two_nodes.rota("show", executor.job, "--by-node").stdout


@pytest.mark.parametrize("how", ["raises", "crashes"])
def test_a_node_whose_setup_fails_is_not_used_and_the_user_sees_why(make, two_nodes, how, capsys):
    def setup():
        if node() == "far":
            raise OSError("no /data here") if how == "raises" else os.kill(os.getpid(), signal.SIGSEGV)

    said, heard = "no /data here" if how == "raises" else "SIGSEGV", []
    with make(setup=setup, on_event=heard.append, rerun=False) as executor:
        futures = [
            executor.submit(lambda gate: (wait_for(gate), node())[1], two_nodes.cwd / "gate")
            for _ in range(6)
        ]
        [failed] = until(lambda: [event for event in heard if event.kind == "setup_failed"])
        assert "far failed the job's setup" in two_nodes.rota("why", executor.job).stdout
        (two_nodes.cwd / "gate").touch()
        assert {future.result() for future in futures} == {"near"}
    assert failed.node == "far" and said in failed.value and said in capsys.readouterr().err
    assert said in executor.nodes()[0].failure and set(two_nodes.causes(executor.job)) == {"success"}


def test_when_it_fails_everywhere_the_calls_fail_with_the_reason(make):
    with make(setup=lambda: time.sleep(0.5) or 1 / 0) as executor:
        error = executor.submit(int).exception()
    assert error.cause == "could_not_start" and "ZeroDivisionError" in str(error)


def test_a_cleanup_that_fails_is_reported(make, capsys):
    with make(cleanup=lambda: {}["key"], node="near") as executor:
        assert executor.submit(int).result() == 0
    assert "cleanup of job" in (said := capsys.readouterr().err) and "KeyError" in said


def test_a_running_call_reports_and_sends_files_before_its_result(make, two_nodes):
    def call(gate):
        rota.report(1)
        wait_for(gate)
        rota.report(bytes(1 << 20))
        (made := Path(os.environ["TMPDIR"], "made")).write_text("hello")
        rota.send_file(made, "deep/made.txt")
        with pytest.raises(ValueError, match="below the client's"):
            rota.send_file(made, "../out")
        return "end"

    with make(node="far") as executor:
        events, reported = executor.events(timeout=60), []
        future = executor.submit(call, two_nodes.cwd / "gate")
        until(lambda: future.provisional == 1)
        future.add_provisional_callback(reported.append)
        (two_nodes.cwd / "gate").touch()
        assert future.result() == "end" and Path("deep/made.txt").read_text() == "hello"
    assert reported == [1, bytes(1 << 20)]
    heard = [(event.kind, event.node) for event in events if event.kind != "node_ready"]
    assert heard == [
        (kind, "far") for kind in ("node_up", "started", "provisional", "provisional", "file", "ended")
    ]


def test_outside_a_call_a_report_does_nothing_and_files_say_where_they_work():
    assert rota.report(1) is None
    with pytest.raises(RuntimeError, match="only inside a call"):
        rota.files()


def test_files_reach_a_running_worker_and_those_of_one_call_go_with_it(make, two_nodes):
    Path("a").write_text("one"), Path("b").write_text("two")
    listing = lambda: {path.name: path.read_text() for path in rota.files().iterdir()}  # noqa: E731
    with make(node="far", max_running=1) as executor:
        assert executor.submit(listing).result() == {}
        executor.send_file("a", "far")
        assert executor.using(files=["b"]).submit(listing).result() == {"a": "one", "b": "two"}
        Path("a").write_text("new")
        executor.send_file("a", "far")
        assert executor.submit(listing).result() == {"a": "new"}
        with pytest.raises(rota.UsageError, match="cannot read nothing"):
            executor.using(files="nothing")
        with pytest.raises(rota.NotFoundError, match="no node 'moon'"):
            executor.send_file("a", "moon")


def test_pinned_calls_run_only_on_their_node_and_hold_no_others_back(make, two_nodes):
    with make() as executor:
        far, near = executor.using("far"), executor.using("near")
        blocked = [
            far.submit(lambda gate: (wait_for(gate), node())[1], two_nodes.cwd / "gate") for _ in range(5)
        ]
        until(lambda: blocked[1].running())
        assert {executor.submit(node).result() for _ in range(5)} == {"near"}
        mixed = [(far, near)[number % 2].submit(node) for number in range(200)]
        assert {future.result() for future in mixed[1::2]} == {"near"}
        two_nodes.kill("server"), two_nodes.listen()
        (two_nodes.cwd / "gate").touch()
        assert {future.result() for future in blocked + mixed[::2]} == {"far"}


def test_nodes_are_limited_by_pattern_and_cpus_and_changed_while_it_runs(make, two_nodes):
    def busy():
        return {each.name: each.cpus_used for each in two_nodes.client.nodes()}

    with make(cpus_on={"n*": -1}) as executor:
        futures = [executor.submit(time.sleep, 0.05) for _ in range(2_000)]
        until(lambda: busy() == {"far": 0, "near": 1})
        executor.use("far")
        until(lambda: busy() == {"far": 2, "near": 1})
        executor.use("far", 1), executor.drop("near")
        until(lambda: busy() == {"far": 1, "near": 0})
        assert "near is one that the job does not use" in two_nodes.rota("why", executor.job).stdout
        executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() or future.exception() is None for future in futures)


def test_a_restart_cleans_up_and_sets_up_with_the_new_arguments(make, two_nodes):
    def setup(word, log):
        global state
        state = word

    log = two_nodes.cwd / "log"
    options = {"setup": setup, "cleanup": lambda word, log: append(log, word), "setup_args": ("old", log)}
    with make(node="far", max_running=1, **options) as executor:
        assert executor.submit(lambda: state).result() == "old"
        executor.use("far", args=("new", log))
        assert executor.submit(lambda: state).result() == "new"
    assert sorted(lines(log)) == ["new", "old"]


def test_a_job_has_the_cluster_to_itself_where_that_is_allowed(two_nodes):
    running = two_nodes.shell(f"while [ ! -e {two_nodes.cwd}/gate ]; do sleep 0.02; done", node="near")
    until(lambda: two_nodes.client.show(running).state == "running")
    with two_nodes.executor(alone=True) as executor:
        later, pinned = two_nodes.shell("true"), executor.using("near").submit(node)
        assert executor.submit(node).result() == "far" and not pinned.done()
        (two_nodes.cwd / "gate").touch()
        assert pinned.result() == "near"
        assert f"kept for job {executor.job}" in two_nodes.client.show(later).message
    assert two_nodes.client.wait(later).state == "succeeded"
    two_nodes.client.add_user("ada")
    ada = {"ROTA_TOKEN": two_nodes.client.login_token(user="ada")}
    assert (
        "--allow-alone"
        in two_nodes.rota("submit", "--alone", "--hold", "--", "true", env=ada, status=1).stderr
    )
    two_nodes.rota("queues", "set", "default", "--allow-alone")
    two_nodes.rota("submit", "--alone", "--hold", "--", "true", env=ada)


@pytest.mark.slow
def test_a_job_without_its_client_is_closed_its_files_go_and_its_results_stay(two_nodes):
    said = two_nodes.python("""
        import os, rota
        executor = rota.Executor(client_timeout="3s", files=[__file__])
        print(executor.job, executor.submit(lambda: str(rota.files())).result(), flush=True)
        os._exit(0)
    """)
    job, directory = said.stdout.split()
    assert two_nodes.client.wait(job, timeout=60).state == "succeeded"
    until(lambda: not os.path.exists(directory))
    with rota.Executor.attach(job, home=two_nodes.home) as attached:
        assert attached.futures[0].result() == directory


def test_the_client_hears_of_jobs_and_nodes(two_nodes):
    changes = two_nodes.client.events(timeout=60)
    job = two_nodes.shell("true", hold=True)
    two_nodes.client.drain("far")
    two_nodes.client.release(job)
    two_nodes.client.wait(job)
    two_nodes.client.resume("far")
    heard = []
    while heard[-1:] != [("far", "up")]:
        change = next(changes)
        heard.append((change.job or change.node, change.state))
    assert heard == [(job, "held"), ("far", "drained"), (job, "running"), (job, "succeeded"), ("far", "up")]
    two_nodes.kill("server"), two_nodes.listen()
    assert next(changes).state == "missed"
    until(lambda: two_nodes.node_state("far") == two_nodes.node_state("near") == "up")


class TestForked:
    def test_setup_runs_once_on_a_node_and_calls_share_only_shared_memory(self, two_nodes):
        def setup(log):
            global counter, plain
            import multiprocessing

            counter, plain = multiprocessing.Value("i", 0), []
            append(log, node())

        def call():
            plain.append(1)
            with counter.get_lock():
                counter.value += 1
                time.sleep(0.01)
                return counter.value, len(plain), os.getpid(), os.getcwd() == str(rota.files())

        with ForkedExecutor(
            home=two_nodes.home, setup=setup, setup_args=[two_nodes.cwd / "log"], node="far"
        ) as executor:
            until(lambda: lines(two_nodes.cwd / "log"))
            counts, lengths, processes, in_own = zip(
                *(f.result() for f in [executor.submit(call) for _ in range(20)]), strict=True
            )
        assert sorted(counts) == list(range(1, 21)) and len(set(processes)) == 20
        assert set(lengths) == set(in_own) == {1} and lines(two_nodes.cwd / "log") == ["far"]

    @pytest.mark.slow
    @pytest.mark.parametrize("enforced_by", [[], ["--no-cgroups"]])
    def test_limits_and_crashes_end_only_their_call_and_nothing_outlives_the_job(self, fresh, enforced_by):
        fresh.configure(kill_grace="200ms")
        fresh.serve(*enforced_by)
        said = fresh.python(f"""
            import os, subprocess, time
            from rota.client.executor.forked import ForkedExecutor

            def note(pid):
                print(pid, file=open({str(fresh.cwd / "pids")!r}, "a"), flush=True)

            def leave_a_daemon():
                note(subprocess.Popen(["setsid", "sleep", "99"]).pid)

            def grow():
                held = b"x" * (400 << 20)
                time.sleep(99)

            with ForkedExecutor(setup=lambda: note(os.getpid()), mem="150M", time="5s") as executor:
                calls = [grow, lambda: time.sleep(99), os.abort, lambda: os._exit(0), leave_a_daemon]
                print(*(getattr(f.exception(), "cause", "fine") for f in list(map(executor.submit, calls))))
        """)
        assert said.stdout.split() == ["out_of_memory", "time_limit", "signal", "exit_code", "fine"]
        assert len(found := pids(fresh.cwd / "pids")) == 2 and not any(map(alive, found))

    def test_an_interrupted_call_may_still_return_and_one_that_waits_is_cancelled(self, two_nodes):
        def call():
            try:
                rota.report("in")
                time.sleep(99)
            except KeyboardInterrupt:
                return "so far"

        with ForkedExecutor(home=two_nodes.home, max_running=1) as executor:
            running, waiting = executor.submit(call), executor.submit(call)
            until(lambda: running.provisional)
            executor.interrupt(waiting), executor.interrupt(running)
            assert running.result() == "so far"
            with pytest.raises(CancelledError):
                waiting.result()

    def test_its_setup_outlives_a_pause_and_restarts_of_the_agent_and_the_server(self, two_nodes):
        with ForkedExecutor(
            home=two_nodes.home, setup=lambda: globals().update(pid=os.getpid()), node="near"
        ) as executor:
            first = executor.submit(lambda: pid).result()  # noqa: F821
            running = executor.submit(wait_for, two_nodes.cwd / "gate")
            until(running.running)
            executor.pause("near")
            executor.flush()
            two_nodes.kill("agent", "near")
            two_nodes.kill("server")
            two_nodes.listen()
            two_nodes.start_agent(name="near")
            (two_nodes.cwd / "gate").touch()
            running.result()
            later = executor.submit(lambda: pid)  # noqa: F821
            until(lambda: "does not use" in (two_nodes.client.show(executor.job).message or ""))
            executor.use("near")
            assert later.result() == first
        assert not alive(first)
        until(lambda: two_nodes.node_state("far") == "up")

    def test_a_killed_runner_takes_its_forks_along(self, two_nodes):
        def call(path):
            append(path, os.getpid())
            rota.report(os.environ["ROTA_SLOT"])
            wait_for(f"{path}.gate")

        with ForkedExecutor(home=two_nodes.home, node="near") as executor:
            future = executor.submit(call, two_nodes.cwd / "pids")
            [first] = pids(two_nodes.cwd / "pids")
            marker = until(lambda: future.provisional)
            below = commands_below(os.getpid(), recursive=True)
            [runner] = [
                process
                for process, argv in below.items()
                if "rota.runner.fork_server" in str(argv) and process.environ().get("ROTA_SLOT") == marker
            ]
            runner.kill()
            until(lambda: not alive(first))
            (two_nodes.cwd / "pids.gate").touch()
            future.result()
        assert two_nodes.causes(executor.job) == ["node_lost", "success"]

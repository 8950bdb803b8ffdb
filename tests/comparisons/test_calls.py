"""A call computes what it would in a process pool that spawns, and does better where that has a well-known trap."""

import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from comparisons.call_programs import ARGUMENTS, SAME, Program, with_generators

import rota

ON_POOL = (
    "__import__('concurrent.futures').futures.ProcessPoolExecutor"
    "({workers}, __import__('multiprocessing').get_context('spawn'))"
)
ON_ROTA = "__import__('rota').Executor(max_running={workers}, {options})"
QUICK = ("records", "things that cannot be pickled", "changes to modules")
with_references = pytest.mark.xdist_group("references")  # so that each is computed once


def lay_out(directory, program):
    for name, text in program.modules.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text))


def run(cluster, program, *, on=ON_ROTA, guarded=True, options="", flags=(), as_module=False):
    """In a directory of its own."""
    shutil.rmtree(directory := cluster.cwd / "run", ignore_errors=True)
    directory.mkdir()
    lay_out(directory, program)
    pool = on.format(workers=program.workers, options=options)
    (directory / "program.py").write_text("\n".join(program.script(pool, guarded)))
    command = [sys.executable, *flags, *(["-m", "program"] if as_module else ["program.py"]), *ARGUMENTS]
    done = subprocess.run(command, cwd=directory, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture
def reference(cluster, references):
    def printed(name):
        if name not in references:
            references[name] = run(cluster, SAME[name], on=ON_POOL).stdout
        assert references[name].strip()
        assert SAME[name].prints in (None, references[name])
        return references[name]

    return printed


@pytest.fixture
def notebook(cluster, monkeypatch, tmp_path_factory):
    """Runs a cell, and gives what it printed."""
    from jupyter_client.manager import KernelManager

    directory = tmp_path_factory.mktemp("k")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(directory))
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(cwd=cluster.cwd, env=cluster.env)
    client = kernel.client()

    def execute(cell):
        messages = []
        reply = client.execute_interactive(textwrap.dedent(cell), output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(m["content"]["text"] for m in messages if m["content"].get("name") == "stdout")

    try:
        client.start_channels()
        client.wait_for_ready(60)
        yield execute
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@with_references
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.quick) if name in QUICK else name for name in SAME]
)
def test_a_script_prints_what_it_does_on_a_pool(cluster, reference, name):
    assert run(cluster, SAME[name]).stdout == reference(name)


@with_references
@pytest.mark.parametrize(
    "name", [name for name in SAME if "sklearn" not in SAME[name].top and name != "a manager"]
)
def test_so_does_one_without_a_guard(cluster, reference, name):
    assert run(cluster, SAME[name], guarded=False, as_module=True).stdout == reference(name)


@with_references
@pytest.mark.parametrize("name", ["changes to modules", "packages", "arguments of the program"])
def test_so_does_one_in_a_snapshot(cluster, reference, name):
    assert run(cluster, SAME[name], options="snapshot=True").stdout == reference(name)


@with_references
@pytest.mark.parametrize(
    "name", ["caches", "records", "things that cannot be pickled", "one set of globals", "changes to modules"]
)
def test_so_does_a_notebook(cluster, reference, notebook, name):
    lay_out(cluster.cwd, program := SAME[name])
    cells = program.script(ON_ROTA.format(workers=program.workers, options=""), guarded=False)
    assert "".join(map(notebook, cells)) == reference(name)


def test_the_interpreters_flags_hold_in_calls(cluster):
    program = Program(
        "",
        "import checks; print(pool.submit(checks.run).result())",
        None,
        {"checks.py": "def run(): return __debug__"},
    )
    assert (
        run(cluster, program, flags=["-O"]).stdout
        == run(cluster, program, on=ON_POOL, flags=["-O"]).stdout
        == "False\n"
    )


def test_the_top_level_runs_once_and_a_file_that_it_opened_loses_nothing(cluster):
    top = """
        print("top", file=open("ran", "a"), flush=True)
        OUT = open("out", "w")
        OUT.write("head ")
        def work(n): OUT.write(f"{n} ")
    """
    run(cluster, Program(top, "list(pool.map(work, range(3))); OUT.write('foot'); OUT.close()", workers=1))
    assert (cluster.cwd / "run/ran").read_text() == "top\n"
    assert (cluster.cwd / "run/out").read_text() == "head 0 1 2 foot"


@pytest.mark.parametrize(
    "made",
    ["gzip.open('out.gz', 'wt')", "multiprocessing.Value('i')", "sqlite3.connect(':memory:'); fill(SHARED)"],
)
def test_a_global_that_a_worker_could_not_safely_make_again_is_refused_by_name(cluster, made):
    top = f"import gzip, multiprocessing, sqlite3\nfill = id\nSHARED = {made}\ndef work(): return str(SHARED)"
    done = run(cluster, Program(top, "print(pool.submit(work).exception().__notes__[-1])"))
    assert done.stdout == "The call needs it for the global 'SHARED'; a `setup` could make that.\n"


def test_lambdas_load_a_model_once_in_a_worker(cluster):
    top = """
        MODEL = None
        def model():
            global MODEL
            if MODEL is None:
                print("loading", file=open("loads", "a"), flush=True)
                MODEL = 10
            return MODEL
    """
    body = "print([pool.submit(lambda n=n: model() + n).result() for n in range(5)])"
    assert run(cluster, Program(top, body, workers=1), guarded=False).stdout == "[10, 11, 12, 13, 14]\n"
    assert (cluster.cwd / "run/loads").read_text() == "loading\n"


def test_a_large_global_is_stored_once_for_all_the_functions_that_use_it(fresh):
    top = "import os\nTABLE = bytearray(os.urandom(1_000_000))"
    body = "print([pool.submit(lambda n=n: TABLE[n]).result() for n in range(5)] == list(TABLE[:5]))"
    assert run(fresh, Program(top, body)).stdout == "True\n"
    assert sum(path.stat().st_size for path in fresh.home.glob("blobs/*/*")) < 1_100_000


def test_a_modules_attribute_is_as_it_was_at_each_submit(cluster):
    body = """
        futures = []
        for rate in range(100):
            config.RATE = rate
            futures.append(pool.submit(config.rate))
        print([future.result() for future in futures] == list(range(100)))
    """
    program = Program("import config", body, None, {"config.py": "RATE = None\ndef rate(): return RATE"})
    assert run(cluster, program).stdout == "True\n"


def test_a_result_of_the_scripts_class_loads_in_another_program(cluster):
    top = """
        import dataclasses, threading
        LOCK, TABLE = threading.Lock(), list(range(100_000))
        @dataclasses.dataclass
        class Score:
            value: int
            def looked_up(self):
                with LOCK: return TABLE[self.value]
    """
    job = run(cluster, Program(top, "pool.submit(Score, 7); print(pool.job)")).stdout
    with rota.Executor.attach(int(job), home=cluster.home) as executor:
        score = executor.futures[0].result()
    assert (repr(score), score.looked_up()) == ("Score(value=7)", 7)
    assert not hasattr(sys.modules["__main__"], "TABLE")


def test_such_a_result_outlives_the_blobs_of_its_call(fresh):
    top = f"""
        TABLE = list(range(100_000))
        class Score:
            {"A long docstring. " * 500!r}
            def __init__(self, value): self.value = value
            def looked_up(self): return TABLE[self.value]
    """
    job = run(fresh, Program(top, "list(pool.map(Score, [7])); print(pool.job)")).stdout
    for blob in fresh.home.glob("blobs/*/*"):
        blob.unlink()
    with rota.Executor.attach(int(job), home=fresh.home) as executor:
        assert executor.futures[0].result().value == 7


DRAWS = "import json; print(json.dumps(draws(pool)))"


@pytest.mark.parametrize("seed", [None, 7])
def test_no_two_calls_get_the_same_draws_even_in_two_executors(cluster, seed):
    body = """
        import json, rota
        with rota.Executor() as other:
            print(json.dumps([[*a, *b] for a, b in zip(draws(pool), draws(other))]))
    """
    columns = json.loads(run(cluster, with_generators(seed, body)).stdout)
    assert [len(set(column)) for column in columns] == [200] * 17


def test_seeded_draws_are_the_same_on_every_run_whichever_worker_makes_them(cluster):
    program = with_generators(7, DRAWS)
    first = json.loads(run(cluster, program).stdout)
    assert json.loads(run(cluster, program._replace(workers=1), guarded=False).stdout) == first
    other = json.loads(run(cluster, with_generators(8, DRAWS)).stdout)
    assert all(set(a).isdisjoint(b) for a, b in zip(first, other, strict=True))


def test_what_a_setup_seeds_gives_each_call_its_own_draws_on_every_run(cluster):
    top = """
        import random, numpy as np
        def prepare():
            global RNG
            random.seed(1); np.random.seed(1); RNG = np.random.default_rng(1)
        def draw(n): return random.random(), np.random.rand(), RNG.random()
    """
    program = Program(top, "import json; print(json.dumps(list(pool.map(draw, range(200)))))")
    draws = json.loads(run(cluster, program, options="setup=prepare").stdout)
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [200] * 3
    assert json.loads(run(cluster, program._replace(workers=1), options="setup=prepare").stdout) == draws


@pytest.mark.quick
def test_a_retry_makes_the_same_seeded_draws(cluster):
    body = """
        def twice():
            print(everything(0), file=open("draws", "a"), flush=True)
            os.environ["ROTA_ATTEMPT"] == "2" or os._exit(1)
        import os
        pool.submit(twice).result()
    """
    run(cluster, with_generators(7, body), options="retries=1")
    first, second = (cluster.cwd / "run/draws").read_text().splitlines()
    assert first == second


def test_calls_do_not_disturb_the_submitters_own_draws(cluster):
    top = "import random, numpy as np\nrandom.seed(1); np.random.seed(1); RNG = np.random.default_rng(1)"
    top += "\ndef draw(n): return random.random() + np.random.rand() + RNG.random()"
    program = Program(top, "list(pool.map(draw, range(3))); print([draw(n) for n in range(1_000)])")
    assert run(cluster, program).stdout == run(cluster, program, on=ON_POOL).stdout


def test_a_cell_that_seeds_gives_the_same_draws_when_it_is_run_again(notebook):
    cell = """
        import random, numpy as np, rota
        random.seed(1); np.random.seed(1); rng = np.random.default_rng(1)
        with rota.Executor() as pool:
            print(list(pool.map(lambda n: (random.random(), np.random.rand(), rng.random()), range(3))))
    """
    assert notebook(cell) == notebook(cell) != ""


@pytest.mark.quick
def test_the_client_shows_each_distinct_warning_once(cluster):
    top = """
        import warnings
        class Slow(UserWarning): pass
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "unwanted")
        def work(n):
            warnings.warn("did not converge", Slow)
            warnings.warn(f"parity {n % 2}")
            warnings.warn("unwanted")
    """
    shown = run(cluster, Program(top, "list(pool.map(work, range(200)))")).stderr
    texts = ["Slow: did not converge", "UserWarning: parity 0", "UserWarning: parity 1", "unwanted"]
    assert [shown.count(text) for text in texts] == [1, 1, 1, 0]
    assert "program.py:7: Slow" in shown


def test_the_client_shows_that_a_model_in_a_module_did_not_converge(cluster):
    module = """
        from sklearn.datasets import load_iris
        from sklearn.linear_model import LogisticRegression
        def fit(n): return LogisticRegression(max_iter=1).fit(*load_iris(return_X_y=True)).n_iter_[0]
    """
    done = run(
        cluster,
        Program("import study", "print(sum(pool.map(study.fit, range(6))))", None, {"study.py": module}),
    )
    assert (done.stdout, done.stderr.count("ConvergenceWarning: lbfgs failed to converge")) == ("6\n", 1)


def test_what_a_call_logs_is_in_its_output(cluster):
    top = "import logging\nlogging.basicConfig(level=logging.INFO, format='%(levelname)s: %(message)s')"
    body = "(future := pool.submit(logging.info, 'hello')).result(); print(future.output('stderr'), end='')"
    assert run(cluster, Program(top, body)).stdout == "INFO: hello\n"


EDITS = """
    import os, pathlib, rota, model
    def edit(version):
        for name in ("model", "late"):
            pathlib.Path(f"{name}.py").write_text(f"def version(): return {version}")
    def versions(n=None):
        import late
        return model.version(), late.version()
"""
VERSION_1 = dict.fromkeys(["model.py", "late.py"], "def version(): return 1")
edited = functools.partial(Program, EDITS, modules=VERSION_1)


@pytest.mark.quick
def test_calls_after_an_edit_all_run_the_new_code(cluster):
    body = """
        print(pool.submit(versions).result())
        edit(2)
        print(set(pool.map(versions, range(2_000))), pool.submit(model.version).result())
        edit(3)
        print(pool.submit(versions).result())
    """
    assert run(cluster, edited(body)).stdout == "(1, 1)\n{(2, 2)} 2\n(3, 3)\n"


def test_waiting_calls_and_later_workers_run_the_code_of_the_submit(cluster):
    body = """
        futures = [pool.submit(versions), pool.submit(os._exit, 1), pool.submit(versions)]
        edit(2)
        futures += [pool.submit(versions)]
        os.remove("late.py")
        pathlib.Path("model.py").write_text("half saved (")
        rota.Client().release(pool.job)
        print([future.result() for future in futures if not future.exception()])
    """
    assert run(cluster, edited(body, workers=1), options="hold=True").stdout == "[(1, 1), (1, 1), (2, 2)]\n"


def test_a_setup_runs_again_with_the_new_code(cluster):
    top = (
        EDITS
        + """
    def load():
        global LOADED
        LOADED = model.version()
    def unload(): print(LOADED, file=open("unloaded", "a"), flush=True)
    """
    )
    body = "print(pool.submit(lambda: LOADED).result()); edit(2); print(pool.submit(lambda: LOADED).result())"
    program = Program(top, body, None, VERSION_1, workers=1)
    assert run(cluster, program, options="setup=load, cleanup=unload").stdout == "1\n2\n"
    assert (cluster.cwd / "run/unloaded").read_text() == "1\n2\n"


def test_the_scripts_subclass_inherits_from_the_new_code(cluster):
    top = "import pathlib, model\nclass Mine(model.Base): pass"
    body = """
        print(pool.submit(Mine().version).result())
        pathlib.Path("model.py").write_text("class Base:\\n def version(self): return 2")
        print(pool.submit(Mine().version).result())
    """
    program = Program(top, body, None, {"model.py": "class Base:\n def version(self): return 1"}, workers=1)
    assert run(cluster, program).stdout == "1\n2\n"


def test_a_call_can_import_a_module_that_it_has_written(cluster):
    top = (
        EDITS
        + """
    import importlib
    def generate():
        edit(22)
        importlib.reload(model)
        importlib.invalidate_caches()
        return versions()
    """
    )
    program = Program(top, "print(pool.submit(generate).result())", None, VERSION_1)
    assert run(cluster, program).stdout == run(cluster, program, on=ON_POOL).stdout == "(22, 22)\n"


def test_an_ignored_module_is_not_sent(fresh):
    modules = {".gitignore": "keys.py", "keys.py": "KEY = 'swordfish'"}
    body = "print(pool.submit(lambda: len(keys.KEY)).result())"
    assert run(fresh, Program("import keys", body, None, modules)).stdout == "9\n"
    assert not any(b"swordfish" in path.read_bytes() for path in fresh.home.glob("blobs/*/*"))


def test_a_retry_runs_the_modules_as_they_are_now(cluster):
    broken = dict.fromkeys(VERSION_1, "def version(): return 1 / 0")
    job = int(run(cluster, Program(EDITS, "pool.submit(versions); print(pool.job)", None, broken)).stdout)
    lay_out(cluster.cwd / "run", edited(""))
    cluster.rota("retry", "--no-refresh", job)
    assert cluster.client.wait(job).state == "failed"
    cluster.rota("retry", job)
    with rota.Executor.attach(job, home=cluster.home) as executor:
        assert executor.futures[0].result() == (1, 1)


@pytest.mark.skipif(not os.environ.get("PREVIOUS_PYTHON"), reason="PREVIOUS_PYTHON is not set")
def test_calls_and_results_that_the_previous_release_pickled_still_work(cluster):
    code = """
        import dataclasses, multiprocessing, rota
        MODEL = None
        def load():
            global MODEL
            MODEL = 100
        @dataclasses.dataclass
        class Score:
            value: int
            def scaled(self): return self.value * RATE
        def square(n): return n * n
        def work(score):
            with multiprocessing.get_context("fork").Pool(1) as workers:
                return Score(MODEL + score.scaled() + sum(workers.map(square, [3])))
        def rate(): return RATE
        def apply(function): return function() + MODEL
        executor = rota.Executor(setup=load, hold=True, max_running=1)
        for RATE in (1, 2, 1):
            executor.submit(work, Score(10)), executor.submit(rate), executor.submit(apply, rate)
        executor.shutdown(wait=False)
        print(executor.job)
    """
    job = int(cluster.python(code, os.environ["PREVIOUS_PYTHON"]).stdout)
    cluster.client.release(job)
    with rota.Executor.attach(job, home=cluster.home) as executor:
        results = [future.result() for future in executor.futures]
    assert [getattr(r, "value", r) for r in results] == [119, 1, 101, 129, 2, 102, 119, 1, 101]


@with_references
def test_calls_on_a_host_that_shares_no_disk_do_all_this_too(cluster, lab, reference):
    for name in ("changes to modules", "packages"):
        assert run(cluster, SAME[name], options="hosts='h1'").stdout == reference(name)
    body = "print(pool.submit(versions).result()); edit(2); print(set(pool.map(versions, range(100))))"
    assert run(cluster, edited(body), options="hosts='h1'").stdout == "(1, 1)\n{(2, 2)}\n"

"""`Executor(cache=True)`, in programs that are run again as a user would run them."""

import json
import random
import sys

import pytest

import rota
from rota.client.pickling import seeds
from rota.inside import inputs, stored

from support.clusters import until

PROGRAM = """
import json, os, sys
import rota
{top}

def work(x):
    {body}

with rota.Executor(cache=True{options}) as executor:
    futures = [executor.submit(work, x) for x in {arguments}]
print(json.dumps([[future.result(), future.cached] for future in futures]))
"""


def run(cluster, body, top="", arguments="[1]", options="", **how):
    program = PROGRAM.format(body=body, top=top, arguments=arguments, options=options)
    return [tuple(each) for each in json.loads(cluster.python(program, **how).stdout)]


def test_an_edit_of_a_module_that_is_imported_indirectly_is_a_miss_and_any_other_edit_is_not(cluster):
    cluster.script("def scale(x):\n    import deep\n    return x * deep.RATE", "model.py")
    cluster.script("RATE = 2", "deep.py")
    body = "import model; return model.scale(x)"
    assert run(cluster, body) == [(2, False)]
    cluster.script("COLOUR = 1", "figures.py")
    assert run(cluster, body, top="\n\nprint(end='')", arguments="[5, 1]") == [(10, False), (2, True)]
    cluster.script("RATE = 3", "deep.py")
    assert run(cluster, body) == [(3, False)]


def test_an_edit_of_a_module_that_only_the_script_uses_is_a_hit(cluster):
    for colour, was_cached in (("red", False), ("blue", True)):
        cluster.script(f"import os\nSIZE = (4, 3)\ndef draw():\n    print({colour!r})", "plotting.py")
        assert run(cluster, "return x", top="import plotting") == [(1, was_cached)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "body", "helper"),
    [
        ("", "sys.path.insert(0, 'src'); import hidden; return hidden.RATE", ""),
        ("", "import helper; return helper.RATE", "import sys\nsys.path += ['src']\nfrom hidden import RATE"),
        (
            "import helper",
            "return helper.f()",
            "import sys\ndef f():\n    sys.path.append('src')\n    import hidden\n    return hidden.RATE",
        ),
    ],
)
def test_code_that_changes_sys_path_in_the_worker_gets_no_stale_hit(cluster, top, body, helper):
    (cluster.cwd / "src").mkdir()
    cluster.script(helper, "helper.py")
    for rate in (1, 22):
        cluster.script(f"RATE = {rate}", "src/hidden.py")
        done = cluster.python(PROGRAM.format(body=body, top=top, arguments="[1]", options=""))
        assert json.loads(done.stdout) == [[rate, False]] and "changes sys.path" in done.stderr


SCRIPT_WITH_CLASSES = """
import dataclasses, enum, functools
import numpy as np
import rota

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass(frozen=True)
class Fit:
    kind: Kind
    score: float

@functools.cache
def weight(name):
    return len(name) if name in {"iris", "wine", "mnist"} else 0

def prepare(size):
    return np.arange(size)

def fit(data, names, kind):
    return Fit(kind, float(data.sum()) + sum(map(weight, names)))

def best(fits):
    return max(fits, key=lambda each: each.score)

with rota.Executor() as plain, rota.Executor(cache=True) as cached:
    data = [plain.submit(prepare, size) for size in SIZES]
    fits = [cached.submit(fit, each, {"iris", "wine", "a", "b"}, Kind.A) for each in data]
    winner = cached.submit(best, fits)
    assert winner.result() == Fit(Kind.A, sum(range(max(SIZES))) + 8)
print(*(future.cached for future in (*fits, winner)))
"""


@pytest.mark.slow
def test_a_graph_hits_where_its_inputs_came_out_the_same_and_gives_the_programs_own_classes(cluster):
    def hits(sizes, seed):
        return cluster.python(
            f"SIZES = {sizes}\n{SCRIPT_WITH_CLASSES}", env={"PYTHONHASHSEED": seed}
        ).stdout.split()

    assert hits([10, 100_000], "1") == ["False"] * 3
    assert hits([10, 100_000], "2") == ["True"] * 3
    assert hits([11, 100_000], "3") == ["False", "True", "False"]


def test_the_salt_is_all_that_two_stored_results_of_one_value_differ_in():
    one, other = (b"".join(stored.Result(b"pickle", [memoryview(bytes(99))])) for _ in range(2))
    assert one != other and inputs.without_salt(one) == inputs.without_salt(other)


# Each gives the program that is to return `value`, after whatever else it takes for that.
CHANGES = {
    "the body": lambda value: {"body": f"return {value}"},
    "a global": lambda value: {"body": "return RATE", "top": f"RATE = {value}"},
    "a helper": lambda value: {"body": "return helper()", "top": f"def helper(): return {value}"},
    "a method": lambda value: {"body": "return A().f()", "top": f"class A:\n    def f(self): return {value}"},
    "a variable": lambda value: {"body": "return int(os.environ['RATE'])", "env": {"RATE": str(value)}},
    "a variable that a child reads": lambda value: {
        "body": "return int(os.popen('echo $HP_RATE').read())",
        "env": {"HP_RATE": str(value)},
    },
    "a variable whose name is computed": lambda value: {
        "body": "return int(os.getenv('_'.join(['HP', 'rate'.upper()])))",
        "env": {"HP_RATE": str(value)},
    },
    "the variables with a prefix": lambda value: {
        "body": "return sum(int(v) for k, v in os.environ.items() if k.startswith('HP_'))",
        "env": {"HP_RATE": str(value)},
    },
    "what a module has read as it was imported": lambda value: {
        "body": "return config.OPTIONS.rate",
        "top": "import config",
        "files": {
            "config.py": "import json, types; OPTIONS = types.SimpleNamespace(**json.load(open('c.json')))",
            "c.json": json.dumps({"rate": value}),
        },
    },
    "a module that only registers something": lambda value: {
        "body": "return registry.RATES[0]()",
        "top": "import registry, plugins",
        "files": {
            "registry.py": "RATES = []",
            "plugins.py": "import first",
            "first.py": f"import registry; registry.RATES.append(lambda: {value})",
        },
    },
    "a module in a directory that another has added": lambda value: {
        "body": "import paths, hidden; return hidden.f()",
        "top": "import paths",
        "files": {"paths.py": "import sys; sys.path.append('src')", "src/hidden.py": f"f = lambda: {value}"},
    },
    "env=": lambda value: {
        "body": "return int(os.popen('echo $R').read())",
        "options": f", env={{'R': '{value}'}}",
    },
    "an argument of the program": lambda value: {
        "body": "return int(sys.argv[1])",
        "top": f"sys.argv[1:] = ['{value}']",
    },
    "a setting": lambda value: {
        "body": "return decimal.getcontext().prec",
        "top": f"import decimal; decimal.getcontext().prec = {value}",
    },
    "a setup's argument": lambda value: {
        "body": "return os.rate",
        "options": f", setup=lambda rate: setattr(os, 'rate', rate), setup_args=[{value}]",
    },
    "a value of put": lambda value: {"body": "return x[0]", "arguments": f"[executor.put([{value}] * 9000)]"},
    "what the script set in a module": lambda value: {
        "body": "return config.RATE",
        "top": f"import config; config.RATE = {value}",
        "files": {"config.py": "RATE = 0"},
    },
    "a file": lambda value: {
        "body": "return int(x.read_text())",
        "arguments": "[rota.File('in.txt')]",
        "files": {"in.txt": str(value)},
    },
    "a module whose name is computed": lambda value: {
        "body": "return __import__('net%d' % x).RATE",
        "files": {"net1.py": f"RATE = {value}"},
    },
    "a module that is not sent": lambda value: {
        "body": "import local; return local.RATE",
        "files": {".gitignore": "local.py", "local.py": f"RATE = {value}" + "\n" * value},
    },
    "a package's version": lambda value: {
        "body": "import tool; return tool.RATE",
        "top": "sys.path.append(os.path.abspath('site-packages'))",
        "files": {
            "site-packages/tool/__init__.py": "RATE = 1" + " + 1" * (value - 1),
            f"site-packages/tool-{value}.dist-info/a": "",
        },
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_decides_the_result_is_part_of_the_key(cluster, change):
    def with_value(value, *, writes=True):
        program = CHANGES[change](value)
        for name, text in program.pop("files", {}).items():
            if writes:
                (cluster.cwd / name).parent.mkdir(parents=True, exist_ok=True)
                (cluster.cwd / name).write_text(text)
        return run(cluster, **program)

    assert with_value(1) == [(1, False)]
    assert with_value(1, writes=False) == [(1, True)]
    assert with_value(2) == [(2, False)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import random; random.seed(%d)", "return random.random()"),
        ("import numpy as np; np.random.seed(%d)", "return np.random.rand()"),
        ("import numpy as np; rng = np.random.default_rng(%d)", "return rng.random()"),
    ],
)
def test_another_seed_is_a_miss(cluster, top, body):
    [(first, _)] = run(cluster, body, top % 1)
    assert run(cluster, body, top % 1) == [(first, True)]
    [(other, was_cached)] = run(cluster, body, top % 2)
    assert other != first and not was_cached


@pytest.mark.slow
def test_a_call_that_seeds_for_itself_hits_wherever_it_stands_in_the_sweep(cluster):
    body = "random.seed(x); return random.random()"
    [(draw, _)] = run(cluster, body, "import random", "[7]")
    assert run(cluster, body, "import random", "[6, 7]")[1] == (draw, True)


@pytest.mark.parametrize("seed", [0, 42, 2**70, "text", None])
def test_a_seed_of_the_programs_is_told_from_the_systems_entropy(seed):
    assert seeds._is_of_entropy(random.Random(seed).getstate()[1]) == (seed is None)


def test_repeats_of_a_random_experiment_stay_different(cluster):
    def outcomes(count):
        body = "return random.SystemRandom().random()"
        return [value for value, _ in run(cluster, body, "import random", f"[1] * {count}")]

    first = outcomes(3)
    again = outcomes(4)
    assert again[:3] == first and len(set(again)) == 4


ONE_OF_TWO_FAILS = """
import rota

def work(x):
    with open("ran", "a") as file:
        print(x, file=file)
    return {"inverse": 1 / x, "data": bytes(300_000)}

with rota.Executor(cache=True) as executor:
    futures = [executor.submit(work, x) for x in (2, 0)]
assert futures[0].result()["inverse"] == 0.5 and isinstance(futures[1].exception(), ZeroDivisionError)
print(executor.job, *(future.cached for future in futures))
"""


def test_a_hit_takes_no_slot_and_is_a_task_like_any_other_and_a_failure_is_never_one(cluster):
    def hits():
        job, *were_cached = cluster.python(ONE_OF_TWO_FAILS).stdout.split()
        return int(job), were_cached

    first, were_cached = hits()
    assert were_cached == ["False", "False"]
    second, were_cached = hits()
    assert were_cached == ["True", "False"]
    assert sorted((cluster.cwd / "ran").read_text().split()) == ["0", "0", "2"]
    assert cluster.client.show(second).cached_tasks == 1
    assert cluster.client.results(second)[0]["inverse"] == 0.5
    cluster.client.rm(first)
    with rota.Executor.attach(second, home=cluster.home) as attached:
        assert len(attached.futures[0].result()["data"]) == 300_000 and attached.futures[0].cached
    cluster.client.rm(second)
    assert hits()[1] == ["False", "False"]


def test_a_result_that_has_been_read_can_be_asked_for_again(cluster):
    after_the_first = "[executor.submit(work, 10).result() // 1_024 * 10]"
    assert run(cluster, "return 2 ** x", arguments=after_the_first) == [(1_024, True)]


def test_code_that_reads_its_jobs_number_is_not_cached_and_the_user_is_told(cluster):
    program = PROGRAM.format(body="return os.environ['ROTA_JOB']", top="", arguments="[1, 2]", options="")
    assert cluster.python(program).stderr.count("may read $ROTA_JOB") == 1
    assert "true" not in cluster.python(program).stdout


@pytest.mark.slow
def test_what_a_retry_computes_with_new_code_is_no_hit_for_the_old(cluster):
    cluster.script("def f(): raise ValueError", "model.py")
    program = PROGRAM.format(
        body="import model; return model.f()", top="", arguments="[1]", options=", name='old'"
    )
    cluster.python(program, status=1)
    cluster.script("def f(): return 5", "model.py")
    cluster.rota("retry", "old")
    assert cluster.client.wait("old").state == "succeeded"
    cluster.script("def f(): raise ValueError", "model.py")
    assert "ValueError" in cluster.python(program, status=1).stderr


@pytest.mark.slow
def test_the_cache_outlasts_a_restart_and_serves_only_its_owner(fresh):
    fresh.listen()
    fresh.start_agent()
    assert run(fresh, "return 1") == [(1, False)]
    fresh.kill("server")
    fresh.listen()
    assert run(fresh, "return 1") == [(1, True)]
    fresh.client.add_user("bob")
    program = PROGRAM.format(body="return 1", top="", arguments="[1]", options=", hold=True")
    fresh.spawn(
        fresh.script(program),
        program=[sys.executable],
        env={"ROTA_TOKEN": fresh.client.login_token(user="bob")},
    )
    [job] = until(lambda: [job for job in fresh.client.ls(user="bob") if job.tasks.total])
    until(lambda: not fresh.client._connection.request("GET", f"/jobs/{job.id}/blocked", dict)["count"])
    assert fresh.client.show(job).tasks.succeeded == 0

"""Stages of a graph talk through files as in a process pool, with `.result()` in place of each future."""

import sys
import textwrap

import pytest
from comparisons.test_files_of_calls import files

HEAD = """
import csv, glob, itertools, os, shutil, sqlite3, sys, time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
import rota

def read(name, *inputs):
    return Path(name).read_text() if os.path.exists(name) else None

def write(name, text, *inputs):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(str(text))
    return name

def remove(name, *inputs):
    shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
    return name

def same(value):
    return value

def resolved(value):
    if isinstance(value, list):
        return list(map(resolved, value))
    return value.result() if isinstance(value, Future) else value
"""
TAIL = """
WAYS = {
    "copies": [{"snapshot": True}],
    "two copies": [{"snapshot": True}, {"snapshot": True}],
    "copy and in place": [{"snapshot": True}, {}],
    "hosts": [{"hosts": "h[1-2]"}],
    "hosts and here": [{"hosts": "h1"}, {}, {"hosts": "h2"}, {"snapshot": True}, {"hosts": "h1"}],
}
if __name__ == "__main__":
    with ExitStack() as stack:
        if sys.argv[1] == "pool":
            pool = stack.enter_context(ProcessPoolExecutor(1))
            main(lambda function, *args: pool.submit(function, *map(resolved, args)))
        else:
            turns = itertools.cycle([stack.enter_context(rota.Executor(**each)) for each in WAYS[sys.argv[1]]])
            main(lambda *call: next(turns).submit(*call))
"""
PROGRAMS = {
    "files that are made, changed and deleted": """
        def main(submit):
            made = submit(write, "clean.csv", "a,b")
            changed = submit(write, "notes.txt", "second", made)
            ignored = submit(write, "runs/new/model.pt", "x" * 300_000, changed)
            seen = [submit(read, name) for name in (made, changed, submit(same, submit(same, ignored)))]
            gone = submit(remove, "runs/new", submit(remove, "notes.txt", seen))
            seen += [submit(read, name, gone) for name in ("notes.txt", "runs/new/model.pt", "clean.csv")]
            print([text and text[:9] for text in resolved(seen)])
    """,
    "a count and a table that every link of a chain adds to": """
        def step(number):
            write("count", int(read("count") or 0) + 1)
            is_new = not os.path.exists("table.csv")
            with open("table.csv", "a", newline="") as file:
                csv.writer(file).writerows([["number", "count"]] * is_new + [[number, read("count")]])
            return number + 1

        def main(submit):
            last = 0
            for _ in range(6):
                last = submit(step, last)
            print(submit(read, "table.csv", last).result())
    """,
    "rows that calls add side by side, over rounds between which the program changes them": """
        def add(number, *inputs):
            with open("rows.txt", "a") as file:
                print(number, file=file)

        def rows(*inputs):
            return sorted(map(int, read("rows.txt").split()))

        def main(submit):
            seen = None
            for first in (10, 20, 30):
                seen = submit(rows, [submit(add, first + n, seen) for n in range(5)])
                print(seen.result())
                if first == 10:
                    add(0)
                else:
                    os.remove("rows.txt")
    """,
    "a name that is used again and again": """
        def take(name):
            text = read(name)
            os.remove(name)
            return int(text) + 1

        def main(submit):
            number = 0
            for _ in range(4):
                number = submit(take, submit(write, "handed", number))
            print(number.result())
    """,
    "a database that is handed on": """
        def run(statement, *inputs):
            with closing(sqlite3.connect("results.db", isolation_level=None)) as database:
                return database.execute(statement).fetchall()

        def main(submit):
            last = submit(run, "create table results (number)")
            for number in range(4):
                last = submit(run, f"insert into results values ({number})", last)
            print(submit(run, "select * from results", last).result())
    """,
    "a long chain of quick calls, which are sent ahead": """
        def step(number):
            assert int(read("count") or 0) == number
            with open("log.txt", "a") as file:
                print(number, file=file)
            write("count", number + 1)
            return number + 1

        def main(submit):
            last = 0
            for _ in range(20):
                last = submit(step, last)
            print(last.result())
    """,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_call_finds_the_files_of_its_inputs_on_any_node(cluster, lab, program):
    compare(cluster, program, "copies", "two copies", "copy and in place", "hosts", "hosts and here")


@pytest.mark.parametrize("way", ["two copies", "copy and in place"])
@pytest.mark.parametrize("name", list(PROGRAMS)[:2])
def test_it_does_so_on_one_machine_too(cluster, name, way):
    compare(cluster, PROGRAMS[name], way)


def compare(cluster, program, *ways):
    done = {}
    for way in ("pool", *ways):
        (top := cluster.cwd / way / "project").mkdir(parents=True)
        (top / "runs").mkdir()
        (top / ".gitignore").write_text("runs/\n*.pt\n")
        (top / "notes.txt").write_text("first")
        (top / "main.py").write_text(HEAD + textwrap.dedent(program) + TAIL)
        done[way] = cluster.rota("main.py", way, program=[sys.executable], cwd=top)
        assert done[way].stdout == done["pool"].stdout, f"{way}: {done[way].stderr}"
        assert files(cluster.cwd / way) == files(cluster.cwd / "pool"), way


def test_an_inputs_files_are_here_with_the_result_although_its_own_executor_is_slow_to_land_them(cluster):
    (cluster.cwd / "project").mkdir()
    said = cluster.python("""
        import os, threading, time
        from pathlib import Path
        import rota

        gate = os.path.abspath("gate")
        os.chdir("project")
        is_stuck, go_on = threading.Event(), threading.Event()

        def make(gate):
            while not os.path.exists(gate):
                time.sleep(0.01)
            return Path("made").write_text("x")

        def stick(event):
            if event.kind == "ended":
                is_stuck.set()
                go_on.wait()

        with rota.Executor(snapshot=True, on_event=stick) as first, rota.Executor(snapshot=True) as second:
            made = first.submit(make, gate)
            taken = second.submit(abs, made)
            second.flush()
            first.submit(abs, 0)
            is_stuck.wait()
            Path(gate).touch()
            taken.result()
            print(os.listdir())
            go_on.set()
    """)
    assert said.stdout == "['made']\n"

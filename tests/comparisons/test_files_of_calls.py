"""A program and its calls share a directory as they do with a process pool, though each worker has only a copy."""

import sys
import textwrap

import pytest

HEAD = """
import csv, glob, logging, mmap, os, pickle, shutil, sqlite3, sys, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import rota

def read(name):
    return Path(name).read_text() if os.path.exists(name) else None

def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(str(text))

def slowly(function, *args):
    time.sleep(0.3)  # so that every worker gets some
    return function(*args)

def everywhere(pool, function, *args):
    return {future.result() for future in [pool.submit(slowly, function, *args) for _ in range(4)]}
"""
TAIL = """
if __name__ == "__main__":
    options = {"hosts": {"hosts": "h[1-2]"}, "snapshot": {"snapshot": True}}.get(sys.argv[1])
    with rota.Executor(**options) if options else ProcessPoolExecutor(2) as pool:
        main(pool)
"""
PROGRAMS = {
    "inputs that the program writes": """
        def main(pool):
            for rate in range(10, 30):
                write("config.json", rate)
                print(pool.submit(read, "config.json").result())
            futures = []
            for number in range(300):
                write(f"inputs/{number}", number)
                futures.append(pool.submit(read, f"inputs/{number}"))
            print([future.result() for future in futures])
            shutil.rmtree("inputs")
            os.rename("notes.txt", "moved.txt")
            print(everywhere(pool, read, "notes.txt"), everywhere(pool, read, "moved.txt"))
            print(everywhere(pool, os.path.exists, "inputs"))
    """,
    "inputs that a generator writes": """
        def names():
            for number in range(50):
                write(f"runs/in{number}", number)
                yield f"runs/in{number}"

        def main(pool):
            print(list(pool.map(read, names())))
    """,
    "outputs that the program reads": """
        def main(pool):
            for number in range(10, 30):
                pool.submit(write, "notes.txt", number).result()
                print(read("notes.txt"))
            pool.submit(os.remove, "notes.txt").result()
            print(read("notes.txt"))
    """,
    "map and reduce through ignored files": """
        def total():
            return sum(int(read(name)) for name in glob.glob("runs/part*"))

        def main(pool):
            for scale in (1, 7):
                list(pool.map(slowly, [write] * 8, [f"runs/part{n}" for n in range(8)], range(0, 8 * scale, scale)))
                print(total(), everywhere(pool, total))
    """,
    "a model that is restored, and an output that is deleted": """
        def train():
            write("model.pt", read("model.pt") + "x" * 300_000)

        def main(pool):
            write("model.pt", "")
            pool.submit(train).result()
            shutil.copy2("model.pt", "best.pt")
            print(everywhere(pool, os.path.getsize, "best.pt"))
            pool.submit(train).result()
            os.replace("best.pt", "model.pt")
            print(everywhere(pool, os.path.getsize, "model.pt"))
            pool.submit(write, "once", 1).result()
            os.remove("once")
            print(everywhere(pool, read, "once"))
    """,
    "a table that calls and the program append to": """
        def add(number):
            is_new = not os.path.exists("results.csv")
            with open("results.csv", "a", newline="") as file:
                csv.writer(file).writerows([["number", "square"]] * is_new + [[number, number**2]])

        def rows():
            return tuple(sorted(read("results.csv").split()))

        def main(pool):
            for first in (0, 100, 200):
                futures = [pool.submit(add_later, first + n) for n in range(6)]
                [future.result() for future in futures]
                add(-first)
                print(rows(), everywhere(pool, rows))
            os.remove("results.csv")

        def add_later(number):
            time.sleep(0.3 + number % 6 / 10)  # or two could both find the file new
            add(number)
    """,
    "rows that look like a header": """
        def add(number):
            with open("pairs.csv", "a") as file:
                file.write(f"cat,dog\\nfox,owl{number}\\n")
            with open("scores.csv", "a") as file:
                file.write(f"none,NA\\n{number},0.5\\n")

        def main(pool):
            list(pool.map(slowly, [add] * 4, range(4)))
            for name in ("pairs.csv", "scores.csv"):
                print(sorted(read(name).split()))
                os.remove(name)
    """,
    "a cache that each worker fills, and a file that each writes and reads back": """
        def work(number):
            if not os.path.exists("cache.csv"):
                write("cache.csv", "a,b\\n1,2\\n")
            write("scratch", "same")
            return read("cache.csv"), read("scratch") is not None

        def main(pool):
            print({found for _, found in pool.map(slowly, [work] * 6, range(6))})
    """,
    "a database that both sides hold open": """
        held = []

        def run(statement):
            held[:] = held or [sqlite3.connect("results.db", isolation_level=None)]
            return tuple(held[0].execute(statement).fetchall())

        def main(pool):
            pool.submit(int).result()  # or the pool would fork with the connection
            run("create table results (number)")
            for number in range(3):
                pool.submit(run, f"insert into results values ({number})").result()
                run(f"insert into results values ({number + 100})")
                print(run("select * from results"), everywhere(pool, run, "select * from results"))
    """,
    "a database in WAL mode that each side closes": """
        def run(statement):
            database = sqlite3.connect("results.db", isolation_level=None)
            rows = tuple(database.execute(statement).fetchall())
            database.close()
            return rows

        def main(pool):
            run("pragma journal_mode=wal")
            run("create table results (number)")
            for number in range(3):
                pool.submit(run, f"insert into results values ({number})").result()
                run(f"insert into results values ({number + 100})")
                print(everywhere(pool, run, "select * from results"))
                print(run("select * from results"))  # last, as two that close at once may leave the log behind
    """,
    "files that are only named like those of a database": """
        def main(pool):
            for turn in range(2):
                for name in ("times-shm", "times", "mode-wal", "mode-shm"):
                    pool.submit(write, name, turn).result()
                    print(read(name))
                    write(name, turn + 10)
                    print(everywhere(pool, read, name))
    """,
    "a memory map that is never flushed": """
        def poke(at):
            with open("array", "r+b") as file:
                file.seek(at)
                file.write(b"c")

        def main(pool):
            write("array", "." * 8)
            with open("array", "r+b") as file, mmap.mmap(file.fileno(), 0) as array:
                for turn in range(4):
                    array[turn] = ord("p")
                    time.sleep(0.05)
                    print(pool.submit(read, "array").result())
                    array[turn] = ord("P")
                    pool.submit(poke, 7 - turn).result()
                    print(array[:])
    """,
    "records that calls append": """
        def add(number):
            with open("records", "ab") as file:
                pickle.dump(number, file)

        def main(pool):
            add(-1)
            list(pool.map(slowly, [add] * 6, range(6)))
            with open("records", "rb") as file:
                print(sorted(pickle.load(file) for _ in range(7)))
            os.remove("records")
    """,
    "a log that each worker keeps open": """
        def work(number):
            if not logging.getLogger("mine").handlers:
                logging.getLogger("mine").addHandler(logging.FileHandler("work.txt"))
            time.sleep(0.02)
            logging.getLogger("mine").warning("%s", number)

        def main(pool):
            futures = []
            for number in range(150):
                futures.append(pool.submit(work, number))
                if number >= 4:
                    futures[number - 4].result()
            [future.result() for future in futures]
            print(sorted(map(int, read("work.txt").split())))
            os.remove("work.txt")
    """,
}


def files(top):
    return {str(path.relative_to(top)): path.is_file() and path.read_bytes() for path in top.rglob("*")}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_calls_and_their_program_see_each_others_files(cluster, lab, program):
    compare(cluster, program, "hosts", "snapshot")


@pytest.mark.quick
def test_they_do_so_on_one_machine_too(cluster):
    compare(cluster, PROGRAMS["outputs that the program reads"], "snapshot")


def compare(cluster, program, *ways):
    done = {}
    for way in ("pool", *ways):
        (top := cluster.cwd / way / "project" / "runs").mkdir(parents=True)
        (top.parent / ".gitignore").write_text("runs/\n*.pt\n")
        (top.parent / "notes.txt").write_text("first")
        (top.parent / "main.py").write_text(HEAD + textwrap.dedent(program) + TAIL)
        done[way] = cluster.rota("main.py", way, program=[sys.executable], cwd=top.parent)
    for way in ways:
        assert done[way].stdout == done["pool"].stdout, f"{way}: {done[way].stderr}"
        assert files(cluster.cwd / way) == files(cluster.cwd / "pool"), way

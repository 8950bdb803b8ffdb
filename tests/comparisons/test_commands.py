"""A command on a host that shares no disk leaves the submit directory as it would in place.

Each case is run twice, from two copies of one project: by a shell, and by rota on SSH hosts.
"""

import os
import shutil
import stat
import subprocess
import sys
import textwrap
import venv

import pytest

from support.clusters import until

PROJECT = {
    ".gitignore": "runs/\n*.log\n",
    "data/raw.csv": "x,y\n1,2\n2,4\n3,7\n4,8\n",
    "features.txt": "stale\n",
    "notes.txt": "first\n",
    "Makefile": "sorted.txt: data/raw.csv\n\tsort -r $< > $@\n",
    "prepare.py": """
        import csv, os
        rows = list(csv.DictReader(open("data/raw.csv")))
        with open("features.tmp", "w") as file:
            file.writelines(f"{row['x']} {row['y']}\\n" for row in rows)
        os.replace("features.tmp", "features.txt")
    """,
    # It does two epochs in an attempt, and then runs into its time limit.
    "train.py": """
        import json, os, sys, time
        from pathlib import Path
        rate, run = float(sys.argv[1]) / 100, Path("runs", sys.argv[1])
        points = [tuple(map(float, line.split())) for line in open("features.txt")]
        run.mkdir(parents=True, exist_ok=True)
        saved = sorted(run.glob("epoch*.json"))
        state = json.loads(saved[-1].read_text()) if saved else {"epoch": 0, "slope": 0.0}
        for _ in range(2):
            state["slope"] -= rate * sum((state["slope"] * x - y) * x for x, y in points)
            state["epoch"] += 1
            (run / f"epoch{state['epoch']}.json").write_text(json.dumps(state))
            (run / f"epoch{state['epoch'] - 1}.json").unlink(missing_ok=True)
            print(state, file=open(run / "history.log", "a"))
        if state["epoch"] < 4:
            time.sleep(600)
        (run / "model.json").write_text(json.dumps(state))
    """,
    "evaluate.py": """
        import json
        from pathlib import Path
        points = [tuple(map(float, line.split())) for line in open("features.txt")]
        with open("scores.csv", "w") as file:
            for path in sorted(Path("runs").glob("*/model.json")):
                slope = json.loads(path.read_text())["slope"]
                print(path.parent.name, sum((slope * x - y) ** 2 for x, y in points), sep=",", file=file)
    """,
}
PROGRAMS = {
    "rewrites and appends": "sed -i s/stale/fresh/ features.txt; echo second >> notes.txt",
    "renames and deletes": "gzip -n data/raw.csv; mkdir -p old/er; mv notes.txt old/er; rm features.txt",
    "removes a directory": "tar -cf data.tar --mtime=@0 --owner=0 --group=0 --numeric-owner data; rm -r data",
    "turns a file into a directory": "mv notes.txt n; mkdir notes.txt; mv n notes.txt/first",
    "turns a directory into a file": "cat data/* > all; rm -r data; mv all data",
    "links and modes": "mkdir -p runs/7 empty; ln -s 7 runs/latest; chmod +x prepare.py; umask 077; touch own",
    "ignored results": "mkdir -p runs; python3 prepare.py; cp features.txt runs/res.json; echo done > run.log",
    "odd names": "echo a > 'a b'; echo b > ./-rf; echo c > 'é*?[1]'; echo d > .hidden; : > empty",
    "a large file": "seq 1000000 > numbers; cp numbers again",
    "fails halfway": "echo partial > out.txt; echo oops >&2; exit 3",
    "reads its surroundings": 'echo "$GREETING" $(umask) $(stat -c "%a %Y" Makefile); ls -A; make -s',
}


def tree(top):
    found = {}
    for path in top.rglob("*"):
        mode = path.lstat().st_mode
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(top))] = stat.filemode(mode), content
    return found


@pytest.fixture
def copies(cluster, monkeypatch):
    """The project in place, with a second copy as the cluster's directory."""
    monkeypatch.setenv("GREETING", "hello there")
    for name, text in PROJECT.items():
        (path := cluster.cwd / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    here, cluster.cwd = cluster.cwd / "here", shutil.copytree(cluster.cwd / "here", cluster.cwd / "there")
    return here


@pytest.fixture
def twins(copies, lab):
    """The same, with SSH hosts."""
    return copies


@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_a_command_does_on_another_host_what_it_does_in_place(twins, cluster, code):
    expected = subprocess.run(["sh", "-c", code], cwd=twins, capture_output=True, text=True)
    done = cluster.rota("run", "--hosts", "h1", "--", "sh", "-c", code, status=expected.returncode)
    assert done.stdout == expected.stdout and expected.stderr in done.stderr
    assert tree(cluster.cwd) == tree(twins)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["renames and deletes", "links and modes"])
def test_it_does_so_in_a_snapshot_too(copies, cluster, name):
    subprocess.run(["sh", "-c", PROGRAMS[name]], cwd=copies, check=True)
    cluster.rota("run", "--snapshot", "--", "sh", "-c", PROGRAMS[name])
    assert tree(cluster.cwd) == tree(copies)


def test_a_second_run_takes_the_name_of_an_ignored_result_and_the_first_is_kept(twins, cluster):
    for score in ("first", "second"):
        done = cluster.rota(
            "run", "--hosts", "h1", "--", "sh", "-c", f"mkdir -p runs; echo {score} > runs/res.json"
        )
    beside = f"res.{cluster.client.ls(limit=2)[1].id}.1.json"
    assert {path.name: path.read_text() for path in (cluster.cwd / "runs").iterdir()} == {
        "res.json": "second\n",
        beside: "first\n",
    }
    assert beside in done.stderr


@pytest.mark.parametrize("first_on_hosts", [True, False])
def test_a_chain_with_checkpoints_gives_the_same_files_in_place_and_on_three_hosts(
    twins, cluster, first_on_hosts
):
    def chain(directory, hosts):
        def submit(*command, **options):
            return cluster.client.submit(["python3", *command], cwd=directory, **{"hosts": hosts} | options)

        prepared = submit("prepare.py", hold=True, hosts=hosts if first_on_hosts else None)
        trained = submit(
            "train.py", "{}", array="1-3", time="3s", retries=2, per_host=hosts and 1, after=prepared
        )
        evaluated = submit("evaluate.py", after=trained)
        cluster.client.release(prepared)
        return trained, evaluated

    chains = chain(twins, None), chain(cluster.cwd, "h[1-3]")
    for trained, evaluated in chains:
        until(
            lambda job=evaluated: (view := cluster.client.show(job)).ended_at and not view.undelivered_files,
            180,
        )
        assert cluster.client.show(evaluated).state == "succeeded"
        assert "time_limit" in cluster.causes(trained)
    assert len({attempt.node for attempt in cluster.client.attempts(trained)}) > 1
    assert len((twins / "scores.csv").read_text().split()) == 3
    assert tree(cluster.cwd) == tree(twins)


def test_absolute_paths_into_the_directory_and_its_name_are_as_in_place(twins, cluster):
    code = 'basename "$PWD"; mkdir -p "${1#*=}"; cp "$0" "${1#*=}"'
    done = cluster.rota(
        "run", "--hosts", "h1", "--", "sh", "-c", code, cluster.cwd / "notes.txt", f"--out={cluster.cwd}/new"
    )
    assert (done.stdout, (cluster.cwd / "new/notes.txt").read_text()) == ("there\n", "first\n")


def test_so_is_such_a_path_in_a_variable(twins, cluster):
    code = 'mkdir -p "$GIVEN" "$EXPORTED"; touch "$GIVEN/x" "$EXPORTED/x"'
    options = ["--hosts", "h1", "--env", f"GIVEN={cluster.cwd}/a"]
    cluster.rota("run", *options, "--", "sh", "-c", code, env={"EXPORTED": f"{cluster.cwd}/b"})
    assert (cluster.cwd / "a/x").exists() and (cluster.cwd / "b/x").exists()


def test_what_is_written_above_the_directory_fails_the_task_and_is_not_lost(twins, cluster):
    code = "mkdir -p ../results; echo 42 > ../results/answer"
    assert (
        "it wrote ../results" in cluster.rota("run", "--hosts", "h1", "--", "sh", "-c", code, status=1).stderr
    )
    assert (cluster.cwd / "rota-outside/results/answer").read_text() == "42\n"


def test_no_secret_leaves_a_home_directory(cluster, lab):
    for name in (".ssh/id_ed25519", ".aws/credentials", ".netrc", "work/.env", "work/code.py"):
        (cluster.cwd / name).parent.mkdir(exist_ok=True)
        (cluster.cwd / name).write_text("x")
    done = cluster.rota("run", "--hosts", "h2", "--", "find", "-type", "f", env={"HOME": str(cluster.cwd)})
    assert done.stdout == "./work/code.py\n"
    assert "may hold secrets" in done.stderr


def test_directories_for_results_exist_on_a_host_and_other_ignored_ones_do_not(twins, cluster):
    (cluster.cwd / ".gitignore").write_text("runs/\nempty/\nimages/\n")
    for name in ("runs", "empty", "images"):
        (cluster.cwd / name).mkdir()
    for name in ("runs/old", "images/cat"):
        (cluster.cwd / name).touch()
    cluster.rota("run", "--hosts", "h1", "--", "sh", "-c", "touch runs/new empty/new && test ! -e images")
    assert {"runs/old", "runs/new", "empty/new", "images/cat"} <= tree(cluster.cwd).keys()


@pytest.mark.parametrize("where", [["--hosts", "h1"], ["--snapshot"]])
@pytest.mark.parametrize("clear", ["rm -rf runs", "mv runs old && rm -r old"])
def test_results_that_a_task_has_cleared_away_do_not_mix_with_its_own(twins, cluster, where, clear):
    for top in (twins, cluster.cwd):
        (top / "runs/a/none").mkdir(parents=True)
        (top / "runs/a/res.json").write_text("old")
        (top / "runs/b.json").write_text("old")
    before, code = tree(twins / "runs"), f"{clear}; mkdir runs; echo new > runs/b.json"
    subprocess.run(["sh", "-c", code], cwd=twins, check=True)
    done = cluster.rota("run", *where, "--", "sh", "-c", code)
    cluster.rota("fetch", job := cluster.client.ls(limit=1)[0].id)
    assert tree(cluster.cwd / "runs") == tree(twins / "runs")
    [beside] = cluster.cwd.glob("runs.*")
    assert tree(beside) == before and f"runs/ as runs.before-{job}/" in done.stderr


def test_changing_the_mode_of_such_a_directory_clears_nothing(twins, cluster):
    (cluster.cwd / "runs").mkdir()
    (cluster.cwd / "runs/old").touch()
    cluster.rota("run", "--hosts", "h1", "--", "sh", "-c", "chmod -R 700 runs; cp -a data/. runs/")
    assert sorted(os.listdir(cluster.cwd / "runs")) == ["old", "raw.csv"]


APPENDS = {
    "a header only to a new table": ("t", "if [ ! -f t ]; then echo 0.5,0.9 > t; fi; echo {},0 >> t"),
    "to a new file": ("all.csv", "echo {},x >> all.csv"),
    "the same line": ("out/done", 'mkdir -p out; echo ok | tee -a "$PWD/out/done"'),
    "through a variable": ("new.log", 'out="new.log"\necho {} >> "$out"'),
    "in a script that is run by its path": ("all.txt", "./add {}"),
    "in a script that another runs": ("all.txt", 'bash "$PWD/outer.sh" {}'),
    "to an ignored file": ("run.log", "echo {} >> run.log"),
    "to a file of the project": ("notes.txt", "python3 -c \"print({}, file=open('notes.txt', 'a'))\""),
    "to a long file": ("long", "seq {} 100000 | dd of=long oflag=append conv=notrunc"),
    "a header only to an empty table": (
        "empty.csv",
        "[ -s empty.csv ] || echo n,m >> empty.csv; echo {},0 >> empty.csv",
    ),
}


def lines(path):
    return sorted(path.read_text().splitlines())


@pytest.mark.parametrize("later_on", [None, "h2"])
@pytest.mark.parametrize(("name", "code"), APPENDS.values(), ids=APPENDS)
def test_tasks_append_to_one_file_and_a_later_job_reads_it_all(twins, cluster, name, code, later_on):
    for top in (twins, cluster.cwd):
        (top / "run.log").write_text("of last week\n")
        (top / "long").write_text("line\n" * 100_000)
        (top / "empty.csv").touch()
        (top / "outer.sh").write_text("sh add $1\n")
        (top / "add").write_text("#!/bin/sh\necho $(($1 % 2)) >> all.txt\n")
        (top / "add").chmod(0o755)
    for task in "1234":
        subprocess.run(["sh", "-c", code.replace("{}", task)], cwd=twins, check=True, capture_output=True)
    first = cluster.client.submit(["sh", "-c", code], array="1-4", hosts="h1", cwd=cluster.cwd, hold=True)
    second = cluster.client.submit(["cp", name, "seen"], after=first, hosts=later_on, cwd=cluster.cwd)
    cluster.client.release(first)
    state = cluster.client.wait(second).state
    cluster.rota("fetch", first.id)  # which appends nothing again
    assert lines(cluster.cwd / name) == lines(twins / name)
    if later_on and name == "run.log":  # a host lacks what is ignored, and gets no part of it either
        assert state == "failed" and "No such file" in cluster.client.output(second, "stderr")
    else:
        assert lines(cluster.cwd / "seen") == lines(twins / name)
    assert tree(cluster.cwd).keys() - {"seen"} == tree(twins).keys()


def test_tasks_that_write_over_an_empty_or_shorter_file_are_not_merged(twins, cluster):
    (cluster.cwd / "best").touch()
    code = "python3 -c \"print({}, file=open('best', 'w'))\"; printf 'first\\n{}\\n' > notes.txt"
    cluster.rota("run", "--hosts", "h1", "--array", "1-3", "--", "sh", "-c", code)
    assert [len(lines(cluster.cwd / name)) for name in ("best", "notes.txt")] == [1, 2]


def test_tasks_share_one_output_file(twins, cluster):
    cluster.rota("run", "--hosts", "h1", "--array", "1-3", "--stdout", "all.out", "--", "echo", "{}")
    assert lines(cluster.cwd / "all.out") == ["1", "2", "3"]


def test_each_attempt_appends_once(twins, cluster):
    code = "echo {}.$ROTA_ATTEMPT >> tries; test $ROTA_ATTEMPT = 2"
    cluster.rota("run", "--hosts", "h1", "--array", "1-2", "--retries", "1", "--", "sh", "-c", code)
    assert lines(cluster.cwd / "tries") == ["1.1", "1.2", "2.1", "2.2"]


PYTHON_HEAD = """
import csv, gzip, json, logging, os, shutil, sys, tarfile
from pathlib import Path
task = int(sys.argv[1])
"""
PYTHON_AS_IN_PLACE = {
    "the same line": "print('ok', file=open('all.csv', 'a'))",
    "the same first row of words": "print(f'cat,dog\\nfox,owl{task}', file=open('all.csv', 'a'))",
    "the same first row, with a word above a number": "print(f'none,NA\\n{task},1', file=open('all.csv', 'a'))",
    "a header if it is missing": """
        is_new = not Path("all.csv").is_file()
        with open("all.csv", "a") as file:
            file.write("name,loss\\n" * is_new + f"n{task},1\\n")
    """,
    "a header if it is at the start": """
        with Path("all.csv").open("a+") as file:
            file.write("task,loss\\n" * (file.tell() == 0) + f"{task},1\\n")
    """,
    "a header if it is empty": """
        with open("all.csv", "a") as file:
            file.write("task,loss\\n" * (not os.path.getsize("all.csv")) + f"{task},1\\n")
    """,
    "a header that is written first": """
        if not os.path.exists("all.csv"):
            Path("all.csv").write_text("task,loss\\n")
        print(task, 1, sep=",", file=open("all.csv", "a"))
    """,
    "a header if nothing is read": """
        with open("all.csv", "a+") as file:
            file.seek(0)
            file.write("task loss\\n" * (not file.read(1)) + f"{task} 1\\n")
    """,
    "a header if it is not listed": """
        is_new = "all.csv" not in os.listdir()
        open("all.csv", "a").write("task,loss\\n" * is_new + f"{task},1\\n")
    """,
    "a header after a touch": """
        (path := Path("all.csv")).touch()
        path.open("a").write("task,loss\\n" * (not path.stat().st_size) + f"{task},1\\n")
    """,
    "a byte-order mark": "print('ok', file=open('all.csv', 'a', encoding='utf-8-sig'))",
    "a log": "logging.basicConfig(filename='all.csv'); logging.warning('done')",
    "the same settings": "json.dump({'epochs': 3}, open('all.csv', 'w'))",
    "the same settings, by a rename": "Path('new').write_text('3\\n'); os.replace('new', 'all.csv')",
    "the same copy": "shutil.copy('notes.txt', 'all.csv')",
    "a download if it is missing": """
        if not os.path.exists("data.txt"):
            Path("data.txt").write_text("1,2\\n" * 10_000)
        shutil.copy("data.txt", "all.csv")
    """,
}


@pytest.mark.parametrize("code", PYTHON_AS_IN_PLACE.values(), ids=PYTHON_AS_IN_PLACE)
def test_python_tasks_share_a_new_file_as_in_place(twins, cluster, code):
    for top in (twins, cluster.cwd):
        (top / "task.py").write_text(PYTHON_HEAD + textwrap.dedent(code))
    for task in "123":
        subprocess.run(["python3", "task.py", task], cwd=twins, check=True)
    options = {"hosts": "h1", "cwd": cluster.cwd}
    first = cluster.client.submit(["python3", "task.py", "{}"], array="1-3", **options)
    second = cluster.client.submit(["cp", "all.csv", "seen"], after=first, **options)
    assert cluster.client.wait(second, timeout=60).state == "succeeded"
    assert lines(cluster.cwd / "all.csv") == lines(cluster.cwd / "seen") == lines(twins / "all.csv")
    assert tree(cluster.cwd).keys() - {"seen"} == tree(twins).keys()


@pytest.mark.parametrize("python_path", [None, "data"])
def test_python_finds_no_trace_of_being_watched(copies, cluster, monkeypatch, python_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if python_path:
        monkeypatch.setenv("PYTHONPATH", python_path)
    code = """
import os, pickle, shutil, sys
print(os.environ.get("PYTHONPATH"), len(sys.path), getattr(sys, "customized", None), os.listdir("/proc/self/fd"))
print(pickle.loads(pickle.dumps(os.stat)) is os.stat, shutil.rmtree.avoids_symlink_attacks, os.stat(path=".").st_nlink)
"""
    for top in (copies, cluster.cwd):
        (top / "data/sitecustomize.py").write_text("import sys; sys.customized = True")
    command = [sys.executable, "-c", code]
    expected = subprocess.run(command, cwd=copies, capture_output=True, text=True, check=True).stdout
    ran = cluster.rota("run", "--snapshot", "--", *command)
    assert ran.stdout == expected
    assert "sitecustomize" not in ran.stderr


COUNT = "n = int(open('{0}').read()) if os.path.exists('{0}') else 0; open('{0}', 'w').write(str(n + 1))"


def checked(text):
    return [
        "python3",
        "-c",
        f"import os; is_new = not os.path.exists('t.csv'); print({text}, file=open('t.csv', 'a'))",
    ]


MAY_ADD_UP = {
    "other lines": ("all.csv", ["awk", 'BEGIN { print {} >> ("all" ".csv") }']),
    "the same line": ("done", ["awk", 'BEGIN { print "ok" >> ("do" "ne") }']),
    "many of the same": ("rows", ["sh", "-c", "seq 9999 | dd of=rows oflag=append conv=notrunc"]),
    "a count in the shell": ("count", ["sh", "-c", "echo $(($(cat count) + 1)) > count"]),
    "a count in Python": ("count", ["python3", "-c", "import os; " + COUNT.format("count")]),
    "a new count": ("new", ["python3", "-c", "import os; " + COUNT.format("new")]),
    "a first row of words, after a check": ("t.csv", checked("'cat,dog\\nfox,owl{}'")),
    "a first row with a missing number, after a check": ("t.csv", checked("'cat,NA\\nfox,{}'")),
    "a header of numbers": ("t.csv", checked("'0,1\\n' * is_new + '{},5'")),
    "other headers": ("t.csv", checked("'a,top{}\\n' * is_new + '{},5'")),
    "a header below a title": ("t.csv", checked("'# run {}\\na,b\\n' * is_new + '{},5'")),
    "a line that is added if missing": (
        "notes.txt",
        ["python3", "-c", "'x' in open('notes.txt').read() or print('x', file=open('notes.txt', 'a'))"],
    ),
}


@pytest.mark.parametrize(("name", "command"), MAY_ADD_UP.values(), ids=MAY_ADD_UP)
def test_a_job_is_held_if_what_tasks_before_it_wrote_may_have_added_up(twins, cluster, name, command):
    (cluster.cwd / "count").write_text("0\n")
    first = cluster.client.submit(command, array="1-2", hosts="h1", cwd=cluster.cwd)
    second = cluster.client.submit(["true"], after=first, cwd=cluster.cwd)
    until(lambda: "without seeing another version" in cluster.rota("why", second.id).stdout)
    shown = " ".join(cluster.rota("show", second.id).stdout.split())
    assert name in shown.partition(f"job {first.id}, which it runs after:")[2]
    cluster.client.release(second)
    assert cluster.client.wait(second).state == "succeeded"


@pytest.mark.parametrize(
    "code", ["echo 3 > epochs", "tar -xf old.tar", "head -c 9999 /dev/zero | dd of=model"]
)
def test_a_job_goes_on_if_tasks_before_it_wrote_the_same_from_nothing(twins, cluster, code):
    subprocess.run("tar -cf old.tar --mtime=@0 data; rm -r data", shell=True, cwd=cluster.cwd, check=True)
    first = cluster.client.submit(["sh", "-c", code], array="1-2", hosts="h1", cwd=cluster.cwd)
    second = cluster.client.submit(["true"], after=first, cwd=cluster.cwd)
    assert cluster.client.wait(second, timeout=60).state == "succeeded"


def test_a_job_is_held_if_a_task_before_it_missed_an_ignored_file_that_it_would_have_read(twins, cluster):
    (cluster.cwd / "count.log").write_text("7")
    command = ["python3", "-c", "import os; " + COUNT.format("count.log")]
    first = cluster.client.submit(command, hosts="h1", cwd=cluster.cwd)
    second = cluster.client.submit(["cat", "count.log"], after=first, cwd=cluster.cwd)
    until(lambda: "without seeing another version" in cluster.rota("why", second.id).stdout)
    cluster.client.cancel(second)


BESIDE_ITSELF = {
    "task.py": """#!/usr/bin/env python3
import pathlib
here = pathlib.Path(__file__).parent
print((here / "input").read_text(), file=open(here / "output", "a"))
""",
    "task.sh": '#!/bin/sh\ncd "$(dirname "$0")"\necho $(cat input) >> output\n',
}


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("where", [[], ["--hosts", "h1"]], ids=["in place", "on a host"])
@pytest.mark.parametrize("name", BESIDE_ITSELF)
def test_a_submitted_script_finds_the_files_beside_it(twins, cluster, name, where, is_edited):
    (code := cluster.cwd / "code").mkdir()
    (code / "input").write_text("read")
    (code / name).write_text(BESIDE_ITSELF[name])
    job = cluster.rota("submit", "--hold", "--array", "1-2", *where, f"code/{name}").stdout.strip()
    if is_edited:
        (code / name).write_text("exit(1)")
    cluster.rota("release", job)
    cluster.rota("wait", job)
    assert sorted(os.listdir(code)) == ["input", "output", name]
    assert lines(code / "output") == ["read", "read"]


@pytest.mark.parametrize("where", [[], ["--hosts", "h1"]], ids=["in place", "on a host"])
def test_what_is_written_beside_the_copy_of_a_script_fails_the_task_and_is_not_lost(twins, cluster, where):
    (cluster.cwd / "task.sh").write_text('me=$0\necho kept > "${me%/*}/result"\n')
    job = cluster.rota("submit", *where, "task.sh").stdout.strip()
    assert "it wrote result beside rota's copy" in cluster.rota("wait", job, status=1).stderr
    assert [path.read_text() for path in cluster.cwd.glob("rota-outside/*/result")] == ["kept\n"]


@pytest.mark.quick
def test_a_python_script_runs_in_the_activated_environment(cluster, monkeypatch):
    venv.create(environment := cluster.cwd / "own", symlinks=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(environment))
    (cluster.cwd / "task.py").write_text("import sys; print(sys.prefix)")
    job = cluster.client.wait(int(cluster.rota("submit", "task.py").stdout))
    assert cluster.client.output(job) == f"{environment}\n"


def test_a_job_is_held_if_tasks_before_it_changed_one_file_unaware_and_not_if_in_turn(twins, cluster):
    def submit(code, **options):
        return cluster.client.submit(["sh", "-c", code], hosts="h1", cwd=cluster.cwd, **options)

    first = submit("echo 1 > notes.txt", hold=True)
    second = submit("echo 22 > notes.txt", after=first)
    sweep = submit("test $(cat notes.txt) -gt 30{} || echo 30{} > notes.txt", array="1-2", after=second)
    last = submit("cat notes.txt", after=sweep)
    cluster.client.release(first)
    assert cluster.client.wait(sweep).state == "succeeded"
    said = f"job {last.id} is held until `rota release`, because a task of job {sweep.id} wrote a file"
    until(lambda: said in cluster.rota("wait", "--timeout", "1s", last.id, status=1).stderr)
    cluster.client.cancel(last)


def test_tasks_that_write_the_same_unaware_of_each_other_are_told_and_a_second_run_is_not(twins, cluster):
    def run(*options):
        code = "echo $(($(cat count) + 1)) > count; echo same > run.log; touch done"
        return cluster.rota("run", "--hosts", "h1", *options, "--", "sh", "-c", code).stderr

    (cluster.cwd / "count").write_text("0\n")
    assert "several tasks wrote the same count, each" in run("--array", "1-3")
    assert "several tasks" not in run()


def test_a_job_for_hosts_after_one_that_has_failed_is_cancelled_like_any_other(twins, cluster):
    failed = cluster.client.wait(cluster.client.submit(["false"]))
    job = cluster.client.submit(["true"], after=failed, hosts="h1", cwd=cluster.cwd)
    assert cluster.client.show(job).state == "cancelled"


def test_calls_on_a_host_follow_absolute_paths_into_the_directory(twins, cluster):
    script = """
        import argparse, logging, os, sys, rota
        from concurrent.futures import ProcessPoolExecutor
        from pathlib import Path
        ROOT, HERE = Path(__file__).resolve().parent, os.path.dirname(os.path.abspath(__file__))
        logging.basicConfig(filename="run.log")

        def work(table, options, padding):
            texts = [open(path).read() for path in (table, HERE + "/notes.txt", Path(__file__).parent / "notes.txt")]
            os.makedirs(options.out, exist_ok=True)
            Path(options.out, "n").write_text(str([*map(len, texts), len(list(ROOT.glob("data/*")))]))
            return {table: (Path("new/n").resolve(), f"see {options.out}", options.other, len(padding))}

        def size(path):
            return os.path.getsize(path)

        if __name__ == "__main__":
            with rota.Executor(hosts="h1") if sys.argv[1:] else ProcessPoolExecutor(1) as pool:
                options = argparse.Namespace(out=f"{HERE}/new", other=[f"{HERE}-2/x", f"login:{HERE}/x"])
                print(pool.submit(work, ROOT / "data/raw.csv", options, [HERE, bytes(1 << 20)]).result())
                print(pool.submit(size, f"{HERE}/notes.txt").result(), pool.submit(os.getcwd).result())
    """
    for top in (twins, cluster.cwd):
        (top / "main.py").write_text(textwrap.dedent(script))
    expected = subprocess.check_output([sys.executable, "main.py"], cwd=twins, text=True)
    done = cluster.rota("main.py", "rota", program=[sys.executable])
    assert done.stdout == expected.replace(str(twins), str(cluster.cwd)), done.stderr
    assert (cluster.cwd / "new/n").read_text() == (twins / "new/n").read_text()
    assert "log to `rota logs`, and not to run.log" in done.stderr

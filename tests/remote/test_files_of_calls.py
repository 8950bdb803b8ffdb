"""Keeping workers' copies in step: what stays here, the limits, and failures. The rest is in `comparisons`."""

import contextlib
import os
import sqlite3
import sys
import time
from pathlib import Path

import pytest

import rota
from rota.client.files import directory_changes
from rota.host.files import archives


def test_secrets_and_what_a_rotaignore_names_do_not_follow_the_calls(cluster, lab):
    (cluster.cwd / ".rotaignore").write_text("big/\n")
    with cluster.executor(hosts="h1") as executor:
        (cluster.cwd / "big").mkdir()
        for name in ("big/file", ".env", "id_rsa", "plain"):
            (cluster.cwd / name).write_text("x")
        assert {"big", ".env", "id_rsa", "plain"}.intersection(executor.submit(os.listdir).result()) == {
            "plain"
        }


def test_secrets_and_what_a_rotaignore_names_come_back_from_a_call(cluster, lab):
    (cluster.cwd / ".rotaignore").write_text("*.big\n")
    with cluster.executor(hosts="h1") as executor:
        for name in ("out.big", "credentials.json"):
            executor.submit(Path(name).write_text, name).result()
            assert (cluster.cwd / name).read_text() == name


def test_what_was_sent_from_elsewhere_stays_in_the_copy(cluster):
    (work := cluster.cwd / "work").mkdir()
    for name in ("outside", "linked"):
        (cluster.cwd / name).write_text(name)
    (work / "link").symlink_to(cluster.cwd / "linked")
    with cluster.executor(snapshot=True, cwd=work, send=["../outside", "link"]) as executor:
        assert list(executor.map(Path.read_text, [Path("outside"), Path("link")])) == ["outside", "linked"]


def test_a_frozen_executor_keeps_its_code_and_gets_new_data(cluster, capfd):
    paths = [Path("run.sh"), Path("input.txt"), Path("new.sh")]
    for path in paths[:2]:
        (cluster.cwd / path).write_text("old")
    with cluster.executor(snapshot=True) as executor:
        for path in paths:
            (cluster.cwd / path).write_text("new")
        assert list(executor.map(Path.read_text, paths)) == ["old", "new", "new"]
    assert "run.sh has changed" in capfd.readouterr().err


def test_a_file_past_the_limit_fails_to_open_and_is_not_stale_or_absent(cluster, lab, monkeypatch, capfd):
    monkeypatch.setattr(archives, "MAX_FOLLOWING_BYTES", 1 << 20)
    with cluster.executor(hosts="h1") as executor:
        (cluster.cwd / "model").write_bytes(bytes(1 << 19))
        assert executor.submit(os.path.getsize, "model").result() == 1 << 19
        (cluster.cwd / "model").write_bytes(bytes(1 << 21))
        assert "model" in executor.submit(os.listdir).result()
        assert isinstance(executor.submit(os.path.getsize, "model").exception(), FileNotFoundError)
    assert "cannot open model" in capfd.readouterr().err


def test_too_many_new_files_are_refused_by_name(cluster, monkeypatch):
    monkeypatch.setattr(directory_changes, "MAX_CHANGED_FILES", 3)
    executor = cluster.executor(snapshot=True)
    (cluster.cwd / "frames").mkdir()
    for name in "abcd":
        (cluster.cwd / "frames" / name).touch()
    with pytest.raises(rota.RotaError, match="the most are in frames"):
        executor.submit(int).result()


def test_what_calls_write_among_a_large_ignored_set_follows_too(cluster, lab, monkeypatch):
    monkeypatch.setattr(directory_changes, "_MOST_LEFT_OUT", 0)
    (cluster.cwd / ".gitignore").write_text("runs/\n")
    (cluster.cwd / "runs").mkdir()
    (cluster.cwd / "runs/old").touch()
    with cluster.executor(hosts="h1") as executor:
        executor.submit(Path("runs/new").write_text, "by a call").result()
        executor.submit(int).result()
        (cluster.cwd / "runs/new").write_text("by the program")
        assert executor.submit(Path("runs/new").read_text).result() == "by the program"


@pytest.mark.slow
def test_a_lone_worker_never_loses_its_own_changes_to_older_news(cluster):
    def count():
        Path("counter").write_text(str(number := int(Path("counter").read_text()) + 1))
        if number == 1:
            sys.log = open("log", "w")  # noqa: SIM115 - it stays open from call to call
        print(number, file=sys.log, flush=True)
        return number

    (cluster.cwd / "counter").write_text("0")
    with cluster.executor(snapshot=True, max_running=1) as executor:
        assert list(executor.map(lambda _: count(), range(300), buffersize=3)) == list(range(1, 301))
    assert sorted(os.listdir(cluster.cwd)) == ["counter", "log"]
    assert (cluster.cwd / "log").read_text().split() == [str(number) for number in range(1, 301)]


def test_a_retried_call_finds_its_checkpoint(cluster, lab):
    def train():
        epoch = int(Path("epoch").read_text()) if os.path.exists("epoch") else 0
        Path("epoch").write_text(str(epoch + 1))
        return epoch if epoch == 2 else os._exit(1)

    with cluster.executor(hosts="h[1-2]", retries=2) as executor:
        assert executor.submit(train).result() == 2
    assert [path.read_text() for path in cluster.cwd.iterdir()] == ["3"]


@pytest.mark.slow
def test_files_go_both_ways_across_restarts_and_an_attach(fresh):
    def add(number):
        with open("sums", "a") as file:
            print(number + int(Path("base").read_text()), file=file)

    (work := fresh.cwd / "work").mkdir()
    fresh.serve()
    executor = fresh.executor(snapshot=True, cwd=work)
    for number, daemon in enumerate(["server", "agent", None]):
        (work / "base").write_text(f"{number}00")
        list(executor.map(add, range(3)))
        if daemon:
            fresh.kill(daemon)
            getattr(fresh, f"start_{daemon}")()
    (work / "stop").touch()
    executor.submit(int).result()
    executor.shutdown()
    (work / "stop").unlink()
    (work / "base").write_text("300")
    with rota.Executor.attach(executor.job, home=fresh.home) as attached:
        list(attached.map(add, range(3)))
        assert not attached.submit(os.path.exists, "stop").result()
    assert sorted(map(int, (work / "sums").read_text().split())) == [
        a + b for a in range(0, 400, 100) for b in range(3)
    ]


def insert(number, gate=None):
    with contextlib.closing(sqlite3.connect("results.db")) as database, database:
        database.execute("insert into results values (?)", [number])
    if gate:  # until the other call has inserted too
        Path(gate, str(number)).touch()
        while len(os.listdir(gate)) < 2:
            time.sleep(0.01)


def test_calls_that_change_one_database_at_once_are_refused_and_both_versions_kept(cluster):
    for name in ("work", "gate"):
        (cluster.cwd / name).mkdir()
    with contextlib.closing(sqlite3.connect(cluster.cwd / "work/results.db")) as database:
        database.execute("create table results (number)")
    with cluster.executor(snapshot=True, cwd=cluster.cwd / "work") as executor:
        futures = [executor.submit(insert, number, cluster.cwd / "gate") for number in (1, 2)]
        assert "changed results.db without seeing the version" in str([f.exception() for f in futures])
    assert len(os.listdir(cluster.cwd / "work")) == 2


def add_a_score(number):
    Path("scores").write_text(Path("scores").read_text() + f"{number} ")


def count_one(number):
    Path("new").write_text(str(int(Path("count").read_text()) + 1))
    os.replace("new", "count")


def begin_a_table(number):
    with open("all.csv", "a" if os.path.exists("all.csv") else "w") as file:
        print(number, file=file)


def add_words(number):
    is_new = not os.path.exists("all.csv")
    with open("all.csv", "a") as file:
        file.write("name,kind\n" * is_new + "tom,cat\n")


def begin_a_directory(number):
    if not os.path.exists("out"):
        os.mkdir("out")
        Path("out/all.csv").write_text("n,m\n")
    with open("out/all.csv", "a") as file:
        print(number, 0, sep=",", file=file)


CHANGES = {
    add_a_score: "scores",
    count_one: "count",
    begin_a_table: "all.csv",
    add_words: "all.csv",
    begin_a_directory: "out/all.csv",
}


@pytest.mark.parametrize(("change", "name"), CHANGES.items())
@pytest.mark.slow
def test_calls_that_each_build_on_one_version_of_a_file_are_refused(cluster, change, name):
    def at_once(number, gate):
        change(number)
        Path(gate, str(number)).touch()
        while len(os.listdir(gate)) < 2:
            time.sleep(0.01)

    for directory in ("work", "gate"):
        (cluster.cwd / directory).mkdir()
    for start in ("scores", "count"):
        (cluster.cwd / "work" / start).write_text("0")
    with cluster.executor(snapshot=True, cwd=cluster.cwd / "work") as executor:
        futures = [executor.submit(at_once, number, cluster.cwd / "gate") for number in (1, 2)]
        assert f"changed {name} without seeing the version" in str([f.exception() for f in futures])


def test_an_ignored_database_keeps_its_name_when_a_call_takes_it_for_new(cluster, lab):
    (cluster.cwd / ".gitignore").write_text("*.db\n")
    with contextlib.closing(sqlite3.connect(cluster.cwd / "results.db", isolation_level=None)) as database:
        database.execute("create table results (number)")
        with cluster.executor(hosts="h1") as executor:
            error = executor.submit(lambda: sqlite3.connect("results.db").close()).exception()
            assert "name one that is ignored in `send`" in str(error)
        database.execute("insert into results values (1)")
    with contextlib.closing(sqlite3.connect(cluster.cwd / "results.db")) as database:
        assert database.execute("select * from results").fetchall() == [(1,)]


def test_a_database_that_is_open_in_wal_mode_is_left_alone(cluster):
    with contextlib.closing(sqlite3.connect(cluster.cwd / "results.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table results (number)")
        with cluster.executor(snapshot=True) as executor:
            assert "in WAL mode" in str(executor.submit(insert, 1).exception())
        database.execute("insert into results values (2)")
    with contextlib.closing(sqlite3.connect(cluster.cwd / "results.db")) as database:
        assert database.execute("select * from results").fetchall() == [(2,)]


def test_a_database_that_a_worker_holds_in_wal_mode_is_left_alone(cluster):
    def hold():
        sys.held = sqlite3.connect("results.db", isolation_level=None)
        sys.held.executescript("pragma journal_mode=wal; create table results (number)")

    with cluster.executor(snapshot=True, max_running=1) as executor:
        executor.submit(hold).result()
        assert not (cluster.cwd / "results.db-shm").exists()
        with contextlib.closing(sqlite3.connect(cluster.cwd / "results.db")) as database, database:
            database.execute("insert into results values (1)")
        assert "open in this worker in WAL mode" in str(executor.submit(int).exception())


def test_calls_that_write_over_one_file_at_once_are_not_merged_and_the_program_hears_at_once(cluster, capfd):
    def write(text, gate):
        Path("table.csv").write_text(text)
        Path(gate, text[-2]).touch()
        while len(os.listdir(gate)) < 2:
            time.sleep(0.01)

    for name in ("work", "gate"):
        (cluster.cwd / name).mkdir()
    (table := cluster.cwd / "work/table.csv").write_text("a\n")
    with cluster.executor(snapshot=True, cwd=cluster.cwd / "work") as executor:
        list(executor.map(write, texts := ["a\nb\n", "a\nc\n"], [cluster.cwd / "gate"] * 2))
        assert table.read_text() in texts and "table.csv as table." in capfd.readouterr().err

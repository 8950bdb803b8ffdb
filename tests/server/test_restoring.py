"""A cluster that goes back in time."""

import contextlib
import shutil

import pytest

from engines import postgres
from support.clusters import Cluster, alive, gate, lines, pids, until


def finished(cluster, code="true"):
    return cluster.client.wait(cluster.shell(code), timeout=60).id


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["a backup in its place", "a backup over it", "its files in its place", "its files over it"]
)
def test_ids_go_on_above_those_that_a_restored_home_never_saw(fresh, how):
    saved = fresh.cwd / "saved"
    finished(fresh)
    if how.startswith("its files"):
        fresh.client.down()
        shutil.copytree(fresh.home, saved)
    else:
        fresh.rota("db", "backup", saved)
    given = [finished(fresh), finished(fresh)]
    for _ in range(2):  # the same backup, twice
        fresh.client.down()
        if how.endswith("in its place"):
            shutil.rmtree(fresh.home)
        shutil.copytree(saved, fresh.home, dirs_exist_ok=True)
        assert [job.id for job in fresh.client.ls()] == [1]
        fresh.client.down()  # what it skips must last, though no job has it yet
        given.append(finished(fresh))
        assert given[-1] > given[-2]
    fresh.client.down()
    assert finished(fresh) == given[-1] + 1
    assert sum(row["jobs"] for row in fresh.json("usage")) == 3


def test_ids_skip_nothing_if_only_the_database_goes_back(fresh):
    finished(fresh)
    fresh.rota("db", "backup", "saved")
    finished(fresh)
    fresh.client.down()
    shutil.copy(fresh.cwd / "saved/rota.db", fresh.home)
    assert finished(fresh) == 3


@pytest.mark.xdist_group("postgres")
def test_a_backup_restored_into_postgresql_from_an_empty_home(need, fresh):
    need(postgres)
    finished(fresh)
    fresh.rota("db", "backup", "saved")
    later = finished(fresh)
    with postgres.Lab() as lab, contextlib.closing(Cluster(fresh.cwd / "empty", fresh.cwd)) as restored:
        restored.configure(database=(url := lab.new_database()))
        restored.rota("db", "copy", url, "--from", "saved/rota.db")
        assert finished(restored) > later
        assert sum(row["jobs"] for row in restored.json("usage")) == 2


def is_logged_as_ended(cluster, job):
    return any(
        f"job={job} slot=" in line and "is ended" in line for line in lines(cluster.home / "server.log")
    )


def test_a_task_of_a_job_that_it_does_not_know_is_ended_and_logged(fresh):
    finished(fresh)
    fresh.rota("db", "backup", "saved")
    later = fresh.shell("echo $$ > pid; sleep 600")
    [task] = pids(fresh.cwd / "pid")
    fresh.client.down()
    shutil.copytree(fresh.cwd / "saved", fresh.home, dirs_exist_ok=True)
    fresh.client.nodes()
    until(lambda: not alive(task))
    assert is_logged_as_ended(fresh, later)


@pytest.mark.parametrize("restored", ["the home", "only the database"])
def test_a_sweep_that_has_gone_on_since_the_backup_still_finishes(fresh, restored):
    code = f"echo $$ >> pids; {gate('gate$ROTA_TASK')}; echo $ROTA_TASK"
    sweep = fresh.shell(code, array="1-3", max_running=1)
    pids(fresh.cwd / "pids")
    fresh.rota("db", "backup", "saved")
    (fresh.cwd / "gate1").touch()
    (fresh.cwd / "gate2").touch()
    unknown = pids(fresh.cwd / "pids", 3)[-1]  # in a batch that the backup has not given out
    fresh.client.down()
    if restored == "the home":
        shutil.copytree(fresh.cwd / "saved", fresh.home, dirs_exist_ok=True)
    else:
        shutil.copy(fresh.cwd / "saved/rota.db", fresh.home)
    fresh.client.nodes()
    until(lambda: not alive(unknown))
    assert is_logged_as_ended(fresh, sweep)
    (fresh.cwd / "gate3").touch()
    assert fresh.client.wait(sweep, timeout=60).state == "succeeded"
    assert fresh.client.output(sweep) == "1\n2\n3\n"

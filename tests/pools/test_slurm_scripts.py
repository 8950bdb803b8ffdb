"""An ordinary user's scripts with --on slurm, at a site that has accounts and time limits."""

import importlib
import math

import pytest

from rota.pools.batch import slurm

from support.clusters import lines, until

ACCOUNTING = (
    "add qos brief set MaxWall=5",
    "add qos beyond set MaxWall=600 Flags=PartitionTimeLimit",
    "add qos few set MaxSubmitJobsPerUser=2",
    "modify user tester set qos+=brief,beyond,few",
    "modify account lab42 set MaxWall=30",
)
PARTITIONS = (
    "PartitionName=hour Nodes=ALL MaxTime=60",
    "PartitionName=debug Nodes=ALL MaxTime=2",
    "PartitionName=capped Nodes=ALL QOS=brief",
    "PartitionName=hasty Nodes=ALL DefaultTime=1",
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"scripts-{name}"))
        for name in ("slurm", "newer_slurm")
    ],
)
def lab(need, request):
    need(module := importlib.import_module(f"engines.{request.param}"))
    with module.Site(*ACCOUNTING, lines=PARTITIONS) as lab:
        yield lab


def script(login, directives, body="true"):
    (login.cwd / "job.sh").write_text(f"#!/bin/sh\n#SBATCH {directives}\n{body}\n")
    return "job.sh"


def last_job(lab, *fields):
    """The accounting hears of a job some seconds after the controller."""
    newest = lab.box.shell("squeue --all --states=all --noheader --format=%i").split()
    wanted = str(max(map(int, newest)))
    return until(lambda: [row[1:] for row in lab.sacct("JobID", *fields) if row[0] == wanted and all(row)])[0]


@pytest.mark.parametrize(
    ("settings", "minutes"),
    [
        ({"partition": None}, math.inf),
        ({"partition": "hour"}, 60),
        ({"partition": None, "options": ["-p", "short"]}, 10),
        ({"partition": "debug,hour"}, 60),
        ({"partition": "hour", "account": "lab42"}, 30),
        ({"partition": "hour", "qos": "brief"}, 5),
        ({"partition": "hour", "qos": "beyond"}, 600),
        ({"partition": "capped", "account": "lab42"}, 5),
    ],
)
def test_the_longest_life_is_learnt(lab, settings, minutes):
    with lab.driving(slurm) as pool:
        assert pool(**settings).call("learn_longest_life_s") == minutes * 60


def test_the_partitions_limit_is_learnt_where_sacctmgr_is_barred(lab):
    (barred := lab.directory / "sacctmgr").symlink_to("/bin/false")
    with lab.driving(slurm) as pool:
        path = {"PATH": f"{barred.parent}:/usr/bin"}
        assert pool(partition="hour", qos="brief", env=path).call("learn_longest_life_s") == 3_600


@pytest.mark.parametrize("minutes", [50, 60])
def test_a_time_near_the_partitions_limit_runs(login, lab, minutes):
    said = login.rota(
        "run", "--on", "slurm", script(login, f"-p hour -t {minutes}", "echo $SLURM_JOB_PARTITION")
    )
    assert said.stdout == "hour\n"
    assert last_job(lab, "Account", "Partition", "Timelimit") == ("physics", "hour", "01:00:00")


def test_a_job_with_no_time_starts_in_a_partition_that_allows_less_than_its_account(login, lab):
    login.rota("run", "--on", "slurm", script(login, "-A lab42 -p debug"))
    assert last_job(lab, "Timelimit") == ("00:02:00",)


def test_a_time_beyond_the_limit_is_refused_at_once(login):
    said = login.rota("submit", "--on", "slurm", script(login, "-p hour -t 61"), status=1).stderr
    assert "has 1h" in said and "another partition" in said
    assert "has 1h" in login.rota("submit", "--dry-run", "--on", "slurm", "job.sh", status=1).stderr


def test_what_slurm_does_not_know_is_refused_at_once(login):
    for directive, words in {
        "-p lnog": "invalid partition",
        "-A nobody": "invalid account",
        "-q none": "invalid qos",
        "-C avx3": "invalid feature",
        "--gres=lscratch:10": "invalid generic resource",
        "-L matlab": "invalid license",
        "--reservation=none": "reservation is invalid",
    }.items():
        assert (
            words in login.rota("submit", "--on", "slurm", script(login, directive), status=1).stderr.lower()
        )
    assert not login.json("pools")


def test_a_script_changes_what_a_pool_of_the_cluster_asks_for(login, lab):
    login.put_pool("hpc", lab.settings | {"account": "physics", "setup": ["export MODE=fast"]})
    said = login.rota("run", "--on", "hpc", script(login, "-A lab42 -q brief -p hour", "echo $MODE"))
    assert said.stdout == "fast\n"
    assert last_job(lab, "Account", "QOS", "Partition") == ("lab42", "brief", "hour")


def test_the_shells_account_pays_for_a_plain_command(login, lab):
    login.rota("run", "--on", "slurm", "--", "true", env={"SBATCH_ACCOUNT": "lab42"})
    assert last_job(lab, "Account") == ("lab42",)


def test_going_down_gives_an_idle_machine_back(login, lab):
    login.rota("run", "--on", "slurm", "--", "true")
    said = login.json("down")
    assert (said["machines_ended"], said["machines_left"]) == (1, 0)


def test_a_task_that_outlasts_the_default_time_fails_once(login):
    job = login.submit("echo >> ran; exec sleep 600", "--on", "slurm:partition=hasty")
    until(lambda: login.json("show", job)["state"] == "failed", 100)
    said = login.rota("wait", job, status=1).stderr
    assert "time limit" in said and "--time" in said
    assert (login.cwd / "ran").read_text() == "\n"


def test_a_sweep_goes_through_more_machines_than_the_site_allows_at_once(login, lab):
    directives = "-A lab42 -p debug -q few -t 2 --array=1-400 -o /dev/null"
    body = "sleep 0.2; echo $SLURM_ARRAY_TASK_ID $ROTA_NODE >> done"
    job = login.rota("submit", "--on", "slurm", script(login, directives, body)).stdout.strip()
    until(lambda: (login.cwd / "done").exists() and len(lines(login.cwd / "done")) >= 400, 200)
    login.rota("wait", job)
    tasks, nodes = zip(*(line.split() for line in lines(login.cwd / "done")), strict=True)
    assert sorted(map(int, tasks)) == list(range(1, 401)) and len(set(nodes)) > 2
    charged = {row[1:] for row in lab.sacct("QOS", "Account", "Partition", "Timelimit") if row[0] == "few"}
    assert charged == {("lab42", "debug", "00:02:00")}
    assert "could not launch" not in (login.home / "server.log").read_text()

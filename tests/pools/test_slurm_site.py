"""An ordinary user on a real Slurm that keeps accounts and enforces limits, in both versions."""

import contextlib
import itertools
import re

import pytest

from rota.errors import RefusedError
from rota.host import time_scale
from rota.model.cluster.pools import Phase
from rota.pools.batch import slurm
from rota.pools.contract import PoolFullError

from engines import newer_slurm
from engines import slurm as older_slurm
from engines.login_node import LoginCluster
from support.clusters import gate, lines, until

pytestmark = pytest.mark.xdist_group("slurm-site")

QOS_LIMITS = {
    "per_user": "MaxSubmitJobsPerUser=1",
    "per_account": "MaxSubmitJobsPerAccount=1",
    "in_all": "GrpSubmitJobs=1",
    "brief": "MaxWall=1 Flags=DenyOnLimit",
    "two": "MaxSubmitJobsPerUser=2",
}
COMMANDS = [
    *(f"add qos {name} {limit}" for name, limit in QOS_LIMITS.items()),
    "add account one_each MaxSubmitJobs=1",
    "add account one_in_all GrpSubmitJobs=1",
    "add user tester account=one_each,one_in_all",
    f"modify user tester set qos+={','.join(QOS_LIMITS)}",
]
PARTITIONS = [
    "PartitionName=by_qos Nodes=ALL AllowQos=brief",
    "PartitionName=by_account Nodes=ALL AllowAccounts=lab42",
    "PartitionName=roomy Nodes=ALL MaxTime=2 OverSubscribe=FORCE:4",
]


@pytest.fixture(scope="module", params=[older_slurm, newer_slurm], ids=["22.05", "24.11"])
def version(need, request):
    need(request.param)
    return request.param


@pytest.fixture(scope="module")
def site(version):
    with version.Site(*COMMANDS, lines=PARTITIONS) as site:
        yield site


@pytest.fixture
def pool(site):
    with site.driving(slurm) as pool:
        yield pool


@pytest.fixture
def login(site):
    with contextlib.closing(LoginCluster(site)) as login:
        yield login
    until(lambda: not site.queue())


@pytest.mark.parametrize(
    "option", ["--qos=per_user", "--qos=per_account", "--qos=in_all", "-Aone_each", "-Aone_in_all"]
)
def test_a_limit_on_submitted_jobs_means_full(pool, option):
    pool(options=[option]).launch()
    second = pool(options=[option])
    with pytest.raises(PoolFullError, match="SubmitJob"):
        second.launch()
    assert not list(second.directory.iterdir())


def test_a_controller_that_can_hold_no_more_jobs_is_full_too(version):
    with version.Lab(lines=["MaxJobCount=2"]) as lab, lab.driving(slurm) as pool:
        pool().launch()
        with pytest.raises(PoolFullError, match="unable to accept job"):
            pool().launch()


def test_a_time_that_is_too_long_is_refused_for_good(pool):
    with pytest.raises(RefusedError, match=r"MaxWallDurationPerJobLimit.*job submit limit") as refusal:
        pool(options=["--qos=brief"], lifetime_s=600).launch()
    assert not isinstance(refusal.value, PoolFullError)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"partition": "by_qos"}, "qos"),
        ({"partition": "by_account"}, "account|config"),
        ({"cpus": 64}, "config"),
    ],
)
def test_a_partition_that_is_not_for_this_job_is_not_waited_for(pool, settings, words):
    try:
        said = pool(**settings).launch().seen(Phase.ENDED).message
    except RefusedError as refusal:  # newer versions check some of this at once
        said = str(refusal)
    assert re.search(words, said, re.IGNORECASE)


def test_a_job_that_another_cluster_of_a_federation_runs_is_seen_to_run_and_to_end(version):
    with version.Site() as site, site.driving(slurm) as pool:
        site.federate()
        site.box.shell("scontrol update PartitionName=main State=DOWN")
        machine = pool("echo $SLURM_CLUSTER_NAME; exec sleep 600", lifetime_s=600).launch()
        seen = machine.running()
        until(lambda: "REVOKED" in site.box.shell("squeue --all --format=%T"))
        assert machine.call("list") == [seen] and seen.ends_at
        machine.call("terminate", seen)
        assert machine.last_words().startswith("far")


def test_a_full_pool_says_so_and_replaces_a_machine_that_ends(login, site):
    login.put_pool("lab", site.settings | {"max_machines": 9, "account": "lab42", "options": "--qos=two"})
    code = f"echo $ROTA_NODE >> {login.cwd}/ran; {gate(login.cwd / 'gate')}"
    job = login.submit(code, "--pool", "lab", "--array", "1-9")
    until(lambda: len(lines(login.cwd / "ran")) == 2)
    [pool] = login.json("pools")
    assert pool["state"] == "full" and "QOSMaxSubmitJobPerUserLimit" in pool["message"]
    site.kill(site.queue()[0])
    until(lambda: len(lines(login.cwd / "ran")) == 3)
    (login.cwd / "gate").touch()
    login.rota("wait", job)
    until(lambda: [account for qos, account in site.sacct("qos", "account") if qos == "two"][2:])
    assert {account for qos, account in site.sacct("qos", "account") if qos == "two"} == {"lab42"}


def test_all_pools_share_listings_that_are_far_apart(login, site):
    calls = login.cwd / "calls"
    site.box.shell(
        f"""cp /usr/bin/squeue /run
        printf '%s\n' '#!/bin/sh' '[ $USER = root ] || date +%s.%N >> {calls}' 'exec /run/squeue "$@"' > counting
        chmod 755 counting; mount --bind counting /usr/bin/squeue"""
    )
    try:
        for name in "abc":
            login.put_pool(name, site.settings | {"partition": "roomy"})
        for job in [login.submit("true", "--pool", name) for name in "abc"]:
            login.rota("wait", job)
        until(lambda: not login.json("pools", "--machines"))
    finally:
        site.box.shell("umount /usr/bin/squeue")
    times = list(map(float, lines(calls)))
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) > time_scale.pause(12)


def test_the_first_task_on_a_machine_knows_the_partitions_limit(login, site):
    login.put_pool("lab", site.settings | {"partition": "roomy"})
    code = "echo $((ROTA_DEADLINE - $(date +%s)))"
    assert 0 < int(login.rota("run", "--pool", "lab", "--", "sh", "-c", code).stdout) <= 120

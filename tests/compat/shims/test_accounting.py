import re
import sys
from datetime import datetime, timedelta

import pytest

from rota.compat.shims.slurm.accounting import moments
from rota.errors import UsageError

from support.clusters import gate, until

# What Snakemake's plugin asks, in this order, before it submits with an account.
_OWN_ACCOUNTS = 'sacctmgr -n -s list user "{}" format=account%256'
_OWN_SHARES = "sshare -U --format Account%256 --noheader"
_BUSY = "import time\nheld = b'x' * (50 << 20)\nwhile time.process_time() < 0.2: pass"


def test_accounts_are_the_projects_that_one_may_charge(fresh, sh):
    me = fresh.client.whoami()

    def listed(code):
        return sh(code, on=fresh).split()

    job = int(sh("sbatch --parsable -H -A anything --wrap true", on=fresh))
    assert listed(f"{_OWN_ACCOUNTS.format(me)}; {_OWN_SHARES}") == []  # so no name is ruled out
    fresh.client.cancel(job)

    fresh.client.add_user("bob")
    fresh.client.add_project("open", max_cpus=8)
    fresh.client.add_project("ours", members=[me, "bob"], weight=2)
    assert listed("sacctmgr -nP show user bob format=DefaultAccount") == ["ours"]  # his only one
    fresh.client.add_project("theirs", members=["bob"])
    assert listed("sacctmgr -nP show user bob format=DefaultAccount") == []
    fresh.client.set_user(me, project="ours")
    assert listed(_OWN_ACCOUNTS.format(me)) == listed(_OWN_SHARES) == ["open", "ours"]
    assert listed(_OWN_ACCOUNTS.format("bob")) == ["open", "ours", "theirs"]
    assert listed(f"sacctmgr -P show user {me}")[1:] == ["Acct|Admin", f"{me}|ours|Administrator"]
    assert listed("sacctmgr -nP show assoc where Account=OURS,theirs user=bob format=acc,user") == [
        "ours|bob",
        "theirs|bob",
    ]
    assert listed("sacctmgr -nP list account format=Account,Share,GrpTRES") == [
        "open|1|cpu=8",
        "ours|2|",
        "theirs|1|",
    ]
    assert listed("sshare -nP -a -A theirs -o Account,User") == ["theirs|", "theirs|bob"]
    assert listed("sacctmgr -nP show qos; sacctmgr -nP show assoc cluster=north; sacctmgr -nP show clus") == [
        "rota"
    ]
    job = int(sh("sbatch --parsable -W -o out --wrap 'echo $SLURM_JOB_ACCOUNT'", on=fresh))
    assert listed(f"sacct -n -o Account -j {job}; cat out") == ["ours", "ours"]


def test_seff_sacct_and_qacct_give_a_jobs_own_figures(cluster, sh):
    job = cluster.client.submit([sys.executable, "-c", _BUSY], cpus=2, mem="512M", name="busy", project="lab")
    cluster.client.wait(job)
    (attempt,) = cluster.client.attempts(job)
    peak_mb = attempt.peak_memory_bytes / 2**20

    shown = dict(line.split(": ") for line in sh(f"seff {job.id}").splitlines())
    assert (shown["State"], shown["Cores per node"]) == ("COMPLETED (exit code 0)", "2")
    held_s = 2 * (attempt.ended_at - attempt.started_at)
    assert shown["CPU Efficiency"].startswith(f"{attempt.cpu_s / held_s:.2%} of 00:00:")
    assert shown["Memory Efficiency"] == f"{peak_mb / 512:.2%} of 512.00 MB"

    long = dict(
        zip(*(line.split("|") for line in sh(f"sacct -lP --units=g -j {job.id}").splitlines()), strict=True)
    )
    assert (long["ReqMem"], long["MaxRSS"], long["MaxPages"]) == ("0.50G", f"{peak_mb / 1024:.2f}G", "")
    assert long["AllocTRES"] == "billing=2,cpu=2,mem=0.50G,node=1"

    record = dict(line.split(None, 1) for line in sh("qacct -j 'bus*' -P LAB").splitlines()[1:])
    assert (record["jobnumber"], record["slots"], record["failed"]) == (str(job.id), "2", "0")
    assert (record["cpu"], record["maxvmem"]) == (f"{attempt.cpu_s:.3f}s", f"{peak_mb:.3f}MB")


def test_qacct_has_a_record_for_each_attempt_that_has_ended(cluster, sh):
    code = f"[ $ROTA_TASK = 1 ] && exit 3; {gate()}"
    job = cluster.shell(code, array="1-2", retries=1, project="twice")
    until(lambda: cluster.client.show(job).tasks.failed)
    assert re.findall(r"(?m)^(?:taskid|exit_status) +(.*)", sh(f"qacct -j {job}")) == ["1", "3"] * 2
    assert f"job id {job} not found" in sh(f"qacct -j {job} -t 2", 1)
    assert "Efficiency not available for jobs in the RUNNING state" in sh(f"seff {job}_2")
    assert [line.split()[0] for line in sh("qacct -d 1 -P twice").splitlines()[::2]] == ["PROJECT", "twice"]
    assert len(sh("qacct -P twice -e 200101010000").splitlines()) == 2
    earlier = f"{datetime.now() - timedelta(days=3):%Y%m%d%H%M}"
    later = f"{datetime.now() + timedelta(days=3):%Y%m%d%H%M}"
    for end in (f"-b {earlier}", f"-e {later}"):
        assert "twice" not in sh(f"qacct -P twice {end} -d 2")
        assert "twice" in sh(f"qacct -P twice {end} -d 4")


def test_an_arrays_own_raw_id_has_the_state_of_the_whole(cluster, sh):
    """Snakemake looks for nothing else, and would wait for ever."""
    job = int(sh(f"sbatch --parsable -J whole -a 1-3 --wrap '[ $ROTA_TASK != 2 ] || {{ {gate()}; false; }}'"))

    def states():
        listing = sh("sacct -X -nP --format=JobIdRaw,State --name whole")
        return dict(line.split("|") for line in listing.splitlines())

    until(lambda: cluster.client.show(job).tasks.succeeded == 2)
    assert states()[str(job)] == "RUNNING"
    (cluster.cwd / "gate").touch()
    cluster.client.wait(job)
    assert states() == {f"{job}000000001": "COMPLETED", str(job): "FAILED", f"{job}000000003": "COMPLETED"}


def test_a_job_that_has_its_node_alone_is_billed_for_all_its_cpus(cluster, sh):
    [node] = cluster.client.nodes()
    job = cluster.client.run(["true"], exclusive=True).id
    assert sh(f"sacct -nP -j {job} -o ReqCPUS,AllocCPUS") == f"1|{node.cpus}\n"


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        ("01/02 1/2 0102 01.02 2027-01-02", "2027-01-02"),
        ("01/02/26 010226 01.02.26", "2026-01-02"),
        ("12/25-10:00 1225-10:00 12/25T10:00 12/25/26-10:00:00 2026-12-25-10:00", "2026-12-25T10:00"),
        ("01/05 tomorrow", "2027-01-05"),
        ("today midnight 00:00", "2027-01-04"),
        ("15:00 3:00pm 03:00PM fika now-2hours now-7200", "2027-01-04T15:00"),
        ("18:00 now+1hour", "2027-01-04T18:00"),
        ("9:00 09:00:00 9:00:00", "2027-01-04T09:00"),
    ],
)
def test_sacct_reads_times_as_slurm_does(spellings, meant):
    now = datetime(2027, 1, 4, 17)
    assert {moments.parse(text, now) for text in spellings.split()} == {datetime.fromisoformat(meant)}


@pytest.mark.parametrize("text", ["13/01", "01.02.2026", "25:00", "01/02-soon", "now-1min", ""])
def test_sacct_refuses_what_is_no_time(text):
    with pytest.raises(UsageError, match="is not a time"):
        moments.parse(text)

"""A real HTCondor's queue as the demand of a server, whose cloud boots real startds from their user data."""

import shutil
import subprocess

import pytest

from engines import ec2, htcondor
from support.clusters import gate, lines, until

pytestmark = pytest.mark.xdist_group("htcondor_clouds")
TYPED = 'requirements = VMType =?= "sim"'


@pytest.fixture(scope="module")
def site(need):
    need(htcondor)
    need(ec2)
    with htcondor.Site() as site:
        yield site


@pytest.fixture(scope="module")
def lab(site):
    with ec2.Lab(site.box, site.installing()) as lab:
        yield lab


@pytest.fixture
def head(site, lab):
    head = ec2.Head(lab)
    token = shutil.copy(site.token, head.cwd / "token")
    shutil.chown(token, head.cwd.stat().st_uid)
    head.spawn("server", stderr=subprocess.DEVNULL)
    until(lambda: head.lock("server").exists() and 'personal":false' in head.lock("server").read_text())
    files = {"/etc/condor/tokens.d/pool": str(token)}
    head.add_pool(demand="htcondor", collector=site.box.address, files=files, max_machines=1)
    yield head
    site.clear()
    head.close()


def submit(site, lab, name, *more, account="other"):
    """A job that writes down its image and its host, and then waits for the file NAME.open."""
    report = f"echo $(DOLLAR)(cat /etc/image-id /proc/sys/kernel/hostname) >> {lab.shared}/{name}"
    code = f"{report}; {gate(lab.shared / f'{name}.open')}"
    return site.submit(TYPED, "should_transfer_files = YES", *more, code=code, account=account)


def started(lab, name):
    [line] = until(lambda: lines(lab.shared / name), 100)
    return line.split()


def finish(site, lab, name, job):
    (lab.shared / f"{name}.open").touch()
    until(lambda: not site.job(job, "JobStatus"), 100)
    until(lambda: site.box.shell(f"condor_history {job} -af JobStatus ExitCode NumJobStarts") == "4 0 1\n")


def test_each_owners_job_runs_on_a_machine_booted_for_it_which_then_ends(site, lab, head):
    image = lab.images["east"][1]
    asks = f'+VMAMI = "west:ami-1, 127.0.0.1:{image}"', '+VMMem = "1024"', '+TargetClouds = "East"'
    first = submit(site, lab, "first", *asks)
    booted_from, host = started(lab, "first")
    [instance] = lab.instances()
    assert booted_from == instance.image == image and instance.name in site.job(first, "RemoteHost")

    # The machine has room for it, and the pool has none for another machine.
    second = submit(site, lab, "second", *asks, account="tester")
    until(lambda: "no match" in site.job(second, "LastRejMatchReason"))
    finish(site, lab, "first", first)
    assert started(lab, "second")[1] != host
    finish(site, lab, "second", second)
    until(lambda: not lab.instances() and not head.json("pools")[0]["machines"], 100)
    assert "HTCondor has stopped: it was switched off" in lab.console(instance)
    assert head.json("pools")[0]["state"] == "ready"
    assert site.box.shell("condor_status -af Name") == "slot1@cluster\n"


def test_a_job_that_no_cloud_can_serve_is_held_with_the_reason(site, lab, head):
    ours = site.submit("requirements = false")
    reasons = {"+VMCPUCores = 48": "48", '+TargetClouds = "mars"': "job's clouds", '+VMMem = "lots"': "VMMem"}
    for job, words in {site.submit(TYPED, line): words for line, words in reasons.items()}.items():
        until(lambda job=job: site.job(job, "JobStatus") == "5", 100)
        assert words in site.job(job, "HoldReason")
    assert site.job(ours, "JobStatus") == "1" and not lab.instances()


def test_nothing_is_scaled_down_while_the_schedd_cannot_be_asked(site, lab, head):
    job = submit(site, lab, "blind")
    started(lab, "blind")
    until(lambda: head.json("pools")[0]["machines"][0]["stage"] == "up", 100)
    with site.unreachable():
        until(lambda: "condor_q" in head.json("pools")[0]["message"], 100)
        (lab.shared / "blind.open").touch()
        idle_s = "condor_status -constraint 'RotaMachine =!= undefined && NumDynamicSlots == 0' -af"
        until(lambda: int(site.box.shell(f"{idle_s} 'time() - NumDynamicSlotsTime'") or 0) > 25, 100)
        assert [machine["stage"] for machine in head.json("pools")[0]["machines"]] == ["up"]
    finish(site, lab, "blind", job)
    until(lambda: not lab.instances(), 100)

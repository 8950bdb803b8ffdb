import json

import msgspec
import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.batch import htcondor
from rota.pools.contract import PoolFullError

from engines import htcondor as labs

pytestmark = pytest.mark.xdist_group("htcondor")


@pytest.fixture(scope="module")
def engine(need):
    need(labs)
    with labs.Lab() as lab:
        yield lab


@pytest.fixture
def pool(engine):
    with engine.driving(htcondor) as pool:
        yield pool


@pytest.mark.parametrize("limit", ["MAX_JOBS_PER_OWNER", "MAX_JOBS_SUBMITTED"])
def test_a_limit_on_jobs_means_full(need, limit):
    class Limited(labs.Lab):
        _MORE_SETTINGS = f"{limit} = 1\n"

    need(labs)
    with Limited() as lab, lab.driving(htcondor) as pool:
        pool().launch()
        with pytest.raises(PoolFullError, match=limit):
            pool().launch()


def test_the_job_asks_for_the_pools_machine(engine, pool):
    machine = pool(
        cpus=2,
        memory_bytes=2**30,
        disk_bytes=3 << 30,
        gpus=1,
        gpu_type="Big $(model)",
        lifetime_s=90.5,
        account="physics",
        options=['+Flavour = "long"', "requirements = TARGET.Disk > 17"],
    ).launch()
    (job,) = json.loads(engine.box.shell("condor_q -json", "tester"))
    assert (job["RequestCpus"], job["RequestMemory"], job["RequestGPUs"]) == (2, 1024, 1)
    assert (job["AllowedJobDuration"], job["AcctGroup"], job["Flavour"]) == (91, "physics", "long")
    assert job["RequestDisk"] == 3 << 20  # KiB
    assert "Big $(model)" in job["RequireGPUs"]
    assert "TARGET.Disk > 17" in job["Requirements"]
    assert machine.seen(Phase.QUEUED, "no match found").name == machine.name


def test_a_machine_needs_none_of_the_servers_files(engine, pool):
    words = pool("readlink /proc/self/fd/0; pwd").launch().last_words()
    assert [line.startswith(f"{engine.box.home('root')}/execute/") for line in words.splitlines()] == [
        True
    ] * 2


def test_a_held_job_has_ended_with_its_reason(pool):
    machine = pool(options=["hold = true"]).launch()
    machine.call("terminate", machine.seen(Phase.ENDED, "held: submitted on hold"))
    assert machine.last_words() == ""


def test_a_machine_ends_with_its_lifetime(pool):
    assert "exceeded allowed job duration" in pool(lifetime_s=1).launch().seen(Phase.ENDED).message


def test_an_evicted_job_has_ended_and_does_not_run_again(engine, pool):
    machine = pool("echo up; exec sleep 600").launch()
    engine.box.shell(f"condor_vacate_job -fast {machine.running().id}")
    machine.seen(Phase.ENDED, "evicted")
    assert pool("echo later", cpus=2).launch().last_words() == "later"
    assert engine.box.shell("condor_q -af NumJobStarts", "tester") == "1\n"


def test_a_job_that_the_schedd_turns_down_is_refused(pool):
    with pytest.raises(RefusedError, match="no job may have more than 64 CPUs"):
        pool(cpus=65).launch()


def test_a_commit_without_an_answer_leaves_it_open():
    assert htcondor.Kind.in_doubt.search("\nERROR: Failed to commit job submission into the queue.\n")


def test_a_named_schedd_is_used_and_one_from_the_shell_is_not(pool):
    machine = pool(
        schedd="main@cluster", options=["hold = true"], env={"_CONDOR_SCHEDD_HOST": "gone@cluster"}
    ).launch()
    machine.call("terminate", machine.seen(Phase.ENDED))
    assert machine.last_words() == ""
    with pytest.raises(UnreachableError, match="no record of schedd"):
        pool(schedd="gone@cluster").call("list")


def test_a_limit_that_is_an_expression_gives_no_end():
    job = {"ClusterId": 7, "JobBatchName": "m-1", "JobStatus": 2, "JobCurrentStartDate": 5}
    listing = json.dumps([job | {"AllowedJobDuration": "/Expr(2 * Hour)/"}])
    assert htcondor.sightings(listing) == [Sighting("m-1", "7", Phase.RUNNING)]


def test_half_a_listing_is_an_error():
    with pytest.raises(UnreachableError, match="cannot read"):
        htcondor.sightings('[{"ClusterId": 7,')


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": ["rank = 1\n Queue 5"]}, "cannot hold queue"),
        ({"options": ['+JobBatchName = "mine"']}, "cannot hold jobbatchname"),
        ({"account": "a\nqueue"}, "`account` must be one line"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(msgspec.ValidationError, match=words):
        msgspec.convert(settings, htcondor.Options)

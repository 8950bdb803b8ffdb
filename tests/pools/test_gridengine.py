import math
from datetime import datetime

import msgspec
import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.batch import gridengine
from rota.pools.contract import PoolFullError

from engines import gridengine as labs

pytestmark = pytest.mark.xdist_group("gridengine")


@pytest.fixture(scope="module")
def engine(need):
    need(labs)
    with labs.Lab() as lab:
        yield lab


@pytest.fixture
def pool(engine):
    with engine.driving(gridengine) as pool:
        yield pool


@pytest.mark.parametrize("limit", ["max_u_jobs", "max_jobs"])
def test_a_limit_on_jobs_means_full(engine, pool, limit):
    setting = "sed -i 's/^{0} .*/{0} {1}/' global; qconf -Mconf global".format
    engine.box.shell(setting(limit, 1))
    try:
        pool().launch()
        with pytest.raises(PoolFullError, match="1 jobs"):
            pool().launch()
    finally:
        engine.box.shell(setting(limit, 0))


def test_a_queues_time_limit_is_learnt(engine, pool):
    assert pool().call("learn_longest_life_s") == math.inf
    setting = "qconf -mattr queue h_rt {} $(qconf -sql)".format
    engine.box.shell(setting("25:00:00"))
    try:
        assert pool().call("learn_longest_life_s") == 25 * 3_600
    finally:
        engine.box.shell(setting("INFINITY"))


def asked(engine, machine):
    (seen,) = machine.call("list")
    lines = (line.partition(":") for line in engine.box.shell(f"qstat -j {seen.id}").splitlines())
    return {key: " ".join(value.split()) for key, _, value in lines}


@pytest.mark.parametrize(
    ("names", "resources"),
    [
        ({"gpu_resource": "job_gpu"}, {"mem_free=2048M", "job_gpu=1"}),
        ({"memory_resource": "h_vmem"}, {"h_vmem=1024M", "gpu=0.5"}),
    ],
)
def test_the_job_asks_for_the_pools_machine_per_job_or_per_slot(engine, pool, names, resources):
    machine = pool(
        "echo $NSLOTS; exec sleep 600",
        cpus=2,
        memory_bytes=2**31,
        gpus=1,
        lifetime_s=90.5,
        account="physics",
        options=["-p", "-5"],
        **names,
    ).launch()
    job = asked(engine, machine)
    assert set(job["hard resource_list"].split(",")) == {"h_rt=91", *resources}
    assert (job["account"], job["hard_queue_list"], job["priority"]) == ("physics", "all.q", "-5")
    machine.call("terminate", machine.running())
    assert machine.last_words() == "2"


def test_every_waiting_job_has_the_schedulers_reason(pool):
    machine = pool(cpus=3).launch()
    machine.name += "2"
    machine.launch().seen(Phase.QUEUED, 'cannot run in PE "smp"')
    first, second = machine.call("list")
    assert first.message == second.message


def test_a_held_job_has_ended_and_is_listed_whatever_the_users_defaults(engine, pool):
    machine = pool(options=["-h"]).launch()
    (defaults := engine.directory / ".sge_qstat").write_text("-s r -u other\n")
    try:
        assert machine.seen(Phase.ENDED).message == "held (hqw)"
    finally:
        defaults.unlink()


def test_a_job_in_error_has_ended_with_its_reason(engine, pool):
    machine = pool(options=["-h"]).launch()
    machine.directory.rename(machine.directory.with_name("elsewhere"))
    engine.box.shell(f"qrls {machine.name}", "tester")
    seen = machine.seen(Phase.ENDED, "error: can't open")
    assert f"if machines cannot see {machine.directory}, set" in seen.message
    machine.call("terminate", seen)
    assert machine.last_words() == ""


def test_a_directory_that_grid_engine_would_change_is_refused(pool):
    with pytest.raises(RefusedError, match=r"would replace \$USER in"):
        pool(folder="$USER").launch()


def test_a_machine_spread_over_hosts_ends_with_the_cause(engine, pool):
    profile = engine.directory / ".bash_profile"
    profile.write_text("NHOSTS=2 PE=mpi\n")
    words = pool("echo started").launch().last_words()
    profile.unlink()
    assert words.startswith("the parallel environment mpi spread this machine over 2")


def listing(state, start="2030-01-02T03:04:05.678", limit="1:00:30"):
    return f"""<job_info><queue_info><job_list><JB_job_number>7</JB_job_number><JB_name>m-1</JB_name>
        <state>{state}</state><JAT_start_time>{start}</JAT_start_time>
        <hard_request name="h_rt">{limit}</hard_request></job_list></queue_info></job_info>"""


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        ("t", Phase.RUNNING),
        ("S", Phase.RUNNING),
        ("hr", Phase.RUNNING),
        ("dr", Phase.ENDED),
        ("Rq", Phase.ENDED),
    ],
)
def test_other_states(state, phase):
    assert [machine.phase for machine in gridengine.sightings(listing(state), "m-")] == [phase]


def test_the_end_is_read_where_it_can_be():
    end = datetime(2030, 1, 2, 4, 4, 35, 678_000).timestamp()
    assert gridengine.sightings(listing("r"), "m-") == [Sighting("m-1", "7", Phase.RUNNING, ends_at=end)]
    for odd in (listing("r", start="today"), listing("r", limit="INFINITY"), listing("r", limit="")):
        assert gridengine.sightings(odd, "m-")[0].ends_at is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cannot read"),
        ("<comunication_error><AN_text>no master</AN_text></comunication_error>", "no master"),
    ],
)
def test_what_is_not_a_listing_is_not_an_empty_one(text, words):
    with pytest.raises(UnreachableError, match=words):
        gridengine.sightings(text, "m-")


def test_an_option_that_would_lose_the_machine_is_refused():
    with pytest.raises(msgspec.ValidationError, match="cannot hold -N"):
        msgspec.convert({"options": ["-N", "mine"]}, gridengine.Options)

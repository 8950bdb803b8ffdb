import re

import msgspec
import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, PoolSpec, Sighting
from rota.pools.batch import slurm, slurm_states
from rota.pools.contract import Order, Place

from engines import newer_slurm
from engines import slurm as labs

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module", params=[labs, newer_slurm], ids=["22.05", "24.11"])
def engine(need, request):
    need(request.param)
    with request.param.Lab() as lab:
        yield lab


@pytest.fixture
def pool(engine):
    with engine.driving(slurm) as pool:
        yield pool


def asked(engine, machine):
    (seen,) = machine.call("list")
    return set(engine.box.shell(f"scontrol show job {seen.id}").split())


def test_the_job_asks_for_the_pools_machine(engine, pool):
    machine = pool(
        cpus=2,
        memory_bytes=2**30 + 1,
        gpus=2,
        gpu_type="big",
        lifetime_s=61,
        account="physics",
        partition="short",
        options=["--comment", "a_comment"],
    ).launch()
    job = asked(engine, machine)
    assert job >= {"CPUs/Task=2", "NumTasks=1", "MinMemoryNode=1025M", "TimeLimit=00:02:00", "Requeue=0"}
    assert job >= {"Account=physics", "Partition=short", "Comment=a_comment"}
    assert any(word.startswith("TresPerNode=") and word.endswith("gpu:big:2") for word in job)


def test_a_disk_is_asked_for_as_tmp_which_a_site_without_any_refuses(pool):
    with pytest.raises(RefusedError, match="Temporary disk specification"):
        pool(disk_bytes=2**30).launch()


@pytest.mark.parametrize(
    ("options", "gres"),
    [
        (["--gres=scratch:10"], {"gpu:2", "scratch:10"}),
        (["--gres", "scratch:10", "--gres-flags=disable-binding"], {"gpu:2", "scratch:10"}),
        (["--gres=scratch:10", "--gres=gpu:big:1"], {"gpu:big:1", "scratch:10"}),
    ],
)
def test_the_sites_own_resources_are_asked_for_beside_the_gpus(engine, pool, options, gres):
    [line] = [
        word for word in asked(engine, pool(gpus=2, options=options).launch()) if "TresPerNode=" in word
    ]
    assert set(re.split(",?gres[:/]", line)[1:]) == gres


def test_memory_per_cpu_replaces_memory_per_node(engine, pool):
    machine = pool(memory_bytes=2**30, options=["--mem-per-cpu=500M"]).launch()
    assert "MinMemoryCPU=500M" in asked(engine, machine)


def test_variables_around_the_server_change_nothing(engine, pool):
    env = {
        "SBATCH_ARRAY_INX": "1-3",
        "SBATCH_WAIT": "1",
        "SBATCH_EXPORT": "NONE",
        "SLURM_CLUSTERS": "far",
        "SQUEUE_STATES": "F",
        "SQUEUE_PARTITION": "short",
        "SCANCEL_STATE": "PENDING",
        "KEPT": "kept",
        "SLURM_JOB_ID": "999",
        "SLURM_MEM_PER_CPU": "9",
        "SLURM_TIME_FORMAT": "relative",
    }
    machine = pool('echo "$KEPT$SLURM_MEM_PER_CPU."; exec sleep 600', env=env, lifetime_s=60).launch()
    seen = machine.running()
    assert seen.ends_at
    assert engine.queue() == [machine.name]
    machine.call("terminate", seen)
    words = machine.last_words()
    assert words.startswith("kept.\n")
    assert "CANCELLED" in words


@pytest.mark.parametrize(
    ("settings", "phase", "words"),
    [
        ({"options": ["--begin=now+1hour"]}, Phase.QUEUED, "BeginTime"),
        ({"options": ["--hold"]}, Phase.ENDED, "JobHeldUser"),
        ({"partition": "short", "lifetime_s": 3600}, Phase.ENDED, "PartitionTimeLimit"),
    ],
)
def test_a_job_that_does_not_start_has_slurms_reason(pool, settings, phase, words):
    machine = pool(**settings).launch()
    machine.call("terminate", machine.seen(phase, words))
    assert machine.last_words().startswith("CANCELLED")


def test_a_directory_that_machines_cannot_see_is_named(engine, pool):
    machine = pool(options=["--hold"]).launch()
    machine.directory.rename(machine.directory.with_name("elsewhere"))
    engine.box.shell(f"scontrol release {machine.seen(Phase.ENDED).id}")
    assert f"if machines cannot see {machine.directory}, set" in machine.last_words()


def test_files_go_to_the_directory_that_is_set(engine, pool):
    shared = pool().directory
    machine = pool("pwd", directory=str(shared)).launch()
    assert machine.last_words() == str(shared / machine.name)
    with pytest.raises(RefusedError, match="cannot write in /nowhere: No such file"):
        pool(directory="/nowhere").launch()


def test_a_submission_whose_answer_was_lost_is_found_and_has_its_token(engine, pool):
    machine = pool("cat; exec sleep 600")
    with engine.unreachable(), pytest.raises(UnreachableError, match="timed out"):
        machine.launch()
    machine.call("terminate", machine.running())
    assert machine.last_words().startswith(machine.token)


@pytest.mark.parametrize(
    ("state", "end", "phase", "ends_at"),
    [
        ("RUNNING", "NONE", Phase.RUNNING, None),
        ("SUSPENDED", "17", Phase.RUNNING, 17),
        ("CONFIGURING", "17", Phase.QUEUED, None),
    ],
)
def test_states_that_the_lab_cannot_produce(state, end, phase, ends_at):
    assert slurm_states.sighting(f"m-1|7|{state}|{end}|1|main|None") == Sighting(
        "m-1", "7", phase, "", ends_at
    )


@pytest.mark.parametrize(("state", "gone"), [("COMPLETING", False), ("TIMEOUT", True)])
def test_a_job_is_gone_only_once_it_holds_nothing(state, gone):
    seen = slurm_states.sighting(f"m-1|7|{state}|17|1|main|TimeLimit")
    assert (seen.phase, seen.message, seen.gone) == (Phase.ENDED, f"{state} (TimeLimit)", gone)


@pytest.mark.parametrize(
    ("reason", "with_one", "with_several"),
    [
        ("ReqNodeNotAvail, UnavailableNodes:sheldon[1-2],badconstraints", Phase.QUEUED, Phase.QUEUED),
        ("QOSMaxJobsPerUserLimit", Phase.QUEUED, Phase.QUEUED),
        ("QOSMaxNodePerUserLimit", Phase.QUEUED, Phase.QUEUED),
        ("AssocGrpCPUMinutesLimit", Phase.QUEUED, Phase.QUEUED),
        ("PartitionNodeLimit", Phase.QUEUED, Phase.QUEUED),
        ("Reservation", Phase.QUEUED, Phase.QUEUED),
        ("QOSMaxWallDurationPerJobLimit", Phase.ENDED, Phase.QUEUED),
        ("AssocMaxGRESPerNode", Phase.ENDED, Phase.QUEUED),
        ("QOSMinCpuNotSatisfied", Phase.ENDED, Phase.QUEUED),
        ("Job's QOS not known, so it can't use this partition (a allows b)", Phase.ENDED, Phase.QUEUED),
        (
            "uid 7 not in group permitted to use this partition (a). groups allowed: b",
            Phase.ENDED,
            Phase.QUEUED,
        ),
        ("Reservation course was deleted", Phase.ENDED, Phase.ENDED),
        ("launch failed requeued held", Phase.ENDED, Phase.ENDED),
        ("job requeued in held state", Phase.ENDED, Phase.ENDED),
    ],
)
def test_whether_waiting_can_help_depends_on_the_reason_and_the_partitions(reason, with_one, with_several):
    for partitions, phase in [("a", with_one), ("a,b", with_several)]:
        seen = slurm_states.sighting(f"m-1|7|PENDING|N/A|1|{partitions}|{reason}")
        assert seen == Sighting("m-1", "7", phase, reason)


@pytest.mark.parametrize(
    ("states", "phase"),
    [
        (["REVOKED"], Phase.QUEUED),
        (["REVOKED", "RUNNING"], Phase.RUNNING),
        (["RUNNING", "PENDING", "REVOKED"], Phase.RUNNING),
        (["COMPLETED", "REVOKED"], Phase.ENDED),
    ],
)
def test_in_a_federation_the_cluster_that_has_the_job_is_believed(states, phase):
    [seen] = slurm_states.sightings(f"m-1|7|{state}|17|1|main|None" for state in states)
    assert seen.phase is phase


@pytest.mark.parametrize("around", [{}, {"SLURM_JOB_ID": "9"}], ids=["on a login node", "in a job"])
def test_what_lets_slurms_commands_in_reaches_them_but_not_the_machine(tmp_path, monkeypatch, around):
    said = 'echo "[$SLURM_JWT$SLURM_SACK_SOCKET]"'
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{{ {said}; bash; }} > {tmp_path}/said\n")
    (tmp_path / "sbatch").chmod(0o755)
    own = {"SLURM_JWT": "token", "SLURM_SACK_SOCKET": "/sack", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    for name, value in (own | around).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "scontrol").symlink_to("/bin/true")
    place = Place(PoolSpec("pool", "slurm"), "m-", tmp_path, ("sh", "-c", said))
    slurm.Kind(place, slurm.Options()).launch(Order("m-1", "secret", ()))
    assert (tmp_path / "said").read_text().split() == ["[token/sack]", "[]"]


def test_a_line_that_cannot_be_read_is_not_left_out():
    with pytest.raises(UnreachableError, match="cannot read: 'm-1 7'"):
        slurm_states.sighting("m-1 7")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": ["--job-name=mine"]}, "cannot hold --job-name"),
        ({"options": ["-a1-5"]}, "cannot hold -a"),
        ({"directory": "~/rota"}, "must be an absolute path"),
        ({"rota": "'open"}, "cannot split"),
        ({"partiton": "main"}, "unknown field `partiton`"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(msgspec.ValidationError, match=words):
        msgspec.convert(settings, slurm.Options)

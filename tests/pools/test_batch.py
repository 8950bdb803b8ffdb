"""What the three batch kinds do alike, each on its real engine."""

import importlib
import time

import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import PoolSpec
from rota.pools import kinds
from rota.pools.batch import slurm
from rota.pools.contract import Order, Place

KINDS = ["slurm", "gridengine", "htcondor"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=pytest.mark.xdist_group(f"batch-{kind}")) for kind in KINDS],
)
def engine(need, request):
    need(labs := importlib.import_module(f"engines.{request.param}"))
    with labs.Lab() as lab:
        yield lab


@pytest.fixture
def pool(engine):
    module = kinds.module_of(engine.settings["kind"])
    with engine.driving(module) as pool:
        yield pool


@pytest.mark.parametrize("folder", ["""a 'b' "c" %j $x $(x) é""", r"a,b:c\d#e"])
def test_text_stays_text_and_nothing_is_left(engine, pool, folder):
    before = {*engine.directory.iterdir(), engine.directory / ".condor"}  # its commands make that
    odd = """it's "%j" $HOME `id` \\\n#$ -h\n#SBATCH --hold"""
    setup = ["cat", "cd /", "export A='a  b'  # a comment"]
    machine = pool('cat; printf "%s\\n" "$A" "$1" >&2', folder=folder, setup=setup).launch(odd)
    assert machine.last_words() == f"{machine.token}\na  b\n{odd}"
    assert not list(machine.directory.iterdir())
    assert set(engine.directory.iterdir()) - before == {machine.directory.parent}


def test_a_setup_line_that_fails_is_named_and_ends_the_machine(pool):
    words = pool("echo started", setup=["echo first", "(exit 99)", "echo third"]).launch().last_words()
    assert words.splitlines()[:2] == ["first", "this setup line failed: (exit 99)"]
    assert "started" not in words


def test_a_missing_rota_is_named(pool):
    assert "/no such/rota: No such file" in pool(rota="'/no such/rota' --quiet").launch().last_words()


def test_a_running_machine_has_an_end_hides_its_token_and_can_be_ended_twice(engine, pool):
    env = {"ROTA_TOKEN": "the server's", "ROTA_HOME": "/x", "CUDA_VISIBLE_DEVICES": "7", "TZ": "XYZ-5"}
    code = 'echo "[$ROTA_TOKEN$ROTA_HOME${CUDA_VISIBLE_DEVICES%%[!7]*}]"; exec sleep 600'
    began = time.time()
    machine = pool(code, lifetime_s=600, env=env).launch()
    seen = machine.running()
    assert seen.name == machine.name
    assert engine.queue() == [machine.name]
    assert began + 598 <= seen.ends_at <= time.time() + 601
    assert pool().call("list") == []
    public = engine.seen_by_others()
    assert machine.name in public
    assert machine.token not in public
    machine.call("terminate", seen)
    machine.call("terminate", seen)
    assert machine.last_words().startswith("[]")
    machine.call("terminate", seen)


def test_a_machine_knows_its_end_and_its_launch_gives_its_id(pool):
    machine = pool("echo $ROTA_MACHINE_ENDS_AT; exec sleep 600", lifetime_s=600)
    job = machine.call("launch", Order(machine.name, machine.token, ()))
    seen = machine.running()
    assert job == seen.id
    assert float((machine.directory / machine.name / "log").read_text()) == pytest.approx(
        seen.ends_at, abs=10
    )


def test_a_refusal_is_in_the_engines_words_and_leaves_nothing(engine, pool):
    settings, words = engine.refused
    machine = pool(**settings)
    with pytest.raises(RefusedError, match=words):
        machine.launch()
    assert not list(machine.directory.iterdir())
    assert not engine.queue()


def test_an_engine_that_does_not_answer_is_neither_empty_nor_a_refusal(engine, pool):
    machine, second = pool("echo up; exec sleep 600").launch(), pool()
    seen = machine.running()
    with engine.unreachable():
        for call in (lambda: machine.call("list"), second.launch, lambda: machine.call("terminate", seen)):
            with pytest.raises(UnreachableError):
                call()
    assert (second.directory / second.name / "token").exists()


@pytest.fixture
def launch_through(tmp_path, monkeypatch):
    """With this shell code as a site's wrapper around sbatch, or with no sbatch."""

    def launch(wrapper):
        if wrapper:
            (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{wrapper}\n")
            (tmp_path / "sbatch").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        kind = slurm.Kind(Place(PoolSpec("pool", "slurm"), "m-", tmp_path, ("rota",)), slurm.Options())
        return kind.launch(Order("m-1", "secret", ()))

    return launch


@pytest.mark.parametrize(
    ("wrapper", "error"),
    [
        ("kill -KILL $$", UnreachableError),
        ("exit 137", UnreachableError),
        ("echo 12; exit 1", UnreachableError),
        ("echo over quota >&2; exit 255", RefusedError),
        (None, RefusedError),
    ],
)
def test_the_token_stays_only_if_there_may_be_a_job(tmp_path, launch_through, wrapper, error):
    with pytest.raises(error):
        launch_through(wrapper)
    assert (tmp_path / "m-1/token").exists() == (error is UnreachableError)


@pytest.mark.parametrize(
    ("said", "job"),
    [("Welcome\n12;far", "12"), ("3.5 units\nSubmitted batch job 12", None), ("3\n12", None)],
)
def test_an_id_is_taken_only_if_it_is_sure(launch_through, said, job):
    assert launch_through(f"echo '{said}'") == job

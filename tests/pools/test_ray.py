import sys
import time

import pytest

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, PoolSpec
from rota.pools.contract import Place
from rota.pools.ray.actors import Kind, Options

from engines import ray
from engines.inside import TOKEN, Inside
from support.clusters import lines, until

pytestmark = pytest.mark.xdist_group("ray")

# Like an agent's task, in a session of its own and deaf to SIGTERM.
STRAY = "setsid sh -c 'trap \"\" TERM; exec sleep 4321' > /dev/null 2>&1 &"


@pytest.fixture(scope="module")
def lab(need):
    need(ray)
    with ray.Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def shared_pool(lab):
    with Inside(lab, {"cpus": 2}) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    yield shared_pool
    shared_pool.clear()


def has_stray(lab):
    return "sleep\x004321" in lab.box.shell("cat /proc/[0-9]*/cmdline", check=False)


def words_after_leaving(pool, name):
    until(lambda: not pool.call("list"), 100)
    return pool.call("last_words", name)


def test_the_token_reaches_only_the_agent(lab, pool):
    name = pool.launch("echo $(wc -c) bytes; exec sleep 999")
    until(lambda: f"{len(TOKEN)} bytes" in lab.records()["notes"].get(name, ""))
    seen = lab.seen_by_others()
    assert name in seen
    assert TOKEN not in seen


def test_an_agent_that_exits_frees_the_resources_and_leaves_nothing(lab, pool):
    first = pool.launch(f"{STRAY} until [ -e {lab.directory}/gate ]; do sleep 0.05; done; echo sorry; exit 3")
    until(lambda: has_stray(lab))
    second = pool.launch("exec sleep 999", number=2)
    assert pool.sighting(Phase.QUEUED, "waiting for Ray to grant CPU: 2").name == second
    (lab.directory / "gate").touch()
    until(lambda: [(m.name, m.phase) for m in pool.call("list")] == [(second, Phase.RUNNING)])
    assert not has_stray(lab)
    assert pool.call("last_words", first) == "sorry\nthe agent ended with status 3"
    assert first not in lab.queue()


@pytest.mark.parametrize("how", ["ray.kill", "SIGKILL"])
def test_the_agent_and_its_tasks_end_with_their_holder(lab, pool, how):
    told = lab.directory / how
    name = pool.launch(f"trap 'touch {told}; exit' TERM; {STRAY} wait")
    until(lambda: has_stray(lab))
    if how == "SIGKILL":
        lab.box.shell(f"kill -KILL {lab.records()['held'][name]}")
    else:
        lab.kill(name)
    until(lambda: not has_stray(lab))
    assert told.exists()
    assert {"ray.kill": "ray.kill", "SIGKILL": "worker process has died"}[how] in words_after_leaving(
        pool, name
    )


def test_a_waiting_machine_outlives_its_driver_and_is_found_by_the_next(lab, pool):
    pool.launch("exec sleep 999")
    running = pool.sighting()
    name = pool.launch(f"cat > {lab.directory}/late; echo >> {lab.directory}/late; exec sleep 999", number=2)
    pool.call("close")
    assert pool.sighting(Phase.QUEUED).name == name
    assert pool.sighting() == running
    pool.call("terminate", running)
    assert until(lambda: lines(lab.directory / "late")) == [TOKEN]


def test_a_name_in_use_leaves_the_launch_open(pool):
    pool.launch("exec sleep 999")
    with pytest.raises(UnreachableError, match="already taken"):
        pool.launch("true")


def test_a_machine_gets_its_gpus_and_resources_for_its_lifetime(lab):
    spec = {"gpus": 1, "memory_bytes": 1 << 20, "lifetime_s": 3}
    with Inside(lab, spec, address=lab.address, resources={"licence": 1}) as pool:
        name = pool.launch('echo "gpu $CUDA_VISIBLE_DEVICES"; exec sleep 999')
        assert pool.sighting().ends_at < time.time() + 3
        gpu, ending = words_after_leaving(pool, name).splitlines()
    assert gpu in ("gpu 0", "gpu 1")
    assert "end of its lifetime" in ending


def test_a_machine_without_gpus_sees_none(pool):
    assert words_after_leaving(pool, pool.launch('echo "[${CUDA_VISIBLE_DEVICES-all}]"')) == "[]"


def test_a_machine_that_fits_nowhere_says_so(lab):
    with Inside(lab, resources={"licence": 2}) as pool:
        pool.launch("true")
        assert pool.sighting(Phase.QUEUED).message == "no node of the Ray cluster has CPU: 1, licence: 2"
        assert pool.clear() == ""


def test_a_missing_program_is_named(lab):
    with Inside(lab, rota=["absent"]) as pool:
        assert "cannot run absent on ray" in words_after_leaving(pool, pool.launch())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ray.Lab().refused,
        ({"address": "local"}, "not the address of a Ray cluster"),
        ({"address": "127.0.0.1:6000"}, "cannot reach Ray .* refused"),
    ],
)
def test_a_refusal_names_its_cause(lab, options, words):
    with Inside(lab, **options) as pool, pytest.raises(RefusedError, match=words):
        pool.launch("true")


def test_an_outage_is_not_an_empty_listing(lab, pool):
    pool.launch("exec sleep 999")
    machine = pool.sighting()
    with lab.unreachable(), pytest.raises(RefusedError, match="cannot reach Ray"):
        pool.call("list")
    assert pool.call("list") == [machine]


def test_a_driver_that_hangs_is_given_up(lab):
    hang = "kind.list(); import signal; kind._driver.send_signal(signal.SIGSTOP); module.TIMEOUT_S = 0.2"
    with Inside(lab, before=hang) as pool:
        with pytest.raises(UnreachableError, match="no answer from Ray"):
            pool.call("list")
        assert pool.call("__getattribute__", "_driver") is None


def test_a_driver_ends_with_its_server(lab):
    die = "kind.list(); open('driver', 'w').write(str(kind._driver.pid)); os._exit(1)"
    with pytest.raises(EOFError):
        Inside(lab, before=die)
    pid = int((lab.directory / "driver").read_text())
    until(lambda: str(pid) not in lab.box.shell("ls /proc").split())


def test_a_stopped_cluster_ends_its_machines_and_the_next_one_is_found(lab, pool):
    pool.launch(f"{STRAY} wait")
    until(lambda: has_stray(lab))
    lab.stop()
    until(lambda: not has_stray(lab))
    with Inside(lab) as newcomer, pytest.raises(RefusedError, match=r"no Ray cluster|cannot reach Ray"):
        newcomer.call("list")
    with pytest.raises(RefusedError, match="cannot reach Ray"):
        pool.call("list")
    (shadow := lab.directory / "shadow").mkdir()
    (shadow / "rota.py").write_text("raise ImportError")  # as where Ray's Python lacks rota
    lab.start(f"PYTHONPATH={shadow}")
    assert words_after_leaving(pool, pool.launch("echo again")) == "again"


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(RefusedError, match=r"rota\[ray\]"):
        Kind(Place(PoolSpec("pool", "ray"), "rota-", tmp_path, ()), Options()).list()

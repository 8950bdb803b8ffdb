"""The kind `openstack`, on a stand-in or on Debian's OpenStack. Machines boot only in test_contract.py."""

import contextlib
import functools
import json
import sys

import pytest

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.clouds import Blame, InstanceType
from rota.model.cluster.pools import Phase, Sighting
from rota.pools import kinds
from rota.pools.contract import Place, PoolFullError

from engines import openstack
from engines.ec2 import pool as pools
from engines.openstack import inventory
from support.clusters import until

pytestmark = pytest.mark.xdist_group("openstack")
GIB = 1 << 30
SMALL, DISKLESS, VGPU = map(InstanceType, ("small", "diskless", "vgpu"))
LEAST = {"kind": "openstack", "instance_types": "small"}


class Pool(pools.Pool):
    def launch(self, number=1, type=SMALL, image="debian", **more):
        return super().launch(number, type=type, image=image, **more)

    def sighting(self, phase):
        return until(lambda: next((each for each in self.call("list") if each.phase is phase), None), 100)

    def clear(self):
        for machine in self.call("list"):
            self.call("terminate", machine)
        self._lab.await_nothing_left()


@pytest.fixture(scope="module")
def cloud(need):
    need(openstack)
    with openstack.Lab() as lab:
        lab.boot(False)
        yield lab


@pytest.fixture
def lab(cloud):
    yield cloud
    cloud.log_in()
    cloud.site.set_quota(20)
    cloud.site.slow_volumes(False)
    for server in cloud.instances():
        cloud.site.delete(server.id)
    cloud.await_nothing_left()


@pytest.fixture
def make(lab):
    return functools.partial(Pool, lab)


@pytest.fixture
def pool(make):
    return make()


def test_a_machine_is_tagged_listed_and_deleted_and_then_listed_as_gone(make, lab):
    pool, other = (
        make(tags={"grant": "42"}, security_groups=["default"], zone="nova", config_drive=True),
        make(),
    )
    server, theirs = pool.launch(), other.launch()
    assert server.metadata.items() >= {"grant": "42", "rota-user": "ada", "rota-machine": server.name}.items()
    seen = pool.sighting(Phase.RUNNING)
    assert pool.call("list") == [Sighting(f"{pool.prefix}1", server.id, Phase.RUNNING)]
    pool.call("terminate", seen)
    assert pool.sighting(Phase.ENDED).gone and lab.queue() == [theirs.name]
    assert pool.call("last_words", seen.name).endswith("LAST LINE")
    pool.call("terminate", seen)


def test_a_listing_has_every_page_and_a_renamed_server(pool, lab):
    servers = [pool.launch(number) for number in (1, 2, 10)]
    until(lambda: [each.phase for each in pool.call("list")] == [Phase.RUNNING] * 3, 100)
    lab.site.rename(servers[0].id, "mine")
    assert {each.name for each in pool.call("list")} == {server.name for server in servers}
    pool.clear()


def test_one_that_has_powered_off_or_failed_holds_its_place_until_it_is_deleted(pool, lab):
    pool.launch()
    lab.site.stop(pool.sighting(Phase.RUNNING).id)
    seen = pool.sighting(Phase.ENDED)
    assert (seen.message, seen.gone) == ("it is shutoff", False)
    pool.launch(2, type=VGPU)
    [failed] = until(lambda: [each for each in pool.call("list") if "No valid host" in each.message], 100)
    assert (failed.phase, failed.gone) == (Phase.ENDED, False)
    pool.clear()


LOSING_REPLIES = """
import requests
session = kind._api.call(lambda cloud: cloud.session.session)
def request(method, url, send=session.request, **options):
    reply = send(method, url, **options)
    if method == "POST" and url.endswith("/servers"):
        raise requests.ConnectionError("the reply is lost")
    return reply
session.request = request
"""


def test_a_repeated_launch_makes_no_second_machine_even_once_the_first_has_gone(make, lab):
    pool = make(before=LOSING_REPLIES)
    with pytest.raises(UnreachableError, match="no answer"):
        pool.launch()
    pool.launch(secret="another")
    assert len(lab.instances()) == 1
    kept = make().launch()
    pool.call("terminate", pool.sighting(Phase.RUNNING))
    assert pool.sighting(Phase.ENDED).gone and pool.launch().id == kept.id


def test_twins_are_one_machine_and_one_that_has_powered_off_goes_at_once(make, lab):
    blind = "find = kind._servers; kind._servers = lambda **by: [] if '$' in by['pattern'] else find(**by)"
    pool = make(before=blind)
    first, *others = pool.launch(), pool.launch(), pool.launch()
    until(lambda: {server.status for server in lab.instances()} == {"ACTIVE"}, 100)
    lab.site.stop(first.id)
    ids = ",".join(sorted(each.id for each in others))
    until(lambda: pool.call("list") == [Sighting(first.name, ids, Phase.RUNNING)], 100)
    pool.clear()


@pytest.mark.parametrize(
    ("shape", "volumes"),
    [
        ({"disk_bytes": 17 * GIB}, []),
        ({"disk_bytes": 17 * GIB + 1}, [inventory.IMAGE_GIB + 18]),
        ({"type": DISKLESS}, [inventory.IMAGE_GIB + 10]),
        ({"image": "snapshot", "disk_bytes": GIB}, [5 + 1]),
    ],
)
def test_a_volume_is_made_where_the_flavours_disk_will_not_do_and_goes_with_its_machine(
    pool, lab, shape, volumes
):
    pool.launch(**shape)
    pool.sighting(Phase.RUNNING)
    assert lab.site.leftovers() == {"ports": 1, "volumes": volumes}
    pool.clear()


def test_a_volume_that_takes_too_long_to_fill_is_not_left_behind(pool, lab):
    lab.site.slow_volumes(True)
    pool.launch(type=DISKLESS)
    until(lambda: lab.site.leftovers()["volumes"], 100)
    with pytest.raises(RefusedError, match="still making its volume"):
        pool.call("terminate", pool.sighting(Phase.QUEUED))
    failed = pool.sighting(Phase.ENDED)
    with pytest.raises(RefusedError, match="must go first"):
        pool.call("terminate", failed)
    lab.site.slow_volumes(False)

    def is_terminated():
        with contextlib.suppress(RefusedError):
            return pool.call("terminate", failed) is None

    until(is_terminated, 100)
    lab.await_nothing_left()


def test_a_refusal_says_what_is_to_blame(make):
    pool = make(networks={"inside": "private", "lost": "absent"})
    for shape, against, words in [
        ({"image": "absent"}, Blame.IMAGE, "no image absent"),
        ({"image": "twice"}, Blame.IMAGE, "give its id"),
        ({"image": "empty"}, Blame.IMAGE, "is queued"),
        ({"type": InstanceType("vast")}, Blame.SHAPE, "no flavour vast, only"),
        ({"network": "lost"}, Blame.SHAPE, "absent"),
    ]:
        found, said = pool.refusal(**shape)
        assert found == against and words in said
    for settings, words in [
        ({"network": "absent"}, "absent"),
        ({"network": None}, "Set the pool's network"),
        ({"key_name": "absent"}, "key_name"),
        ({"zone": "absent"}, "availability zone"),
        ({"security_groups": ["absent"]}, "absent"),
        ({"files": {"/etc/key": "/absent.key"}}, "/absent.key"),
        ({"ca_bundle": "/absent.pem"}, "/absent.pem"),
        ({"cloud": "absent"}, "has lab (set the pool's cloud"),
        ({"region": "absent"}, "absent"),
    ]:
        against, said = make(**settings).refusal()
        assert against == Blame.POOL and words in said
    pool.launch(network="inside")
    pool.sighting(Phase.RUNNING)


def test_a_quota_with_no_room_for_the_least_flavour_makes_the_pool_full(make, lab):
    pool = make(instance_types={"small": 0.1, "diskless": 0.4})
    lab.site.set_quota(1)
    against, said = pool.refusal(type=DISKLESS)
    assert against == Blame.SHAPE and "Quota exceeded for cores" in said
    pool.launch()
    pool.sighting(Phase.RUNNING)
    with pytest.raises(PoolFullError, match="Quota exceeded for cores"):
        pool.launch(2)


def test_flavours_are_described(pool):
    small, a100, vgpu = pool.call("describe", ("small", "a100", "vgpu"))
    assert small == InstanceType("small", 1, 2 * GIB) and (a100.gpus, vgpu.gpus) == (2, 1)
    with pytest.raises(RefusedError, match="no flavour vast"):
        pool.call("describe", ("small", "vast"))


def test_a_revoked_token_is_renewed_and_a_new_password_is_read(pool, lab):
    pool.launch()
    seen = pool.sighting(Phase.RUNNING)
    lab.site.set_password(inventory.PASSWORD)
    assert pool.call("list") == [seen]
    lab.site.set_password("changed")
    try:
        with pytest.raises(RefusedError, match="refuses the pool's credentials"):
            pool.call("terminate", seen)
        lab.log_in("changed")
        pool.clear()
    finally:
        lab.site.set_password(inventory.PASSWORD)


def test_another_projects_credentials_do_not_hide_the_machines(pool, make, lab):
    pool.launch()
    pool.sighting(Phase.RUNNING)
    lab.log_in(project=inventory.PROJECTS[1])
    with pytest.raises(RefusedError, match="its machines are in the project"):
        make().call("list")
    pool.clear()
    assert pool.sighting(Phase.ENDED).gone and make().call("list") == []


def test_a_cloud_out_of_reach_leaves_the_launch_open(make, lab):
    pool = make(auth=lab.log_in())
    with lab.unreachable(), pytest.raises(UnreachableError):
        pool.launch()
    with pytest.raises(UnreachableError):
        make(auth=lab.log_in() | {"auth_url": "http://127.0.0.1:1/v3"}).launch()
    pool.launch()
    pool.sighting(Phase.RUNNING)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"clouds:\n  a:\n    auth:\n      password: @hunter2\n", "not valid YAML at line 4"),
        (b"clouds:\n\ta: hunter2\n", "not valid YAML at line 2"),
        ("clouds: hunter2".encode("utf-16"), "not YAML in UTF-8"),
        (b"", "no OpenStack cloud"),
        (b"export OS_PASSWORD=hunter2\n", "not a valid mapping"),
        (b"clouds:\n- hunter2\n", "not laid out"),
        (json.dumps({"clouds": {"a": {}, "b": {}}}).encode(), "has a, b"),
        (b"clouds:\n  a:\n    auth:\n      password: hunter2\n", "auth_url"),
    ],
)
def test_a_faulty_clouds_yaml_is_named_and_no_password_is_repeated(make, lab, capfd, content, words):
    (path := lab.directory / "faulty.yaml").write_bytes(content)
    against, said = make(clouds_file=str(path)).refusal()
    assert against == Blame.POOL and words in said and "hunter2" not in said + capfd.readouterr().err


def test_a_missing_sdk_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "openstack", None)
    with pytest.raises(RefusedError, match=r"rota\[openstack\]"):
        kinds.engine(Place(kinds.parse("cloud", LEAST), "rota-a-", tmp_path, ())).list()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"auth": {"username": "ada"}}, "auth_url"),
        ({"auth": {"auth_url": "https://keystone"}, "cloud": "a"}, "either"),
        ({"clouds_file": "clouds.yaml"}, "full path"),
        ({"tags": {"rota-machine": "x"}}, "set by rota"),
        ({"image": "Ubuntu 24.04"}, "give its id"),
        ({"subnet": "a"}, "subnet"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(UsageError, match=words):
        kinds.parse("cloud", LEAST | settings)

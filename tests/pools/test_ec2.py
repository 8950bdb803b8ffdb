"""The kind `ec2`, against moto in a box. No machine boots here; that is in test_booting.py."""

import functools
import sys

import pytest

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.clouds import Blame, Cloud, InstanceType, Shape
from rota.model.cluster.pools import Phase, Sighting
from rota.pools import kinds
from rota.pools.contract import Place
from rota.pools.ec2.api import is_amazon
from rota.pools.ec2.launch_errors import blame

from engines import ec2
from engines.ec2.pool import IMAGE, LARGE, Pool

pytestmark = pytest.mark.xdist_group("ec2")
GPU = InstanceType("p3.2xlarge", gpus=1, price=3)


@pytest.fixture(scope="module")
def clouds(need):
    need(ec2)
    with ec2.Lab() as lab:
        yield lab


@pytest.fixture
def lab(clouds):
    clouds.never_booting()
    yield clouds
    clouds.reset()


@pytest.fixture
def make(lab):
    return functools.partial(Pool, lab)


@pytest.fixture
def pool(make):
    return make()


def tagged(request):
    return {value for key, value in request.items() if key.endswith(".ResourceType")}


def test_a_machine_is_tagged_at_launch_listed_and_terminated(make, lab):
    pool, other = make(tags={"project": "orbits"}), make()
    instance, theirs = pool.launch(), other.launch()
    assert instance.tags.items() >= {"project": "orbits", "rota-user": "ada", "Name": instance.name}.items()
    assert tagged(instance.request) == {"instance", "volume"}
    assert instance.request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert instance.request["BlockDeviceMapping.1.Ebs.DeleteOnTermination"] == "true"
    assert "MetadataOptions.HttpTokens" not in instance.request
    assert len(instance.user_data) < 6_000 and "PRIVATE" not in instance.user_data
    [seen] = pool.call("list")
    assert seen == Sighting(f"{pool.prefix}1", instance.id, Phase.RUNNING)
    pool.call("terminate", seen)
    [seen] = pool.call("list")
    assert (seen.phase, seen.gone, seen.reclaimed) == (Phase.ENDED, True, False)
    assert lab.queue() == [theirs.name]
    pool.call("terminate", seen)
    pool.call("terminate", Sighting(seen.name, "i-0123456789abcdef0", Phase.RUNNING))


def test_a_listing_has_every_page_and_every_state(pool, lab):
    states = ["pending", "running", "shutting-down", "stopping", "stopped", "error", "terminated"]
    for number, state in enumerate(states):
        lab.put(pool.launch(number), state)
    seen = sorted(pool.call("list"), key=lambda each: each.name)
    assert [each.phase for each in seen] == [Phase.QUEUED, Phase.RUNNING, *[Phase.ENDED] * 5]
    assert [each.gone for each in seen] == [False] * 6 + [True]
    assert {each.message for each in seen[2:]} == {"Server.InternalError: Internal error"}
    with lab.failing("AuthFailure", action="DescribeInstances", after=1), pytest.raises(RefusedError):
        pool.call("list")


def test_a_repeated_launch_makes_no_second_machine(pool, lab):
    with lab.listing_late():
        with lab.losing_replies(), pytest.raises(UnreachableError):
            pool.launch()
        assert not pool.call("list")
        pool.launch()
        pool.launch(secret="another")
    assert len(lab.instances()) == len(pool.call("list")) == 1


def test_a_refusal_after_a_lost_reply_is_not_sure(pool, lab):
    lab.losing_replies(times=1)
    lab.failing("AuthFailure", "The key was revoked", 401, after=1)
    with pytest.raises(UnreachableError, match="revoked"):
        pool.launch()
    assert len(lab.instances()) == 1


def test_twins_are_one_machine_until_both_have_gone(pool, lab):
    lab.ignoring_tokens()
    first, _, _ = pool.launch(), pool.launch(), pool.launch()
    lab.put(first, "terminated")
    [seen] = pool.call("list")
    assert (seen.phase, seen.gone) == (Phase.RUNNING, False)
    pool.call("terminate", seen)
    assert not lab.instances() and pool.call("list")[0].gone


def test_a_cloud_that_ignores_tags_at_launch_gets_them_afterwards(pool, lab):
    lab.ignoring_tags()
    with lab.failing("InvalidInstanceID.NotFound", action="CreateTags"), pytest.raises(UnreachableError):
        pool.launch()
    instance = pool.launch()
    assert [each.id for each in pool.call("list")] == [instance.id]


def test_a_spot_machine_is_asked_for_once_and_its_end_is_no_fault(pool, lab):
    instance = pool.launch(max_price=0.05, disk_bytes=(10 << 30) + 1)
    spot = {k.rpartition(".")[2]: v for k, v in instance.request.items() if ".SpotOptions." in k}
    assert (float(spot["MaxPrice"]), spot["SpotInstanceType"]) == (0.05, "one-time")
    assert "spot-instances-request" in tagged(instance.request)
    assert instance.request["BlockDeviceMapping.1.Ebs.VolumeSize"] == str(15 + 11)
    lab.reclaim(instance)
    [seen] = pool.call("list")
    assert seen.gone and seen.reclaimed


def test_groups_are_found_by_name_in_the_network_that_a_job_wants(make, lab):
    (usual, usual_group), (private, private_group) = lab.network(), lab.network()
    networks = {"private": private, "bare": lab.network(group="others")[0]}
    pool = make(subnet=usual, networks=networks, security_groups=["workers"], zone="us-east-1b", imdsv2=True)
    assert pool.refusal(network="bare")[0] == pool.refusal(network="unknown")[0] == Blame.SHAPE
    assert make(subnet=usual, security_groups=["absent"]).refusal()[0] == Blame.POOL
    asked = pool.launch(1).request, pool.launch(2, network="private").request
    found = [(each["SubnetId"], each["SecurityGroupId.1"]) for each in asked]
    assert found == [(usual, usual_group), (private, private_group)]
    assert asked[0]["MetadataOptions.HttpTokens"] == "required"
    asked = make(security_groups=["default"], zone="us-east-1b", key_name="mine").launch().request
    found = asked["SecurityGroup.1"], asked["Placement.AvailabilityZone"], asked["KeyName"]
    assert found == ("default", "us-east-1b", "mine")


def test_a_refusal_says_what_is_to_blame_in_the_clouds_words(pool, make, lab):
    against, said = pool.refusal(image=ec2.UNKNOWN_IMAGE)
    assert against == Blame.IMAGE and ec2.UNKNOWN_IMAGE in said
    assert pool.refusal(image="ubuntu")[0] == Blame.IMAGE
    assert pool.refusal(type=InstanceType("m6g.large"))[0] == Blame.SHAPE
    with lab.without_capacity():
        assert pool.refusal() == (Blame.SHAPE, "InsufficientInstanceCapacity: There is not enough capacity")
    with lab.failing("VcpuLimitExceeded", "Too many"):
        assert pool.refusal() == (Blame.POOL, "VcpuLimitExceeded: Too many")
    for settings, words in [
        ({"setup": ["true " + "x" * 16_000]}, "16,384"),
        ({"profile": "absent"}, "absent"),
        ({"files": {"/etc/key": "/absent.key"}}, "/absent.key"),
        ({"ca_bundle": "/absent.pem"}, "/absent.pem"),
    ]:
        against, said = make(**settings).refusal()
        assert against == Blame.POOL and words in said


@pytest.mark.parametrize(
    ("code", "message", "cloud_options", "expected"),
    [
        ("AuthFailure", "The credentials are wrong", {"stock": False}, Blame.POOL),
        ("AuthFailure", "Not authorized for images: [ami-1]", {}, Blame.IMAGE),
        ("OptInRequired", "To use this AWS Marketplace product", {}, Blame.IMAGE),
        ("InvalidKeyPair.NotFound", "", {}, Blame.POOL),
        (
            "InvalidParameterValue",
            "Value (x) for parameter iamInstanceProfile.name is invalid",
            {},
            Blame.POOL,
        ),
        ("UnauthorizedOperation", "", {}, Blame.POOL),
        ("UnauthorizedOperation", "", {"stock": False}, Blame.SHAPE),
        ("VcpuLimitExceeded", "", {"stock": False}, Blame.POOL),
        ("VcpuLimitExceeded", "", {"type": GPU}, Blame.SHAPE),
        ("VolumeLimitExceeded", "", {"disk_bytes": 1 << 40}, Blame.SHAPE),
        ("MaxSpotInstanceCountExceeded", "", {"max_price": 1}, Blame.SHAPE),
        ("SpotMaxPriceTooLow", "", {"max_price": 0.01}, Blame.SHAPE),
        ("InvalidSubnetID.NotFound", "", {}, Blame.POOL),
        ("InvalidSubnetID.NotFound", "", {"network": "private"}, Blame.SHAPE),
        ("SomethingNew", "", {}, Blame.SHAPE),
    ],
)
def test_the_pool_is_blamed_only_for_what_no_cloud_options_can_cause(code, message, cloud_options, expected):
    shape = Shape(**{"type": LARGE, "image": IMAGE} | cloud_options)
    assert blame(code, message, shape, Cloud((GPU, LARGE))) == expected


@pytest.mark.parametrize(("code", "status"), [("InternalError", 500), ("RequestLimitExceeded", 503)])
def test_a_passing_failure_is_tried_again_and_a_lasting_one_leaves_the_launch_open(pool, lab, code, status):
    with lab.failing(code, status=status), pytest.raises(UnreachableError, match=code):
        pool.launch()
    with lab.failing(code, status=status, times=1):
        pool.launch()
    assert len(lab.instances()) == 1


def test_a_silent_or_absent_cloud_leaves_the_launch_open(make, lab):
    impatient = "from rota.pools.ec2 import api as a; a._READ_S = 1; kind._api._connect(); a._READ_S = 14"
    with lab.hanging(), pytest.raises(UnreachableError, match="timeout"):
        make(before=impatient).launch()
    with pytest.raises(UnreachableError, match="no answer"):
        make(endpoint_url="http://127.0.0.1:1").launch()


@pytest.mark.parametrize(
    ("code", "status"), [("RequestExpired", 400), ("ExpiredToken", 400), ("AuthFailure", 401)]
)
def test_keys_that_have_expired_are_read_again(make, lab, code, status):
    path = lab.directory / "credentials"
    keys = "[session]\naws_access_key_id = {}\naws_secret_access_key = b\naws_session_token = c\n"
    path.write_text(keys.format("OLD"))
    pool = make(before=f"import os; os.environ['AWS_SHARED_CREDENTIALS_FILE'] = '{path}'", profile="session")
    pool.launch()
    [seen] = pool.call("list")
    with lab.failing(code, status=status, action=None, key="OLD"):
        with pytest.raises(RefusedError, match=code):
            pool.call("terminate", seen)
        path.write_text(keys.format("NEW"))
        pool.call("terminate", seen)
    assert not lab.instances()


def test_types_are_described(pool):
    small, gpu, arm = pool.call("describe", ("t2.micro", "g4dn.xlarge", "m6g.large"))
    assert small == InstanceType("t2.micro", 1, 1 << 30)
    assert (gpu.gpus, gpu.gpu_memory_bytes, arm.arch) == (1, 16 << 30, "aarch64")
    with pytest.raises(RefusedError, match=r"m5\.vast"):
        pool.call("describe", ("m5.large", "m5.vast"))


def test_last_words_never_fail(pool, lab):
    instance = pool.launch()
    assert pool.call("last_words", f"{pool.prefix}9") == ""
    with lab.failing("UnauthorizedOperation", action="GetConsoleOutput"):
        assert pool.call("last_words", instance.name) == ""


STUBBED = """
from botocore.stub import ANY, Stubber
stubber = Stubber(kind._api._connect())
stubber.add_response("describe_images", {{"Images": [{image}]}})
expected = dict.fromkeys("ClientToken ImageId InstanceType MinCount MaxCount UserData".split(), ANY) | {{
    "InstanceInitiatedShutdownBehavior": "terminate",
    "IamInstanceProfile": {{"Name": "workers"}},
    "MetadataOptions": {{"HttpEndpoint": "enabled", "HttpTokens": "required"}},
    "TagSpecifications": [{{"ResourceType": "instance", "Tags": ANY}}],
}}
stubber.add_client_error("run_instances", "SpotMaxPriceTooLow", expected_params=expected)
stubber.activate()
"""


@pytest.mark.parametrize(
    ("image", "cloud_options", "expected"),
    [
        ({"State": "pending"}, {}, (Blame.IMAGE, "is pending")),
        ({"Platform": "windows"}, {}, (Blame.IMAGE, "Windows")),
        ({"RootDeviceType": "instance-store"}, {"disk_bytes": 1}, (Blame.SHAPE, "no root volume")),
        ({"RootDeviceType": "instance-store"}, {}, (Blame.SHAPE, "SpotMaxPriceTooLow")),
    ],
)
def test_an_image_must_be_usable_and_one_without_volumes_has_none_tagged(
    make, image, cloud_options, expected
):
    pool = make(before=STUBBED.format(image=image), imdsv2=True, instance_profile="workers")
    against, said = pool.refusal(**cloud_options)
    assert against == expected[0] and expected[1] in said


def test_amazon_is_known_by_its_address():
    assert is_amazon("https://ec2.eu-west-1.amazonaws.com") and is_amazon("https://ec2.us-east-2.api.aws")
    assert not is_amazon("https://cloud.example:8773/amazonaws.com")


def test_a_missing_boto3_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "boto3", None)
    spec = kinds.parse("cloud", {"kind": "ec2", "instance_types": "m5.large", "image": IMAGE})
    with pytest.raises(RefusedError, match=r"rota\[ec2\]"):
        kinds.engine(Place(spec, "rota-a-", tmp_path, ())).list()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"access_key_id": "a"}, "go together"),
        ({"access_key_id": "a", "secret_access_key": "b", "profile": "c"}, "either"),
        ({"endpoint_url": "cloud.example:8773"}, "https://"),
        ({"tags": {"rota-pool": "x"}}, "set by rota"),
        ({"files": {"etc/key": "/key"}}, "on the machine"),
        ({"files": {"/etc/key": "key"}}, "on the server"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(UsageError, match=words):
        kinds.parse("cloud", {"kind": "ec2", "instance_types": "m5.large", "image": IMAGE} | settings)

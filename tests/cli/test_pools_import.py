"""`rota pools import`, whose output the server's own reader must accept."""

import json
import tomllib
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from rota.cli.main import rota
from rota.model.cluster.clouds import Condor, InstanceType
from rota.pools import kinds
from rota.pools.condor_demand.condor_startd import aliases

RESOURCES = """\
# Our clouds
[amazon]
cloud_type: AmazonEC2
host: ec2.eu-west-1.amazonaws.com
vm_slots: 20
access_key_id: AKIDEXAMPLE
secret_access_key: 50%(of)s+a#b;c/=
security_group: workers, ssh
priority: 2

[campus]
cloud_type: Eucalyptus
host: euca.example.org
secure_connection: false
vm_slots: 8
cpu_cores: 4
memory: 4096, 8192
storage: 500
cpu_archs: x86, x86_64
networks: private, public
total_cpu_cores: 32
vm_keep_alive: 30
boot_timeout: 600
key_name: ops
placement_zone: north
password: hunter2
vm_slot: 3

[science]
cloud_type: Nimbus
host: nimbus.example.org

[old]
cloud_type: AmazonEC2
enabled: false
"""
SETTINGS = """\
[global]
condor_webservice_url: http://cm.example.org:8080
condor_register_time_limit: 20
vm_lifetime: 1440
graceful_shutdown: false
high_priority_job_support: true
ban_min_track: 5
job_ban_timeout: 90
cert_file: /etc/grid/host.pem
cert_file_on_vm: /etc/vm.pem
key_file: host.key
ca_root_certs: /etc/ca/a.0,
    /etc/ca/b.0:/etc/grid/b.0
scheduler_interval: 5
[job]
default_VMAMI: euca.example.org:emi-1, ami-2
default_VMInstanceType: m1.small
default_VMMem: 1024
[logging]
log_level: INFO
"""
ONE = "[a]\ncloud_type: AmazonEC2\n"


@pytest.fixture
def run(tmp_path):
    def run(*contents, options=(), status=0):
        paths = [tmp_path / name for name in ("cloud_resources.conf", "cloud_scheduler.conf")][
            : len(contents)
        ]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        done = CliRunner().invoke(
            rota, ["pools", "import", *map(str, paths), *options], catch_exceptions=False
        )
        assert done.exit_code == status, done.stderr
        tables = json.loads(done.stdout) if "--json" in options else tomllib.loads(done.stdout)
        specs = {name: kinds.parse(name, table) for name, table in tables.get("pools", {}).items()}
        return SimpleNamespace(specs=specs, out=done.stdout, err=done.stderr)

    return run


def test_each_cloud_with_ec2s_interface_becomes_a_pool(run):
    options = "--collector", "cm:9618", "--instance-types", "m5.large=0.1,m5.xlarge=0.2", "--image", "ami-1"
    done = run(RESOURCES, options=options)
    amazon, campus = done.specs.values()
    assert amazon.options == {
        "endpoint_url": "https://ec2.eu-west-1.amazonaws.com",
        "region": "eu-west-1",
        "access_key_id": "AKIDEXAMPLE",
        "secret_access_key": "50%(of)s+a#b;c/=",
        "security_groups": ["workers", "ssh"],
    }
    assert (amazon.max_machines, amazon.priority, campus.priority) == (20, -2, 0)
    assert amazon.cloud.types == (InstanceType("m5.large", price=0.1), InstanceType("m5.xlarge", price=0.2))
    assert (amazon.cloud.demand, amazon.cloud.images) == (Condor("cm:9618"), {"": "ami-1"})
    url = "http://euca.example.org:8773/services/Eucalyptus"
    assert campus.options == {"endpoint_url": url, "key_name": "ops", "zone": "north"}
    cloud = campus.cloud
    assert (cloud.max_cpus, cloud.max_memory_bytes, cloud.max_disk_bytes) == (32, 12 << 30, 500 << 30)
    assert (campus.idle_timeout_s, campus.join_timeout_s, list(cloud.networks)) == (
        1800,
        600,
        ["private", "public"],
    )
    assert "fill in" not in done.err and "set image" not in done.err
    assert run(RESOURCES, options=[*options, "--json"]).specs == done.specs


def test_an_openstack_cloud_is_reached_by_its_own_interface(run):
    resources = """\
[native]
cloud_type: OpenStackNative
auth_url: https://keystone.example.org:5000/v2.0/
username: ada
password: hunter2
tenant_name: orbits
user_domain_name: campus
regions: north
networks: inside, outside
security_group: workers
vm_slots: 4

[through-ec2]
cloud_type: OpenStack
host: nova.example.org
access_key_id: AKIDEXAMPLE
secret_access_key: hunter3
"""
    done = run(resources, "[job]\ndefault_VMAMI: keystone.example.org:debian, nova.example.org:alma")
    native, other = done.specs.values()
    assert (native.kind, other.kind, native.max_machines) == ("openstack", "openstack", 4)
    auth = {"auth_url": "https://keystone.example.org:5000/v3", "username": "ada", "password": "hunter2"}
    auth |= {"project_name": "orbits", "user_domain_name": "campus", "project_domain_name": "Default"}
    assert native.options == {
        "auth": auth,
        "region": "north",
        "network": "inside",
        "security_groups": ["workers"],
    }
    assert native.cloud.networks == {"inside": "inside", "outside": "outside"}
    assert (native.cloud.images, other.cloud.images) == ({"": "debian"}, {"": "alma"})
    assert aliases(native) == ("native", "keystone.example.org")
    assert other.options == {"cloud": "FILL-IN"} and "through-ec2: fill in cloud" in done.err
    assert "host, access_key_id, secret_access_key: not carried over" in done.err
    assert "native: the output holds secret keys" in done.err and "hunter" not in done.err


def test_it_names_what_is_lost_changed_or_missing_and_repeats_no_secret(run):
    said = run(RESOURCES).err
    for words in (
        *("[science] is left out", "kind `command`", "[old] is left out", "priority 2 became -2"),
        *("cpu_cores is not carried over: it counts the cores of one worker", "an entry for each worker"),
        *(
            "cpu_archs is not",
            "password is not",
            "vm_slot is not carried over: it is unknown; was vm_slots meant?",
        ),
        *("amazon, campus: fill in collector", "fill in instance_types", "their prices", "set image"),
        "amazon: the output holds secret keys",
    ):
        assert words in said
    assert "hunter2" not in said and "50%" not in said
    assert "secret" not in run(ONE).err


def test_the_schedulers_own_settings_go_to_every_pool(run):
    done = run(RESOURCES, SETTINGS)
    amazon, campus = done.specs.values()
    assert amazon.cloud.demand == Condor("cm.example.org", high_priority=True)
    assert (amazon.join_timeout_s, campus.join_timeout_s, amazon.lifetime_s) == (1200, 600, 86_400)
    assert (amazon.cloud.hard, amazon.cloud.ban_after, amazon.cloud.ban_s) == (True, 5, 5400)
    assert (amazon.cloud.images, campus.cloud.images) == ({"": "ami-2"}, {"": "emi-1"})
    assert campus.cloud.types == (InstanceType("m1.small"),)
    assert campus.options["files"] == {
        "/etc/vm.pem": "/etc/grid/host.pem",
        "/etc/ca/a.0": "/etc/ca/a.0",
        "/etc/grid/b.0": "/etc/ca/b.0",
    }
    for key in ("key_file", "scheduler_interval", "default_vmmem", "log_level"):
        assert f"{key} is not carried over" in done.err


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + RESOURCES.replace("\n", "\r\n"),
        RESOURCES.replace("\n", "\r"),
        RESOURCES.replace(": ", " = "),
        RESOURCES.replace("cloud_type: AmazonEC2", "Cloud_Type:amazonec2").replace("false", "No"),
        RESOURCES.replace("\n", " ; a remark\n").replace("[campus]", "[ campus ]"),
        RESOURCES.replace("\n", "\n\t").rstrip(),
        RESOURCES.replace("ops", '"ops"').replace("4096, ", "4096,\n  "),
    ],
    ids=["windows", "cr", "equals", "case", "comments", "indented", "quotes"],
)
def test_the_way_a_file_was_saved_changes_nothing(run, saved):
    assert run(saved) == run(RESOURCES)


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ("", {"region": "us-east-1"}),
        ("host: ec2.amazonaws.com", {"endpoint_url": "https://ec2.amazonaws.com", "region": "us-east-1"}),
        ("host: ec2.amazonaws.com\nregions: eu-north-1, us-west-2", {"region": "eu-north-1"}),
        ("host: http://cloud:81/ec2", {"endpoint_url": "http://cloud:81/ec2"}),
    ],
)
def test_the_endpoint_agrees_with_the_region(run, lines, options):
    assert run(ONE + lines).specs["a"].options == options


def test_a_name_that_no_pool_may_have_is_changed_and_said_to_be(run):
    done = run(ONE.replace("[a]", "[Zürich cloud (2)]") + ONE.replace("[a]", "[b.org]"))
    assert list(done.specs) == ["Z-rich-cloud-2", "b.org"] and "+TargetClouds" in done.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no section with a cloud_type"),
        (SETTINGS, "name cloud_resources.conf first"),
        (ONE + ONE, "line 3 starts a second [a]"),
        (ONE + ONE.replace("[a]", "[A]"), "would both be the pool"),
        (ONE + "[b]\nhost: b", "[b] has no cloud_type"),
        (ONE + "Cloud_type: Nimbus", "line 3 gives cloud_type again"),
        ("password: hunter2\n" + ONE, "line 1 comes before"),
        (ONE + "password hunter2", "line 3 is neither"),
        (ONE + "key_name: ops\n  vm_slots: 2", "indented"),
        (ONE + "key_name:\n  vm_slots: 2", "indented"),
        (ONE + "vm_slots: ten", "vm_slots in [a] holds 'ten'"),
        (ONE + "vm_slots: 1,000", "thousands separator"),
        (ONE + "memory: 16,384", "thousands separator"),
        (ONE + "storage: 2,500", "thousands separator"),
        (ONE + "enabled: perhaps", "not true or false"),
        (ONE + "host: two words", "not a host's name"),
        (ONE + "secret_access_key: hunter2", "only one of"),
        ("[a]\ncloud_type: OpenStackNative\npassword: hunter2", "needs an auth_url"),
        (ONE.encode("utf-16"), "UTF-8"),
        (ONE.encode() + b"# caf\xe9", "UTF-8"),
        (ONE + "#" * 2**20, "too large"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(run, content, cause):
    done = run(content, status=2)
    assert cause in done.err and "hunter2" not in done.err and not done.out


@pytest.mark.parametrize(
    "option", ["--collector=a b", "--image=a b", "--instance-types=a=1,b", "--instance-types=a=free"]
)
def test_an_option_that_the_server_would_refuse_is_refused(run, option):
    assert not run(ONE, options=[option], status=2).out


def test_it_fails_if_no_pool_results_or_the_file_is_missing(run, tmp_path):
    done = run("[a]\ncloud_type: Nimbus", status=1)
    assert "kind `command`" in done.err and not done.out
    done = CliRunner().invoke(rota, ["pools", "import", str(tmp_path / "absent")])
    assert done.exit_code == 2 and "cannot read" in done.stderr

"""A real server, moto's EC2 API, and real agents booted from each instance's user data."""

import json
import re
import subprocess
import sys

import pytest

from engines import ec2
from support.clusters import ROTA, gate, lines, until

pytestmark = pytest.mark.xdist_group("clouds")


@pytest.fixture(scope="module")
def clouds(need):
    need(ec2)
    with ec2.Lab() as lab:
        yield lab


@pytest.fixture
def head(clouds):
    clouds.machines_have(python=True)  # sending them one is costly, and tests/pools/test_booting.py does that
    head = ec2.Head(clouds)
    yield head
    head.close()


def serve(head):
    head.server = head.spawn("server", "--listen", f"{head.lab.box.address}:7682", stdout=subprocess.PIPE)
    assert head.server.stdout.readline().startswith("rota agent")


def as_other(head, name="other"):
    """Runs rota as another Unix account, which has logged in."""
    token = head.rota("users", "add", name).stdout.split()[-1]

    def rota(*arguments):
        command = [*head.lab.box.enter("other"), f"ROTA_TOKEN={token}", *ROTA, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return rota


_PRYING = """
for file in $(find /etc/site /home /opt /root /run /tmp /var/lib/cloud /var/log -type f -readable) \\
        /proc/[0-9]*/cmdline /proc/[0-9]*/environ; do
    grep -ahoE 'sesame-[a-z]+|rota-join-[[:alnum:]_-]{{20}}' $file
done 2> /dev/null | sort -u
find /tmp -name 'enrolment.json' 2> /dev/null
id -un; stat -c %U /proc/[0-9]* 2> /dev/null | sort -u; kill -0 $(cat {shared}/pid) 2> /dev/null || echo refused
"""
_CALLING = """
import getpass, rota

with rota.Executor(pool="east") as executor:
    print(executor.submit(getpass.getuser).result())
"""


def test_users_who_share_a_machine_have_accounts_that_keep_them_apart(head, clouds):
    serve(head)
    clouds.box.shell(
        f"cd {head.cwd}; echo sesame-key > key; echo sesame-open > open; chmod 600 key; chmod 644 open",
        "tester",
    )
    files = {f"/etc/site/{name}": str(head.cwd / name) for name in ("key", "open")}
    head.add_pool(shared=True, max_machines=1, idle_timeout="5m", files=files, setup=[": sesame-setup"])
    other, shared = as_other(head), clouds.shared
    keeping = (
        f"echo sesame-file | tee ~/file $TMPDIR/file file; echo $$ > {shared}/pid; {gate(shared / 'pried')}"
    )
    job = head.submit(keeping, "--pool", "east", "--env", "KEY=sesame-variable")
    until(lambda: lines(shared / "pid"), 100)
    seen = other("run", "--pool", "east", "--", "sh", "-c", _PRYING.format(shared=shared))
    assert seen.split() == ["sesame-open", "rota-other", "rota-other", "refused"]
    (shared / "pried").touch()
    head.rota("wait", job)
    assert head.rota(head.script(_CALLING), program=[sys.executable]).stdout == "rota-tester\n"
    for name, account in [("daemon", "rota-daemon"), ("Ada.L@uni", "rota_[0-9a-f]{24}")]:
        assert re.fullmatch(account, as_other(head, name)("run", "--pool", "east", "--", "id", "-un"))
    assert [node["name"] for node in head.json("nodes") if node["isolated"]] == ["east-1"]


def test_two_users_images_boot_on_two_clouds_and_none_is_left_though_the_server_is_killed_mid_launch(
    head, clouds
):
    serve(head)
    head.add_pool("east", max_machines=1), head.add_pool("west", max_machines=1)
    other, images = as_other(head), clouds.images
    say = "echo $(cat /etc/image-id) ${ROTA_NODE%-*}"
    with clouds.hanging():
        own = head.submit(say, "--array", "1-3", "--image", f"east={images['east'][1]}")
        theirs = other(
            "submit", "--array", "1-3", "--image", f"west={images['west'][1]}", "--", "sh", "-c", say
        )
        until(lambda: len(clouds.instances()) == 2, 100)
        assert [machine["reached"] for machine in head.json("pools", "--machines")] == ["asked"] * 2
        head.server.kill()
        head.server.wait()
    serve(head)
    head.rota("wait", own), other("wait", theirs)
    assert head.rota("logs", own).stdout.count(f"{images['east'][1]} east\n") == 3
    assert other("logs", theirs).count(f"{images['west'][1]} west") == 3
    until(lambda: not clouds.instances() and not head.json("pools", "--machines"), 100)
    made = [
        each for each in clouds.instances(ended=True) if each.image in (images["east"][1], images["west"][1])
    ]
    assert sorted((each.cloud, each.tags["rota-user"]) for each in made) == [
        ("east", "tester"),
        ("west", "other"),
    ]
    spent = {row["user"]: row["spent"] for row in json.loads(other("usage", "--json"))}
    assert spent.keys() == {"tester", "other"} and all(
        0.1 / 61 < amount < 0.1 / 12 for amount in spent.values()
    )
    assert "SPENT" in head.rota("usage").stdout and "SPENT" in head.rota("pools").stdout


def test_a_launch_that_the_cloud_never_got_is_asked_for_again_under_the_same_name(head, clouds):
    head.add_pool(max_machines=1)
    with clouds.failing("Unavailable", status=503):
        job = head.submit("echo $ROTA_NODE", "--cloud", "east")
        until(lambda: "Unavailable" in (head.json("show", job)["message"] or ""), 100)
    head.rota("wait", job)
    assert head.rota("logs", job).stdout == "east-1\n"


def test_a_reclaimed_spot_machines_task_runs_again_and_down_destroys_busy_machines(head, clouds):
    head.add_pool(instance_types=["m5.xlarge", "m5.large"])
    job = head.submit(gate(), "--max-price", "0.05", "--cloud", "east")
    until(lambda: head.json("show", job)["state"] == "running", 100)
    [first] = clouds.instances()
    assert first.spot and first.type == "m5.large"
    clouds.reclaim(first)
    until(lambda: [a["cause"] for a in head.json("show", job)["attempts"]] == ["node_lost", None], 120)
    with clouds.failing("UnauthorizedOperation", action="TerminateInstances"), clouds.never_booting():
        head.submit("true", "--cloud", "east")
        until(lambda: len(clouds.instances()) == 2, 100)
        [stuck] = [each for each in clouds.instances() if not each.spot]
        said = head.rota("down", "--machines", status=1).stdout
        assert stuck.id in said and "UnauthorizedOperation" in said
    head.rota("down", "--machines")
    assert not clouds.instances()


def test_an_unknown_image_is_banned_and_its_job_held_until_it_gets_another(head, clouds):
    head.add_pool(ban_after=1)
    job = head.submit("cat /etc/image-id", "--image", ec2.UNKNOWN_IMAGE)
    until(lambda: head.json("show", job)["state"] == "held", 100)
    assert f"has banned the image {ec2.UNKNOWN_IMAGE}" in head.rota("why", job).stdout
    assert ec2.UNKNOWN_IMAGE in head.rota("pools", "bans").stdout
    assert "lifted 1 ban" in head.rota("pools", "bans", "--clear", ec2.UNKNOWN_IMAGE).stderr
    assert not json.loads(head.rota("pools", "bans", "--json").stdout)
    head.rota("alter", job, "--image", clouds.images["east"][1])
    head.rota("release", job), head.rota("wait", job)
    assert head.rota("logs", job).stdout.strip() == clouds.images["east"][1]


def test_the_next_cloud_helps_one_without_capacity_and_a_test_goes_through_every_step(head, clouds):
    head.add_pool("east", priority=1), head.add_pool("west")
    with clouds.without_capacity(cloud="east"):
        said = head.rota("run", "--cloud", "east,west", "--", "sh", "-c", "echo $ROTA_NODE").stdout
    assert said.startswith("west-")
    assert all(step["passed"] for step in json.loads(head.rota("pools", "test", "east", "--json").stdout))
    refusal = head.rota("submit", "--instance-type", "p9.huge", "--", "true", status=1).stderr
    assert "pool east has no instance type p9.huge, only m5.large" in refusal

"""Reading and steering a real HTCondor pool, whose machines run the script that a cloud's would."""

import itertools
import subprocess
from pathlib import Path

import pytest

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.clouds import Cloud, CloudOptions, Condor, InstanceType, Shape
from rota.model.cluster.demand import Load, Need, QueueDemand
from rota.model.cluster.pools import PoolSpec
from rota.model.jobs.job import Constraints, JobPolicy, Resources
from rota.pools.condor_demand import condor_startd
from rota.pools.condor_demand.condor_queue import CondorQueue
from rota.pools.contract import Boot, Order, Place

from engines import htcondor as labs
from engines.box import PATH, Box
from engines.lab_python import LabPython
from support.clusters import gate, until

pytestmark = pytest.mark.xdist_group("condor_queue")
MB = 2**20
TYPED = 'requirements = VMType =?= "sim"'
ON_A_CLOUD = "requirements = RotaMachine =!= undefined"  # keeps a job off the lab's own node
_numbers = itertools.count()


@pytest.fixture(scope="module")
def engine(need):
    need(labs)
    with labs.Site() as site:
        yield site


@pytest.fixture
def site(engine):
    yield engine
    engine.clear()


def ask(site, method, *arguments, account="tester", **settings):
    queue = CondorQueue(Condor(**{"collector": Box.address} | settings))
    if account == "tester":
        return site.python.call(getattr(queue, method), *arguments)
    with LabPython.start(site.box.enter(account)) as python:
        return python.call(getattr(queue, method), *arguments)


def script(name, owner="other", idle_timeout_s=300, **shape):
    cloud = Cloud((), demand=Condor(Box.address))
    options = {"endpoint_url": "https://ec2.example.org:8773/services"}
    spec = PoolSpec("East", "ec2", idle_timeout_s=idle_timeout_s, options=options, cloud=cloud)
    shape = Shape(**{"type": InstanceType("m1.big", 4), "image": "ami-1"} | shape)
    boot = Boot(shape, owner, 4_000 * MB, (), Path(), "the-secret")
    return condor_startd.script(Place(spec, "", Path(), ()), Order(name, "the-token", (), boot))


@pytest.fixture
def boot(site):
    machines = []

    def boot(setup="", **settings):
        name = f"rota-ab12-{next(_numbers)}"
        code = f"{site.image(site.token.parent)}\n{setup}\n{script(name, **settings)}"
        machine = subprocess.Popen([*site.box.enter("root"), "sh", "-c", code], env={"PATH": PATH})
        machine.name, machine.load = name, lambda: ask(site, "queue_demand").loads.get(name)
        machines.append(machine)
        until(lambda: machine.load() and f"{name}@" in site.box.shell("condor_status -master -af Name"))
        return machine

    yield boot
    site.clear()
    for machine in machines:
        if machine.poll() is None:
            ask(site, "drain", machine.name)
        machine.wait(30)
    site.box.shell("rm -rf /var/tmp/machine.*")


def test_every_attribute_is_read_however_it_is_spelled(site):
    job = site.submit(
        'requirements = Name != "VMType == 1" && "Sim 2" =?= target.vmtype',
        '+vmami = "EC2.example.org:ami-1, west : ami-2,ami-3"',
        '+VMInstanceType = "m1.big"',
        *('+VMCPUArch = "x86"', "+VMCPUCores = 2", '+VMMEM = " 3000 "', '+VMStorage = "20"'),
        *('+VMNetwork = "private"', '+VMMaximumPrice = "12.5"', "+VMKeepAlive = 3", '+VMHighPriority = "1"'),
        *('+TargetClouds = "East, west"', '+VMName = "a|b;\tc"', "priority = 7", "request_gpus = 1"),
    )
    images = ("", "ami-3"), ("ec2.example.org", "ami-1"), ("west", "ami-2")
    cloud_options = CloudOptions(
        images, (("", "m1.big"),), "private", 20 << 30, ("east", "west"), 0.125, 180, "Sim 2"
    )
    where = Constraints(labels=("arch=x86_64",), cloud_options=cloud_options)
    policy = JobPolicy(Resources(2, 3_000 * MB, 1), constraints=where, priority=7, urgent=True)
    assert ask(site, "queue_demand", high_priority=True) == QueueDemand(
        [Need("other", policy, 1, (job,))], {}
    )
    assert not ask(site, "queue_demand", schedd="main@cluster").needs[0].policy.urgent


def test_like_jobs_of_one_owner_are_one_need_in_the_order_of_the_queue(site):
    first = site.submit(TYPED, "+VMMem = 512", count=11)
    mine = site.submit(TYPED, account="tester")
    last = site.submit(TYPED, '+VMMem = "512"', '+VMMaximumPrice = "0"', '+VMNetwork = ""')
    policy = JobPolicy(
        Resources(1, 512 * MB), constraints=Constraints(cloud_options=CloudOptions(vm_type="sim"))
    )
    jobs = (*(f"{first[:-2]}.{process}" for process in range(11)), last)
    assert ask(site, "queue_demand").needs == [
        Need("other", policy, 12, jobs),
        Need("tester", policy, 1, (mine,)),
    ]


def test_only_idle_jobs_that_ask_for_a_cloud_are_demand(site):
    assert ask(site, "queue_demand") == QueueDemand([], {})
    site.submit("requirements = false")
    site.submit("requirements = false && VMType =?= undefined")
    site.submit(TYPED, "hold = true")
    site.submit(TYPED, "universe = local")
    site.submit(TYPED, "universe = scheduler")
    site.submit(TYPED, "batch_name = rota-0a1b2c-7")
    job = site.submit("requirements = false", "+VMMem = 1")
    assert [need.jobs for need in ask(site, "queue_demand").needs] == [(job,)]


def test_an_unreadable_job_has_a_flaw_and_spoils_no_other(site):
    flaws = {
        '+VMMem = "2 GB"': '+VMMem is "2 GB", and not a number',
        "+VMCPUCores = -2": "+VMCPUCores is -2",
        "+VMCPUCores = 10000000": "cpus must be",
        "+VMStorage = 1e99": "out of range",
        "+VMAMI = ami-1": "+VMAMI is the expression ami - 1 (give a number, or text in double quotes)",
        '+VMAMI = "ami-1, ami-2"': "more than one value",
        '+VMInstanceType = "$(DOLLAR)(reboot)"': "cannot name a cloud's instance type",
        '+VMJobPerCore = "perhaps"': "not true, false",
        '+VMLoc = "http://example.org/image"': "Nimbus",
        'requirements = VMType == "$(DOLLAR)(START)"': "cannot be a VMType",
    }
    jobs = {site.submit(TYPED, line): flaw for line, flaw in flaws.items()}
    good = site.submit(TYPED, '+VMName = "x"')
    found = {need.jobs[0]: need.flaw for need in ask(site, "queue_demand").needs}
    assert found.pop(good) is None and found.keys() == jobs.keys()
    for job, flaw in jobs.items():
        assert flaw in found[job]


def test_a_query_that_fails_is_no_empty_queue(site):
    with site.unreachable(), pytest.raises(UnreachableError, match=r"condor_q failed.*gone@cluster"):
        ask(site, "queue_demand")
    with pytest.raises(UnreachableError, match="no record of schedd"):
        ask(site, "queue_demand", schedd="gone@cluster")
    for call in (["queue_demand"], ["drain", "rota-ab12-0"]):
        with pytest.raises(UnreachableError, match=r"condor_status failed.*Failed to connect"):
            ask(site, *call, collector="127.0.0.1:1")


def test_an_answer_that_is_cut_short_is_none(tmp_path, monkeypatch):
    (tmp_path / "condor_status").write_text("#!/bin/sh\nprintf '\"rota-ab12-1\"|'")
    (tmp_path / "condor_status").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnreachableError, match="cannot read"):
        CondorQueue(Condor("127.0.0.1")).queue_demand()


def test_only_the_idle_jobs_that_are_named_are_held(site):
    running, cluster = site.submit(), site.submit(TYPED, count=1_000)[:-2]
    until(lambda: site.job(running, "JobStatus") == "2")
    named = [f"{cluster}.{process}" for process in (1, *range(0, 1_000, 2))]
    reason = '-all "no" $(cloud) has\\ it'
    for _ in range(2):
        ask(site, "hold", [running, "99999.0", *named], reason + "\n")
    assert site.job(running, "JobStatus") == "2"
    assert site.job(named[-1], "HoldReason").startswith("-all 'no' $(cloud) has/ it ")
    [left] = ask(site, "queue_demand").needs
    assert left.jobs == tuple(f"{cluster}.{process}" for process in range(3, 1_000, 2))
    with pytest.raises(UsageError, match="not the id"):
        ask(site, "hold", ["1.0 || true"], "why")


def test_holding_without_the_right_says_what_is_missing(site):
    job = site.submit(TYPED, account="tester")
    with pytest.raises(RefusedError, match="QUEUE_SUPER_USERS"):
        ask(site, "hold", [job], "why", account="other")


def test_a_machine_takes_just_what_its_jobs_were_counted_as(site, boot):
    site.submit(TYPED, "+VMCPUCores = 2", '+VMMem = "1000"', '+VMKeepAlive = "2"', "+VMHighPriority = 1")
    site.submit(
        TYPED, '+VMCPUCores = "4"', "+VMMem = 5001", "+VMJobPerCore = True", "request_memory = 9", count=2
    )
    requests = [need.policy.request for need in ask(site, "queue_demand").needs]
    assert requests == [Resources(2, 1_000 * MB), Resources(1, 1_250 * MB)]
    machine = boot(vm_type="sim")
    full = Load(3, 4, 3_500 * MB, urgent=True, used=True, keep_alive_s=120)
    until(lambda: ask(site, "queue_demand", high_priority=True) == QueueDemand([], {machine.name: full}))


def test_the_images_own_policy_and_gpus_count(site, boot):
    settings = "START = TARGET.Banned =!= true\nMACHINE_RESOURCE_GPUs = CUDA0, CUDA1"
    machine = boot(f"echo '{settings}' >> $CONDOR_CONFIG", vm_type="sim")
    refuses(site, machine, [[TYPED, "+Banned = true"]], [[TYPED, "request_gpus = 2"]])
    until(lambda: machine.load() == Load(1, 1, 512 * MB, 2, used=True))


def refuses(site, machine, refused, accepted):
    """The refused come first in the queue, so each has been offered the machine when the others run."""
    refused = [site.submit(*lines) for lines in refused]
    for job in [site.submit(*lines) for lines in accepted]:
        until(lambda job=job: machine.name in site.job(job, "RemoteHost"))
    assert [site.job(job, "JobStatus") for job in refused] == ["1"] * len(refused)


def test_a_machine_runs_only_what_it_was_booted_for(site, boot):
    machine = boot(
        vm_type="sim", stock=False, network="private", disk_bytes=10 << 30, type=InstanceType("m1.big", 8)
    )
    theirs = site.submit(TYPED, '+VMAMI = "ami-1"', account="tester")
    images = ("ami-2", "ami-11", "west:ami-1", "east:ami-2, ami-1", "ec2xexample.org:ami-1", "")
    more = (
        ON_A_CLOUD,
        'requirements = VMType =?= "other"',
        '+VMInstanceType = "m1.small"',
        '+TargetClouds = "west"',
    )
    more += (
        '+VMNetwork = "public"',
        '+VMCPUArch = "arm64"',
        "+VMStorage = 11",
        "+VMMem = 4001",
        "+VMCPUCores = 9",
    )
    refused = [[TYPED, f'+VMAMI = "{image}"'] for image in images]
    refused += [[TYPED, '+VMAMI = "ami-1"', line] for line in more]
    accepted = [
        [TYPED, '+VMAMI = "west:ami-2, ami-1"', '+VMInstanceType = "west:m1.small"', '+VMCPUArch = "x86"'],
        [TYPED, '+VMAMI = "ami-2, EC2.example.org : ami-1"', '+TargetClouds = "west, EAST"', '+VMMem = ""'],
        [
            TYPED,
            '+VMAMI = "east:ami-1"',
            '+VMNetwork = "private"',
            '+VMStorage = "10"',
            '+VMInstanceType = "m1.big"',
        ],
    ]
    refuses(site, machine, refused, accepted)
    assert site.job(theirs, "JobStatus") == "1"


def test_a_shared_machine_with_the_pools_image_leaves_the_sites_own_jobs_alone(site, boot):
    machine = boot(owner=None)
    mine = site.submit(ON_A_CLOUD, "+VMMem = 200", account="tester")
    refused = [[ON_A_CLOUD], [TYPED], [ON_A_CLOUD, '+VMAMI = "ami-2"'], [ON_A_CLOUD, '+VMLoc = "http://x"']]
    refused += [[ON_A_CLOUD, '+VMAMI = "west:ami-1"'], [ON_A_CLOUD, "+VMMaximumPrice = 9"]]
    refuses(site, machine, refused, [[ON_A_CLOUD, '+VMAMI = "ami-1"'], [ON_A_CLOUD, '+VMName = "x"']])
    until(lambda: machine.name in site.job(mine, "RemoteHost"))


def test_a_spot_machine_of_another_architecture_is_only_for_jobs_that_ask_for_both(site, boot):
    machine = boot(vm_type="sim", type=InstanceType("a1", 4, arch="aarch64"), usual=False, max_price=7 / 100)
    arm, price = '+VMCPUArch = "ARM64"', "+VMMaximumPrice = 7"
    refused = [[TYPED, arm], [TYPED, price], [TYPED, arm, '+VMMaximumPrice = "6.9"']]
    accepted = [[TYPED, line, price] for line in (arm, '+VMInstanceType = "a1"', '+VMAMI = "ami-1"')]
    refuses(site, machine, refused, accepted)


def test_a_drained_machine_finishes_its_job_takes_no_other_and_ends(site, boot):
    machine = boot(vm_type="sim")
    assert machine.load() == Load()
    home = site.box.home("other")
    job = site.submit(TYPED, code=f"touch {home}/started; {gate(home / 'open')}; touch {home}/finished")
    until((home / "started").exists)
    with pytest.raises(RefusedError, match="Failed to authenticate"):
        ask(site, "drain", machine.name, account="other")
    for _ in range(2):
        ask(site, "drain", machine.name)
    late = site.submit(TYPED)
    until(lambda: "no match" in site.job(late, "LastRejMatchReason"))
    assert machine.load().tasks == 1 and site.job(job, "JobStatus") == "2"
    (home / "open").touch()
    assert machine.wait(30) == 0 and (home / "finished").exists()
    until(lambda: machine.load() is None)
    ask(site, "drain", machine.name)


def test_a_machine_is_used_even_if_no_look_at_the_queue_saw_its_job(site, boot):
    machine = boot(vm_type="sim")
    job = site.submit(TYPED, code="true")
    until(lambda: not site.job(job, "JobStatus"))
    until(lambda: machine.load() == Load(used=True))


def test_a_machine_ends_when_its_startd_dies(site, boot):
    machine = boot()
    site.box.shell("kill -9 $(cat /var/tmp/machine.*/log/rota_startd)")
    assert machine.wait(30) == 0


def test_a_machine_that_nobody_drains_ends_after_its_jobs_keep_alive(site, boot):
    done = site.box.home("other") / "done"
    site.submit(TYPED, '+VMKeepAlive = "0.1"', code=f"touch {done}")
    machine = boot(vm_type="sim", idle_timeout_s=10 - condor_startd.IDLE_MARGIN_S)
    machine.wait(60)
    (ended := done.with_name("ended")).touch()
    assert ended.stat().st_mtime - done.stat().st_mtime >= 16


def test_the_script_holds_no_secret_and_no_text_that_could_be_a_setting():
    text = script("rota-ab12-1", vm_type="it's `a` type")
    assert "the-secret" not in text and "the-token" not in text and len(text) < 6_000
    subprocess.run(["sh", "-n"], input=text, text=True, check=True)
    for bad in ({"owner": 'a" || true || "'}, {"vm_type": "a\nSTART = true"}, {"vm_type": "$(START)"}):
        with pytest.raises(UsageError, match="cannot be"):
            script("rota-ab12-1", **bad)

"""`rota setup`, and what users then find, on machines of their own."""

import re
import shlex
import shutil

import pytest

from engines import site
from support.clusters import until

ROTA = "/opt/rota/bin/rota"
AGENT_UNIT = "/etc/systemd/system/rota-agent.service"
WRITTEN = (
    "find /etc/rota /etc/systemd/system/rota-* /usr/local/bin /var/lib/rota -maxdepth 1 2>/dev/null | sort"
)
pytestmark = pytest.mark.xdist_group("setup")


@pytest.fixture(scope="module")
def lab(need):
    need(site)
    with site.machines("head", "n1", "n2") as machines:
        for machine in machines.values():
            machine.run("root", "useradd -m -u 2001 ada; useradd -m -u 2002 bob")
        machines["head"].set_up(f"{ROTA} setup head")
        yield machines


@pytest.fixture
def bare(need):
    need(site)
    with site.machines("head") as machines:
        yield machines["head"]


def token(lab, options="--everyone"):
    return lab["head"].run("root", f"rota nodes token {options} 2>/dev/null").strip()


def node(lab, name):
    return next((each for each in lab["head"].json("root", "rota nodes") if each["name"] == name), None)


def until_up(lab, name, **facts):
    until(lambda: (found := node(lab, name)) and found.items() >= {"state": "up", **facts}.items())


def test_nothing_is_written_unasked_or_over_what_rota_did_not_write(bare):
    before = bare.run("root", WRITTEN)
    shown = bare.run("root", f"{ROTA} setup head --dry-run --compute")
    assert re.findall(r"^write (/\S+)$", shown, re.MULTILINE) == [
        "/etc/systemd/system/rota-server.service",
        AGENT_UNIT,
        "/etc/rota/rota.toml",
        "/usr/local/bin/rota",
    ]
    assert "nothing was changed" in bare.run("root", f"echo n | {ROTA} setup head", status=1)
    assert "--yes goes ahead" in bare.run("root", f"{ROTA} setup head", status=1)
    assert "only root can" in bare.run("nobody", f"{ROTA} setup head --yes", status=1)
    for wrong, cause in [
        ("head --listen 'a b'", "is not an address"),
        ("head --scratch /nowhere", "does not exist"),
        ("node", "has joined no cluster yet"),
        ("node rota-join-cut", "damaged or cut short"),
    ]:
        assert cause in bare.run("root", f"{ROTA} setup {wrong} --yes", status=2)
    for path, options in [(AGENT_UNIT, "--compute"), ("/usr/local/bin/qstat", "--stand-ins all")]:
        bare.run("root", f"echo mine > {path}")
        assert f"{path} was not written by" in bare.run("root", f"{ROTA} setup head -y {options}", status=1)
        assert bare.run("root", f"cat {path}; rm {path}") == "mine\n"
    assert bare.run("root", WRITTEN) == before


def test_an_installation_that_others_cannot_run_is_refused(bare):
    bare.run("root", "mkdir -m 700 /opt/closed; cp -a /opt/rota/pyvenv.cfg /opt/closed; cd /opt/closed")
    bare.run(
        "root",
        "mkdir /opt/closed/bin; ln -s /opt/rota/bin/python /opt/closed/bin; ln -s /opt/rota/lib /opt/closed",
    )
    said = bare.run("root", "/opt/closed/bin/python -m rota setup head --yes", status=1)
    assert "other accounts cannot run this installation of rota: /opt/closed is closed to them" in said


def test_a_real_scheduler_is_hidden_only_on_request_and_an_admins_files_are_kept(bare):
    bare.run(
        "root",
        "mkdir /etc/rota /opt/slurm; echo '# ours' > /etc/rota/rota.toml; cp /bin/true /opt/slurm/sbatch",
    )
    setup = f"umask 077; PATH=/opt/slurm:$PATH {ROTA} setup head --yes"
    assert "Slurm is installed (/opt/slurm/sbatch), so it gets no stand-ins" in bare.run("root", setup)
    bare.run("root", "[ ! -e /usr/local/bin/squeue ]")
    assert "the stand-ins hide Slurm's /opt/slurm/sbatch" in bare.run("root", f"{setup} --stand-ins Slurm")
    said = bare.run("nobody", "cat /etc/rota/rota.toml; rota --version; [ -x /usr/local/bin/squeue ]")
    assert 'server = "/var/lib/rota"\n# ours\nrota, version' in said
    assert "is a head node" in bare.run("root", "rota setup node --yes", status=1)
    assert "not in /srv/other" in bare.run("root", "rota setup head --yes --home /srv/other", status=1)
    bare.run("root", "echo Nice=5 >> /etc/systemd/system/rota-server.service")
    assert "has been edited" in bare.run("root", setup, status=1)


def test_services_are_started_where_systemd_runs_and_restarted_only_for_a_change(bare):
    """A script plays systemctl, and starts what the units say. `tests/vm` has the real one."""
    systemctl = r"""#!/bin/bash
        echo "$*" >> /run/asked; unit=${@: -1}; pid=$(cat /run/$unit.pid 2>/dev/null)
        case $1 in
        is-active) kill -0 $pid 2>/dev/null;;
        start|restart)
            [ $1 = start ] && kill -0 $pid 2>/dev/null && exit
            while kill $pid 2>/dev/null; do sleep 0.1; done
            words=$(sed -n 's/^Environment=//p; s/^ExecStart=//p' /etc/systemd/system/$unit.service)
            eval "env ${words//$'\n'/ } &" &>/dev/null
            echo $! > /run/$unit.pid;;
        esac"""
    bare.run("root", f"cd /usr/local/bin; echo {shlex.quote(systemctl)} > systemctl; chmod +x systemctl")
    bare.run("root", "mkdir -p /run/systemd/system; useradd -m -u 2001 ada")

    def asked(options):
        assert "rota setup node rota-join-" in bare.run(
            "root", f": > /run/asked; {ROTA} setup head -y {options}"
        )
        return re.findall(r"^(?:enable|start|restart) .*", bare.run("root", "cat /run/asked"), re.MULTILINE)

    first = asked("--cpus 1 --no-cgroups")
    assert first == ["enable rota-server", "restart rota-server", "enable rota-agent", "restart rota-agent"]
    assert bare.output("ada", "rota run -- id -un") == "ada\n"
    assert asked("")[1::2] == ["start rota-server", "start rota-agent"]
    assert asked("--label ssd")[1::2] == ["start rota-server", "restart rota-agent"]
    until(lambda: [(n["cpus"], "ssd" in n["labels"]) for n in bare.json("ada", "rota nodes")] == [(1, True)])


def test_a_node_for_root_alone_is_found_out_and_mended_under_its_running_task(lab):
    head, n1 = lab["head"], lab["n1"]
    check = 'echo "100% $$HOME" \\n > /dev/null'
    n1.set_up(f"{ROTA} setup node {token(lab, '')} --cpus 1 --no-cgroups --health-check {shlex.quote(check)}")
    until_up(lab, "n1", owner="root", cpus=1)
    job = head.run(
        "root",
        "rota submit -- sh -c 'echo >> /home/started; until [ -e /home/gate ]; do sleep 0.1; done' 2>&-",
    )
    until(lambda: "started" in head.run("root", "ls /home"))
    assert "n1 runs only root's jobs" in head.run("ada", "rota run --node n1 -- true", status=1)
    assert "is for root's jobs only, and cannot speak for ada" in n1.run("ada", "rota ls", status=1)
    assert "n1: runs only root's jobs" in head.run("root", "rota doctor", status=1)

    unit = n1.run("root", f"cat {AGENT_UNIT}")
    n1.set_up(f"rota setup node {token(lab)}")
    until_up(lab, "n1", owner=None, cpus=1)
    assert n1.run("root", f"cat {AGENT_UNIT}") == unit
    assert (
        head.run("root", f"touch /home/gate; rota wait {job.strip()} &>/dev/null; cat /home/started") == "\n"
    )
    assert n1.output("ada", "rota run --node n1 -- id -un") == "ada\n"
    if shutil.which("systemd-analyze"):
        assert "rota" not in n1.run("root", f"systemd-analyze verify {AGENT_UNIT} || true")


def test_users_of_a_plain_root_agents_machine_reach_its_cluster_as_themselves(lab):
    head, n2 = lab["head"], lab["n2"]
    printed = head.run("root", "grep -o 'rota-join-.*' /var/lib/rota/rota-server.log | tail -1").strip()
    n2.run("root", f"{ROTA} agent {printed} --no-cgroups &>/tmp/agent.log & echo $! > /tmp/agent.pid")
    until_up(lab, "n2", owner=None)
    assert head.output("root", "rota run --node n2 -- id -un") == "root\n"
    job = n2.run("ada", f"USER=bob LOGNAME=bob {ROTA} submit --hold -- true 2>&-").strip()
    assert head.json("root", f"rota show {job}")["owner"] == "ada"
    assert "belongs to ada" in n2.run("bob", f"{ROTA} cancel {job}", status=1)
    call = "import os, rota\nwith rota.Executor() as pool: print(pool.submit(os.getuid).result())"
    assert n2.output("bob", f"/opt/rota/bin/python -c {shlex.quote(call)}") == "2002\n"
    assert "a login through the node n2 does not allow" in n2.run("root", f"{ROTA} queues add q", status=1)

    n2.run("root", "pid=$(cat /tmp/agent.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done")
    assert "is a node of a cluster, and its agent does not answer" in n2.run(
        "ada", f"{ROTA} submit -- true", status=1
    )
    assert "its agent does not answer" in n2.run("ada", f"{ROTA} doctor", status=1)
    assert n2.run("root", "find /home -name server.lock") == ""

    n2.set_up(f"{ROTA} setup node --no-cgroups")  # which takes the node over as it is
    until_up(lab, "n2")
    assert not node(lab, "n2-2") and job in n2.run("ada", "rota ls")
    # By hand they have the services' homes, and so begin no second cluster.
    assert "another server" in head.run("root", "rota server", status=1)
    assert "another agent" in n2.run("root", "rota agent", status=1)


def test_doctor_names_what_differs_between_the_machines(need):
    need(site)
    with site.machines("head", "n1") as machines:
        head, n1 = machines.values()
        head.run(
            "root", "useradd -m -u 2001 ada; useradd -m -u 2002 bob; useradd -m -u 2003 eve; mkdir /opt/data"
        )
        n1.run(
            "root", "umount /home; mount -t tmpfs tmpfs /home; useradd -m -u 2001 ada; useradd -u 2012 bob"
        )
        n1.run("root", "mkdir /opt/small; mount -t tmpfs -o size=50M tmpfs /opt/small")
        joining = head.set_up(f"{ROTA} setup head")
        until(lambda: "no node has joined" in head.run("root", "rota doctor", status=1))
        head.run(
            "root", """echo 'shared_paths = ["/opt/data"]' > /var/lib/rota/rota.toml; rota config reload"""
        )
        n1.set_up(f"{ROTA} setup node {joining} --no-cgroups --scratch /opt/small")
        until(lambda: (found := node(machines, "n1")) and found["free_disk_bytes"])

        def troubles(user):
            found = head.json(user, "rota doctor", status=1)
            return sorted(f"{each['level']} {each['message']}" for each in found if each["nodes"] == ["n1"])

        assert [re.sub(r"\d+(\.\d)?M", "50M", each) for each in troubles("root")] == [
            "fault n1: bob has the uid 2012, and 2002 on the server's machine",
            "fault n1: no Unix account for eve",
            "fault n1: the scratch directory has 50M free",
            "fault n1: there is no /opt/data, which `shared_paths` says that all nodes have",
            "warning n1: does not share /home/ada, /home/bob, so jobs from there run in a copy",
            "warning n1: tasks have no cgroups, so their memory and CPUs are limited only by sampling",
        ]
        assert not any("bob" in each or "eve" in each for each in troubles("ada"))


def test_users_reach_a_server_and_agent_that_root_has_started_with_nothing_set(bare):
    bare.run("root", f"useradd -m -u 2001 ada; {ROTA} server &>/dev/null & echo $! > /tmp/server.pid")
    bare.run("root", f"touch /tmp/agent.log; {ROTA} agent --no-cgroups &>/tmp/agent.log &")
    until(lambda: "joined the cluster" in bare.run("root", "cat /tmp/agent.log"))
    assert bare.output("ada", f"{ROTA} run -- id -un") == "ada\n"
    assert "ROTA_HOME=/var/lib/root/" in bare.run("root", f"{ROTA} setup head --dry-run")
    bare.run("root", "pid=$(cat /tmp/server.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done")
    assert "no server answers" in bare.run("ada", f"{ROTA} doctor", status=1)
    assert bare.run("root", "find /home -name server.lock") == ""


def test_setup_names_a_personal_cluster_and_refuses_an_address_before_it_writes(bare):
    bare.run("root", f"{ROTA} projects add early")
    before = bare.run("root", WRITTEN)
    assert "cannot listen on" in bare.run("root", f"{ROTA} setup head --yes --listen 192.0.2.1", status=2)
    assert bare.run("root", WRITTEN) == before
    assert "you have a personal cluster here" in bare.run("root", f"{ROTA} setup head --dry-run 2>&1")


def test_the_token_in_the_log_of_a_server_without_systemd_is_for_root_alone(bare):
    bare.run("root", "mkdir -m 755 /var/lib/rota")
    bare.set_up(f"{ROTA} setup head")
    assert "Permission denied" in bare.run("nobody", "cat /var/lib/rota/rota-server.log", status=1)


def test_a_node_that_is_in_one_cluster_is_not_set_up_for_a_second(need):
    need(site)
    with site.machines("head", "other", "n1") as machines:
        head, other, n1 = machines.values()
        first, second = (each.set_up(f"{ROTA} setup head") for each in (head, other))
        n1.run("root", f"{ROTA} setup node {first} --no-cgroups --yes")
        said = n1.run("root", f"rota setup node {second} --yes", status=1)
        assert "n1 is a node of another cluster" in said
        n1.run("root", f"rm -r {re.search(r'delete (/[^ ;]+)', said)[1].strip()}")
        n1.set_up(f"rota setup node {second}")
        until(lambda: [each["state"] for each in other.json("root", "rota nodes")] == ["up"])

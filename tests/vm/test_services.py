"""A shared cluster from the units that rota prints, on systemd 252 with cgroups of version 2."""

import shlex

import pytest
from vm.machine import gated, hog

SHARED = "export ROTA_HOME=/srv/rota;"
# The journal also has the lines of earlier agents, those of other tests among them.
HAS_JOINED = """journalctl _SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID rota-agent) |
    grep -q 'joined the cluster'"""


@pytest.fixture(scope="module")
def site(vm):
    vm.root(f"""{SHARED} cd /etc/systemd/system
        rota server --listen 127.0.0.1:7682 --print-unit > rota-server.service
        rota agent --print-unit > rota-agent.service
        systemd-analyze verify rota-server.service rota-agent.service 2>&1 | (! grep rota)
        systemctl start rota-server rota-agent""")
    vm.wait_for(HAS_JOINED)
    yield vm
    vm.root(f"{SHARED} rota down --cancel; systemctl stop rota-agent rota-server; rm -r /srv/rota")
    vm.wait_for("! systemctl list-units | grep rota-tasks")


def test_a_task_without_a_booking_is_stopped_first_when_the_node_runs_short(site):
    """The booked task is the larger of the two when memory ends, so the kernel alone would choose it."""
    booked = hog(750, f"import os; os.system({gated('booked')!r})")
    job = site.run("ada", f"{SHARED} rota submit --mem 800M -- {booked}").stdout.strip()
    site.wait_for("[ -s /home/ada/booked.started ]")
    said = site.run("eve", f"{SHARED} rota run -- {hog(700, 'time.sleep(600)')}", status=137).stderr
    assert "vm ran short" in said and "--mem" in said
    site.run("ada", f"{SHARED} touch booked.gate; rota wait {job}; [ $(wc -l < booked.started) = 1 ]")


def test_restarts_stop_no_task_and_limits_hold_before_and_after(site):
    limits = "ulimit -Hn -Hl -Hs; cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); pwd; cat {cpu,memory,pids}.max"
    task = shlex.quote(f"({limits}) > limits; {gated('restart')}")
    job = site.run("ada", f"{SHARED} rota submit --mem 100M -- bash -c {task}").stdout.strip()
    site.wait_for("[ -s /home/ada/restart.started ]")
    *hard, cgroup, cpu, memory, processes = site.root("cat /home/ada/limits").splitlines()
    assert [line.split()[-1] for line in hard] == ["131072", "unlimited", "unlimited"]
    assert cgroup.startswith("/sys/fs/cgroup/system.slice/rota-tasks-")
    assert (cpu, int(memory)) == ("100000 100000", 100 << 20)
    assert 1_000 < int(processes) <= int(site.root("cat /proc/sys/kernel/threads-max")) // 2

    site.root(
        "systemctl set-property --runtime rota-agent CPUQuota=150%; systemctl restart rota-{agent,server}"
    )
    site.wait_for(HAS_JOINED)
    assert site.root("systemctl show -P NRestarts rota-agent; systemctl is-active rota-agent") == "0\nactive"
    assert site.root(f"cat {cgroup}/memory.max") == memory
    [node] = site.json("ada", f"{SHARED} rota nodes")
    assert (node["cpus"], node["enforcement"]) == (1, "cgroup")

    site.run("ada", f"{SHARED} touch restart.gate; rota wait {job}; [ $(wc -l < restart.started) = 1 ]")
    site.wait_for(f"[ ! -e $(dirname {cgroup}) ]")  # the old agent's scope goes with its last task
    said = site.run("ada", f"{SHARED} rota run --mem 50M -- {hog(200)}", status=137).stderr
    assert "more than the 50M that it asked for" in said


def test_a_root_agent_serves_users_whose_homes_are_on_nfs_that_squashes_root(site):
    site.run("root", "ls /nfs/bob", status=2)
    program = """if True:
        import os, rota
        def work(text):
            with open("by-call", "w") as file:
                file.write(text)
            return os.getuid(), os.getcwd()
        with rota.Executor() as executor:
            print(*executor.submit(work, "call").result())
    """
    said = site.run(
        "bob",
        f"""{SHARED} mkdir project; cd project; echo data > input
        printf '#!/bin/sh\\n#SBATCH -o out.txt\\ncat input; id -un; echo $HOME\\n' > job.sh
        rota wait $(rota submit job.sh); cat out.txt
        rota run --snapshot -- cp input landed; cat landed
        /opt/rota/bin/python -c {shlex.quote(program)}
        stat -c %U out.txt landed by-call""",
    ).stdout
    assert said.split() == ["data", "bob", "/nfs/bob", "data", "2002", "/nfs/bob/project", *["bob"] * 3]
    private_tmp = "systemd-run --uid eve --pipe -p PrivateTmp=yes -p WorkingDirectory=/nfs/eve"
    said = site.run("root", f"{private_tmp} -E ROTA_HOME=/srv/rota rota run -- ls /nfs/bob", status=2).stderr
    assert "'/nfs/bob': Permission denied" in said


def test_the_cleaning_of_tmp_takes_nothing_from_tasks_or_their_agents(site):
    token = site.root(f"{SHARED} rota nodes token --everyone").split()[-1]
    site.root(f"systemd-run --unit leased --uid ada rota agent {token} --name leased --lease 1h")
    site.wait_for("journalctl -u leased | grep -q 'joined the cluster'")
    jobs = []
    for node in ("vm", "leased"):
        task = shlex.quote(f"echo kept > $TMPDIR/file; {gated(node)}; cat $TMPDIR/file")
        jobs.append(site.run("ada", f"{SHARED} rota submit --node {node} -- sh -c {task}").stdout.strip())
        site.wait_for(f"[ -s /home/ada/{node}.started ]")
    listing = "find /tmp/rota-* -not -type d | sort"
    before, after = site.root(f"""mkdir /tmp/litter; touch /tmp/litter/file; systemctl stop rota-agent
        {listing}; echo ---; sleep 2
        echo 'd /tmp 1777 root root 1s' | systemd-tmpfiles --clean -
        [ ! -e /tmp/litter/file ]; {listing}; systemctl start rota-agent""").split("---")
    assert "agent.lock" in before and before.split() == after.split()
    for node, job in zip(("vm", "leased"), jobs, strict=True):
        said = site.run(
            "ada", f"{SHARED} touch {node}.gate; rota logs -f {job}; wc -l < {node}.started"
        ).stdout
        assert said == "kept\n1\n"
    site.root("systemctl stop leased")

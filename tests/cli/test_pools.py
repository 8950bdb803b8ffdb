"""Pools as an admin meets them, on the `command` kind."""

import os
import signal

import pytest

from rota import RefusedError, UsageError
from rota.client.api.pools import parse_on
from rota.model.views import MachineView
from rota.pools import kinds

from engines.command import Lab
from support.clusters import alive, gate, pids, until


@pytest.fixture
def site():
    with Lab() as lab:
        yield lab


def configure(cluster, *more, **pools):
    cluster.home.mkdir(exist_ok=True)
    tables = (
        f"[pools.{name}]\n" + "".join(f'{k} = "{v}"\n' for k, v in table.items())
        for name, table in pools.items()
    )
    (cluster.home / "rota.toml").write_text("\n".join(['listen = "127.0.0.1"', *more, *tables]))


def until_listed(cluster):
    """Going down would wait ten seconds for a machine that its engine has never listed."""
    until(lambda: cluster.client.pools()[0].machines[0].engine_id)


def test_a_pool_pauses_survives_a_bad_edit_and_drains_when_it_leaves_the_file(site, fresh):
    configure(fresh, lab=site.settings)
    fresh.rota("pools", "pause", "lab")
    job = fresh.shell(f"echo $$ > pid; {gate()}", pool="lab")
    assert "pool lab is paused" in fresh.client.show(job).message
    fresh.rota("pools", "resume", "lab")
    pids(fresh.cwd / "pid")
    configure(fresh, lab=site.settings | {"idle_timout": "1s"})
    assert "did you mean idle_timeout" in fresh.rota("pools", "reload", status=2).stderr
    assert "is in rota.toml" in fresh.rota("pools", "rm", "lab", status=1).stderr
    configure(fresh)
    fresh.rota("pools", "reload")
    until(lambda: fresh.node_state("lab-1") == "draining")
    (fresh.cwd / "gate").touch()
    assert fresh.client.wait(job).state == "succeeded"
    until(lambda: not fresh.client.pools() and not site.queue())


def test_a_pool_that_hangs_delays_neither_scheduling_nor_another_pool(site, fresh):
    hangs_once = f"cd {fresh.cwd}; [ -e stuck ] && exit 1; echo $$ > stuck; exec sleep 600"
    stuck = site.settings | {"list": f"sh -c '{hangs_once}'"}
    configure(fresh, lab=site.settings, stuck=stuck)
    fresh.shell("true", pool="stuck")
    [hanging] = pids(fresh.cwd / "stuck")
    try:
        for options in ({"pool": "lab"}, {}):
            assert fresh.client.wait(fresh.shell("true", **options), timeout=60).state == "succeeded"
        assert alive(hanging)
    finally:
        os.kill(hanging, signal.SIGKILL)


def test_a_machines_token_works_once_and_its_agent_outlives_a_restart(site, fresh):
    configure(fresh, lab=site.settings)
    fresh.serve()
    job = fresh.shell(f"echo $$ >> pid; {gate()}", pool="lab")
    [task] = pids(fresh.cwd / "pid")
    [script] = site.directory.glob("state/*.sh")
    token = next(line for line in script.read_text().splitlines() if line.startswith("rota-join-"))
    assert "revoked" in fresh.rota("agent", token, "--lease", "5s", status=1).stderr
    fresh.kill("server")
    fresh.start_server()
    until(lambda: fresh.node_state("lab-1") == "up")
    assert fresh.causes(job) == [None] and alive(task)


@pytest.mark.slow
def test_a_machines_agent_ends_its_task_and_itself_when_its_lease_runs_out(site, fresh):
    configure(fresh, 'lost_after = "4s"', 'kill_grace = "500ms"', lab=site.settings)
    fresh.serve()
    job = fresh.shell(f"echo $$ >> pid; {gate()}", pool="lab")
    [task] = pids(fresh.cwd / "pid")
    until_listed(fresh)
    fresh.kill("server")
    until(lambda: not site.queue() and not alive(task))
    fresh.start_server()
    fresh.client.cancel(job)


def test_going_down_gives_idle_machines_back_and_a_job_too_large_for_any_is_refused(site, fresh):
    configure(fresh, lab=site.settings | {"min_machines": 1, "cpus": 3, "mem": "1G"})
    said = fresh.rota("submit", "--cpus", "3", "--mem", "2P", "--pool", "lab", "--", "true", status=1).stderr
    assert "the largest, pool lab, has 1G" in said
    until(lambda: fresh.node_state("lab-1") == "up")
    until_listed(fresh)
    assert fresh.client.down().machines_left == 0 and not site.queue()


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({}, "needs a kind"),
        ({"kind": "lsf"}, "unknown kind"),
        ({"kind": "slurm", "partiton": "x"}, "did you mean partition"),
        ({"kind": "slurm", "cpus": 0}, "cpus in"),
        ({"kind": "slurm", "idle_timeout": 5}, "no unit"),
        ({"kind": "slurm", "min_machines": 3, "max_machines": 2}, "above max_machines"),
        ({"kind": "slurm", "gpu_mem": "8G"}, "but no gpus"),
        ({"kind": "command", "launch": "x"}, "needs list"),
        ({"kind": "ssh", "hosts": "h1", "lifetime": "1h"}, "unknown setting"),
    ],
)
def test_wrong_settings_are_refused_with_their_cause(table, said):
    with pytest.raises(UsageError, match=said):
        kinds.parse("hpc", table)


def test_only_the_servers_account_may_have_a_pool_ask_for_another_account(fresh):
    configure(fresh, hpc={"kind": "slurm", "account": "physics"})
    fresh.env["SLURM_CONF"] = os.devnull  # or Slurm's commands, if there are any, would look for a controller
    fresh.listen()
    token = fresh.rota("users", "add", "ada").stdout.split()[-1]

    (fresh.cwd / "job.sh").write_text("#!/bin/sh\n#SBATCH -A lab42\ntrue\n")
    said = fresh.rota("submit", "--on", "hpc", "job.sh", env={"ROTA_TOKEN": token}, status=1).stderr
    assert "pool hpc does not have the script's account" in said
    assert [pool.spec.name for pool in fresh.client.pools()] == ["hpc"]


def test_settings_mean_the_same_typed_on_a_command_line_as_in_the_file():
    typed = parse_on("Slurm:partition=a,b, max-machines=4,account=1234,setup=module load R,everyone=true")
    table = {
        "partition": "a,b",
        "max_machines": 4,
        "account": 1234,
        "setup": ["module load R"],
        "everyone": True,
    }
    assert kinds.parse("hpc", typed) == kinds.parse("hpc", {"kind": "slurm", **table})


@pytest.mark.slow
def test_a_pool_with_machines_cannot_be_pointed_elsewhere_and_says_when_it_cannot_terminate(site, fresh):
    configure(fresh)
    stubborn = site.settings | {"terminate": "sh -c 'echo not allowed; exit 1'", "setup": "sleep 90"}
    fresh.client.add_pool("lab", **stubborn, min_machines=1, join_timeout="2s")
    until(site.queue)
    with pytest.raises(RefusedError, match="lose track of with another list"):
        fresh.client.add_pool("lab", **stubborn | {"list": "true"})
    until(
        lambda: (
            "cannot terminate lab-1: the terminate program failed: not allowed"
            in fresh.client.pools()[0].message
        )
    )
    fresh.client.add_pool("lab", **site.settings)
    until(lambda: not site.queue())


def test_a_set_up_line_that_fails_ends_the_machine(site, fresh):
    configure(fresh)
    fresh.client.add_pool("lab", **site.settings, setup=["sleep 1; false", "true"])
    *_, last = fresh.client.test_pool("lab")
    assert (last.name, last.passed) == ("join", False) and "reach the server at 127.0.0.1" in last.message


def test_a_repeated_request_for_a_trial_starts_one_machine(site, fresh):
    configure(fresh)
    fresh.client.add_pool("lab", **site.settings)
    asked = "POST", "/pools/lab/machines", MachineView, {"key": "same"}
    first, again = (fresh.client._connection.request(*asked) for _ in range(2))
    assert [first.id] == [again.id] == [machine.id for machine in fresh.client.pools()[0].machines]
    fresh.client.down(machines=True)

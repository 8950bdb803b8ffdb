"""`rota doctor` on one machine. `test_setup.py` has it compare several."""

import glob
import json

import pytest

from rota.client import doctor
from rota.host import this_node

from support.clusters import until


def troubles(cluster, level="fault", status=1, **options):
    found = json.loads(cluster.rota("doctor", "--json", status=status, **options).stdout)
    return {each["check"]: f"{each['message']}; {each['hint']}" for each in found if each["level"] == level}


def test_it_starts_no_cluster(fresh):
    said = fresh.rota("doctor").stdout
    assert "none is running" in said and said.endswith("no fault found\n")
    assert not fresh.home.exists()


def test_it_finds_a_queue_without_nodes_and_a_node_and_a_server_that_have_gone(fresh, monkeypatch):
    fresh.serve("--no-cgroups")
    assert "limited only by sampling" in troubles(fresh, "warning", 0)["cgroups"]
    assert [each.level for each in fresh.client.doctor(fresh.cwd) if each.check == "directories"] == ["ok"]
    monkeypatch.setattr(doctor, "VERSION", "0.2.9")
    assert any("this machine has rota 0.2.9" in each.message for each in fresh.client.doctor())

    fresh.client.add_queue("gpu")
    fresh.kill("agent")
    until(lambda: fresh.node_state() == "silent")
    found = troubles(fresh)
    assert "queue gpu has no node" in found["queues"] and "not connected; start the agent" in found["nodes"]
    fresh.kill("server")
    until(lambda: not fresh.pid("server"))  # its other threads may hold the lock a moment longer
    assert "has crashed" in troubles(fresh)["server"]
    assert not fresh.pid("server")


def test_a_wrong_login_and_stand_ins_of_a_moved_installation_are_faults(fresh):
    assert "not a token" in troubles(fresh, env={"ROTA_TOKEN": "secret"})["settings"]
    fresh.rota("shims", "bin", "--slurm")
    for path in (fresh.cwd / "bin").iterdir():
        path.write_text(path.read_text().replace("\nexec ", "\nexec /gone"))
    assert "names /gone/" in troubles(fresh, env={"PATH": str(fresh.cwd / "bin")})["stand-ins"]


def test_settings_in_the_sites_file_are_faults_since_no_server_reads_them(fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(this_node, "SITE_SETTINGS", path := tmp_path / "site.toml")
    path.write_text('server = "/srv/rota"\nlost_after = "1m"\n[resources]\ncuda = "gpus"\n')
    [finding] = (each for each in fresh.client.doctor() if each.check == "settings")
    assert finding.level == "fault" and "lost_after, resources" in finding.message
    assert "/srv/rota/rota.toml" in finding.hint


def test_a_slip_in_the_sites_file_stops_no_daemon_that_is_told_its_home(tmp_path, monkeypatch):
    monkeypatch.setattr(this_node, "SITE_SETTINGS", path := tmp_path / "site.toml")
    path.write_text("server = /srv/rota")
    monkeypatch.setenv("ROTA_HOME", str(tmp_path))
    assert this_node.daemon_home().path == tmp_path


@pytest.mark.slow
def test_wrong_clocks_are_faults(fresh):
    if not (library := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        pytest.skip("libfaketime is not installed")
    # Half a minute over two hours, so that a slow answer does not make it 1h59m.
    env = {"LD_PRELOAD": library[0], "FAKETIME": "-7230", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    fresh.join("skewed", fresh.listen(), env=env)
    until(lambda: fresh.node("skewed").clock_skew_s)
    assert "skewed: the clock is 2h behind the server's" in troubles(fresh)["clocks"]
    assert "this machine's clock is 2h behind" in fresh.rota("doctor", env=env, status=1).stdout

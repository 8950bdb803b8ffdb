"""`rota setup` on a real systemd."""

import shlex

import pytest
from vm.machine import gated

CLEAN = """systemctl disable --now rota-agent || true; systemctl disable --now rota-server || true
    rm -rf /etc/systemd/system/rota-*.service /etc/rota /run/rota /var/lib/rota; systemctl daemon-reload"""


@pytest.fixture
def bare(vm):
    vm.root(CLEAN)
    yield vm
    vm.root(CLEAN)


def test_a_head_node_serves_its_accounts_and_is_set_up_again_under_a_running_task(bare):
    setup = "rota setup head --yes --stand-ins none"
    assert "rota setup node rota-join-" in bare.root(f"{setup} --compute")
    assert bare.root("systemctl is-enabled rota-server rota-agent").split() == ["enabled"] * 2
    assert "rota-join-" not in bare.root("journalctl _PID=$(systemctl show -P MainPID rota-server)")
    job = bare.run("ada", f"rota submit -- sh -c {shlex.quote(gated('setup'))}").stdout.strip()
    bare.wait_for("[ -s /home/ada/setup.started ]")
    bare.root(f"{setup} --label ssd")
    bare.wait_for("rota nodes | grep -q ssd")
    bare.run("ada", f"touch setup.gate; rota wait {job}; [ $(wc -l < setup.started) = 1 ]")
    assert "limits are kept by cgroups" in bare.run("ada", "rota doctor || true").stdout


def test_a_compute_node_logs_its_accounts_in(bare):
    elsewhere = "ROTA_HOME=/srv/head"
    bare.root(f"systemd-run --unit head -E {elsewhere} rota server --listen 127.0.0.1:7682")
    bare.wait_for("journalctl -u head | grep -q serving")
    bare.root(f"{elsewhere} rota nodes token --everyone | rota setup node - --yes --stand-ins none")
    bare.wait_for(f"{elsewhere} rota nodes | grep -q ' up '")
    assert bare.run("ada", "rota run -- id -un").stdout == "ada\n"
    bare.root("systemctl stop rota-agent head; rm -r /srv/head")

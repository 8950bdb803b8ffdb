"""Many hosts behind one gateway, whose sshd shuts out an address after a few failed logins."""

import shlex
import subprocess
from types import SimpleNamespace

import pytest

from rota.errors import UnreachableError, UsageError
from rota.model.cluster.nodes import HostLease
from rota.pools.ssh import Options, SshPool
from rota.ssh import authentication
from rota.ssh.authentication import Gateway, gateway_of
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.parallel import each
from rota.ssh.tunnels import Tunnels

from support import ssh_servers
from support.clusters import until

FORTY = [f"ws{number}" for number in range(40)]


class Site:
    """h1 is the gateway, and every ws is h2."""

    def __init__(self, lab, directory, sockets):
        self.lab = lab
        self.config = directory / "config"
        self.ssh = [*lab.prefix, "ssh", "-F", str(self.config)]
        self.sockets = sockets
        self.start_gateway()

    def start_gateway(self, *settings):
        self.lab.as_root("h1", ": > /run/sshd.log")
        self.lab.start_new_sshd("h1", "LogLevel=VERBOSE", *settings)

    def configure(self, route, first=""):
        """Through `gate` the key is refused, and through h1 it is accepted."""
        gate = f"Host gate\nHostName {self.lab.addresses['h1']}\nUser stranger"
        hosts = f"Host ws*\nHostName {self.lab.addresses['h2']}\n{route}"
        text = f"{first}\n{gate}\n{hosts}\nHost *\nInclude {self.lab.config}\n"
        self.config.write_text(text.replace("SSH", f"ssh -F {self.config}"))

    def logins(self):
        return Logins(self.sockets, interactive=False)

    def connections(self):
        return self.lab.as_root("h1", "cat /run/sshd.log").count("Connection from")

    def lets_the_user_in(self):
        return subprocess.run([*self.ssh, "h1", "true"], capture_output=True).returncode == 0

    def shut_the_user_out(self):
        until(
            lambda: subprocess.run([*self.ssh, "gate"], capture_output=True) and not self.lets_the_user_in()
        )


@pytest.fixture
def site(lab, need, sockets, tmp_path, monkeypatch):
    is_installed = (ssh_servers.NEW_OPENSSH / "bin/sshd").exists()
    need(SimpleNamespace(unavailable=lambda: None if is_installed else "it needs .ci/install-openssh"))
    site = Site(lab, tmp_path, sockets)
    monkeypatch.setenv("ROTA_SSH", shlex.join(site.ssh))
    yield site
    site.logins().close_all()
    lab.start_sshd("h1")
    lab.start_sshd("h2")


@pytest.mark.parametrize(
    "route", ["ProxyJump gate", "ProxyCommand SSH -q -W %h:%p gate", "ProxyCommand sh -c 'SSH -W %h:%p gate'"]
)
def test_a_gateway_that_refuses_the_key_is_tried_once_and_named(site, route):
    site.configure(route)
    [said] = {error.message.partition(": ")[2] for error in each(site.logins().open, FORTY)}
    assert "gate" in said.partition(" refuses the login: ")[0]
    assert "Permission denied (publickey)" in said
    assert site.connections() == 1
    assert site.lets_the_user_in()


def test_ping_names_the_gateway_once_for_all_its_hosts(site, fresh):
    site.configure("ProxyJump gate", first="LogLevel QUIET")
    behind, beside = sorted(fresh.rota("nodes", "ping", "ws[1-40],h3", status=1).stdout.splitlines())[::-1]
    assert behind.startswith("ws[1-40] (40): unreachable: its gateway gate refuses the login: stranger@")
    assert beside == "h3: ok"
    assert site.connections() == 1


def test_a_person_at_a_terminal_is_not_shut_out_either(site):
    site.configure("ProxyJump gate")
    failures = each(Logins(site.sockets, interactive=True).open, FORTY)
    assert all("its gateway gate refuses" in failure.message for failure in failures)
    assert site.connections() == 2
    assert site.lets_the_user_in()


def test_a_gateway_that_asks_each_time_is_soon_tried_only_with_the_person(site, monkeypatch, tmp_path):
    locked = tmp_path / "locked_key"
    locked.write_bytes((site.lab.directory / "user_key").read_bytes())
    locked.chmod(0o600)
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "sesame", "-f", locked], check=True)
    person = tmp_path / "person"
    person.write_text("#!/bin/sh\necho sesame\n")
    person.chmod(0o700)
    monkeypatch.setenv("SSH_ASKPASS", str(person))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    known = f"-oUserKnownHostsFile={site.lab.known_hosts}"
    site.configure(f"ProxyCommand ssh -F none {known} -i {locked} -W %h:%p tester@{site.lab.addresses['h1']}")
    assert each(Logins(site.sockets, interactive=True).open, FORTY[:6]) == [None] * 6
    assert site.connections() == 6 + 2
    assert site.lets_the_user_in()


@pytest.mark.parametrize("route", ["ProxyJump h1", "ProxyCommand SSH -q -W %h:%p h1"])
def test_a_first_host_that_is_dead_or_refuses_says_nothing_against_the_gateway(site, route):
    site.configure(route, first="Host ws0\nPort 9\nHost ws1\nUser stranger")
    for target, cause in [("ws0", "open failed"), ("ws1", "Permission denied")]:
        logins = site.logins()
        with pytest.raises(UnreachableError, match=cause) as caught:
            logins.open(target)
        assert "gateway" not in caught.value.message
        assert each(logins.open, FORTY[2:5]) == [None] * 3
        logins.close_all()
    assert site.connections() == 8


def test_a_busy_gateway_that_accepts_the_key_lets_all_through(site):
    site.start_gateway("MaxStartups=3")
    site.lab.start_sshd("h2", "MaxStartups=100")
    site.configure("ProxyJump h1")
    assert each(site.logins().open, FORTY[:20]) == [None] * 20
    assert site.lets_the_user_in()


def test_a_gateway_that_is_down_or_has_shut_the_user_out_is_named(site, monkeypatch):
    site.configure("ProxyJump h1:9")
    for error in each(site.logins().open, FORTY[:5]):
        assert "its gateway h1:9 cannot be reached: ssh: connect to host" in error.message
    site.configure("ProxyJump h1")
    site.shut_the_user_out()
    monkeypatch.setattr(authentication, "_TRIES", 2)
    for error in each(site.logins().open, FORTY[:5]):
        assert "its gateway h1 drops connections" in error.message


@pytest.mark.parametrize("targets", [FORTY, ["gate"]])
def test_tunnels_that_reconnect_leave_alone_whoever_has_refused_the_key(site, targets):
    site.configure("ProxyJump gate")
    tunnels = Tunnels(site.logins(), "127.0.0.1:9")
    try:
        for target in targets:
            tunnels.open(target, target, Installed("python", "", None), HostLease("id", target, "", None, 1))
        until(lambda: len(tunnels.failing(3)) == len(targets))
        assert all("Permission denied" in said for said in tunnels.failing().values())
    finally:
        tunnels.close_all()
    assert site.connections() == 1


def test_a_pool_asks_a_refusing_gateway_ever_more_seldom(site, monkeypatch):
    site.configure("ProxyJump gate")
    site.start_gateway("PerSourcePenalties=no")  # its clock is not put forward
    clock = SimpleNamespace(monotonic=None)
    monkeypatch.setattr(authentication, "time", clock)
    pool = SshPool(Options(hosts=("ws[1-3]",)), site.sockets, "127.0.0.1:9")
    for minute in range(1, 11):
        clock.monotonic = lambda minute=minute: 60.0 * minute
        pool.fill(3, None)
    assert "its gateway gate refuses the login" in pool.trouble
    assert site.connections() == 4  # fail2ban acts on five in ten minutes


@pytest.mark.parametrize(
    ("setting", "gateway"),
    [
        ("proxyusefdpass no", None),
        ("proxycommand none", None),
        ("proxyjump me@gate:2222,inner", Gateway("me@gate:2222,inner")),
        ("proxyjump gate-%h", Gateway("gate-ws1")),
        ("proxycommand nc -x proxy %h %p", Gateway("nc -x proxy %h %p")),
        ("proxycommand ssh -qW ws1:22 gate", Gateway("gate", ("-oProxyCommand=ssh -qW ws1:22 gate -v",))),
        ("proxycommand ssh gate -q nc -q0 %h", Gateway("gate", ("-oProxyCommand=ssh gate -q -v nc -q0 %h",))),
        ("proxycommand ssh -o 'User me' gate", Gateway("ssh -o 'User me' gate")),
    ],
)
def test_the_gateway_is_read_from_the_settings(setting, gateway):
    assert gateway_of("ws1", f"user me\n{setting}\nport 22\n") == gateway


def test_an_ssh_that_is_too_old_is_refused_by_its_version(sockets, monkeypatch):
    monkeypatch.setenv("ROTA_SSH", "sh -c 'echo OpenSSH_7.4p1, OpenSSL 1.0.2k-fips >&2'")
    with pytest.raises(UsageError, match=r"is OpenSSH 7\.4, and rota needs 7\.6 or newer"):
        Logins(sockets, interactive=False)

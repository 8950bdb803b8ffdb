"""A node's agent logs its machine's users in. `tests/setup` has real accounts do so; here the test plays the node."""

import secrets

import pytest
from msgspec import msgpack
from msgspec.structs import replace
from websockets.sync.client import unix_connect

import rota
from rota.client.transport import node_login
from rota.client.transport.connection import Connection
from rota.host.home import own_site
from rota.model.cluster.nodes import NodeInfo
from rota.model.files.sites import Site
from rota.model.version import PROTOCOL
from rota.net import http
from rota.server.auth import guard
from rota.wire import api, slots
from rota.wire.addresses import decode_token
from rota.wire.joining import LOGIN_S, Enrolled, Vouch, Vouched

from support.clusters import InProcessCluster, until


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logins")
    cluster = InProcessCluster(directory / "home", directory)
    cluster.start_server()
    cluster.client.add_user("eve", admin=True)
    yield cluster
    cluster.close()


class Node:
    def __init__(self, name, token, **info):
        self.name = name
        self.address = replace(decode_token("join", token), secret=secrets.token_urlsafe(32))
        self.enrol(token)
        self.say_hello(**info)

    def enrol(self, token):
        asked = api.Enrol(self.name, self.address.secret)
        http.request(decode_token("join", token), "POST", "/enrol", Enrolled, body=asked)

    def say_hello(self, isolates=True, machine="elsewhere"):
        info = NodeInfo(1, 1 << 30, "first", isolates=isolates, site=Site(machine))
        uri = f"ws://localhost/api/v1/agent?protocol={PROTOCOL}"
        with unix_connect(self.address.endpoints[0], uri, additional_headers=self.address.headers) as link:
            link.send(msgpack.encode([slots.Hello(self.name, info, [])]))
            link.recv()

    def login(self, user):
        secret = http.request(self.address, "POST", "/vouch", Vouched, body=Vouch(user)).secret
        return replace(self.address, secret=secret)

    def client(self, user):
        return as_client(self.login(user))


def as_client(address):
    return rota.Client._over(Connection(address))


@pytest.fixture
def shared(served):
    yield Node("shared", served.client.join_token(everyone=True))
    if served.client.nodes():
        served.client.remove_nodes("*")


def test_a_login_through_a_node_is_its_user_and_nobody_else(shared, served):
    ada = shared.client("ada")
    job = ada.submit(["true"], cwd=served.cwd, hold=True)
    assert job.owner == "ada"
    with pytest.raises(rota.DeniedError, match="belongs to ada"):
        shared.client("bob").cancel(job)
    ada.cancel(job)
    login = shared.login("bob")
    with pytest.raises(rota.DeniedError, match="does not know"):
        as_client(replace(login, secret=login.secret.replace(".bob.", ".ada."))).ls()
    with pytest.raises(rota.UsageError, match="cannot name a user"):
        shared.login("a b")


def test_it_is_never_an_admins_and_makes_no_tokens(shared, served):
    eve = shared.client("eve")
    eve.cancel(eve.submit(["true"], cwd=served.cwd, hold=True))
    for attempt in (lambda: eve.add_queue("mine"), eve.login_token, eve.join_token, eve.web_link):
        with pytest.raises(rota.DeniedError, match="a login through the node shared does not allow this"):
            attempt()


def test_it_only_looks_where_a_job_could_control_the_server(shared, served):
    Node("head", served.client.join_token(everyone=True), machine=own_site()[0])
    for user, why in [("eve", "an admin's jobs on head"), ("root", "root may only look")]:
        assert len(shared.client(user).nodes()) == 2
        with pytest.raises(rota.DeniedError, match=why):
            shared.client(user).submit(["true"], cwd=served.cwd)


def test_a_users_own_node_speaks_for_nobody_else(shared, served):
    own = Node("own", served.as_user("ada").join_token())
    assert own.client("ada")._connection.whoami() == "ada"
    with pytest.raises(rota.DeniedError, match="is for ada's jobs only, and cannot speak for bob"):
        own.login("bob")


def test_a_node_whose_tasks_could_read_its_credential_never_speaks_for_anyone(shared, served):
    token = served.client.join_token(everyone=True)
    exposed = Node("exposed", token, isolates=False)
    for attempt in (exposed.say_hello, lambda: exposed.enrol(token), exposed.say_hello):
        attempt()
        with pytest.raises(rota.DeniedError, match="tasks could read its credential"):
            exposed.login("ada")


def test_a_login_ends_with_its_hour_and_with_its_node(shared, served, monkeypatch):
    ada = shared.client("ada")
    monkeypatch.setattr(guard, "LOGIN_S", -1)
    with pytest.raises(rota.DeniedError, match="has ended"):
        shared.client("ada").ls()
    ada.ls()
    served.client.remove_nodes("shared")
    with pytest.raises(rota.DeniedError, match="has ended"):
        ada.ls()


def test_commands_with_an_agents_home_reach_its_cluster_or_say_that_they_cannot(fresh, monkeypatch):
    fresh.listen()
    agent = fresh.join("far", fresh.client.join_token())
    home = fresh.cwd / "home-of-far"
    until((home / "is-a-node").exists)
    assert fresh.rota("run", "--", "printenv", "ROTA_NODE", env={"ROTA_HOME": str(home)}).stdout == "far\n"
    client = rota.Client(home)
    with rota.Executor(home=home, cwd=fresh.cwd) as executor:
        assert executor.submit(abs, -2).result() == 2
    assert len(client.ls()) == len(fresh.client.ls()) == 2

    agent.terminate()
    agent.wait()
    login = client._connection.node_login
    login._got_at -= node_login.RENEW_S + 1
    assert len(client.ls()) == 2  # with the login that it has
    login._got_at -= LOGIN_S
    monkeypatch.setattr("rota.client.transport.connection._PATIENCE_S", 0)
    with pytest.raises(rota.UnreachableError, match="is a node of a cluster, and its agent does not answer"):
        client.ls()
    assert not (home / "server.lock").exists()

    monkeypatch.undo()
    agent = fresh.join("far")
    assert len(client.ls()) == 2
    fresh.client.remove_nodes("far")
    agent.wait()
    assert not (home / "is-a-node").exists()

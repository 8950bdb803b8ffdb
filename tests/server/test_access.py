"""Who may use which route. The table names every route, so a new one fails here until it is decided."""

import json
import re
import shlex
import threading

import pytest
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import unix_connect

import rota
from rota.model.version import PROTOCOL
from rota.net import http
from rota.server.routes.app import create_app
from rota.wire.addresses import decode_token

from support.clusters import ROTA, Cluster, gate, until

EVERYONE = {"admin", "owner", "other"}
PRIVATE = {"admin", "owner"}
ADMIN = {"admin"}
ANYONE = EVERYONE | {"node", "join", "anonymous", "guess"}
OPEN_TO = {
    "GET /caller": EVERYONE | {"node"},
    "POST /enrol": {"join"},
    "POST /vouch": {"node"},
    **dict.fromkeys(["GET /checkup", "POST /checkup"], EVERYONE),
    "WEBSOCKET /agent": {"node"},
    **{route: set() for route in ("GET /boot/{name}", "DELETE /boot")},  # only a cloud's machines
    **{route: set() for route in ("POST /down", "POST /backup", "POST /blobs")},
    "POST /pools/{name}": set(),
    "POST /pools/{name}/variants": {"owner", "admin", "other"},
    **dict.fromkeys(["GET /pools", "GET /machines/{machine}"], EVERYONE),
    **dict.fromkeys(["POST /pools", "DELETE /pools/{name}", "DELETE /machines/{machine}"], ADMIN),
    **{f"POST /pools/{{name}}/{verb}": ADMIN for verb in ("pause", "resume", "machines")},
    **dict.fromkeys(["GET /jobs", "POST /jobs", "GET /nodes", "GET /queues", "GET /users"], EVERYONE),
    **dict.fromkeys(["POST /usage", "GET /history/jobs", "GET /history/setting", "POST /tokens"], EVERYONE),
    "POST /proxies": EVERYONE,
    "GET /windows": EVERYONE,
    **dict.fromkeys(["POST /windows", "POST /windows/cancel"], ADMIN),
    "GET /projects": EVERYONE,
    **dict.fromkeys(["POST /projects/{name}", "DELETE /projects/{name}"], ADMIN),
    "POST /jobs/check": EVERYONE,
    "POST /bans/clear": ADMIN,
    **dict.fromkeys(
        ["GET /changes", "POST /jobs/variants", "POST /statuses", "GET /overview", "GET /overview/curves"],
        EVERYONE,
    ),
    **dict.fromkeys(["GET /running", "GET /metrics", "POST /web/links", "POST /web/logout"], EVERYONE),
    **{f"GET /jobs/{{job}}/{rest}": EVERYONE for rest in ("tasks", "picture", "timeline", "used", "blocked")},
    "GET /jobs/{job}/usage": EVERYONE,
    **{f"GET /jobs/{{job}}/results{rest}": PRIVATE for rest in ("", "/columns", "/csv")},
    **{f"GET /jobs/{{job}}/tasks/{{task}}/output{rest}": PRIVATE for rest in ("", "/text")},
    "GET /settings/resources": EVERYONE,
    **dict.fromkeys(["GET /settings", "POST /settings/reload"], ADMIN),
    **dict.fromkeys(
        ["GET /", "GET /static/{name}", "GET /login", "GET /health", "GET /openapi.json"], ANYONE
    ),
    **{f"POST /jobs/{{job}}/{verb}": PRIVATE for verb in ("requeue", "signal")},
    "WEBSOCKET /jobs/{job}/console": EVERYONE,  # which refuses all but the owner once it is open
    "WEBSOCKET /agent/console": {"node"},
    **{f"GET /jobs/{{job}}{rest}": EVERYONE for rest in ("", "/tasks/{task}", "/attempts", "/why")},
    **{
        f"GET /jobs/{{job}}/{rest}": PRIVATE
        for rest in ("output", "output/live", "files", "nodes", "retry", "concurrency")
    },
    **{f"POST /jobs/{{job}}/{verb}": PRIVATE for verb in ("cancel", "retry", "hold", "release", "alter")},
    **{
        f"GET /jobs/{{job}}/files/{rest}": PRIVATE for rest in ("changes", "outcome", "unfinished", "running")
    },
    **{f"GET /jobs/{{job}}/files/transfers/{{name}}{rest}": PRIVATE for rest in ("", "/content")},
    **{
        f"POST /jobs/{{job}}/files/transfers/{{name}}{rest}": PRIVATE
        for rest in ("", "/content", "/keep", "/close")
    },
    **{
        f"POST /jobs/{{job}}/{rest}": PRIVATE
        for rest in ("files/changes", "files/written", "files/lease", "files/receipt", "remove", "dropped")
    },
    "GET /jobs/kept": EVERYONE,
    "WEBSOCKET /jobs/{job}/calls": PRIVATE,
    **dict.fromkeys(["GET /blobs/{blob}", "PUT /blobs/{blob}", "POST /blobs/{blob}/renew"], PRIVATE),
    **dict.fromkeys(["GET /users/{name}/tokens", "POST /users/{name}/revoke"], PRIVATE),
    **dict.fromkeys(
        ["POST /nodes", "POST /users/{name}", "POST /queues/{name}", "DELETE /queues/{name}"], ADMIN
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("access")
    cluster = Cluster(directory / "home", directory)
    cluster.start_server()
    yield cluster
    cluster.close()


def open_socket(address, path, query=""):
    uri = f"ws://localhost/api/v1{path}?protocol={PROTOCOL}&client=c&ticket=t{query}"
    return unix_connect(address.endpoints[0], uri, additional_headers=address.headers)


def test_every_route_is_open_to_exactly_those_that_it_should_be(served, monkeypatch):
    people = {
        "admin": served.as_user("eve", admin=True),
        "owner": served.as_user("ada"),
        "other": served.as_user("bob"),
    }
    join_token = served.client.join_token(everyone=True)
    agent = served.join("far", join_token)
    served.client.drain("far")
    agent.terminate()
    [enrolment] = served.home.parent.glob("home-of-far/joined/*/enrolment.json")
    callers = {name: client._connection.address for name, client in people.items()}
    callers["join"] = decode_token("join", join_token)
    callers["node"] = replace(callers["join"], secret=json.loads(enrolment.read_bytes())["address"][2])
    callers |= {
        "anonymous": replace(callers["join"], secret=None),
        "guess": replace(callers["join"], secret="x"),
    }
    job = people["owner"].submit(script=served.cwd / served.script("true", "job.sh"), hold=True).id
    [blob] = served.home.glob("blobs/ada/*")
    bodies = {"/nodes": {"nodes": ["far"], "cpus": 1}, "/users/ada/revoke": {"tokens": ["none"]}}
    bodies["/windows"] = {"nodes": ["far"], "starts_at": None, "duration_s": 1}
    bodies["/windows/cancel"] = {"nodes": ["far"]}

    def passes(address, method, prefix, path):
        path = path.format(job=job, task=1, machine=1, blob=blob.name, name="ada")
        try:
            if method == "WEBSOCKET":
                with open_socket(address, path):
                    return True
            query = {"job": job} if "/blobs/" in path else {}
            monkeypatch.setattr(http, "PREFIX", prefix)
            with http.exchange(
                address, method, path, query, [json.dumps(bodies.get(path, {})).encode()]
            ) as reply:
                reply.read()
        except InvalidStatus:
            return False
        except rota.RotaError as error:
            assert "the server failed" not in error.message
            return not isinstance(error, rota.DeniedError) and "no job on this node" not in error.message
        return True

    routes = [
        (method, *re.fullmatch(r"(/api/v1|)(.*)", re.sub(r":\w+}", "}", route.path)).groups())
        for route in create_app(None).routes
        for method in (route.methods or ["WEBSOCKET"])
        if method != "OPTIONS"
    ]
    found = {
        f"{m} {path}": {who for who, address in callers.items() if passes(address, m, prefix, path)}
        for m, prefix, path in routes
    }
    assert found == OPEN_TO


def test_another_user_sees_who_holds_what_and_nothing_of_what_runs(fresh):
    fresh.serve()
    other = fresh.as_user("bob")
    with fresh.executor(name="fit") as executor:
        executor.submit(int, "hunter2").exception()
    command = fresh.shell("echo hunter2; hunter2")
    fresh.client.wait(command)
    assert "hunter2" in repr(fresh.client.show(executor.job)) and "hunter2" in repr(
        fresh.client.show(command)
    )
    for job in (executor.job, command):
        seen = [
            other.wait(job),
            other.task(f"{job}.1"),
            list(other.attempts(job)),
            other.ls(),
            other.why(job),
        ]
        assert seen[0].private and seen[0].tasks.failed == 1
        assert "hunter2" not in repr(seen) and str(fresh.cwd) not in repr(seen)
    with pytest.raises(rota.DeniedError, match="belongs to"):
        other.fetch(command, fresh.cwd)


def test_only_an_admin_gives_out_power(served):
    user, admin = served.as_user("carol"), served.as_user("dave", admin=True)
    job = user.submit(["true"], hold=True)
    for attempt in (
        lambda: user.join_token(everyone=True),
        lambda: user.login_token(user="dave"),
        lambda: user.submit(["true"], urgent=True),
        lambda: user.alter(job, urgent=True),
        lambda: admin.login_token(user=served.client.whoami()),
    ):
        with pytest.raises(rota.DeniedError, match="only "):
            attempt()
    assert admin.alter(job, urgent=True).urgent
    assert not user.alter(job, time="9d").urgent, "what an admin put ahead cannot be swapped for more"
    with pytest.raises(rota.RefusedError, match="only carol can refresh"):
        admin.retry(job, refresh=True)
    admin.join_token(everyone=True)
    served.client.set_user("dave", admin=False)
    assert [token.kind for token in admin.tokens()] == ["login"]


def test_only_an_admin_stretches_a_running_task_into_a_maintenance_window(fresh):
    fresh.start_server()
    fresh.join("far", fresh.client.join_token())
    fresh.client.maintain("far", start="2h", duration="1h")
    alter = f"{shlex.join(ROTA)} alter $ROTA_JOB --time"  # a task is never an admin
    job = fresh.shell(f"{alter} 1h; {alter} 3h 2>said; touch asked; {gate()}", time="10m")
    until((fresh.cwd / "asked").exists)
    assert "runs on far, which is due for 1h of maintenance" in (fresh.cwd / "said").read_text()
    assert fresh.client.show(job).request.time_s == 3_600
    assert fresh.client.alter(job, time="3h").request.time_s == 3 * 3_600


def test_a_users_own_node_runs_only_their_jobs_and_is_theirs_to_change(fresh):
    fresh.start_server()
    other = fresh.as_user("bob")
    fresh.join("bobs", other.join_token())
    job = fresh.client.submit(["true"], cwd=fresh.cwd)
    assert "no node that runs its owner's jobs" in job.message
    assert other.drain("bobs") == ["bobs"]
    assert "only bob's jobs" in fresh.rota("nodes").stdout


def test_revoking_a_token_closes_its_connections_and_no_others(served):
    user, second = served.as_user("frank"), served.as_user("frank")
    address = user._connection.address
    assert address.secret.encode() not in b"".join(path.read_bytes() for path in served.home.glob("rota.db*"))
    job, failures = user._send(rota.client.submit.drafts.of_calls({"hold": True})).id, []

    def wait():
        try:
            user._connection.request_once("GET", f"/jobs/{job}", dict, {"wait": 50})
        except rota.RotaError as error:
            failures.append(error)

    (waiter := threading.Thread(target=wait)).start()
    with open_socket(address, f"/jobs/{job}/calls") as link:
        assert served.client.revoke("frank", second.tokens()[0].id) == 1
        with pytest.raises(ConnectionClosed):
            while True:
                link.recv(20)
    until(lambda: failures, 20)
    waiter.join()
    assert isinstance(failures[0], rota.DeniedError)
    with pytest.raises(rota.DeniedError, match="revoked"):
        user.ls()
    assert second.whoami() == "frank"

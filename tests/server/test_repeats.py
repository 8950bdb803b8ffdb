"""Requests whose reply is lost after the server has acted."""

import pytest

from rota.errors import UnreachableError
from rota.net import http

from support.clusters import gate, lines, until


@pytest.fixture
def lose_reply(monkeypatch):
    """Of the next request that ends in the verb. `meanwhile` runs before the client repeats it."""

    def lose(verb, meanwhile):
        real = http.request

        def request(address, method, path, *rest):
            answer = real(address, method, path, *rest)
            if path.endswith(verb):
                monkeypatch.setattr(http, "request", real)
                meanwhile()
                raise UnreachableError("the reply was lost")
            return answer

        monkeypatch.setattr(http, "request", request)

    return lose


def restart(cluster):
    cluster.kill("server")
    cluster.start_server()


def until_started(cluster, job, attempts):
    until(lambda: len(lines(cluster.cwd / "starts")) == attempts)
    until(lambda: any(task.job == job for task in cluster.client.running()) and cluster.node_state() == "up")


def test_requeue_stops_one_attempt(fresh, lose_reply):
    client = fresh.serve().client
    job = fresh.shell(f"echo >> starts; {gate()}")
    until_started(fresh, job, 1)
    lose_reply("requeue", lambda: (restart(fresh), until_started(fresh, job, 2)))
    assert client.requeue(job) == 1
    (fresh.cwd / "gate").touch()
    assert fresh.causes(client.wait(job)) == ["cancelled", "success"]


def test_a_signal_arrives_once_and_not_at_a_later_task(fresh, lose_reply):
    client, got = fresh.serve().client, fresh.cwd / "got"
    traps = "".join(f"trap 'echo {name} >> got' {name}; " for name in ("USR1", "USR2"))
    job = fresh.shell(f"{traps} echo >> starts; {gate('gate$ROTA_TASK')}", array="1-2", max_running=1)
    until_started(fresh, job, 1)
    lose_reply("signal", lambda: (until(lambda: lines(got)), restart(fresh)))
    assert client.signal(job, "USR1") == 1

    def go_on():
        until(lambda: "USR2" in lines(got))
        (fresh.cwd / "gate1").touch()
        until_started(fresh, job, 2)

    lose_reply("signal", go_on)
    assert client.signal(job, "USR2") == 1
    (fresh.cwd / "gate2").touch()
    assert client.wait(job).state == "succeeded" and lines(got) == ["USR1", "USR2"]


def test_a_release_is_not_refused_because_it_has_worked(cluster, lose_reply):
    job = cluster.shell("true", hold=True)
    lose_reply("release", lambda: cluster.client.wait(job))
    assert cluster.client.release(job).state == "succeeded"


def test_a_hold_does_not_undo_a_later_release(cluster, lose_reply):
    job = cluster.shell(gate(), array="1-2", max_running=1)
    lose_reply("hold", lambda: cluster.client.release(job))
    cluster.client.hold(job)
    (cluster.cwd / "gate").touch()
    assert cluster.client.wait(job, timeout=60).state == "succeeded"

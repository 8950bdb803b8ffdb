"""A client says what it waits for when its server is silent, and only then."""

import contextlib
import os
import signal
import sys

import pytest

from rota.net import silence

from support.clusters import gate, lines, until
from support.pseudo_terminal import Terminal

CALLS = f"""
    import os, rota
    with rota.Executor() as executor:
        print(executor.submit(os.system, "touch called; {gate()}").result())
"""


@contextlib.contextmanager
def stopped(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def start(cluster, name, *args, **options):
    with (cluster.cwd / name).open("w") as said:
        return cluster.spawn(*args, stdout=said, stderr=said, **options)


@pytest.mark.slow
def test_every_kind_of_wait_names_a_stopped_server_and_goes_on_after_it(fresh):
    fresh.listen()
    fresh.start_agent("--cpus", "4")
    remote = {"ROTA_TOKEN": fresh.client.login_token(), "ROTA_HOME": ""}
    clients = {
        "run": start(fresh, "run", "run", "--", "sh", "-c", f"touch started; {gate()}"),
        "calls": start(fresh, "calls", fresh.script(CALLS), program=[sys.executable]),
    }
    until(lambda: (fresh.cwd / "started").exists() and (fresh.cwd / "called").exists())
    with Terminal(fresh, "shell", size=(24, 250)) as terminal:
        terminal.shows("ready>")
        with stopped(fresh.server):
            clients["ls"] = start(fresh, "ls", "ls")
            clients["tls"] = start(fresh, "tls", "ls", env=remote)
            for name in ("run", "calls", "ls"):
                until(lambda name=name: f"`kill -CONT {fresh.server.pid}`" in (fresh.cwd / name).read_text())
            until(lambda: f"waiting for the server at {fresh.endpoint}" in (fresh.cwd / "tls").read_text())
            terminal.shows("[rota: waiting for the server")
        terminal.shows("[rota: the server has answered]")
    (fresh.cwd / "gate").touch()
    for name, client in clients.items():
        assert client.wait(60) == 0
        assert "rota: the server has answered" in lines(fresh.cwd / name)


def test_a_server_that_is_gone_is_named_while_it_is_tried_again(fresh):
    fresh.start_server()
    fresh.kill("server")
    client = start(fresh, "said", "ls")
    until(lambda: "waiting for the server at" in (fresh.cwd / "said").read_text())
    assert lines(fresh.cwd / "said")[0].endswith("no server answers: Connection refused")
    client.kill()


def test_a_long_poll_gets_a_heartbeat_each_second(cluster, monkeypatch):
    """Counted, since a starved server would rightly be reported."""
    job, heard = cluster.shell("true", hold=True), []
    monkeypatch.setattr(silence, "heard_from", heard.append)
    view = cluster.client._connection.request_once("GET", f"/jobs/{job}", dict, {"wait": 2.5})
    assert view["id"] == job and len(heard) > 1


@pytest.mark.slow
def test_a_wait_keeps_its_timeout_against_a_stopped_server(fresh):
    job = fresh.serve().shell(gate())
    with stopped(fresh.server):
        assert f"nothing is known of {job}" in fresh.rota("wait", "--timeout", "1s", job, status=1).stderr

import contextlib
import hashlib
import os
import re
import resource
import sqlite3
import subprocess
import sys
import tempfile

import msgspec
import pytest
from websockets.client import ClientProtocol
from websockets.sync.client import unix_connect
from websockets.uri import parse_uri

import rota
from rota.host.home import Home, host_name
from rota.model.version import PREVIOUS_VERSION, PROTOCOL, VERSION
from rota.net import connecting, http
from rota.wire.addresses import decode_token

from support.clusters import gate, lines, pids, until


def request(cluster, method, path, body=b""):
    with http.exchange(Home.locate(cluster.home).address, method, path, body=[body]) as reply:
        return reply.read()


def test_results_and_environments_expire_and_the_record_stays(fresh, monkeypatch):
    fresh.configure(keep_results="1s")
    fresh.client.ls()
    monkeypatch.setenv("SECRET", secret := os.urandom(16).hex())
    with fresh.executor(name="brief") as executor:
        executor.submit(lambda data: print("said") or data + b"!", bytes(1_000_000)).result()
    until(lambda: fresh.client.show("brief").results_expired and not list(fresh.home.glob("blobs/*/*")))
    assert fresh.causes("brief") == ["success"]
    assert "have been deleted" in fresh.rota("logs", "brief", status=1).stderr
    with pytest.raises(rota.RefusedError, match="deleted"):
        rota.Executor.attach("brief", home=fresh.home)
    fresh.client.down()
    assert not any(secret.encode() in path.read_bytes() for path in fresh.home.glob("rota.db*"))


@pytest.mark.slow
def test_a_job_whose_client_is_gone_is_closed_and_stays_collectable(fresh):
    fresh.configure(client_timeout="3s")
    fresh.python("import os, rota; e = rota.Executor(name='x'); e.submit(abs, -3); e.flush(); os._exit(0)")
    assert fresh.client.wait("x").state == "succeeded"
    with rota.Executor.attach("x", home=fresh.home) as executor:
        assert executor.futures[0].result() == 3


def test_a_failed_commit_is_refused_with_its_reason_and_loses_nothing(fresh):
    job = fresh.serve().shell(f"echo $$ >> pids; {gate()}; echo kept")
    pids(fresh.cwd / "pids")
    limits = resource.prlimit(fresh.server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(fresh.server.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    assert "cannot write to" in fresh.rota("submit", "--", "true", status=1).stderr
    assert re.search("cannot (write to|use its file)", fresh.rota("submit", input="true", status=1).stderr)
    (fresh.cwd / "gate").touch()
    resource.prlimit(fresh.server.pid, resource.RLIMIT_FSIZE, limits)
    assert fresh.client.wait(job).state == "succeeded"
    assert (fresh.client.output(job), len(lines(fresh.cwd / "pids"))) == ("kept\n", 1)
    assert [listed.id for listed in fresh.client.ls()] == [job]


@pytest.mark.slow
def test_a_bug_in_acting_on_a_commit_delays_its_orders_and_stops_nothing(fresh):
    once = """
        from rota.cli.main import main
        from rota.server.links.dispatch import Dispatch
        orders = Dispatch.orders
        def fail_once(*arguments):
            Dispatch.orders = orders
            raise ZeroDivisionError
        Dispatch.orders = fail_once
        main()
    """
    fresh.server = fresh.spawn(
        fresh.script(once), "server", program=[sys.executable], stderr=subprocess.DEVNULL
    )
    until(lambda: fresh.pid("server") == fresh.server.pid)
    fresh.start_agent()
    job = fresh.client.wait(fresh.shell("true"), timeout=60)
    assert fresh.causes(job.id) == ["success"]


def test_a_job_whose_stored_work_is_damaged_is_cancelled_and_the_others_run(fresh):
    fresh.start_server()
    damaged, sound = fresh.shell("true", cpus=2), fresh.shell("true")
    fresh.client.down()
    with contextlib.closing(sqlite3.connect(fresh.home / "rota.db")) as database, database:
        database.execute("UPDATE submissions SET work = x'c1' WHERE job = ?", [damaged])
    assert fresh.client.wait(sound).state == "succeeded"
    assert "cannot be read" in fresh.client.ls()[-1].message


def test_a_node_on_another_file_system_downloads_its_blobs(fresh):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == fresh.cwd.stat().st_dev:
        pytest.skip("there is no second file system at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as elsewhere:
        (fresh.home / "nodes").mkdir(parents=True)
        (fresh.home / "nodes" / host_name()).symlink_to(elsewhere)
        data = os.urandom(5_000_000)
        with fresh.executor() as executor:
            assert list(executor.map(bytes.hex, [data] * 4)) == [data.hex()] * 4
        fresh.client.down()
        (fresh.home / "nodes" / host_name()).unlink()


def test_tasks_spread_over_nodes(fresh):
    fresh.start_server()
    job = fresh.shell(f"echo $ROTA_NODE >> nodes; {gate()}", array="1-9")
    assert "no node is connected" in fresh.client.show(job).message
    for name in ("a", "b"):
        fresh.start_agent(name=name)
    until(lambda: sorted(lines(fresh.cwd / "nodes")) == ["a", "a", "b", "b"])


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "/jobs", b"{", "truncated"),
        ("POST", "/jobs", b'{"key": "k", "name": "n"}', "work"),
        (
            "POST",
            "/jobs",
            b'{"key":"k","name":"n","work":{"cwd":"/","program":{"type":"command","argv":[]}}}',
            "no command",
        ),
        ("GET", "/jobs?limit=0", b"", "limit"),
        ("GET", "/jobs/" + "9" * 30, b"", "job"),
        ("PUT", "/blobs/not-a-digest", b"x", "not a SHA-256"),
        ("POST", "/blobs", b'{"directory": "nodes/n", "blobs": ["../../rota.db"]}', "not a SHA-256"),
        ("POST", "/blobs", b'{"directory": "nodes/../..", "blobs": []}', "not a node's directory"),
        ("PUT", "/blobs/" + hashlib.sha256(b"other").hexdigest(), b"x", "changed while"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_request_is_a_usage_error(cluster, method, path, body, cause):
    with pytest.raises(rota.UsageError, match=cause):
        request(cluster, method, path, body)


def test_an_oversized_request_is_refused(cluster):
    with pytest.raises(rota.UsageError, match="over 128M"):
        request(cluster, "POST", "/jobs", bytes(129 << 20))


@pytest.mark.parametrize(
    ("protocol", "cause"),
    [
        (PROTOCOL + 1, f"newer than {VERSION} (protocol {PROTOCOL + 1}), but the server is rota {VERSION}"),
        (
            PROTOCOL - 2,
            f"older than {PREVIOUS_VERSION} (protocol {PROTOCOL - 2}), but the server is rota {VERSION}",
        ),
        (PROTOCOL, "cannot read a message"),
    ],
)
def test_a_peer_that_is_not_understood_is_told_why(cluster, protocol, cause):
    address = str(Home.locate(cluster.home).socket)
    with unix_connect(address, f"ws://localhost/api/v1/agent?protocol={protocol}") as link:
        if protocol == PROTOCOL:
            link.send(b"\xc1")
        assert cause in msgspec.msgpack.decode(link.recv())[0]["message"]


@pytest.mark.slow
def test_it_stops_in_good_order_while_a_websocket_is_half_closed(fresh):
    fresh.listen()
    address = decode_token("login", fresh.client.login_token())
    executor = fresh.executor()
    connection, _ = connecting.connect(address, 10)
    with contextlib.closing(connection):
        target = f"ws://rota/api/v1/jobs/{executor.job}/calls?client=a&protocol={PROTOCOL}"
        protocol = ClientProtocol(parse_uri(target))
        request = protocol.connect()
        request.headers.update(address.headers)
        protocol.send_request(request)
        connection.sendall(b"".join(protocol.data_to_send()))
        protocol.receive_data(connection.recv(4096))
        protocol.send_close()
        connection.sendall(b"".join(protocol.data_to_send()))
        while connection.recv(4096):  # the server then waits for this side to end TLS, which it never does
            pass
        executor.shutdown()
        fresh.server.terminate()
        assert fresh.server.wait(60) == 0

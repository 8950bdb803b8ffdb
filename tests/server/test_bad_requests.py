"""Slow, oversized and malformed requests, on a server without agents, so that nothing runs."""

import contextlib
import os
import socket

import msgspec
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import unix_connect

from rota.client.submit import drafts
from rota.model.cluster.nodes import Gpu, NodeInfo, Status
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import Cause, Ending, Stream, Usage
from rota.model.version import PROTOCOL
from rota.wire import calls, slots

from support.clusters import Cluster, until
from support.effort import EFFORT

pytestmark = pytest.mark.xdist_group("bad requests")
many = settings(max_examples=25 * EFFORT, phases=[Phase.generate])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bad")
    with contextlib.closing(Cluster(directory / "home", directory)) as cluster:
        cluster.configure(log_file="log", shared_paths="/", kill_grace="10ms")
        cluster.start_server()
        yield cluster
        cluster.server.terminate()
        cluster.server.wait()
        cluster.client.down = lambda cancel: None


def sent(cluster, data):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(cluster.client._connection.address.endpoints[0])
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        connection.sendall(data)
    return connection


def post(path, body, length=None):
    return b"POST /api/v1%b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (
        path,
        length or len(body),
        body,
    )


def check_unharmed(cluster):
    assert cluster.client.ls(limit=1) is not None
    log = (cluster.home / "log").read_text()
    (cluster.home / "log").write_text("")
    assert log.partition("Traceback")[2][-1_500:] == ""


@pytest.mark.slow
def test_slow_callers_are_dropped_and_others_are_served_meanwhile(served):
    slow = [sent(served, start) for start in [b"", b"GET /api/v1/jobs HTTP/1.1\r\nhost"] * 100]
    stalled = sent(served, post(b"/jobs", b"{", 1_000))
    assert served.client.show(served.shell("true", hold=True)).state == "held"
    for connection in slow:
        with connection:
            assert b"came too slowly" in connection.recv(1_000)
    stalled.close()
    check_unharmed(served)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        pytest.param(b"GET / HTTP/1.1\r\nx: " + b"y" * (4 << 20), b"is over 64K", id="head"),
        pytest.param(post(b"/jobs", b"", 1 << 40), b"is over 128M", id="submission"),
        pytest.param(post(b"/statuses", b"", 5 << 20), b"is over 4M", id="other body"),
        pytest.param(post(b"/pools/p", b'{"settings": {"a": ' + b"[" * 500_000), b" 400 ", id="nesting"),
        pytest.param(post(b"/jobs", b"\xff{]"), b" 400 ", id="no JSON"),
        pytest.param(post(b"/enrol", b'{"name": "\\ud800"}'), b" 403 ", id="surrogate"),
        pytest.param(b"\x16\x03\x01 not HTTP\r\n\r\n", b" 400 ", id="no HTTP"),
    ],
)
def test_an_oversized_or_malformed_request_is_refused(served, data, words):
    with sent(served, data) as connection:
        said = b""
        while words not in said:
            said += (more := connection.recv(10_000))
            assert more, said
    check_unharmed(served)


_ODD = st.sampled_from(
    [0, 1, 2, -1, 4_097, 2**53, 2**63 - 1, 2**64 - 1, -(2**63), 0.5, 1e308, float("inf"), float("nan")]
)
_ODD |= st.sampled_from([None, True, "", "\0", "x" * 300, b"", b"\xc1", [], [[]], {}])


@st.composite
def damaged(draw, messages):
    """With a value or two replaced, at any depth."""

    def places(value):
        for key in (
            list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        ):
            yield value, key
            yield from places(value[key])

    plain = msgspec.msgpack.decode(msgspec.msgpack.encode(messages))
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from(list(places(plain))))
        holder[key] = draw(_ODD)
    return msgspec.msgpack.encode(plain)


@contextlib.contextmanager
def link(cluster, target):
    path, uri = (
        cluster.client._connection.address.endpoints[0],
        f"ws://localhost/api/v1{target}protocol={PROTOCOL}",
    )
    with contextlib.suppress(ConnectionClosed), unix_connect(path, uri) as connection:
        yield connection


@pytest.mark.slow
@many
@given(st.data())
def test_a_damaged_message_from_an_agent_harms_no_one_else(served, data):
    name = f"n{os.urandom(4).hex()}"
    hello = slots.Hello(name, NodeInfo(1, 1 << 30, "a", gpus=(Gpu("0", "card", 1),), labels={"a": "b"}), [])
    waiting = served.shell("true")
    with link(served, "/agent?") as agent:
        if data.draw(st.integers(0, 3)) == 0:
            agent.send(data.draw(damaged([hello])))
            job = waiting
        else:
            served.client.cancel(waiting)
            agent.send(msgspec.msgpack.encode([hello]))
            agent.recv()
            job = served.shell("true", node=name, array="1-3")
            run = msgspec.msgpack.decode(agent.recv(), type=list[slots.ToAgent])[-1]
            ended = slots.Ended(
                run.batch, 0, Ending(Cause.EXIT_CODE, 1, 9, "E", "d"), [Usage(1.0, 1.0, 1.0, 1)]
            )
            reports = [
                slots.Started(run.batch, 0, 1.0),
                slots.Wrote(run.batch, 0, Stream.STDOUT, b"x"),
                ended,
            ]
            messages = [slots.Heartbeat(Status(0, 1, 1), 1.0), slots.Reports(run.slot, 0, 9, reports, 1.0)]
            agent.send(data.draw(damaged([*messages, slots.SlotEnded(run.slot, "lost")]) | st.binary()))
        agent.ping().wait(0.1)
    served.client.cancel(job)
    assert served.client.overview() and len(list(served.client.attempts(job))) <= 3
    until(lambda: not any(node.state == "up" for node in served.client.nodes()))
    if served.client.nodes():
        served.client.remove_nodes("*")
    check_unharmed(served)


@many
@given(st.data())
def test_a_damaged_message_from_a_client_harms_no_one_else(served, data):
    job = served.client._send(drafts.of_calls({"cwd": served.cwd}))
    commands = [
        calls.Add(Inputs(0, [b"a", b"b"])),
        calls.Cancel([(0, 1)], False),
        calls.Use("n", 1),
        calls.Close(),
    ]
    with link(served, f"/jobs/{job.id}/calls?client=c&") as client:
        client.send(data.draw(damaged(commands) | st.binary() | st.text()))
        client.recv(30)
    served.client.cancel(job)
    check_unharmed(served)

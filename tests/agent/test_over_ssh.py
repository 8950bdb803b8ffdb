"""The agent that an SSH login starts, when its job or its server ends while it is still starting."""

import contextlib
import http.server
import os
import socketserver
import subprocess
import sys
import threading

import msgspec
import pytest

from rota.host.home import local_directory
from rota.model.cluster.nodes import HostLease

from support.clusters import until


class Enrolling(http.server.BaseHTTPRequestHandler):
    """A server that knows the node, and never takes its WebSocket."""

    def do_POST(self):
        self.send_response_only(200)
        self.send_header("Content-Length", len(body := b'{"name": "h1"}'))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("enrols", [False, True])
def test_an_agent_that_has_not_joined_leaves_with_its_login(enrols):
    key = os.urandom(6).hex()
    root, tunnel = local_directory() / f"loan-{key}", str(local_directory() / f"{key}.sock")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socketserver.UnixStreamServer(tunnel, Enrolling))
        if enrols:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        else:
            server.server_close()
        agent = subprocess.Popen(
            [sys.executable, "-c", "from rota.agent.over_ssh import main; main()"], stdin=subprocess.PIPE
        )
        stack.callback(agent.kill)
        agent.stdin.write(
            msgspec.json.encode(HostLease(key, "h1", "secret", None, 600, tunnel=tunnel)) + b"\n"
        )
        agent.stdin.flush()
        until((root / ("runners" if enrols else "enrolment.json")).exists)
        assert agent.poll() is None
        agent.stdin.close()
        agent.wait(30)
    assert not root.exists()

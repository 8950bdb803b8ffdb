"""The process that holds a job's SSH connections after its client has gone, until the job ends."""

import contextlib
import hashlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import msgspec

from rota.client.background.ssh_sessions import Orders, keeper_lock
from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RotaError
from rota.host import locks, systemd
from rota.host.home import Home
from rota.model.cluster.nodes import Loan
from rota.model.views import JobView
from rota.ssh.hosts import host_name
from rota.ssh.logins import Logins
from rota.ssh.tunnels import Tunnel
from rota.wire.api import Cancel, Named

_LOOK_S = 2
_HOPELESS = 4  # failures in a row on every host, before any task has started
_LEAVING_S = 5


def main() -> None:
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    connection = Connection(Home.locate(orders.home) if orders.home else orders.address)
    lock = keeper_lock(connection, orders.job)
    locks.acquire(lock, "another keeper", personal=True)
    systemd.leave_login()
    if os.fork():  # so that it is no child of the client, which would have to reap it
        os._exit(0)
    logins = Logins(Path(orders.logins), interactive=False)
    tunnels = {
        target: Tunnel(logins, target, installed, _loan(orders, target), orders.server)
        for target, installed in orders.hosts.items()
    }
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while True:
            try:
                return _until_finished(connection, orders.job, tunnels)
            except NotFoundError:
                return None
            except RotaError:
                if not _comes_back(connection, orders.token.lease_s):
                    return None
    finally:
        lock.unlink(missing_ok=True)
        for tunnel in tunnels.values():
            tunnel.slacken()
        deadline = time.monotonic() + _LEAVING_S
        for tunnel in tunnels.values():
            tunnel.cut(max(deadline - time.monotonic(), 0))
        shutil.rmtree(orders.logins, ignore_errors=True)


def _comes_back(connection: Connection, lease_s: float) -> bool:
    """After `rota down`, the next command may start the cluster again while the agents still wait."""
    deadline = time.monotonic() + lease_s
    while time.monotonic() < deadline:
        time.sleep(0.5)
        with contextlib.suppress(RotaError):
            return bool(connection.request_once("GET", "/caller", Named))
    return False


def _loan(orders: Orders, target: str) -> Loan:
    token = orders.token
    assert token.address.secret
    # The same for a later keeper, which so finds this one's agents. Two targets may be one machine.
    key = hashlib.sha256(f"{orders.job} {orders.submitted_at} {target}".encode()).hexdigest()[:12]
    return Loan(
        key, host_name(target), token.address.secret, orders.address.pin, token.lease_s, orders.tolerance
    )


def _until_finished(connection: Connection, job: int, tunnels: dict[str, Tunnel]) -> None:
    while not (
        view := connection.request("GET", f"/jobs/{job}", JobView, {"wait": _LOOK_S}, resuming=True)
    ).state.finished:
        if not view.started_at and all(tunnel.failures >= _HOPELESS for tunnel in tunnels.values()):
            target, tunnel = next(iter(tunnels.items()))
            because = f"no host could start its agent; {target}: {tunnel.trouble}"
            connection.request(
                "POST", f"/jobs/{job}/cancel", JobView, body=Cancel(because=because), resuming=True
            )

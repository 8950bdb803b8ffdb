"""The process that holds a job's SSH connections after its client has gone, until the job ends."""

import contextlib
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

import msgspec

from rota.client.connection import Connection
from rota.client.farms import Orders, keeper_lock
from rota.errors import RotaError
from rota.model.nodes import Loan
from rota.model.views import JobView
from rota.ssh.hosts import host_name
from rota.ssh.logins import Logins
from rota.ssh.tethers import Tether
from rota.wire import locks
from rota.wire.api import Cancel
from rota.wire.home import Home

_LOOK_S = 2
_HOPELESS = 4  # failures in a row on every host, before any task has started
_LEAVING_S = 5


def main() -> None:
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    connection = Connection(Home.locate(orders.home) if orders.home else orders.address)
    lock = keeper_lock(connection, orders.job)
    locks.acquire(lock, "another keeper", personal=True)
    if os.fork():  # so that it is no child of the client, which would have to reap it
        os._exit(0)
    logins = Logins(Path(orders.logins), interactive=False)
    tethers = {
        target: Tether(logins, target, installed, _loan(orders, target), orders.server)
        for target, installed in orders.hosts.items()
    }
    try:
        with contextlib.suppress(RotaError):  # the cluster is gone, and the agents' leases will run out
            _until_finished(connection, orders.job, tethers)
    finally:
        lock.unlink(missing_ok=True)
        for tether in tethers.values():
            tether.slacken()
        deadline = time.monotonic() + _LEAVING_S
        for tether in tethers.values():
            tether.cut(max(deadline - time.monotonic(), 0))
        shutil.rmtree(orders.logins, ignore_errors=True)


def _loan(orders: Orders, target: str) -> Loan:
    token = orders.token
    assert token.address.secret
    # Two names may lead to one machine, so the target is part of the id.
    key = hashlib.sha256(f"{token.address.secret} {target}".encode()).hexdigest()[:12]
    return Loan(
        key, host_name(target), token.address.secret, orders.address.pin, token.lease_s, orders.tolerance
    )


def _until_finished(connection: Connection, job: int, tethers: dict[str, Tether]) -> None:
    while not (
        view := connection.request("GET", f"/jobs/{job}", JobView, {"wait": _LOOK_S}, resuming=True)
    ).state.finished:
        if not view.started_at and all(tether.failures >= _HOPELESS for tether in tethers.values()):
            target, tether = next(iter(tethers.items()))
            because = f"no host could start its agent; {target}: {tether.trouble}"
            connection.request(
                "POST", f"/jobs/{job}/cancel", JobView, body=Cancel(because=because), resuming=True
            )

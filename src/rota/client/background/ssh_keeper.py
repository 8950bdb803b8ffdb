"""The keeper that holds the tunnels to a job's SSH hosts, until the job ends."""

import contextlib
import hashlib
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from rota.client.background import keeper
from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RefusedError, RotaError
from rota.host import locks
from rota.model.cluster.nodes import HostLease, Tolerance
from rota.model.views import JobView
from rota.ssh.hosts import host_name
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.ssh_program import contents
from rota.ssh.tunnels import Tunnels
from rota.wire.api import Cancel, Named, Token

_LOOK_S = 2
_STARTS = "starts.jsonl"
_START_S = 30  # after which the client no longer waits for an agent
_HOPELESS = 4  # failures in a row on every host, before any task has started
_LEAVING_S = 5


class Orders(msgspec.Struct, frozen=True):
    job: int
    submitted_at: float
    token: Token  # with which the agents join
    pin: str | None  # of the server's certificate
    server: str  # where tunnels come out
    logins: str  # their directory, which becomes the keeper's
    hosts: dict[str, Installed]
    tolerance: Tolerance
    variables: dict[str, dict[str, str]] = {}  # from each host's profile


class Start(msgspec.Struct, frozen=True):
    """A line of the file in which the keeper tells its client how each agent has started."""

    target: str
    trouble: str | None


def keeper_lock(connection: Connection, job: int) -> Path:
    address = connection.address
    return keeper.lock_path("keeper", os.fsencode(address.pin or address.endpoints[0]), str(job))


def start(connection: Connection, orders: Orders) -> None:
    log_path = Path(orders.logins, "keeper.log")
    if not keeper.start(__name__, connection, orders, cwd=os.getcwd(), log_path=log_path):
        said = log_path.read_text().strip().rpartition("\n")[2]
        raise RefusedError(f"cannot keep the connections to the hosts of job {orders.job}: {said}")


def open_starts(directory: Path) -> BinaryIO:
    """The client opens it first, since the keeper of a brief job soon removes its directory."""
    return open(directory / _STARTS, "a+b", buffering=0)


def wait_for_starts(connection: Connection, orders: Orders, starts: BinaryIO) -> dict[str, str | None]:
    """Of each host that is heard of in time, None or why its agent has not joined."""
    deadline = time.monotonic() + _START_S
    while True:
        is_last = time.monotonic() > deadline or not locks.is_held(keeper_lock(connection, orders.job))
        whole_lines = contents(starts).rpartition(b"\n")[0]
        heard = {each.target: each.trouble for each in msgspec.json.Decoder(Start).decode_lines(whole_lines)}
        if is_last or len(heard) == len(orders.hosts):
            return heard
        time.sleep(0.01)


def main() -> None:
    connection, orders = keeper.read_orders(Orders)
    # The lock is taken while the client still waits, and given up before the slow closing of the tunnels.
    with contextlib.ExitStack() as afterwards, keeper.holding(keeper_lock(connection, orders.job)):
        keeper.detach()
        tunnels = Tunnels(Logins(Path(orders.logins), interactive=False), orders.server)
        afterwards.callback(shutil.rmtree, orders.logins, ignore_errors=True)
        afterwards.callback(tunnels.close_all, _LEAVING_S)
        for target, installed in orders.hosts.items():
            tunnels.open(
                target, target, installed, _lease(orders, target), partial(_report_start, orders, target)
            )
        with contextlib.suppress(RotaError):
            keeper.outlast_outages(
                lambda: _until_job_ends(connection, orders.job, tunnels),
                lambda error: _comes_back(connection, error, orders.token.lease_s),
            )


def _report_start(orders: Orders, target: str, trouble: str | None) -> None:
    with contextlib.suppress(OSError), open_starts(Path(orders.logins)) as starts:
        starts.write(msgspec.json.encode(Start(target, trouble)) + b"\n")


def _lease(orders: Orders, target: str) -> HostLease:
    token = orders.token
    assert token.address.secret
    # The same for a later keeper, which so finds this one's agents. Two targets may be one machine.
    key = hashlib.sha256(f"{orders.job} {orders.submitted_at} {target}".encode()).hexdigest()[:12]
    return HostLease(
        key,
        host_name(target),
        token.address.secret,
        orders.pin,
        token.lease_s,
        orders.tolerance,
        variables=orders.variables.get(target, {}),
        keeps_blobs=True,
    )


def _until_job_ends(connection: Connection, job: int, tunnels: Tunnels) -> None:
    while True:
        view = keeper.wait_for_job(connection, job, _LOOK_S)
        if view.state.finished:
            return
        failing = tunnels.failing(_HOPELESS)
        if not view.started_at and len(failing) == len(tunnels):
            target, trouble = next(iter(failing.items()))
            cancel = Cancel(because=f"no host could start its agent; {target}: {trouble}")
            connection.request("POST", f"/jobs/{job}/cancel", JobView, body=cancel, resuming=True)


def _comes_back(connection: Connection, error: RotaError, lease_s: float) -> bool:
    """After `rota down`, the next command may start the cluster again while the agents still wait."""
    if isinstance(error, NotFoundError):
        return False
    deadline = time.monotonic() + lease_s
    while time.monotonic() < deadline:
        time.sleep(0.5)
        with contextlib.suppress(RotaError):
            connection.request_once("GET", "/caller", Named)
            return True
    return False

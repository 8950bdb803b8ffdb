"""What all keepers share. A keeper is a process that goes on working for a job after its client has gone.

The client starts it with its orders on standard input, which keeps secrets off command lines, and waits until it has
detached. A lock keeps two keepers from doing the same work. It outlasts the server's restarts, and ends with its jobs.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from rota.client.transport.connection import Connection
from rota.client.transport.node_login import NodeLogin
from rota.errors import RotaError
from rota.host import locks, systemd
from rota.host.home import Home, local_directory
from rota.host.launch import python_command
from rota.host.this_node import AgentSocket
from rota.model.views import JobView
from rota.wire.addresses import Address

T = TypeVar("T")


class _Input(msgspec.Struct, frozen=True):
    home: str | None  # of the cluster, or else
    address: Address  # how the job's owner reaches it
    orders: msgspec.Raw
    agent_socket: AgentSocket | None = None  # which renews the address's secret, on a node


def lock_path(kind: str, cluster: bytes, key: str) -> Path:
    """Keepers that an earlier release started hold these too, so a path must never change."""
    return local_directory() / f"{kind}-{hashlib.sha256(cluster).hexdigest()[:12]}-{key}.lock"


def start(module: str, connection: Connection, orders: msgspec.Struct, *, cwd: str, log_path: Path) -> bool:
    """Run the module's `main` until it has detached. False if it failed before that, and the log then says why."""
    home = str(connection.home.path) if connection.home else None
    agent_socket = connection.node_login.agent_socket if connection.node_login else None
    given = _Input(home, connection.address, msgspec.Raw(msgspec.json.encode(orders)), agent_socket)
    with log_path.open("wb") as log:
        done = subprocess.run(
            python_command(module),
            input=msgspec.json.encode(given),
            stdout=log,
            stderr=log,
            cwd=cwd,
            start_new_session=True,
        )
    return done.returncode == 0


def read_orders(kind: type[T]) -> tuple[Connection, T]:
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=_Input)
    if given.agent_socket:
        connection = Connection(NodeLogin(given.agent_socket))
    else:
        connection = Connection(Home.locate(given.home) if given.home else given.address)
    return connection, msgspec.json.decode(given.orders, type=kind)


def detach() -> None:
    """Let the client's `start` return. From now on SIGTERM unwinds this process."""
    systemd.leave_login()
    if os.fork():  # so that it is no child of the client, which would have to reap it
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


@contextlib.contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Raises RefusedError if another keeper has it. A log beside the lock goes with it."""
    held = locks.acquire(lock, "another keeper", personal=True)
    try:
        yield
    finally:
        lock.with_suffix(".log").unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
        held.release("exit")


def outlast_outages(work: Callable[[], None], should_go_on: Callable[[RotaError], bool]) -> None:
    """Begin the work again after each error for which `should_go_on` says so, which may take its time."""
    while True:
        try:
            return work()
        except RotaError as error:
            if not should_go_on(error):
                raise


def wait_for_job(connection: Connection, job: int, wait_s: float) -> JobView:
    """The job once it has finished, or after `wait_s`. A server that is away is given ten minutes."""
    return connection.request("GET", f"/jobs/{job}", JobView, {"wait": wait_s}, resuming=True)

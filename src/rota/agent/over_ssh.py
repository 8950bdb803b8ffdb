"""An agent that was started over SSH. Each login runs this, and at most one of them is the agent.

Once it has joined, the agent outlives its login until its lease runs out. A later login only hands it a new
tunnel, and stands by in case it dies. One that brings a newer release takes its place, and adopts its tasks.
"""

import contextlib
import os
import select
import signal
import sys
from pathlib import Path

import msgspec

from rota.agent import enrolment, event_loop
from rota.agent.options import AgentConfig, Options
from rota.agent.slots import machine_setup
from rota.errors import RotaError
from rota.host import locks
from rota.host.home import local_directory, private_directory
from rota.host.launch import start_logging
from rota.model.cluster.nodes import AGENT_JOINED, HostLease
from rota.runner.removal import remove_tree
from rota.wire.addresses import Address


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        _run(msgspec.json.decode(sys.stdin.readline(), type=HostLease))
    except (RotaError, OSError) as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # a transfer's thread must not keep it alive


def _run(lease: HostLease) -> None:
    root = private_directory(local_directory() / f"loan-{lease.id}")
    tunnel = root / "server.sock"
    lock_path = root / "agent.lock"
    os.replace(lease.tunnel, tunnel)
    holder = locks.last_holder(lock_path)
    if holder and holder.is_older:
        locks.ask_to_exit(lock_path, signal.SIGKILL)  # on SIGTERM it would take its tasks with it
    if locks.is_held(lock_path):
        _say_joined()
    while locks.is_held(lock_path):
        if _login_ends(0.5) or not root.exists():
            return
    if not root.exists():
        return
    lock = locks.acquire(lock_path, "another agent", personal=True)
    is_first = not (root / "runners").exists()

    def abandoned() -> bool:
        """With no tasks to keep and no tunnel, waiting out the lease would gain nothing."""
        return is_first and _login_ends(0)

    try:
        join_address = Address((str(tunnel),), lease.pin, lease.secret)
        joined = enrolment.enrol(root, lease.name, join_address, lease.lease_s, abandoned)
    except RotaError:
        if is_first:
            remove_tree(root)
        raise
    log = os.open(root / "agent.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def on_joining() -> None:
        """Until now the login has heard of any failure. Its stream would block once its connection is cut."""
        _say_joined()
        os.dup2(log, 2)

    os.chdir("/")
    start_logging()
    if lease.uv:
        os.environ["ROTA_UV"] = lease.uv
    setup = machine_setup.take(lease.variables)
    if "PATH" in lease.variables:
        os.environ["PATH"] = setup.path_from(lease.variables["PATH"])
    config = AgentConfig(
        joined.name or lease.name,
        root,
        joined.address,
        Options(cpus=lease.cpus, tolerance=lease.tolerance),
        lease_s=lease.lease_s,
        abandoned=abandoned,
        on_joining=on_joining,
        setup=setup,
        lasting_cache=Path(f"/var/tmp/rota-cache-{os.getuid()}") if lease.keeps_blobs else None,
    )
    event_loop.serve(config, lock)


def _say_joined() -> None:
    with contextlib.suppress(OSError):  # the login has ended
        os.write(2, f"\n{AGENT_JOINED}\n".encode())


def _login_ends(within_s: float) -> bool:
    return bool(select.select([sys.stdin], [], [], within_s)[0])

"""Starting an agent that a person or a personal server asked for."""

import logging
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rota.agent import enrolment, event_loop
from rota.agent.hardware import gpus
from rota.agent.options import AgentConfig, Options
from rota.agent.slots import accounts, machine_setup
from rota.errors import RotaError, UsageError
from rota.host import locks, restrictions, time_scale
from rota.host.home import Home, host_name
from rota.host.launch import start_logging
from rota.model.cluster.nodes import check_node_name
from rota.wire.addresses import Address, decode_token


def run(
    options: Options, token: str | None, *, only_enrol: bool = False, lease_s: float | None = None
) -> None:
    """Offer this host to a cluster: the token's, the one that it joined before, or the one in its own home."""
    home = Home.locate()
    name = options.name or host_name()
    check_node_name(name)
    time_scale.factor()  # a bad one is refused now, and not in the middle of a loop
    event_loop.offered_cpus(options)
    gpus.check(options)
    accounts.check_allowed(options.allowed_accounts)
    if options.scratch and not (os.path.isdir(options.scratch) and os.access(options.scratch, os.W_OK)):
        raise UsageError(f"the scratch directory {options.scratch} does not exist, or cannot be written to")
    join_address = decode_token("join", token) if token else None
    start_logging()
    if lease_s:
        _run_once(name, options, join_address, lease_s)
        return
    home.create()
    root = enrolment.directory(home, name, join_address)
    if root is None:
        if not only_enrol:
            _run_beside_server(home, name, options, personal=False)
        return
    lock = locks.acquire(root / "agent.lock", "another agent", personal=False)
    joined = enrolment.enrol(root, name, join_address)
    if only_enrol:
        lock.release("exit")
    else:
        event_loop.serve(AgentConfig(joined.name or name, root, joined.address, options), lock)


def main() -> None:
    """The agent of a personal cluster."""
    start_logging()
    restrictions.limit_descriptors(restrictions.USUAL_DESCRIPTORS)  # the server's is not for tasks
    try:
        _run_beside_server(
            Home.locate(sys.argv[1]), host_name(), Options(cpus=int(sys.argv[2]) or None), personal=True
        )
    except RotaError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(1)
    os._exit(0)  # a transfer's thread must not keep the lock


def _run_once(name: str, options: Options, join_address: Address | None, lease_s: float) -> None:
    """As on a machine that a pool started, where nobody will come back for anything."""
    if not join_address:
        raise UsageError("--lease needs a token")
    setup = machine_setup.take()
    options = replace(options, scratch=options.scratch or setup.scratch)
    root = Path(tempfile.mkdtemp(prefix="rota-agent-", dir=options.scratch))
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        lock = locks.acquire(root / "agent.lock", "another agent", personal=False)
        joined = enrolment.enrol(root, name, join_address, lease_s)
        config = AgentConfig(joined.name or name, root, joined.address, options, lease_s=lease_s, setup=setup)
        event_loop.serve(config, lock)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _run_beside_server(home: Home, name: str, options: Options, *, personal: bool) -> None:
    lock = locks.acquire(home.agent_lock(name), "another agent", personal=personal)
    event_loop.serve(AgentConfig(name, home.node(name), home.address, options, home, personal), lock)

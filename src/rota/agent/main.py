"""Starting an agent that a person or a personal server asked for."""

import logging
import math
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rota.agent import enrolment, event_loop, user_logins
from rota.agent.hardware import gpus
from rota.agent.options import AgentConfig, Options
from rota.agent.slots import accounts, machine_setup
from rota.errors import RefusedError, RotaError, UsageError
from rota.host import locks, restrictions, this_node, time_scale
from rota.host.home import Home, host_name
from rota.host.launch import start_logging
from rota.model.cluster.nodes import check_node_name
from rota.wire.addresses import Address, decode_token

log = logging.getLogger(__name__)


def check(options: Options) -> str:
    """Refuse what no agent could start with. Gives the node's name."""
    name = options.name or host_name()
    check_node_name(name)
    time_scale.factor()  # a bad one is refused now, and not in the middle of a loop
    event_loop.offered_cpus(options)
    gpus.check(options)
    accounts.check_allowed(options.allowed_accounts)
    if options.scratch and not (os.path.isdir(options.scratch) and os.access(options.scratch, os.W_OK)):
        raise UsageError(f"the scratch directory {options.scratch} does not exist, or cannot be written to")
    return name


def joined_server(path: Path, name: str) -> str | None:
    """The address of the cluster that the node with this home has joined."""
    root = enrolment.directory(Home(path), name, None)
    return str(enrolment.enrol(root, name, None).address) if root else None


def check_in_no_other_cluster(path: Path, name: str, token: str) -> None:
    """For an agent that will be started without a token, and so could not choose between two."""
    home = Home(path)
    wanted = enrolment.directory(home, name, decode_token("join", token))
    for root, joined in enrolment.finished(home, name).items():
        if root != wanted:
            raise RefusedError(
                f"{name} is a node of another cluster, at {joined.address}, so nothing was changed",
                f"run `rota nodes rm {joined.name}` there; if that cluster is gone, stop the agent and delete {root}",
            )


def join(
    path: Path, name: str, token: str | None, patience_s: float = math.inf
) -> enrolment.Enrolment | None:
    """Enrol without starting, also while the node's agent runs. None if the node is one beside its server."""
    join_address = decode_token("join", token) if token else None
    home = Home(path)
    home.create()
    root = enrolment.directory(home, name, join_address)
    if root is None:
        return None
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    joined = enrolment.enrol(root, name, join_address, patience_s)
    if joined.only_for:
        log.warning(
            "node=%s runs only %s's jobs; for everyone's, join again with a token from `rota nodes token --everyone`",
            joined.name,
            joined.only_for,
        )
    return joined


def run(
    options: Options, token: str | None, *, only_enrol: bool = False, lease_s: float | None = None
) -> None:
    """Offer this host to a cluster: the token's, the one that it joined before, or the one in its own home."""
    home = this_node.daemon_home(of_node=True)
    name = check(options)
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
    if only_enrol:
        join(home.path, name, token)
        return
    if token and locks.is_held(root / "agent.lock") and (joined := join(home.path, name, token)):
        raise RefusedError(
            f"{joined.name} now runs {joined.whose} jobs, under the agent that is already running",
            "stop that one first to change its options or its server's address",
        )
    lock = locks.acquire(root / "agent.lock", "another agent", personal=False)
    joined = join(home.path, name, token)
    assert joined
    if _is_the_machines(home, options):
        user_logins.mark_machine(home)
    event_loop.serve(AgentConfig(joined.name or name, root, joined.address, options, login_home=home), lock)


def _is_the_machines(home: Home, options: Options) -> bool:
    """Whether all accounts' commands go to this node's cluster.

    An agent with both a name and a home of its own may be one of several, so it needs the admin's word.
    """
    is_apart = options.name and home != Home.default()
    return os.geteuid() == 0 and (not is_apart or this_node.SITE_SETTINGS.exists())


def main() -> None:
    """The agent of a personal cluster."""
    start_logging()
    restrictions.limit_descriptors(restrictions.USUAL_DESCRIPTORS)  # the server's is not for tasks
    try:
        _run_beside_server(
            Home.locate(sys.argv[1]), host_name(), Options(cpus=int(sys.argv[2]) or None), personal=True
        )
    except RotaError as error:
        log.error("%s", error)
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
    if os.geteuid() == 0 and not personal and home == Home.default():  # which others could not guess
        user_logins.mark_machine(home)
    event_loop.serve(AgentConfig(name, home.node(name), home.address, options, home, personal), lock)

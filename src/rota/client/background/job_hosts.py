"""A job's own SSH hosts: the client logs in and installs the agent, and then hands the logins to a keeper."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rota.client.background import ssh_keeper
from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.errors import RefusedError
from rota.host import locks
from rota.host.home import local_directory
from rota.model import os_errors
from rota.model.files.sites import Evidence, Site
from rota.model.jobs.job import Resources
from rota.model.jobs.task_spec import SshHosts
from rota.model.units import counted
from rota.model.views import JobView
from rota.net import connecting
from rota.ssh import host_selection, parallel
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.probing import ROOM_BYTES, Choice, Facts
from rota.wire.api import NewToken, Token


@dataclass
class JobHosts:
    ssh_hosts: SshHosts
    directory: Path
    installed: dict[str, Installed]  # by target
    sites: tuple[Site, ...]
    logins: Logins
    choices: list[Choice]
    handed_over: bool = False

    def look(self, directory: str, evidence: Evidence | None) -> tuple[Site, ...]:
        """The hosts' sites, and one that stands for those which turn out to have the directory."""

        def has_it(target: str) -> bool:
            script = self.installed[target].script("rota.host.files.evidence")
            asked = msgspec.json.encode((directory, evidence))
            said = self.logins.run(target, script, stdin=asked).stdout.split()
            return bool(said) and said[-1] != b"0"

        is_seen = evidence and True in parallel.each(has_it, list(self.installed))
        return (*self.sites, Site(unknown=True)) if is_seen else self.sites

    def hand_over(self, connection: Connection, job: JobView) -> None:
        token = connection.request("POST", "/tokens", Token, body=NewToken("join", job=job.id))
        orders = ssh_keeper.Orders(
            job=job.id,
            submitted_at=job.submitted_at,
            token=token,
            pin=connection.address.pin,
            server=_tunnel_end(connection),
            logins=str(self.directory),
            hosts=self.installed,
            tolerance=self.ssh_hosts.tolerance,
            variables={choice.target: choice.variables for choice in self.choices},
        )
        with ssh_keeper.open_starts(self.directory) as starts:
            ssh_keeper.start(connection, orders)
            self.handed_over = True
            troubles = ssh_keeper.wait_for_starts(connection, orders, starts)
        is_over = not is_kept(connection, job.id)
        for choice in filter(lambda choice: choice.used, self.choices):
            if choice.target not in troubles:
                late = (
                    ("chosen", "the job ended before its agent was heard from")
                    if is_over
                    else ("starting", "its agent is slow to join")
                )
                _tell_row(self.choices, choice.target, *late)
            elif trouble := troubles[choice.target]:
                _tell_row(self.choices, choice.target, "failed", f"its agent does not start: {trouble}")
            else:
                _tell_row(self.choices, choice.target, "used", choice.why)


def is_kept(connection: Connection, job: int) -> bool:
    return locks.is_held(ssh_keeper.keeper_lock(connection, job))


@contextlib.contextmanager
def log_in(ssh_hosts: SshHosts, request: Resources, *, with_uv: bool) -> Iterator[JobHosts]:
    """Log in, choose hosts and put the agent on them. Unless they are handed over, the logins end."""
    _check_enough_named(ssh_hosts, request.node_count)
    directory = _directory_for_logins()
    logins = Logins(directory, interactive=_has_terminal())
    memory_bytes = max(ssh_hosts.tolerance.min_free_memory_bytes or 0, request.memory_bytes or 0)
    hosts = None
    try:
        choices, installed = host_selection.choose_and_install(
            logins,
            list(ssh_hosts.hosts),
            max_hosts=ssh_hosts.max_hosts,
            max_load=ssh_hosts.tolerance.max_load,
            min_free_memory_bytes=memory_bytes or None,
            min_cpus=request.cpus,
            with_uv=with_uv,
        )
        if installed and ssh_hosts.environment:
            from rota.client.environments import bringing

            choices, installed = bringing.bring(logins, ssh_hosts.environment, choices, installed)
        for choice in choices:
            if not choice.used:
                _tell_row(choices, choice.target, "passed over", choice.why)
        if not installed:
            raise RefusedError(
                f"of {counted(len(choices), 'host')}, none can be used, so nothing was started"
            )
        used = [choice.facts for choice in choices if choice.used and choice.facts]
        _check_enough_used(used, request.node_count)
        hosts = JobHosts(
            ssh_hosts, directory, installed, tuple(facts.site for facts in used), logins, choices
        )
        yield hosts
    finally:
        if not hosts or not hosts.handed_over:
            logins.close_all()
            shutil.rmtree(directory, ignore_errors=True)


def _tell_row(choices: list[Choice], target: str, state: str, why: str) -> None:
    width = max(len(choice.target) for choice in choices)
    tell(f"{target:{width}}  {state:11}  {why}")


def _check_enough_named(ssh_hosts: SshHosts, nodes: int) -> None:
    if len(ssh_hosts.hosts) < nodes:
        named = counted(len(ssh_hosts.hosts), "host")
        raise RefusedError(f"a task needs {nodes} nodes, and --hosts names {named}", "name more")
    if ssh_hosts.max_hosts is not None and ssh_hosts.max_hosts < nodes:
        raise RefusedError(
            f"a task needs {nodes} nodes, and --max-hosts is {ssh_hosts.max_hosts}",
            "raise it, or leave it out",
        )


def _check_enough_used(used: list[Facts], nodes: int) -> None:
    most = max(Counter(facts.architecture for facts in used).values())
    if most < nodes:
        alike = "" if most == len(used) else " of one architecture"
        raise RefusedError(
            f"a task needs {nodes} nodes, and only {counted(most, 'host')}{alike} can be used, "
            "so nothing was started"
        )


def _tunnel_end(connection: Connection) -> str:
    """Where tunnels come out on this side: a socket's path, or HOST:PORT."""
    if connection.home:
        return str(connection.home.tunnel_socket)
    probe, endpoint = connecting.connect(connection.address, 10)
    probe.close()
    if connection.address.secret:
        return endpoint
    return str(Path(endpoint).with_suffix(".tunnel"))  # not where it would pass for this account


def _directory_for_logins() -> Path:
    """On a full disk ssh and the keeper would fail later, and could not say why."""
    parent = local_directory()
    try:
        with tempfile.TemporaryFile(dir=parent) as trial:
            trial.write(os.urandom(ROOM_BYTES))
        return Path(tempfile.mkdtemp(prefix="ssh-", dir=parent))
    except OSError as error:
        raise RefusedError(
            f"cannot keep the connections to hosts in {parent}: {os_errors.explain(error, parent)}",
            "make room there; nothing was started" if os_errors.is_of_disk(error) else None,
        ) from None


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()

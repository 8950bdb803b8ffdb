"""Borrowing SSH hosts for one job: the client logs in, and hands the connections to a keeper."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.errors import RefusedError
from rota.host import locks
from rota.host.home import local_directory
from rota.host.launch import python_command
from rota.model import os_errors
from rota.model.cluster.nodes import Tolerance
from rota.model.files.sites import Evidence, Site
from rota.model.jobs.job import Resources
from rota.model.jobs.task_spec import SshHosts
from rota.model.units import counted
from rota.model.views import JobView
from rota.net import connecting
from rota.ssh import host_selection, parallel
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.probing import ROOM_BYTES
from rota.wire import addresses
from rota.wire.api import NewToken, Token


class Orders(msgspec.Struct, frozen=True):
    """What a keeper reads on its standard input."""

    job: int
    submitted_at: float
    home: str | None  # of the cluster, or else
    address: addresses.Address  # how its owner reaches it
    token: Token
    server: str  # where tunnels come out
    logins: str
    hosts: dict[str, Installed]
    tolerance: Tolerance


@dataclass
class Borrowed:
    ssh_hosts: SshHosts
    directory: Path
    hosts: dict[str, Installed]
    sites: tuple[Site, ...]
    logins: Logins
    handed_over: bool = False

    def look(self, directory: str, evidence: Evidence | None) -> tuple[Site, ...]:
        """The hosts' sites, and one that stands for those which turn out to have the directory."""

        def has_it(target: str) -> bool:
            script, asked = (
                self.hosts[target].script("rota.host.files.evidence"),
                msgspec.json.encode((directory, evidence)),
            )
            return self.logins.run(target, script, stdin=asked).stdout.split()[-1:] not in ([], [b"0"])

        is_seen = evidence and True in parallel.each(has_it, list(self.hosts))
        return (*self.sites, Site(unknown=True)) if is_seen else self.sites

    def hand_over(self, connection: Connection, job: JobView) -> None:
        token = connection.request("POST", "/tokens", Token, body=NewToken("join", job=job.id))
        if home := connection.home:
            server = str(home.tunnel_socket)
        else:
            probe, server = connecting.connect(connection.address, 10)
            probe.close()
            if (
                not connection.address.secret
            ):  # a tunnel must not come out where it would pass for this account
                server = str(Path(server).with_suffix(".tunnel"))
        orders = Orders(
            job.id,
            job.submitted_at,
            str(home.path) if home else None,
            connection.address,
            token,
            server,
            str(self.directory),
            self.hosts,
            self.ssh_hosts.tolerance,
        )
        with (self.directory / "keeper.log").open("ab") as log:
            # It reads its orders, takes its lock and forks; only then does this return.
            command = python_command("rota.client.background.ssh_keeper")
            done = subprocess.run(
                command,
                input=msgspec.json.encode(orders),
                stdout=log,
                stderr=log,
                cwd=os.getcwd(),
                start_new_session=True,
            )
        if done.returncode:
            said = (self.directory / "keeper.log").read_text().strip().rpartition("\n")[2]
            raise RefusedError(f"cannot keep the connections to the hosts of job {job.id}: {said}")
        self.handed_over = True


def keeper_lock(connection: Connection, job: int) -> Path:
    cluster = hashlib.sha256(
        os.fsencode(connection.address.pin or connection.address.endpoints[0])
    ).hexdigest()
    return local_directory() / f"keeper-{cluster[:12]}-{job}.lock"


def is_kept(connection: Connection, job: int) -> bool:
    return locks.is_held(keeper_lock(connection, job))


@contextlib.contextmanager
def borrow(ssh_hosts: SshHosts, request: Resources, *, with_uv: bool) -> Iterator[Borrowed]:
    """Log in, choose hosts and put the agent on them. Unless they are handed over, the logins end."""
    directory = _directory_for_logins()
    logins, borrowed = Logins(directory, interactive=_has_terminal()), None
    try:
        choices, installed = host_selection.muster(
            logins,
            list(ssh_hosts.hosts),
            max_hosts=ssh_hosts.max_hosts,
            max_load=ssh_hosts.tolerance.max_load,
            min_free_memory_bytes=max(
                ssh_hosts.tolerance.min_free_memory_bytes or 0, request.memory_bytes or 0
            )
            or None,
            min_cpus=request.cpus,
            with_uv=with_uv,
        )
        width = max(len(choice.target) for choice in choices)
        for choice in choices:
            tell(f"{choice.target:{width}}  {'used' if choice.used else 'passed over':11}  {choice.why}")
        if not installed:
            raise RefusedError(
                f"of {counted(len(choices), 'host')}, none can be used, so nothing was started"
            )
        sites = tuple(choice.facts.site for choice in choices if choice.used and choice.facts)
        yield (borrowed := Borrowed(ssh_hosts, directory, installed, sites, logins))
    finally:
        if not borrowed or not borrowed.handed_over:
            logins.close_all()
            shutil.rmtree(directory, ignore_errors=True)


def _directory_for_logins() -> Path:
    """On a full disk ssh and the keeper would fail later, and could not say why."""
    parent = local_directory()
    try:
        with tempfile.TemporaryFile(dir=parent) as trial:
            trial.write(os.urandom(ROOM_BYTES))
        return Path(tempfile.mkdtemp(prefix="farm-", dir=parent))
    except OSError as error:
        raise RefusedError(
            f"cannot keep the connections to hosts in {parent}: {os_errors.explain(error, parent)}",
            "make room there; nothing was started" if os_errors.is_of_disk(error) else None,
        ) from None


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()

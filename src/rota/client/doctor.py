"""Checking this machine as a client, and having the server check the cluster. Nothing here starts a cluster."""

import os
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rota.client import site
from rota.client.transport.connection import Connection
from rota.errors import DeniedError, RotaError, UnreachableError, UsageError
from rota.host import locks, this_node
from rota.host.files import evidence
from rota.host.home import Home, local_directory
from rota.model.cluster.checkups import MOST_SKEW_S, Finding, Level
from rota.model.jobs.dialects import STAND_INS, Dialect, is_shim
from rota.model.text import listed
from rota.model.units import format_duration, format_size
from rota.model.version import PROTOCOL, VERSION, describe
from rota.wire.api import Identity
from rota.wire.checkups import AskCheckup, Checkup, ServerFacts

_ANSWER_S = 10
_FULL_BYTES = 100 << 20


def examine(connection: Connection, directories: Sequence[str | os.PathLike[str]]) -> list[Finding]:
    for directory in directories:
        if not os.path.isdir(directory):
            raise UsageError(f"there is no directory {os.fspath(directory)}")
    found = [*_disks(connection), *_site_settings(), *_stand_ins(), *_hidden_cluster(connection)]
    try:
        found += _cluster(connection, directories)
    except RotaError as error:
        found.append(Finding("server", Level.FAULT, error.message, error.hint or _hint(connection, error)))
    return found


def _hint(connection: Connection, error: RotaError) -> str | None:
    if isinstance(error, UnreachableError):
        return "see that the server runs, as with `systemctl status rota-server`, and that its port is open"
    if isinstance(error, DeniedError) and not connection.node_login:
        return "run `rota login` with a new token"
    return None


def _cluster(connection: Connection, directories: Sequence[str | os.PathLike[str]]) -> Iterator[Finding]:
    if connection.home and not locks.is_held(connection.home.server_lock):
        yield _not_running(connection.home)
        return
    caller = connection.request_once("GET", "/caller", Identity, timeout_s=_ANSWER_S)
    where = f"in {connection.home.path}" if connection.home else f"at {connection.address}"
    way = ", through this node" if connection.node_login else ""
    hint = None if caller.admin else "an admin's `rota doctor` also checks other users' accounts"
    yield Finding(
        "server", Level.OK, f"{where}; you are {caller.name}{', an admin' * caller.admin}{way}", hint
    )
    if caller.protocol != PROTOCOL:
        what = f"the server is {describe(caller.protocol)}, and this is {describe(PROTOCOL)}"
        yield Finding("versions", Level.FAULT, what, "upgrade the older, and restart it; that stops no task")
        return
    yield from _against_server(connection)
    usual = [] if caller.name == "root" else [Path.home(), Path()]
    paths = dict.fromkeys(os.path.realpath(each) for each in directories or usual)
    described = [(path, seen) for path in paths if (seen := evidence.describe(path))]
    yield from connection.request_once("POST", "/checkup", Checkup, body=AskCheckup(described)).findings


def _not_running(home: Home) -> Finding:
    holder = locks.last_holder(home.server_lock)
    if named := this_node.site_server():
        what = f"{this_node.SITE_SETTINGS} names the shared cluster {named}, which cannot be reached"
        local = os.path.isabs(named)
        hint = "start rota-server" if local else "start this machine's rota-agent, or run `rota login TOKEN`"
        return Finding("server", Level.FAULT, what, hint)
    locks.refuse_other_host(home.server_lock, "another server")
    if holder and not holder.personal and holder.ended != "down":
        what = f"the server of {home.path} has {'stopped' if holder.ended else 'crashed'}"
        return Finding("server", Level.FAULT, what, "start `rota server` again")
    return Finding(
        "server", Level.OK, f"none is running; the next command starts a personal one in {home.path}"
    )


def _against_server(connection: Connection) -> Iterator[Finding]:
    before = time.time()
    server = connection.request_once("GET", "/checkup", ServerFacts, timeout_s=_ANSWER_S)
    after = time.time()
    if server.version == VERSION:
        yield Finding("versions", Level.OK, f"this machine and the server have rota {VERSION}")
    else:
        what = f"this machine has rota {VERSION}, and the server {server.version}"
        yield Finding(
            "versions", Level.WARNING, what, "upgrade the older, and restart it; that stops no task"
        )
    if not before - MOST_SKEW_S < server.clock < after + MOST_SKEW_S:
        skew = format_duration(round(abs(after - server.clock)))
        what = (
            f"this machine's clock is {skew} {'ahead of' if after > server.clock else 'behind'} the server's"
        )
        yield Finding("clocks", Level.FAULT, what, "run `timedatectl set-ntp true` on both")


def _disks(connection: Connection) -> Iterator[Finding]:
    try:
        places = [local_directory()]
    except RotaError as error:
        yield Finding("disks", Level.FAULT, error.message, error.hint)
        places = []
    if home := connection.home:
        places.append(next(path for path in (home.path, *home.path.parents) if os.path.exists(path)))
    for place in places:
        if not os.access(place, os.W_OK):
            yield Finding("disks", Level.FAULT, f"you cannot write to {place}", "set another ROTA_HOME")
        elif (free_bytes := shutil.disk_usage(place).free) < _FULL_BYTES:
            what = f"this machine has {format_size(free_bytes)} free in {place}"
            yield Finding("disks", Level.FAULT, what, "make room there")


def _site_settings() -> Iterator[Finding]:
    """The file has the name of the server's own, and is easier to find."""
    try:
        settings = this_node.site_settings()
    except RotaError as error:
        yield Finding("settings", Level.FAULT, error.message, error.hint)
        return
    if unread := [key for key in settings if key != "server"]:
        named = str(settings.get("server", ""))
        own = Home.locate(named).settings if os.path.isabs(named) else "rota.toml in the server's ROTA_HOME"
        what = f"{this_node.SITE_SETTINGS} has {listed(unread)}, but only `server` counts there"
        yield Finding("settings", Level.FAULT, what, f"the server's settings go in {own}")


def _stand_ins() -> Iterator[Finding]:
    """Of the commands that a shell here would run."""
    for dialect in (Dialect.SLURM, Dialect.GRID_ENGINE):
        found = list(filter(None, map(shutil.which, STAND_INS[dialect])))
        own = [path for path in found if is_shim(path)]
        if not own:
            continue
        hint = f"run `rota setup` again, or `rota shims {os.path.dirname(own[0])}`"
        if real := [path for path in found if path not in own]:
            what = f"{own[0]} goes to rota, but {listed(real)} to another scheduler"
            yield Finding("stand-ins", Level.WARNING, what, hint)
        if python := _missing_python(own[0]):
            yield Finding("stand-ins", Level.FAULT, f"{own[0]} names {python}, which you cannot run", hint)
        elif not real:
            yield Finding("stand-ins", Level.OK, f"{own[0]} and its kin go to rota")


def _missing_python(stand_in: str) -> str | None:
    words = shlex.split(Path(stand_in).read_text(errors="replace").rpartition("\nexec ")[2])
    return words[0] if words and not os.access(words[0], os.X_OK) else None


def _hidden_cluster(connection: Connection) -> Iterator[Finding]:
    personal = site.personal_home()
    if personal and (not connection.home or connection.home == this_node.machine_home()):
        what = "you also have a personal cluster running here, whose tasks the shared one knows nothing of"
        yield Finding("server", Level.WARNING, what, f"`ROTA_HOME={personal} rota down` stops it")

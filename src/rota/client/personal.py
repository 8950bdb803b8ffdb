"""Starting the personal cluster, or a private one, when no server answers."""

import fcntl
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rota.errors import RefusedError, UnreachableError
from rota.wire import locks
from rota.wire.api import Problem
from rota.wire.home import Home
from rota.wire.launch import python_command

SITE_SETTINGS = Path("/etc/rota/rota.toml")


@dataclass(frozen=True)
class Private:
    """A cluster that ends with this process."""

    cpus: int


def start(home: Home, private: Private | None = None) -> None:
    """Start a server unless a good one is there. Of many clients at once, one starts it and the rest wait."""
    if sys.platform != "linux":
        raise RefusedError("a rota server needs Linux")
    home.create()
    try:
        with (home.path / "start.lock").open("ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            # Within the turn, or a waiting client of the older release could start its own server again.
            if locks.should_be_replaced(home.server_lock):
                locks.stop_if_personal(home.server_lock)
            if not locks.is_held(home.server_lock):
                _spawn(home, private)
    except OSError as error:
        raise RefusedError(
            f"cannot start a cluster in {home.path}: {error.strerror}",
            "set ROTA_HOME to a directory of yours on a local disk",
        ) from None


def site_server() -> str | None:
    """The shared cluster that this machine's admin has named: its home if it runs here, or else its host."""
    if not SITE_SETTINGS.exists():
        return None
    import tomllib

    try:
        server = tomllib.loads(SITE_SETTINGS.read_text(encoding="utf-8-sig")).get("server")
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot read {SITE_SETTINGS}: {error}") from None
    return str(server) if server else None


def refuse_shared_site() -> None:
    """Where the site names a shared cluster, a personal one would put load on its login node."""
    if server := site_server():
        local = os.path.isabs(server)
        raise UnreachableError(
            f"{SITE_SETTINGS} names the shared cluster {server}, so no personal one starts",
            "ask its admin to start `rota server`"
            if local
            else "ask its admin for a token, and run `rota login TOKEN`",
        )


def _spawn(home: Home, private: Private | None) -> None:
    arguments = (private.cpus, os.getpid()) if private else (0, 0)
    with home.server_log.open("ab") as log:
        said = subprocess.run(
            python_command("rota.server.main", str(home.path), *map(str, arguments)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            start_new_session=True,  # so that Ctrl-C and a closed terminal do not reach it
        ).stdout
    if locks.is_held(home.server_lock):  # by this server, or by one that a person started meanwhile
        return
    if said:
        raise msgspec.json.decode(said, type=Problem).error()
    last_line = (home.server_log.read_bytes()[-1000:].splitlines() or [b""])[-1].decode(errors="replace")
    raise UnreachableError(f"the server did not start: {last_line}", f"see {home.server_log}")

"""How a machine's commands find the cluster that it belongs to.

An admin names it in /etc/rota/rota.toml. Besides, a root agent links its home into /run/rota. One that has joined with
a token listens there to log users in, and any such agent marks its home and listens for its own account.
These marks stay when the agent stops: they show that the machine is a node, and so no place for a personal cluster.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from rota.errors import RefusedError
from rota.host.home import Home

SITE_SETTINGS = Path("/etc/rota/rota.toml")
RUN = Path("/run/rota")  # only root can write here, so nobody else can pose as the cluster
HOME_LINK = RUN / "home"
MACHINE_SOCKET = RUN / "agent.sock"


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


def machine_home() -> Home | None:
    """That of this machine's shared server, or of its root agent."""
    named = site_server()
    return Home.locate(named) if named and os.path.isabs(named) else linked_home()


def linked_home() -> Home | None:
    try:
        with contextlib.suppress(PermissionError):
            HOME_LINK.stat()
        return Home(HOME_LINK.readlink())
    except OSError:  # there is no link, or the home has been deleted
        return None


def own_mark(home: Home) -> Path:
    return home.path / "is-a-node"


def own_socket(home: Home) -> Path:
    return home.socket.with_suffix(".agent")


class AgentSocket(NamedTuple):
    path: str
    mark: str  # what says that the machine is a node


def agent_socket(home: Home) -> AgentSocket | None:
    """Where the agent with this home logs the caller in, if the home is a node's."""
    if linked_home() == home and os.path.exists(MACHINE_SOCKET):
        return AgentSocket(str(MACHINE_SOCKET), str(RUN))
    with contextlib.suppress(OSError):
        if own_mark(home).stat().st_uid == os.getuid():
            return AgentSocket(str(own_socket(home)), str(own_mark(home)))
    return None

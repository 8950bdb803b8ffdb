"""This machine as part of a shared cluster: its people, its installation, and how its commands find that cluster.

An admin names it in /etc/rota/rota.toml. Besides, a root agent links its home into /run/rota. One that has joined with
a token listens there to log users in, and any such agent marks its home and listens for its own account.
These marks stay when the agent stops: they show that the machine is a node, and so no place for a personal cluster.
"""

import contextlib
import os
import pwd
import sys
from pathlib import Path
from typing import NamedTuple

from rota.errors import RefusedError
from rota.host.home import Home

SITE_SETTINGS = Path("/etc/rota/rota.toml")
RUN = Path("/run/rota")  # only root can write here, so nobody else can pose as the cluster
HOME_LINK = RUN / "home"
MACHINE_SOCKET = RUN / "agent.sock"
_PEOPLE = range(1_000, 2**31)


def site_settings() -> dict[str, object]:
    if not SITE_SETTINGS.exists():
        return {}
    import tomllib

    try:
        return tomllib.loads(SITE_SETTINGS.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot read {SITE_SETTINGS}: {error}") from None


def site_server() -> str | None:
    """The shared cluster that this machine's admin has named: its home if it runs here, or else its host."""
    server = site_settings().get("server")
    return str(server) if server else None


def machine_home() -> Home | None:
    """That of this machine's shared server, or of its root agent."""
    named = site_server()
    return Home.locate(named) if named and os.path.isabs(named) else linked_home()


def daemon_home(*, of_node: bool = False) -> Home:
    """For a server or an agent that is started by hand. In another home it would begin a new cluster."""
    if os.environ.get("ROTA_HOME"):
        return Home.locate()
    has_server = os.path.isabs(site_server() or "")
    home = machine_home() if has_server or of_node else None
    with contextlib.suppress(OSError):
        if home and home.path.stat().st_uid == os.geteuid():
            return home
    return Home.locate()


def linked_home() -> Home | None:
    try:
        with contextlib.suppress(PermissionError):
            HOME_LINK.stat()
        return Home(HOME_LINK.readlink())
    except OSError:  # there is no link, or the home has been deleted
        return None


def login_accounts() -> list[pwd.struct_passwd]:
    """Those of people, as far as this machine lists them."""
    return [
        account
        for account in pwd.getpwall()
        if account.pw_uid in _PEOPLE and not account.pw_shell.endswith(("nologin", "false"))
    ]


def installed_paths() -> list[Path]:
    """This Python and rota, and every directory above them."""
    places = map(
        Path, (sys.executable, os.path.realpath(sys.executable), os.path.realpath(os.__file__), __file__)
    )
    return list(dict.fromkeys(each for place in places for each in (*reversed(place.parents), place)))


def closed_to_others() -> Path | None:
    """The first of those that not every account may enter or read."""
    for path in installed_paths():
        if not path.stat().st_mode & (0o001 if path.is_dir() else 0o004):
            return path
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

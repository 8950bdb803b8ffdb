"""Which cluster a client talks to."""

import os
from pathlib import Path

from msgspec.structs import replace

from rota.client.transport.connection import Cluster, Connection
from rota.client.transport.node_login import NodeLogin
from rota.errors import UsageError
from rota.host import locks, this_node
from rota.host.home import Home, write_secret
from rota.wire.addresses import Address, decode_token, encode_token, join_endpoint, split_endpoint


def login_file() -> Path:
    if home := os.environ.get("ROTA_HOME"):
        return Home.locate(home).path / "login"
    import platformdirs

    return platformdirs.user_config_path("rota") / "login"


def locate(home: str | os.PathLike[str] | None = None) -> Cluster:
    """The given home; or else the cluster of ROTA_TOKEN, of `rota login`, of ROTA_HOME, or of this machine."""
    if home:
        return _way_into(Home.locate(home))
    token = os.environ.get("ROTA_TOKEN")
    server = os.environ.get("ROTA_SERVER")
    # In another account's home, a login is that account's.
    if not token and os.path.isfile(path := login_file()) and path.stat().st_uid == os.getuid():
        token = path.read_text()
    if token:
        return at(decode_token("login", token), server)
    if server:
        raise UsageError(
            "ROTA_SERVER is set, but there is no token for it", "set ROTA_TOKEN, or run `rota login`"
        )
    of_machine = None if os.environ.get("ROTA_HOME") else this_node.machine_home()
    return _way_into(of_machine or Home.locate())


def _way_into(home: Home) -> Cluster:
    as_guest = home.as_guest()
    agent_socket = this_node.agent_socket(home)
    if agent_socket and not _has_server(home, as_guest):
        return NodeLogin(agent_socket)
    return as_guest or home


def _has_server(home: Home, as_guest: Address | None) -> bool:
    return os.path.exists(as_guest.endpoints[0]) if as_guest else locks.is_held(home.server_lock)


def at(address: Address, server: str | None) -> Address:
    """The token's cluster, reached at other addresses than the token says."""
    if not server:
        return address
    named = (each.strip().removeprefix("https://").rstrip("/") for each in server.split(","))
    return replace(address, endpoints=tuple(join_endpoint(*split_endpoint(each)) for each in named))


def home_path(*, of_node: bool) -> str:
    return str(this_node.daemon_home(of_node=of_node).path)


def log_in(token: str, server: str | None) -> str:
    """Keep the token if the server takes it, and say so."""
    address = at(decode_token("login", token), server)
    user = Connection(address).whoami()
    path = login_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_secret(path, encode_token("login", address).encode())
    return f"logged in as {user} at {address}"

"""Signing a browser in: a link for one use becomes a cookie. Both are credentials, which end with their token."""

import contextlib
import socket
import time

from rota.core.inputs.cluster import AddUser
from rota.core.state.clock import Now
from rota.errors import DeniedError, RefusedError
from rota.host.home import Home, write_secret
from rota.model.cluster.nodes import Grant
from rota.server.auth.guard import Auth, Caller
from rota.server.writer import Writer
from rota.store.credentials import Credential, hashed

LINK_S = 600
SESSION_S = 7 * 86_400


def new_link(writer: Writer, auth: Auth, caller: Caller, now: Now) -> str:
    writer.store.credentials.forget_browsers(now.wall)
    writer.apply(AddUser(caller.user))
    link = Credential(
        kind="link",
        grant=Grant(caller.user),
        expires_at=now.wall + LINK_S,
        issuer=caller.user,
        created_at=now.wall,
        parent=caller.token,
    )
    return auth.issue(auth.within_parent(link))


def sign_in(writer: Writer, auth: Auth, code: str, now: Now) -> str:
    link = find_link(writer, code)
    browser = auth.within_parent(link._replace(kind="browser", expires_at=now.wall + SESSION_S))
    writer.store.credentials.revoke(hashed(code))
    return auth.issue(browser)


def find_link(writer: Writer, code: str) -> Credential:
    link = writer.store.credentials.find(code)
    if not link or link.kind != "link" or (link.expires_at or 0) < time.time():
        raise DeniedError("this link has been used, or has expired", "`rota web` makes another")
    return link


def listen(home: Home, chosen: int) -> socket.socket:
    """On the loopback address: the chosen port, or the same as last time, so that open pages find it again."""
    remembered = home.path / "web.port"
    if not chosen:
        with contextlib.suppress(OSError, ValueError):
            return socket.create_server(("127.0.0.1", int(remembered.read_text())))
    try:
        listener = socket.create_server(("127.0.0.1", chosen))
    except OSError as error:
        raise RefusedError(f"cannot open port {chosen} for the dashboard: {error.strerror}") from None
    write_secret(remembered, b"%d" % listener.getsockname()[1])
    return listener

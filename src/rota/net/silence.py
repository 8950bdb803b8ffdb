"""Saying what a client waits for, once its server has been silent for a few seconds or warns of its disk.

A healthy server is never silent for that long: it sends heartbeats during a long poll, and answers pings.
An outage is reported once in a process, however many threads meet it, and so is its end.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from rota.host.socket_peers import peer_of

T = TypeVar("T")
PATIENCE_S = 3
_tell: ContextVar[Callable[[str], None] | None] = ContextVar("tell", default=None)
_awaited: dict[object, object] = {}  # the servers that have been reported
_warned: set[str] = set()


@contextlib.contextmanager
def reported_to(tell: Callable[[str], None]) -> Iterator[None]:
    """Outside this nothing is said, since daemons have logs and `rota top` a screen. The outermost counts."""
    token = _tell.set(_tell.get() or tell)
    try:
        yield
    finally:
        _tell.reset(token)


def report(server: object, why: str) -> None:
    mark = object()
    if (tell := _tell.get()) and _awaited.setdefault(server, mark) is mark:
        tell(f"waiting for the server at {server}: {why}")


def warn(warning: str) -> None:
    """Once in a process, whatever figures follow the colon."""
    if (tell := _tell.get()) and (kind := warning.partition(":")[0]) not in _warned:
        _warned.add(kind)
        tell(warning)


def heard_from(server: object) -> None:
    if _awaited and (tell := _tell.get()) and _awaited.pop(server, None):
        tell("the server has answered")


def give_up(server: object) -> None:
    """An error has taken the report's place, so the next wait is reported again."""
    _awaited.pop(server, None)


def report_silent(server: object, connection: socket.socket) -> None:
    if pid := _stopped_peer(connection):
        report(server, f"its process is stopped, and `kill -CONT {pid}` continues it")
    else:
        report(server, f"it has not answered for {PATIENCE_S} s")


def patiently(server: object, connection: socket.socket, operation: Callable[[], T], timeout_s: float) -> T:
    """Carry out an operation on the connection, and report it if it takes long."""
    connection.settimeout(min(timeout_s, PATIENCE_S))
    try:
        return operation()
    except TimeoutError as error:
        if error.errno or timeout_s <= PATIENCE_S:  # with a number, it is the kernel that has given up
            raise
    report_silent(server, connection)
    connection.settimeout(timeout_s - PATIENCE_S)
    return operation()


def _stopped_peer(connection: socket.socket) -> int | None:
    if connection.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return None
    with contextlib.suppress(OSError):
        pid = peer_of(connection).pid
        with open(f"/proc/{pid}/stat", "rb") as file:
            if file.read().rpartition(b") ")[2].startswith(b"T"):
                return pid
    return None

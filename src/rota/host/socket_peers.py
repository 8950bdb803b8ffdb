"""Who is at the other end of a Unix socket, as Linux tells it."""

import socket
import struct
from typing import NamedTuple

_UCRED = struct.Struct("iII")


class Peer(NamedTuple):
    pid: int  # 0 if it is in another PID namespace
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    return Peer(*_UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)))

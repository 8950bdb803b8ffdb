"""The server's Unix sockets: in /tmp, in its home for whoever has another /tmp, and for other accounts.

Any of them will do, and one that a cleaner or a logout has removed is made again.
"""

import contextlib
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rota.errors import RefusedError
from rota.host.home import GUEST_PLACES, Home, private_directory, short_name
from rota.host.tmp_cleaning import keep_from_cleaning
from rota.server.net.listeners import listen

log = logging.getLogger(__name__)
_HOME = "its home"
Listeners = dict[bool, list[socket.socket]]  # by whether a caller there is its Unix account


class LocalSockets:
    def __init__(self, home: Home, *, with_guests: bool) -> None:
        # By name: what gives the path of its socket, and the socket's mode.
        self._places: dict[str, tuple[Callable[[], Path], int]] = {
            "/tmp": (lambda: home.socket, 0o600),
            _HOME: (lambda: home.inner_socket, 0o600),
        }
        if with_guests:
            for under in GUEST_PLACES:
                self._places[f"{under} for other accounts"] = partial(_for_guests, home, under), 0o666
        self._bound: dict[tuple[str, bool], Path] = {}  # by place, and whether it goes by accounts
        self._held: dict[str, int | None] = {}  # directories, which also hold SSH pools' control sockets
        self._troubles: dict[str, RefusedError] = {}

    def listen(self) -> Listeners:
        """Those that are new: at first all, and later any whose file has gone."""
        is_first = not self._bound
        new = Listeners()
        for place in self._places:
            try:
                for by_account in (True, False):
                    if not self._refresh(place, by_account):
                        listener = self._bind(place, by_account)
                        new.setdefault(by_account, []).append(listener)
                self._troubles.pop(place, None)
            except RefusedError as error:
                if place not in self._troubles:
                    log.warning("the server has no socket in %s: %s", place, error)
                self._troubles[place] = error
        if is_first and True not in new:
            raise next(iter(self._troubles.values()))
        return new

    def remove(self) -> None:
        for path in self._bound.values():
            with contextlib.suppress(OSError):
                path.unlink()

    def _refresh(self, place: str, by_account: bool) -> bool:
        """Whether it is still there. Cleaners that ignore locks then find it in use."""
        if not (path := self._bound.get((place, by_account))):
            return False
        try:
            if place == _HOME:  # which may be on NFS, where a change is a round trip
                path.stat()
            else:
                os.utime(path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def _bind(self, place: str, by_account: bool) -> socket.socket:
        locate, mode = self._places[place]
        path = locate() if by_account else locate().with_suffix(".tunnel")
        listener = listen(Path(short_name(path)), mode)
        self._bound[place, by_account] = path
        former = self._held.get(place)
        self._held[place] = keep_from_cleaning(path.parent)
        if former is not None:
            os.close(former)
        return listener


def _for_guests(home: Home, under: str) -> Path:
    path = home.guest_socket(os.getuid(), under)
    private_directory(path.parent, enterable=True)
    return path

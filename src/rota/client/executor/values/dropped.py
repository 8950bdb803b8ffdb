"""Telling the server which futures the program has dropped, so that it can delete results that only calls needed.

A future gets a claim when it first becomes an input, and the claim ends with it. That happens wherever garbage is
collected, so a thread does the telling. Whatever it fails to tell only stays on the server.
"""

import contextlib
import os
import queue
import threading
from collections import defaultdict
from typing import NamedTuple, Protocol

from rota.client.executor.values.downloads import Downloads
from rota.errors import RotaError
from rota.model.jobs.tasks import spans_of

_GATHER_S = 0.1
_PATIENCE_S = 5.0
_SPANS_AT_ONCE = 10_000


class Taker(Protocol):
    """A session with calls that take the result."""

    def will_accept(self, position: int) -> bool: ...


class _Drop(NamedTuple):
    downloads: Downloads
    position: int
    takers: dict[Taker, int]  # the position of each one's last call that takes it


class Claim:
    def __init__(self, downloads: Downloads, position: int) -> None:
        self.is_fetched = False
        self._drop = _Drop(downloads, position, {})
        self._teller = _teller
        self._teller.start()

    def add_taker(self, taker: Taker, position: int) -> None:
        takers = self._drop.takers
        takers[taker] = max(position, takers.get(taker, 0))

    def __del__(self) -> None:
        if not self.is_fetched and not self._drop.downloads.keeps_all:
            self._teller.inbox.put(self._drop)


class _Teller:
    def __init__(self) -> None:
        self.inbox = queue.SimpleQueue[_Drop | threading.Event]()  # which a finalizer may use
        self._has_started = False
        self._lock = threading.Lock()
        self._hurry = threading.Event()

    def start(self) -> None:
        with self._lock:
            if not self._has_started:
                threading.Thread(target=self._run, name="rota-dropped", daemon=True).start()
                self._has_started = True

    def flush(self) -> None:
        if self._has_started:
            told = threading.Event()
            self.inbox.put(told)
            self._hurry.set()
            told.wait(_PATIENCE_S)

    def _run(self) -> None:
        while True:
            self._tell_gathered()

    def _tell_gathered(self) -> None:
        gathered = [self.inbox.get()]
        if isinstance(gathered[0], _Drop):
            self._hurry.wait(_GATHER_S)
        self._hurry.clear()
        gathered += [self.inbox.get() for _ in range(self.inbox.qsize())]
        _tell([each for each in gathered if isinstance(each, _Drop)])
        for each in gathered:
            if isinstance(each, threading.Event):
                each.set()


def flush() -> None:
    """Wait a little, until the server knows of all that have been dropped."""
    _teller.flush()


def _tell(drops: list[_Drop]) -> None:
    positions = defaultdict[Downloads, list[int]](list)
    for drop in drops:
        # Or the server would find no call that needs it.
        if all(taker.will_accept(position) for taker, position in drop.takers.items()):
            positions[drop.downloads].append(drop.position)
    for downloads, dropped in positions.items():
        spans = [(span.start, span.stop) for span in spans_of(dropped)]
        with contextlib.suppress(RotaError, OSError):
            for first in range(0, len(spans), _SPANS_AT_ONCE):
                downloads.drop(spans[first : first + _SPANS_AT_ONCE])


def _after_fork() -> None:
    """The futures that a child has are still its parent's, and their claims go to a teller without a thread."""
    global _teller
    _teller = _Teller()


_teller = _Teller()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

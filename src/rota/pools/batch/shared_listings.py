"""Sites ban those who poll their batch system, so a server's pools share one listing of it, taken seldom.

A failure is shared in the same way, since a controller that is overloaded needs the rest most.
"""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rota.errors import RotaError, UnreachableError
from rota.host import time_scale
from rota.model.cluster.pools import Sighting

_APART_S = 12  # from the end of one to the start of the next, so that no minute holds six


class Listing(NamedTuple):
    began_at: float
    machines: Sequence[Sighting]


class _Shared:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: Listing | str = ""  # or why there is none
        self._good_until = float("-inf")

    def get(self, take: Callable[[], Sequence[Sighting]]) -> Listing:
        with self._lock:
            if time.monotonic() > self._good_until:
                try:
                    self._last = Listing(time.time(), take())
                except RotaError as error:
                    self._last = str(error)
                self._good_until = time.monotonic() + time_scale.pause(_APART_S)
            if isinstance(self._last, str):
                raise UnreachableError(self._last)
            return self._last


_by_system: dict[Hashable, _Shared] = {}


def latest(system: Hashable, take: Callable[[], Sequence[Sighting]]) -> Listing:
    """The last listing of this batch system, or a new one if that is due."""
    return _by_system.setdefault(system, _Shared()).get(take)

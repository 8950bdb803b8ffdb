"""Keeping a few descriptors for short requests and for nodes, however many clients wait."""

import contextlib
import logging
import os
import resource
import time

from rota.errors import UnreachableError

log = logging.getLogger(__name__)
_KEPT = 24
_BESIDE_CONNECTIONS = 200  # more than the server has open for anything else
_SAY_AGAIN_S = 60


class Descriptors:
    def __init__(self) -> None:
        self._say_at = 0.0

    def check_one_may_stay(self, connections: int) -> None:
        """For a request that would keep its connection open."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if connections + _BESIDE_CONNECTIONS < limit:
            return
        with contextlib.suppress(OSError):
            if len(os.listdir("/proc/self/fd")) + min(_KEPT, limit // 4) <= limit:
                return
        refusal = UnreachableError(
            f"the server has as many waiting clients as its limit of {limit:,} open files allows",
            "close some, or start it with a higher `ulimit -Hn`",
        )
        if time.monotonic() >= self._say_at:
            self._say_at = time.monotonic() + _SAY_AGAIN_S
            log.warning("%s", refusal)
        raise refusal

"""The latest changes of jobs' and nodes' states, for whoever follows them.

They are kept only while someone does. Each such stretch of time has a random name, and a cursor is that name with
the number of changes so far. A follower whose cursor has another name, or is too old, is told that it missed some.
"""

import asyncio
import contextlib
import os
import time
from collections import deque
from itertools import islice

from rota.core.fit import node_states
from rota.core.state.cluster import Cluster
from rota.model.events import Event, JobChanged
from rota.model.views import Change
from rota.wire.api import ChangePage

_KEPT = 50_000
_PAGE = 2_000
_FOLLOWED_FOR_S = 300


class EventFeed:
    def __init__(self) -> None:
        self._changes: deque[Change] = deque(maxlen=_KEPT)
        self._name = ""  # empty while nobody follows
        self._count = 0
        self._followed_until = 0.0
        self._jobs: dict[int, str] = {}
        self._nodes: dict[str, str] = {}
        self._node_news = 0
        self._grown = asyncio.Event()

    def note(self, cluster: Cluster, events: list[Event]) -> None:
        if not self._name:
            return
        if time.monotonic() > self._followed_until:
            self._name = ""
            self._jobs = {}
            self._nodes = {}
            self._changes.clear()
            return
        changes = []
        for job in (event.job for event in events if isinstance(event, JobChanged)):
            if self._jobs.pop(job.id, None) != job.state:
                changes.append(Change(cluster.wall, job.state, job=job.id))
            if not job.state.finished:
                self._jobs[job.id] = job.state
        if self._node_news != cluster.node_news:
            was = self._nodes
            self._nodes = _node_states(cluster)
            self._node_news = cluster.node_news
            states = dict.fromkeys(was, "removed") | self._nodes
            for name, state in states.items():
                if was.get(name) != state:
                    changes.append(Change(cluster.wall, state, node=name))
        if changes:
            self._changes += changes
            self._count += len(changes)
            self._grown.set()
            self._grown = asyncio.Event()

    async def page(self, cluster: Cluster, cursor: str | None, wait_s: float) -> ChangePage:
        """Without a cursor it is empty, and gives the one to start from."""
        self._followed_until = time.monotonic() + wait_s + _FOLLOWED_FOR_S
        if not self._name:
            self._name = os.urandom(4).hex()
            self._nodes = _node_states(cluster)
            self._jobs = {key: job.record.state for key, job in cluster.jobs.items()}
        if cursor == self._cursor(self._count):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._grown.wait(), wait_s)
        if not cursor:
            return ChangePage([], self._cursor(self._count))
        unseen = self._unseen(cursor)
        if unseen is None:
            return ChangePage([Change(time.time(), "missed")], self._cursor(self._count))
        newest_first = list(islice(reversed(self._changes), unseen))
        changes = newest_first[::-1][:_PAGE]
        return ChangePage(changes, self._cursor(self._count - unseen + len(changes)))

    def _cursor(self, count: int) -> str:
        return f"{self._name}.{count}"

    def _unseen(self, cursor: str) -> int | None:
        """How many changes have come after it. None unless all of them are still here."""
        name, _, seen = cursor.partition(".")
        if name != self._name or not seen.isdecimal() or len(seen) >= 20:
            return None
        unseen = self._count - int(seen)
        return unseen if 0 <= unseen <= len(self._changes) else None


def _node_states(cluster: Cluster) -> dict[str, str]:
    return {name: node_states.state(cluster, node)[0] for name, node in cluster.nodes.items()}

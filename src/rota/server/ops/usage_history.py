"""What each user has held over time, for the dashboard's charts.

It is sampled once a second and summed as amounts times seconds. Whenever the shortest step ends, the sums are added
to the current step of each span in the store. A chart divides them by the length of its step.
"""

import time
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import astuple

from rota.core.state.cluster import Cluster
from rota.model.cluster.nodes import WHOLE
from rota.model.dashboard_views import Amounts, Curve, Curves, Span
from rota.server.writer import Writer


class _Steps(NamedTuple):
    length_s: int
    kept: int


_STEPS = {
    Span.HOUR: _Steps(15, 240),
    Span.DAY: _Steps(300, 288),
    Span.WEEK: _Steps(1_800, 336),
    Span.MONTH: _Steps(7_200, 360),
}
_SHORTEST_S = _STEPS[Span.HOUR].length_s


def held(cluster: Cluster) -> dict[str, Amounts]:
    return {
        name: Amounts(
            sum(tally.cpus for tally in user.held.values()),
            sum(tally.memory_bytes for tally in user.held.values()),
            sum(tally.gpu_parts for tally in user.held.values()) / WHOLE,
        )
        for name, user in cluster.holders.items()
    }


class UsageRecorder:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._at = time.time()
        self._sums: dict[str, Amounts] = {}
        self._made: dict[Span, list[Curve]] = {}  # until the next step is stored

    async def sample(self) -> None:
        now = time.time()
        was = self._at
        self._at = now
        edge = now - now % _SHORTEST_S
        if edge <= was:
            self._add(now - was)
            return
        # A step has ended since the last sample.
        self._add(edge - was)
        sums = self._sums
        self._sums = {}
        self._made = {}
        self._add(now - edge)
        if sums:
            await self._writer.commit(lambda now: self._store(int(was), sums))
            self._made = {}

    def curves(self, span: Span) -> Curves:
        step_s, count = _STEPS[span]
        stored_until = int(self._at - self._at % _SHORTEST_S)
        last = (stored_until - 1) // step_s * step_s
        starts = range(last - (count - 1) * step_s, last + 1, step_s)
        if span not in self._made:
            self._made[span] = self._read(starts, stored_until)
        present = held(self._writer.cluster)
        past = {curve.user: curve for curve in self._made[span]}
        zeros: list[float] = [0] * count
        curves = []
        for user in sorted(present.keys() | past.keys()):
            curve = past.get(user) or Curve(user, zeros, zeros, zeros)
            latest = present.get(user, Amounts())
            curves.append(
                Curve(
                    user,
                    cpus=[*curve.cpus, latest.cpus],
                    memory_bytes=[*curve.memory_bytes, latest.memory_bytes],
                    gpus=[*curve.gpus, latest.gpus],
                )
            )
        return Curves([*starts, max(time.time(), stored_until)], curves)

    def _add(self, seconds: float) -> None:
        seconds = min(max(seconds, 0), _SHORTEST_S)  # the clock may have been set
        for user, amounts in held(self._writer.cluster).items():
            pairs = zip(astuple(self._sums.get(user, Amounts())), astuple(amounts), strict=True)
            self._sums[user] = Amounts(*(total + amount * seconds for total, amount in pairs))

    def _store(self, at: int, sums: dict[str, Amounts]) -> None:
        for step_s, count in _STEPS.values():
            self._writer.store.usage_history.add(step_s, at - at % step_s, sums, at - (count + 1) * step_s)

    def _read(self, starts: range, stored_until: int) -> list[Curve]:
        lines = defaultdict[str, list[list[float]]](lambda: [[0] * len(starts) for _ in range(3)])
        for start, user, sums in self._writer.store.usage_history.since(starts.step, starts[0]):
            if start in starts:
                for line, total in zip(lines[user], astuple(sums), strict=True):
                    line[starts.index(start)] = round(total / min(starts.step, stored_until - start), 2)
        return [Curve(user, *each) for user, each in lines.items()]

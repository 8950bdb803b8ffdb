"""Use over time: looked at once a second, and stored once in each of the shortest steps."""

import time
from collections import defaultdict

from msgspec.structs import astuple

from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.model.cluster.nodes import WHOLE
from rota.model.dashboard_views import Amounts, Curve, Curves, Span
from rota.server.writer import Writer

# The length of a step in seconds, and how many are kept.
_STEPS = {Span.HOUR: (15, 240), Span.DAY: (300, 288), Span.WEEK: (1_800, 336), Span.MONTH: (7_200, 360)}
_SHORTEST_S = _STEPS[Span.HOUR][0]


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

    async def look(self) -> None:
        now = time.time()
        was = self._at
        edge = max(now - now % _SHORTEST_S, was)
        self._at = now
        if edge > was:
            self._add(edge - was)
            sums = self._sums
            self._sums = {}
            self._made = {}
            self._add(now - edge)
            if sums:
                await self._writer.commit(lambda now: self._store(int(was), sums, now))
                self._made = {}
        else:
            self._add(now - was)

    def curves(self, span: Span) -> Curves:
        step_s, count = _STEPS[span]
        stored_until = int(self._at - self._at % _SHORTEST_S)
        last = (stored_until - 1) // step_s * step_s
        starts = range(last - (count - 1) * step_s, last + 1, step_s)
        if span not in self._made:
            self._made[span] = self._read(starts, stored_until)
        now = held(self._writer.cluster)
        past = {curve.user: curve for curve in self._made[span]}
        curves = []
        for user in sorted(now.keys() | past.keys()):
            lines = astuple(past[user])[1:] if user in past else [[0] * count] * 3
            latest = astuple(now.get(user, Amounts()))
            curves.append(Curve(user, *([*line, value] for line, value in zip(lines, latest, strict=True))))
        return Curves([*starts, max(time.time(), stored_until)], curves)

    def _add(self, seconds: float) -> None:
        seconds = min(max(seconds, 0), _SHORTEST_S)  # the clock may have been set
        for user, amounts in held(self._writer.cluster).items():
            pairs = zip(astuple(self._sums.get(user, Amounts())), astuple(amounts), strict=True)
            self._sums[user] = Amounts(*(total + amount * seconds for total, amount in pairs))

    def _store(self, at: int, sums: dict[str, Amounts], now: Now) -> None:
        for step_s, count in _STEPS.values():
            self._writer.store.loads.add(step_s, at - at % step_s, sums, at - (count + 1) * step_s)

    def _read(self, starts: range, stored_until: int) -> list[Curve]:
        lines = defaultdict[str, list[list[float]]](lambda: [[0] * len(starts) for _ in range(3)])
        for start, user, sums in self._writer.store.loads.since(starts.step, starts[0]):
            if start in starts:
                for line, total in zip(lines[user], astuple(sums), strict=True):
                    line[starts.index(start)] = round(total / min(starts.step, stored_until - start), 2)
        return [Curve(user, *each) for user, each in lines.items()]

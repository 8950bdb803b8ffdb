"""What machines cost, and keeping that within each month's budgets.

Money is set aside before it is spent. A machine is always paid for until it would have switched itself off, were
the server to die now. That is renewed for a few minutes at a time, and when a budget allows no more the machine
must go. Months are those of UTC.
"""

import math
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from rota.core.state.cluster import Cluster
from rota.core.state.pools import Account, LivePool
from rota.model.cluster.clouds import Charge, Shape, format_money
from rota.model.cluster.pools import COMING, Machine, Stage
from rota.model.events import Charged

STEP_S = 300
_SWITCHING_OFF_S = 120
_LEAST_BILLED_S = 60


class _Scope(NamedTuple):
    """What a budget is for. None is all of them."""

    pool: str | None
    user: str | None


def month_of(wall: float) -> float:
    moment = datetime.fromtimestamp(wall, UTC)
    return datetime(moment.year, moment.month, 1, tzinfo=UTC).timestamp()


def ahead_s(cluster: Cluster, pool: LivePool, stage: Stage = Stage.PLANNED) -> float:
    """One step, and then as long as the machine may outlive the server."""
    joining_s = pool.record.spec.join_timeout_s if stage in COMING else 0
    return STEP_S + joining_s + cluster.tuning.lost_after_s + _SWITCHING_OFF_S


def charge(cluster: Cluster, machine: Machine, until: float) -> Charge:
    assert machine.shape and machine.user
    queue = cluster.pools[machine.pool].record.spec.queue
    return Charge(
        machine.pool, queue, machine.name, machine.user, machine.billed_from, until, machine.shape.price
    )


def running(cluster: Cluster, wall: float) -> list[Charge]:
    """What today's machines have cost so far."""
    return [
        charge(cluster, machine, min(wall, machine.paid_until))
        for pool in cluster.pools.values()
        for machine in pool.machines.values()
        if machine.shape and machine.shape.price and machine.stage is not Stage.PLANNED
    ]


def spent(cluster: Cluster, wall: float) -> dict[tuple[str, str], float]:
    """In this month, by pool and user."""
    month = month_of(wall)
    sums = defaultdict[tuple[str, str], float](float)
    for account, amount in cluster.spent.items():
        if account.month == month:
            sums[account.pool, account.user] = amount
    for each in running(cluster, wall):
        sums[each.pool, each.user] += each.between(month)
    return sums


def settle(cluster: Cluster, machine: Machine, wall: float, *, ended: bool = True) -> None:
    """Close the present stretch of the machine's bill."""
    if machine.shape and machine.shape.price and machine.paid_until > machine.billed_from:
        least_s = _LEAST_BILLED_S if ended else 0
        until = min(max(wall, machine.created_at + least_s), machine.paid_until)
        closed = charge(cluster, machine, until)
        note(cluster, closed)
        cluster.events.append(Charged(closed))


def note(cluster: Cluster, closed: Charge) -> None:
    account = Account(month_of(closed.until), closed.pool, closed.user)
    cluster.spent[account] = cluster.spent.get(account, 0) + closed.between(account.month)


class Funds:
    """What the budgets leave, during one pass.

    A launch must also leave alone what is earmarked for the time limits of other machines' first tasks. A machine
    that runs need not, or one user's generous limits would end everyone's tasks with little spent.
    """

    def __init__(self, cluster: Cluster, wall: float) -> None:
        self._cluster = cluster
        self._taken = defaultdict[tuple[str | None, str | None], float](float)  # by scope
        self._earmarked = self._taken.copy()
        month = month_of(wall)
        for account, amount in cluster.spent.items():
            if account.month >= month:
                _add(self._taken, account.pool, account.user, amount)
        for pool in cluster.pools.values():
            paid = defaultdict[str, float](float)
            reserved = defaultdict[str, float](float)
            for machine in pool.machines.values():
                if machine.shape and machine.user:
                    each_second = machine.shape.price / 3_600
                    paid_s = max(machine.paid_until - max(machine.billed_from, month), 0)
                    reserved_s = max(machine.reserved_until - machine.paid_until, 0)
                    paid[machine.user] += paid_s * each_second
                    reserved[machine.user] += reserved_s * each_second
            for user, amount in paid.items():
                _add(self._taken, pool.record.spec.name, user, amount)
                _add(self._earmarked, pool.record.spec.name, user, reserved[user])

    def take(self, pool: LivePool, user: str, shape: Shape, seconds: float, earmarked_s: float = 0) -> None:
        _add(self._taken, pool.record.spec.name, user, seconds * shape.price / 3_600)
        if earmarked_s:
            _add(self._earmarked, pool.record.spec.name, user, earmarked_s * shape.price / 3_600)

    def seconds(
        self, pool: LivePool, user: str, shape: Shape, *, own_only: bool = False, launching: bool = False
    ) -> float:
        """For how much longer they allow such a machine. `own_only` leaves out the pool's own budget."""
        left = math.inf
        for scope, budget in self._budgets(pool, user).items():
            if scope.user or not own_only:
                earmarked = self._earmarked[scope] if launching else 0
                left = min(left, budget - self._taken[scope] - earmarked)
        if left == math.inf or shape.type.price == 0:
            return math.inf
        return max(left, 0) * 3_600 / shape.price if shape.price else 0

    def describe(self, pool: LivePool, user: str, shape: Shape, seconds: float) -> str:
        """Why they allow no such launch, to follow the pool's name."""
        budgets = self._budgets(pool, user)
        tightest = min(
            budgets, key=lambda scope: budgets[scope] - self._taken[scope] - self._earmarked[scope]
        )
        whose = f"{user}'s" if tightest.user else "its"
        if not shape.price:
            return f"has no prices, so it cannot keep {whose} budget"
        left = max(budgets[tightest] - self._taken[tightest], 0)
        said = f"{format_money(left)} is left"
        if earmarked := self._earmarked[tightest]:
            said += f", of which {format_money(min(earmarked, left))} is kept for the --time of others"
        needed = seconds * shape.price / 3_600
        return (
            f"would pass {whose} budget of {format_money(budgets[tightest])} for this month: "
            f"{said}, and a machine needs {format_money(needed)} set aside"
        )

    def _budgets(self, pool: LivePool, user: str) -> dict[_Scope, float]:
        spec = pool.record.spec
        assert spec.cloud
        budgets = {}
        if spec.cloud.budget is not None:
            budgets[_Scope(spec.name, None)] = spec.cloud.budget
        if spec.cloud.user_budget is not None:
            budgets[_Scope(spec.name, user)] = spec.cloud.user_budget
        known = self._cluster.users.get(user)
        if known and known.record.budget is not None:
            budgets[_Scope(None, user)] = known.record.budget
        return budgets


def _add(sums: dict[tuple[str | None, str | None], float], pool: str, user: str, amount: float) -> None:
    for scope in ((pool, None), (pool, user), (None, user)):
        sums[scope] += amount

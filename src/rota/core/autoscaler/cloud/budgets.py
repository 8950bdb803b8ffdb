"""What machines cost, and keeping that within each month's budgets.

Money is set aside before it is spent. A machine is always paid for until it would have switched itself off, were
the server to die now. That is renewed for a few minutes at a time, and when a budget allows no more the machine
must go. Months are those of UTC.
"""

import math
from collections import defaultdict
from datetime import UTC, datetime

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Charge, Shape, format_money
from rota.model.cluster.pools import COMING, Machine, Stage
from rota.model.events import Charged

STEP_S = 300
_SWITCHING_OFF_S = 120
_LEAST_BILLED_S = 60

_Scope = tuple[str | None, str | None]  # a pool and a user; None is all of them


def month_of(wall: float) -> float:
    moment = datetime.fromtimestamp(wall, UTC)
    return datetime(moment.year, moment.month, 1, tzinfo=UTC).timestamp()


def ahead_s(cluster: Cluster, pool: LivePool, stage: Stage = Stage.PLANNED) -> float:
    """One step, and then as long as the machine may outlive the server."""
    joining_s = pool.record.spec.join_timeout_s if stage in COMING else 0
    return STEP_S + joining_s + cluster.tuning.lost_after_s + _SWITCHING_OFF_S


def charge(cluster: Cluster, machine: Machine, until: float) -> Charge:
    assert machine.shape and machine.user
    queue, since = cluster.pools[machine.pool].record.spec.queue, machine.billed_from
    return Charge(machine.pool, queue, machine.name, machine.user, since, until, machine.shape.price)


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
    sums = defaultdict(float, {key[1:]: amount for key, amount in cluster.spent.items() if key[0] == month})
    for each in running(cluster, wall):
        sums[each.pool, each.user] += each.between(month)
    return sums


def settle(cluster: Cluster, machine: Machine, wall: float, *, ended: bool = True) -> None:
    """Close the present stretch of the machine's bill."""
    if machine.shape and machine.shape.price and machine.paid_until > machine.billed_from:
        until = min(max(wall, machine.created_at + _LEAST_BILLED_S * ended), machine.paid_until)
        note(cluster, closed := charge(cluster, machine, until))
        cluster.events.append(Charged(closed))


def note(cluster: Cluster, closed: Charge) -> None:
    key = (month := month_of(closed.until)), closed.pool, closed.user
    cluster.spent[key] = cluster.spent.get(key, 0) + closed.between(month)


def heaviest_user(node: LiveNode) -> str | None:
    held = node.cpus_by_user()
    return max(held, key=held.__getitem__, default=None)


class Funds:
    """What the budgets leave, during one pass.

    A launch must also leave alone what is earmarked for the time limits of other machines' first tasks. A machine
    that runs need not, or one user's generous limits would end everyone's tasks with little spent.
    """

    def __init__(self, cluster: Cluster, wall: float) -> None:
        self._cluster, month = cluster, month_of(wall)
        self._taken, self._earmarked = defaultdict[_Scope, float](float), defaultdict[_Scope, float](float)
        for (since, name, user), amount in cluster.spent.items():
            _add(self._taken, name, user, amount * (since >= month))
        for pool in cluster.pools.values():
            paid, reserved = defaultdict[str, float](float), defaultdict[str, float](float)
            for machine in pool.machines.values():
                if machine.shape and machine.user and (price := machine.shape.price / 3_600):
                    paid[machine.user] += max(machine.paid_until - max(machine.billed_from, month), 0) * price
                    reserved[machine.user] += max(machine.reserved_until - machine.paid_until, 0) * price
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
        for scope, budget in self._budgets(pool, user):
            if scope[1] or not own_only:
                left = min(left, budget - self._taken[scope] - launching * self._earmarked[scope])
        if left == math.inf or shape.type.price == 0:
            return math.inf
        return max(left, 0) * 3_600 / shape.price if shape.price else 0

    def describe(self, pool: LivePool, user: str, shape: Shape, seconds: float) -> str:
        """Why they allow no such launch, to follow the pool's name."""
        scope, budget = min(
            self._budgets(pool, user),
            key=lambda pair: pair[1] - self._taken[pair[0]] - self._earmarked[pair[0]],
        )
        whose, earmarked = "its" if scope[1] is None else f"{user}'s", self._earmarked[scope]
        if not shape.price:
            return f"has no prices, so it cannot keep {whose} budget"
        left, needed = max(budget - self._taken[scope], 0), seconds * shape.price / 3_600
        kept = f", of which {format_money(min(earmarked, left))} is kept for the --time of others" * bool(
            earmarked
        )
        return (
            f"would pass {whose} budget of {format_money(budget)} for this month: "
            f"{format_money(left)} is left{kept}, and a machine needs {format_money(needed)} set aside"
        )

    def _budgets(self, pool: LivePool, user: str) -> list[tuple[_Scope, float]]:
        spec, known = pool.record.spec, self._cluster.users.get(user)
        assert spec.cloud
        budgets: tuple[tuple[_Scope, float | None], ...] = (
            ((spec.name, None), spec.cloud.budget),
            ((spec.name, user), spec.cloud.user_budget),
            ((None, user), known.record.budget if known else None),
        )
        return [(scope, budget) for scope, budget in budgets if budget is not None]


def _add(sums: dict[_Scope, float], pool: str, user: str, amount: float) -> None:
    for scope in ((pool, None), (pool, user), (None, user)):
        sums[scope] += amount

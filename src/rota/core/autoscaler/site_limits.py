"""A pool whose site lets it have no more machines just now. That is no failure, and other pools help meanwhile.

The limit is the account's, so the pool notes how many machines all pools of its kind held when it was refused. Once
they hold fewer it asks again at once, and a few more times if the engine has yet to notice. Otherwise it asks twice a
minute, since the account's other jobs count too.
"""

import math

from rota.core.state.cluster import Cluster
from rota.core.state.pools import Full, LivePool
from rota.model.cluster.pools import COMING, Machine, Stage

_AGAIN_S = 30
_SOONER_S = (1, 2, 4, 8, 16)


def refused(cluster: Cluster, pool: LivePool, message: str, wall: float) -> None:
    was = pool.full
    staying = _held(cluster, pool)
    if not was:
        pool.full = Full(message, wall, _held(cluster, pool, leaving_too=True))
    elif staying < was.held and was.tries + 1 < len(_SOONER_S):
        pool.full = Full(message, wall, was.held, was.tries + 1)
    else:
        pool.full = Full(message, wall, staying)


def accepted(cluster: Cluster, pool: LivePool) -> None:
    if pool.full:
        has_more_room = _held(cluster, pool) > pool.full.held
        pool.full = None if has_more_room else pool.full._replace(tries=0)


def may_start(cluster: Cluster, pool: LivePool, wall: float) -> float:
    """How many machines it may ask for now."""
    full = pool.full
    if not full:
        return math.inf
    if any(map(is_unanswered, pool.machines.values())):
        return 0
    freed = full.held - _held(cluster, pool)
    wait_s = _SOONER_S[full.tries] if freed > 0 else _AGAIN_S
    return max(freed, 1) if wall >= full.at + wait_s else 0


def forget_if_content(cluster: Cluster, pool: LivePool, wall: float) -> None:
    """After a pass in which it could have asked again, and wanted no machine."""
    if pool.full and wall >= pool.full.at + _AGAIN_S and may_start(cluster, pool, wall):
        pool.full = None


def is_unanswered(machine: Machine) -> bool:
    return machine.stage in COMING and not _was_accepted(machine)


def _was_accepted(machine: Machine) -> bool:
    return machine.reached not in (Stage.PLANNED, Stage.ASKED)


def _held(cluster: Cluster, pool: LivePool, *, leaving_too: bool = False) -> int:
    """In the engine's jobs, so an allocation is one."""
    alike = (each for each in cluster.pools.values() if each.record.spec.kind == pool.record.spec.kind)
    firsts = (job[0] for each in alike for job in each.engine_jobs() if _was_accepted(job[0]))
    return sum(leaving_too or not _is_leaving(cluster, machine) for machine in firsts)


def _is_leaving(cluster: Cluster, machine: Machine) -> bool:
    """An agent that falls silent is the first news of its machine's end."""
    return machine.stage is Stage.STOPPING or machine.name in cluster.silent_until

"""Taking in a look at an HTCondor pool whose jobs are some clouds' demand."""

from collections.abc import Mapping

from rota.core.autoscaler import machines
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Condor
from rota.model.cluster.demand import Load, Need
from rota.model.cluster.pools import COMING, Stage


def pools_of(cluster: Cluster, condor: Condor) -> list[LivePool]:
    return [pool for pool in cluster.pools.values() if pool.record.spec.demand == condor]


def observe(cluster: Cluster, condor: Condor, needs: list[Need], loads: Mapping[int, Load], now: Now) -> None:
    cluster.queue_demands[condor] = needs
    for pool in pools_of(cluster, condor):
        pool.blind = None
        for key, machine in list(pool.machines.items()):
            watch = pool.watches[key]
            load = loads.get(key)
            if not load:
                watch.absent_since = (watch.absent_since or now.wall) if machine.joined_at else None
                continue
            if machine.stage in COMING and machine.stage is not Stage.PLANNED:
                machine = machines.come_up(cluster, machine, now)
            if load.tasks:
                machines.change(cluster, machine, keep_alive_s=load.keep_alive_s)
            watch.load = load
            watch.absent_since = None


def fail(cluster: Cluster, condor: Condor, why: str) -> None:
    """Until the next look succeeds, the demand is unknown."""
    cluster.queue_demands.pop(condor, None)
    for pool in pools_of(cluster, condor):
        pool.blind = f"cannot read HTCondor's queue: {why}"

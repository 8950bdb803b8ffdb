"""The autoscaler's decisions. They only change records; the server then makes each engine agree with them."""

from rota.core.autoscaler import demand, machines, pools, retirement
from rota.core.autoscaler.cloud import instance_types, payments
from rota.core.autoscaler.cloud.budgets import Funds
from rota.core.autoscaler.pool_limits import Room
from rota.core.autoscaler.pool_supply import Supply
from rota.core.fit import node_filters
from rota.core.nodes import membership
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.pools import LivePool
from rota.model.cluster.pools import COMING, Machine, Stage

_TRIAL_S = 120  # how long a machine of `rota pools test` is kept for its tester
_UNWANTED_S = 60  # how long a cloud goes on booting a machine that no job waits for
_SHOWN_WITHIN_S = 15  # a job that has left HTCondor's queue shows on its machine only some seconds later


def decide(cluster: Cluster, now: Now) -> None:
    for pool in cluster.pools.values():
        if pool.revised_for is not pool.record.spec and not instance_types.undescribed(pool.record):
            payments.revise(cluster, pool, now)
            pool.revised_for = pool.record.spec
    funds, supplies = Funds(cluster, now.wall), []
    for pool in cluster.pools.values():
        for machine in list(pool.machines.values()):
            paid = payments.renew(cluster, pool, machine, funds, now) if machine.shape else machine
            retirement.check(cluster, pool, paid, now)
    for pool in list(cluster.pools.values()):
        spec = pool.record.spec
        if spec.cloud and spec.everyone:
            payments.keep_off_the_broke(cluster, pool, funds)
        # Only a pass after its last node went, so that the order to leave gets there before the tunnel closes.
        if pool.record.removed and not pool.machines and not pools.nodes_of(cluster, pool):
            pools.forget(cluster, pool)
        elif spec.is_standing:
            _keep_standing(cluster, pool, now)
        elif not spec.demand or spec.demand in cluster.queue_demands:  # or nobody knows what is needed
            supplies.append(Supply(cluster, pool, funds, now))
    wanted = demand.meet(cluster, supplies, now)
    for supply in supplies:
        _scale(cluster, supply, wanted, now)


def give_back(cluster: Cluster, now: Now, *, busy_too: bool) -> None:
    """For a server that is going down. HTCondor's jobs do not need it, so their machines stay unless all go."""
    for pool in cluster.pools.values():
        for machine in list(pool.machines.values()):
            in_condor = pool.record.spec.demand and machine.stage is not Stage.PLANNED
            if busy_too or not (in_condor or machines.is_busy(cluster, machine)):
                machines.stop(cluster, machine, now, blameless=True)


def _scale(cluster: Cluster, supply: Supply, wanted: demand.Demand, now: Now) -> None:
    pool, spec = supply.pool, supply.spec
    room = Room(0) if pool.record.removed else Room.of(spec)
    least = 0 if pool.record.paused else min(spec.min_machines, room.machines) - supply.promised
    is_short = spec.name in wanted.short and not spec.cloud
    staying = [
        (machines.is_busy(cluster, m), m) for m in pool.machines.values() if m.stage is not Stage.STOPPING
    ]
    # Those to keep sort first.
    staying.sort(key=lambda pair: (not pair[0], pair[1].id not in wanted.counted_on, pair[1].stage in COMING))
    for is_busy, machine in staying:
        is_needed = _is_needed(cluster, pool, machine, is_busy, wanted, now)
        must_go = (
            machine.id in wanted.giving_way
            or retirement.is_worn(machine, now.wall)
            or (spec.demand and machine.stage is Stage.DRAINING)
            or (is_short and not is_busy and _ends_too_soon(cluster, machine, now))
        )
        is_kept = least > 0 and not (supply.promised and machine.stage is Stage.DRAINING)
        if not must_go and (is_needed or is_kept) and not room.lacks(machine.shape):
            room.take(machine.shape)
            least -= 1
            if machine.stage is Stage.DRAINING:
                machines.move(cluster, machine, Stage.UP, now)
            elif not (machine.proven or machine.shape or is_short) and _has_lasted(machine, now):
                retirement.prove(cluster, pool, machine)
        elif wanted.giving_way.get(machine.id) and _may_requeue(cluster, pool, machine):
            machines.stop(cluster, machine, now, blameless=True)
        else:
            _retire(cluster, pool, machine, now, is_short=is_short)
    while least > 0 and not isinstance(supply.start_usual(cluster.account), str):
        least -= 1


def _retire(cluster: Cluster, pool: LivePool, machine: Machine, now: Now, *, is_short: bool) -> None:
    node = machines.node_of(cluster, machine)
    if machine.stage is Stage.UP:
        machines.move(cluster, machine, Stage.DRAINING, now)
    elif pool.record.spec.demand and machine.stage is Stage.DRAINING:
        if now.wall - machine.since > _SHOWN_WITHIN_S and not machines.is_busy(cluster, machine):
            machines.stop(cluster, machine, now)
    elif not node:
        machines.stop(cluster, machine, now)
    elif not node.slots:
        # Work that still wants this pool could not use this machine, so another like it would be wasted too.
        wasted = is_short and not machine.proven and node.used_at is None and not machine.on_trial
        machines.stop(cluster, machine, now, f"no waiting job could use {machine.name}" if wasted else None)


def _is_needed(
    cluster: Cluster, pool: LivePool, machine: Machine, is_busy: bool, wanted: demand.Demand, now: Now
) -> bool:
    if machine.on_trial and (machine.joined_at is None or now.wall < machine.joined_at + _TRIAL_S):
        return True
    if machine.id in wanted.counted_on or (is_busy and machine.stage is not Stage.DRAINING):
        pool.watches[machine.id].needed_at = now.wall
        return True
    if machine.stage in (Stage.PLANNED, Stage.DRAINING):
        return False
    keep_alive_s, cloud = pool.record.spec.idle_timeout_s, pool.record.spec.cloud
    if cloud and machine.stage in COMING:
        keep_alive_s = min(keep_alive_s, _UNWANTED_S)
    elif cloud and machine.keep_alive_s is not None:
        keep_alive_s = min(machine.keep_alive_s, max(cloud.max_keep_alive_s, keep_alive_s))
    if pool.record.spec.demand:
        keep_alive_s = max(keep_alive_s, _SHOWN_WITHIN_S)
    return machines.idle_s(cluster, machine, now.wall) < keep_alive_s


def _may_requeue(cluster: Cluster, pool: LivePool, machine: Machine) -> bool:
    cloud, node = pool.record.spec.cloud, machines.node_of(cluster, machine)
    slots = node.slots.values() if node else ()
    return bool(cloud and cloud.hard) and all(slot.job.record.policy.rerun for slot in slots if slot.batches)


def _ends_too_soon(cluster: Cluster, machine: Machine, now: Now) -> bool:
    """For work that waits, which needs a fresh one in its place."""
    if machine.leaves_at is None or not (node := machines.node_of(cluster, machine)):
        return False
    waiting = scheduling_classes.heads(cluster, cluster.queues[node.record.queue])
    return any(node_filters.ends_too_soon(node.record, job, now.wall) for job in waiting)


def _has_lasted(machine: Machine, now: Now) -> bool:
    return machine.stage is Stage.UP and now.wall - machine.since > retirement.PROVEN_AFTER_S


def _keep_standing(cluster: Cluster, pool: LivePool, now: Now) -> None:
    for node in pools.nodes_of(cluster, pool):
        pools.lend(cluster, node, retiring=pool.record.removed)
        if pool.record.removed and not node.slots:
            membership.remove(cluster, node, now)

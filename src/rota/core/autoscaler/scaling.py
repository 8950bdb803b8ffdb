"""One pass of the autoscaler. It only changes records; the server then makes each engine agree with them.

1. Each machine is paid for, and checked against its deadlines (`retirement`).
2. New machines are planned for the waiting work (`demand`).
3. Each pool keeps the machines that are needed, as far as its caps allow, drains or stops the others, and is
   filled up to its `min_machines`.
"""

from rota.core.autoscaler import allocations, demand, machines, pools, retirement, site_limits
from rota.core.autoscaler.cloud import instance_types, payments
from rota.core.autoscaler.cloud.budgets import Funds
from rota.core.autoscaler.demand import Demand
from rota.core.autoscaler.pool_supply import Supply
from rota.core.fit import node_filters
from rota.core.fit.pool_limits import Headroom
from rota.core.nodes import membership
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
    funds = Funds(cluster, now.wall)
    for pool in cluster.pools.values():
        for machine in machines.one_by_one(pool):
            paid = payments.renew(cluster, pool, machine, funds, now) if machine.shape else machine
            retirement.check(cluster, pool, paid, now)

    supplies = []
    for pool in list(cluster.pools.values()):
        spec = pool.record.spec
        if spec.cloud and spec.everyone:
            payments.keep_off_those_over_budget(cluster, pool, funds)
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
        site_limits.forget_if_content(cluster, supply.pool, now.wall)


def give_back(cluster: Cluster, now: Now, *, busy_too: bool) -> None:
    """For a server that is going down. HTCondor's jobs do not need it, so their machines stay unless all go."""
    for pool in cluster.pools.values():
        for job in pool.engine_jobs():
            in_condor = pool.record.spec.demand and job[0].stage is not Stage.PLANNED
            if busy_too or not (in_condor or any(machines.is_busy(cluster, machine) for machine in job)):
                machines.stop(cluster, job[0], now, blameless=True)


def _scale(cluster: Cluster, supply: Supply, wanted: Demand, now: Now) -> None:
    pool = supply.pool
    spec = supply.spec
    headroom = Headroom(0) if pool.record.removed else Headroom.of(spec)
    below_minimum = 0 if pool.record.paused else min(spec.min_machines, headroom.machines) - supply.promised
    is_short = spec.name in wanted.short and not spec.cloud
    for allocation in allocations.of(pool):
        _scale_allocation(cluster, pool, allocation, headroom, wanted, now)
    alone = (machine for machine in pool.machines.values() if not machine.allocation)
    staying = [machine for machine in alone if machine.stage is not Stage.STOPPING]
    busy = {machine.id for machine in staying if machines.is_busy(cluster, machine)}
    # Those to keep sort first.
    staying.sort(
        key=lambda each: (each.id not in busy, each.id not in wanted.counted_on, each.stage in COMING)
    )

    for machine in staying:
        is_busy = machine.id in busy
        is_draining = machine.stage is Stage.DRAINING
        is_needed = _is_needed(cluster, pool, machine, is_busy, wanted, now)
        is_for_minimum = below_minimum > 0 and not (supply.promised and is_draining)
        must_go = (
            machine.id in wanted.giving_way
            or retirement.is_worn(machine, now.wall)
            or (spec.demand and is_draining)
            or (is_short and not is_busy and _ends_too_soon(cluster, machine, now))
        )
        if (is_needed or is_for_minimum) and not must_go and not headroom.lacks(machine.shape):
            headroom.take(machine.shape)
            below_minimum -= 1
            if is_draining:
                machines.move(cluster, machine, Stage.UP, now)
            elif not (machine.proven or machine.shape or is_short) and _has_lasted(machine, now):
                retirement.prove(cluster, pool, machine)
        elif wanted.giving_way.get(machine.id) and _may_requeue(cluster, pool, machine):
            machines.stop(cluster, machine, now, blameless=True)
        else:
            _retire(cluster, pool, machine, now, is_short=is_short and machine.id not in wanted.giving_way)
    while below_minimum > 0 and isinstance(supply.start_usual(cluster.account), Machine):
        below_minimum -= 1


def _scale_allocation(
    cluster: Cluster, pool: LivePool, allocation: list[Machine], headroom: Headroom, wanted: Demand, now: Now
) -> None:
    """It stays or goes as a whole. It does not count for `min_machines`, which are there for any task."""
    first = allocation[0]
    if len(allocation) < first.allocation_size:
        machines.stop(cluster, first, now, f"the record of a machine that came with {first.name} is damaged")
        return
    needed = [
        _is_needed(cluster, pool, each, machines.is_busy(cluster, each), wanted, now) for each in allocation
    ]
    must_go = any(each.id in wanted.giving_way or retirement.is_worn(each, now.wall) for each in allocation)
    if any(needed) and not must_go and not headroom.lacks(None, len(allocation)):
        headroom.take(None, len(allocation))
        for machine in allocation:
            if machine.stage is Stage.DRAINING:
                machines.move(cluster, machine, Stage.UP, now)
    elif up := [machine for machine in allocation if machine.stage is Stage.UP]:
        for machine in up:
            machines.move(cluster, machine, Stage.DRAINING, now)
    elif not any(node.slots for each in allocation if (node := machines.node_of(cluster, each))):
        machines.stop(cluster, first, now)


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
        was_wasted = is_short and not machine.proven and node.used_at is None and not machine.on_trial
        machines.stop(
            cluster, machine, now, f"no waiting job could use {machine.name}" if was_wasted else None
        )


def _is_needed(
    cluster: Cluster, pool: LivePool, machine: Machine, is_busy: bool, wanted: Demand, now: Now
) -> bool:
    if machine.on_trial and (machine.joined_at is None or now.wall < machine.joined_at + _TRIAL_S):
        return True
    if machine.id in wanted.counted_on or (is_busy and machine.stage is not Stage.DRAINING):
        pool.watches[machine.id].needed_at = now.wall
        return True
    if machine.stage in (Stage.PLANNED, Stage.DRAINING):
        return False
    return machines.idle_s(cluster, machine, now.wall) < _keep_alive_s(pool, machine)


def _keep_alive_s(pool: LivePool, machine: Machine) -> float:
    spec = pool.record.spec
    keep_alive_s = spec.idle_timeout_s
    if spec.cloud and machine.stage in COMING:
        keep_alive_s = min(keep_alive_s, _UNWANTED_S)
    elif spec.cloud and machine.keep_alive_s is not None:
        keep_alive_s = min(machine.keep_alive_s, max(spec.cloud.max_keep_alive_s, keep_alive_s))
    return max(keep_alive_s, _SHOWN_WITHIN_S) if spec.demand else keep_alive_s


def _may_requeue(cluster: Cluster, pool: LivePool, machine: Machine) -> bool:
    cloud = pool.record.spec.cloud
    if not (cloud and cloud.hard):
        return False
    node = machines.node_of(cluster, machine)
    return not node or all(slot.job.record.policy.rerun for slot in node.slots.values() if slot.batches)


def _ends_too_soon(cluster: Cluster, machine: Machine, now: Now) -> bool:
    """For work that waits, which needs a fresh one in its place."""
    node = machines.node_of(cluster, machine)
    if not node or machine.leaves_at is None:
        return False
    waiting = (job for name in node.record.queues for job in cluster.queues[name].heads(cluster.jobs))
    return any(node_filters.ends_too_soon(node.record, job, now.wall) for job in waiting)


def _has_lasted(machine: Machine, now: Now) -> bool:
    return machine.stage is Stage.UP and now.wall - machine.since > retirement.PROVEN_AFTER_S


def _keep_standing(cluster: Cluster, pool: LivePool, now: Now) -> None:
    for node in pools.nodes_of(cluster, pool):
        pools.lend(cluster, node, retiring=pool.record.removed)
        if pool.record.removed and not node.slots:
            membership.remove(cluster, node, now)

"""The autoscaler's decisions. They only change records; the server then makes each engine agree with them."""

from rota.core import demand, lanes, machines, membership, pools, suitability
from rota.core.state import Cluster, LiveJob, LivePool, Now
from rota.model.pools import COMING, Machine, Stage
from rota.model.units import format_duration

_PROVEN_AFTER_S = 30
_TRIAL_S = 120  # how long a machine of `rota pools test` is kept for its tester


def decide(cluster: Cluster, now: Now) -> None:
    for pool in cluster.pools.values():
        for machine in list(pool.machines.values()):
            _check(cluster, pool, machine, now)
    wanted = demand.estimate(cluster, now)
    for pool in list(cluster.pools.values()):
        # Only a pass after its last node went, so that the order to leave gets there before the tunnel closes.
        if pool.record.removed and not pool.machines and not pools.nodes_of(cluster, pool):
            pools.forget(cluster, pool)
        elif pool.record.spec.is_standing:
            _keep_standing(cluster, pool, now)
        else:
            _scale(cluster, pool, wanted, now)


def give_back_idle(cluster: Cluster, now: Now) -> None:
    """For a server that is going down."""
    for pool in cluster.pools.values():
        for machine in list(pool.machines.values()):
            if not _is_busy(cluster, machine):
                machines.stop(cluster, machine, now)


def _check(cluster: Cluster, pool: LivePool, machine: Machine, now: Now) -> None:
    """The deadline of the machine's stage."""
    spec, lasted_s, node = pool.record.spec, now.wall - machine.since, machines.node_of(cluster, machine)
    said = f": {machine.message}" if machine.message else ""
    if machine.stage is Stage.PLANNED and (pool.trouble or (pool.record.failed_at > machine.created_at)):
        machines.change(cluster, machine, stage=Stage.GONE, failure=pool.trouble or pool.record.failure)
    elif machine.stage is Stage.QUEUED and lasted_s > spec.queue_timeout_s:
        machines.stop(
            cluster, machine, now, f"{machine.name} was queued for {format_duration(lasted_s)}{said}"
        )
    elif machine.stage is Stage.BOOTING and lasted_s > spec.join_timeout_s:
        late = f"{machine.name} did not join within {format_duration(spec.join_timeout_s)}"
        machines.stop(cluster, machine, now, late + said)
    elif machine.stage in (Stage.UP, Stage.DRAINING):
        if not node or not (node.connected or machine.name in cluster.silent_until):
            machines.stop(
                cluster, machine, now, None if machine.proven else f"{machine.name} joined and was lost"
            )
        elif machine.ends_at is not None and now.wall >= machine.ends_at:
            machines.stop(cluster, machine, now)
        elif not machine.proven and (node.has_worked or (node.slots and lasted_s > _PROVEN_AFTER_S)):
            _prove(cluster, pool, machine)


def _prove(cluster: Cluster, pool: LivePool, machine: Machine) -> Machine:
    if pool.record.failures:
        pools.change(cluster, pool, failures=0, failure=None)
    return machines.change(cluster, machine, proven=True)


def _scale(cluster: Cluster, pool: LivePool, wanted: demand.Demand, now: Now) -> None:
    spec = pool.record.spec
    most = 0 if pool.record.removed else spec.max_machines
    least = 0 if pool.record.paused else min(spec.min_machines, most)
    is_short = spec.name in wanted.unmet or bool(wanted.more.get(spec.name))
    kept = 0
    for machine in sorted(pool.machines.values(), key=lambda machine: _worth(cluster, machine, wanted)):
        if machine.stage is Stage.STOPPING:
            continue
        is_needed = _is_needed(cluster, pool, machine, wanted, now)
        is_worn = machine.outdated or (is_short and _is_worn(cluster, machine, now))
        if kept < most and not is_worn and (is_needed or kept < least):
            kept += 1
            if machine.stage is Stage.DRAINING:
                machines.move(cluster, machine, Stage.UP, now)
            elif (
                machine.stage is Stage.UP
                and not machine.proven
                and not is_short
                and _has_lasted(machine, now)
            ):
                _prove(cluster, pool, machine)
        else:
            _retire(cluster, pool, machine, now, is_short=is_short)
    for _ in range(min(max(wanted.more.get(spec.name, 0), least - kept), pools.may_start(pool, now.wall))):
        machines.plan(cluster, pool, now)


def _retire(cluster: Cluster, pool: LivePool, machine: Machine, now: Now, *, is_short: bool) -> None:
    node = machines.node_of(cluster, machine)
    if machine.stage is Stage.UP:
        machines.move(cluster, machine, Stage.DRAINING, now)
    elif not node:
        machines.stop(cluster, machine, now)
    elif not node.slots:
        # Work that still wants this pool could not use this machine, so another like it would be wasted too.
        wasted = is_short and not machine.proven and node.used_at is None and not machine.on_trial
        machines.stop(cluster, machine, now, f"no waiting job could use {machine.name}" if wasted else None)


def _is_needed(cluster: Cluster, pool: LivePool, machine: Machine, wanted: demand.Demand, now: Now) -> bool:
    if machine.on_trial and (machine.joined_at is None or now.wall < machine.joined_at + _TRIAL_S):
        return True
    if machine.id in wanted.needed or (machine.stage is not Stage.DRAINING and _is_busy(cluster, machine)):
        pool.needed_at[machine.id] = now.wall
        return True
    if machine.stage in (Stage.PLANNED, Stage.DRAINING):
        return False
    node = machines.node_of(cluster, machine)
    needed_at = max(pool.needed_at.setdefault(machine.id, now.wall), (node and node.used_at) or 0)
    return now.wall - needed_at < pool.record.spec.idle_timeout_s


def _is_busy(cluster: Cluster, machine: Machine) -> bool:
    node = machines.node_of(cluster, machine)
    return bool(node and any(slot.batches for slot in node.slots.values()))


def _is_worn(cluster: Cluster, machine: Machine, now: Now) -> bool:
    """Idle, and too near its end for work that waits, which needs a fresh one in its place."""
    node = machines.node_of(cluster, machine)
    if not node or machine.ends_at is None or _is_busy(cluster, machine):
        return False
    return any(
        suitability.ends_too_soon(node.record, job, now.wall) for job in _heads(cluster, node.record.queue)
    )


def _heads(cluster: Cluster, queue: str) -> list[LiveJob]:
    return lanes.heads(cluster, cluster.queues[queue])


def _has_lasted(machine: Machine, now: Now) -> bool:
    return now.wall - machine.since > _PROVEN_AFTER_S


def _worth(cluster: Cluster, machine: Machine, wanted: demand.Demand) -> tuple[bool, ...]:
    """Those to keep sort first."""
    return not _is_busy(cluster, machine), machine.id not in wanted.needed, machine.stage in COMING


def _keep_standing(cluster: Cluster, pool: LivePool, now: Now) -> None:
    for node in pools.nodes_of(cluster, pool):
        pools.lend(cluster, node, retiring=pool.record.removed)
        if pool.record.removed and not node.slots:
            membership.remove(cluster, node, now)

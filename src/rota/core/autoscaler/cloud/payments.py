"""Keeping each cloud machine paid for, by the right user. `budgets` has the rules."""

import math

from msgspec.structs import replace

from rota.core.autoscaler import machines
from rota.core.autoscaler.cloud import budgets, instance_types
from rota.core.autoscaler.cloud.budgets import Funds, ahead_s
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.model.cluster.pools import Machine, Stage

_FOR_EVER_S = 1e9


def revise(cluster: Cluster, pool: LivePool, now: Now) -> None:
    """After a change of settings: machines that would no longer be booted so are outdated, and prices follow."""
    kinds = {kind.name: kind for kind in instance_types.types(pool.record)}
    for machine in list(pool.machines.values()):
        shape = machine.shape
        if not shape:
            continue
        kind = kinds.get(shape.type.name)
        if kind and kind.price != shape.type.price:
            if machine.stage is not Stage.PLANNED:
                budgets.settle(cluster, machine, now.wall, ended=False)
            off_at = now.wall + ahead_s(cluster, pool, machine.stage) - budgets.STEP_S
            paid_until = max(machine.paid_until, off_at)
            shape = replace(shape, type=replace(shape.type, price=kind.price))
            machine = machines.change(
                cluster, machine, shape=shape, billed_from=now.wall, paid_until=paid_until
            )
        if kind != shape.type or not instance_types.has_image(pool.record, shape):
            machines.change(cluster, machine, outdated=True)


def renew(cluster: Cluster, pool: LivePool, machine: Machine, funds: Funds, now: Now) -> Machine:
    wall = now.wall
    assert machine.shape and machine.user
    # If a budget applies, its tasks may finish, since nothing is known to be spent.
    if not machine.shape.price:
        is_barred = not machine.outdated and not funds.seconds(pool, machine.user, machine.shape)
        return machines.change(cluster, machine, outdated=True) if is_barred else machine
    if wall > machine.paid_until:
        node = machines.node_of(cluster, machine)
        # The server was away, or the cloud will not end it. Only one that is known to run on costs more.
        if not (node and node.connected) and pool.watches[machine.id].seen_at <= machine.paid_until:
            return machine
        return _extend(cluster, pool, machine, funds, wall, least=wall + 1)
    if pool.record.spec.everyone and (node := machines.node_of(cluster, machine)):
        machine = _hand_over(cluster, pool, machine, node, funds, wall)
    if machine.stage is Stage.STOPPING:
        return machine
    is_due = machine.paid_until < wall + ahead_s(cluster, pool, machine.stage) - budgets.STEP_S / 2
    return _extend(cluster, pool, machine, funds, wall) if is_due or machine.unpaid_at else machine


def _extend(
    cluster: Cluster, pool: LivePool, machine: Machine, funds: Funds, wall: float, least: float = 0
) -> Machine:
    assert machine.shape and machine.user
    wanted_s = ahead_s(cluster, pool, machine.stage)
    affordable_s = math.floor(min(funds.seconds(pool, machine.user, machine.shape), _FOR_EVER_S))
    paid_until = min(wall + wanted_s, machine.paid_until + affordable_s)
    paid_until = max(paid_until, machine.paid_until, least)
    funds.take(pool, machine.user, machine.shape, paid_until - machine.paid_until)
    unpaid_at = None if paid_until >= wall + wanted_s else paid_until - wanted_s + budgets.STEP_S
    return machines.change(cluster, machine, paid_until=paid_until, unpaid_at=unpaid_at)


def _hand_over(
    cluster: Cluster, pool: LivePool, machine: Machine, node: LiveNode, funds: Funds, wall: float
) -> Machine:
    """A shared machine is charged to whoever holds most of it, once the last payer holds none."""
    assert machine.shape and machine.user
    if any(slot.job.record.owner == machine.user for slot in node.slots.values()):
        return machine
    held = node.cpus_by_user()
    user = max(held, key=lambda name: held[name], default=None)
    left_s = machine.paid_until - wall
    if not user or funds.seconds(pool, user, machine.shape, own_only=True) < left_s:
        return machine
    funds.take(pool, machine.user, machine.shape, -left_s)
    funds.take(pool, user, machine.shape, left_s)
    budgets.settle(cluster, machine, wall, ended=False)
    return machines.change(cluster, machine, user=user, billed_from=wall, reserved_until=0)


def keep_off_those_over_budget(cluster: Cluster, pool: LivePool, funds: Funds) -> None:
    """Those who could not take a shared machine over start no task there, at another's expense."""
    owners = {key.work.owner for key in cluster.queues[pool.record.spec.queue].families}
    needed_s = ahead_s(cluster, pool, Stage.UP)
    by_price: dict[float, frozenset[str]] = {}
    for machine in pool.machines.values():
        shape = machine.shape
        node = machines.node_of(cluster, machine)
        if not (shape and node):
            continue
        if shape.price not in by_price:
            by_price[shape.price] = frozenset(
                owner for owner in owners if funds.seconds(pool, owner, shape, own_only=True) < needed_s
            )
        users = by_price[shape.price] - {machine.user}
        if node.over_budget != users:
            node.over_budget = users
            cluster.touch_node(node)

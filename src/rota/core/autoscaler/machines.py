"""A machine's life, as the autoscaler, its engine and its agent move it on.

    planned → asked → queued → booting → up ⇄ draining
    on the way up a stage may be skipped; from any but planned → stopping → gone, and from any straight to gone

A name is asked for once, and is on record before that. If the answer is lost, `listings` decide what became of it.
The machines of an allocation are asked for together, and each joins by itself. When one ends, all do.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from rota.core.autoscaler import pools, site_limits
from rota.core.autoscaler.cloud import bans, budgets
from rota.core.nodes import membership
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Blame
from rota.model.cluster.pools import COMING, Machine, Stage

CONSISTENT_WITHIN_S = 300  # a cloud's listings
MESSAGE_LENGTH = 1_000


def plan(cluster: Cluster, pool: LivePool, now: Now, **fields: Any) -> Machine:
    while True:
        cluster.last_machine += 1
        machine = Machine(cluster.last_machine, pool.record.spec.name, now.wall, now.wall, **fields)
        if machine.name not in cluster.nodes:
            pool.watches[machine.id].needed_at = now.wall
            return change(cluster, machine)


def plan_allocation(cluster: Cluster, pool: LivePool, size: int, now: Now) -> list[Machine]:
    name = pool.record.spec.name
    first = cluster.last_machine + 1
    while any(f"{name}-{key}" in cluster.nodes for key in range(first, first + size)):
        first += 1
    cluster.last_machine = first - 1
    return [plan(cluster, pool, now, allocation=first, allocation_size=size) for _ in range(size)]


def change(cluster: Cluster, machine: Machine, **changes: Any) -> Machine:
    changed = replace(machine, **changes)
    cluster.put_machine(changed)
    return changed


def move(cluster: Cluster, machine: Machine, stage: Stage, now: Now, **changes: Any) -> Machine:
    reached = stage if stage in (*COMING, Stage.UP) else machine.reached
    since = machine.since if stage is machine.stage else now.wall
    if stage is Stage.GONE and machine.stage is not Stage.PLANNED:
        budgets.settle(cluster, machine, now.wall)
    machine = change(cluster, machine, stage=stage, since=since, reached=reached, **changes)
    if node := node_of(cluster, machine):
        if stage in (Stage.STOPPING, Stage.GONE):
            membership.remove(cluster, node, now, _why_ended(machine, now))
        else:
            pools.lend(cluster, node, retiring=stage is Stage.DRAINING, ends_at=machine.leaves_at)
    return machine


def _why_ended(machine: Machine, now: Now) -> str:
    if machine.reclaimed_at is not None:
        return f"{machine.name} was a spot machine, and its cloud took it back"
    if machine.ends_at is not None and now.wall >= machine.ends_at - 1:
        return f"{machine.name} reached the end of its lifetime"
    if machine.unpaid_at is not None and now.wall >= machine.unpaid_at:
        return f"{machine.name} was ended, because a budget is spent"
    if machine.leaves_at is not None and now.wall >= machine.leaves_at:
        return f"{machine.name} was ended, because its credential could not be renewed"
    return f"{machine.name} was ended by its pool or its engine"


def one_by_one(pool: LivePool) -> Iterator[Machine]:
    """Each as it is when its turn comes, for a loop in which ending one may end others."""
    return (pool.machines[key] for key in list(pool.machines) if key in pool.machines)


def node_of(cluster: Cluster, machine: Machine) -> LiveNode | None:
    node = cluster.nodes.get(machine.name)
    return node if node and node.record.grant.machine == machine.id else None


def is_busy(cluster: Cluster, machine: Machine) -> bool:
    """One that HTCondor has lost sight of may be."""
    if node := node_of(cluster, machine):
        return node.is_busy
    watch = cluster.pools[machine.pool].watches[machine.id]
    return watch.absent_since is not None or bool(watch.load and watch.load.tasks)


def idle_s(cluster: Cluster, machine: Machine, wall: float) -> float:
    """Since it last ran a task or was counted on. After a restart the count begins again."""
    watch = cluster.pools[machine.pool].watches[machine.id]
    watch.needed_at = watch.needed_at or wall
    node = node_of(cluster, machine)
    used_at = node.used_at if node else None
    return wall - max(watch.needed_at, used_at or 0)


def is_overtaken(pool: LivePool, machine: Machine) -> bool:
    """Whether something has failed or been refused since it was planned, so that it should not be asked for."""
    failed_at = max([pool.record.failed_at, *(ban.failed_at for ban in bans.on(pool, machine.shape))])
    if setback := pool.setback(machine.allocation_size):
        failed_at = max(failed_at, setback.failed_at)
    if pool.full and pool.full.at >= machine.created_at:
        return True
    return bool(pool.trouble or pool.barred) or machine.outdated or failed_at > machine.created_at


def in_doubt(pool: LivePool) -> list[Machine]:
    """A cloud's machines whose launch got no answer, and that it does not list. Asking again settles that."""
    asked = (machine for machine in pool.machines.values() if machine.stage is Stage.ASKED)
    return [machine for machine in asked if machine.shape and machine.reached is Stage.ASKED]


def ask(cluster: Cluster, machine: Machine, now: Now) -> Machine:
    """For its whole allocation. This is committed before the engine hears of the machine."""
    pool = cluster.pools[machine.pool]
    for each in pool.together_with(machine):
        move(cluster, each, Stage.ASKED, now, queued_at=now.wall)
    return pool.machines[machine.id]


def answered(
    cluster: Cluster,
    machine: Machine,
    message: str,
    now: Now,
    *,
    refused: Blame | None,
    again: bool = False,
    engine_id: str | None = None,
) -> None:
    """The engine's answer to a launch. With no message it has taken the machine.

    An error that is no refusal leaves open whether the machine exists, and so does a refusal of a second ask.
    """
    pool = cluster.pools[machine.pool]
    if refused and again:
        stop(cluster, machine, now, message, blame=refused)
    elif refused:
        unpaid = replace(machine, paid_until=machine.billed_from)
        end(cluster, unpaid, Stage.GONE, now, message, refused)
    elif message and machine.shape and now.wall - machine.created_at > CONSISTENT_WITHIN_S:
        stop(cluster, machine, now, message, blame=Blame.POOL)
    elif machine.stage in (Stage.ASKED, Stage.STOPPING):  # the time for it to be listed starts only now
        reached = machine.reached if message else Stage.QUEUED
        for each in pool.together_with(machine):
            if each.stage is machine.stage:  # or it has joined meanwhile
                change(cluster, each, since=now.wall, reached=reached, message=message[:MESSAGE_LENGTH])
    if not message:
        site_limits.accepted(cluster, pool)
    for each in pool.together_with(machine) if engine_id else ():
        change(cluster, each, engine_id=engine_id)


def found_full(cluster: Cluster, machine: Machine, message: str, now: Now, *, again: bool = False) -> None:
    """The answer that the site has no room. The machine has it as its failure, but the pool has none."""
    pool = cluster.pools[machine.pool]
    message = message[:MESSAGE_LENGTH]
    for each in pool.together_with(machine):
        if again:
            move(cluster, each, Stage.STOPPING, now, failure=message)
        else:
            move(cluster, replace(each, paid_until=each.billed_from), Stage.GONE, now, failure=message)
    site_limits.refused(cluster, pool, message, now.wall)


def stop(
    cluster: Cluster,
    machine: Machine,
    now: Now,
    failure: str | None = None,
    *,
    blame: Blame | None = None,
    blameless: bool = False,
) -> None:
    """If it is `blameless`, the tasks that it loses do not count that against their reruns."""
    for each in cluster.pools[machine.pool].together_with(machine):
        if node := node_of(cluster, each):
            node.blameless = blameless or each.reclaimed_at is not None
    if machine.stage is not Stage.STOPPING:
        stage = Stage.GONE if machine.stage is Stage.PLANNED else Stage.STOPPING
        end(cluster, machine, stage, now, failure, blame)


def joined(cluster: Cluster, node: LiveNode, now: Now) -> None:
    grant = node.record.grant
    pool = cluster.pools.get(grant.pool or "")
    if not pool:
        return
    spec = pool.record.spec
    machine = pool.machines.get(grant.machine or 0)
    if node.record.lease is None:
        pools.put_in_queues(cluster, node, spec)
        starts_at = (machine.queued_at or now.wall) if machine else now.wall
        pools.lend(
            cluster,
            node,
            priority=spec.priority,
            on_request=spec.on_request,
            starts_at=starts_at,
            shape=machine.shape if machine else None,
            allocation=machine.allocation if machine else None,
            joined_at=now.wall,
            longest_s=pool.record.longest_s,
        )
    if machine and machine.stage in COMING:
        come_up(cluster, machine, now)
        if not machine.outdated and not machine.shape:
            info = node.record.info
            last = pool.record.info
            # The most so far, since an engine's hosts may differ, and a job may be lucky.
            memory_bytes = max(info.memory_bytes, last.memory_bytes if last else 0)
            disks = *pool.record.recent_disk_bytes, info.bookable_disk_bytes or 0
            cluster.change_pool(
                pool,
                info=replace(info, memory_bytes=memory_bytes),
                recent_disk_bytes=disks[-pools.DISK_SAMPLES :],
            )
        elif not machine.outdated and machine.shape:
            found = {machine.shape.image: node.record.info.container_runtimes or ()}
            cluster.change_pool(pool, container_runtimes=pool.record.container_runtimes | found)


def come_up(cluster: Cluster, machine: Machine, now: Now) -> Machine:
    life_s = cluster.pools[machine.pool].record.lifetime_s
    ends_at = machine.ends_at
    if life_s and not ends_at:
        ends_at = (machine.queued_at or now.wall) + life_s
    return move(cluster, machine, Stage.UP, now, joined_at=now.wall, ends_at=ends_at, message="")


def end(
    cluster: Cluster,
    machine: Machine,
    stage: Stage,
    now: Now,
    failure: str | None,
    blame: Blame | None = None,
) -> None:
    """A failure is put down to the pool, to the size of an allocation, or to what a cloud's machine was booted as."""
    pool = cluster.pools[machine.pool]
    if failure:
        failure = failure[: 2 * MESSAGE_LENGTH]
        node = node_of(cluster, machine)
        if machine.allocation:
            pools.set_back(cluster, pool, machine, failure, now)
        elif not machine.shape or blame is Blame.POOL:
            pools.fail(cluster, pool, machine, failure, now)
        elif not (node and node.used_at):  # or a task may have brought it down
            bans.fail(cluster, pool, machine, Blame.SHAPE if machine.reclaimed_at else blame, failure, now)
    move(cluster, machine, stage, now, failure=failure)
    for other in pool.together_with(machine):
        if other.id != machine.id:
            move(cluster, other, stage, now, failure=failure)

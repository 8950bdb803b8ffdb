"""A machine's life, from what its engine and its agent report.

    planned → asked → queued → booting → up ⇄ draining
    and from any of them → stopping → gone, or straight to gone

A name is asked for once. If the answer is lost, the listings decide: a machine that appears is adopted, and one
that does not is gone. Should it appear even later, it has no record, and is terminated as a stray.
A cloud's listings lag and flicker, so there a machine is gone only when they say so, or have lacked it for minutes.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rota.core.autoscaler import pools
from rota.core.autoscaler.cloud import bans, budgets
from rota.core.nodes import membership
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Blame
from rota.model.cluster.pools import COMING, Machine, Phase, Sighting, Stage
from rota.model.events import MachineChanged

_LISTED_WITHIN_S, _CONSISTENT_WITHIN_S = 10, 300
_MESSAGE_LENGTH = 1_000


def plan(cluster: Cluster, pool: LivePool, now: Now, **fields: Any) -> Machine:
    while True:
        cluster.last_machine += 1
        machine = Machine(cluster.last_machine, pool.record.spec.name, now.wall, now.wall, **fields)
        if machine.name not in cluster.nodes:
            pool.watches[machine.id].needed_at = now.wall
            return change(cluster, machine)


def change(cluster: Cluster, machine: Machine, **changes: Any) -> Machine:
    pool, changed = cluster.pools[machine.pool], replace(machine, **changes)
    if changed != pool.machines.get(machine.id):
        pool.machines[machine.id] = changed
        cluster.events.append(MachineChanged(changed))
    if changed.stage is Stage.GONE:
        del pool.machines[machine.id]
        pool.watches.pop(machine.id, None)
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
    if machine.ends_at is not None and now.wall >= machine.ends_at - 1:
        return f"{machine.name} reached the end of its lifetime"
    if machine.unpaid_at is not None and now.wall >= machine.unpaid_at:
        return f"{machine.name} was ended, because a budget is spent"
    if machine.leaves_at is not None and now.wall >= machine.leaves_at:
        return f"{machine.name} was ended, because its credential could not be renewed"
    return f"{machine.name} was ended by its pool or its engine"


def node_of(cluster: Cluster, machine: Machine) -> LiveNode | None:
    node = cluster.nodes.get(machine.name)
    return node if node and node.record.grant.machine == machine.id else None


def is_busy(cluster: Cluster, machine: Machine) -> bool:
    """One that HTCondor has lost sight of may be."""
    if node := node_of(cluster, machine):
        return any(slot.batches for slot in node.slots.values())
    watch = cluster.pools[machine.pool].watches[machine.id]
    return watch.absent_since is not None or bool(watch.load and watch.load.tasks)


def idle_s(cluster: Cluster, machine: Machine, wall: float) -> float:
    """Since it last ran a task or was counted on. After a restart the count begins again."""
    watch, node = cluster.pools[machine.pool].watches[machine.id], node_of(cluster, machine)
    watch.needed_at = watch.needed_at or wall
    return wall - max(watch.needed_at, (node and node.used_at) or 0)


def is_overtaken(pool: LivePool, machine: Machine) -> bool:
    """Whether something has failed since it was planned, so that it should not be asked for after all."""
    failed_at = max([pool.record.failed_at, *(ban.failed_at for ban in bans.on(pool, machine.shape))])
    return bool(pool.trouble or pool.barred) or machine.outdated or failed_at > machine.created_at


def in_doubt(pool: LivePool) -> list[Machine]:
    """A cloud's machines whose launch got no answer, and that it does not list. Asking again settles that."""
    return [m for m in pool.machines.values() if m.shape and m.stage is Stage.ASKED and m.reached is m.stage]


def ask(cluster: Cluster, machine: Machine, now: Now) -> Machine:
    """This is committed before the engine hears of the machine."""
    return move(cluster, machine, Stage.ASKED, now, queued_at=now.wall)


def answered(
    cluster: Cluster, machine: Machine, message: str, now: Now, *, refused: Blame | None, again: bool = False
) -> None:
    """With no message the engine has taken it. One that is no refusal leaves that open, as does a second ask's."""
    if refused and again:
        stop(cluster, machine, now, message, blame=refused)
    elif refused:
        _end(cluster, replace(machine, paid_until=machine.billed_from), Stage.GONE, now, message, refused)
    elif message and machine.shape and now.wall - machine.created_at > _CONSISTENT_WITHIN_S:
        stop(cluster, machine, now, message, blame=Blame.POOL)
    elif machine.stage in (Stage.ASKED, Stage.STOPPING):  # the time for it to be listed starts only now
        reached = machine.reached if message else Stage.QUEUED
        change(cluster, machine, since=now.wall, reached=reached, message=message[:_MESSAGE_LENGTH])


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
    if node := node_of(cluster, machine):
        node.blameless = blameless
    if machine.stage is not Stage.STOPPING:
        stage = Stage.GONE if machine.stage is Stage.PLANNED else Stage.STOPPING
        _end(cluster, machine, stage, now, failure, blame)


def joined(cluster: Cluster, node: LiveNode, now: Now) -> None:
    grant = node.record.grant
    if not (pool := cluster.pools.get(grant.pool or "")):
        return
    spec, machine = pool.record.spec, pool.machines.get(grant.machine or 0)
    if node.record.lease is None:
        membership.move(cluster, node, spec.queue)
        starts_at = machine.queued_at or now.wall if machine else now.wall
        pools.lend(
            cluster,
            node,
            priority=spec.priority,
            on_request=spec.on_request,
            starts_at=starts_at,
            shape=machine and machine.shape,
        )
    if machine and machine.stage in COMING:
        come_up(cluster, machine, now)
        info, last = node.record.info, pool.record.info
        if not machine.outdated and not machine.shape:  # an engine's hosts may differ, and a job may be lucky
            memory_bytes = max(info.memory_bytes, last.memory_bytes if last else 0)
            pools.change(cluster, pool, info=replace(info, memory_bytes=memory_bytes))


def come_up(cluster: Cluster, machine: Machine, now: Now) -> Machine:
    life_s = cluster.pools[machine.pool].record.spec.lifetime_s
    ends_at = machine.ends_at or (life_s and (machine.queued_at or now.wall) + life_s)
    return move(cluster, machine, Stage.UP, now, joined_at=now.wall, ends_at=ends_at, message="")


def missing(
    cluster: Cluster, pool: LivePool, seen: Mapping[int, Sighting], listed_at: float
) -> list[Machine]:
    """Those that a listing which began at `listed_at` shows to be gone. A connected agent overrules it."""
    return [
        machine
        for machine in pool.machines.values()
        if machine.stage is not Stage.PLANNED
        and (
            seen[machine.id].gone
            if machine.id in seen
            else _is_overdue(pool, machine, listed_at)
            and not ((node := node_of(cluster, machine)) and node.connected)
        )
    ]


def _is_overdue(pool: LivePool, machine: Machine, listed_at: float) -> bool:
    if not machine.shape:
        return machine.engine_id is not None or listed_at >= machine.since + _LISTED_WITHIN_S
    since = pool.watches[machine.id].missing_since
    # One that has not joined may be booting unseen, until its own script gives up.
    booting_until = 0 if machine.joined_at else machine.created_at + pool.record.spec.join_timeout_s
    return since is not None and listed_at >= max(since, machine.since, booting_until) + _CONSISTENT_WITHIN_S


def observe(
    cluster: Cluster,
    pool: LivePool,
    seen: Mapping[int, Sighting],
    last_words: Mapping[int, str],
    listed_at: float,
    now: Now,
) -> None:
    """Only for a listing that succeeded. The machines with last words are those that were `missing`."""
    pool.trouble = None
    for key, machine in list(pool.machines.items()):
        watch = pool.watches[key]
        if key in seen and machine.stage is not Stage.PLANNED:
            watch.missing_since = None
            watch.seen_at = watch.seen_at if seen[key].phase is Phase.ENDED else listed_at
            _sighted(cluster, machine, seen[key], listed_at, now)
        else:
            watch.missing_since = watch.missing_since or listed_at
        if key in last_words:
            words = "; ".join(last_words[key].strip().splitlines())[-_MESSAGE_LENGTH:]
            _vanished(cluster, pool.machines[key], words, now)


def _sighted(cluster: Cluster, machine: Machine, sighting: Sighting, listed_at: float, now: Now) -> None:
    pool, said = cluster.pools[machine.pool], sighting.message[:_MESSAGE_LENGTH]
    machine = change(cluster, machine, engine_id=sighting.id, message=said)
    if machine.stage is Stage.STOPPING:
        return
    if sighting.phase is Phase.ENDED:
        expected = machine.proven or (machine.shape and machine.stage is Stage.DRAINING)
        failure = None if expected else f"{_ended(machine)}: {said}".removesuffix(": ")
        blame = Blame.SHAPE if sighting.reclaimed else None
        stop(cluster, machine, now, failure, blame=blame, blameless=sighting.reclaimed)
    elif sighting.phase is Phase.QUEUED:
        if machine.stage in (Stage.ASKED, Stage.QUEUED):
            move(cluster, machine, Stage.QUEUED, now, queued_at=listed_at)
    else:
        ends_at = machine.ends_at
        if sighting.ends_at is not None:
            life_s, starts_at = pool.record.spec.lifetime_s, machine.joined_at or now.wall
            ends_at = min(sighting.ends_at, starts_at + life_s) if life_s else sighting.ends_at
            if machine.ends_at is None and not life_s:
                pools.change(cluster, pool, granted_s=max(ends_at - (machine.queued_at or now.wall), 1))
        stage = Stage.BOOTING if machine.stage in COMING else machine.stage
        move(cluster, machine, stage, now, ends_at=ends_at)


def _vanished(cluster: Cluster, machine: Machine, words: str, now: Now) -> None:
    pool = cluster.pools[machine.pool]
    if machine.stage is Stage.STOPPING or machine.proven:
        failure = machine.failure and ": ".join(filter(None, [machine.failure, words]))
        if failure and pool.record.failure == machine.failure:
            pools.change(cluster, pool, failure=failure)
        if failure and any(ban.why == machine.failure for ban in pool.record.bans):
            reworded = (
                replace(ban, why=failure) if ban.why == machine.failure else ban for ban in pool.record.bans
            )
            pools.change(cluster, pool, bans=tuple(reworded))
        move(cluster, machine, Stage.GONE, now, failure=failure)
    else:
        was_there = machine.engine_id or words or machine.joined_at
        what = (
            _ended(machine)
            if was_there
            else f"{machine.name} was never listed, so it ended at once or was not made"
        )
        _end(cluster, machine, Stage.GONE, now, ": ".join(filter(None, [what, words or machine.message])))


def _ended(machine: Machine) -> str:
    return f"{machine.name} ended {'soon after' if machine.joined_at else 'before'} it joined"


def _end(
    cluster: Cluster,
    machine: Machine,
    stage: Stage,
    now: Now,
    failure: str | None,
    blame: Blame | None = None,
) -> None:
    pool = cluster.pools[machine.pool]
    if failure := failure and failure[: 2 * _MESSAGE_LENGTH]:
        if not machine.shape or blame is Blame.POOL:
            pools.fail(cluster, pool, machine, failure, now)
        elif not ((node := node_of(cluster, machine)) and node.used_at):  # or a task may have brought it down
            bans.fail(cluster, pool, machine, blame, failure, now)
    move(cluster, machine, stage, now, failure=failure)
    cluster.reconsider()

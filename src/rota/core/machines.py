"""A machine's life, from what its engine and its agent report.

    planned → asked → queued → booting → up ⇄ draining
    and from any of them → stopping → gone, or straight to gone

A name is asked for once. If the answer is lost, the listings decide: a machine that appears is adopted, and one
that does not is gone. Should it appear even later, it has no record, and is terminated as a stray.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rota.core import membership, pools
from rota.core.state import Cluster, LiveNode, LivePool, Now
from rota.model.events import MachineChanged
from rota.model.pools import COMING, Machine, Phase, Sighting, Stage

_LISTED_WITHIN_S = 10
_MESSAGE_LENGTH = 1_000


def plan(cluster: Cluster, pool: LivePool, now: Now, *, on_trial: bool = False) -> Machine:
    while True:
        cluster.last_machine += 1
        machine = Machine(cluster.last_machine, pool.record.spec.name, now.wall, now.wall, on_trial=on_trial)
        if machine.name not in cluster.nodes:
            pool.needed_at[machine.id] = now.wall
            return change(cluster, machine)


def change(cluster: Cluster, machine: Machine, **changes: Any) -> Machine:
    pool, changed = cluster.pools[machine.pool], replace(machine, **changes)
    if changed != pool.machines.get(machine.id):
        pool.machines[machine.id] = changed
        cluster.events.append(MachineChanged(changed))
    if changed.stage is Stage.GONE:
        del pool.machines[machine.id]
        pool.needed_at.pop(machine.id, None)
    return changed


def move(cluster: Cluster, machine: Machine, stage: Stage, now: Now, **changes: Any) -> Machine:
    reached = stage if stage in (*COMING, Stage.UP) else machine.reached
    since = machine.since if stage is machine.stage else now.wall
    machine = change(cluster, machine, stage=stage, since=since, reached=reached, **changes)
    if node := node_of(cluster, machine):
        if stage in (Stage.STOPPING, Stage.GONE):
            membership.remove(cluster, node, now, _why_ended(machine, now))
        else:
            pools.lend(cluster, node, retiring=stage is Stage.DRAINING, ends_at=machine.ends_at)
    return machine


def _why_ended(machine: Machine, now: Now) -> str:
    if machine.ends_at is not None and now.wall >= machine.ends_at - 1:
        return f"{machine.name} reached the end of its lifetime"
    return f"{machine.name} was ended by its pool or its engine"


def node_of(cluster: Cluster, machine: Machine) -> LiveNode | None:
    node = cluster.nodes.get(machine.name)
    return node if node and node.record.grant.machine == machine.id else None


def ask(cluster: Cluster, machine: Machine, now: Now) -> Machine:
    """This is committed before the engine hears of the machine."""
    return move(cluster, machine, Stage.ASKED, now, queued_at=now.wall)


def answered(cluster: Cluster, machine: Machine, message: str, now: Now, *, refused: bool) -> None:
    """With no message the engine has taken it. One that is no refusal leaves that open."""
    if refused:
        _end(cluster, machine, Stage.GONE, now, message)
    elif machine.stage in (Stage.ASKED, Stage.STOPPING):  # the time for it to be listed starts only now
        reached = machine.reached if message else Stage.QUEUED
        change(cluster, machine, since=now.wall, reached=reached, message=message[:_MESSAGE_LENGTH])


def stop(cluster: Cluster, machine: Machine, now: Now, failure: str | None = None) -> None:
    if machine.stage is not Stage.STOPPING:
        _end(cluster, machine, Stage.GONE if machine.stage is Stage.PLANNED else Stage.STOPPING, now, failure)


def joined(cluster: Cluster, node: LiveNode, now: Now) -> None:
    grant = node.record.grant
    if not (pool := cluster.pools.get(grant.pool or "")):
        return
    spec, machine = pool.record.spec, pool.machines.get(grant.machine or 0)
    if node.record.tenure is None:
        membership.move(cluster, node, spec.queue)
        starts_at = machine.queued_at or now.wall if machine else now.wall
        pools.lend(cluster, node, priority=spec.priority, on_request=spec.on_request, starts_at=starts_at)
    if machine and machine.stage in COMING:
        ends_at = machine.ends_at or (spec.lifetime_s and (machine.queued_at or now.wall) + spec.lifetime_s)
        move(cluster, machine, Stage.UP, now, joined_at=now.wall, ends_at=ends_at, message="")
        offer, last = node.record.offer, pool.record.offer
        if not machine.outdated:  # an engine's hosts may differ, and a job may be lucky
            memory_bytes = max(offer.memory_bytes, last.memory_bytes if last else 0)
            pools.change(cluster, pool, offer=replace(offer, memory_bytes=memory_bytes))


def missing(
    cluster: Cluster, pool: LivePool, seen: Mapping[int, Sighting], listed_at: float
) -> list[Machine]:
    """Those that a listing which began at `listed_at` shows to be gone. A connected agent overrules it."""
    return [
        machine
        for machine in pool.machines.values()
        if machine.id not in seen
        and machine.stage is not Stage.PLANNED
        and not ((node := node_of(cluster, machine)) and node.connected)
        and (machine.engine_id is not None or listed_at >= machine.since + _LISTED_WITHIN_S)
    ]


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
    for key, words in last_words.items():
        if machine := pool.machines.get(key):
            _vanished(cluster, machine, "; ".join(words.strip().splitlines())[-_MESSAGE_LENGTH:], now)
    for key, sighting in seen.items():
        if (machine := pool.machines.get(key)) and machine.stage is not Stage.PLANNED:
            _sighted(cluster, machine, sighting, listed_at, now)


def _sighted(cluster: Cluster, machine: Machine, sighting: Sighting, listed_at: float, now: Now) -> None:
    pool, said = cluster.pools[machine.pool], sighting.message[:_MESSAGE_LENGTH]
    machine = change(cluster, machine, engine_id=sighting.id, message=said)
    if machine.stage is Stage.STOPPING:
        return
    if sighting.phase is Phase.ENDED:
        stop(
            cluster, machine, now, None if machine.proven else f"{_ended(machine)}: {said}".removesuffix(": ")
        )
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


def _end(cluster: Cluster, machine: Machine, stage: Stage, now: Now, failure: str | None) -> None:
    if failure:
        pools.fail(
            cluster, cluster.pools[machine.pool], machine, failure := failure[: 2 * _MESSAGE_LENGTH], now
        )
    move(cluster, machine, stage, now, failure=failure)
    cluster.reconsider()

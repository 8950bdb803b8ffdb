"""Taking in an engine's listing of a pool's machines.

A machine that appears there is adopted, even if its launch got no answer, and one that does not is gone. Should it
appear even later, it has no record, and is terminated as a stray. A cloud's listings lag and flicker, so there a
machine is gone only when they say so, or have lacked it for minutes. A batch system's listing is shared among
pools, so it may be older than a machine's launch or its joining.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from rota.core.autoscaler import machines
from rota.core.nodes import membership
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.model.cluster.clouds import Blame
from rota.model.cluster.pools import COMING, Machine, Phase, Sighting, Stage

_LISTED_WITHIN_S = 10  # by a batch system


def missing(
    cluster: Cluster, pool: LivePool, seen: Mapping[int, Sighting], listed_at: float
) -> list[Machine]:
    """Those that a listing which began at `listed_at` shows to be gone."""

    def is_gone(machine: Machine) -> bool:
        sighting = seen.get(machine.listed_as)
        return machine.stage is not Stage.PLANNED and _is_gone(cluster, pool, machine, sighting, listed_at)

    return [machine for job in pool.engine_jobs() if all(map(is_gone, job)) for machine in job]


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
    for machine in machines.one_by_one(pool):
        key = machine.id
        watch = pool.watches[key]
        sighting = seen.get(machine.listed_as)
        if sighting and machine.stage is not Stage.PLANNED:
            watch.missing_since = None
            if sighting.phase is not Phase.ENDED:
                watch.seen_at = listed_at
            _sighted(cluster, pool, machine, sighting, listed_at, now)
        else:
            watch.missing_since = watch.missing_since or listed_at
        if key in last_words:
            words = "; ".join(last_words[key].strip().splitlines())
            _vanished(cluster, pool, pool.machines[key], words[-machines.MESSAGE_LENGTH :], now)


def take_end_from_agent(cluster: Cluster, node: LiveNode, now: Now) -> None:
    """For one that has just joined. Its first tasks cannot wait for a listing to say when it ends."""
    grant, ends_at = node.record.grant, node.record.info.ends_at
    pool = cluster.pools.get(grant.pool or "")
    if ends_at and pool and (machine := pool.machines.get(grant.machine or 0)):
        _runs(cluster, pool, machine, Sighting(machine.name, "", Phase.RUNNING, ends_at=ends_at), now)


def _is_gone(
    cluster: Cluster, pool: LivePool, machine: Machine, sighting: Sighting | None, listed_at: float
) -> bool:
    if sighting:
        return sighting.gone
    node = machines.node_of(cluster, machine)
    if node and node.connected:  # its agent overrules the listing
        return False
    if not machine.shape:
        is_known = machine.engine_id is not None and machine.stage is not Stage.ASKED
        return listed_at >= machine.since + (0 if is_known else _LISTED_WITHIN_S)
    missing_since = pool.watches[machine.id].missing_since
    if missing_since is None:
        return False
    # One that has not joined may be booting unseen, until its own script gives up.
    booting_until = 0 if machine.joined_at else machine.created_at + pool.record.spec.join_timeout_s
    return listed_at >= max(missing_since, machine.since, booting_until) + machines.CONSISTENT_WITHIN_S


def _sighted(
    cluster: Cluster, pool: LivePool, machine: Machine, sighting: Sighting, listed_at: float, now: Now
) -> None:
    is_old_news = sighting.phase is Phase.QUEUED and machine.joined_at is not None
    said = "" if is_old_news else sighting.message[: machines.MESSAGE_LENGTH]
    machine = machines.change(cluster, machine, engine_id=sighting.id, message=said)
    if machine.stage is Stage.STOPPING:
        return
    if sighting.phase is Phase.ENDED:
        was_expected = machine.proven or (machine.shape and machine.stage is Stage.DRAINING)
        if sighting.killed_because and (node := machines.node_of(cluster, machine)):
            was_expected = was_expected or (sighting.out_of_memory and node.is_busy)  # no fault of the pool's
            because = f"{machine.name} {sighting.killed_because}"[: machines.MESSAGE_LENGTH]
            membership.kill_tasks(cluster, node, because, now, out_of_memory=sighting.out_of_memory)
        failure = None if was_expected else _with_words(_ended(machine), said)
        blame = Blame.SHAPE if sighting.reclaimed else None
        machines.stop(cluster, machine, now, failure, blame=blame, blameless=sighting.reclaimed)
    elif sighting.phase is Phase.RUNNING:
        _runs(cluster, pool, machine, sighting, now)
    elif machine.stage in (Stage.ASKED, Stage.QUEUED):
        machines.move(cluster, machine, Stage.QUEUED, now, queued_at=listed_at)


def _runs(cluster: Cluster, pool: LivePool, machine: Machine, sighting: Sighting, now: Now) -> None:
    ends_at = machine.ends_at
    if sighting.ends_at is not None:
        ends_at = sighting.ends_at
        if life_s := pool.record.spec.lifetime_s:
            first = pool.machines.get(machine.listed_as, machine)  # so that an allocation has one end
            ends_at = min(ends_at, (first.joined_at or now.wall) + life_s)
        elif machine.ends_at is None:  # the pool learns how long its engine lets a machine live
            cluster.change_pool(pool, granted_s=max(ends_at - (machine.queued_at or now.wall), 1))
    stage = Stage.BOOTING if machine.stage in COMING else machine.stage
    machines.move(cluster, machine, stage, now, ends_at=ends_at)


def _vanished(cluster: Cluster, pool: LivePool, machine: Machine, words: str, now: Now) -> None:
    if machine.stage is Stage.STOPPING or machine.proven:
        failure = None
        if machine.failure:
            failure = _with_words(machine.failure, words)
            _reword(cluster, pool, machine.failure, failure)
        machines.move(cluster, machine, Stage.GONE, now, failure=failure)
        return
    if machine.engine_id or words or machine.joined_at:
        what = _ended(machine)
    else:
        what = f"{machine.name} was never listed, so it ended at once or was not made"
    machines.end(cluster, machine, Stage.GONE, now, _with_words(what, words or machine.message))


def _reword(cluster: Cluster, pool: LivePool, was: str, failure: str) -> None:
    """A machine's last words come after its failure was put on record."""
    if pool.record.failure == was:
        cluster.change_pool(pool, failure=failure)
    if any(ban.why == was for ban in pool.record.bans):
        bans = (replace(ban, why=failure) if ban.why == was else ban for ban in pool.record.bans)
        cluster.change_pool(pool, bans=tuple(bans))
    if any(each.failure == was for each in pool.record.setbacks):
        setbacks = (replace(s, failure=failure) if s.failure == was else s for s in pool.record.setbacks)
        cluster.change_pool(pool, setbacks=tuple(setbacks))


def _ended(machine: Machine) -> str:
    return f"{machine.name} ended {'soon after' if machine.joined_at else 'before'} it joined"


def _with_words(what: str, words: str) -> str:
    return f"{what}: {words}" if words else what

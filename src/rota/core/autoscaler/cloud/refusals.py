"""Why clouds boot nothing for some work, and holding the work for which they never will.

A machine that was booted for some jobs and never ran them is a *strike* against those jobs on that cloud. After a
few in a row the cloud gives them up, so that a job that cannot start does not spend money for ever.
"""

from rota.core.autoscaler import imagined_nodes, machines, retirement
from rota.core.autoscaler.cloud import bans, instance_types
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Waiting
from rota.core.fit import node_filters
from rota.core.jobs import lifecycle
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.pools import LivePool, Verdict
from rota.core.state.queued import queues
from rota.core.state.queued.scheduling_classes import SchedulingClass
from rota.model.cluster.clouds import Shape
from rota.model.cluster.demand import Need
from rota.model.cluster.pools import Machine, Stage
from rota.model.reasons import Unavailable
from rota.model.units import format_duration


def flaw(waiting: Waiting) -> str | None:
    return waiting.source.flaw if isinstance(waiting.source, Need) else None


def count_strikes(
    cluster: Cluster, supplies: list[Supply], work: list[Waiting], giving_way: dict[int, bool], now: Now
) -> None:
    """A machine is given up if the jobs that it was booted for still wait, and nothing has started on it."""
    jobs = {waiting.key: waiting.job for waiting in work}
    for supply in (supply for supply in supplies if supply.spec.cloud):
        pool = supply.pool
        pool.strikes = {key: strikes for key, strikes in pool.strikes.items() if key in jobs}
        patience_s: float = retirement.PROVEN_AFTER_S
        if supply.spec.demand:  # HTCondor matches jobs only now and then
            patience_s = max(supply.spec.idle_timeout_s, patience_s)
        for key, watch in pool.watches.items():
            if not watch.booted_for or pool.machines[key].stage is not Stage.UP:
                continue
            machine = pool.machines[key]
            job = jobs.get(watch.booted_for)
            if _was_used(cluster, pool, machine):
                pool.strikes.pop(watch.booted_for, None)
            elif job and (machine.name in job.refused_by or now.wall - machine.since > patience_s):
                why = (
                    _obstacle(cluster, machine, job, now) or f"stayed idle for {format_duration(patience_s)}"
                )
                bans.strike(pool, machine, f"{machine.name} {why}", now)
                giving_way[key] = False
            elif job:
                continue  # it may yet start
            watch.booted_for = None


def is_struck_out(supply: Supply, waiting: Waiting) -> bool:
    strikes = supply.pool.strikes.get(waiting.key) if supply.pool.strikes else None
    return strikes is not None and strikes.times >= bans.MOST_STRIKES


def explain(
    cluster: Cluster,
    supplies: list[Supply],
    models: list[tuple[Supply, LiveNode]],
    waiting: Waiting,
    helped: set[Supply],
    now: Now,
) -> None:
    """For work that can get no further machine. The `helped` pools have some on the way for it."""
    best: dict[Supply, Shape | None] = {}
    for supply, model in models:
        best.setdefault(supply, model.record.shape)
    lasting = []
    for supply, shape in best.items():
        if not shape:
            continue
        verdict = _verdict(supply, shape, waiting)
        if verdict.state == "given_up" or (verdict.state == "banned" and not shape.stock):
            lasting.append(f"pool {supply.spec.name} {verdict.message}")
        if supply not in helped and verdict.state != "resting":
            supply.pool.verdicts.setdefault(waiting.key, verdict)
    if helped or waiting.job.slots:
        return
    if not models:
        _hold_if_hopeless(cluster, supplies, waiting, now)
    elif len(lasting) == len(best):
        _hold(cluster, supplies, waiting, "; ".join(lasting))


def _obstacle(cluster: Cluster, machine: Machine, job: LiveJob, now: Now) -> str | None:
    node = machines.node_of(cluster, machine)
    obstacle = node_filters.obstacle(node, job, now.wall) if node else None
    return obstacle.why if isinstance(obstacle, Unavailable) else None


def _was_used(cluster: Cluster, pool: LivePool, machine: Machine) -> bool:
    if node := machines.node_of(cluster, machine):
        return node.has_worked or bool(node.slots)
    load = pool.watches[machine.id].load
    return bool(load and (load.used or load.tasks))


def _verdict(supply: Supply, shape: Shape, waiting: Waiting) -> Verdict:
    if is_struck_out(supply, waiting):
        strikes = supply.pool.strikes[waiting.key]
        message = f"booted machines for it {strikes.times} times, and it started on none: {strikes.why}"
        return Verdict("given_up", message)
    if obstacle := supply.obstacle(shape, waiting.owner, waiting.request.time_s or 0):
        return obstacle
    return Verdict("full", supply.describe_cap(supply.headroom.lacks(shape) or "max_machines"))


def _hold_if_hopeless(cluster: Cluster, supplies: list[Supply], waiting: Waiting, now: Now) -> None:
    """A job of rota's that could as well run elsewhere goes on waiting, since a node for it may yet join."""
    if flawed := flaw(waiting):
        _hold(cluster, supplies, waiting, flawed)
        return
    clouds = {supply.spec.name: supply.pool for supply in supplies if supply.spec.cloud}
    constraints = waiting.key.constraints
    needs_a_cloud = (
        isinstance(waiting.source, Need)
        or constraints.cloud_options.needs_a_cloud
        or constraints.pool in clouds
    )
    are_known = clouds and not any(instance_types.undescribed(pool.record) for pool in clouds.values())
    if needs_a_cloud and are_known and not constraints.nodes:
        why = (
            f"pool {name} {imagined_nodes.why_unfit(cluster, pool, waiting.job, now.wall)}"
            for name, pool in clouds.items()
        )
        _hold(cluster, supplies, waiting, f"no cloud can serve it: {'; '.join(why)}")


def _hold(cluster: Cluster, supplies: list[Supply], waiting: Waiting, because: str) -> None:
    if isinstance(waiting.source, SchedulingClass):
        for job in list(queues.in_order(cluster.jobs, waiting.source)):
            lifecycle.hold(cluster, job, because)
    elif condor := supplies[0].spec.demand:
        cluster.to_hold[condor].append((waiting.source, because))

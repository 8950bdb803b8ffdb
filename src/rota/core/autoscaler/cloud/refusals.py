"""Why clouds boot nothing for some work, and holding the work for which they never will."""

from rota.core.autoscaler import machines, pools, retirement
from rota.core.autoscaler.cloud import bans, instance_types
from rota.core.autoscaler.pool_supply import Supply, Verdict, shape_of
from rota.core.autoscaler.waiting_work import Waiting
from rota.core.fit import capacity, node_filters
from rota.core.jobs import lifecycle
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, SchedulingClass
from rota.core.state.pools import LivePool
from rota.core.state.totals import NOTHING
from rota.model.cluster.demand import Need
from rota.model.cluster.pools import Machine, Stage
from rota.model.reasons import Unavailable
from rota.model.units import format_duration


def flaw(waiting: Waiting) -> str | None:
    return waiting.source.flaw if isinstance(waiting.source, Need) else None


def count_strikes(
    cluster: Cluster, supplies: list[Supply], waiting: list[Waiting], giving_way: dict[int, bool], now: Now
) -> None:
    """A machine is given up if the jobs that it was booted for still wait, and nothing has started on it."""
    jobs = {each.sort: each.job for each in waiting if each.wanted()}
    for supply in (supply for supply in supplies if supply.spec.cloud):
        pool = supply.pool
        pool.strikes = {sort: strikes for sort, strikes in pool.strikes.items() if sort in jobs}
        # HTCondor matches jobs only now and then.
        patience_s = max(supply.spec.idle_timeout_s if supply.spec.demand else 0, retirement.PROVEN_AFTER_S)
        for key, watch in pool.watches.items():
            if not watch.booted_for or (machine := pool.machines[key]).stage is not Stage.UP:
                continue
            job = jobs.get(watch.booted_for)
            if _was_used(cluster, pool, machine):
                pool.strikes.pop(watch.booted_for, None)
            elif job and (machine.name in job.refused_by or now.wall - machine.since > patience_s):
                node, why = (
                    machines.node_of(cluster, machine),
                    f"stayed idle for {format_duration(patience_s)}",
                )
                obstacle = node and node_filters.obstacle(node, job, now.wall)
                bans.strike(
                    pool,
                    machine,
                    f"{machine.name} {obstacle.why if isinstance(obstacle, Unavailable) else why}",
                    now,
                )
                giving_way[key] = False
            elif job:
                continue
            watch.booted_for = None


def is_struck_out(supply: Supply, waiting: Waiting) -> bool:
    strikes = supply.pool.strikes and supply.pool.strikes.get(waiting.sort)
    return bool(strikes and strikes.times >= bans.MOST_STRIKES)


def explain(
    cluster: Cluster,
    supplies: list[Supply],
    models: list[tuple[Supply, LiveNode]],
    waiting: Waiting,
    helped: set[Supply],
    now: Now,
) -> None:
    """For work that can get no further machine. The `helped` pools have some on the way for it."""
    lasting, verdicts = [], dict[Supply, Verdict]()
    for supply, model in models:
        if supply.spec.cloud and supply not in verdicts:
            verdicts[supply] = word, said = _verdict(supply, model, waiting)
            shape = shape_of(model)
            if word == "given_up" or (word == "banned" and shape and not shape.stock):
                lasting.append(f"pool {supply.spec.name} {said}")
            if supply not in helped and word != "resting":
                supply.pool.verdicts.setdefault(waiting.sort, (word, said))
    if helped or waiting.job.slots:
        return
    if not models:
        _hold_if_hopeless(cluster, supplies, waiting, now)
    elif len(lasting) == len({supply for supply, _ in models}):
        _hold(cluster, supplies, waiting, "; ".join(lasting))


def unfit(cluster: Cluster, pool: LivePool, job: LiveJob, wall: float) -> str | None:
    """Why a cloud could never boot a machine for the job, to follow its name."""
    record, policy = job.record, job.record.policy
    if isinstance(found := instance_types.for_job(pool.record, policy.constraints), str):
        return found
    nodes = [LiveNode(pools.imagine(cluster, pool, wall, shape, record.owner)) for shape in found]
    if not (nodes := [n for n in nodes if node_filters.belongs(n.record, record.id, record.owner, policy)]):
        return pools.NOT_FOR_IT
    if not any(capacity.fits(node, NOTHING, policy) for node in nodes):
        largest = max(nodes, key=lambda node: (node.record.cpus, node.record.memory_bytes))
        shortfall = next(capacity.shortfalls(largest, NOTHING, policy))
        return f"has no instance type that is large enough: the job {shortfall}"
    why = node_filters.unfit(nodes[0].record, policy) or node_filters.ends_too_soon(
        nodes[0].record, job, wall
    )
    return why and f"starts machines of which each {why}"


def _was_used(cluster: Cluster, pool: LivePool, machine: Machine) -> bool:
    if node := machines.node_of(cluster, machine):
        return node.has_worked or bool(node.slots)
    load = pool.watches[machine.id].load
    return bool(load and (load.used or load.tasks))


def _verdict(supply: Supply, model: LiveNode, waiting: Waiting) -> Verdict:
    if is_struck_out(supply, waiting):
        strikes = supply.pool.strikes[waiting.sort]
        return (
            "given_up",
            f"booted machines for it {strikes.times} times, and it started on none: {strikes.why}",
        )
    shape = shape_of(model)
    found = supply.obstacle(shape, waiting.sort[0], waiting.request.time_s or 0)
    return found or ("full", supply.describe_cap(supply.room.lacks(shape) or "max_machines"))


def _hold_if_hopeless(cluster: Cluster, supplies: list[Supply], waiting: Waiting, now: Now) -> None:
    """A job of rota's that could as well run elsewhere goes on waiting, since a node for it may yet join."""
    clouds, constraints = [supply.pool for supply in supplies if supply.spec.cloud], waiting.sort[2]
    names_one = any(pool.record.spec.name == constraints.pool for pool in clouds)
    if flawed := flaw(waiting):
        _hold(cluster, supplies, waiting, flawed)
    elif isinstance(waiting.source, Need) or constraints.cloud_options.needs_a_cloud or names_one:
        is_known = clouds and not any(instance_types.undescribed(pool.record) for pool in clouds)
        if is_known and not constraints.nodes:
            why = (
                f"pool {pool.record.spec.name} {unfit(cluster, pool, waiting.job, now.wall)}"
                for pool in clouds
            )
            _hold(cluster, supplies, waiting, f"no cloud can serve it: {'; '.join(why)}")


def _hold(cluster: Cluster, supplies: list[Supply], waiting: Waiting, because: str) -> None:
    if isinstance(waiting.source, SchedulingClass):
        for job in list(scheduling_classes.in_order(cluster, waiting.source)):
            lifecycle.hold(cluster, job, because)
    elif waiting.source and (condor := supplies[0].spec.demand):
        cluster.to_hold[condor].append((waiting.source, because))

"""What each pool that a waiting job could use is doing for it."""

from rota.core.autoscaler import imagined_nodes, pools
from rota.core.fit import capacity, limit_checks
from rota.core.fit.holdings import Holdings
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.core.state.pools import LivePool, Verdict
from rota.model.reasons import Scaling


def of(cluster: Cluster, job: LiveJob) -> list[Scaling]:
    """Those that are starting machines come first, and those that never could last."""
    group = job.groups.next
    named = group.constraints.pool
    if named and (named not in cluster.pools or cluster.pools[named].record.removed):
        return [Scaling(named, "removed", "has been removed; `rota alter --any-node` frees the job")]
    found = []
    for pool in pools.scaled(cluster) if job.can_start else ():
        if verdict := _verdict(cluster, pool, job):
            found.append(Scaling(pool.record.spec.name, *verdict))
    found.sort(key=lambda reason: (reason.state == "unfit", reason.state != "starting"))
    for name, pool in cluster.pools.items():
        spec = pool.record.spec
        if spec.is_standing and named in (None, name) and spec.queue == group.queue:
            if pool.trouble:
                found.append(Scaling(name, *pools.state(pool, cluster.wall)))
        elif name == named and not found and job.can_start:
            found.append(Scaling(name, "unfit", "is for another queue, other labels or another user"))
    return found


def _verdict(cluster: Cluster, pool: LivePool, job: LiveJob) -> Verdict | None:
    """None if the pool is not meant for the job."""
    unfit = imagined_nodes.why_unfit(cluster, pool, job, cluster.wall)
    names_another = job.groups.next.constraints.pool not in (None, pool.record.spec.name)
    if unfit and (unfit == pools.NOT_FOR_IT or names_another):
        return None
    if unfit and not pool.trouble:
        return Verdict("unfit", unfit)
    if _is_preemptible_beyond_limits(cluster, job):
        return Verdict("full", "starts machines for a preemptible job only within its owner's limits")
    return pool.verdicts.get(job.work_key) or pools.state(pool, cluster.wall)


def _is_preemptible_beyond_limits(cluster: Cluster, job: LiveJob) -> bool:
    least = capacity.least_allocation(job.groups.next.request)
    return least.preemptible and not limit_checks.headroom(Holdings(cluster), job, least)

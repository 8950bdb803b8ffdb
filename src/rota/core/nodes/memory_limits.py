"""Holding tasks that have booked no memory to the limits on it.

A slot is *overgrown* once it has grown while a limit on its job was passed. It runs on for as long as that harms
nobody. It is stopped when a job of someone who is not under that limit could start there but for the excess. Its task
then waits again if it may be rerun and would fit the limit alone, and otherwise ends as out of memory.
"""

from collections.abc import Iterator

from rota.core.fit import capacity, feasibility, limit_checks
from rota.core.fit.holdings import Holdings
from rota.core.jobs import recalls, retries
from rota.core.nodes import unbooked_memory
from rota.core.state.cluster import Cluster
from rota.core.state.holders import Scope
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.jobs.tasks import Phase
from rota.model.reasons import OverLimit


def enforce(cluster: Cluster) -> None:
    """After a pass, while any slot is overgrown. The largest goes first, and the next only when that has gone."""
    for slot in sorted(cluster.overgrown.values(), key=lambda slot: -slot.counted.memory_bytes):
        passed = limit_checks.beyond_memory(cluster, slot.job)
        if not passed:
            del cluster.overgrown[slot.record.id]
        elif slot.node.connected and not _is_any_stopping(slot.node):
            for scope, limit in passed:
                if any(_kept_out(cluster, slot, scope, limit)):
                    _stop(cluster, slot, limit)
                    break


def _is_any_stopping(node: LiveNode) -> bool:
    return any(slot.stopped_by for slot in node.slots.values())


def _kept_out(cluster: Cluster, slot: LiveSlot, scope: Scope, limit: OverLimit) -> Iterator[LiveJob]:
    node = slot.node
    grown_bytes = sum(
        other.counted.memory_bytes
        for key, other in node.slots.items()
        if key in cluster.overgrown and scope in limit_checks.scopes_of(cluster, other.job)
    )
    within_limit = node.taken.copy()
    within_limit.memory_bytes -= min(int(limit.held) - limit.limit, grown_bytes)
    group = cluster.group_of(slot.record.queue)
    for job in group.oldest(cluster.jobs):
        request = job.groups.next.request
        if job.user is slot.job.user or scope in limit_checks.scopes_of(cluster, job):
            continue
        if request.preemptible or job.record.id in group.claimants or feasibility.fits(node, node.taken, job):
            continue
        is_allowed = limit_checks.allows(Holdings(cluster), job, capacity.least_allocation(request))
        if is_allowed and feasibility.can_start(node, within_limit, job, cluster.wall):
            yield job


def _stop(cluster: Cluster, slot: LiveSlot, limit: OverLimit) -> None:
    """Quick tasks need no stop, since their slot gets no more of them."""
    job = slot.job
    leader = slot.leader or slot
    task = leader.record.running
    if task is None or job.tasks[task].phase is not Phase.SENT:
        return
    for part in leader.parts:
        part.stopped_by = limit
    policy = job.record.policy
    fits_alone = sum(part.counted.memory_bytes for part in leader.parts) <= limit.limit
    if fits_alone and policy.rerun and not policy.interactive:
        unbooked_memory.expect_again(cluster, slot)
        retries.requeue(cluster, job, [range(task, task + 1)])
    else:
        recalls.repeat(cluster, leader)
    if not leader.record.closing:
        cluster.release_slot(leader)

"""Whose turn it is under a limit.

Later jobs must leave the first that waits in a scope what it needs of the limit, or a wide one would never gather
enough. That goes for a job that is over the limit, and for one that fits it and is first for nodes: were it to lose
the one while it gathers the other, it would have both only by luck.

A limit on a user or a project may span queues that share no node. Among those the older job is first.
"""

from collections.abc import Iterable, Iterator

from rota.core.fit import capacity, feasibility, limit_checks, peers
from rota.core.fit.holdings import Holdings
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.cluster import Cluster
from rota.core.state.holders import Scope
from rota.core.state.live import LiveJob
from rota.core.state.queued.queue_groups import AtLimit
from rota.model.cluster.nodes import Allocation


def find_firsts(plan: Plan, order: Ordering, waiting: Iterable[LiveJob]) -> dict[Scope, AtLimit]:
    """Among those that have no slot."""
    cluster = plan.cluster
    earlier = (
        job
        for job in plan.group.were_first
        if job.scheduling_class and job.groups.next.queue in plan.group.queues
    )
    limited = {job for job in (*waiting, *earlier) if not job.slots and limit_checks.scopes_of(cluster, job)}
    found: dict[Scope, AtLimit] = {}
    for job in order.line(limited) if limited else ():
        scopes = limit_checks.scopes_of(cluster, job)
        own_firsts = (found[scope] for scope in scopes if scope in found and scope.holder is job.user)
        if any(first.competes_with(job) and not first.fits for first in own_firsts):
            continue
        for scope, first in _waits_in(plan, job):
            found.setdefault(scope, first)
    return found


def _waits_in(plan: Plan, job: LiveJob) -> Iterator[tuple[Scope, AtLimit]]:
    needs = _whole_nodes(plan, job) if job.groups.next.constraints.exclusive else _least(job)
    if not needs:
        return
    over = limit_checks.over_limits(plan.held, job, needs)
    if not (over or job in plan.group.were_first) or is_never_allowed(plan.cluster, job):
        return
    own = [(scope, limit) for scope, limit in over if scope.holder is job.user]
    if not own and not _has_nodes(plan, job):  # others wait only for a job that nothing else keeps back
        return
    for scope, _ in own or over:
        yield scope, AtLimit(job, needs, all(limit.what == "gpus" for other, limit in over if other == scope))
    for scope in () if over else limit_checks.scopes_of(plan.cluster, job):
        yield scope, AtLimit(job, needs, only_on_gpus=False, fits=True)


def _whole_nodes(plan: Plan, job: LiveJob) -> Allocation | None:
    """Of the sizes that an exclusive job could have, the one that passes the fewest limits just now."""
    suited = (node.record for node in plan.nodes if feasibility.suits(node, job, plan.now.wall))
    sizes = dict.fromkeys(capacity.whole_nodes(node, job.groups.next.request) for node in suited)
    policy = job.record.policy
    allowed = (size for size in sizes if not limit_checks.never_allowed(plan.cluster, job.user, policy, size))
    return min(
        allowed,
        key=lambda size: (len(limit_checks.over_limits(plan.held, job, size)), size.cpus),
        default=None,
    )


def _has_nodes(plan: Plan, job: LiveJob) -> bool:
    suited = (node for node in plan.nodes if feasibility.suits(node, job, plan.now.wall))
    count = job.groups.next.request.node_count
    return any(suited) if count == 1 else peers.most_together(suited) >= count


def is_never_allowed(cluster: Cluster, job: LiveJob) -> bool:
    """The limits have been lowered since it was admitted."""
    return limit_checks.never_allowed(cluster, job.user, job.record.policy, _least(job)) is not None


def rivals(held: Holdings, job: LiveJob) -> Iterator[tuple[Scope, AtLimit]]:
    """The firsts whose share of a limit the job would take. In its own queues, its turn may yet be before theirs."""
    cluster = held.cluster
    own_group = cluster.group_of(job.record.policy.queue)
    for scope in limit_checks.scopes_of(cluster, job):
        if scope.holder is cluster.everyone and job.record.policy.interactive:
            continue  # it may have the room that is kept for shells
        for group in [own_group] if scope.queue else cluster.queue_groups:
            first = group.at_limit.get(scope)
            if not (first and first.competes_with(job) and first.job.can_start and not first.job.slots):
                continue
            is_in_line = group is own_group or first.job.record.id < job.record.id
            if is_in_line and (not first.fits or _crowds_out(held, job, scope, first)):
                yield scope, first


def _crowds_out(held: Holdings, job: LiveJob, scope: Scope, first: AtLimit) -> bool:
    return not limit_checks.allows_together(held, scope, {first.job: first.needs, job: _least(job)})


def holds_back(plan: Plan, order: Ordering, job: LiveJob) -> bool:
    if job.groups.next.request.preemptible or not limit_checks.scopes_of(plan.cluster, job):
        return False
    if not plan.is_allowed(job, _least(job)):
        return True
    return any(
        first.job.record.policy.queue not in plan.group.queues or order.goes_before(first.job, job)
        for _, first in rivals(plan.held, job)
    )


def across_groups(cluster: Cluster) -> set[tuple[Scope, AtLimit]]:
    """The firsts that may hold back the jobs of other groups."""
    firsts = (each for group in cluster.queue_groups for each in group.at_limit.items())
    return {(scope, first) for scope, first in firsts if not scope.queue}


def _least(job: LiveJob) -> Allocation:
    return capacity.least_allocation(job.groups.next.request)

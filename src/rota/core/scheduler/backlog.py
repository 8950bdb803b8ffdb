"""Which of the waiting jobs a pass need not try."""

from collections.abc import Collection

from rota.core.fit import capacity, user_limits
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queues import AtLimit
from rota.core.state.users import LiveUser

_FEW = 64


def worth_trying(plan: Plan, waiting: list[LiveJob], nodes: Collection[LiveNode]) -> list[LiveJob]:
    """A job that is too large for all these nodes could only reserve, and that is for the first of its kind."""
    if len(waiting) <= _FEW:
        return waiting
    most_cpus = max(map(plan.free_cpus, nodes))
    most_bytes = max(capacity.free_bytes(node, plan.taken(node)) for node in nodes)
    kept = []
    firsts: dict[object, LiveJob] = {}
    for job in waiting:
        group = job.groups.next
        may_fit = group.request.cpus <= most_cpus and (group.request.memory_bytes or 0) <= most_bytes
        if may_fit or job.apart or job.reservation:
            kept.append(job)
            continue
        kind = job.user, group.constraints, plan.size.scarcest(group)
        first = firsts.setdefault(kind, job)
        assert job.entry and first.entry
        if job.entry < first.entry:
            firsts[kind] = job
    return [*kept, *firsts.values()]


def first_at_limit(plan: Plan, order: Ordering, waiting: list[LiveJob]) -> dict[LiveUser, AtLimit]:
    """Each user's first job that has no slot because of a limit.

    Their later jobs must leave it what becomes free under that limit, or a wide one would never gather enough.
    """
    queue = plan.queue.record
    users = {job.user for job in waiting}
    limited = {user for user in users if user.is_limited(queue)}
    found: dict[LiveUser, AtLimit] = {}
    if not limited:
        return found
    for job in sorted((job for job in waiting if job.user in limited and not job.slots), key=order.among_own):
        user = job.user
        if user in found:
            continue
        least = capacity.least_allocation(job.groups.next.request)
        over = list(user_limits.over_limits(user, queue, plan.held(user), job.record.id, least))
        if over and not user_limits.never_allowed(user, queue, least):
            found[user] = AtLimit(job, only_on_gpus=all(limit.what == "gpus" for limit in over))
    return found


def is_held_by_limit(plan: Plan, order: Ordering, job: LiveJob) -> bool:
    if not job.user.is_limited(plan.queue.record):
        return False
    if not plan.is_allowed(job, capacity.least_allocation(job.groups.next.request)):
        return True
    first = plan.queue.at_limit.get(job.user)
    return (
        first is not None and first.competes_with(job) and order.among_own(first.job) < order.among_own(job)
    )

"""Which of the waiting jobs a pass need not try."""

from collections.abc import Collection

from rota.core.fit import user_limits
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.totals import NOTHING
from rota.core.state.users import LiveUser

_FEW = 64


def worth_trying(plan: Plan, waiting: list[LiveJob], nodes: Collection[LiveNode]) -> list[LiveJob]:
    """A job that is too large for any room could only reserve, and that is for the first of its sort."""
    if len(waiting) <= _FEW:
        return waiting
    cpus = max(map(plan.free_cpus, nodes))
    memory_bytes = max(node.record.memory_bytes - plan.taken(node).memory_bytes for node in nodes)
    kept, firsts = [], dict[object, LiveJob]()
    for job in waiting:
        policy = job.record.policy
        request = policy.request
        if (
            job.apart
            or job.reservation
            or (request.cpus <= cpus and (request.memory_bytes or 0) <= memory_bytes)
        ):
            kept.append(job)
        else:
            sort = job.user, policy.constraints, plan.size.scarcest(policy)
            if (job.ticket or ()) < (firsts.setdefault(sort, job).ticket or ()):
                firsts[sort] = job
    return [*kept, *firsts.values()]


def first_at_limit(
    plan: Plan, order: Ordering, waiting: list[LiveJob]
) -> dict[LiveUser, tuple[LiveJob, bool]]:
    """Each user's first job that has no slot for want of room under a limit, and whether only that on GPUs.

    Their later jobs must leave that room to it, or a wide one would never gather enough.
    """
    queue, found = plan.queue.record, dict[LiveUser, tuple[LiveJob, bool]]()
    limited = {user for user in {job.user for job in waiting} if user_limits.is_limited(user, queue)}
    for job in sorted((job for job in waiting if job.user in limited and not job.slots), key=order.own):
        user, key, least = job.user, job.record.id, user_limits.least_allocation(job.record.policy.request)
        if user not in found and (
            over := list(user_limits.over_limits(user, queue, plan.held(user), key, least))
        ):
            is_hopeless = any(user_limits.over_limits(user, queue, NOTHING, key, least, elsewhere=False))
            if not is_hopeless:
                found[user] = job, all(limit.what == "gpus" for limit in over)
    return found


def is_held_by_limit(plan: Plan, order: Ordering, job: LiveJob) -> bool:
    if not user_limits.is_limited(job.user, plan.queue.record):
        return False
    if not plan.is_allowed(job, user_limits.least_allocation(job.record.policy.request), plan.held(job.user)):
        return True
    first, gpus_only = plan.queue.at_limit.get(job.user, (job, False))
    return order.own(first) < order.own(job) and (job.record.policy.request.wants_gpus or not gpus_only)

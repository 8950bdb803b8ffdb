"""How much may be held at once. Preemptible slots do not count.

A job is under up to four sets of limits, each with its scope: its owner in its queue, its owner in all queues, its
project, and everyone in its queue. A task that books no memory counts for what it is seen or expected to use.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.fit.holdings import Holdings
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveProject, LiveUser, Scope
from rota.core.state.live import LiveJob
from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.nodes import WHOLE, Allocation
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import NO_LIMITS, Limits
from rota.model.jobs.job import JobPolicy
from rota.model.reasons import Limited, OverLimit


class _Held(NamedTuple):
    whole: Tally
    exempt: Tally  # the part of it that does not count

    def has(self, job: int) -> bool:
        return self.whole.jobs.get(job, 0) > self.exempt.jobs.get(job, 0)

    def count_jobs(self) -> int:
        return len(self.whole.jobs) - sum(not self.has(job) for job in self.exempt.jobs)


class _Use(NamedTuple):
    """What one more slot means for one limit."""

    scope: Scope
    what: Limited
    limit: int
    held: int
    needed: int
    parts: int = 1  # `held` and `needed` count in so many parts of what the limit counts

    @property
    def is_over(self) -> bool:
        return self.held + self.needed > self.limit * self.parts

    @property
    def reason(self) -> OverLimit:
        holder, queue = self.scope
        return OverLimit(
            self.what,
            self.limit,
            self.held / self.parts,
            self.needed / self.parts,
            user=holder.record.name if isinstance(holder, LiveUser) else None,
            queue=queue,
            project=holder.record.name if isinstance(holder, LiveProject) else None,
        )


def limits_in(user: LiveUser, queue: Queue) -> Limits:
    own = user.record.in_queues.get(queue.name)
    return own.over(queue.limits) if own else queue.limits


def scopes(cluster: Cluster, user: LiveUser, policy: JobPolicy) -> dict[Scope, Limits]:
    """Those with any limit on such a job, the narrowest first."""
    queue = cluster.queues[policy.queue].record
    found = {}
    if (in_queue := limits_in(user, queue)) != NO_LIMITS:
        found[Scope(user, queue.name)] = in_queue
    if user.record.limits != NO_LIMITS:
        found[Scope(user)] = user.record.limits
    project = policy.project and cluster.projects.get(policy.project)
    if project and project.record.limits != NO_LIMITS:
        found[Scope(project)] = project.record.limits
    if queue.total != NO_LIMITS:
        total = _with_room_for_shells(cluster, queue) if policy.interactive else queue.total
        found[Scope(cluster.everyone, queue.name)] = total
    return found


def _with_room_for_shells(cluster: Cluster, queue: Queue) -> Limits:
    """Or other jobs could use up the queue's total, and so keep shells from their room."""
    nodes = [node.record for node in cluster.nodes.values() if queue.name in node.record.queues]
    cpus = sum(node.shell_cpus for node in nodes)
    more = {"max_cpus": cpus, "max_jobs": cpus, "max_memory_bytes": sum(node.shell_bytes for node in nodes)}
    limits = {name: getattr(queue.total, name) for name in more}
    return replace(
        queue.total, **{name: most + more[name] for name, most in limits.items() if most is not None}
    )


def scopes_of(cluster: Cluster, job: LiveJob) -> dict[Scope, Limits]:
    return scopes(cluster, job.user, job.record.policy)


def allows(held: Holdings, job: LiveJob, more: Allocation) -> bool:
    limits = scopes_of(held.cluster, job)
    return not limits or not any(use.is_over for use in _uses(held, job, limits, more))


def allows_together(held: Holdings, scope: Scope, slots: dict[LiveJob, Allocation]) -> bool:
    """One more slot for each of these jobs, by the limits of one scope."""
    needed = Counter[Limited]()
    for job, more in slots.items():
        limits = {each: own for each, own in scopes_of(held.cluster, job).items() if each == scope}
        for use in _uses(held, job, limits, more):
            needed[use.what] += use.needed
            if use._replace(needed=needed[use.what]).is_over:
                return False
    return True


def over_limits(held: Holdings, job: LiveJob, more: Allocation) -> list[tuple[Scope, OverLimit]]:
    """The limits that one more slot would pass."""
    uses = _uses(held, job, scopes_of(held.cluster, job), more)
    return [(use.scope, use.reason) for use in uses if use.is_over]


def never_allowed(cluster: Cluster, user: LiveUser, policy: JobPolicy, more: Allocation) -> OverLimit | None:
    """A limit that such a slot would pass even if it were the only one."""
    for scope, limits in () if more.preemptible else scopes(cluster, user, policy).items():
        for use in _of_scope(scope, limits, [], 0, more):
            if use.is_over:
                return use.reason
    return None


def beyond_memory(cluster: Cluster, job: LiveJob) -> list[tuple[Scope, OverLimit]]:
    """The limits on the job that tasks have grown beyond."""
    if not (limits := scopes_of(cluster, job)):
        return []
    uses = _uses(
        Holdings(cluster), job, limits, Allocation(0, preemptible=job.groups.next.request.preemptible)
    )
    return [(use.scope, use.reason) for use in uses if use.what == "memory_bytes" and use.held > use.limit]


def memory_left_bytes(held: Holdings, job: LiveJob) -> list[int]:
    """For each of a task's nodes, under each limit on what the job books."""
    request = job.groups.next.request
    if request.preemptible or not request.memory_bytes:
        return []
    uses = _uses(held, job, scopes_of(held.cluster, job), Allocation(0, request.memory_bytes))
    return [(use.limit - use.held) // request.node_count for use in uses if use.what == "memory_bytes"]


def headroom(held: Holdings, job: LiveJob, each: Allocation) -> float:
    """How many more such slots the limits allow, if preemptible ones counted for a job that is preemptible."""
    limits = scopes_of(held.cluster, job)
    most = math.inf
    for use in _uses(held, job, limits, replace(each, preemptible=False), of_all=each.preemptible):
        fitting = max(use.limit * use.parts - use.held, 0) // use.needed
        if use.what != "jobs" or not fitting:  # a job counts once, however many slots it has
            most = min(most, fitting)
    return most


def _uses(
    held: Holdings, job: LiveJob, limits: dict[Scope, Limits], more: Allocation, *, of_all: bool = False
) -> Iterator[_Use]:
    if more.preemptible:
        return
    books_memory = job.groups.next.request.memory_bytes
    for scope, own in limits.items():
        holder = held.of(scope.holder)
        tallies = [holder.held_in(scope.queue)] if scope.queue else list(holder.held.values())
        counted = [_Held(tally, NOTHING if of_all else tally.preemptible or NOTHING) for tally in tallies]
        asked = more
        if own.max_memory_bytes and not books_memory:  # a guess must not keep the job from running at all
            guess_bytes = max(more.memory_bytes, job.expected_bytes, 1)
            asked = replace(more, memory_bytes=min(guess_bytes, own.max_memory_bytes))
        yield from _of_scope(scope, own, counted, job.record.id, asked)


def _of_scope(scope: Scope, limits: Limits, held: list[_Held], job: int, more: Allocation) -> Iterator[_Use]:
    if limits.max_cpus is not None and more.cpus:
        cpus = sum(whole.cpus - exempt.cpus for whole, exempt in held)
        yield _Use(scope, "cpus", limits.max_cpus, cpus, more.cpus)
    if limits.max_memory_bytes is not None and (more_bytes := max(more.memory_bytes, more.node_bytes)):
        memory_bytes = sum(whole.limited_bytes - exempt.limited_bytes for whole, exempt in held)
        yield _Use(scope, "memory_bytes", limits.max_memory_bytes, memory_bytes, more_bytes)
    if limits.max_gpus is not None and (more_parts := more.gpu_parts + more.unused_gpu_parts):
        gpu_parts = sum(whole.limited_gpu_parts - exempt.limited_gpu_parts for whole, exempt in held)
        yield _Use(scope, "gpus", limits.max_gpus, gpu_parts, more_parts, WHOLE)
    if limits.max_jobs is not None and not any(each.has(job) for each in held):
        yield _Use(scope, "jobs", limits.max_jobs, sum(each.count_jobs() for each in held), 1)

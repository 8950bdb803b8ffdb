"""The jobs that want a slot, indexed so that a pass costs what it places and not what is queued."""

import heapq
from collections.abc import Iterator

from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, SchedulingClass
from rota.core.state.queues import LiveQueue


def line_up(cluster: Cluster, job: LiveJob, now: Now) -> None:
    if not job.can_start:
        return
    if not job.busy and job.record.ready_at is None:
        cluster.change_job(job, ready_at=now.wall)
    if not job.scheduling_class:
        job.served = (
            job.served or cluster.served - 0.5
        )  # so that a stream of new jobs cannot keep an old one out
        if enter(cluster, job).tickets[0] is job.ticket and not job.slots:
            cluster.reconsider()
        cluster.replan = True
    elif job.tasks.pins:  # its next call may be for a node that has room
        cluster.replan = True


def enter(cluster: Cluster, job: LiveJob) -> SchedulingClass:
    record, policy = job.record, job.record.policy
    constraints = policy.constraints
    apart = (
        job.apart
        or constraints.ssh_hosts
        or constraints.per_host
        or constraints.cpus_on
        or constraints.forked
        or policy.alone
    )
    key = record.owner, policy.request, policy.constraints, record.id if apart else 0
    scheduling_classes = cluster.queues[policy.queue].scheduling_classes
    job.scheduling_class = scheduling_class = scheduling_classes.get(key) or scheduling_classes.setdefault(
        key, SchedulingClass(key)
    )
    job.ticket = not policy.urgent, -policy.priority, record.id
    heapq.heappush(scheduling_class.tickets, job.ticket)
    return scheduling_class


def leave(job: LiveJob) -> None:
    job.scheduling_class = job.ticket = job.reservation = None


def head(cluster: Cluster, scheduling_class: SchedulingClass) -> LiveJob | None:
    """The lane's first job that still wants a slot."""
    while scheduling_class.tickets:
        ticket = scheduling_class.tickets[0]
        job = cluster.jobs.get(ticket[-1])
        if job and job.ticket is ticket:
            if job.can_start:
                return job
            leave(job)
        heapq.heappop(scheduling_class.tickets)
    return None


def heads(cluster: Cluster, queue: LiveQueue) -> list[LiveJob]:
    """Of every lane. Those that have emptied go."""
    found = []
    for scheduling_class in list(queue.scheduling_classes.values()):
        if job := head(cluster, scheduling_class):
            found.append(job)
        else:
            del queue.scheduling_classes[scheduling_class.key]
    return found


def in_order(cluster: Cluster, scheduling_class: SchedulingClass) -> Iterator[LiveJob]:
    """For reading the first few of many."""
    tickets = scheduling_class.tickets.copy()
    while tickets:
        ticket = heapq.heappop(tickets)
        if (job := cluster.jobs.get(ticket[-1])) and job.ticket is ticket and job.can_start:
            yield job

"""The jobs that want a slot, indexed so that a pass costs what it places and not what is queued."""

import heapq
from collections.abc import Iterator

from rota.core.state.cluster import Cluster, Lane, LiveJob, LiveQueue, Now


def line_up(cluster: Cluster, job: LiveJob, now: Now) -> None:
    if not job.can_start:
        return
    if not job.busy and job.record.ready_at is None:
        cluster.change_job(job, ready_at=now.wall)
    if not job.lane:
        job.served = (
            job.served or cluster.served - 0.5
        )  # so that a stream of new jobs cannot keep an old one out
        if enter(cluster, job).tickets[0] is job.ticket and not job.slots:
            cluster.reconsider()
        cluster.replan = True
    elif job.tasks.pins:  # its next call may be for a node that has room
        cluster.replan = True


def enter(cluster: Cluster, job: LiveJob) -> Lane:
    record, terms = job.record, job.record.terms
    where = terms.where
    apart = job.apart or where.farm or where.per_host or where.cpus_on or where.forked or terms.alone
    key = record.owner, terms.request, terms.where, record.id if apart else 0
    lanes = cluster.queues[terms.queue].lanes
    job.lane = lane = lanes.get(key) or lanes.setdefault(key, Lane(key))
    job.ticket = not terms.urgent, -terms.priority, record.id
    heapq.heappush(lane.tickets, job.ticket)
    return lane


def leave(job: LiveJob) -> None:
    job.lane = job.ticket = job.reservation = None


def head(cluster: Cluster, lane: Lane) -> LiveJob | None:
    """The lane's first job that still wants a slot."""
    while lane.tickets:
        ticket = lane.tickets[0]
        job = cluster.jobs.get(ticket[-1])
        if job and job.ticket is ticket:
            if job.can_start:
                return job
            leave(job)
        heapq.heappop(lane.tickets)
    return None


def heads(cluster: Cluster, queue: LiveQueue) -> list[LiveJob]:
    """Of every lane. Those that have emptied go."""
    found = []
    for lane in list(queue.lanes.values()):
        if job := head(cluster, lane):
            found.append(job)
        else:
            del queue.lanes[lane.key]
    return found


def in_order(cluster: Cluster, lane: Lane) -> Iterator[LiveJob]:
    """For reading the first few of many."""
    tickets = lane.tickets.copy()
    while tickets:
        ticket = heapq.heappop(tickets)
        if (job := cluster.jobs.get(ticket[-1])) and job.ticket is ticket and job.can_start:
            yield job

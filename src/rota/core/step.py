"""The pass that follows each round of inputs: deadlines, then slots, then what there is to commit."""

from itertools import islice, takewhile

from rota.core.jobs import credential_expiry, lifecycle, node_setup, retries
from rota.core.nodes import membership, quarantine
from rota.core.scheduler import batching, exclusive_queues, placement
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.events import Event, JobChanged, SlotChanged, UserChanged


def step(cluster: Cluster, now: Now) -> list[Event]:
    cluster.wall = now.wall
    _expire(cluster, now)
    changed: dict[int, LiveJob] = {}
    while cluster.touched_jobs or cluster.replan:  # a job that finishes may free others
        if cluster.alone or cluster.kept_for:
            exclusive_queues.keep_nodes(cluster)
        for job in list(cluster.touched_jobs.values()):
            batching.feed_idle(cluster, job, now)
            scheduling_classes.line_up(cluster, job, now)
        if cluster.replan:
            node_setup.keep_setup_slots(cluster, now)
            placement.place(cluster, now)
        for job in list(cluster.touched_jobs.values()):
            batching.feed_ahead(cluster, job, now)
        touched, cluster.touched_jobs = cluster.touched_jobs, {}
        for job in touched.values():
            lifecycle.settle(cluster, job, now)
            if job.record.policy.constraints.ssh_hosts and job.record.state.finished:
                _return_hosts(cluster, job, now)
        cluster.touched_jobs = {key: job for key, job in cluster.touched_jobs.items() if key in cluster.jobs}
        changed |= touched

    # Records come first, so that whatever is stored next can refer to them.
    events: list[Event] = [JobChanged(job.record) for job in changed.values()]
    events += (job.tasks.take_changes(key) for key, job in changed.items())
    events += (SlotChanged(slot.record) for slot in cluster.touched_slots.values())
    events += (UserChanged(user.record) for user in cluster.touched_users.values())
    events += cluster.events
    cluster.events, cluster.touched_slots, cluster.touched_users = [], {}, {}
    return events


def next_deadline(cluster: Cluster) -> float | None:
    """When a step is due even without input, on the monotonic clock."""
    deadlines = [*islice(cluster.warm_until.values(), 1), *cluster.silent_until.values()]
    if cluster.backoffs:
        deadlines.append(cluster.backoffs[0][0])
    if cluster.quarantined:
        deadlines += (node.quarantine.until for node in cluster.quarantined.values() if node.quarantine)
    if cluster.replan_at:
        deadlines.append(cluster.replan_at)
    return min(deadlines) if deadlines else None


def _return_hosts(cluster: Cluster, job: LiveJob, now: Now) -> None:
    for node in list(cluster.nodes.values()):
        if node.record.grant.job == job.record.id:
            membership.remove(cluster, node, now)


def _expire(cluster: Cluster, now: Now) -> None:
    def due(entry: tuple[object, float]) -> bool:
        return entry[1] <= now.monotonic

    cluster.replan |= cluster.replan_at is not None and cluster.replan_at <= now.monotonic
    # Every round comes through here, and most have nothing of the kind.
    if cluster.expiries:
        credential_expiry.hold_expired(cluster, now)
    if cluster.backoffs:
        retries.end_backoffs(cluster, now)
    if cluster.quarantined:
        quarantine.end_quarantines(cluster, now)
    if cluster.warm_until:
        for slot, _ in list(takewhile(due, cluster.warm_until.items())):
            batching.release(cluster, cluster.slots[slot])
    if cluster.silent_until:
        for name, _ in list(filter(due, cluster.silent_until.items())):
            membership.lose(cluster, cluster.nodes[name], now)

"""The step that follows each round of inputs: deadlines, then slots, then what there is to commit.

Jobs that have been touched first feed the slots that they hold, and line up for more. Placement runs only if the
state says that a pass is due. Then each of those jobs is settled. One that finishes may free others, so this
repeats until nothing is left to do.
"""

from itertools import islice, takewhile

from rota.core.jobs import (
    cancellation,
    credential_expiry,
    dependencies,
    late_starts,
    lifecycle,
    retries,
    setup_slots,
)
from rota.core.nodes import maintenance, membership, memory_limits, quarantine
from rota.core.scheduler import batching, exclusive_queues, placement
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.events import Event, JobChanged, ProjectChanged, SlotChanged, UserChanged


def step(cluster: Cluster, now: Now) -> list[Event]:
    cluster.advance(now)
    _expire(cluster, now)
    changed: dict[int, LiveJob] = {}
    while cluster.touched_jobs or cluster.to_skip or cluster.ended_tasks or cluster.is_pass_due:
        while cluster.to_skip or cluster.ended_tasks:
            cancellation.skip_doomed(cluster)
            dependencies.pass_on_endings(cluster)
        _schedule(cluster, now)
        changed |= _settle(cluster, now)

    # Records come first, so that whatever is stored next can refer to them.
    events: list[Event] = [JobChanged(job.record) for job in changed.values()]
    events += [job.tasks.take_changes(key) for key, job in changed.items()]
    events += [SlotChanged(slot.record) for slot in cluster.touched_slots.values()]
    events += [UserChanged(user.record) for user in cluster.touched_users.values()]
    events += [ProjectChanged(project.record) for project in cluster.touched_projects.values()]
    events += cluster.events
    cluster.events = []
    cluster.touched_slots = {}
    cluster.touched_users = {}
    cluster.touched_projects = {}
    return events


def next_deadline(cluster: Cluster) -> float | None:
    """When a step is due even without input, on the monotonic clock."""
    deadlines = [*islice(cluster.warm_until.values(), 1), *cluster.silent_until.values()]
    if cluster.backoffs:
        deadlines.append(cluster.backoffs[0].until)
    if cluster.quarantined:
        deadlines += (node.quarantine.until for node in cluster.quarantined.values() if node.quarantine)
    if cluster.next_begin_at is not None:
        deadlines.append(cluster.next_begin_at)
    if cluster.next_window_at is not None:
        deadlines.append(cluster.next_window_at)
    if cluster.next_pass_at:
        deadlines.append(cluster.next_pass_at)
    return min(deadlines) if deadlines else None


def _expire(cluster: Cluster, now: Now) -> None:
    # Every round comes through here, and most have nothing of the kind.
    if cluster.expiries:
        credential_expiry.hold_expired(cluster, now)
    if cluster.begins:
        late_starts.begin_due(cluster, now)
    if cluster.next_window_edge:
        maintenance.follow(cluster, now)
    if cluster.backoffs:
        retries.end_backoffs(cluster, now)
    if cluster.quarantined:
        quarantine.end_quarantines(cluster, now)
    if warm_until := cluster.warm_until:
        for key in list(takewhile(lambda key: warm_until[key] <= now.monotonic, warm_until)):
            cluster.release_slot(cluster.slots[key])
    if cluster.silent_until:
        for name in [name for name, until in cluster.silent_until.items() if until <= now.monotonic]:
            membership.lose(cluster, cluster.nodes[name], now)


def _schedule(cluster: Cluster, now: Now) -> None:
    if cluster.alone or cluster.kept_for:
        exclusive_queues.keep_nodes(cluster, now.wall)
    for job in list(cluster.touched_jobs.values()):
        batching.feed_idle(cluster, job, now)
        cluster.line_up(job, now)
    if cluster.is_pass_due:
        setup_slots.keep(cluster, now)
        placement.place(cluster, now)
        if cluster.overgrown:
            memory_limits.enforce(cluster)
    for job in list(cluster.touched_jobs.values()):
        batching.feed_ahead(cluster, job, now)


def _settle(cluster: Cluster, now: Now) -> dict[int, LiveJob]:
    """Gives the jobs that had been touched. Those that this touches in turn are left for the next round."""
    touched = cluster.touched_jobs
    cluster.touched_jobs = {}
    for job in touched.values():
        lifecycle.settle(cluster, job, now)
        if job.record.policy.constraints.ssh_hosts and job.record.state.finished:
            _return_hosts(cluster, job, now)
    if cluster.touched_jobs:
        cluster.touched_jobs = {key: job for key, job in cluster.touched_jobs.items() if key in cluster.jobs}
    return touched


def _return_hosts(cluster: Cluster, job: LiveJob, now: Now) -> None:
    for node in list(cluster.nodes.values()):
        if node.record.grant.job == job.record.id:
            membership.remove(cluster, node, now)

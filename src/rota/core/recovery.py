"""Rebuilding the core's state from what the store kept."""

from collections.abc import Iterable

from msgspec.structs import replace

from rota.core.autoscaler.cloud import budgets
from rota.core.jobs import call_inputs, credential_expiry, dependencies, late_starts, paired_tasks, retries
from rota.core.nodes import maintenance, membership
from rota.core.scheduler import batching, runtime_estimates
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveProject, LiveUser
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.pools import LivePool
from rota.core.state.queued.queues import LiveQueue
from rota.core.state.taskmap import TaskMap
from rota.core.wide import attempts as wide_attempts
from rota.model.cluster.clouds import Charge
from rota.model.cluster.nodes import Node
from rota.model.cluster.pools import Machine, Pool
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.events import SavedJob
from rota.model.jobs.job import DEFAULT_QUEUE, State
from rota.model.jobs.tasks import ON_SLOT, Phase


def restore(
    cluster: Cluster,
    queues: Iterable[Queue],
    users: Iterable[User],
    nodes: Iterable[Node],
    jobs: Iterable[SavedJob],
    now: Now,
) -> None:
    """Every node starts out silent, with its whole deadline ahead of it."""
    cluster.wall = now.wall
    cluster.queues = {queue.name: LiveQueue(queue) for queue in queues}
    cluster.users = {user.name: LiveUser(user) for user in users}
    if DEFAULT_QUEUE not in cluster.queues:
        cluster.put_queue(Queue(DEFAULT_QUEUE))
    for record in nodes:
        node = cluster.nodes[record.name] = LiveNode(record)
        membership.fall_silent(cluster, node, now)
        maintenance.watch(cluster, node, now)
    graphs = {}
    pairings = {}
    for saved in jobs:
        revive(cluster, saved, now)
        if saved.pairing:
            pairings[saved.job.id] = saved.pairing
        if saved.depends_on:
            graphs[saved.job.id] = saved.depends_on
    for key, depends_on in graphs.items():  # only now, since a call may take the result of a younger job
        call_inputs.link(cluster, cluster.jobs[key], depends_on)
    for job in cluster.jobs.values():
        if waits_for := job.record.waits_for:
            # What is waited for and did not come back is damaged, and counts as cancelled.
            lost = (after.awaited for after in waits_for if after.job not in cluster.jobs)
            dependencies.follow(cluster, job, dict.fromkeys(lost, State.CANCELLED))
        if job.record.id in pairings:
            paired_tasks.link(cluster, job, pairings[job.record.id], [])


def restore_projects(cluster: Cluster, projects: Iterable[Project]) -> None:
    """Before the jobs, whose slots count towards them."""
    cluster.projects = {project.name: LiveProject(project) for project in projects}


def restore_pools(
    cluster: Cluster, pools: Iterable[Pool], machines: Iterable[Machine], charges: Iterable[Charge]
) -> None:
    """The charges are those of this month."""
    for charge in charges:
        budgets.note(cluster, charge)
    cluster.pools = {pool.spec.name: LivePool(pool) for pool in pools}
    for machine in machines:
        if pool := cluster.pools.get(machine.pool):  # its record may be damaged
            pool.machines[machine.id] = machine


def revive(cluster: Cluster, saved: SavedJob, now: Now) -> LiveJob:
    """Take a stored job in. If nothing gives a finished one new work, the next step lets it go again."""
    tasks = TaskMap(saved.runs, saved.job.tasks.total)
    job = cluster.add_job(LiveJob(saved.job, tasks, cluster.user(saved.job.owner)))
    if (queue := cluster.queue_called(job.record.policy.queue)) != job.record.policy.queue:
        cluster.change_job(job, policy=replace(job.record.policy, queue=queue))  # it has since been replaced
    credential_expiry.watch(cluster, job)
    late_starts.watch(cluster, job, now)
    job.uses = {use.node: use for use in saved.uses}
    job.apart = bool(saved.slots or saved.uses)
    first = 0
    for stop, weight_bytes, node in saved.pieces:
        batching.weigh(job, stop, weight_bytes)
        job.join_group(first, stop, node)
        first = stop

    slots = {record.id: cluster.add_slot(record, None) for record in saved.slots}
    for first, stop, state in tasks.runs():
        if state.doublings:
            job.tell_groups_apart()
        if state.phase is Phase.BACKOFF:
            retries.back_off(cluster, job, range(first, stop), state.failures, now)
        elif state.phase in ON_SLOT:
            batches = slots[state.slot].batches
            start = batches[state.batch].start if state.batch in batches else first
            batches[state.batch] = range(start, stop)
    for slot in slots.values():
        slot.batches = dict(sorted(slot.batches.items()))
        slot.late = slot.record.running is not None or (slot.is_wide and bool(slot.batches))
        slot.fed_at = slot.record.running_since or now.wall
        slot.expected_s = runtime_estimates.task_s(cluster, job)
        cluster.change_slot(slot)
    if job.member_slots:
        wide_attempts.rejoin(cluster, job)
    cluster.touch_job(job)
    return job

"""What keeps a job off a node, however much capacity is free there.

A node *belongs* to a job if the job may use it and has asked for it. Of such a node, each further check gives its
reason in words that follow the node's name, so `rota why` says just what placement found.
"""

import math

from rota.core.fit import cloud_shapes, node_states, windows
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.task_groups import Requirements, TaskGroup
from rota.model.cluster import containers
from rota.model.cluster.nodes import Node
from rota.model.jobs.job import Constraints
from rota.model.jobs.node_setup import ALL_CPUS
from rota.model.reasons import NoNode, Unavailable
from rota.model.units import format_duration, format_size

_NOT_ITS_NODE = NoNode()


def obstacle(
    node: LiveNode, job: LiveJob, wall: float, *, staying: bool = False
) -> NoNode | Unavailable | None:
    """`staying` is for a slot that the job has there already."""
    name = node.record.name
    owner = job.record.owner
    group = job.groups.on(name)
    if not node.connected or not belongs(node.record, job.record.id, owner, group):
        return _NOT_ITS_NODE
    if node.looking and not node.looking.isdisjoint(group.constraints.origin.keys[:1]):
        return Unavailable(name, "is looking whether it has the submit directory")
    pause = node_states.pause(node, owner)
    why = (
        job.refused_by.get(name)
        or lacks_runtime(node.record, group)
        or lacks_files(node.record, group)
        or (pause and pause.why)
        or ends_too_soon(node.record, job, wall)
        or (node.record.windows and windows.why_not(node, job, wall))
        or _of_this_job(node, job, group, staying=staying)
    )
    return Unavailable(name, why) if why else None


def _of_this_job(node: LiveNode, job: LiveJob, group: TaskGroup, *, staying: bool) -> str | None:
    key = job.record.id
    name = node.record.name
    if is_kept_from(node, job):
        return f"is kept for job {node.kept_for}, which has its queue to itself"
    if node.kept_for == key and node.taken.jobs.keys() - {key} - _lending(node, job):
        return "is yet to finish other jobs' tasks"
    lease = node.record.lease
    # One such task could keep a whole allocation from the tasks that it was started for, and from being given back.
    if lease and lease.allocation and group.request.node_count == 1 and not _lending(node, job):
        return "is kept for tasks on several nodes"
    if not group.may_run_on(name):
        return "is not the node that its waiting calls are pinned to"
    most = most_slots(job, group, node.record)
    if not most and group.constraints.chosen:
        return "has not been chosen by the job's client"
    if not most:
        return "is one that the job does not use"
    if not staying and node.taken.jobs.get(key, 0) >= most:
        rule = "--per-host allows" if most == group.constraints.per_host else "the job may have there"
        return f"already runs the {most} that {rule}"
    if not job.is_set_up(name) and not node.record.is_imagined:
        return "is running the job's setup"
    return None


def is_kept_from(node: LiveNode, job: LiveJob) -> bool:
    """Whether another job is to have it alone. That never keeps off a job that a task there waits for."""
    return node.kept_for not in (None, job.record.id) and not _lending(node, job)


def _lending(node: LiveNode, job: LiveJob) -> set[int]:
    return {slot.record.job for slot in node.slots.values() if slot.lends_to(job)}


def most_slots(job: LiveJob, group: TaskGroup, node: Node) -> int:
    constraints = group.constraints
    most = constraints.per_host or ALL_CPUS
    if not (job.uses or constraints.cpus_on or constraints.chosen):
        return most
    use = job.uses.get(node.name)
    if use and use.paused:
        return 0
    return min(most, cpus_on(job, node) // group.request.cpus)


def cpus_on(job: LiveJob, node: Node) -> int:
    """How many of the node's CPUs the job may use. A machine that a pool could start has no name to go by."""
    constraints = job.groups.on(node.name).constraints
    use = job.uses.get(node.name)
    if use and use.cpus is not None:
        cpus = use.cpus
    elif constraints.cpus_on:
        cpus = next((cpus for pattern, cpus in constraints.cpus_on if node.matches(pattern)), 0)
    else:
        cpus = 0 if constraints.chosen and not node.is_imagined else ALL_CPUS
    return cpus if cpus >= 0 else max(node.cpus + cpus, 0)  # a negative number leaves that many free


def belongs_to(node: Node, job: LiveJob) -> bool:
    return belongs(node, job.record.id, job.record.owner, job.groups.on(node.name))


def belongs(node: Node, job: int | None, owner: str, needs: Requirements) -> bool:
    constraints = needs.constraints
    grant = node.grant
    if needs.queue not in node.queues or grant.owner not in (None, owner):
        return False
    if grant.job != (job if constraints.ssh_hosts else None):
        return False
    if constraints.pool != grant.pool and not _may_use_unnamed_pool(node, constraints):
        return False
    if shape := node.shape:
        if not cloud_shapes.serves(shape, grant.pool or "", needs):
            return False
    elif constraints.cloud_options.needs_a_cloud:
        return False
    if constraints.nodes and not any(map(node.matches, constraints.nodes)):
        return False
    if constraints.avoided and any(map(node.matches, constraints.avoided)):
        return False
    for label in constraints.labels:
        key, _, value = label.partition("=")
        if key not in node.labels or value not in ("", node.labels[key]):
            return False
    return True


def _may_use_unnamed_pool(node: Node, constraints: Constraints) -> bool:
    if constraints.pool:
        return False
    is_on_request = node.lease and node.lease.on_request
    return not is_on_request or node.grant.pool in constraints.cloud_options.clouds


def lacks_runtime(node: Node, needs: Requirements) -> str | None:
    """Why the node cannot run the job's container. A pool's next machine may, until one has shown otherwise."""
    wanted = needs.constraints.container_runtimes
    present = node.info.container_runtimes
    if not wanted or (present is None and node.is_imagined):
        return None
    return containers.why_lacking(wanted, present or ())


def lacks_files(node: Node, needs: Requirements) -> str | None:
    """Why the job's files cannot be on this node."""
    constraints = needs.constraints
    info = node.info
    if constraints.in_place(info.site):
        return None
    # A batch system's next machine may turn out to have the directory. A cloud's never does.
    is_open = node.is_imagined and not node.shape and constraints.origin.is_unknown_to(info.site)
    may_have_directory = is_open or constraints.origin.seen_from(info.site)
    if constraints.snapshot_bytes is None:
        return (
            None if may_have_directory else "does not have the submit directory, and the job has no snapshot"
        )
    if constraints.needs_directory and not may_have_directory:
        return "does not have the submit directory, whose data the snapshot leaves there"
    if info.max_transfer_bytes is not None and constraints.snapshot_bytes > info.max_transfer_bytes:
        most = format_size(info.max_transfer_bytes)
        return (
            f"takes at most {most} of files, and the snapshot has {format_size(constraints.snapshot_bytes)}"
        )
    if constraints.keeps_files and not info.keeps_files:
        return "does not let jobs keep files"
    return None


def time_left_s(node: Node, wall: float) -> float:
    """Until it is taken back, or its next maintenance window starts."""
    window = windows.upcoming(node, wall)
    return min(_life_left_s(node, wall), window.starts_at - wall if window else math.inf)


def _life_left_s(node: Node, wall: float) -> float:
    lease = node.lease
    if not lease or lease.ends_at is None:
        return math.inf
    return lease.ends_at - (lease.starts_at if node.is_imagined else wall)


def ends_too_soon(node: Node, job: LiveJob, wall: float) -> str | None:
    lease = node.lease
    if not lease or lease.ends_at is None:
        return None
    left_s = _life_left_s(node, wall)
    limit_s = job.groups.on(node.name).request.time_s
    # A guess counts for at most half a machine's life, or a wrong one could keep the job off every machine.
    needed_s = limit_s or max(min(job.guessed_task_s or 0, lease.life_s / 2), job.rerun_needs_s)
    if needed_s < left_s:
        return None
    # A task may ask for all the time that the engine allows, though no machine has quite that much left.
    no_other_is_better = not limit_s or (lease.is_longest and limit_s <= (lease.longest_s or 0))
    if no_other_is_better and (node.is_imagined or wall <= lease.fresh_until):
        return None
    return f"ends in {format_duration(max(left_s, 0))}, and a task may take {format_duration(needed_s)}"

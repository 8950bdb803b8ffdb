"""What a node would give a job, which node is best, and giving the job its turn on a slot, new or kept."""

from msgspec.structs import replace

from rota.core.fit import capacity, limit_checks, node_filters
from rota.core.scheduler import batching
from rota.core.scheduler.queue_plan import Place, Plan
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.totals import Tally
from rota.core.wide import attempts as wide_attempts
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.queues import Placement

Preference = tuple[bool, int, bool, bool, float, int, str]  # only compared, and the least is best


def offer(plan: Plan, job: LiveJob, node: LiveNode, taken: Tally, *, claiming: bool) -> Allocation | None:
    """What the node would give the task group that it is to run next. Reservations are left to the caller."""
    group = job.groups.on(node.record.name)
    if not capacity.fits(node, taken, group, job.expected_bytes):
        return None
    # These two are among the obstacles, but they change as the job is served.
    if not group.may_run_on(node.record.name):
        return None
    if taken.jobs.get(job.record.id, 0) >= node_filters.most_slots(job, group, node.record):
        return None
    allocation = capacity.allocate(node, taken, group)
    allocation = replace(allocation, cost=plan.size.cost_on(node, allocation))
    whole = capacity.for_limits(node, job, allocation)
    # Slots that are leaving count against a grant, and not against a claim.
    if not claiming and not limit_checks.allows(plan.held_now, job, whole):
        return None
    return allocation if plan.is_allowed(job, whole) else None


def preference(plan: Plan, node: LiveNode, job: LiveJob) -> Preference:
    """Permanent nodes come first, then pools by priority. Without GPUs, nodes that have some come last.

    A task that can pass a reservation of several nodes goes there, and leaves the others to those that cannot.
    """
    record = node.record
    is_lent = record.lease is not None
    minus_priority = -record.lease.priority if record.lease else 0
    wastes_gpus = bool(record.info.gpus) and not job.groups.on(record.name).request.wants_gpus
    kind = is_lent, minus_priority, wastes_gpus, node not in plan.kept_for_wide
    fullness = node.taken.cpus / record.cpus
    free_cpus = record.cpus - node.taken.cpus
    # A pool's machines are always packed, so that the others fall idle and can be given back.
    if plan.queue_of(job).record.placement is Placement.SPREAD and not record.grant.machine:
        return *kind, fullness, -free_cpus, record.name
    return *kind, -fullness, free_cpus, record.name


def grant(plan: Plan, job: LiveJob, places: list[Place]) -> None:
    """For one task, with a place on each of its nodes."""
    first, *others = places
    slot = _open(plan, job, *first)
    job.reservation = None
    _begin_turn(plan, slot)
    if others:
        members = [
            _open(plan, job, node, replace(allocation, node_rank=node_rank, leader=slot.record.id))
            for node_rank, (node, allocation) in enumerate(others, 1)
        ]
        wide_attempts.join(plan.cluster, slot, members)


def keep(plan: Plan, slot: LiveSlot) -> None:
    plan.keep(slot)
    _begin_turn(plan, slot)


def _open(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation) -> LiveSlot:
    cluster = plan.cluster
    constraints = job.groups.on(node.record.name).constraints
    slot = cluster.open_slot(job, node, allocation, plan.now)
    plan.note_grant(slot)
    if not job.record.had_directory and constraints.origin.seen_from(node.record.info.site):
        cluster.change_job(job, had_directory=True)
    node.keep_alive_s = constraints.cloud_options.keep_alive_s
    return slot


def _begin_turn(plan: Plan, slot: LiveSlot) -> None:
    slot.turn_since = plan.now.monotonic
    slot.news = plan.cluster.news
    reservations = (hold.job.reservation for hold in plan.group.holds.get(slot.node, ()))
    slot.lent_by = tuple(reservation for reservation in reservations if reservation and reservation.firm)
    batching.assign(plan.cluster, slot, plan.now)

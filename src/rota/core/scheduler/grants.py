"""Giving a job its turn on a slot, new or kept, once a pass has decided on that."""

from rota.core.scheduler import batching
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.cluster.nodes import Allocation


def grant(plan: Plan, job: LiveJob, node: LiveNode, allocation: Allocation) -> None:
    cluster = plan.cluster
    constraints = job.groups.on(node.record.name).constraints
    slot = cluster.open_slot(job, node, allocation, plan.now)
    plan.note_grant(slot)
    if not job.record.had_directory and constraints.origin.seen_from(node.record.info.site):
        cluster.change_job(job, had_directory=True)
    job.reservation = None
    node.keep_alive_s = constraints.cloud_options.keep_alive_s
    _begin_turn(plan, slot)


def keep(plan: Plan, slot: LiveSlot) -> None:
    plan.keep(slot)
    _begin_turn(plan, slot)


def _begin_turn(plan: Plan, slot: LiveSlot) -> None:
    slot.turn_since = plan.now.monotonic
    slot.news = plan.cluster.news
    reservations = (hold.job.reservation for hold in plan.queue.holds.get(slot.node, ()))
    slot.lent_by = tuple(reservation for reservation in reservations if reservation and reservation.firm)
    batching.assign(plan.cluster, slot, plan.now)

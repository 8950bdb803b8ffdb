"""How a job's client has it use each node, and the anchors of a job whose calls are forked.

An anchor is a slot that takes no room and runs no task. It holds the job's setup process on one node. It is opened
as soon as the job may use the node, and is closed only after the job's other slots there, which are its forks.
"""

from rota.core.autoscaler import pools
from rota.core.fit import node_filters
from rota.core.jobs import admission, lifecycle
from rota.core.scheduler import batching
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.model.cluster.nodes import Allocation, Drain, Slot
from rota.model.events import BatchRecalled, SlotGranted, UseChanged
from rota.model.jobs.job import Trouble
from rota.model.jobs.node_setup import NodeUse

_ENOUGH_REFUSALS = 3


def change(cluster: Cluster, job: LiveJob, use: NodeUse, *, stop: bool = False) -> None:
    was, job.uses[use.node], job.apart = job.uses.get(use.node), use, True
    cluster.events.append(UseChanged(job.record.id, use))
    if restarts := use.round != (was.round if was else 0):
        job.refused_by.pop(use.node, None)
    node = cluster.nodes.get(use.node)
    for slot in [slot for slot in node.slots.values() if slot.job is job] if node else ():
        if stop:
            cluster.events += (
                BatchRecalled(slot.record, key, (at.start, at.stop)) for key, at in slot.batches.items()
            )
        if not restarts and not slot.record.closing:
            cluster.events.append(SlotGranted(slot.record))
    if node and (restarts or not node_filters.most_slots(job, node.record)):
        lifecycle.renew_slots(cluster, job, use.node)
    scheduling_classes.leave(job)
    cluster.change_job(job)
    cluster.replan = True


def refuse(
    cluster: Cluster, job: LiveJob, name: str, because: str, everywhere: str, trouble: Trouble | None = None
) -> None:
    """The node will not run this job, so the others are tried. When none is left, the job is cancelled."""
    record = job.record
    job.refused_by[name] = because
    lifecycle.renew_slots(cluster, job, name)
    others = [node.record for key, node in cluster.nodes.items() if key not in job.refused_by]
    # One that the client has yet to judge may still be chosen.
    others = [
        n
        for n in others
        if node_filters.cpus_on(job, n) or (record.policy.constraints.chosen and n.name not in job.uses)
    ]
    if job.proven or len(job.refused_by) < _ENOUGH_REFUSALS:  # or pools would start machines for ever
        others += (node for _, node in pools.imagined(cluster, record.owner, record.policy))
    if not any(admission.could_run(node, record.id, record.owner, record.policy) for node in others):
        lifecycle.cancel(cluster, job, everywhere, trouble)
    cluster.replan = True


def keep_setup_slots(cluster: Cluster, now: Now) -> None:
    for job in cluster.forked.values():
        record, in_use = job.record, {slot.record.node for slot in job.slots.values()}
        is_wanted = (record.open or job.tasks.unfinished) and not record.held and not record.waits_for
        for name, node in cluster.nodes.items():
            setup_slot, use = job.setup_slots.get(name), job.uses.get(name) or NodeUse(name)
            suits = is_wanted and _suits(job, node)
            if not setup_slot and name in in_use:  # it has died, and so have its forks
                lifecycle.renew_slots(cluster, job, name)
            elif not setup_slot and suits and node.connected:
                cluster.last_slot += 1
                held = Allocation(0, setup_round=use.round)
                slot = Slot(cluster.last_slot, record.id, name, node.record.queue, held, now.wall)
                cluster.touched_slots[slot.id] = cluster.add_slot(slot, now)
                cluster.events.append(SlotGranted(slot))
            elif setup_slot and not (setup_slot.record.closing or name in in_use):
                is_current = (
                    suits and not setup_slot.retired and setup_slot.record.allocation.setup_round == use.round
                )
                if not is_current:
                    batching.release(cluster, setup_slot)


def _suits(job: LiveJob, node: LiveNode) -> bool:
    """A node that only rests for a while keeps its anchor."""
    record, lease = job.record, node.record.lease
    leaves = (
        node.record.drain is not Drain.NO
        or (lease and lease.retiring)
        or node.awaits_upgrade
        or node_filters.is_kept_from(node, job)
    )
    return (
        not leaves
        and node.record.name not in job.refused_by
        and node_filters.cpus_on(job, node.record) >= record.policy.request.cpus
        and admission.could_run(node.record, record.id, record.owner, record.policy)
    )

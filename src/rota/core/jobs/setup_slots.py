"""Slots in the setup role, for a job whose calls are forks of one process on each node.

A setup slot runs the job's setup and holds the process that is left. It runs no task, takes no capacity but the
memory that it is seen to use, and costs its owner nothing, so it is opened here and not by placement.

It is opened as soon as the job may use the node. The job's worker slots there are its forks, so they are placed
only once it is ready (`LiveJob.is_set_up`), and it is closed only after them. When the job's client asks for a new
round of the setup, it is closed in that way, and the next pass opens another.
"""

from rota.core.fit import feasibility, node_filters, node_states, windows
from rota.core.jobs import node_uses
from rota.core.scheduler import batching
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.cluster.nodes import Allocation, Drain, SlotRole
from rota.model.jobs.job import Trouble


def keep(cluster: Cluster, now: Now) -> None:
    """Before each pass: open the setup slots that are missing, and close those that are no longer wanted."""
    for job in cluster.needing_setup.values():
        with_workers = {slot.record.node for slot in job.slots.values()}
        is_active = _is_active(job)
        for name, node in cluster.nodes.items():
            slot = job.setup_slots.get(name)
            if name in with_workers:
                if not slot:  # it has died, and so have its forks
                    batching.renew_slots(cluster, job, name)
                continue
            is_wanted = is_active and _suits(job, node) and not windows.is_under_way(node.record, now.wall)
            if not slot:
                if is_wanted and node.connected and not node_states.is_unhealthy(node):
                    cluster.open_slot(job, node, Allocation(0, setup_round=_round(job, name)), now)
            elif not slot.record.closing and (not is_wanted or slot.retired or _is_of_an_old_round(slot)):
                cluster.release_slot(slot)


def setup_failed(cluster: Cluster, slot: LiveSlot) -> None:
    """On a slot of either role, since a job that is not forked runs its setup in each worker."""
    if slot.role is SlotRole.SETUP and _is_of_an_old_round(slot):
        return
    everywhere = "its setup failed on every node that it may use"
    node_uses.refuse(
        cluster, slot.job, slot.record.node, "failed the job's setup", everywhere, Trouble.SETUP_FAILED
    )


def _round(job: LiveJob, node: str) -> int:
    use = job.uses.get(node)
    return use.round if use else 0


def _is_of_an_old_round(slot: LiveSlot) -> bool:
    return slot.record.allocation.setup_round != _round(slot.job, slot.record.node)


def _is_active(job: LiveJob) -> bool:
    record = job.record
    return (record.open or job.tasks.unfinished > 0) and not job.is_kept_back


def _suits(job: LiveJob, node: LiveNode) -> bool:
    """A node that only pauses for a while keeps its setup slot."""
    record = node.record
    is_leaving = (
        record.drain is not Drain.NO or (record.lease and record.lease.retiring) or node.awaits_upgrade
    )
    if is_leaving or node_filters.is_kept_from(node, job) or record.name in job.refused_by:
        return False
    has_cpus = node_filters.cpus_on(job, record) >= job.groups.on(record.name).request.cpus
    return has_cpus and feasibility.could_run(record, job)

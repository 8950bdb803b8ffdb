"""How a job uses each node: what its client has asked for there, and which nodes have refused it."""

from rota.core.autoscaler import imagined_nodes
from rota.core.fit import feasibility, node_filters
from rota.core.jobs import cancellation
from rota.core.scheduler import batching
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.cluster.nodes import Node
from rota.model.events import BatchRecalled, SlotGranted
from rota.model.jobs.job import Trouble
from rota.model.jobs.node_setup import NodeUse

_ENOUGH_REFUSALS = 3


def change(cluster: Cluster, job: LiveJob, use: NodeUse, *, stop: bool = False) -> None:
    """With `stop`, the calls that run on the node are stopped."""
    was = job.uses.get(use.node) or NodeUse(use.node)
    cluster.change_use(job, use)
    starts_afresh = use.round != was.round
    if starts_afresh:
        job.refused_by.pop(use.node, None)
    node = cluster.nodes.get(use.node)
    if not node:
        return
    for slot in (slot for slot in node.slots.values() if slot.job is job):
        if stop:
            for batch, span in slot.batches.items():
                cluster.events.append(BatchRecalled(slot.record, batch, (span.start, span.stop)))
        if not starts_afresh and not slot.record.closing:
            cluster.events.append(SlotGranted(slot.record))  # the order carries the new use
    if starts_afresh or not node_filters.most_slots(job, job.groups.on(use.node), node.record):
        batching.renew_slots(cluster, job, use.node)


def refuse(
    cluster: Cluster, job: LiveJob, node: str, because: str, everywhere: str, trouble: Trouble | None = None
) -> None:
    """The node will not run this job, so the others are tried. When none is left, it is cancelled for `everywhere`."""
    cluster.add_refusal(job, node, because)
    batching.renew_slots(cluster, job, node)
    others = [other.record for other in cluster.nodes.values() if _may_use(job, other.record)]
    if job.proven or len(job.refused_by) < _ENOUGH_REFUSALS:  # or pools would start machines for ever
        others += imagined_nodes.of_all_pools(cluster, job.record.owner, job.groups.next)
    able = [other for other in others if feasibility.could_run(other, job)]
    if not any(other.is_imagined for other in able) and len(able) < job.groups.next.request.node_count:
        cancellation.cancel(cluster, job, everywhere, trouble)


def _may_use(job: LiveJob, node: Node) -> bool:
    if node.name in job.refused_by:
        return False
    may_yet_be_chosen = job.groups.on(node.name).constraints.chosen and node.name not in job.uses
    return may_yet_be_chosen or node_filters.cpus_on(job, node) > 0

"""Jobs that have a queue's nodes to themselves, one at a time and oldest first.

From its turn on, no other job starts a task on a node that it may use. It starts on each once that is empty.
"""

from rota.core.fit import node_filters, windows
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode


def keep_nodes(cluster: Cluster, wall: float) -> None:
    turns: dict[str, LiveJob] = {}
    for _, job in sorted(cluster.alone.items()):
        if not job.is_kept_back:
            turns.setdefault(job.record.policy.queue, job)
    if turns == cluster.kept_for and not cluster.is_pass_due:  # so no node has changed either
        return
    cluster.kept_for = turns
    for node in cluster.nodes.values():
        able = (job.record.id for job in turns.values() if _could_use(node, job, wall))
        kept_for = min(able, default=None)
        if node.kept_for != kept_for:
            node.kept_for = kept_for
            cluster.touch_node(node)


def _could_use(node: LiveNode, job: LiveJob, wall: float) -> bool:
    if not node_filters.belongs_to(node.record, job):
        return False
    return job.record.id in node.taken.jobs or not windows.in_the_way(node, job, wall)

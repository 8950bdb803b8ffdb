"""How many of a job's tasks the cluster could run at once, if it had nothing else to do."""

from collections import Counter

from rota.core.autoscaler import imagined_nodes, pools
from rota.core.fit import capacity, feasibility, node_filters, node_states
from rota.core.fit.pool_limits import Headroom
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveJob
from rota.core.state.pools import LivePool
from rota.core.state.taskmap import TaskMap
from rota.model.cluster.nodes import Node
from rota.model.cluster.users import User
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import SshHosts


def most_at_once(cluster: Cluster, record: Job, ssh_hosts: SshHosts | None) -> int:
    """The job may have finished, since an Executor can attach to it and add calls."""
    job = cluster.jobs.get(record.id) or LiveJob(record, TaskMap(), LiveUser(User(record.owner)))
    total = _on_nodes_and_pools(cluster, job)
    if ssh_hosts:  # a host's size is unknown until it has joined, so it counts as one
        wanted = len(ssh_hosts.hosts[: ssh_hosts.max_hosts])
        joined = sum(node.record.grant.job == record.id for node in cluster.nodes.values())
        total += max(wanted - joined, 0)
    total //= record.policy.request.node_count
    return min(total, record.policy.max_running or total)


def _on_nodes_and_pools(cluster: Cluster, job: LiveJob) -> int:
    """A pool counts at its full size, because it grows only while tasks wait."""
    by_pool: Counter[str | None] = Counter()
    for node in cluster.nodes.values():
        state, _ = node_states.state(cluster, node)
        if state in ("up", "busy"):
            by_pool[node.record.grant.pool] += _on_node(node.record, job)
    node_count = job.record.policy.request.node_count
    for pool in pools.scaled(cluster):
        name = pool.record.spec.name
        if not (pool.record.paused or pools.why_not_together(pool.record.spec, node_count)):
            by_pool[name] = max(by_pool[name], _on_pool(cluster, pool, job))
    return by_pool.total()


def _on_pool(cluster: Cluster, pool: LivePool, job: LiveJob) -> int:
    """With the kind of machine that would hold most."""
    headroom = Headroom.of(pool.record.spec)
    kinds = imagined_nodes.of_pool(cluster, pool, job.record.owner, job.record.policy, cluster.wall)
    return max((headroom.count(node.shape) * _on_node(node, job) for node in kinds), default=0)


def _on_node(node: Node, job: LiveJob) -> int:
    if not feasibility.could_run(node, job):
        return 0
    group = job.groups.on(node.name)
    return min(capacity.count_when_empty(node, group), node_filters.most_slots(job, group, node))

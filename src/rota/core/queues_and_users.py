"""What admins do to queues and users. Every function checks first and changes afterwards."""

from msgspec.structs import replace

from rota.core.nodes import membership
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.queued.queues import LiveQueue
from rota.errors import NotFoundError, RefusedError
from rota.model.cluster.queues import Queue, check_queue
from rota.model.cluster.users import User, check_user
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.units import counted


def in_use(cluster: Cluster) -> list[str]:
    """The names of the queues, without `default` once another has taken its place."""
    is_replaced = cluster.queue_called(DEFAULT_QUEUE) != DEFAULT_QUEUE
    return [name for name in cluster.queues if not (is_replaced and name == DEFAULT_QUEUE)]


def find_queue(cluster: Cluster, name: str) -> LiveQueue:
    if name not in cluster.queues:
        raise NotFoundError(
            f"there is no queue {name[:100]!r}", f"there is {', '.join(in_use(cluster)[:20])}"
        )
    return cluster.queues[name]


def resolve_queue(cluster: Cluster, name: str) -> str:
    """The name of the queue that a job gets which gives this one."""
    return find_queue(cluster, cluster.queue_called(name)).record.name


def put_queue(cluster: Cluster, queue: Queue, now: Now, *, assigns_nodes: bool) -> None:
    check_queue(queue)
    _check_names(cluster, queue)
    was = cluster.queues[queue.name].record if queue.name in cluster.queues else Queue(queue.name)
    cluster.put_queue(replace(queue, is_default=queue.is_default and queue.name != DEFAULT_QUEUE))
    becomes_default = queue.is_default and not was.is_default
    if becomes_default:
        _make_default(cluster, queue.name, now)
    if queue.node_patterns and (assigns_nodes or becomes_default or queue.node_patterns != was.node_patterns):
        _follow_patterns(cluster, queue)


def _check_names(cluster: Cluster, queue: Queue) -> None:
    for alias in queue.aliases:
        if alias == DEFAULT_QUEUE:
            raise RefusedError(f"{alias} cannot be an alias", "--default makes a queue the default")
        if alias == queue.name:
            raise RefusedError(f"{alias} cannot be an alias, as it is the queue's own name")
    new_names = queue.aliases if queue.name in cluster.queues else (queue.name, *queue.aliases)
    for other in (each.record for each in cluster.queues.values() if each.record.name != queue.name):
        for name in filter(other.answers_to, new_names):
            raise RefusedError(
                f"{name} stands for queue {other.name} already, by its name or an alias",
                "letter case does not count; `rota queues` lists them",
            )


def _make_default(cluster: Cluster, name: str, now: Now) -> None:
    """Nothing can name the queue `default` any more, so it hands over what it has."""
    for other in list(cluster.queues.values()):
        if other.record.is_default and other.record.name != name:
            cluster.put_queue(replace(other.record, is_default=False))
    if name == DEFAULT_QUEUE:
        return
    for node in cluster.nodes.values():
        if DEFAULT_QUEUE in node.record.queues:
            membership.move(
                cluster, node, [name if each == DEFAULT_QUEUE else each for each in node.record.queues]
            )
    for job in cluster.jobs.values():
        if job.record.policy.queue == DEFAULT_QUEUE:
            cluster.change_job(job, policy=replace(job.record.policy, queue=name))
    for slot in cluster.slots.values():
        if slot.record.queue == DEFAULT_QUEUE:
            cluster.refile_slot(slot, name, now)
    for pool in cluster.pools.values():
        if pool.record.spec.queue == DEFAULT_QUEUE:
            cluster.change_pool(pool, spec=replace(pool.record.spec, queue=name))


def _follow_patterns(cluster: Cluster, queue: Queue) -> None:
    """Nodes stay in their other queues. One that would be in none is in the default, until another names it."""
    default = cluster.queues[cluster.queue_called(DEFAULT_QUEUE)].record
    for node in cluster.nodes.values():
        record = node.record
        pool = cluster.pools.get(record.grant.pool or "")
        if record.grant.job or (pool and pool.record.spec.queue == queue.name):
            continue
        if any(map(record.matches, queue.node_patterns)):
            is_stray = record.queues == (default.name,) and default.node_patterns and not pool
            is_stray = is_stray and not any(map(record.matches, default.node_patterns))
            membership.move(cluster, node, [queue.name] if is_stray else [*record.queues, queue.name])
        elif queue.name in record.queues:
            others = [name for name in record.queues if name != queue.name]
            membership.move(cluster, node, others or [default.name])


def remove_queue(cluster: Cluster, name: str) -> None:
    queue = find_queue(cluster, name).record
    if name == DEFAULT_QUEUE or queue.is_default:
        raise RefusedError(
            f"new nodes join the queue {name}, so it stays", f"`rota queues close {name}` shuts it"
        )
    jobs = {job for job in cluster.jobs.values() if job.record.policy.queue == name}
    # Those that have been moved may still run there.
    jobs = jobs or {slot.job for slot in cluster.slots.values() if slot.record.queue == name}
    if jobs:
        raise RefusedError(
            f"queue {name} has {counted(len(jobs), 'unfinished job')}",
            "wait, or move them with `rota alter --queue`",
        )
    if nodes := [node for node in cluster.nodes.values() if node.record.queues == (name,)]:
        raise RefusedError(
            f"queue {name} has {counted(len(nodes), 'node')} that no other has",
            "`rota nodes set --queue` moves them",
        )
    for key, pool in cluster.pools.items():
        if pool.record.spec.queue == name:
            raise RefusedError(
                f"pool {key} starts machines for queue {name}", "give it another queue, or remove it"
            )
    for node in cluster.nodes.values():
        if name in node.record.queues:
            membership.move(cluster, node, [other for other in node.record.queues if other != name])
    cluster.put_queue(replace(queue, removed=True))
    for user in cluster.users.values():
        if name in user.record.in_queues:
            rest = {other: limits for other, limits in user.record.in_queues.items() if other != name}
            cluster.change_user(user, in_queues=rest)


def put_user(cluster: Cluster, record: User) -> None:
    check_user(record)
    for name in record.in_queues:
        find_queue(cluster, name)
    cluster.put_user(record)

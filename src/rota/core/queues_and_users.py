"""What admins do to queues and users. Every function checks first and changes afterwards."""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.queued.queues import LiveQueue
from rota.errors import NotFoundError, RefusedError
from rota.model.cluster.queues import Queue, check_queue
from rota.model.cluster.users import User, check_user
from rota.model.events import QueueChanged
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.units import counted


def find_queue(cluster: Cluster, name: str) -> LiveQueue:
    if name not in cluster.queues:
        raise NotFoundError(
            f"there is no queue {name[:100]!r}", f"there is {', '.join(list(cluster.queues)[:20])}"
        )
    return cluster.queues[name]


def put_queue(cluster: Cluster, queue: Queue) -> None:
    check_queue(queue)
    cluster.put_queue(queue)


def remove_queue(cluster: Cluster, name: str) -> None:
    queue = find_queue(cluster, name).record
    if name == DEFAULT_QUEUE:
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
    if nodes := [node for node in cluster.nodes.values() if node.record.queue == name]:
        raise RefusedError(
            f"queue {name} has {counted(len(nodes), 'node')}", "`rota nodes set --queue` moves them"
        )
    for key, pool in cluster.pools.items():
        if pool.record.spec.queue == name:
            raise RefusedError(
                f"pool {key} starts machines for queue {name}", "give it another queue, or remove it"
            )
    del cluster.queues[name]
    cluster.events.append(QueueChanged(replace(queue, removed=True)))
    for user in cluster.users.values():
        if name in user.record.in_queues:
            rest = {other: limits for other, limits in user.record.in_queues.items() if other != name}
            cluster.change_user(user, in_queues=rest)


def put_user(cluster: Cluster, record: User) -> None:
    check_user(record)
    for name in record.in_queues:
        find_queue(cluster, name)
    cluster.put_user(record)

"""Whether a job may enter a queue, and whether it could ever run there."""

from collections.abc import Callable

from msgspec.structs import replace

from rota.core import queues_and_users
from rota.core.autoscaler import pools
from rota.core.autoscaler.cloud import instance_types
from rota.core.fit import capacity, node_filters, user_limits
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.totals import NOTHING
from rota.core.state.users import LiveUser
from rota.errors import DirectoryNeededError, RefusedError
from rota.model import reasons
from rota.model.cluster.nodes import WHOLE, Node
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.jobs.job import JobPolicy
from rota.model.units import MAX_SECONDS, format_duration, format_gpus, format_size


def check_open(cluster: Cluster, owner: str, name: str, *, if_closed: bool = False) -> Queue:
    queue, user = queues_and_users.find_queue(cluster, name).record, _user(cluster, owner)
    if queue.closed and not if_closed:
        raise RefusedError(f"queue {name} is closed", "`rota queues` lists the others")
    if user.record.limits.banned or user_limits.limits_in(user, queue).banned:
        where = "" if user.record.limits.banned else f" to queue {name}"
        raise RefusedError(f"{owner} may not submit jobs{where}", "an admin can lift the ban")
    return queue


def complete(cluster: Cluster, owner: str, policy: JobPolicy) -> JobPolicy:
    """Fill in the queue's defaults, and refuse what its rules or the owner's limits could never allow."""
    queue, request = queues_and_users.find_queue(cluster, policy.queue).record, policy.request
    endless = "time_s" in policy.unlimited and not request.time_s
    if endless and queue.max_time_s:
        raise RefusedError(
            f"queue {queue.name} allows at most {format_duration(queue.max_time_s)}, and the job asks for no limit",
            "give a --time, or choose another --queue",
        )
    time_s = None if endless else request.time_s or queue.default_time_s or queue.max_time_s
    if time_s and queue.max_time_s and time_s > queue.max_time_s:
        raise RefusedError(
            f"queue {queue.name} allows at most {format_duration(queue.max_time_s)}, not {format_duration(time_s)}",
            "ask for less --time, or choose another --queue",
        )
    least = user_limits.least_allocation(request)
    for limit in user_limits.over_limits(_user(cluster, owner), queue, NOTHING, 0, least, elsewhere=False):
        raise RefusedError(str(limit), "`rota users` shows the limits")
    default_bytes = None if "memory_bytes" in policy.unlimited else queue.default_memory_bytes
    filled = replace(request, memory_bytes=request.memory_bytes or default_bytes, time_s=time_s)
    from_queue = tuple(n for n in ("memory_bytes", "time_s") if getattr(filled, n) != getattr(request, n))
    return replace(policy, request=filled, from_queue=from_queue)


def as_asked(policy: JobPolicy) -> JobPolicy:
    """Without the defaults, so that another queue can fill in its own."""
    return replace(policy, request=replace(policy.request, **dict.fromkeys(policy.from_queue)), from_queue=())


def candidates(cluster: Cluster, owner: str, policy: JobPolicy) -> list[Node]:
    """The nodes that a new job may use, connected or not, and those that pools could start."""
    nodes = [
        node.record
        for node in cluster.nodes.values()
        if policy.constraints.nodes or not node.record.grant.machine
    ]
    nodes += [node for _, node in pools.imagined(cluster, owner, policy)]
    return (
        []
        if policy.constraints.ssh_hosts
        else [node for node in nodes if node_filters.belongs(node, None, owner, policy)]
    )


def could_run(node: Node, job: int, owner: str, policy: JobPolicy) -> bool:
    suits = node_filters.belongs(node, job, owner, policy) and not node_filters.unfit(node, policy)
    return suits and capacity.fits(LiveNode(node), NOTHING, policy)


def check_possible(cluster: Cluster, owner: str, policy: JobPolicy) -> None:
    """Refuse a job that no known node could hold even when empty."""
    constraints, chosen = policy.constraints, candidates(cluster, owner, policy)
    if not chosen:
        _check_clouds(cluster, policy)
        if constraints.pool and not pools.find(cluster, constraints.pool).record.spec.is_standing:
            raise RefusedError(
                f"pool {constraints.pool} has no machines for this job",
                "`rota pools --json` shows its queue and labels, and whether it is for everyone",
            )
        if (
            (constraints.nodes or constraints.avoided or constraints.labels)
            and (cluster.nodes or cluster.pools)
            and not constraints.ssh_hosts
        ):
            avoided = (f"not {pattern}" for pattern in constraints.avoided[:5])
            wanted = " and ".join(
                filter(None, [", ".join(constraints.nodes[:5]), *avoided, *constraints.labels])
            )
            there = f" in queue {policy.queue}" if len(cluster.queues) > 1 else ""
            raise RefusedError(
                f"no node{there} matches {wanted}", "`rota nodes` lists their names and labels"
            )
        return
    nodes = [node for node in chosen if not node_filters.unfit(node, policy)]
    if not nodes:
        needs_directory = constraints.snapshot_bytes is None or constraints.needs_directory
        error = DirectoryNeededError if needs_directory else RefusedError
        raise error(f"no node can run the job: {chosen[0].name} {node_filters.unfit(chosen[0], policy)}")
    narrowed: list[str] = []
    for asked, needed, has, show in _needs(policy):
        enough = [node for node in nodes if has(node) >= needed]
        if not enough:
            node, there = max(nodes, key=has), f" in queue {policy.queue}" if len(cluster.queues) > 1 else ""
            asked = " with ".join([asked, *narrowed])
            hints = [
                "ask for less"
                + ", or give what the queue's defaults have filled in" * bool(policy.from_queue)
            ]
            raise RefusedError(
                f"no node{there} has {asked}: the largest, {node.name}, has {show(has(node))}",
                ". ".join(
                    hints + [pools.LEARNT] * bool(node.grant.machine and node.lease and not node.lease.shape)
                ),
            )
        narrowed += [asked] * (len(enough) < len(nodes))
        nodes = enough
    if constraints.exclusive:
        whole = replace(user_limits.least_allocation(policy.request), cpus=min(node.cpus for node in nodes))
        if constraints.every_gpu and (gpus := min(len(node.info.gpus) for node in nodes)):
            whole = replace(whole, gpu_devices=("",) * gpus, gpu_shares=WHOLE)
        queue = cluster.queues[policy.queue].record
        for limit in user_limits.over_limits(
            _user(cluster, owner), queue, NOTHING, 0, whole, elsewhere=False
        ):
            raise RefusedError(f"{limit}, for the smallest node", "leave out --exclusive")


def _check_clouds(cluster: Cluster, policy: JobPolicy) -> None:
    """For a job that no node or pool is meant for, say what each cloud has against it."""
    constraints, said = policy.constraints, []
    for pool in pools.scaled(cluster):
        spec = pool.record.spec
        if (
            spec.cloud
            and constraints.pool in (None, spec.name)
            and spec.name in (constraints.cloud_options.clouds or [spec.name])
        ):
            found = instance_types.for_job(pool.record, constraints)
            said += [f"pool {spec.name} {found if isinstance(found, str) else pools.NOT_FOR_IT}"]
    if not constraints.ssh_hosts and (
        constraints.cloud_options.needs_a_cloud or (said and (constraints.pool or not cluster.nodes))
    ):
        raise RefusedError(
            f"no cloud can serve the job: {'; '.join(said) or 'there is none for it'}",
            "`rota pools` lists them",
        )


def _needs(policy: JobPolicy) -> list[tuple[str, float, Callable[[Node], int], Callable[[int], str]]]:
    """For each resource: the request in words and as a number, what a node has, and how to say that."""
    request = policy.request
    memory, on_gpu = request.memory_bytes or 0, request.gpu_memory_bytes or 0
    return [
        (
            f"{format_duration(request.time_s or 0)} to give a task",
            request.time_s or 0,
            _usable_life_s,
            format_duration,
        ),
        (
            reasons.amount("cpus", request.cpus),
            request.cpus,
            lambda n: n.cpus,
            lambda n: reasons.amount("cpus", n),
        ),
        (
            reasons.amount("memory_bytes", memory),
            memory,
            lambda node: node.memory_bytes,
            lambda most: reasons.amount("memory_bytes", most),
        ),
        (
            reasons.describe_gpus(None, on_gpu),
            on_gpu,
            lambda node: max((gpu.memory_bytes or 0 for gpu in node.info.gpus), default=0),
            lambda most: format_size(most) if most else "no GPU of a known size",
        ),
        (
            format_gpus(request.gpus or 0),
            request.gpus or 0,
            lambda node: len(capacity.large_enough(node.info.gpus, request)),
            format_gpus,
        ),
    ]


def _usable_life_s(node: Node) -> int:
    lease = node.lease
    return (
        int(lease.ends_at - lease.starts_at - 1)
        if lease and lease.ends_at and node.grant.machine
        else MAX_SECONDS
    )


def _user(cluster: Cluster, name: str) -> LiveUser:
    """Without adding one, since a refusal must change nothing."""
    return cluster.users.get(name) or LiveUser(User(name))

"""Whether a job may enter a queue, and whether it could ever run there. Each refusal says what to change."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from rota.core import queues_and_users
from rota.core.autoscaler import imagined_nodes, pools
from rota.core.autoscaler.cloud import instance_types
from rota.core.fit import capacity, limit_checks, node_filters, peers
from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveUser
from rota.core.state.live import LiveNode
from rota.core.state.totals import NOTHING
from rota.errors import DirectoryNeededError, RefusedError, UsageError
from rota.model import reasons
from rota.model.cluster import containers
from rota.model.cluster.nodes import Node
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.jobs.job import JobPolicy, Resources
from rota.model.units import MAX_SECONDS, format_duration, format_gpus, format_size


class _Need(NamedTuple):
    """One resource of a request. `capacity` says what one node lacks; this can say what the largest of many has."""

    asked: str
    amount: float
    of_node: Callable[[Node], int]
    describe: Callable[[int], str]


def check_open(cluster: Cluster, owner: str, name: str, *, if_closed: bool = False) -> Queue:
    name = queues_and_users.resolve_queue(cluster, name)
    queue = cluster.queues[name].record
    if queue.closed and not if_closed:
        raise RefusedError(f"queue {name} is closed", "`rota queues` lists the others")
    user = _user(cluster, owner)
    if user.record.limits.banned or limit_checks.limits_in(user, queue).banned:
        where = "" if user.record.limits.banned else f" to queue {name}"
        raise RefusedError(f"{owner} may not submit jobs{where}", "an admin can lift the ban")
    return queue


def complete(cluster: Cluster, owner: str, policy: JobPolicy, *, may_take_longer: bool = False) -> JobPolicy:
    """Fill in the queue's defaults, and refuse what its rules or the owner's limits could never allow.

    `may_take_longer` is for a time limit that an admin gives.
    """
    queue = queues_and_users.find_queue(cluster, policy.queue).record
    asked = policy.request
    time_s = (may_take_longer and asked.time_s) or _time_limit_s(queue, policy)
    default_bytes = None if "memory_bytes" in policy.unlimited else queue.default_memory_bytes
    filled = replace(asked, memory_bytes=asked.memory_bytes or default_bytes, time_s=time_s)
    _check_max_memory(policy.max_memory_bytes, filled.memory_bytes)
    largest = capacity.least_allocation(
        replace(filled, memory_bytes=policy.max_memory_bytes or filled.memory_bytes)
    )
    if limit := limit_checks.never_allowed(cluster, _user(cluster, owner), policy, largest):
        listing = "projects" if limit.project else "users" if limit.user and not limit.queue else "queues"
        raise RefusedError(str(limit), f"ask for less; `rota {listing}` shows the limits")
    from_queue = [
        name for name in ("memory_bytes", "time_s") if getattr(filled, name) != getattr(asked, name)
    ]
    return replace(policy, request=filled, from_queue=tuple(from_queue))


def as_asked(policy: JobPolicy) -> JobPolicy:
    """Without the defaults, so that another queue can fill in its own."""
    request = replace(policy.request, **dict.fromkeys(policy.from_queue))
    return replace(policy, request=request, from_queue=())


def candidates(cluster: Cluster, owner: str, policy: JobPolicy) -> list[Node]:
    """The nodes that a new job may use, connected or not, and those that pools could start."""
    constraints = policy.constraints
    if constraints.ssh_hosts:
        return []
    # A pool's machines come and go, so they count only for a job that names nodes.
    nodes = [
        node.record for node in cluster.nodes.values() if constraints.nodes or not node.record.grant.machine
    ]
    nodes += imagined_nodes.of_all_pools(cluster, owner, policy)
    return [node for node in nodes if node_filters.belongs(node, None, owner, policy)]


def check_possible(cluster: Cluster, owner: str, policy: JobPolicy) -> None:
    """Refuse a job that no known node could hold even when empty."""
    _check_cloud_images(cluster, policy)
    nodes = candidates(cluster, owner, policy)
    if not nodes:
        _check_clouds(cluster, policy)
        _check_may_come(cluster, owner, policy)
        return
    nodes = _with_runtime(nodes, policy)
    nodes = _with_files(nodes, policy)
    largest = replace(policy.request, memory_bytes=policy.max_memory_bytes or policy.request.memory_bytes)
    nodes = _large_enough(cluster, nodes, replace(policy, request=largest))
    nodes = _beside_shells(nodes, policy)
    if policy.request.node_count > 1:
        _check_enough_nodes(cluster, nodes, policy)
    if policy.constraints.exclusive:
        _check_whole_node(cluster, owner, nodes, policy)


def _check_max_memory(most_bytes: int | None, first_bytes: int | None) -> None:
    if most_bytes and not first_bytes:
        raise UsageError(
            "--max-mem doubles a task's memory, and the job has none to start from", "give --mem too"
        )
    if most_bytes and first_bytes and most_bytes < first_bytes:
        raise UsageError(f"--max-mem {format_size(most_bytes)} is less than --mem {format_size(first_bytes)}")


def _check_enough_nodes(cluster: Cluster, nodes: list[Node], policy: JobPolicy) -> None:
    """Of those that are each large enough."""
    count = policy.request.node_count
    known = [node for node in nodes if not node.is_imagined]
    most = peers.most_together(map(LiveNode, known))
    of_pools = {
        name: pools.why_not_together(cluster.pools[name].record.spec, count)
        for node in nodes
        if node.is_imagined and (name := node.grant.pool)
    }
    if most >= count or None in of_pools.values():
        return
    causes = [f"pool {name} {why}" for name, why in of_pools.items()]
    hint = "only a slurm pool starts machines together, up to its max_machines"
    if known:
        such = "such" if len(known) == most else "such that can run together"
        causes.insert(0, f"there {'is' if most == 1 else 'are'} {most} {such}{_in_queue(cluster, policy)}")
        hint = "`rota nodes` lists them; --cpus, --mem, --gpus and --disk are for each node"
    each = reasons.amount("cpus", policy.request.cpus)
    if disk_bytes := policy.request.disk_bytes:
        each += f" and {reasons.amount('disk_bytes', disk_bytes)}"
    raise RefusedError(f"the job needs {count} nodes with {each} each, and {'; '.join(causes)}", hint)


def _time_limit_s(queue: Queue, policy: JobPolicy) -> float | None:
    asked_s = policy.request.time_s
    most_s = queue.max_time_s
    if "time_s" in policy.unlimited and not asked_s:
        if most_s:
            raise RefusedError(
                f"queue {queue.name} allows at most {format_duration(most_s)}, and the job asks for no limit",
                "give a --time, or choose another --queue",
            )
        return None
    time_s = asked_s or queue.default_time_s or most_s
    if time_s and most_s and time_s > most_s:
        raise RefusedError(
            f"queue {queue.name} allows at most {format_duration(most_s)}, not {format_duration(time_s)}",
            "ask for less --time, or choose another --queue",
        )
    return time_s


def _check_cloud_images(cluster: Cluster, policy: JobPolicy) -> None:
    """A cloud would be asked to boot a container's image, and only then say that it has none of that name."""
    for _, image in policy.constraints.cloud_options.images:
        clouds = filter(None, (pool.record.spec.cloud for pool in pools.scaled(cluster)))
        is_named = any(image in (*cloud.images.values(), *cloud.allowed_images) for cloud in clouds)
        if containers.looks_like_container(image) and not is_named:
            raise RefusedError(
                f"--image is for the disk of a cloud machine, and {image} looks like a container image",
                f"write --container {image}; or give the cloud's id of its image",
            )


def _check_clouds(cluster: Cluster, policy: JobPolicy) -> None:
    """For a job that no node or pool is meant for, say what each cloud has against it."""
    constraints = policy.constraints
    if constraints.ssh_hosts:
        return
    clouds = constraints.cloud_options.clouds
    said = []
    for pool in pools.scaled(cluster):
        spec = pool.record.spec
        if spec.cloud and constraints.pool in (None, spec.name) and (not clouds or spec.name in clouds):
            found = instance_types.for_job(pool.record, constraints, policy.request.disk_bytes)
            said.append(f"pool {spec.name} {found if isinstance(found, str) else pools.NOT_FOR_IT}")
    has_only_clouds = said and (constraints.pool or not cluster.nodes)
    if constraints.cloud_options.needs_a_cloud or has_only_clouds:
        why = "; ".join(said) or "there is none for it"
        raise RefusedError(f"no cloud can serve the job: {why}", "`rota pools` lists them")


def _check_may_come(cluster: Cluster, owner: str, policy: JobPolicy) -> None:
    """A job that no node is meant for may wait for one to join, unless what it names looks like a mistake."""
    constraints = policy.constraints
    if constraints.pool and not pools.find(cluster, constraints.pool).record.spec.is_standing:
        raise RefusedError(
            f"pool {constraints.pool} has no machines for this job",
            "`rota pools --json` shows its queue and labels, and whether it is for everyone",
        )
    wanted = [", ".join(constraints.nodes[:5])] if constraints.nodes else []
    wanted += constraints.labels
    is_known = (cluster.nodes or cluster.pools) and not constraints.ssh_hosts
    if is_known and (wanted or constraints.avoided):
        _check_kept_from(cluster, owner, policy)
        no_node = f"no node{_in_queue(cluster, policy)}"
        if constraints.avoided:
            no_node += f" other than {', '.join(constraints.avoided[:5])}"
        raise RefusedError(
            f"{no_node} matches {' and '.join(wanted)}" if wanted else f"there is {no_node}",
            "`rota nodes` lists their names and labels",
        )


def _check_kept_from(cluster: Cluster, owner: str, policy: JobPolicy) -> None:
    """Of a node that matches, and is someone else's or in another queue."""
    for node in (each.record for each in cluster.nodes.values()):
        theirs = node.grant.owner
        if not node_filters.belongs(node, None, theirs or owner, replace(policy, queue=node.queue)):
            continue
        if theirs not in (None, owner):
            raise RefusedError(
                f"{node.name} runs only {theirs}'s jobs",
                "it runs everyone's once it has joined with a token from `rota nodes token --everyone`",
            )
        if policy.queue not in node.queues:
            raise RefusedError(
                f"{node.name} is not in queue {policy.queue}, but in {', '.join(node.queues)}",
                f"add --queue {node.queue}",
            )


def _with_runtime(nodes: list[Node], policy: JobPolicy) -> list[Node]:
    if found := [node for node in nodes if not node_filters.lacks_runtime(node, policy)]:
        return found
    raise RefusedError(
        f"no node can run the job: {nodes[0].name} {node_filters.lacks_runtime(nodes[0], policy)}",
        "`rota nodes` shows each node's runtime; an agent looks for one on its PATH when it starts",
    )


def _with_files(nodes: list[Node], policy: JobPolicy) -> list[Node]:
    if found := [node for node in nodes if not node_filters.lacks_files(node, policy)]:
        return found
    needs_directory = policy.constraints.snapshot_bytes is None or policy.constraints.needs_directory
    error = DirectoryNeededError if needs_directory else RefusedError
    raise error(f"no node can run the job: {nodes[0].name} {node_filters.lacks_files(nodes[0], policy)}")


def _large_enough(cluster: Cluster, nodes: list[Node], policy: JobPolicy) -> list[Node]:
    narrowed_by: list[str] = []
    for need in _needs(policy.request):
        enough = [node for node in nodes if need.of_node(node) >= need.amount]
        if not enough:
            largest = max(nodes, key=need.of_node)
            asked = " with ".join([need.asked, *narrowed_by])
            has = need.describe(need.of_node(largest))
            if need.describe is format_gpus:
                unfit = (capacity.unfit_mig_instances(node.info.gpus, policy.request) for node in nodes)
                has += reasons.without_mig(any(unfit))
            raise RefusedError(
                f"no node{_in_queue(cluster, policy)} has {asked}: the largest, {largest.name}, has {has}",
                _other_queues(cluster, policy) or _hint_to_fit(largest, policy),
            )
        if len(enough) < len(nodes):
            narrowed_by.append(need.asked)
        nodes = enough
    return nodes


def _beside_shells(nodes: list[Node], policy: JobPolicy) -> list[Node]:
    """Of those that are large enough."""
    found = [node for node in nodes if not node.shell_cpus or capacity.fits(LiveNode(node), NOTHING, policy)]
    if found:
        return found
    node = max(nodes, key=lambda node: node.cpus - node.shell_cpus)
    cpus = reasons.amount("cpus", node.cpus - node.shell_cpus)
    memory = reasons.amount("memory_bytes", node.memory_bytes - node.shell_bytes)
    raise RefusedError(
        f"{node.name} keeps room for shells, which leaves a job at most {cpus} and {memory}",
        "ask for less, or give --preemptible",
    )


def _other_queues(cluster: Cluster, policy: JobPolicy) -> str | None:
    """A hint, if some have a node that is large enough."""
    shared = (node.record for node in cluster.nodes.values() if not node.record.grant.owner)
    able = (
        node for node in shared if all(need.of_node(node) >= need.amount for need in _needs(policy.request))
    )
    names = sorted({name for node in able for name in node.queues} - {policy.queue})
    return f"ask for less, or choose the queue {' or '.join(names[:5])}" if names else None


def _hint_to_fit(largest: Node, policy: JobPolicy) -> str:
    hint = "ask for less"
    if policy.max_memory_bytes:
        hint += ", also with --max-mem"
    if "memory_bytes" in policy.from_queue:
        hint += ", or give what the queue's defaults have filled in"
    if policy.request.disk_bytes and largest.info.disk_bytes is None:
        hint += ". An agent offers scratch disk only once it has been upgraded and restarted"
    if largest.lease and largest.lease.is_longest and (policy.request.time_s or 0) > _usable_life_s(largest):
        hint += ". The site allows no more time there, but another partition or QOS may"
    elif largest.grant.machine and largest.lease and not largest.shape:
        hint += f". {pools.LEARNT}"
    return hint


def _check_whole_node(cluster: Cluster, owner: str, nodes: list[Node], policy: JobPolicy) -> None:
    user = _user(cluster, owner)
    passed = [
        limit_checks.never_allowed(cluster, user, policy, capacity.whole_nodes(node, policy.request))
        for node in sorted(nodes, key=lambda node: (node.cpus, node.memory_bytes, len(node.info.gpus)))
    ]
    if all(passed):
        raise RefusedError(f"{passed[0]}, for the smallest node", "leave out --exclusive, or Slurm's --mem=0")


def _needs(request: Resources) -> list[_Need]:
    time_s = request.time_s or 0
    memory_bytes = request.memory_bytes or 0
    gpu_bytes = request.gpu_memory_bytes or 0
    gpus = request.gpus or 0
    disk_bytes = request.disk_bytes or 0
    return [
        _Need(f"{format_duration(time_s)} to give a task", time_s, _usable_life_s, format_duration),
        _Need(
            reasons.amount("cpus", request.cpus),
            request.cpus,
            of_node=lambda node: node.cpus,
            describe=lambda most: reasons.amount("cpus", most),
        ),
        _Need(
            reasons.amount("memory_bytes", memory_bytes),
            memory_bytes,
            of_node=lambda node: node.memory_bytes,
            describe=lambda most: reasons.amount("memory_bytes", most),
        ),
        _Need(
            reasons.describe_gpus(None, gpu_bytes),
            gpu_bytes,
            of_node=lambda node: max((gpu.memory_bytes or 0 for gpu in node.info.gpus), default=0),
            describe=lambda most: format_size(most) if most else "no GPU of a known size",
        ),
        _Need(
            format_gpus(gpus),
            gpus,
            of_node=lambda node: len(capacity.suitable(node.info.gpus, request)),
            describe=format_gpus,
        ),
        _Need(
            reasons.amount("disk_bytes", disk_bytes),
            disk_bytes,
            of_node=lambda node: node.info.disk_bytes or 0,
            describe=lambda most: format_size(most) if most else "none",
        ),
    ]


def _usable_life_s(node: Node) -> int:
    lease = node.lease
    if lease and lease.ends_at and node.grant.machine:
        return int(lease.longest_s if lease.longest_s and lease.is_longest else lease.life_s - 1)
    return MAX_SECONDS


def _in_queue(cluster: Cluster, policy: JobPolicy) -> str:
    return f" in queue {policy.queue}" if len(cluster.queues) > 1 else ""


def _user(cluster: Cluster, name: str) -> LiveUser:
    """Without adding one, since a refusal must change nothing."""
    return cluster.users.get(name) or LiveUser(User(name))

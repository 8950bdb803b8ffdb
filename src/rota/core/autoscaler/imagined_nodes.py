"""What a pool's next machine would be like, as a node, so that the checks in `fit` apply to it."""

from msgspec.structs import replace

from rota.core.autoscaler import pools
from rota.core.autoscaler.cloud import instance_types
from rota.core.fit import capacity, feasibility, node_filters
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.pools import LivePool
from rota.core.state.task_groups import Requirements
from rota.core.state.totals import NOTHING
from rota.model.cluster.clouds import Shape
from rota.model.cluster.nodes import IMAGINED, MIG_PREFIX, Gpu, Lease, Node, NodeInfo, starting_s
from rota.model.cluster.pools import Pool
from rota.model.files.sites import Site
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.units import MAX_BYTES


def imagine(
    cluster: Cluster, pool: LivePool, wall: float, shape: Shape | None = None, user: str | None = None
) -> Node:
    """Its next machine, named for messages."""
    spec = pool.record.spec
    longest_s = pool.record.longest_s
    life_s = pool.record.lifetime_s or pool.record.granted_s or longest_s or None
    ends_at = None if life_s is None else wall + life_s - starting_s(life_s)
    return Node(
        name=f"{shape.type.name} of pool {spec.name}" if shape else f"pool {spec.name}",
        info=_info_of_shape(pool.record, shape) if shape else _learnt_info(pool.record),
        grant=pools.grant(cluster, spec, IMAGINED, user if shape else None),
        queue=DEFAULT_QUEUE if spec.demand else spec.queue,
        lease=Lease(
            spec.priority, spec.on_request, starts_at=wall, ends_at=ends_at, shape=shape, longest_s=longest_s
        ),
    )


def of_pool(cluster: Cluster, pool: LivePool, owner: str, needs: Requirements, wall: float) -> list[Node]:
    """One machine of each kind that it could start, cheapest first, whether or not a job fits it."""
    if not pool.record.spec.cloud:
        return [imagine(cluster, pool, wall)]
    shapes = instance_types.for_job(pool.record, needs.constraints, needs.request.disk_bytes)
    return [] if isinstance(shapes, str) else [imagine(cluster, pool, wall, shape, owner) for shape in shapes]


def of_all_pools(cluster: Cluster, owner: str, needs: Requirements) -> list[Node]:
    return [
        node for pool in pools.scaled(cluster) for node in of_pool(cluster, pool, owner, needs, cluster.wall)
    ]


def why_unfit(cluster: Cluster, pool: LivePool, job: LiveJob, wall: float) -> str | None:
    """Why the pool could never start a machine for the job, to follow its name."""
    group = job.groups.next
    is_cloud = pool.record.spec.cloud is not None
    shapes = is_cloud and instance_types.for_job(pool.record, group.constraints, group.request.disk_bytes)
    if isinstance(shapes, str):
        return shapes
    imagined = of_pool(cluster, pool, job.record.owner, group, wall)
    nodes = [node for node in imagined if node_filters.belongs_to(node, job)]
    if not nodes:
        return pools.NOT_FOR_IT
    if too_wide := pools.why_not_together(pool.record.spec, group.request.node_count):
        return too_wide
    if not any(feasibility.is_large_enough(LiveNode(node), job) for node in nodes):
        largest = max(nodes, key=lambda node: (node.cpus, node.memory_bytes))
        named = largest if is_cloud else replace(largest, name="each")
        lack = next(capacity.shortfalls(LiveNode(named), NOTHING, job.groups.on(largest.name)))
        if is_cloud:
            return f"has no instance type that is large enough: the job {lack}"
        return f"starts machines that are too small: the job {lack}. {pools.LEARNT}"
    why = (
        node_filters.lacks_runtime(nodes[0], group)
        or node_filters.lacks_files(nodes[0], group)
        or node_filters.ends_too_soon(nodes[0], job, wall)
    )
    return f"starts machines of which each {why}" if why else None


def _learnt_info(pool: Pool) -> NodeInfo:
    """What the settings leave open is as on the last machine that joined. Until then, anything may fit."""
    spec = pool.spec
    last = pool.info or NodeInfo(spec.cpus, MAX_BYTES, incarnation="", site=Site(unknown=True))
    gpu_bytes = spec.gpu_memory_bytes or (last.gpus[0].memory_bytes if last.gpus else MAX_BYTES)
    are_mig = bool(last.gpus) and all(gpu.is_mig for gpu in last.gpus)
    return NodeInfo(
        spec.cpus,
        spec.memory_bytes or last.memory_bytes,
        incarnation="",
        site=last.site,
        labels=last.labels | spec.labels,
        gpus=_gpus(spec.gpus, gpu_bytes, MIG_PREFIX if are_mig else ""),
        container_runtimes=last.container_runtimes,
        disk_bytes=_learnt_disk_bytes(pool),
    )


def _learnt_disk_bytes(pool: Pool) -> int:
    """Unlike memory, an engine may grant it on a host that does not have it free. So even a setting is checked."""
    if len(pool.recent_disk_bytes) < pools.DISK_SAMPLES:
        return pool.spec.disk_bytes or MAX_BYTES
    return max(pool.recent_disk_bytes)


def _info_of_shape(pool: Pool, shape: Shape) -> NodeInfo:
    spec = pool.spec
    kind = shape.type
    return NodeInfo(
        kind.cpus,
        instance_types.usable_bytes(spec, kind),
        incarnation="",
        site=Site("one in a cloud"),
        labels={"arch": kind.arch} | spec.labels,
        gpus=_gpus(kind.gpus, kind.gpu_memory_bytes),
        container_runtimes=pool.container_runtimes.get(shape.image),
        disk_bytes=shape.disk_bytes,
    )


def _gpus(count: int, memory_bytes: int | None, prefix: str = "") -> tuple[Gpu, ...]:
    return tuple(Gpu(f"{prefix}{index}", memory_bytes=memory_bytes) for index in range(count))

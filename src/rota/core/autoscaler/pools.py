"""A pool's settings and its health, and what its next machine would be like."""

import math
from typing import Any

from msgspec.structs import replace

from rota.core.autoscaler.cloud import instance_types
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool
from rota.core.state.queues import LiveQueue
from rota.errors import NotFoundError
from rota.model.cluster.clouds import Shape
from rota.model.cluster.nodes import IMAGINED, Gpu, Grant, Lease, Node, NodeInfo
from rota.model.cluster.pools import COMING, Machine, Pool, PoolSpec, Stage
from rota.model.cluster.queues import Queue, check_queue
from rota.model.events import MachineChanged, PoolChanged, QueueChanged
from rota.model.files.sites import Site
from rota.model.input_limits import MAX_POOLS, check_count
from rota.model.jobs.job import DEFAULT_QUEUE, Constraints, JobPolicy
from rota.model.units import MAX_BYTES, counted, format_duration, format_roughly, format_size

_FIRST_BACKOFF_S, _PAUSE_S, _PAUSE_AFTER = 5, 600, 5
LEARNT = "Unless its mem, gpu_mem and lifetime are set, a pool goes by its earlier machines, until `rota pools resume`"
NOT_FOR_IT = "is for another queue or other labels, or only for jobs that name it"
_START_S = 60  # of a machine's life, what getting it to join is allowed


def find(cluster: Cluster, name: str) -> LivePool:
    if name not in cluster.pools or cluster.pools[name].record.removed:
        raise NotFoundError(f"there is no pool {name[:100]!r}", "`rota pools` lists them")
    return cluster.pools[name]


def check(cluster: Cluster, spec: PoolSpec) -> None:
    check_count("pools", len(cluster.pools.keys() | {spec.name}), MAX_POOLS)
    check_queue(Queue(spec.queue))


def put(cluster: Cluster, spec: PoolSpec, *, in_file: bool) -> None:
    """New settings get a new chance. The pool's queue is made if there is none."""
    check(cluster, spec)
    if spec.queue not in cluster.queues:
        cluster.queues[spec.queue] = LiveQueue(Queue(spec.queue))
        cluster.events.append(QueueChanged(Queue(spec.queue)))
    pool = cluster.pools.setdefault(spec.name, LivePool(Pool(spec)))
    if pool.record.spec.of_a_machine != spec.of_a_machine:
        pool.record, pool.trouble = Pool(spec, paused=pool.record.paused), None
        for key, machine in pool.machines.items():
            is_fixed = machine.stage is not Stage.PLANNED or machine.shape is not None
            pool.machines[key] = replace(machine, outdated=is_fixed)
            cluster.events.append(MachineChanged(pool.machines[key]))
        for node in nodes_of(cluster, pool) if spec.is_standing else ():
            cluster.change_node(node, queue=spec.queue)
    change(cluster, pool, spec=spec, in_file=in_file, removed=False)
    for node in nodes_of(cluster, pool):
        lend(cluster, node, priority=spec.priority, on_request=spec.on_request)


def change(cluster: Cluster, pool: LivePool, **changes: Any) -> None:
    pool.record = replace(pool.record, **changes)
    if changes.keys() & {"spec", "info", "granted_s", "described"}:
        pool.models = {}
    cluster.events.append(PoolChanged(pool.record))
    cluster.reconsider()


def resume(cluster: Cluster, pool: LivePool) -> None:
    """It also forgets what it has learnt of its machines."""
    change(cluster, pool, paused=False, failures=0, failure=None, info=None, granted_s=None, described={})


def forget(cluster: Cluster, pool: LivePool) -> None:
    del cluster.pools[pool.record.spec.name]
    cluster.events.append(PoolChanged(pool.record, forgotten=True))


def fail(cluster: Cluster, pool: LivePool, machine: Machine, why: str, now: Now) -> None:
    """Machines that were asked for together fail as one."""
    if not machine.outdated and (machine.created_at >= pool.record.failed_at or not pool.record.failures):
        change(cluster, pool, failures=pool.record.failures + 1, failed_at=now.wall, failure=why)


def backoff_s(failures: int) -> float:
    """Even the pause ends, so that work goes on by itself once the fault has."""
    return _PAUSE_S if failures >= _PAUSE_AFTER else _FIRST_BACKOFF_S << failures - 1


def retry_at(pool: Pool) -> float:
    return pool.failed_at + backoff_s(pool.failures) if pool.failures else 0


def may_start(pool: LivePool, wall: float) -> float:
    """How many machines it may ask for now, if there is room. After a failure it tries one at a time."""
    record = pool.record
    if record.paused or record.removed or pool.trouble or pool.barred or wall < retry_at(record):
        return 0
    return all(machine.proven for machine in pool.machines.values()) if record.failures else math.inf


def nodes_of(cluster: Cluster, pool: LivePool) -> list[LiveNode]:
    return [node for node in cluster.nodes.values() if node.record.grant.pool == pool.record.spec.name]


def lend(cluster: Cluster, node: LiveNode, **changes: Any) -> None:
    if (lease := replace(node.record.lease or Lease(), **changes)) != node.record.lease:
        cluster.change_node(node, lease=lease)


def grant(cluster: Cluster, spec: PoolSpec, machine: int | None = None, user: str | None = None) -> Grant:
    return Grant(None if spec.everyone else user or cluster.account, pool=spec.name, machine=machine)


def imagine(
    cluster: Cluster, pool: LivePool, wall: float, shape: Shape | None = None, user: str | None = None
) -> Node:
    """Its next machine, named for messages."""
    spec = pool.record.spec
    life_s = spec.lifetime_s or pool.record.granted_s
    ends_at = None if life_s is None else wall + life_s - min(_START_S, life_s / 4)
    return Node(
        f"{shape.type.name} of pool {spec.name}" if shape else f"pool {spec.name}",
        _offer_of(spec, shape) if shape else _learnt_offer(pool.record),
        grant(cluster, spec, IMAGINED, user if shape else None),
        DEFAULT_QUEUE if spec.demand else spec.queue,
        lease=Lease(spec.priority, spec.on_request, wall, ends_at, shape=shape),
    )


def could_start(
    cluster: Cluster, pool: LivePool, owner: str, constraints: Constraints, wall: float
) -> list[Node]:
    """One machine of each sort, cheapest first, whether or not a job fits it."""
    if not pool.record.spec.cloud:
        return [imagine(cluster, pool, wall)]
    found = instance_types.for_job(pool.record, constraints)
    return [] if isinstance(found, str) else [imagine(cluster, pool, wall, shape, owner) for shape in found]


def scaled(cluster: Cluster) -> list[LivePool]:
    """Those that start machines for rota's own jobs."""
    specs = ((pool, pool.record.spec) for pool in cluster.pools.values() if not pool.record.removed)
    return [pool for pool, spec in specs if not spec.is_standing and not spec.demand]


def imagined(cluster: Cluster, owner: str, policy: JobPolicy) -> list[tuple[LivePool, Node]]:
    return [
        (pool, node)
        for pool in scaled(cluster)
        for node in could_start(cluster, pool, owner, policy.constraints, cluster.wall)
    ]


def awaited(cluster: Cluster, policy: JobPolicy) -> bool:
    """Whether a pool that the job may use is yet to show what its hosts, or its instance types, are like."""
    joined = {node.record.grant.pool for node in cluster.nodes.values()}
    specs = (pool.record.spec for pool in cluster.pools.values() if not pool.record.removed)
    unknown = [spec.name for spec in specs if spec.is_standing and spec.name not in joined]
    unknown += (pool.record.spec.name for pool in scaled(cluster) if instance_types.undescribed(pool.record))
    return any(policy.constraints.pool in (None, name) for name in unknown)


def _learnt_offer(pool: Pool) -> NodeInfo:
    """What the settings leave open is as on the last machine that joined. Until then, anything may fit."""
    spec, last = pool.spec, pool.info
    on_gpu = spec.gpu_memory_bytes or (last.gpus[0].memory_bytes if last and last.gpus else MAX_BYTES)
    return NodeInfo(
        spec.cpus,
        spec.memory_bytes or (last.memory_bytes if last else MAX_BYTES),
        "",
        site=last.site if last else Site(unknown=True),
        labels=(last.labels if last else {}) | spec.labels,
        gpus=tuple(Gpu(str(index), "", on_gpu) for index in range(spec.gpus)),
    )


def _offer_of(spec: PoolSpec, shape: Shape) -> NodeInfo:
    kind = shape.type
    return NodeInfo(
        kind.cpus,
        instance_types.usable_bytes(spec, kind),
        "",
        site=Site("one in a cloud"),
        labels={"arch": kind.arch} | spec.labels,
        gpus=tuple(Gpu(str(index), "", kind.gpu_memory_bytes) for index in range(kind.gpus)),
    )


def _asked_for(spec: PoolSpec) -> str:
    """An engine that refuses a size or a time seldom says which it was asked for."""
    mem, life = spec.memory_bytes, spec.lifetime_s
    parts = [mem and f"mem={format_size(mem)}", life and f"lifetime={format_duration(life)}"]
    return f" (its machines ask for {' and '.join(part for part in parts if part)})" if any(parts) else ""


def state(pool: LivePool, wall: float) -> tuple[str, str]:
    """One word, and a sentence to follow the pool's name."""
    record, machines = pool.record, pool.machines.values()
    coming = [machine for machine in machines if machine.stage in COMING]
    if record.removed:
        return "removed", "is removed, and goes when its machines have"
    if pool.trouble:
        return "unreachable", pool.trouble
    if pool.blind:
        return "unreachable", pool.blind
    if failure := pool.barred or pool.denied:
        return "failing", failure
    if stuck := next((m for m in machines if m.stage is Stage.STOPPING and m.cannot_stop), None):
        return "failing", f"cannot terminate {stuck.name}: {stuck.cannot_stop}"
    if record.paused:
        return "paused", "is paused until `rota pools resume`"
    if record.failures and not any(machine.stage is Stage.UP and not machine.proven for machine in machines):
        wait_s, word = retry_at(record) - wall, "paused" if record.failures >= _PAUSE_AFTER else "failing"
        again = f"tries again in {format_roughly(wait_s)}" if wait_s > 0 else "will try again"
        again = "is trying again" if coming else again
        why = f"{record.failure}{_asked_for(record.spec)}"
        paused = "is paused: it " * (word == "paused")
        return (
            word,
            f"{paused}has failed {counted(record.failures, 'time')}, and {again}: {why}",
        )
    if coming:
        said = next((f": {machine.message}" for machine in coming if machine.message), "")
        return "starting", f"is starting {counted(len(coming), 'machine')}{said}"
    if len(machines) >= record.spec.max_machines and not record.spec.is_standing:
        return "full", f"has its max_machines of {record.spec.max_machines}"
    return "ready", "can start a machine"

"""A pool's settings and its health.

A pool whose machines fail waits before it asks for another, twice as long each time and then ten minutes. It tries
one at a time, until one has proved itself. The same holds for its allocations, apart for each size.
"""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from rota.core.autoscaler import site_limits
from rota.core.autoscaler.cloud import instance_types
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.core.state.pools import LivePool, Verdict
from rota.errors import NotFoundError
from rota.model.cluster.nodes import Grant, Lease
from rota.model.cluster.pools import COMING, Machine, Pool, PoolSpec, Setback, Stage
from rota.model.cluster.queues import Queue, check_queue
from rota.model.events import PoolChanged
from rota.model.input_limits import MAX_POOLS, check_count
from rota.model.jobs.job import JobPolicy
from rota.model.units import counted, format_duration, format_roughly, format_size

_FIRST_BACKOFF_S = 5
_PAUSE_S = 600
_PAUSE_AFTER = 5  # failures
LEARNT = (
    "Unless its mem, gpu_mem and lifetime are set, and always for disk, "
    "a pool goes by its earlier machines, until `rota pools resume`"
)
DISK_SAMPLES = 3  # machines in a row that must lack the disk, since one host's may just happen to be full
NOT_FOR_IT = "is for another queue or other labels, or only for jobs that name it"


def find(cluster: Cluster, name: str) -> LivePool:
    if name not in cluster.pools or cluster.pools[name].record.removed:
        raise NotFoundError(f"there is no pool {name[:100]!r}", "`rota pools` lists them")
    return cluster.pools[name]


def check(cluster: Cluster, spec: PoolSpec) -> None:
    check_count("pools", len(cluster.pools.keys() | {spec.name}), MAX_POOLS)
    check_queue(Queue(spec.queue))


def put(cluster: Cluster, spec: PoolSpec, *, in_file: bool) -> None:
    """The pool's queue is made if there is none."""
    check(cluster, spec)
    spec = replace(spec, queue=cluster.queue_called(spec.queue))
    if spec.queue not in cluster.queues:
        cluster.put_queue(Queue(spec.queue))
    pool = cluster.pools.setdefault(spec.name, LivePool(Pool(spec)))
    if pool.record.spec.of_a_machine != spec.of_a_machine:
        _start_afresh(cluster, pool, spec)
    cluster.change_pool(pool, spec=spec, in_file=in_file, removed=False)
    for node in nodes_of(cluster, pool):
        lend(cluster, node, priority=spec.priority, on_request=spec.on_request)


def _start_afresh(cluster: Cluster, pool: LivePool, spec: PoolSpec) -> None:
    """New settings get a new chance, and the machines that have the old ones are to be replaced."""
    pool.record = Pool(spec, paused=pool.record.paused)
    pool.trouble = None
    pool.full = None
    for machine in pool.machines.values():
        is_fixed = machine.stage is not Stage.PLANNED or machine.shape is not None
        cluster.put_machine(replace(machine, outdated=is_fixed))
    if spec.is_standing:
        for node in nodes_of(cluster, pool):
            put_in_queues(cluster, node, spec)


def put_in_queues(cluster: Cluster, node: LiveNode, spec: PoolSpec) -> None:
    """Its pool's, and those whose patterns match it."""
    others = tuple(name for name in cluster.queues_naming(node.record) if name != spec.queue)
    cluster.change_node(node, queue=spec.queue, more_queues=others)


def resume(cluster: Cluster, pool: LivePool) -> None:
    """It also forgets what it has learnt of its machines."""
    cluster.change_pool(
        pool, paused=False, failures=0, failure=None, setbacks=(), info=None, granted_s=None, described={}
    )
    cluster.change_pool(pool, container_runtimes={}, longest_s=None, recent_disk_bytes=())


def forget(cluster: Cluster, pool: LivePool) -> None:
    del cluster.pools[pool.record.spec.name]
    cluster.events.append(PoolChanged(pool.record, forgotten=True))


def fail(cluster: Cluster, pool: LivePool, machine: Machine, why: str, now: Now) -> None:
    """Machines that were asked for together fail as one."""
    record = pool.record
    if not machine.outdated and (machine.created_at >= record.failed_at or not record.failures):
        cluster.change_pool(pool, failures=record.failures + 1, failed_at=now.wall, failure=why)


def set_back(cluster: Cluster, pool: LivePool, machine: Machine, why: str, now: Now) -> None:
    """The same for an allocation, whose size alone may be what the engine cannot serve."""
    last = pool.setback(machine.allocation_size)
    if machine.outdated or (last and machine.created_at < last.failed_at):
        return
    setback = Setback(machine.allocation_size, last.failures + 1 if last else 1, now.wall, why)
    others = (each for each in pool.record.setbacks if each is not last)
    cluster.change_pool(pool, setbacks=(*others, setback))


def holds_up_allocation(pool: LivePool, size: int, wall: float) -> Verdict | None:
    """What keeps it from asking for one of this size, after earlier ones have failed."""
    setback = pool.setback(size)
    if not setback:
        return None
    wait_s = setback.failed_at + backoff_s(setback.failures) - wall
    is_trying = any(each.allocation_size == size and not each.proven for each in pool.machines.values())
    if wait_s <= 0 and not is_trying:
        return None
    again = f"tries again in {format_roughly(wait_s)}" if wait_s > 0 else "is trying again"
    failed = f"has failed {counted(setback.failures, 'time')} to start {size} machines together"
    return Verdict("failing", f"{failed}, and {again}: {setback.failure}{_asked_for(pool.record)}")


def why_not_together(spec: PoolSpec, count: int) -> str | None:
    """Why it can never give one task so many machines, to follow its name."""
    if count == 1:
        return None
    if not spec.starts_allocations:
        return f"starts its machines one by one, as every {spec.kind} pool does, so they cannot share a task"
    if count > spec.max_machines:
        return f"has a max_machines of {spec.max_machines}, and a task needs {count} nodes"
    return None


def backoff_s(failures: int) -> float:
    """Even the pause ends, so that work goes on by itself once the fault has."""
    return _PAUSE_S if failures >= _PAUSE_AFTER else _FIRST_BACKOFF_S << (failures - 1)


def may_start(cluster: Cluster, pool: LivePool, wall: float) -> float:
    """How many machines it may ask for now, if its caps allow."""
    record = pool.record
    if record.paused or record.removed or pool.trouble or pool.barred or wall < _retry_at(record):
        return 0
    most = site_limits.may_start(cluster, pool, wall)
    if not record.failures:
        return most
    return min(most, 1) if all(machine.proven for machine in pool.machines.values()) else 0


def nodes_of(cluster: Cluster, pool: LivePool) -> list[LiveNode]:
    return [node for node in cluster.nodes.values() if node.record.grant.pool == pool.record.spec.name]


def lend(cluster: Cluster, node: LiveNode, **changes: Any) -> None:
    """Change the lease of a pool's node."""
    lease = replace(node.record.lease or Lease(), **changes)
    if lease != node.record.lease:
        cluster.change_node(node, lease=lease)


def grant(cluster: Cluster, spec: PoolSpec, machine: int | None = None, user: str | None = None) -> Grant:
    owner = None if spec.everyone else user or cluster.account
    return Grant(owner, pool=spec.name, machine=machine)


def scaled(cluster: Cluster) -> list[LivePool]:
    """Those that start machines for rota's own jobs."""
    return [
        pool
        for pool in cluster.pools.values()
        if not (pool.record.removed or pool.record.spec.is_standing or pool.record.spec.demand)
    ]


def awaited(cluster: Cluster, policy: JobPolicy) -> bool:
    """Whether a pool that the job may use is yet to show what its hosts, or its instance types, are like."""
    count = policy.request.node_count
    joined = Counter(node.record.grant.pool for node in cluster.nodes.values())
    unknown = [name for name, pool in cluster.pools.items() if _awaits_hosts(pool, joined[name], count)]
    if count == 1:
        unknown += (
            pool.record.spec.name for pool in scaled(cluster) if instance_types.undescribed(pool.record)
        )
    return any(policy.constraints.pool in (None, name) for name in unknown)


def _awaits_hosts(pool: LivePool, joined: int, needed: int) -> bool:
    """They join one by one, so that the first do not show how many there will be."""
    spec = pool.record.spec
    if not spec.is_standing or pool.record.removed or joined >= needed:
        return False
    return needed == 1 or needed <= (spec.max_machines if pool.hosts is None else pool.hosts)


def state(pool: LivePool, wall: float) -> Verdict:
    record = pool.record
    machines = pool.machines.values()
    if record.removed:
        return Verdict("removed", "is removed, and goes when its machines have")
    if trouble := pool.trouble or pool.blind:
        return Verdict("unreachable", trouble)
    if failure := pool.barred or pool.denied:
        return Verdict("failing", failure)
    for machine in machines:
        if machine.stage is Stage.STOPPING and machine.cannot_stop:
            return Verdict("failing", f"cannot terminate {machine.name}: {machine.cannot_stop}")
    if record.paused:
        return Verdict("paused", "is paused until `rota pools resume`")
    coming = [machine for machine in machines if machine.stage in COMING]
    is_recovering = any(machine.stage is Stage.UP and not machine.proven for machine in machines)
    if record.failures and not is_recovering:
        return _failing(record, wall, is_trying=bool(coming))
    if pool.full and all(map(site_limits.is_unanswered, coming)):
        return Verdict("full", f"has as many machines as its site allows just now: {pool.full.message}")
    if coming:
        said = next((f": {machine.message}" for machine in coming if machine.message), "")
        return Verdict("starting", f"is starting {counted(len(coming), 'machine')}{said}")
    if len(machines) >= record.spec.max_machines and not record.spec.is_standing:
        return Verdict("full", f"has its max_machines of {record.spec.max_machines}")
    return Verdict("ready", "can start a machine")


def _retry_at(pool: Pool) -> float:
    return pool.failed_at + backoff_s(pool.failures) if pool.failures else 0


def _failing(pool: Pool, wall: float, *, is_trying: bool) -> Verdict:
    wait_s = _retry_at(pool) - wall
    if is_trying:
        again = "is trying again"
    else:
        again = f"tries again in {format_roughly(wait_s)}" if wait_s > 0 else "will try again"
    said = f"has failed {counted(pool.failures, 'time')}, and {again}: {pool.failure}{_asked_for(pool)}"
    if pool.failures >= _PAUSE_AFTER:
        return Verdict("paused", f"is paused: it {said}")
    return Verdict("failing", said)


def _asked_for(pool: Pool) -> str:
    """An engine that refuses a size or a time seldom says which it was asked for."""
    spec = pool.spec
    parts = []
    if spec.memory_bytes:
        parts.append(f"mem={format_size(spec.memory_bytes)}")
    if spec.disk_bytes:
        parts.append(f"disk={format_size(spec.disk_bytes)}")
    if pool.lifetime_s:
        parts.append(f"lifetime={format_duration(pool.lifetime_s)}")
    return f" (its machines ask for {' and '.join(parts)})" if parts else ""

"""Handing waiting work out to one machine, in imagination."""

from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.autoscaler import machines
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Rank, Waiting
from rota.core.fit import capacity, node_filters
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.pools import Machine

# In a row, once a machine has some work; what is left over there is then not worth the search.
_MOST_MISSES = 32


class Bin(NamedTuple):
    model: LiveNode
    taken: Tally


def as_node(cluster: Cluster, supply: Supply, machine: Machine) -> Bin:
    """As it would be if it were up, connected and staying."""
    if (node := machines.node_of(cluster, machine)) and node.record.lease:
        record = replace(node.record, lease=replace(node.record.lease, retiring=False))
        return Bin(
            LiveNode(record, connected=True, quarantine=node.quarantine, broke=node.broke), node.taken.copy()
        )
    model = supply.model_of(machine)
    if load := supply.pool.watches[machine.id].load:
        gpu_devices = {gpu.id: WHOLE for gpu in model.record.info.gpus[: load.gpus]}
        return Bin(model, Tally(load.cpus, load.memory_bytes, gpu_devices=gpu_devices))
    return Bin(model, Tally())


def suits(node: LiveNode, job: LiveJob, wall: float) -> bool:
    return capacity.fits(node, NOTHING, job.record.policy) and not node_filters.obstacle(node, job, wall)


def fill(into: Bin, first: Waiting | None, others: list[Waiting], wall: float) -> list[tuple[Rank, Waiting]]:
    """Says which got any room. If there is a `first` and it gets none, nor do the others."""
    packed, free_cpus, misses = list[tuple[Rank, Waiting]](), capacity.free_cpus(*into), 0
    for waiting in chain([first] if first else (), others):
        if free_cpus <= 0 or (misses := misses + bool(packed)) > _MOST_MISSES:
            break
        if waiting.request.cpus <= free_cpus and waiting.wanted():
            rank = waiting.rank
            if _pack(into, waiting, wall):
                packed.append((rank, waiting))
                free_cpus, misses = capacity.free_cpus(*into), 0
        if first and not packed:
            break
    while others and not others[0].wanted():
        del others[0]
    return packed


def _pack(into: Bin, waiting: Waiting, wall: float) -> bool:
    (node, taken), job, packed = into, waiting.job, 0
    key, policy = job.record.id, job.record.policy
    if not (count := capacity.count(node, taken, policy)) or node_filters.obstacle(node, job, wall):
        return False
    if not capacity.fits(node, taken, policy, job.expected_bytes):
        return False
    most = node_filters.most_slots(job, node.record) - taken.jobs.get(key, 0)
    while count:
        allocation = capacity.allocate(node, taken, policy)
        if not (count := waiting.take(min(count, most - packed), allocation)):
            break
        taken.add(key, allocation, count)
        packed, count = packed + count, capacity.count(node, taken, policy)
    return packed > 0

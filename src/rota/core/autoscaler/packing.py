"""Filling one machine with waiting work, to find out how much of it the machine would take. Nothing is placed.

It uses placement's checks, but counts equal slots in one go, where placement grants them one by one.
"""

from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.autoscaler import machines
from rota.core.autoscaler.pool_supply import Supply
from rota.core.autoscaler.waiting_work import Waiting
from rota.core.fit import capacity, feasibility, node_filters
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.scheduling_classes import Rank
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import WHOLE
from rota.model.cluster.pools import Machine

# In a row, once a machine has some work; what is left over there is then not worth the search.
_MOST_MISSES = 32


class Bin(NamedTuple):
    node: LiveNode
    taken: Tally


def as_bin(cluster: Cluster, supply: Supply, machine: Machine) -> Bin:
    """As it would be if it were up, connected and staying."""
    node = machines.node_of(cluster, machine)
    if node and node.record.lease:
        record = replace(node.record, lease=replace(node.record.lease, retiring=False))
        staying = LiveNode(record, connected=True, quarantine=node.quarantine, over_budget=node.over_budget)
        staying.filled_disk_bytes = node.filled_disk_bytes
        return Bin(staying, node.taken.copy())
    model = supply.model_of(machine)
    load = supply.pool.watches[machine.id].load
    if not load:
        return Bin(model, Tally())
    gpu_devices = {gpu.id: WHOLE for gpu in model.record.info.gpus[: load.gpus]}
    return Bin(model, Tally(load.cpus, load.memory_bytes, gpu_devices=gpu_devices))


def fill(into: Bin, first: Waiting | None, others: list[Waiting], wall: float) -> list[tuple[Rank, Waiting]]:
    """Says which got any slot, and the rank of the job that did. If `first` gets none, nor do the others.

    It drops from the front of `others` what wants no more, so that the next machine need not look at that.
    """
    packed: list[tuple[Rank, Waiting]] = []
    free_cpus = capacity.free_cpus(into.node, into.taken)
    misses = 0
    for waiting in chain([first] if first else (), others):
        if free_cpus <= 0 or misses >= _MOST_MISSES:
            break
        if packed:
            misses += 1
        if waiting.request.cpus <= free_cpus and waiting.wanted():
            rank = waiting.rank
            if _pack(into, waiting, wall):
                packed.append((rank, waiting))
                free_cpus = capacity.free_cpus(into.node, into.taken)
                misses = 0
        if first and not packed:
            break
    while others and not others[0].wanted():
        del others[0]
    return packed


def fill_together(bins: list[Bin], waiting: Waiting, wall: float) -> Rank | None:
    """With tasks that each need several of these. Gives the rank of the first job that got any."""
    rank = None
    count = waiting.request.node_count
    while waiting.wanted():
        job = waiting.job
        with_room = [into for into in bins if _has_room(into, job, wall)]
        if len(with_room) < count:
            break
        rank = rank or waiting.rank
        for node, taken in with_room[:count]:
            each = capacity.allocate(node, taken, job.groups.next)
            taken.add(job.record.id, each)
        waiting.take(1, capacity.on_all_nodes(each, waiting.request))
    return rank


def _has_room(into: Bin, job: LiveJob, wall: float) -> bool:
    node, taken = into
    most = node_filters.most_slots(job, job.groups.next, node.record)
    return taken.jobs.get(job.record.id, 0) < most and feasibility.can_start(node, taken, job, wall)


def _pack(into: Bin, waiting: Waiting, wall: float) -> bool:
    node, taken = into
    job = waiting.job
    group = job.groups.on(node.record.name)
    fitting = capacity.count(node, taken, group)
    if not (fitting and waiting.may_run_on(node) and feasibility.can_start(node, taken, job, wall)):
        return False
    allowed = node_filters.most_slots(job, group, node.record) - taken.jobs.get(job.record.id, 0)
    packed = 0
    while fitting:
        allocation = capacity.allocate(node, taken, group)
        count = waiting.take(min(fitting, allowed - packed), allocation)
        if not count:
            break
        taken.add(job.record.id, allocation, count)
        packed += count
        fitting = capacity.count(node, taken, group)
    return packed > 0

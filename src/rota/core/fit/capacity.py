"""Whether a request fits beside what is taken on a node, and what it would be allotted there."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.state.live import LiveNode
from rota.core.state.totals import Tally
from rota.model import reasons
from rota.model.cluster.nodes import WHOLE, Allocation, Gpu
from rota.model.jobs.job import JobPolicy, Resources


def free_cpus(node: LiveNode, taken: Tally) -> int:
    return 0 if taken.exclusive else node.record.cpus - taken.cpus


def shortfalls(
    node: LiveNode, taken: Tally, policy: JobPolicy, expected_bytes: int = 0
) -> Iterator[reasons.Lack]:
    """`expected_bytes` is for a job that books no memory."""
    record, request = node.record, policy.request
    if policy.constraints.exclusive and taken.jobs:
        yield reasons.NotEmpty(record.name, len(taken.jobs))
    elif (cpus := free_cpus(node, taken)) < request.cpus:
        yield reasons.NoCapacity("cpus", request.cpus, cpus, record.name)
    needed = request.memory_bytes or node.needed_bytes(expected_bytes)
    if (memory := record.memory_bytes - taken.memory_bytes) < needed:
        yield reasons.NoCapacity(
            "memory_bytes", needed, memory, record.name, not request.memory_bytes, node.unbooked_bytes
        )
    if request.wants_gpus and not _gpu_devices(node, taken, request):
        left = [WHOLE - taken.gpu_devices.get(gpu.id, 0) for gpu in _usable(node, request)]
        free = left.count(WHOLE) if (request.gpus or 0) >= 1 else max(left, default=0) / WHOLE
        yield reasons.NoGpus(request.gpus, request.gpu_memory_bytes, free, record.name, len(node.busy_gpus))


def fits(node: LiveNode, taken: Tally, policy: JobPolicy, expected_bytes: int = 0) -> bool:
    has_cpus = free_cpus(node, taken) >= policy.request.cpus
    return has_cpus and next(shortfalls(node, taken, policy, expected_bytes), None) is None


def count(node: LiveNode, taken: Tally, policy: JobPolicy) -> int:
    """How many slots fit that `allot` would make alike. Those with cards differ, and so go one at a time."""
    request = policy.request
    if request.wants_gpus or policy.constraints.exclusive:
        return int(fits(node, taken, policy))
    most = free_cpus(node, taken) // request.cpus
    if request.memory_bytes:
        most = min(most, (node.record.memory_bytes - taken.memory_bytes) // request.memory_bytes)
    return max(most, 0)


def allocate(node: LiveNode, taken: Tally, policy: JobPolicy) -> Allocation:
    """It must fit. The cost is left to `shares`."""
    request, exclusive = policy.request, policy.constraints.exclusive
    if exclusive and policy.constraints.every_gpu:
        request = replace(request, gpus=len(_usable(node, request)))
    gpu_devices = _gpu_devices(node, taken, request) if request.wants_gpus else []
    return Allocation(
        node.record.cpus if exclusive else request.cpus,
        request.memory_bytes or 0,
        tuple(gpu.id for gpu in gpu_devices),
        _parts(gpu_devices[0], request) if gpu_devices else 0,
        exclusive,
    )


def has_room(node: LiveNode, taken: Tally, allocation: Allocation) -> bool:
    """For these very cards, as a slot that is to stay needs."""
    return (
        allocation.cpus <= free_cpus(node, taken)
        and allocation.memory_bytes <= node.record.memory_bytes - taken.memory_bytes
        and not (allocation.exclusive and taken.jobs)
        and all(
            taken.gpu_devices.get(gpu, 0) + allocation.gpu_shares <= WHOLE for gpu in allocation.gpu_devices
        )
    )


def _gpu_devices(node: LiveNode, taken: Tally, request: Resources) -> list[Gpu]:
    """The fullest that do, and of those the smallest, so that whole and large cards stay free."""
    count = math.ceil(request.gpus or 1)
    found = [
        g for g in _usable(node, request) if taken.gpu_devices.get(g.id, 0) + _parts(g, request) <= WHOLE
    ]
    found.sort(key=lambda gpu: (-taken.gpu_devices.get(gpu.id, 0), gpu.memory_bytes or 0))
    return found[:count] if len(found) >= count else []


def _usable(node: LiveNode, request: Resources) -> list[Gpu]:
    return [gpu for gpu in large_enough(node.record.info.gpus, request) if gpu.id not in node.busy_gpus]


def large_enough(gpus: tuple[Gpu, ...], request: Resources) -> list[Gpu]:
    return [gpu for gpu in gpus if (gpu.memory_bytes or 0) >= (request.gpu_memory_bytes or 0)]


def _parts(gpu: Gpu, request: Resources) -> int:
    asked = int(min(request.gpus or 0, 1) * WHOLE + 1e-6)  # rounded down, so that three thirds fit
    if request.gpu_memory_bytes and gpu.memory_bytes:
        return max(asked, -(-request.gpu_memory_bytes * WHOLE // gpu.memory_bytes))
    return asked

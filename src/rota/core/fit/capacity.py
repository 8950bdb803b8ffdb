"""Whether a request fits beside what is taken on a node, and what it would be allocated there.

`taken` is given apart from the node, so that the same checks serve for the node as it is, as it is when empty,
and as a pass or a forecast imagines it.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.task_groups import Requirements, TaskGroup
from rota.core.state.totals import NOTHING, Tally
from rota.model import reasons
from rota.model.cluster.nodes import WHOLE, Allocation, Gpu, Node
from rota.model.jobs.job import Resources

_NONE = Allocation(0)


def free_cpus(node: LiveNode, taken: Tally) -> int:
    return 0 if taken.exclusive else node.record.cpus - taken.cpus


def free_bytes(node: LiveNode, taken: Tally) -> int:
    return node.record.memory_bytes - taken.memory_bytes


def free_disk_bytes(node: LiveNode, taken: Tally) -> int:
    return (node.record.info.disk_bytes or 0) - node.filled_disk_bytes - taken.disk_bytes


def kept_for_shells(node: LiveNode, taken: Tally, needs: Requirements) -> Allocation:
    """What such a task must leave free. Preemptible tasks may have that room, since a shell can stop them."""
    record = node.record
    if not record.shell_cpus or needs.interactive or needs.request.preemptible:
        return _NONE
    room = _room_for_shells(node, taken)
    borrowed = taken.preemptible or NOTHING
    return Allocation(max(room.cpus - borrowed.cpus, 0), max(room.memory_bytes - borrowed.memory_bytes, 0))


def is_shell_in_its_room(node: LiveNode, taken: Tally, allocation: Allocation) -> bool:
    """Then it takes nothing that other jobs could have."""
    if not allocation.interactive or allocation.gpu_devices or allocation.disk_bytes:
        return False
    room = _room_for_shells(node, taken)
    return allocation.cpus <= room.cpus and allocation.memory_bytes <= room.memory_bytes


def _room_for_shells(node: LiveNode, taken: Tally) -> Allocation:
    shells = taken.interactive or NOTHING
    cpus = node.record.shell_cpus - shells.cpus
    return Allocation(cpus, max(node.record.shell_bytes - shells.memory_bytes, 0)) if cpus > 0 else _NONE


def shortfalls(
    node: LiveNode, taken: Tally, needs: Requirements, expected_bytes: int = 0
) -> Iterator[reasons.Lack]:
    """`expected_bytes` is for a task that books no memory."""
    name = node.record.name
    request = needs.request
    kept = kept_for_shells(node, taken, needs)
    cpus = free_cpus(node, taken) - kept.cpus
    needed_cpus = node.record.cpus if kept.cpus and needs.constraints.exclusive else request.cpus
    if needs.constraints.exclusive and taken.jobs:
        yield reasons.NotEmpty(name, len(taken.jobs))
    elif cpus < needed_cpus:
        yield reasons.NoCapacity("cpus", needed_cpus, cpus, name, for_shells=kept.cpus > 0)

    needed_bytes = request.memory_bytes or node.needed_bytes(expected_bytes)
    memory_bytes = free_bytes(node, taken) - kept.memory_bytes
    if memory_bytes < needed_bytes:
        is_guess = not request.memory_bytes
        yield reasons.NoCapacity(
            "memory_bytes",
            needed_bytes,
            memory_bytes,
            name,
            is_guess,
            node.unbooked_bytes,
            for_shells=kept.cpus > 0,
        )

    if request.disk_bytes and (disk_bytes := free_disk_bytes(node, taken)) < request.disk_bytes:
        yield reasons.NoCapacity(
            "disk_bytes", request.disk_bytes, disk_bytes, name, unbooked_bytes=node.filled_disk_bytes
        )

    if request.wants_gpus and not _choose_gpus(node, taken, request):
        left = [_free_parts(taken, gpu.id) for gpu in _usable_gpus(node, request)]
        wants_whole = (request.gpus or 0) >= 1
        free = left.count(WHOLE) if wants_whole else max(left, default=0) / WHOLE
        unfit = unfit_mig_instances(node.record.info.gpus, request)
        yield reasons.NoGpus(request.gpus, request.gpu_memory_bytes, free, name, len(node.busy_gpus), unfit)


def fits(node: LiveNode, taken: Tally, needs: Requirements, expected_bytes: int = 0) -> bool:
    if free_cpus(node, taken) < needs.request.cpus:  # the usual answer, without putting it into a reason
        return False
    return next(shortfalls(node, taken, needs, expected_bytes), None) is None


def count(node: LiveNode, taken: Tally, needs: Requirements) -> int:
    """How many slots fit that `allocate` would make alike. Those with GPUs differ, and so go one at a time."""
    request = needs.request
    if request.wants_gpus or needs.constraints.exclusive:
        return 1 if fits(node, taken, needs) else 0
    kept = kept_for_shells(node, taken, needs)
    most = (free_cpus(node, taken) - kept.cpus) // request.cpus
    if request.memory_bytes:
        most = min(most, (free_bytes(node, taken) - kept.memory_bytes) // request.memory_bytes)
    if request.disk_bytes:
        most = min(most, free_disk_bytes(node, taken) // request.disk_bytes)
    return max(most, 0)


def count_when_empty(node: Node, needs: Requirements) -> int:
    """How many slots the whole node holds."""
    empty = LiveNode(node)
    taken = Tally()
    slots = 0
    while fitting := count(empty, taken, needs):
        taken.add(0, allocate(empty, taken, needs), fitting)
        slots += fitting
    return slots


def allocate(node: LiveNode, taken: Tally, needs: Requirements) -> Allocation:
    """It must fit. The cost is left to `fair_share`."""
    request = needs.request
    exclusive = needs.constraints.exclusive
    if exclusive and needs.constraints.every_gpu:
        usable = _usable_gpus(node, request)
        whole = sum(not gpu.is_mig for gpu in usable)
        request = replace(request, gpus=whole or min(len(usable), 1))
    gpus = _choose_gpus(node, taken, request) if request.wants_gpus else []
    allocation = Allocation(
        cpus=request.cpus,
        memory_bytes=request.memory_bytes or 0,
        gpu_devices=tuple(gpu.id for gpu in gpus),
        gpu_shares=_needed_parts(gpus[0], request) if gpus else 0,
        preemptible=request.preemptible,
        doublings=needs.doublings if isinstance(needs, TaskGroup) else 0,
        node_rank=0 if request.nodes else None,
        disk_bytes=request.disk_bytes or 0,
        interactive=needs.interactive,
    )
    return with_whole_node(allocation, node.record) if exclusive else allocation


def with_whole_node(allocation: Allocation, node: Node) -> Allocation:
    return replace(
        allocation,
        cpus=node.cpus,
        exclusive=True,
        node_bytes=node.memory_bytes,
        unused_gpu_parts=len(node.info.gpus) * WHOLE - allocation.gpu_parts,
    )


def least_allocation(request: Resources) -> Allocation:
    """What the request takes on any nodes, for judging it before they are chosen."""
    each = Allocation(request.cpus, request.memory_bytes or 0, preemptible=request.preemptible)
    if request.wants_gpus:
        each = replace(each, gpu_devices=("",), gpu_shares=max(_parts_of(request.gpus or 0), 1))
    return on_all_nodes(each, request)


def whole_nodes(node: Node, request: Resources) -> Allocation:
    """What an exclusive task takes, if all its nodes are like this one."""
    return on_all_nodes(with_whole_node(Allocation(0, preemptible=request.preemptible), node), request)


def on_all_nodes(each: Allocation, request: Resources) -> Allocation:
    """For limits, which count every node of a task."""
    if (nodes := request.node_count) == 1:
        return each
    return replace(
        each,
        cpus=nodes * each.cpus,
        memory_bytes=nodes * each.memory_bytes,
        node_bytes=nodes * each.node_bytes,
        gpu_shares=nodes * each.gpu_shares,
        unused_gpu_parts=nodes * each.unused_gpu_parts,
    )


def as_counted(node: LiveNode, job: LiveJob, allocation: Allocation) -> Allocation:
    """With the memory that a new slot is taken to need, if it books none."""
    if allocation.memory_bytes:
        return allocation
    return replace(allocation, memory_bytes=node.needed_bytes(job.expected_bytes) or 1)


def for_limits(node: LiveNode, job: LiveJob, allocation: Allocation) -> Allocation:
    """What a task would count for that had this here, and the same on its other nodes."""
    return on_all_nodes(as_counted(node, job, allocation), job.groups.on(node.record.name).request)


def can_keep(node: LiveNode, taken: Tally, needs: Requirements, allocation: Allocation) -> bool:
    """Whether a slot that exists fits beside what is taken. Unlike a request, it needs the very GPUs that it has."""
    kept = kept_for_shells(node, taken, needs)
    return (
        allocation.cpus <= free_cpus(node, taken) - kept.cpus
        and allocation.memory_bytes <= free_bytes(node, taken) - kept.memory_bytes
        and (not allocation.disk_bytes or allocation.disk_bytes <= free_disk_bytes(node, taken))
        and not (allocation.exclusive and taken.jobs)
        and all(allocation.gpu_shares <= _free_parts(taken, gpu) for gpu in allocation.gpu_devices)
    )


def suitable(gpus: tuple[Gpu, ...], request: Resources) -> list[Gpu]:
    large = [gpu for gpu in gpus if (gpu.memory_bytes or 0) >= (request.gpu_memory_bytes or 0)]
    return [gpu for gpu in large if not gpu.is_mig] if (request.gpus or 0) > 1 else large


def unfit_mig_instances(gpus: tuple[Gpu, ...], request: Resources) -> int:
    return sum(gpu.is_mig for gpu in gpus) if (request.gpus or 0) > 1 else 0


def _choose_gpus(node: LiveNode, taken: Tally, request: Resources) -> list[Gpu]:
    """The fullest that do, and of those the smallest, so that whole and large GPUs stay free. None if too few do."""
    count = math.ceil(request.gpus or 1)
    usable = _usable_gpus(node, request)
    found = [gpu for gpu in usable if _needed_parts(gpu, request) <= _free_parts(taken, gpu.id)]
    found.sort(key=lambda gpu: (_free_parts(taken, gpu.id), gpu.memory_bytes or 0))
    return found[:count] if len(found) >= count else []


def _usable_gpus(node: LiveNode, request: Resources) -> list[Gpu]:
    return [gpu for gpu in suitable(node.record.info.gpus, request) if gpu.id not in node.busy_gpus]


def _free_parts(taken: Tally, gpu: str) -> int:
    return WHOLE - taken.gpu_devices.get(gpu, 0)


def _needed_parts(gpu: Gpu, request: Resources) -> int:
    asked = _parts_of(min(request.gpus or 0, 1))
    if not (request.gpu_memory_bytes and gpu.memory_bytes):
        return asked
    for_memory, rest = divmod(request.gpu_memory_bytes * WHOLE, gpu.memory_bytes)
    return max(asked, for_memory + 1 if rest else for_memory)


def _parts_of(gpus: float) -> int:
    """Rounded down, so that three thirds fit."""
    return int(gpus * WHOLE + 1e-6)

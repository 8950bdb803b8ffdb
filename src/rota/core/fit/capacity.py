"""Whether a request fits beside what is taken on a node, and what it would be allotted there."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.state.cluster import LiveNode
from rota.core.state.totals import Tally
from rota.model import reasons
from rota.model.cluster.nodes import WHOLE, Allotment, Gpu
from rota.model.jobs.job import Request, Terms


def free_cpus(node: LiveNode, taken: Tally) -> int:
    return 0 if taken.exclusive else node.record.cpus - taken.cpus


def shortfalls(node: LiveNode, taken: Tally, terms: Terms, expected_bytes: int = 0) -> Iterator[reasons.Lack]:
    """`expected_bytes` is for a job that books no memory."""
    record, request = node.record, terms.request
    if terms.where.exclusive and taken.jobs:
        yield reasons.NotEmpty(record.name, len(taken.jobs))
    elif (cpus := free_cpus(node, taken)) < request.cpus:
        yield reasons.NoRoom("cpus", request.cpus, cpus, record.name)
    needed = request.memory_bytes or node.needed_bytes(expected_bytes)
    if (memory := record.memory_bytes - taken.memory_bytes) < needed:
        yield reasons.NoRoom(
            "memory_bytes", needed, memory, record.name, not request.memory_bytes, node.unbooked_bytes
        )
    if request.wants_gpus and not _cards(node, taken, request):
        left = [WHOLE - taken.cards.get(gpu.id, 0) for gpu in _usable(node, request)]
        free = left.count(WHOLE) if (request.gpus or 0) >= 1 else max(left, default=0) / WHOLE
        yield reasons.NoGpus(request.gpus, request.gpu_memory_bytes, free, record.name, len(node.busy_gpus))


def fits(node: LiveNode, taken: Tally, terms: Terms, expected_bytes: int = 0) -> bool:
    has_cpus = free_cpus(node, taken) >= terms.request.cpus
    return has_cpus and next(shortfalls(node, taken, terms, expected_bytes), None) is None


def count(node: LiveNode, taken: Tally, terms: Terms) -> int:
    """How many slots fit that `allot` would make alike. Those with cards differ, and so go one at a time."""
    request = terms.request
    if request.wants_gpus or terms.where.exclusive:
        return int(fits(node, taken, terms))
    most = free_cpus(node, taken) // request.cpus
    if request.memory_bytes:
        most = min(most, (node.record.memory_bytes - taken.memory_bytes) // request.memory_bytes)
    return max(most, 0)


def allot(node: LiveNode, taken: Tally, terms: Terms) -> Allotment:
    """It must fit. The cost is left to `shares`."""
    request, exclusive = terms.request, terms.where.exclusive
    if exclusive and terms.where.every_gpu:
        request = replace(request, gpus=len(_usable(node, request)))
    cards = _cards(node, taken, request) if request.wants_gpus else []
    return Allotment(
        node.record.cpus if exclusive else request.cpus,
        request.memory_bytes or 0,
        tuple(gpu.id for gpu in cards),
        _parts(cards[0], request) if cards else 0,
        exclusive,
    )


def has_room(node: LiveNode, taken: Tally, allotment: Allotment) -> bool:
    """For these very cards, as a slot that is to stay needs."""
    return (
        allotment.cpus <= free_cpus(node, taken)
        and allotment.memory_bytes <= node.record.memory_bytes - taken.memory_bytes
        and not (allotment.exclusive and taken.jobs)
        and all(taken.cards.get(card, 0) + allotment.card_parts <= WHOLE for card in allotment.cards)
    )


def _cards(node: LiveNode, taken: Tally, request: Request) -> list[Gpu]:
    """The fullest that do, and of those the smallest, so that whole and large cards stay free."""
    count = math.ceil(request.gpus or 1)
    found = [g for g in _usable(node, request) if taken.cards.get(g.id, 0) + _parts(g, request) <= WHOLE]
    found.sort(key=lambda gpu: (-taken.cards.get(gpu.id, 0), gpu.memory_bytes or 0))
    return found[:count] if len(found) >= count else []


def _usable(node: LiveNode, request: Request) -> list[Gpu]:
    return [gpu for gpu in large_enough(node.record.offer.gpus, request) if gpu.id not in node.busy_gpus]


def large_enough(gpus: tuple[Gpu, ...], request: Request) -> list[Gpu]:
    return [gpu for gpu in gpus if (gpu.memory_bytes or 0) >= (request.gpu_memory_bytes or 0)]


def _parts(gpu: Gpu, request: Request) -> int:
    asked = int(min(request.gpus or 0, 1) * WHOLE + 1e-6)  # rounded down, so that three thirds fit
    if request.gpu_memory_bytes and gpu.memory_bytes:
        return max(asked, -(-request.gpu_memory_bytes * WHOLE // gpu.memory_bytes))
    return asked

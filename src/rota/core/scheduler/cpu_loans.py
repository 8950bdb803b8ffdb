"""A task that waits in rota lends its CPUs to the jobs that it submitted, and to those that it waits for.
A job that is wider than that borrows from its owner's other waiting tasks too, where they would otherwise deadlock.

A borrowed CPU is named by the slot that first took it from the node. Of the slots that hold it, the oldest is counted
for it, and the newest may use it or lend it on. So loans follow from the stored allotments alone, and outlast a restart
and any lender. Who waits is not stored, since waiting clients come back and say so again.

A loan is never called in. If a lender stops waiting, the borrower's task ends as usual, and its slot gets no other.
"""

from collections.abc import Collection, Container, Iterable

from msgspec.structs import replace

from rota.core.fit import user_limits
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation, Cpu


def ancestors(cluster: Cluster, parent: LiveSlot) -> tuple[int, ...]:
    """For a job that is submitted from this slot."""
    return parent.record.id, *(key for key in parent.job.record.ancestors if key in cluster.slots)


def set_waits(cluster: Cluster, slot: LiveSlot, jobs: frozenset[int]) -> None:
    if jobs == slot.awaits:
        return
    cluster.note_waits(slot, jobs)
    cluster.replan = True
    if not is_waiting(cluster, slot):
        for borrower in _holders(slot):
            cluster.change_job(borrower.job)
        if any(user_limits.is_limited(slot.job.user, queue.record) for queue in cluster.queues.values()):
            cluster.reconsider()  # it counts against its owner's limits again


def is_waiting(cluster: Cluster, slot: LiveSlot) -> bool:
    """An open Executor counts as waiting, so that its workers stay warm from one call to the next."""
    awaited = filter(None, map(cluster.jobs.get, slot.awaits))
    return bool(slot.batches) and any(job.tasks.unfinished or job.record.open for job in awaited)


def lenders(cluster: Cluster, job: LiveJob) -> list[LiveSlot]:
    """The nearest first."""
    if not cluster.waiting:
        return []
    keys = {*job.record.ancestors, *cluster.awaited.get(job.record.id, ())}
    found = (cluster.waiting[key] for key in sorted(keys, reverse=True) if key in cluster.waiting)
    own = [slot for slot in found if slot.lends_to(job) and is_waiting(cluster, slot)]
    return own + _neighbours(cluster, job, own) if job.record.policy.request.cpus > 1 else own


def _neighbours(cluster: Cluster, job: LiveJob, own: list[LiveSlot]) -> list[LiveSlot]:
    """Its owner's other waiting tasks, on nodes where it could otherwise never have enough CPUs."""
    return [
        slot
        for node in dict.fromkeys(slot.node for slot in own)
        if node.record.cpus - held_by_waiters(cluster, node, own).cpus < job.record.policy.request.cpus
        for slot in waiting_on(cluster, node)
        if slot not in own and slot.job.user is job.user and slot.job is not job
    ]


def spare(slot: LiveSlot, ignored: Container[int] = ()) -> list[Cpu]:
    """Those of its CPUs that it has not lent, or only to the ignored slots."""
    key, holders = slot.record.id, slot.node.holders
    return [
        cpu
        for cpu in slot.record.cpus
        if all(other <= key or other in ignored for other in holders.get(cpu, ()))
    ]


def must_give_way(cluster: Cluster, slot: LiveSlot) -> bool:
    """Whether it has lent a CPU that is in use, or has borrowed one from a task that no longer waits."""
    node, key = slot.node, slot.record.id
    for cpu in slot.record.cpus:
        holders = [node.slots[other] for other in node.holders.get(cpu, [key])]
        place = holders.index(slot)
        if place and not is_waiting(cluster, holders[place - 1]):
            return True
        if any(borrower.batches for borrower in holders[place + 1 :]):
            return True
    return False


def freed_by(slot: LiveSlot) -> Allocation:
    """If it went now. A CPU that it has lent stays with a borrower that uses it."""
    node, key = slot.node, slot.record.id
    if not node.holders:
        return slot.counted
    chains = (node.holders.get(cpu, [key]) for cpu in slot.record.cpus)
    cpus = sum(chain[0] == key and not any(node.slots[other].batches for other in chain) for chain in chains)
    return replace(slot.counted, cpus=cpus)


def with_loans(node: LiveNode, taken: Tally, lending: Collection[LiveSlot], cpus: int) -> Tally:
    """What is taken on the node, as a job sees it to which these slots there lend so many CPUs."""
    taken, lent = taken.copy(), set(lending)
    taken.cpus = min(taken.cpus, node.record.cpus) - cpus
    # Nor do they, or those that they have borrowed from, keep it off a node that one of them has alone.
    lent.update(other for slot in lending for other in _holders(slot) if other.record.id < slot.record.id)
    for slot in lent:
        if slot.record.job in taken.jobs:
            taken.add(slot.record.job, Allocation(0, exclusive=slot.counted.exclusive), -1)
    taken.exclusive = max(taken.exclusive, 0)
    return taken


def held_by_waiters(cluster: Cluster, node: LiveNode, lending: Collection[LiveSlot] = ()) -> Tally:
    """What will stay taken on the node however long a job waits, to which these slots lend."""
    taken, waiting = Tally(), waiting_on(cluster, node)
    for slot in waiting:
        taken.add(slot.record.job, slot.counted)
    taken.cpus = len({cpu for slot in waiting for cpu in slot.record.cpus})
    here = [slot for slot in lending if slot.node is node]
    return with_loans(node, taken, here, len(lendable(cluster, here)))


def lendable(cluster: Cluster, lending: Iterable[LiveSlot]) -> list[Cpu]:
    """What these slots can lend once the tasks that are not waiting have ended."""
    return [cpu for slot in lending for cpu in spare(slot, _working(cluster, slot))]


def waiting_on(cluster: Cluster, node: LiveNode) -> list[LiveSlot]:
    return [slot for slot in node.slots.values() if slot.awaits and is_waiting(cluster, slot)]


def _working(cluster: Cluster, slot: LiveSlot) -> set[int]:
    return {other.record.id for other in _holders(slot) if not is_waiting(cluster, other)}


def _holders(slot: LiveSlot) -> list[LiveSlot]:
    """The other slots that hold one of its CPUs."""
    node = slot.node
    if not node.holders:
        return []
    keys = {key for cpu in slot.record.cpus for key in node.holders.get(cpu, ())}
    return [node.slots[key] for key in sorted(keys) if key != slot.record.id]

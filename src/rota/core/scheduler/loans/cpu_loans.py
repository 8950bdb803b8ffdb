"""Who lends CPUs to whom. A task that waits in rota lends its CPUs to the jobs that it submitted or waits for.

A job that is wider than that borrows from its owner's other waiting tasks too, where they would otherwise deadlock.

A borrowed CPU is named by the slot that first took it from the node. Of the slots that hold it, the oldest is counted
for it, and the newest may use it or lend it on. So loans follow from the stored allocations alone, and outlast a
restart and any lender. Who waits is not stored, since waiting clients come back and say so again.

A loan is never called in. If a lender stops waiting, the borrower's task ends as usual, and its slot gets no other.
"""

from collections.abc import Collection, Container, Iterable

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation, Cpu


def ancestors(cluster: Cluster, parent: LiveSlot) -> tuple[int, ...]:
    """For a job that is submitted from this slot."""
    return parent.record.id, *(key for key in parent.job.record.ancestors if key in cluster.slots)


def set_waits(cluster: Cluster, slot: LiveSlot, jobs: frozenset[int]) -> None:
    """The slot's task waits for these jobs from now on."""
    if jobs == slot.awaits:
        return
    cluster.set_waits(slot, jobs)
    if not cluster.is_waiting(slot):
        for borrower in _sharers(slot):
            cluster.touch_job(borrower.job)


def lenders(cluster: Cluster, job: LiveJob) -> list[LiveSlot]:
    """The nearest first."""
    if not cluster.waiting:
        return []
    keys = {*job.record.ancestors, *cluster.awaited.get(job.record.id, ())}
    related = (cluster.waiting[key] for key in sorted(keys, reverse=True) if key in cluster.waiting)
    own = [slot for slot in related if slot.lends_to(job) and cluster.is_waiting(slot)]
    if job.groups.next.request.cpus == 1:
        return own
    return own + _neighbours(cluster, job, own)


def _neighbours(cluster: Cluster, job: LiveJob, own: list[LiveSlot]) -> list[LiveSlot]:
    """Its owner's other waiting tasks, on nodes where it could otherwise never have enough CPUs."""
    found = []
    for node in dict.fromkeys(slot.node for slot in own):
        most_cpus = node.record.cpus - held_by_waiters(cluster, node, own).cpus
        if most_cpus < job.groups.on(node.record.name).request.cpus:
            others = (slot for slot in waiting_on(cluster, node) if slot not in own)
            found += [slot for slot in others if slot.job.user is job.user and slot.job is not job]
    return found


def spare(slot: LiveSlot, ignored: Container[int] = ()) -> list[Cpu]:
    """Those of its CPUs that it has not lent, or only to the ignored slots."""
    key = slot.record.id
    return [
        cpu
        for cpu in slot.record.cpus
        if all(other <= key or other in ignored for other in slot.node.holders.get(cpu, ()))
    ]


def must_give_way(cluster: Cluster, slot: LiveSlot) -> bool:
    """Whether it has lent a CPU that is in use, or has borrowed one from a task that no longer waits."""
    for cpu in slot.record.cpus:
        holders = _holders(slot, cpu)
        place = holders.index(slot)
        if place > 0 and not cluster.is_waiting(holders[place - 1]):
            return True
        if any(borrower.batches for borrower in holders[place + 1 :]):
            return True
    return False


def freed_by(slot: LiveSlot) -> Allocation:
    """If it went now. A CPU that it has lent stays with a borrower that uses it."""
    if not slot.node.holders:
        return slot.counted
    cpus = 0
    for cpu in slot.record.cpus:
        holders = _holders(slot, cpu)
        if holders[0] is slot and not any(holder.batches for holder in holders[1:]):
            cpus += 1
    return replace(slot.counted, cpus=cpus)


def with_loans(node: LiveNode, taken: Tally, lending: Collection[LiveSlot], cpus: int) -> Tally:
    """What is taken on the node, as a job sees it to which these slots there lend so many CPUs."""
    taken = taken.copy()
    taken.cpus = min(taken.cpus, node.record.cpus) - cpus
    # Nor do they, or those that they have borrowed from, keep it off a node that one of them has alone.
    harmless = set(lending)
    for slot in lending:
        harmless.update(other for other in _sharers(slot) if other.record.id < slot.record.id)
    for slot in harmless:
        if slot.record.job in taken.jobs:
            taken.add(slot.record.job, Allocation(0, exclusive=slot.counted.exclusive), -1)
    taken.exclusive = max(taken.exclusive, 0)
    return taken


def held_by_waiters(cluster: Cluster, node: LiveNode, lending: Collection[LiveSlot] = ()) -> Tally:
    """What will stay taken on the node however long a job waits, to which these slots lend."""
    waiting = waiting_on(cluster, node)
    taken = Tally()
    for slot in waiting:
        taken.add(slot.record.job, slot.counted)
    taken.cpus = len({cpu for slot in waiting for cpu in slot.record.cpus})
    here = [slot for slot in lending if slot.node is node]
    return with_loans(node, taken, here, len(lendable(cluster, here)))


def lendable(cluster: Cluster, lending: Iterable[LiveSlot]) -> list[Cpu]:
    """What these slots can lend once the tasks that are not waiting have ended."""
    cpus = []
    for slot in lending:
        working = {other.record.id for other in _sharers(slot) if not cluster.is_waiting(other)}
        cpus += spare(slot, working)
    return cpus


def waiting_on(cluster: Cluster, node: LiveNode) -> list[LiveSlot]:
    return [slot for slot in node.slots.values() if slot.awaits and cluster.is_waiting(slot)]


def _holders(slot: LiveSlot, cpu: Cpu) -> list[LiveSlot]:
    """Of one of the slot's CPUs, oldest first."""
    node = slot.node
    return [node.slots[key] for key in node.holders.get(cpu, [slot.record.id])]


def _sharers(slot: LiveSlot) -> list[LiveSlot]:
    """The other slots that hold one of its CPUs."""
    node = slot.node
    if not node.holders:
        return []
    keys = {key for cpu in slot.record.cpus for key in node.holders.get(cpu, ())}
    return [node.slots[key] for key in sorted(keys) if key != slot.record.id]

"""Why a job that a task waits for may never start: what it needs is held by tasks that are themselves waiting."""

from collections.abc import Iterator

from msgspec.structs import replace

from rota.core.fit import capacity, feasibility, limit_checks
from rota.core.fit.holdings import Holdings
from rota.core.scheduler.loans import cpu_loans
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model import reasons
from rota.model.cluster.nodes import SlotRole


def find(cluster: Cluster, job: LiveJob, nodes: list[LiveNode]) -> list[reasons.Lack | reasons.OverLimit]:
    """What the job lacks on all of these nodes for as long as tasks wait there, if one of them waits for it."""
    lending = cpu_loans.lenders(cluster, job)
    if not lending:
        return []
    of_limits = _of_limits(cluster, job, lending) if limit_checks.scopes_of(cluster, job) else ()
    return [*of_limits, *_of_nodes(cluster, job, nodes, lending)]


def _of_limits(cluster: Cluster, job: LiveJob, lending: list[LiveSlot]) -> Iterator[reasons.OverLimit]:
    """Only on GPUs and memory, as the other limits leave waiting tasks out."""
    held = Holdings(cluster)
    for slot in cluster.slots.values():
        if slot in lending:
            held.imagine_shared(slot)
        elif slot.role is not SlotRole.SETUP:
            held.imagine(slot.job, slot.record.queue, slot.counted, -1)
    for _, over in limit_checks.over_limits(held, job, capacity.least_allocation(job.groups.next.request)):
        if over.what == "gpus" and over.held:
            yield replace(over, waiter=max(lending, key=lambda slot: slot.counted.gpu_parts).record.job)
        elif over.what == "memory_bytes" and over.held:
            yield replace(over, waiter=max(lending, key=lambda slot: slot.counted.memory_bytes).record.job)


def _of_nodes(
    cluster: Cluster, job: LiveJob, nodes: list[LiveNode], lending: list[LiveSlot]
) -> list[reasons.Lack]:
    found = []
    for node in nodes:
        if not feasibility.suits(node, job, cluster.wall):
            continue
        staying = cpu_loans.held_by_waiters(cluster, node, lending)
        lacks = list(capacity.shortfalls(node, staying, job.groups.on(node.record.name)))
        waiting = cpu_loans.waiting_on(cluster, node)
        if not lacks or not waiting:  # it can start there in the end
            return []
        found += [replace(lack, waiter=_holder(lack, waiting, lending).record.job) for lack in lacks]
    return found


def _holder(lack: reasons.Lack, waiting: list[LiveSlot], lending: list[LiveSlot]) -> LiveSlot:
    if isinstance(lack, reasons.NoGpus):
        return max(waiting, key=lambda slot: slot.counted.gpu_parts)
    if isinstance(lack, reasons.NoCapacity) and lack.resource != "cpus":
        return max(waiting, key=lambda slot: getattr(slot.counted, lack.resource))
    return next((slot for slot in waiting if slot not in lending), waiting[0])

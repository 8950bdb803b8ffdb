"""The last phase of a pass, for jobs that tasks wait for and that got no free room in their turn.

Such a job borrows its lenders' CPUs, whoever is ahead, since nobody else could have those. Where they could never
run it, it also takes free ones. For those it passes a reservation only if that itself waits for waiting tasks. Its
owner's limits on CPUs and jobs are applied to their tasks that are not waiting.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rota.core.fit import capacity, node_filters, user_limits
from rota.core.scheduler import batching, cpu_loans
from rota.core.scheduler.queue_plan import Plan
from rota.core.state import scheduling_classes
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.totals import NOTHING, Tally
from rota.core.state.users import LiveUser
from rota.model import reasons
from rota.model.cluster.nodes import Allocation


class Borrowing:
    def __init__(
        self,
        plan: Plan,
        grant: Callable[[LiveJob, LiveNode, Allocation], None],
        feed: Callable[[LiveSlot], None],
    ) -> None:
        self._plan, self._cluster, self._grant, self._feed = plan, plan.cluster, grant, feed
        self._open = [node for node in plan.nodes if plan.free_cpus(node) > 0]

    def run(self) -> None:
        cluster, plan = self._cluster, self._plan
        for _, lender in sorted(cluster.waiting.items(), reverse=True):
            refused = set[object]()
            for job in self._borrowers(lender):
                sort = (
                    job.scheduling_class,
                    job.record.ancestors,
                    job.record.id in cluster.awaited and job.record.id,
                )
                while sort not in refused and job.can_start and plan.wants_more(job):
                    if not self._serve(job):
                        refused.add(sort)
                if not cpu_loans.spare(lender, plan.leaving):
                    break

    def _borrowers(self, lender: LiveSlot) -> list[LiveJob]:
        """In their owner's order."""
        cluster, queue = self._cluster, self._plan.queue.record.name
        if not (cpu_loans.is_waiting(cluster, lender) and cpu_loans.spare(lender, self._plan.leaving)):
            return []
        keys = {*cluster.descendants.get(lender.record.id, ()), *lender.awaits}
        found = (job for job in map(cluster.jobs.get, keys) if job and job.ticket)
        found = (job for job in found if job.record.policy.queue == queue and lender.lends_to(job))
        return sorted(found, key=lambda job: job.ticket or ())

    def _serve(self, job: LiveJob) -> bool:
        """Says whether it got a slot."""
        cluster, plan = self._cluster, self._plan
        if self._keep_one(job):
            return True
        lending = cpu_loans.lenders(cluster, job)
        theirs = [node for node in dict.fromkeys(slot.node for slot in lending) if self._suits(node, job)]
        homes = [node for node in theirs if _loans_could_do(cluster, job, node, lending)]
        nodes = homes or [*theirs, *(n for n in self._open if n not in theirs and self._suits(n, job))]
        for node in nodes:
            if allocation := self._offer(job, node, lending, loans_only=bool(homes), claiming=False):
                self._grant(job, node, allocation)
                self._served(job)
                return True
        for node in nodes if plan.leaving else ():
            leaving = [slot for slot in plan.leaving.values() if slot.node is node]
            if leaving and self._offer(job, node, lending, loans_only=bool(homes), claiming=True):
                plan.queue.claimants.add(job.record.id)
                for slot in (slot for slot in leaving if not slot.record.closing):
                    batching.release(cluster, slot)
                break
        return False

    def _keep_one(self, job: LiveJob) -> bool:
        plan = self._plan
        for slot in job.idle.values():
            node = slot.node
            if (
                slot.record.id in plan.leaving
                and not node_filters.obstacle(node, job, plan.now.wall, staying=True)
                and capacity.has_room(node, plan.taken(node), slot.counted)
                and self._may_take(job, node, slot.record.allocation, slot.counted.cpus)
            ):
                plan.keep(slot)
                self._feed(slot)
                self._served(job)
                return True
        return False

    def _served(self, job: LiveJob) -> None:
        job.apart = self._cluster.replan = True  # a node may have been reserved for it
        scheduling_classes.leave(job)
        if job.can_start:
            scheduling_classes.enter(self._cluster, job)

    def _suits(self, node: LiveNode, job: LiveJob) -> bool:
        return not node_filters.obstacle(node, job, self._plan.now.wall)

    def _offer(
        self, job: LiveJob, node: LiveNode, lending: list[LiveSlot], *, loans_only: bool, claiming: bool
    ) -> Allocation | None:
        plan, policy = self._plan, job.record.policy
        here = [slot for slot in lending if slot.node is node]
        cpus = [cpu for slot in here for cpu in cpu_loans.spare(slot, plan.leaving if claiming else ())]
        if loans_only and len(cpus) < policy.request.cpus:
            return None
        taken = plan.taken(node) if claiming else plan.taken_now(node)
        taken = cpu_loans.with_loans(node, taken, here, len(cpus))
        if not capacity.fits(node, taken, policy, _expected_bytes(job)):
            return None
        allocation = capacity.allocate(node, taken, policy)
        if allocation.cpus > capacity.free_cpus(node, taken):  # an exclusive job's are all of the node's
            return None
        borrowed = tuple(cpus[: allocation.cpus])
        allocation = replace(allocation, cost=plan.size.cost_on(node, allocation), borrowed=borrowed)
        return allocation if self._may_take(job, node, allocation, allocation.cpus - len(borrowed)) else None

    def _may_take(self, job: LiveJob, node: LiveNode, allocation: Allocation, free_cpus: int) -> bool:
        """`free_cpus` are those that it does not borrow."""
        plan, cluster = self._plan, self._cluster
        if user_limits.is_limited(job.user, plan.queue.record):
            held = job.user.held | {plan.queue.record.name: plan.held(job.user)}
            if any(_over_limits(cluster, job, held, allocation)):
                return False
        holds = [hold for hold in plan.queue.holds.get(node, ()) if hold.job is not job]
        if not holds or not (free_cpus or allocation.memory_bytes or allocation.gpu_devices):
            return True
        staying = cpu_loans.held_by_waiters(cluster, node)
        return not any(capacity.fits(node, staying, h.job.record.policy, h.job.expected_bytes) for h in holds)


def stuck(
    cluster: Cluster, job: LiveJob, nodes: list[LiveNode]
) -> Iterator[reasons.Lack | reasons.OverLimit]:
    """What the job lacks on all of these nodes for as long as tasks wait there, if one of them waits for it."""
    if not (lending := cpu_loans.lenders(cluster, job)):
        return
    policy, held = job.record.policy, dict[str, Tally]()
    for slot in lending:
        held.setdefault(slot.record.queue, Tally()).add(slot.record.job, slot.counted)
    user, queue = LiveUser(job.user.record, held), cluster.queues[policy.queue].record
    least = user_limits.least_allocation(policy.request)
    for over in user_limits.over_limits(user, queue, held.get(queue.name, NOTHING), job.record.id, least):
        if over.what == "gpus" and over.held:
            yield replace(over, waiter=next(slot.record.job for slot in lending if slot.counted.gpu_devices))
    found = []
    for node in nodes:
        if capacity.fits(node, NOTHING, policy) and not node_filters.obstacle(node, job, cluster.wall):
            lacks = list(capacity.shortfalls(node, cpu_loans.held_by_waiters(cluster, node, lending), policy))
            if not (lacks and (waiting := cpu_loans.waiting_on(cluster, node))):
                return
            found += [replace(lack, waiter=_holder(lack, waiting, lending).record.job) for lack in lacks]
    yield from found


def _holder(lack: reasons.Lack, waiting: list[LiveSlot], lending: list[LiveSlot]) -> LiveSlot:
    if isinstance(lack, reasons.NoGpus):
        return max(waiting, key=lambda slot: slot.counted.gpu_parts)
    if isinstance(lack, reasons.NoCapacity) and lack.resource == "memory_bytes":
        return max(waiting, key=lambda slot: slot.counted.memory_bytes)
    return max(waiting, key=lambda slot: slot not in lending)


def _loans_could_do(cluster: Cluster, job: LiveJob, node: LiveNode, lending: list[LiveSlot]) -> bool:
    policy, here = job.record.policy, [slot for slot in lending if slot.node is node]
    return (
        not policy.constraints.exclusive
        and len(cpu_loans.lendable(cluster, here)) >= policy.request.cpus
        and capacity.fits(node, cpu_loans.held_by_waiters(cluster, node, here), policy)
    )


def _expected_bytes(job: LiveJob) -> int:
    """A guess must not keep the job from running at all, as its lenders would wait for ever."""
    return job.expected_bytes if job.busy else 0


def _over_limits(
    cluster: Cluster, job: LiveJob, held: dict[str, Tally], more: Allocation
) -> Iterator[reasons.OverLimit]:
    working = {name: tally.copy() for name, tally in held.items()}
    for slot in cluster.waiting.values():
        if slot.job.user is job.user and cpu_loans.is_waiting(cluster, slot):
            working[slot.record.queue].add(
                slot.record.job, Allocation(len(cpu_loans.spare(slot, cluster.spare))), -1
            )
    queue = cluster.queues[job.record.policy.queue].record
    return user_limits.over_limits(
        LiveUser(job.user.record, working), queue, working[queue.name], job.record.id, more
    )

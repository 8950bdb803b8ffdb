"""The phase of a pass for jobs that tasks wait for, and that got no free capacity in their turn.

Such a job borrows its lenders' CPUs, whoever is ahead, since nobody else could have those. Where they could never
run it, it also takes free ones. For those it passes a reservation only if that itself waits for waiting tasks. Its
limits on CPUs and jobs are applied to the tasks that are not waiting.
"""

from msgspec.structs import replace

from rota.core.fit import capacity, feasibility, limit_checks, node_filters, peers
from rota.core.fit.holdings import Holdings
from rota.core.scheduler import grants
from rota.core.scheduler.loans import cpu_loans
from rota.core.scheduler.queue_plan import Place, Plan
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.cluster.nodes import Allocation


class Borrowing:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cluster = plan.cluster
        self._open = [node for node in plan.nodes if plan.free_cpus(node) > 0]

    def run(self) -> None:
        """The newest lenders go first, so that a tree of tasks is finished from its leaves."""
        for _, lender in sorted(self._cluster.waiting.items(), reverse=True):
            refused = set[object]()
            for job in self._borrowers(lender):
                kind = self._kind(job)
                while kind not in refused and job.can_start and self._plan.wants_more(job):
                    if not self._serve(job):
                        refused.add(kind)
                if not cpu_loans.spare(lender, self._plan.leaving):
                    break

    def _kind(self, job: LiveJob) -> object:
        """What jobs share that need the same and have the same lenders. If one gets nothing, so do the others."""
        if job.record.id in self._cluster.awaited:
            return job
        return job.scheduling_class, job.record.ancestors

    def _borrowers(self, lender: LiveSlot) -> list[LiveJob]:
        """In their owner's order."""
        cluster = self._cluster
        if not (cluster.is_waiting(lender) and cpu_loans.spare(lender, self._plan.leaving)):
            return []
        keys = {*cluster.descendants.get(lender.record.id, ()), *lender.awaits}
        queues = self._plan.group.queues
        entries = [
            job.entry
            for job in map(cluster.jobs.get, keys)
            if job and job.entry and job.record.policy.queue in queues and lender.lends_to(job)
        ]
        return [cluster.jobs[entry.job] for entry in sorted(entries)]

    def _serve(self, job: LiveJob) -> bool:
        """Says whether it got a slot."""
        if not (self._keep_one(job) or self._start_one(job)):
            return False
        self._cluster.leave_line(job)  # since a node may have been reserved for it in its turn
        self._plan.queue_of(job).note_served(self._cluster.jobs, job)
        return True

    def _keep_one(self, job: LiveJob) -> bool:
        plan = self._plan
        for slot in job.idle.values():
            if (
                plan.can_keep(slot)
                and job.has_work_for(slot)
                and not node_filters.obstacle(slot.node, job, plan.now.wall, staying=True)
                and self._may_take(job, slot.node, slot.record.allocation, slot.counted.cpus)
            ):
                grants.keep(plan, slot)
                return True
        return False

    def _start_one(self, job: LiveJob) -> bool:
        plan = self._plan
        lending = cpu_loans.lenders(self._cluster, job)
        if job.groups.next.request.node_count > 1:
            return self._start_wide(job, lending)
        theirs = [node for node in dict.fromkeys(slot.node for slot in lending) if self._is_usable(node, job)]
        nodes = [node for node in theirs if self._loans_could_do(job, node, lending)]
        loans_only = bool(nodes)
        if not loans_only:
            nodes = theirs + [
                node for node in self._open if node not in theirs and self._is_usable(node, job)
            ]
        for node in nodes:
            if allocation := self._try(job, node, lending, loans_only=loans_only, claiming=False):
                grants.grant(plan, job, [Place(node, allocation)])
                return True
        for node in nodes if plan.leaving else ():
            leaving = [slot for slot in plan.leaving.values() if slot.node is node]
            if leaving and self._try(job, node, lending, loans_only=loans_only, claiming=True):
                plan.group.claimants[job.record.id] += 1
                for slot in leaving:
                    if not slot.record.closing:
                        self._cluster.release_slot(slot)
                break
        return False

    def _start_wide(self, job: LiveJob, lending: list[LiveSlot]) -> bool:
        count = job.groups.next.request.node_count
        nodes = dict.fromkeys([*(slot.node for slot in lending), *self._open])
        for group in peers.groups((node for node in nodes if self._is_usable(node, job)), least=count):
            tried = (
                (node, self._try(job, node, lending, loans_only=False, claiming=False)) for node in group
            )
            places = [Place(node, allocation) for node, allocation in tried if allocation][:count]
            if len(places) == count:
                grants.grant(self._plan, job, places)
                return True
        return False

    def _is_usable(self, node: LiveNode, job: LiveJob) -> bool:
        return not node_filters.obstacle(node, job, self._plan.now.wall)

    def _loans_could_do(self, job: LiveJob, node: LiveNode, lending: list[LiveSlot]) -> bool:
        """Once the tasks there that are not waiting have ended."""
        group = job.groups.on(node.record.name)
        here = [slot for slot in lending if slot.node is node]
        return (
            not group.constraints.exclusive
            and len(cpu_loans.lendable(self._cluster, here)) >= group.request.cpus
            and capacity.fits(node, cpu_loans.held_by_waiters(self._cluster, node, here), group)
        )

    def _try(
        self, job: LiveJob, node: LiveNode, lending: list[LiveSlot], *, loans_only: bool, claiming: bool
    ) -> Allocation | None:
        plan = self._plan
        group = job.groups.on(node.record.name)
        here = [slot for slot in lending if slot.node is node]
        gone = plan.leaving if claiming else {}
        cpus = [cpu for slot in here for cpu in cpu_loans.spare(slot, gone)]
        if loans_only and len(cpus) < group.request.cpus:
            return None
        taken = plan.taken(node) if claiming else plan.taken_now(node)
        taken = cpu_loans.with_loans(node, taken, here, len(cpus))
        # A guess must not keep the job from running at all, as its lenders would wait for ever.
        expected_bytes = job.expected_bytes if job.busy else 0
        if not capacity.fits(node, taken, group, expected_bytes):
            return None
        allocation = capacity.allocate(node, taken, group)
        if allocation.cpus > capacity.free_cpus(node, taken):  # an exclusive job's are all of the node's
            return None
        borrowed = tuple(cpus[: allocation.cpus])
        allocation = replace(allocation, cost=plan.size.cost_on(node, allocation), borrowed=borrowed)
        return allocation if self._may_take(job, node, allocation, allocation.cpus - len(borrowed)) else None

    def _may_take(self, job: LiveJob, node: LiveNode, allocation: Allocation, free_cpus: int) -> bool:
        """`free_cpus` are those that it does not borrow."""
        if limit_checks.scopes_of(self._cluster, job) and self._is_over_limits(
            job, capacity.for_limits(node, job, allocation)
        ):
            return False
        holds = [hold for hold in self._plan.group.holds.get(node, ()) if hold.job is not job]
        books_more = allocation.memory_bytes or allocation.gpu_devices or allocation.disk_bytes
        takes_only_loans = not (free_cpus or books_more)
        if not holds or takes_only_loans:
            return True
        staying = cpu_loans.held_by_waiters(self._cluster, node)
        return not any(feasibility.fits(node, staying, hold.job) for hold in holds)

    def _is_over_limits(self, job: LiveJob, more: Allocation) -> bool:
        cluster = self._cluster
        working = self._plan.held.copy()
        for slot in cluster.waiting.values():
            if cluster.is_waiting(slot):
                cpus = len(cpu_loans.spare(slot, cluster.spare))
                unused = Allocation(cpus, preemptible=slot.record.allocation.preemptible)
                working.imagine(slot.job, slot.record.queue, unused, -1)
                working.imagine_shared(slot)
        for node in {slot.node for slot in cluster.waiting.values()}:
            for first, *_, last in (keys for keys in node.holders.values() if len(keys) > 1):
                _count_for_borrower(working, node.slots[first], node.slots[last])
        return not limit_checks.allows(working, job, more)


def _count_for_borrower(working: Holdings, lender: LiveSlot, borrower: LiveSlot) -> None:
    """One lent CPU, which may be in use in another queue or project than the one that is charged for it."""
    is_preemptible = lender.record.allocation.preemptible or borrower.record.allocation.preemptible
    if borrower.batches and not is_preemptible:
        working.imagine_cpus(lender, -1)
        working.imagine_cpus(borrower, 1)

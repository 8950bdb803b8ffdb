"""Granting slots: one pass over each queue, a slot at a time, in the order of its policy.

In its turn a job keeps a slot of its own, or is granted free room, or claims room that is being vacated. The
first that can do none of these reserves a node, and no later job that waits for the same resource reserves any
that it could use. Nodes that are reserved for their CPUs are backfilled at the end. A slot that was up for review
and that its job did not keep is released.
"""

import heapq
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rota.core.fit import capacity, node_filters
from rota.core.scheduler import backlog, batching, reservations
from rota.core.scheduler.cpu_borrowing import Borrowing
from rota.core.scheduler.ordering import Line, Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state import scheduling_classes
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode, LiveSlot, SchedulingClass
from rota.core.state.queues import Hold
from rota.core.state.totals import NOTHING, Tally
from rota.model.cluster.nodes import Allocation, Slot
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.events import SlotGranted

_Choice = tuple[tuple[float, ...], str, LiveNode]


def place(cluster: Cluster, now: Now) -> None:
    cluster.replan, cluster.replan_at = False, None
    for queue in cluster.queues.values():
        queue.holds, queue.claimants, queue.at_limit = {}, set(), {}
        if waiting := scheduling_classes.heads(cluster, queue):
            _Pass(Plan(cluster, queue, now), waiting).run()


class _Pass:
    def __init__(self, plan: Plan, waiting: list[LiveJob]) -> None:
        self._plan, self._cluster, self._queue, self._waiting = plan, plan.cluster, plan.queue, waiting
        self._order = Ordering(plan.cluster, plan.queue, waiting, plan.size, plan.held, plan.now)
        self._unspoken: dict[str, list[LiveNode]] = {}  # by resource: those that no reserving job could use
        self._open: dict[LiveNode, None] = {}  # those that this phase hands out, while they have room
        self._later: list[LiveNode] = []  # those left for backfilling
        self._most_cpus = 0  # no open node has more free
        self._choices: dict[SchedulingClass, tuple[list[_Choice], list[LiveNode]]] = {}

    def run(self) -> None:
        plan, queue, waiting, order = self._plan, self._queue, self._waiting, self._order
        plan.vacate(waiting)
        if self._start_phase(plan.nodes):
            queue.at_limit = backlog.first_at_limit(plan, order, waiting)
            if self._serve(order.line(backlog.worth_trying(plan, waiting, self._open)), self._reserve):
                waiting = scheduling_classes.heads(self._cluster, queue)
            if self._start_phase(self._later):
                small = [job for job in waiting if job.record.policy.request.cpus <= self._most_cpus]
                self._serve(order.line_to_backfill(small), lambda job: None)
        if self._cluster.waiting:
            Borrowing(plan, self._grant, self._feed).run()
        self._let_go()
        for node, claims in plan.claims.items():
            queue.holds.setdefault(node, []).append(Hold(claims[0][0]))
            queue.claimants.update(job.record.id for job, _ in claims)

    def _start_phase(self, nodes: Iterable[LiveNode]) -> bool:
        self._open, self._choices = {node: None for node in nodes if self._plan.free_cpus(node) > 0}, {}
        self._most_cpus = max(map(self._plan.free_cpus, self._open), default=0)
        return bool(self._open)

    def _serve(self, line: Line, on_blocked: Callable[[LiveJob], None]) -> bool:
        """Says whether any job got anything."""
        plan, served = self._plan, False
        while self._open and (job := line.pop()):
            if not plan.wants_more(job) or backlog.is_held_by_limit(plan, self._order, job):
                continue
            scheduling_class = job.scheduling_class
            assert scheduling_class
            if not (node := self._keep_one(job) or self._start_one(job, scheduling_class)):
                on_blocked(job)
                continue
            served = True
            if plan.free_cpus(node) <= 0:
                del self._open[node]
            job.apart = True
            if not job.can_start:
                scheduling_classes.leave(job)
            else:
                line.push(job)
                if not scheduling_class.key[-1]:
                    scheduling_classes.enter(self._cluster, job)
            if not scheduling_class.key[-1] and (
                following := scheduling_classes.head(self._cluster, scheduling_class)
            ):
                line.push(following)
        return served

    def _keep_one(self, job: LiveJob) -> LiveNode | None:
        plan = self._plan
        for slot in job.idle.values():
            node, allocation = slot.node, slot.counted
            if (
                slot.record.id in plan.leaving
                and node in self._open
                and not node_filters.obstacle(node, job, plan.now.wall, staying=True)
                and capacity.has_room(node, plan.taken(node), allocation)
                and self._may_take(job, node, allocation, staying=True)
            ):
                plan.keep(slot)
                self._feed(slot)
                return node
        return None

    def _start_one(self, job: LiveJob, scheduling_class: SchedulingClass) -> LiveNode | None:
        plan = self._plan
        if job.record.policy.request.cpus > self._most_cpus:
            return None
        if scheduling_class not in self._choices:
            usable = [node for node in self._open if not node_filters.obstacle(node, job, plan.now.wall)]
            self._choices[scheduling_class] = sorted(self._choice(node, job) for node in usable), []
        heap, full = self._choices[scheduling_class]
        while heap:
            node = heap[0][-1]
            if (choice := self._choice(node, job)) != heap[0]:
                heapq.heapreplace(heap, choice)
            elif allocation := self._try(job, node, plan.taken_now(node), claiming=False):
                self._grant(job, node, allocation)
                return node
            else:
                full.append(heapq.heappop(heap)[-1])
        self._most_cpus = max(map(plan.free_cpus, self._open))
        if not plan.leaving:
            return None
        # Slots that close anyway go before those that would have to be released for this.
        closing = {slot.node for slot in plan.leaving.values() if slot.record.closing}
        for node in sorted(full, key=closing.__contains__, reverse=True):
            if allocation := self._try(job, node, plan.taken(node), claiming=True):
                plan.claim(job, node, allocation)
                return node
        return None

    def _try(self, job: LiveJob, node: LiveNode, taken: Tally, *, claiming: bool) -> Allocation | None:
        plan, policy = self._plan, job.record.policy
        if node not in self._open or not capacity.fits(node, taken, policy, job.expected_bytes):
            return None
        if taken.jobs.get(job.record.id, 0) >= node_filters.most_slots(job, node.record):
            return None
        if job.tasks.pins and not job.tasks.has_ready(node.record.name):
            return None
        allocation = capacity.allocate(node, taken, policy)
        allocation = replace(allocation, cost=plan.size.cost_on(node, allocation))
        if not claiming and not plan.is_allowed(job, allocation, plan.held_now(job.user)):
            return None
        return allocation if self._may_take(job, node, allocation, staying=False) else None

    def _may_take(self, job: LiveJob, node: LiveNode, allocation: Allocation, *, staying: bool) -> bool:
        plan = self._plan
        allowed = plan.is_allowed(job, allocation, plan.held(job.user))
        return allowed and reservations.admit(plan, job, node, allocation, staying=staying)

    def _choice(self, node: LiveNode, job: LiveJob) -> _Choice:
        """The group's own nodes come first, then pools by priority. Without GPUs, nodes that have some come last."""
        record, used = node.record, node.taken.cpus
        lent = (1, -record.lease.priority) if record.lease else (0, 0)
        spoils = bool(record.info.gpus) and not job.record.policy.request.wants_gpus
        # A pool's machines are always packed, so that the others fall idle and can be given back.
        sign = 1 if self._queue.record.placement is Placement.SPREAD and not record.grant.machine else -1
        return (*lent, spoils, sign * used / record.cpus, sign * (used - record.cpus)), record.name, node

    def _grant(self, job: LiveJob, node: LiveNode, allocation: Allocation) -> None:
        cluster, now = self._cluster, self._plan.now
        cluster.last_slot += 1
        record = Slot(
            cluster.last_slot, job.record.id, node.record.name, node.record.queue, allocation, now.wall
        )
        slot = cluster.touched_slots[record.id] = cluster.add_slot(record, now)
        cluster.events.append(SlotGranted(record))
        if not job.record.had_directory and job.record.policy.constraints.origin.seen_from(
            node.record.info.site
        ):
            cluster.change_job(job, had_directory=True)
        self._plan.note_grant(slot)
        job.reservation, node.keep_alive_s = None, job.record.policy.constraints.cloud_options.keep_alive_s
        self._feed(slot)

    def _feed(self, slot: LiveSlot) -> None:
        slot.turn_since, slot.news = self._plan.now.monotonic, self._cluster.news
        found = (hold.job.reservation for hold in self._queue.holds.get(slot.node, ()))
        slot.lent_by = tuple(reservation for reservation in found if reservation and reservation.firm)
        batching.assign(self._cluster, slot, self._plan.now)

    def _reserve(self, job: LiveJob) -> None:
        plan, policy, is_fifo = self._plan, job.record.policy, self._queue.record.policy is QueuePolicy.FIFO
        resource, nodes, others = "cpus" if is_fifo else plan.size.scarcest(policy), [], []
        for node in self._unspoken.get(resource, plan.nodes):
            suits = capacity.fits(node, NOTHING, policy) and not node_filters.obstacle(
                node, job, plan.now.wall
            )
            if suits and plan.is_allowed(job, capacity.allocate(node, NOTHING, policy), plan.held(job.user)):
                nodes.append(node)
            else:
                others.append(node)
        self._unspoken[resource] = others
        if is_fifo:
            for node in nodes:
                self._queue.holds[node] = [Hold(job)]
                self._open.pop(node, None)
        elif any(node in self._open for node in nodes):  # or there is nothing to keep for it
            node = reservations.reserve(plan, job, nodes)
            # One that is kept for its memory or cards has CPUs to spare, and those go out in the usual order.
            if resource == "cpus" and node in self._open:
                del self._open[node]
                self._later.append(node)

    def _let_go(self) -> None:
        """Deal with the slots that no job kept. A warm one stays if nobody needs its room."""
        plan, cluster = self._plan, self._cluster
        for slot in [slot for slot in plan.leaving.values() if not slot.record.closing]:
            job, node, allocation = slot.job, slot.node, slot.counted
            if job.can_start_on(slot.record.node) and node.connected:
                batching.release(cluster, slot)
            elif capacity.has_room(node, plan.taken(node), allocation) and plan.is_allowed(
                job, allocation, plan.held(job.user)
            ):
                plan.keep(slot)
                batching.rest(cluster, slot, plan.now)
            else:
                batching.release(cluster, slot)

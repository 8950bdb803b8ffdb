"""Granting slots: one pass over each queue, a slot at a time, in the order of its policy.

In its turn a job keeps a slot of its own, or is granted free room, or claims room that is being vacated. The
first that can do none of these reserves a node, and no later job reserves any that it could use. Then the
rest backfill the reserved nodes. A slot that was up for review and that its job did not keep is released.
"""

import heapq
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rota.core import batching, lanes, reservations, rooms, shares, suitability
from rota.core.ordering import Line, Ordering
from rota.core.plans import Plan
from rota.core.state import Cluster, Hold, Lane, LiveJob, LiveNode, LiveSlot, Now
from rota.core.tallies import NOTHING, Tally
from rota.model.events import SlotGranted
from rota.model.nodes import Allotment, Slot
from rota.model.queues import Placement, Policy

_Choice = tuple[tuple[float, ...], str, LiveNode]


def place(cluster: Cluster, now: Now) -> None:
    cluster.replan, cluster.replan_at = False, None
    for queue in cluster.queues.values():
        queue.holds, queue.claimants = {}, set()
        if waiting := lanes.heads(cluster, queue):
            _Pass(Plan(cluster, queue, now)).run(waiting)


class _Pass:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._cluster, self._queue = plan, plan.cluster, plan.queue
        self._unspoken = dict.fromkeys(plan.nodes)  # those that no job with a reservation could use
        self._open: dict[LiveNode, None] = {}  # those that this phase hands out, while they have room
        self._choices: dict[Lane, tuple[list[_Choice], list[LiveNode]]] = {}
        self._backfilling = False

    def run(self, waiting: list[LiveJob]) -> None:
        plan, holds = self._plan, self._queue.holds
        plan.vacate(waiting)
        if self._start_phase(plan.nodes):
            order = Ordering(self._cluster, self._queue, waiting, plan.size, plan.held, plan.now)
            if self._serve(Line(waiting, order.own, order.rank), self._reserve):
                waiting = lanes.heads(self._cluster, self._queue)
            self._backfilling = True
            if self._start_phase(node for node, hold in holds.items() if hold.then):
                most = max(map(plan.free_cpus, self._open))
                small = [job for job in waiting if job.record.terms.request.cpus <= most]
                self._serve(Line(small, order.own_to_backfill, order.rank_to_backfill), lambda job: None)
        self._let_go()
        for node, claims in plan.claims.items():
            holds.setdefault(node, Hold(claims[0][0]))
            self._queue.claimants.update(job.record.id for job, _ in claims)

    def _start_phase(self, nodes: Iterable[LiveNode]) -> bool:
        self._open, self._choices = {node: None for node in nodes if self._plan.free_cpus(node) > 0}, {}
        return bool(self._open)

    def _serve(self, line: Line, on_blocked: Callable[[LiveJob], None]) -> bool:
        """Says whether any job got anything."""
        plan, served = self._plan, False
        while self._open and (job := line.pop()):
            least = shares.least_allotment(job.record.terms.request)
            if not plan.wants_more(job) or not plan.is_allowed(job, least, plan.held(job.user)):
                continue
            lane = job.lane
            assert lane
            if not (node := self._keep_one(job) or self._start_one(job, lane)):
                on_blocked(job)
                continue
            served = True
            if plan.free_cpus(node) <= 0:
                del self._open[node]
            job.apart = True
            if not job.can_start:
                lanes.leave(job)
            else:
                line.push(job)
                if not lane.key[-1]:
                    lanes.enter(self._cluster, job)
            if not lane.key[-1] and (following := lanes.head(self._cluster, lane)):
                line.push(following)
        return served

    def _keep_one(self, job: LiveJob) -> LiveNode | None:
        plan = self._plan
        for slot in job.idle.values():
            node, allotment = slot.node, slot.record.allotment
            if (
                slot.record.id in plan.leaving
                and node in self._open
                and not suitability.obstacle(node, job, plan.now.wall, staying=True)
                and rooms.has_room(node, plan.taken(node), allotment)
                and self._may_take(job, node, allotment, plan.held(job.user))
            ):
                plan.keep(slot)
                self._feed(slot)
                return node
        return None

    def _start_one(self, job: LiveJob, lane: Lane) -> LiveNode | None:
        plan = self._plan
        if lane not in self._choices:
            usable = [node for node in self._open if not suitability.obstacle(node, job, plan.now.wall)]
            self._choices[lane] = sorted(self._choice(node, job) for node in usable), []
        heap, full = self._choices[lane]
        while heap:
            node = heap[0][-1]
            if (choice := self._choice(node, job)) != heap[0]:
                heapq.heapreplace(heap, choice)
            elif allotment := self._try(job, node, plan.taken_now(node), claiming=False):
                self._grant(job, node, allotment)
                return node
            else:
                full.append(heapq.heappop(heap)[-1])
        if not plan.leaving:
            return None
        # Slots that close anyway go before those that would have to be released for this.
        closing = {slot.node for slot in plan.leaving.values() if slot.record.closing}
        for node in sorted(full, key=closing.__contains__, reverse=True):
            if allotment := self._try(job, node, plan.taken(node), claiming=True):
                plan.claim(job, node, allotment)
                return node
        return None

    def _try(self, job: LiveJob, node: LiveNode, taken: Tally, *, claiming: bool) -> Allotment | None:
        plan, terms = self._plan, job.record.terms
        if node not in self._open or not rooms.fits(node, taken, terms):
            return None
        if (most := terms.where.per_host) and taken.jobs.get(job.record.id, 0) >= most:
            return None
        allotment = rooms.allot(node, taken, terms)
        if node.record.grant.owner is None:
            allotment = replace(allotment, cost=plan.size.cost(allotment))
        if not claiming and not plan.is_allowed(job, allotment, plan.held_now(job.user)):
            return None
        return allotment if self._may_take(job, node, allotment, plan.held(job.user)) else None

    def _may_take(self, job: LiveJob, node: LiveNode, allotment: Allotment, held: Tally) -> bool:
        plan = self._plan
        return plan.is_allowed(job, allotment, held) and (
            not self._backfilling or reservations.admit(plan, job, node, allotment)
        )

    def _choice(self, node: LiveNode, job: LiveJob) -> _Choice:
        """The group's own nodes come first, then pools by priority. Without GPUs, nodes that have some come last."""
        record, used = node.record, node.taken.cpus
        lent = (1, -record.tenure.priority) if record.tenure else (0, 0)
        spoils = bool(record.offer.gpus) and not job.record.terms.request.wants_gpus
        # A pool's machines are always packed, so that the others fall idle and can be given back.
        sign = 1 if self._queue.record.placement is Placement.SPREAD and not record.grant.machine else -1
        return (*lent, spoils, sign * used / record.cpus, sign * (used - record.cpus)), record.name, node

    def _grant(self, job: LiveJob, node: LiveNode, allotment: Allotment) -> None:
        cluster, now = self._cluster, self._plan.now
        cluster.last_slot += 1
        record = Slot(
            cluster.last_slot, job.record.id, node.record.name, node.record.queue, allotment, now.wall
        )
        slot = cluster.touched_slots[record.id] = cluster.add_slot(record, now)
        cluster.events.append(SlotGranted(record))
        self._plan.note_grant(slot)
        job.reservation = None
        self._feed(slot)

    def _feed(self, slot: LiveSlot) -> None:
        slot.turn_since, slot.news = self._plan.now.monotonic, self._cluster.news
        reservation = self._queue.holds[slot.node].job.reservation if self._backfilling else None
        slot.lent_by = reservation if reservation and reservation.firm else None
        batching.assign(self._cluster, slot, self._plan.now)

    def _reserve(self, job: LiveJob) -> None:
        plan, terms, holds = self._plan, job.record.terms, self._queue.holds
        nodes = [
            node
            for node in self._unspoken
            if rooms.fits(node, NOTHING, terms)
            and not suitability.obstacle(node, job, plan.now.wall)
            and plan.is_allowed(job, rooms.allot(node, NOTHING, terms), plan.held(job.user))
        ]
        for node in nodes:
            del self._unspoken[node]
        if self._queue.record.policy is Policy.FIFO:
            holds |= dict.fromkeys(nodes, Hold(job))
        elif any(node in self._open for node in nodes):  # or there is nothing to keep for it
            reservations.reserve(plan, job, nodes)
        for node in filter(holds.__contains__, nodes):
            self._open.pop(node, None)

    def _let_go(self) -> None:
        """Deal with the slots that no job kept. A warm one stays if nobody needs its room."""
        plan, cluster = self._plan, self._cluster
        for slot in [slot for slot in plan.leaving.values() if not slot.record.closing]:
            job, node, allotment = slot.job, slot.node, slot.record.allotment
            if job.can_start and node.connected:
                batching.release(cluster, slot)
                hold = self._queue.holds.get(node)
                if hold and hold.job.reservation:
                    hold.job.reservation.firm = True  # or the job that gave way would take the room back
            elif rooms.has_room(node, plan.taken(node), allotment) and plan.is_allowed(
                job, allotment, plan.held(job.user)
            ):
                plan.keep(slot)
                batching.rest(cluster, slot, plan.now)
            else:
                batching.release(cluster, slot)

"""Granting slots: one pass over each group of queues that share nodes, a slot at a time, in order (`ordering`).

In its turn a job keeps a slot of its own, or is granted free capacity for one of its task groups, or claims capacity
that is being vacated (`queue_plan`), which it may preempt tasks for (`preemption`). The first job that can do none of
these reserves nodes, and no later job that waits for the same resource reserves any that the first could use.

A pass has four phases. The first two are for ordinary jobs, and then again for preemptible ones.

1. Jobs take turns on all nodes. One that is reserved for its CPUs is set aside.
2. The nodes that were set aside are backfilled, with whatever does not delay their reservations.
3. Jobs that tasks wait for borrow those tasks' CPUs (`cpu_borrowing`).
4. A slot that was up for review, and that its job did not keep, is released or stays warm.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.core.fit import capacity, feasibility, limit_checks, node_filters, peers
from rota.core.scheduler import batching, call_order, grants, limit_turns, preemption, reservations
from rota.core.scheduler.backlog import Backlog
from rota.core.scheduler.fair_share import Resource
from rota.core.scheduler.loans.cpu_borrowing import Borrowing
from rota.core.scheduler.openings import Unspoken
from rota.core.scheduler.ordering import Line, Ordering
from rota.core.scheduler.queue_plan import Place, Plan
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.class_families import Family
from rota.core.state.queued.queue_groups import Hold
from rota.core.state.queued.scheduling_classes import SchedulingClass
from rota.core.state.totals import NOTHING
from rota.core.wide import placement as wide_placement
from rota.model.cluster.queues import QueuePolicy


class _Cost(NamedTuple):
    """Of a claim. Slots that close anyway go before those that would have to be released for it."""

    harm: preemption.Harm
    releases: bool
    preferred: int


@dataclass(slots=True)
class _Choices:
    """The nodes that one scheduling class may use in a phase."""

    heap: list[tuple[grants.Preference, LiveNode]]
    full: list[LiveNode] = field(default_factory=list)  # those that have been tried in vain
    claimable: list[tuple[_Cost, LiveNode]] | None = None  # a heap of those, once it is needed


def place(cluster: Cluster, now: Now) -> None:
    cluster.begin_pass()
    firsts = limit_turns.across_groups(cluster) if len(cluster.queue_groups) > 1 else None
    _place_each_group(cluster, now)
    if firsts and firsts - limit_turns.across_groups(cluster):  # an earlier group has waited for one in vain
        _place_each_group(cluster, now)


def _place_each_group(cluster: Cluster, now: Now) -> None:
    for group in cluster.queue_groups:
        group.holds = {}
        group.claimants.clear()
        group.at_limit = {}
        if group.count_classes():
            _Pass(Plan(cluster, group, now)).run()


class _Pass:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cluster = plan.cluster
        self._group = plan.group
        self._waiting = plan.group.oldest(plan.cluster.jobs)
        self._order = Ordering(plan, self._waiting)
        self._unspoken: Unspoken = {}
        self._set_aside: dict[LiveNode, None] = {}
        # Of the present phase:
        self._open: dict[LiveNode, None] = {}  # the nodes that it hands out, while they have free CPUs
        self._most_cpus = 0  # no open node has more free
        self._choices: dict[SchedulingClass, _Choices] = {}

    def run(self) -> None:
        plan = self._plan
        cluster = self._cluster
        if spared_until := plan.vacate(self._waiting):
            cluster.next_pass_at = min(spared_until, cluster.next_pass_at or spared_until)
        self._take_turns(preemptible=False)
        self._take_turns(preemptible=True)
        plan.imagine_stopped(())
        if cluster.waiting:
            Borrowing(plan).run()
        self._let_go()
        for node, claims in plan.claims.items():
            self._group.holds.setdefault(node, []).append(Hold(claims[0].job))
        self._group.claimants.update({job.record.id: tasks for job, tasks in plan.claimed.items()})

    def _take_turns(self, *, preemptible: bool) -> None:
        plan = self._plan
        families = self._families(preemptible=preemptible)
        if not families:
            return
        if self._cluster.preemptible and preemptible:
            plan.imagine_stopped(preemption.outranked(plan, filter(_is_preemptible, self._waiting)))
        elif self._cluster.preemptible:
            plan.imagine_stopped(preemption.stoppable(plan))
        if not self._start_phase(plan.nodes):
            return
        self._set_aside = {}
        jobs = Backlog(plan, self._order, self._open, self._unspoken)
        waiting = jobs.start(families)
        if not preemptible:
            heads = [*waiting, *jobs.beyond_memory_limits()]
            self._group.at_limit = limit_turns.find_firsts(plan, self._order, heads)
        self._serve(self._order.line(jobs.worth_trying(waiting)), jobs, reserving=True)
        if not preemptible:
            self._group.note_firsts()
        if self._start_phase(self._set_aside):
            families = self._families(preemptible=preemptible)
            small = [each for each in families if each.key.work.request.cpus <= self._most_cpus]
            jobs = Backlog(plan, self._order, self._open, None)
            self._serve(self._order.line_to_backfill(jobs.start(small)), jobs, reserving=False)

    def _families(self, *, preemptible: bool) -> list[Family]:
        families = self._group.families
        return [family for family in families if family.key.work.request.preemptible == preemptible]

    def _start_phase(self, nodes: Iterable[LiveNode]) -> bool:
        """Says whether there is anything to hand out."""
        self._open = {}
        self._most_cpus = 0
        self._choices = {}
        for node in nodes:
            free_cpus = self._plan.free_cpus(node)
            if free_cpus > 0:
                self._open[node] = None
                self._most_cpus = max(self._most_cpus, free_cpus)
        return bool(self._open)

    def _serve(self, line: Line, jobs: Backlog, *, reserving: bool) -> None:
        while self._open and (job := line.pop()):
            was_served = self._take_turn(job, line, reserving=reserving)
            if self._open and (following := jobs.after(job, was_served=was_served)):
                line.push(following)

    def _take_turn(self, job: LiveJob, line: Line, *, reserving: bool) -> bool:
        """Says whether the job got anything."""
        plan = self._plan
        if not plan.wants_more(job) or limit_turns.holds_back(plan, self._order, job):
            return False
        scheduling_class = job.scheduling_class
        assert scheduling_class
        if job.groups.next.request.node_count > 1:
            nodes = wide_placement.start_one(plan, job, self._open)
        else:
            node = self._serve_at_home(job) or self._keep_one(job) or self._start_one(job, scheduling_class)
            nodes = [node] if node else []
        if not nodes:
            if reserving:
                self._reserve(job)
            return False
        for node in nodes:
            if plan.free_cpus(node) <= 0:
                del self._open[node]
        queue = plan.queue_of(job)
        queue.note_served(self._cluster.jobs, job)
        queue.served_at = self._cluster.batches
        if job.scheduling_class:
            line.push(job)
        if scheduling_class.is_shared and (following := queue.head(self._cluster.jobs, scheduling_class)):
            line.push(following)
        return True

    def _serve_at_home(self, job: LiveJob) -> LiveNode | None:
        """On a node that has the large inputs of one of its ready calls."""
        plan = self._plan
        for node in filter(None, map(self._cluster.nodes.get, call_order.homes(job))):
            if node not in self._open:
                continue
            if self._keep_one(job, node):
                return node
            if node_filters.obstacle(node, job, plan.now.wall):
                continue
            if self._grant(job, node) or self._claim_one(job, _Choices([], [node])):
                return node
        return None

    def _keep_one(self, job: LiveJob, only_on: LiveNode | None = None) -> LiveNode | None:
        plan = self._plan
        for slot in job.idle.values():
            node = slot.node
            if (
                node in self._open
                and only_on in (None, node)
                and plan.can_keep(slot)
                and job.has_work_for(slot)
                and not node_filters.obstacle(node, job, plan.now.wall, staying=True)
                and plan.is_allowed(job, slot.counted)
                and reservations.admit(plan, job, node, slot.counted, staying=True)
            ):
                grants.keep(plan, slot)
                return node
        return None

    def _start_one(self, job: LiveJob, scheduling_class: SchedulingClass) -> LiveNode | None:
        plan = self._plan
        if job.groups.next.request.cpus > self._most_cpus:
            return None
        if scheduling_class not in self._choices:
            usable = [node for node in self._open if not node_filters.obstacle(node, job, plan.now.wall)]
            heap = sorted((grants.preference(plan, node, job), node) for node in usable)
            self._choices[scheduling_class] = _Choices(heap)
        choices = self._choices[scheduling_class]
        if node := self._grant_best(job, choices):
            return node
        self._most_cpus = max(map(plan.free_cpus, self._open))
        return self._claim_one(job, choices) if plan.leaving or plan.stoppable else None

    def _grant_best(self, job: LiveJob, choices: _Choices) -> LiveNode | None:
        while choices.heap:
            filed_under, node = choices.heap[0]
            preference = grants.preference(self._plan, node, job)
            if preference != filed_under:  # it has been granted a slot since
                heapq.heapreplace(choices.heap, (preference, node))
            elif self._grant(job, node):
                return node
            else:
                heapq.heappop(choices.heap)
                choices.full.append(node)
        return None

    def _grant(self, job: LiveJob, node: LiveNode) -> bool:
        plan = self._plan
        allocation = node in self._open and grants.offer(
            plan, job, node, plan.taken_now(node), claiming=False
        )
        if not (allocation and reservations.admit(plan, job, node, allocation, staying=False)):
            return False
        grants.grant(plan, job, [Place(node, allocation)])
        return True

    def _claim_one(self, job: LiveJob, choices: _Choices) -> LiveNode | None:
        plan = self._plan
        if choices.claimable is None:
            closing = {slot.node for slot in plan.leaving.values() if slot.record.closing}
            harmless = preemption.Harm(0, 0)
            choices.claimable = sorted(
                (_Cost(harmless, node not in closing, index), node) for index, node in enumerate(choices.full)
            )
        heap = choices.claimable
        while heap:
            cost, node = heap[0]
            found = node in self._open and preemption.claimable(plan, job, node)
            if not found:
                heapq.heappop(heap)
            elif found.harm > cost.harm:
                heapq.heapreplace(heap, (cost._replace(harm=found.harm), node))
            else:
                preemption.claim(plan, job, [found])
                if any(len(victim.parts) > 1 for victim in found.victims):  # its other nodes are free now
                    choices.claimable = None
                return node
        return None

    def _reserve(self, job: LiveJob) -> None:
        plan = self._plan
        policy = plan.queue_of(job).record.policy
        if policy is QueuePolicy.FIFO:  # nothing may pass it on any node that it could use
            for node in reservations.before_windows(plan, job, self._speak_for(job, "cpus")):
                self._group.holds.setdefault(node, []).append(Hold(job))
                if node in self._open and node.record.shell_cpus:  # but a shell, in the room kept for those
                    self._set_aside[node] = None
                self._open.pop(node, None)
            return
        resource = plan.size.scarcest(job.groups.next)
        nodes = self._speak_for(job, resource)
        if not any(node in self._open for node in nodes):  # there is nothing to keep for it
            return
        kept = reservations.reserve(plan, job, nodes)
        if len(kept) > 1:
            plan.kept_for_wide.update(kept)
            kept = tuple(nodes)  # a task that backfills may need some of each
        # One that is kept for its memory or GPUs has CPUs to spare, and those go out in the usual order.
        for node in kept if resource == "cpus" else ():
            if node in self._open:
                del self._open[node]
                self._set_aside[node] = None

    def _speak_for(self, job: LiveJob, resource: Resource) -> list[LiveNode]:
        """The nodes that the job could use, of those that no earlier job that waits for this resource could."""
        plan = self._plan
        spoken = []
        unspoken = []
        for node in self._unspoken.get(resource, plan.nodes):
            if feasibility.suits(node, job, plan.now.wall) and self._is_allowed_on(node, job):
                spoken.append(node)
            else:
                unspoken.append(node)
        if (count := job.groups.next.request.node_count) > 1:
            spoken = [node for group in peers.groups(spoken, least=count) for node in group]
            usable = set(spoken)
            unspoken = [node for node in self._unspoken.get(resource, plan.nodes) if node not in usable]
        self._unspoken[resource] = unspoken
        return spoken

    def _is_allowed_on(self, node: LiveNode, job: LiveJob) -> bool:
        if not limit_checks.scopes_of(self._cluster, job):
            return True
        group = job.groups.on(node.record.name)
        each = capacity.allocate(node, NOTHING, group)
        return self._plan.is_allowed(job, capacity.for_limits(node, job, each))

    def _let_go(self) -> None:
        """Deal with the slots that no job kept. A warm one stays if nobody needs its place."""
        plan = self._plan
        for slot in [slot for slot in plan.leaving.values() if not (slot.record.closing or slot.batches)]:
            name = slot.record.node
            has_work = slot.job.can_start_on(slot) and not call_order.belongs_elsewhere(slot.job, name)
            has_lost_its_turn = has_work and slot.node.connected
            if not has_lost_its_turn and plan.can_keep(slot) and plan.is_allowed(slot.job, slot.counted):
                plan.keep(slot)
                batching.rest(self._cluster, slot, plan.now)
            else:
                self._cluster.release_slot(slot)


def _is_preemptible(job: LiveJob) -> bool:
    return job.groups.next.request.preemptible

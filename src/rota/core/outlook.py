"""What a waiting job can expect: who is ahead, when it may start, and what would start it sooner."""

import heapq
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from rota.core import admission, blockers, forecasts, lanes, rooms, shares, suitability
from rota.core.ordering import Line, Ordering
from rota.core.plans import Plan
from rota.core.state import Cluster, LiveJob, LiveNode, Now
from rota.core.tallies import NOTHING
from rota.errors import RotaError
from rota.model import reasons
from rota.model.jobs import Terms
from rota.model.nodes import Allotment
from rota.model.queues import Policy
from rota.model.tasks import Phase
from rota.model.units import format_duration, format_size
from rota.model.views import Ahead, Blocker, Outlook

_SHOWN = 10
_FORESEEN_TASKS = 2_000


def of(cluster: Cluster, job: LiveJob, now: Now) -> Outlook:
    found = list(islice(blockers.every(cluster, job), 2 * _SHOWN + 1))
    record, ahead, start_at = job.record, list[LiveJob](), None
    plan = Plan(cluster, cluster.queues[record.terms.queue], now)
    waiting = [other for lane in plan.queue.lanes.values() for other in lanes.members(cluster, lane)[:1]]
    order = Ordering(cluster, plan.queue, waiting, plan.size, plan.held, now)
    if job.can_start:
        ahead = _ahead(plan, order, job)
        if not any(isinstance(reason, reasons.OverLimit) for reason in found):
            start_at = _start_at(plan, job, ahead)
    return Outlook(
        record.id,
        record.state,
        [Blocker(reason, str(reason)) for reason in found[: 2 * _SHOWN]],
        len(found) > 2 * _SHOWN,
        [
            Ahead(o.record.id, o.record.owner, o.record.name, _because(plan, order, o, job))
            for o in ahead[:_SHOWN]
        ],
        len(ahead),
        start_at,
        list(dict.fromkeys(_advice(plan, job, found, ahead))),
    )


def _usable(plan: Plan, job: LiveJob) -> list[LiveNode]:
    terms = job.record.terms
    return [
        n
        for n in plan.nodes
        if rooms.fits(n, NOTHING, terms) and not suitability.obstacle(n, job, plan.now.wall)
    ]


def _ahead(plan: Plan, order: Ordering, job: LiveJob) -> list[LiveJob]:
    """The jobs whose turn comes first as things stand, and that could take one of its nodes."""
    nodes, rivals = _usable(plan, job), [job]
    for lane in plan.queue.lanes.values():
        if members := lanes.members(plan.cluster, lane):
            first, terms = members[0], members[0].record.terms
            allowed = plan.is_allowed(first, shares.least_allotment(terms.request), plan.held(first.user))
            if allowed and any(
                rooms.fits(n, NOTHING, terms) and not suitability.obstacle(n, first, plan.now.wall)
                for n in nodes
            ):
                rivals += (member for member in members if member is not job)
    return list(iter(Line(rivals, order.own, order.rank).pop, job))  # type: ignore[arg-type]


def _because(plan: Plan, order: Ordering, other: LiveJob, job: LiveJob) -> str:
    policy, theirs, ours = plan.queue.record.policy, other.record.terms, job.record.terms
    if theirs.urgent and not ours.urgent:
        return "an admin made it urgent"
    if other.user is job.user and theirs.priority > ours.priority:
        return f"its priority is {theirs.priority}, not {ours.priority}"
    if policy in (Policy.FAIR, Policy.ROUND_ROBIN) and other.reservation and other.reservation.firm:
        return "its reservation is firm"
    if policy is Policy.ROUND_ROBIN and other.served < job.served:
        return "it was served less recently"
    if policy is not Policy.FAIR or other.user is job.user:
        if other.record.id < job.record.id:
            return "it was submitted earlier"
        return "it was submitted before a job that has priority over this one"
    if order.is_overdue(other):
        return f"it has waited for {format_duration(plan.now.wall - (other.record.ready_at or 0))}"
    if order.is_over_share(job) and not order.is_over_share(other):
        return f"{job.record.owner} already holds an even share"
    usages = [f"{order.usage(each.user) / 3_600:.3g}" for each in (other, job)]
    return (
        f"{other.record.owner}'s recent usage is {usages[0]} CPU hours, and {job.record.owner}'s {usages[1]}"
    )


def _start_at(plan: Plan, job: LiveJob, ahead: list[LiveJob]) -> float | None:
    """Play the jobs ahead forward, in order. None if that rests on a task whose length nobody knows."""
    at, nodes = plan.now.wall, _usable(plan, job)
    taken = {node: node.taken.copy() for node in nodes}
    ends: list[tuple[float, int, LiveNode, int, Allotment]] = []
    for slot in (slot for node in nodes for slot in node.slots.values()):
        end, known = forecasts.end_of(slot, at)
        if known:
            heapq.heappush(ends, (end, -slot.record.id, slot.node, slot.record.job, slot.record.allotment))
    turns = [each for each in ahead for _ in range(min(each.tasks.counts[Phase.READY], _FORESEEN_TASKS))]
    if len(turns) >= _FORESEEN_TASKS:
        return None
    for turn, each in enumerate([*turns, job]):
        terms = each.record.terms
        node = next(
            (
                n
                for n in nodes
                if rooms.fits(n, taken[n], terms) and not suitability.obstacle(n, each, plan.now.wall)
            ),
            None,
        )
        while node is None:
            if not ends:
                return None
            at, _, freed, other, allotment = heapq.heappop(ends)
            taken[freed].add(other, allotment, -1)
            if rooms.fits(freed, taken[freed], terms) and not suitability.obstacle(
                freed, each, plan.now.wall
            ):
                node = freed
        taken[node].add(each.record.id, allotment := rooms.allot(node, taken[node], terms))
        if (expected_s := forecasts.task_s(plan.cluster, each)) is not None:
            heapq.heappush(ends, (at + expected_s, turn, node, each.record.id, allotment))
    return at


def _advice(plan: Plan, job: LiveJob, found: list[reasons.Reason], ahead: list[LiveJob]) -> Iterator[str]:
    record, terms = job.record, job.record.terms
    alter = f"`rota alter {record.id}"
    for reason in found:
        match reason:
            case reasons.Held():
                yield f"`rota release {record.id}` lets it go on"
            case reasons.Dependency(after):
                yield f"`rota why {after.job}` explains the job that it waits for"
            case reasons.MaxRunning(limit):
                yield f"{alter} --max-running {2 * limit}` lets more tasks run at once"
            case reasons.OverLimit():
                yield f"ending another job of {record.owner}'s makes room under the limit, which an admin can raise"
            case reasons.Reserved(node, other, at) if at and (gap_s := _round_down(at - plan.now.wall)):
                yield f"{alter} --time {format_duration(gap_s)}` fits it on {node} before job {other} starts"
    if not job.can_start or any(isinstance(reason, reasons.OverLimit) for reason in found):
        return
    for options, changed in _alternatives(plan, job):
        if node_name := _starts_now(plan.cluster, job, changed):
            yield f"{alter} {options}` would start it now, on {node_name}"
    own = [other.record.terms for other in ahead if other.user is job.user and not other.record.terms.urgent]
    if own:
        priority = max(other.priority for other in own) + 1
        yield f"{alter} --priority {priority}` puts it before {record.owner}'s other jobs"
    elif ahead and not terms.urgent:
        yield f"an admin can put it first with {alter} --urgent`"


def _alternatives(plan: Plan, job: LiveJob) -> Iterator[tuple[str, Terms]]:
    terms = job.record.terms
    request, where = terms.request, terms.where
    unreserved = [
        node for node in plan.nodes if node not in plan.queue.holds or plan.queue.holds[node].job is job
    ]
    for node in heapq.nlargest(
        1, (n for n in unreserved if not suitability.obstacle(n, job, plan.now.wall)), key=plan.free_cpus
    ):
        options, less = list[str](), request
        for short in rooms.shortfalls(node, node.taken, terms):
            if isinstance(short, reasons.NoRoom) and short.resource == "cpus" and short.free > 0:
                options, less = [*options, f"--cpus {short.free}"], replace(less, cpus=short.free)
            elif isinstance(short, reasons.NoRoom) and short.free >= 1 << 20:
                unit = 1 << (30 if short.free >= 8 << 30 else 20)
                size = short.free // unit * unit
                shown = format_size(size) if size % (1 << 30) == 0 and size < 1 << 40 else f"{size >> 20}M"
                options, less = [*options, f"--mem {shown}"], replace(less, memory_bytes=size)
            elif isinstance(short, reasons.NoGpus) and short.free and short.needed:
                options, less = [*options, f"--gpus {short.free:g}"], replace(less, gpus=short.free)
        if options:
            yield " ".join(options), replace(terms, request=less)
    if where.exclusive:
        yield "--no-exclusive", replace(terms, where=replace(where, exclusive=False))
    if where.nodes or where.labels or where.pool:
        yield "--any-node", replace(terms, where=replace(where, nodes=(), labels=(), pool=None))
    for name in () if where.farm else plan.cluster.queues.keys() - {terms.queue}:
        yield f"--queue {name}", replace(terms, queue=name)


def _starts_now(cluster: Cluster, job: LiveJob, terms: Terms) -> str | None:
    """The node where the job would find room that nobody ahead of it is owed."""
    try:
        if terms.queue != job.record.terms.queue:
            admission.check_open(cluster, job.record.owner, terms.queue)
        terms = admission.complete(cluster, job.record.owner, terms)
    except RotaError:
        return None
    changed = LiveJob(replace(job.record, terms=terms), job.tasks, job.user, refused_by=job.refused_by)
    for node in blockers.nodes_of(cluster, changed):
        found = blockers.on_node(cluster, changed, node)
        if all(isinstance(reason, reasons.Reserved) and reason.job == job.record.id for reason in found):
            return node.record.name
    return None


def _round_down(gap_s: float) -> int:
    """To a time that is easy to type, and still fits when it has been typed."""
    gap_s -= max(gap_s / 20, 5)
    unit_s = next((unit for unit in (3_600, 60) if gap_s >= 2 * unit), 1)
    return max(int(gap_s // unit_s * unit_s), 0)

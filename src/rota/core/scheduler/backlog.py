"""Which of the waiting jobs a pass tries, and which it need not."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice

from rota.core.fit import capacity, limit_checks
from rota.core.scheduler import limit_turns
from rota.core.scheduler.openings import Openings, Unspoken
from rota.core.scheduler.ordering import Ordering
from rota.core.scheduler.queue_plan import Plan
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.queued.class_families import Family, Least

_FEW = 64  # classes, which are simply all tried
_FEW_IN_A_FAMILY = 8  # so many are sooner tried than searched


class Backlog:
    """The first jobs of the scheduling classes, for one phase of a pass.

    Those of a large family are given one at a time, in their order. Once one has got nothing, those are passed over
    that could get nothing either. So these take no turn, just like the jobs behind the first of a class.
    """

    def __init__(
        self, plan: Plan, order: Ordering, nodes: Collection[LiveNode], unspoken: Unspoken | None
    ) -> None:
        """`nodes` are those that the phase hands out. Without `unspoken` it backfills. Both change as it goes on."""
        self._plan = plan
        self._order = order
        self._nodes = nodes
        self._unspoken = unspoken
        self._openings: dict[Family, Openings] = {}
        self._rest: dict[LiveJob, tuple[Family, Iterator[LiveJob]]] = {}  # by the last that was given of it

    def start(self, families: Iterable[Family]) -> list[LiveJob]:
        jobs = self._plan.cluster.jobs
        is_short = self._plan.group.count_classes() <= _FEW
        found = []
        for family in families:
            if is_short or len(family) <= _FEW_IN_A_FAMILY:
                found += self._plan.queue_of(jobs[family.least.entry.job]).heads(jobs, family)
            elif job := self._next(family, self._search(family)):
                found.append(job)
        return found

    def beyond_memory_limits(self) -> Iterator[LiveJob]:
        """Of each large family, the first job that asks for more than a limit leaves. Others before it may fit."""
        plan = self._plan
        jobs = plan.cluster.jobs
        for first, (family, _) in self._rest.items():
            key = partial(self._order.least_among_own, first)
            for left_bytes in limit_checks.memory_left_bytes(plan.held, first):
                larger = map(jobs.__getitem__, family.search(key, partial(_may_exceed, left_bytes)))
                yield from islice(
                    (job for job in larger if not limit_turns.is_never_allowed(plan.cluster, job)), 1
                )

    def after(self, job: LiveJob, *, was_served: bool) -> LiveJob | None:
        """The next of its family, if that is a large one."""
        if job not in self._rest:
            return None
        family, rest = self._rest.pop(job)
        if not was_served:
            self._narrow(family, job)
        return self._next(family, rest)

    def worth_trying(self, waiting: list[LiveJob]) -> list[LiveJob]:
        """A job that is too large for all the nodes could only reserve, and that is for the first of its kind."""
        if len(waiting) <= _FEW:
            return waiting
        plan = self._plan
        most_cpus = max(map(plan.free_cpus, self._nodes))
        most_bytes = max(capacity.free_bytes(node, plan.taken(node)) for node in self._nodes)
        kept = []
        firsts: dict[object, LiveJob] = {}
        for job in waiting:
            group = job.groups.next
            may_fit = group.request.cpus <= most_cpus and (group.request.memory_bytes or 0) <= most_bytes
            if may_fit or job.apart or job.reservation or job in self._rest:
                kept.append(job)
                continue
            payer = job.user, job.record.policy.project
            kind = payer, group.queue, group.constraints, group.request.nodes, plan.size.scarcest(group)
            first = firsts.setdefault(kind, job)
            assert job.entry and first.entry
            if job.entry < first.entry:
                firsts[kind] = job
        return [*kept, *firsts.values()]

    def _next(self, family: Family, rest: Iterator[LiveJob]) -> LiveJob | None:
        job = next((job for job in rest if job.can_start), None)
        if job:
            self._rest[job] = family, rest
        return job

    def _narrow(self, family: Family, member: LiveJob) -> None:
        if family:
            self._openings[family] = Openings(self._plan, family, member, self._nodes, self._unspoken)

    def _search(self, family: Family) -> Iterator[LiveJob]:
        jobs = self._plan.cluster.jobs
        oldest = jobs[family.least.entry.job]
        given = None
        if self._unspoken is None:
            self._narrow(family, oldest)  # since few jobs fit a gap
            key = partial(self._order.least_to_backfill, oldest)
        else:
            key = partial(self._order.least_among_own, oldest)
            if self._order.among_own(oldest) == key(family.least):  # as is usual, and most passes end with it
                given = oldest.scheduling_class
                yield oldest
        for job in map(jobs.__getitem__, family.search(key, partial(self._is_wanted, family, oldest))):
            if job.scheduling_class is not given:
                yield job

    def _is_wanted(self, family: Family, member: LiveJob, least: Least) -> bool:
        openings = self._openings.get(family)
        if not openings:
            return True
        if not openings.admit(least):
            return False
        for scope in limit_checks.scopes_of(self._plan.cluster, member):
            first = self._plan.group.at_limit.get(scope)
            if not first or first.fits or scope.holder is not member.user or not first.competes_with(member):
                continue
            if self._order.among_own(first.job) < self._order.least_among_own(member, least):
                return False
        return True


def _may_exceed(memory_bytes: int, least: Least) -> bool:
    return -least.minus_memory_bytes > memory_bytes

"""Looking back over jobs and the slots that they held: for listings, accounting and the simulator."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.cluster.nodes import Allocation
from rota.model.jobs.job import Job, JobFilter, State
from rota.model.text import folded
from rota.model.views import NodeWork
from rota.store.db.damage import JOB_COLUMNS, Damage
from rota.store.db.database import Database, Statement
from rota.store.schema import jobs, slots

_PAGE_JOBS = 500
_ALLOCATION = msgspec.json.Decoder(Allocation)


def _unless_null(name: str, column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    return column == sa.func.coalesce(bindparam(name), column)


_OF_PROJECT = _unless_null("project", sa.func.coalesce(jobs.c.project, sa.literal_column("''")))
_NEWEST = (
    sa.select(*JOB_COLUMNS)
    .where(jobs.c.id < bindparam("before"), _unless_null("queue", jobs.c.queue))
    .where(_OF_PROJECT)
    .where(jobs.c.state.in_([bindparam(state.value) for state in State]))
    .where(jobs.c.submitted_at >= bindparam("since"), jobs.c.submitted_at < bindparam("until"))
    .where(sa.or_(jobs.c.ended_at.is_(None), jobs.c.ended_at >= bindparam("ended_since")))
    .order_by(jobs.c.id.desc())
    .limit(bindparam("limit"))
)
_RECENT = Statement(_NEWEST.where(_unless_null("owner", jobs.c.owner)))
# Apart, so that it reads only the index of names.
_MATCHING = (
    sa.select(jobs.c.id)
    .where(
        jobs.c.name.ilike(bindparam("pattern"), escape="/")
        | jobs.c.owner.ilike(bindparam("pattern"), escape="/")
        | (jobs.c.id == bindparam("number"))
    )
    .correlate(None)
)
_FOUND = Statement(
    _NEWEST.where(_unless_null("owner", jobs.c.owner), _unless_null("name", jobs.c.name)).where(
        jobs.c.id.in_(_MATCHING)
    )
)
_NAMED = Statement(_NEWEST.where(jobs.c.owner == bindparam("owner"), jobs.c.name == bindparam("name")))
_CANCELLED_LATER = Statement(
    sa.select(*JOB_COLUMNS)
    .where(jobs.c.id > bindparam("after"), jobs.c.state == State.CANCELLED.value)
    .where(_unless_null("owner", jobs.c.owner), jobs.c.record.like('%"stranded":[[%'))
    .order_by(jobs.c.id)
)
_SLOTS = sa.select(
    slots.c.id,
    jobs.c.owner,
    sa.case((slots.c.id > jobs.c.charged_after, jobs.c.project)),
    *slots.c["job", "queue", "node", "opened_at", "ended_at", "running_since", "tasks"],
    # SQLite lets a damaged one hold text.
    *(sa.cast(each, sa.Float) for each in slots.c["cpu_s", "unmeasured_s", "peak_byte_s", "peak_known_s"]),
    slots.c.allotment,
).join_from(slots, jobs)
_HELD = Statement(
    _SLOTS.where(slots.c.id >= bindparam("first"), slots.c.id < bindparam("stop"))
    .where(slots.c.opened_at < bindparam("until"))
    .where(sa.or_(slots.c.ended_at.is_(None), slots.c.ended_at > bindparam("since")))
)
_HELD_BY_JOB = Statement(
    _SLOTS.where(slots.c.job == bindparam("job"), slots.c.id > bindparam("after"))
    .order_by(slots.c.id)
    .limit(bindparam("limit"))
)
_TIME_HELD = Statement(
    sa.select(sa.func.count(), sa.func.sum(slots.c.ended_at - slots.c.opened_at)).where(
        slots.c.job == bindparam("job"),
        slots.c.allotment.not_like('%"anchors"%'),
        slots.c.allotment.not_like('%"leader"%'),
    )
)
_BY_NODE = Statement(
    sa.select(slots.c.node, *map(sa.func.sum, slots.c["tasks", "busy_s", "sent_bytes", "returned_bytes"]))
    .where(slots.c.job == bindparam("job"))
    .group_by(slots.c.node)
    .order_by(slots.c.node)
)


class Held(NamedTuple):
    """What one slot held and when, and what its ended attempts used. `Slot` describes the fields."""

    user: str
    project: str | None
    job: int
    queue: str
    node: str
    opened_at: float
    ended_at: float | None
    running_since: float | None
    tasks: int
    cpu_s: float
    unmeasured_s: float
    peak_byte_s: float
    peak_known_s: float
    allocation: Allocation


class Accounting:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def newest(self, wanted: JobFilter, before: int, limit: int) -> list[Job]:
        """The database finds what may match a search, since it knows the letter case of ASCII alone."""
        states: Collection[State] = wanted.states or set(State)
        word = max(
            folded(wanted.search).split(), key=lambda word: len(word.encode("ascii", "ignore")), default=""
        )
        if word:
            statement = _FOUND
        elif wanted.name is not None:
            statement = _NAMED
        else:
            statement = _RECENT
        values = {
            "pattern": re.sub(r"[^ -~]+", "%", "%" + re.sub(r"[%_/]", r"/\g<0>", word) + "%"),
            "number": int(word) if re.fullmatch(r"[0-9]{1,15}", word) else 0,
            **msgspec.structs.asdict(wanted) | {"states": None},
            **{state.value: state.value if state in states else "" for state in State},
        }
        found: list[Job] = []
        is_exact = not (word or wanted.failing)
        page_size = limit if is_exact else max(limit, _PAGE_JOBS)
        while len(found) < limit:
            rows = self._db.run(statement, **values, before=before, limit=page_size)
            page = [self._damage.job(*row) for row in rows]
            found += page if is_exact else filter(wanted.passes, page)
            if len(page) < page_size:
                break
            before = page[-1].id
        return found[:limit]

    def stranded(self, owner: str, after: int) -> list[Job]:
        """The owner's later jobs that were cancelled because a dependency failed, oldest first."""
        return [self._damage.job(*row) for row in self._db.run(_CANCELLED_LATER, owner=owner, after=after)]

    def held(self, ids: range, since: float, until: float) -> list[Held]:
        """Those of these slots that were open at some time in between."""
        return self._held(self._db.run(_HELD, first=ids.start, stop=ids.stop, since=since, until=until))

    def held_by_job(self, job: int, page_size: int) -> Iterator[list[Held]]:
        """Each page is read only when it is asked for."""
        after = 0
        while rows := self._db.run(_HELD_BY_JOB, job=job, after=after, limit=page_size).fetchall():
            yield self._held(rows)
            after = rows[-1][0]

    def _held(self, rows: Iterable[Any]) -> list[Held]:
        return [
            Held._make([*row, allocation])
            for key, *row, encoded in rows
            if (allocation := self._damage.read("slot", key, _ALLOCATION.decode, encoded))
        ]

    def by_node(self, job: int) -> list[NodeWork]:
        return [NodeWork(*row) for row in self._db.run(_BY_NODE, job=job)]

    def time_held(self, job: int) -> tuple[int, float]:
        """How many slots a finished job had, and for how many seconds in all."""
        count, seconds = self._db.first(_TIME_HELD, job=job)
        return count, seconds or 0

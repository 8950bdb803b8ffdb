"""A job's failed tasks, by the signature that each failure was stored with."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.jobs.tasks import Cause, Ending
from rota.store.attempt_history import ENDING, UNREADABLE
from rota.store.db.damage import Damage
from rota.store.db.database import Database, Statement
from rota.store.schema import attempts

_PAGE_ROWS = 1_000
_FAILED = sa.and_(
    attempts.c.job == bindparam("job"),
    attempts.c.final,
    attempts.c.cause != Cause.SUCCESS.value,
    attempts.c.cause != Cause.CANCELLED.value,
    attempts.c.cause != Cause.DEPENDENCY.value,
)
_SIGNATURES = Statement(
    sa.select(
        attempts.c.kind, sa.func.count(), sa.func.min(attempts.c.ending) == sa.func.max(attempts.c.ending)
    )
    .where(_FAILED)
    .group_by(attempts.c.kind)
    .order_by(sa.func.count().desc(), sa.func.min(attempts.c.first))
    .limit(bindparam("limit"))
)
_WITH_SIGNATURE = Statement(
    sa.select(attempts.c.first, attempts.c.ending)
    .where(_FAILED, attempts.c.kind == bindparam("signature"))
    .order_by(attempts.c.first)
    .limit(bindparam("limit"))
)
_IN_SPAN = Statement(
    sa.select(attempts.c.first, attempts.c.kind)
    .where(_FAILED, attempts.c.first >= bindparam("first"), attempts.c.first < bindparam("stop"))
    .order_by(attempts.c.first)
    .limit(bindparam("limit"))
)


class Failures:
    def __init__(self, database: Database, damage: Damage) -> None:
        self._db = database
        self._damage = damage

    def signatures(self, job: int, most: int) -> list[tuple[str, int, bool]]:
        """The commonest first, each with its number of tasks, and whether they have all ended in the very same way."""
        return [
            (kind, count, bool(same)) for kind, count, same in self._db.run(_SIGNATURES, job=job, limit=most)
        ]

    def with_signature(self, job: int, signature: str, most: int) -> dict[int, Ending]:
        """The first ones, by position."""
        rows = self._db.run(_WITH_SIGNATURE, job=job, signature=signature, limit=most).fetchall()
        return {
            first: self._damage.read("attempt", (job, first), ENDING.decode, ending) or UNREADABLE
            for first, ending in rows
        }

    def in_span(self, job: int, span: range) -> Iterator[tuple[int, str]]:
        """The position and signature of each."""
        first = span.start
        while rows := self._db.run(
            _IN_SPAN, job=job, first=first, stop=span.stop, limit=_PAGE_ROWS
        ).fetchall():
            yield from rows
            first = rows[-1][0] + 1

"""How much of the server's disk each job takes."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.store.blobs import Blobs
from rota.store.db.database import Database, Statement
from rota.store.schema import inputs, job_blobs, jobs, slots

_JOBS_AT_ONCE = 200
_BLOBS_AT_ONCE = 200


def _sum(value: sa.ColumnElement[int], table: sa.Table) -> sa.ScalarSelect[int]:
    return sa.select(sa.func.sum(value)).where(table.c.job == jobs.c.id).scalar_subquery()


# What came through its slots' journals is its output and small results, so those need not be read.
_JOBS = Statement(
    sa.select(
        jobs.c.id, jobs.c.owner, _sum(slots.c.received, slots), _sum(sa.func.length(inputs.c.data), inputs)
    )
    .where(jobs.c.id > bindparam("after"), ~jobs.c.expired)
    .order_by(jobs.c.id)
    .limit(bindparam("limit"))
)
_BLOBS = Statement(
    sa.select(job_blobs.c.blob)
    .where(job_blobs.c.job == bindparam("of"), job_blobs.c.blob > bindparam("after"))
    .order_by(job_blobs.c.blob)
    .limit(bindparam("limit"))
)


def shares(database: Database, blobs: Blobs) -> Iterator[tuple[int, int]]:
    """Jobs with sizes, which add up to what each takes. Little is read for one, and commits may come between."""
    job = 0
    while page := database.run(_JOBS, after=job, limit=_JOBS_AT_ONCE).fetchall():
        for job, owner, reported_bytes, input_bytes in page:
            yield job, int(reported_bytes or 0) + int(input_bytes or 0)
            for names in _pages_of_blobs(database, job):
                yield job, blobs.size(owner, names)


def _pages_of_blobs(database: Database, job: int) -> Iterator[list[str]]:
    last = ""
    while names := [name for (name,) in database.run(_BLOBS, of=job, after=last, limit=_BLOBS_AT_ONCE)]:
        last = names[-1]
        yield names

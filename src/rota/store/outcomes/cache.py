"""Which calls are the same, in jobs with a cache. Their results stay where they are, among the attempts."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.jobs.tasks import TaskId
from rota.store.db.database import Database, Statement, insert
from rota.store.schema import cache, jobs

_CANDIDATES = 8
_OF_JOB = cache.c.job == bindparam("of")
_ADD = insert(cache, "job position call")
_CALL = Statement(sa.select(cache.c.call).where(_OF_JOB, cache.c.position == bindparam("at")))
_SET_KEY = Statement(cache.update().where(_OF_JOB, cache.c.position == bindparam("at")), ["key"])
_WITH_KEY = Statement(
    sa.select(cache.c.job, cache.c.position)
    .join_from(cache, jobs)
    .where(cache.c.key == bindparam("key"), jobs.c.owner == bindparam("owner"), ~jobs.c.expired)
    .order_by(cache.c.job.desc())
    .limit(bindparam("limit"))
)
_FORGET = Statement(
    cache.delete().where(
        _OF_JOB, cache.c.position >= bindparam("first"), cache.c.position < bindparam("stop")
    )
)


class Cache:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, job: int, calls: Mapping[int, bytes]) -> None:
        """By position, the client's digest of all but the call's inputs."""
        self._db.run_many(_ADD, [{"job": job, "position": key, "call": call} for key, call in calls.items()])

    def call(self, task: TaskId) -> bytes | None:
        row = self._db.first(_CALL, of=task.job, at=task.position)
        return None if row is None else bytes(row[0])

    def set_key(self, task: TaskId, key: bytes) -> None:
        self._db.run(_SET_KEY, of=task.job, at=task.position, key=key)

    def with_key(self, owner: str, key: bytes) -> list[TaskId]:
        """The newest few, whether or not they have succeeded."""
        return [TaskId(*row) for row in self._db.run(_WITH_KEY, owner=owner, key=key, limit=_CANDIDATES)]

    def forget(self, job: int, spans: Iterable[range]) -> None:
        self._db.run_many(_FORGET, [{"of": job, "first": span.start, "stop": span.stop} for span in spans])

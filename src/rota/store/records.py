"""The scheduler's state on disk: events are written here, and jobs come back from here."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import bindparam

from rota.model import events
from rota.model.jobs import Job
from rota.model.nodes import Allotment, Node, Slot
from rota.model.queues import Queue
from rota.model.tasks import Cause, Phase, Standing
from rota.model.users import User
from rota.store.credentials import REVOKE_JOB, REVOKE_NODE
from rota.store.database import Database, Statement, StoreError, insert, upsert
from rota.store.fleet import Fleet
from rota.store.schema import attempts, inputs, jobs, nodes, queues, slots, tasks, users

log = logging.getLogger(__name__)
_JOB = msgspec.json.Decoder(Job)
_STANDING = " ".join(Standing.__struct_fields__)

_PUT_USER = upsert(users, "name record", "record")
_PUT_QUEUE = upsert(queues, "name record", "record")
_PUT_NODE = upsert(nodes, "name queue record", "queue record")
_PUT_JOB = upsert(
    jobs, "id owner queue name submitted_at state ended_at record", "queue state ended_at record"
)
_PROGRESS = Statement(
    jobs.update().where(
        jobs.c.id == bindparam("of"),
        jobs.c.queue == bindparam("queued_in"),
        jobs.c.ended_at.is_not_distinct_from(bindparam("ended")),
    ),
    ["state", "record"],
)
_PUT_RUN = upsert(tasks, f"job first {_STANDING}", _STANDING)
_PUT_SLOT = upsert(slots, " ".join(Slot.__struct_fields__), "ended_at closing received running running_since")
_ADD_ATTEMPTS = insert(attempts, "job first stop attempt slot final cause kind ending usage results")
_DROP_RUN = Statement(
    tasks.delete().where(tasks.c.job == bindparam("job"), tasks.c.first == bindparam("first"))
)
_UNFINISH = Statement(
    attempts.update()
    .where(attempts.c.job == bindparam("of"), attempts.c.attempt > 0, attempts.c.cause != Cause.SUCCESS.value)
    .where(attempts.c.first >= bindparam("low"), attempts.c.first < bindparam("high"))
    .values(final=False)
)

_NODES = Statement(sa.select(nodes.c.name, nodes.c.record))
_QUEUES = Statement(sa.select(queues.c.record))
_USERS = Statement(sa.select(users.c.record))
_LAST_JOB = Statement(sa.select(sa.func.max(jobs.c.id)))
_LAST_SLOT = Statement(sa.select(sa.func.max(slots.c.id)))
_UNFINISHED = Statement(sa.select(jobs.c.id).where(~jobs.c.expired, jobs.c.ended_at.is_(None)))
_ONE = Statement(sa.select(jobs.c.record, jobs.c.expired).where(jobs.c.id == bindparam("job")))
_RUN_AT = sa.select(sa.func.max(tasks.c.first)).where(
    tasks.c.job == bindparam("job"), tasks.c.first <= bindparam("first")
)
_RUNS = Statement(
    sa.select(tasks.c.first, *(tasks.c[name] for name in Standing.__struct_fields__))
    .where(tasks.c.job == bindparam("job"), tasks.c.first < bindparam("stop"))
    .where(tasks.c.first >= _RUN_AT.correlate(None).scalar_subquery())
    .order_by(tasks.c.first)
)
_OPEN_SLOTS = Statement(
    sa.select(*(slots.c[name] for name in Slot.__struct_fields__))
    .where(slots.c.job == bindparam("job"), slots.c.ended_at.is_(None))
    .order_by(slots.c.id)
)
_WEIGHTS = Statement(
    sa.select(inputs.c.stop, inputs.c.weight_bytes)
    .where(inputs.c.job == bindparam("job"))
    .order_by(inputs.c.stop)
)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Records:
    def __init__(self, database: Database) -> None:
        self._db, self.fleet = database, Fleet(database)

    def save(self, happened: Iterable[events.Event]) -> None:
        db = self._db
        ended: list[Mapping[str, Any]] = []
        for event in happened:
            match event:
                case events.JobChanged(job):
                    self._put_job(job)
                    if job.terms.where.farm and job.state.finished:
                        db.run(REVOKE_JOB, of=job.id)
                case events.TasksChanged(job, runs, merged):
                    db.run_many(_DROP_RUN, [{"job": job, "first": first} for first in merged])
                    db.run_many(
                        _PUT_RUN, [{"job": job, "first": first, **asdict(run)} for first, run in runs]
                    )
                case events.SlotChanged(slot):
                    db.run(_PUT_SLOT, **asdict(slot) | {"allotment": _json(slot.allotment)})
                case events.PoolChanged() | events.MachineChanged():
                    self.fleet.save(event)
                case events.UserChanged(user):
                    db.run(_PUT_USER, name=user.name, record=_json(user))
                case events.QueueChanged(queue):  # a removed one's row stays too
                    db.run(_PUT_QUEUE, name=queue.name, record=_json(queue))
                case events.AttemptsEnded():
                    ended.append(_attempts_row(event))
                case events.TasksRetried(job, first, stop):
                    db.run_many(_ADD_ATTEMPTS, ended)
                    ended = []
                    db.run(_UNFINISH, of=job, low=first, high=stop)
                case events.NodeChanged(node):
                    db.run(_PUT_NODE, name=node.name, queue=node.queue, record=_json(node))
                    if node.removed:  # its row stays, because its slots are history
                        db.run(REVOKE_NODE, name=node.name)
        db.run_many(_ADD_ATTEMPTS, ended)

    def _put_job(self, job: Job) -> None:
        changing, queue = (
            {"state": job.state, "ended_at": job.ended_at, "record": _json(job)},
            job.terms.queue,
        )
        # Most changes are progress, and naming an indexed column would rewrite a page of its index.
        if not self._db.run(_PROGRESS, of=job.id, queued_in=queue, ended=job.ended_at, **changing).rowcount:
            fixed = {"id": job.id, "owner": job.owner, "name": job.name, "submitted_at": job.submitted_at}
            self._db.run(_PUT_JOB, queue=queue, **fixed, **changing)

    def last_ids(self) -> tuple[int, int, int]:
        """Of jobs, slots and machines."""
        return self._db.first(_LAST_JOB)[0] or 0, self._db.first(_LAST_SLOT)[0] or 0, self.fleet.last_id()

    def nodes(self) -> list[Node]:
        known = (msgspec.json.decode(record, type=Node) for _, record in self._db.run(_NODES))
        return [node for node in known if not node.removed]

    def queues(self) -> list[Queue]:
        known = (msgspec.json.decode(record, type=Queue) for (record,) in self._db.run(_QUEUES))
        return [queue for queue in known if not queue.removed]

    def users(self) -> list[User]:
        return [msgspec.json.decode(record, type=User) for (record,) in self._db.run(_USERS)]

    def unfinished(self) -> Iterator[events.SavedJob]:
        for (job_id,) in sorted(self._db.run(_UNFINISHED)):
            try:
                job = self.job(job_id)
                assert job
                yield self.saved(job)
            except (StoreError, ValueError) as error:
                log.error("job %d is set aside: %s", job_id, error)

    def saved(self, job: Job) -> events.SavedJob:
        return events.SavedJob(
            job,
            self.runs(job.id, 0, job.tasks.total),
            list(self._db.run(_WEIGHTS, job=job.id)),
            [_slot(*row) for row in self._db.run(_OPEN_SLOTS, job=job.id)],
        )

    def runs(self, job: int, first: int, stop: int) -> list[tuple[int, Standing]]:
        """The runs that overlap a span, each with the position where it starts."""
        rows = self._db.run(_RUNS, job=job, first=first, stop=stop)
        return [(start, Standing(Phase(phase), *rest)) for start, phase, *rest in rows]

    def job(self, job_id: int) -> Job | None:
        row = self._db.first(_ONE, job=job_id)
        try:
            return None if row is None else _JOB.decode(row[0])
        except msgspec.DecodeError as error:
            raise StoreError(f"the record of job {job_id} cannot be read: {error}") from None

    def expired(self, job_id: int) -> bool:
        return bool(self._db.first(_ONE, job=job_id)[1])


def _slot(key: int, job: int, node: str, queue: str, allotment: str, *rest: Any) -> Slot:
    return Slot(key, job, node, queue, msgspec.json.decode(allotment, type=Allotment), *rest)


def _attempts_row(event: events.AttemptsEnded) -> dict[str, Any]:
    return asdict(event) | {
        "cause": event.ending.cause,
        "kind": event.ending.kind,
        "ending": _json(event.ending),
        "usage": msgspec.msgpack.encode(event.usage),
        "results": msgspec.msgpack.encode(event.values) if event.values else None,
    }

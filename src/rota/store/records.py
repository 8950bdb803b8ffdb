"""The scheduler's state on disk: events are written here, and jobs come back from here."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import bindparam

from rota.model import events
from rota.model.jobs import Job
from rota.model.limits import MAX_ID
from rota.model.nodes import Allotment, Node, Slot
from rota.model.queues import Queue
from rota.model.tasks import Cause, Phase, Standing
from rota.model.users import User
from rota.model.uses import NodeUse
from rota.store.credentials import REVOKE_JOB, REVOKE_NODE
from rota.store.database import Database, Statement, StoreError, insert, upsert
from rota.store.fleet import Fleet
from rota.store.schema import attempts, inputs, jobs, nodes, queues, slots, tasks, users, uses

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
_OF_A_SLOT = "ended_at closing received running running_since ready tasks busy_s sent_bytes returned_bytes"
_PUT_SLOT = upsert(slots, " ".join(Slot.__struct_fields__), _OF_A_SLOT)
_SLOT_PROGRESS = Statement(slots.update().where(slots.c.id == bindparam("of")), _OF_A_SLOT.split())
_PUT_USE = upsert(uses, "job node record", "record")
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
_NEXT_SLOT = Statement(sa.select(sa.func.min(slots.c.id)).where(slots.c.id >= bindparam("first")))
_LIVE = sa.select(jobs.c.id).where(~jobs.c.expired, jobs.c.ended_at.is_(None))
_UNFINISHED = Statement(_LIVE.add_columns(jobs.c.record).order_by(jobs.c.id))
_ONE = Statement(
    sa.select(jobs.c.record, jobs.c.expired, jobs.c.trimmed).where(jobs.c.id == bindparam("job"))
)
_RUN_AT = sa.select(sa.func.max(tasks.c.first)).where(
    tasks.c.job == bindparam("job"), tasks.c.first <= bindparam("first")
)
_RUNS = Statement(
    sa.select(tasks.c.first, *(tasks.c[name] for name in Standing.__struct_fields__))
    .where(tasks.c.job == bindparam("job"), tasks.c.first < bindparam("stop"))
    .where(tasks.c.first >= _RUN_AT.correlate(None).scalar_subquery())
    .order_by(tasks.c.first)
    .limit(bindparam("limit"))
)
# The parts of a saved job, each with its column that names the job.
_PARTS: list[tuple[Any, Any]] = [
    (
        tasks.c.job,
        sa.select(*tasks.c["first", *Standing.__struct_fields__]).order_by(tasks.c.job, tasks.c.first),
    ),
    (
        inputs.c.job,
        sa.select(*inputs.c["stop", "weight_bytes", "node"]).order_by(inputs.c.job, inputs.c.stop),
    ),
    (
        slots.c.job,
        sa.select(*slots.c[Slot.__struct_fields__])
        .where(slots.c.ended_at.is_(None))
        .order_by(slots.c.job, slots.c.id),
    ),
    (uses.c.job, sa.select(uses.c.record)),
]
_OF_ONE = [Statement(part.where(job == bindparam("job"))) for job, part in _PARTS]
_OF_UNFINISHED = [
    Statement(part.with_only_columns(job.label("of"), *part.selected_columns).where(job.in_(_LIVE)))
    for job, part in _PARTS
]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Records:
    def __init__(self, database: Database) -> None:
        self._db, self.fleet = database, Fleet(database)
        # The first step after a restart touches every job, and changes few.
        self._as_read: dict[int, Job] = {}

    def save(self, happened: Iterable[events.Event]) -> None:
        db = self._db
        ended: list[Mapping[str, Any]] = []
        reporting: list[Mapping[str, Any]] = []
        changed_slots: list[Mapping[str, Any]] = []
        for event in happened:
            match event:
                case events.JobChanged(job):
                    if self._as_read.pop(job.id, None) != job:
                        self._put_job(job)
                    if job.terms.where.farm and job.state.finished:
                        db.run(REVOKE_JOB, of=job.id)
                case events.TasksChanged(job, runs, merged) if runs or merged:
                    db.run_many(_DROP_RUN, [{"job": job, "first": first} for first in merged])
                    db.run_many(
                        _PUT_RUN, [{"job": job, "first": first, **asdict(run)} for first, run in runs]
                    )
                case events.SlotChanged(slot) if slot.received:  # so it has been stored before
                    reporting.append(asdict(slot) | {"of": slot.id})
                case events.SlotChanged(slot):
                    changed_slots.append(asdict(slot) | {"allotment": _json(slot.allotment)})
                case events.PoolChanged() | events.MachineChanged() | events.Charged():
                    self.fleet.save(event)
                case events.UseChanged(job, use):
                    db.run(_PUT_USE, job=job, node=use.node, record=_json(use))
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
        db.run_many(_PUT_SLOT, changed_slots)
        db.run_many(_SLOT_PROGRESS, reporting)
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

    def next_slot(self, first: int) -> int | None:
        """The lowest id from this one on. A restore leaves a wide gap."""
        found: int | None = self._db.first(_NEXT_SLOT, first=first)[0]
        return found

    def nodes(self) -> list[Node]:
        known = (msgspec.json.decode(record, type=Node) for _, record in self._db.run(_NODES))
        return [node for node in known if not node.removed]

    def queues(self) -> list[Queue]:
        known = (msgspec.json.decode(record, type=Queue) for (record,) in self._db.run(_QUEUES))
        return [queue for queue in known if not queue.removed]

    def users(self) -> list[User]:
        return [msgspec.json.decode(record, type=User) for (record,) in self._db.run(_USERS)]

    def unfinished(self) -> Iterator[events.SavedJob]:
        """A query for each table, and not for each job."""
        parts = [defaultdict[int, list[Any]](list) for _ in _OF_UNFINISHED]
        for part, statement in zip(parts, _OF_UNFINISHED, strict=True):
            for key, *row in self._db.run(statement):
                part[key].append(row)
        for key, record in self._db.run(_UNFINISHED).fetchall():
            try:
                job = self._as_read[key] = _JOB.decode(record)
                yield _saved(job, *(part.pop(key, ()) for part in parts))
            except ValueError as error:
                log.error("job=%d is set aside: %s", key, error)

    def saved(self, job: Job) -> events.SavedJob:
        return _saved(job, *(self._db.run(statement, job=job.id) for statement in _OF_ONE))

    def runs(self, job: int, first: int, stop: int, limit: int = MAX_ID) -> list[tuple[int, Standing]]:
        """The runs that overlap a span, each with the position where it starts."""
        rows = self._db.run(_RUNS, job=job, first=first, stop=stop, limit=limit)
        return _runs(rows)

    def run_pages(
        self, job: int, first: int, stop: int, size: int
    ) -> Iterator[list[tuple[int, int, Standing]]]:
        """The runs of a span, cut to it, with `size` in a page. Each page is read only when it is asked for."""
        while first < stop:
            runs = self.runs(job, first, stop, size + 1)
            edges = [first, *(start for start, _ in runs[1:]), stop]
            page = [(edges[i], edges[i + 1], standing) for i, (_, standing) in enumerate(runs[:size])]
            yield page
            first = page[-1][1]

    def job(self, job_id: int) -> Job | None:
        row = self._db.first(_ONE, job=job_id)
        try:
            return None if row is None else _JOB.decode(row[0])
        except msgspec.DecodeError as error:
            raise StoreError(f"the record of job {job_id} cannot be read: {error}") from None

    def expired(self, job_id: int) -> bool:
        return bool(self._db.first(_ONE, job=job_id)[1])

    def trimmed(self, job_id: int) -> bool:
        return bool(self._db.first(_ONE, job=job_id)[2])


def _saved(job: Job, runs: Any, pieces: Any, held: Any, used: Any) -> events.SavedJob:
    return events.SavedJob(
        job,
        _runs(runs),
        list(map(tuple, pieces)),
        [_slot(*row) for row in held],
        [msgspec.json.decode(record, type=NodeUse) for (record,) in used],
    )


def _runs(rows: Iterable[Any]) -> list[tuple[int, Standing]]:
    return [(start, Standing(Phase(phase), *rest)) for start, phase, *rest in rows]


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

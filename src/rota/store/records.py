"""The core's state on disk: its events are written here, and after a restart the state is read back from here.

Most rows hold one of the model's records as JSON, beside the columns that are searched for. Each event replaces
the rows of what it names; only attempts and charges are added to. A row that cannot be read goes to `db/damage.py`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import index
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam

from rota.errors import DamagedError
from rota.model import events
from rota.model.cluster.nodes import Allocation, Grant, Node, Slot
from rota.model.cluster.projects import Project, check_project
from rota.model.cluster.queues import Queue, check_queue
from rota.model.cluster.users import User, check_user
from rota.model.input_limits import MAX_ID
from rota.model.jobs.job import Job
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.tasks import ON_SLOT, Cause, PartEnded, Phase, TaskState
from rota.model.results import signatures
from rota.store.credentials import REVOKE_JOB, REVOKE_NODE
from rota.store.db import damage
from rota.store.db.damage import JOB_COLUMNS, Damage
from rota.store.db.database import Database, Statement, as_json, insert, upsert
from rota.store.db.ids import Ids
from rota.store.machine_records import MachineRecords
from rota.store.outcomes.notifications import Notifications
from rota.store.payloads import Payloads, join_depends_on
from rota.store.schema import (
    attempts,
    credentials,
    inputs,
    jobs,
    nodes,
    projects,
    queues,
    slots,
    tasks,
    users,
    uses,
)

_NODE = msgspec.json.Decoder(Node)
_PROJECT = msgspec.json.Decoder(Project)
_QUEUE = msgspec.json.Decoder(Queue)
_USER = msgspec.json.Decoder(User)
_TASK_STATE = " ".join(TaskState.__struct_fields__)

_PUT_USER = upsert(users, "name record", "record")
_PUT_PROJECT = upsert(projects, "name record", "record")
_DROP_PROJECT = Statement(projects.delete().where(projects.c.name == bindparam("of")))
_PUT_QUEUE = upsert(queues, "name record", "record")
_PUT_NODE = upsert(nodes, "name queue record", "queue record")
_CHANGING_IN_A_JOB = "project charged_after queue name state ended_at record"
_PUT_JOB = upsert(jobs, f"id owner submitted_at {_CHANGING_IN_A_JOB}", _CHANGING_IN_A_JOB)
_PROGRESS = Statement(
    jobs.update().where(
        jobs.c.id == bindparam("of"),
        jobs.c.queue == bindparam("queued_in"),
        jobs.c.name == bindparam("named"),
        jobs.c.ended_at.is_not_distinct_from(bindparam("ended")),
    ),
    ["state", "record"],
)
_PUT_RUN = upsert(tasks, f"job first {_TASK_STATE}", _TASK_STATE)
_CHANGING_IN_A_SLOT = (
    "ended_at closing received running running_since ready tasks busy_s sent_bytes returned_bytes unstored"
    " queue preempted_for cpu_s unmeasured_s peak_byte_s peak_known_s parts"
)
_PUT_SLOT = upsert(slots, " ".join(Slot.__struct_encode_fields__), _CHANGING_IN_A_SLOT)
_SLOT_PROGRESS = Statement(slots.update().where(slots.c.id == bindparam("of")), _CHANGING_IN_A_SLOT.split())
_PUT_USE = upsert(uses, "job node record", "record")
_ADD_ATTEMPTS = insert(
    attempts, "job first stop attempt slot final cause kind ending usage results reported edited"
)
_DROP_RUN = Statement(
    tasks.delete().where(tasks.c.job == bindparam("job"), tasks.c.first == bindparam("first"))
)
_SKIPPED_WITH = Statement(
    sa.select(attempts)
    .where(attempts.c.job == bindparam("job"), attempts.c.final, attempts.c.cause == Cause.DEPENDENCY.value)
    .where(attempts.c.first <= bindparam("task"))
    .order_by(attempts.c.first.desc())
    .limit(1)
)
_SHORTEN = Statement(attempts.update().where(attempts.c.id == bindparam("of")), ["stop"])
_MARK_NOT_FINAL = Statement(
    attempts.update()
    .where(attempts.c.job == bindparam("of"), attempts.c.cause != Cause.SUCCESS.value)
    .where(sa.or_(attempts.c.attempt > 0, attempts.c.cause == Cause.DEPENDENCY.value))
    .where(attempts.c.first >= bindparam("low"), attempts.c.first < bindparam("high"))
    .values(final=False)
)

_NODES = Statement(sa.select(*nodes.c["name", "record", "queue"]))
_GRANT = Statement(
    sa.select(*credentials.c[Grant.__struct_fields__]).where(
        credentials.c.kind != "join", credentials.c.node == bindparam("name")
    )
)
_QUEUES = Statement(sa.select(queues.c.name, queues.c.record))
_PROJECTS = Statement(sa.select(projects.c.name, projects.c.record))
_USERS = Statement(sa.select(users.c.name, users.c.record))
_LAST_JOB = Statement(sa.select(sa.func.max(jobs.c.id)))
_LAST_SLOT = Statement(sa.select(sa.func.max(slots.c.id)))
_NEXT_SLOT = Statement(sa.select(sa.func.min(slots.c.id)).where(slots.c.id >= bindparam("first")))
_LIVE = sa.select(jobs.c.id).where(~jobs.c.expired, jobs.c.ended_at.is_(None))
_UNFINISHED = Statement(_LIVE.with_only_columns(*JOB_COLUMNS).order_by(jobs.c.id))
_ONE = Statement(sa.select(*JOB_COLUMNS).where(jobs.c.id == bindparam("job")))
_KEPT = Statement(sa.select(jobs.c.expired, jobs.c.trimmed).where(jobs.c.id == bindparam("job")))
_RUN_AT = sa.select(sa.func.max(tasks.c.first)).where(
    tasks.c.job == bindparam("job"), tasks.c.first <= bindparam("first")
)
_RUNS = Statement(
    sa.select(tasks.c.first, *(tasks.c[name] for name in TaskState.__struct_fields__))
    .where(tasks.c.job == bindparam("job"), tasks.c.first < bindparam("stop"))
    .where(tasks.c.first >= _RUN_AT.correlate(None).scalar_subquery())
    .order_by(tasks.c.first)
    .limit(bindparam("limit"))
)
# The parts of a saved job, each with its column that names the job.
_PARTS: list[tuple[Any, Any]] = [
    (
        tasks.c.job,
        sa.select(*tasks.c["first", *TaskState.__struct_fields__]).order_by(tasks.c.job, tasks.c.first),
    ),
    (
        inputs.c.job,
        sa.select(*inputs.c["stop", "weight_bytes", "node", "depends_on"]).order_by(
            inputs.c.job, inputs.c.stop
        ),
    ),
    (
        slots.c.job,
        sa.select(*slots.c[Slot.__struct_encode_fields__])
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


class Run(NamedTuple):
    """Neighbouring tasks that are in the same state."""

    first: int
    stop: int
    task_state: TaskState


class Records:
    def __init__(self, database: Database, damaged: Damage) -> None:
        self._db = database
        self._damage = damaged
        self._payloads = Payloads(database)
        self._machine_records = MachineRecords(database, damaged)
        # The first pass after a restart touches every job, and changes few.
        self._as_read: dict[int, Job] = {}

    def save(self, happened: Iterable[events.Event]) -> None:
        db = self._db
        # Rows that are written together, at the end.
        ended: list[Mapping[str, Any]] = []
        reporting: list[Mapping[str, Any]] = []
        changed_slots: list[Mapping[str, Any]] = []
        for event in happened:
            match event:
                case events.JobChanged(job):
                    if self._as_read.pop(job.id, None) != job:
                        self._put_job(job)
                    if job.policy.notify_on:
                        Notifications(db).add_owed(job)
                    if job.policy.constraints.ssh_hosts and job.state.finished:
                        db.run(REVOKE_JOB, of=job.id)
                case events.TasksChanged(job, runs, merged) if runs or merged:
                    db.run_many(_DROP_RUN, [{"job": job, "first": first} for first in merged])
                    db.run_many(
                        _PUT_RUN, [{"job": job, "first": first, **asdict(run)} for first, run in runs]
                    )
                case events.SlotChanged(slot) if slot.received:  # so it has been stored before
                    reporting.append(_slot_row(slot) | {"of": slot.id})
                case events.SlotChanged(slot):
                    changed_slots.append(_slot_row(slot) | {"allotment": as_json(slot.allocation)})
                case events.AttemptsEnded():
                    ended.append(_attempts_row(event))
                case events.BatchAssigned() | events.TasksChanged():
                    pass  # nothing to store, and too frequent to try the other cases
                case events.PoolChanged() | events.MachineChanged() | events.Charged():
                    self._machine_records.save(event)
                case events.UseChanged(job, use):
                    db.run(_PUT_USE, job=job, node=use.node, record=as_json(use))
                case events.UserChanged(user) if not self._damage.has("user", user.name):
                    db.run(_PUT_USER, name=user.name, record=as_json(user))
                case events.ProjectChanged(project) if project.removed:
                    db.run(_DROP_PROJECT, of=project.name)
                case events.ProjectChanged(project) if not self._damage.has("project", project.name):
                    db.run(_PUT_PROJECT, name=project.name, record=as_json(project))
                case events.QueueChanged(queue) if queue.removed or not self._damage.has("queue", queue.name):
                    self._damage.mend("queue", queue.name)  # a removed one's row stays too
                    db.run(_PUT_QUEUE, name=queue.name, record=as_json(queue))
                case events.TasksRetried(job, first, stop, were_skipped):
                    db.run_many(_ADD_ATTEMPTS, ended)
                    ended = []
                    if were_skipped:
                        self._split_skipped(job, inside=first, at=first)
                        self._split_skipped(job, inside=stop - 1, at=stop)
                    db.run(_MARK_NOT_FINAL, of=job, low=first, high=stop)
                case events.NodeChanged(node) if node.removed or not self._damage.has("node", node.name):
                    self._damage.mend("node", node.name)
                    db.run(_PUT_NODE, name=node.name, queue=node.queue, record=as_json(node))
                    if node.removed:  # its row stays, because its slots are history
                        db.run(REVOKE_NODE, name=node.name)
        db.run_many(_PUT_SLOT, changed_slots)
        db.run_many(_SLOT_PROGRESS, reporting)
        db.run_many(_ADD_ATTEMPTS, ended)

    def _split_skipped(self, job: int, *, inside: int, at: int) -> None:
        """Tasks that were skipped together share a row, and those that are not retried keep their outcome."""
        found = self._db.first(_SKIPPED_WITH, job=job, task=inside)
        row = dict(zip(attempts.c.keys(), found or (), strict=False))
        if row and row["first"] < at < row["stop"]:
            self._db.run(_SHORTEN, of=row.pop("id"), stop=at)
            self._db.run(_ADD_ATTEMPTS, **row | {"first": at, "final": True})

    def _put_job(self, job: Job) -> None:
        self._damage.mend("job", job.id)  # a listing may have found the row of a live job damaged
        changing = {"state": job.state, "ended_at": job.ended_at, "record": as_json(job)}
        queue = job.policy.queue
        # Most changes are progress, and naming an indexed column would rewrite a page of its index.
        indexed = {"queued_in": queue, "named": job.name, "ended": job.ended_at}
        if not self._db.run(_PROGRESS, of=job.id, **indexed, **changing).rowcount:
            fixed = {"id": job.id, "owner": job.owner, "name": job.name, "submitted_at": job.submitted_at}
            charging = {"project": job.policy.project, "charged_after": job.charged_after}
            self._db.run(_PUT_JOB, queue=queue, **charging, **fixed, **changing)

    def last_ids(self) -> Ids:
        return Ids(
            job=self._db.first(_LAST_JOB)[0] or 0,
            slot=self._db.first(_LAST_SLOT)[0] or 0,
            machine=self._machine_records.last_id(),
        )

    def next_slot(self, first: int) -> int | None:
        """The lowest id from this one on. A restore leaves a wide gap."""
        found: int | None = self._db.first(_NEXT_SLOT, first=first)[0]
        return found

    def nodes(self) -> list[Node]:
        found = []
        for name, record, queue in self._db.run(_NODES).fetchall():
            node = self._damage.read("node", name, _node, name, record, queue)
            if not node:
                grant = Grant(*self._db.first(_GRANT, name=name) or ())
                node = damage.node_instead(name, queue, grant)
            if not node.removed:
                found.append(node)
        return found

    def queues(self) -> list[Queue]:
        known = (
            self._damage.read("queue", name, _queue, name, record) or damage.queue_instead(name)
            for name, record in self._db.run(_QUEUES)
        )
        return [queue for queue in known if not queue.removed]

    def users(self) -> list[User]:
        return [
            self._damage.read("user", name, _user, name, record) or damage.user_instead(name)
            for name, record in self._db.run(_USERS)
        ]

    def projects(self) -> list[Project]:
        return [
            self._damage.read("project", name, _project, name, record) or damage.project_instead(name)
            for name, record in self._db.run(_PROJECTS)
        ]

    def unfinished(self) -> Iterator[events.SavedJob]:
        """A query for each table, and not for each job."""
        parts = [defaultdict[int, list[Any]](list) for _ in _OF_UNFINISHED]
        for part, statement in zip(parts, _OF_UNFINISHED, strict=True):
            for key, *row in self._db.run(statement):
                part[key].append(row)
        for row in self._db.run(_UNFINISHED).fetchall():
            job = self._damage.job(*row)
            if saved := self._whole(job, [part.pop(job.id, ()) for part in parts]):
                self._as_read[job.id] = job
                yield replace(saved, pairing=self.pairing(job)) if job.policy.after else saved

    def pairing(self, job: Job) -> events.SavedPairing | None:
        """None unless it runs after others task by task. A damaged one of those counts as cancelled."""
        keys = {after.job for after in job.policy.after if after.each}
        if not keys:
            return None
        array = self._payloads.spec_or_blank(job.id).array
        others = dict.fromkeys(
            keys, events.SavedTasks(array, job.tasks.total, [(0, TaskState(Phase.CANCELLED))])
        )
        for key in keys:
            other = self.job(key)
            if other and not self._damage.has("job", key):
                with contextlib.suppress(DamagedError):
                    total = other.tasks.total
                    others[key] = events.SavedTasks(
                        self._payloads.spec(key).array, total, self.runs(key, 0, total)
                    )
        return events.SavedPairing(array, others)

    def saved(self, job: Job) -> events.SavedJob:
        if saved := self._whole(job, [self._db.run(statement, job=job.id) for statement in _OF_ONE]):
            return saved
        raise DamagedError(f"the record of job {job.id} is damaged", "submit it again")

    def _whole(self, job: Job, parts: list[Any]) -> events.SavedJob | None:
        if self._damage.has("job", job.id):
            return None
        return self._damage.read("job", job.id, _saved, job, *parts)

    def runs(self, job: int, first: int, stop: int, limit: int = MAX_ID) -> list[tuple[int, TaskState]]:
        """The runs that overlap a span, each with the position where it starts."""
        rows = self._db.run(_RUNS, job=job, first=first, stop=stop, limit=limit)
        return damage.decode(_runs, rows, f"the state of the tasks of job {job}")

    def run_pages(self, job: int, first: int, stop: int, size: int) -> Iterator[list[Run]]:
        """The runs of a span, cut to it, with `size` in a page. Each page is read only when it is asked for."""
        while first < stop:
            runs = self.runs(job, first, stop, size + 1)
            edges = [first, *(start for start, _ in runs[1:]), stop]
            page = [Run(edges[i], edges[i + 1], task_state) for i, (_, task_state) in enumerate(runs[:size])]
            yield page
            first = page[-1].stop

    def job(self, job_id: int) -> Job | None:
        row = self._db.first(_ONE, job=job_id)
        return None if row is None else self._damage.job(*row)

    def expired(self, job_id: int) -> bool:
        return bool(self._db.first(_KEPT, job=job_id)[0])

    def trimmed(self, job_id: int) -> bool:
        return bool(self._db.first(_KEPT, job=job_id)[1])


def _node(name: str, record: str, queue: str) -> Node:
    node = _NODE.decode(record)
    _require((node.name, node.queue) == (name, queue), "it has another name or queue than its row")
    return node


def _queue(name: str, record: str) -> Queue:
    queue = _QUEUE.decode(record)
    check_queue(queue)
    _require(queue.name == name, "it has another name than its row")
    return queue


def _user(name: str, record: str) -> User:
    user = _USER.decode(record)
    check_user(user)
    _require(user.name == name, "it has another name than its row")
    return user


def _project(name: str, record: str) -> Project:
    project = _PROJECT.decode(record)
    check_project(project)
    _require(project.name == name, "it has another name than its row")
    return project


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _saved(job: Job, runs: Any, pieces: Any, held: Any, used: Any) -> events.SavedJob:
    pieces = list(pieces)
    saved = events.SavedJob(
        job,
        _runs(runs),
        [(index(stop), index(weight_bytes), node) for stop, weight_bytes, node, _ in pieces],
        [_slot(*row) for row in held],
        [msgspec.json.decode(record, type=NodeUse) for (record,) in used],
        {} if job.state.finished else join_depends_on(data for *_, data in pieces),
    )
    starts = [start for start, _ in saved.runs]
    if job.tasks.total:
        _require(bool(starts) and starts[0] == 0 and starts[-1] < job.tasks.total, "some tasks have no state")
    needed = {task_state.slot for _, task_state in saved.runs if task_state.phase in ON_SLOT}
    _require(needed <= {slot.id for slot in saved.slots}, "a task is on a slot that is not open")
    return saved


def _runs(rows: Iterable[Any]) -> list[tuple[int, TaskState]]:
    return [(index(start), TaskState(Phase(phase), *map(index, rest))) for start, phase, *rest in rows]


def _slot(*row: Any) -> Slot:
    fields = dict(zip(Slot.__struct_encode_fields__, row, strict=True))
    fields["allotment"] = msgspec.json.decode(fields["allotment"], type=Allocation)
    fields["parts"] = msgspec.json.decode(fields["parts"] or "[]", type=tuple[PartEnded, ...])
    return msgspec.convert(fields, Slot, strict=False)


def _slot_row(slot: Slot) -> dict[str, Any]:
    return asdict(slot) | {"parts": as_json(slot.parts) if slot.parts else None}


def _attempts_row(event: events.AttemptsEnded) -> dict[str, Any]:
    return asdict(event) | {
        "cause": event.ending.cause,
        "kind": signatures.of(event.ending),
        "ending": as_json(event.ending),
        "usage": msgspec.msgpack.encode(event.usage),
        "results": msgspec.msgpack.encode(event.values) if event.values else None,
        "reported": msgspec.msgpack.encode(event.reported) if any(event.reported) else None,
        "edited": True if event.ending.edited else None,
    }

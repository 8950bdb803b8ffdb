"""What the core never holds: each job's task spec, inputs and blobs, and how much of that has been deleted."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import bindparam

from rota.model.input_limits import MAX_ID
from rota.model.jobs.job import State
from rota.model.jobs.task_spec import CallTexts, Command, Inputs, Python, TaskSpec
from rota.model.jobs.tasks import DependsOn, TaskId
from rota.store.db.damage import FAULTS, UnreadableError, decode
from rota.store.db.database import Database, Statement, insert, upsert
from rota.store.schema import HAS_INPUTS, dropped, inputs, job_blobs, jobs, submissions

_SPEC = msgpack.Decoder(TaskSpec)
_INPUTS = msgpack.Decoder(Inputs)
_TEXTS = msgpack.Decoder(CallTexts)
_PIECE_DEPENDS_ON = msgpack.Decoder(DependsOn)
_JOB = bindparam("of", type_=sa.BigInteger)
_PAGE_PIECES = 32

_ADD_SUBMISSION = insert(submissions, "job owner key work")
_ADD_INPUTS = insert(inputs, "job stop weight_bytes data node depends_on texts")
_ADD_BLOB = upsert(job_blobs, "job blob")
_BY_KEY = Statement(
    sa.select(submissions.c.job).where(
        submissions.c.owner == bindparam("owner"), submissions.c.key == bindparam("key")
    )
)
_GET_SPEC = Statement(sa.select(submissions.c.work).where(submissions.c.job == _JOB))
_SET_SPEC = Statement(submissions.update().where(submissions.c.job == _JOB), ["work"])
_GET_RETRY = Statement(
    sa.select(submissions.c.retry_tasks).where(
        submissions.c.job == _JOB, submissions.c.retry_key == bindparam("key")
    )
)
_SET_RETRY = Statement(submissions.update().where(submissions.c.job == _JOB), ["retry_key", "retry_tasks"])
_INPUTS_FROM = Statement(
    sa.select(inputs.c.stop, inputs.c.data)
    .where(inputs.c.job == _JOB, inputs.c.stop > bindparam("first"))
    .order_by(inputs.c.stop)
)
_TEXTS_AT = Statement(
    sa.select(inputs.c.stop, inputs.c.texts)
    .where(inputs.c.job == _JOB, inputs.c.stop > bindparam("first"))
    .order_by(inputs.c.stop)
    .limit(1)
)
_DEPENDS_ON_FROM = Statement(
    sa.select(inputs.c.stop, inputs.c.depends_on)
    .where(inputs.c.job == _JOB, inputs.c.stop > bindparam("first"), HAS_INPUTS)
    .order_by(inputs.c.stop)
    .limit(bindparam("limit"))
)
_TAKERS = Statement(
    sa.select(jobs.c.id).where(
        jobs.c.id.in_(sa.select(inputs.c.job).where(HAS_INPUTS)),
        jobs.c.owner == bindparam("owner"),
        jobs.c.state != State.SUCCEEDED.value,
    )
)
_ADD_RESULT = upsert(job_blobs, "job blob task")
_ADD_DROPPED = upsert(dropped, "job first stop")
_DROPPED_STOP = (
    sa.select(dropped.c.stop)
    .where(dropped.c.job == job_blobs.c.job, dropped.c.first <= job_blobs.c.task)
    .order_by(dropped.c.first.desc())
    .limit(1)
)
_DROPPED_RESULTS = Statement(
    sa.select(jobs.c.owner, job_blobs.c.job, job_blobs.c.task, job_blobs.c.blob)
    .join_from(job_blobs, jobs)
    .where(job_blobs.c.job.in_(sa.select(dropped.c.job)), job_blobs.c.task < _DROPPED_STOP.scalar_subquery())
)
_IS_BLOB = job_blobs.c.job == _JOB, job_blobs.c.blob == bindparam("chosen")
_SPARE_RESULT = Statement(job_blobs.update().where(*_IS_BLOB).values(task=sa.null()))
_DELETE_RESULT = Statement(job_blobs.delete().where(*_IS_BLOB))
_DUE = Statement(
    sa.select(jobs.c.id)
    .where(~jobs.c.expired, jobs.c.ended_at < bindparam("before"))
    .limit(bindparam("limit"))
)
_DUE_TO_TRIM = Statement(
    sa.select(jobs.c.id)
    .where(~jobs.c.trimmed, jobs.c.ended_at < bindparam("before"), ~jobs.c.expired)
    .limit(bindparam("limit"))
)
_KEPT = Statement(
    sa.select(jobs.c.id)
    .where(jobs.c.owner == bindparam("owner"), ~jobs.c.expired, jobs.c.ended_at < bindparam("before"))
    .order_by(jobs.c.id)
)
# A job that is expired and not trimmed still has rows to delete.
_EXPIRE = Statement(jobs.update().where(jobs.c.id == _JOB).values(expired=True, trimmed=sa.false()))
_TRIMMED = Statement(jobs.update().where(jobs.c.id == _JOB).values(trimmed=True))
_HALF_DELETED = Statement(sa.select(jobs.c.id).where(~jobs.c.trimmed, jobs.c.expired))
_USES = Statement(
    sa.select(job_blobs.c.job).where(job_blobs.c.job == _JOB, job_blobs.c.blob == bindparam("blob"))
)
_USER_OF = Statement(sa.select(job_blobs.c.job).where(job_blobs.c.blob == bindparam("blob")).limit(1))


class DroppedResult(NamedTuple):
    owner: str
    task: TaskId
    blob: str


def join_depends_on(pieces: Iterable[bytes | None]) -> DependsOn:
    joined: DependsOn = {}
    for data in filter(None, pieces):
        joined |= _PIECE_DEPENDS_ON.decode(data)
    return joined


class Payloads:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add_submission(self, job: int, owner: str, key: str, spec: TaskSpec) -> None:
        self._db.run(_ADD_SUBMISSION, job=job, owner=owner, key=key, work=msgpack.encode(spec))
        self.keep_blobs(job, spec.blobs())

    def job_with_key(self, owner: str, key: str) -> int | None:
        row = self._db.first(_BY_KEY, owner=owner, key=key)
        return None if row is None else int(row[0])

    def spec(self, job: int) -> TaskSpec:
        return decode(_SPEC.decode, self._db.first(_GET_SPEC, of=job)[0], f"the submission of job {job}")

    def spec_or_blank(self, job: int) -> TaskSpec:
        """What cannot be read may still hold secrets, and must not keep its job from being deleted."""
        try:
            return self.spec(job)
        except UnreadableError:
            return TaskSpec(Command(()), "/")

    def replace_spec(self, job: int, spec: TaskSpec) -> None:
        self._db.run(_SET_SPEC, of=job, work=msgpack.encode(spec))
        self.keep_blobs(job, [*spec.blobs(), *(spec.inherited.blobs if spec.inherited else ())])

    def note_retry(self, job: int, key: str, tasks: int) -> None:
        self._db.run(_SET_RETRY, of=job, retry_key=key, retry_tasks=tasks)

    def retried_with_key(self, job: int, key: str) -> int | None:
        row = self._db.first(_GET_RETRY, of=job, key=key)
        return None if row is None else int(row[0])

    def add_inputs(self, job: int, piece: Inputs) -> None:
        self._db.run(
            _ADD_INPUTS,
            job=job,
            stop=piece.stop,
            weight_bytes=piece.weight_bytes,
            data=msgpack.encode(replace(piece, depends_on={}, texts=None, cache_keys=[])),
            node=piece.node,
            depends_on=msgpack.encode(piece.depends_on) if piece.depends_on else None,
            texts=msgpack.encode(piece.texts) if piece.texts else None,
        )
        self.keep_blobs(job, piece.blobs)

    def depends_on(self, job: int) -> DependsOn:
        return {key: each for page in self.pages_of_depends_on(job, 0) for key, each in page.items()}

    def pages_of_depends_on(self, job: int, first: int) -> Iterator[DependsOn]:
        """Of the calls from `first` on, and of a few before. Other work may come between two pages."""
        while rows := self._db.run(_DEPENDS_ON_FROM, of=job, first=first, limit=_PAGE_PIECES).fetchall():
            first = rows[-1][0]
            yield decode(join_depends_on, [data for _, data in rows], f"the input of job {job}")

    def takers(self, owner: str) -> list[int]:
        """The jobs that have calls with inputs, and have not succeeded."""
        return [job for (job,) in self._db.run(_TAKERS, owner=owner)]

    def inputs(self, job: int, first: int, stop: int) -> list[Inputs]:
        found = []
        for end, data in self._db.stream(_INPUTS_FROM, of=job, first=first):
            piece = decode(_INPUTS.decode, data, f"the input of job {job}")
            start = max(first, piece.first)
            items = piece.items[start - piece.first : stop - piece.first]
            found.append(replace(piece, first=start, items=items))
            if end >= stop:
                break
        return found

    def rows(self, job: int, index: int) -> tuple[range, list[bytes]]:
        """The stored piece that has this row of a sweep, and the rows that it spans. A damaged one is empty."""
        for stop, data in self._db.stream(_INPUTS_FROM, of=job, first=index):
            with contextlib.suppress(*FAULTS):
                piece = _INPUTS.decode(data)
                if piece.first <= index:
                    return range(piece.first, stop), piece.items
            return range(index, stop), []
        return range(index, MAX_ID), []

    def texts(self, job: int, position: int) -> tuple[range, CallTexts | None]:
        """The same for calls."""
        stop, data = self._db.first(_TEXTS_AT, of=job, first=position) or (MAX_ID, None)
        with contextlib.suppress(*FAULTS):
            texts = _TEXTS.decode(data or b"")
            if stop - len(texts.arguments) <= position:
                return range(stop - len(texts.arguments), stop), texts
        return range(position, stop), None

    def keep_blobs(self, job: int, blobs: Iterable[str]) -> None:
        self._db.run_many(_ADD_BLOB, [{"job": job, "blob": blob} for blob in blobs])

    def keep_results(self, job: int, blobs: Mapping[int, str]) -> None:
        """By the positions of their calls."""
        self._db.run_many(_ADD_RESULT, [{"job": job, "blob": blobs[task], "task": task} for task in blobs])

    def add_dropped(self, job: int, spans: Iterable[tuple[int, int]]) -> None:
        self._db.run_many(_ADD_DROPPED, [{"job": job, "first": first, "stop": stop} for first, stop in spans])

    def dropped_results(self) -> list[DroppedResult]:
        """The large ones that have been neither deleted nor spared."""
        rows = self._db.run(_DROPPED_RESULTS)
        return [DroppedResult(owner, TaskId(job, task), blob) for owner, job, task, blob in rows]

    def spare_result(self, result: DroppedResult) -> None:
        self._db.run(_SPARE_RESULT, of=result.task.job, chosen=result.blob)

    def delete_result(self, result: DroppedResult) -> None:
        self._db.run(_DELETE_RESULT, of=result.task.job, chosen=result.blob)

    def uses_blob(self, job: int, blob: str) -> bool:
        return self._db.first(_USES, of=job, blob=blob) is not None

    def blob_in_use(self, blob: str) -> bool:
        return self._db.first(_USER_OF, blob=blob) is not None

    def due_to_expire(self, ended_before: float, limit: int) -> list[int]:
        return [job for (job,) in self._db.run(_DUE, before=ended_before, limit=limit)]

    def kept(self, owner: str, ended_before: float) -> list[int]:
        return [job for (job,) in self._db.run(_KEPT, owner=owner, before=ended_before)]

    def due_to_trim(self, ended_before: float, limit: int) -> list[int]:
        return [job for (job,) in self._db.run(_DUE_TO_TRIM, before=ended_before, limit=limit)]

    def half_deleted(self) -> list[int]:
        return [job for (job,) in self._db.run(_HALF_DELETED)]

    def trim(self, job: int) -> None:
        """Delete its environment, credential and URLs, after which it cannot run again."""
        spec = replace(
            self.spec_or_blank(job), env={}, env_overrides={}, credential=None, inherited=None, notify=()
        )
        if isinstance(spec.program, Python):  # they hold the submitter's arguments, and maybe a Manager's key
            spec = replace(spec, program=replace(spec.program, settings=b""))
        self._db.run(_SET_SPEC, of=job, work=msgpack.encode(spec))
        self._db.run(_TRIMMED, of=job)

    def expire(self, job: int) -> None:
        """Readers find nothing of it from now on. Call `trim` once its rows are deleted."""
        self._db.run(_EXPIRE, of=job)

"""Rows that cannot be read. Each is reported, stays on disk as it is, and stops nothing else.

Where others depend on a row, a stand-in takes its place that allows nothing, until an admin says what is right:

    user    is no admin, is banned, and may hold and spend nothing
    project is banned, and starts nothing
    queue   is closed, and starts nothing
    node    keeps its tasks, and is drained
    job     counts as cancelled, unless it is known to have finished

Any other row is left out, or fails only the requests about its own job.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from rota.errors import DamagedError
from rota.model.cluster.nodes import Drain, Grant, Node, NodeInfo
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import Limits, User
from rota.model.jobs.job import Job, JobPolicy, State
from rota.store.schema import jobs

T = TypeVar("T")
Kind = Literal[
    "user",
    "project",
    "queue",
    "node",
    "pool",
    "machine",
    "charge",
    "job",
    "slot",
    "attempt",
    "note",
    "landing",
]
log = logging.getLogger(__name__)
FAULTS = ValueError, TypeError, LookupError, RecursionError  # of decoding, and of checking what was decoded
JOB_COLUMNS = jobs.c["id", "record", "name", "owner", "queue", "project", "state", "submitted_at", "ended_at"]
_JOB = msgspec.json.Decoder(Job)
_NOTHING = Limits(max_cpus=0, max_gpus=0, max_jobs=0)
_REMEDIES = {
    "user": "so they are banned; `rota users add {}` with their limits makes it anew",
    "project": "so it is banned; `rota projects add {}` with its members and limits makes it anew",
    "queue": "so it is closed and starts nothing; `rota queues add {}` with its settings makes it anew",
    "node": "so it is drained and has lost its settings; `rota nodes resume {}` uses it again",
    "pool": "so its machines are neither started nor stopped; `rota pools add {}` makes it anew",
    "charge": "so this month's budgets do not count it",
}


class UnreadableError(DamagedError, msgspec.DecodeError):
    pass


def decode(decoder: Callable[[Any], T], data: Any, what: str) -> T:
    """For a row that has no stand-in."""
    try:
        return decoder(data)
    except FAULTS as error:
        raise UnreadableError(f"{what} cannot be read: {error}") from None


class Damage:
    """What has been found since the server started."""

    def __init__(self) -> None:
        self._found: dict[tuple[Kind, object], str] = {}
        self._to_mend: dict[tuple[Kind, object], str] = {}  # what users are told

    def read(self, kind: Kind, key: object, reader: Callable[..., T], *row: Any) -> T | None:
        """What the reader makes of the row. None if it cannot, and the row then counts as damaged."""
        try:
            return reader(*row)
        except FAULTS as error:
            if (kind, key) not in self._found:
                log.error("%s=%s is set aside, because its record cannot be read: %s", kind, key, error)
            self._found[kind, key] = str(error)[:200]
            if kind in _REMEDIES:
                self._to_mend[kind, key] = (
                    f"the record of {kind} {key} is damaged, {_REMEDIES[kind].format(key)}"
                )
            return None

    def has(self, kind: Kind, key: object) -> bool:
        return (kind, key) in self._found

    def mend(self, kind: Kind, key: object) -> bool:
        """Within the commit that saves it anew. Says whether it was damaged."""
        self._to_mend.pop((kind, key), None)
        return self._found.pop((kind, key), None) is not None

    def warning(self, user: str | None, *, is_admin: bool) -> str | None:
        """The first that concerns this caller."""
        for (kind, key), text in self._to_mend.items():
            if is_admin or (user and kind in ("queue", "project")) or (kind, key) == ("user", user):
                more = len(self._to_mend) - 1
                return f"{text} (the server's log names {more:,} more)" if more and is_admin else text
        return None

    def job(self, key: int, record: str, name: str, owner: str, queue: str, *rest: Any) -> Job:
        """From a row of JOB_COLUMNS, or else its stand-in."""
        job = self.read("job", key, _job, key, record, owner, queue)
        if job and not self.has("job", key):
            return job
        project, state, submitted_at, ended_at = rest
        has_ended = ended_at is not None and state in (State.SUCCEEDED, State.FAILED)
        return Job(
            key,
            name,
            owner,
            JobPolicy(queue=queue, project=project),
            submitted_at,
            state=State(state) if has_ended else State.CANCELLED,
            ended_at=ended_at or submitted_at,
            cancelled_because=f"its record is damaged: {self._found['job', key]}",
        )


def _job(key: int, record: str, owner: str, queue: str) -> Job:
    job = _JOB.decode(record)
    if (job.id, job.owner, job.policy.queue) != (key, owner, queue):
        raise ValueError("it has another id, owner or queue than its row")
    return job


def user_instead(name: str) -> User:
    return User(name, limits=msgspec.structs.replace(_NOTHING, banned=True), budget=0)


def project_instead(name: str) -> Project:
    return Project(name, limits=msgspec.structs.replace(_NOTHING, banned=True))


def queue_instead(name: str) -> Queue:
    return Queue(name, closed=True, limits=_NOTHING)


def node_instead(name: str, queue: str, grant: Grant) -> Node:
    """Its agent says the rest when it connects."""
    return Node(name, NodeInfo(cpus=1, memory_bytes=1, incarnation=""), grant, queue, Drain.GENTLY)

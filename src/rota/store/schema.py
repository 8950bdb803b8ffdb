"""The tables. A change here needs a migration, and REVISION names the newest."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    UniqueConstraint,
    text,
)

REVISION = "0012"
metadata = MetaData()
IS_SKIPPED = text("phase = 'skipped'")  # a query must say it just so, to use the index
RAN_EDITS = text("edited IS NOT NULL")
HAS_INPUTS = text("depends_on IS NOT NULL")
_Id = BigInteger().with_variant(Integer(), "sqlite")  # only INTEGER is SQLite's own row id


def _reference(name: str, target: str, **options: Any) -> Column[Any]:
    # Deferred, because payloads are written before the core's events in the same transaction.
    return Column(name, ForeignKey(target, deferrable=True, initially="DEFERRED"), **options)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _added(name: str, kind: Any, default: str) -> Column[Any]:
    """SQLite adds a required column only if it has a default."""
    return Column(name, kind, nullable=False, server_default=default)


# `record` is the model's value as JSON. The other columns repeat what is searched for.
users = Table("users", metadata, Column("name", String, primary_key=True), _added("record", String, "{}"))

queues = Table("queues", metadata, Column("name", String, primary_key=True), _added("record", String, "{}"))

projects = Table("projects", metadata, Column("name", String, primary_key=True), _required("record", String))

nodes = Table(
    "nodes",
    metadata,
    Column("name", String, primary_key=True),
    _reference("queue", "queues.name", nullable=False),
    _required("record", String),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("owner", "users.name", nullable=False),
    _reference("queue", "queues.name", nullable=False),
    _required("name", String),
    Column("ended_at", Float),
    _required("record", String),
    _added("expired", Boolean, "0"),
    _added("state", String, "waiting"),
    _added("submitted_at", Float, "0"),
    _added("trimmed", Boolean, "0"),
    Column("project", String),  # which need not be one that an admin has added
    _added("charged_after", BigInteger, "0"),
    Index("jobs_to_trim", "trimmed", "ended_at"),
    Index("jobs_by_name", "owner", "name"),
    Index("jobs_by_end", "expired", "ended_at"),
)

submissions = Table(
    "submissions",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    _reference("owner", "users.name", nullable=False),
    _required("key", String),
    _required("work", LargeBinary),
    Column("retry_key", String),
    Column("retry_tasks", BigInteger),
    UniqueConstraint("owner", "key", name="one_job_for_each_key"),
)

# A row holds from `first` until the job's next row.
tasks = Table(
    "tasks",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("first", BigInteger, primary_key=True),
    _required("phase", String),
    _required("attempts", Integer),
    _required("failures", Integer),
    _required("losses", Integer),
    _required("slot", BigInteger),
    _required("batch", BigInteger),
    _added("resumes", Integer, "0"),
    _added("doublings", Integer, "0"),
    CheckConstraint(
        "(slot > 0) = (phase IN ('sent', 'withdrawing', 'stopping'))", name="on_a_slot_when_sent"
    ),
    Index("tasks_skipped", "job", "first", sqlite_where=IS_SKIPPED, postgresql_where=IS_SKIPPED),
    sqlite_with_rowid=False,
)

slots = Table(
    "slots",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    _reference("node", "nodes.name", nullable=False),
    _required("opened_at", Float),
    Column("ended_at", Float),
    _required("closing", Boolean),
    _required("received", BigInteger),
    Column("running", BigInteger),
    Column("running_since", Float),
    _added("queue", String, "default"),
    _added("allotment", String, "{}"),
    Column("ready", BigInteger),
    _added("tasks", BigInteger, "0"),
    _added("busy_s", Float, "0"),
    _added("sent_bytes", BigInteger, "0"),
    _added("returned_bytes", BigInteger, "0"),
    Column("unstored", String),
    Column("preempted_for", BigInteger),
    Column("parts", String),
    _added("cpu_s", Float, "0"),
    _added("unmeasured_s", Float, "0"),
    _added("peak_byte_s", Float, "0"),
    _added("peak_known_s", Float, "0"),
    Index("slots_by_job", "job"),
)

inputs = Table(
    "inputs",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("stop", BigInteger, primary_key=True),
    _required("weight_bytes", BigInteger),
    _required("data", LargeBinary),
    Column("node", String),
    Column("depends_on", LargeBinary),  # apart from `data`, since a restart reads it
    Column("texts", LargeBinary),  # of calls. They outlast `data`
    Index("inputs_depending", "job", "stop", sqlite_where=HAS_INPUTS, postgresql_where=HAS_INPUTS),
)

# Spans of calls that are inputs of others, and whose futures their client has dropped.
dropped = Table(
    "dropped",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("first", BigInteger, primary_key=True),
    _required("stop", BigInteger),
)

uses = Table(
    "uses",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("node", String, primary_key=True),
    _required("record", String),
)

notes = Table(
    "notes",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    _required("kind", String),
    _required("data", LargeBinary),
    Index("notes_in_order", "job", "id"),
    sqlite_autoincrement=True,
)

# A row is consecutive tasks that succeeded together, or one that did not.
# Attempt 0 marks consecutive tasks that were cancelled, skipped or answered from the cache, and never started.
attempts = Table(
    "attempts",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    _required("first", BigInteger),
    _required("stop", BigInteger),
    _required("attempt", Integer),
    _reference("slot", "slots.id"),
    _required("final", Boolean),
    _required("cause", String),
    _required("kind", String),  # the signature that failures are grouped by
    _required("ending", String),
    _required("usage", LargeBinary),
    Column("results", LargeBinary),
    Column("reported", LargeBinary),
    Column("edited", Boolean),  # set if its ending names edited files
    CheckConstraint("first < stop", name="not_empty"),
    Index("attempts_in_order", "job", "id"),
    Index("attempts_by_task", "job", "first"),
    Index("attempts_after_edits", "job", "first", sqlite_where=RAN_EDITS, postgresql_where=RAN_EDITS),
)

cache = Table(
    "cache",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("position", BigInteger, primary_key=True),
    _required("call", LargeBinary),  # the client's digest
    Column("key", LargeBinary),  # of that and the call's inputs, once they have succeeded
    Index("cache_by_key", "key", "job"),
)

notifications = Table(
    "notifications",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("event", String, primary_key=True),
    Column("at", Float, primary_key=True),
    Column("due_at", Float),
    _required("tries", Integer),
    Column("trouble", String),
    Index("notifications_due", "due_at"),
)

output = Table(
    "output",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    _required("task", BigInteger),
    _required("attempt", Integer),
    _required("stream", String),
    _required("data", LargeBinary),
    Index("output_in_order", "job", "id"),
    Index("output_by_task", "job", "task", "attempt", "id"),
    sqlite_autoincrement=True,  # ids are cursors, so a deleted one must not come back
)

job_blobs = Table(
    "job_blobs",
    metadata,
    _reference("job", "jobs.id", primary_key=True),
    Column("blob", String, primary_key=True),
    Column("task", BigInteger),  # whose result it is, as long as it may be deleted for being dropped
    Index("job_blobs_by_blob", "blob"),
)

# A row without a task holds what a worker's calls made between them.
files = Table(
    "files",
    metadata,
    Column("id", _Id, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    Column("task", BigInteger),
    _required("attempt", Integer),
    _required("entries", LargeBinary),
    Column("lost", String),
    _added("state", String, "pending"),
    _added("count", Integer, "1"),  # of its files that are undelivered
    Column("delivered_at", Float),
    Column("outcome", String),
    Index("files_in_order", "job", "id"),
    Index("files_by_state", "state", "job"),
    Index("files_by_task", "job", "task"),
)

# What rota last put at a path of a user's, which tells another task's file from one that the user has changed.
landed = Table(
    "landed",
    metadata,
    Column("place", String, primary_key=True),
    _reference("job", "jobs.id", nullable=False),
    _required("record", String),
    Index("landed_by_job", "job"),
)

credentials = Table(
    "credentials",
    metadata,
    Column("hash", String, primary_key=True),
    _required("kind", String),
    Column("owner", String),
    Column("job", BigInteger),
    Column("pool", String),
    Column("node", String),
    Column("expires_at", Float),
    Column("issuer", String),  # the user whose token it is, also where it is for everyone's nodes
    Column("created_at", Float),
    Column("machine", BigInteger),
    Column("parent", String),  # the hash of the login token that it was made with
)

pools = Table("pools", metadata, Column("name", String, primary_key=True), _required("record", String))

machines = Table(
    "machines",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("gone", Boolean),
    _required("record", String),
    Index("machines_not_gone", "gone"),
)

charges = Table(
    "charges",
    metadata,
    Column("id", _Id, primary_key=True),
    _required("until", Float),
    _required("record", String),
    Index("charges_by_end", "until"),
)

# What a user held in one step of a chart, as amounts times seconds.
loads = Table(
    "loads",
    metadata,
    Column("step_s", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("owner", String, primary_key=True),
    _required("cpus", Float),
    _required("memory_bytes", Float),
    _required("gpus", Float),
)

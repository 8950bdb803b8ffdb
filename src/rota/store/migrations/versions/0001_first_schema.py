"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
DEFERRED: dict[str, Any] = {"deferrable": True, "initially": "DEFERRED"}


def upgrade() -> None:
    op.create_table("queues", sa.Column("name", sa.String(), nullable=False), sa.PrimaryKeyConstraint("name"))
    op.create_table("users", sa.Column("name", sa.String(), nullable=False), sa.PrimaryKeyConstraint("name"))
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("owner", sa.String(), nullable=False),
        sa.Column("queue", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("ended_at", sa.Float(), nullable=True),
        sa.Column("record", sa.String(), nullable=False),
        sa.Column("expired", sa.Boolean(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["owner"], ["users.name"], **DEFERRED),
        sa.ForeignKeyConstraint(["queue"], ["queues.name"], **DEFERRED),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("jobs_by_end", "jobs", ["expired", "ended_at"], unique=False)
    op.create_index("jobs_by_name", "jobs", ["owner", "name"], unique=False)
    op.create_table(
        "nodes",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("queue", sa.String(), nullable=False),
        sa.Column("record", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["queue"], ["queues.name"], **DEFERRED),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "inputs",
        sa.Column("job", ID, nullable=False),
        sa.Column("stop", sa.BigInteger(), nullable=False),
        sa.Column("weight_bytes", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.PrimaryKeyConstraint("job", "stop"),
    )
    op.create_table(
        "job_blobs",
        sa.Column("job", ID, nullable=False),
        sa.Column("blob", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.PrimaryKeyConstraint("job", "blob"),
    )
    op.create_index("job_blobs_by_blob", "job_blobs", ["blob"], unique=False)
    op.create_table(
        "output",
        sa.Column("id", ID, nullable=False),
        sa.Column("job", ID, nullable=False),
        sa.Column("task", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("stream", sa.String(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("output_by_task", "output", ["job", "task", "attempt", "id"], unique=False)
    op.create_index("output_in_order", "output", ["job", "id"], unique=False)
    op.create_table(
        "slots",
        sa.Column("id", ID, nullable=False),
        sa.Column("job", ID, nullable=False),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("opened_at", sa.Float(), nullable=False),
        sa.Column("ended_at", sa.Float(), nullable=True),
        sa.Column("closing", sa.Boolean(), nullable=False),
        sa.Column("received", sa.BigInteger(), nullable=False),
        sa.Column("running", sa.BigInteger(), nullable=True),
        sa.Column("running_since", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.ForeignKeyConstraint(["node"], ["nodes.name"], **DEFERRED),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("slots_by_job", "slots", ["job"], unique=False)
    op.create_table(
        "submissions",
        sa.Column("job", ID, nullable=False),
        sa.Column("owner", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("work", sa.LargeBinary(), nullable=False),
        sa.Column("retry_key", sa.String(), nullable=True),
        sa.Column("retry_tasks", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.ForeignKeyConstraint(["owner"], ["users.name"], **DEFERRED),
        sa.PrimaryKeyConstraint("job"),
        sa.UniqueConstraint("owner", "key", name="one_job_for_each_key"),
    )
    op.create_table(
        "tasks",
        sa.Column("job", ID, nullable=False),
        sa.Column("first", sa.BigInteger(), nullable=False),
        sa.Column("phase", sa.String(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("losses", sa.Integer(), nullable=False),
        sa.Column("slot", sa.BigInteger(), nullable=False),
        sa.Column("batch", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "(slot > 0) = (phase IN ('sent', 'withdrawing', 'stopping'))", name="on_a_slot_when_sent"
        ),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.PrimaryKeyConstraint("job", "first"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempts",
        sa.Column("id", ID, nullable=False),
        sa.Column("job", ID, nullable=False),
        sa.Column("first", sa.BigInteger(), nullable=False),
        sa.Column("stop", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("slot", ID, nullable=True),
        sa.Column("final", sa.Boolean(), nullable=False),
        sa.Column("cause", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("ending", sa.String(), nullable=False),
        sa.Column("usage", sa.LargeBinary(), nullable=False),
        sa.Column("results", sa.LargeBinary(), nullable=True),
        sa.CheckConstraint("first < stop", name="not_empty"),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], **DEFERRED),
        sa.ForeignKeyConstraint(["slot"], ["slots.id"], **DEFERRED),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("attempts_by_task", "attempts", ["job", "first"], unique=False)
    op.create_index("attempts_in_order", "attempts", ["job", "id"], unique=False)

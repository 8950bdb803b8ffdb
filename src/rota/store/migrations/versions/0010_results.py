"""Sweeps: the texts of calls, what tasks reported, edits of their code, the cache of calls, and notifications."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def _job() -> sa.Column[int]:
    job = sa.ForeignKey("jobs.id", deferrable=True, initially="DEFERRED")
    return sa.Column("job", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), job, primary_key=True)


def upgrade() -> None:
    op.add_column("inputs", sa.Column("texts", sa.LargeBinary()))
    op.add_column("attempts", sa.Column("reported", sa.LargeBinary()))
    op.add_column("attempts", sa.Column("edited", sa.Boolean()))
    ran_edits = sa.text("edited IS NOT NULL")
    op.create_index(
        "attempts_after_edits",
        "attempts",
        ["job", "first"],
        sqlite_where=ran_edits,
        postgresql_where=ran_edits,
    )
    op.create_table(
        "cache",
        _job(),
        sa.Column("position", sa.BigInteger(), primary_key=True),
        sa.Column("call", sa.LargeBinary(), nullable=False),
        sa.Column("key", sa.LargeBinary()),
    )
    op.create_index("cache_by_key", "cache", ["key", "job"])
    op.create_table(
        "notifications",
        _job(),
        sa.Column("event", sa.String(), primary_key=True),
        sa.Column("at", sa.Float(), primary_key=True),
        sa.Column("due_at", sa.Float()),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("trouble", sa.String()),
    )
    op.create_index("notifications_due", "notifications", ["due_at"])

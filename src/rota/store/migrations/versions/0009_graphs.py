"""Graphs: the inputs of calls, the tasks that were skipped for want of one, and the results that may be deleted."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("inputs", sa.Column("depends_on", sa.LargeBinary()))
    is_skipped = sa.text("phase = 'skipped'")
    op.create_index(
        "tasks_skipped", "tasks", ["job", "first"], sqlite_where=is_skipped, postgresql_where=is_skipped
    )
    has_inputs = sa.text("depends_on IS NOT NULL")
    op.create_index(
        "inputs_depending", "inputs", ["job", "stop"], sqlite_where=has_inputs, postgresql_where=has_inputs
    )
    op.add_column("job_blobs", sa.Column("task", sa.BigInteger()))
    job = sa.ForeignKey("jobs.id", deferrable=True, initially="DEFERRED")
    op.create_table(
        "dropped",
        sa.Column("job", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), job, primary_key=True),
        sa.Column("first", sa.BigInteger(), primary_key=True),
        sa.Column("stop", sa.BigInteger(), nullable=False),
    )

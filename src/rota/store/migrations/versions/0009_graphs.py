"""The inputs of calls that take the results of others, and the tasks that were skipped for want of one."""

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

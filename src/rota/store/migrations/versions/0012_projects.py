"""Projects, the one that each job is charged to, and what the attempts on each slot have used."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "projects",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.add_column("jobs", sa.Column("project", sa.String()))
    op.add_column("jobs", sa.Column("charged_after", sa.BigInteger(), nullable=False, server_default="0"))
    for name in ("cpu_s", "unmeasured_s", "peak_byte_s", "peak_known_s"):
        op.add_column("slots", sa.Column(name, sa.Float(), nullable=False, server_default="0"))
    # Or all earlier work would seem to have used no CPU time.
    op.execute("UPDATE slots SET unmeasured_s = coalesce(ended_at - opened_at, busy_s)")

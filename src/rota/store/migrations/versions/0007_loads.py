"""What users held over time."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "loads",
        sa.Column("step_s", sa.Integer(), primary_key=True),
        sa.Column("start", sa.BigInteger(), primary_key=True),
        sa.Column("owner", sa.String(), primary_key=True),
        *(sa.Column(name, sa.Float(), nullable=False) for name in ("cpus", "memory_bytes", "gpus")),
    )

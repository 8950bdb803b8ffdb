"""Projects, and the one that each job is charged to."""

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

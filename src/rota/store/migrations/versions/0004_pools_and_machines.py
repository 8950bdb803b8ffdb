"""Pools, the machines that they start, and each machine's credential."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("credentials", sa.Column("machine", sa.BigInteger()))
    op.create_table(
        "pools",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.create_table(
        "machines",
        sa.Column("id", ID, primary_key=True),
        sa.Column("gone", sa.Boolean(), nullable=False),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.create_index("machines_not_gone", "machines", ["gone"])

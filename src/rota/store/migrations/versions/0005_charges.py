"""What cloud machines have cost."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "charges",
        sa.Column("id", ID, primary_key=True),
        sa.Column("until", sa.Float(), nullable=False),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.create_index("charges_by_end", "charges", ["until"])

"""How jobs use nodes, what their workers tell, pinned calls, and what each slot has done."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _job() -> sa.ForeignKey:
    return sa.ForeignKey("jobs.id", deferrable=True, initially="DEFERRED")


def upgrade() -> None:
    op.add_column("inputs", sa.Column("node", sa.String()))
    op.add_column("slots", sa.Column("ready", sa.BigInteger()))
    for name in ("tasks", "busy_s", "sent_bytes", "returned_bytes"):
        kind = sa.Float if name == "busy_s" else sa.BigInteger
        op.add_column("slots", sa.Column(name, kind, nullable=False, server_default="0"))
    op.create_table(
        "uses",
        sa.Column("job", ID, _job(), primary_key=True),
        sa.Column("node", sa.String(), primary_key=True),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.create_table(
        "notes",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job", ID, _job(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("notes_in_order", "notes", ["job", "id"])

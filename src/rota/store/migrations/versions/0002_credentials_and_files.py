"""Credentials for the network, and files that come back from nodes."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "credentials",
        sa.Column("hash", sa.String(), primary_key=True),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("owner", sa.String()),
        sa.Column("job", sa.BigInteger()),
        sa.Column("pool", sa.String()),
        sa.Column("node", sa.String()),
        sa.Column("expires_at", sa.Float()),
    )
    op.create_table(
        "files",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job", ID, sa.ForeignKey("jobs.id", deferrable=True, initially="DEFERRED"), nullable=False),
        sa.Column("task", sa.BigInteger()),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("entries", sa.LargeBinary(), nullable=False),
        sa.Column("lost", sa.String()),
    )
    op.create_index("files_in_order", "files", ["job", "id"])

    # What an agent says of its host moves into the record's offer.
    nodes = sa.table("nodes", sa.column("name"), sa.column("record"))
    for name, record in op.get_bind().execute(sa.select(nodes)).all():
        offer = json.loads(record)
        moved = {"name": offer.pop("name"), "queue": offer.pop("queue"), "offer": offer}
        op.execute(nodes.update().where(nodes.c.name == name).values(record=json.dumps(moved)))

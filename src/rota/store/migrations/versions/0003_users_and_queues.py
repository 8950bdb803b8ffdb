"""Users and queues get records, slots say what they take, and tokens say whose they are."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for table, name, kind, default in (
        ("users", "record", sa.String(), "{}"),
        ("queues", "record", sa.String(), "{}"),
        ("jobs", "state", sa.String(), "waiting"),
        ("jobs", "submitted_at", sa.Float(), "0"),
        ("slots", "queue", sa.String(), "default"),
        ("slots", "allotment", sa.String(), "{}"),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("credentials", sa.Column("issuer", sa.String()))
    op.add_column("credentials", sa.Column("created_at", sa.Float()))

    bind = op.get_bind()
    for name in ("users", "queues"):
        named = sa.table(name, sa.column("name"), sa.column("record"))
        for (key,) in bind.execute(sa.select(named.c.name)).all():
            op.execute(named.update().where(named.c.name == key).values(record=json.dumps({"name": key})))
    tokens = sa.table("credentials", *map(sa.column, ("kind", "owner", "pool", "issuer")))
    op.execute(
        tokens.update().where(tokens.c.kind != "node", tokens.c.pool.is_(None)).values(issuer=tokens.c.owner)
    )

    jobs = sa.table("jobs", *map(sa.column, ("id", "record", "state", "submitted_at")))
    slots = sa.table("slots", sa.column("job"), sa.column("allotment"))
    for key, text in bind.execute(sa.select(jobs.c.id, jobs.c.record)).all():
        try:
            record = json.loads(text)
            request, known = (
                record["terms"]["request"],
                {name: record[name] for name in ("state", "submitted_at")},
            )
            cpus = request["cpus"]
            allotment = {"cpus": cpus, "memory_bytes": request["memory_bytes"] or 0, "cost": cpus * 1_000}
        except (ValueError, LookupError, TypeError):  # a damaged job stays set aside
            allotment, known = {"cpus": 0}, {"state": "failed"}
        bind.execute(jobs.update().where(jobs.c.id == key).values(known))
        bind.execute(slots.update().where(slots.c.job == key).values(allotment=json.dumps(allotment)))

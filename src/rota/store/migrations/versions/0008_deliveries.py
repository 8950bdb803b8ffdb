"""What has become of the files that tasks wrote, jobs that have lost their environment but not their results,
and codes for why rota has held or cancelled a job."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("trimmed", sa.Boolean(), server_default="0", nullable=False))
    op.create_index("jobs_to_trim", "jobs", ["trimmed", "ended_at"])
    op.execute("UPDATE jobs SET trimmed = expired")
    op.add_column("slots", sa.Column("unstored", sa.String()))
    op.add_column("files", sa.Column("state", sa.String(), server_default="pending", nullable=False))
    op.add_column("files", sa.Column("count", sa.Integer(), server_default="1", nullable=False))
    op.add_column("files", sa.Column("delivered_at", sa.Float()))
    op.add_column("files", sa.Column("outcome", sa.String()))
    op.create_index("files_by_state", "files", ["state", "job"])
    op.create_index("files_by_task", "files", ["job", "task"])
    # Sending a finished job's files now could bring back what its owner has fetched and deleted.
    op.execute(
        "UPDATE files SET state = 'unrecorded' WHERE job IN (SELECT id FROM jobs WHERE ended_at IS NOT NULL)"
    )
    op.create_table(
        "landed",
        sa.Column("place", sa.String(), primary_key=True),
        sa.Column(
            "job",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            sa.ForeignKey("jobs.id", deferrable=True, initially="DEFERRED"),
            nullable=False,
        ),
        sa.Column("record", sa.String(), nullable=False),
    )
    op.create_index("landed_by_job", "landed", ["job"])
    op.add_column("credentials", sa.Column("parent", sa.String()))
    # Nothing says which tokens these came from, so revoking those could not end them.
    op.execute("DELETE FROM credentials WHERE kind IN ('link', 'browser')")
    _add_code("held", "its credential has expired", "credential_expired")
    _add_code("cancelled", "its setup failed on every node that it may use", "setup_failed")


def _add_code(what: str, words: str, code: str) -> None:
    """As text, so that a damaged record stays as it is. No string within one can match: its quotes are escaped."""
    old = f'"{what}_because":"{words}"'
    update = sa.text("UPDATE jobs SET record = replace(record, :old, :new) WHERE record LIKE :pattern")
    op.execute(update.bindparams(old=old, new=f'{old},"{what}_for":"{code}"', pattern=f"%{old}%"))

"""Alembic migrations, which bring an older database up to the schema."""

import sqlite3
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config


def upgrade(driver: sqlite3.Connection, revision: str = "head") -> None:
    """Migrate in one transaction, so that a crash leaves the old format whole."""
    engine = sa.create_engine(
        "sqlite://", creator=lambda: driver, poolclass=sa.StaticPool, pool_reset_on_return=None
    )
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with engine.begin() as connection:
        if not driver.in_transaction:  # connecting rolls back, and the driver opens none for DDL
            driver.execute("BEGIN")
        config.attributes["connection"] = connection
        command.upgrade(config, revision)

"""The connection: opening, migrating, transactions, and running statements cheaply."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from rota.errors import RefusedError
from rota.store import schema

_PRAGMAS = (
    "locking_mode = EXCLUSIVE",  # the log then needs no shared memory, which NFS does not have
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = FAST",
    "journal_size_limit = 16777216",
)
_DIALECT = sqlite.dialect(paramstyle="named")


class StoreError(RefusedError):
    """The disk or the database failed, and nothing of the transaction was kept."""


class Statement:
    """Compiled once and run on the driver's cursor. A commit is otherwise mostly SQLAlchemy's overhead."""

    def __init__(self, statement: sa.ClauseElement, columns: Iterable[str] | None = None) -> None:
        self._statement, self._columns = statement, columns
        self._compiled: tuple[str, dict[str, Any]] | None = None

    @property
    def compiled(self) -> tuple[str, dict[str, Any]]:
        if self._compiled is None:
            compiled = self._statement.compile(dialect=_DIALECT, column_keys=self._columns)
            constants = {name: value for name, value in (compiled.params or {}).items() if value is not None}
            self._compiled = str(compiled), constants
        return self._compiled


def insert(table: sa.Table, columns: str) -> Statement:
    return Statement(table.insert(), columns.split())


def upsert(table: sa.Table, columns: str, changing: str = "") -> Statement:
    """Insert a row or, where its primary key exists, update the `changing` columns."""
    statement, key = sqlite.insert(table), list(table.primary_key)
    if not changing:
        return Statement(statement.on_conflict_do_nothing(key), columns.split())
    changes = {name: statement.excluded[name] for name in changing.split()}
    return Statement(statement.on_conflict_do_update(key, set_=changes), columns.split())


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds users' environments
            self._driver = sqlite3.connect(path, timeout=1, isolation_level=None)
            for pragma in _PRAGMAS:
                self._driver.execute(f"PRAGMA {pragma}")
            self._migrate()
        except (OSError, sqlite3.DatabaseError, sa.exc.DatabaseError) as error:
            raise StoreError(f"cannot open the database {path}: {error}") from None

    def close(self) -> None:
        self._driver.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._driver.execute("BEGIN")
            yield
            self._driver.commit()
        except sqlite3.OperationalError as error:
            raise StoreError(f"the server cannot write to {self._path}: {error}") from error
        finally:
            self._driver.rollback()

    def run(self, statement: Statement, **values: Any) -> sqlite3.Cursor:
        sql, constants = statement.compiled
        return self._driver.execute(sql, constants | values)

    def run_many(self, statement: Statement, rows: list[Mapping[str, Any]]) -> None:
        if rows:
            self._driver.executemany(statement.compiled[0], rows)

    def first(self, statement: Statement, **values: Any) -> Any:
        """The first row, or None."""
        return next(self.run(statement, **values), None)

    def shrink(self) -> None:
        """Give the space of deleted rows back to the disk."""
        self._driver.executescript("PRAGMA incremental_vacuum")

    def _migrate(self) -> None:
        known = self._driver.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone()
        revision = known and self._driver.execute("SELECT version_num FROM alembic_version").fetchone()[0]
        if revision == schema.REVISION:
            return
        if revision and revision > schema.REVISION:
            raise StoreError(
                f"{self._path} is in format {revision}, and this rota reads up to {schema.REVISION}",
                "upgrade rota",
            )
        if revision:
            from rota.store.migrations import upgrade

            upgrade(self._driver)
        else:
            with self.transaction():
                self._create()

    def _create(self) -> None:
        # Importing Alembic would double a first start. A test shows that the migrations give the same.
        for table in schema.metadata.sorted_tables:
            self._driver.execute(str(sa.schema.CreateTable(table).compile(dialect=_DIALECT)))
            for index in table.indexes:
                self._driver.execute(str(sa.schema.CreateIndex(index).compile(dialect=_DIALECT)))
        self._driver.execute("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
        self._driver.execute("INSERT INTO alembic_version VALUES (?)", [schema.REVISION])

"""What SQLite and PostgreSQL share: opening at the right format, and running statements cheaply."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from rota.errors import RefusedError
from rota.store import schema

Rows = Sequence[Mapping[str, Any]]


class StoreError(RefusedError):
    """The disk or the database failed, and nothing of the transaction was kept."""


class NoSpaceError(StoreError):
    """The same, where a full disk or quota may be the cause."""


class Statement:
    """Compiled once and run on the driver's cursor. A commit is otherwise mostly SQLAlchemy's overhead."""

    def __init__(
        self,
        statement: sa.ClauseElement | Callable[[sa.Dialect], sa.ClauseElement],
        columns: Iterable[str] | None = None,
    ) -> None:
        self._statement = statement
        self._columns = columns
        self._compiled: dict[str, tuple[str, dict[str, Any]]] = {}

    def compiled(self, dialect: sa.Dialect) -> tuple[str, dict[str, Any]]:
        """With the values that it brings itself."""
        if dialect.name not in self._compiled:
            statement = self._statement
            if not isinstance(statement, sa.ClauseElement):
                statement = statement(dialect)
            compiled = statement.compile(dialect=dialect, column_keys=self._columns)
            constants = {name: value for name, value in (compiled.params or {}).items() if value is not None}
            self._compiled[dialect.name] = str(compiled), constants
        return self._compiled[dialect.name]


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def insert(table: sa.Table, columns: str) -> Statement:
    return Statement(table.insert(), columns.split())


def upsert(table: sa.Table, columns: str, changing: str = "", *, adding: bool = False) -> Statement:
    """Insert a row or, where its primary key exists, update the `changing` columns or add to them."""
    return Statement(partial(_upsert, table, changing.split(), adding), columns.split())


def _upsert(table: sa.Table, changing: list[str], adding: bool, dialect: sa.Dialect) -> Any:
    statement = import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table)
    key = list(table.primary_key)
    if not changing:
        return statement.on_conflict_do_nothing(index_elements=key)
    changes = {
        name: statement.excluded[name] + table.c[name] if adding else statement.excluded[name]
        for name in changing
    }
    return statement.on_conflict_do_update(index_elements=key, set_=changes)


class Database(abc.ABC):
    name: str  # for messages, without a password
    is_local = False  # it is a file in the server's home
    dialect: sa.Dialect
    _driver: Any
    _error: type[Exception]  # the base of the driver's

    def close(self) -> None:
        self._driver.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._driver.execute("BEGIN")
            yield
            self._driver.commit()
        except BaseException as error:
            with contextlib.suppress(self._error):
                self._driver.rollback()
            if not isinstance(error, self._error) or not self._is_failure(error):
                raise
            kind = NoSpaceError if self._may_lack_space(error) else StoreError
            raise kind(f"the server cannot write to {self.name}: {error}") from error

    def run(self, statement: Statement, **values: Any) -> Any:
        """Gives a cursor."""
        sql, constants = statement.compiled(self.dialect)
        return self._driver.execute(sql, constants | values if constants else values)

    def run_many(self, statement: Statement, rows: Rows) -> None:
        if rows:
            self._driver.cursor().executemany(statement.compiled(self.dialect)[0], rows)

    def first(self, statement: Statement, **values: Any) -> Any:
        """The first row, or None."""
        return self.run(statement, **values).fetchone()

    @abc.abstractmethod
    def stream(self, statement: Statement, **values: Any) -> Iterator[Any]:
        """For ordered rows of which the reader may take only the first few."""

    @abc.abstractmethod
    def scan(self, table: sa.Table) -> Iterator[Any]:
        """All of its rows, in little memory."""

    @abc.abstractmethod
    def fill(self, table: sa.Table, rows: Iterator[Any]) -> None:
        """With the rows of another database's `scan`."""

    def shrink(self) -> bool:
        """Give a little of the space of deleted rows back, outside a transaction. Says whether more is left."""
        return False

    def write_back(self) -> None:  # noqa: B027
        """Empty its log if it can, so that the next commits need no more space."""

    @abc.abstractmethod
    def back_up(self, target: Path) -> None:
        """Into a new SQLite file. Another thread may go on committing meanwhile."""

    @abc.abstractmethod
    def engine(self) -> sa.Engine:
        """Over this very connection, for migrations."""

    @abc.abstractmethod
    def _has_tables(self) -> bool: ...

    @abc.abstractmethod
    def _is_failure(self, error: Exception) -> bool:
        """Whether the driver's error is one of the disk or the connection, as against a bug."""

    def _may_lack_space(self, error: Exception) -> bool:
        return False

    def _prepare(self) -> None:
        """Create the tables, or migrate them to this release's format."""
        found = None
        if self._has_tables():
            found = self._driver.execute("SELECT version_num FROM alembic_version").fetchone()[0]
        if found == schema.REVISION:
            return
        if found and found > schema.REVISION:
            raise StoreError(
                f"{self.name} is in format {found}, and this rota reads up to {schema.REVISION}",
                "upgrade rota",
            )
        if found:
            from rota.store.migrations import upgrade

            upgrade(self.engine())
        else:
            with self.transaction():
                self._create()

    def _create(self) -> None:
        # Importing Alembic would double a first start. A test shows that the migrations give the same.
        for table in schema.metadata.sorted_tables:
            self._driver.execute(str(sa.schema.CreateTable(table).compile(dialect=self.dialect)))
            for index in table.indexes:
                self._driver.execute(str(sa.schema.CreateIndex(index).compile(dialect=self.dialect)))
        self._driver.execute("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
        self._driver.execute(f"INSERT INTO alembic_version VALUES ('{schema.REVISION}')")


def copy(source: Database, target: Database) -> int:
    """All or nothing, into a database that holds nothing yet. Gives the number of rows."""
    tables = schema.metadata.sorted_tables

    def counts(database: Database) -> list[int]:
        return [
            database.first(Statement(sa.select(sa.func.count()).select_from(table)))[0] for table in tables
        ]

    with target.transaction():
        if any(counts(target)):
            raise RefusedError(f"{target.name} already holds a cluster", "copy into an empty database")
        for table in tables:
            target.fill(table, source.scan(table))
        copied = counts(target)
        if copied != counts(source):
            raise StoreError(f"{target.name} did not take every row, so it was left empty")
    return sum(copied)

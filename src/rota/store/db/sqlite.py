"""A database in one file, which one process holds."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from rota.store.db.database import Database, NoSpaceError, Statement, StoreError

_PRAGMAS = (
    "locking_mode = EXCLUSIVE",  # the log then needs no shared memory, which NFS does not have
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = FAST",
    "journal_size_limit = 16777216",
)
_PAGES_AT_ONCE = 256


class Sqlite(Database):
    dialect = sqlite.dialect(paramstyle="named")
    _error = sqlite3.Error
    is_local = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        try:
            self._driver = _connect(path)
            # The driver would end a whole query at one row that is not UTF-8.
            self._driver.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
            if not path.stat().st_size:  # later this would be a write, which a full disk refuses
                self._driver.execute("PRAGMA auto_vacuum = INCREMENTAL")
            for pragma in _PRAGMAS:
                self._driver.execute(f"PRAGMA {pragma}")
            self._prepare()
        except (OSError, sqlite3.DatabaseError, sa.exc.DatabaseError) as error:
            raise StoreError(f"cannot open the database {path}: {error}") from None

    def stream(self, statement: Statement, **values: Any) -> Iterator[Any]:
        rows: Iterator[Any] = self.run(statement, **values)
        return rows

    def scan(self, table: sa.Table) -> Iterator[Any]:
        return self.stream(Statement(table.select()))

    def fill(self, table: sa.Table, rows: Iterator[Any]) -> None:
        names = table.c.keys()
        sql = Statement(table.insert(), names).compiled(self.dialect)[0]
        self._driver.executemany(sql, (dict(zip(names, row, strict=True)) for row in rows))

    def shrink(self) -> bool:
        if not self._free_pages():
            return False
        try:
            self._driver.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        except sqlite3.OperationalError as error:
            raise NoSpaceError(f"the server cannot shrink {self.name}: {error}") from error
        finally:
            self.write_back()  # only this makes the file shorter
        return self._free_pages() > 0

    def write_back(self) -> None:
        with contextlib.suppress(sqlite3.OperationalError):
            self._driver.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def back_up(self, target: Path) -> None:
        """SQLite carries what this connection commits meanwhile into the copy."""
        try:
            with contextlib.closing(_connect(target)) as copy:
                # Its last step would sync while it holds the server up.
                copy.execute("PRAGMA synchronous = OFF")
                self._driver.backup(copy, pages=_PAGES_AT_ONCE, sleep=0.002)
            with target.open("rb") as file:
                os.fsync(file.fileno())
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {target}: {error}") from None

    def engine(self) -> sa.Engine:
        return engine_over(self._driver)

    def _free_pages(self) -> int:
        return int(self._driver.execute("PRAGMA freelist_count").fetchone()[0])

    def _is_failure(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.OperationalError)

    def _may_lack_space(self, error: Exception) -> bool:
        """To SQLite a quota is an I/O error."""
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)

    def _has_tables(self) -> bool:
        return bool(
            self._driver.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone()
        )


def engine_over(driver: sqlite3.Connection) -> sa.Engine:
    engine = sa.create_engine(
        "sqlite://", creator=lambda: driver, poolclass=sa.StaticPool, pool_reset_on_return=None
    )
    sa.event.listen(engine, "begin", lambda _: driver.execute("BEGIN"))  # the driver opens none for DDL
    return engine


def _connect(path: Path) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds users' environments
    return sqlite3.connect(path, timeout=1, isolation_level=None, check_same_thread=False)

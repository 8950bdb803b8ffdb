"""A database that several servers can reach, of which one has it.

The advisory lock belongs to the one connection that also commits, and that connection is never made again. So a
server that has lost the lock has nothing to commit with. PostgreSQL ends a session that it has not heard from for
`_DEPOSED_S`, and the holder gives up sooner than that.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import IntLoader
from psycopg.types.string import StrDumperUnknown
from sqlalchemy.dialects.postgresql.base import PGDialect

from rota.errors import UnreachableError, UsageError
from rota.store.db.database import Database, Statement, StoreError, copy
from rota.store.db.sqlite import Sqlite

_LOCK = int.from_bytes(b"rota")
_BEAT_S = 0.5  # between the holder's signs of life
_GIVING_UP_S = 5
_DEPOSED_S = 7
_CONNECTION: dict[str, Any] = {
    "connect_timeout": 5,
    "tcp_user_timeout": _GIVING_UP_S * 1_000,
    "keepalives_idle": 1,
    "keepalives_interval": 1,
    "application_name": "rota",
    "client_encoding": "utf8",
}
_SESSION = {
    "synchronous_commit": "on",
    "statement_timeout": "0",
    "jit": "off",
    "enable_seqscan": "off",  # plans are kept, and one that was made for an empty table would scan a large one
}
_OF_THE_HOLDER = ("idle_session_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout")
# None of those limits runs while a batch of statements is half sent, nor after the flush that the driver may ask for
# at its end, when the session shows as idle. So whoever wants the lock ends such a session.
# A COPY waits for its client too, but does not show that it advances.
_DEPOSE_FROZEN = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = %s AND datname = current_database()
    AND wait_event = 'ClientRead' AND NOT starts_with(query, 'COPY')
    AND state_change < now() - make_interval(secs => %s)
"""
_FIRST_ROWS = 4
_MOST_ROWS = 2_048


class TakenError(StoreError):
    """Another server has the database."""


class _Text(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL."""

    def dump(self, obj: str) -> Any:
        return super().dump(obj.replace("\0", "\ufffd"))


class Postgres(Database):
    dialect = PGDialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    _error = psycopg.Error

    def __init__(self, url: str, *, taking: bool = True) -> None:
        """Without `taking` it is only for reading."""
        self._url = url
        self._closed = threading.Event()
        self.on_loss: Callable[[str], None] = lambda why: None  # is called on whichever thread finds out
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            raise UsageError(
                "the database's URL cannot be read", "write postgresql://USER@HOST/NAME"
            ) from None
        self.name = f"the database {given.get('dbname', '')} at {given.get('host', 'the local socket')}"
        defaults = {key: value for key, value in _CONNECTION.items() if key not in given}
        try:
            self._driver = psycopg.connect(url, autocommit=True, **defaults)
        except psycopg.Error as error:
            raise UnreachableError(f"cannot reach {self.name}: {' '.join(str(error).split())}") from None
        try:
            self._set_up(taking)
        except BaseException as error:
            self.close()
            if isinstance(error, psycopg.Error | sa.exc.DBAPIError):
                raise StoreError(f"cannot open {self.name}: {error}") from None
            raise

    def _set_up(self, taking: bool) -> None:
        driver = self._driver
        if driver.info.server_version < 140_000:
            raise StoreError(f"{self.name} is too old: rota needs PostgreSQL 14 or newer")
        driver.adapters.register_dumper(str, _Text)
        driver.adapters.register_loader("numeric", IntLoader)  # only sums of integers are numeric
        settings = dict(_SESSION)
        if taking:
            settings |= dict.fromkeys(_OF_THE_HOLDER, f"{_DEPOSED_S}s")
        driver.cursor().executemany("SELECT set_config(%s, %s, false)", settings.items())
        if not taking:
            return
        if driver.execute("SELECT pg_is_in_recovery()").fetchone()[0]:
            raise UnreachableError(f"{self.name} is a replica, and takes no writes")
        if not driver.execute("SELECT pg_try_advisory_lock(%s)", [_LOCK]).fetchone()[0]:
            with contextlib.suppress(psycopg.errors.InsufficientPrivilege):  # the holder has another role
                driver.execute(_DEPOSE_FROZEN, [_LOCK, _DEPOSED_S])
            raise TakenError(f"another server is using {self.name}")
        threading.Thread(target=self._beat, name="lock", daemon=True).start()
        self._prepare()

    def close(self) -> None:
        self._closed.set()
        with self._driver.lock:
            self._driver.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with super().transaction():
            yield
            if self._driver.info.transaction_status is psycopg.pq.TransactionStatus.INERROR:
                # COMMIT would roll it back in silence.
                raise StoreError(f"{self.name} has given up the transaction")

    def run(self, statement: Statement, **values: Any) -> Any:
        try:
            return super().run(statement, **values)
        except psycopg.Error as error:
            self._check(error)
            raise

    def stream(self, statement: Statement, **values: Any) -> Iterator[Any]:
        """In growing pages, since the driver would fetch every row at once."""
        sql, constants = statement.compiled(self.dialect)
        skipped = 0
        wanted = _FIRST_ROWS
        while True:
            page = constants | values | {"wanted": wanted, "skipped": skipped}
            rows = self._driver.execute(f"{sql} LIMIT %(wanted)s OFFSET %(skipped)s", page).fetchall()
            yield from rows
            if len(rows) < wanted:
                return
            skipped += wanted
            wanted = min(4 * wanted, _MOST_ROWS)

    def scan(self, table: sa.Table) -> Iterator[Any]:
        with self._driver.transaction(), self._driver.cursor(table.name) as cursor:
            yield from cursor.execute(Statement(table.select()).compiled(self.dialect)[0])

    def fill(self, table: sa.Table, rows: Iterator[Any]) -> None:
        names = ", ".join(f'"{name}"' for name in table.c.keys())  # noqa: SIM118
        with self._driver.cursor().copy(f'COPY "{table.name}" ({names}) FROM STDIN') as copying:
            for row in rows:
                copying.write_row(row)
        if "id" in table.c:
            self._driver.execute(
                f"SELECT setval(pg_get_serial_sequence('{table.name}', 'id'), max(id)) FROM {table.name}"
            )

    def back_up(self, target: Path) -> None:
        with (
            contextlib.closing(Postgres(self._url, taking=False)) as source,
            contextlib.closing(Sqlite(target)) as file,
        ):
            source._driver.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            with source._driver.transaction():
                copy(source, file)

    def engine(self) -> sa.Engine:
        driver = self._driver
        engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: driver,
            poolclass=sa.StaticPool,
            pool_reset_on_return=None,
        )
        sa.event.listen(engine, "begin", lambda _: driver.execute("BEGIN"))  # it is in autocommit
        return engine

    def _has_tables(self) -> bool:
        return self._driver.execute("SELECT to_regclass('alembic_version')").fetchone()[0] is not None

    def _is_failure(self, error: Exception) -> bool:
        # A session that PostgreSQL ends for idling in a transaction gives an error of another class.
        return isinstance(error, psycopg.OperationalError) or self._driver.closed

    def _beat(self) -> None:
        """On a thread, so that a server that is only busy keeps the lock."""
        while not self._closed.is_set():
            try:
                self._driver.execute("", prepare=False)
            except psycopg.Error as error:
                self._check(error)
            time.sleep(_BEAT_S)

    def _check(self, error: psycopg.Error) -> None:
        if self._driver.closed and not self._closed.is_set():
            self.on_loss(f"lost {self.name}: {' '.join(str(error).split())}")

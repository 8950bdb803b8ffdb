"""Which database a cluster has, taking it over from another server, and copying it."""

import contextlib
import importlib.util
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.host import locks, this_node
from rota.host.home import Home
from rota.server import settings
from rota.server.ops import state_files
from rota.store.db import database, ids
from rota.store.db.database import Database
from rota.store.db.sqlite import Sqlite

log = logging.getLogger(__name__)
_LOOK_S = 0.5
_LAST_HOLDER_S = 9  # by when a dead server's lock is gone


def take(
    home: Home, chosen: settings.Settings, *, personal: bool, on_loss: Callable[[str], None]
) -> Database:
    """A server that a person started waits for PostgreSQL and, as a standby, for the lock."""
    if not chosen.database:
        return Sqlite(home.database)
    _need_driver()
    from rota.store.db.postgres import Postgres, TakenError

    started = time.monotonic()
    said = ""
    while True:
        try:
            taken = Postgres(chosen.database)
        except (TakenError, UnreachableError) as error:
            is_taken = isinstance(error, TakenError)
            if personal and (chosen.storage or not is_taken):
                raise
            if is_taken and not chosen.storage and time.monotonic() - started > _LAST_HOLDER_S:
                raise RefusedError(
                    error.message, "a standby needs `storage` in rota.toml, as the other does"
                ) from None
            if error.message != said:
                said = error.message
                log.log(logging.INFO if is_taken else logging.WARNING, "standing by: %s", said)
            time.sleep(_LOOK_S)
        else:
            taken.on_loss = on_loss
            return taken


def copy(target: str, source: str | None) -> tuple[int, str]:
    """Gives the number of rows, and where they went. Without a source, it is this home's database."""
    home = this_node.daemon_home()
    if locks.is_held(home.server_lock):
        raise RefusedError("the server is running", "`rota down` stops it, and its tasks go on")
    source = source or settings.load(home.settings).database or str(home.database)
    if "://" not in source and not os.path.isfile(source):
        raise UsageError(f"there is no database {source}")
    with contextlib.ExitStack() as stack:
        lock = locks.acquire(home.server_lock, "a server", personal=False)
        stack.callback(lock.release, "down")
        old = stack.enter_context(contextlib.closing(_open(source)))
        new = stack.enter_context(contextlib.closing(_open(target)))
        return database.copy(old, new), new.name


def back_up(home: Home, source: Database, target: Path) -> int:
    """Into a directory that can be a ROTA_HOME, and that gets its name only when it is whole. Gives its size."""
    if not target.is_absolute() or target.resolve().is_relative_to(home.blobs.resolve()):
        raise UsageError(f"{target} is no place for a backup")
    if os.path.lexists(target):
        raise RefusedError(f"{target} exists", "name a new directory")
    partial = target.with_name(f"{target.name}.partial-{os.urandom(4).hex()}")
    try:
        partial.mkdir(mode=0o700, parents=True)
        source.back_up(Home(partial).database)  # first, since a blob is stored before whatever names it
        state_files.copy_files(home, partial)
        (partial / ids.FILE_NAME).touch()  # so that a copy over the home replaces the one that is there
        partial.rename(target)
    except OSError as error:
        raise RefusedError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return sum(path.stat().st_size for path in target.rglob("*") if path.is_file())


def _open(place: str) -> Database:
    if "://" not in place:
        return Sqlite(Path(place))
    url = settings.parse_database(place)
    _need_driver()
    from rota.store.db.postgres import Postgres

    return Postgres(url)


def _need_driver() -> None:
    if not importlib.util.find_spec("psycopg"):
        raise RefusedError("PostgreSQL needs psycopg", "install rota with its extra `postgresql`")

"""Moving blobs between the server and this node."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rota.agent.slots import user_directories
from rota.errors import NO_ROOM, PASSING, DiskFullError, RotaError, UnreachableError
from rota.host.home import Home
from rota.model.jobs.tasks import DIGEST
from rota.net import http
from rota.runner.in_worker.result_files import SMALL_BYTES, SpaceWait
from rota.runner.slot_directory import Directory, SlotConfig
from rota.wire.addresses import Address

log = logging.getLogger(__name__)
_RETRY_S = 0.5
_LEAST_SPACE_WAIT_S = 3
_AT_ONCE = 4  # so that threads are left for ending tasks


class Transfers:
    def __init__(self, address: Address, home: Home | None) -> None:
        self._address = address
        self._home = home
        self._fetching: dict[Path, asyncio.Task[str | None]] = {}
        self._concurrency = asyncio.Semaphore(_AT_ONCE)

    async def fetch(self, config: SlotConfig, target: Path) -> str | None:
        """Get the blob that `target` is named for, once however many slots want it. Says why not, if so."""
        if target.parent != Path(config.blobs) or not DIGEST.fullmatch(target.name):
            return "one of them is not named by a digest"
        with contextlib.suppress(OSError):
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._home and not config.account:  # a link spares the copy, but is the server's own file
                os.link(self._home.blobs / config.owner / target.name, target)
            else:
                os.utime(target)  # the cache keeps what was last wanted
        if target in self._fetching:  # which may yet fail, if its own slot has ended
            await asyncio.shield(self._fetching[target])
        if target not in self._fetching and not target.exists():
            download = partial(self._download, config)
            task = asyncio.create_task(self._persist(download, target))
            self._fetching[target] = task
            task.add_done_callback(lambda _: self._fetching.pop(target))
        if target in self._fetching:
            return await asyncio.shield(self._fetching[target])
        return None

    async def deliver(
        self, config: SlotConfig, source: Path, took_s: float, is_wanted: Callable[[], bool]
    ) -> str | None:
        """Send a result and delete it. Says why the server does not have it, if so.

        A disk that is too full even for a small one has stopped all work, so that waits until it is no longer wanted.
        """
        wait = SpaceWait(max(took_s, _LEAST_SPACE_WAIT_S))
        # A user's runner leaves it there, and it is moved to `source` to be sent.
        left = Directory(Path(config.spool)).results / source.name

        def may_wait() -> bool:
            return is_wanted() and (wait.covers(time.monotonic()) or _is_small(source) or _is_small(left))

        trouble = await self._persist(partial(self._upload, config, left), source, may_wait)
        with contextlib.suppress(OSError):
            source.unlink()
        return trouble

    def _download(self, config: SlotConfig, target: Path) -> None:
        descriptor, unfinished = tempfile.mkstemp(dir=target.parent)
        try:
            with (
                open(descriptor, "wb") as file,
                http.exchange(self._address, "GET", f"/blobs/{target.name}", {"job": config.job}) as reply,
            ):
                shutil.copyfileobj(reply, file, http.BLOCK_BYTES)
                if config.account:
                    file.flush()
                    os.fchown(descriptor, config.account.uid, config.account.gid)
            os.replace(unfinished, target)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _upload(self, config: SlotConfig, left: Path, source: Path) -> None:
        if config.account:
            user_directories.take_result(config.account, left, source)
        # One that is not there has been sent before, or else the server will miss it.
        with contextlib.suppress(FileNotFoundError), source.open("rb") as file:
            http.put_blob(self._address, source.name, file, config.job)

    async def _persist(
        self, move: Callable[[Path], None], path: Path, may_wait_for_space: Callable[[], bool] = lambda: False
    ) -> str | None:
        while True:
            try:
                async with self._concurrency:
                    started = time.monotonic()
                    await asyncio.to_thread(move, path)
                return None
            except (RotaError, OSError) as error:
                code = error.errno if isinstance(error, OSError) else None
                lacks_space = isinstance(error, DiskFullError) or code in NO_ROOM
                will_pass = isinstance(error, UnreachableError) or code in PASSING
                if not will_pass and not (lacks_space and may_wait_for_space()):
                    log.error("cannot transfer %s: %s", path, error)
                    return error.message if isinstance(error, RotaError) else str(error.strerror or error)
                log.debug("will try %s again: %s", path, error)
            await asyncio.sleep(max(_RETRY_S, SpaceWait.rest_s(started)) if lacks_space else _RETRY_S)


def _is_small(path: Path) -> bool:
    try:
        return path.lstat().st_size <= SMALL_BYTES
    except OSError:
        return False

"""Moving blobs between the server and this node."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rota.agent import commons
from rota.errors import RefusedError, RotaError, UnreachableError
from rota.model.tasks import DIGEST
from rota.runner.directory import Directory, Place
from rota.wire import http
from rota.wire.addresses import Address
from rota.wire.home import Home

log = logging.getLogger(__name__)
_RETRY_S = 0.5
_AT_ONCE = 4  # so that threads are left for ending tasks


class Transfers:
    def __init__(self, address: Address, home: Home | None) -> None:
        self._address, self._home = address, home
        self._fetching: dict[Path, asyncio.Task[str | None]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def fetch(self, place: Place, target: Path) -> str | None:
        """Get the blob that `target` is named for, once however many slots want it. Says why not, if so."""
        if target.parent != Path(place.blobs) or not DIGEST.fullmatch(target.name):
            return "one of them is not named by a digest"
        with contextlib.suppress(OSError):
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._home and not place.account:  # a link spares the copy, but is the server's own file
                os.link(self._home.blobs / place.owner / target.name, target)
            else:
                os.utime(target)  # the cache keeps what was last wanted
        if target in self._fetching:  # which may yet fail, if its own slot has ended
            await asyncio.shield(self._fetching[target])
        if target not in self._fetching and not target.exists():
            download = partial(self._download, place)
            self._fetching[target] = task = asyncio.create_task(
                self._persist(download, target, UnreachableError)
            )
            task.add_done_callback(lambda _: self._fetching.pop(target))
        return await asyncio.shield(self._fetching[target]) if target in self._fetching else None

    async def deliver(self, place: Place, source: Path) -> None:
        """Send a result and delete it. One that is not there has been sent before."""
        if account := place.account:
            left = Directory(Path(place.desk)).results / source.name
            await self._persist(partial(commons.take_result, account, left), source)
        if source.exists():
            await self._persist(partial(self._upload, place.job), source, UnreachableError, RefusedError)

    def _download(self, place: Place, target: Path) -> None:
        descriptor, unfinished = tempfile.mkstemp(dir=target.parent)
        try:
            with (
                open(descriptor, "wb") as file,
                http.exchange(self._address, "GET", f"/blobs/{target.name}", {"job": place.job}) as reply,
            ):
                shutil.copyfileobj(reply, file, http.BLOCK_BYTES)
                if place.account:
                    file.flush()
                    os.fchown(descriptor, place.account.uid, place.account.gid)
            os.replace(unfinished, target)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _upload(self, job: int, source: Path) -> None:
        with source.open("rb") as file:
            http.put_blob(self._address, source.name, file, job)
        source.unlink()

    async def _persist(
        self, move: Callable[[Path], None], path: Path, *passing: type[RotaError]
    ) -> str | None:
        while True:
            try:
                async with self._turns:
                    await asyncio.to_thread(move, path)
                return None
            except passing as error:
                log.debug("will try %s again: %s", path, error)
                await asyncio.sleep(_RETRY_S)
            except (RotaError, OSError) as error:
                log.error("cannot transfer %s: %s", path, error)
                return str(getattr(error, "strerror", None) or error)

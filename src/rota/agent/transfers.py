"""Moving blobs between the server and this node."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.wire import http
from rota.wire.home import Home

log = logging.getLogger(__name__)
_RETRY_S = 0.5


class Transfers:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._fetching: dict[Path, asyncio.Task[None]] = {}

    async def fetch(self, owner: str, target: Path) -> None:
        """Get the blob that `target` is named for, once however many slots want it.

        If that cannot be done, the tasks that need it fail on the missing file.
        """
        with contextlib.suppress(OSError):  # beside the server, a link spares the copy
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.link(self._home.blobs / owner / target.name, target)
        if target not in self._fetching and not target.exists():
            self._fetching[target] = task = asyncio.create_task(
                _persist(self._download, target, UnreachableError)
            )
            task.add_done_callback(lambda _: self._fetching.pop(target))
        if target in self._fetching:
            await asyncio.shield(self._fetching[target])

    async def deliver(self, source: Path) -> None:
        """Send a result and delete it. One that is not there has been sent before."""
        if source.exists():
            await _persist(self._upload, source, UnreachableError, RefusedError)

    def _download(self, target: Path) -> None:
        descriptor, partial = tempfile.mkstemp(dir=target.parent)
        try:
            with (
                open(descriptor, "wb") as file,
                http.exchange(self._home.socket, "GET", f"/blobs/{target.name}") as reply,
            ):
                shutil.copyfileobj(reply, file, http.BLOCK_BYTES)
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _upload(self, source: Path) -> None:
        with source.open("rb") as file:
            http.put_blob(self._home.socket, source.name, file)
        source.unlink()


async def _persist(move: Callable[[Path], None], path: Path, *passing: type[RotaError]) -> None:
    while True:
        try:
            return await asyncio.to_thread(move, path)
        except passing as error:
            log.debug("will try %s again: %s", path, error)
            await asyncio.sleep(_RETRY_S)
        except (RotaError, OSError) as error:
            log.error("cannot transfer %s: %s", path, error)
            return None

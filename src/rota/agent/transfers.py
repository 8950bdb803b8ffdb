"""Moving blobs between the server and this node.

Beside the server nothing is copied that can be linked: the cache links the server's files, and the server links the
results of calls. Elsewhere such a result stays in the cache once it is sent, for the calls that take it as an input.
Files that commands made are always sent, since a process that rota does not know of could still be writing to one.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rota.agent import cache
from rota.agent.lasting_cache import LastingCache
from rota.agent.slots import user_directories
from rota.agent.slots.held_slot import HeldSlot
from rota.errors import NO_ROOM, PASSING, DiskFullError, RotaError, UnreachableError
from rota.host.files.archives import digest_of
from rota.host.home import Home
from rota.model.input_limits import MAX_LINKED_BLOBS
from rota.model.jobs.tasks import DIGEST
from rota.net import http
from rota.runner.in_worker.result_files import SMALL_BYTES, SpaceWait
from rota.runner.slot_directory import Directory, SlotConfig
from rota.wire import slots
from rota.wire.addresses import Address
from rota.wire.api import LinkBlobs

log = logging.getLogger(__name__)
_RETRY_S = 0.5
_LEAST_SPACE_WAIT_S = 3
_BLOCK_BYTES = 64 << 10  # larger writes need unbroken memory, which a virtual machine is slow to give
_AT_ONCE = 4  # so that threads are left for ending tasks


class Transfers:
    def __init__(
        self, address: Address, home: Home | None, node_cache: cache.Cache, lasting: Path | None = None
    ) -> None:
        self.lasting = LastingCache(lasting) if lasting else None
        self._keeping: dict[str, asyncio.Task[None]] = {}  # by manifest
        self._address = address
        self._home = home
        self._cache = node_cache
        self._fetching: dict[Path, asyncio.Task[str | None]] = {}
        self._concurrency = asyncio.Semaphore(_AT_ONCE)

    async def fetch(self, config: SlotConfig, target: Path, *, is_result: bool = False) -> str | None:
        """Get the blob that `target` is named for, once however many slots want it. Says why not, if so."""
        if target.parent != Path(config.blobs) or not DIGEST.fullmatch(target.name):
            return "one of them is not named by a digest"
        with contextlib.suppress(OSError):
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._home and not config.account:  # a link spares the copy, but is the server's own file
                self._cache.add_link(self._home.blobs / config.owner / target.name, target)
            else:
                os.utime(target)  # the cache keeps what was last wanted
        if target in self._fetching:  # which may yet fail, if its own slot has ended
            await asyncio.shield(self._fetching[target])
        if target not in self._fetching and not target.exists():
            download = partial(self._download, config, target)
            task = asyncio.create_task(self._persist(download, target))
            self._fetching[target] = task
            task.add_done_callback(lambda _: self._fetching.pop(target))
            if is_result:
                task.add_done_callback(lambda _: self._cache.note_result(target))
        if target in self._fetching:
            return await asyncio.shield(self._fetching[target])
        return None

    async def keep_snapshot(self, slot: HeldSlot) -> None:
        """Leave a copy for the user's next job, once, and before a task can take the blobs for its own."""
        if not self.lasting or not slot.opened or not (snapshot := slot.opened.spec.snapshot):
            return
        blobs = Path(slot.config.blobs)
        if snapshot.manifest not in self._keeping and blobs / snapshot.manifest in slot.fetched:
            copying = asyncio.to_thread(self.lasting.keep, slot.opened.spec, blobs)
            self._keeping[snapshot.manifest] = asyncio.create_task(copying)
        if snapshot.manifest in self._keeping:
            await asyncio.shield(self._keeping[snapshot.manifest])

    async def deliver(
        self, slot: HeldSlot, reports: list[slots.Report], is_wanted: Callable[[], bool]
    ) -> dict[str, str]:
        """Give the server the blobs that the reports name. Says why, of each that it does not have."""
        endings: list[slots.Report] = [report for report in reports if type(report) is slots.Ended]
        results = slots.blobs_in(endings)
        blobs = slots.blobs_in(reports)
        if self._home and results:
            async with self._concurrency:
                blobs -= await asyncio.to_thread(self._link, self._home, slot, sorted(results))
        durations_s = (used.wall_s for ended in reports if type(ended) is slots.Ended for used in ended.usage)
        took_s = max(durations_s, default=time.monotonic() - slot.since)
        keeps = bool(results) and not self._home and not self._cache.is_short_of_space()
        troubles = await asyncio.gather(
            *(self._send(slot, blob, took_s, is_wanted, keeps=keeps and blob in results) for blob in blobs)
        )
        return {blob: trouble for blob, trouble in zip(blobs, troubles, strict=True) if trouble}

    def _link(self, home: Home, slot: HeldSlot, results: list[str]) -> set[str]:
        """Gives those that the server now has. The rest are sent, which also deals with whatever went wrong here."""
        directory = slot.runner.directory.results
        query = {"job": slot.config.job}
        stored = set[str]()
        with contextlib.suppress(RotaError, OSError):
            for first in range(0, len(results), MAX_LINKED_BLOBS):
                blobs = results[first : first + MAX_LINKED_BLOBS]
                if not _is_trusted(slot):
                    blobs = [blob for blob in blobs if digest_of(str(_take(slot, blob)))[0] == blob]
                asked = LinkBlobs(str(directory.relative_to(home.path)), blobs)
                for blob in http.request(self._address, "POST", "/blobs", list[str], query, asked):
                    stored.add(blob)
                    (directory / blob).unlink(missing_ok=True)
        return stored

    async def _send(
        self, slot: HeldSlot, blob: str, took_s: float, is_wanted: Callable[[], bool], *, keeps: bool
    ) -> str | None:
        """Send a blob, and take it out of the slot's results. Says why the server does not have it, if so.

        A disk that is too full even for a small one has stopped all work, so that waits until it is no longer wanted.
        """
        wait = SpaceWait(max(took_s, _LEAST_SPACE_WAIT_S))
        left, source = _places(slot, blob)
        staged = list[Path]()

        def may_wait() -> bool:
            return is_wanted() and (wait.covers(time.monotonic()) or _is_small(source) or _is_small(left))

        def upload() -> None:
            # One that is not there has been sent before, or else the server will miss it.
            with contextlib.suppress(FileNotFoundError), _take(slot, blob).open("rb") as file:
                is_checked = http.put_blob(self._address, source.name, file, slot.config.job)
                if keeps and (is_checked or _is_trusted(slot)):
                    with contextlib.suppress(OSError):
                        staged.append(cache.stage(slot.config, source))

        trouble = await self._persist(upload, source, may_wait)
        with contextlib.suppress(OSError):
            if staged:
                self._keep(staged[0], Path(slot.config.blobs, source.name))
            else:
                source.unlink()
        return trouble

    def _keep(self, staged: Path, target: Path) -> None:
        if target in self._fetching:  # a slot wants it, and will have it either way
            staged.unlink()
        else:
            self._cache.add_result(staged, target)

    def _download(self, config: SlotConfig, target: Path) -> None:
        descriptor, unfinished = cache.unfinished_file(target.parent)
        try:
            with open(descriptor, "wb") as file:
                if not (self.lasting and self.lasting.copy_to(target.name, file)):
                    with http.exchange(
                        self._address, "GET", f"/blobs/{target.name}", {"job": config.job}
                    ) as reply:
                        shutil.copyfileobj(reply, file, _BLOCK_BYTES)
                if config.account:
                    file.flush()
                    os.fchown(descriptor, config.account.uid, config.account.gid)
            os.replace(unfinished, target)
        finally:
            unfinished.unlink(missing_ok=True)

    async def _persist(
        self, move: Callable[[], None], path: Path, may_wait_for_space: Callable[[], bool] = lambda: False
    ) -> str | None:
        while True:
            try:
                async with self._concurrency:
                    started = time.monotonic()
                    await asyncio.to_thread(move)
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


def _is_trusted(slot: HeldSlot) -> bool:
    """Whether its results are what their names say. A user can change theirs, and so can a power cut."""
    return not slot.config.account and not slot.is_adopted


def _places(slot: HeldSlot, blob: str) -> tuple[Path, Path]:
    """Where its runner leaves a blob, and where that is sent from. They differ if the runner is a user's."""
    name = Path(blob).name
    return Directory(Path(slot.config.spool)).results / name, slot.runner.directory.results / name


def _take(slot: HeldSlot, blob: str) -> Path:
    """Bring a blob to where no other account can change it."""
    left, source = _places(slot, blob)
    if slot.config.account:
        user_directories.take_result(slot.config.account, left, source)
    return source


def _is_small(path: Path) -> bool:
    try:
        return path.lstat().st_size <= SMALL_BYTES
    except OSError:
        return False

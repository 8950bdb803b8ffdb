"""Passing orders to a runner, each once the node has the blobs and the packages that it needs.

Orders keep their order, so all that come behind a waiting one wait too. Two kinds never wait: a repeated `Open`,
which may bring a new credential, and a recall, which also ends the wait of the others.
"""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rota.agent.slots.held_slot import NEED_FILES, HeldSlot
from rota.agent.threads import patiently
from rota.agent.transfers import Transfers
from rota.model.jobs.environment import SLOT_MARKER
from rota.runner.slot_directory import SlotConfig
from rota.wire import slots

_LOOK_AGAIN_S = 0.05


class OrderRelay:
    def __init__(
        self,
        transfers: Transfers,
        environments: Path,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        empty_cache: Callable[[], None],
    ) -> None:
        self._transfers = transfers
        self._environments = environments
        self._spawn = spawn
        self._empty_cache = empty_cache

    def tell(self, slot: HeldSlot, order: slots.Order) -> None:
        if isinstance(order, slots.Open):
            slot.opened = order
            slot.runner.tell(order)
            return
        slot.note_order(order)
        if slot.fetching and isinstance(order, slots.Recall):
            slot.fetching.cancel()
            slot.fetching = None
            for each in slots.with_recall(order, list(slot.waiting)):
                slot.runner.tell(each)
            slot.waiting.clear()
        elif slot.fetching or slot.missing(order) or _needs_build(slot, order):
            slot.waiting.append(order)
            slot.fetching = slot.fetching or self._spawn(self._fetch_and_tell(slot))
        else:
            slot.runner.tell(order)

    async def _fetch_and_tell(self, slot: HeldSlot) -> None:
        while slot.waiting and not slot.runner.gone.is_set():
            order = slot.waiting[0]
            needed = slot.missing(order)
            results = set(order.result_blobs if isinstance(order, slots.Run) else ())
            work = [self._fetch(slot.config, path, is_result=path.name in results) for path in needed]
            troubles = [trouble for trouble in await asyncio.gather(*work) if trouble]
            if not troubles and _needs_build(slot, order):  # afterwards, since a lock file is a blob
                await self._build_packages(slot)
            if troubles and isinstance(order, NEED_FILES):
                slot.waiting[0] = replace(order, trouble=troubles[0])
            slot.fetched |= {path for path in needed if path.exists()}
            if not troubles:
                await self._transfers.keep_snapshot(slot)
            slot.runner.tell(slot.waiting.popleft())
        slot.fetching = None

    async def _fetch(self, config: SlotConfig, blob: Path, *, is_result: bool) -> str | None:
        """Says why it could not, if so."""
        trouble = await self._transfers.fetch(config, blob, is_result=is_result)
        if not trouble:
            return None
        self._empty_cache()  # which may be what fills the disk
        return await self._transfers.fetch(config, blob, is_result=is_result)

    async def _build_packages(self, slot: HeldSlot) -> None:
        if slot.config.account:  # its supervisor has them built as the user, and outlives this agent
            while slot.lacks_packages and not slot.runner.gone.is_set():
                await asyncio.sleep(_LOOK_AGAIN_S)
        else:
            await patiently(self._provide_packages, slot)

    def _provide_packages(self, slot: HeldSlot) -> None:
        from rota.runner import environments

        assert slot.opened
        marker = slot.config.env[SLOT_MARKER]
        link = slot.runner.directory.environment
        environments.provide(self._environments, slot.opened.spec, marker, link, slot.config.blobs)


def _needs_build(slot: HeldSlot, order: slots.Order) -> bool:
    return isinstance(order, NEED_FILES) and slot.lacks_packages

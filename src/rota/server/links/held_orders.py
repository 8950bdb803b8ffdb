"""One link's orders on their way out. A batch waits here until the files of its inputs are where it will read them.

A slot's orders keep their order, so all that come behind a waiting one wait too. A recall ends the wait.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from rota.server.files.graph_files import GraphFiles, Need
from rota.wire import slots

log = logging.getLogger(__name__)


class _Held(NamedTuple):
    order: slots.Order
    need: Need | None


class HeldOrders:
    def __init__(self, files: GraphFiles, send: Callable[[slots.Order], None]) -> None:
        self._files = files
        self._send = send
        self._held: dict[int, deque[_Held]] = {}  # by slot
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, order: slots.Order) -> None:
        need = self._files.need_of(order) if isinstance(order, slots.Run) else None
        held = self._held.get(order.slot)
        if isinstance(order, slots.Open):
            self._files.slot_opened(order)
            self._send(order)
        elif held and isinstance(order, slots.Recall):
            for each in slots.with_recall(order, [waiting.order for waiting in held]):
                self._send(each)
            self._held.pop(order.slot).clear()  # which ends its task
        elif held:
            held.append(_Held(order, need))
        elif need and not self._files.is_at_hand(need):
            held = self._held[order.slot] = deque([_Held(order, need)])
            task = asyncio.create_task(self._send_in_turn(order.slot, held))
            self._tasks.add(task)  # the loop keeps only a weak reference
            task.add_done_callback(self._tasks.discard)
        elif need and isinstance(order, slots.Run):
            self._send(self._files.complete(order, need))
        else:
            self._send(order)

    def drop(self) -> None:
        """The link has ended. The next one is told everything again."""
        for held in self._held.values():
            held.clear()
        self._held.clear()

    async def _send_in_turn(self, slot: int, orders: deque[_Held]) -> None:
        """It is never cancelled, since other slots may wait for the same request to a node."""
        while orders:
            order, need = orders[0]
            if need and isinstance(order, slots.Run):
                try:
                    trouble = await self._files.obtain(need, is_wanted=lambda: bool(orders))
                    if orders:
                        order = (
                            replace(order, trouble=trouble) if trouble else self._files.complete(order, need)
                        )
                except Exception:
                    log.exception("slot=%d cannot get the files of its inputs", slot)
                    order = replace(order, trouble="the server's log says what has failed")
            if not orders:
                return
            orders.popleft()
            self._send(order)
        del self._held[slot]

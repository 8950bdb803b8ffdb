"""Blocking work that the agent cannot do without."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from rota.errors import PASSING

T = TypeVar("T")
_TRY_AGAIN_S = 0.5


async def patiently(work: Callable[..., T], *arguments: object) -> T:
    """In a thread, and again for as long as the host is short of descriptors or memory."""
    while True:
        try:
            return await asyncio.to_thread(work, *arguments)
        except OSError as error:
            if error.errno not in PASSING:
                raise
        await asyncio.sleep(_TRY_AGAIN_S)

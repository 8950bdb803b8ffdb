"""Running a call to an engine that may hang."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_own_thread(call: Callable[[], T]) -> Future[T]:
    """Not an executor's threads: an engine that hangs would use them up, and hold up the server's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def in_thread(call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(on_own_thread(call))

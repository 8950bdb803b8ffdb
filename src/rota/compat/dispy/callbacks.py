"""The one thread that runs a cluster's callbacks, and the gate that holds back the first of them."""

import inspect
import queue
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from rota.compat.dispy.log import logger
from rota.errors import UsageError

_HEAD_START_S = 0.1  # for the statements after the constructor's, which may set more globals
_MOST_HELD_S = 2.0  # a subclass's constructor may itself wait for a callback


def checked(role: str, callback: Any, *parameters: str) -> Any:
    if callback is not None:
        try:
            inspect.signature(callback).bind(*parameters)
        except TypeError:
            raise UsageError(f"{role} must be a function that takes ({', '.join(parameters)})") from None
        except ValueError:  # a built-in that does not say what it takes
            pass
    return callback


class Callbacks:
    """dispy takes a while to find its nodes, so programs use `cluster` in a callback without waiting for it."""

    def __init__(self) -> None:
        self.gate = threading.Event()
        self._queue: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="dispy-callbacks", daemon=True)
        self._is_stopped = False
        self._maker: tuple[FrameType, int] | None = None

    def start(self, cluster: object) -> None:
        """From the constructor. The gate opens once whoever called that has moved on."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is cluster:
            frame = frame.f_back
        self._maker = frame, frame.f_lasti
        self._thread.start()

    def put(self, function: Callable[..., object], *args: Any) -> None:
        self._queue.put((function, args))

    def catch_up(self, timeout_s: float | None) -> None:
        """Wait for those that are queued now."""
        if threading.current_thread() is self._thread:
            return
        reached = threading.Event()
        self.put(reached.set)
        if self._is_stopped:  # so that may lie behind the queue's end
            self._thread.join(timeout_s)
        else:
            reached.wait(timeout_s)

    def stop(self) -> None:
        self._is_stopped = True
        self._queue.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _hold_back(self) -> None:
        assert self._maker
        (frame, instruction), self._maker = self._maker, None
        deadline = time.monotonic() + _MOST_HELD_S
        while frame.f_lasti == instruction and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(_HEAD_START_S)
        self.gate.set()

    def _run(self) -> None:
        self._hold_back()
        for function, args in iter(self._queue.get, None):
            try:
                function(*args)
            except BaseException:  # also sys.exit, which here would only end the callbacks
                logger.exception("a callback failed")

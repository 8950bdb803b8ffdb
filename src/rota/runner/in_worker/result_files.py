"""Large values, left as blobs for the agent to send. It runs beside `worker.py`, and so imports nothing of rota."""

import _thread
import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

LOOK_AGAIN_S = 1.0
SMALL_BYTES = 2 << 20  # any node should have space for this
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_REST_FACTOR = 10


class Blocks(Protocol):
    """A value's bytes, which can be had more than once. Its length is that of all together."""

    def __iter__(self) -> Iterator[bytes]: ...

    def __len__(self) -> int: ...


class SpaceWait:
    """How long a task's result or files wait for disk space, in a worker, a runner and an agent alike.

    It is as long as the task took, which is what making them again would cost.
    """

    def __init__(self, took_s: float) -> None:
        self._deadline = time.monotonic() + took_s if took_s >= LOOK_AGAIN_S else None

    def covers(self, moment: float) -> bool:
        return self._deadline is not None and moment <= self._deadline

    @staticmethod
    def rest_s(tried_at: float) -> float:
        """After a write that has just failed. It filled the disk for others, so the rest is far longer."""
        return _REST_FACTOR * (time.monotonic() - tried_at)


def keep(directory: str, blocks: Iterable[bytes]) -> bytes:
    """Gives its digest."""
    import hashlib

    hashed = hashlib.sha256()
    partial = os.path.join(directory, f"partial-{_thread.get_ident()}")
    os.makedirs(directory, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            for block in blocks:
                hashed.update(block)
                file.write(block)
        os.replace(partial, os.path.join(directory, hashed.hexdigest()))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    return hashed.hexdigest().encode()


def keep_patiently(directory: str, value: Blocks, took_s: float, *, is_beside_server: bool) -> bytes:
    """Beside the server a full disk has paused everything, so there it waits for as long as that lasts."""
    wait = SpaceWait(took_s)
    has_said = False
    while True:
        tried_at = time.monotonic()
        try:
            if not _has_space(directory, len(value)):  # trying would fill the disk for others
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return keep(directory, value)
        except OSError as error:
            is_paused = is_beside_server and is_nodes_fault(directory, value, error)
            is_worth_it = error.errno in _NO_SPACE and wait.covers(tried_at)
            if not is_paused and not is_worth_it:
                raise
            if not has_said:
                has_said = True
                why = why_not("its result", value, directory, error)
                print(f"[rota: {why}; it waits for room]", file=sys.__stderr__, flush=True)
        time.sleep(max(LOOK_AGAIN_S, wait.rest_s(tried_at)))


def is_nodes_fault(directory: str, value: Blocks, error: OSError) -> bool:
    return error.errno in _NO_SPACE and (len(value) <= SMALL_BYTES or not _has_space(directory, SMALL_BYTES))


def why_not(what: str, value: Blocks, directory: str, error: OSError) -> str:
    return f"{what} of {len(value) / 2**20:,.1f}M cannot be stored in {directory}: {error.strerror}"


def _has_space(directory: str, size_bytes: int) -> bool:
    disk = os.statvfs(os.path.dirname(directory))
    return not disk.f_blocks or disk.f_bfree * disk.f_frsize >= size_bytes

"""Large values, left as blobs for the agent to send. It runs beside `worker.py`, and so imports nothing of rota."""

import _thread
import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable

_NO_ROOM, _SMALL_BYTES = (errno.ENOSPC, errno.EDQUOT), 2 << 20
_LOOK_AGAIN_S, _RESTS = 1.0, 10  # times as long as a failed write took, since it fills the disk for others


def keep(directory: str, blocks: Iterable[bytes]) -> bytes:
    """Gives its digest."""
    import hashlib

    hashed, partial = hashlib.sha256(), os.path.join(directory, f"partial-{_thread.get_ident()}")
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


def keep_patiently(directory: str, value: bytes, took_s: float, *, is_beside_server: bool) -> bytes:
    """Waiting for room is worth as long as the call took, which is what making the value again would cost.

    Beside the server a full disk has paused everything, so there it waits for as long as that lasts.
    """
    deadline, has_said = time.monotonic() + took_s, False
    while True:
        tried_at = time.monotonic()
        try:
            if not _has_space(directory, len(value)):  # trying would fill the disk for others
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return keep(directory, [value])
        except OSError as error:
            is_paused = is_beside_server and is_nodes_fault(directory, value, error)
            is_worth_it = error.errno in _NO_ROOM and took_s >= _LOOK_AGAIN_S and tried_at <= deadline
            if not is_paused and not is_worth_it:
                raise
            if not has_said:
                has_said, why = True, why_not("its result", value, directory, error)
                print(f"[rota: {why}; it waits for room]", file=sys.__stderr__, flush=True)
        time.sleep(max(_LOOK_AGAIN_S, _RESTS * (time.monotonic() - tried_at)))


def is_nodes_fault(directory: str, value: bytes, error: OSError) -> bool:
    """Any node should have room for a small value."""
    return error.errno in _NO_ROOM and (len(value) <= _SMALL_BYTES or not _has_space(directory, _SMALL_BYTES))


def why_not(what: str, value: bytes, directory: str, error: OSError) -> str:
    return f"{what} of {len(value) / 2**20:,.1f}M cannot be stored in {directory}: {error.strerror}"


def _has_space(directory: str, size_bytes: int) -> bool:
    disk = os.statvfs(os.path.dirname(directory))
    return not disk.f_blocks or disk.f_bfree * disk.f_frsize >= size_bytes

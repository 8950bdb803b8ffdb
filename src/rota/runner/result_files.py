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


def keep_patiently(directory: str, value: bytes, took_s: float) -> bytes:
    """Waiting for room is worth as long as the call took, which is what making the value again would cost."""
    deadline, has_said = time.monotonic() + took_s, False
    while True:
        tried_at = time.monotonic()
        try:
            _check_room(directory, len(value))
            return keep(directory, [value])
        except OSError as error:
            if error.errno not in _NO_ROOM or took_s < _LOOK_AGAIN_S or tried_at > deadline:
                raise
            if not has_said:
                has_said, why = True, why_not("its result", value, directory, error)
                print(f"[rota: {why}; it waits {took_s:,.0f} s for room]", file=sys.__stderr__, flush=True)
        time.sleep(max(_LOOK_AGAIN_S, _RESTS * (time.monotonic() - tried_at)))


def is_nodes_fault(value: bytes, error: OSError) -> bool:
    """Any node should have room for a small value."""
    return error.errno in _NO_ROOM and len(value) <= _SMALL_BYTES


def why_not(what: str, value: bytes, directory: str, error: OSError) -> str:
    return f"{what} of {len(value) / 2**20:,.1f}M cannot be stored in {directory}: {error.strerror}"


def _check_room(directory: str, size_bytes: int) -> None:
    disk = os.statvfs(os.path.dirname(directory))
    if disk.f_blocks and disk.f_bfree * disk.f_frsize < size_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

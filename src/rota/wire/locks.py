"""One server for each home and one agent for each node, held by a file lock.

The file also says who holds it. That pid is believed only while the lock is held.
"""

import contextlib
import fcntl
import os
import re
import signal
import time
from pathlib import Path

import msgspec

from rota.errors import RefusedError
from rota.model.version import PROTOCOL, UNSTATED_PROTOCOL, VERSION
from rota.wire import restrictions
from rota.wire.home import host_name

_HANDOVER_S, _STARTING_S = 15, 60


class Holder(msgspec.Struct, frozen=True):
    pid: int
    host: str
    version: str
    personal: bool  # started by rota itself, so rota may also replace it
    ended: str | None = None  # "exit" or "down", if it left in good order
    protocol: int = UNSTATED_PROTOCOL

    @property
    def is_older(self) -> bool:
        return _release(self.version) < _release(VERSION)


class Lock:
    def __init__(self, path: Path, descriptor: int, personal: bool) -> None:
        self._path, self._descriptor = path, descriptor
        self._holder = Holder(os.getpid(), host_name(), VERSION, personal, protocol=PROTOCOL)
        self._write(self._holder)

    @property
    def removed(self) -> bool:
        """Whether someone has deleted the state that this lock guards."""
        return os.fstat(self._descriptor).st_nlink == 0

    def mark_ended(self, how: str) -> None:
        """The lock itself goes with the process, so that waiting for it means waiting for the exit."""
        self._write(msgspec.structs.replace(self._holder, ended=how))

    def release(self, how: str) -> None:
        self.mark_ended(how)
        os.close(self._descriptor)

    def _write(self, holder: Holder) -> None:
        # One write of a fixed size, so that a reader never sees half of it and a full disk cannot stop it.
        os.pwrite(self._descriptor, msgspec.json.encode(holder).ljust(511) + b"\n", 0)


def acquire(path: Path, what: str, *, personal: bool) -> Lock:
    """Take the lock. One that a person started takes over from one that rota started."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _wait_for(path, descriptor, what, personal)
        holder = last_holder(path)
        if holder and holder.host != host_name() and not holder.ended:
            # Some network file systems lock on each host separately.
            raise RefusedError(
                f"{path.parent} is in use by {what} on {holder.host}",
                f"give each host its own ROTA_HOME; if that one is gone for good, remove {path}",
            )
        return Lock(path, descriptor, personal)
    except OSError as error:
        raise RefusedError(
            f"cannot lock {path}: {error.strerror}", "set ROTA_HOME to a directory on a local disk"
        ) from None


def _wait_for(path: Path, descriptor: int, what: str, personal: bool) -> None:
    started = time.monotonic()
    asked = None
    while not _try(descriptor, fcntl.LOCK_EX):
        holder, waited_s = last_holder(path), time.monotonic() - started
        yields = holder and holder.personal and not personal and holder.host == host_name()
        # Someone who only looks at the lock holds it for an instant, under the last holder's name.
        if waited_s > (_HANDOVER_S if yields or (holder and holder.ended) else 0.5):
            who = f" (process {holder.pid} on {holder.host})" if holder else ""
            raise RefusedError(f"{what} is already using {path.parent}{who}", "`rota down` stops it")
        if yields and holder != asked:
            asked = ask_to_exit(path)
        time.sleep(0.01)


def last_holder(path: Path) -> Holder | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Holder)
    except (OSError, msgspec.DecodeError):
        return None


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def is_starting(path: Path) -> bool:
    """Whether its holder took the lock so lately that it may not be serving yet."""
    with contextlib.suppress(OSError):
        return is_held(path) and abs(time.time() - path.stat().st_mtime) < _STARTING_S
    return False


def should_be_replaced(path: Path) -> bool:
    """Whether its holder is a daemon that rota started here, and one that this process starts would be better."""
    holder = last_holder(path)
    if not holder or not holder.personal or holder.host != host_name():
        return False
    is_restricted = holder.version == VERSION and restrictions.is_freer_than(holder.pid)
    return (holder.is_older or is_restricted) and is_held(path)


def ask_to_exit(path: Path, number: int = signal.SIGTERM) -> Holder | None:
    """Signal the lock's holder, if it is on this host, and say who that was."""
    holder = last_holder(path)
    if not holder or holder.host != host_name() or not is_held(path):
        return None
    with contextlib.suppress(ProcessLookupError):
        os.kill(holder.pid, number)
    return holder


def stop_if_personal(path: Path) -> None:
    holder = last_holder(path)
    if holder and holder.personal and ask_to_exit(path):
        wait_until_free(path)


def wait_until_free(path: Path) -> None:
    deadline = time.monotonic() + _HANDOVER_S
    while is_held(path):
        if time.monotonic() > deadline:
            raise RefusedError(f"the process that holds {path} did not exit within {_HANDOVER_S} s")
        time.sleep(0.005)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

"""One server for each home and one agent for each node, held by a file lock.

The file also says who holds it. That pid is believed only while the lock is held. On a full disk
the file may be empty, and the lock holds all the same.
"""

import contextlib
import errno
import fcntl
import os
import re
import signal
import time
from pathlib import Path

import msgspec

from rota.errors import NO_ROOM, RefusedError
from rota.host import restrictions
from rota.host.home import host_name, unusable
from rota.host.tmp_cleaning import keep_from_cleaning
from rota.model.version import PROTOCOL, UNSTATED_PROTOCOL, VERSION

_HANDOVER_S = 15
_STARTING_S = 60


class Holder(msgspec.Struct, frozen=True):
    pid: int
    host: str
    version: str
    personal: bool  # started by rota itself, so rota may also replace it
    ended: str | None = None  # "exit" or "down", if it left in good order
    protocol: int = UNSTATED_PROTOCOL
    allocation: str | None = None  # the batch job that a personal server runs in
    lifetime: str | None = None  # a `systemd.Lifetime`, if a logout would end a personal server

    @property
    def is_here(self) -> bool:
        return self.host == host_name()

    @property
    def is_older(self) -> bool:
        return _release(self.version) < _release(VERSION)


class Lock:
    """It also keeps its directory from the cleaning of /tmp."""

    def __init__(self, path: Path, descriptor: int, personal: bool) -> None:
        self._path, self._descriptor = path, descriptor
        self._directory = keep_from_cleaning(path.parent.resolve())
        self._was_removed = False
        self._holder = Holder(os.getpid(), host_name(), VERSION, personal, protocol=PROTOCOL)
        self._write()

    def keep(self, state: Path) -> bool:
        """Whether this process may go on. If only the lock's file was deleted, and not `state`, it is made again."""
        is_removed = self._is_removed()
        self._was_removed |= is_removed  # `rm -r` may have been on its way to the state
        if self._was_removed and self.has_lost(state):
            return False
        if not is_removed:
            if not self._is_written:
                self._write()
            return True
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            return not isinstance(error, FileExistsError)  # which is a successor's
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.close(self._descriptor)
        self._descriptor = descriptor
        self._write()
        return True

    def has_lost(self, state: Path) -> bool:
        """Whether someone has deleted what this lock guards. A copy in its place is not the same."""
        is_replaced = self._directory is not None and os.fstat(self._directory).st_nlink == 0
        return is_replaced or not os.path.exists(state)

    def describe(self, *, allocation: str | None, lifetime: str | None) -> None:
        self._holder = msgspec.structs.replace(self._holder, allocation=allocation, lifetime=lifetime)
        self._write()

    def mark_ended(self, how: str) -> None:
        """The lock itself goes with the process, so that waiting for it means waiting for the exit."""
        self._holder = msgspec.structs.replace(self._holder, ended=how)
        self._write()

    def release(self, how: str) -> None:
        self.mark_ended(how)
        os.close(self._descriptor)
        if self._directory is not None:
            os.close(self._directory)

    def _is_removed(self) -> bool:
        """By name, since NFS only renames a file that is open."""
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def _write(self) -> None:
        # One write of a fixed size, so that a reader never sees half of it and it seldom needs a new block.
        try:
            os.pwrite(self._descriptor, msgspec.json.encode(self._holder).ljust(511) + b"\n", 0)
            self._is_written = True
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self._is_written = False
            with contextlib.suppress(OSError):  # the last holder's pid must not pass for this one's
                os.ftruncate(self._descriptor, 0)


def acquire(path: Path, what: str, *, personal: bool) -> Lock:
    """Take the lock. One that a person started takes over from one that rota started."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _wait_for(path, descriptor, what, personal)
        refuse_other_host(path, what)  # some network file systems lock on each host separately
        return Lock(path, descriptor, personal)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            hint = "set ROTA_HOME to a directory on a local disk"
            raise RefusedError(f"cannot lock {path}: {error.strerror}", hint) from None
        raise unusable(f"cannot lock {path}", error) from None


def refuse_other_host(path: Path, what: str) -> None:
    holder = last_holder(path)
    if holder and not holder.is_here and not holder.ended:
        raise RefusedError(
            f"{path.parent} is in use by {what} on {holder.host}",
            f"use it there, or give each host its own ROTA_HOME; if that one is gone for good, remove {path}",
        )


def _wait_for(path: Path, descriptor: int, what: str, personal: bool) -> None:
    started = time.monotonic()
    asked = None
    while not _try(descriptor, fcntl.LOCK_EX):
        holder, waited_s = last_holder(path), time.monotonic() - started
        yields = holder and holder.personal and not personal and holder.is_here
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
    if not holder or not holder.personal or not holder.is_here:
        return False
    is_restricted = holder.version == VERSION and restrictions.is_freer_than(holder.pid)
    return (holder.is_older or is_restricted) and is_held(path)


def ask_to_exit(path: Path, number: int = signal.SIGTERM) -> Holder | None:
    """Signal the lock's holder, if it is on this host, and say who that was."""
    holder = last_holder(path) or _unwritten_holder(path)
    if not holder or not holder.is_here or not is_held(path):
        return None
    with contextlib.suppress(ProcessLookupError):
        os.kill(holder.pid, number)
    return holder


def stop_if_personal(path: Path) -> None:
    holder = last_holder(path)
    if holder and holder.personal and ask_to_exit(path):
        wait_until_free(path)


def wait_until_free(path: Path) -> None:
    if not becomes_free(path, _HANDOVER_S):
        raise RefusedError(f"the process that holds {path} did not exit within {_HANDOVER_S} s")


def becomes_free(path: Path, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while is_held(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _unwritten_holder(path: Path) -> Holder | None:
    """The process that has the file open and locked, for when a full disk has left it empty."""
    if not is_held(path):
        return None
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for link in Path("/proc", pid, "fd").iterdir():
                is_it = os.readlink(link) == str(path)
                if is_it and " WRITE " in Path("/proc", pid, "fdinfo", link.name).read_text():
                    return Holder(int(pid), host_name(), VERSION, personal=False)
    return None


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

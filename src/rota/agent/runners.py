"""The agent's handle on one runner: its socket and its journal.

A runner is known by the socket in its directory, never by a pid. The socket listens from before the runner
starts until it is gone, so being able to connect is being alive.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from msgspec import msgpack

from rota.model.environment import SLOT_MARKER
from rota.runner.directory import Directory
from rota.wire import frames, restrictions
from rota.wire.launch import bare_environment, installed_at, python_command
from rota.wire.slots import Order, Report

_REPORT: "msgpack.Decoder[Report]" = msgpack.Decoder(Report)
_READ_BYTES = 2 << 20  # more than any one report
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class Runner:
    # What a runner must not inherit from this process. It does nothing until it has an order.
    descriptors: ClassVar[int | None] = None  # the soft limit from before the agent raised its own
    cgroup: ClassVar[Path | None] = None

    def __init__(self, directory: Directory, process: subprocess.Popen[bytes] | None = None) -> None:
        """Connect to the runner in this directory. If there is none, `gone` says so."""
        self.directory = directory
        self.gone = asyncio.Event()
        self.on_ring: Callable[[], None] = lambda: None
        self._process, self._loop = process, asyncio.get_running_loop()
        self._installed_at = installed_at()
        self._journal: int | None = None
        self._unsent = bytearray()
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with directory.address(directory.socket) as address:
                self._socket.connect(address)
        except OSError:
            self._socket.close()
            self.gone.set()
            return
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear)

    @classmethod
    def start(cls, directory: Directory, for_user: bool) -> "Runner":
        """One that is `for_user` gets none of the agent's environment, and will split off from a warden."""
        with (
            socket.socket(socket.AF_UNIX) as listener,
            directory.address(directory.socket) as address,
            open(os.open(directory.log, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as log,
            directory.warden.open("w") if for_user else contextlib.nullcontext() as lock,
        ):
            listener.bind(address)
            listener.listen()
            descriptors = [listener.fileno()]
            if lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                descriptors.append(lock.fileno())
            process = subprocess.Popen(
                python_command("rota.runner.main", str(directory.path), *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd="/",
                env={**(bare_environment() if for_user else os.environ), SLOT_MARKER: directory.path.name},
                pass_fds=descriptors,
                start_new_session=True,
            )
            if lock:
                lock.write(str(process.pid))
        if cls.descriptors:
            restrictions.limit_descriptors(cls.descriptors, process.pid)
        if cls.cgroup:
            with contextlib.suppress(OSError):  # it has died already, which its socket will show
                (cls.cgroup / "cgroup.procs").write_text(str(process.pid))
        return cls(directory, process)

    @property
    def is_usable(self) -> bool:
        """For a spare. One that started before an upgrade would import the rest of its modules from the new release."""
        return not self.gone.is_set() and self._installed_at == installed_at()

    def tell(self, order: Order) -> None:
        if not self.gone.is_set():
            waiting = bool(self._unsent)
            self._unsent += frames.pack(order)
            if not waiting:
                self._send()

    def read(self, offset: int) -> tuple[list[Report], int, bool]:
        """The reports from this offset on, where they end, and whether more may follow."""
        if self._journal is None:
            if not self.directory.journal.exists():
                return [], offset, False
            self._journal = os.open(self.directory.journal, os.O_RDWR)
        size = min(max(os.fstat(self._journal).st_size - offset, 0), _READ_BYTES)
        reports, used = frames.unpack(os.pread(self._journal, size, offset), _REPORT)
        if size == _READ_BYTES and not used:
            raise ValueError("a report is larger than any may be")
        return reports, offset + used, size == _READ_BYTES

    def trim(self, offset: int) -> None:
        """Free the journal's start. Where the file system cannot, that waits for the end of the slot."""
        if self._journal is not None:
            ctypes.CDLL(None).fallocate(self._journal, _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(offset))

    def kill(self) -> None:
        """An adopted runner is no child of this agent, and a warden has work left. Clearing ends those."""
        if self._process and not self.directory.warden.exists():
            self._process.kill()

    def wait(self) -> str:
        """Reap the runner if it is this agent's child, and say how it ended."""
        status = self._process.wait() if self._process else None
        if status and status < 0:
            return f"its runner was killed by signal {-status}"
        with contextlib.suppress(OSError, IndexError):
            return f"its runner failed: {self.directory.log.read_text(errors='replace').splitlines()[-1]}"
        return "its runner was killed"

    def close(self) -> None:
        if self._journal is not None:
            os.close(self._journal)
            self._journal = None

    def _send(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._send)
        else:
            self._loop.remove_writer(self._socket)

    def _hear(self) -> None:
        # To the end: uvloop calls only once more for a socket that was reset, even if a ring is unread.
        try:
            while self._socket.recv(4096):
                self.on_ring()
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self.gone.set()

"""The agent's handle on one runner: its socket and its journal.

A runner is known by the socket in its directory, never by a pid. The socket listens from before the runner
starts until it is gone, so being able to connect is being alive. Orders go down it. Up come only notices that the
journal has grown, a byte each, and once the descriptor of the journal's overflow.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import socket
from array import array
from collections.abc import Callable

from msgspec import Struct, msgpack

from rota.agent.slots.forks import Fork, ForkServer
from rota.errors import PASSING
from rota.runner.slot_directory import Directory
from rota.wire import frames
from rota.wire.slots import Open, Order, Report

_REPORT: "msgpack.Decoder[Report]" = msgpack.Decoder(Report)
_READ_BYTES = 2 << 20  # more than any one report
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_GET_SEALS = 1034  # F_GET_SEALS, which conda's Python lacks
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_PEEK = int(socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)
_LOOK_AGAIN_S = 0.5


class JournalPart(Struct, frozen=True):
    reports: list[Report]
    end: int
    has_more: bool


class Runner:
    def __init__(self, directory: Directory) -> None:
        """Connect to the runner in this directory. If there is none, `gone` says so."""
        self.directory = directory
        self.gone = asyncio.Event()
        self.on_notice: Callable[[], None] = lambda: None
        self._fork: Fork | None = None  # an adopted one has none
        self._loop = asyncio.get_running_loop()
        self._journal: int | None = None
        self.overflow: int | None = None  # where the journal goes on after the disk has refused it
        self._overflow_start = 0
        self._acknowledged = 0
        self._unsent = bytearray()
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with directory.address(directory.socket) as address:
                self._socket.connect(address)
        except OSError as error:
            self._socket.close()
            if error.errno in PASSING:  # which says nothing of the runner
                raise
            self.gone.set()
            return
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear)

    @classmethod
    def start(cls, directory: Directory, opened: Open, fork_server: ForkServer) -> "Runner":
        """It does nothing until it has an order."""
        with contextlib.ExitStack() as on_failure:

            def hold(descriptor: int) -> int:
                on_failure.callback(os.close, descriptor)
                return descriptor

            log = hold(os.open(directory.log, os.O_WRONLY | os.O_CREAT, 0o600))
            with socket.socket(socket.AF_UNIX) as listener, directory.address(directory.socket) as address:
                listener.bind(address)
                listener.listen()
                descriptors = [log, hold(listener.detach())]
            if fork_server.for_users:
                lock = hold(os.open(directory.supervisor, os.O_WRONLY | os.O_CREAT, 0o600))
                fcntl.flock(lock, fcntl.LOCK_EX)
                descriptors.append(lock)
            runner = cls(directory)
            on_failure.pop_all()
        runner._fork = fork_server.fork(directory.path.name, opened, descriptors)
        return runner

    @property
    def fault(self) -> str | None:
        """Why the node could not start it, if so."""
        return self._fork.fault if self._fork else None

    def tell(self, order: Order) -> None:
        if not self.gone.is_set():
            waiting = bool(self._unsent)
            self._unsent += frames.pack(order)
            if not waiting:
                self._send()

    def read(self, offset: int) -> JournalPart:
        if self.overflow is not None and offset >= self._overflow_start:
            return _read(self.overflow, offset)
        if self._journal is None:
            if not self.directory.journal.exists():
                return JournalPart([], offset, has_more=False)
            self._journal = os.open(self.directory.journal, os.O_RDWR)
        if self.overflow is None:
            return _read(self._journal, offset)
        part = _read(self._journal, offset, self._overflow_start)
        if not part.reports:
            raise ValueError("its journal is cut short")
        return JournalPart(part.reports, part.end, has_more=True)

    def trim(self, offset: int) -> None:
        """Free the journal's start. Where the file system cannot, that waits for the end of the slot."""
        self._acknowledged = offset
        for file in filter(None, (self._journal, self.overflow)):
            ctypes.CDLL(None).fallocate(file, _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(offset))
        if self.overflow is not None:
            os.lseek(self.overflow, max(offset, self._overflow_start), os.SEEK_SET)

    async def until_started(self) -> None:
        """Only from then on does clearing its directory end it."""
        if self._fork:
            await self._fork.started.wait()

    async def until_ended(self) -> None:
        """Its socket closes a little earlier. Of an adopted one, no more can be known."""
        if self._fork:
            await self._fork.ended.wait()

    def describe_ending(self) -> str:
        fork = self._fork
        if fork and fork.status and fork.status < 0:
            return f"its runner was killed by signal {-fork.status}"
        if fork and fork.complaint:
            return f"its runner failed: {fork.complaint}"
        with contextlib.suppress(OSError, IndexError):
            return f"its runner failed: {self.directory.log.read_text(errors='replace').splitlines()[-1]}"
        return "its runner was killed"

    def close(self) -> None:
        for file in filter(None, (self._journal, self.overflow)):
            os.close(file)
        self._journal = self.overflow = None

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
        # To the end: uvloop calls only once more for a socket that was reset, even if a notice is unread.
        try:
            while self._take_notices():
                self.on_notice()
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self.gone.set()

    def _take_notices(self) -> bool:
        """False at the end. They are only looked at first, or a descriptor that finds no place would be lost."""
        notices, attached, flags, _ = self._socket.recvmsg(4096, _ONE_DESCRIPTOR, _PEEK)
        files = [file for _, _, data in attached for file in array("i", data)]
        if not files and flags & socket.MSG_CTRUNC.value:
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_LOOK_AGAIN_S, self._loop.add_reader, self._socket, self._hear)
            raise BlockingIOError
        for file in files:
            self._adopt_overflow(file)
        return bool(notices and self._socket.recv(len(notices)))

    def _adopt_overflow(self, file: int) -> None:
        """A runner that is a user's could send anything. Only a file in memory has seals, and it never blocks."""
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, _GET_SEALS)
            if self.overflow is None:
                self._overflow_start = os.lseek(file, 0, os.SEEK_CUR)
                self.overflow = file
                self.trim(self._acknowledged)
                return
        os.close(file)


def _read(file: int, offset: int, stop: int | None = None) -> JournalPart:
    size = min(max((stop or os.fstat(file).st_size) - offset, 0), _READ_BYTES)
    reports, used = frames.unpack(os.pread(file, size, offset), _REPORT)
    if size == _READ_BYTES and not used:
        raise ValueError("a report is larger than any may be")
    return JournalPart(reports, offset + used, has_more=size == _READ_BYTES)

"""Running a step: processes on some of a task's nodes, whose input, output and signals pass through this process.

The first to fail has the others stopped, since they would mostly wait for it for ever. That is not so once rota has
warned or stopped the attempt: the others may then be saving their state, and have the time that the job was promised.
"""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
import ssl
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from rota.errors import RefusedError, UnreachableError
from rota.host.steps import channel, copies
from rota.host.steps.channel import BLOCK_BYTES, Channel
from rota.host.steps.ranks import Rank
from rota.host.steps.serving import Serving
from rota.host.steps.task_directory import TaskDirectory
from rota.model.jobs.dialects import RELAY_NAME
from rota.model.jobs.tasks import Stream
from rota.model.text import shown
from rota.wire import steps

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_AFTER_FAILURE_S = 5  # from SIGTERM to SIGKILL, for the others
_PR_SET_NAME = 15


class Failure(NamedTuple):
    rank: int
    status: int  # an exit code, or minus a signal

    @property
    def exit_code(self) -> int:
        return self.status if self.status > 0 else 128 - self.status


def become_relay() -> None:
    """The runner then signals the processes that this one has started, and leaves this one to pass their output on."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, RELAY_NAME.encode(), 0, 0, 0)


class Step:
    def __init__(
        self,
        directory: TaskDirectory | None,
        argv: list[str] | None,
        ranks: list[Rank],
        *,
        for_mpi: bool = False,
        guards_mpi: bool = True,
        stops_on_failure: bool = True,
    ) -> None:
        """Without a directory, all run on this node. Without `argv`, they run the task's own command."""
        self._directory = directory
        self._argv = argv
        self._ranks = ranks
        self._for_mpi = for_mpi
        self._guards_mpi = guards_mpi and len(ranks) > 1
        self._stops_on_failure = stops_on_failure
        self._failure: Failure | None = None
        self._uses_mpi = False
        self._channels: dict[int, Channel] = {}  # by node, while processes run there
        self._taken: dict[int, asyncio.Event] = {}  # by node that takes input
        self._kept: list[asyncio.Task[None]] = []

    def run(self, limit_s: float | None = None) -> Failure | None:
        become_relay()
        return asyncio.run(self._run(limit_s))

    async def _run(self, limit_s: float | None) -> Failure | None:
        nodes = sorted({rank.node for rank in self._ranks})
        _allow_descriptors(len(nodes) + 3 * sum(not rank.node for rank in self._ranks))
        tls = channel.context(self._directory, is_server=False) if self._directory and nodes != [0] else None
        copy = self._copy_for(nodes[-1])
        versions = copy.changes() if copy else None  # before any process has started
        started = await asyncio.gather(
            *(self._prepare(node, tls, versions if node else None) for node in nodes)
        )
        self._channels = dict(zip(nodes, started, strict=True))
        loop = asyncio.get_running_loop()
        for number in PASSED_ON:
            loop.add_signal_handler(number, self._kill, number)
        if limit_s:
            loop.call_later(limit_s, self._stop)
        self._taken = {rank.node: asyncio.Event() for rank in self._ranks if rank.reads_input}
        if self._taken:
            threading.Thread(target=self._read_input, args=[loop], daemon=True).start()
        await asyncio.gather(*map(self._follow, nodes))
        if self._uses_mpi:
            raise RefusedError(
                f"this is an MPI program, and each of its {len(self._ranks)} processes would run alone",
                "start it with plain mpirun, which finds the job's nodes and tasks by itself",
            )
        return self._failure

    async def _prepare(
        self, node: int, tls: ssl.SSLContext | None, versions: steps.Versions | None
    ) -> Channel:
        """The node has its orders and its files when this returns."""
        directory = self._directory
        if node and directory and tls:
            directory.reached_members.touch()
            host = directory.hosts[node]
            with self._reaching(node):
                near = await channel.connect(tls, host.address, host.port, node)
        else:
            near, far = await channel.pair()
            self._kept.append(asyncio.create_task(Serving(far, directory).run()))
        copy = self._copy_for(node)
        with self._reaching(node):
            await near.send(self._start(node, versions))
            if copy and versions is not None:
                wanted = await near.expect(steps.Wanted)
                await copy.send(near, {path: versions.get(path) for path in wanted.paths})
        return near

    def _start(self, node: int, versions: steps.Versions | None) -> steps.Start:
        directory = self._directory
        first_env = directory.first_env if directory else {}
        own = (rank for rank in self._ranks if rank.node == node)
        return steps.Start(
            argv=None if self._argv is None else list(map(os.fsencode, self._argv)),
            cwd=os.getcwdb(),
            changed={name: value for name, value in os.environb.items() if first_env.get(name) != value},
            removed=[name for name in first_env if name not in os.environb],
            roots=directory.launch.roots if directory else [],
            processes=[steps.Process(rank.env, rank.gpus, rank.reads_input, rank.input_file) for rank in own],
            versions=versions,
            address=directory.hosts[node].address if directory and len(directory.hosts) > 1 else "",
            for_mpi=self._for_mpi,
            guards_mpi=self._guards_mpi,
        )

    async def _follow(self, node: int) -> None:
        near = self._channels[node]
        numbers = [number for number, rank in enumerate(self._ranks) if rank.node == node]
        while not isinstance(message := await self._receive(node), steps.Done):
            match message:
                case steps.Output(process, stream, data):
                    self._ranks[numbers[process]].write(stream, data, by_lines=len(self._ranks) > 1)
                case steps.Exited():
                    self._exited(numbers[message.process], message)
                case steps.Taken():
                    self._taken[node].set()
                case steps.UsesMpi():
                    self._uses_mpi = True
                    self._kill(signal.SIGKILL)
        del self._channels[node]
        if node in self._taken:
            self._taken.pop(node).set()
        with contextlib.closing(near), self._reaching(node):
            await self._take_files(node, near, message)

    async def _receive(self, node: int) -> steps.Message:
        with self._reaching(node):
            return await self._channels[node].receive()

    async def _take_files(self, node: int, near: Channel, done: steps.Done) -> None:
        copy = self._copy_for(node)
        if not copy:
            await near.send(steps.Stored({}))
            return
        name = self._name_of(node)
        for path in map(os.fsdecode, await copies.take_changes(copy, near, done, name)):
            said = f"several nodes wrote {shown(path)} in their own copies, so that of {name} is {shown(path)}.{name}"
            print(f"rota: {said}", file=sys.stderr)

    def _exited(self, number: int, exited: steps.Exited) -> None:
        for stream in Stream:
            self._ranks[number].write(stream, b"", by_lines=True)
        if exited.status and not self._failure:
            self._failure = Failure(number, exited.status)
            if self._stops_on_failure and not exited.was_warned:
                self._stop()

    def _stop(self) -> None:
        self._kill(signal.SIGTERM)
        asyncio.get_running_loop().call_later(_AFTER_FAILURE_S, self._kill, signal.SIGKILL)

    def _kill(self, number: int) -> None:
        for near in self._channels.values():
            near.post(steps.Kill(number))

    def _read_input(self, loop: asyncio.AbstractEventLoop) -> None:
        """On a thread, since it may be a file or a terminal, and is not this process's to make non-blocking."""
        signal.pthread_sigmask(
            signal.SIG_BLOCK, [signal.SIGTTIN]
        )  # in the background, reading then just fails
        data = b"-"
        with contextlib.suppress(BaseException):  # the loop has ended
            while data:
                try:
                    data = os.read(0, BLOCK_BYTES)
                except OSError:
                    data = b""
                asyncio.run_coroutine_threadsafe(self._pass_input_on(data), loop).result()

    async def _pass_input_on(self, data: bytes) -> None:
        taken = list(self._taken.items())
        for node, event in taken:
            event.clear()
            self._channels[node].post(steps.Input(data))
        for _, event in taken:
            await event.wait()

    def _copy_for(self, node: int) -> copies.Copy | None:
        directory = self._directory
        return copies.Copy(directory) if node and directory and directory.launch.is_copy else None

    def _name_of(self, node: int) -> str:
        return self._directory.hosts[node].node if self._directory else "this node"

    @contextlib.contextmanager
    def _reaching(self, node: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = error.strerror or str(error) or "it does not answer"
            raise UnreachableError(f"the step has failed on {self._name_of(node)}: {why}") from None


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count + 100 > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count + 100, hard), hard))

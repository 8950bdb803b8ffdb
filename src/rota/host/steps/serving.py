"""Running one node's processes of a step, for whoever holds the other end of a channel. They end with that."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Any

import psutil

from rota.host.steps import mpi_guard
from rota.host.steps.channel import BLOCK_BYTES, Channel
from rota.host.steps.copies import MemberCopy
from rota.host.steps.task_directory import TaskDirectory
from rota.model.cluster import gpu_variables
from rota.model.jobs.tasks import Stream
from rota.wire import steps

_NOT_FOUND, _CANNOT_RUN = 127, 126  # as in a shell


class Serving:
    def __init__(
        self, channel: Channel, directory: TaskDirectory | None, copy: MemberCopy | None = None
    ) -> None:
        self._channel = channel
        self._directory = directory
        self._copy = copy
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._inputs: list[IO[bytes]] = []

    async def run(self) -> None:
        """A broken channel is no error here. Its other end has gone, or will say so."""
        with contextlib.closing(self._channel), contextlib.suppress(ConnectionError):
            try:
                await self._serve(await self._channel.expect(steps.Start))
            finally:
                self._kill(signal.SIGKILL)

    async def _serve(self, start: steps.Start) -> None:
        channel = self._channel
        if self._copy and start.versions is not None:
            async with self._copy.alone():
                await self._copy.follow(channel, start.versions)
        async with mpi_guard.watching(lambda: channel.post(steps.UsesMpi())) as for_mpi:
            with contextlib.ExitStack() as stack:
                threads = ThreadPoolExecutor(len(start.processes))
                stack.callback(threads.shutdown, wait=False)
                processes = range(len(start.processes))
                work = asyncio.gather(*(self._run_one(start, index, for_mpi, threads) for index in processes))
                work.add_done_callback(_ignore_cancelling)
                orders = asyncio.create_task(self._obey())
                stack.callback(orders.cancel)
                stack.callback(work.cancel)
                either: list[asyncio.Future[Any]] = [work, orders]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                (orders if orders.done() else work).result()
                await self._finish(orders)

    async def _finish(self, orders: asyncio.Task[steps.Stored]) -> None:
        if self._copy:
            own = await self._copy.send_changes(self._channel)
            self._copy.note_exchanged((await orders).versions, own)
        else:
            await self._channel.send(steps.Done())
            await orders

    async def _obey(self) -> steps.Stored:
        feeding = None
        while not isinstance(message := await self._channel.receive(), steps.Stored):
            if isinstance(message, steps.Kill):
                self._kill(message.signal)
            elif isinstance(
                message, steps.Input
            ):  # apart, so that a process which reads nothing can be killed
                feeding = asyncio.create_task(self._feed(message.data))
        if feeding:
            feeding.cancel()
        return message

    async def _feed(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        for pipe in self._inputs:
            rest = memoryview(data)
            with contextlib.suppress(BrokenPipeError):
                while rest:
                    await _until(pipe, loop.add_writer, loop.remove_writer)
                    rest = rest[os.write(pipe.fileno(), rest) :]
            if not data:
                pipe.close()
        self._channel.post(steps.Taken())

    def _kill(self, number: int) -> None:
        for process in self._running.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    async def _run_one(
        self, start: steps.Start, index: int, for_mpi: dict[str, str], threads: ThreadPoolExecutor
    ) -> None:
        try:
            process = self._running[index] = self._spawn(start, start.processes[index], for_mpi)
        except OSError as error:
            said = f"{os.fsdecode(error.filename or '')}: {error.strerror}\n"
            await self._channel.send(steps.Output(index, Stream.STDERR, os.fsencode(said)))
            status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        else:
            exited = asyncio.get_running_loop().run_in_executor(threads, _outlast, process)
            assert process.stdout and process.stderr
            pipes = {Stream.STDOUT: process.stdout, Stream.STDERR: process.stderr}
            await asyncio.gather(
                *(self._pass_on(index, stream, pipe, exited) for stream, pipe in pipes.items())
            )
            status = await exited
            del self._running[index]
        was_warned = self._directory is not None and self._directory.warned.exists()
        await self._channel.send(steps.Exited(index, status, was_warned))

    async def _pass_on(
        self, index: int, stream: Stream, pipe: IO[bytes], exited: asyncio.Future[int]
    ) -> None:
        """Until the process has exited and the pipe is empty, since a daemon may hold that open for ever."""
        loop = asyncio.get_running_loop()
        os.set_blocking(pipe.fileno(), False)
        with pipe:
            while True:
                await _until(pipe, loop.add_reader, loop.remove_reader, exited)
                try:
                    data = os.read(pipe.fileno(), BLOCK_BYTES)
                except BlockingIOError:
                    data = b""
                if not data:
                    return
                await self._channel.send(steps.Output(index, stream, data))

    def _spawn(
        self, start: steps.Start, process: steps.Process, for_mpi: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        directory = self._directory
        moved = _mover(start.roots, directory.launch.roots if directory else [])
        if start.for_mpi and directory and directory.launch.is_copy:
            _stand_in_for(start.roots[-1], directory)
        first_env = directory.first_env if directory else {}
        env = {name: value for name, value in first_env.items() if name not in start.removed}
        env |= {name: moved(value) for name, value in start.changed.items()}
        own = process.env | (for_mpi if start.guards_mpi else {}) | self._of_node(env, start.address, process)
        env |= {os.fsencode(name): moved(os.fsencode(value)) for name, value in own.items()}
        own_argv = map(os.fsencode, directory.launch.argv if directory else ())
        argv = list(map(moved, start.argv) if start.argv else own_argv)
        cwd = moved(start.cwd)
        with contextlib.ExitStack() as files:
            stdin: int | IO[bytes] = PIPE if process.reads_input else DEVNULL
            if process.input_file:
                stdin = files.enter_context(
                    open(os.path.join(cwd, moved(os.fsencode(process.input_file))), "rb")
                )
            started = subprocess.Popen(
                argv, stdin=stdin, stdout=PIPE, stderr=PIPE, cwd=cwd, env=env, start_new_session=True
            )
        if started.stdin:
            os.set_blocking(started.stdin.fileno(), False)
            self._inputs.append(started.stdin)
        return started

    def _of_node(self, env: dict[bytes, bytes], address: str, process: steps.Process) -> dict[str, str]:
        own: dict[str, str] = {}
        if process.gpus is not None:
            first_env = self._directory.first_env if self._directory else env
            of_task = {os.fsdecode(name): os.fsdecode(value) for name, value in first_env.items()}
            own |= gpu_variables.for_step(of_task, process.gpus)
        # Gloo would go by the host's name, which on Debian leads to a loopback address.
        if b"GLOO_SOCKET_IFNAME" not in env and address:
            for interface, entries in psutil.net_if_addrs().items():
                if any(entry.address == address for entry in entries):
                    own["GLOO_SOCKET_IFNAME"] = interface
        return own


def _ignore_cancelling(work: asyncio.Future[Any]) -> None:
    """A gathering that is cancelled keeps that as an exception, which asyncio would print if nobody took it."""
    if not work.cancelled():
        work.exception()


def _outlast(process: subprocess.Popen[bytes]) -> int:
    """What it leaves in its process group goes with it. It is reaped only then, so its id is still its own."""
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


async def _until(
    pipe: IO[bytes],
    watch: Callable[..., None],
    unwatch: Callable[[int], object],
    *others: asyncio.Future[int],
) -> None:
    """Until the pipe is ready, or any of the others is done."""
    is_ready = asyncio.get_running_loop().create_future()
    watch(pipe.fileno(), is_ready.cancel)  # which makes it done, and may be repeated
    try:
        await asyncio.wait([is_ready, *others], return_when=asyncio.FIRST_COMPLETED)
    finally:
        unwatch(pipe.fileno())


def _mover(theirs: list[str], ours: list[str]) -> Callable[[bytes], bytes]:
    """What turns the leader's paths, wherever they stand in a word, into this node's."""
    pairs = {os.fsencode(old): os.fsencode(new) for old, new in zip(theirs, ours, strict=False) if old != new}
    if not pairs:
        return lambda word: word
    pattern = re.compile(b"|".join(map(re.escape, sorted(pairs, key=len, reverse=True))))
    return lambda word: pattern.sub(lambda match: pairs[match[0]], word)


def _stand_in_for(leaders_scratch: str, directory: TaskDirectory) -> None:
    """`mpirun` names its working directory by itself, and Open MPI starts at home where a node lacks that."""
    link = Path(leaders_scratch)
    if not os.path.lexists(link):
        directory.leaders_scratch.symlink_to(link)
        link.symlink_to(directory.launch.roots[-1])
    elif link.lstat().st_uid != os.getuid():
        raise PermissionError(0, "it belongs to another account", leaders_scratch)

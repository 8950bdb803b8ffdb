"""The agent's end of a fork server (`runner/fork_server.py`), which starts its runners and says how they ended.

Nothing here waits for that process, which may still be importing. Its runners need nothing more of it, so it can
be replaced at any time, at the price of not hearing their exit statuses.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec

from rota.host.launch import bare_environment, installed_at, python_command
from rota.host.restrictions import USUAL_DESCRIPTORS
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.task_spec import Command
from rota.runner.slot_directory import NAME_BYTES
from rota.wire.runner_forks import MAX_MESSAGE_BYTES, Notice, Request
from rota.wire.slots import Open

_NO_SLOT = bytes(NAME_BYTES).hex()  # each runner writes its own name over it


@dataclass
class Fork:
    """A runner's process. Both events are also set once nothing more will be heard of it."""

    started: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    status: int | None = None  # its exit code, or minus its signal
    fault: str | None = None  # why the node could not start it
    complaint: str | None = None  # the last words of a fork server that died before it started

    def finish(self) -> None:
        self.started.set()
        self.ended.set()


class _Unsent(NamedTuple):
    request: Request
    descriptors: list[int]


class ForkServer:
    # What a runner must not inherit from this process.
    descriptors: ClassVar[int] = USUAL_DESCRIPTORS  # the soft limit from before the agent raised its own
    cgroup: ClassVar[Path | None] = None

    def __init__(self, runners: Path, *, for_users: bool) -> None:
        """One that is `for_users` gets none of the agent's environment, and its runners get supervisors."""
        self.for_users = for_users
        self._loop = asyncio.get_running_loop()
        self._installed_at = installed_at()
        self._forks: dict[str, Fork] = {}
        self._unsent = deque[_Unsent]()
        self._is_closing = False
        self._gone = asyncio.Event()
        self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        arguments = [str(far_end.fileno()), str(runners), str(self.descriptors)]
        if for_users:
            arguments.append("--for-users")
        with far_end, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._socket)
            self._process = subprocess.Popen(
                python_command("rota.runner.fork_server", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env={**(bare_environment() if for_users else os.environ), SLOT_MARKER: _NO_SLOT},
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
            on_failure.pop_all()
        if self.cgroup:
            with contextlib.suppress(OSError):  # it has died already, which its socket will show
                (self.cgroup / "cgroup.procs").write_text(str(self._process.pid))
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear)

    @property
    def is_usable(self) -> bool:
        """The runners of one from before an upgrade would import the rest of their modules from the new release."""
        is_alive = not self._gone.is_set() and self._process.poll() is None
        return is_alive and self._installed_at == installed_at()

    def fork(self, name: str, opened: Open, descriptors: list[int]) -> Fork:
        """It takes the descriptors over."""
        fork = self._forks[name] = Fork()
        self._unsent.append(_Unsent(Request(name, _features(opened)), descriptors))
        self._process.send_signal(signal.SIGCONT)  # a task of the agent's own account can stop it
        self._send()
        return fork

    async def close(self) -> None:
        """It first starts the runners that have been asked for."""
        self._is_closing = True
        if not self._gone.is_set():
            self._process.send_signal(signal.SIGCONT)
            self._send()
        await self._gone.wait()
        await asyncio.to_thread(self._process.wait)

    def _send(self) -> None:
        while self._unsent:
            request, descriptors = self._unsent[0]
            try:
                socket.send_fds(self._socket, [msgspec.json.encode(request)], descriptors)
            except BlockingIOError:
                self._loop.add_writer(self._socket, self._send)
                return
            except ConnectionError:
                break  # `_hear` deals with the rest
            except OSError as error:
                self._note(Notice(request.name, errno=error.errno))
            self._drop_request()
        self._loop.remove_writer(self._socket)
        if self._is_closing:
            self._socket.shutdown(socket.SHUT_WR)

    def _drop_request(self) -> None:
        for descriptor in self._unsent.popleft().descriptors:
            os.close(descriptor)

    def _hear(self) -> None:
        try:
            while message := self._socket.recv(MAX_MESSAGE_BYTES):
                self._note(msgspec.json.decode(message, type=Notice))
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        while self._unsent:
            self._drop_request()
        complaint = self._last_words()
        for fork in self._forks.values():
            if not fork.started.is_set():
                fork.complaint = complaint
            fork.finish()
        self._gone.set()

    def _note(self, notice: Notice) -> None:
        if notice.status is None and notice.errno is None:
            self._forks[notice.name].started.set()
            return
        fork = self._forks.pop(notice.name)
        fork.status = notice.status
        if notice.errno:
            fork.fault = f"it cannot set a slot up: {os.strerror(notice.errno)}"
        fork.finish()

    def _last_words(self) -> str | None:
        assert self._process.stderr
        with self._process.stderr as stderr:
            os.set_blocking(stderr.fileno(), False)
            lines = (stderr.read() or b"").decode(errors="replace").splitlines()
        return lines[-1] if lines else None


def _features(opened: Open) -> list[str]:
    program = opened.spec.program
    features = ["snapshot"] if opened.spec.snapshot else []
    if not isinstance(program, Command):
        features.append("calls")
    elif program.script:
        features.append("script")
    return features

"""The process that runners are forked from, so that a new job need not wait for Python to start.

It has done a runner's imports and nothing else. It never sees an order, so no job leaves anything in it for the
next. What only some jobs need is imported when the first of them comes.

It ends when its agent hangs up. The runners go on.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from rota.host import restrictions
from rota.model.jobs.environment import SLOT_MARKER
from rota.runner import main as runner
from rota.runner.slot_directory import Directory
from rota.wire.runner_forks import MAX_MESSAGE_BYTES, Notice, Request

_MODULES = {
    "script": ("rota.runner.task_setup.script_file",),
    "calls": ("rota.runner.calls",),
    "snapshot": (
        "rota.inside.paths",
        "rota.runner.files.command_files",
        "rota.runner.files.directory_sync",
        "rota.runner.files.python_site",
    ),
}


class _Fork(NamedTuple):
    name: str
    log: int
    listener: int
    lock: int | None = None


def main() -> None:
    """The arguments are the socket to the agent, the runners' parent directory, and their limit on descriptors."""
    agent = socket.socket(fileno=int(sys.argv[1]))
    parent = Path(sys.argv[2])
    restrictions.limit_descriptors(int(sys.argv[3]))
    if "--for-users" in sys.argv[4:]:
        from rota.runner import supervisor

        supervisor.preload()
    runner.reset_signals()
    marker_address = _marker_address()
    fork = _serve(agent)

    os.setsid()
    os.dup2(fork.log, sys.stderr.fileno())
    os.close(fork.log)
    os.set_inheritable(fork.listener, False)
    # In place, because that is where /proc reads it. Every name is as long as the one that this started with.
    ctypes.memmove(marker_address, fork.name.encode(), len(os.environ[SLOT_MARKER]))
    os.environ[SLOT_MARKER] = fork.name
    if fork.lock is not None:
        os.write(fork.lock, b"%d" % os.getpid())
    with agent:
        _tell(agent, Notice(fork.name))
    runner.run(Directory(parent / fork.name), socket.socket(fileno=fork.listener), fork.lock)


def _serve(agent: socket.socket) -> _Fork:
    """Returns only in a new runner."""
    names: dict[int, str] = {}  # by pid
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    poll = select.poll()  # a busy agent's number is too high for select
    poll.register(agent, select.POLLIN)
    poll.register(wakeup, select.POLLIN)
    while True:
        if wakeup in dict(poll.poll()):
            os.read(wakeup, 4096)
            _report_endings(agent, names)
            continue
        request, descriptors = _receive(agent)
        name = request.name
        _import_for(request)
        try:
            pid = os.fork()
        except OSError as error:
            _tell(agent, Notice(name, errno=error.errno))
        else:
            if not pid:
                break
            names[pid] = name
        for descriptor in descriptors:
            os.close(descriptor)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.close(wakeup)
    os.close(wakeup_writer)
    return _Fork(name, *descriptors)


def _receive(agent: socket.socket) -> tuple[Request, list[int]]:
    with contextlib.suppress(ConnectionError):
        message, descriptors, _, _ = socket.recv_fds(agent, MAX_MESSAGE_BYTES, 3)
        if message:
            return msgspec.json.decode(message, type=Request), descriptors
    os._exit(0)


def _import_for(request: Request) -> None:
    for feature in request.features:
        for module in _MODULES.get(feature, ()):
            importlib.import_module(module)
    gc.freeze()  # a collection in a runner would copy every page that they share


def _report_endings(agent: socket.socket, names: dict[int, str]) -> None:
    while names:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if name := names.pop(pid, None):
            _tell(agent, Notice(name, status=os.waitstatus_to_exitcode(status)))


def _tell(agent: socket.socket, notice: Notice) -> None:
    with contextlib.suppress(ConnectionError):
        agent.send(msgspec.json.encode(notice))


def _marker_address() -> int:
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    return int(getenv(SLOT_MARKER.encode()))

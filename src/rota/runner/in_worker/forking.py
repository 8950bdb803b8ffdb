"""Forking a job's workers from its setup process. It runs beside `worker.py`; `runner/setup_role` is the other side.

A slot's runner connects to the setup process and passes its descriptors. That forks a keeper, which enters the slot's
cgroups and forks the worker, which forks each call. The keeper is a child subreaper, so it stands in for the runner
above those processes: it says its pid and then how the worker ended, leaves when none is left, and kills them all
if the runner goes first.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

NUMBER = struct.Struct("i")
SOCKET = "anchor.sock"
MOST_DESCRIPTORS = 16
_PR_SET_CHILD_SUBREAPER = 36


def address(directory: int) -> str:
    """Through a descriptor, since a scratch directory's path may be too long for a socket."""
    return f"/proc/self/fd/{directory}/{SOCKET}"


def listen(scratch: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    directory = os.open(scratch, os.O_RDONLY)
    listener.bind(address(directory))
    os.close(directory)
    listener.listen(1_024)
    return listener


def serve_forks(
    listener: socket.socket, control: int, env: dict[str, str], work: Callable[[Any], None]
) -> None:
    """Returns when its runner lets go. `env` is the environment from before the setup."""
    gc.freeze()  # a collection would copy every page
    while control not in select.select([listener.fileno(), control], [], [])[0]:
        with listener.accept()[0] as connection:
            sys.stdout.flush()
            sys.stderr.flush()
            between = os.fork()
            if between:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(between, 0)
            elif os.fork():  # so that the setup's own waits never meet a keeper
                os._exit(0)
            else:
                listener.close()
                _exit_after(lambda: _keep(connection, env, work))


def each_in_a_fork(attempt: Callable[..., None], enter: Callable[[], None]) -> Callable[..., None]:
    """If the fork dies before it has written its outcome, the worker dies in the same way, for the runner to see."""
    written = mmap.mmap(-1, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def in_fork(*arguments: Any) -> None:
        enter()
        attempt(*arguments)
        written[0] = 1

    def forking(*arguments: Any) -> None:
        written[0] = 0
        child = os.fork()
        if not child:
            _exit_after(lambda: in_fork(*arguments))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not written[0]:
            if code < 0:
                with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                    signal.signal(-code, signal.SIG_DFL)
                os.kill(os.getpid(), -code)
            os._exit(code)

    return forking


def _exit_after(action: Callable[[], None]) -> NoReturn:
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _keep(connection: socket.socket, env: dict[str, str], work: Callable[[Any], None]) -> None:
    path, descriptors, _, _ = socket.recv_fds(connection, 4_096, MOST_DESCRIPTORS)
    with open(path, "rb") as file:
        setup = pickle.load(file)
    own_count = len(setup["descriptors"])
    own = descriptors[:own_count]
    stdout, stderr, *cgroup_files = descriptors[own_count:]
    os.setsid()
    for cgroup_file in cgroup_files:
        os.write(cgroup_file, b"0")
        os.close(cgroup_file)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    connection.sendall(NUMBER.pack(os.getpid()))
    worker = os.fork()
    if not worker:
        connection.close()
        os.setsid()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.environ.update({name: value for name, value in setup["env"].items() if env.get(name) != value})
        _exit_after(lambda: work(setup | {"descriptors": own}))
    for descriptor in (*own, stdout, stderr):
        os.close(descriptor)
    _outlive(connection, worker)


def _outlive(connection: socket.socket, worker: int) -> None:
    wakeup, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    with contextlib.suppress(ChildProcessError):
        while True:
            _reap(connection, worker)
            has_runner_gone = connection.fileno() in select.select([connection.fileno(), wakeup], [], [])[0]
            if has_runner_gone:
                _kill_children()
                select.select([wakeup], [], [], 0.05)
            with contextlib.suppress(BlockingIOError):
                os.read(wakeup, 4_096)


def _reap(connection: socket.socket, worker: int) -> None:
    """Raises ChildProcessError once there is no child."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if pid == worker:
            with contextlib.suppress(OSError):
                connection.sendall(NUMBER.pack(os.waitstatus_to_exitcode(status)))


def _kill_children() -> None:
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        for child in children.read().split():
            with contextlib.suppress(OSError):
                os.kill(int(child), signal.SIGKILL)

"""Every process that descends from this runner.

The runner is a child subreaper, so a process that forks twice or calls setsid still ends up its child.
Having no child left therefore means that nothing of the task is left.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from rota.model.jobs.dialects import STEP_MARKER, Reach
from rota.runner.in_worker import forking
from rota.runner.limits import rlimits

_PR_SET_CHILD_SUBREAPER = 36
_SETUP_SLOT_S = 60


class ProcessTree:
    def __init__(
        self,
        cgroup_files: list[int],
        soft_limits: dict[str, int | None],
        before_spawn: Callable[[], None] | None,
        *,
        stays_outside: bool,
    ) -> None:
        """`entrances` lead into the slot's cgroups."""
        become_subreaper()
        self.wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        self.alive = False
        self.cpu_s = 0.0  # of those reaped since the last spawn
        self.peak_bytes = 0
        self._main: subprocess.Popen[bytes] | None = None
        self._before_spawn = before_spawn
        self._cgroup_files, self._rlimits = cgroup_files, rlimits.take_on(soft_limits)
        # It stands in for this runner, above a forked worker.
        self._keeper: tuple[socket.socket, int] | None = None
        self._forked_status: int | None = None
        if not stays_outside:
            # Tasks then inherit the cgroups and start by vfork, in half the time. Under a memory limit
            # the runner stays outside, where the kernel cannot choose it as the process to kill.
            self._enter_cgroups()
            while self._cgroup_files:
                os.close(self._cgroup_files.pop())

    @property
    def status(self) -> int | None:
        """How the spawned process ended: its exit code, or minus its signal."""
        return self._main.returncode if self._main else self._forked_status

    @property
    def descriptors(self) -> list[int]:
        """Those that `reap` should be called for."""
        return [self.wakeup, self._keeper[0].fileno()] if self._keeper else [self.wakeup]

    @property
    def confine(self) -> Callable[[], None] | None:
        """The `preexec_fn` for any program that the user chose."""
        return self._confine if self._cgroup_files or self._rlimits else None

    def spawn(self, argv: list[str], prepare: Callable[[], None] | None = None, **options: Any) -> None:
        """`prepare` runs in the new process."""

        def both() -> None:
            assert prepare
            prepare()
            self._confine()

        self._main, self.cpu_s, self.peak_bytes = None, 0.0, 0
        # In its own session, so that a `kill 0` in a script does not reach the runner.
        if self._before_spawn:
            self._before_spawn()
        self._main = subprocess.Popen(
            argv, start_new_session=True, preexec_fn=both if prepare else self.confine, **options
        )
        self.alive = True

    def fork_from(self, scratch: str, setup_file: str, descriptors: list[int]) -> None:
        """Have the anchor in that directory start a worker. `forking.py` describes how."""
        connection, directory = socket.socket(socket.AF_UNIX), os.open(scratch, os.O_RDONLY)
        try:
            connection.settimeout(_SETUP_SLOT_S)
            connection.connect(forking.address(directory))
            socket.send_fds(connection, [os.fsencode(setup_file)], [*descriptors, *self._cgroup_files])
            if not (said := connection.recv(forking.NUMBER.size)):
                raise ConnectionError("it hung up")
        except OSError:
            connection.close()
            raise
        finally:
            os.close(directory)
        connection.setblocking(False)
        self._keeper, self._forked_status = (connection, forking.NUMBER.unpack(said)[0]), None
        self.alive, self.cpu_s, self.peak_bytes = True, 0.0, 0

    def reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 4096)
        if self._keeper:
            self._hear(self._keeper[0])
            return
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.cpu_s += usage.ru_utime + usage.ru_stime
                # A child starts with the runner's own peak, so only a higher figure is really its own.
                if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
                    self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss << 10)
                if self._main and pid == self._main.pid and self._main.returncode is None:
                    self._main.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            self.alive = False

    def members(self) -> list[int]:
        return _family(self._keeper[1] if self._keeper else os.getpid())[1:]

    def spawned(self) -> list[int]:
        """The spawned process and those below it. Of an anchor's members, the rest are other slots' forks."""
        return _family(self._main.pid) if self._main and self.status is None else []

    def signal(self, *numbers: int, reach: Reach = Reach.ALL) -> None:
        members = self.members()
        if reach is Reach.SHELL:
            members = [self._main.pid] if self._main and self.status is None else []
        for pid in filter(_is_in_step, members) if reach is Reach.STEPS else members:
            for number in numbers:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)

    def _hear(self, keeper: socket.socket) -> None:
        try:
            while said := keeper.recv(forking.NUMBER.size):
                [self._forked_status] = forking.NUMBER.unpack(said)
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        keeper.close()
        self._keeper, self.alive = None, False
        if self._forked_status is None:
            self._forked_status = -signal.SIGKILL

    def _confine(self) -> None:
        self._enter_cgroups()
        rlimits.impose(self._rlimits)

    def _enter_cgroups(self) -> None:
        for cgroup_file in self._cgroup_files:
            os.write(cgroup_file, b"0")


def _family(top: int) -> list[int]:
    found = [top]
    for pid in found:
        found += children(pid)
    return found


def _is_in_step(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return f"\0{STEP_MARKER}=".encode() in b"\0" + file.read()
    except OSError:
        return False


def become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def children(pid: int) -> list[int]:
    found: list[int] = []
    for thread in threads(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as listing:
            found += map(int, listing.read().split())
    return found


def threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []

"""A slot whose worker is a fork of the setup process, and so no descendant of its own runner.

Above the worker stands a keeper, which is a subreaper in the runner's stead. It tells the runner its own pid, and
later how the worker has ended. It hangs up when no process is left.
"""

import contextlib
import os
import signal
import socket
from typing import NamedTuple

from rota.model.jobs.task_spec import Python
from rota.model.jobs.tasks import Stream
from rota.runner import worker
from rota.runner.calls import Calls
from rota.runner.in_worker import forking
from rota.runner.limits import memory
from rota.runner.limits.enforcement import Limits
from rota.runner.limits.process_tree import ProcessTree, family
from rota.runner.program import NotSetUpError
from rota.runner.setup_role.setup_slot import SharedCalls
from rota.runner.setup_role.state import ForkedState
from rota.runner.slot.loop import Slot
from rota.wire import slots

_FORK_TIMEOUT_S = 60


class _Keeper(NamedTuple):
    connection: socket.socket
    pid: int


class _ForkedTree(ProcessTree):
    _keeper: _Keeper | None = None
    _status: int | None = None

    @property
    def status(self) -> int | None:
        return self._status

    @property
    def descriptors(self) -> list[int]:
        own = super().descriptors
        return [*own, self._keeper.connection.fileno()] if self._keeper else own

    def fork_from(self, scratch: str, setup_file: str, descriptors: list[int]) -> None:
        """Have the setup process that listens in `scratch` start a worker."""
        connection = socket.socket(socket.AF_UNIX)
        directory = os.open(scratch, os.O_RDONLY)
        try:
            connection.settimeout(_FORK_TIMEOUT_S)
            connection.connect(forking.address(directory))
            socket.send_fds(connection, [os.fsencode(setup_file)], [*descriptors, *self._cgroup_files])
            said = connection.recv(forking.NUMBER.size)
            if not said:
                raise ConnectionError("it hung up")
        except OSError:
            connection.close()
            raise
        finally:
            os.close(directory)
        connection.setblocking(False)
        [pid] = forking.NUMBER.unpack(said)
        self._keeper = _Keeper(connection, pid)
        self._status = None
        self._clear_usage()
        self.alive = True

    def members(self) -> list[int]:
        return family(self._keeper.pid)[1:] if self._keeper else super().members()

    def _stays_outside_cgroups(self, opened: slots.Open) -> bool:
        return True  # it keeps their files open, to pass them to each keeper

    def _reap(self) -> None:
        if not self._keeper:
            super()._reap()
            return
        try:
            with contextlib.suppress(ConnectionError):
                while said := self._keeper.connection.recv(forking.NUMBER.size):
                    [self._status] = forking.NUMBER.unpack(said)
        except BlockingIOError:
            return
        self._keeper.connection.close()
        self._keeper = None
        self.alive = False
        if self._status is None:
            self._status = -signal.SIGKILL


class _ForkedCalls(SharedCalls):
    _tree: _ForkedTree

    def _find_python(self) -> str:
        return self._python.executable  # it starts none

    def _launch(self, executable: str, env: dict[str, str], setup: worker.Setup) -> None:
        setup["env"] = env
        setup_file = self._write_setup(setup)
        writers = map(self._capture.writer, (Stream.STDOUT, Stream.STDERR))
        scratch = self._task_env.config.setup_scratch or ""
        self._tree.fork_from(scratch, setup_file, [*setup["descriptors"], *writers])

    def _launch_error(self, error: OSError, executable: str) -> Exception:
        return NotSetUpError(f"its setup process cannot be reached: {error}")


class _ForkedLimits(Limits):
    def _memory_of(self, pids: list[int]) -> int:
        """What the worker, which is first, and its call have added to the memory that the setup slot counts."""
        each = list(map(memory.whole_bytes, pids)) or [0]
        private_kib = sum(memory.numbers(f"/proc/{pid}/smaps_rollup").get("Private_Dirty", 0) for pid in pids)
        return max(private_kib << 10, max(each) - each[0])


class ForkedSlot(Slot):
    _state_type = ForkedState
    _tree_type = _ForkedTree
    _limits_type = _ForkedLimits

    def _new_calls(self, python: Python) -> Calls:
        calls = _ForkedCalls(self._task_env, python, self._tree, self._capture)
        calls.staged_files.is_due = False
        return calls

    def _stage_files(self, calls: Calls, order: slots.StageFiles) -> None:
        """Its calls use the files of the setup slot."""

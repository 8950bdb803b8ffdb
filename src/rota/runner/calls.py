"""The runner's side of a Python worker. `worker.py` describes what passes between them."""

import contextlib
import fcntl
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from functools import cached_property
from importlib.util import find_spec

from rota.model.jobs.node_setup import Note, Told
from rota.model.jobs.task_spec import Python
from rota.model.jobs.tasks import Blob, Cause, Ending, Stream, Usage, Value
from rota.runner import worker
from rota.runner.files.staged_files import StagedFiles
from rota.runner.limits.process_tree import ProcessTree
from rota.runner.program import CannotStartError, NotSetUpError, abnormal_ending
from rota.runner.reports.capture import Capture
from rota.runner.task_setup.task_environment import TaskEnvironment
from rota.wire.slots import Ended, Noted, Run

_SUCCESS = Ending(Cause.SUCCESS)
_REPORT_BYTES = 1 << 20


class Calls:
    def __init__(
        self, task_env: TaskEnvironment, python: Python, tree: ProcessTree, capture: Capture
    ) -> None:
        self.busy, self.since, self.reported_cpu_s = False, 0.0, 0.0
        self._task_env, self._python, self._prepared = task_env, python, False
        self._tree, self._capture = tree, capture
        self.staged_files = StagedFiles(task_env.opened, python, task_env.config)
        self.is_setting_up = self._owes_go = False
        self._is_setup_slot, self._is_forked = task_env.opened.is_setup_slot, task_env.opened.is_forked
        self._control: socket.socket | None = None
        self._tokens, self._token_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._inbox, self._outcomes = (
            _nameless_file(task_env.config.scratch),
            _nameless_file(task_env.config.scratch),
        )
        fcntl.fcntl(self._outcomes, fcntl.F_SETFL, os.O_APPEND)
        self._batch = self._next = self._last = self._offset = 0

    @property
    def descriptors(self) -> list[int]:
        return [self._control.fileno()] if self._control else []

    def begin(self, run: Run, first: int, stop: int) -> None:
        self._batch, self._next, self._last, self.since = run.batch, first, first, time.monotonic()
        # Emptied only now and then, since freeing and faulting in a page is a tenth of a round trip.
        if self._offset > _REPORT_BYTES or not self._tree.alive:
            self._offset = 0
            os.ftruncate(self._outcomes, 0)
        if self.staged_files.is_due:
            self.staged_files.provide()
        if not self._tree.alive:
            self.start_worker()
        pieces = [
            (
                piece.function.digest if isinstance(piece.function, Blob) else piece.function,
                piece.items[max(first - piece.first, 0) : stop - piece.first],
            )
            for piece in run.inputs
            if piece.stop > first and piece.first < stop
        ]
        batch = pickle.dumps((first + 1, run.attempt, pieces), 5)
        os.ftruncate(self._inbox, len(batch))
        os.pwrite(self._inbox, batch, 0)
        if stop - first > 1:
            self._last += os.write(self._token_writer, bytes(stop - first - 1))
        self.busy = True
        if not self.is_setting_up:  # or this would pass for the answer to a note
            self._say_go()

    def current(self) -> int:
        unclaimed = fcntl.ioctl(self._tokens, termios.FIONREAD, bytes(4))
        return self._last - int.from_bytes(unclaimed, sys.byteorder)

    def halt(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._last -= len(os.read(self._tokens, 1 << 16))

    def attend(self) -> bool:
        assert self._control
        try:
            said = self._control.recv(1)
        except ConnectionError:
            said = b""
        if said == worker.DONE:
            self.busy = False
        elif not said:  # it is exiting, which the tree will tell
            self._close_control()
        return said == worker.WAITING

    def resume(self) -> None:
        if self._offset > _REPORT_BYTES:  # all has been read, and a long call may note without end
            self._offset = 0
            os.ftruncate(self._outcomes, 0)
        self._say_go()
        if self._owes_go:
            self._owes_go = False
            self._say_go()

    def _say_go(self) -> None:
        if self._control:
            with contextlib.suppress(ConnectionError):
                self._control.send(worker.GO)
        else:  # a worker that closed its socket can be given nothing more
            self._tree.signal(signal.SIGKILL)

    def collect(self) -> list[Ended | Noted]:
        data = os.pread(self._outcomes, os.fstat(self._outcomes).st_size - self._offset, self._offset)
        to_wall_s = time.time() - time.monotonic()
        unpack, header_bytes = worker.OUTCOME.unpack_from, worker.OUTCOME.size
        reports: list[Ended | Noted] = []
        successes: Ended | None = None
        offset = report_offset = 0
        while offset + header_bytes <= len(data):
            flags, started, ended, cpu_s, peak_kib, label_bytes, value_bytes = unpack(data, offset)
            start = offset + header_bytes + label_bytes
            if start + value_bytes > len(data):
                break
            offset = start + value_bytes
            value = Blob(data[start:offset].decode()) if flags & worker.IN_FILE else data[start:offset]
            if flags & worker.NOTE:
                successes = None
                reports.append(self._noted(data[start - label_bytes : start].decode(), value))
                continue
            if flags & worker.FAILED:
                successes, ending = None, _failure(flags, data[start - label_bytes : start].decode())
                reports.append(report := Ended(self._batch, self._next, ending, [], []))
            elif successes is None or offset - report_offset > _REPORT_BYTES:
                successes, report_offset = Ended(self._batch, self._next, _SUCCESS, [], []), offset
                reports.append(report := successes)
            report.usage.append(Usage(started + to_wall_s, ended - started, cpu_s, peak_kib << 10))
            report.values.append(value)
            self._next += 1
            self.since = ended
            self.reported_cpu_s += cpu_s
        self._offset += offset
        return reports

    def retire(self) -> None:
        self.busy = False
        self.halt()
        self._close_control()

    def ending(self, status: int) -> Ending:
        return abnormal_ending(status, "the call ended its process")

    def ready(self) -> Noted:
        return Noted(
            0, Note(Told.READY, number=self.staged_files.use.version if self.staged_files.use else 0)
        )

    def _noted(self, label: str, value: Value) -> Noted:
        kind, number, text = label.split("\n", 2)
        if kind == Told.READY:  # the time of a call that waits starts only now
            self.is_setting_up, self._owes_go, self.since = False, self.busy, time.monotonic()
            return self.ready()
        task = self._next if self.busy and not self.is_setting_up else None
        return Noted(self._batch, Note(Told(kind), task, value or None, text, int(number)))

    def _close_control(self) -> None:
        if self._control:
            self._control.close()
            self._control = None

    def prepare(self) -> None:
        """Once, so that what earlier calls wrote survives a crash."""
        if not self._prepared:
            self._task_env.prepare("calls")
            self._prepared = True
            if self._task_env.opened.setup_slot is not None:
                self._task_env.cwd = str(self.staged_files.directory)

    def start_worker(self) -> None:
        task_env, python, capture = self._task_env, self._python, self._capture
        if not os.access(worker.__file__, os.R_OK):
            raise CannotStartError(
                f"calls need rota's own files, but {task_env.config.owner} cannot read {worker.__file__} on "
                f"{task_env.config.node}; install rota there where every account can read it"
            )
        self.prepare()
        executable, env, main_file = (
            python.executable if self._is_forked else self._executable,
            task_env.env(),
            python.main_file and task_env.moved(python.main_file),
        )
        # The submitter's packages go only with the submitter's interpreter.
        path = task_env.python_path(list(python.path if executable == python.executable else python.own_path))
        self._control, theirs = socket.socketpair()
        self.reported_cpu_s = 0.0
        descriptors = [theirs.fileno(), self._tokens, self._inbox, self._outcomes, *capture.readers]
        setup: worker.Setup = {
            "descriptors": descriptors,
            "version": python.version,
            "path": path,
            "main_file": main_file if main_file and os.path.isfile(main_file) else None,
            "blobs": task_env.config.blobs,
            "results": str(task_env.spool.results),
            "brought": {
                name: spec.origin for name in worker.BROUGHT if (spec := find_spec(name)) and spec.origin
            },
            "files": str(self.staged_files.directory),
            "prepare": (python.setup, self.staged_files.setup_args) if python.setup else None,
            "anchors": task_env.config.scratch if self._is_setup_slot else None,
            "env": env if self._is_forked else {},
            "settings": python.settings,
            "modules": python.modules,
            "retried": (python.retried_modules, python.retried_stop),
            "copy_of": task_env.opened.spec.cwd if task_env.snapshot else None,
            "is_away": not task_env.opened.shares_disk,
            "is_beside_server": task_env.is_beside_server,
            "opens": str(task_env.spool.opens) if task_env.snapshot else None,
        }
        setup_file = task_env.spool.path / "worker.pickle"
        try:
            setup_file.write_bytes(pickle.dumps(setup, 5))
            if self._is_forked:
                writers = map(capture.writer, (Stream.STDOUT, Stream.STDERR))
                self._tree.fork_from(
                    task_env.config.setup_scratch or "", str(setup_file), [*descriptors, *writers]
                )
                return
            self._tree.spawn(
                [executable, *python.flags, "-P", worker.__file__, str(setup_file)],
                cwd=task_env.cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=capture.writer(Stream.STDOUT),
                stderr=capture.writer(Stream.STDERR),
                pass_fds=descriptors,
            )
            self.is_setting_up, self.since = self._is_setup_slot or python.setup is not None, time.monotonic()
        except OSError as error:
            self._close_control()
            if self._is_forked:
                raise NotSetUpError(f"its setup process cannot be reached: {error}") from None
            raise CannotStartError.of(error, task_env.cwd, executable) from None
        finally:
            theirs.close()

    @cached_property
    def _executable(self) -> str:
        task_env, python = self._task_env, self._python
        if task_env.packages:
            return f"{task_env.packages}/bin/python"
        if (
            task_env.opened.shares_disk
            and task_env.opened.secret is None
            and os.access(python.executable, os.X_OK)
        ):
            return python.executable  # on the submitter's own machine; the worker checks the version itself
        named = shutil.which(f"python{python.version}")
        for executable in filter(None, (python.executable, sys.executable, named)):
            if self._version_of(executable) == python.version:
                return executable
        own = (
            f"is {worker.VERSION}"
            if self._version_of(sys.executable)
            else f"is closed to {task_env.config.owner}"
        )
        raise CannotStartError(
            f"the calls were made in Python {python.version}, but {task_env.config.node} "
            f"has no such {python.executable}, and its own Python {own}"
        )

    def _version_of(self, executable: str) -> str | None:
        if executable == sys.executable:
            return worker.VERSION if os.access(executable, os.X_OK) else None
        try:
            code = "import sys; print('%d.%d' % sys.version_info[:2])"
            return subprocess.run(
                [executable, "-I", "-S", "-c", code],
                capture_output=True,
                text=True,
                timeout=30,
                preexec_fn=self._tree.confine,
            ).stdout.strip()
        except (OSError, subprocess.TimeoutExpired):
            return None


def _nameless_file(directory: str) -> int:
    """In memory where possible: conda's Python is built without memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rota")
    descriptor = os.open(path := f"{directory}/exchange", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def _failure(flags: int, label: str) -> Ending:
    if flags & worker.UNSTORED:
        return Ending(Cause.NODE_LOST if flags & worker.REFUSED else Cause.FILES_LOST, detail=label)
    if flags & worker.REFUSED:
        return Ending(Cause.COULD_NOT_START, detail=label)
    error_type, _, detail = label.partition("\n")
    return Ending(Cause.EXCEPTION, error_type=error_type, detail=detail or None)

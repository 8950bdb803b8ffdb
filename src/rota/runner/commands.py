"""Starting one command of a job: its arguments, variables, input and output."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace

from rota.model.jobs import templates
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import Cause, Ending, Stream
from rota.runner.limits.process_tree import ProcessTree
from rota.runner.program import CannotStartError, abnormal_ending
from rota.runner.reports.capture import Capture
from rota.runner.task_setup.batch_start import BatchStart
from rota.runner.task_setup.task_environment import TaskEnvironment
from rota.wire.slots import Ended, Noted, Run

if TYPE_CHECKING:
    from rota.runner.console import Console
    from rota.runner.task_setup.script_file import ScriptFile

_OWN_STREAMS = {"/dev/stdout": Stream.STDOUT, "/dev/stderr": Stream.STDERR}  # or they would be the runner's


class Commands:
    def __init__(
        self,
        task_env: TaskEnvironment,
        command: Command,
        tree: ProcessTree,
        capture: Capture,
        console: "Console | None",
    ) -> None:
        self.busy = False
        self.is_setting_up = False
        self.since = 0.0
        self.reported_cpu_s = 0.0
        self.descriptors: list[int] = []
        if command.script and command.batch_compat:
            interpreter = command.batch_compat.interpreter(command.script.interpreter)
            command = replace(command, script=replace(command.script, interpreter=interpreter))
        self._task_env = task_env
        self._command = command
        self._tree = tree
        self._capture = capture
        self._console = console
        self._numbering = Numbering(command.array)
        self._env: tuple[str, dict[str, str]] | None = None  # with the directory that it was made for
        self._templated = list(templates.variable_templates(task_env.opened.spec))
        self._script_file: ScriptFile | None = None
        if command.script:
            from rota.runner.task_setup import script_file

            self._script_file = script_file.ScriptFile(
                task_env, command.script, is_batch_script=bool(command.batch_compat)
            )
        self._current = 0

    def begin(self, run: Run, first: int, stop: int) -> None:
        self._current = first
        self.since = time.monotonic()
        task_env = self._task_env
        command = self._command
        console = self._console
        row: list[str] = next(
            (msgpack.decode(p.items[first - p.first]) for p in run.inputs if first < p.stop), []
        )
        number = self._numbering.number(first)
        values = templates.task_values(command, number, row)
        own = {"ROTA_TASK": str(number), "ROTA_ATTEMPT": str(run.attempt)}
        task_env.prepare(f"{number}.{run.attempt}")
        task_env.values = values
        env = self._slot_env()
        filled = {name: templates.fill(env[name], values) for name in self._templated}
        env = env | filled | own | templates.task_variables(command, row)
        start = (
            BatchStart(command.batch_compat, task_env, number, run.attempt) if command.batch_compat else None
        )
        cwd = start.cwd if start else task_env.cwd
        with contextlib.ExitStack() as files:
            try:
                script = self._script()
                arguments = map(task_env.moved_argument, templates.arguments(command, values))
                argv = [*(start.launcher(script) if start else script), *arguments]
                if start:
                    env |= start.variables(script[-1] if script else None, env.get("PATH", os.defpath))
                if task_env.snapshot:
                    from rota.runner.files import python_site

                    env |= python_site.prepare(task_env.spool, argv, env.get("PYTHONPATH"))
                streams = console.open() if console else {"stdin": self._input(files, start)}
                if Stream.STDOUT not in streams:
                    streams |= self._outputs(files, values, number, run.attempt, start)
            except OSError as error:
                self.clear()
                raise CannotStartError(f"{error.filename}: {error.strerror}") from None
            self.since = time.monotonic()
            try:
                prepare = console.take_control if console and console.is_terminal else None
                self._tree.spawn(argv, prepare, cwd=cwd, env=env, **streams)
            except OSError as error:
                self.clear()
                raise CannotStartError.of(error, cwd, argv[0]) from None
        self.busy = True

    def current(self) -> int:
        return self._current

    def halt(self) -> None:
        """Only `begin` starts a command."""

    def attend(self) -> bool:
        return False

    def resume(self) -> None:
        """A command never waits for the runner."""

    def collect(self) -> list[Ended | Noted]:
        return []

    def retire(self) -> None:
        self.busy = False

    def ending(self, status: int) -> Ending:
        return abnormal_ending(status) if status else Ending(Cause.SUCCESS, exit_code=0)

    def clear(self) -> str | None:
        """Once a task's processes have gone. Says why some of its files are not where it meant, if so."""
        if not self._script_file:
            return None
        return self._script_file.clear(f"{self._task_env.opened.job}.{self._numbering.number(self._current)}")

    def _slot_env(self) -> dict[str, str]:
        task_env = self._task_env
        script = self._command.script
        if not self._env or self._env[0] != task_env.cwd:
            env = task_env.env()
            if script and script.path and script.is_python:
                # Python looks for modules beside the script, and the copy has none beside it.
                path = [*task_env.python_path([str(Path(script.path).parent)]), env.get("PYTHONPATH")]
                env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
            self._env = task_env.cwd, env
        return self._env[1]

    def _script(self) -> list[str]:
        """What goes before the arguments: the script's interpreter and its file."""
        task_env = self._task_env
        script = self._command.script
        if not script or not self._script_file:
            return []
        copy = self._script_file.provide()
        if script.is_python and task_env.packages:
            return [f"{task_env.packages}/bin/python", str(copy)]
        if (
            script.is_python
            and not task_env.opened.shares_disk
            and not os.access(script.interpreter[0], os.X_OK)
        ):
            return [sys.executable, *script.interpreter[1:], str(copy)]
        return [*script.interpreter, str(copy)]

    def _input(self, files: contextlib.ExitStack, start: BatchStart | None) -> int:
        blob = self._command.stdin_blob
        path = Path(self._task_env.config.blobs, blob) if blob else (start and start.stdin) or os.devnull
        return _open(files, path, os.O_RDONLY)

    def _outputs(
        self,
        files: contextlib.ExitStack,
        values: dict[str, str],
        number: int,
        attempt: int,
        start: BatchStart | None,
    ) -> dict[str, int]:
        task_env = self._task_env
        opened = self._task_env.opened
        command = self._command
        own = {"job": str(opened.job), "name": opened.name, "task": str(number), "attempt": str(attempt)}
        known = {"": str(number)} | own | values
        # Only a file that is surely this task's alone is emptied, and a retry adds to it.
        unique = {"task"} - values.keys()
        if command.array is not None or command.columns:
            unique.add("")
        outputs: dict[str, int] = {}
        for stream, pattern in zip(Stream, (command.stdout, command.stderr), strict=True):
            path = pattern
            empties = attempt == 1
            if pattern and pattern not in _OWN_STREAMS:
                path = task_env.moved(os.path.join(opened.spec.cwd, templates.fill(pattern, known)))
                empties &= not opened.many_tasks or bool(templates.words([pattern]) & unique)
            elif start and command.batch_compat and not pattern:
                if stream is Stream.STDERR and command.batch_compat.joined:
                    outputs[stream] = outputs[Stream.STDOUT]
                    continue
                path = start.stdout if stream is Stream.STDOUT else start.stderr
                empties &= not command.batch_compat.append and (not opened.many_tasks or start.is_own(stream))
            if path is None or path in _OWN_STREAMS:
                outputs[stream] = self._capture.writer(_OWN_STREAMS.get(path or "", stream))
                continue
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            task_env.outputs.add(Path(path))
            outputs[stream] = _open(files, path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            if empties and os.path.isfile(path):
                os.ftruncate(outputs[stream], 0)
            elif not empties:
                task_env.added_to.add(Path(path))
        return outputs


def _open(files: contextlib.ExitStack, path: str | Path, flags: int) -> int:
    """Without blocking, or a FIFO with nobody at its other end would stop the runner."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    files.callback(os.close, descriptor)
    os.set_blocking(descriptor, True)
    return descriptor

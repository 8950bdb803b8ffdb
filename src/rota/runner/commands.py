"""Starting one command of a job: its arguments, variables, input and output."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

from msgspec import msgpack

from rota.model import templates
from rota.model.arrays import Numbering
from rota.model.tasks import Cause, Ending, Stream
from rota.model.work import Command
from rota.runner.capture import Capture
from rota.runner.program import CannotStartError, abnormal_ending
from rota.runner.surroundings import Surroundings
from rota.runner.tree import Tree
from rota.wire.slots import Ended, Run

_OWN_STREAMS = {"/dev/stdout": Stream.STDOUT, "/dev/stderr": Stream.STDERR}  # or they would be the runner's


class Commands:
    def __init__(self, around: Surroundings, command: Command, tree: Tree, capture: Capture) -> None:
        self.busy, self.since, self.reported_cpu_s = False, 0.0, 0.0
        self.descriptors: list[int] = []
        self._around, self._command, self._tree, self._capture = around, command, tree, capture
        self._numbering = Numbering(command.array)
        self._env: tuple[str, dict[str, str]] | None = None  # with the directory that it was made for
        self._copied = False
        self._current = 0

    def begin(self, run: Run, first: int, stop: int) -> None:
        self._current, self.since = first, time.monotonic()
        around, command = self._around, self._command
        row: list[str] = next(
            (msgpack.decode(p.items[first - p.first]) for p in run.inputs if first < p.stop), []
        )
        number = self._numbering.number(first)
        values = templates.task_values(command, number, row)
        own = {"ROTA_TASK": str(number), "ROTA_ATTEMPT": str(run.attempt)}
        around.prepare(f"{number}.{run.attempt}")
        env = self._slot_env() | own | templates.task_variables(command, row)
        with contextlib.ExitStack() as files:
            try:
                argv = self._script() + [templates.fill(argument, values) for argument in command.argv]
                stdin = (
                    Path(around.place.blobs, command.stdin_blob) if command.stdin_blob else Path(os.devnull)
                )
                streams = {"stdin": files.enter_context(stdin.open("rb")).fileno()}
                streams |= self._outputs(files, values, number, run.attempt)
            except OSError as error:
                raise CannotStartError(f"{error.filename}: {error.strerror}") from None
            self.since = time.monotonic()
            try:
                self._tree.spawn(argv, cwd=around.cwd, env=env, **streams)
            except OSError as error:
                raise CannotStartError.of(error, around.cwd, argv[0]) from None
        self.busy = True

    def current(self) -> int:
        return self._current

    def halt(self) -> None:
        """Only `begin` starts a command."""

    def attend(self) -> bool:
        return False

    def resume(self) -> None:
        """A command never waits for the runner."""

    def collect(self) -> list[Ended]:
        return []

    def retire(self) -> None:
        self.busy = False

    def ending(self, status: int) -> Ending:
        return abnormal_ending(status) if status else Ending(Cause.SUCCESS, exit_code=0)

    def _slot_env(self) -> dict[str, str]:
        around, script = self._around, self._command.script
        if not self._env or self._env[0] != around.cwd:
            env = around.env()
            if script and script.path and script.is_python:
                # Python looks for modules beside the script, and the copy has none beside it.
                path = [*around.python_path([str(Path(script.path).parent)]), env.get("PYTHONPATH")]
                env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
            self._env = around.cwd, env
        return self._env[1]

    def _script(self) -> list[str]:
        """What goes before the arguments: the script's interpreter and its copy, under its own name."""
        around, script = self._around, self._command.script
        if not script:
            return []
        copy = around.desk.path / "script" / Path(script.path or "script").name
        if not self._copied:
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(around.place.blobs, script.blob), copy)
            copy.chmod(0o700)
            self._copied = True
        if script.is_python and around.packages:
            return [f"{around.packages}/bin/python", str(copy)]
        if (
            script.is_python
            and not around.opened.shares_disk
            and not os.access(script.interpreter[0], os.X_OK)
        ):
            return [sys.executable, *script.interpreter[1:], str(copy)]
        return [*script.interpreter, str(copy)]

    def _outputs(
        self, files: contextlib.ExitStack, values: dict[str, str], number: int, attempt: int
    ) -> dict[str, int]:
        around, opened = self._around, self._around.opened
        own = {"job": str(opened.job), "name": opened.name, "task": str(number), "attempt": str(attempt)}
        known = {"": str(number)} | own | values
        # Only a file that is surely this task's alone is emptied, and a retry adds to it.
        unique = {"task"} - values.keys()
        if self._command.array is not None or self._command.columns:
            unique.add("")
        outputs: dict[str, int] = {}
        for stream, pattern in zip(Stream, (self._command.stdout, self._command.stderr), strict=True):
            if pattern is None or pattern in _OWN_STREAMS:
                outputs[stream] = self._capture.writer(_OWN_STREAMS.get(pattern or "", stream))
                continue
            path = Path(around.moved(os.path.join(opened.work.cwd, templates.fill(pattern, known))))
            path.parent.mkdir(parents=True, exist_ok=True)
            around.outputs.add(path)
            # Without blocking, or a FIFO that nobody reads would stop the runner.
            outputs[stream] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
            files.callback(os.close, outputs[stream])
            os.set_blocking(outputs[stream], True)
            alone = not opened.many_tasks or templates.words([pattern]) & unique
            if alone and attempt == 1 and path.is_file():
                os.ftruncate(outputs[stream], 0)
        return outputs

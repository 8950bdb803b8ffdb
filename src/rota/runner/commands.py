"""Starting one command of a job: its arguments, variables, input and output."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from msgspec import msgpack

from rota.model import environment, templates
from rota.model.arrays import Numbering
from rota.model.tasks import Cause, Ending, Stream
from rota.model.work import Command
from rota.runner.capture import Capture
from rota.runner.directory import Directory, Place
from rota.runner.program import CannotStartError, abnormal_ending
from rota.runner.tree import Tree
from rota.wire.slots import Ended, Open, Run


class Commands:
    def __init__(
        self, opened: Open, command: Command, directory: Directory, place: Place, tree: Tree, capture: Capture
    ) -> None:
        self.busy, self.since, self.reported_cpu_s = False, 0.0, 0.0
        self.descriptors: list[int] = []
        self._opened, self._command, self._directory, self._place = opened, command, directory, place
        self._tree, self._capture = tree, capture
        self._numbering = Numbering(command.array)
        self._env = environment.of_slot(opened.work, opened.job, opened.request.cpus, place.env)
        self._prefix: list[str] | None = None
        self._current = 0

    def begin(self, run: Run, first: int, stop: int) -> None:
        self._current, self.since = first, time.monotonic()
        command, cwd = self._command, self._opened.work.cwd
        row: list[str] = next(
            (msgpack.decode(p.items[first - p.first]) for p in run.inputs if first < p.stop), []
        )
        number = self._numbering.number(first)
        values = templates.task_values(command, number, row)
        own = {"ROTA_TASK": str(number), "ROTA_ATTEMPT": str(run.attempt)}
        with contextlib.ExitStack() as files:
            try:
                argv = self._script() + [templates.fill(argument, values) for argument in command.argv]
                stdin = (
                    Path(self._place.blobs, command.stdin_blob) if command.stdin_blob else Path(os.devnull)
                )
                streams = {"stdin": files.enter_context(stdin.open("rb")).fileno()}
                streams |= self._outputs(files, values, number, run.attempt)
                self._empty_temporary_directory()
            except OSError as error:
                raise CannotStartError(f"{error.filename}: {error.strerror}") from None
            env = self._env | own | templates.task_variables(command, row)
            try:
                self._tree.spawn(argv, cwd=cwd, env=env, **streams)
            except OSError as error:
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

    def collect(self) -> list[Ended]:
        return []

    def retire(self) -> None:
        self.busy = False

    def ending(self, status: int) -> Ending:
        return abnormal_ending(status) if status else Ending(Cause.SUCCESS, exit_code=0)

    def _script(self) -> list[str]:
        """What goes before the arguments: the script's interpreter and its copy, under its own name."""
        script = self._command.script
        if script and self._prefix is None:
            copy = self._directory.path / "script" / Path(script.path or "script").name
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(self._place.blobs, script.blob), copy)
            copy.chmod(0o700)
            self._prefix = [*script.interpreter, str(copy)]
            if script.path and any("python" in Path(word).name for word in script.interpreter):
                # Python looks for modules beside the script, and the copy has none beside it.
                path = [str(Path(script.path).parent), self._env.get("PYTHONPATH")]
                self._env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        return self._prefix or []

    def _outputs(
        self, files: contextlib.ExitStack, values: dict[str, str], number: int, attempt: int
    ) -> dict[str, int]:
        opened = self._opened
        own = {"job": str(opened.job), "name": opened.name, "task": str(number), "attempt": str(attempt)}
        outputs: dict[str, int] = {}
        for stream, pattern in zip(Stream, (self._command.stdout, self._command.stderr), strict=True):
            if pattern is None:
                outputs[stream] = self._capture.writer(stream)
                continue
            path = Path(opened.work.cwd, templates.fill(pattern, {"": str(number)} | own | values))
            path.parent.mkdir(parents=True, exist_ok=True)
            outputs[stream] = files.enter_context(path.open("ab")).fileno()
            # Only a file that is surely this task's alone is emptied, and a retry adds to it.
            unique = {"task", ""} if values.get("") == str(number) else {"task"}
            alone = not opened.many_tasks or templates.words([pattern]) & unique
            if alone and attempt == 1 and path.is_file():
                os.ftruncate(outputs[stream], 0)
        return outputs

    def _empty_temporary_directory(self) -> None:
        temporary = self._place.temporary
        if not os.path.isdir(temporary) or os.listdir(temporary):
            shutil.rmtree(temporary, ignore_errors=True)
            os.makedirs(temporary, mode=0o700, exist_ok=True)

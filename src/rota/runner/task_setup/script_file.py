"""Where a task's script runs from. It is always the text that was submitted.

That is a copy in the runner's directory, under the script's own name, as on Slurm. A script that asks where it is
must be in its real directory instead, or what it reads and writes beside itself would not be the project's files.
"""

import contextlib
import os
import re
import shutil
from functools import cached_property
from pathlib import Path

from rota.host.files.archives import Staged
from rota.model.jobs.task_spec import Script
from rota.model.text import listed, shown
from rota.runner.files.parents import STRAYS
from rota.runner.task_setup.task_environment import TaskEnvironment

# In Python, Hydra, the shell, R, Julia and Perl.
_ASKS_WHERE = re.compile(
    rb"__file__|argv\[0\]|sys\.path\[0\]|hydra\.main"
    rb"|(dirname|realpath|readlink)\b.{0,20}\$\{?0|\$\{0[%:]|BASH_SOURCE"
    rb"|--file=|this\.path|@__(DIR|FILE)__|FindBin|__FILE__"
)


class ScriptFile:
    def __init__(self, task_env: TaskEnvironment, script: Script, *, is_batch_script: bool) -> None:
        self._task_env = task_env
        self._script = script
        self._is_batch_script = is_batch_script
        self._blob = Path(task_env.config.blobs, script.blob)
        self._copy = task_env.spool.path / "script" / Path(script.path or "script").name
        self._of_task = contextlib.ExitStack()

    def provide(self) -> Path:
        """For the next task."""
        self._of_task.close()
        real = self._real_path() if self._text_that_asks else None
        if real and self._text_that_asks:
            with contextlib.suppress(OSError):  # its directory is gone, or cannot be written
                return self._at_or_beside(real, self._text_that_asks)
        if not self._copy.exists():
            self._copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(self._blob, self._copy)
            self._copy.chmod(0o700)
        return self._copy

    def clear(self, label: str) -> str | None:
        """After a task. Says so if it has written beside the runner's copy, which goes with the slot."""
        self._of_task.close()
        strays = [path for path in self._copy.parent.glob("*") if path.name not in self._own_names]
        if not strays:
            return None
        wrote = f"it wrote {listed([shown(path.name) for path in strays])} beside rota's copy of its script"
        kept = Path(self._task_env.cwd, STRAYS, label)
        try:
            kept.mkdir(parents=True, exist_ok=True)
            for stray in strays:
                shutil.move(stray, kept / stray.name)
        except OSError as error:
            return f"{wrote}, and that cannot be kept: {error.strerror}"
        return f"{wrote}, so see {STRAYS}/{label}/; name such files from the working directory"

    @property
    def _own_names(self) -> tuple[str, str]:
        return self._copy.name, "__pycache__"

    @cached_property
    def _text_that_asks(self) -> bytes | None:
        if self._is_batch_script or not self._script.interpreter:
            return None
        text = self._blob.read_bytes()
        return text if _ASKS_WHERE.search(text) else None

    def _real_path(self) -> Path | None:
        task_env = self._task_env
        path = self._script.path
        if not path or (task_env.snapshot and not Path(path).is_relative_to(task_env.opened.spec.cwd)):
            return None
        return Path(task_env.moved(path))

    def _at_or_beside(self, real: Path, text: bytes) -> Path:
        # Python reads a script at once. A shell reads on while it runs, so nobody must be able to edit its file.
        is_in_copy = self._task_env.snapshot and real.resolve().is_relative_to(
            os.path.realpath(self._task_env.cwd)
        )
        is_safe = self._script.is_python or is_in_copy
        if is_safe and real.is_file() and real.read_bytes() == text:
            return real
        staged = self._of_task.enter_context(Staged(real.resolve().parent))
        staged.file.write(text)
        staged.file.flush()
        return Path(staged.path)

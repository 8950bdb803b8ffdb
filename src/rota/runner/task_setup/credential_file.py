"""The slot's copy of its job's credential. Only the runner writes it, and by then it has become the task's account."""

import contextlib
import os
import tempfile
from pathlib import Path

from rota.model.jobs.task_credentials import VARIABLES, TaskCredential


class CredentialFile:
    def __init__(self, scratch: str, credential: TaskCredential | None) -> None:
        self._path = Path(scratch, "credential")
        self._credential = credential
        self._written: TaskCredential | None = None

    @property
    def variables(self) -> dict[str, str]:
        return dict.fromkeys(VARIABLES[self._credential.kind], str(self._path)) if self._credential else {}

    def provide(self) -> None:
        """Before a task starts. The one before it may have removed the file."""
        if self._credential and (self._credential is not self._written or not self._path.exists()):
            self._write(self._credential)

    def renew(self, credential: TaskCredential | None) -> None:
        if credential and credential != self._credential:
            self._credential = credential

    def catch_up(self) -> None:
        """While a task runs. A full disk must not end it, so the old file stays until the next try."""
        if self._credential and self._credential is not self._written:
            with contextlib.suppress(OSError):
                self._write(self._credential)

    def _write(self, credential: TaskCredential) -> None:
        descriptor, partial = tempfile.mkstemp(dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o600)  # whatever the job's umask
                file.write(credential.data)
            os.replace(partial, self._path)
        except OSError:
            os.unlink(partial)
            raise
        self._written = credential

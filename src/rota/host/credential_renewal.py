"""Keeping a credential's file fresh. A job's keeper and a pool's server each do this under their own account.

A credential is due when a third of its life is left. Its command is then run, with back-off, until the file holds
one that lasts longer. Whatever happens to the file meanwhile, the last good credential is kept.
"""

import contextlib
import os
import signal
import stat
import subprocess
import tempfile
import time
from typing import NamedTuple

from rota.errors import RefusedError, RotaError, UsageError
from rota.model.input_limits import MAX_CREDENTIAL_BYTES
from rota.model.jobs import task_credentials
from rota.model.jobs.task_credentials import Source, TaskCredential
from rota.model.text import plain
from rota.model.units import format_duration, format_roughly, format_size

_SETTLED_S = 0.3  # another program may be half-way through a younger file
_MAX_BACKOFF_S = 300
_LEAST_COMMAND_S = 5
_MOST_COMMAND_S = 120
_SAID_BYTES = 500


class _Stamp(NamedTuple):
    """What shows that the file has changed."""

    modified_at: float = 0
    changed_at_ns: int = 0
    size_bytes: int = 0
    inode: int = 0


def read(source: Source) -> TaskCredential:
    """The credential in the file, expired or not."""
    path = source.path
    try:
        # A pipe could not be read again, and opening one would block.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise UsageError(f"the credential {path} is not a regular file")
            data = file.read(MAX_CREDENTIAL_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the credential {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_CREDENTIAL_BYTES:
        raise UsageError(
            f"the credential {path} is larger than the limit of {format_size(MAX_CREDENTIAL_BYTES)}"
        )
    if not data:
        raise UsageError(f"the credential {path} is empty")
    return task_credentials.parse(data, found.st_mtime, source)


def read_unexpired(source: Source) -> TaskCredential:
    credential = read(source)
    ago_s = time.time() - credential.expires_at
    if ago_s >= 0:
        raise UsageError(f"the credential {source.path} expired {format_roughly(ago_s)} ago")
    return credential


class Renewer:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.credential: TaskCredential | None = None
        self.trouble: str | None = None  # why it is due and has not been renewed
        self._due_at = 0.0
        self._retry_at = 0.0
        self._life_s = 0.0
        self._backoff_s = 1.0
        self._seen: _Stamp | None = None
        with contextlib.suppress(RotaError):
            self._take(read(source))

    @property
    def is_due(self) -> bool:
        return time.time() >= self._due_at

    def look(self) -> None:
        """Take what is new in the file, and run the command if it is time. That may take two minutes."""
        with contextlib.suppress(RotaError):
            stamp = self._stamp()
            if stamp != self._seen and abs(time.time() - stamp.modified_at) >= _SETTLED_S:
                self._seen = stamp
                self._take(read(self.source) if not self.credential else read_unexpired(self.source))
        if self.is_due and time.time() >= self._retry_at:
            try:
                self._renew()
            except RotaError as error:
                self.trouble = error.message
                left_s = self.credential.expires_at - time.time() if self.credential else 0
                wait_s = min(self._backoff_s, max(left_s / 4, 1)) if left_s > 0 else self._backoff_s
                self._retry_at = time.time() + wait_s
                self._backoff_s = min(2 * wait_s, _MAX_BACKOFF_S)

    def _stamp(self) -> _Stamp:
        try:
            found = os.stat(self.source.path)
        except (OSError, ValueError):
            return _Stamp()
        return _Stamp(found.st_mtime, found.st_ctime_ns, found.st_size, found.st_ino)

    def _renew(self) -> None:
        source = self.source
        if source.renew:
            try:
                self._run(source.renew)
            except RotaError:
                # Nothing tells a file without a date in it from what a failed `command > file` left.
                if not self.credential or self.credential.kind == "other":
                    self._seen = self._stamp()
                raise
            self._take(read_unexpired(source))
        else:
            read_unexpired(source)  # for its complaint
        if self.is_due and source.renew:
            raise RefusedError(f"the command left no longer-lived credential in {source.path}")
        if self.is_due:
            raise RefusedError(f"nothing has refreshed {source.path}, and there is no command to renew it")

    def _take(self, credential: TaskCredential) -> None:
        now = time.time()
        last = self.credential
        life_s = credential.expires_at - min(credential.written_at, now)
        # Whatever else refreshes the file has a schedule of its own, so it is given longer.
        due_at = credential.expires_at - max(life_s, 0) / (3 if self.source.renew else 10)
        if last and credential.expires_at <= last.expires_at:
            due_at = min(due_at, self._due_at)
        self.credential = credential
        self._due_at = due_at
        self._life_s = life_s
        if now < due_at:
            self.trouble = None
            self._retry_at = 0
            self._backoff_s = 1

    def _run(self, command: str) -> None:
        # One that hangs must be known to have failed while there is still time to act.
        timeout_s = round(max(self._life_s / 6, _LEAST_COMMAND_S)) if self._life_s > 0 else _MOST_COMMAND_S
        timeout_s = min(timeout_s, _MOST_COMMAND_S)
        names = task_credentials.VARIABLES[self.credential.kind if self.credential else "other"]
        try:
            with tempfile.TemporaryFile() as stderr:
                process = subprocess.Popen(
                    ["/bin/sh", "-c", command],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,  # it may be the secret
                    stderr=stderr,
                    cwd=self.source.cwd,
                    env=os.environ | dict.fromkeys(names, self.source.path),
                    start_new_session=True,
                )
                try:
                    status = process.wait(timeout_s)
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
                        process.wait()
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - _SAID_BYTES, 0))
                said = plain(" ".join(stderr.read(_SAID_BYTES).decode(errors="replace").split()))
        except subprocess.TimeoutExpired:
            raise RefusedError(f"the command did not finish in {format_duration(timeout_s)}") from None
        except (OSError, ValueError) as error:
            raise RefusedError(f"cannot run the command: {error}") from None
        if status:
            failure = f"the command ended with status {status}"
            raise RefusedError(f"{failure}: {said}" if said else failure)

"""The slot's copy of its proxy. Only the runner writes it, and by then it has become the task's account."""

import contextlib
import os
import tempfile
from pathlib import Path

from rota.model.jobs.task_credentials import VARIABLES, Proxy


class ProxyFile:
    def __init__(self, scratch: str, proxy: Proxy | None) -> None:
        self._path, self._proxy = Path(scratch, "credential"), proxy
        self._written: Proxy | None = None

    @property
    def variables(self) -> dict[str, str]:
        return dict.fromkeys(VARIABLES[self._proxy.kind], str(self._path)) if self._proxy else {}

    def provide(self) -> None:
        """Before a task starts. The one before it may have removed the file."""
        if self._proxy and (self._proxy is not self._written or not self._path.exists()):
            self._write(self._proxy)

    def renew(self, proxy: Proxy | None) -> None:
        if proxy and proxy != self._proxy:
            self._proxy = proxy

    def catch_up(self) -> None:
        """While a task runs. A full disk must not end it, so the old file stays until the next try."""
        if self._proxy and self._proxy is not self._written:
            with contextlib.suppress(OSError):
                self._write(self._proxy)

    def _write(self, proxy: Proxy) -> None:
        descriptor, partial = tempfile.mkstemp(dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o600)  # whatever the job's umask
                file.write(proxy.data)
            os.replace(partial, self._path)
        except OSError:
            os.unlink(partial)
            raise
        self._written = proxy

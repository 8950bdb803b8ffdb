"""Keeping an agent on a host, and a tunnel from it to the server, through every broken connection."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time

import msgspec
from msgspec.structs import replace

from rota.errors import RotaError
from rota.model.cluster.nodes import Loan
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins

_SOUND_S = 10  # a session that lasted this long had started properly
_MAX_PAUSE_S = 15


class Tunnel:
    def __init__(self, logins: Logins, target: str, installed: Installed, loan: Loan, server: str) -> None:
        """`server` is where the tunnel comes out on this side: a socket's path, or HOST:PORT."""
        self.failures = 0
        self.trouble: str | None = None
        self._logins, self._target, self._installed, self._server = logins, target, installed, server
        self._loan = replace(loan, uv=installed.uv)
        self._ending = threading.Event()
        self._session: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep, name=f"tether-{target}", daemon=True)
        self._thread.start()

    def slacken(self) -> None:
        """Log in no more. The agent has been told to leave, and its session ends when it has."""
        self._ending.set()

    def cut(self, patience_s: float = 0) -> None:
        self.slacken()
        self._thread.join(patience_s)
        if self._session:
            self._session.terminate()
        self._logins.close(self._target)

    def _keep(self) -> None:
        while not self._ending.is_set():
            started = time.monotonic()
            try:
                self.trouble = self._hold()
            except (RotaError, OSError) as error:
                self.trouble, started = str(error), time.monotonic()
            self.failures = 0 if time.monotonic() - started > _SOUND_S else self.failures + 1
            self._ending.wait(min(0.25 * 2 ** min(self.failures, 10), _MAX_PAUSE_S))

    def _hold(self) -> str:
        # sshd makes the socket before any command runs, so it cannot be in a directory of rota's.
        loan = replace(self._loan, tunnel=f"/tmp/rota-{os.urandom(8).hex()}.sock")
        script = self._installed.script("rota.agent.over_ssh")
        with tempfile.TemporaryFile() as errors:
            session = self._logins.start(
                self._target, script, forward=(loan.tunnel, self._server), stderr=errors
            )
            self._session = session
            assert session.stdin
            with contextlib.suppress(BrokenPipeError), session.stdin:
                session.stdin.write(msgspec.json.encode(loan) + b"\n")  # secrets stay off command lines
                session.stdin.flush()
                session.wait()
            status = session.wait()
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().splitlines()
        return said[-1] if said else f"the session ended with status {status}"

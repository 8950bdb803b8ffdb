"""Keeping an agent on each SSH host, and a tunnel from it to the server, through every broken connection.

A tunnel is one SSH session, which forwards a socket and starts the agent, or finds the one that an earlier session
started. When the session ends, a thread opens another, after a pause that grows while they keep failing. Whether
to give up on a host is left to the owner: the keeper of a job's `--hosts`, or the server for a pool.
"""

import contextlib
import os
import subprocess
import tempfile
import threading
import time

import msgspec
from msgspec.structs import replace

from rota.errors import RotaError
from rota.model.cluster.nodes import HostLease
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins

_SOUND_S = 10  # a session that lasted this long had started properly
_MAX_PAUSE_S = 15


class Tunnels:
    """The tunnels of one job or one pool, each under a name. Any thread may use it."""

    def __init__(self, logins: Logins, server: str) -> None:
        """`server` is where the tunnels come out on this side: a socket's path, or HOST:PORT."""
        self._logins = logins
        self._server = server
        self._tunnels: dict[str, _Tunnel] = {}

    def __len__(self) -> int:
        return len(self._tunnels)

    def __contains__(self, name: str) -> bool:
        return name in self._tunnels

    def open(self, name: str, target: str, installed: Installed, lease: HostLease) -> None:
        self._tunnels[name] = _Tunnel(self._logins, target, installed, lease, self._server)

    def failing(self, times: int = 1) -> dict[str, str]:
        """Those that have failed at least so often in a row, and what each said last."""
        tunnels = self._tunnels.copy()
        return {name: tunnel.trouble for name, tunnel in tunnels.items() if tunnel.failures >= times}

    def close(self, name: str, patience_s: float = 0) -> None:
        tunnel = self._tunnels.pop(name, None)
        if tunnel:
            with contextlib.suppress(RotaError):
                tunnel.close(patience_s)

    def close_all(self, patience_s: float = 0) -> None:
        """Agents that have been told to leave get `patience_s` to do so, which ends their sessions."""
        tunnels = self._tunnels.copy()
        for tunnel in tunnels.values():
            tunnel.stop_reconnecting()
        deadline = time.monotonic() + patience_s
        for name in tunnels:
            self.close(name, max(deadline - time.monotonic(), 0))


class _Tunnel:
    def __init__(
        self, logins: Logins, target: str, installed: Installed, lease: HostLease, server: str
    ) -> None:
        self.failures = 0  # in a row
        self.trouble = ""
        self._logins = logins
        self._target = target
        self._installed = installed
        self._server = server
        self._lease = replace(lease, uv=installed.uv)
        self._ending = threading.Event()
        self._session: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep, name=f"tunnel-{target}", daemon=True)
        self._thread.start()

    def stop_reconnecting(self) -> None:
        self._ending.set()

    def close(self, patience_s: float) -> None:
        self.stop_reconnecting()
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
                self.trouble = str(error)
                started = time.monotonic()  # a slow login that failed is no sound session
            self.failures = 0 if time.monotonic() - started > _SOUND_S else self.failures + 1
            self._ending.wait(min(0.25 * 2 ** min(self.failures, 10), _MAX_PAUSE_S))

    def _hold(self) -> str:
        """Run one session to its end, and say why it ended."""
        # sshd makes the socket before any command runs, so it cannot be in a directory of rota's.
        lease = replace(self._lease, tunnel=f"/tmp/rota-{os.urandom(8).hex()}.sock")
        script = self._installed.script("rota.agent.over_ssh")
        with tempfile.TemporaryFile() as errors:
            session = self._logins.start(
                self._target, script, forward=(lease.tunnel, self._server), stderr=errors
            )
            self._session = session
            assert session.stdin
            with contextlib.suppress(BrokenPipeError), session.stdin:
                session.stdin.write(msgspec.json.encode(lease) + b"\n")  # secrets stay off command lines
                session.stdin.flush()
                session.wait()
            status = session.wait()
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().splitlines()
        return said[-1] if said else f"the session ended with status {status}"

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
from collections.abc import Callable, Sequence
from typing import IO

import msgspec
from msgspec.structs import replace

from rota.errors import RotaError
from rota.model.cluster.nodes import AGENT_JOINED, HostLease
from rota.ssh.installing import Installed
from rota.ssh.logins import Logins
from rota.ssh.ssh_program import contents

_SOUND_S = 10  # a session whose agent stayed this long had started properly
_MAX_PAUSE_S = 15
_LOOK_S = 0.02

OnStart = Callable[[str | None], None]  # hears once how the first session began: None, or why no agent joined


class Tunnels:
    """The tunnels of one job or one pool, each under a name. Any thread may use it."""

    def __init__(self, logins: Logins, server: str, setup: Sequence[str] = ()) -> None:
        """`server` is where the tunnels come out on this side: a socket's path, or HOST:PORT.

        `setup` are lines for sh, which run before each agent.
        """
        self._setup = setup
        self._logins = logins
        self._server = server
        self._tunnels: dict[str, _Tunnel] = {}

    def __len__(self) -> int:
        return len(self._tunnels)

    def __contains__(self, name: str) -> bool:
        return name in self._tunnels

    def open(
        self,
        name: str,
        target: str,
        installed: Installed,
        lease: HostLease,
        on_start: OnStart = lambda _: None,
    ) -> None:
        script = "\n".join([*self._setup, installed.script("rota.agent.over_ssh")])
        lease = replace(lease, uv=installed.uv)
        self._tunnels[name] = _Tunnel(self._logins, target, script, lease, self._server, on_start)

    def failing(self, times: int = 1) -> dict[str, str]:
        """Those that have failed at least so often in a row, and what each said last."""
        tunnels = self._tunnels.copy()
        return {
            name: tunnel.trouble
            for name, tunnel in tunnels.items()
            if tunnel.failures >= times and not tunnel.is_sound
        }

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
        self,
        logins: Logins,
        target: str,
        script: str,
        lease: HostLease,
        server: str,
        on_start: OnStart,
    ) -> None:
        self.failures = 0  # in a row
        self.trouble = ""
        self._joined_at: float | None = None  # in this session
        self._logins = logins
        self._target = target
        self._script = script
        self._server = server
        self._on_start: OnStart | None = on_start
        self._lease = lease
        self._ending = threading.Event()
        self._session: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep, name=f"tunnel-{target}", daemon=True)
        self._thread.start()

    @property
    def is_sound(self) -> bool:
        joined_at = self._joined_at
        return joined_at is not None and time.monotonic() - joined_at > _SOUND_S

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
            try:
                self.trouble = self._hold()
            except (RotaError, OSError) as error:
                self.trouble = str(error)
            self._report_start(self.trouble)
            self.failures = 0 if self.is_sound else self.failures + 1
            self._joined_at = None
            self._ending.wait(min(0.25 * 2 ** min(self.failures, 10), _MAX_PAUSE_S))

    def _hold(self) -> str:
        """Run one session to its end, and say why it ended."""
        # sshd makes the socket before any command runs, so it cannot be in a directory of rota's.
        lease = replace(self._lease, tunnel=f"/tmp/rota-{os.urandom(8).hex()}.sock")
        with tempfile.TemporaryFile() as errors:
            session = self._logins.start(
                self._target, self._script, forward=(lease.tunnel, self._server), stderr=errors
            )
            self._session = session
            assert session.stdin
            with contextlib.suppress(BrokenPipeError), session.stdin:
                session.stdin.write(msgspec.json.encode(lease) + b"\n")  # secrets stay off command lines
                session.stdin.flush()
                self._wait_for_agent(session, errors)
                session.wait()
            status = session.wait()
            said = contents(errors).decode(errors="replace").rpartition(AGENT_JOINED)[2].strip().splitlines()
        return said[-1] if said else f"the session ended with status {status}"

    def _wait_for_agent(self, session: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        while AGENT_JOINED.encode() not in contents(errors):
            if session.poll() is not None:
                return
            time.sleep(_LOOK_S)
        self._joined_at = time.monotonic()
        self._report_start(None)

    def _report_start(self, trouble: str | None) -> None:
        if self._on_start and not self._ending.is_set():
            self._on_start(trouble)
        self._on_start = None

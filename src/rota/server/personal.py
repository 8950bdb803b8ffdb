"""What a personal server does beyond any other: it keeps an agent beside it, and leaves when unused."""

import subprocess
import time
from dataclasses import dataclass

from rota.host import locks, time_scale
from rota.host.home import Home, host_name
from rota.host.launch import python_command

_RESTART_PAUSE_S = 2


@dataclass
class LocalAgent:
    home: Home
    cpus: int | None
    _process: subprocess.Popen[bytes] | None = None
    _not_before: float = 0

    def keep_running(self) -> None:
        is_starting = self._process is not None and self._process.poll() is None
        if is_starting or time.monotonic() < self._not_before:
            return
        if locks.is_held(self.home.agent_lock(host_name())):
            return
        self._not_before = time.monotonic() + time_scale.pause(_RESTART_PAUSE_S)
        command = python_command("rota.agent.main", str(self.home.path), str(self.cpus or 0))
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)

    def replace_if_due(self) -> None:
        """If it is older or more restricted than a new one would be. Its tasks run on, and the next adopts them."""
        if locks.should_be_replaced(self.home.agent_lock(host_name())):
            self.stop()
            self.keep_running()

    def stop(self) -> None:
        locks.stop_if_personal(self.home.agent_lock(host_name()))
        if self._process:  # which may not have come as far as its lock
            self._process.terminate()
            self._process.wait()

"""The daemons that `rota setup` sets up: their options, and starting them."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from rota.cli.cluster import systemd_units
from rota.cli.setup import plan
from rota.client import site
from rota.client.api.client import Client
from rota.errors import RefusedError, RotaError

T = TypeVar("T")
_UNITS = Path("/etc/systemd/system")
_START_S = 90


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def unit_path(daemon: str) -> Path:
    return _UNITS / f"rota-{daemon}.service"


def installed(daemon: str) -> systemd_units.Installed | None:
    """Only a unit that `rota setup` has written."""
    text = plan.read(unit_path(daemon)) or ""
    return systemd_units.parse(text) if plan.is_marked(text) else None


@dataclass(frozen=True)
class Service:
    command: click.Command  # `rota server` or `rota agent`
    home: Path
    values: dict[str, Any]  # of that command's options

    @property
    def daemon(self) -> str:
        return self.command.name or ""

    @property
    def name(self) -> str:
        return f"rota-{self.daemon}"

    @property
    def argv(self) -> list[str]:
        return [
            sys.executable,
            "-m",
            "rota",
            self.daemon,
            *systemd_units.arguments(self.command, self.values),
        ]

    @property
    def pid(self) -> int | None:
        return site.running(self.home, self.daemon)

    @property
    def _log(self) -> Path:
        return self.home / f"{self.name}.log"

    def make_log(self) -> None:
        """For root alone, since the server prints a token there and others may be able to enter the home."""
        self._log.touch(0o600)

    def by_hand(self) -> str:
        """The shell command that starts it where there is no systemd."""
        command = shlex.join(["setsid", "-f", "env", "-C", "/", f"ROTA_HOME={self.home}", *self.argv])
        return f"{command} </dev/null >>{shlex.quote(str(self._log))} 2>&1"

    def check_not_run_by_hand(self) -> None:
        if (pid := self.pid) and not self._is_active():
            raise RefusedError(
                f"a rota {self.daemon} that systemd did not start is running, so nothing was changed",
                f"stop it with `kill {pid}`, which stops no task",
            )

    def start(self, *, anew: bool) -> None:
        _systemctl("daemon-reload")
        _systemctl("enable", self.name)
        _systemctl("restart" if anew else "start", self.name)
        self.wait_for(lambda: self.pid)

    def wait_for(self, condition: Callable[[], T | None]) -> T:
        def trouble() -> str | None:
            return None if self._is_active() else f"see `journalctl -u {self.name}`"

        return _wait_for(self.daemon, condition, trouble)

    def _is_active(self) -> bool:
        return subprocess.run(["systemctl", "is-active", "--quiet", self.name]).returncode == 0


def join_token(server: Service) -> str:
    """For nodes that run everyone's jobs. Only a running server can make one."""

    def ask() -> str | None:
        return Client(server.home).join_token(everyone=True) if server.pid else None

    if has_systemd():
        return server.wait_for(ask)
    if token := ask():
        return token
    with _briefly(server) as trouble:
        return _wait_for("server", ask, trouble)


@contextlib.contextmanager
def _briefly(server: Service) -> Iterator[Callable[[], str | None]]:
    """Gives what tells why the server has ended."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            server.argv,
            env=os.environ | {"ROTA_HOME": str(server.home)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
        )

        def trouble() -> str | None:
            if process.poll() is None:
                return None
            log.seek(0)
            return "; ".join(log.read().splitlines()[-2:]) or f"it ended with status {process.returncode}"

        try:
            yield trouble
        finally:
            process.terminate()
            process.wait()


def _wait_for(daemon: str, condition: Callable[[], T | None], trouble: Callable[[], str | None]) -> T:
    deadline = time.monotonic() + _START_S
    last = f"it did not answer within {_START_S} s"
    while time.monotonic() < deadline:
        try:
            if found := condition():
                return found
        except RotaError as error:
            last = error.message
        if said := trouble():
            last = said
            break
        time.sleep(0.1)
    raise RefusedError(f"the files are written, but the {daemon} did not start: {last}")


def _systemctl(*words: str) -> None:
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(f"`systemctl {' '.join(words)}` failed: {done.stderr.strip()}")

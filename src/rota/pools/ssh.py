"""A standing pool of hosts that the server logs in to."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from rota.model.cluster.nodes import Loan, Tolerance
from rota.model.units import parse_load, parse_size
from rota.ssh import host_selection, hosts
from rota.ssh.logins import Logins
from rota.ssh.tunnels import Tunnel

log = logging.getLogger(__name__)
_GIVE_UP_AFTER = 5  # failed logins in a row; its place can then go to another host


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    hosts: tuple[str, ...]
    exclude: tuple[str, ...] = ()
    max_load: float | None = None
    min_free_mem: str | None = None

    def __post_init__(self) -> None:
        _ = self.tolerance

    @property
    def tolerance(self) -> Tolerance:
        load = None if self.max_load is None else parse_load(self.max_load)
        return Tolerance(load, None if self.min_free_mem is None else parse_size(self.min_free_mem))


class SshPool:
    def __init__(self, settings: Options, directory: Path, server: str) -> None:
        self._settings, self._server = settings, server
        self._logins = Logins(directory, interactive=False)
        self._tunnels: dict[str, Tunnel] = {}
        self._passed_over: dict[str, str] = {}

    @property
    def trouble(self) -> str | None:
        """Only when it has no host at all: some are always switched off or busy."""
        reasons = self._passed_over | {
            name: t.trouble or "" for name, t in tuple(self._tunnels.items()) if t.failures
        }
        if not reasons or any(not tunnel.failures for tunnel in tuple(self._tunnels.values())):
            return None
        return "can use none of its hosts; {}: {}".format(*next(iter(reasons.items())))

    def launch(self, count: int, lend: Callable[[str], Loan]) -> None:
        """Start agents on up to this many more hosts. `lend` gives a named one its credential."""
        settings, tolerance = self._settings, self._settings.tolerance
        free = [
            t
            for t in hosts.resolve(settings.hosts, settings.exclude)
            if hosts.host_name(t) not in self._tunnels
        ]
        choices, installed = host_selection.muster(
            self._logins,
            free,
            max_hosts=count,
            max_load=tolerance.max_load,
            min_free_memory_bytes=tolerance.min_free_memory_bytes,
            with_uv=True,
        )
        for choice in choices:
            target, name = choice.target, hosts.host_name(choice.target)
            if choice.used:
                self._passed_over.pop(name, None)
                self._tunnels[name] = Tunnel(
                    self._logins, target, installed[target], lend(name), self._server
                )
            elif self._passed_over.get(name) != choice.why:
                self._passed_over[name] = choice.why
                log.info("%s is passed over: %s", name, choice.why)

    def list(self) -> list[str]:
        for name, tunnel in tuple(self._tunnels.items()):
            if tunnel.failures >= _GIVE_UP_AFTER:
                log.warning("giving up on %s for now: %s", name, tunnel.trouble)
                self.terminate(name)
        return [*self._tunnels]

    def terminate(self, machine: str) -> None:
        if tunnel := self._tunnels.pop(machine, None):
            tunnel.cut()

"""A pool of SSH hosts, which the server logs in to and keeps full."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rota.model.cluster.nodes import HostLease, Tolerance
from rota.model.units import parse_load, parse_size
from rota.pools import setup_lines
from rota.ssh import host_selection, hosts
from rota.ssh.logins import Logins
from rota.ssh.tunnels import Tunnels

log = logging.getLogger(__name__)
_GIVE_UP_AFTER = 5  # failed logins in a row; its place can then go to another host


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    hosts: tuple[str, ...]
    exclude: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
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
        self._settings = settings
        self._logins = Logins(directory, interactive=False)
        self._tunnels = Tunnels(self._logins, server, setup_lines.checked(settings.setup))
        self._passed_over: dict[str, str] = {}

    @property
    def trouble(self) -> str | None:
        """Only when it has no host at all: some are always switched off or busy."""
        failing = self._tunnels.failing()
        reasons = self._passed_over | failing
        if not reasons or len(failing) < len(self._tunnels):
            return None
        name, reason = next(iter(reasons.items()))
        return f"can use none of its hosts; {name}: {reason}"

    def __len__(self) -> int:
        """The hosts on which it has started an agent."""
        return len(self._tunnels)

    def give_up_on_failing(self) -> None:
        for name, trouble in self._tunnels.failing(_GIVE_UP_AFTER).items():
            log.warning("giving up on %s for now: %s", name, trouble)
            self._tunnels.close(name)

    def fill(self, size: int, lease_for: Callable[[str], HostLease]) -> None:
        """Start agents until this many hosts have one. `lease_for` gives a named host its credential."""
        missing = size - len(self._tunnels)
        if missing <= 0:
            return
        settings = self._settings
        targets = hosts.resolve(settings.hosts, settings.exclude)
        choices, installed = host_selection.choose_and_install(
            self._logins,
            [target for target in targets if hosts.host_name(target) not in self._tunnels],
            max_hosts=missing,
            max_load=settings.tolerance.max_load,
            min_free_memory_bytes=settings.tolerance.min_free_memory_bytes,
            with_uv=True,
        )
        for choice in choices:
            name = hosts.host_name(choice.target)
            if choice.used:
                self._passed_over.pop(name, None)
                log.info("starting an agent on %s: %s", name, choice.why)
                lease = replace(lease_for(name), variables=choice.variables)
                self._tunnels.open(
                    name, choice.target, installed[choice.target], lease, partial(_log_start, name)
                )
            elif self._passed_over.get(name) != choice.why:
                self._passed_over[name] = choice.why
                log.info("%s is passed over: %s", name, choice.why)

    def close(self) -> None:
        self._tunnels.close_all()


def _log_start(name: str, trouble: str | None) -> None:
    if trouble:
        log.warning("the agent on %s does not start: %s", name, trouble)

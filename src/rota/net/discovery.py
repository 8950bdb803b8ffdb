"""Announcing a server by mDNS, and finding it. An answer is only a place to try: the pin still decides."""

import contextlib
import logging

from zeroconf import Error, ServiceInfo, Zeroconf

from rota.wire.addresses import join_endpoint

log = logging.getLogger(__name__)
_TYPE = "_rota._tcp.local."
_ASK_MS = 2_000


def find(pin: str) -> list[str]:
    with contextlib.suppress(OSError, RuntimeError, Error), Zeroconf() as zeroconf:  # a host with no network
        found = zeroconf.get_service_info(_TYPE, f"{pin[:32]}.{_TYPE}", _ASK_MS)
        if found and found.port:
            return [join_endpoint(host, found.port) for host in found.parsed_addresses()]
    return []


class Announcement:
    """Its methods block, so call them outside an event loop."""

    def __init__(self, pin: str, port: int) -> None:
        self._name, self._port = pin[:32], port
        self._hosts: list[str] = []
        self._zeroconf: Zeroconf | None = None

    def update(self, hosts: list[str]) -> None:
        if hosts == self._hosts:
            return
        self.close()  # its sockets are bound to the old addresses
        try:
            self._zeroconf = Zeroconf()
            service = ServiceInfo(
                _TYPE,
                f"{self._name}.{_TYPE}",
                self._port,
                server=f"rota-{self._name}.local.",
                parsed_addresses=hosts,
            )
            self._zeroconf.register_service(service, cooperating_responders=True)
        except (OSError, RuntimeError, Error) as error:
            log.warning("cannot announce the server: %s", error)
        self._hosts = hosts

    def close(self) -> None:
        if self._zeroconf:
            self._zeroconf.close()
            self._zeroconf = None

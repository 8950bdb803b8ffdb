"""Which nodes a cluster may use: `NodeAllocate`, and the other ways to write one."""

import re
import socket
from collections.abc import Collection, Iterable
from typing import Any

from rota.compat.dispy.log import logger
from rota.compat.dispy.values import DispyNode, DispyNodeAvailInfo
from rota.errors import UsageError


class NodeAllocate:
    """The nodes at `host`: a name, an address, or addresses with `*`. Override `allocate` to choose among them."""

    def __init__(
        self,
        host: str,
        port: int | None = None,
        cpus: int = 0,
        depends: Iterable[Any] = (),
        setup_args: Any = (),
    ) -> None:
        if not isinstance(host, str) or not host:
            raise UsageError(f"a node's host must be a name or an address, not {host!r}")
        try:
            self.cpus = int(cpus or 0)
        except (TypeError, ValueError):
            raise UsageError(f"the cpus of {host} must be a number, not {cpus!r}") from None
        if isinstance(depends, str):
            raise UsageError(f"the depends of {host} must be a list, not {depends!r}")
        self.ip_addr = host
        self.port = port
        self.ip_rex = _expression([host])
        self.depends = list(depends or ())
        self.setup_args = setup_args

    def allocate(
        self,
        cluster: Any,
        ip_addr: str,
        name: str,
        cpus: int,
        avail_info: DispyNodeAvailInfo | None = None,
        platform: str = "",
    ) -> int:
        """How many of the node's `cpus` to use; 0 skips it. `depends` and `setup_args` are read afterwards."""
        if not matches(self, [ip_addr, name, *(cluster._aliases(name) if cluster else ())]):
            return 0
        return share(self, cpus)


def share(allocation: NodeAllocate, cpus: int) -> int:
    return min(cpus, allocation.cpus) if allocation.cpus > 0 else max(cpus + allocation.cpus, 0)


def matches(allocation: NodeAllocate, aliases: Iterable[str]) -> bool:
    expression = getattr(allocation, "ip_rex", ".*")  # a subclass may not have called the constructor
    return any(re.fullmatch(expression, alias) for alias in aliases)


def is_custom(allocation: NodeAllocate) -> bool:
    return type(allocation).allocate is not NodeAllocate.allocate


def parse(given: Any) -> list[NodeAllocate]:
    """One node, or a list of them. A tuple is one node if it goes on with a port."""
    is_one = isinstance(given, tuple) and len(given) > 1 and isinstance(given[1], int | None)
    if is_one or isinstance(given, str | dict) or not isinstance(given, Iterable):
        return [_parse_one(given)]
    return [_parse_one(each) for each in given]


def resolved(allocations: list[NodeAllocate], known: Collection[str]) -> list[NodeAllocate]:
    """Look up the hosts that are not `known` as nodes, and leave out those that have no address."""
    kept = []
    for allocation in allocations:
        host = getattr(allocation, "ip_addr", "*")
        if "*" not in host and host not in known:
            try:
                addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None)]
            except (OSError, UnicodeError):
                logger.warning("%s is ignored: it is no node's name, and has no address", host)
                continue
            allocation.ip_addr = addresses[0]
            allocation.ip_rex = _expression([*addresses, host])
        kept.append(allocation)
    return kept


def _parse_one(given: Any) -> NodeAllocate:
    try:
        match given:
            case NodeAllocate():
                return given
            case DispyNode():
                return NodeAllocate(given.ip_addr)
            case dict():
                return NodeAllocate(**{"host" if key == "ip_addr" else key: given[key] for key in given})
            case tuple() | list():
                return NodeAllocate(*given)
            case _:
                return NodeAllocate(given)
    except TypeError as error:
        raise UsageError(f"{given!r} does not describe a node: {error}") from None


def _expression(hosts: list[str]) -> str:
    return "|".join(re.escape(host).replace(r"\*", ".*") for host in dict.fromkeys(hosts))

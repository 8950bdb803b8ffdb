"""A cluster's nodes: which it uses, with what, and what each has done.

dispy knows a node by its address, and several agents may share a host. So the first of them gets the
address, and each other has its name in that place.
"""

import copy
import enum
import ipaddress
import pickle
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from rota.client.api.client import Client
from rota.client.executor.forked import ForkedExecutor
from rota.compat.dispy import allocations
from rota.compat.dispy.allocations import NodeAllocate
from rota.compat.dispy.depends import Depends
from rota.compat.dispy.log import logger
from rota.compat.dispy.values import DispyNode, DispyNodeAvailInfo
from rota.model.views import NodeView

_FIRST_READING_S = 10


class NodePhase(enum.Enum):
    UNDECIDED = enum.auto()
    SKIPPED = enum.auto()  # no allocation wants it, or its setup failed
    USED = enum.auto()
    PAUSED = enum.auto()
    CLOSED = enum.auto()


@dataclass
class KnownNode:
    node: DispyNode
    view: NodeView
    aliases: list[str]  # all that a program may call it
    phase: NodePhase = NodePhase.UNDECIDED
    decided: threading.Event = field(default_factory=threading.Event)
    is_lost: bool = False
    is_open: bool = False  # the program has heard Initialized, and not yet Closed

    @property
    def takes_jobs(self) -> bool:
        """Now, or perhaps later."""
        return not self.is_lost and self.phase not in (NodePhase.SKIPPED, NodePhase.CLOSED)


class Nodes:
    executor: ForkedExecutor

    def __init__(
        self, cluster: object, gate: threading.Event, on_unused: Callable[[KnownNode], None]
    ) -> None:
        self.allocations: list[NodeAllocate] = []
        self._cluster = cluster
        self._gate = gate
        self._on_unused = on_unused
        self._started = threading.Event()
        self._known: dict[str, KnownNode] = {}
        self._lock = threading.Lock()
        self._deciding = threading.RLock()  # a program's `allocate` runs on one thread at a time

    def start(self, executor: ForkedExecutor, on_used: Callable[[], None]) -> None:
        self.executor = executor
        self._on_used = on_used
        self._started.set()

    def all(self) -> list[KnownNode]:
        return list(self._known.values())

    def named(self, name: str | None) -> KnownNode | None:
        return self._known.get(name or "")

    def find(self, node: Any) -> KnownNode | None:
        """By a DispyNode, a name or an address."""
        text = node.name if isinstance(node, DispyNode) else getattr(node, "ip_addr", node)
        if not isinstance(text, str):
            return None
        if known := self._known.get(text):
            return known
        found = [known for known in self.all() if text in known.aliases]
        if not found and (looked_up := allocations.resolved([NodeAllocate(text or "?")], ())):
            found = [known for known in self.all() if looked_up[0].ip_addr in known.aliases]
        return min(found, key=lambda known: (known.node.ip_addr != text, not known.takes_jobs), default=None)

    def see(self, view: NodeView) -> KnownNode:
        with self._lock:
            aliases = _aliases(view)
            if not (known := self._known.get(view.name)):
                taken = {other.node.ip_addr for other in self._known.values()}
                ip_addr = view.name if aliases[0] in taken else aliases[0]
                known = self._known[view.name] = KnownNode(
                    DispyNode(ip_addr, view.name, view.cpus), view, aliases
                )
            known.view = view
            known.aliases = aliases
            known.node.avail_cpus = view.cpus
            known.node.avail_info = _avail_info(view) or known.node.avail_info
            known.node.update_time = time.time()
            return known

    def add(self, given: Any, *, first: bool) -> list[NodeAllocate]:
        added = allocations.resolved(allocations.parse(given), {a for k in self.all() for a in k.aliases})
        if first:
            self.allocations = [*added, *self.allocations]
        else:
            present = {getattr(allocation, "ip_rex", None) for allocation in self.allocations}
            self.allocations = self.allocations + [
                new for new in added if allocations.is_custom(new) or new.ip_rex not in present
            ]
        return added

    def choose(self, view: NodeView) -> bool:
        """It answers through `use`, so that whatever the program does to the node next comes later."""
        known = self.see(view)
        self._started.wait()
        if any(map(allocations.is_custom, self.allocations)):
            self._gate.wait()  # it is a callback like the others
        with self._deciding:
            if known.phase is NodePhase.UNDECIDED and not self._allocate(known):
                known.phase = NodePhase.SKIPPED
                self.executor.drop(view.name)
                self._on_unused(known)
        known.decided.set()
        return False

    def reconsider(self, wanted: list[NodeAllocate], phases: set[NodePhase]) -> None:
        """Offer the nodes that match these, and stand so, to the allocations again."""
        with self._deciding:
            for known in self.all():
                is_wanted = any(allocations.matches(each, known.aliases) for each in wanted)
                if is_wanted and known.phase in phases:
                    self._allocate(known, restart=known.phase not in (NodePhase.USED, NodePhase.PAUSED))

    def set_up_again(self, known: KnownNode) -> None:
        with self._deciding:
            if not self._allocate(known, restart=True):
                self.close(known)

    def pause(self, known: KnownNode) -> None:
        known.phase = NodePhase.PAUSED
        self.executor.pause(known.node.name)

    def close(self, known: KnownNode) -> None:
        known.phase = NodePhase.CLOSED
        self.executor.drop(known.node.name)
        self._on_unused(known)

    def set_cpus(self, known: KnownNode, cpus: int) -> int:
        most = known.node.avail_cpus
        known.node.cpus = max(most + cpus, 0) if cpus < 0 else min(cpus, most)
        if known.node.cpus:
            known.phase = NodePhase.USED
            self.executor.use(known.node.name, known.node.cpus)
        else:
            self.pause(known)
        return known.node.cpus

    def snapshot(self) -> list[DispyNode]:
        """The nodes that have been in use."""
        for row in self.executor.nodes():
            if known := self.named(row.node):
                known.node.tx = row.sent_bytes
                known.node.rx = row.received_bytes
        return [copy.copy(known.node) for known in self.all() if known.is_open or known.node.jobs_done]

    def _allocate(self, known: KnownNode, *, restart: bool = False) -> bool:
        """Use the node as the first allocation that wants it says. Only a restart replaces a setup."""
        node = known.node
        for allocation in self.allocations:
            try:
                if not allocations.matches(allocation, known.aliases) or not (
                    cpus := self._ask(allocation, known)
                ):
                    continue
                node.cpus = cpus
                if restart or known.phase is NodePhase.UNDECIDED:
                    files = Depends().add_all(getattr(allocation, "depends", None) or ()).files
                    args = getattr(allocation, "setup_args", ())
                    packed = pickle.dumps(args if isinstance(args, tuple) else (args,))
                    self.executor.use(
                        node.name, cpus, args=(node.ip_addr, packed), files=files, restart=restart
                    )
                else:
                    self.executor.use(node.name, cpus)
            except Exception:
                logger.exception("node %s could not be allocated", node.name)
                continue
            known.phase = NodePhase.USED
            self._on_used()
            return True
        return False

    def _ask(self, allocation: NodeAllocate, known: KnownNode) -> int:
        node = known.node
        if not allocations.is_custom(allocation):
            return allocations.share(allocation, node.avail_cpus)
        self._await_reading(known)
        details: dict[str, Any] = {"avail_info": node.avail_info, "platform": known.view.platform}
        cpus = allocation.allocate(self._cluster, node.ip_addr, node.name, node.avail_cpus, **details)
        return min(max(int(cpus or 0), 0), node.avail_cpus)

    def _await_reading(self, known: KnownNode) -> None:
        """An agent first measures its host a moment after it has joined, and `allocate` is asked only once."""
        deadline = time.monotonic() + _FIRST_READING_S
        while not known.node.avail_info and not known.is_lost and time.monotonic() < deadline:
            time.sleep(0.2)
            for view in Client().nodes():
                self.see(view)


def _aliases(view: NodeView) -> list[str]:
    """The best address first. A node on this machine also answers to the loopback's names."""
    own = {address.address for interface in psutil.net_if_addrs().values() for address in interface}
    outer = [text for text in view.addresses if not ipaddress.ip_address(text).is_loopback]
    outer.sort(key=lambda text: ":" in text)
    local = ["127.0.0.1", "::1", "localhost", socket.gethostname()] if own.issuperset(outer) else []
    return [*outer, *local, view.name]


def _avail_info(view: NodeView) -> DispyNodeAvailInfo | None:
    if view.free_memory_bytes is None:
        return None
    busy = view.cpus_used + (view.load or 0)
    return DispyNodeAvailInfo(
        cpu=100 * max(1 - busy / view.cpus, 0) if view.cpus else 0,
        memory=view.free_memory_bytes,
        disk=view.free_disk_bytes,
        swap=100.0 if view.free_swap is None else 100 * view.free_swap,
    )

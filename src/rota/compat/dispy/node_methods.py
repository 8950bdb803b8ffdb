"""What a program can do to a cluster's nodes. As in dispy, each gives -1 where it cannot."""

from typing import Any

from rota.compat.dispy.depends import checked_file
from rota.compat.dispy.log import logger
from rota.compat.dispy.nodes import KnownNode, NodePhase
from rota.compat.dispy.tracking import Tracker
from rota.compat.dispy.values import DispyJob
from rota.errors import RotaError, UsageError

_CHOOSING_S = 5.0


class NodeMethods:
    """A node is given as a DispyNode, a name or an address."""

    _tracker: Tracker
    _is_closed: bool

    def discover_nodes(self, nodes: Any) -> int:
        """Use these too, now or when they join. Nodes that were closed or deallocated stay so."""
        return self._add_nodes(nodes, {NodePhase.SKIPPED}, first=False)

    def allocate_node(self, node: Any) -> int:
        """Use these nodes as described, whatever was said of them before."""
        return self._add_nodes(node, set(NodePhase) - {NodePhase.UNDECIDED}, first=True)

    def deallocate_node(self, node: Any) -> int:
        """Send no more jobs there. What its setup made stays, for `allocate_node`."""
        if not (known := self._in_use(node)):
            return -1
        self._tracker.nodes.pause(known)
        return 0

    def close_node(self, node: Any, terminate_pending: bool = False) -> int:
        """Send no more jobs there, and run cleanup when those that run have ended."""
        if not (known := self._in_use(node)):
            return -1
        if terminate_pending:
            self._cancel_running(known)
        self._tracker.nodes.close(known)
        return 0

    def resetup_node(self, node: Any, terminate_pending: bool = False) -> int:
        """Run cleanup there, ask `allocate` again, and run setup with its new files and arguments."""
        if not (known := self._in_use(node)):
            return -1
        if terminate_pending:
            self._cancel_running(known)
        self._tracker.nodes.set_up_again(known)
        return 0

    def node_jobs(self, node: Any, from_node: bool = False) -> list[DispyJob]:
        known = self._tracker.nodes.find(node)
        return self._tracker.running_on(known) if known else []

    def set_node_cpus(self, node: Any, cpus: int) -> int:
        """A negative number leaves that many unused. Gives how many are now used."""
        try:
            cpus = int(cpus)
        except (TypeError, ValueError):
            logger.warning("cpus must be a number, not %r", cpus)
            return -1
        return self._tracker.nodes.set_cpus(known, cpus) if (known := self._in_use(node)) else -1

    def send_file(self, path: str, node: Any, relay: bool = False) -> int:
        """Copy a file into the cluster's directory on that node."""
        if not (known := self._in_use(node)):
            return -1
        try:
            path = checked_file(path)
            self._tracker.nodes.executor.send_file(path, known.node.name)
        except (OSError, RotaError) as error:
            logger.warning("%s was not sent to %s: %s", path, known.node.name, error)
            return -1
        return 0

    def _aliases(self, name: str) -> list[str]:
        return known.aliases if (known := self._tracker.nodes.named(name)) else []

    def _cancel_running(self, known: KnownNode) -> None:
        for job in self._tracker.running_on(known):
            self._tracker.cancel(job)

    def _in_use(self, node: Any) -> KnownNode | None:
        known = None if self._is_closed else self._tracker.nodes.find(node)
        # Just after the constructor, a node that is up may not have been chosen yet.
        if known and known.takes_jobs and known.decided.wait(_CHOOSING_S) and known.takes_jobs:
            return known
        logger.warning("%r is not a node that this cluster uses", node)
        return None

    def _add_nodes(self, given: Any, phases: set[NodePhase], *, first: bool) -> int:
        if self._is_closed:
            return -1
        nodes = self._tracker.nodes
        try:
            added = nodes.add(given, first=first)
        except UsageError as error:
            logger.warning("%s", error)
            return -1
        nodes.reconsider(added, phases)
        return 0 if added else -1

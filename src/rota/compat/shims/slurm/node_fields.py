"""Slurm's states and fields, for rota's nodes and queues."""

from collections.abc import Sequence

from rota.model.text import plain
from rota.model.views import NodeView

_DOWN = ("silent", "lost")
_CLOSED = {"draining": "draining", "drained": "drained", "benched": "drained", "maintenance": "maint"}


def is_down(node: NodeView) -> bool:
    return node.state in _DOWN


def is_usable(node: NodeView) -> bool:
    return not is_down(node) and node.state not in _CLOSED


def use(node: NodeView) -> str:
    return "idle" if not node.cpus_used else "allocated" if node.cpus_used >= node.cpus else "mixed"


def state(node: NodeView) -> str:
    """As `sinfo` has it."""
    if is_down(node):
        return "drained*" if node.drained else "down*"
    if node.state in _CLOSED:
        return "draining" if node.cpus_used else _CLOSED[node.state]
    return use(node)


def flags(node: NodeView) -> str:
    """Its state as `scontrol` has it."""
    words = ["DOWN" if is_down(node) else use(node).upper()]
    if node.state == "maintenance":
        words.append("MAINTENANCE")
    if node.drained or node.state in _CLOSED.keys() - {"maintenance"}:
        words.append("DRAIN")
    if is_down(node):
        words.append("NOT_RESPONDING")
    return "+".join(words)


def reason(node: NodeView) -> str | None:
    """Why it is drained or down."""
    if is_usable(node):
        return None
    return plain(node.drain_reason or ("Not responding" if is_down(node) else node.message or node.state))


def gres(node: NodeView) -> str:
    return f"gpu:{len(node.gpus)}" if node.gpus else "(null)"


def features(node: NodeView) -> str:
    """Its labels, as --constraint takes them."""
    words = (f"{name}={value}" if value else name for name, value in sorted(node.labels.items()))
    return plain(",".join(words)) or "(null)"


def load(node: NodeView) -> str:
    """rota measures only what other programs use, so a task counts for all that it holds."""
    return "N/A" if node.load is None else f"{node.load + node.cpus_used:.2f}"


def free_megabytes(node: NodeView) -> int | str:
    return "N/A" if node.free_memory_bytes is None else node.free_memory_bytes >> 20


def disk_megabytes(node: NodeView) -> int:
    return (node.disk_bytes or 0) >> 20


def names(nodes: Sequence[NodeView]) -> str:
    return ",".join(node.name for node in nodes)

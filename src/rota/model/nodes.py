"""Nodes, and the slots that jobs hold on them."""

from msgspec import Struct

from rota.model.jobs import DEFAULT_QUEUE


class Node(Struct, frozen=True):
    name: str
    cpus: int
    memory_bytes: int
    incarnation: str  # changes when the node reboots or loses its agent's files
    enforcement: str = "watch"  # or "cgroup"
    queue: str = DEFAULT_QUEUE


class Slot(Struct, frozen=True):
    id: int
    job: int
    node: str
    opened_at: float
    ended_at: float | None = None
    closing: bool = False
    received: int = 0  # how much of its runner's journal is committed
    running: int | None = None  # the task that its runner said has started
    running_since: float | None = None

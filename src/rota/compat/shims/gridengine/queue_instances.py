"""A queue on one node, which Grid Engine calls a queue instance, as `qhost -q` and `qstat -f` show it."""

from typing import NamedTuple

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.rows import Row
from rota.model.views import NodeView

TYPE = "BIP"  # batch, interactive and parallel
_ARCHITECTURES = {"x86_64": "lx-amd64", "aarch64": "lx-arm64"}
_STATES = {
    "draining": "d",
    "drained": "d",
    "maintenance": "D",
    "benched": "E",
    "busy": "a",
    "silent": "au",
    "lost": "au",
}


class Instance(NamedTuple):
    queue: str
    node: NodeView
    running: list[Row]
    slots_used: int

    @property
    def name(self) -> str:
        return f"{self.queue}@{self.node.name}"

    @property
    def slots(self) -> str:
        """Those that are reserved, those in use, and all."""
        return f"0/{self.slots_used}/{self.node.cpus}"

    @property
    def state(self) -> str:
        return _STATES.get(self.node.state, "")


def running_by_node(client: Client) -> dict[str, list[Row]]:
    """A task of several nodes is on its first."""
    jobs = [job for job in client.ls(unfinished=True) if job.tasks.running]
    return by_node(rows.of_listing(client, jobs, finished=False))


def by_node(found: list[Row]) -> dict[str, list[Row]]:
    running: dict[str, list[Row]] = {}
    for row in found:
        if row.attempt and not row.attempt.ended_at:
            running.setdefault(row.node, []).append(row)
    return running


def of_node(node: NodeView, running: list[Row]) -> list[Instance]:
    """`running` is all that runs there, perhaps in a queue that the node has left since.

    CPUs that no row accounts for, as on a task's further nodes, count in the node's first queue.
    """
    by_queue: dict[str, list[Row]] = {queue: [] for queue in queue_names.of_node(node)}
    for row in running:
        by_queue.setdefault(row.job.queue, []).append(row)
    used = {queue: sum(row.cpus_per_node for row in own) for queue, own in by_queue.items()}
    used[next(iter(used))] += max(node.cpus_used - sum(used.values()), 0)
    return [Instance(queue, node, own, used[queue]) for queue, own in by_queue.items()]


def architecture(node: NodeView) -> str | None:
    return next((name for machine, name in _ARCHITECTURES.items() if machine in node.platform), None)


def load(node: NodeView) -> str | None:
    """None while it is not connected. Tasks count for what they hold."""
    return None if node.load is None else f"{node.load + node.cpus_used:.2f}"

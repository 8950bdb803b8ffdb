"""Which queue a name means, and which nodes are in it."""

from collections.abc import Iterable, Sequence

from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.views import NodeView, QueueView


def default_of(queues: Sequence[QueueView]) -> str:
    return next((queue.name for queue in queues if queue.is_default), DEFAULT_QUEUE)


def resolve(names: Iterable[str], queues: Sequence[QueueView]) -> list[str]:
    """As at submit, an alias and `default` stand for a queue. Any other name stays as it is."""
    meant = {alias: queue.name for queue in queues for alias in queue.aliases}
    meant[DEFAULT_QUEUE] = default_of(queues)
    return [meant.get(name, name) for name in names]


def of_node(node: NodeView) -> tuple[str, ...]:
    return node.queues or (node.queue,)  # a server of the last release sends only the one

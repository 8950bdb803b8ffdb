"""Changes to nodes and queues. Each function runs inside one of the writer's rounds."""

from collections.abc import Iterable

from msgspec import UNSET
from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.cluster import PutQueue
from rota.core.inputs.nodes import AdjustNode, DrainNode, KeepForShells, MoveNode, RemoveNode, RewriteNode
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.errors import NotFoundError, RefusedError
from rota.model.cluster.nodes import parse_label, parse_reason
from rota.model.cluster.queues import Queue
from rota.model.input_limits import MAX_CPUS, MAX_QUEUES, check_count, check_number
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.server.auth.guard import Caller
from rota.server.commands.partial_updates import patched
from rota.server.writer import Writer
from rota.wire.api import ChangeNodes, ChangeQueue


def change_queue(writer: Writer, name: str, asked: ChangeQueue) -> str:
    """Gives the name of the queue that this one stands for."""
    cluster = writer.cluster
    restores_default = name == DEFAULT_QUEUE and asked.is_default is True
    if not (asked.create or restores_default):
        name = queries.resolve_queue(cluster, name)
    is_damaged = writer.store.damage.has("queue", name)
    if is_damaged and not asked.create:
        raise RefusedError(
            f"the record of queue {name} is damaged, so its other settings are not known",
            f"`rota queues add {name}` with all of them makes it anew",
        )
    was = Queue(name) if asked.create else queries.find_queue(cluster, name).record
    queue = replace(
        patched(was, asked), limits=patched(was.limits, asked), total=patched(was.total, asked.in_all)
    )
    is_taken = name in cluster.queues and not is_damaged
    if asked.create and is_taken and cluster.queues[name].record != queue:  # or it is a repeat
        raise RefusedError(f"there is a queue {name} already", f"`rota queues set {name}` changes it")
    check_count("queues", len(cluster.queues.keys() | {name}), MAX_QUEUES)
    writer.apply(PutQueue(queue, assigns_nodes=asked.node_patterns is not UNSET))
    writer.store.damage.mend("queue", name)
    return queries.resolve_queue(cluster, name)


def change_nodes(writer: Writer, caller: Caller, asked: ChangeNodes) -> list[str]:
    """Gives their names. If one of them may not be changed, none is."""
    nodes = own_nodes(writer.cluster, caller, asked.nodes)
    reason = asked.reason and parse_reason(asked.reason)
    if asked.cpus is not None:
        check_number("cpus", asked.cpus, 0, MAX_CPUS)
    for key, value in asked.labels.items():
        parse_label(f"{key}={value}" if value else key)
    if asked.queue is not None:
        caller.need_admin("move a node to another queue")
    named = () if asked.queue is None else (asked.queue, *asked.more_queues)
    queues = tuple(queries.resolve_queue(writer.cluster, name) for name in named)
    for node in nodes.values():
        _check_change(node, asked)
        if asked.shell_cpus is not None:
            check_number("shell-cpus", asked.shell_cpus, 0, asked.cpus or node.record.cpus)
    for name in nodes:
        if writer.store.damage.mend("node", name):
            writer.apply(RewriteNode(name))
        if asked.drain is not None:
            writer.apply(DrainNode(name, asked.drain, reason))
        if asked.cpus is not None or asked.labels:
            writer.apply(AdjustNode(name, asked.cpus, asked.labels))
        if queues:
            writer.apply(MoveNode(name, queues))
        if asked.shell_cpus is not None:
            writer.apply(KeepForShells(name, asked.shell_cpus))
        if asked.remove:
            writer.apply(RemoveNode(name))
    return list(nodes)


def own_nodes(cluster: Cluster, caller: Caller, patterns: Iterable[str]) -> dict[str, LiveNode]:
    """Those that match, which must all be the caller's to change."""
    nodes: dict[str, LiveNode] = {}
    for pattern in patterns:
        found = {name: node for name, node in cluster.nodes.items() if node.record.matches(pattern)}
        if not found:
            raise NotFoundError(f"there is no node {pattern}", "`rota nodes` lists them")
        nodes |= found
    for name, node in nodes.items():
        if not caller.acts_for(node.record.grant.owner):
            caller.need_admin(f"change {name}, which is not a node of your own")
    return nodes


def _check_change(node: LiveNode, asked: ChangeNodes) -> None:
    name = node.record.name
    grant = node.record.grant
    if asked.queue is not None and grant.job:
        raise RefusedError(f"{name} is an SSH host of job {grant.job}, and stays with it")
    if asked.remove and node.connected:
        if grant.is_temporary:
            raise RefusedError(
                f"{name} was started over SSH or by a pool, which would bring it back",
                f"`rota nodes drain {name}` spares it",
            )
        if any(slot.batches for slot in node.slots.values()):
            raise RefusedError(f"{name} is running tasks", f"`rota nodes drain --now {name}` moves them")

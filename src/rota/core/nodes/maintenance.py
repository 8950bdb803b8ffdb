"""Maintenance windows being set, starting and ending. `fit/windows.py` says which tasks they keep off a node."""

from collections.abc import Iterable
from operator import attrgetter

from rota.core.fit import windows
from rota.core.jobs import recalls
from rota.core.state.clock import LOOK_AGAIN_S, Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.model.cluster.windows import Window


def set_windows(cluster: Cluster, node: LiveNode, wanted: Iterable[Window], now: Now) -> None:
    cluster.change_node(node, windows=tuple(sorted(wanted, key=attrgetter("starts_at", "ends_at"))))
    _recall(cluster, node, now)
    watch(cluster, node, now)


def watch(cluster: Cluster, node: LiveNode, now: Now) -> None:
    """Have `follow` come back to it when a window starts or ends, and at once if one is over."""
    for window in node.record.windows:
        edge = window.starts_at if now.wall < window.starts_at else window.ends_at
        cluster.next_window_edge = min(edge, cluster.next_window_edge or edge)


def follow(cluster: Cluster, now: Now) -> None:
    """In each step, while there are windows."""
    edge = cluster.next_window_edge
    if edge and edge <= now.wall:
        cluster.next_window_edge = None
        for node in cluster.nodes.values():
            _catch_up(cluster, node, edge, now)
    edge = cluster.next_window_edge
    cluster.next_window_at = edge and now.monotonic + min(edge - now.wall, LOOK_AGAIN_S)


def _catch_up(cluster: Cluster, node: LiveNode, since: float, now: Now) -> None:
    left = tuple(window for window in node.record.windows if now.wall < window.ends_at)
    if len(left) < len(node.record.windows):
        cluster.change_node(node, windows=left)
    if any(since <= window.starts_at <= now.wall for window in left):
        cluster.touch_node(node)
        _recall(cluster, node, now)
    watch(cluster, node, now)


def _recall(cluster: Cluster, node: LiveNode, now: Now) -> None:
    """Tasks that have been sent there but have not started, as while their files are on the way."""
    for slot in list(node.slots.values()):
        if windows.in_the_way(node, slot.job, now.wall):
            recalls.recall(cluster, slot.leader or slot)

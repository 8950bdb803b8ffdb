"""Following how much of a node's scratch disk tasks can really book.

An agent says what it offers, and how much of that is *bookable*: free, or used by tasks within their bookings. The
rest has been filled by other files. That is not stored, since agents say it again.
"""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode


def report(cluster: Cluster, node: LiveNode, bookable_bytes: int | None) -> None:
    """With None, the agent does not measure it."""
    info = node.record.info
    filled_bytes = 0
    # A cloud machine's volume was sized for its tasks. If the file system's own needs counted, they would never start.
    if bookable_bytes is not None and not node.record.shape:
        filled_bytes = (info.disk_bytes or 0) - max(bookable_bytes, 0)
    if filled_bytes < 0:  # it offers what is free, and more has come free
        cluster.change_node(node, info=replace(info, disk_bytes=bookable_bytes))
        filled_bytes = 0
    if filled_bytes != node.filled_disk_bytes:
        node.filled_disk_bytes = filled_bytes
        if _is_asked_for(cluster, node):  # the figure changes with every file that anyone writes
            cluster.touch_node(node)


def _is_asked_for(cluster: Cluster, node: LiveNode) -> bool:
    families = cluster.group_of(node.record.queue).families
    return bool(node.taken.disk_bytes) or any(family.key.work.request.disk_bytes for family in families)

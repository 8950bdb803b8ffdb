"""Whether a node takes new tasks just now, whatever they need."""

from typing import NamedTuple

from rota.core.fit import windows
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.model.cluster.nodes import Drain
from rota.model.units import format_size
from rota.model.version import PREVIOUS_VERSION, VERSION


class Pause(NamedTuple):
    state: str  # as `rota nodes` shows it
    why: str  # to follow the node's name


def state(cluster: Cluster, node: LiveNode) -> tuple[str, str | None]:
    """With the reason, if it takes no tasks."""
    word, why = pause(node) or ("up", None)
    window = windows.upcoming(node.record, cluster.wall)
    if window and window.covers(cluster.wall):
        why = f"is {window.describe(cluster.wall)}" + (f", and {why}" if why else "")
        word = "draining" if node.is_busy else "maintenance"
    if not node.connected:
        word = "silent" if node.record.name in cluster.silent_until else "lost"
    return word, why


def pause(node: LiveNode, owner: str | None = None) -> Pause | None:
    """Why a connected node takes no new tasks of this owner, or with None of someone. `windows` has the rest."""
    record = node.record
    if record.drain is not Drain.NO:
        return Pause(
            _drain_state(node), f"is drained until `rota nodes resume`{_because(record.drain_reason)}"
        )
    if record.lease and record.lease.retiring:
        return Pause("draining", "is being given back to its pool")
    if node.awaits_upgrade:
        how = (
            "its pool sees to that"
            if record.grant.pool
            else "restart its agent with that, and its tasks run on"
        )
        why = f"is waiting for its upgrade from rota {PREVIOUS_VERSION} to {VERSION}; {how}"
        return Pause(_drain_state(node), why)
    if owner in node.over_budget:
        return Pause("up", f"costs money, and {owner}'s budget for this month is spent")

    status = node.status
    if status and status.trouble:
        return Pause("benched", f"is quarantined: {status.trouble}")
    quarantine = node.quarantine
    if quarantine and (owner is None or quarantine.owner in (None, owner)):
        if quarantine.certain:
            return Pause("benched", f"is quarantined: {quarantine.why}")
        return Pause("up", f"pauses until another node shows whose fault it is that {quarantine.why}")
    if not status:
        return Pause("up", "has yet to pass its health check") if record.info.has_health_check else None

    max_load = record.info.tolerance.max_load
    if max_load is not None and status.load > max_load:
        return Pause(
            "busy", f"is busy: other programs use {status.load:.1f} CPUs, and the limit is {max_load:g}"
        )
    least_bytes = record.info.tolerance.min_free_memory_bytes or 0
    if status.free_memory_bytes < least_bytes:
        free = format_size(status.free_memory_bytes)
        return Pause("busy", f"is busy: {free} of memory is free, not {format_size(least_bytes)}")
    return None


def is_unhealthy(node: LiveNode) -> bool:
    """As far as its agent has said."""
    return bool(node.status.trouble) if node.status else node.record.info.has_health_check


def _because(reason: str | None) -> str:
    return f": {reason}" if reason else ""


def _drain_state(node: LiveNode) -> str:
    return "draining" if node.slots else "drained"

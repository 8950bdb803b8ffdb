"""Adding and cancelling maintenance windows. Each function runs inside one of the writer's rounds."""

from rota.core.inputs.nodes import SetWindows
from rota.core.state.clock import Now
from rota.core.state.live import LiveNode
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.cluster.nodes import parse_reason
from rota.model.cluster.windows import Window, WindowView
from rota.model.input_limits import MAX_WINDOWS, check_count
from rota.model.text import listed
from rota.model.units import MAX_SECONDS
from rota.server.auth.guard import Caller
from rota.server.commands import node_commands
from rota.server.queries import window_queries
from rota.server.writer import Writer
from rota.wire.api import AddWindow, CancelWindows

_LISTED = "`rota nodes windows` lists them"


def add(writer: Writer, caller: Caller, asked: AddWindow, now: Now) -> WindowView:
    """It takes the place of one with the same start, so a repeat adds nothing."""
    nodes = node_commands.own_nodes(writer.cluster, caller, asked.nodes)
    if not nodes:
        raise UsageError("a window needs at least one node")
    starts_at = now.wall if asked.starts_at is None else asked.starts_at
    if not (0 < asked.duration_s <= MAX_SECONDS and 0 < starts_at <= now.wall + MAX_SECONDS):
        raise UsageError("a window must start within 100 years, and last more than no time and at most that")
    window = Window(starts_at, starts_at + asked.duration_s, parse_reason(asked.reason or "") or None)
    if window.ends_at <= now.wall:
        raise UsageError("that window is over by the server's clock", "to start at once, write now")
    others = {
        name: [other for other in node.record.windows if not _starts_then(other, starts_at)]
        for name, node in nodes.items()
    }
    for name, kept in others.items():
        check_count(f"maintenance windows on {name}", len(kept) + 1, MAX_WINDOWS)
    for name, kept in others.items():
        writer.store.damage.mend("node", name)  # or the window would not be stored
        writer.apply(SetWindows(name, (*kept, window)))
    return window_queries.view(writer, window, list(nodes.values()), now.wall)


def cancel(writer: Writer, caller: Caller, asked: CancelWindows, now: Now) -> list[WindowView]:
    """Gives those that it cancelled."""
    nodes = node_commands.own_nodes(writer.cluster, caller, asked.nodes)
    found = window_queries.by_window(nodes.values())
    if asked.at is not None or asked.now:
        found = _at(found, now.wall if asked.at is None else asked.at)
    if not found:
        when = " at that time" if asked.at is not None or asked.now else ""
        raise NotFoundError(f"there is no maintenance window on {listed(list(nodes))}{when}", _LISTED)
    if len(found) > 1 and asked.at is None and not (asked.now or asked.all):
        raise RefusedError(
            f"there are {len(found)} maintenance windows on {listed(list(nodes))}",
            f"choose one with --start, or give --all; {_LISTED}",
        )
    for name, node in nodes.items():
        kept = tuple(window for window in node.record.windows if window not in found)
        if kept != node.record.windows:
            writer.apply(SetWindows(name, kept))
    return [window_queries.view(writer, window, its, wall=None) for window, its in found.items()]


def _at(found: dict[Window, list[LiveNode]], wall: float) -> dict[Window, list[LiveNode]]:
    """Those that start then, or else those that are under way then."""
    starting = {window: nodes for window, nodes in found.items() if _starts_then(window, wall)}
    return starting or {window: nodes for window, nodes in found.items() if window.covers(wall)}


def _starts_then(window: Window, wall: float) -> bool:
    """To the second, which is how windows are listed."""
    return abs(window.starts_at - wall) < 1

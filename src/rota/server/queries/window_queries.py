"""The maintenance windows, each with its nodes and the tasks that may run into it."""

from collections import defaultdict
from collections.abc import Iterable

from rota.core.fit import windows
from rota.core.state.live import LiveNode, LiveSlot
from rota.model.cluster.windows import Overrun, Window, WindowView
from rota.server.queries import job_queries
from rota.server.writer import Writer

_SHOWN_OVERRUNS = 100


def views(writer: Writer, wall: float) -> list[WindowView]:
    found = by_window(writer.cluster.nodes.values())
    return [view(writer, window, nodes, wall) for window, nodes in found.items()]


def by_window(nodes: Iterable[LiveNode]) -> dict[Window, list[LiveNode]]:
    """The first to start comes first."""
    found = defaultdict[Window, list[LiveNode]](list)
    for node in nodes:
        for window in node.record.windows:
            found[window].append(node)
    return dict(sorted(found.items(), key=lambda item: item[0].starts_at))


def view(writer: Writer, window: Window, nodes: list[LiveNode], wall: float | None) -> WindowView:
    """Without a time, no tasks are looked for."""
    late = [] if wall is None else _running_into(window, nodes, wall)
    return WindowView(
        window.starts_at,
        window.ends_at,
        window.reason,
        nodes=sorted(node.record.name for node in nodes),
        overruns=[_overrun(writer, slot) for slot in late[:_SHOWN_OVERRUNS]],
        overrun_count=len(late),
    )


def _running_into(window: Window, nodes: list[LiveNode], wall: float) -> list[LiveSlot]:
    """A task on several nodes counts once."""
    slots = (slot for node in nodes for slot in node.slots.values())
    running = {slot.leader or slot: slot for slot in slots if (slot.leader or slot).batches}
    return [slot for slot in running.values() if windows.may_run_into(slot, window, wall)]


def _overrun(writer: Writer, slot: LiveSlot) -> Overrun:
    job = slot.job.record
    position = next(iter((slot.leader or slot).batches.values())).start
    task = job_queries.numbering(writer, job).number(position)
    return Overrun(job.id, task, job.owner, slot.record.node, windows.stops_at(slot))
